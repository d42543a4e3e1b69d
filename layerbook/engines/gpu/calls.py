"""Translates pooling and convolution ops into cuDNN calls on dense arrays."""

from collections.abc import Sequence
from ctypes import byref, c_double, c_float, c_size_t, c_void_p
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from layerbook.engines.buffers import Buffer
from layerbook.engines.gpu.cudnn import DATA_TYPES, CudnnEnum
from layerbook.engines.gpu.handles import Handles
from layerbook.engines.gpu.rewrites import MaxGradient
from layerbook.engines.gpu.runtime import Addresses, Runtime, Work
from layerbook.engines.gpu.windows import planar
from layerbook.errors import DeviceError
from layerbook.ops.graph import DOUBLE, FLOAT, HALF, DType, Op
from layerbook.ops.linear import Convolution, ConvolutionWeightGradient, TransposedConvolution
from layerbook.ops.pooling import Pool
from layerbook.ops.windows import Bins, Covering, Sliding, Windows, down_and_across

DIRECTIONS = {
    Convolution: "Forward",
    TransposedConvolution: "BackwardData",
    ConvolutionWeightGradient: "BackwardFilter",
}
_MOST_WORKSPACE = 2**30


@dataclass(frozen=True)
class CudnnCall:
    name: str
    handles: Handles
    function: str
    arguments: tuple[Any, ...]  # a Buffer stands for its address
    parameter_bytes = 0

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(x for x in self.arguments if isinstance(x, Buffer)))

    @property
    def signature(self) -> object:
        return self.name

    def bound(self, runtime: Runtime, places: Addresses) -> Work:
        def address(x: Buffer) -> Any:
            memory, offset = places[x.block]
            return memory.data.ptr + offset + x.start * x.dtype.itemsize

        arguments = (address(x) if isinstance(x, Buffer) else x for x in self.arguments)
        return partial(self.handles.call, self.function, *arguments)


def _regular(windows: Sequence[Windows]) -> list[Sliding] | None:
    """The windows of 2 or 3 axes if cuDNN can express them (symmetric padding), else None."""
    if len(windows) not in (1, 2, 3):
        return None
    axes = []
    for axis in down_and_across(windows) if len(windows) == 1 else windows:
        if isinstance(axis, Bins) and axis.length and axis.length % axis.count == 0:
            size = axis.length // axis.count
            axis = Sliding(axis.length, axis.count, size, size)
        if not isinstance(axis, Sliding) or axis.before < 0:
            return None
        if (axis.length + 2 * axis.before - axis.span) // axis.stride + 1 != axis.count:
            return None
        axes.append(axis)
    return axes


class Pooling(NamedTuple):
    mode: int
    backward: bool
    axes: list[Sliding]
    alpha: int = 1

    @property
    def elements(self) -> int:
        return prod(axis.size for axis in self.axes)

    @property
    def is_maximum(self) -> bool:
        return self.mode == CudnnEnum.POOLING_MAX_DETERMINISTIC

    @property
    def name(self) -> str:
        return f"cuDNN pooling {'backward' if self.backward else 'forward'}"


def as_pooling(op: Op) -> Pooling | None:
    if not isinstance(op, Pool | MaxGradient):
        return None
    spread = [axis.windows for axis in op.windows if isinstance(axis, Covering)]
    axes = _regular(spread if len(spread) == len(op.windows) else op.windows)
    # cuDNN accepts a window of nothing but padding, and answers with nonsense.
    if not axes or any(axis.span > axis.size or axis.before >= axis.size for axis in axes):
        return None
    if isinstance(op, MaxGradient) or op.mode == "Max":
        return Pooling(CudnnEnum.POOLING_MAX_DETERMINISTIC, isinstance(op, MaxGradient), axes)
    padded = Pooling(CudnnEnum.POOLING_AVERAGE_COUNT_INCLUDE_PADDING, bool(spread), axes)
    if op.mode == "Sum":
        return padded._replace(alpha=padded.elements)
    if op.mode != "Avg":
        return None
    if all((axis.divisors() == axis.size).all() for axis in axes):
        return padded
    if not any(axis.count_padding for axis in axes):
        return padded._replace(mode=CudnnEnum.POOLING_AVERAGE_COUNT_EXCLUDE_PADDING)
    return None


def as_convolution(op: Op) -> tuple[list[Sliding], int] | None:
    """A convolution's windows and group count, or None if cuDNN cannot express it."""
    forward = getattr(op, "forward", op)
    if isinstance(forward, Convolution) and (axes := _regular(forward.windows)):
        return axes, forward.groups
    return None


