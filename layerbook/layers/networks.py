"""Networks: layers made of layers."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, PlainValidator, WithJsonSchema, model_validator

from layerbook.errors import FormatError, ShapeError, listing, suggestion
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import FrozenMap
from layerbook.layers.lowering import Scope
from layerbook.layers.preprocessing import Audio, Preprocessing, Tokenizer
from layerbook.layers.signature import Port
from layerbook.layers.tasks import AnyTask
from layerbook.layers.tree import Tree, join
from layerbook.ops import Value


class Network(Layer):
    """What both kinds of network have: layers, and what a user needs to know to run them."""

    is_container: ClassVar[bool] = True

    description: str | None = None
    source: str | None = None
    """Where the network and its weights come from."""
    licence: str | None = None
    task: AnyTask | None = None
    """What the outputs mean."""
    preprocessing: Preprocessing | None = None
    tokenizer: Tokenizer | None = None
    audio: Audio | None = None
    columns: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """The columns of a table that the model takes, in order."""
    labels: tuple[str, ...] | None = None
    """The name of each class, in the order of the output."""
    layers: tuple[Layer, ...]

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = Counter(name for name, _ in self.children())
        if repeated := [name for name, uses in names.items() if uses > 1]:
            raise ValueError(f"more than one layer has the name or position {listing(repeated)}")
        return self

    def input_ports(self) -> tuple[Port, ...]:
        """What the network does not state is taken from the layers that its inputs go to."""
        own = super().input_ports()
        inner = next(filter(None, (layer.input_ports() for layer in self._first_layers())), ())
        if not own:
            names = self.input_names(len(inner))
            return tuple(port.replace(name=name) for port, name in zip(inner, names))
        types = {i: port.dtype for i, port in enumerate(inner) if port.exact_type is not None}
        return tuple(port.replace(dtype=port.dtype or types.get(i)) for i, port in enumerate(own))

    def _first_layers(self) -> Sequence[Layer]:
        """Those that take just the network's inputs."""
        return self.layers[:1]


@register
class PipelineNetwork(Network):
    """Layers in a row: each takes the outputs of the one before."""

    def input_counts(self) -> range:
        return self.layers[0].input_counts() if self.layers else range(1, 2)

    def input_names(self, many: int) -> tuple[str, ...]:
        is_own = not self.layers or (self.signature and self.signature.inputs)
        return super().input_names(many) if is_own else self.layers[0].input_names(many)

    def output_names(self, many: int) -> tuple[str, ...]:
        is_own = not self.layers or (self.signature and self.signature.outputs)
        return super().output_names(many) if is_own else self.layers[-1].output_names(many)

    def lower(self, scope: Scope, *inputs: Value) -> tuple[Value, ...]:
        for name, layer in scope.children():
            if scope.skips(name):
                return ()
            inputs = scope.enter(layer, join(scope.path, name), inputs)
        return inputs


def stated_for_input(model: Layer, field: str) -> Any:
    """The model's own `preprocessing` or the like, or that of the network which it begins with."""
    own = getattr(model, field) if isinstance(model, Network) else None
    if isinstance(model, PipelineNetwork) and model.layers and not own:
        return stated_for_input(model.layers[0], field)
    return own


def stated_preprocessing(model: Layer) -> Preprocessing | None:
    steps: Preprocessing | None = stated_for_input(model, "preprocessing")
    return steps


def _read_links(links: Any) -> Mapping[str, tuple[str, ...]]:
    if not isinstance(links, Mapping | None):
        raise ValueError("needs an object that gives layers' names the names of their inputs")
    listed = {name: [s] if isinstance(s, str) else s for name, s in (links or {}).items()}
    for name, sources in listed.items():
        if not isinstance(sources, list | tuple) or any(type(s) is not str for s in sources):
            raise ValueError(f"{name} needs a list of names, got {sources!r:.60}")
    return FrozenMap({name: tuple(sources) for name, sources in listed.items()})


_NAMES = {"type": ["array", "string"], "items": {"type": "string"}}


