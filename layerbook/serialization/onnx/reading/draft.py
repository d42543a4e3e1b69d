"""A network in the making, and the kinds of value that an ONNX graph's tensors turn out to be."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from layerbook.errors import FormatError, ShapeError
from layerbook.layers import ConstantLayer, Layer
from layerbook.layers.fields import PRECISIONS
from layerbook.ops.graph import FLOAT, HALF, Array, DType, Shape
from layerbook.serialization import limits
from layerbook.serialization.onnx.probes import Probe, the_same
from layerbook.serialization.onnx.reading.file import Input
from layerbook.tensor import Tensor

# The values that a graph may make, beyond some copies of those that it stores: by working them out,
# and as weights, which ConstantOfShape may fill.
MOST_MADE = {"constant values": 2**25, "weights": 2**28}
OTHER_BATCH = -1  # probe 0 with a larger batch, in a file that was exported for one batch size
FIX_SIZE = "export the model again for a fixed input size"
PRECISION_NAMES = {dtype: name for name, dtype in PRECISIONS.items()}
Result = TypeVar("Result")


class TooLarge(FormatError):
    """An array that is refused for its size, which only the larger probes may ask for."""


@dataclass(eq=False)
class Flow:
    """Data: an input, or the output of a layer. It has a shape for each probe."""

    shapes: dict[int, Shape]
    dtype: DType
    name: str
    layer: Layer | None = None
    inputs: tuple["Flow", ...] = ()

    @property
    def ndim(self) -> int:
        return len(next(iter(self.shapes.values())))


@dataclass(eq=False)
class Sized:
    """Numbers that follow from the inputs' lengths: an array for each probe."""

    arrays: dict[int, Array]

    @property
    def dtype(self) -> DType:
        return next(iter(self.arrays.values())).dtype

    @property
    def ndim(self) -> int:
        return next(iter(self.arrays.values())).ndim


Known: TypeAlias = Array | Sized
Operand: TypeAlias = Array | Sized | Flow


def at(x: Known, probe: int) -> Array:
    return x.arrays[probe] if isinstance(x, Sized) else x


def shape_at(x: Operand, probe: int) -> Shape:
    return x.shapes[probe] if isinstance(x, Flow) else at(x, probe).shape


