"""The intervals cover what they claim, and are no wider than they need to be."""

import numpy as np
import pytest
from scipy.stats import ttest_rel

from spdlib.report.intervals import accuracy_interval, paired_difference


@pytest.mark.parametrize(("images", "seed_noise"), [(10, 0), (60, 0.1), (2000, 0.1)])
def test_equal_heads_are_seldom_told_apart(images, seed_noise):
    """Each head has its own hard images and its own luck with each seed."""
    generator = np.random.default_rng(0)

    def head():
        return generator.normal(size=images) + seed_noise * generator.normal(size=(5, 1)) > 0

    alarms = covered = 0
    for _ in range(400):
        gap = head()
        verdicts = {paired_difference(head(), gap, comparisons=3).verdict for _ in range(3)}
        alarms += verdicts != {"within the noise"}
        accuracy = accuracy_interval(gap)
        covered += accuracy.low <= 50 <= accuracy.high
    assert alarms / 400 < 0.06 and 0.94 < covered / 400 < 1


def test_on_many_images_it_is_the_paired_t_interval():
    a, b = np.random.default_rng(0).random((2, 3000)) < [[0.8], [0.7]]
    ours, scipys = paired_difference(a, b), ttest_rel(100.0 * a, 100.0 * b).confidence_interval()
    assert (ours.low, ours.high) == pytest.approx(tuple(scipys), abs=0.02)
    assert (ours.verdict, paired_difference(b, a).verdict) == ("higher", "lower")


def test_a_few_images_that_agree_prove_nothing():
    right, mostly = np.ones((50, 20), bool), np.tile(np.arange(20) < 18, (50, 1))
    assert paired_difference(right, mostly).verdict == "within the noise"
    accuracy = accuracy_interval(right)
    assert (accuracy.mean, accuracy.low, accuracy.high) == (100, pytest.approx(80, abs=1), 100)


def test_copies_of_an_image_count_once():
    hits = np.arange(40) < 30
    copied = accuracy_interval(hits.repeat(5), groups=np.arange(40).repeat(5))
    assert vars(copied) == pytest.approx(vars(accuracy_interval(hits)))


def test_weights_give_the_mean_recall():
    common = np.arange(96) < 86
    assert accuracy_interval(
        common, weights=np.where(common, 1 / 86, 1 / 10)
    ).mean == pytest.approx(50)
