"""Gather and scatter: reading and writing elements at indices that are known only at run time."""

from dataclasses import dataclass, field
from math import prod

from layerbook import dims
from layerbook.errors import LayerbookError, ShapeError
from layerbook.ops.elementwise import Cast, broadcast, broadcast_shapes, cast, equal, full, where
from layerbook.ops.graph import DOUBLE, FLOAT, INDEX, Composite, DType, Gradients, Op, Shape, Value
from layerbook.ops.movement import axis_of, count, reshape
from layerbook.ops.reduction import detach, reduce
from layerbook.ops.types import BOOL, INT64


@dataclass(frozen=True)
class Indexing(Op):
    """An op between a table and the elements of it that some indices (input 1) select.

    The first `leading` and last `trailing` axes of the table and of the indices broadcast together.
    The table's other axes are indexed as one, in C order; in their place the selection has the
    indices' other axes. A negative index counts from the end. One that is out of range selects
    nothing: it reads as 0, and is not written. If the op is `checked`, the call then fails.
    """

    leading: int
    trailing: int
    checked: bool = field(default=False, kw_only=True)

    def parts(self, shape: Shape) -> tuple[Shape, Shape, Shape]:
        """A shape's leading, indexed and trailing lengths."""
        stop = len(shape) - self.trailing
        return shape[: self.leading], shape[self.leading : stop], shape[stop:]

    def selection_shape(self, table: Shape, indices: Shape) -> Shape:
        (a, _, b), (c, middle, d) = self.parts(table), self.parts(indices)
        try:
            return (*broadcast_shapes(a, c), *middle, *broadcast_shapes(b, d))
        except ShapeError:
            raise ShapeError(
                f"an input of shape {table} and indices of shape {indices} must broadcast "
                f"on every axis but {self.leading}"
            ) from None


@dataclass(frozen=True)
class Gather(Indexing):
    """The selected elements. Inputs: the table, and int32 or int64 indices."""

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        table, indices = inputs
        return self.selection_shape(table.shape, indices.shape), table.dtype

    def gradient(self, dy: Value, y: Value) -> Gradients:
        table, indices = y.inputs
        scatter = Scatter(self.leading, self.trailing, table.shape)
        return [scatter(dy, indices), None]


@dataclass(frozen=True)
class Scatter(Indexing):
    """A table of zeros with updates at the selected elements. Inputs: the updates, and indices.

    Updates to one element are added in C order; or with `overwrite`, the last one wins.
    """

    shape: Shape
    overwrite: bool = False

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        updates, indices = inputs
        needed = self.selection_shape(self.shape, indices.shape)
        if not dims.expect_same_shape(updates.shape, needed):
            raise ShapeError(f"needs updates of shape {needed}, got {updates.shape}")
        return self.shape, updates.dtype

    def gradient(self, dy: Value, y: Value) -> Gradients:
        updates, indices = y.inputs
        gather = Gather(self.leading, self.trailing)
        dx = gather(dy, indices)
        if self.overwrite:  # scatter each update's number, to see which were not overwritten
            before, _, after = self.parts(self.shape)
            table = (*before, *[1] * len(self.parts(updates.shape)[1]), *after)
            colliding = (n if dims.known_equal(m, 1) else 1 for n, m in zip(updates.shape, table))
            order = broadcast(count(tuple(colliding), DOUBLE), updates.shape)
            dx = where(equal(gather(self(order, indices), indices), order), dx, 0)
        return [dx, None]


@dataclass(frozen=True)
class Lookup(Composite):
    """Rows of a matrix. Inputs: the matrix, and ids of any shape that are known to be in range."""

    padding: int | None  # the row that gets no gradient
    looks_back = True

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        table, ids = inputs
        return (*ids.shape, table.shape[1]), table.dtype

    def definition(self, *inputs: Value) -> Value:
        """Where the table is cast, only the selected rows are. No engine reads bfloat16."""
        table, ids = inputs
        if isinstance(table.op, Cast) and table.inputs[0].dtype.kind == "f":
            return cast(self.definition(table.inputs[0], ids), table.dtype)
        return take(table, ids, 0)

    def differentiable(self, *inputs: Value) -> Value:
        table, ids = inputs
        rows, ids = take(table, ids, 0), reshape(ids, (*ids.shape, 1))
        if self.padding is None:
            return rows
        is_padding = equal(ids, self.padding) + equal(ids, self.padding - table.shape[0])
        return where(is_padding, detach(rows), rows)


def take(x: Value, indices: Value, axis: int, checked: bool = False) -> Value:
    """y[i, ..., k] = x[i, indices[...], k] for axis 1, as in `np.take`."""
    after = x.ndim - 1 - axis
    spread = reshape(indices, (1,) * axis + indices.shape + (1,) * after)
    return Gather(axis, after, checked=checked)(x, spread)


def gather(x: Value, indices: Value, axis: int) -> Value:
    """y[i, j, k] = x[i, indices[i, j, k], k] for axis 1, as in `np.take_along_axis`."""
    return Gather(*_around(x, indices, axis), checked=True)(x, _as_indices(indices))


def scatter(x: Value, indices: Value, updates: Value, axis: int, overwrite: bool = False) -> Value:
    """x, with x[i, indices[i, j, k], k] += updates[i, j, k] for axis 1; or `=` with `overwrite`."""
    if x.dtype == BOOL and not overwrite:
        raise LayerbookError("scatter cannot add booleans; cast them, or pass overwrite=True")
    op = Scatter(*_around(x, indices, axis), x.shape, overwrite, checked=True)
    indices = _as_indices(indices)
    shape = op.selection_shape(x.shape, indices.shape)
    updated = op(broadcast(cast(updates, x.dtype), shape), indices)
    return where(op(full(shape, 1, x.dtype), indices), updated, x) if overwrite else x + updated


def index_check(value: Value) -> tuple[str, Value] | None:
    """For a checked op: what it needs of its indices, and a count of those that fail."""
    if not (isinstance(op := value.op, Indexing) and op.checked):
        return None
    table = op.shape if isinstance(op, Scatter) else value.inputs[0].shape
    length, indices = (
        prod(op.parts(table)[1]),
        cast(value.inputs[1], FLOAT if prod(table) < 2**24 else DOUBLE),
    )
    failures = reduce("Sum", (indices < -length) + (indices >= length), range(indices.ndim))
    return f"indices must lie from {-length} to {length - 1}", failures


def _around(x: Value, indices: Value, axis: int) -> tuple[int, int]:
    """The numbers of axes before and after an axis."""
    if indices.ndim != x.ndim:
        raise ShapeError(f"needs indices of the input's rank, {x.ndim}, got rank {indices.ndim}")
    axis = axis_of(x, axis)
    return axis, x.ndim - 1 - axis


def _as_indices(indices: Value) -> Value:
    if indices.dtype.kind not in "iu":
        raise LayerbookError(f"indices must be integers, got {indices.dtype}; use ops.cast")
    return indices if indices.dtype == INDEX else cast(indices, INT64)
