"""Masks, higher derivatives, TF32 and a failing eigh, beyond what the laws can ask of any head."""

import copy
from functools import partial

import pytest
import torch
from support import correlated_features, output_and_gradient, relative_error
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from spdlib import create_head, linalg, reference
from spdlib.functional import isice, roots
from spdlib.heads import Head, head_class

MAIN = ["isqrt_cov", "precision", "isice"]


def test_a_ragged_batch_gives_the_batch_norm_its_valid_positions_alone():
    head, x = create_head("isqrt_cov", 6, dim=4).double(), torch.randn(2, 6, 9).double()
    twin, mask = copy.deepcopy(head), torch.arange(9) < torch.tensor([[9], [4]])
    reduced = twin.reduction(torch.cat([x[0], x[1, :, :4]], 1)[None, :, :, None])
    expected = torch.cat([twin.pooling(part) for part in reduced.split([9, 4], 2)])
    assert relative_error(head(x.masked_fill(~mask[:, None], torch.inf), mask), expected) < 1e-9
    torch.testing.assert_close(head.state_dict(), twin.state_dict())


def test_per_image_gradients_with_a_mask():
    head = create_head("isice", 6, dim=4, layout="tokens").double().eval()
    x, mask = torch.randn(2, 9, 6).double(), torch.arange(9) < torch.tensor([[9], [4]])

    def loss(weights, image, valid):
        return torch.func.functional_call(head, weights, (image[None], valid[None])).sum()

    weights = dict(head.named_parameters())
    each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, mask)
    expected = torch.autograd.grad(head(x[1:, :4]).sum(), list(weights.values()))
    torch.testing.assert_close([gradient[1] for gradient in each.values()], list(expected))


@pytest.mark.parametrize(
    ("options", "shape", "mask", "words"),
    [
        ({}, (2, 4, 5), torch.ones(2, 5), "mask must be a boolean tensor"),
        ({}, (2, 4, 5), torch.ones(2, 1, 5).bool(), r"without the channels, \(2, 5\)"),
        ({}, (2, 4, 1), torch.tensor([[True], [False]]), "no position of image 1"),
        ({}, (2, 5, 4), None, 'tokens need layout="tokens"'),
        ({"layout": "tokens"}, (2, 4, 5), None, r"\(batch, tokens, 4\)"),
        ({"layout": "token"}, (2, 5, 4), None, "layout must be one of"),
        ({"modulate": "both"}, (2, 4, 5), None, "needs a whole grid"),
        ({"modulate": "both"}, (2, 4, 2, 2), torch.ones(2, 2, 2).bool(), "needs a whole grid"),
    ],
)
def test_bad_layouts_and_masks_are_named(options, shape, mask, words):
    with pytest.raises((ValueError, TypeError), match=words):
        create_head("isice", 4, dim=None, **options)(torch.zeros(shape), mask)


@pytest.mark.parametrize("weights", [[1, -1], [1, torch.nan], [1, torch.inf], [0, 0], [1, 1, 1]])
def test_bad_weights_are_named(weights):
    with pytest.raises(ValueError, match="weights"):
        create_head("gap", 4)(torch.zeros(1, 4, 2), weights=torch.tensor([weights]))


def test_weights_give_the_weighted_moments():
    x, weights = correlated_features(1, 6, 9), torch.rand(1, 9, dtype=torch.float64)
    for centred, moment in [
        (True, torch.cov(x[0], correction=0, aweights=weights[0])),
        (False, (x[0] * weights) @ x[0].T),
    ]:
        rest = torch.eye(6) - moment / moment.trace()
        head = create_head("maxexp", 6, dim=None, power=5, centred=centred)
        expected = torch.eye(6) - rest.matrix_power(5)
        assert relative_error(head.matrix(x, weights=weights)[0], expected) < 1e-9


def test_attentive_follows_its_formula_at_a_width_that_its_queries_do_not_divide():
    pooling = create_head("attentive", 7, queries=3).double().eval().pooling
    x = torch.randn(7, 9, dtype=torch.float64)
    parts = [
        w @ x @ (q @ x / 7**0.5).softmax(0)
        for q, w in zip(pooling.queries, pooling.values, strict=True)
    ]
    assert relative_error(pooling(x[None])[0], torch.cat(parts) / (1 + 1e-5) ** 0.5) < 1e-9


