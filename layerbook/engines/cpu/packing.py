"""Weight packing: lays out a GEMM's B operand in the column panels that the kernel reads.

Packing is written as ops, so it is folded once for constant weights and run on each call for
others. Only constant weights can be paired (`pairing.py`) or be integers (`integers.py`).
"""

from functools import lru_cache
from math import ceil, prod

import numpy as np

from layerbook.engines.buffers import round_up
from layerbook.engines.constants import derived
from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import CHUNK, PAIRED_WIDTH, POINTS
from layerbook.engines.cpu.integers import in_integers
from layerbook.engines.cpu.ops import Algorithm, Product, Scaled
from layerbook.engines.cpu.pairing import paired
from layerbook.engines.cpu.relaxing import needed_bits
from layerbook.engines.cpu.variants import PAIRED, PLAIN, Variant, narrow_variants
from layerbook.ops.elementwise import broadcast, cast
from layerbook.ops.graph import DOUBLE, FLOAT, Array, DType, Shape, Value, constant
from layerbook.ops.linear import MatMul
from layerbook.ops.movement import pad, reshape, transpose

TILE_BITS = 16  # Winograd's transforms magnify rounding errors too much for fewer
# Of fewer int16 terms, the largest are too large to be added, and would be rounded more coarsely
# than Half allows.
_LEAST_PAIRED_IN_TILES = 192
_MOST_PAIRED = 1 << 23  # weights; a larger layer is memory-bound, so pairing gains nothing


def _window_transform(points: Array) -> Array:
    """Winograd's filter transform for these interpolation points and infinity.

    It includes the scale factors that the input and output transforms leave out.
    """
    apart = points[:, None] - points + np.eye(len(points))
    line = np.vstack([points[:, None] ** np.arange(3) / apart.prod(1, keepdims=True), [0, 0, 1]])
    return np.kron(line, line).astype(FLOAT)


_WINDOW_TRANSFORMS = {
    "winograd2": _window_transform(np.array([0, 1, -1])),
    "winograd4": _window_transform(np.array([0, *np.outer(POINTS, [1, -1]).flat])),
}


@lru_cache(1024)
def panel_width(columns: int, dtype: DType) -> int:
    """The panel width with the lowest estimated cost for this many output columns."""
    widths = (vectors * target.lanes(dtype) for vectors in range(target.TILE_VECTORS, 0, -1))
    return min(widths, key=lambda width: _panel_cost(columns, width, dtype))


