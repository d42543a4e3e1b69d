"""Window geometry along one axis. All padding and rounding rules are defined here."""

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
    """Windows as tables: window j reads `sizes[j]` elements from `first[j]`, `step` apart.

    Padding is not included. If there are weights, element t of window j has `weights[j, t]`.
    """

    first: Array
    sizes: Array
    step: int = 1
    weights: Array | None = None

    def elements(self) -> tuple[Array, Array]:
        """Two tables of shape (windows, longest size): each element, and whether there is one."""
        t = np.arange(max(self.sizes.max(), 1))
        exists = t < self.sizes[:, None]
        return np.where(exists, self.first[:, None] + t * self.step, 0), exists


@dataclass(frozen=True)
class Windows(ABC):
    """`count` windows on an axis of `length` elements."""

    length: int
    count: int

    @abstractmethod
    def runs(self) -> Runs: ...

    def divisors(self) -> Array:
        """What an average divides each window's sum by."""
        return self.runs().sizes

    @property
    def whole(self) -> bool:
        """Whether a single window covers exactly the whole axis, as in global pooling."""
        return False

    def covering(self) -> Runs:
        """The transposed tables: for each input element, the windows that contain it."""
        first, sizes, _, weights = self.runs()
        element = np.arange(self.length)
        start = np.searchsorted(first + sizes, element, side="right")
        found = np.searchsorted(first, element, side="right") - start
        if weights is not None:
            window = np.minimum(start[:, None] + np.arange(found.max()), self.count - 1)
            weights = weights[window, (element[:, None] - first[window]) % weights.shape[1]]
        return Runs(np.minimum(start, self.count - 1), found, 1, weights)


@dataclass(frozen=True)
class Sliding(Windows):
    """Strided windows. In ceil mode the last may overhang the padding; that part is ignored."""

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
            if ceil:  # drop the last window if it would start past the data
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
        """Whether a window is all padding. With a symbolic length, requires that none is."""
        last = (self.count - 1) * self.stride - self.before
        if not (
            dims.expect_at_least(self.span - 1, self.before)
            and dims.expect_at_least(self.length - 1, last)
        ):
            return True
        return dims.known_at_least(self.dilation - 1, self.length) and not self.runs().sizes.all()

    def runs(self) -> Runs:
        return self._within(0, self.length)

    def divisors(self) -> Array:
        if self.count_padding:
            return self._within(-self.before, self.length + self.after).sizes
        return super().divisors()

    def _within(self, low: int, high: int) -> Runs:
        start = np.arange(self.count) * self.stride - self.before
        skipped = np.maximum(-((start - low) // self.dilation), 0)
        reached = np.minimum(-((start - high) // self.dilation), self.size)
        return Runs(start + skipped * self.dilation, reached - skipped, self.dilation)

    def covering(self) -> Runs:
        # Window j holds a element if j * stride + t * dilation reaches it: a linear congruence in
        # j.
        element = np.arange(self.length) + self.before
        common = gcd(self.stride, self.dilation)
        step = self.dilation // common
        low = np.maximum(-((self.span - 1 - element) // self.stride), 0)
        high = np.minimum(element // self.stride, self.count - 1)
        first = low + (element // common * pow(self.stride // common, -1, step) - low) % step
        found = np.where(element % common == 0, np.maximum((high - first) // step + 1, 0), 0)
        return Runs(np.minimum(first, self.count - 1), found, step)

    def phases(self) -> list[tuple[range, "Sliding", range]]:
        """The transposed convolution, by output position modulo the stride.

        Each phase has its taps, the windows that meet them in reverse, and its output positions.
        """
        size, stride, dilation = self.size, self.stride, self.dilation
        common, phases = gcd(stride, dilation), []
        for residue in range(min(stride, self.length)):
            element, positions = residue + self.before, range(residue, self.length, stride)
            reaching = (t for t in range(size) if (element - t * dilation) % stride == 0)
            taps = range(next(reaching, size), size, stride // common)
            before = (taps[-1] * dilation - element) // stride if taps else 0
            window = Sliding(self.count, len(positions), len(taps), 1, dilation // common, before)
            phases.append((taps, window, positions))
        return phases


def down_and_across(windows: Sequence[AnyWindows]) -> tuple[AnyWindows | Sliding, AnyWindows]:
    """The windows of the rows and of the columns. Engines take a 1-D plane as one row."""
    if len(windows) > 2:
        raise TypeError(f"kernels take 1-D and 2-D windows, not {len(windows)}-D: see volumes.py")
    return windows[0] if len(windows) == 2 else Sliding(1, 1, 1), windows[-1]


def split(total: int, side: str) -> tuple[int, int]:
    """Share padding between the ends; "SameUpper" puts an odd element at the end."""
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
    """The elements that resizing reads: the nearest under `rounding`, or without it several,
    weighted.

    `stretched` is the new length before it was rounded to `count`. Weights are linear, or those of
    Keys' cubic with the coefficient `cubic`. A `region` is the part of the axis that is read, as
    shares of the way from its first element to its last. With a `float32_scale`, the nearest
    elements are found from that in float32, as ONNX Runtime finds them. PyTorch multiplies by its
    reciprocal instead, which is the `float32_step`.
    """

    stretched: float
    alignment: Alignment
    rounding: Rounding | None
    cubic: float | None = None
    antialias: bool = False
    repeat_edges: bool = True
    region: tuple[float, float] | None = None
    float32_scale: float | None = None
    float32_step: float | None = None

    def position(self, j: Any) -> Any:
        """Where on the axis output element j lies. j may be an array, or a value in a graph."""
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
        position: Any
        if self.float32_step:
            centre = 0.0 if self.alignment == "Asymmetric" else 0.5
            found = np.float32(self.float32_step) * (j + centre).astype(np.float32)
            position, slack = np.asarray(found, np.float64) - centre, 0.0
        elif self.float32_scale and max(self.length, self.count) < 2**23:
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
        element = np.clip(taps, 0, self.length - 1).astype(np.int64)
        if not self.repeat_edges:
            shares = np.where(element == taps, shares, 0)
        total = shares.sum(axis=1, keepdims=True)
        weights = np.zeros_like(shares)
        places = np.arange(self.count)[:, None], element - element[:, :1]
        np.add.at(weights, places, shares / np.where(total == 0, 1, total))
        last = np.clip(np.ceil(position + reach) - 1, element[:, 0], element[:, -1]).astype(
            np.int64
        )
        return Runs(element[:, 0].copy(), last - element[:, 0] + 1, 1, weights)

    def _kernel(self, t: Array) -> Array:
        if (a := self.cubic) is None:
            return np.interp(t, [0, 1], [1, 0])
        near, far = ((a + 2) * t - (a + 3)) * t * t + 1, a * (t - 1) * (t - 2) ** 2
        return np.where(t <= 1, near, np.where(t < 2, far, 0))


@dataclass(frozen=True)
class Covering(Windows):
    """The transpose of other windows. Sum pooling over these is the gradient of that over those."""

    windows: Windows

    def runs(self) -> Runs:
        return self.windows.covering()

    def covering(self) -> Runs:
        return self.windows.runs()


def transposed(windows: Windows) -> Windows:
    return Covering(windows.count, windows.length, windows)
