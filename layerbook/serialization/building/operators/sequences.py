"""Sequences of tensors, which exporters write for Python's lists. A model has none left."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from layerbook import dims
from layerbook.dims import Length
from layerbook.errors import FormatError
from layerbook.ops.graph import Array, DType
from layerbook.ops.types import INT64
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.movement import concat, squeezed, unsqueezed
from layerbook.serialization.building.operators.slicing import section
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.values import (
    FIX_SIZE,
    Operand,
    Static,
    axis_in,
    elements_of,
    integers,
    is_fixed,
    static,
)

_MOST_TENSORS = 4096  # in a sequence


@dataclass(eq=False)
class _Piece:
    """A slice of a tensor, which gets layers only if it is used."""

    whole: Operand
    axis: int
    start: Length
    stop: Length
    keeps_axis: bool = True

    def cut(self, builder: Builder) -> Operand:
        start, stop = (static([n], (1,), INT64) for n in (self.start, self.stop))
        y = section(builder, self.whole, start, stop, axes=[self.axis])
        return y if self.keeps_axis else squeezed(builder, y, [self.axis])


@dataclass(eq=False)
class TensorList:
    """Its items; or, if `count` is given, that many pieces like the one item, which comes first."""

    items: tuple[Operand | _Piece, ...]
    count: Length | None = None

    def length(self) -> Length:
        return len(self.items) if self.count is None else self.count

    def item(self, position: Length) -> Operand | _Piece:
        if self.count is None:
            return self.items[int(position)]
        (first,) = self.items
        assert isinstance(first, _Piece)
        if dims.known_at_least(position := position + self.count * (position < 0), self.count):
            raise IndexError(f"there is no tensor {position} in a sequence of {self.count}")
        ends = position * first.stop, (position + 1) * first.stop
        return _Piece(first.whole, first.axis, *ends, first.keeps_axis)

    def listed(self) -> list[Operand | _Piece]:
        if not is_fixed(count := self.length()):
            raise FormatError(f"a sequence of {count} tensors is not supported here; {FIX_SIZE}")
        if count > _MOST_TENSORS:
            raise FormatError(f"a sequence may have {_MOST_TENSORS} tensors at most")
        return [self.item(position) for position in range(count)]


def _tensor(builder: Builder, item: Operand | _Piece) -> Operand:
    return item.cut(builder) if isinstance(item, _Piece) else item


@operator("SplitToSequence")
def split_to_sequence(
    builder: Builder, x: Operand, sizes: Static | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorList:
    length = x.shape[axis := axis_in(x.ndim, axis)]
    if sizes is None or not sizes.ndim:
        (size,) = [1] if sizes is None else integers(sizes)
        if not dims.known_at_least(size, 1):
            raise ValueError(f"cannot split into pieces of {size}")
        first = _Piece(x, axis, 0, size, keeps_axis=sizes is not None or bool(keepdims))
        return TensorList((first,), (length + size - 1) // size)
    if sizes.ndim > 1 or sizes.shape[0] > _MOST_TENSORS:
        raise FormatError(f"it needs a list of {_MOST_TENSORS} sizes at most")
    ends = [*accumulate(each := list(elements_of(sizes)), initial=0)]
    if not dims.expect_equal(ends[-1], length) or any(dims.known_at_least(-1, n) for n in each):
        raise ValueError(f"cannot split {length} elements into {each!r:.80}")
    return TensorList(tuple(_Piece(x, axis, *pair) for pair in pairwise(ends)))


@operator("SequenceEmpty")
def empty_sequence(builder: Builder, *, dtype: DType | None = None) -> TensorList:
    return TensorList(())


@operator("SequenceConstruct")
def sequence(builder: Builder, *tensors: Operand) -> TensorList:
    return TensorList(tensors)


@operator("SequenceAt")
def sequence_at(builder: Builder, tensors: TensorList, position: Static) -> Operand:
    return _tensor(builder, tensors.item(*integers(position)))


@operator("SequenceLength")
def sequence_length(builder: Builder, tensors: TensorList) -> Static:
    return static([tensors.length()], (), INT64)


@operator("SequenceInsert")
def insert(
    builder: Builder, tensors: TensorList, x: Operand, position: Array | None = None
) -> TensorList:
    items = tensors.listed()
    if abs(place := len(items) if position is None else position.item()) > len(items):
        raise IndexError(f"there is no position {place} in a sequence of {len(items)}")
    return TensorList((*items[:place], x, *items[place:]))


@operator("SequenceErase")
def erase(builder: Builder, tensors: TensorList, position: Array | None = None) -> TensorList:
    items = tensors.listed()
    del items[-1 if position is None else position.item()]
    return TensorList(tuple(items))


@operator("ConcatFromSequence")
def joined(builder: Builder, tensors: TensorList, *, axis: int, new_axis: int = 0) -> Operand:
    parts = [_tensor(builder, item) for item in tensors.listed()]
    if not parts:
        raise FormatError("cannot join an empty sequence")
    return concat(
        builder, *(unsqueezed(builder, x, [axis]) if new_axis else x for x in parts), axis=axis
    )
