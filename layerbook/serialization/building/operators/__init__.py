"""The operators that importers build with: functions that add layers, or fold constants.

They have ONNX's names and meanings, since it specifies them most exactly, but need no ONNX package.
"""

from layerbook.serialization.building.operators import (  # noqa: F401 (they register their operators)
    arithmetic,
    attention,
    composed,
    constants,
    deformable,
    einsum,
    fourier,
    functions,
    indexing,
    integer_products,
    masks,
    movement,
    normalization,
    ordering,
    padding,
    pooling,
    products,
    quantization,
    recurrent,
    reductions,
    resizing,
    reversing,
    sampling,
    sequences,
    slicing,
    windows,
)
from layerbook.serialization.building.operators.table import OPERATORS

__all__ = ["OPERATORS"]
