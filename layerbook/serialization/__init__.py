"""Model files: ours, with their weights, MindsEye's and ONNX."""

from layerbook.serialization.files import load, save

__all__ = ["load", "save"]
