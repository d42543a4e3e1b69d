"""Engines run op graphs. They know nothing of layers."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from layerbook.ops.graph import Graph

# From arrays for a graph's inputs to new arrays for its results. Safe to call from many threads.
Plan: TypeAlias = Callable[[Sequence[Any]], list[Any]]


class Engine(Protocol):
    name: str

    def adopt(self, array: Any) -> Any:
        """A NumPy or CuPy array as this engine's plans take it, copied only if it must be."""

    def prepare(self, graph: Graph, forward: Plan | None = None) -> Plan:
        """Plan a graph. A backward graph comes with the plan whose saved values it reads.

        Raises DeviceError if this engine cannot run the graph.
        """
