"""Argmax, sorting, running sums, grid sampling, and gathers and scatters that are one operator."""

from layerbook.ops.cumulative import CumulativeSum
from layerbook.ops.elementwise import full
from layerbook.ops.graph import Value
from layerbook.ops.movement import concat
from layerbook.ops.ordering import ArgMax, ArgSort
from layerbook.ops.sampling import GridSample
from layerbook.ops.types import INT64, is_float
from layerbook.ops.updating import GatherPoints, ScatterElements, ScatterPoints
from layerbook.serialization.building.vocabulary import UPDATES
from layerbook.serialization.onnx.writing.elementwise import in_type
from layerbook.serialization.onnx.writing.writer import Writer, writes


@writes(ArgMax)
def argmax(w: Writer, op: ArgMax, y: Value, x: Value) -> str:
    kind = "ArgMin" if op.smallest else "ArgMax"
    return w.node(kind, x, axis=op.axis, select_last_index=int(op.last) or None)


@writes(ArgSort)
def argsort(w: Writer, op: ArgSort, y: Value, x: Value) -> str:
    handle = w.node("TopK", x, w.vector([op.count]), largest=int(op.descending))
    return w.nodes.output(handle, 1)


@writes(CumulativeSum)
def cumulative_sum(w: Writer, op: CumulativeSum, y: Value, x: Value) -> str:
    dtype = x.dtype if is_float(x.dtype) else INT64
    flags = {"exclusive": int(op.exclusive), "reverse": int(op.reverse)}
    handle = w.node("CumSum", in_type(w, x, dtype), w.constant(op.axis), **flags)
    return handle if dtype == y.dtype else w.cast(handle, y.dtype)


@writes(GatherPoints)
def gather_points(w: Writer, op: GatherPoints, y: Value, *inputs: Value) -> str:
    return w.node("GatherND", *inputs, batch_dims=op.batch_axes)


@writes(ScatterPoints)
def scatter_points(w: Writer, op: ScatterPoints, y: Value, *inputs: Value) -> str:
    return w.node("ScatterND", *inputs, reduction=UPDATES[op.mode])


@writes(ScatterElements)
def scatter_elements(w: Writer, op: ScatterElements, y: Value, *inputs: Value) -> str:
    return w.node("ScatterElements", *inputs, axis=op.axis, reduction=UPDATES[op.mode])


@writes(GridSample)
def grid_sample(w: Writer, op: GridSample, y: Value, x: Value, grid: Value) -> str:
    if op.mode == "Cubic" and x.ndim == 5:
        raise w.refusal("ONNX Runtime has no cubic GridSample for volumes; use mode Linear")
    if x.ndim == 3:
        raise w.refusal("ONNX Runtime has no GridSample for signals; add an axis of length 1")
    if op.in_cells:
        lengths = concat([full((1,), n, grid.dtype) for n in x.shape[:1:-1]], 0)
        grid = (2 * grid + 1) / lengths - 1
    words = {"mode": op.mode.lower(), "padding_mode": op.outside.lower()}
    return w.node("GridSample", x, grid, align_corners=int(op.align_corners), **words)
