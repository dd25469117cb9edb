"""The papers' formulas, literally, on plain autograd.

Notebooks read this file, tests use it as their oracle and benchmarks as their baseline, so it
shares no code with the fast path and guards against nothing. Features `x` are (B, d, n): d
channels at n positions. Matrices are (B, d, d), and a head returns their upper triangle.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def identity_like(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-1], dtype=a.dtype, device=a.device).expand_as(a)


def trace(a: Tensor) -> Tensor:
    """tr A, as (B, 1, 1)."""
    return a.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]


def upper_triangle(a: Tensor) -> Tensor:
    """The entries on and above the diagonal, row by row: (B, d(d+1)/2)."""
    rows, columns = torch.triu_indices(*a.shape[-2:], device=a.device)
    return a[..., rows, columns]


def covariance(x: Tensor) -> Tensor:
    """Σ = X̄X̄ᵀ/n, where X̄ is X minus its row means."""
    centred = x - x.mean(-1, keepdim=True)
    return centred @ centred.mT / x.shape[-1]


def newton_schulz(a: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
    """(Y, Z), which tend to (A^½, A^−½) when A's eigenvalues lie in (0, 1]."""
    y, z = a, identity_like(a)
    for _ in range(iterations):
        factor = (3 * identity_like(a) - z @ y) / 2
        y, z = y @ factor, factor @ z
    return y, z


def truncated_inverse(a: Tensor, iterations: int = 7) -> Tensor:
    """Z²/tr A, with Z from Newton–Schulz on A/tr A. It levels off at 2.25^iterations/tr A."""
    _, z = newton_schulz(a / trace(a), iterations)
    return z @ z / trace(a)


def isqrt_cov(x: Tensor, iterations: int = 5, mask: Tensor | float = 1.0) -> Tensor:
    """√(tr Σ)·Y, with Y from Newton–Schulz on Σ/tr Σ. `mask` is `redro_mask`, or 1."""
    sigma = covariance(x) * mask
    y, _ = newton_schulz(sigma / trace(sigma), iterations)
    return upper_triangle(trace(sigma).sqrt() * y)


def precision(x: Tensor, iterations: int = 7) -> Tensor:
    """The truncated inverse of Σ."""
    return upper_triangle(truncated_inverse(covariance(x), iterations))


def isice(
    x: Tensor,
    sparsity: float | Tensor = 0.01,
    step_size: float | Tensor = 1.0,
    iterations: int = 5,
) -> Tensor:
    """Projected gradient ascent on log det S − tr(ΣS) − λ‖S‖₁, with S split as S⁺ − S⁻."""
    sigma = covariance(x)
    sigma = sigma / trace(sigma)
    s = truncated_inverse(sigma)
    for i in range(iterations):
        step = step_size * (1 - i / max(1, iterations - 1))
        gradient = truncated_inverse(s) - sigma
        positive = torch.relu(torch.relu(s) + step * (gradient - sparsity))
        negative = torch.relu(torch.relu(-s) - step * (gradient + sparsity))
        s = positive - negative
        s = (s + s.mT) / 2
    return upper_triangle(s / trace(s).sqrt())


def matrix_function(a: Tensor, f: Callable[[Tensor], Tensor]) -> Tensor:
    """f(A) = U diag(f(λ)) Uᵀ. Autograd's gradient of this is not finite where λ repeats."""
    eigenvalues, u = torch.linalg.eigh(a)
    return u @ torch.diag_embed(f(eigenvalues)) @ u.mT


def with_ridge(a: Tensor, ridge: float) -> Tensor:
    """A + εI, with ε = ridge·tr(A)/d."""
    return a + ridge * trace(a) / a.shape[-1] * identity_like(a)


def mpn_cov(
    x: Tensor, power: float = 0.5, ridge: float = 1e-3, mask: Tensor | float = 1.0
) -> Tensor:
    """(Σ + εI)^power."""
    sigma = with_ridge(covariance(x) * mask, ridge)
    return upper_triangle(matrix_function(sigma, lambda a: a**power))


def deepcov(x: Tensor, ridge: float = 1e-3, mask: Tensor | float = 1.0) -> Tensor:
    """log(Σ + εI)."""
    return upper_triangle(matrix_function(with_ridge(covariance(x) * mask, ridge), torch.log))


