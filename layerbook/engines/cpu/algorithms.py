"""Algorithm selection: rewrites each op, by shape, into the CPU engine's own ops."""

from dataclasses import replace
from itertools import product
from math import prod

from layerbook.engines.buffers import channels_last, round_up
from layerbook.engines.constants import derived
from layerbook.engines.cpu import target
from layerbook.engines.cpu.dilation import Piece, on_subimages, without_padding
from layerbook.engines.cpu.fast_paths import tileable
from layerbook.engines.cpu.ops import (
    Algorithm,
    Convolve,
    Part,
    Patches,
    Product,
    Reorder,
    Scaled,
    Tiles,
    multiply_add,
)
from layerbook.engines.cpu.packing import (
    TILE_BITS,
    from_tiles,
    in_panels,
    packed_product,
    packed_tiles,
    packed_weights,
    panel_width,
)
from layerbook.engines.cpu.relaxing import needed_bits
from layerbook.engines.cpu.slicing import EachSlice
from layerbook.engines.cpu.variants import narrowest
from layerbook.ops.elementwise import Function, cast, full, multiply
from layerbook.ops.graph import DOUBLE, FLOAT, Value, constant
from layerbook.ops.indexing import Indexing
from layerbook.ops.linear import (
    Convolution,
    ConvolutionWeightGradient,
    MatMul,
    TransposedConvolution,
)
from layerbook.ops.movement import pad, reshape, section, transpose
from layerbook.ops.passes import substituted
from layerbook.ops.pooling import ArgPool, Pool
from layerbook.ops.reduction import reduce
from layerbook.ops.types import is_float
from layerbook.ops.windows import Sliding, Windows, down_and_across

_LONGEST_FLOAT_SUM = 2048  # elements in a window; a longer float32 sum could err by over 1e-4
_MOST_OVERLAP = 8  # overlapping windows per axis; with more, pool one axis at a time
_TILES_BYTES, _LEAST_TILES = 8 << 20, 256  # in one part of a weight's gradient
_TILE_OVERHEAD = 48  # transforming that gradient back costs about as much as this many more tiles
_FEW_CHANNELS = 4  # inputs this narrow, such as RGB, are read in place without a reorder


def _channels_last(x: Value) -> Value:
    return Reorder(tuple(channels_last(x.ndim)))(x)


def for_convolution(x: Value) -> Value:
    """x with its channels last, unless it has so few that convolutions read it in place."""
    return _channels_last(x) if x.shape[1] > _FEW_CHANNELS else x


def choose(value: Value, fast_paths: bool, learns: bool = False) -> Value | None:
    """The value that the CPU computes instead of this one, or None to keep it.

    `fast_paths` allows Winograd convolution and the paired GEMM (see `fast_paths.py`) where the
    weights suit them. In a graph that `learns`, weights that change take Winograd's tiles too.
    """
    op, inputs = value.op, value.inputs
    if value.constant or isinstance(op, EachSlice):
        return None
    if 0 in value.shape or (isinstance(op, _LINEAR) and any(0 in x.shape for x in inputs)):
        return full(value.shape, 0, value.dtype) if inputs else None
    match op:
        case Convolution():
            return _convolution(value, op, fast_paths and (learns or inputs[1].constant))
        case TransposedConvolution():
            # Non-constant weights cannot be checked for suitability. They occur here only in a
            # training backward pass, whose results are summed over pixels, so the fast paths are
            # accurate enough.
            return _transposed(value, op.forward, fast_paths)
        case ConvolutionWeightGradient():
            tiled = _tiled_weight_gradient(value, op.forward) if fast_paths and learns else None
            return _weight_gradient(value, op.forward) if tiled is None else tiled
        case MatMul():
            return packed_product(inputs[0], inputs[1], value.shape, fast_paths)
        case Function("add") if is_float(value.dtype) and _is_per_channel_affine(*inputs):
            return multiply_add(*inputs[0].inputs, inputs[1])
        case ArgPool():
            return op.definition(*inputs)
        case Pool() if (simpler := _simpler_pooling(op, inputs[0])) is not None:
            return substituted(simpler, inputs, lambda part: choose(part, fast_paths))
    return None


