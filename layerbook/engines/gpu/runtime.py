"""The interface that the GPU engine needs from CuPy or PyOpenCL."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol, TypeAlias
from weakref import WeakValueDictionary

from layerbook.engines.buffers import Block, Buffer
from layerbook.errors import DeviceError
from layerbook.ops.graph import Array, DType, Shape

THREADS = 256  # per thread block (OpenCL work-group); every GPU allows this many
WORD = 16  # the bytes of a GPU's widest load or store, to which arrays are aligned
AFTER_FORK = (
    "a GPU does not work in a process forked after it was first used; "
    'start workers with the "spawn" method, or use device="cpu" in them'
)

Addresses: TypeAlias = Mapping[Block, tuple[Any, int]]  # device memory, and an offset in bytes
Work: TypeAlias = Callable[[], None]


class OutOfGpuMemoryError(DeviceError):
    """An allocation failed. The device still works."""


class Command(Protocol):
    """A launch of one of our kernels, or a cuDNN call."""

    @property
    def name(self) -> str: ...

    @property
    def buffers(self) -> tuple[Buffer, ...]: ...

    @property
    def signature(self) -> object:
        """An autotuning key: all that its speed depends on, with a `repr` that is stable."""

    @property
    def parameter_bytes(self) -> int:
        """The size of the parameters of the largest of our kernels in it."""

    def bound(self, runtime: Any, places: Addresses) -> Work: ...


def sequenced(steps: Sequence[Command], runtime: "Runtime", places: Addresses) -> Work:
    calls = [step.bound(runtime, places) for step in steps]

    def work() -> None:
        for call in calls:
            call()

    return work


@dataclass
class Resident:
    """A constant on the device. Holding the original keeps its `id` from being used again."""

    original: Array
    memory: Any


class Runtime(ABC):
    """One device in one process. Call its methods, except `adopt`, only inside `active()`."""

    returns_numpy: bool  # what `as_output` gives: a NumPy array, or else a CuPy array
    most_parameter_bytes: int  # of one kernel

    def __init__(self, name: str) -> None:
        self.name, self._process = name, os.getpid()
        self.kernel = cache(self.build)
        self._residents: WeakValueDictionary[int, Resident] = WeakValueDictionary()

    @property
    def forked(self) -> bool:
        return os.getpid() != self._process

    def check_process(self) -> None:
        if self.forked:
            raise DeviceError(AFTER_FORK)

    def out_of_memory(self, error: Exception) -> DeviceError:
        advice = 'use a smaller batch, or device="cpu"'
        return OutOfGpuMemoryError(f"{self.name} is out of memory; {advice}. {error}")

    def resident(self, constant: Array) -> Resident:
        """A constant's device copy, shared by every plan that reads it."""
        found = self._residents.get(id(constant))
        if found is None:
            found = Resident(constant, self.to_device(constant))
            self.synchronize(self.record_event())  # other streams would not wait for the copy
            self._residents[id(constant)] = found
        return found

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def active(self) -> AbstractContextManager[None]:
        """Make the device current, and its failures DeviceErrors."""

    @abstractmethod
    def build(self, source: str) -> Callable[[int, Sequence[Any]], None]:
        """Compile the kernel `run`. Returns a launcher that takes a block count and arguments."""

    @abstractmethod
    def adopt(self, array: Any) -> Any:
        """Convert a user's array to a kind that `to_device` accepts."""

    @abstractmethod
    def to_device(self, array: Any) -> Any:
        """Device memory that holds an array in C order."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType) -> Any: ...

    @abstractmethod
    def as_output(self, memory: Any, shape: Shape, dtype: DType) -> Any:
        """An output as a NumPy or CuPy array."""

    def as_state(self, memory: Any, shape: Shape, dtype: DType) -> Any:
        """An output that will be an input again, such as a weight in training. It is not copied."""
        return self.as_output(memory, shape, dtype)

    # These defaults suit a runtime with one in-order queue and no graph capture.

    def record_event(self) -> Any:
        """Record an event after the work that this thread has queued."""
        return None

    def wait_event(self, event: Any) -> None:
        """Make this thread's later work wait on the device for an event."""
        return None

    def synchronize(self, event: Any) -> None:
        """Block the host until the work before an event is done."""
        return None

    def captured(self, work: Work) -> Work:
        """Capture work as a graph that is cheap to launch again. It must have run once."""
        return work