@dataclass(frozen=True)
class CudnnCalls:
    """Builds calls for one dtype and layout. Methods raise DeviceError if cuDNN refuses.

    Every array is dense in that layout, so only a buffer's shape and its start are looked at.
    """

    handles: Handles
    dtype: DType
    channels_last: bool
    tf32: bool = False

    def _array(self, x: Buffer, kind: str = "Tensor") -> tuple[c_void_p, Buffer]:
        layout = CudnnEnum.TENSOR_NHWC if self.channels_last else CudnnEnum.TENSOR_NCHW
        dtype, shape = DATA_TYPES[self.dtype], planar(x.shape)
        settings = (dtype, layout) if kind == "Filter" else (layout, dtype)
        return self.handles.cudnn.descriptor(kind, *settings, len(shape), shape), x

    def _scalar(self, number: float) -> Any:
        # cuDNN reads alpha and beta as double for double tensors, else as float. A double 1.0 read
        # as a float would be 0.
        return byref(c_double(number) if self.dtype == DOUBLE else c_float(number))

    def pool(self, pooling: Pooling, inputs: Sequence[Buffer], out: Buffer) -> CudnnCall:
        geometry = zip(*((a.size, a.before, a.stride) for a in pooling.axes))
        settings: tuple[Any, ...] = (
            pooling.mode,
            CudnnEnum.PROPAGATE_NAN,
            len(pooling.axes),
            *geometry,
        )
        if pooling.backward:
            dy, x, y = inputs if inputs[1:] else (inputs[0], out, inputs[0])  # a sum reads only dy
            inputs = y, dy, x
        arguments = (
            self.handles.cudnn.descriptor("Pooling", *settings),
            self._scalar(pooling.alpha),
            *(word for x in inputs for word in self._array(x)),
            self._scalar(0),
            *self._array(out),
        )
        way = "Backward" if pooling.backward else "Forward"
        return CudnnCall(pooling.name, self.handles, f"cudnnPooling{way}", arguments)

    def convolve(
        self,
        op: Op,
        algorithm: int,
        inputs: Sequence[Buffer],
        out: Buffer,
        alpha: float = 1,
        adds: bool = False,
        bias: Buffer | None = None,
        residual: Buffer | None = None,
        relu: bool = False,
    ) -> CudnnCall:
        """out = alpha * op(*inputs), plus what `out` held if it `adds`.

        With a bias, it is the fused call: out = relu(alpha * op(*inputs) + residual + bias).
        """
        way, descriptor = DIRECTIONS[type(op)], self._convolution(op)
        arrays = [*(inputs[::-1] if way == "BackwardData" else inputs), out]
        weight = {"BackwardData": 0, "Forward": 1, "BackwardFilter": 2}[way]
        a, b, c = (
            self._array(x, "Filter" if i == weight else "Tensor") for i, x in enumerate(arrays)
        )
        query, size = f"cudnnGetConvolution{way}WorkspaceSize", c_size_t()
        self.handles.call(query, a[0], b[0], descriptor, c[0], algorithm, byref(size))
        if size.value > _MOST_WORKSPACE:
            raise DeviceError(f"it needs a workspace of {size.value / 2**30:.1f} GiB")
        workspace = Buffer.new((size.value,), np.dtype("uint8")) if size.value else None
        start = self._scalar(alpha), *a, *b, descriptor, algorithm, workspace, size.value
        if bias is None:
            arguments: tuple[Any, ...] = *start, self._scalar(adds), *c
        else:
            way, mode = "BiasActivationForward", "RELU" if relu else "IDENTITY"
            settings = CudnnEnum[f"ACTIVATION_{mode}"], CudnnEnum.PROPAGATE_NAN, 0
            activation = self.handles.cudnn.descriptor("Activation", *settings)
            # It needs a residual even to multiply by 0, and allows that to be the output.
            z = self._scalar(residual is not None), *self._array(residual or out)
            arguments = *start, *z, *self._array(bias), activation, *c
        return CudnnCall("cuDNN convolution", self.handles, f"cudnnConvolution{way}", arguments)

    def _convolution(self, op: Op) -> c_void_p:
        found, cudnn = as_convolution(op), self.handles.cudnn
        assert found is not None
        axes, groups = found
        geometry = zip(*((a.before, a.stride, a.dilation) for a in axes))
        computed = DATA_TYPES[DOUBLE if self.dtype == DOUBLE else FLOAT]
        settings: tuple[Any, ...] = len(axes), *geometry, CudnnEnum.CROSS_CORRELATION, computed
        tensor_cores = self.dtype == HALF or (self.tf32 and self.dtype == FLOAT)
        math = CudnnEnum.TENSOR_OP_MATH if tensor_cores else CudnnEnum.FMA_MATH
        descriptor = cudnn.descriptor("Convolution", *settings)
        cudnn.call("cudnnSetConvolutionGroupCount", descriptor, groups)
        cudnn.call("cudnnSetConvolutionMathType", descriptor, math)
        return descriptor
