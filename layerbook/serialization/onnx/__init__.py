"""ONNX files, in and out. Needs the `onnx` extra."""

from importlib.util import find_spec

from layerbook.errors import LayerbookError

if find_spec("onnx") is None:
    raise LayerbookError('ONNX files need an extra: pip install "layerbook[onnx]"')

from layerbook.serialization.onnx.reading import read
from layerbook.serialization.onnx.writing import to_bytes

__all__ = ["read", "to_bytes"]
