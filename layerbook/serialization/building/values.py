"""What a graph's tensors become: constants, shape tensors and variables."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from layerbook.dims import Dim, Length
from layerbook.errors import FormatError
from layerbook.layers import Layer
from layerbook.ops.graph import FLOAT, Array, DType, Shape
from layerbook.serialization import limits

FIX_SIZE = "export the model again for a fixed input size"
MOST_SYMBOLIC = 256  # elements of a shape tensor


@dataclass(eq=False)
class Variable:
    """A tensor that exists only when the model runs: an input, or the output of a layer."""

    shape: Shape  # with a Dim for each free length
    dtype: DType
    name: str
    layer: Layer | None = None
    inputs: tuple["Variable", ...] = ()
    module: str | None = None  # the path of the module that it was made in, if that is known
    position: int | None = None  # among several outputs. Its one input then stands for them all.

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Unranked(Variable):
    """An output of a model whose rank depends on the inputs' sizes. Its `shape` means nothing."""


def layer_of(step: Variable) -> Layer:
    assert step.layer is not None
    return step.layer


def maker(x: Variable) -> Variable:
    """The variable that has the layer which gives x: x itself, unless it is one of several."""
    return x if x.position is None else x.inputs[0]


@dataclass(eq=False)
class ShapeTensor:
    """A small tensor that is computed from free lengths, such as the output of a Shape node."""

    elements: Array  # of objects: numbers, Dims and, if `dtype` is a float, `lengths.Ratio`s
    dtype: DType

    @property
    def shape(self) -> Shape:
        return self.elements.shape

    @property
    def ndim(self) -> int:
        return self.elements.ndim


Static: TypeAlias = Array | ShapeTensor  # known without the inputs' data
Operand: TypeAlias = Array | ShapeTensor | Variable


def static(elements: Iterable[Any], shape: Shape, dtype: DType) -> Static:
    """A constant if every element is a number, and otherwise a shape tensor."""
    array = np.fromiter(elements, object).reshape(shape)
    is_constant = all(isinstance(n, int | float) for n in array.flat)
    return array.astype(dtype) if is_constant else ShapeTensor(array, dtype)


def elements_of(x: Static) -> Array:
    return x.elements if isinstance(x, ShapeTensor) else x.astype(object)


def integers(values: Static | Sequence[int]) -> list[Length]:
    """A tensor or an attribute that has a few whole numbers, or free lengths, for each axis."""
    x = values if isinstance(values, ShapeTensor) else np.asarray(values)
    size = int(np.prod(x.shape))
    if size > 2 * limits.MOST_AXES or (size and x.dtype.kind not in "iu"):
        raise FormatError(f"needs a few whole numbers, got {size} of type {x.dtype}")
    return list(elements_of(x).flat)


def is_fixed(*lengths: Length) -> bool:
    return not any(isinstance(n, Dim) for n in lengths)


def axis_in(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise FormatError(f"there is no axis {axis} in a tensor of rank {rank}")
    return int(axis % rank)


def number(value: Any) -> float:
    """The shortest decimal that stands for this number: 0.1, not 0.10000000149."""
    array = np.reshape(value, ())
    return float(array if array.dtype != FLOAT else str(array[()]))