def _panel_cost(columns: int, width: int, dtype: DType) -> float:
    """Padded width, times a penalty for narrow tiles, which do more loads per FMA."""
    penalty = {1: 1.6, 2: 1.15, 3: 1.04}.get(width // target.lanes(dtype), 1)
    return round_up(columns, width) * penalty


def in_panels(b: Value) -> Value:
    """(groups, taps, channels, columns) as (groups, panels, taps, channels, width), padded with
    zeros.
    """
    width = panel_width(b.shape[3], b.dtype)
    b = pad(b, 3, 0, -b.shape[3] % width)
    return transpose(reshape(b, (*b.shape[:3], b.shape[3] // width, width)), (0, 3, 1, 2, 4))


def best_variant(
    taps: int, channels: int, columns: int, bits: int, may_pair: bool, for_tiles: bool = False
) -> Variant:
    """For constant weights in float32, the variant that takes the fewest cycles for a pixel.

    The number of pixels is ignored, so that a new image size never needs a new kernel.
    """
    lanes = target.lanes(FLOAT)
    vectors = _panel_cost(columns, panel_width(columns, FLOAT), FLOAT) / lanes
    cycles = {PLAIN: vectors * taps * channels / 2}
    if may_pair and target.SPARE_ADDERS and taps * channels * columns <= _MOST_PAIRED:
        packing = 12 * taps * ceil(channels / CHUNK) + 20
        terms = 3 * taps * ceil(channels / 3)
        cycles[PAIRED] = ceil(columns / PAIRED_WIDTH) * (PAIRED.cost * terms + 3) + packing
    for narrow in narrow_variants(max(bits, TILE_BITS) if for_tiles else bits):
        terms = round_up(taps * round_up(channels, narrow.terms), narrow.terms * narrow.words)
        packing = 3 * taps * ceil(channels / lanes) + 6
        if not narrow.is_paired:
            cycles[narrow] = vectors * (narrow.cost * terms / 2 + 1) + packing
        elif not for_tiles or channels >= _LEAST_PAIRED_IN_TILES or bits < TILE_BITS:
            panels = ceil(columns / PAIRED_WIDTH)
            cycles[narrow] = panels * (narrow.cost * terms + 5) + 1.3 * packing + 8
    return min(cycles, key=cycles.__getitem__)


def variant_width(variant: Variant, columns: int) -> int:
    return PAIRED_WIDTH if variant.is_paired else panel_width(columns, FLOAT)


def packed_weights(
    b: Value, bits: int, may_pair: bool, for_tiles: bool = False
) -> tuple[Value, Scaled | None]:
    """Pack (groups, taps, channels, columns) as (panels, None) or as (factors, scaled weights)."""
    if not b.constant or b.dtype != FLOAT:
        return in_panels(b), None
    _, taps, channels, columns = b.shape
    scaled: Scaled | None = None
    variant = best_variant(taps, channels, columns, bits, may_pair, for_tiles)
    if variant.instruction:
        scaled = derived(b, in_integers, variant, variant_width(variant, columns), bits)
    if not scaled and best_variant(taps, channels, columns, 32, may_pair) == PAIRED:
        scaled = derived(b, paired)
    return (constant(scaled.factors), scaled) if scaled else (in_panels(b), None)


def packed_tiles(b: Value, algorithm: Algorithm, bits: int) -> tuple[Value, Scaled | None]:
    """Winograd-transform and pack 3x3 weights, with one GEMM group per position in a tile."""
    transform = constant(_WINDOW_TRANSFORMS[algorithm])
    elements = transform.shape[0]
    if b.constant:
        # In float32 the last bits would depend on how many threads NumPy's BLAS has.
        taps = cast(reshape(b, (9, b.size // 9)), DOUBLE)
        tiles = cast(MatMul()(cast(transform, DOUBLE), taps), FLOAT)
        return packed_weights(reshape(tiles, (elements, 1, *b.shape[2:])), bits, True, True)
    # Packed first, while they are smaller. A row of a panel is then one panel of the transform's.
    _, panels, _, channels, width = (packed := in_panels(b)).shape
    rows = reshape(transpose(packed, (0, 1, 3, 2, 4)), (1, panels * channels, 1, 9, width))
    tiles = Product((elements, rows.size // 9), 0, None)(transform, rows)
    return reshape(tiles, (elements, panels, 1, channels, width)), None


def from_tiles(total: Value) -> Value:
    """The gradient of 3x3 weights, (9, n), from that of their F(4x4) transform, (36, n)."""
    transform = constant(_WINDOW_TRANSFORMS["winograd4"].T)
    return packed_product(transform, total, (9, total.shape[1]))


def packed_product(a: Value, b: Value, shape: Shape, fast_paths: bool = False) -> Value:
    *batch, depth, columns = b.shape
    if prod(batch) == 1:
        a = reshape(a, (*shape[:-1], depth))
    else:
        batch = list(shape[:-2])
        a = reshape(broadcast(a, (*batch, *a.shape[-2:])), (prod(batch), *a.shape[-2:]))
        b = broadcast(b, (*batch, depth, columns))
    b, scaled = packed_weights(
        reshape(b, (prod(batch), 1, depth, columns)), needed_bits(b), fast_paths
    )
    return Product(shape, int(prod(batch) > 1), scaled)(a, b)
