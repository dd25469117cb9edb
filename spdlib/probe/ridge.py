"""Ridge regression on one-hot labels, with every class counting the same.

For vectors xᵢ, targets yᵢ and image weights wᵢ, the problem is to minimise

    Σᵢ wᵢ‖yᵢ − Wᵀxᵢ − b‖² + λ‖W‖²

over W and the intercept b, which is not penalised. Let X and Y have the rows √wᵢ(xᵢ − x̄) and
√wᵢ(yᵢ − ȳ), with weighted means. Then W = (XᵀX + λI)⁻¹XᵀY and b = ȳ − Wᵀx̄.
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot


def balancing_weights(labels: Tensor) -> Tensor:
    """Image weights with mean 1 under which every class counts the same: (N,) -> (N,)."""
    weights = 1 / labels.bincount()[labels].double()
    return weights / weights.mean()


class Ridge:
    """The solutions for every penalty λ, from one eigendecomposition of XXᵀ or XᵀX.

    Either gives the eigenvalues s and the principal components Z, for which ZZᵀ = XXᵀ and
    ZᵀZ = diag(s). The fitted values are then Z·diag(1/(s + λ))·ZᵀY.
    """

    def __init__(self, vectors: Tensor, labels: Tensor, classes: int) -> None:
        """`vectors` are (N, features), and `labels` (N,) count from 0."""
        self.weights = balancing_weights(labels)[:, None]
        self.targets = one_hot(labels, classes).double()
        self.mean_target = (self.weights * self.targets).mean(0)
        self.mean = self.weights[:, 0].to(vectors.dtype) @ vectors / len(vectors)
        root = self.weights.sqrt()
        self.x = (vectors - self.mean).mul_(root.to(vectors.dtype))
        self.y = root * (self.targets - self.mean_target)
        if vectors.shape[1] < len(vectors):
            self.x = self.x.double()
            eigenvalues, v = torch.linalg.eigh(self.x.T @ self.x)
            self.components = self.x @ v
        else:
            eigenvalues, u = torch.linalg.eigh(_inner_products(self.x).double())
            self.components = u * eigenvalues.clamp_min(0).sqrt()
        self.eigenvalues = eigenvalues.clamp_min(0)

    def solve(self, penalty: float) -> tuple[Tensor, Tensor]:
        """W (features, classes), which is Xᵀ times the residuals over λ, and b (classes,)."""
        weight = (self.x.T @ (self._residuals(penalty) / penalty).to(self.x.dtype)).double()
        return weight, self.mean_target - self.mean.double() @ weight

    def leave_out(self, penalty: float, groups: Tensor) -> Tensor:
        """Each image's scores from a fit without the images of its group: (N,) -> (N, classes).

        Nothing is fitted again, because a group g then has the residuals (I − H_gg)⁻¹r_g, where r
        holds those of the whole fit and H is its hat matrix.

        Without the group its class has less weight, so the fit leans against exactly the right
        answer. The scores are therefore centred on the whole fit's ȳ, and not on the rest's,
        which is less by Σ_g w(y − ȳ)/(N − Σ_g w).
        """
        residuals, scores = self._residuals(penalty), self.targets.clone()
        count, order = len(groups), groups.argsort(stable=True)
        sizes = groups.bincount()[groups[order]]
        for size in sizes.unique().tolist():  # Groups of one size are solved as one batch.
            g = order[sizes == size].view(-1, size)
            z, weights, root = self.components[g], self.weights[g], self.weights[g].sqrt()
            hat = z / (self.eigenvalues + penalty) @ z.mT + root @ root.mT / count
            identity = torch.eye(size, dtype=hat.dtype, device=hat.device)
            lost = (root * self.y[g]).sum(1, keepdim=True) / (count - weights.sum(1, keepdim=True))
            scores[g] += lost - torch.linalg.solve(identity - hat, residuals[g]) / root
        return scores

    def _residuals(self, penalty: float) -> Tensor:
        z = self.components
        return self.y - z @ (z.T @ self.y / (self.eigenvalues + penalty)[:, None])


def _inner_products(x: Tensor) -> Tensor:
    """XXᵀ. NumPy computes only half of a symmetric product, where torch computes all of it."""
    return torch.from_numpy(x.numpy() @ x.numpy().T) if x.is_cpu else x @ x.T
