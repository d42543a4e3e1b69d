"""Lowers the repeated blocks of a network once. The others are copies, with their own weights."""

from __future__ import annotations

import hashlib
import pickle
from collections import Counter
from collections.abc import Hashable, Sequence, Sized
from functools import cached_property
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

from layerbook.layers.lowering import Scope, Slot, Trace
from layerbook.layers.tree import Tree, join
from layerbook.ops.graph import Constant, Op, Value, ordered
from layerbook.tensor import Tensor


class Block(NamedTuple):
    """A layer and those inside it. Blocks of one kind differ only in what their weights hold."""

    kind: bytes
    paths: list[str]  # in the order in which they finish, so its own is last
    keys: list[str]  # of the weights


_REPEATED: WeakKeyDictionary[Tree, dict[str, Block]] = WeakKeyDictionary()


def _repeated(tree: Tree) -> dict[str, Block]:
    """By path, the blocks with weights that are not the only one of their kind."""
    if tree not in _REPEATED:
        blocks: dict[str, Block] = {}
        for path in reversed(tree.layers):  # the layers inside come first
            if block := _block(tree, path, blocks):
                blocks[path] = block
        uses = Counter(block.kind for block in blocks.values())
        _REPEATED[tree] = {p: b for p, b in blocks.items() if b.keys and uses[b.kind] > 1}
    return _REPEATED[tree]


def _block(tree: Tree, path: str, blocks: dict[str, Block]) -> Block | None:
    """None if lowering it could depend on more than its fields, as a user's layer might."""
    layer, steps = tree.layers[path], [step for step, _ in tree.children[path]]
    kind, weights = type(layer), layer.weight_fields()
    is_ours = kind.__module__.startswith(f"{__package__}.") and kind.__name__ != "SharedLayer"
    if not is_ours or any(join(path, step) not in blocks for step in steps):
        return None
    if layer.output_precision and not weights:  # it may undo a cast that was made before the block
        return None
    held = [getattr(layer, field) for field in weights]
    if not all(isinstance(each, Tensor) for each in held):
        return None
    inside = [blocks[join(path, step)] for step in steps]
    fields = layer.__dict__ | layer.mapped_children(lambda step, _: cast(Any, step))
    fields |= {field: (x.shape, x.dtype.str) for field, x in zip(weights, held)}
    del fields["name"], fields["weight_keys"]
    described = kind, fields, path in tree.frozen, [block.kind for block in inside]
    paths = [*(inner for block in inside for inner in block.paths), path]
    keys = [tree.key(path, field) for field in weights]
    keys += [key for block in inside for key in block.keys]
    return Block(hashlib.sha256(pickle.dumps(described)).digest(), paths, keys)


class _Original:
    """A block that was lowered in the usual way."""

    def __init__(self, trace: Trace, block: Block, inputs: Sequence[Value], layers_run: int):
        self.block, self.inputs, self.layers_run = block, inputs, layers_run
        self.slots = [trace.slots[key] for key in block.keys]
        self.results = [trace.results.get(path) for path in block.paths]

    @cached_property
    def values(self) -> list[Value]:
        made = [y for outputs in self.results for y in outputs or ()]
        made += [slot.value for slot in self.slots]
        inputs = set(self.inputs)
        return [x for x in ordered(made, leaves=inputs) if x not in inputs]

    def copied(self, trace: Trace, block: Block, inputs: Sequence[Value]) -> tuple[Value, ...]:
        new, origins = dict(zip(self.inputs, inputs)), dict(zip(self.block.paths, block.paths))
        weights: dict[Value, Op] = {}
        for slot, key in zip(self.slots, block.keys):
            stored = slot.value.inputs[0] if slot.value.inputs else slot.value  # under its cast
            weights[stored] = Constant(trace.tree.weights[key].array)
        for x in self.values:
            op, operands = weights.get(x, x.op), tuple([new[each] for each in x.inputs])
            new[x] = Value(op, operands, x.shape, x.dtype, origins.get(x.origin))
        for slot, key in zip(self.slots, block.keys):
            trace.slots[key] = Slot(new[slot.value], slot.initial, slot.trainable)
        for outputs, path in zip(self.results, block.paths):
            if outputs is not None:
                trace.results.setdefault(path, tuple([new[y] for y in outputs]))
        trace.layers_run += self.layers_run
        return tuple([new[y] for y in self.results[-1] or ()])


class CopyingScope(Scope):
    """For calls in inference, where lengths are numbers and every weight is a constant."""

    def run(self, inputs: Sequence[Value]) -> tuple[Value, ...]:
        trace = self.trace
        block = _repeated(trace.tree).get(self.path) if self._is_in_tree else None
        if block is None or not self._is_self_contained(block, inputs):
            return super().run(inputs)
        kinds = [(x.shape, x.dtype, x.constant) for x in inputs]
        key: Hashable = block.kind, self.precision, self.is_int8, *kinds, *self._lengths.items()
        if (original := trace.originals.get(key)) is not None:
            return original.copied(trace, block, inputs)  # type: ignore[no-any-return]
        before, layers_run = _side_effects(trace), trace.layers_run
        outputs = super().run(inputs)
        if _side_effects(trace) == before and all(key in trace.slots for key in block.keys):
            trace.originals[key] = _Original(trace, block, inputs, trace.layers_run - layers_run)
        return outputs

    def _is_self_contained(self, block: Block, inputs: Sequence[Value]) -> bool:
        trace = self.trace
        return (
            trace.autocast.is_idle
            and len(set(inputs)) == len(inputs)
            and trace.given.keys().isdisjoint(inputs)
            and trace.results.keys().isdisjoint(block.paths)
            and trace.skipped.isdisjoint(block.paths)
            and trace.slots.keys().isdisjoint(block.keys)
        )


def _side_effects(trace: Trace) -> tuple[int, ...]:
    """What grows when a layer does more than give its outputs. A copy would not do it again."""
    logs: list[Sized] = [trace.checks, trace.shape_errors, trace.streams, trace.index_inputs]
    return *map(len, logs), trace.autocast.is_idle
