"""A Scan on the GPU: the host queues the body's launches once for each step."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerbook.engines.buffers import Buffer
from layerbook.engines.gpu.runtime import Addresses, Command, Runtime, Work, sequenced


@dataclass(frozen=True)
class Repeat:
    """Runs `body` for each step. Each of its `windows` is one step of an array, along axis 1."""

    body: Sequence[Command]
    steps: int
    windows: Sequence[tuple[Buffer, Buffer]]  # an input or result of the body, and its sequence
    weights: Sequence[tuple[Buffer, Buffer]]  # an input of the body, and the array that it is

    @property
    def name(self) -> str:
        return f"scan of {self.steps} steps: {'; '.join(step.name for step in self.body)}"

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        inner, outer = zip(*self.windows, *self.weights)
        passed = {x.block for x in inner}
        return *outer, *(x for step in self.body for x in step.buffers if x.block not in passed)

    @property
    def signature(self) -> object:
        return self.steps, [step.signature for step in self.body]

    @property
    def parameter_bytes(self) -> int:
        return max((step.parameter_bytes for step in self.body), default=0)

    def bound(self, runtime: Runtime, places: Addresses) -> Work:
        own = {x.block: places[x.block] for x in self.buffers}

        def place(inner: Buffer, outer: Buffer, elements: int) -> None:
            memory, offset = own[outer.block]
            own[inner.block] = memory, offset + (outer.start + elements) * outer.dtype.itemsize

        def work() -> None:
            for step in range(self.steps):
                for inner, outer in self.windows:
                    place(inner, outer, step * outer.strides[1])
                sequenced(self.body, runtime, own)()

        for inner, outer in self.weights:
            place(inner, outer, 0)
        return work
