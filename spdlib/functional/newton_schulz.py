"""Newton–Schulz and MaxExp: polynomials that are written once, for eigenvalues and for matrices."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spdlib.functional.covariance import gram
from spdlib.functional.derivatives import may_branch_on
from spdlib.functional.dtypes import product
from spdlib.functional.spectral import GramFunction, Map, by_eigenvalues
from spdlib.functional.triangle import triangle_of_product

Times = Callable[[Tensor, Tensor], Tensor]

# Rounding errors in small eigenvalues grow 2.25-fold in each step.
#: Past this many steps they need float64.
FLOAT32_STEPS = 7
#: Past this many they need `eigh`, after which negative eigenvalues can be clamped.
PRODUCT_STEPS = 24
_WIDE_VECTORS = torch.backends.cpu.get_cpu_capability() == "AVX512"


def _iterate(a: Any, one: Any, times: Callable, steps: int, for_y: bool) -> list[Any]:
    """Z₀ … Z_N, or with `for_y` Z₀ … Z_{N−1} and Y_N. `times` multiplies scalars or matrices.

    Y₀ = A, Z₀ = I, F = (3I − ZY)/2, Y ← YF, Z ← FZ. Y tends to A^½ and Z to A^−½. Substituting
    Y = AZ would be shorter, but amplifies rounding errors on matrices. Products with Z₀, and the
    last step's unwanted one, are skipped. `y` holds −Y/2, which leaves F a plain sum.
    """
    y, zs, three_halves = -0.5 * a, [one], 1.5 * one
    for step in range(steps):
        last = step == steps - 1
        factor = three_halves + (times(zs[-1], y) if step else y)
        if for_y or not last:
            y = times(y, factor)
        if not (for_y and last):
            zs.append(times(factor, zs[-1]) if step else factor)
    return [*zs[:steps], -2 * y] if for_y else zs


def scalar_z(a: Any, steps: int) -> Any:
    """z_N(a), entrywise: 1.5^N at 0, and a^−½ once a is well above 2.25^−N."""
    return _iterate(a, a**0, operator.mul, steps, for_y=False)[-1]


def root(x: Tensor, size: int, steps: int, products: bool | None) -> GramFunction:
    """Y_N = a·z_N(a), for size×size matrices that are made from x.

    `products` asks for matrix products or for one `eigh`, and None for whichever is faster.
    """
    if not (products_are_faster(x, size, steps) if products is None else products):
        return _on_eigenvalues(lambda a: a * scalar_z(a, steps), 0.0, steps)
    return GramFunction(
        lambda a: _on_matrices(a, steps, for_y=True)[-1],
        lambda x: _sandwich(x, _on_matrices(gram(x.mT), steps)[-1]),
        0.0,
    )


def inverse(
    x: Tensor, size: int, steps: int, products: bool | None, semidefinite: bool = True
) -> GramFunction:
    """Z_N² = z_N(a)², an inverse that levels off at 2.25^N. The arguments are those of `root`."""
    if not (products_are_faster(x, size, steps) if products is None else products):
        return _on_eigenvalues(lambda a: scalar_z(a, steps) ** 2, 2.25**steps, steps, semidefinite)

    def direct(a: Tensor) -> Tensor:
        z = _on_matrices(a, steps)[-1]
        return product(z, z)

    def through_positions(x: Tensor) -> Tensor:
        # Z_k = 1.5^k·I + A·W_k defines W without a division: W ← 1.5·W − Z³/2. Then
        # Z² = 2.25^N·I + A·W(Z + 1.5^N·I).
        *earlier, last = _on_matrices(gram(x.mT), steps)
        w = torch.zeros_like(last)
        for step, z in enumerate(earlier):
            w = torch.add(1.5 * w, product(product(z, z), z) if step else z, alpha=-0.5)
        return _sandwich(x, torch.add(product(w, last), w, alpha=1.5**steps))

    return GramFunction(direct, through_positions, 2.25**steps)


def saturation(power: int, products: bool) -> GramFunction:
    """1 − (1 − a)^power, which rises from 0 with slope `power` and levels off at 1."""

    def by_squaring(a: Tensor, one: Tensor, times: Times, for_w: bool = False) -> Tensor:
        """M = I − (I − A)^power, or the W with AW = M. Nothing here cancels near 0."""
        m, w = a, one.expand_as(a)
        for bit in bin(power)[3:]:
            factor = 2 * one - m
            m, w = times(m, factor), times(w, factor) if for_w else w
            if bit == "1":
                rest = one - m
                m, w = m + times(a, rest), w + rest if for_w else w
        return w if for_w else m

    def on_matrices(a: Tensor, for_w: bool = False) -> Tensor:
        return by_squaring(a, _identity(a), product, for_w)

    if not products:
        return by_eigenvalues(lambda a: by_squaring(a, a.new_ones(()), torch.mul), 0.0, 1 / power)
    return GramFunction(on_matrices, lambda x: _sandwich(x, on_matrices(gram(x.mT), True)), 0.0)


def products_are_faster(x: Tensor, size: int, steps: int, eigh_in_float64: bool = False) -> bool:
    """Whether to run `steps` steps on size×size matrices made from x as products.

    `eigh` stalls an accelerator, breaks a compiled graph and has no second derivative. On a CPU it
    costs about 7 + 2000/size products, or a quarter less where products lack AVX-512. Its backward
    pass costs 4 products, while each product's costs 2. Float64 adds half to its cost.
    """
    if steps > PRODUCT_STEPS:
        return False
    if not may_branch_on(x):
        return True
    products, eigh = 3 * steps - 2.0, (7 + 2000 / size) * (1 if _WIDE_VECTORS else 0.75)
    if eigh_in_float64:
        products /= 1.5
    return 3 * products < eigh + 4 if x.requires_grad else products < eigh


def _on_eigenvalues(f: Map, at_zero: float, steps: int, semidefinite: bool = True) -> GramFunction:
    function = by_eigenvalues(f, at_zero, 2.25**-steps, semidefinite)
    return function._replace(direct=lambda a: function.direct(_fit_for_eigh(a)).to(a.dtype))


def _fit_for_eigh(a: Tensor) -> Tensor:
    """A matrix of trace 1, in float64 if one eigenvalue holds most of that, which is rare.

    eigh's error grows with the largest eigenvalue, and would then exceed that of the products.
    """
    dominated = may_branch_on(a) and (torch.linalg.matrix_norm(a.detach()) > 0.6).any()
    return a.double() if dominated else a


def _on_matrices(a: Tensor, steps: int, for_y: bool = False) -> list[Tensor]:
    first, *others = _iterate(a, _identity(a), product, steps, for_y)
    return [first.expand_as(a), *others]


def _identity(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)


def _sandwich(x: Tensor, middle: Tensor) -> Tensor:
    return triangle_of_product(product(x, middle), x)