@pytest.mark.filterwarnings("ignore:.*The axis name")
@pytest.mark.parametrize("name", ["gap", "attentive", "bcnn", "maxexp", *MAIN])
def test_weights_export_to_onnx(name):
    head, x = create_head(name, 24, dim=None).eval(), torch.randn(3, 24, 4, 4)
    weights, batch = torch.randn(3, 4, 4).relu(), {0: torch.export.Dim("batch")}
    program = torch.onnx.export(
        head.requires_grad_(False),
        (x[:2],),
        kwargs={"weights": weights[:2]},
        dynamic_shapes={"x": batch, "weights": batch},
        verbose=False,
    )
    assert relative_error(program(x, weights=weights)[0], head(x, weights=weights)) < 2e-5


def test_only_a_triangle_has_a_matrix():
    with pytest.raises(ValueError, match="CBP has no matrix"):
        create_head("cbp", 4, dim=None).matrix(torch.zeros(1, 4, 3))


def penalty_gradient(function, x):
    x = x.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)[0]


@pytest.mark.parametrize("n", [70, 120])
@pytest.mark.parametrize("name", MAIN)
def test_a_gradient_penalty_at_a_width_where_the_first_pass_uses_eigh(name, n):
    x, head = correlated_features(1, 96, n).requires_grad_(), create_head(name, 96, dim=None)
    expected = penalty_gradient(getattr(reference, name), x)
    assert relative_error(penalty_gradient(head, x), expected) < 1e-6
    checkpointed = partial(checkpoint, head, use_reentrant=False)
    assert relative_error(*(output_and_gradient(f, x)[1] for f in (checkpointed, head))) == 0
    assert relative_error(penalty_gradient(checkpointed, x), expected) < 1e-6


@pytest.mark.parametrize("name", MAIN)
def test_forward_mode_and_its_nesting(name):
    x, v = correlated_features(1, 6, 9), torch.randn(1, 6, 9, dtype=torch.float64)

    def along(function):
        return lambda x: torch.func.jvp(function, (x,), (v,))[1]

    head, literal = create_head(name, 6, dim=None), getattr(reference, name)
    assert relative_error(along(along(head))(x), along(along(literal))(x)) < 1e-6
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(head(forward_ad.make_dual(x, v))).tangent
    assert relative_error(tangent, along(literal)(x)) < 1e-6


@pytest.mark.parametrize("name", ["mpn_cov", "deepkspd"])
def test_a_decomposition_still_has_a_jacobian_product_by_two_backward_passes(name):
    x, v = correlated_features(1, 6, 9), torch.randn(1, 6, 9, dtype=torch.float64)
    functions = create_head(name, 6, dim=None), getattr(reference, name)
    assert relative_error(*(torch.autograd.functional.jvp(f, x, v)[1] for f in functions)) < 1e-6


def test_the_output_may_be_changed_in_place():
    head, x = create_head("isqrt_cov", 6, dim=None), torch.randn(2, 6, 9)
    gradients = [
        output_and_gradient(lambda x, f=f: f(head(x)), x)[1] for f in (torch.relu_, torch.relu)
    ]
    assert torch.equal(*gradients)


