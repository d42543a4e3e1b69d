"""A model's signature: the names, types and shapes of what it takes and gives."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import count
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from layerbook import dims
from layerbook.dims.parsing import is_met, is_name, parts_of_condition
from layerbook.errors import ShapeError, listing
from layerbook.layers.fields import PortShape, Record, SampleShape
from layerbook.ops.graph import Shape
from layerbook.ops.types import DType, TypeName, named

BATCH = "N"  # the name of the first axis, where `input_shape` or `any_batch` leaves that free
# Fields of a model that decide its outputs' types and shapes.
_DECIDE_OUTPUTS = {"layers", "links", "outputs", "input_shape", "precision"}


class Port(Record):
    """One input or output."""

    name: Annotated[str, Field(min_length=1)]
    dtype: TypeName | Literal["bfloat16"] | None = None
    """A float type stands for any float, since `precision` decides that."""
    shape: PortShape | None = None
    """With the batch. A length is a number, a name, or null for any. An output's may also be an
    expression in the inputs' names."""

    @property
    def exact_type(self) -> DType | None:
        """The stated type, if it is an integer or bool."""
        return None if self.dtype is None or "float" in self.dtype else named(self.dtype)


def _checked_condition(text: str) -> str:
    left, _, right = parts_of_condition(text)
    for side in left, right:
        with suppress(ShapeError):  # that is for the lengths of a call to decide
            dims.evaluated(side)
    return text


class Signature(Record):
    """What a model takes and gives, in order."""

    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    any_batch: bool = False
    """The first axis is stated as the number that the model was made for, and calls may have any
    other. Expressions know it as N."""
    requires: tuple[Annotated[str, AfterValidator(_checked_condition)], ...] = ()
    """Conditions on the inputs' lengths that each call must meet, such as "T <= 512"."""

    @model_validator(mode="after")
    def _check_ports(self) -> Self:
        for ports in self.inputs, self.outputs:
            if repeated := [n for n, uses in Counter(p.name for p in ports).items() if uses > 1]:
                raise ValueError(f"more than one has the name {listing(repeated)}")
        lengths = (n for port in self.inputs for n in port.shape or () if isinstance(n, str))
        if formulas := [n for n in lengths if not is_name(n)]:
            raise ValueError(f"an input's length is a number, a name or null, got {formulas[0]}")
        return self

    @property
    def batch(self) -> int | str | None:
        """What the first input that has an axis states for it."""
        return next((port.shape[0] for port in self.inputs if port.shape), None)

    def sample_shapes(self) -> tuple[SampleShape, ...]:
        """The inputs as `input_shape` has them. Empty if it cannot describe them all."""
        shapes = [port.shape for port in self.inputs if port.shape and 0 not in port.shape]
        samples = (tuple(n if isinstance(n, int) else None for n in shape[1:]) for shape in shapes)
        return tuple(samples) if len(shapes) == len(self.inputs) else ()

    def after(self, changed: Collection[str], samples: Sequence[SampleShape]) -> Self:
        """What still holds once these fields of the model change, and it has these input shapes."""
        inputs, outputs = self.inputs, self.outputs
        if not _DECIDE_OUTPUTS.isdisjoint(changed):
            outputs = () if "outputs" in changed else tuple(Port(name=p.name) for p in outputs)
        ranks = [*map(len, samples)], [*map(len, self.sample_shapes())]
        if "input_shape" in changed and ranks[0] != ranks[1]:
            inputs = tuple(port.replace(shape=None) for port in inputs)
        inputs = () if "inputs" in changed else inputs
        requires = self.requires if inputs == self.inputs else ()
        return self.replace(inputs=inputs, outputs=outputs, requires=requires)


def numbered(word: str, many: int) -> tuple[str, ...]:
    """The names of inputs or outputs that have none of their own."""
    return (word,) if many == 1 else tuple(f"{word}{i}" for i in range(many))


def stated_shapes(
    signature: Signature | None, samples: Sequence[SampleShape]
) -> list[PortShape | None]:
    """Each input's shape, from a signature, from `input_shape`, or from both.

    Of both, `input_shape` has the say on which lengths are fixed, and at what.
    """
    if not (signature and signature.inputs):
        return [(None, *sample) for sample in samples]
    shapes = [port.shape for port in signature.inputs]
    if samples and len(samples) != len(shapes):
        raise ShapeError(f"input_shape is for {len(samples)} inputs, the signature {len(shapes)}")
    for i, sample in enumerate(samples):
        batch, *own = shapes[i] or (None, *sample)
        if len(own) != len(sample):
            raise ShapeError(f"input_shape and the signature give input {i} different ranks")
        shapes[i] = batch, *(m or (n if isinstance(n, str) else None) for n, m in zip(own, sample))
    if signature.any_batch:
        stated = next((shape[0] for shape in shapes if shape), None)
        shapes = [(BATCH, *s[1:]) if s and s[0] == stated else s for s in shapes]
    return shapes


