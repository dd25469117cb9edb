import numpy as np
import pytest
import torch
from sklearn.covariance import graphical_lasso
from support import correlated_features, output_and_gradient, relative_error

from spdlib import create_head, reference
from spdlib.functional.sice import sice, sparse_inverse
from spdlib.laws.tools import random_like


def scaled_covariance(x):
    sigma = reference.covariance(x)
    return x.shape[1] * sigma / reference.trace(sigma)


FEATURES = {
    "white": lambda d, n: torch.randn(1, d, n, dtype=torch.float64),
    "correlated": lambda d, n: correlated_features(1, d, n),
    "uneven": lambda d, n: correlated_features(1, d, n) * torch.logspace(-1, 0, d)[:, None],
    "dead channels": lambda d, n: correlated_features(1, d, n) * (torch.arange(d) > 2)[:, None],
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("kind", FEATURES)
@pytest.mark.parametrize("sparsity", [0.01, 0.1])
def test_matches_scikit_learn(kind, sparsity):
    x = FEATURES[kind](16, 100)
    # scikit-learn doesn't penalise the diagonal; adding λI to its input does.
    c = scaled_covariance(x)[0].numpy() + sparsity * np.eye(16)
    s = torch.tensor(graphical_lasso(c, sparsity, tol=1e-8, enet_tol=1e-10, max_iter=200)[1])
    output = create_head("sice", 16, dim=None, sparsity=sparsity)(x.float()[..., None])
    assert relative_error(output, reference.upper_triangle(s / s.trace().sqrt())) < 1e-3
    assert (output == 0).float().mean() > 0.05


@pytest.mark.parametrize("kind", FEATURES)
@pytest.mark.parametrize("sparsity", [0.001, 0.01, 0.3])
def test_optimality_conditions_with_fewer_positions_than_channels(kind, sparsity):
    c = scaled_covariance(FEATURES[kind](24, 16))
    s = sparse_inverse(c, sparsity)
    subgradient = (s.inverse() - c) / sparsity
    assert torch.linalg.eigvalsh(s).min() > 0
    assert (s == 0).any()
    assert (subgradient - s.sign())[s != 0].abs().max() < 1e-3
    assert subgradient[s == 0].abs().max() < 1 + 1e-3


def test_the_gradient_is_that_of_the_literal_iteration_run_to_convergence():
    x = correlated_features(2, 8, 40)
    literal = output_and_gradient(lambda x: reference.sice(x, 0.05, rho=0.2, iterations=400), x)
    for actual, expected in zip(
        output_and_gradient(lambda x: sice(x, 0.05), x), literal, strict=True
    ):
        assert relative_error(actual, expected) < 1e-6


def test_a_loss_on_the_zeros_alone_has_no_gradient():
    x = correlated_features(1, 8, 40).requires_grad_()
    output = sice(x, 0.1)
    output.backward((output == 0).double())
    assert (output == 0).any()
    assert not x.grad.any()


@pytest.mark.filterwarnings("error")
def test_a_tiny_sparsity_has_the_right_gradient_with_fewer_positions_than_channels():
    x, direction = correlated_features(1, 16, 9).float(), torch.randn(1, 16, 9).double()
    output, gradient = output_and_gradient(lambda x: sice(x, 1e-6), x)
    ahead, behind = (sice(x.double() + step * direction, 1e-6) for step in (1e-5, -1e-5))
    slope = ((ahead - behind) * random_like(output)).sum() / 2e-5
    assert relative_error((gradient * direction).sum(), slope) < 1e-2
