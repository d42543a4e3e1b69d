"""The choice of algorithm for each op, by shape, as a rewrite into the CPU's own ops.

Packing weights is written as ops too. So it is done once where weights are constants, and by the
engine on each call where they are not.
"""

from dataclasses import dataclass
from itertools import product
from math import ceil, gcd, prod
from typing import Literal, NamedTuple

import numpy as np

from layerbook.engines.buffers import bands_last, round_up
from layerbook.engines.constants import derived
from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import CHUNK, PAIRED_WIDTH, POINTS
from layerbook.engines.cpu.pairing import Pairs, paired
from layerbook.engines.cpu.slicing import EachSlice
from layerbook.ops.elementwise import broadcast, cast, full, multiply
from layerbook.ops.graph import DOUBLE, FLOAT, Array, DType, Op, Shape, Value, constant
from layerbook.ops.linear import (
    Convolution,
    ConvolutionWeightGradient,
    MatMul,
    TransposedConvolution,
)
from layerbook.ops.movement import View, pad, reshape, section, transpose
from layerbook.ops.passes import substituted
from layerbook.ops.pooling import Pick, Pool
from layerbook.ops.reduction import reduce
from layerbook.ops.windows import Sliding

_LONGEST_FLOAT_SUM = 2048  # cells in a window; beyond, their rounding errors could pass 1e-4
_MOST_OVERLAP = 8
_MOST_PAIRED = 1 << 23  # weights; more come too slowly from memory for arithmetic to matter
_FEW_BANDS = 4  # as in a photo, whose planes are read as they lie rather than interleaved first
Algorithm = Literal["direct", "depthwise", "winograd2", "winograd4"]


def _window_transform(points: Array) -> Array:
    """Evaluates a window there and at infinity, with the constants that the kernels leave out."""
    apart = points[:, None] - points + np.eye(len(points))
    line = np.vstack([points[:, None] ** np.arange(3) / apart.prod(1, keepdims=True), [0, 0, 1]])
    return np.kron(line, line).astype(FLOAT)


_WINDOW_TRANSFORMS = {
    "winograd2": _window_transform(np.array([0, 1, -1])),
    "winograd4": _window_transform(np.array([0, *np.outer(POINTS, [1, -1]).flat])),
}


@dataclass(frozen=True)
class Laid(View):
    """Its input, with its axes in memory in this order, from the outermost."""

    order: tuple[int, ...]

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return inputs[0].shape, inputs[0].dtype


def _bands_last(x: Value) -> Value:
    return Laid(tuple(bands_last(x.ndim)))(x)


@dataclass(frozen=True)
class Patches(View):
    """(N, C, *plane) as (N, C, *windows, *cells), for windows with no padding."""

    windows: tuple[Sliding, ...]

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        counts, sizes = zip(*((axis.count, axis.size) for axis in self.windows))
        return (*inputs[0].shape[:2], *counts, *sizes), inputs[0].dtype


class Part(NamedTuple):
    """A convolution that gives these positions of the output's axes."""

    algorithm: Algorithm
    windows: tuple[Sliding, ...]
    positions: tuple[range, ...]
    has_alternatives: bool  # whether another image size could get another algorithm
    pairs: Pairs | None


@dataclass(frozen=True)
class Convolve(Op):
    """Inputs: for each part, x and the packed weights, or the factors of those that are paired."""

    shape: Shape
    groups: int
    parts: tuple[Part, ...]

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return self.shape, inputs[0].dtype


@dataclass(frozen=True)
class Product(Op):
    """a (groups, *rows, *depth) times packed b, which has a panel for each group.

    a has up to three `row_axes`, or with none is (..., depth). Rows of the result are dense.
    """

    shape: Shape
    row_axes: int
    pairs: Pairs | None

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return self.shape, inputs[0].dtype