def axis_in(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise FormatError(f"there is no axis {axis} in a tensor of rank {rank}")
    return int(axis % rank)


def number(value: Any) -> float:
    """The shortest decimal that stands for this number: 0.1, not 0.10000000149."""
    array = np.reshape(value, ())
    return float(array if array.dtype != FLOAT else str(array[()]))


def values_in(shape: Sequence[int]) -> int:
    try:
        return limits.tensor_values("a constant", shape)
    except FormatError as error:
        raise TooLarge(*error.problems) from None


class Draft(ABC):
    """The layers so far. `probes` are the input sizes that all of them accept."""

    def __init__(
        self, inputs: Sequence[Input], probes: Sequence[Probe], opset: int, stored: int
    ) -> None:
        self.opset, self.label = opset, ""
        self.flows: list[Flow] = []
        self.learnt: list[Array] = []  # the operands of the node in hand that are weights
        self._allowance = {kind: most + 16 * stored for kind, most in MOST_MADE.items()}
        self._parameters: dict[object, tuple[Array, Tensor]] = {}
        self._shapes: dict[object, Shape] = {}
        shapes = _input_shapes([x.shape for x in inputs], probes)
        self.probes = list(shapes)
        self.inputs = [
            Flow({probe: shapes[probe][i] for probe in shapes}, x.dtype, x.name)
            for i, x in enumerate(inputs)
        ]
        floats = [x.dtype for x in inputs if x.dtype.kind == "f"]
        self.dtype: DType = np.result_type(*floats) if floats else FLOAT

    # Probes

    def probed(self, work: Callable[[int], Result]) -> dict[int, Result]:
        """Something for each probe. Those that it fails for are given up, unless all are."""
        results, errors = {}, []
        for probe in self.probes:
            try:
                if probe != OTHER_BATCH or 0 in results:
                    results[probe] = work(probe)
            except (ShapeError, TooLarge, ValueError, IndexError) as error:
                errors.append(error)
        if not results:
            raise errors[0]
        self.probes = list(results)
        return results

    def at_any_batch(self, work: Callable[[], Result]) -> Result:
        """Do something for every batch size if it can be, and else for the file's own."""
        probes = self.probes
        if OTHER_BATCH in probes:
            with suppress(FormatError):
                return work()
            self.probes = [probe for probe in probes if probe != OTHER_BATCH]
        return work()

    @property
    def needs_own_batch(self) -> bool:
        """Whether the file is for one batch size, and the layers suit no other."""
        return OTHER_BATCH not in self.probes and any(OTHER_BATCH in x.shapes for x in self.inputs)

    def shapes(self, x: Operand) -> list[Shape]:
        return [shape_at(x, probe) for probe in self.probes]

    def lengths(self, x: Operand, axis: int) -> list[int]:
        return [shape[axis] for shape in self.shapes(x)]

    def fixed(self, x: Operand, axis: int) -> int | None:
        """The length of an axis, unless it is free."""
        lengths = self.lengths(x, axis)
        return lengths[0] if the_same(lengths) else None

    def alike(self, lengths: dict[int, list[int]]) -> Flow | None:
        """The earliest data that has these lengths, by axis, in each probe."""
        for x in *self.inputs, *self.flows:
            if x.ndim > max(lengths) and all(self.lengths(x, a) == n for a, n in lengths.items()):
                return x
        return None

    # Constants

    def worked_out(self, function: Callable[..., Any], *operands: Known) -> Known:
        """A NumPy function of constants and of numbers that follow from lengths."""
        if not any(isinstance(x, Sized) for x in operands):
            result = np.asarray(function(*operands))
            if any(self.is_learnt(cast(Array, x)) for x in operands):
                self.learnt.append(result)
            return result
        arrays = self.probed(lambda probe: np.asarray(function(*(at(x, probe) for x in operands))))
        return self.settled(Sized(arrays))

    def settled(self, x: Sized) -> Known:
        first, *rest = (x.arrays[probe] for probe in self.probes)
        return first if all(np.array_equal(first, other) for other in rest) else x

    def allow(self, shape: Sequence[int], kind: str = "constant values") -> None:
        """Call this before making an array: a few nodes could otherwise ask for any amount."""
        if (count := values_in(shape)) > self._allowance[kind]:
            raise TooLarge(f"a graph may make {MOST_MADE[kind]:,} {kind} at most")
        self._allowance[kind] -= count

    def parameter(self, array: Array) -> Tensor:
        """The tensor for a weight: the very same one for each use of the same stored values."""
        if not self.holds(array):
            self.allow(array.shape, "weights")
            whole = array.flags.c_contiguous and array.flags.aligned
            tensor = Tensor.adopt(array.view()) if whole else Tensor(array)
            self._parameters[_identity(array)] = array, tensor
        return self._parameters[_identity(array)][1]

    def is_learnt(self, array: Array) -> bool:
        """Whether an operand of the node in hand, or a view of one, is a weight."""
        return any(np.may_share_memory(array, each) for each in self.learnt)

    def holds(self, array: Array) -> bool:
        return _identity(array) in self._parameters

    # Layers

    def flow(self, x: Operand) -> Flow:
        """Any operand as data."""
        if isinstance(x, Flow):
            return x
        if isinstance(x, Sized):
            return self._from_lengths(x)
        self.allow(x.shape)
        values = x if x.dtype.kind == "f" else x.astype(self.dtype)
        return self.append(ConstantLayer(value=Tensor(values)), (), x.dtype)

    def fixed_operand(self, array: Array) -> Flow:
        """As data, a constant that stands where a weight could, and may be as large as one."""
        return self.append(ConstantLayer(value=self.parameter(array)), (), array.dtype)

    @abstractmethod
    def _from_lengths(self, x: Sized) -> Flow: ...

    def add(self, layer: Layer, *inputs: Flow, dtype: DType | None = None) -> Flow:
        """The output of a layer. On constants, that is worked out at once."""
        values = [x.layer.value.array for x in inputs if isinstance(x.layer, ConstantLayer)]
        y = self.append(layer, inputs, dtype or inputs[-1].dtype)
        if len(values) < len(inputs):
            return y
        self.allow(y.shapes[self.probes[0]])
        if y.dtype != HALF:
            return self.flow(np.asarray(layer.compile("reference")(*values), y.dtype))
        # The steps of one operator, such as a norm's squares, may not fit float16.
        result = Tensor(layer.compile("reference", precision="Float")(*values))
        return self.append(ConstantLayer(value=result), (), HALF)

    def append(self, layer: Layer, inputs: tuple[Flow, ...], dtype: DType) -> Flow:
        def shape(probe: int) -> Shape:
            given = tuple(x.shapes[probe] for x in inputs)
            if (result := self._shapes.get((settings, given))) is None:
                result = self._shapes[settings, given] = cast(Shape, layer.output_shape(*given))
            empty.append(0 in result)
            if empty[-1] and not empty[0]:
                raise ShapeError("the input is too small")
            return result

        empty: list[bool] = []
        # Networks repeat themselves, and shapes do not depend on the weights' values.
        settings = type(layer), *(v.shape if isinstance(v, Tensor) else v for _, v in layer)
        # A comparison works in the type of its operands.
        working = next(
            (t for t in (dtype, *(x.dtype for x in inputs)) if t.kind == "f"), self.dtype
        )
        if working != self.dtype:
            layer = layer.replace(precision=PRECISION_NAMES[working])
        self.flows.append(Flow(self.probed(shape), dtype, self.label, layer, inputs))
        return self.flows[-1]


def _identity(array: Array) -> object:
    """The same for two views of the same memory in the same order."""
    strides = [stride for stride, length in zip(array.strides, array.shape) if length > 1]
    return array.__array_interface__["data"][0], array.shape, array.dtype, *strides


def _input_shapes(
    declared: Sequence[tuple[int | None, ...]], probes: Sequence[Probe]
) -> dict[int, list[Shape]]:
    samples = [shape[1:] for shape in declared]
    shapes = {
        i: [
            full if given[:1] == (None,) else (*cast(Shape, given[:1]), *full[1:])
            for given, full in zip(declared, probe.shapes(samples))
        ]
        for i, probe in enumerate(probes)
    }
    if not any(shape[:1] == (None,) for shape in declared):
        shapes[OTHER_BATCH] = [(*(7 * n for n in shape[:1]), *shape[1:]) for shape in shapes[0]]
    return shapes