def deepkspd(
    x: Tensor, theta: float | Tensor = 0.1, ridge: float = 1e-3, mask: Tensor | float = 1.0
) -> Tensor:
    """log(K + εI), with K_ab = exp(−θ‖r_a − r_b‖²) between the rows of X at unit length."""
    rows = torch.nn.functional.normalize(x, dim=-1)
    lengths = rows.square().sum(-1, keepdim=True)
    kernel = torch.exp(-theta * (lengths + lengths.mT - 2 * rows @ rows.mT))
    return upper_triangle(matrix_function(with_ridge(kernel * mask, ridge), torch.log))


def improved_bcnn(x: Tensor, iterations: int = 5, mask: Tensor | float = 1.0) -> Tensor:
    """The signed root, at unit length, of the Newton–Schulz root of B = XXᵀ/n."""
    bilinear = x @ x.mT / x.shape[-1] * mask
    norm = torch.linalg.matrix_norm(bilinear, keepdim=True)
    y, _ = newton_schulz(bilinear / norm, iterations)
    z = upper_triangle(norm.sqrt() * y)
    z = (torch.relu(z) + 1e-5).sqrt() - (torch.relu(-z) + 1e-5).sqrt()
    return z / z.norm(dim=-1, keepdim=True)


def maxexp(x: Tensor, power: int = 150) -> Tensor:
    """I − (I − Σ/tr Σ)^power."""
    sigma = covariance(x)
    identity = identity_like(sigma)
    return upper_triangle(identity - torch.matrix_power(identity - sigma / trace(sigma), power))


def deepbdc(x: Tensor, temperature: float = 0.5) -> Tensor:
    """The distances between the rows of X, less their row and column means, plus their mean."""
    inner = x @ x.mT / x.shape[-1]
    lengths = inner.diagonal(dim1=-2, dim2=-1)[..., None]
    a = (temperature * torch.relu(lengths + lengths.mT - 2 * inner) + 1e-5).sqrt()
    centring = identity_like(a) - 1 / a.shape[-1]
    return upper_triangle(centring @ a @ centring)


def sice(x: Tensor, sparsity: float = 0.01, rho: float = 0.01, iterations: int = 100) -> Tensor:
    """ADMM on log det S − tr(CS) − λ‖S‖₁, with C = dΣ/tr Σ. A ρ that suits C converges sooner."""
    sigma = covariance(x)
    c = x.shape[-2] * sigma / trace(sigma)
    z, u = identity_like(c), torch.zeros_like(c)
    for _ in range(iterations):
        s = matrix_function(rho * (z - u) - c, lambda w: (w + (w**2 + 4 * rho).sqrt()) / (2 * rho))
        z = torch.sign(s + u) * torch.relu((s + u).abs() - sparsity / rho)
        u = u + s - z
    return upper_triangle(z / trace(z).sqrt())


def redro_matrices(permutation: Tensor, k: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """P, with PX = X[permutation], and the mask S of k diagonal blocks of ones: both (d, d)."""
    d, device = len(permutation), permutation.device
    p = torch.eye(d, dtype=dtype, device=device)[permutation]
    s = torch.block_diag(*[torch.ones(d // k, d // k, dtype=dtype, device=device)] * k)
    return p, s


def redro_mask(permutation: Tensor, k: int, dtype: torch.dtype) -> Tensor:
    """PᵀSP: 1 where two channels share a group."""
    p, s = redro_matrices(permutation, k, dtype)
    return p.T @ s @ p


def redro(
    x: Tensor, f: Callable[[Tensor], Tensor], permutation: Tensor, k: int, ridge: float = 1e-3
) -> Tensor:
    """f(A + εI) through ReDro's four phases, one decomposition per group: (B, d, d)."""
    p, s = redro_matrices(permutation, k, x.dtype)
    y = p @ x  # 1. Permute the channels.
    c = with_ridge(covariance(y) * s, ridge)  # 2. Decompose each diagonal block.
    eigenvalues, u = torch.zeros_like(c[..., 0]), torch.zeros_like(c)
    size = len(permutation) // k
    for start in range(0, len(permutation), size):
        block = slice(start, start + size)
        eigenvalues[..., block], u[..., block, block] = torch.linalg.eigh(c[..., block, block])
    u = p.T @ u  # 3. Undo the permutation on the eigenvectors.
    return u @ torch.diag_embed(f(eigenvalues)) @ u.mT  # 4. Normalise.
