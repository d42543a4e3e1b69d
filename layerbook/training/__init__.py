"""Training: `Trainer` takes one step, and `fit` runs the loop around it."""

from layerbook.training.fitting import fit
from layerbook.training.history import Epoch, History
from layerbook.training.trainer import Trainer

__all__ = ["Epoch", "History", "Trainer", "fit"]
