"""Where windows lie along one axis. All padding and rounding rules are settled here."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np

from layerbook import dims
from layerbook.errors import ShapeError
from layerbook.ops.graph import Array

AxisPadding = tuple[int, int] | Literal["SameUpper", "SameLower"]
Alignment = Literal["HalfPixel", "Corners", "Asymmetric", "HalfPixelCentred", "HalfPixelOrFirst"]
Rounding = Literal["Floor", "Ceil", "HalfDown", "HalfUp"]

_RUNTIME_HALF_TOLERANCE = 1e-6  # ONNX Runtime 1.32 takes a position this near a half to be one
AnyWindows = TypeVar("AnyWindows", bound="Windows")


class Runs(NamedTuple):
    """Window j holds the `cells[j]` real cells `first[j]`, `first[j] + step` and so on.

    Where there are weights, cell t of window j counts `weights[j, t]` times.
    """

    first: Array
    cells: Array
    step: int = 1
    weights: Array | None = None


@dataclass(frozen=True)
class Windows(ABC):
    """`count` windows on an axis of `length` cells."""

    length: int
    count: int

    @abstractmethod
    def runs(self) -> Runs: ...

    def divisors(self) -> Array:
        """What an average divides each window's sum by."""
        return self.runs().cells

    @property
    def whole(self) -> bool:
        """Whether this is one window that is exactly the axis."""
        return False

    def covering(self) -> Runs:
        """For each cell, the windows that hold it."""
        first, cells, _, weights = self.runs()
        cell = np.arange(self.length)
        start = np.searchsorted(first + cells, cell, side="right")
        found = np.searchsorted(first, cell, side="right") - start
        if weights is not None:
            window = np.minimum(start[:, None] + np.arange(found.max()), self.count - 1)
            weights = weights[window, (cell[:, None] - first[window]) % weights.shape[1]]
        return Runs(np.minimum(start, self.count - 1), found, 1, weights)


