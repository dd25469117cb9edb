"""Use a finished run. This needs a plain install, and neither the training data nor a network.

`trained` loads and saves a model, and `predictions` applies it to images. `familiar` notices
images unlike the training images, and `device` chooses where to compute.
"""

from spdlib.inference.predictions import Predictions, embed, predict
from spdlib.inference.trained import TrainedModel, check_spec, load_model, save_model

__all__ = [
    "Predictions",
    "TrainedModel",
    "check_spec",
    "embed",
    "load_model",
    "predict",
    "save_model",
]
