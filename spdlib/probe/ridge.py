"""Ridge regression on one-hot labels, solved through the kernel of inner products.

For vectors xᵢ, targets yᵢ and image weights wᵢ, the problem is to minimise

    Σᵢ wᵢ‖yᵢ − Wᵀxᵢ − b‖² + λ‖W‖²

over W and the intercept b, which is not penalised. The solution is W = Xᵀα, with one row of α for
each image, so the work depends on the number of images and not on the vectors' length.
"""

import torch
from torch import Tensor


def balancing_weights(labels: Tensor) -> Tensor:
    """Image weights with mean 1 under which every class counts the same: (N,) -> (N,)."""
    weights = 1 / labels.bincount()[labels].double()
    return weights / weights.mean()


class KernelRidge:
    """The solutions for every penalty λ, from one eigendecomposition in float64.

    With A = K + λ·diag(1/w) and u = A⁻¹1, let G = A⁻¹ − uuᵀ/(1ᵀu). Then α = GY and b = uᵀY/(1ᵀu).
    The second term of G is the intercept's, and it is exact however many null vectors K has.
    """

    def __init__(self, kernel: Tensor, targets: Tensor, weights: Tensor) -> None:
        """`kernel` is (N, N), `targets` (N, classes) and `weights` (N,)."""
        root = weights.double().sqrt()[:, None]
        eigenvalues, vectors = torch.linalg.eigh(root * kernel.double() * root.T)
        self.eigenvalues = eigenvalues.clamp_min(0)
        self.basis = root * vectors  # A⁻¹ = basis·diag(1/(eigenvalues + λ))·basisᵀ
        self.targets = targets.double()
        self._rotated_targets = self.basis.T @ self.targets

    def solve(self, penalty: float) -> tuple[Tensor, Tensor]:
        """α, of shape (N, classes), and b, of shape (classes,)."""
        scaled, u = self._inverse(penalty)
        intercept = u @ self.targets / u.sum()
        return scaled @ self._rotated_targets - u[:, None] * intercept, intercept

    def leave_out(self, penalty: float, groups: Tensor) -> Tensor:
        """Each image's scores from a fit without the images of its group: (N,) -> (N, classes).

        Nothing is fitted again, because the residuals of a group g are (G_gg)⁻¹α_g.
        """
        scaled, u = self._inverse(penalty)
        alpha, scores = self.solve(penalty)[0], self.targets.clone()
        order = groups.argsort(stable=True)
        sizes = groups.bincount()[groups[order]]
        for size in sizes.unique().tolist():  # Groups of one size are solved as one batch.
            g = order[sizes == size].view(-1, size)
            blocks = scaled[g] @ self.basis[g].mT - u[g][:, :, None] * u[g][:, None] / u.sum()
            scores[g] -= torch.linalg.solve(blocks, alpha[g])
        return scores

    def _inverse(self, penalty: float) -> tuple[Tensor, Tensor]:
        """The left factor of A⁻¹, and u."""
        scaled = self.basis / (self.eigenvalues + penalty)
        return scaled, scaled @ self.basis.sum(0)