@dataclass(frozen=True)
class Sliding(Windows):
    """Regular windows. The last may overhang even the padding; that part never counts."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    count_padding: bool = False

    @classmethod
    def fit(
        cls,
        length: int,
        size: int,
        stride: int,
        dilation: int = 1,
        padding: AxisPadding = (0, 0),
        ceil: bool = False,
        count_padding: bool = False,
    ) -> Self:
        span = dilation * (size - 1) + 1
        if isinstance(padding, str):
            count = -(-length // stride)
            before, after = split(dims.maximum((count - 1) * stride + span - length, 0), padding)
        else:
            before, after = padding
            count = (length + before + after - span + (stride - 1 if ceil else 0)) // stride + 1
            if ceil:  # less the last window, if that would start past the data
                inside = -(-(length + before) // stride)
                count = dims.maximum(count - 1, dims.minimum(count, inside))
        if not (dims.expect_at_least(count, 1) and dims.expect_at_least(length, 1)):
            raise ShapeError(
                f"a window that spans {span} does not fit an axis of length {length} with "
                f"padding {before} + {after}; pad the input or shrink the window"
            )
        return cls(length, count, size, stride, dilation, before, after, count_padding)

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    @property
    def whole(self) -> bool:
        own = self.size, self.span, self.before, self.after
        return dims.same_shape(own, (self.length, self.length, 0, 0))

    @property
    def has_empty_window(self) -> bool:
        """Of a free length, that it has none becomes a requirement."""
        last = (self.count - 1) * self.stride - self.before
        if not (
            dims.expect_at_least(self.span - 1, self.before)
            and dims.expect_at_least(self.length - 1, last)
        ):
            return True
        return dims.known_at_least(self.dilation - 1, self.length) and not self.runs().cells.all()

    def runs(self) -> Runs:
        return self._within(0, self.length)

    def divisors(self) -> Array:
        if self.count_padding:
            return self._within(-self.before, self.length + self.after).cells
        return super().divisors()

    def _within(self, low: int, high: int) -> Runs:
        start = np.arange(self.count) * self.stride - self.before
        skipped = np.maximum(-((start - low) // self.dilation), 0)
        reached = np.minimum(-((start - high) // self.dilation), self.size)
        return Runs(start + skipped * self.dilation, reached - skipped, self.dilation)

    def covering(self) -> Runs:
        # Window j holds a cell if j * stride + t * dilation reaches it: a linear congruence in j.
        cell = np.arange(self.length) + self.before
        common = gcd(self.stride, self.dilation)
        step = self.dilation // common
        low = np.maximum(-((self.span - 1 - cell) // self.stride), 0)
        high = np.minimum(cell // self.stride, self.count - 1)
        first = low + (cell // common * pow(self.stride // common, -1, step) - low) % step
        found = np.where(cell % common == 0, np.maximum((high - first) // step + 1, 0), 0)
        return Runs(np.minimum(first, self.count - 1), found, step)


def down_and_across(windows: Sequence[AnyWindows]) -> tuple[AnyWindows | Sliding, AnyWindows]:
    """The windows of the rows and of the columns. Engines take a 1-D plane as one row."""
    return windows[0] if len(windows) == 2 else Sliding(1, 1, 1), windows[-1]


def split(total: int, side: str) -> tuple[int, int]:
    """Share padding between the ends; "SameUpper" puts an odd cell at the end."""
    before = total // 2 if side == "SameUpper" else total - total // 2
    return before, total - before


@dataclass(frozen=True)
class Bins(Windows):
    """Adaptive windows: bin j is [floor(j n / m), ceil((j + 1) n / m))."""

    @property
    def whole(self) -> bool:
        return dims.known_equal(self.count, 1)

    def runs(self) -> Runs:
        edges = np.arange(self.count + 1) * self.length
        first = edges[:-1] // self.count
        return Runs(first, -(-edges[1:] // self.count) - first)


@dataclass(frozen=True)
class Interpolation(Windows):
    """The cells that resizing reads: the nearest under `rounding`, or without it several, weighted.

    `stretched` is the new length before it was rounded to `count`. Weights are linear, or those
    of Keys' cubic with the coefficient `cubic`. A `region` is the part of the axis that is read,
    as shares of the way from its first cell to its last. With a `float32_scale`, the nearest cells
    are found from that in float32, as ONNX Runtime finds them.
    """

    stretched: float
    alignment: Alignment
    rounding: Rounding | None
    cubic: float | None = None
    antialias: bool = False
    repeat_edges: bool = True
    region: tuple[float, float] | None = None
    float32_scale: float | None = None

    def position(self, j: Any) -> Any:
        """Where on the axis output cell j lies. j may be an array, or a value in a graph."""
        if self.region or self.alignment == "Corners":
            start, stop = self.region or (0, 1)
            last = self.length - 1
            if self.count == 1:
                return j + (last * (start + stop) / 2 if self.region else 0)
            return j * (stop - start) * last / (self.count - 1) + start * last
        if self.alignment == "Asymmetric" or (self.alignment, self.count) == (
            "HalfPixelOrFirst",
            1,
        ):
            return self._unscaled(j)
        unread = 1 - self.count / self.stretched if self.alignment == "HalfPixelCentred" else 0
        return self._unscaled(j + 0.5) - 0.5 + unread * self.length / 2

    def _unscaled(self, j: Any) -> Any:
        return j / self.float32_scale if self.float32_scale else j * self.length / self.stretched

    def runs(self) -> Runs:
        j = np.arange(self.count, dtype=np.float64)
        if self.rounding is None:
            return self._weighted(self.position(j))
        if self.float32_scale and max(self.length, self.count) < 2**23:
            position, slack = self._float32_position(j), _RUNTIME_HALF_TOLERANCE
        else:  # a scale such as 7 / 3 is inexact, which must not move a position off a border
            position, slack = self.position(j).round(8), 0.0
        part, whole = np.modf(np.clip(position, 0, self.length - 1))
        up = {
            "Floor": False,
            "Ceil": part > 0,
            "HalfDown": part - 0.5 > slack,
            "HalfUp": part - 0.5 >= -slack,
        }
        return Runs(whole.astype(np.int64) + up[self.rounding], np.ones(self.count, np.int64))

    def _float32_position(self, j: Array) -> Array:
        """ONNX Runtime works in float32, but for the last steps of a centred position."""
        if self.alignment != "HalfPixelCentred" or self.region:
            return np.asarray(self.position(j.astype(np.float32)))
        unread = 1 - np.float32(self.count) / np.float32(self.stretched)
        offset = float(unread * np.float32(self.length / 2))
        return np.asarray(offset + self._unscaled(j + 0.5) - 0.5, np.float32)

    def _weighted(self, position: Array) -> Runs:
        spread = max(self.length / self.stretched, 1) if self.antialias else 1
        reach = spread if self.cubic is None else 2 * spread
        taps = np.floor(position - reach)[:, None] + np.arange(1, np.ceil(2 * reach) + 1)
        shares = self._kernel(np.abs(taps - position[:, None]) / spread)
        cell = np.clip(taps, 0, self.length - 1).astype(np.int64)
        if not self.repeat_edges:
            shares = np.where(cell == taps, shares, 0)
        total = shares.sum(axis=1, keepdims=True)
        weights = np.zeros_like(shares)
        places = np.arange(self.count)[:, None], cell - cell[:, :1]
        np.add.at(weights, places, shares / np.where(total == 0, 1, total))
        last = np.clip(np.ceil(position + reach) - 1, cell[:, 0], cell[:, -1]).astype(np.int64)
        return Runs(cell[:, 0].copy(), last - cell[:, 0] + 1, 1, weights)

    def _kernel(self, t: Array) -> Array:
        if (a := self.cubic) is None:
            return np.interp(t, [0, 1], [1, 0])
        near, far = ((a + 2) * t - (a + 3)) * t * t + 1, a * (t - 1) * (t - 2) ** 2
        return np.where(t <= 1, near, np.where(t < 2, far, 0))


@dataclass(frozen=True)
class Covering(Windows):
    """The transpose of other windows: summing over these spreads values back over those."""

    windows: Windows

    def runs(self) -> Runs:
        return self.windows.covering()

    def covering(self) -> Runs:
        return self.windows.runs()


def transposed(windows: Windows) -> Windows:
    return Covering(windows.count, windows.length, windows)
