"""Comparisons that several test files make."""

import torch

from spdlib.laws.tools import output_and_gradient, relative_error


def assert_agrees(fast, literal, x):
    """The project's tolerance: 1e-6 in float64; in float32 2e-5, or thrice the literal error."""
    x = x.float().double()
    expected, expected_gradient = output_and_gradient(literal, x)
    output, gradient = output_and_gradient(fast, x)
    assert relative_error(output, expected) < 1e-6
    assert relative_error(gradient, expected_gradient) < 1e-6
    # With many steps the literal formula diverges in float32, which must excuse nothing.
    literal_error = min(1e-2, relative_error(literal(x.float()), expected))
    assert relative_error(fast(x.float()), expected) < max(2e-5, 3 * literal_error)


def correlated_features(batch, d, n):
    """Non-negative features (B, d, n) with a decaying spectrum, like a network's."""
    mixing = torch.randn(d, d, dtype=torch.float64) / torch.arange(1, d + 1).sqrt()
    return torch.nn.functional.softplus(mixing @ torch.randn(batch, d, n, dtype=torch.float64), 4)