def axis_letters(shape: Sequence[object]) -> str:
    if len(shape) == 4 and shape[1] is None and shape[3] is not None:
        return "NHWC"
    return {2: "NC", 3: "NCL", 4: "NCHW"}.get(len(shape), "N" + "D" * 32)


def with_every_length_named(shapes: Sequence[PortShape]) -> list[PortShape]:
    """In place of each null, a name that no other length has. Inputs share their batch."""
    taken = {n for shape in shapes for n in shape if isinstance(n, str)}

    def fresh(letter: str) -> str:
        name = next(n for i in count(1) if (n := f"{letter}{i if i > 1 else ''}") not in taken)
        taken.add(name)
        return name

    batch = fresh(BATCH) if any(shape[:1] == (None,) for shape in shapes) else None
    return [
        tuple(
            n if n is not None else fresh(letter) if axis else batch
            for axis, (n, letter) in enumerate(zip(shape, axis_letters(shape)))
        )
        for shape in shapes
    ]


def bound_lengths(
    signature: Signature | None,
    samples: Sequence[SampleShape],
    given: Sequence[Shape],
    outer: dict[str, dims.Length] | None = None,
) -> dict[str, dims.Length]:
    """The value of each named length for inputs of these shapes. Raises if they do not fit.

    The signature's conditions may also use the `outer` lengths, of the networks around it.
    """
    stated = stated_shapes(signature, samples)
    ports = signature.inputs if signature else ()
    if stated and len(stated) != len(given):
        what = "the signature" if ports else "input_shape"
        raise ShapeError(f"{what} is for {len(stated)} inputs, got {len(given)}")
    lengths: dict[str, dims.Length] = {}
    for i, (shape, actual) in enumerate(zip(stated, given)):
        if shape is None:
            continue
        needed = [
            lengths.setdefault(n, m) if isinstance(n, str) else m if n is None else n
            for n, m in zip(shape, actual)
        ]
        if len(shape) != len(actual) or not dims.expect_same_shape(needed, actual):
            what = f"{ports[i].name} of shape" if ports else "an input of shape"
            raise ShapeError(f"needs {what} {_mismatch(shape, needed, actual)}")
        # A name outlives an `input_shape` that fixes its length, since fields may still use it.
        for name, length in zip((ports[i].shape or ()) if ports else (), actual):
            if isinstance(name, str):
                lengths.setdefault(name, length)
    for condition in signature.requires if signature else ():
        _require(condition, (outer or {}) | lengths)
    return lengths


def _require(condition: str, lengths: dict[str, dims.Length]) -> None:
    used: dict[str, dims.Length] = {}

    def length_named(name: str) -> dims.Length:
        if name not in lengths:
            raise ShapeError(f"requires {condition}, but no input has a length named {name}")
        return used.setdefault(name, lengths[name])

    if not is_met(condition, length_named):
        raise ShapeError(f"needs {condition}, got {listing([f'{n} = {used[n]}' for n in used])}")


def _mismatch(shape: PortShape, needed: Sequence[dims.Length], given: Shape) -> str:
    words = ", ".join(str(n or ("any" if axis else "batch")) for axis, n in enumerate(shape))
    named = [
        (name, a)
        for name, a, b in zip(shape, needed, given)
        if isinstance(name, str) and not dims.known_equal(a, b)
    ]
    elsewhere = "".join(f" with {name} = {length}" for name, length in named)
    return f"({words}){elsewhere}, got {given}{_remedy(shape, given)}"


def _remedy(shape: PortShape, given: Shape) -> str:
    """The end of a message, for an input that lacks only its batch or has its channels last."""

    def fits(sample: Shape) -> bool:
        fixed = ((n, m) for n, m in zip(shape[1:], sample) if isinstance(n, int))
        return len(sample) == len(shape) - 1 and all(dims.known_equal(*pair) for pair in fixed)

    if fits(given):
        return "; for one sample, x[None] adds the batch"
    if len(given) == 4 and not fits(given[1:]) and fits((given[3], *given[1:3])):
        return "; if its bands come last, x.transpose(0, 3, 1, 2) puts them first"
    return ""
