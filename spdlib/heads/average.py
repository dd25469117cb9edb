"""The first-order baseline."""

from torch import Tensor

from spdlib.heads.base import Pooling
from spdlib.heads.registry import register_head


@register_head("gap")
class GlobalAverage(Pooling):
    """The mean over positions. Size d."""

    label = "GAP"
    default_dim = None
    channel_layout = "vector"
    scale_degree = 1

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.out_features = channels

    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))
