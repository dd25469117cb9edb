"""The probe: a head and a classifier fitted in closed form on a frozen model's features.

docs/probe.md describes the method. `classifier` is the way in, and reads from top to bottom.
`vectors` pools the features, `ridge` and `iterative` solve for the classifier, and `held_out`
decides which images judge a solution.
"""


def working_bytes(images: int, features: int, classes: int) -> tuple[int, int]:
    """This has moved to `spdlib.training.limits.probe_bytes`."""
    from importlib import import_module

    return import_module("spdlib.training.limits").probe_bytes(images, features, classes)
