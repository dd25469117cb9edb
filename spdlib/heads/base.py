"""What every head shares: the reduction layer, the shape check and the precision rule."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from spdlib.functional.dtypes import no_autocast


class Pooling(nn.Module):
    """The part of a head that differs between methods: (B, d, H, W) -> (B, out_features).

    The constructor takes the width d, then the options, each annotated and with a default.
    `forward` is given float32 or float64 with autocast off.
    """

    out_features: int
    #: The head's name in tables and figures. A class that sets none goes by its own name.
    label: ClassVar[str]
    #: Width of the reduction layer when the caller names none.
    default_dim: ClassVar[int | None] = 256
    #: How many of the backbone's last blocks are stacked along the channels of the input.
    layers: ClassVar[int] = 1
    #: What is our reading of incomplete sources. Tables print it as a footnote.
    caveat: ClassVar[str] = ""
    #: With fewer positions the output says nothing of the image. Heads that centre need 2.
    least_positions: ClassVar[int] = 1
    #: Options that were added after runs had been saved. At their defaults they enter no run's id.
    later_options: ClassVar[tuple[str, ...]] = ()
    #: Permuting positions leaves the output unchanged. The law tests check this and the next two.
    orderless: ClassVar[bool] = True
    #: "vector" or "triangle" if permuting channels only permutes an output of that layout.
    channel_layout: ClassVar[str | None] = None
    #: p, if scaling the input by c > 0 scales the output by c**p.
    scale_degree: ClassVar[int | None] = None
    #: A term for the training loss, set by the last forward pass in training mode.
    penalty: Tensor | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.label = vars(cls).get("label", cls.__name__)

    @classmethod
    def footnotes(cls, options: Mapping[str, Any]) -> list[str]:
        """What a table must say of this head with these options. Those left out are defaults."""
        return [f"{cls.label}: {cls.caveat}"] if cls.caveat else []

    def start_from_data(self, x: Tensor) -> None:
        """Set the starting weights from features (B, d, H, W) of training images, under no_grad.

        The probe, which takes no gradient steps, calls this once. Most heads have nothing to set.
        """

    def __getstate__(self) -> dict[str, Any]:
        # A tensor with a history can't be copied, and weight averaging copies models.
        return {**super().__getstate__(), "penalty": None}


class Head(nn.Module):
    """A 1×1 convolution, batch norm and ReLU to `dim` channels (unless None), then `pooling`.

    (B, in_channels, H, W) -> (B, out_features), in float32 or float64.
    """

    def __init__(self, in_channels: int, dim: int | None, pooling: Pooling) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.dim = dim
        self.out_features = pooling.out_features
        self.reduction: nn.Module = nn.Identity()
        if dim is not None:
            # Stacked layers are reduced apart, so that the pooling can still weigh them.
            conv = nn.Conv2d(in_channels, dim, 1, bias=False, groups=pooling.layers)
            nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
            self.reduction = nn.Sequential(conv, nn.BatchNorm2d(dim), nn.ReLU(inplace=True))
        self.pooling = pooling

    @property
    def penalty(self) -> Tensor | float:
        """What the last training pass adds to the loss; 0 for all but modulated iSICE."""
        return 0.0 if self.pooling.penalty is None else self.pooling.penalty

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.shape[1] != self.in_channels or x.shape[2] * x.shape[3] == 0:
            raise ValueError(
                f"expected features of shape (batch, {self.in_channels}, height, width), "
                f"got {tuple(x.shape)}"
            )
        if not x.is_floating_point():
            raise TypeError(f"expected floating-point features, got {x.dtype}")
        if self.dim and x.dtype.itemsize < 4 and not torch.is_autocast_enabled(x.device.type):
            x = x.to(next(self.reduction.parameters()).dtype)
        x = self.reduction(x)
        with no_autocast(x):
            return self.pooling(x.to(torch.promote_types(x.dtype, torch.float32)))
