"""Outputs and gradients of the iSICE authors' code (csiro-robotics/iSICE).

They were computed in float64, with its random jitter set to zero. `golden/` holds one image and
three heads from each of the two smaller files in ../shared/golden.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import relative_error

from spdlib import create_head, reference
from spdlib.functional import isice, roots

FUNCTIONS = {"isqrt_cov": roots.isqrt_cov, "precision": roots.precision, "isice": isice.isice}
PATHS = {
    "head": lambda name, x, options: create_head(name, x.shape[1], dim=None, **options)(x),
    "eigh": lambda name, x, options: FUNCTIONS[name](x.flatten(2), products=False, **options),
    "products": lambda name, x, options: FUNCTIONS[name](x.flatten(2), products=True, **options),
    "reference": lambda name, x, options: getattr(reference, name)(x.flatten(2), **options),
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("file", ["d24_n49", "d48_n25"])
def test_the_committed_cases(file, path):
    assert_matches(Path(__file__).parent / "golden" / f"{file}.npz", path)


@pytest.mark.shared
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("file", ["d24_n49", "d48_n25", "d256_n196"])
def test_all_cases(shared, file, path):
    assert_matches(shared / "golden" / f"{file}.npz", path)


def assert_matches(file, path):
    golden = np.load(file)
    cases = json.loads(str(golden["cases"]))
    assert cases
    for i, case in enumerate(cases):
        x = torch.tensor(golden["x"], dtype=torch.float64, requires_grad=True)
        expected = torch.tensor(golden[f"output_{i}"])
        output = PATHS[path](case["head"], x, case["options"])
        output.backward(torch.tensor(golden["grad_output"], dtype=torch.float64))
        assert relative_error(output, expected) < 1e-6
        assert relative_error(x.grad, torch.tensor(golden[f"grad_input_{i}"])) < 1e-6
        assert (
            relative_error(PATHS[path](case["head"], x.float(), case["options"]), expected) < 2e-5
        )
