"""One look at the values inside the Float model: their ranges, and the inputs of its products."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from layerbook.compiled import CompiledLayer, Prepared
from layerbook.engines import Plan
from layerbook.ops.graph import Array, Graph, Value, ordered
from layerbook.ops.linear import Convolution
from layerbook.ops.types import is_float
from layerbook.quantizing import graphs
from layerbook.quantizing.rounding import Moments
from layerbook.quantizing.samples import Samples

# A value's largest element must lie between these for float16 to hold it. At the top that leaves
# room for samples four times as large; at the bottom float16 starts to lose bits.
_LEAST, _MOST = 2.0**-12, 2.0**14
_MOST_ROWS = 400  # pixels or tokens that one sample adds to a layer's moments


@dataclass
class Survey:
    out_of_range: set[str] = field(default_factory=set)
    """The layers that take or give values that float16 cannot hold."""
    moments: dict[str, Moments] = field(default_factory=lambda: defaultdict(Moments))
    gains: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """For each layer that could be Int8, the cycles that this would save."""


def surveyed(run: CompiledLayer, samples: Samples) -> Survey:
    survey, peaks = Survey(), defaultdict[tuple[str, str], float](float)
    planned, generator = graphs.for_each_shape(_planned), np.random.default_rng(0)
    for inputs in samples:
        prepared = graphs.prepared_for(run, inputs)
        plan, watched, passed, products = planned(prepared)
        arrays = dict(zip(watched, graphs.on_host(plan, graphs.graph_inputs(prepared, inputs))))
        for x, taker in passed:
            peaks[x.origin, taker] = max(peaks[x.origin, taker], _peak(arrays[x]))
        for y, path in products.items():
            is_flipped = prepared.program.trace.tree.layers[path].mode == "Convolution"
            survey.moments[path].add(_rows(y, arrays[y.inputs[0]], is_flipped, generator))
            survey.gains[path] += graphs.cycles_saved(y)
    for paths, peak in peaks.items():
        if peak and not _LEAST < peak < _MOST:
            survey.out_of_range.update(paths)
    return survey


def _planned(
    prepared: Prepared,
) -> tuple[Plan, list[Value], list[tuple[Value, str]], dict[Value, str]]:
    """A plan, the values that it gives, those passed to a layer with its path, and the products."""
    program = prepared.program
    results, products = graphs.results_of(program), graphs.products(program)
    pairs = [(x, y.origin) for y in ordered(results) for x in y.inputs if x.origin != y.origin]
    pairs += [(y, y.origin) for y in results]
    passed = [(x, taker) for x, taker in dict.fromkeys(pairs) if is_float(x.dtype) and x.size]
    watched = [*dict.fromkeys([*(x for x, _ in passed), *(y.inputs[0] for y in products)])]
    plan = prepared.engine.prepare(Graph(program.graph.inputs, tuple(watched)))
    return plan, watched, passed, products


def _peak(array: Array) -> float:
    """Infinities and NaN are left out, since float16 has them too."""
    peak = float(np.maximum(array.max(), -array.min()))
    return peak if np.isfinite(peak) else float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _rows(y: Value, x: Array, is_flipped: bool, generator: np.random.Generator) -> Array:
    """Some of the vectors that a product multiplies its weight by, as (rows, groups, terms)."""
    if not isinstance(y.op, Convolution):
        rows = x.reshape(-1, 1, x.shape[-1])
        return rows[generator.permutation(len(rows))[:_MOST_ROWS]]
    places = (y.shape[0], *y.shape[2:])
    chosen = generator.permutation(y.size // y.shape[1])[:_MOST_ROWS]
    sample, *starts = (index[:, None] for index in np.unravel_index(chosen, places))
    taps = np.indices([axis.size for axis in y.op.windows]).reshape(len(starts), -1)
    indices, is_inside = [], np.ones((len(chosen), taps.shape[1]), bool)
    for axis, start, tap in zip(y.op.windows, starts, taps[:, ::-1] if is_flipped else taps):
        index = start * axis.stride + tap * axis.dilation - axis.before
        is_inside &= (index >= 0) & (index < axis.length)
        indices.append(index.clip(0, axis.length - 1))
    patches: Array = np.moveaxis(x, 1, -1)[(sample, *indices)] * is_inside[..., None]
    return patches.swapaxes(1, 2).reshape(len(chosen), y.op.groups, -1)
