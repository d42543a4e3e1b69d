"""The launch of attention's one kernel, which never writes its scores to memory."""

from collections.abc import Sequence

import numpy as np

from layerbook.engines.buffers import Buffer, round_up
from layerbook.engines.gpu.loops import GpuEpilogue, power_of_two
from layerbook.engines.gpu.runtime import Command
from layerbook.engines.gpu.source import Kernel, code
from layerbook.ops.attention import Attention

# A tile's side, in bytes. With it, a block needs under the 32 KB of shared memory that every
# OpenCL device has.
_SIDE = 256


def attend(op: Attention, arrays: Sequence[Buffer], epilogue: GpuEpilogue) -> list[Command]:
    *batch, queries, width = shape = epilogue.out.shape
    (keys, depth), dtype = arrays[1].shape[-2:], epilogue.dtype
    side = _SIDE // dtype.itemsize
    tile, columns = min(max(power_of_two(queries), 16), side), min(round_up(width, 16), 2 * side)
    flags = ["CAUSAL"] * op.causal + ["CAPPED"] * bool(op.cap)
    kernel, strides = Kernel(*flags, TILE=tile, COLUMNS=columns), {}
    names = ["q", "k", "v", *["mask"] * op.masked, *["bias"] * op.biased]
    for name, x in zip(names, arrays, strict=True):
        kernel.array(name, x)
        *strides[name], row, column = x.broadcast((*batch, *x.shape[-2:])).strides
        kernel.numbers.update({f"{name}_row": row, f"{name}_column": column})
    kernel.numbers.update(queries=queries, keys=keys, depth=depth, width=width)
    with np.errstate(over="ignore"):
        numbers = np.array([op.scale / (op.cap or 1), op.cap or 1, op.masked_score]).astype(dtype)
    kernel.numbers.update(zip(("scale", "cap", "masked_score"), numbers))
    heads = kernel.walk("batch", tuple(batch), strides, range(len(batch)))
    kernel.walk("element", shape, epilogue.add_to(kernel), range(len(shape)))
    groups = heads * -(-queries // tile) * -(-width // columns)
    return [kernel.launch(epilogue.named("attention"), code("attention"), groups)]
