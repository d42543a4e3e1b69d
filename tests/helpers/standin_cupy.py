"""A stand-in for the part of CuPy that the engine uses, on host memory, with two GPUs.

Kernels run on OpenCL. It is as strict as CUDA, or stricter: host and device arrays do not mix, an
array or a stream is used only while its own GPU is current, a captured stream runs nothing and
allows no allocation or wait, and a graph holds addresses and so keeps no array alive.

It fails as CuPy does, and with CuPy's errors: a wait for the whole device spoils every capture,
memory runs out, a kernel does not compile for an old GPU, and a fault breaks the context for good.
"""

import re
import threading
import weakref
from functools import partial
from math import prod
from types import ModuleType, SimpleNamespace

import numpy as np


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"cudaError {status}")
        self.status = status


class CUDADriverError(RuntimeError):
    pass


class CompileException(Exception):
    pass


class OutOfMemoryError(MemoryError):
    pass


C_TYPES = {
    "float32": "float",
    "float64": "double",
    "int8": "i8",
    "int16": "short",
    "int32": "int",
    "int64": "i64",
    "uint8": "u8",
    "uint16": "u16",
    "uint32": "unsigned",
    "uint64": "u64",
}
STREAMS = weakref.WeakValueDictionary()  # by address
ILLEGAL_ADDRESS, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 700, 900, 901


class Stream:
    """Work is done as it is queued. `clock` counts the time that it is said to take."""

    def __init__(self, non_blocking=False, device=None):
        self.device_id = current.device if device is None else device
        self.is_spoilt = False
        self.ptr = 2**40 + id(self)  # too large for a C int, so that a missing argtype would show
        STREAMS[self.ptr] = self
        self.captured, self.clock, self.log, self.followed = None, 0, [], []

    def __enter__(self):
        current.blocks[self.device_id].append(self.use())
        return self

    def __exit__(self, *error):
        blocks = current.blocks[self.device_id]
        blocks.pop()
        current.streams[self.device_id] = blocks[-1]  # as in CuPy, one only `use`d is forgotten

    def use(self):
        if self.device_id != current.device:
            raise RuntimeError("The device that the stream is created on does not match")
        current.streams[self.device_id] = self
        return self

    def queue(self, name, cost, work):
        if self.is_spoilt:
            raise CUDADriverError("CUDA_ERROR_STREAM_CAPTURE_INVALIDATED")
        if self.captured is not None:
            self.captured.append((cost, work))
            faults.while_capturing()
        else:
            self.log.append(name)
            self.clock += cost
            work()

    def wait_event(self, event):
        assert self.captured is None
        self.followed.append(event.stream)

    def begin_capture(self):
        if self in DEFAULT_STREAMS:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        self.captured = []

    def end_capture(self):
        graph, self.captured = Graph(self.captured), None
        if self.is_spoilt:
            self.is_spoilt = False
            raise CUDARuntimeError(CAPTURE_INVALIDATED)
        return graph


class Graph:
    def __init__(self, nodes):
        self.nodes = nodes

    def launch(self):
        cost = sum(cost for cost, _ in self.nodes)
        get_current_stream().queue("graph", cost, lambda: [work() for _, work in self.nodes])


class Event:
    def __init__(self, disable_timing=False):
        self.timed = not disable_timing

    def record(self, stream):
        self.stream = stream
        assert self.stream.captured is None
        self.time = self.stream.clock if self.timed else None

    def synchronize(self):
        assert self.stream
        faults.check()


DEFAULT_STREAMS = [Stream(device=0), Stream(device=1)]


class Current(threading.local):
    def __init__(self):
        self.device, self.streams = 0, list(DEFAULT_STREAMS)  # each GPU has its current stream
        self.blocks = [[stream] for stream in DEFAULT_STREAMS]


class Faults:
    """What a test can bring about. A new CuPy starts without any."""

    def __init__(self):
        self.sticky = None  # a status that every later wait reports, as after a stray access
        self.while_capturing = lambda: None  # what other threads do, each time a node is captured

    def check(self):
        if self.sticky:
            raise CUDARuntimeError(self.sticky)


current, faults = Current(), Faults()


def get_current_stream():
    return current.streams[current.device]


class Device:
    def __init__(self, device=None):
        self.id = current.device if device is None else device

    def __enter__(self):
        self.before, current.device = current.device, self.id
        return self

    def __exit__(self, *error):
        current.device = self.before

    def synchronize(self):
        faults.check()
        here = [x for x in STREAMS.values() if x.device_id == self.id and x.captured is not None]
        for stream in here:
            stream.is_spoilt = True
        if here:
            raise CUDARuntimeError(CAPTURE_UNSUPPORTED)


