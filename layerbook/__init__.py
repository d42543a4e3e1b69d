"""Neural networks as readable, schema-checked JSON, with a fast engine to run them."""

from importlib import import_module
from typing import TYPE_CHECKING

from layerbook import layers, ops
from layerbook.compiled import CompiledLayer, Gradients
from layerbook.errors import DeviceError, FormatError, LayerbookError, ShapeError, WeightsError
from layerbook.layers import tasks
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Shared, Weight
from layerbook.layers.lowering import Scope
from layerbook.serialization import load, save
from layerbook.serialization.pytorch import from_torch
from layerbook.tensor import Tensor
from layerbook.training import History, Trainer, fit

if TYPE_CHECKING:
    from layerbook.inference import evaluate, run
    from layerbook.quantizing import quantize
    from layerbook.tuning import train
else:

    def __getattr__(name):
        packages = {
            "run": "inference",
            "evaluate": "inference",
            "quantize": "quantizing",
            "train": "tuning",
        }
        if name not in packages:
            raise AttributeError(f"module 'layerbook' has no attribute {name!r}")
        # Only now, because they bring Pillow.
        return getattr(import_module(f"layerbook.{packages[name]}"), name)


from_json = Layer.from_json

__all__ = [
    "CompiledLayer",
    "DeviceError",
    "FormatError",
    "Gradients",
    "History",
    "Layer",
    "LayerbookError",
    "Scope",
    "ShapeError",
    "Shared",
    "Tensor",
    "Trainer",
    "Weight",
    "WeightsError",
    "evaluate",
    "fit",
    "from_json",
    "from_torch",
    "layers",
    "load",
    "ops",
    "quantize",
    "register",
    "run",
    "save",
    "tasks",
    "train",
]
