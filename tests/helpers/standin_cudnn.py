"""The real libcudnn, with NumPy behind the calls that need a GPU.

Descriptors are made by the real library and read back from it, and it says what size each output
must have. `quirks` turns on the behaviours that cuDNN's documents do not rule out.
"""

import ctypes
from ctypes import CFUNCTYPE, byref, c_int, c_void_p
from functools import partial
from pathlib import Path
from threading import Lock
from types import SimpleNamespace

import numpy as np

from layerbook.engines.gpu.cudnn import SIGNATURES
from tests.helpers.standin_cupy import STREAMS, current, get_current_stream

CDLL = ctypes.CDLL
NOT_SUPPORTED, INTERNAL_ERROR = 3000, 4000
TYPES = {0: np.dtype("float32"), 1: np.dtype("float64"), 2: np.dtype("float16")}
MAXIMA, FMA_MATH = (0, 3), 3
WORKSPACE = 100  # bytes, for each step of an algorithm's number


class Libraries:
    """Takes the place of `ctypes.CDLL`, on a machine that has a driver."""

    def __init__(self, cupy):
        self.cupy, self.handles, self.calls, self.faults = cupy, [], [], []
        self.missing = None  # a library that will not load
        self.status = {}  # by function: the failure that it is to report
        self.quirks, self.quirky, self.costs, self.callbacks = set(), None, {}, {}
        for way in "Forward", "BackwardData", "BackwardFilter":
            setattr(self, f"cudnnConvolution{way}", partial(self._convolve, way))
            setattr(self, f"cudnnGetConvolution{way}WorkspaceSize", self._workspace)

    def __call__(self, path, *arguments, **options):
        name = Path(str(path)).name
        if (stem := name.partition(".")[0]) == self.missing:
            raise OSError(f"{name}: cannot open shared object file")
        if stem in ("libcuda", "libcublasLt"):
            return self
        library = CDLL(path, *arguments, **options)
        if stem != "libcudnn":
            return library
        self.real = library
        return self

    def __getitem__(self, name):
        if not hasattr(self, name):
            return self.real[name]

        def guarded(*arguments):
            try:
                return self.status.get(name) or getattr(self, name)(*arguments) or 0
            except Exception as fault:  # ctypes would only print it
                self.faults.append(fault)
                return INTERNAL_ERROR

        callback = self.callbacks.setdefault(name, CFUNCTYPE(c_int, *SIGNATURES[name][1])(guarded))
        return ctypes.cast(callback, self.real._FuncPtr)  # untyped, like an export

    def cudnnCreate(self, result):
        self.handles.append(SimpleNamespace(device=current.device, stream=0, busy=Lock()))
        result[0] = len(self.handles)

    def cudnnSetStream(self, handle, stream):
        self.handles[handle - 1].stream = stream

    def cudnnPoolingForward(self, handle, pooling, alpha, *arguments):
        x, y = self._tensor(*arguments[:2]), self._tensor(*arguments[3:])
        if x.shape[0] > 65535:
            return NOT_SUPPORTED
        mode, table = self._pooling(pooling, x, y)
        work = partial(pool, mode, table, self._quirks_for(x))
        return self._queue(handle, "PoolingForward", work, alpha, [x], arguments[2], y)

    def cudnnPoolingBackward(self, handle, pooling, alpha, *arguments):
        y, dy, x, dx = (self._tensor(*arguments[i : i + 2]) for i in (0, 2, 4, 7))
        assert (y.shape, x.shape) == (dy.shape, dx.shape)
        work = partial(unpool, *self._pooling(pooling, x, y), self._quirks_for(x))
        return self._queue(handle, "PoolingBackward", work, alpha, [y, dy, x], arguments[6], dx)

    def _quirks_for(self, x):
        """A quirk may belong to the kernels of one type, or to those with bands last."""
        own = {x.dtype.name, "bands last" if x.strides[1] == 1 < x.shape[1] else "bands first"}
        return self.quirks if self.quirky is None or self.quirky in own else set()

    def _pooling(self, pooling, x, y):
        sizes = self._read("cudnnGetPooling2dForwardOutputDim", 4, pooling, x.descriptor)
        mode, propagate_nan, *settings = self._read("cudnnGetPooling2dDescriptor", 8, pooling)
        assert y.shape == sizes and propagate_nan
        return mode, positions(x.shape, y.shape, *settings, 1, 1)

    def _workspace(self, handle, a, b, convolution, c, algorithm, size):
        size[0] = WORKSPACE * algorithm

    def _convolve(self, way, handle, alpha, *arguments):
        convolution, algorithm, workspace, size, beta = arguments[4:9]
        weight = {"BackwardData": 0, "Forward": 1, "BackwardFilter": 2}[way]
        pairs = arguments[:2], arguments[2:4], arguments[9:]
        a, b, c = (self._tensor(*pair, i == weight) for i, pair in enumerate(pairs))
        x, w, y = {"Forward": (a, b, c), "BackwardData": (c, a, b), "BackwardFilter": (a, c, b)}[
            way
        ]
        descriptors = convolution, x.descriptor, w.descriptor
        assert y.shape == self._read("cudnnGetConvolution2dForwardOutputDim", 4, *descriptors)
        *settings, mode, computed = self._read("cudnnGetConvolution2dDescriptor", 8, convolution)
        assert mode == 1 and TYPES[computed] == np.result_type(x.dtype, np.float32)
        assert size == WORKSPACE * algorithm and (not size or self.cupy.holds(workspace, size))
        (groups,) = self._read("cudnnGetConvolutionGroupCount", 1, convolution)
        (math,) = self._read("cudnnGetConvolutionMathType", 1, convolution)
        table = positions(x.shape, y.shape, *w.shape[2:], *settings)
        work = partial(convolve, way, table, groups, c.shape)
        if x.dtype == np.float32 and math != FMA_MATH:
            work = partial(in_tf32, work)
        name, notes = f"Convolution{way}", {"math": math, "algorithm": algorithm}
        return self._queue(handle, name, work, alpha, [a, b], beta, c, **notes)

    def _queue(self, handle, name, work, alpha, inputs, beta, out, **notes):
        handle = self.handles[handle - 1]
        assert handle.busy.acquire(blocking=False), "two threads share a handle"
        assert (handle.device, handle.stream) == (current.device, get_current_stream().ptr)
        assert {x.dtype for x in inputs} == {out.dtype}
        scalar = ctypes.c_double if out.dtype == np.float64 else ctypes.c_float
        alpha, beta = (scalar.from_address(address).value for address in (alpha, beta))
        assert beta == 0

        def run():
            wide = np.result_type(out.dtype, np.float32)
            with np.errstate(all="ignore"):
                self._cells(out)[...] = alpha * work(*(self._cells(x).astype(wide) for x in inputs))

        self.calls.append(SimpleNamespace(name=name, out=out, **notes))
        STREAMS[handle.stream].queue(name, self.costs.get(notes.get("algorithm"), 1), run)
        handle.busy.release()

    def _read(self, name, count, *descriptors):
        numbers = [c_int() for _ in range(count)]
        assert self.real[name](*map(c_void_p, descriptors), *map(byref, numbers)) == 0
        return tuple(number.value for number in numbers)

    def _tensor(self, descriptor, address, is_filter=False):
        if is_filter:
            kind, last, n, c, h, w = self._read("cudnnGetFilter4dDescriptor", 6, descriptor)
            strides = (h * w * c, 1, w * c, c) if last else (c * h * w, h * w, w, 1)
        else:
            kind, n, c, h, w, *strides = self._read("cudnnGetTensor4dDescriptor", 9, descriptor)
        assert address % 16 == 0
        fields = {"shape": (n, c, h, w), "strides": strides, "dtype": TYPES[kind]}
        return SimpleNamespace(descriptor=descriptor, address=address, **fields)

    def _cells(self, x):
        size = int(np.prod(x.shape)) * x.dtype.itemsize
        assert self.cupy.holds(x.address, size), "this memory is not, or is no longer, an array's"
        memory = (ctypes.c_char * size).from_address(x.address)
        return np.ndarray(x.shape, x.dtype, memory, 0, [n * x.dtype.itemsize for n in x.strides])


