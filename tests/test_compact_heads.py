"""What makes each bilinear, sketched, factorised and codebook head the method it is named for."""

import copy
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize
from torch.testing import assert_close

from spdlib import reference
from spdlib.heads import create_head, factorised

NAMES = "bcnn cbp kp lrbp hihca smso run fcbn tkpf netvlad netfv".split()  # noqa: SIM905


def build(name, channels, **options):
    return create_head(name, channels, dim=None, **options).double().pooling


def features(channels, positions, images=2):
    return torch.randn(images, channels, positions, dtype=torch.float64, requires_grad=True)


def signed_root(z):
    return (z.relu() + 1e-5).sqrt() - ((-z).relu() + 1e-5).sqrt()


def post(z):
    return normalize(signed_root(z), dim=1)


def bilinear_vector(x):
    outer_products = torch.einsum("ban,bcn->nbac", x, x)
    return post(reference.upper_triangle(outer_products.mean(0)))


def perturb(pooling):
    """Move the parameters off their starting values, which may hide a missing term."""
    with torch.no_grad():
        for parameter in pooling.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return pooling


def assert_computes(pooling, x, expected):
    """The output, and its gradients for the input and every parameter, are those of `expected`."""
    output = pooling(x[..., None])
    assert output.shape == (len(x), pooling.out_features)
    assert_close(output, expected)
    inputs, upstream = [x, *pooling.parameters()], torch.randn_like(output)
    assert_close(
        torch.autograd.grad(output, inputs, upstream),
        torch.autograd.grad(expected, inputs, upstream),
    )


def sketch_by_definition(x, hashes, signs, size):
    """The mean over positions of a count sketch of x ⊗ … ⊗ x, entry by entry."""
    sketch = x.new_zeros(len(x), size)
    for channels in itertools.product(range(x.shape[1]), repeat=len(hashes)):
        chosen = range(len(hashes)), channels
        entry = signs[chosen].prod() * x[:, channels].prod(1).mean(1)
        sketch[:, hashes[chosen].sum() % size] += entry
    return sketch


def test_bcnn_is_the_mean_outer_product():
    x = features(5, 7)
    assert_computes(build("bcnn", 5), x, bilinear_vector(x))


def test_lrbp_is_bcnn_of_a_projection_that_starts_orthonormal():
    x, pooling = features(6, 7), build("lrbp", 6, max_width=4)
    p = pooling.projection
    assert_close((p @ p.T).float(), torch.eye(4))
    assert_computes(pooling, x, bilinear_vector(p @ x))


def test_run_takes_its_steps_from_the_saved_vector():
    x, pooling = features(5, 7), build("run", 5)
    v = normalize(torch.linalg.matrix_power(x @ x.mT, 2) @ pooling.start, dim=1)[..., None]
    assert_computes(pooling, x, bilinear_vector(x - 0.6 * v @ v.mT @ x))


def test_run_converges_to_damping_the_top_singular_value_alone():
    x = features(5, 7).detach() + 2
    u, s, vh = torch.linalg.svd(x, full_matrices=False)
    s[:, 0] *= 1 - 0.75
    output = build("run", 5, iterations=30, damping=0.75)(x[..., None])
    assert_close(output, bilinear_vector(u * s[:, None] @ vh))


def test_cbp_is_a_count_sketch_of_the_outer_product():
    x, pooling = features(4, 5), build("cbp", 4, size=7)
    assert_computes(pooling, x, post(sketch_by_definition(x, pooling.hashes, pooling.signs, 7)))


@pytest.mark.parametrize(
    ("degree", "size", "chunk"), [(2, 1, 1), (3, 7, 14), (3, 8, 80), (4, 6, 999)]
)
def test_kp_sketches_each_tensor_power_however_it_is_chunked(degree, size, chunk, monkeypatch):
    monkeypatch.setattr("spdlib.heads.sketch.CPU_CHUNK", chunk)
    x, pooling = features(3, 5, images=3), perturb(build("kp", 3, degree=degree, size=size))
    unit = normalize(x, dim=1)
    terms = [torch.ones(3, 1), unit.mean(2)] + [
        sketch_by_definition(unit, pooling.hashes[:j], pooling.signs[:j], size)
        for j in range(2, degree + 1)
    ]
    weighted = [alpha * term for alpha, term in zip(pooling.alpha, terms, strict=True)]
    assert_computes(pooling, x, post(torch.cat(weighted, 1)))


def kernel_error(name, kernel, **options):
    """The relative error of a sketch's inner products before `post`, over five draws."""
    x = normalize(torch.rand(4, 32, 3, dtype=torch.float64), dim=1)
    exact = kernel(torch.einsum("adi,bdj->abij", x, x)).mean((2, 3))
    sketches = torch.stack([build(name, 32, **options)(x[..., None]) for _ in range(5)])
    return ((sketches @ sketches.mT - exact) / exact).square().mean().sqrt()


