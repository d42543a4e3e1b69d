"""Two cheaper forms of a dilated convolution, as segmentation networks have them."""

from dataclasses import replace
from itertools import groupby, product
from math import ceil, prod

from layerbook.ops.graph import Value
from layerbook.ops.linear import Convolution
from layerbook.ops.movement import narrow, pad, reshape, transpose
from layerbook.ops.windows import Sliding

# A convolution that fills some of the output: its weight, its windows and those positions.
Piece = tuple[Value, tuple[Sliding, ...], tuple[range, ...]]

_MOST_USED = 0.7  # the share of taps that meet the input, below which the rest are left out
_MOST_PIECES = 25


def without_padding(weight: Value, windows: tuple[Sliding, ...]) -> list[Piece] | None:
    """Pieces that leave out the taps which meet only padding, if those are many."""
    if all(axis.dilation == 1 for axis in windows) or not weight.constant:
        return None
    stretches = [_stretches(axis) for axis in windows]
    used = prod(
        sum(len(taps) * len(positions) for taps, positions in each) / (axis.size * axis.count)
        for each, axis in zip(stretches, windows)
    )
    has_all = all(taps for each in stretches for taps, _ in each)
    if used > _MOST_USED or not has_all or prod(map(len, stretches)) > _MOST_PIECES:
        return None
    pieces = []
    for combination in product(*stretches):
        part, own = weight, []
        for i, ((taps, positions), axis) in enumerate(zip(combination, windows)):
            part = narrow(part, 2 + i, taps.start, len(taps))
            before = axis.before - positions.start * axis.stride - taps.start * axis.dilation
            own.append(replace(axis, count=len(positions), size=len(taps), before=before))
        pieces.append((part, tuple(own), tuple(positions for _, positions in combination)))
    return pieces


def _stretches(axis: Sliding) -> list[tuple[range, range]]:
    """Runs of windows in which the same taps meet the input: those taps, and the windows."""

    def taps(window: int) -> range:
        start = window * axis.stride - axis.before
        first, stop = (ceil((edge - start) / axis.dilation) for edge in (0, axis.length))
        return range(max(first, 0), min(stop, axis.size))

    runs = ((met, [*same]) for met, same in groupby(range(axis.count), taps))
    return [(met, range(same[0], same[-1] + 1)) for met, same in runs]


def on_subimages(x: Value, weight: Value, windows: tuple[Sliding, ...]) -> Value | None:
    """An undilated convolution of the interleaved sub-images, to which Winograd's tiles apply."""
    is_same = all(
        (a.size, a.stride, a.before, a.count) == (3, 1, a.dilation, a.length) for a in windows
    )
    if len(windows) != 2 or not is_same or all(axis.dilation == 1 for axis in windows):
        return None
    (batch, depth, height, width), (a, b) = x.shape, (axis.dilation for axis in windows)
    rows, columns = ceil(height / a), ceil(width / b)
    # A tile of 4 x 4 takes 36 multiplications where the direct sum takes 9 for each pixel.
    if 2 * 36 * a * b * ceil(rows / 4) * ceil(columns / 4) > 9 * height * width:
        return None
    x = pad(pad(x, 2, 0, rows * a - height), 3, 0, columns * b - width)
    x = transpose(reshape(x, (batch, depth, rows, a, columns, b)), (0, 3, 5, 2, 4, 1))
    x = transpose(reshape(x, (batch * a * b, rows, columns, depth)), (0, 3, 1, 2))
    y = Convolution(tuple(Sliding(n, n, 3, 1, 1, 1, 1) for n in (rows, columns)))(x, weight)
    y = transpose(reshape(y, (batch, a, b, y.shape[1], rows, columns)), (0, 4, 1, 5, 2, 3))
    y = transpose(reshape(y, (batch, rows * a, columns * b, y.shape[-1])), (0, 3, 1, 2))
    return narrow(narrow(y, 2, 0, height), 3, 0, width)
