"""The class that every method of pooling derives from, and what it declares of itself."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from spdlib.heads.masks import by_selection, mask_weights, mean_and_deviations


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
    #: The output is the upper triangle of a symmetric matrix. A "triangle" layout implies this.
    is_triangle: ClassVar[bool] = False
    #: Permuting positions leaves the output unchanged. Only such a head takes signals, volumes,
    #: tokens and masks. The laws check this attribute and the next two.
    orderless: bool = True
    #: "vector" or "triangle" if permuting channels only permutes an output of that layout.
    channel_layout: str | None = None
    #: p, if scaling the input by c > 0 scales the output by c**p.
    scale_degree: int | None = None
    #: A term for the training loss, set by the last forward pass in training mode.
    penalty: Tensor | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.label = vars(cls).get("label", cls.__name__)
        # A head's shortcut for masks need not hold for a user's variant with another `forward`.
        varies_a_head = not cls.__module__.startswith("spdlib.") and all(
            base.__module__ != __name__ for base in cls.__bases__
        )
        if varies_a_head and "forward" in vars(cls) and "masked" not in vars(cls):
            cls.masked = Pooling.masked  # type: ignore[method-assign]

    @classmethod
    def footnotes(cls, options: Mapping[str, Any]) -> list[str]:
        """What a table must say of this head with these options. Those left out are defaults."""
        return [f"{cls.label}: {cls.caveat}"] if cls.caveat else []

    def start_from_data(self, x: Tensor) -> None:
        """Set the starting weights from features (B, d, H, W) of training images, under no_grad.

        The probe, which takes no gradient steps, calls this once. Most heads have nothing to set.
        """

    def masked(self, x: Tensor, mask: Tensor) -> Tensor:
        """The output for the positions of x (B, d, n, 1) where `mask` (B, 1, n) is true.

        x is zero at the others. This version is right for any orderless head, but calls `forward`
        once for each count of positions in the batch. The subclasses below need a single call.
        """
        return by_selection(self, x, mask)

    def __getstate__(self) -> dict[str, Any]:
        # A tensor with a history can't be copied, and weight averaging copies models.
        return {**super().__getstate__(), "penalty": None}


class MomentPooling(Pooling):
    """A pooling that depends on the features through their mean and covariance alone."""

    def masked(self, x: Tensor, mask: Tensor) -> Tensor:
        return self(torch.add(*mean_and_deviations(x, mask)))


class CovariancePooling(MomentPooling):
    """A pooling that depends on the features through their covariance alone."""

    least_positions = 2

    def masked(self, x: Tensor, mask: Tensor) -> Tensor:
        return self(mean_and_deviations(x, mask)[1])


class WeightedPooling(Pooling):
    """A pooling whose `forward` takes `weights` (B, 1, n) for its means over the positions.

    They are n/m at a mask's m positions, and 0 at the others.
    """

    def masked(self, x: Tensor, mask: Tensor) -> Tensor:
        return self(x, mask_weights(mask, x.dtype))
