"""The form in which a model takes images: their layout, channels, size and type."""

from contextlib import suppress
from typing import Any, NamedTuple, Self

from pydantic import ValidationError

from layerbook import dims
from layerbook.errors import FormatError
from layerbook.layers.base import Layer
from layerbook.layers.lowering import Trace
from layerbook.layers.networks import stated_preprocessing
from layerbook.layers.preprocessing import ImageLayout, Preprocessing
from layerbook.layers.problems import problems
from layerbook.layers.shapes import symbolic_inputs
from layerbook.layers.signature import Port
from layerbook.layers.tree import Tree
from layerbook.ops.elementwise import Elementwise
from layerbook.ops.graph import FLOAT, DType, Value, ordered
from layerbook.ops.linear import Convolution, TransposedConvolution
from layerbook.ops.movement import Concat, Slice, Transpose
from layerbook.ops.normalization import BatchNormalization
from layerbook.ops.padding import Pad
from layerbook.ops.pooling import Pool
from layerbook.ops.resizing import Resize
from layerbook.ops.types import BOOL, limits

_CHANNEL_AXES: dict[ImageLayout, int] = {"NCHW": 1, "NHWC": 3}
_SIZES = "resize", "longest", "crop", "letterbox"
_ANY_IMAGE = Port(name="input", shape=("N", "A", "B", "C"))


class ImageInput(NamedTuple):
    steps: Preprocessing
    """Complete, except that `layout` is None for NCHW."""
    dtype: DType
    is_stated: bool
    """Whether the model or the user gave any preprocessing."""
    layout_is_default: bool

    @classmethod
    def of(cls, model: Layer, changes: Preprocessing | None = None) -> Self:
        """The model's preprocessing with these changes. What neither gives follows its input."""
        fields: dict[str, Any] = {}
        for steps in filter(None, (stated_preprocessing(model), changes)):
            stated_here = steps.model_dump(exclude_unset=True)
            # A letterbox replaces the other ways to set the size, and they replace it.
            if any(map(stated_here.get, _SIZES)):
                gone = _SIZES if steps.letterbox else ("letterbox",)
                fields = {name: value for name, value in fields.items() if name not in gone}
            fields |= stated_here
        ports = model.input_ports()
        port = ports[0] if len(ports) == 1 else _ANY_IMAGE
        stated = fields.pop("layout", None)
        layouts, is_grey = _layouts(model, port, stated)
        layout = layouts[0] if layouts else stated or "NCHW"
        lengths = dict(zip(layout, port.shape or ())) if layouts else {}
        if is_grey:
            fields.setdefault("bands", "Grey")
        size = lengths.get("H"), lengths.get("W")
        if all(isinstance(n, int) and n for n in size) and not any(map(fields.get, _SIZES)):
            fields["resize"] = size
        dtype = FLOAT if port.exact_type is None else port.exact_type
        if dtype not in (FLOAT, BOOL) and fields.get("divisor", 255) == 255:
            fields["divisor"] = 1.0
        try:
            steps = Preprocessing(**fields, layout=None if layout == "NCHW" else layout)
        except ValidationError as error:
            found = problems(error, fields, Preprocessing, {})
            raise FormatError(
                *(f"preprocessing, with the model's own: {p}" for p in found)
            ) from None
        is_stated = bool(changes or stated_preprocessing(model))
        return cls(steps, dtype, is_stated, len(layouts) > 1 and port is not _ANY_IMAGE)

    def notes(self) -> list[str]:
        """The defaults that stand in for what neither the model nor the user states."""
        notes = []
        if self.layout_is_default:
            notes.append(
                "the model's input could have its channels first or last, so images go in as NCHW; "
                'state "layout" in the preprocessing'
            )
        if not self.is_stated:
            scaled = "only scaled to 0-1" if self.steps.divisor == 255 else "left at 0-255"
            notes.append(f"the model states no preprocessing, so pixels are {scaled}")
        return notes

    def check(self) -> None:
        """Raise if the steps do not give what the model's layout and type can hold."""
        steps, (least, most) = self.steps, limits(self.dtype)
        if steps.layout == "NHW" and steps.bands != "Grey":
            raise FormatError(f"preprocessing: the layout NHW needs Grey bands, not {steps.bands}")
        pairs = list(zip(steps.mean * 3, steps.std * 3))
        ends = [(pixel / steps.divisor - mean) / std for pixel in (0, 255) for mean, std in pairs]
        if min(ends) < least or max(ends) > most:
            raise FormatError(
                f"the model takes {self.dtype}, but its preprocessing gives values from "
                f"{min(ends):g} to {max(ends):g}; state a divisor, mean and std that fit that type"
            )


def _layouts(
    model: Layer, port: Port, stated: ImageLayout | None
) -> tuple[list[ImageLayout], bool]:
    """The layouts that fit an input best, and whether the first of them has only one channel."""
    shape = port.shape or ()
    if len(shape) != 4:
        is_plane = len(shape) == 3 and stated in (None, "NHW")
        return (["NHW"] if is_plane else []), is_plane
    axes = {name: axis for name, axis in _CHANNEL_AXES.items() if stated in (None, name)}
    fixed = [name for name, axis in axes.items() if shape[axis] in (1, 3)]
    if len(fixed) == 1:
        return fixed, shape[axes[fixed[0]]] == 1
    # Either end could hold the channels, or their number is free, so the graph must show them.
    layouts = fixed or [name for name, axis in axes.items() if isinstance(shape[axis], str)]
    if not layouts:
        return list(axes)[:1], False
    (x,) = symbolic_inputs([port])
    with dims.Facts().active():
        with suppress(Exception):  # a user's layer may fail in any way on lengths that are names
            used = _used_as_channels(x, Trace(Tree(model)).lower([x], FLOAT))
            layouts = [name for name in layouts if used == {axes[name]}] or layouts
        return layouts, dims.known_equal(x.shape[axes[layouts[0]]], 1)


def _used_as_channels(x: Value, outputs: tuple[Value, ...]) -> set[int]:
    """The axes of an input that the first convolutions and the like take as their channels."""
    origins, used = {x: tuple(range(x.ndim))}, set()  # for each axis of a value, that of the input
    for y in ordered(outputs):
        axes = next((origins[each] for each in y.inputs if each in origins), None)
        if axes is None:
            continue
        if isinstance(y.op, Transpose):
            origins[y] = tuple(axes[axis] for axis in y.op.axes)
        elif isinstance(y.op, Elementwise | Pad | Slice | Concat) and y.ndim == x.ndim:
            origins[y] = axes
        elif isinstance(
            y.op, Convolution | TransposedConvolution | Pool | Resize | BatchNormalization
        ):
            used.add(axes[1])
    return used
