"""A stand-in for the part of CuPy that the engine uses, on host memory, with two GPUs.

It is as strict as CuPy: host and device arrays do not mix, and an array is used only while its
own GPU is current.
"""

import threading
from types import ModuleType, SimpleNamespace

import numpy as np

KERNELS = "absolute add arange divide equal full less multiply negative power remainder sqrt where"


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"cudaError {status}")
        self.status = status


class OutOfMemoryError(MemoryError):
    pass


class Current(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


current = Current()


class Device:
    def __init__(self, device=None):
        self.id = current.device if device is None else device

    def __enter__(self):
        self.before, current.device = current.device, self.id
        return self

    def __exit__(self, *error):
        current.device = self.before


class Stream:
    """Its address does not fit a C int, so that a missing argtype would show."""

    def __init__(self, non_blocking=False):
        self.ptr = 2**40 + id(self)

    def __enter__(self):
        current.streams[current.device] = self
        return self

    def __exit__(self, *error):
        del current.streams[current.device]


def get_current_stream():
    return current.streams.get(current.device, SimpleNamespace(ptr=0))


def host(x):
    """What a kernel would be given for this argument."""
    if isinstance(x, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if not isinstance(x, Array):
        return x
    if x.device.id != current.device:
        raise ValueError(f"the array is on device {x.device.id}, not {current.device}")
    return x.cells


class Array:
    def __init__(self, cupy, cells):
        self.cupy, self.cells, self.device = cupy, cells, Device()
        self.shape, self.dtype, self.strides = cells.shape, cells.dtype, cells.strides
        self.ndim, self.size = cells.ndim, cells.size
        self.data = SimpleNamespace(ptr=cells.ctypes.data)

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __bool__(self):
        raise AssertionError("this would make the host wait for the GPU")

    def __getitem__(self, index):
        return Array(self.cupy, host(self)[index])

    def __setitem__(self, index, value):
        host(self)[index] = host(value)

    def reshape(self, shape):
        return Array(self.cupy, host(self).reshape(shape))

    def astype(self, dtype, copy=True):
        if not copy and dtype == self.dtype:
            return self
        return self.cupy.kernel(np.ndarray.astype)(self, dtype)

    def get(self):
        self.cupy.downloads += 1
        return host(self).copy()


class CuPy(ModuleType):
    __version__ = "14.0.0"
    ndarray = Array

    def __init__(self):
        super().__init__("cupy")
        self.downloads, self.largest_allocation = 0, 2**30
        for name in KERNELS.split():
            setattr(self, name, self.kernel(getattr(np, name)))
        self.lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=self._as_strided))
        self.cuda = SimpleNamespace(
            Device=Device,
            Stream=Stream,
            get_current_stream=get_current_stream,
            memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
            runtime=SimpleNamespace(
                CUDARuntimeError=CUDARuntimeError,
                driverGetVersion=lambda: 13000,
                getDevice=lambda: current.device,
                getDeviceCount=lambda: 2,
                getDeviceProperties=lambda number: {"name": b"Stand-in %d" % number},
            ),
        )

    def _allocated(self, cells):
        if cells.nbytes > self.largest_allocation:
            raise OutOfMemoryError(f"Out of memory allocating {cells.nbytes:,} bytes")
        return Array(self, cells)

    def kernel(self, function):
        def launch(*arguments, **options):
            with np.errstate(all="ignore"):
                return self._allocated(np.asarray(function(*map(host, arguments), **options)))

        return launch

    def empty(self, shape, dtype):
        return self.full(shape, 12345, dtype)

    def array(self, x):
        return self.kernel(np.array)(x)

    def asarray(self, x, dtype=None, order=None):
        if not isinstance(x, Array):
            return self._allocated(np.array(x, dtype, order=order or "K"))
        cells = np.asarray(x.cells, dtype, order=order)
        stays = cells is x.cells and x.device.id == current.device
        return x if stays else self._allocated(cells.copy())

    def ascontiguousarray(self, x):
        return x if host(x).flags.c_contiguous else self.asarray(x, order="C")

    def _as_strided(self, x, shape, strides):
        view = np.lib.stride_tricks.as_strided(host(x), shape, strides)
        (low, high), (start, end) = map(np.lib.array_utils.byte_bounds, (x.cells, view))
        assert not view.size or low <= start <= end <= high, "a view reaches outside its array"
        return Array(self, view)
