"""Plans a Scan: its step is a plan of its own, which machine code repeats.

Each group, and each part of a large batch, is a loop that runs without waiting for the others.
Threads that are left over join a loop as its team, and share the work of every step.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from layerbook.engines.buffers import Buffer
from layerbook.engines.cpu import arguments as at
from layerbook.engines.cpu import loops
from layerbook.engines.cpu.algorithms import choose
from layerbook.engines.cpu.arguments import WORD
from layerbook.engines.cpu.schedule import KernelCall, Schedule
from layerbook.engines.cpu.thread_pool import thread_pool
from layerbook.ops.graph import DType, Graph, Op, Shape, Value, ordered, placeholder, replayed
from layerbook.ops.movement import concat, narrow, pad, reshape
from layerbook.ops.scan import Scan

_LEAST_ROWS = 4  # in a loop of its own; fewer would not repay fetching all the weights once more
_CACHED_BYTES = 1 << 20  # more weights than this leave a core's cache, unless a team splits them


@dataclass(frozen=True, eq=False)
class Loop(Op):
    """A Scan whose body is for one group and some of the rows, and reads prepared weights."""

    scan: Scan
    body: Graph
    team: int  # the most threads that one loop may use

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return self.scan.result(*inputs)


def as_loop(value: Value, threads: int) -> Value | None:
    if not isinstance(op := value.op, Scan) or value.constant or not value.size:
        return None
    first, sequences, weights = op.split(value.inputs)
    groups, rows, _ = first.shape
    fits = sum(w.size * w.dtype.itemsize for w in weights) <= groups * _CACHED_BYTES
    parts = max(min(threads // groups, rows // (_LEAST_ROWS if fits else 8 * _LEAST_ROWS)), 1)
    body = op.body(value.inputs, 1, -(-rows // parts))
    body, prepared = _hoisted(body.rewritten(lambda x: choose(x, fast_paths=False)), weights)
    loop = Loop(op, body, max(threads // (groups * parts), 1))
    by_row = (pad(x, -2, 0, -rows % parts) for x in (first, *sequences))
    return narrow(loop(*by_row, *prepared), 2, 0, rows)


def _hoisted(body: Graph, weights: Sequence[Value]) -> tuple[Graph, list[Value]]:
    """Take what follows from the weights alone, such as their packing, out of the body.

    Gives a body that takes those values in the weights' place, and the values, stacked by group.
    """
    cut = len(body.inputs) - len(weights)
    values, varying = ordered(body.results), set(body.inputs[:cut])
    for value in values:
        if not varying.isdisjoint(value.inputs):
            varying.add(value)
    read = (x for value in values if value in varying for x in value.inputs)
    stand_ins = {
        x: placeholder(x.shape, x.dtype) for x in read if x not in varying and not x.constant
    }
    stacks: list[list[Value]] = [[] for _ in stand_ins]
    for group in range(max((w.shape[0] for w in weights), default=0)):
        own = {x: narrow(w, 0, group, 1) for x, w in zip(body.inputs[cut:], weights)}
        for stack, x in zip(stacks, replayed(list(stand_ins), own)):
            stack.append(reshape(x, (1, *x.shape)))
    inputs = *body.inputs[:cut], *stand_ins.values()
    return Graph(inputs, replayed(body.outputs, stand_ins)), [concat(each, 0) for each in stacks]


def layouts(op: Loop, inputs: Sequence[Buffer]) -> list[Shape]:
    """The strides of the body's state and sequences. Its weights are dense."""
    _, rows, width = op.body.inputs[0].shape
    steps = ((0, *x.strides[2:]) for x in op.scan.split(inputs)[1])
    return [(rows * width, width, 1), *steps]


def repeat(
    schedule: Schedule, op: Loop, body: Schedule, inputs: Sequence[Buffer], states: Buffer
) -> None:
    """Add the steps that fill the dense `states`. The body reads each where it wrote it."""
    groups, steps, rows = states.shape[0], states.shape[1] - 1, op.body.inputs[0].shape[1]
    parts = states.shape[2] // rows
    first, sequences, weights = op.scan.split(inputs)
    loops.copy(schedule, first, states.at(1, 0))

    def moving(x: Buffer) -> list[Buffer | int]:
        group, step, row = (stride * x.dtype.itemsize for stride in x.strides[:3])
        return [x, group, rows * row, step]

    arrays = [word for x in (states, *sequences) for word in moving(x)]
    for x in weights:
        arrays += x, x.strides[0] * x.dtype.itemsize, 0, 0
    arrays += moving(states.sliced(1, range(1, steps + 1)))

    plan = body.plan_table(len(inputs) + 1)
    words = sum(step.work_items + 1 for step in body.steps) * at.LINE * (plan.threads > 1)
    counters = Buffer.new((groups * parts, words), WORD)
    loops.copy(schedule, loops.Number(0, WORD), counters)
    arguments = at.Scan(
        plan=Buffer.of(plan.table, (plan, body)),  # the owner keeps the body's constants alive
        steps=steps,
        parts=parts,
        arrays=arrays,
        memory=Buffer.new((groups * parts, plan.size // WORD.itemsize), WORD),
        memory_bytes=plan.size,
        counters=counters,
        counter_words=words,
        pool=Buffer.of(thread_pool().words),
    )
    schedule.add(
        f"scan of {steps} steps: {'; '.join(step.description for step in body.steps)}",
        groups * parts * plan.threads,
        KernelCall(("thread_pool.scan",), arguments),
        flops=groups * parts * steps * sum(step.flops for step in body.steps),
    )