@pytest.mark.parametrize(
    ("name", "kernel", "options"),
    [
        ("cbp", torch.square, {}),
        ("kp", lambda cosine: torch.exp(-0.5 * (2 - 2 * cosine)), {"degree": 5, "gamma": 0.5}),
    ],
)
def test_a_sketchs_inner_product_approaches_its_kernel(name, kernel, options, monkeypatch):
    monkeypatch.setattr("spdlib.heads.sketch.post", lambda z: z)
    coarse, fine = (kernel_error(name, kernel, size=size, **options) for size in (16, 65536))
    assert fine < min(0.03, coarse / 4)


def test_kp_keeps_no_spectra_for_the_backward_pass():
    x, pooling, kept = features(8, 200), build("kp", 8, size=512), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()), lambda t: t):
        pooling(x[..., None])
    assert 0 < sum(kept) < 200 * 512 / 2


def test_fcbn_keeps_the_wrapped_diagonals_of_the_projected_root():
    x, pooling = features(4, 9), build("fcbn", 4, rows=5, shifts=3)
    bilinear = x @ x.mT / 9
    norm = torch.linalg.matrix_norm(bilinear, keepdim=True)
    root = norm.sqrt() * reference.newton_schulz(bilinear / norm, 5)[0]
    left, right = pooling.projections
    assert (pooling.projections.abs() == 1 / 2).all()
    g = left @ root @ right.T
    band = [g[:, j, (j + shift) % 5] for j in range(5) for shift in range(3)]
    assert_computes(pooling, x, post(torch.stack(band, 1)))


@given(half=st.integers(1, 5), positions=st.integers(1, 12), degree=st.integers(2, 4))
def test_hihca_sums_products_of_projections_of_two_scaled_layers(half, positions, degree):
    x = features(2 * half, positions)
    pooling = build("hihca", 2 * half, degree=degree, size=9, lower_degrees=True)
    assert pooling.scales.tolist() == [0.5, 1]
    assert [len(factors) for factors in pooling.factors] == list(range(2, degree + 1))
    scaled = torch.cat([pooling.scales[0] * x[:, :half], pooling.scales[1] * x[:, half:]], 1)
    terms = [math.prod(w @ scaled for w in factors).sum(2) for factors in pooling.factors]
    assert_computes(pooling, x, post(torch.cat([scaled.mean(2), *terms], 1)))


@pytest.mark.parametrize("positions", [2, 20])
def test_hihca_defaults_to_degree_2_alone_however_it_is_chunked(positions, monkeypatch):
    monkeypatch.setattr(factorised, "CPU_CHUNK", 1)
    x, pooling = features(6, positions), build("hihca", 6, size=150)
    scaled = x * pooling.scales[[0, 0, 0, 1, 1, 1], None]
    first, second = pooling.factors[0]
    assert_computes(pooling, x, post(((first @ scaled) * (second @ scaled)).sum(2)))


@pytest.mark.parametrize("positions", [3, 40])
def test_smso_is_the_normalised_deviation_along_each_direction(positions):
    x, pooling = features(5, positions, images=4), perturb(build("smso", 5, size=11))

    def standardise(z, norm):
        return torch.nn.functional.batch_norm(z, None, None, norm.weight, norm.bias, True)

    sigma = reference.covariance(standardise(x, pooling.input_norm))
    z = (pooling.weight @ sigma @ pooling.weight.T).diagonal(dim1=1, dim2=2)
    assert_computes(pooling, x, standardise(signed_root(2 * z), pooling.output_norm))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_smso_learns_running_averages_and_uses_them_for_a_lone_image(dtype):
    ours, stock = create_head("smso", 3, dim=None).pooling.input_norm, torch.nn.BatchNorm1d(3)
    x = torch.randn(5, 3) + 4
    ours(x.to(dtype)), stock(x)
    assert_close(ours(x[:1].to(dtype)).float(), stock.eval()(x[:1]))
    assert_close(ours.running_var, stock.running_var)


@pytest.mark.parametrize(("channels", "blocks"), [(12, 3), (8, 2), (5, 1)])
def test_tkpf_is_a_kronecker_projection_of_the_bilinear_matrix(channels, blocks):
    x, pooling = features(channels, 7), build("tkpf", channels, width=6, max_blocks=4)
    identity = torch.eye(blocks, dtype=torch.float64)
    projection = sum(
        torch.kron(torch.kron(right, identity), torch.kron(identity, left))
        for left, right in zip(pooling.left, pooling.right, strict=True)
    )
    assert_computes(pooling, x, post((x @ x.mT / 7).flatten(1) @ projection.T / 2))


