"""What every head shares: the reduction layer, layouts, weights and the rules for precision."""

from typing import Literal

import torch
from torch import Tensor, nn

from spdlib.functional.derivatives import autocast_is_on
from spdlib.functional.dtypes import at_least_float32, no_autocast
from spdlib.functional.triangle import symmetric_matrix
from spdlib.heads.pooling import Pooling, named_tensors
from spdlib.heads.weights import by_selection, checked_weights, normalise_within

Layout = Literal["channels", "tokens"]


class Head(nn.Module):
    """A 1×1 convolution, batch norm and ReLU to `dim` channels (unless None), then `pooling`.

    Features are (B, C, T), (B, C, H, W) or (B, C, D, H, W), or (B, N, C) if `layout` is "tokens".
    The output is (B, out_features). It is computed in float32 or float64, and returned in half
    precision only by a head that was cast to it.
    """

    _cast: Tensor

    def __init__(
        self, in_channels: int, dim: int | None, pooling: Pooling, layout: Layout = "channels"
    ) -> None:
        super().__init__()
        if layout == "tokens" and not pooling.orderless:
            raise ValueError(f"{pooling.label} needs a grid with these options, so takes no tokens")
        self.in_channels, self.dim, self.layout = in_channels, dim, layout
        self.out_features = pooling.out_features
        self.reduction: nn.Module = nn.Identity()
        if dim is not None:
            # Stacked layers are reduced apart, so that the pooling can still weigh them.
            conv = nn.Conv2d(in_channels, dim, 1, bias=False, groups=pooling.layers)
            _initialise(conv)
            self.reduction = nn.Sequential(conv, nn.BatchNorm2d(dim), nn.ReLU(inplace=True))
        self.pooling = pooling
        # Its dtype records a cast, of which a head without weights would keep no other trace.
        self.register_buffer("_cast", torch.zeros(()), persistent=False)

    def reset_parameters(self) -> None:
        """Draw all starting values anew, as after `to_empty`."""
        for layer in self.reduction.children():
            if isinstance(layer, nn.Conv2d):
                _initialise(layer)
            elif isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm):
                layer.reset_parameters()
        self.pooling.reset_parameters()

    @property
    def penalty(self) -> Tensor | float:
        """What the last training pass adds to the loss; 0 for all but modulated iSICE."""
        return 0.0 if self.pooling.penalty is None else self.pooling.penalty

    def forward(
        self, x: Tensor, mask: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        """`mask` and `weights` have x's shape without the channels.

        Only the positions where `mask` is true count, each in proportion to its weight w ≥ 0.
        """
        x, weights = self._as_maps(x, mask, weights)
        keep_half = self._cast.dtype.itemsize < 4 and x.dtype != torch.float64
        if self.dim and x.dtype.itemsize < 4 and not autocast_is_on(x):
            x = x.to(self._cast.dtype)
        x = self.reduction(x) if weights is None else self._reduce_within(x, weights > 0)
        with no_autocast(x):
            pooled = self._pool(at_least_float32(x), weights)
        return pooled.to(self._cast.dtype) if keep_half else pooled

    def matrix(
        self, x: Tensor, mask: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        """The output as symmetric matrices (B, d, d), for heads that return a triangle."""
        if not (self.pooling.is_triangle or self.pooling.channel_layout == "triangle"):
            raise ValueError(f"{self.pooling.label} has no matrix: its output is not a triangle")
        return symmetric_matrix(self(x, mask, weights))

    def _as_maps(
        self, x: Tensor, mask: Tensor | None, weights: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The checked input as (B, C, H, W) or (B, C, n, 1), and its weights as (B, 1, n)."""
        shape, tokens = tuple(x.shape), self.layout == "tokens"
        if tokens and x.ndim == 3:
            x = x.mT
        known = x.ndim == 3 if tokens else 3 <= x.ndim <= 5
        if not known or x.shape[1] != self.in_channels or 0 in x.shape[2:]:
            c = self.in_channels
            maps = f"(batch, {c}, length), (batch, {c}, depth, height, width) or "
            expected = f"(batch, tokens, {c})" if tokens else f"{maps}(batch, {c}, height, width)"
            hint = '; tokens need layout="tokens"' if len(shape) == 3 and not tokens else ""
            raise ValueError(f"expected features of shape {expected}, got {shape}{hint}")
        if not x.is_floating_point():
            raise TypeError(f"expected floating-point features, got {x.dtype}")
        is_weighted = mask is not None or weights is not None
        if x.ndim == 4 and not is_weighted:
            return x, None
        if not self.pooling.orderless:
            raise ValueError(
                f"{self.pooling.label} needs a whole grid with these options: "
                "features of shape (batch, channels, height, width), and no mask or weights"
            )
        if is_weighted:
            weights = checked_weights(mask, weights, (x.shape[0], *x.shape[2:]))
        return x.flatten(2)[..., None], weights

    def _reduce_within(self, x: Tensor, mask: Tensor) -> Tensor:
        """The reduction of the mask's positions, and zeros at the others, whatever they held."""
        x = torch.where(mask[..., None], x, 0)
        if not isinstance(self.reduction, nn.Sequential):
            return x if self.dim is None else self.reduction(x) * mask[..., None]
        for layer in self.reduction:
            has_statistics = hasattr(layer, "running_mean")
            x = normalise_within(layer, x, mask) if has_statistics else layer(x)
        return x * mask[..., None]

    def _pool(self, x: Tensor, weights: Tensor | None) -> Tensor:
        """The pooling of x, with its parameters lent x's precision if the head has another."""
        if self._cast.dtype == x.dtype:
            return _pool(self.pooling, x, weights)
        call = _PoolingCall(self.pooling)
        state = named_tensors(call)
        lent = {name: t.to(x.dtype) for name, t in state.items() if t.is_floating_point()}
        pooled = torch.func.functional_call(call, lent, (x, weights))
        for name, buffer in call.named_buffers():
            if self.training and name in lent:  # Running statistics may have moved.
                buffer.detach().copy_(lent[name].detach())
        return pooled


def _initialise(conv: nn.Conv2d) -> None:
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")


def _pool(pooling: Pooling, x: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return pooling(x)
    if pooling.takes_weights:
        weights = weights.to(x.dtype)
        return pooling.weighted(x, weights / weights.mean(2, keepdim=True))
    if ((weights != 0) & (weights != 1)).any():
        raise ValueError(
            f"{pooling.label} takes a mask, but no unequal weights; for those, derive it from "
            "spdlib.heads.pooling.MomentPooling or give it a method `weighted`"
        )
    return by_selection(pooling, x, weights > 0)


class _PoolingCall(nn.Module):
    """`_pool` as a module's `forward`, which is all that `functional_call` reaches."""

    def __init__(self, pooling: Pooling) -> None:
        super().__init__()
        self.pooling = pooling

    def forward(self, x: Tensor, weights: Tensor | None) -> Tensor:
        return _pool(self.pooling, x, weights)
