"""What notebooks 00 to 04 share: checks, solutions, sliders, pictures and sample inputs."""

import base64
import html
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import torch
from IPython.core.getipython import get_ipython
from IPython.display import HTML, display
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageOps
from skimage import data
from torch import Tensor, nn
from torchvision.transforms.v2 import functional as transforms

from spdlib.backbone import create_backbone
from spdlib.datasets import demo
from spdlib.heads import create_head

shell: Any = get_ipython()
_lesson: dict[str, Any] = {}
#: This runs in the browser when a slider moves, and shows the picture of the sliders' positions.
_SHOW_PICTURE = """
const sliders = [...this.querySelectorAll('input')], key = sliders.map(s => s.value).join('-');
for (const picture of this.querySelectorAll('img'))
  picture.style.display = picture.classList.contains('at-' + key) ? 'block' : 'none';
"""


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


def begin_exercises() -> None:
    """Remember the lesson's variables, so that the reader's answers can't disturb the solutions."""
    _lesson.update(shell.user_ns)


class SolutionError(Exception):
    """An error without a traceback, which would show the solution."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def solution(number: str, cell: str) -> None:
    """The cell magic `%%solution`: run the cell on the lesson's variables, and fold what it prints.

    A cell's own folding of its output won't do, because JupyterLab undoes it when the cell runs.
    """
    of_the_reader = dict(shell.user_ns)
    shell.user_ns.update(_lesson)
    try:
        with redirect_stdout(io.StringIO()) as printed:
            shell.ex(cell)
    except Exception as error:
        advice = "Restart the kernel and run the cells above it."
        raise SolutionError(f"Solution {number} failed ({error!r}). {advice}") from None
    finally:
        shell.user_ns.clear()
        shell.user_ns.update(of_the_reader)
    if text := html.escape(printed.getvalue()):
        summary = f"<summary>Show what solution {html.escape(number)} prints</summary>"
        display(HTML(f"<details>{summary}<pre>{text}</pre></details>"))


if shell:
    shell.register_magic_function(solution, "cell")


def sliders(draw: Callable[..., None], **choices: tuple[str, Sequence[float], float]) -> None:
    """Show `draw`'s figure, with a slider for each keyword's (label, values, first value).

    Every figure is drawn now. So the sliders need no kernel, and work in a reopened notebook.
    """
    labels, values, firsts = zip(*choices.values(), strict=True)
    start = tuple(list(among).index(first) for among, first in zip(values, firsts, strict=True))
    parts = [
        f'<label>{label} <input type="range" max="{len(among) - 1}" value="{at}"></label> '
        for label, among, at in zip(labels, values, start, strict=True)
    ]
    for place in itertools.product(*(range(len(among)) for among in values)):
        draw(**{name: among[i] for name, among, i in zip(choices, values, place, strict=True)})
        plt.savefig(png := io.BytesIO(), format="png", dpi=80)
        plt.close()
        source = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
        key, shown = "-".join(map(str, place)), "block" if place == start else "none"
        parts.append(f'<img class="at-{key}" style="display:{shown}" alt="figure" src="{source}">')
    display(HTML(f'<div class="sliders" oninput="{_SHOW_PICTURE}">{"".join(parts)}</div>'))


def head_matrix(head: str, x: Tensor, **options: Any) -> Tensor:
    """A matrix head without its reduction layer, in training mode: (..., d, n) -> (..., d, d)."""
    d, n = x.shape[-2:]
    matrices = create_head(head, d, dim=None, **options).matrix(x.reshape(-1, d, n))
    return matrices.reshape(*x.shape[:-2], d, d)


def photograph(size: int) -> Image.Image:
    """scikit-image's cat (Stefan van der Walt, CC0), cropped square and resized."""
    return ImageOps.fit(Image.fromarray(data.chelsea()), (size, size))


def as_batch(image: Image.Image, backbone: Any) -> Tensor:
    """`image` as `backbone` expects it: (1, 3, H, W), normalised, in float32."""
    pixels = transforms.pil_to_tensor(image).float() / 255
    return transforms.normalize(pixels, backbone.mean, backbone.std)[None]


class Patches(NamedTuple):
    """Features (patches, 64 channels, 64 positions), and which of ten photographs each is from."""

    x: Tensor
    labels: Tensor


@torch.no_grad()
def patch_features() -> tuple[Patches, Patches]:
    """A smaller form of notebook 00's task: 300 training patches and 300 test patches."""
    backbone: Any = create_backbone("resnet18").float().eval()
    net, splits = backbone.body, []
    stem = nn.Sequential(net.conv1, net.bn1, net.act1, net.maxpool)
    photographs = [demo.photograph(name).convert("RGB") for name in demo.PHOTOGRAPHS]
    for split in ("train", "test"):
        maps = []
        for source in photographs:
            boxes = itertools.islice(demo.patch_boxes(source, split), 30)
            maps.append(stem(torch.cat([as_batch(source.crop(box), backbone) for box in boxes])))
        x = torch.cat(maps)[..., ::2, ::2].flatten(2).to(torch.get_default_dtype())
        splits.append(Patches(x, torch.arange(len(photographs)).repeat_interleave(30)))
    return splits[0], splits[1]


def epochs(model: nn.Module, train: Patches, count: int, rate: float) -> Iterator[float]:
    """Notebook 02's training loop. It yields each epoch's mean loss."""
    optimiser = torch.optim.Adam(model.parameters(), rate)
    for _ in range(count):
        model.train()
        total = 0.0
        for batch in torch.randperm(len(train.x)).split(30):
            loss = nn.functional.cross_entropy(model(train.x[batch]), train.labels[batch])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.item() * len(batch)
        yield total / len(train.x)


@torch.no_grad()
def accuracy(model: nn.Module, test: Patches) -> float:
    """The share of patches that `model` gets right, in percent."""
    return 100 * (model.eval()(test.x).argmax(1) == test.labels).double().mean().item()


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
