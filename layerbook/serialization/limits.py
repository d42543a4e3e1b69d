"""The most that a model file of any format may ask for. Each lies well above real models."""

from collections.abc import Sequence
from math import prod

from layerbook.errors import FormatError
from layerbook.jsontext import DEEPEST, MOST_LAYERS
from layerbook.tensor import MOST_AXES

GIB = 2**30
MOST_FILE_BYTES = 2 * GIB  # of a JSON, zip or ONNX file; protobuf can hold no more
MOST_UNPACKED_BYTES = 16 * GIB  # of a weights file, or of all that a model file unpacks to
MOST_TENSOR_VALUES = 2**31 - 1  # VGG's largest has a twentieth of this

__all__ = [
    "DEEPEST",
    "MOST_AXES",
    "MOST_FILE_BYTES",
    "MOST_LAYERS",
    "MOST_TENSOR_VALUES",
    "MOST_UNPACKED_BYTES",
    "check_size",
    "tensor_values",
]


def check_size(what: str, size: int, most: int) -> None:
    """Refuse more than `most` bytes, before they are read or unpacked."""
    if size > most:
        raise FormatError(f"{what} has {size:,} bytes, and the limit is {most:,}")


def tensor_values(what: str, shape: Sequence[int]) -> int:
    """How many values a declared shape holds. Refuses too many, before room is made for them."""
    if len(shape) > MOST_AXES:
        raise FormatError(f"{what} has {len(shape)} axes, and the limit is {MOST_AXES}")
    if any(length < 0 for length in shape):
        raise FormatError(f"{what} has a negative length in its shape {list(shape)!r:.80}")
    if prod(length or 1 for length in shape) > MOST_TENSOR_VALUES:
        raise FormatError(
            f"{what} has shape {list(shape)!r:.80}, and the limit is {MOST_TENSOR_VALUES:,} values"
        )
    return prod(shape)
