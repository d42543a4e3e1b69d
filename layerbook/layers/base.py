"""Layer, the base of every layer and network, and the registry that JSON names layers from."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from copy import copy
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar

import numpy as np
from pydantic import Field, ValidationError, model_serializer, model_validator

from layerbook import jsontext
from layerbook.errors import (
    FormatError,
    LayerbookError,
    ShapeError,
    WeightsError,
    listing,
    suggestion,
)
from layerbook.layers import lowering, records
from layerbook.layers.fields import (
    PRECISIONS,
    InputShape,
    Keys,
    Precision,
    Record,
    SampleShape,
    Scores,
)
from layerbook.layers.problems import problems, with_hints
from layerbook.layers.signature import (
    Port,
    Signature,
    numbered,
    stated_shapes,
    with_every_length_named,
)
from layerbook.layers.tree import Tree, join
from layerbook.ops.graph import Shape, Value
from layerbook.ops.types import DType
from layerbook.tensor import Tensor

if TYPE_CHECKING:
    from layerbook import conveniences as conveniences
    from layerbook.compiled import Backward, CompiledLayer
    from layerbook.summary import Summary

    OnlyMode = str  # so that a subclass may have other modes
else:
    OnlyMode = Literal["Standard"]

    class _Deferred:
        """The one way from a layer to the rest of the package, which itself imports this module."""

        def __getattr__(self, name):
            setattr(self, name, getattr(import_module("layerbook.conveniences"), name))
            return getattr(self, name)

    conveniences = _Deferred()

FORMAT = 1
_MOST_IN_REPR = 32  # layers or labels
REGISTRY: dict[str, type[Layer]] = {}
LayerClass = TypeVar("LayerClass", bound="type[Layer]")


def register(kind: LayerClass) -> LayerClass:
    """A class decorator that lets JSON name this layer. Loading imports nothing by itself."""
    if not (isinstance(kind, type) and issubclass(kind, Layer)):
        raise LayerbookError(f"only a subclass of Layer can be registered, got {kind!r:.60}")
    known = REGISTRY.get(kind.__name__, kind)
    if known.__module__ != kind.__module__:  # the same module may define it anew, as notebooks do
        raise LayerbookError(f"{known.__module__} has already registered a {kind.__name__}")
    REGISTRY[kind.__name__] = kind
    return kind


class Layer(Record):
    """An immutable step of a network. A subclass is its fields and its `lower`."""

    # A slot is not compared, copied or pickled, so the cache in it can never go stale.
    __slots__ = ("_compiled",)

    name: Annotated[str, Field(min_length=1)] | None = None
    """Names the layer in keys, links and errors. Without one, its position does."""
    mode: OnlyMode = "Standard"
    """Which variant of the layer this is."""
    precision: Precision = "Auto"
    """Auto is the enclosing network's, and at the top the widest float among the inputs.

    That is Half only if every weight is float16 too.
    """
    output_precision: Literal["Double", "Float"] | None = None
    """Gives float outputs in this type, so that a Half model can stand in for a Float one."""
    alpha: float = 1.0
    """A factor on the output, applied last."""
    frozen: bool = False
    """Keeps the weights and statistics in this layer as they are in training."""
    input_shape: InputShape | None = None
    """The shape of one sample, or of one for each input. With it, shapes are checked on load."""
    signature: Signature | None = None
    """The names, types and shapes of the inputs and outputs. It says more than `input_shape`."""
    scores: Scores | None = None
    """What a model's output is: logits for one softmax, logits for a sigmoid each, probabilities,
    or a regression's values. `fit` records it, and `run` and `predict` go by it."""
    weight_keys: Keys = None
    """For a weight's field, another key than the usual, within the network around this layer."""

    # Whether the layer only hands values to other layers, each of which has its own precision.
    is_container: ClassVar[bool] = False

    if TYPE_CHECKING:  # each subclass has a signature of its own
        lower: ClassVar[Callable[..., Value | Sequence[Value]]]
    else:

        def lower(self, scope, *inputs):
            """The output, or a tuple of outputs, as ops on the inputs.

            Inputs arrive in `scope.dtype`, and `alpha` is applied afterwards.
            """
            raise LayerbookError(f"{type(self).__name__} must define lower(self, scope, x)")

    def takes_as_is(self, position: int) -> bool:
        """Whether an input, such as lengths or class indices, is spared the layer's precision."""
        return self.is_container

    def keeps_integers(self) -> bool:
        """Whether `lower` takes integers and booleans as they are, and may give them.

        It gets them in one common type, unless there is a float among its inputs.
        """
        return self.is_container

    def stated_precision(self) -> DType | None:
        """None for Auto."""
        return PRECISIONS.get(self.precision)

    def input_counts(self) -> range:
        return lowering.input_counts(type(self))

    def input_shapes(self) -> tuple[SampleShape, ...]:
        """`input_shape`, with one shape for each input. Empty if it is not given."""
        return _for_each_input(self.input_shape)

    def input_names(self, many: int) -> tuple[str, ...]:
        """For a call with so many inputs."""
        stated = tuple(port.name for port in self.signature.inputs) if self.signature else ()
        return stated or numbered("input", many)

    def output_names(self, many: int) -> tuple[str, ...]:
        """For a call that gives so many outputs."""
        stated = tuple(port.name for port in self.signature.outputs) if self.signature else ()
        return stated if len(stated) == many else numbered("output", many)

    def input_ports(self) -> tuple[Port, ...]:
        """The inputs, with a number or a name for every length. Empty unless all have shapes."""
        stated = stated_shapes(self.signature, self.input_shapes())
        shapes = [shape for shape in stated if shape is not None]
        if not shapes or len(shapes) < len(stated):
            return ()
        types = [port.dtype for port in self.signature.inputs] if self.signature else []
        ports = self.input_names(len(shapes)), types or [None] * len(shapes)
        return tuple(
            Port(name=name, dtype=dtype, shape=shape)
            for name, dtype, shape in zip(*ports, with_every_length_named(shapes))
        )

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, checked like a new one.

        `frozen=False` also thaws the layers inside, except those that are given in the same call.
        The signature loses what the changes may have made untrue.
        """
        if self.signature and "signature" not in changes:
            samples = _for_each_input(changes.get("input_shape"))
            changes["signature"] = self.signature.after(changes, samples)
        elif self._shape_is_implied and changes["signature"] is not self.signature:
            changes.setdefault("input_shape", None)
        if "frozen" in changes and not changes["frozen"]:
            changes = self.mapped_children(lambda _, child: child.replace(frozen=False)) | changes
        return self._as_asked({**self.__dict__, **changes}, changes)

    def rebuilt(self, fields: dict[str, Any]) -> Self:
        """A copy with fields that leave the signature true. The caller checks weights' shapes."""
        return self._as_asked(self.__dict__ | fields, ())

    @classmethod
    def _as_asked(cls, fields: dict[str, Any], given: Container[str]) -> Self:
        if cls.__init__ is not Layer.__init__:  # a user's own constructor
            return cls(**fields)
        (layer := cls.__new__(cls))._construct(fields, given)
        return layer

    def _construct(self, fields: dict[str, Any], given: Container[str]) -> None:
        """Validate the fields, and the shapes of the weights among those that are newly `given`."""
        try:
            Record.__init__(self, **fields)
        except ValidationError as error:
            raise with_hints(error, fields, type(self), REGISTRY) from None
        for field, fault in records.misshapen_weights(self).items():
            if field in given:
                raise ShapeError(f"{self.name or type(self).__name__}: {field} {fault}")

    if not TYPE_CHECKING:  # where each subclass has the signature that its fields give it

        def __init__(self, /, *unnamed, **fields):
            if unnamed:
                own = [name for name in type(self).model_fields if name not in Layer.model_fields]
                raise TypeError(
                    f"{type(self).__name__} takes its fields by name: {listing(own or ['mode'])}"
                )
            self._construct(fields, fields)

        __init__.__pydantic_base_init__ = True  # so that reading a document does not call it

    @property
    def _shape_is_implied(self) -> bool:
        """Whether `input_shape` only repeats the signature, and so is left out of files."""
        return bool(self.signature and self.signature.sample_shapes() == self.input_shapes())

    def only_in_modes(self, **modes: Sequence[str]) -> Self:
        """For validators: refuse a field that is set although this mode would ignore it."""
        defaults = records.default_values(type(self))
        for field, using in modes.items():
            if self.mode not in using and records.differs(getattr(self, field), defaults[field]):
                raise ValueError(f"{field} is for mode {' or '.join(using)}, not {self.mode}")
        return self

    # Conveniences

    def compile(
        self,
        device: str | None = None,
        threads: int | None = None,
        precision: str | None = None,
        outputs: Sequence[str] | None = None,
        *,
        cudnn: str | None = None,
        tf32: bool | None = None,
    ) -> CompiledLayer:
        """This layer on a device: "auto", "cpu", "cuda", "cuda:1", "opencl" or "reference".

        `precision` overrides that of every layer inside. `outputs` names what to give in place
        of the model's outputs: inner layers, or outputs in a signature.

        On CUDA, `cudnn` is "timed", "always" or "never", and `tf32` lets Float products use TF32.
        """
        return conveniences.compiled(self, device, threads, precision, outputs, cudnn, tf32)

    def compatibility_layer(self) -> CompiledLayer:
        """What "auto" falls back to without CUDA."""
        return self.compile("cpu")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return conveniences.on_default_device(self)(*inputs, **options)

    def vjp(self, *inputs: Any, **options: Any) -> tuple[Any, Backward]:
        """The output, and a function from its gradient to those of the inputs and weights."""
        return conveniences.on_default_device(self).vjp(*inputs, **options)

    def predict(self, inputs: Any, top_k: int | None = None, **settings: Any) -> Any:
        """The task's answer for a path, bytes, an image, a text or numbers, or for a list of them.

        The settings are a run config's, such as `task` and `threshold`.
        """
        return conveniences.inference().predict(self, inputs, top_k, **settings)

    def preprocess(self, inputs: Any, **settings: Any) -> Any:
        """What `predict` takes, as the batch that the model would be called with."""
        return conveniences.inference().preprocess(self, inputs, **settings)

    def output_shape(self, *input_shapes: Sequence[int]) -> Shape | tuple[Shape, ...]:
        """For inputs of these shapes, batch included. Needs neither data nor weights."""
        return conveniences.output_shape(self, input_shapes)

    def initialized(self, seed: int = 0, input_shape: Sequence[Any] | None = None) -> Self:
        """A copy with random values for the weights that are missing."""
        return conveniences.initialized(self, seed, input_shape)

    def check(self, on_load: bool = False) -> Self:
        """Raise the errors that show without data: bad references, and layers that fit no size.

        `on_load` leaves out the errors that involve free lengths, as loading a file does.
        """
        return conveniences.checked(self, on_load)

    def summary(self, input_shape: Sequence[Any] | None = None) -> Summary:
        """Each layer's output shape, parameters and multiply-adds. Needs no data or weights."""
        return conveniences.summary(self, input_shape)

    def _repr_html_(self) -> str | None:
        return conveniences.notebook_view(self)

    # Layers inside, and weights

    @property
    def root_path(self) -> str:
        """How keys begin when this layer is the whole model."""
        return "" if self.is_container else self.name or ""

    def children(self) -> Iterator[tuple[str, Layer]]:
        """The layers in this one's fields, each with its step in a path."""
        for field, value in self.__dict__.items():
            if isinstance(value, Layer):
                yield value.name or field, value
            elif _holds_layers(value):
                yield from ((_step(field, i, child), child) for i, child in enumerate(value))

    def mapped_children(self, change: Callable[[str, Layer], Layer]) -> dict[str, Any]:
        """The fields that hold layers, with each of `children` changed."""
        changed = iter([change(name, child) for name, child in self.children()])
        return {
            field: next(changed)
            if isinstance(value, Layer)
            else tuple(next(changed) for _ in value)
            for field, value in self.__dict__.items()
            if isinstance(value, Layer) or _holds_layers(value)
        }

    def weight_fields(self) -> list[str]:
        """The fields whose weights this layer needs."""
        fields = records.weight_fields(type(self))
        return [field for field in fields if self.__dict__[field] is not False]

    def weight_key(self, network: str, path: str, field: str) -> str:
        """The key of a weight, given this layer's path and that of the network around it."""
        stated = (self.weight_keys or {}).get(field)
        return join(network, stated) if stated else join(path, field)

    @classmethod
    def optional_fields(cls) -> list[str]:
        return [field for field, optional in records.weight_fields(cls).items() if optional]

    def check_references(self, tree: Tree, path: str) -> None:
        for field in self.weight_fields():
            tree.owner(path, field)

    def parameters(self) -> dict[str, Tensor]:
        """The weights that are present, by key. A shared weight appears once."""
        return Tree(self).tensors()

    def with_parameters(self, parameters: Mapping[str, Any]) -> Self:
        """A copy with these weights, by key, in place of its own. A wrong shape is refused."""
        return conveniences.with_parameters(self, parameters)

    def stated_shapes(self) -> Mapping[str, tuple[int | None, ...]]:
        """The leading lengths that the fields alone give each weight, with None for any."""
        return {}

    # Editing by path

    def __getitem__(self, path: str | int) -> Any:
        """The layer with a path, such as "layer4.1.conv2", or the weight with a key."""
        return conveniences.part(self, path)

    def __contains__(self, path: object) -> bool:
        return path in (tree := Tree(self)).layers or path in tree.weights

    def with_layers(self, layers: Mapping[str, Layer]) -> Self:
        """A copy with these layers, by path, in place of its own and under their names."""
        return conveniences.with_layers(self, layers)

    def cut(self, after: str | None = None, *, before: str | None = None) -> Self:
        """A copy that gives the outputs of one layer, or the inputs of the one `before`."""
        return conveniences.cut(self, after, before)

    def freeze(self, *paths: str) -> Self:
        """A copy in which these layers, or all, are frozen. A * in a path stands for any text."""
        return conveniences.with_frozen(self, paths, True)

    def unfreeze(self, *paths: str) -> Self:
        """A copy in which these layers, or all, are trained, even inside a frozen network."""
        return conveniences.with_frozen(self, paths, False)

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        pairs = ((value, other.__dict__.get(field)) for field, value in self.__dict__.items())
        return not any(a is not b and records.differs(a, b) for a, b in pairs)

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        for field, value in records.written(self):
            is_long = isinstance(value, tuple) and len(value) > _MOST_IN_REPR
            yield field, (*value[:3], ..., value[-1]) if is_long else value

    # JSON

    def to_json(self, defaults: bool = False) -> str:
        """The layer as self-contained JSON text. `defaults` also writes fields left at theirs."""
        require_finite(self.parameters())
        return jsontext.render({"format": FORMAT} | self.document(defaults))

    def document(self, defaults: bool = False) -> dict[str, Any]:
        """The layer as JSON data."""
        kind = type(self)
        if kind.__name__ not in REGISTRY or REGISTRY[kind.__name__].__module__ != kind.__module__:
            raise FormatError(f"{kind.__name__} could not be loaded again: give it @lb.register")
        data = records.as_data(self, defaults)
        if self._shape_is_implied:
            data.pop("input_shape", None)
        return {"class": kind.__name__} | data

    @model_serializer(mode="plain")
    def _dump(self) -> dict[str, Any]:
        # Pydantic would write only the fields of a field's declared class, not a subclass's.
        return self.document(defaults=True)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """The layer in JSON text. Raises a FormatError that lists every mistake."""
        return cls.from_document(*jsontext.parse(text)).check(on_load=True)

    @classmethod
    def from_document(cls, data: Any, found: Sequence[str] = ()) -> Self:
        """The layer in parsed JSON. `found` has the problems already met in its text."""
        if not isinstance(data, dict):
            raise FormatError(f"a model is a JSON object with a class, got {data!r:.40}")
        version = data.get("format", FORMAT)
        if type(version) is not int or version < 1:
            raise FormatError(f"format: needs a whole number from 1, got {version!r:.40}")
        if version > FORMAT:
            raise FormatError(
                f"this is format {version}, and the highest that this layerbook reads is "
                f"{FORMAT}; upgrade layerbook"
            )
        data = {key: value for key, value in data.items() if key not in ("format", "$schema")}
        try:
            layer = cls.model_validate(data)
        except ValidationError as error:
            raise FormatError(*found, *problems(error, data, cls, REGISTRY)) from None
        if found:
            raise FormatError(*found)
        return layer

    @model_validator(mode="after")
    def _imply_input_shape(self) -> Self:
        if (
            self.input_shape is None
            and self.signature
            and (shapes := self.signature.sample_shapes())
        ):
            self.__dict__["input_shape"] = shapes if shapes[1:] else shapes[0]
        return self

    @model_validator(mode="after")
    def _settle_optional_weights(self) -> Self:
        if self.__dict__.get("weight") is not None:
            self.__dict__.update(
                {f: False for f in self.optional_fields() if getattr(self, f) is None}
            )
        return self

    @model_validator(mode="after")
    def _check_weight_keys(self) -> Self:
        fields = records.weight_fields(type(self))
        if others := [field for field in self.weight_keys or () if field not in fields]:
            raise ValueError(f"weight_keys: this layer has no weight {listing(others)}")
        return self

    @model_validator(mode="after")
    def _tell_children_apart(self) -> Self:
        """`Scope.apply` knows a field by the very object in it, so no object may be in two."""
        children = [] if self.is_container else [id(child) for _, child in self.children()]
        if len(set(children)) < len(children):
            self.__dict__.update(self.mapped_children(lambda _, child: copy(child)))
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _as_named_class(cls, data: Any, validate: Callable[[Any], Layer]) -> Layer:
        if not isinstance(data, dict) or ("class" not in data and cls is not Layer):
            return validate(data)
        name = data.get("class")
        if not isinstance(name, str):
            raise ValueError('needs a "class", such as "PoolingLayer"')
        if name not in REGISTRY:
            hint = "; classes are registered, never imported" if "." in name else ""
            raise ValueError(f"unknown layer class {name:.80}{hint or suggestion(name, REGISTRY)}")
        if not issubclass(REGISTRY[name], cls):
            raise ValueError(f"needs a {cls.__name__}, got a {name}")
        fields = {key: value for key, value in data.items() if key != "class"}
        return validate(fields) if REGISTRY[name] is cls else REGISTRY[name].model_validate(fields)


def require_finite(weights: Mapping[str, Tensor]) -> None:
    if bad := [key for key, tensor in weights.items() if not np.isfinite(tensor.array).all()]:
        raise WeightsError(f"these weights hold NaN or infinity, so are not saved: {listing(bad)}")


def _for_each_input(input_shape: Any) -> tuple[Any, ...]:
    if not isinstance(input_shape, list | tuple):
        return ()
    is_nested = bool(input_shape) and isinstance(input_shape[0], list | tuple)
    return tuple(input_shape) if is_nested else (input_shape,)


def _holds_layers(value: Any) -> bool:
    return isinstance(value, tuple) and bool(value) and isinstance(value[0], Layer)


def _step(field: str, position: int, child: Layer) -> str:
    return child.name or (str(position) if field == "layers" else f"{field}{position}")