@register
class DAGNetwork(Network):
    """Layers wired by name, with any number of inputs and outputs.

    A layer takes the outputs of the one before it, and the first takes the network's inputs,
    unless `links` says otherwise. A name stands for all of a layer's outputs, and "name:1" for
    its second. A layer may take only what comes before it, so there are no cycles.
    """

    inputs: tuple[str, ...] = ("input",)
    """The names of the network's inputs, in the order of the arguments. By default the
    signature's, if there is one."""
    outputs: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """The names of the network's outputs. The last layer by default."""
    links: Annotated[
        Mapping[str, tuple[str, ...]],
        PlainValidator(_read_links),
        WithJsonSchema({"type": "object", "additionalProperties": _NAMES}),
    ] = FrozenMap({})

    @model_validator(mode="after")
    def _check_links(self) -> Self:
        if "inputs" not in self.model_fields_set and self.signature and self.signature.inputs:
            self.__dict__["inputs"] = tuple(port.name for port in self.signature.inputs)
        names = [name for name, _ in self.children()]
        if repeated := [n for n, uses in Counter([*self.inputs, *names]).items() if uses > 1]:
            raise ValueError(f"{listing(repeated)} names both an input and another input or layer")
        order = {name: i for i, name in enumerate([*self.inputs, *names])}
        layers, problems = set(names), list[str]()

        def lacks(where: str, what: str, name: str, known: Iterable[str]) -> None:
            hint = suggestion(name, known) if len(problems) < 10 else ""  # which is slow
            problems.append(f"{where}: there is no {what} {name}{hint}")

        for name in self.links:
            if name not in layers:
                lacks("links", "layer", name, names)
        users = [(f"links.{n}", s, order[n]) for n, s in self.links.items() if n in layers]
        for user, sources, position in [*users, ("outputs", self.outputs or (), len(order))]:
            for source in sources:
                name = split_source(source, order)[0]
                if name not in order:
                    lacks(user, "layer or input", source, order)
                elif order[name] >= position:
                    problems.append(f"{user}: {source} must come earlier in the list of layers")
        if problems:
            raise ValueError("\n".join(problems))
        return self

    def input_counts(self) -> range:
        return range(len(self.inputs), len(self.inputs) + 1)

    def input_names(self, many: int) -> tuple[str, ...]:
        return (
            super().input_names(many) if self.signature and self.signature.inputs else self.inputs
        )

    def output_names(self, many: int) -> tuple[str, ...]:
        is_stated = self.signature and self.signature.outputs
        if is_stated or not self.outputs or not many == len(self.outputs) == len(set(self.outputs)):
            return super().output_names(many)
        return self.outputs

    def document(self, defaults: bool = False) -> dict[str, Any]:
        data = super().document(defaults)
        # Left out, `inputs` would be read back as the signature's names.
        if "inputs" not in data and self.input_names(1) != self.inputs:
            fields = list(data.items())
            at = list(data).index("layers")
            return dict([*fields[:at], ("inputs", list(self.inputs)), *fields[at:]])
        return data

    def sources(self) -> dict[str, tuple[str, ...]]:
        """What each layer takes, in the layers' order, whether or not `links` says so."""
        return implied_links(self.inputs, self.children()) | dict(self.links)

    def _first_layers(self) -> Sequence[Layer]:
        taken = zip(self.layers, self.sources().values())
        return [layer for layer, sources in taken if sources == self.inputs]

    def output_sources(self) -> tuple[str, ...]:
        """What the network gives, whether or not `outputs` says so."""
        return self.outputs or tuple(name for name, _ in self.children())[-1:] or self.inputs

    def lower(self, scope: Scope, *inputs: Value) -> tuple[Value, ...]:
        results: dict[str, tuple[Value, ...]] = {n: (x,) for n, x in zip(self.inputs, inputs)}
        layers = dict(scope.children())
        for name, implied in implied_links(self.inputs, layers.items()).items():
            if not scope.skips(name):
                taken = _gathered(self.links.get(name, implied), results)
                results[name] = scope.enter(layers[name], join(scope.path, name), taken)
        is_whole = all(name in results for name in layers)
        outputs = self.output_sources()
        if not is_whole and any(split_source(s, layers)[0] not in results for s in outputs):
            return ()
        return _gathered(outputs, results)


def implied_links(
    inputs: Iterable[str], layers: Iterable[tuple[str, Layer]]
) -> dict[str, tuple[str, ...]]:
    """What each of a DAGNetwork's named layers takes if it has no link."""
    links, before = {}, tuple(inputs)
    for name, layer in layers:
        links[name] = () if layer.input_counts() == range(1) else before
        before = (name,)
    return links


def split_source(source: str, names: Container[str]) -> tuple[str, int | None]:
    """The name in a link, and the position of the one output that it asks for, if any."""
    name, _, position = source.rpartition(":")
    if source in names or not (position.isdecimal() and len(position) < 10):
        return source, None
    return name, int(position)


def _gathered(sources: tuple[str, ...], results: dict[str, tuple[Value, ...]]) -> tuple[Value, ...]:
    values: list[Value] = []
    for source in sources:
        name, position = split_source(source, results)
        if position is not None and position >= len(results[name]):
            raise ShapeError(f"there is no {source}: {name} has {len(results[name])} outputs")
        values += results[name] if position is None else [results[name][position]]
    return tuple(values)


@register
class SharedLayer(Layer):
    """Runs another layer of the model again, with the same weights."""

    is_container: ClassVar[bool] = True

    layer: str
    """Its path, looked up in the enclosing network first, then in the networks around that."""

    @model_validator(mode="after")
    def _check_frozen(self) -> Self:
        if self.frozen:
            raise ValueError(f"has no weights of its own to freeze; freeze {self.layer}")
        return self

    def target(self, tree: Tree, path: str) -> str:
        """The path of the layer that it runs."""
        target = tree.find(path, self.layer, tree.layers, path)
        if target in tree.lineage(path):
            raise FormatError(f"{path}: cannot share {target}, which contains it")
        return target

    def check_references(self, tree: Tree, path: str) -> None:
        self.target(tree, path)

    def lower(self, scope: Scope, *inputs: Value) -> tuple[Value, ...]:
        tree = scope.trace.tree
        target = self.target(tree, scope.path)
        return scope.enter(tree.layers[target], target, inputs)