def choose(value: Value, winograd: bool) -> Value | None:
    """What the CPU runs in place of a value, if that is something else."""
    op, inputs = value.op, value.inputs
    if value.constant or isinstance(op, EachSlice):
        return None
    if not value.size or (isinstance(op, _SUMS) and not all(x.size for x in inputs)):
        return full(value.shape, 0, value.dtype) if inputs else None
    match op:
        case Convolution():
            whole = tuple(range(axis.count) for axis in op.windows)
            return _convolve(value, op.groups, [(inputs[1], op.windows, whole)], winograd)
        case TransposedConvolution():
            return _transposed(value, op.forward, winograd)
        case ConvolutionWeightGradient():
            return _weight_gradient(value, op.forward)
        case MatMul():
            return _product(inputs[0], inputs[1], value.shape, winograd)
        case Pick():
            return op.decomposed(*inputs)
        case Pool() if op.whole or op.mode == "MaxAbs":
            simpler = op.decomposed(*inputs)
            assert simpler is not None
            return substituted(simpler, inputs, lambda part: choose(part, winograd))
        case Pool(mode, (Sliding() as down, Sliding() as across)) if (
            mode in ("Max", "Sum", "Avg") and min(map(_overlap, (down, across))) > _MOST_OVERLAP
        ):  # one axis at a time, so that the work goes with the window's side and not its area
            same_rows, same_columns = (
                Sliding(down.count, down.count, 1),
                Sliding(across.length, across.length, 1),
            )
            apart = Pool(mode, (same_rows, across))(Pool(mode, (down, same_columns))(*inputs))
            return substituted(apart, inputs, lambda part: choose(part, winograd))
        case Pool() if (
            op.mode != "Max" and value.dtype == FLOAT and _cells(op) > _LONGEST_FLOAT_SUM
        ):
            return cast(op(cast(inputs[0], DOUBLE)), FLOAT)
    return None


_SUMS = MatMul, Convolution, TransposedConvolution, ConvolutionWeightGradient


def _overlap(axis: Sliding) -> float:
    """How many windows a cell is in."""
    return axis.size / axis.stride


def _cells(op: Pool) -> int:
    return prod(int(axis.runs().cells.max()) for axis in op.windows)


def panel_width(columns: int, dtype: DType) -> int:
    """The tile width that wastes least."""
    widths = (vectors * target.lanes(dtype) for vectors in range(target.TILE_VECTORS, 0, -1))
    return min(widths, key=lambda width: _panel_cost(columns, width, dtype))


