"""Training: the loop in `fitting`, and the choice of its loss in `objective`."""

from layerbook.training.fitting import fit

__all__ = ["fit"]
