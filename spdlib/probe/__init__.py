"""The probe: a head and a classifier fitted in closed form on a frozen backbone's features.

docs/probe.md describes the method. `pooled` turns features into vectors, `ridge` and `iterative`
solve for the classifier, `held_out` judges a solution, and `fit` puts them together.
"""

from spdlib.probe.fit import Probe, Trial, working_bytes

__all__ = ["Probe", "Trial", "working_bytes"]
