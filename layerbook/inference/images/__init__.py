"""From an image file, as cameras and editors write them, to a model's input."""

from layerbook.inference.images.decoding import SUFFIXES, decode, opened
from layerbook.inference.images.geometry import Geometry
from layerbook.inference.images.preprocessing import preprocessed, upright

__all__ = ["SUFFIXES", "Geometry", "decode", "opened", "preprocessed", "upright"]