class Array:
    def __init__(self, cupy, cells):
        self.cupy, self.cells, self.device = cupy, cells, Device()
        self.shape, self.dtype, self.flags = cells.shape, cells.dtype, cells.flags
        self.ndim, self.size = cells.ndim, cells.size
        self.data = SimpleNamespace(ptr=cells.ctypes.data)
        with cupy.lock:
            cupy.arrays.add(self)

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __getitem__(self, index):
        return Array(self.cupy, self.host()[index])

    def host(self):
        if self.device.id != current.device:
            raise ValueError("The device where the array resides is different from the current one")
        return self.cells

    def astype(self, dtype, copy=True):
        same = not copy and dtype == self.dtype
        return self if same else self.cupy.holding(self.host().astype(dtype))

    def copy(self, order="C"):
        return self.cupy.holding(self.host(), order)

    def item(self):
        return self.get().item()

    def get(self):
        assert get_current_stream().captured is None
        faults.check()
        self.cupy.downloads += 1
        return self.host().copy()


class RawKernel:
    def __init__(self, cupy, code, name, options):
        self.cupy, self.code = cupy, code
        assert f"KERNEL {name}(" in code and isinstance(options, tuple)
        parameters = re.search("#define PARAMETERS (.*)", code)[1].split(", ")
        self.types = ["*" if "*" in each else each.split()[0] for each in parameters]

    def compile(self):
        if self.cupy.capability < (7, 5) and self.cupy.nvrtc >= (13, 0):
            raise CompileException("nvrtc: error: invalid value for --gpu-architecture (-arch)")
        self.runtime = self.cupy.opencl

    def __call__(self, grid, block, arguments):
        assert 0 < grid[0] < 2**31 and block == (256,) and isinstance(arguments, tuple)
        given = ["*" if isinstance(x, Array) else C_TYPES[x.dtype.name] for x in arguments]
        assert given == self.types, "CuPy passes on the bytes of any argument unchecked"
        held = [weakref.ref(x) if isinstance(x, Array) else x for x in arguments]
        get_current_stream().queue("kernel", self.cupy.kernel_cost, partial(self.run, *grid, held))

    def run(self, groups, held):
        cl, queue = self.runtime.cl, self.runtime._queue
        arguments = [x if isinstance(x, np.generic) else x() for x in held]
        assert None not in arguments, "a graph uses memory that was freed"
        flags, buffers = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, {}
        for x in arguments:
            if isinstance(x, Array) and x not in buffers:
                assert x.flags.c_contiguous
                cells = x.host() if x.size else np.zeros(1)
                buffers[x] = cl.Buffer(queue.context, flags, hostbuf=cells)
        self.runtime.kernel(self.code)(groups, [buffers.get(x, x) for x in arguments])
        for buffer in buffers.values():
            cl.enqueue_map_buffer(queue, buffer, cl.map_flags.READ, 0, buffer.size, "uint8")
        queue.finish()


class CuPy(ModuleType):
    __version__ = "14.0.0"
    ndarray = Array

    def __init__(self, opencl):
        super().__init__("cupy")
        self.opencl = opencl
        self.downloads, self.largest_allocation, self.kernel_cost = 0, 2**30, 2
        self.uploads, self.memory, self.capability, self.nvrtc = 0, 2**32, (9, 0), (13, 0)
        self.faults = faults
        faults.__init__()
        self.arrays, self.lock = weakref.WeakSet(), threading.RLock()
        self.RawKernel = partial(RawKernel, self)
        self.cuda = SimpleNamespace(
            Device=Device,
            Event=Event,
            Stream=Stream,
            get_current_stream=get_current_stream,
            get_elapsed_time=lambda start, stop: stop.time - start.time,
            compiler=SimpleNamespace(CompileException=CompileException),
            driver=SimpleNamespace(CUDADriverError=CUDADriverError),
            nvrtc=SimpleNamespace(getVersion=lambda: self.nvrtc),
            memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
            runtime=SimpleNamespace(
                CUDARuntimeError=CUDARuntimeError,
                driverGetVersion=lambda: 13000,
                getDevice=lambda: current.device,
                getDeviceCount=lambda: 2,
                getDeviceProperties=lambda number: {
                    "name": b"Stand-in %d" % number,
                    "major": self.capability[0],
                    "minor": self.capability[1],
                },
            ),
        )

    def holds(self, address, size):
        """Whether this much memory is all inside one live array of the current GPU."""
        with self.lock:
            here = [x for x in self.arrays if x.device.id == current.device]
        return any(0 <= address - x.data.ptr <= x.cells.nbytes - size for x in here)

    def used(self):
        with self.lock:
            return sum(x.cells.nbytes for x in self.arrays)

    def empty(self, shape, dtype):
        assert get_current_stream().captured is None
        size = prod(shape) * np.dtype(dtype).itemsize
        if size > min(self.largest_allocation, self.memory - self.used()):
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
        memory = np.full(size + 256, 255, "uint8")  # NaN, in every float type
        start = -memory.ctypes.data % 256  # as cudaMalloc aligns it
        return Array(self, memory[start : start + size].view(dtype).reshape(shape))

    def asarray(self, x, order=None, blocking=False):
        self.uploads += 1
        return self.holding(x, order)

    def holding(self, x, order=None):
        if order != "C" and x.flags.f_contiguous and not x.flags.c_contiguous:
            return Array(self, self.holding(x.T).cells.T)
        array = self.empty(x.shape, x.dtype.newbyteorder("="))
        array.cells[...] = x
        return array

    def from_dlpack(self, x):
        return Array(self, x.__dlpack__(stream=get_current_stream().ptr))
