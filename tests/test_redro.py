import pytest
import torch
from support import assert_agrees, correlated_features, output_and_gradient, relative_error

from spdlib import create_head, reference
from spdlib.functional import roots
from spdlib.functional.redro import redro
from spdlib.functional.triangle import symmetric_matrix

HEADS = ["mpn_cov", "deepcov", "deepkspd", "isqrt_cov", "improved_bcnn"]


def seeded(function, seed=3):
    def call(x):
        torch.manual_seed(seed)
        return function(x)

    return call


def permutation(d, seed=3):
    return torch.randperm(d, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("k", [2, 3, 12])
@pytest.mark.parametrize("name", HEADS)
def test_equals_the_dense_masked_formula(name, k):
    head = create_head(name, 24, dim=None, redro=k)

    def literal(x):
        return getattr(reference, name)(x, mask=reference.redro_mask(permutation(24), k, x.dtype))

    assert_agrees(seeded(lambda x: head(x[..., None])), literal, correlated_features(2, 24, 30))
    few = correlated_features(2, 24, 5)
    assert relative_error(seeded(head)(few[..., None]), literal(few)) < 1e-6


def test_equals_the_four_phases_with_p_and_s():
    order = permutation(12)
    assert_agrees(
        lambda x: redro(x, roots.deepcov, order, 3),
        lambda x: reference.upper_triangle(reference.redro(x, torch.log, order, 3)),
        correlated_features(2, 12, 30),
    )


def test_the_gradient_follows_equations_8_13_and_15():
    x, order = correlated_features(2, 12, 30), permutation(12)
    p, s = reference.redro_matrices(order, 3, x.dtype)
    y = p @ (x - x.mean(-1, keepdim=True))
    a = p.T @ (y @ y.mT / 30 * s) @ p

    def normalise(a):
        root = reference.matrix_function(reference.with_ridge(a, 1e-3), torch.sqrt)
        return reference.upper_triangle(root)

    _, grad_a = output_and_gradient(normalise, a)
    grad_c = p @ grad_a @ p.T  # (8)
    grad_y = (s * (grad_c + grad_c.mT)) @ y / 30  # (13), for a covariance
    _, gradient = output_and_gradient(lambda x: redro(x, roots.mpn_cov, order, 3), x)
    assert relative_error(gradient, p.T @ grad_y) < 1e-8  # (15)


@pytest.mark.parametrize("name", HEADS)
def test_one_group_is_the_formula_without_a_mask(name):
    head = create_head(name, 8, dim=None, redro=1)
    assert_agrees(head, getattr(reference, name), correlated_features(2, 8, 20))


def test_one_group_is_unchanged_by_its_permutation():
    x = correlated_features(2, 8, 20)
    assert relative_error(redro(x, roots.mpn_cov, permutation(8), 1), roots.mpn_cov(x)) < 1e-10


def test_each_step_draws_new_groups_that_the_seed_reproduces():
    head, x = create_head("mpn_cov", 16, dim=None, redro=4), torch.randn(1, 16, 5, 5)
    steps = seeded(lambda x: torch.cat([head(x) for _ in range(3)]))
    kept = symmetric_matrix(steps(x)) != 0
    assert (kept.sum(-1) == 4).all()
    assert len(kept.unique(dim=0)) == 3
    assert torch.equal(steps(x), steps(x))


def test_the_two_rules_for_evaluation():
    x = correlated_features(2, 8, 20)
    fixed = reference.redro_mask(torch.arange(8), 2, x.dtype)
    for rule, mask in [("full", 1.0), ("fixed", fixed)]:
        head = create_head("mpn_cov", 8, dim=None, redro=2, redro_eval=rule).eval()
        assert relative_error(head(x[..., None]), reference.mpn_cov(x, mask=mask)) < 1e-9


def test_the_scaled_rule_weighs_each_entry_by_its_chance_of_being_kept():
    x = correlated_features(1, 6, 20)
    head = create_head("mpn_cov", 6, dim=None, redro=2, redro_eval="scaled")
    chance = torch.cat([head(x) != 0 for _ in range(500)]).double().mean(0)
    assert (head.eval()(x) / reference.mpn_cov(x) - chance).abs().max() < 0.1