def _panel_cost(columns: int, width: int, dtype: DType) -> float:
    """Narrow tiles load more for each multiplication."""
    penalty = {1: 1.6, 2: 1.15, 3: 1.04}.get(width // target.lanes(dtype), 1)
    return round_up(columns, width) * penalty


def _panels(b: Value) -> Value:
    """(groups, taps, bands, columns) as (groups, panels, taps, bands, width), padded with zeros."""
    width = panel_width(b.shape[3], b.dtype)
    b = pad(b, 3, 0, -b.shape[3] % width)
    return transpose(reshape(b, (*b.shape[:3], b.shape[3] // width, width)), (0, 3, 1, 2, 4))


def is_worth_pairing(taps: int, bands: int, columns: int) -> bool:
    """By the cycles that a pixel takes each way. Its count must not matter, or kernels would."""
    if not target.SPARE_ADDERS or taps * bands * columns > _MOST_PAIRED:
        return False
    packing = 12 * taps * ceil(bands / CHUNK) + 20
    pairs = ceil(columns / PAIRED_WIDTH) * (2.2 * taps * ceil(bands / 3) + 3) + packing
    plain = _panel_cost(columns, panel_width(columns, FLOAT), FLOAT) * taps * bands / 32
    return pairs < plain


def _packed(b: Value, winograd: bool) -> tuple[Value, Pairs | None]:
    """(groups, taps, bands, columns) as panels; or else their factors, and the pairs."""
    suits = winograd and b.constant and b.dtype == FLOAT and is_worth_pairing(*b.shape[1:])
    pairs = derived(b, paired) if suits else None
    return (constant(pairs.factors), pairs) if pairs else (_panels(b), None)


def _product(a: Value, b: Value, shape: Shape, winograd: bool = False) -> Value:
    *batch, depth, columns = b.shape
    if prod(batch) == 1:
        a = reshape(a, (*shape[:-1], depth))
    else:
        batch = list(shape[:-2])
        a = reshape(broadcast(a, (*batch, *a.shape[-2:])), (prod(batch), *a.shape[-2:]))
        b = broadcast(b, (*batch, depth, columns))
    b, pairs = _packed(reshape(b, (prod(batch), 1, depth, columns)), winograd)
    return Product(shape, int(prod(batch) > 1), pairs)(a, b)


def _suits_winograd(x: Value, weight: Value, windows: tuple[Sliding, ...]) -> bool:
    # Its error goes with a tile's largest value, which would not be worthy of Double.
    wide = x.dtype == FLOAT and weight.shape[1] == x.shape[1] and min(weight.shape[:2]) >= 16
    return wide and [(axis.size, axis.stride, axis.dilation) for axis in windows] == [(3, 1, 1)] * 2


def _algorithm(x: Value, weight: Value, windows: tuple[Sliding, ...], winograd: bool) -> Algorithm:
    bands, depth, lanes = *weight.shape[:2], target.lanes(x.dtype)
    if depth == 1 and bands == x.shape[1] >= lanes and 0 < windows[-1].size <= 32:
        return "depthwise"
    if not winograd or not _suits_winograd(x, weight, windows):
        return "direct"

    def cycles(size: int, cells: int) -> float:
        tiles = x.shape[0] * prod(-(-axis.count // size) for axis in windows)
        arithmetic = round_up(tiles, 2) * cells * bands * depth / (2 * lanes)
        transforms = tiles * cells * (bands + depth) / lanes * 3 if size > 1 else 0
        # With few tiles, the wait is for the weights, of which a larger tile has more.
        fetch = cells * bands * depth * (0.4 if weight.constant else 2)
        return max(arithmetic, fetch) + 0.25 * min(arithmetic, fetch) + transforms

    costs: dict[Algorithm, float] = {
        "direct": cycles(1, 9),
        "winograd2": cycles(2, 16),
        "winograd4": cycles(4, 36),
    }
    return min(costs, key=costs.__getitem__)


def _padded(x: Value, windows: tuple[Sliding, ...]) -> Value:
    """x, cut or padded to just what the windows cover."""
    if x.shape[1] > _FEW_BANDS:
        x = _bands_last(x)
    elif x.ndim == 4 and any(axis.before for axis in windows):
        x = Laid((0, 2, 1, 3))(x)  # so that a thread pads the rows that it will read
    for axis, window in reversed(list(enumerate(windows, 2))):
        reach = (window.count - 1) * window.stride + max(window.span, 1)
        x = pad(x, axis, window.before, reach - window.before - window.length)
    return x


def _ungated(x: Value, packed: Value) -> tuple[Value, Value]:
    """Where one sample's bands are each scaled, as by a gate, scale the fewer weights instead."""
    if x.op == multiply and 2 * packed.size < x.size:
        groups = packed.shape[0]
        shape = (
            (groups, 1, 1, packed.shape[3], 1) if packed.ndim == 5 else (groups, 1, packed.shape[2])
        )
        for source, gate in x.inputs, x.inputs[::-1]:
            if source.shape == x.shape and gate.shape == (1, x.shape[1], *[1] * (x.ndim - 2)):
                return source, packed * reshape(gate, shape)
    return x, packed


def _convolve(
    value: Value,
    groups: int,
    parts: list[tuple[Value, tuple[Sliding, ...], tuple[range, ...]]],
    winograd: bool,
) -> Value:
    x, chosen, inputs = value.inputs[0], [], []
    for weight, windows, positions in parts:
        algorithm, pairs = _algorithm(x, weight, windows, winograd), None
        bands, depth, *sizes = weight.shape
        b = transpose(reshape(weight, (groups, bands // groups, depth, prod(sizes))), (0, 3, 2, 1))
        if algorithm == "depthwise":
            inputs += [_bands_last(x), transpose(b, (1, 0, 2, 3))]
        elif algorithm == "direct":
            packed, pairs = _packed(b, winograd and x.shape[1] > _FEW_BANDS)
            source, packed = _ungated(x, packed)
            inputs += [_padded(source, windows), packed]
        else:
            packed, pairs = _transformed(b, constant(_WINDOW_TRANSFORMS[algorithm]))
            inputs += [_bands_last(x), packed]
        alternatives = winograd and _suits_winograd(x, weight, windows)
        chosen.append(Part(algorithm, windows, positions, alternatives, pairs))
    return Convolve(value.shape, groups, tuple(chosen))(*inputs)


def _transformed(b: Value, transform: Value) -> tuple[Value, Pairs | None]:
    """A 3x3 window's weights, packed with a group for each cell of Winograd's tile."""
    cells = transform.shape[0]
    if b.constant:
        tiles = MatMul()(transform, reshape(b, (9, b.size // 9)))
        return _packed(reshape(tiles, (cells, 1, *b.shape[2:])), True)
    panels = transpose(_panels(b), (2, 1, 0, 3, 4))  # before the transform makes them larger
    tiles = _product(transform, reshape(panels, (9, panels.size // 9)), (cells, panels.size // 9))
    return reshape(tiles, (cells, *panels.shape[1:])), None


def _transposed(value: Value, forward: Convolution, winograd: bool) -> Value:
    """Outputs that are a whole stride apart meet the same taps, so each set is a convolution."""
    weight, groups = value.inputs[1], forward.groups
    inputs, bands, *sizes = weight.shape
    weight = reshape(weight, (groups, inputs // groups, bands, *sizes))
    weight = transpose(weight, (0, 2, 1, *range(3, weight.ndim)))
    weight = reshape(weight, (groups * bands, inputs // groups, *sizes))
    parts = []
    for phases in product(*map(_phases, forward.windows)):
        taps, windows, positions = zip(*phases)
        part = weight
        for axis, used in enumerate(taps, 2):
            part = section(
                section(part, axis, used.start, used.stop, used.step), axis, None, None, -1
            )
        parts.append((part, windows, positions))
    return _convolve(value, groups, parts, winograd)


def _phases(axis: Sliding) -> list[tuple[range, Sliding, range]]:
    """For each residue of the stride: the taps that reach it, their windows, and its positions."""
    common, phases = gcd(axis.stride, axis.dilation), []
    for residue in range(min(axis.stride, axis.length)):
        cell, positions = residue + axis.before, range(residue, axis.length, axis.stride)
        reaching = (t for t in range(axis.size) if (cell - t * axis.dilation) % axis.stride == 0)
        taps = range(next(reaching, axis.size), axis.size, axis.stride // common)
        before = (taps[-1] * axis.dilation - cell) // axis.stride if taps else 0
        window = Sliding(axis.count, len(positions), len(taps), 1, axis.dilation // common, before)
        phases.append((taps, window, positions))
    return phases


def _weight_gradient(value: Value, forward: Convolution) -> Value:
    (x, dy), groups, rank = value.inputs, forward.groups, len(forward.windows)
    patches, dy = Patches(forward.windows)(_padded(x, forward.windows)), _bands_last(dy)
    places, cells = range(2, 2 + rank), range(2 + rank, 2 + 2 * rank)
    bands, depth, *sizes = value.shape
    if bands == groups == x.shape[1]:
        terms = patches * reshape(dy, (*dy.shape, *[1] * rank))
        return reshape(reduce("Sum", terms, [0, *places]), value.shape)
    # The sum runs over pixels, and its rows are taps and bands, all read from x as it lies.
    a = reshape(patches, (x.shape[0], groups, depth, *patches.shape[2:]))
    a = transpose(a, (1, *(axis + 1 for axis in cells), 2, 0, *(axis + 1 for axis in places)))
    b = reshape(transpose(dy, (0, *places, 1)), (1, dy.size // bands, groups, bands // groups))
    shape = (groups, *sizes, depth, bands // groups)
    total = Product(shape, rank + 1, None)(a, _panels(transpose(b, (2, 0, 1, 3))))
    return reshape(transpose(total, (0, -1, -2, *range(1, rank + 1))), value.shape)