def positions(x, y, height, width, top, left, down, across, tall, wide):
    """(rows, columns, cells): each window's positions in the plane, with -1 for padding."""
    rows = np.arange(y[2])[:, None, None, None] * down - top + np.arange(height)[:, None] * tall
    columns = np.arange(y[3])[:, None, None] * across - left + np.arange(width) * wide
    inside = (rows >= 0) & (rows < x[2]) & (columns >= 0) & (columns < x[3])
    return np.where(inside, rows * x[3] + columns, -1).reshape(*y[2:], -1)


def gathered(x, table, outside=0):
    return np.where(table < 0, outside, x.reshape(*x.shape[:2], -1)[:, :, table])


def scattered(cells, table, shape):
    planes = np.zeros((*shape[:2], shape[2] * shape[3] + 1))
    np.add.at(planes, (..., table), cells)
    return planes[..., :-1].reshape(shape)


def counts(mode, table):
    return ((table >= 0) | (mode == 1)).sum(-1)


def pool(mode, table, quirks, x):
    if mode in MAXIMA:
        least = np.finfo(x.dtype).min if "starts from the lowest number" in quirks else -np.inf
        largest = np.fmax if "ignores NaN" in quirks else np.maximum
        return largest.reduce(gathered(x, table, least), -1, initial=least)
    wide = x.dtype if "adds one by one" in quirks else np.float64
    wide = np.float16 if "adds in half" in quirks else wide
    return gathered(x, table).cumsum(-1, wide)[..., -1] / counts(mode, table)


def unpool(mode, table, quirks, y, dy, x):
    if mode not in MAXIMA:
        shares = np.ones(table.shape) / counts(mode, table)[..., None]
        return scattered(dy[..., None] * shares, table, x.shape)
    cells = gathered(x, table)
    wins = ((cells == y[..., None]) | np.isnan(cells)) & (table >= 0)
    rank = wins.sum(-1, keepdims=True) if "takes the last tie" in quirks else 1
    return scattered(np.where(wins & (wins.cumsum(-1) == rank), dy[..., None], 0), table, x.shape)


def in_tf32(work, *arrays):
    return work(*((x.view("uint32") >> 13 << 13).view("float32") for x in arrays))


def convolve(way, table, groups, shape, a, b):
    def bands(x):
        return x.reshape(len(x), groups, -1, *x.shape[2:])

    def weights(w):
        return w.reshape(groups, -1, w.shape[1], table.shape[-1])

    if way == "Forward":
        return np.einsum("ngcyxk,gock->ngoyx", bands(gathered(a, table)), weights(b)).reshape(shape)
    if way == "BackwardFilter":
        return np.einsum("ngcyxk,ngoyx->gock", bands(gathered(a, table)), bands(b)).reshape(shape)
    cells = np.einsum("gock,ngoyx->ngcyxk", weights(a), bands(b))
    return scattered(cells.reshape(*shape[:2], *table.shape), table, shape)
