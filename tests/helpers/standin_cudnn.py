"""The real libcudnn, with NumPy behind the calls that need a GPU.

Descriptors are made by the real library and read back from it, and it says what size each output
must have. `quirks` turns on the behaviours that cuDNN's documents do not rule out.
"""

import ctypes
from ctypes import CFUNCTYPE, byref, c_int, c_void_p
from functools import partial
from pathlib import Path
from threading import get_ident
from types import SimpleNamespace

import numpy as np

from layerbook.engines.buffers import channels_last, dense
from layerbook.engines.gpu.cudnn import SIGNATURES
from tests.helpers.standin_cupy import STREAMS, CUDADriverError, current, get_current_stream

CDLL = ctypes.CDLL
NOT_SUPPORTED, INTERNAL_ERROR, EXECUTION_FAILED = 3000, 4000, 5000
TYPES = {0: np.dtype("float32"), 1: np.dtype("float64"), 2: np.dtype("float16")}
MAXIMA, FMA_MATH, RELU, IDENTITY = (0, 3), 3, 1, 5


class Libraries:
    """Takes the place of `ctypes.CDLL`, on a machine that has a driver."""

    def __init__(self, cupy):
        self.cupy, self.handles, self.calls, self.faults = cupy, [], [], []
        self.missing = None  # a library that will not load
        self.status = {}  # by function: the failure that it is to report
        self.quirks, self.quirky, self.costs, self.callbacks = set(), None, {}, {}
        self.workspace = 100  # bytes, for each step of an algorithm's number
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
            except CUDADriverError:
                return EXECUTION_FAILED
            except Exception as fault:  # ctypes would only print it
                self.faults.append(fault)
                return INTERNAL_ERROR

        callback = self.callbacks.setdefault(name, CFUNCTYPE(c_int, *SIGNATURES[name][1])(guarded))
        return ctypes.cast(callback, self.real._FuncPtr)  # untyped, like an export

    def cudnnCreate(self, result):
        assert get_current_stream().captured is None
        self.handles.append(SimpleNamespace(device=current.device, stream=0, user=None))
        result[0] = len(self.handles)

    def cudnnSetStream(self, handle, stream):
        handle = self.handles[handle - 1]
        last = STREAMS.get(handle.stream)
        is_captured = last is not None and last.captured is not None
        assert handle.user == get_ident() or not is_captured, "a capture holds this handle"
        handle.stream, handle.user = stream, get_ident()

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

    def cudnnConvolutionBiasActivationForward(self, handle, alpha, *arguments):
        (algorithm, _, _, factor), (activation, *output) = arguments[5:9], arguments[13:]
        z, bias, y = (self._tensor(*x) for x in (arguments[9:11], arguments[11:13], output))
        mode, propagate_nan, _ = self._read("cudnnGetActivationDescriptor", activation, *"iid")
        fits = bias.shape == (1, y.shape[1], *[1] * (len(y.shape) - 2)) and bias.strides[1] == 1
        alike = (z.shape, z.strides, z.dtype, bias.dtype) == (y.shape, y.strides, y.dtype, y.dtype)
        if not (fits and alike and (mode == RELU or (mode, algorithm) == (IDENTITY, 1))):
            return NOT_SUPPORTED
        factor, quirks = self._number(factor, y), self._quirks_for(y)
        largest = np.maximum if propagate_nan and "ReLU drops NaN" not in quirks else np.fmax

        def finish(values):
            values = values + self._cells(bias) + (factor * self._cells(z) if factor else 0)
            return largest(values, 0) if mode == RELU else values

        return self._convolve("Forward", handle, alpha, *arguments[:8], None, *output, then=finish)

    def _quirks_for(self, x, *others):
        """A quirk may belong to the kernels of one type, layout, direction or algorithm."""
        layout = "bands last" if x.strides[1] == 1 < x.shape[1] else "bands first"
        own = {x.dtype.name, layout, *others}
        return self.quirks if self.quirky is None or self.quirky in own else set()

    def _pooling(self, pooling, x, y):
        rank = len(x.shape)
        sizes = self._read("cudnnGetPoolingNdForwardOutputDim", pooling, x.descriptor, rank, [rank])
        found = self._read("cudnnGetPoolingNdDescriptor", pooling, 3, *"iii", *[[rank - 2]] * 3)
        mode, propagate_nan, axes, *settings = found
        assert (y.shape,) == sizes and propagate_nan and axes == rank - 2
        return mode, positions(x.shape, y.shape, *settings, [1] * axes)

    def _workspace(self, handle, a, b, convolution, c, algorithm, size):
        size[0] = self.workspace * algorithm

    def _convolve(self, way, handle, alpha, *arguments, then=None):
        convolution, algorithm, workspace, size, beta = arguments[4:9]
        weight = {"BackwardData": 0, "Forward": 1, "BackwardFilter": 2}[way]
        pairs = arguments[:2], arguments[2:4], arguments[9:]
        a, b, c = (self._tensor(*pair, i == weight) for i, pair in enumerate(pairs))
        x, w, y = {"Forward": (a, b, c), "BackwardData": (c, a, b), "BackwardFilter": (a, c, b)}[
            way
        ]
        descriptors, rank = (convolution, x.descriptor, w.descriptor), len(x.shape)
        sizes = self._read("cudnnGetConvolutionNdForwardOutputDim", *descriptors, rank, [rank])
        axes, *settings, mode, computed = self._read(
            "cudnnGetConvolutionNdDescriptor", convolution, 3, "i", *[[rank - 2]] * 3, *"ii"
        )
        assert (y.shape,) == sizes and axes == rank - 2 and x.address != y.address
        assert mode == 1 and TYPES[computed] == np.result_type(x.dtype, np.float32)
        assert size == self.workspace * algorithm and (not size or self.cupy.holds(workspace, size))
        assert not size or workspace % 256 == 0, "cuBLASLt, which cuDNN may call, needs this"
        (groups,) = self._read("cudnnGetConvolutionGroupCount", convolution, "i")
        (math,) = self._read("cudnnGetConvolutionMathType", convolution, "i")
        table = positions(x.shape, y.shape, w.shape[2:], *settings)
        quirks = self._quirks_for(x, way, f"algorithm {algorithm}", *["groups"] * (groups > 1))
        work = partial(convolve, way, table, groups, c.shape)
        if x.dtype == np.float32 and (math != FMA_MATH or "always takes TF32" in quirks):
            work = partial(in_tf32, work)
        name = "ConvolutionBiasActivationForward" if then else f"Convolution{way}"
        work, notes = partial(with_quirks, work, quirks), {"math": math, "algorithm": algorithm}
        return self._queue(handle, name, work, alpha, [a, b], beta, c, then, **notes)

    def _queue(self, handle, name, work, alpha, inputs, beta, out, then=None, **notes):
        handle = self.handles[handle - 1]
        assert handle.user == get_ident(), "two threads share a handle"
        assert (handle.device, handle.stream) == (current.device, get_current_stream().ptr)
        assert {x.dtype for x in inputs} == {out.dtype}
        alpha, beta = self._number(alpha, out), beta and self._number(beta, out)
        wide, writes = np.result_type(out.dtype, np.float32), "writes nothing" not in self.quirks

        def run():
            with np.errstate(all="ignore"):
                values = alpha * work(*(self._cells(x).astype(wide) for x in inputs))
                values = values + beta * self._cells(out) if beta else values
                np.copyto(self._cells(out), then(values) if then else values, where=writes)

        self.calls.append(SimpleNamespace(name=name, out=out, **notes))
        STREAMS[handle.stream].queue(name, self.costs.get(notes.get("algorithm"), 1), run)

    def _number(self, address, x):
        scalar = ctypes.c_double if x.dtype == np.float64 else ctypes.c_float
        return scalar.from_address(address).value

    def _read(self, name, descriptor, *arguments):
        """What a real getter writes: "i" is an int, "d" a double, and [n] an array of n ints."""
        given, written = [c_void_p(descriptor)], []
        for x in arguments:
            if isinstance(x, int):
                given.append(c_void_p(x))  # a descriptor, or a count
            else:
                kind = c_int if x == "i" else ctypes.c_double if x == "d" else c_int * 8
                written.append((x, kind()))
                given.append(byref(written[-1][1]))
        assert self.real[name](*given) == 0, name
        return tuple(x.value if isinstance(n, str) else tuple(x[: n[0]]) for n, x in written)

    def _tensor(self, descriptor, address, is_filter=False):
        if is_filter:
            kind, last, rank, shape = self._read(
                "cudnnGetFilterNdDescriptor", descriptor, 8, *"iii", [8]
            )
            strides = dense(shape[:rank], channels_last(rank) if last else None)
        else:
            kind, rank, shape, strides = self._read(
                "cudnnGetTensorNdDescriptor", descriptor, 8, *"ii", [8], [8]
            )
        assert address % 16 == 0 and rank in (4, 5)
        fields = {"shape": shape[:rank], "strides": strides[:rank], "dtype": TYPES[kind]}
        return SimpleNamespace(descriptor=descriptor, address=address, **fields)

    def _cells(self, x):
        size = int(np.prod(x.shape)) * x.dtype.itemsize
        assert self.cupy.holds(x.address, size), "this memory is not, or is no longer, an array's"
        memory = (ctypes.c_char * size).from_address(x.address)
        return np.ndarray(x.shape, x.dtype, memory, 0, [n * x.dtype.itemsize for n in x.strides])