# Ops that give zeros if an input is empty.
_LINEAR = MatMul, Convolution, TransposedConvolution, ConvolutionWeightGradient, Indexing


def _is_per_channel_affine(product: Value, bias: Value) -> bool:
    """Whether this is x * scale + bias, as in batch norm, and so may be one FMA.

    Other sums round each product first, so that a * b - a * b is exactly 0.
    """
    return bias.constant and product.op == multiply and bias.size > 1


def _simpler_pooling(op: Pool, x: Value) -> Value | None:
    if op.whole or op.mode == "MaxAbs":
        return op.definition(x)
    down, across = down_and_across(op.windows)
    if op.mode in ("Max", "Sum", "Avg") and _overlaps_much(down) and _overlaps_much(across):
        # Separable pooling costs O(height + width) per window instead of O(height * width).
        rows, columns = (Sliding(length, length, 1) for length in (down.count, across.length))
        return Pool(op.mode, (rows, across))(Pool(op.mode, (down, columns))(x))
    elements = prod(int(axis.runs().sizes.max()) for axis in op.windows)
    if op.mode != "Max" and x.dtype == FLOAT and elements > _LONGEST_FLOAT_SUM:
        return cast(op(cast(x, DOUBLE)), FLOAT)
    return None


def _overlaps_much(axis: Windows) -> bool:
    return isinstance(axis, Sliding) and axis.size > _MOST_OVERLAP * axis.stride


def _suits_winograd(x: Value, weight: Value, windows: tuple[Sliding, ...]) -> bool:
    # Float32 only: Winograd's error scales with a tile's largest value, which is too coarse for
    # those who ask for float64.
    wide = x.dtype == FLOAT and weight.shape[1] == x.shape[1] and min(weight.shape[:2]) >= 16
    return wide and [(axis.size, axis.stride, axis.dilation) for axis in windows] == [(3, 1, 1)] * 2


