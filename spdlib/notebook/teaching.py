"""What notebooks 00 to 04 share: checks, solutions, sliders, pictures and sample inputs."""

import html
import io
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any

import matplotlib.pyplot as plt
import torch
from IPython.core.getipython import get_ipython
from IPython.display import HTML, display
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageOps
from skimage import data
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from spdlib.functional.triangle import symmetric_matrix
from spdlib.heads import create_head
from spdlib.notebook import is_papermill_copy


def distance(value: Tensor, target: Tensor) -> float:
    """‖value − target‖/‖target‖, in the Frobenius norm."""
    return ((value - target).norm() / target.norm()).item()


def check(claim: str, value: Tensor, target: Tensor, tolerance: float = 1e-9) -> None:
    """Print `claim` if the two tensors agree to a relative `tolerance`; fail if they don't."""
    if value.shape != target.shape:
        raise AssertionError(f"{claim}: shapes {tuple(value.shape)} and {tuple(target.shape)}")
    error = distance(value, target)
    if not error <= tolerance:  # NaN fails too.
        raise AssertionError(f"{claim}: relative error {error:.1e}, more than {tolerance:g}")
    print(f"✓ {claim} (relative error {error:.1g})")


def solution(number: str, cell: str) -> None:
    """The cell magic `%%solution`: run the cell, and fold away whatever it prints.

    A cell's own folding of its output won't do, because JupyterLab undoes it when the cell runs.
    """
    with redirect_stdout(io.StringIO()) as printed:
        shell.ex(cell)
    if text := html.escape(printed.getvalue()):
        summary = f"<summary>Show what solution {html.escape(number)} prints</summary>"
        display(HTML(f"<details>{summary}<pre>{text}</pre></details>"))


shell: Any = get_ipython()
if shell:
    shell.register_magic_function(solution, "cell")


def sliders(draw: Callable[..., None], **choices: tuple[str, Sequence[float], float]) -> None:
    """Call `draw` whenever a slider moves. Each keyword has (label, values, first value).

    papermill's copy of a notebook is read without a kernel, so it shows the first values only.
    """

    def show(**values: float) -> None:
        draw(**values)
        plt.show()

    if is_papermill_copy():
        return show(**{name: first for name, (_, _, first) in choices.items()})
    from ipywidgets import SelectionSlider, interact

    widgets = {
        name: SelectionSlider(
            description=label, options=values, value=first, continuous_update=False
        )
        for name, (label, values, first) in choices.items()
    }
    interact(show, **widgets)


def head_matrix(head: str, x: Tensor, **options: Any) -> Tensor:
    """A matrix head without its reduction layer, in training mode: (..., d, n) -> (..., d, d)."""
    d, n = x.shape[-2:]
    triangles = create_head(head, d, dim=None, **options)(x.reshape(-1, d, 1, n))
    return symmetric_matrix(triangles).reshape(*x.shape[:-2], d, d)


def photograph(size: int) -> Image.Image:
    """scikit-image's cat (Stefan van der Walt, CC0), cropped square and resized."""
    return ImageOps.fit(Image.fromarray(data.chelsea()), (size, size))


def as_batch(image: Image.Image, backbone: Any) -> Tensor:
    """`image` as `backbone` expects it: (1, 3, H, W), normalised, in float32."""
    pixels = transforms.pil_to_tensor(image).float() / 255
    return transforms.normalize(pixels, backbone.mean, backbone.std)[None]


def show_matrix(
    ax: Axes,
    matrix: Tensor,
    title: str,
    rows: str = "channel",
    columns: str = "channel",
    limit: float | None = None,
) -> None:
    """Draw a matrix from blue at −`limit` through white at 0 to red at `limit`."""
    matrix = matrix.detach()
    limit = limit or torch.nan_to_num(matrix).abs().max().item()
    image = ax.imshow(matrix, cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest")
    ax.set(title=title, ylabel=rows, xlabel=columns)
    ax.grid(False)
    ax.spines[:].set_visible(True)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(4, integer=True))
    ax.figure.colorbar(image, cax=ax.inset_axes((1.04, 0, 0.05, 1)), ticks=MaxNLocator(4))
