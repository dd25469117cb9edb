"""The class that every method of pooling derives from, and what it declares of itself."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from spdlib.heads.weights import mean_and_deviations

_HUGGING_FACE_MARK = "_is_hf_initialized"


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
    least_positions: int = 1
    #: Its parameters are meant to be trained, and under the probe they stay at their random start.
    needs_training: bool = False
    #: It has a method `weighted`. Without one it takes masks, but no unequal weights.
    takes_weights: bool = False
    #: The output is the upper triangle of a symmetric matrix. A "triangle" layout implies this.
    is_triangle: ClassVar[bool] = False
    #: Permuting positions leaves the output unchanged. Only such a head takes signals, volumes,
    #: tokens and masks. The laws check this attribute and the next two.
    orderless: bool = True
    #: "vector" or "triangle" if permuting channels only permutes an output of that layout.
    channel_layout: str | None = None
    #: p, if scaling the input by c > 0 scales the output by c**p.
    scale_degree: float | None = None
    #: A term for the training loss, set by the last forward pass in training mode.
    penalty: Tensor | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        pooling = super().__new__(cls)
        vars(pooling).update(_arguments=(args, kwargs), _is_unset=torch.empty(0).is_meta)
        return pooling

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.label = vars(cls).get("label", cls.__name__)
        if "takes_weights" in vars(cls):
            return
        if "weighted" in vars(cls):
            cls.takes_weights = True
        elif "forward" in vars(cls) and super(cls, cls).forward is not nn.Module.forward:
            cls.takes_weights = (
                False  # The parent's `weighted` was made for the parent's `forward`.
            )

    @classmethod
    def footnotes(cls, options: Mapping[str, Any]) -> list[str]:
        """What a table must say of this head with these options. Those left out are defaults."""
        return [f"{cls.label}: {cls.caveat}"] if cls.caveat else []

    def start_from_data(self, x: Tensor) -> None:
        """Set the starting weights from features (B, d, H, W) of training images, under no_grad.

        The probe, which takes no gradient steps, calls this once. Most heads have nothing to set.
        """

    def weighted(self, x: Tensor, weights: Tensor) -> Tensor:
        """The output for x (B, d, n, 1), whose positions have `weights` (B, 1, n) of mean 1.

        x is 0 where the weight is. The subclasses below have this method ready.
        """
        raise NotImplementedError

    def reset_parameters(self) -> None:
        """Give all parameters and buffers the values that a newly built head would have."""
        self._reset(named_tensors(self))

    @torch.no_grad()
    def _reset(self, tensors: Mapping[str, Tensor]) -> None:
        args, kwargs = vars(self)["_arguments"]
        fresh = named_tensors(type(self)(*args, **kwargs))
        for name, tensor in tensors.items():
            tensor.copy_(fresh[name])

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Hugging Face's `from_pretrained` builds a model without values, and then fills in those of
        # the checkpoint and of layers that it knows. It marks what it has loaded or visited.
        if name == _HUGGING_FACE_MARK and vars(self)["_is_unset"]:
            self._reset(
                {key: t for key, t in named_tensors(self).items() if not getattr(t, name, False)}
            )
            vars(self)["_is_unset"] = any(t.is_meta for t in named_tensors(self).values())

    def __getstate__(self) -> dict[str, Any]:
        # A tensor with a history can't be copied, and weight averaging copies models.
        return {**super().__getstate__(), "penalty": None}


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """A module's parameters and buffers."""
    return dict(chain(module.named_parameters(), module.named_buffers()))


class MomentPooling(Pooling):
    """A pooling that depends on the features through their mean and covariance alone."""

    #: The mean plays no part, and is left out so that its rounding can play none either.
    ignores_mean: bool = False

    def weighted(self, x: Tensor, weights: Tensor) -> Tensor:
        mean, deviations = mean_and_deviations(x, weights)
        return self(deviations if self.ignores_mean else mean + deviations)


class CovariancePooling(MomentPooling):
    """A pooling that depends on the features through their covariance alone."""

    ignores_mean = True
    least_positions = 2


class WeightedPooling(Pooling):
    """A pooling whose `forward` takes the weights, or None, as its second argument."""

    def weighted(self, x: Tensor, weights: Tensor) -> Tensor:
        return self(x, weights)


class BatchNorm(nn.BatchNorm1d):
    """Batch norm in the input's precision. A lone value per channel meets the running averages."""

    running_mean: Tensor
    running_var: Tensor

    def start_from_data(self, x: Tensor) -> Tensor:
        """Make x's statistics the running ones, and return x normalised by them."""
        variance, mean = torch.var_mean(x, (0, *range(2, x.ndim)), correction=0)
        self.running_mean.copy_(mean)
        self.running_var.copy_(variance)
        return self._normalise(x, learn=False)

    def forward(self, x: Tensor) -> Tensor:
        return self._normalise(x, learn=self.training and x.numel() > self.num_features)

    def _normalise(self, x: Tensor, learn: bool) -> Tensor:
        state = self.running_mean, self.running_var, self.weight, self.bias
        mean, variance, weight, bias = (t if t is None else t.to(x.dtype) for t in state)
        y = nn.functional.batch_norm(x, mean, variance, weight, bias, learn, eps=self.eps)
        if learn and x.dtype != self.running_mean.dtype:
            self.running_mean.copy_(mean)
            self.running_var.copy_(variance)
        return y