def positions(x, y, sizes, paddings, strides, dilations):
    """(*y's spatial axes, cells): each window's flat positions in x, with -1 for padding."""
    axes = len(sizes)
    grid = np.indices((*y[2:], *sizes), sparse=True)
    flat, inside = 0, True
    for i, length in enumerate(x[2:]):
        place = grid[i] * strides[i] - paddings[i] + grid[axes + i] * dilations[i]
        flat, inside = flat * length + place, inside & (place >= 0) & (place < length)
    return np.where(inside, flat, -1).reshape(*y[2:], -1)


def gathered(x, table, outside=0):
    return np.where(table < 0, outside, x.reshape(*x.shape[:2], -1)[:, :, table])


def scattered(cells, table, shape):
    planes = np.zeros((*shape[:2], np.prod(shape[2:]) + 1))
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


def with_quirks(work, quirks, *arrays):
    y = work(*arrays)
    if "spreads NaN" in quirks:  # as groups would, if they ran as one filter with blocks of zeros
        y = y + 0 * y.sum(1, keepdims=True)
    return y * 1.01 if "is a little out" in quirks else y


def convolve(way, table, groups, shape, a, b):
    places, taps = table.reshape(-1, table.shape[-1]), table.shape[-1]

    def columns(x):
        """(samples, groups, places, channels * taps)"""
        cells = gathered(x, places).reshape(len(x), groups, -1, len(places), taps)
        return cells.swapaxes(2, 3).reshape(len(x), groups, len(places), -1)

    def bands(y):
        return y.reshape(len(y), groups, -1, len(places))

    def weights(w):
        return w.reshape(groups, -1, w.shape[1] * taps)

    if way == "Forward":
        return (weights(b) @ columns(a).mT).reshape(shape)
    if way == "BackwardFilter":
        return (bands(b) @ columns(a)).sum(0).reshape(shape)
    cells = (weights(a).mT @ bands(b)).reshape(*shape[:2], taps, len(places))
    return scattered(cells.mT, places, shape)
