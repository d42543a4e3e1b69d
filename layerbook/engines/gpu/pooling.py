"""Every regular pooling as cuDNN poolings, with a few array operations around them.

cuDNN has a maximum and two averages, with even padding and no dilation. A sum is a scaled average.
Uneven padding is written out first. Dilated windows, and those of MaxAbs, are copied side by side
and pooled one axis at a time, which keeps the copy to a multiple of one side of the window.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from math import inf, prod
from typing import Any, TypeAlias, cast

from layerbook.engines.gpu.cudnn import Axis, Mode, Pooling
from layerbook.engines.gpu.runtime import Runtime
from layerbook.errors import DeviceError
from layerbook.ops.graph import DOUBLE, FLOAT, DType, Shape, Value
from layerbook.ops.movement import with_length
from layerbook.ops.pooling import Pool
from layerbook.ops.windows import Sliding

Step: TypeAlias = Callable[[Any], Any]
Grid: TypeAlias = tuple[Sliding, ...]

# Larger windows are pooled in float64. Added one by one, 1024 float32 cells can be out by 6e-5,
# which is just inside the tolerance; and MaxAbs numbers the cells, which float32 must hold exactly.
LARGEST_IN_FLOAT = {"Max": inf, "MaxAbs": 2**22, "Sum": 1024, "Avg": 1024}


def pooling_step(runtime: Runtime, op: Pool, x: Value) -> Step:
    """The function that gives `op(x)`. Raises DeviceError if there is none."""
    if op.mode not in LARGEST_IN_FLOAT:
        raise DeviceError(f"it has no {op.mode} pooling")
    for axis in op.windows:
        if not isinstance(axis, Sliding):
            raise DeviceError(f"it has no pooling over {type(axis).__name__} windows")
        if axis.before < 0 or axis.has_empty_window:
            raise DeviceError("it has no pooling that crops, or has windows of nothing but padding")
    grid = cast(Grid, op.windows)
    widen = x.dtype == FLOAT and _cells(grid) > LARGEST_IN_FLOAT[op.mode]
    steps = _Steps(runtime, x.shape[:2], DOUBLE if widen else x.dtype)
    modes = {"Max": steps.max, "MaxAbs": steps.max_abs, "Sum": steps.sum, "Avg": steps.average}
    step = modes[op.mode](grid)
    return (lambda x: step(x.astype(DOUBLE)).astype(FLOAT)) if widen else step


@dataclass(frozen=True)
class _Steps:
    """Makes the steps that pool arrays of one type, whose first two axes are `batch`."""

    runtime: Runtime
    batch: Shape
    dtype: DType

    def max(self, grid: Grid) -> Step:
        return self._anywhere(grid, self._largest, -inf)

    def sum(self, grid: Grid) -> Step:
        mode = Mode.AVERAGE_COUNT_INCLUDE_PADDING
        return self._anywhere(grid, lambda even: self._cudnn(mode, even, _cells(even)), 0)

    def average(self, grid: Grid) -> Step:
        if all(map(_suits_cudnn, grid)):
            if not any(axis.count_padding for axis in grid):
                return self._cudnn(Mode.AVERAGE_COUNT_EXCLUDE_PADDING, grid)
            if all(axis.count_padding and not _overhangs(axis) for axis in grid):
                return self._cudnn(Mode.AVERAGE_COUNT_INCLUDE_PADDING, grid)
        cupy, total = self.runtime.cupy, self.sum(grid)
        divisors = [axis.divisors().astype(self.dtype) for axis in grid]
        divisors[:-1] = (rows[:, None] for rows in divisors[:-1])
        return lambda x: cupy.divide(total(x), reduce(cupy.multiply, map(cupy.asarray, divisors)))

    def max_abs(self, grid: Grid) -> Step:
        return self._axis_by_axis(grid, self._first_largest, 0)

    def _largest(self, grid: Grid) -> Step:
        # cuDNN may answer a window of -inf with the lowest finite number. Halving the cells and
        # doubling the answer is exact above the subnormals, and makes only that one overflow.
        cupy, half = self.runtime.cupy, self.dtype.type(0.5)
        doubled = self._cudnn(Mode.MAX_DETERMINISTIC, grid, alpha=2)
        return lambda x: doubled(cupy.multiply(x, half))

    def _first_largest(self, packed: Grid, axis: int) -> Step:
        """MaxAbs of cells that have an axis of their own, `axis + 1`, beside that of windows."""
        cupy, zero = self.runtime.cupy, self.dtype.type(0)
        largest = self._cudnn(Mode.MAX_DETERMINISTIC, packed)

        def step(cells: Any) -> Any:
            sizes = cupy.absolute(cells)
            size = largest(sizes)
            wins = cupy.equal(sizes, size.reshape(with_length(cells.shape, axis + 1, 1)))
            # Earlier cells rank higher, in steps of 2, and a negative cell's rank is odd.
            rank = cupy.arange(2 * cells.shape[axis + 1], 0, -2, dtype=self.dtype)
            rank = rank.reshape(with_length((1,) * cells.ndim, axis + 1, rank.size))
            first = largest(cupy.where(wins, cupy.add(rank, cupy.less(cells, zero)), zero))
            return cupy.where(cupy.remainder(first, self.dtype.type(2)), cupy.negative(size), size)

        return step

    def _anywhere(self, grid: Grid, pooling: Callable[[Grid], Step], neutral: float) -> Step:
        """Extend a pooling from windows that suit cuDNN to all. `neutral` never changes it."""
        if all(map(_suits_cudnn, grid)):
            return pooling(grid)
        if any(axis.span > axis.size for axis in grid):
            return self._axis_by_axis(grid, lambda packed, _: pooling(packed), neutral)
        step = pooling(tuple(replace(a, length=_reach(a), before=0, after=0) for a in grid))
        return lambda x: step(self._padded(x, grid, neutral))

    def _axis_by_axis(
        self, grid: Grid, pooling: Callable[[Grid, int], Step], neutral: float
    ) -> Step:
        """Rows first, so that of equal cells the first, scanned row by row, is still first."""
        plane = tuple(axis.length for axis in grid)
        stages = []
        for i, axis in reversed(list(enumerate(grid))):
            packed = Sliding(axis.count * axis.size, axis.count, axis.size, axis.size)
            stages.append((_only(plane, i, axis), 2 + i, pooling(_only(plane, i, packed), 2 + i)))
            plane = with_length(plane, i, axis.count)

        def step(x: Any) -> Any:
            for windows, axis, pool in stages:
                x = pool(self._side_by_side(self._padded(x, windows, neutral), axis, windows))
            return x

        return step

    def _side_by_side(self, x: Any, axis: int, grid: Grid) -> Any:
        """A view of a padded array in which one axis has become two: windows, and their cells."""
        windows, apart = grid[axis - 2], x.strides[axis]
        shape = (*x.shape[:axis], windows.count, windows.size, *x.shape[axis + 1 :])
        steps = windows.stride * apart, windows.dilation * apart
        strides = (*x.strides[:axis], *steps, *x.strides[axis + 1 :])
        return self.runtime.cupy.lib.stride_tricks.as_strided(x, shape, strides)

    def _padded(self, x: Any, grid: Grid, neutral: float) -> Any:
        """Exactly the cells from the start of the first window to the end of the last."""
        x = x[..., *(slice(_reach(axis) - axis.before) for axis in grid)]
        shape = (*self.batch, *map(_reach, grid))
        if x.shape == shape:
            return x
        padded = self.runtime.cupy.full(shape, neutral, self.dtype)
        padded[..., *(slice(a.before, a.before + n) for a, n in zip(grid, x.shape[2:]))] = x
        return padded

    def _cudnn(self, mode: Mode, grid: Grid, alpha: float = 1) -> Step:
        runtime, cupy = self.runtime, self.runtime.cupy
        *_, rows, columns = Axis(1, 1, 0, 1), *map(_as_cudnn_has_it, grid)
        pooling = Pooling(runtime.cudnn, mode, self.batch, (rows, columns), self.dtype, alpha)
        shape = (*self.batch, *(axis.count for axis in grid))

        def step(x: Any) -> Any:
            x, y = cupy.ascontiguousarray(x), cupy.empty(shape, self.dtype)
            with runtime.cudnn_handle() as handle:
                pooling(handle, x.data.ptr, y.data.ptr)
            return y

        return step


def _cells(grid: Grid) -> int:
    return prod(axis.size for axis in grid)


def _reach(axis: Sliding) -> int:
    """From the start of the first window to the end of the last."""
    return (axis.count - 1) * axis.stride + axis.span


def _overhangs(axis: Sliding) -> bool:
    return _reach(axis) > axis.before + axis.length + axis.after


def _as_cudnn_has_it(axis: Sliding) -> Axis:
    return Axis(axis.length, axis.size, axis.before, axis.stride)


def _suits_cudnn(axis: Sliding) -> bool:
    """Whether cuDNN's windows, padded at the end as at the start, hold the same real cells."""
    return axis.span == axis.size and _as_cudnn_has_it(axis).pooled == axis.count


def _only(plane: Shape, index: int, windows: Sliding) -> Grid:
    """These windows on one axis of a plane, and on the other one window for each cell."""
    return tuple(windows if i == index else Sliding(n, n, 1) for i, n in enumerate(plane))
