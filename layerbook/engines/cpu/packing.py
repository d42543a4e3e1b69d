"""Weight packing: lays out a GEMM's B operand in the column panels that the kernel reads.

Packing is written as ops, so it is folded once for constant weights and run on each call for
others. Only constant weights can be paired (see `pairing.py`).
"""

from math import ceil, prod

import numpy as np

from layerbook.engines.buffers import round_up
from layerbook.engines.constants import derived
from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import CHUNK, PAIRED_WIDTH, POINTS
from layerbook.engines.cpu.ops import Algorithm, Product
from layerbook.engines.cpu.pairing import Pairs, paired
from layerbook.ops.elementwise import broadcast, cast
from layerbook.ops.graph import DOUBLE, FLOAT, Array, DType, Shape, Value, constant
from layerbook.ops.linear import MatMul
from layerbook.ops.movement import pad, reshape, transpose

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


def is_worth_pairing(taps: int, channels: int, columns: int) -> bool:
    """Compares cycles per pixel for the paired and the plain GEMM.

    The number of pixels is ignored, so that a new image size never needs a new kernel.
    """
    if not target.SPARE_ADDERS or taps * channels * columns > _MOST_PAIRED:
        return False
    packing = 12 * taps * ceil(channels / CHUNK) + 20
    pairs = ceil(columns / PAIRED_WIDTH) * (2.2 * taps * ceil(channels / 3) + 3) + packing
    plain = _panel_cost(columns, panel_width(columns, FLOAT), FLOAT) * taps * channels / 32
    return pairs < plain


def packed_weights(b: Value, fast_paths: bool) -> tuple[Value, Pairs | None]:
    """Pack (groups, taps, channels, columns) as (panels, None) or (factors, pairs)."""
    suits = fast_paths and b.constant and b.dtype == FLOAT and is_worth_pairing(*b.shape[1:])
    pairs = derived(b, paired) if suits else None
    return (constant(pairs.factors), pairs) if pairs else (in_panels(b), None)


def packed_tiles(b: Value, algorithm: Algorithm) -> tuple[Value, Pairs | None]:
    """Winograd-transform and pack 3x3 weights, with one GEMM group per position in a tile."""
    transform = constant(_WINDOW_TRANSFORMS[algorithm])
    elements = transform.shape[0]
    if b.constant:
        # In float32 the last bits would depend on how many threads NumPy's BLAS has.
        taps = cast(reshape(b, (9, b.size // 9)), DOUBLE)
        tiles = cast(MatMul()(cast(transform, DOUBLE), taps), FLOAT)
        return packed_weights(reshape(tiles, (elements, 1, *b.shape[2:])), True)
    panels = transpose(in_panels(b), (2, 1, 0, 3, 4))  # pack first, while they are smaller
    tiles = packed_product(
        transform, reshape(panels, (9, panels.size // 9)), (elements, panels.size // 9)
    )
    return reshape(tiles, (elements, *panels.shape[1:])), None


def packed_product(a: Value, b: Value, shape: Shape, fast_paths: bool = False) -> Value:
    *batch, depth, columns = b.shape
    if prod(batch) == 1:
        a = reshape(a, (*shape[:-1], depth))
    else:
        batch = list(shape[:-2])
        a = reshape(broadcast(a, (*batch, *a.shape[-2:])), (prod(batch), *a.shape[-2:]))
        b = broadcast(b, (*batch, depth, columns))
    b, pairs = packed_weights(reshape(b, (prod(batch), 1, depth, columns)), fast_paths)
    return Product(shape, int(prod(batch) > 1), pairs)(a, b)
