"""The plans of one compiled layer, kept for as many kinds of call as a memory budget allows."""

import gc
import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

LEAST_PLANS = 32  # are kept whatever they hold
MOST_PLANS = 1024
BUDGET = 256 << 20  # bytes that plans may hold, beyond what the latest one does

Key = TypeVar("Key", bound=Hashable)
Kept = TypeVar("Kept")
_lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Memory(NamedTuple):
    own: int  # bytes
    shared: dict[int, int]  # the bytes of each array that other plans may hold too, by address


class PlanCache(Generic[Key, Kept]):
    """`make(key)`, remembered. The least recently used goes first. Safe for many threads."""

    def __init__(self, make: Callable[[Key], Kept], measure: Callable[[Kept], Memory | None]):
        self._make, self._measure = make, measure
        self._kept: OrderedDict[Key, tuple[Kept, Memory]] = OrderedDict()
        self._holders: Counter[tuple[int, int]] = Counter()  # of each array
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._kept)

    def __call__(self, key: Key) -> Kept:
        if (found := self._kept.get(key)) is not None:
            with suppress(KeyError):  # another thread has just dropped it
                self._kept.move_to_end(key)
            return found[0]
        # Planning makes many objects and no cycles. Collecting them would add a third to its time.
        # A first plan is left alone: it may compile kernels, which does make cycles.
        if pauses := bool(self._kept) and gc.isenabled():
            gc.disable()
        try:
            made = self._make(key)
            self._add(key, made, self._measure(made) or Memory(BUDGET, {}))
        finally:
            if pauses:
                gc.enable()
        return made

    def _add(self, key: Key, made: Kept, memory: Memory) -> None:
        with _lock:
            if key in self._kept:
                return
            self._kept[key], arrays = (made, memory), memory.shared.items()
            self._bytes += memory.own + sum(size for _, size in arrays - self._holders.keys())
            self._holders.update(arrays)
            most = BUDGET + memory.own + sum(memory.shared.values())
            while len(self) > (LEAST_PLANS if self._bytes > most else MOST_PLANS):
                self._drop(self._kept.popitem(last=False)[1][1])

    def _drop(self, memory: Memory) -> None:
        self._bytes -= memory.own
        for array in memory.shared.items():
            self._holders[array] -= 1
            if not self._holders[array]:
                del self._holders[array]
                self._bytes -= array[1]
