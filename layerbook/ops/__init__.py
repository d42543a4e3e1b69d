"""The op graph that layers lower to and engines run. These names are for writing layers."""

from layerbook.ops import operators as operators  # which gives Value its methods
from layerbook.ops.activations import clip, relu, sigmoid, softplus
from layerbook.ops.elementwise import (
    broadcast,
    cast,
    cos,
    equal,
    erf,
    exp,
    expm1,
    floor,
    fmod,
    full,
    log,
    log1p,
    maximum,
    minimum,
    rint,
    sign,
    sin,
    sqrt,
    tanh,
    truncate_divide,
    where,
)
from layerbook.ops.graph import Value, constant
from layerbook.ops.indexing import gather, scatter
from layerbook.ops.linear import matmul
from layerbook.ops.movement import along, concat, count, flip, pad, reshape, section, transpose
from layerbook.ops.reduction import detach, log_softmax, reduce, softmax

__all__ = [
    "Value", "along", "broadcast", "cast", "clip", "concat", "constant", "cos", "count", "detach",
    "equal", "erf", "exp", "expm1", "flip", "floor", "fmod", "full", "gather", "log", "log1p",
    "log_softmax", "matmul", "maximum", "minimum", "pad", "reduce", "relu", "reshape", "rint",
    "scatter",
    "section", "sigmoid", "sign", "sin", "softmax", "softplus", "sqrt", "tanh", "transpose",
    "truncate_divide", "where",
]  # fmt: skip
