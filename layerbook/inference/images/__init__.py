"""From an image file, as cameras and editors write them, to a model's input."""

from layerbook.inference.images.decoding import SUFFIXES, decode, opened
from layerbook.inference.images.preprocessing import preprocessed

__all__ = ["SUFFIXES", "decode", "opened", "preprocessed"]
