"""The CPU engine: SIMD kernels compiled by Numba, run by a thread pool from a static plan."""

from typing import Any

from layerbook.arrays import to_host
from layerbook.engines import Plan
from layerbook.engines.cores import within_quota
from layerbook.engines.cpu import target
from layerbook.engines.cpu.fast_paths import allows_fast_paths
from layerbook.engines.cpu.plan import CpuPlan
from layerbook.engines.cpu.planner import plan_graph
from layerbook.engines.cpu.recycling import Recycler
from layerbook.ops.graph import Array, Graph


class CpuEngine:
    name = "cpu"
    returns_numpy = True
    transposes_filters = True

    def __init__(self, threads: int | None = None) -> None:
        # More threads than cores could only wait for each other.
        self.threads = min(threads or within_quota(target.cores()), target.cores())
        self._idle: list[Array] = []
        self._recycler = Recycler()

    def adopt(self, array: Any) -> Array:
        return to_host(array)

    def prepare(self, graph: Graph, forward: Plan | None = None) -> Plan:
        saved = forward.saved_layouts if isinstance(forward, CpuPlan) else []
        schedule, results = plan_graph(graph, self.threads, saved, allows_fast_paths(graph))
        return CpuPlan(graph, schedule, results, self._idle, self._recycler)
