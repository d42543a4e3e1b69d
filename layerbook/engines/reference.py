"""The reference engine: every op in plain NumPy. It defines what is right, at any speed."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, singledispatch
from typing import Any

import numpy as np

from layerbook.arrays import to_host
from layerbook.engines import Plan
from layerbook.errors import out_of_memory
from layerbook.ops.elementwise import Broadcast, Cast, Function
from layerbook.ops.graph import (
    Array,
    Constant,
    Graph,
    Op,
    Scalar,
    Shape,
    Value,
    ordered,
    placeholder,
)
from layerbook.ops.indexing import Gather, Indexing, Scatter
from layerbook.ops.linear import (
    Convolution,
    ConvolutionWeightGradient,
    MatMul,
    TransposedConvolution,
)
from layerbook.ops.movement import Concat, Iota, Reshape, Slice, Transpose
from layerbook.ops.ordering import ArgSort
from layerbook.ops.passes import expanded
from layerbook.ops.pooling import (
    DRAW_RANGE,
    ArgPool,
    ArgPoolInRegions,
    Divisors,
    Pool,
    gather_spatial,
)
from layerbook.ops.reduction import Reduce
from layerbook.ops.scan import Scan
from layerbook.ops.types import BOOL, DType, is_float, limits
from layerbook.ops.windows import Windows


class ReferenceEngine:
    name = "reference"
    returns_numpy = True
    transposes_filters = False

    def adopt(self, array: Any) -> Array:
        return to_host(array)

    def prepare(self, graph: Graph, forward: Plan | None = None) -> Plan:
        return partial(_run, expanded(graph))


def _run(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    try:
        results = evaluate(graph.results, dict(zip(graph.inputs, arrays)))
        return [np.array(result, order="C") for result in results]
    except MemoryError:
        raise out_of_memory() from None


def evaluate(results: Sequence[Value], known: dict[Value, Array]) -> list[Array]:
    """Compute `results`. The arrays returned may be views of constants or of `known` arrays."""
    values = ordered(results, leaves=known)
    last_reader = {x: value for value in values for x in value.inputs}
    last_reader.update(dict.fromkeys(results))  # type: ignore[arg-type]
    arrays = dict(known)
    with np.errstate(all="ignore"):
        for value in values:
            if value not in known:
                result = _compute(value.op, *(arrays[x] for x in value.inputs))
                arrays[value] = np.asarray(result, value.dtype)
                assert arrays[value].shape == value.shape, value
                for x in set(value.inputs):
                    if last_reader[x] is value:
                        del arrays[x]
    return [arrays[value] for value in results]


@singledispatch
def _compute(op: Op, *arrays: Array) -> Any:
    return _ONE_LINERS[type(op)](op, *arrays)


_ONE_LINERS: dict[type[Op], Callable[..., Any]] = {
    Scalar: lambda op: op.number,
    Constant: lambda op: op.array,
    Iota: lambda op: np.arange(op.length),
    Divisors: lambda op: op.windows.divisors(),
    Cast: lambda op, x: _cast(x, op.dtype),
    Broadcast: lambda op, x: np.broadcast_to(x, op.shape),
    Reshape: lambda op, x: x.reshape(op.shape),
    Transpose: lambda op, x: x.transpose(op.axes),
    Slice: lambda op, x: x.take(np.array(op.positions, int), op.axis),
    Concat: lambda op, *parts: np.concatenate(parts, op.axis),
    MatMul: lambda op, a, b: _matmul(a, b),
}


def _cast(x: Array, dtype: DType) -> Array:
    if not is_float(x.dtype) or is_float(dtype) or dtype == BOOL:
        return x.astype(dtype)
    (least, most), x = limits(dtype), x.astype(np.float64)
    inside = np.where(np.isnan(x), 0, np.maximum(x, least)).astype(dtype)
    return np.where(x >= most + 1, most, inside)


def _matmul(a: Array, b: Array) -> Array:
    """Multiplies in float64, so that equal rows or columns give equal float32 results.

    BLAS's summation order depends on the position in the matrix. In float32 that would make equal
    outputs differ in the last bit, and change which one a later maximum picks.
    """
    return a.astype(np.float64, copy=False) @ b.astype(np.float64, copy=False)


_NOT_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "erf": np.vectorize(math.erf, "d"),
    "truncate_divide": lambda a, b: (a - np.fmod(a, b)) // b,
}


@_compute.register
def _function(op: Function, *arrays: Array) -> Any:
    return (_NOT_IN_NUMPY.get(op.name) or getattr(np, op.name))(*arrays)


@_compute.register
def _reduce(op: Reduce, x: Array) -> Any:
    if op.mode == "Max":
        return x.max(op.axes, keepdims=True, initial=limits(x.dtype)[0])
    if op.mode == "Product":
        return x.prod(op.axes, keepdims=True)
    total = x.sum(op.axes, np.float64 if is_float(x.dtype) else x.dtype, keepdims=True)
    return total if op.mode == "Sum" else total / math.prod(x.shape[axis] for axis in op.axes)


@_compute.register
def _scan(op: Scan, *arrays: Array) -> Any:
    body = expanded(op.body([placeholder(x.shape, x.dtype) for x in arrays], *arrays[0].shape[:2]))
    first, sequences, weights = op.split(arrays)
    states = [first]
    for t in range(sequences[0].shape[1]):
        known = states[-1], *(x[:, t] for x in sequences), *weights
        states += evaluate(body.outputs, dict(zip(body.inputs, known)))
    return np.stack(states, 1)


def _planes(x: Array) -> Array:
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:]))


def _elements(windows: Sequence[Windows]) -> tuple[Array, Array, Array]:
    """Three tables of shape (*output size, window size), describing each window's elements.

    They give the flattened spatial index, whether the element exists (is not padding), and its
    weight.
    """
    position, real, weight = np.zeros(1, int), np.ones(1, bool), np.ones(1)

    def join(combine: np.ufunc, table: Array, axis: Array) -> Array:
        both = combine(table[..., None, :, None], axis[:, None, :])
        return np.reshape(both, (*both.shape[:-2], -1))

    for axis in windows:
        runs = axis.runs()
        element, inside = runs.elements()
        weights = inside if runs.weights is None else runs.weights[:, : inside.shape[1]]
        position = join(np.add, position * axis.length, element)
        real = join(np.logical_and, real, inside)
        weight = join(np.multiply, weight, weights)
    return position, real, weight


def _chances(mode: str, elements: Array) -> Array:
    return np.maximum(elements, 0) if mode == "Positive" else np.abs(elements)


def _exponents(sizes: Array) -> Array:
    """For each window, the power of two to divide it by so that its sums cannot overflow."""
    largest = sizes.max(-1, keepdims=True)
    return np.asarray(np.frexp(np.where(np.isfinite(largest), largest, 0))[1])


@_compute.register
def _pool(op: Pool, x: Array) -> Any:
    if op.mode == "Max" or op.mode == "MaxAbs":
        return _gather(gather_spatial, x, _arg_pool(ArgPool(op.mode, op.windows), x))
    position, real, weight = _elements(op.windows)
    elements = np.where(real, _planes(x)[:, :, position], 0)
    if op.mode == "L2":
        return np.where(
            np.isnan(elements).any(-1), np.nan, np.hypot.reduce(np.abs(elements), -1, "d")
        )
    total = (elements * weight).sum(-1)
    if op.mode == "Sum":
        return total
    mean = total / math.prod(np.ix_(*(axis.divisors() for axis in op.windows)))
    if op.mode == "Avg":
        return mean
    chance = _chances(op.mode, elements).astype(np.float64)
    chance = np.ldexp(chance, -_exponents(chance))
    share = chance / chance.sum(-1, keepdims=True)
    weighted = np.where(chance == 0, 0, share * elements)  # so that -inf counts for nothing
    return np.where(chance.sum(-1) == 0, mean, weighted.sum(-1))


@_compute.register
def _arg_pool(op: ArgPool, x: Array, draws: Array | None = None) -> Any:
    position, real, _ = _elements(op.windows)
    elements = _planes(x)[:, :, position]
    if draws is None:  # a window's first element is never padding, so it wins a tie with padding
        score = np.where(real, elements if op.mode == "Max" else np.abs(elements), -np.inf)
    else:
        elements = np.where(real, elements, 0)
        chance = _chances(op.mode, elements)
        running = np.ldexp(chance, -_exponents(chance)).cumsum(-1)
        total = running[..., -1:]
        # Kept above 0, since 0 * inf would turn an infinite total's threshold into NaN.
        share = np.maximum(draws[..., None] / DRAW_RANGE, np.finfo(x.dtype).tiny)
        by_chance = (chance > 0) & (running >= share * total) | np.isnan(elements)
        evenly = real.cumsum(-1) > share * real.sum(-1, keepdims=True).astype(x.dtype)
        score = np.where(total == 0, evenly, by_chance)
    chosen = score.argmax(-1, keepdims=True)
    return np.take_along_axis(position[None, None], chosen, -1)[..., 0]


@_compute.register
def _arg_pool_in_regions(op: ArgPoolInRegions, x: Array, *starts: Array) -> Any:
    corner, offsets = op.places(x.shape[2:], starts)
    corner = np.broadcast_to(corner, x.shape[:2] + corner.shape[2:])
    return corner + offsets[_gather(gather_spatial, x, corner[..., None] + offsets).argmax(-1)]


def _selected(op: Indexing, shape: Shape, indices: Array) -> tuple[Array, Array]:
    """Which elements of the selection have an index in range, and their flat places in a table."""
    before, indexed, after = op.parts(shape)
    length, inner = math.prod(indexed), math.prod(after)
    ones = [1] * len(op.parts(indices.shape)[1])
    starts = np.arange(math.prod(before))[:, None] * length * inner + np.arange(inner)
    starts, indices = np.broadcast_arrays(starts.reshape((*before, *ones, *after)), indices)
    valid = (indices >= -length) & (indices < length)
    return valid, starts[valid] + indices[valid].astype(np.int64) % length * inner


@_compute.register
def _gather(op: Gather, table: Array, indices: Array) -> Any:
    valid, places = _selected(op, table.shape, indices)
    result = np.zeros(valid.shape, table.dtype)
    result[valid] = table.reshape(-1)[places]
    return result


@_compute.register
def _scatter(op: Scatter, updates: Array, indices: Array) -> Any:
    valid, places = _selected(op, op.shape, indices)
    table = np.zeros(math.prod(op.shape), updates.dtype)
    if op.overwrite:
        table[places] = updates[valid]
    else:
        np.add.at(table, places, updates[valid])
    return table.reshape(op.shape)


@_compute.register
def _argsort(op: ArgSort, x: Array) -> Any:
    if not op.descending:
        return x.argsort(stable=True)[..., : op.count]
    # Reversed twice, so that equal values keep their order.
    return (x.shape[-1] - 1 - x[..., ::-1].argsort(stable=True))[..., ::-1][..., : op.count]


def _padding(op: Convolution) -> list[tuple[int, int]]:
    return [(0, 0), (0, 0), *((axis.before, axis.after) for axis in op.windows)]


def _taps(op: Convolution) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
    """For each filter tap: its index in the weight, and the slice of the input that it reads."""
    for tap in np.ndindex(*(axis.size for axis in op.windows)):
        starts = (t * axis.dilation for t, axis in zip(tap, op.windows))
        met = (slice(s, s + a.count * a.stride, a.stride) for s, a in zip(starts, op.windows))
        yield (..., *tap), (..., *met)


def _by_group(x: Array, groups: int) -> Array:
    return x.reshape(len(x), groups, x.shape[1] // groups, math.prod(x.shape[2:]))


def _matrices(weight: Array, groups: int) -> Array:
    return weight.reshape(groups, -1, weight.shape[1])


@_compute.register
def _convolution(op: Convolution, x: Array, weight: Array) -> Any:
    x = np.pad(x, _padding(op))
    total = sum(
        _matmul(_matrices(weight[tap], op.groups), _by_group(x[met], op.groups))
        for tap, met in _taps(op)
    )
    return np.reshape(total, (len(x), len(weight), *(axis.count for axis in op.windows)))


@_compute.register
def _transposed_convolution(op: TransposedConvolution, x: Array, weight: Array) -> Any:
    windows, groups = op.forward.windows, op.forward.groups
    lengths = (axis.before + axis.length + axis.after for axis in windows)
    result = np.zeros((len(x), weight.shape[1] * groups, *lengths))
    for tap, met in _taps(op.forward):
        part = _matmul(_matrices(weight[tap], groups).mT, _by_group(x, groups))
        result[met] += part.reshape(result[met].shape)
    inside = [slice(axis.before, axis.before + axis.length) for axis in windows]
    return result[:, :, *inside]


@_compute.register
def _weight_gradient(op: ConvolutionWeightGradient, x: Array, dy: Array) -> Any:
    windows, groups = op.forward.windows, op.forward.groups
    result = np.zeros((dy.shape[1], x.shape[1] // groups, *(a.size for a in windows)), x.dtype)
    x = np.pad(x, _padding(op.forward))
    for tap, met in _taps(op.forward):
        part = _matmul(_by_group(dy, groups), _by_group(x[met], groups).mT)
        result[tap] = part.sum(0).reshape(result.shape[:2])
    return result