def weighted_residuals(pooling, x, power):
    """Σᵢ a_ik (xᵢ − c_k)^power by a direct loop: (B, clusters, d)."""
    sums = x.new_zeros(len(x), *pooling.centres.shape)
    for image, position in itertools.product(range(len(x)), range(x.shape[2])):
        point = normalize(x[image, :, position], dim=0)
        shares = (pooling.weight @ point + pooling.bias[:, 0]).softmax(0)
        for k, centre in enumerate(pooling.centres):
            sums[image, k] += shares[k] * (point - centre) ** power
    return sums


def test_netvlad_equals_a_direct_loop():
    x, pooling = features(4, 5), perturb(build("netvlad", 4, clusters=3, sharpness=1.0))
    vlad = normalize(weighted_residuals(pooling, x, 1), dim=2)
    assert_computes(pooling, x, normalize(vlad.flatten(1), dim=1))


def test_netfv_equals_a_direct_loop():
    x, pooling = features(4, 5), perturb(build("netfv", 4, clusters=3, sharpness=1.0))
    moments = torch.cat([weighted_residuals(pooling, x, power) for power in (1, 2)], 2)
    assert_computes(pooling, x, post(moments.flatten(1) / 5))


def test_the_assignment_starts_as_a_soft_nearest_centre():
    pooling = build("netvlad", 4, clusters=3)
    points, shares = pooling.assign(features(4, 5)[..., None])
    expected = (-10 * torch.cdist(points, pooling.centres[None]).square()).softmax(2)
    assert_close(shares.mT.float(), expected.float())


def test_default_output_sizes():
    sizes = [32896, 8192, 12545, 5050, 8192, 2048, 32896, 4096, 9216, 16384, 16384]
    assert [create_head(name, 8).out_features for name in NAMES] == sizes


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(1, 4, 1, 1), (1, 4, 2, 3), (0, 4, 2, 3)])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_one_float64_image_or_none_trains_whatever_the_weights_dtype(name, shape, weights):
    head = create_head(name, 4, dim=None).to(weights)
    x = torch.rand(shape, dtype=torch.float64, requires_grad=True)
    output = head(x)
    output.backward(torch.randn_like(output))
    assert output.dtype == torch.float64
    assert all(t.isfinite().all() for t in [output, x.grad, *(p.grad for p in head.parameters())])


@pytest.mark.parametrize(
    ("name", "channels", "options", "message"),
    [
        ("hihca", 5, {}, "width must be even, got 5"),
        ("kp", 4, {"degree": 1}, "degree must be an integer >= 2"),
        ("fcbn", 4, {"rows": 8}, r"shifts must be at most its rows \(8\), got 16"),
    ],
)
def test_impossible_settings_are_named(name, channels, options, message):
    with pytest.raises(ValueError, match=message):
        build(name, channels, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_gpu_repeats_itself_and_agrees_with_the_cpu(name):
    pooling, x = build(name, 64).eval(), features(64, 49)[..., None]
    expected = pooling(x)
    on_gpu = copy.deepcopy(pooling).cuda()  # The CPU's graph still needs its parameters.
    output = on_gpu(x.cuda())
    assert torch.equal(output, on_gpu(x.cuda()))
    assert_close(output.cpu(), expected)
    assert_close(*(torch.autograd.grad(z[:, ::2].sum(), x) for z in (output, expected)))


@pytest.mark.parametrize("name", ["netvlad", "netfv"])
def test_a_codebook_starts_from_k_means_with_odds_of_100_to_1(name):
    pooling, x = build(name, 4, clusters=5), features(4, 50, images=4).detach()[..., None]
    with torch.no_grad():
        pooling.start_from_data(x)
    points, shares = pooling.assign(x)
    points, shares = points.flatten(0, 1), shares.mT.flatten(0, 1)
    nearest = torch.cdist(points, pooling.centres).argmin(1)
    assert torch.equal(shares.argmax(1), nearest)
    means = torch.stack([points[nearest == k].mean(0) for k in range(5)])
    assert_close(pooling.centres, means, atol=0.05, rtol=0)
    assert -shares.topk(2).values.log().diff().mean().item() == pytest.approx(math.log(100))


def test_lrbp_starts_from_the_principal_directions():
    pooling, x = build("lrbp", 5, max_width=2), features(5, 30).detach()
    with torch.no_grad():
        pooling.start_from_data(x[..., None])
    largest = torch.linalg.svdvals(x.mT.flatten(0, 1))[:2]
    assert_close((pooling.projection @ x).square().sum((0, 2)), largest**2)


def test_smso_starts_with_the_statistics_of_the_data():
    pooling, x = build("smso", 5, size=7), 3 * features(5, 9, images=20).detach()[..., None] + 1
    expected = pooling(x)
    with torch.no_grad():
        pooling.start_from_data(x)
    assert_close(pooling.eval()(x), expected)
