"""The laws of `spdlib.laws`, over the registry or over `--head my_file.py:MyHead`."""

import pytest
import torch

from spdlib import create_head, laws, list_heads
from spdlib.heads import head_class
from spdlib.laws import derivatives, inputs, numerics

DECOMPOSING = {"mpn_cov", "deepcov", "deepkspd", "g2denet", "sice"}


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("law", [law for law in laws.LAWS if law is not numerics.on_a_gpu])
def test_law(any_head, law):
    reason = law(any_head)
    if any_head not in list_heads():
        return
    # A user's head may be excused from a law. Ours are excused from these alone.
    if law is derivatives.second_derivatives and any_head in DECOMPOSING:
        assert "has no second derivative" in reason
    elif law is derivatives.transforms and any_head == "sice":
        assert "don't work under torch.func" in reason
    elif law is not inputs.matrix:
        assert reason is None


@pytest.mark.gpu
@pytest.mark.parametrize("matmul", ["highest", "high"], ids=["tf32 off", "tf32 on"])
def test_a_gpu_gives_the_same_numbers(any_head, matmul, matmul_precision):
    matmul_precision(matmul)
    assert numerics.on_a_gpu(any_head) is None


@pytest.mark.parametrize("name", list_heads())
def test_least_positions_is_where_a_head_starts_to_see(name):
    head = create_head(name, 16, dim=None).double().eval()
    for positions in (1, 2):
        first, second = head(torch.rand(2, 16, positions, dtype=torch.float64))
        sees = (first - second).norm() > 1e-6 * first.norm()
        assert sees == (positions >= head_class(name).least_positions)


@pytest.mark.parametrize("name", list_heads())
@pytest.mark.parametrize("width", [16, 50])
def test_a_head_starts_from_signed_features_as_the_probe_has_it(name, width):
    head, x = create_head(name, width, dim=None).eval(), torch.randn(4, width, 3, 3)
    with torch.no_grad():
        head.pooling.start_from_data(x)
        assert head(x).isfinite().all()


OWN = """
import torch
from torch.autograd.function import once_differentiable

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    {decorator}
    def backward(ctx, h):
        return {slope} * h * ctx.saved_tensors[0]

class Mine(torch.nn.Module):
    {declared}
    def __init__(self, channels):
        super().__init__()
        self.out_features, self.mix = 3, torch.nn.Linear(channels, 3)

    def forward(self, x):
        return self.mix({pooled})
"""
SOUND = {
    "decorator": "",
    "slope": 2,
    "declared": "",
    "pooled": "(Square.apply(x) + x).mean((2, 3))",
}
WEIGHTED = "self.mix(((x * x + x)[..., 0] * w).mean(2))"


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"pooled": "x.amax((2, 3))"}, None),
        ({"pooled": "x[..., 0, 0]", "declared": "orderless = False"}, None),
        ({"pooled": "x[..., 0, 0]"}, "orderless: the output for shuffled positions"),
        ({"declared": f"def weighted(self, x, w): return {WEIGHTED}"}, None),
        ({"declared": "def weighted(self, x, w): return self(x * w[..., None])"}, "The weighted"),
        ({"slope": 1}, "The gradient has a relative error"),
        ({"decorator": "@once_differentiable"}, "The second derivative by torch.autograd.grad"),
        ({"declared": "scale_degree = 0"}, "scale_degree: the output for scaled features"),
        ({"pooled": "x.square().mean((2, 3)).sqrt()"}, "The gradient is not finite on zeros"),
        ({"pooled": "x.mean((2, 3)) - x.mean()"}, "A lone image's output"),
        ({"pooled": "x.mean(9)"}, "IndexError"),
    ],
)
def test_check_passes_a_users_sound_head_and_names_a_fault(change, fault, tmp_path, capsys):
    file = tmp_path / "mine.py"
    file.write_text(OWN.format(**SOUND | change))
    state = torch.get_rng_state()
    holds, printed = laws.check(f"{file}:Mine"), capsys.readouterr().out
    assert holds == (fault is None) == ("FAILED" not in printed), printed
    assert (fault or "breaks no law") in printed
    assert all(law.__doc__ in printed for law in laws.LAWS)
    assert torch.equal(torch.get_rng_state(), state)
