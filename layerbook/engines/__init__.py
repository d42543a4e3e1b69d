"""Engines run op graphs. They know nothing of layers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from layerbook.ops.graph import Graph

# A prepared graph: takes an array for each input and returns new arrays for the results.
# Thread-safe.
Plan: TypeAlias = Callable[[Sequence[Any]], list[Any]]


class MeasuredPlan(ABC):
    """A plan that can say what memory it keeps, so that many may be cached."""

    @abstractmethod
    def held(self) -> dict[int, int]:
        """The bytes of each array that it keeps alive, by address. Other plans may share some."""


class Engine(Protocol):
    name: str  # for people to read; code asks for the properties below
    returns_numpy: bool  # False if plans leave their outputs on a GPU
    # Whether filters that change are best held as (*window, inputs, outputs).
    transposes_filters: bool

    def adopt(self, array: Any) -> Any:
        """Convert a NumPy or CuPy array to the kind that plans take, copying only if necessary."""

    def prepare(self, graph: Graph, forward: Plan | None = None) -> Plan:
        """Plan a graph. A backward graph comes with the plan whose saved values it reads.

        Raises DeviceError if this engine cannot run the graph.
        """
