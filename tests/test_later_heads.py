"""The heads that the papers don't compare, against their formulas."""

from functools import partial

import pytest
import torch
from support import assert_agrees, correlated_features, relative_error
from torch.nn import functional

from spdlib import create_head, reference
from spdlib.functional import roots


@pytest.mark.parametrize("products", [False, True])
@pytest.mark.parametrize("power", [1, 2, 7, 150, 1000])
@pytest.mark.parametrize(("d", "n"), [(15, 49), (33, 9)])
def test_maxexp(d, n, power, products):
    fast = partial(roots.maxexp, power=power, products=products)
    assert_agrees(fast, partial(reference.maxexp, power=power), correlated_features(2, d, n))


@pytest.mark.parametrize(("d", "n"), [(6, 40), (12, 5), (12, 12)])
def test_g2denet_is_the_root_of_the_gaussians_matrix(d, n):
    x = correlated_features(2, d, n)
    mean, one = x.mean(2, keepdim=True), torch.ones(2, 1, 1)
    top = torch.cat([reference.covariance(x) + mean @ mean.mT, mean], 2)
    embedding = torch.cat([top, torch.cat([mean.mT, one], 2)], 1)
    root = create_head("g2denet", d, dim=None).matrix(x.float()).double()
    assert relative_error(root @ root, embedding) < 1e-6
    assert torch.linalg.eigvalsh(root).min() > -1e-6


def test_deepbdc():
    head = create_head("deepbdc", 9, dim=None)
    assert_agrees(head, reference.deepbdc, correlated_features(2, 9, 20))


def test_gem_is_a_power_mean_that_does_not_overflow():
    head, x = create_head("gem", 5), torch.randn(2, 5, 9, dtype=torch.float64)
    assert_agrees(head, lambda x: x.clamp_min(1e-6).pow(3).mean(2).pow(1 / 3), x)
    assert relative_error(head(1e20 * x.abs().float()), 1e20 * head(x.abs())) < 1e-6


def test_moment_probing():
    head = create_head("moment_probing", 6, groups=3, width=11, layout="tokens").double()
    pooling, tokens = head.pooling, torch.randn(1, 20, 6, dtype=torch.float64)
    with torch.no_grad():
        pooling.norm.bias.normal_()  # Without a bias the overall mean would be 0 already.
    groups = [pooling.norm(group) for group in pooling.projection(tokens[0]).split(11, 1)]
    groups = [group - group.mean() for group in groups]
    image = torch.stack([functional.normalize(groups[i].T @ groups[i + 1], dim=0) for i in (0, 1)])
    first, _, second = pooling.convolutions
    hidden = functional.gelu(functional.conv2d(image, first.weight, stride=2))
    expected = functional.conv2d(hidden, second.weight, stride=2).flatten()
    assert relative_error(head(tokens)[0], expected) < 1e-12
    assert create_head("moment_probing", 768).out_features == 2883