class RoundedProducts(TorchDispatchMode):
    """Cuts the factors of float32 products to TF32's 10 bits, as a GPU may, and notes dtypes."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, args, kwargs=None):
        if function in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
            self.dtypes.add(args[0].dtype)
            if args[0].dtype == torch.float32:
                args = [(a.view(torch.int32) & -(2**13)).view(torch.float32) for a in args]
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("n", [49, 200])
@pytest.mark.parametrize("products", [False, True], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize("name", [*MAIN, "maxexp"])
def test_tf32_costs_neither_accuracy_nor_float64(name, products, n, matmul_precision):
    x = correlated_features(2, 96, n).float()
    head = partial(getattr(isice if name == "isice" else roots, name), products=products)
    expected, expected_gradient = output_and_gradient(getattr(reference, name), x.double())
    with RoundedProducts():
        assert relative_error(head(x), expected) > 1e-4  # Unannounced, the rounding does harm.
    matmul_precision("high")
    with RoundedProducts() as rounded:
        output, gradient = output_and_gradient(head, x)
    assert rounded.dtypes == {torch.float32}
    assert relative_error(output, expected) < 2e-5
    # In float32 one of iSICE's entries may fall on the other side of a kink.
    assert relative_error(gradient, expected_gradient) < (1e-2 if name == "isice" else 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("matmul", ["highest", "high"], ids=["tf32 off", "tf32 on"])
@pytest.mark.parametrize("n", [196, 784])
@pytest.mark.parametrize("name", [*MAIN, "maxexp"])
def test_a_gpu_is_within_tolerance_at_the_published_width(name, n, matmul, matmul_precision):
    x = correlated_features(2, 256, n).float().cuda()
    expected, expected_gradient = output_and_gradient(getattr(reference, name), x.double())
    matmul_precision(matmul)
    output, gradient = output_and_gradient(create_head(name, 256, dim=None).cuda(), x)
    assert relative_error(output, expected) < 2e-5
    assert relative_error(gradient, expected_gradient) < 1e-2


@pytest.mark.parametrize("silently", [False, True])
def test_eigh_is_tried_again_in_float64(silently, monkeypatch):
    eigh = torch.linalg.eigh

    def failing(a, *triangle):
        if a.dtype == torch.float64:
            return eigh(a)
        if silently:
            return [torch.nan * tensor for tensor in eigh(a)]
        raise torch.linalg.LinAlgError("The algorithm failed to converge")

    x = correlated_features(2, 8, 30).float()
    for function in (
        create_head("mpn_cov", 8, dim=None),
        lambda x: linalg.logm(linalg.covariance(x)),
    ):
        expected = output_and_gradient(function, x)
        with monkeypatch.context() as patch:
            patch.setattr(torch.linalg, "eigh", failing)
            torch.testing.assert_close(
                output_and_gradient(function, x), expected, atol=1e-3, rtol=1e-3
            )


def test_a_variant_of_a_built_in_head_does_not_inherit_its_shortcut_for_masks():
    class Largest(head_class("bcnn")):
        def forward(self, x):
            return x.amax((2, 3))

    x, mask = torch.randn(1, 4, 9), torch.arange(9)[None] < 5
    head = Head(4, None, Largest(4))
    assert torch.equal(head(x, mask), x[..., :5].amax(2))
    assert not head.pooling.takes_weights
    with pytest.raises(ValueError, match="Largest takes a mask, but no unequal weights"):
        head(x, weights=torch.rand(1, 9))


def test_many_dead_channels_which_defeat_some_float32_eigensolvers():
    x = (correlated_features(4, 256, 400) * (torch.rand(4, 256, 1) > 0.7)).float()
    assert (
        relative_error(create_head("isice", 256, dim=None)(x), reference.isice(x.double())) < 2e-5
    )
    assert (
        relative_error(create_head("mpn_cov", 256, dim=None)(x), reference.mpn_cov(x.double()))
        < 1e-4
    )


@pytest.mark.parametrize("n", [5, 30])
@pytest.mark.parametrize("name", [*MAIN, "maxexp", "mpn_cov", "bcnn"])
def test_a_backward_pass_under_autocast_is_not_rounded(name, n):
    head, x = create_head(name, 12, dim=None), correlated_features(2, 12, n).float()
    expected = output_and_gradient(head, x.double())[1]
    with torch.autocast("cpu"):
        assert relative_error(output_and_gradient(head, x)[1], expected) < 1e-4


@pytest.mark.parametrize(("name", "width"), [("isqrt_cov", 8), ("precision", 32), ("isice", 256)])
def test_the_main_heads_compile_to_one_graph(name, width):
    options = {} if name == "isice" else {"iterations": 2}
    head, x = create_head(name, width, dim=None, **options), torch.randn(2, width, 3, 3)
    compiled = torch.compile(head, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu"):
        output, gradient = output_and_gradient(compiled, x)
    expected, expected_gradient = output_and_gradient(head, x)
    assert relative_error(output, expected) < 2e-5
    assert relative_error(gradient, expected_gradient) < 1e-4
