"""Users' data as batches: arrays that are shuffled and cut up, or batches that arrive ready."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from layerbook.arrays import numeric, to_host
from layerbook.errors import LayerbookError, ShapeError
from layerbook.layers.base import Layer
from layerbook.naming import in_order
from layerbook.ops.graph import Array


class Batch(NamedTuple):
    inputs: tuple[Any, ...]
    targets: tuple[Any, ...] | dict[str, Any]
    """In order, or by the name of an output."""

    @property
    def size(self) -> int:
        return len(self.inputs[0])

    @property
    def target_arrays(self) -> tuple[Any, ...]:
        return tuple(self.targets.values() if isinstance(self.targets, dict) else self.targets)

    def mapped(self, change: Callable[[Any], Any]) -> "Batch":
        targets = tuple(map(change, self.target_arrays))
        named = dict(zip(self.targets, targets)) if isinstance(self.targets, dict) else targets
        return Batch(tuple(map(change, self.inputs)), named)


def as_batch(model: Layer, inputs: Any, targets: Any) -> Batch:
    """What a user gave as one batch or as all the data. Inputs on a GPU stay there."""
    if isinstance(inputs, Mapping):
        inputs = in_order(inputs, model.input_names(len(inputs)), "input")
    samples = tuple(
        numeric(x, "inputs") for x in (inputs if isinstance(inputs, tuple) else (inputs,))
    )
    if not samples:
        raise LayerbookError("needs inputs, and got an empty tuple")
    if isinstance(targets, Mapping):
        batch = Batch(samples, {name: _target(y) for name, y in targets.items()})
    elif _are_several(targets, samples[0]):
        batch = Batch(samples, tuple(map(_target, targets)))
    else:
        batch = Batch(samples, (_target(targets),))
    given = [[len(x) if x.ndim else 0 for x in part] for part in (samples, batch.target_arrays)]
    if len({*given[0], *given[1]}) > 1 or not given[0][0]:
        counts = [" and ".join(map(str, part)) or "no" for part in given]
        raise ShapeError(
            "needs as many targets as samples, and at least one; "
            f"got {counts[0]} samples and {counts[1]} targets"
        )
    return batch


def _are_several(targets: Any, samples: Any) -> bool:
    """A tuple is several targets, unless its items can only be those of single samples."""
    if not isinstance(targets, tuple):
        return False
    if not all(np.ndim(y) for y in targets):
        return False
    count = samples.shape[:1]
    return (len(targets),) != count or all(np.shape(y)[:1] == count for y in targets)


def _target(targets: Any) -> Array:
    listed = isinstance(targets, list | tuple | np.ndarray) and np.iterable(targets)
    if listed and any(isinstance(first, str) for first in targets[:1]):
        raise LayerbookError(
            "targets must be numbers, got names; "
            "labels, targets = np.unique(names, return_inverse=True) numbers them"
        )
    return to_host(numeric(targets, "targets"))


class Source(Protocol):
    steps: int | None
    """In an epoch, if that is known."""

    def epoch(self, number: int, skip: int = 0) -> Iterator[Batch]:
        """The batches of an epoch, counted from 1, after the first `skip`."""

    def digest(self) -> str:
        """What tells these data from others, as far as that can be seen without using them up."""


class Samples:
    """Arrays of samples. Only a batch at a time is read, so they may be memory maps."""

    def __init__(self, data: Batch, batch_size: int, seed: int | None) -> None:
        """Without a `seed` they stay in order."""
        self.data, self.seed = data.mapped(to_host), seed
        self.steps: int | None = -(-data.size // batch_size)
        self._orders = self._each_order()

    def _each_order(self) -> Iterator[tuple[int, Array]]:
        rng, number, count = np.random.default_rng(self.seed), 0, self.data.size
        while True:
            number += 1
            yield number, np.arange(count) if self.seed is None else rng.permutation(count)

    def epoch(self, number: int, skip: int = 0) -> Iterator[Batch]:
        order = next(order for drawn, order in self._orders if drawn >= number)
        # Even batches, so that a last one of a sample or two does not upset batch normalisation.
        for chosen in np.array_split(order, self.steps or 1)[skip:]:
            yield self.data.mapped(lambda x: x[chosen])  # noqa: B023

    def first(self) -> Batch:
        """The first batch as it is without shuffling, which uses up no order."""
        size = -(-self.data.size // (self.steps or 1))
        return self.data.mapped(lambda x: x[:size])

    def digest(self) -> str:
        return digest_of([*self.data.inputs, *self.data.target_arrays])


class Stream:
    """Batches from an iterable, or from a function that gives an iterable for each epoch."""

    def __init__(self, model: Layer, batches: Any, steps: int | None, what: str) -> None:
        if isinstance(batches, np.ndarray | Mapping | str) or not (
            callable(batches) or isinstance(batches, Iterable)
        ):
            raise LayerbookError(
                f"{what} needs inputs and targets, or an iterable of (inputs, targets) batches; "
                f"got only a {type(batches).__name__}"
            )
        self.model, self.batches, self.what, self._most = model, batches, what, steps
        self.runs_once = isinstance(batches, Iterator)
        self.steps = steps or _length(batches)
        self._taken = 0  # from an iterator, which goes on from one epoch to the next

    def epoch(self, number: int, skip: int = 0) -> Iterator[Batch]:
        items = self.batches if isinstance(self.batches, Iterable) else self.batches(number)
        if not isinstance(items, Iterable):
            raise LayerbookError(
                f"{self.what} needs its function to give batches, and it gave {items!r:.40}"
            )
        before = (number - 1) * (self._most or 0) - self._taken if self.runs_once else 0
        seen = 0
        for seen, item in enumerate(islice(items, before, self._most and before + self._most), 1):
            if seen > skip:
                yield self._batch(item)
        self._taken += before + seen
        if seen < (self._most or 1):
            needed = f"steps_per_epoch is {self._most}" if self._most else "it needs at least one"
            raise LayerbookError(f"{self.what} got {seen} batches in epoch {number}, and {needed}")

    def _batch(self, item: Any) -> Batch:
        if not (isinstance(item, tuple | list) and len(item) == 2):
            raise LayerbookError(
                f"{self.what} needs each batch as a pair (inputs, targets), got {item!r:.60}"
            )
        # PyTorch's DataLoader turns the tuples inside a batch into lists.
        parts = [tuple(p) if type(item) is list and _holds_arrays(p) else p for p in item]
        return as_batch(self.model, *parts)

    def digest(self) -> str:
        held = map(self._batch, self.batches) if isinstance(self.batches, list | tuple) else ()
        return digest_of(x for batch in held for x in (*batch.inputs, *batch.target_arrays))


def _length(batches: Any) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # as from a DataLoader whose data set has no length
        return None


def _holds_arrays(part: Any) -> bool:
    return isinstance(part, list) and all(getattr(x, "ndim", 0) for x in part)


def digest_of(arrays: Iterable[Any]) -> str:
    digest = xxhash.xxh3_128()
    for array in map(to_host, arrays):
        digest.update(f"{array.dtype}{array.shape}".encode())
        rows = np.atleast_1d(array)
        step = max((1 << 24) // max(rows[:1].nbytes, 1), 1)  # so that no copy is large
        parts: Sequence[Array] = [rows[i : i + step] for i in range(0, len(rows), step)]
        for part in parts:
            digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