def _algorithm(
    x: Value, weight: Value, windows: tuple[Sliding, ...], fast_paths: bool, bits: int
) -> Algorithm:
    channels, depth, lanes = *weight.shape[:2], target.lanes(x.dtype)
    if depth == 1 and channels == x.shape[1] >= lanes and 0 < windows[-1].size <= 32:
        return "depthwise"
    if not fast_paths or not _suits_winograd(x, weight, windows):
        return "direct"

    def cycles(size: int, elements: int) -> float:
        tiles = x.shape[0] * prod(-(-axis.count // size) for axis in windows)
        variant = narrowest(max(bits, TILE_BITS) if size > 1 else bits)
        arithmetic = round_up(tiles, 2) * elements * channels * depth / (2 * lanes) * variant.cost
        transforms = tiles * elements * (channels + depth) / lanes * 3 if size > 1 else 0
        # With few tiles the cost is fetching the transformed weights, which grow with the tile
        # size.
        fetch = elements * channels * depth * (0.4 if weight.constant else 2) / variant.terms
        # Int8's rival is a direct sum with an eighth of the bytes, so little fetching is hidden.
        exposed = 1 if size > 1 and bits < TILE_BITS else 0.25
        return max(arithmetic, fetch) + exposed * min(arithmetic, fetch) + transforms

    costs: dict[Algorithm, float] = {
        "direct": cycles(1, 9),
        "winograd2": cycles(2, 16),
        "winograd4": cycles(4, 36),
    }
    return min(costs, key=costs.__getitem__)


def _padded(x: Value, windows: tuple[Sliding, ...], interleaved: bool = False) -> Value:
    """x, cropped or zero-padded to exactly the region that the windows cover."""
    if x.shape[1] > _FEW_CHANNELS or interleaved:
        x = _channels_last(x)
    elif x.ndim == 4 and any(axis.before for axis in windows):
        x = Reorder((0, 2, 1, 3))(x)  # rows outermost, so a thread pads the rows that it reads
    for axis, window in reversed(list(enumerate(windows, 2))):
        x = pad(x, axis, window.before, _after(window))
    return x


def _after(axis: Sliding) -> int:
    """How far the last window reaches past the end of its axis."""
    return (axis.count - 1) * axis.stride + max(axis.span, 1) - axis.before - axis.length


def _fold_gate(x: Value, packed: Value, windows: tuple[Sliding, ...]) -> tuple[Value, Value]:
    """Fold a per-channel gate (squeeze-and-excitation, batch 1) into the smaller weights.

    Skipped if there is padding: an infinite gate would then multiply the zeros and give NaN.
    """
    unpadded = all(axis.before <= 0 and _after(axis) <= 0 for axis in windows)
    if x.op == multiply and 2 * packed.size < x.size and unpadded:
        groups, are_factors = packed.shape[0], packed.ndim == 3
        shape = (groups, 1, packed.shape[2]) if are_factors else (groups, 1, 1, packed.shape[3], 1)
        for source, gate in x.inputs, x.inputs[::-1]:
            if source.shape == x.shape and gate.shape == (1, x.shape[1], *[1] * (x.ndim - 2)):
                return source, packed * reshape(gate, shape)
    return x, packed


def _convolution(value: Value, op: Convolution, fast_paths: bool) -> Value:
    x, weight = value.inputs
    is_dilated = any(axis.dilation > 1 for axis in op.windows)
    undilated = (replace(axis, dilation=1) for axis in op.windows)
    may_tile = fast_paths and is_dilated and _suits_winograd(x, weight, tuple(undilated))
    if may_tile and (y := on_subimages(_channels_last(x), weight, op.windows)) is not None:
        return substituted(y, value.inputs, lambda part: choose(part, fast_paths))
    pieces = without_padding(weight, op.windows) if op.groups == 1 else None
    whole = tuple(range(axis.count) for axis in op.windows)
    return _convolve(value, op.groups, pieces or [(weight, op.windows, whole)], fast_paths)


def _direct(
    x: Value, b: Value, windows: tuple[Sliding, ...], fast_paths: bool, bits: int
) -> tuple[Value, Value, Scaled | None]:
    """The input and the packed weights of a direct convolution."""
    (groups, taps, depth, channels), across = b.shape, windows[-1]
    if depth > _FEW_CHANNELS:
        packed, scaled = packed_weights(b, bits, fast_paths)
        x, packed = _fold_gate(x, packed, windows)
        return _padded(x, windows), packed, scaled
    if bits < 32 and groups == across.dilation == 1 and across.size:
        # A row of the window is then one run of inputs, which is long enough to be worth packing.
        rows = reshape(b, (1, taps // across.size, across.size * depth, channels))
        packed, scaled = packed_weights(rows, max(bits, TILE_BITS), False)
        if scaled:
            return _padded(x, windows, interleaved=True), packed, scaled
    packed, scaled = packed_weights(b, 32, fast_paths and x.shape[1] > _FEW_CHANNELS)
    return _padded(x, windows), packed, scaled


def _convolve(
    value: Value,
    groups: int,
    parts: list[Piece],
    fast_paths: bool,
) -> Value:
    x, chosen, inputs, bits = value.inputs[0], [], [], needed_bits(value.inputs[1])
    for weight, windows, positions in parts:
        algorithm, scaled = _algorithm(x, weight, windows, fast_paths, bits), None
        unpacked = weight
        if "winograd" in algorithm and weight.constant:
            if (checked := derived(weight, tileable, bits)) is None:
                algorithm = "direct"
            else:
                unpacked = constant(checked)
        channels, depth, *sizes = weight.shape
        b = transpose(
            reshape(weight, (groups, channels // groups, depth, prod(sizes))), (0, 3, 2, 1)
        )
        if algorithm == "depthwise":
            inputs += [_channels_last(x), transpose(b, (1, 0, 2, 3))]
        elif algorithm == "direct":
            source, packed, scaled = _direct(x, b, windows, fast_paths, bits)
            inputs += [source, packed]
        else:
            packed, scaled = packed_tiles(b, algorithm, bits)
            inputs += [_channels_last(x), packed, unpacked]
        alternatives = fast_paths and _suits_winograd(x, weight, windows)
        chosen.append(Part(algorithm, windows, positions, alternatives, bits, scaled))
    return Convolve(value.shape, groups, tuple(chosen))(*inputs)


def _transposed(value: Value, forward: Convolution, fast_paths: bool) -> Value:
    """A transposed convolution as one ordinary convolution per output phase (sub-pixel form).

    Outputs that are a whole stride apart use the same filter taps.
    """
    weight, groups = value.inputs[1], forward.groups
    inputs, channels, *sizes = weight.shape
    weight = reshape(weight, (groups, inputs // groups, channels, *sizes))
    weight = transpose(weight, (0, 2, 1, *range(3, weight.ndim)))
    weight = reshape(weight, (groups * channels, inputs // groups, *sizes))
    parts = []
    for phases in product(*map(Sliding.phases, forward.windows)):
        taps, windows, positions = zip(*phases)
        part = weight
        for axis, used in enumerate(taps, 2):
            part = section(
                section(part, axis, used.start, used.stop, used.step), axis, None, None, -1
            )
        parts.append((part, windows, positions))
    return _convolve(value, groups, parts, fast_paths)


def _weight_gradient(value: Value, forward: Convolution) -> Value:
    (x, dy), groups, rank = value.inputs, forward.groups, len(forward.windows)
    patches, dy = Patches(forward.windows)(_padded(x, forward.windows)), _channels_last(dy)
    places, elements = range(2, 2 + rank), range(2 + rank, 2 + 2 * rank)
    channels, depth, *sizes = value.shape
    if channels == groups == x.shape[1]:
        terms = patches * reshape(dy, (*dy.shape, *[1] * rank))
        return reshape(reduce("Sum", terms, [0, *places]), value.shape)
    # An implicit GEMM: it reduces over pixels, its rows are (tap, input channel), and x is read in
    # place with no im2col copy.
    a = reshape(patches, (x.shape[0], groups, depth, *patches.shape[2:]))
    a = transpose(a, (1, *(axis + 1 for axis in elements), 2, 0, *(axis + 1 for axis in places)))
    b = reshape(
        transpose(dy, (0, *places, 1)), (1, dy.size // channels, groups, channels // groups)
    )
    shape = (groups, *sizes, depth, channels // groups)
    total = Product(shape, rank + 1, None)(a, in_panels(transpose(b, (2, 0, 1, 3))))
    return reshape(transpose(total, (0, -1, -2, *range(1, rank + 1))), value.shape)


def _tiled_weight_gradient(value: Value, forward: Convolution) -> Value | None:
    """By Winograd's tiles, with a quarter of the multiplications; None where that does not pay.

    Each element of a tile has a GEMM of its own, which reduces over the tiles.
    """
    (x, dy), windows = value.inputs, forward.windows
    (channels, depth, *sizes), batch = value.shape, x.shape[0]
    width = panel_width(channels, x.dtype)
    if not _suits_winograd(x, value, windows) or channels % width:
        return None
    tiles = prod(-(-axis.count // 4) for axis in windows)
    if 36 * (batch * tiles + _TILE_OVERHEAD) > 0.8 * 9 * dy.size / channels:
        return None
    # A few samples at a time, whose tiles are still in the cache when they are multiplied.
    parts = -(-36 * batch * tiles * (channels + depth) * x.dtype.itemsize // _TILES_BYTES)
    step, total = max(-(-batch // parts), -(-_LEAST_TILES // tiles)), None
    for start in range(0, batch, step):
        a, b = (section(_channels_last(each), 0, start, start + step) for each in (x, dy))
        a, b = transpose(Tiles(windows)(a), (0, 2, 1)), Tiles(windows, width)(b)
        part = Product((36, depth, channels), 1, None)(a, b)
        total = part if total is None else part + total
    assert total is not None
    taps = from_tiles(reshape(total, (36, depth * channels)))
    return transpose(reshape(taps, (*sizes, depth, channels)), (3, 2, 0, 1))
