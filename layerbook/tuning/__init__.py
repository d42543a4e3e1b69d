"""From a model and a folder of photos, with a subfolder for each class, to a new classifier."""

from layerbook.tuning.config import TrainConfig
from layerbook.tuning.job import Tuning, train

__all__ = ["TrainConfig", "Tuning", "train"]
