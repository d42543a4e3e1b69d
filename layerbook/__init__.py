"""Neural networks as readable, schema-checked JSON, with a fast engine to run them."""

from layerbook import layers, ops
from layerbook.compiled import CompiledLayer, Gradients
from layerbook.errors import DeviceError, FormatError, LayerbookError, ShapeError, WeightsError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Shared, Weight
from layerbook.layers.lowering import Scope
from layerbook.serialization import load, save
from layerbook.tensor import Tensor
from layerbook.training import fit

from_json = Layer.from_json

__all__ = [
    "CompiledLayer",
    "DeviceError",
    "FormatError",
    "Gradients",
    "Layer",
    "LayerbookError",
    "Scope",
    "ShapeError",
    "Shared",
    "Tensor",
    "Weight",
    "WeightsError",
    "fit",
    "from_json",
    "layers",
    "load",
    "ops",
    "register",
    "save",
]
