"""PyTorch's tensors and types as NumPy's."""

import numpy as np
import torch

from layerbook.errors import FormatError
from layerbook.ops.graph import FLOAT, Array, DType

_NAMES = "float16", "float32", "float64", "bool", "uint8", "int8", "int16", "int32", "int64"
_TYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES} | {torch.bfloat16: FLOAT}


def dtype_of(dtype: torch.dtype) -> DType:
    """bfloat16 is widened to float32."""
    if dtype not in _TYPES:
        raise FormatError(f"the type {dtype} is not supported")
    return _TYPES[dtype]


def torch_type(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def array_of(x: torch.Tensor) -> Array:
    """A copy, which later changes to the tensor do not reach."""
    if x.is_meta or x.layout != torch.strided:
        raise FormatError("a sparse tensor, or one on the meta device, is not supported")
    dtype = torch_type(dtype_of(x.dtype))
    copy = x.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    return np.asarray(copy.numpy())
