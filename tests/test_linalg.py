"""spdlib.linalg against SciPy and scikit-learn."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import sklearn.covariance
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import correlated_features, output_and_gradient, relative_error

from spdlib import laws, linalg, reference
from spdlib.functional.spectral import matrix_function

SCALES = [1e-12, 1e-8, 1.0, 1e5, 1e12]
#: Each function, and the power that SciPy must take for it; None is the logarithm.
FUNCTIONS = {
    "sqrtm": (linalg.sqrtm, 0.5),
    "inv_sqrtm": (linalg.inv_sqrtm, -0.5),
    "logm": (linalg.logm, None),
    "powm": (partial(linalg.powm, power=0.3), 0.3),
    "inverse": (partial(linalg.powm, power=-1), -1),
}


def with_eigenvalues(*eigenvalues):
    u, _ = torch.linalg.qr(torch.randn(len(eigenvalues), len(eigenvalues), dtype=torch.float64))
    return u * torch.tensor(eigenvalues, dtype=torch.float64) @ u.T


def by_scipy(a, power):
    function = scipy.linalg.logm if power is None else scipy.linalg.fractional_matrix_power
    return torch.tensor(function(a.numpy(), *[power] * (power is not None)).real)


@pytest.mark.filterwarnings("ignore:logm result may be inaccurate")
@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("gap", [0, 1e-13, 1e-9, 1e-5, 0.1])
def test_values_and_gradients_at_any_scale_and_near_ties(name, scale, gap):
    function, power = FUNCTIONS[name]
    unit = with_eigenvalues(0.02, 0.02 + gap / 50, 1, 1, 1 + gap, 7)
    h = reference.covariance(torch.randn(6, 3, dtype=torch.float64))
    # The corner of f([[A, H], [0, A]]) is f's derivative along H, which is its own adjoint.
    block = torch.block_diag(unit, unit)
    block[:6, 6:] = h
    derivative = by_scipy(block, power)[:6, 6:] * scale ** ((power or 0) - 1)
    for dtype, limit in [(torch.float64, 1e-8), (torch.float32, 3e-4)]:
        a = (scale * unit).to(dtype).requires_grad_()
        output = function(a)
        assert output.dtype == dtype
        assert relative_error(output, by_scipy(scale * unit, power)) < limit
        assert relative_error(torch.autograd.grad(output, a, h.to(dtype))[0], derivative) < limit


@pytest.mark.parametrize("scale", [1e-12, 1e-6, 1.0, 30.0])
def test_expm_of_an_indefinite_matrix(scale):
    a = scale * with_eigenvalues(-2, -2, 0, 1e-15, 1e-9, 1.5)
    assert relative_error(linalg.expm(a), torch.tensor(scipy.linalg.expm(a.numpy()))) < 1e-12
    expected = output_and_gradient(lambda a: torch.matrix_exp((a + a.T) / 2), a)[1]
    assert relative_error(output_and_gradient(linalg.expm, a)[1], expected) < 1e-9


@pytest.mark.parametrize("power", [-3, 0, 1, 4, 5.0])
def test_whole_powers_of_an_indefinite_matrix(power):
    a = with_eigenvalues(-2, -2, 0.5, 2)
    expected = output_and_gradient(
        lambda a: torch.matrix_power((a + a.T) / 2, int(power)) + 0 * a, a
    )
    actual = output_and_gradient(partial(linalg.powm, power=power), a)
    torch.testing.assert_close(actual, expected)


def test_the_primitive_keeps_negative_eigenvalues_and_has_no_scale_of_its_own():
    a = with_eigenvalues(0.01, 0.1, 0.1, 3)
    assert relative_error(matrix_function(matrix_function(a, torch.log), torch.exp), a) < 1e-12
    logarithm = partial(matrix_function, f=torch.log)
    small, unit = (output_and_gradient(logarithm, scale * a)[1] for scale in (1e-8, 1))
    assert relative_error(1e-8 * small, unit) < 1e-9


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_singular_covariance_has_a_root_but_no_logarithm(dtype):
    a = linalg.covariance(correlated_features(20, 30, 9).to(dtype))
    root = linalg.sqrtm(a)
    assert relative_error(root @ root, a) < 100 * torch.finfo(dtype).eps
    with pytest.raises(ValueError, match="singular to within rounding"):
        linalg.logm(a)


@pytest.mark.parametrize("scale", SCALES)
def test_covariance_and_partial_correlation(scale):
    x = correlated_features(1, 5, 40)[0] * scale**0.5
    a = linalg.covariance(x)
    assert relative_error(a, torch.tensor(sklearn.covariance.empirical_covariance(x.T))) < 1e-12
    # The correlation of two variables after a regression on all the others.
    centred = (x - x.mean(1, keepdim=True)).T.numpy()
    residuals = centred[:, :2] - centred[:, 2:] @ np.linalg.lstsq(centred[:, 2:], centred[:, :2])[0]
    units = torch.logspace(-4, 4, 5, dtype=torch.float64)
    partial_correlation = linalg.partial_correlation((a * units * units[:, None]).float())
    assert partial_correlation[0, 1] == pytest.approx(np.corrcoef(residuals.T)[0, 1], abs=1e-5)
    assert (partial_correlation.diagonal() == 1).all()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("alpha", [0, 0.02])
@pytest.mark.parametrize("diagonal", [False, True])
def test_graphical_lasso(scale, alpha, diagonal):
    a = linalg.covariance(correlated_features(1, 10, 60)[0])
    shifted = a.numpy() + diagonal * alpha * np.eye(10)
    _, expected = sklearn.covariance.graphical_lasso(shifted, alpha, tol=1e-10, enet_tol=1e-12)
    s = linalg.graphical_lasso(scale * a, scale * alpha, *[True] * diagonal)
    assert relative_error(scale * s, torch.tensor(expected)) < 1e-6
    assert np.array_equal(s == 0, expected == 0)


EVERY = [
    *(function for function, _ in FUNCTIONS.values()),
    linalg.expm,
    linalg.partial_correlation,
    partial(linalg.graphical_lasso, alpha=0.05),
]


@pytest.mark.parametrize("function", EVERY)
def test_batches_precisions_and_derivatives(function):
    a = linalg.covariance(torch.randn(2, 3, 4, 30, dtype=torch.float64))
    assert relative_error(function(a)[1, 2], function(a[1, 2])) < 1e-9
    assert function(a[:0]).shape == (0, 3, 4, 4)
    assert function(a.bfloat16()).dtype == torch.bfloat16
    expected = function(a.float())
    with torch.autocast("cpu"):
        assert torch.equal(function(a.float()), expected)
    one = a[0, 0].requires_grad_()
    assert torch.autograd.gradcheck(function, one, eps=1e-5, atol=1e-4, fast_mode=True)
    (gradient,) = torch.autograd.grad(function(one).square().sum(), one, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(gradient.square().sum(), one)


@pytest.mark.parametrize("function", EVERY[:-1])
def test_torch_func(function):
    a = linalg.covariance(torch.randn(3, 4, 30, dtype=torch.float64))
    expected = torch.stack([torch.autograd.functional.jacobian(function, one) for one in a])
    assert relative_error(torch.func.vmap(torch.func.jacrev(function))(a), expected) < 1e-9
    with pytest.raises(ValueError, match="needs symmetric"):
        torch.func.vmap(function)(a.triu())


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize(
    ("function", "matrix", "words"),
    [
        (linalg.sqrtm, [[1, 0], [0, -1e-3]], "index [1] has a negative eigenvalue"),
        (linalg.logm, [[1, 1], [1, 1]], "index [1] is singular"),
        (linalg.inv_sqrtm, [[0, 0], [0, 0]], "index [1] is singular"),
        (partial(linalg.powm, power=0.5), [[0, 1], [1, 0]], "negative eigenvalue"),
        (partial(linalg.powm, power=-2), [[-1, 0], [0, 0]], "needs invertible matrices"),
        (linalg.sqrtm, [[1, 0.5], [0, 1]], "sqrtm needs symmetric matrices"),
        (linalg.expm, [[1, torch.nan], [0, 1]], "NaN or infinity"),
        (linalg.logm, [[1, 0], [0, torch.inf]], "NaN or infinity"),
        (linalg.partial_correlation, [[1, 0], [0, 0]], "a variance <= 0"),
        (partial(linalg.graphical_lasso, alpha=0.1), [[1, 2], [2, 1]], "negative eigenvalue"),
        (partial(linalg.graphical_lasso, alpha=0), [[1, 1], [1, 1]], "singular"),
        (partial(linalg.graphical_lasso, alpha=-1), [[1, 0], [0, 1]], "alpha must be"),
    ],
)
def test_a_matrix_outside_the_domain_is_named(function, matrix, words, scale):
    batch = scale * torch.stack([torch.eye(2), torch.tensor(matrix)])
    with pytest.raises(ValueError, match=re.escape(words)):
        function(batch)


def test_other_input_is_refused():
    for infinity in (torch.inf, -torch.inf):
        with pytest.raises(ValueError, match="NaN or infinity"):
            linalg.expm(torch.tensor([[infinity]]))
    with pytest.raises(
        ValueError, match=re.escape("square matrices (..., d, d), got shape (2, 3)")
    ):
        linalg.logm(torch.ones(2, 3))
    for other in (np.eye(2), torch.eye(2, dtype=torch.int64), torch.eye(2, dtype=torch.complex64)):
        for function in (linalg.sqrtm, linalg.partial_correlation, linalg.covariance):
            with pytest.raises(TypeError, match="real floating-point tensor"):
                function(other)


def test_the_manuals_code_runs():
    page = (Path(__file__).parents[1] / "docs/linalg.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), {})
    assert all(f"`{name}(" in page for name in linalg.__all__)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-2), (torch.float64, 1e-6)])
def test_the_gradient_reaches_the_samples_through_a_singular_root(dtype, limit):
    def by_svd(x):
        u, values, _ = torch.linalg.svd(x, full_matrices=False)
        return u * values[:, None] @ u.mT

    x = torch.randn(4, 12, 5, dtype=torch.float64)
    gradient = output_and_gradient(lambda x: linalg.sqrtm(x @ x.mT), x.to(dtype))[1]
    assert relative_error(gradient, output_and_gradient(by_svd, x)[1]) < limit
    assert output_and_gradient(linalg.sqrtm, torch.zeros(3, 3, dtype=dtype))[1].isfinite().all()


@given(st.sampled_from([1e-9, 1e-8, 1e-7, 1e-3, 1, 20]), st.sampled_from([0, -1, 3]))
def test_expms_float32_gradient_however_close_the_eigenvalues(spread, centre):
    a = torch.diag(centre + spread * torch.randn(40)).float()
    gradient = output_and_gradient(linalg.expm, a)[1]
    assert relative_error(gradient, output_and_gradient(linalg.expm, a.double())[1]) < 1e-6


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("scale", SCALES)
def test_float32_gradients_at_neighbouring_numbers(name, scale):
    first = torch.tensor([1 - 6e-8, 1, 1.5, 2 - 1e-7]) * scale
    a = torch.diag(torch.cat([first, first, first.nextafter(2 * first)]))
    actual, expected = (output_and_gradient(FUNCTIONS[name][0], m)[1] for m in (a, a.double()))
    assert relative_error(actual, expected) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_power_of_one_half_is_the_root_also_where_that_is_singular(dtype):
    a = torch.diag(torch.tensor([0, 0, 1e-3, 4], dtype=dtype))
    torch.testing.assert_close(
        output_and_gradient(partial(linalg.powm, power=0.5), a),
        output_and_gradient(linalg.sqrtm, a),
    )


def test_several_threads_give_the_same_results_on_a_large_batch(monkeypatch):
    a = linalg.covariance(torch.randn(3, 101, 22, 60))
    expected = output_and_gradient(linalg.logm, a)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    torch.testing.assert_close(output_and_gradient(linalg.logm, a), expected)
    a[2, 100, 3, 3] = torch.nan
    with pytest.raises(ValueError, match=re.escape("index [2, 100] holds NaN")):
        linalg.logm(a)


def test_matrices_of_very_different_scales_share_a_batch():
    a, scales = with_eigenvalues(1, 2, 3).float(), torch.tensor([1e-12, 1, 1e12])[:, None, None]
    torch.testing.assert_close(
        linalg.inv_sqrtm(scales * a) * scales.sqrt(), linalg.inv_sqrtm(a).expand(3, 3, 3)
    )
    skewed = scales * a
    skewed[0, 0, 1] += 1e-13
    with pytest.raises(ValueError, match=re.escape("index [0] is not")):
        linalg.inv_sqrtm(skewed)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_frechet_mean_converges(dtype):
    a = linalg.covariance(correlated_features(37, 7, 30).to(dtype))
    cancelled = linalg.logm(a) + linalg.logm(linalg.powm(a, -1))
    assert relative_error(linalg.expm(cancelled), torch.eye(7).expand_as(a)) < 1e-3
    mean = a.mean(0)
    for _ in range(60):
        root, whitener = linalg.sqrtm(mean), linalg.inv_sqrtm(mean)
        tangent = linalg.logm(whitener @ a @ whitener).mean(0)
        mean = root @ linalg.expm(tangent) @ root
    assert tangent.norm() < 1000 * torch.finfo(dtype).eps


def test_expm_refuses_asymmetry_that_is_more_than_rounding():
    for scale in (1e-4, 1, 1e12):
        with pytest.raises(ValueError, match="expm needs symmetric matrices"):
            linalg.expm(scale * torch.tensor([[1, 0.5], [0, 1]]))


def test_the_primitive_passes_a_plain_gradcheck():
    a = with_eigenvalues(1, 1, 3).requires_grad_()
    assert torch.autograd.gradcheck(partial(matrix_function, f=torch.sqrt), a)


ON_SQRTM = """
from spdlib import linalg
from spdlib.heads import Pooling

class Root(Pooling):
    def __init__(self, channels):
        super().__init__()
        self.out_features = channels**2

    def forward(self, x):
        return linalg.sqrtm(linalg.covariance(x.flatten(2))).flatten(1)
"""


def test_a_head_built_on_sqrtm_obeys_the_laws(tmp_path, capsys):
    (tmp_path / "root.py").write_text(ON_SQRTM)
    assert laws.check(f"{tmp_path / 'root.py'}:Root"), capsys.readouterr().out


def test_input_and_output_may_be_changed_in_place_afterwards():
    def overwriting(leaf):
        a = leaf.clone()
        result = linalg.logm(a)
        a.zero_()
        return result.add_(1)

    a = with_eigenvalues(1, 2, 3)
    gradient, expected = (output_and_gradient(f, a)[1] for f in (overwriting, linalg.logm))
    torch.testing.assert_close(gradient, expected)


@pytest.mark.parametrize("power", [1e-5, -1e-3, 0.011])
def test_the_float32_gradient_of_a_tiny_power(power):
    a, f = with_eigenvalues(1, 1, 2, 30), partial(linalg.powm, power=power)
    actual, expected = (output_and_gradient(f, m)[1] for m in (a.float(), a))
    assert relative_error(actual, expected) < 1e-5
