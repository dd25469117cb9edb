"""A user's arrays of tokens, checked, in the form in which the probe reads features."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_array
from torch import Tensor

#: These are read as they are, so that a large array is not copied.
_DTYPES = [np.float32, np.float16, np.float64]


class Tokens:
    """`Examples` of one source, in which a sequence is a map of width 1."""

    weighting: Sequence[str] = ()
    scratch: Path | None = None

    def __init__(self, X: Any, device: str) -> None:
        self.sequences: Any
        self.is_pooled = False
        is_list = isinstance(X, list | tuple) or getattr(X, "ndim", None) == 1
        if is_list and len(X) and np.ndim(_as_array(next(iter(X)))) == 2:
            self.sequences = [check_array(_as_array(x), dtype=_DTYPES, input_name="X") for x in X]
        else:
            array = check_array(_as_array(X), dtype=_DTYPES, allow_nd=True, input_name="X")
            self.is_pooled = array.ndim == 2
            self.sequences = array[:, None] if self.is_pooled else array
        shapes = {sequence.shape[1:] for sequence in self.sequences}
        if len(shapes) > 1 or self.sequences[0].ndim != 2 or not self.sequences[0].size:
            raise ValueError(
                "each sample of X must be (positions, channels), with the same channels; got "
                f"{sorted({sequence.shape for sequence in self.sequences})[:3]}"
            )
        self.channels: Mapping[str, int] = {"last": self.sequences[0].shape[1]}
        self.device = torch.device(device)

    def __len__(self) -> int:
        return len(self.sequences)

    def batches(self, indices: Tensor) -> Iterator[dict[str, Tensor]]:
        """Neighbours of one length share a batch, so nothing is padded."""
        sequences = (self.sequences[index] for index in indices.tolist())
        for size, equally_long in itertools.groupby(sequences, np.size):
            for batch in itertools.batched(equally_long, min(256, 1 + 2**21 // size)):
                tokens = torch.from_numpy(np.array(batch, np.float32)).to(self.device)
                yield {"last": tokens.mT[..., None]}


def _as_array(x: Any) -> Any:
    return x.detach().cpu().float().numpy() if isinstance(x, Tensor) else x
