"""The inputs that the file will have, and the model's op graph for them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from layerbook import dims
from layerbook.dims.algebra import names_in
from layerbook.dims.facts import Constraint
from layerbook.dims.parsing import LONGEST
from layerbook.dims.solving import solve
from layerbook.errors import ShapeError, WeightsError, listing
from layerbook.layers import ActivationLayer, Layer, PipelineNetwork
from layerbook.layers.fields import PRECISIONS, PortShape
from layerbook.layers.linear import AffineLayer
from layerbook.layers.lowering import Scope, Trace
from layerbook.layers.shapes import symbolic_inputs
from layerbook.layers.signature import BATCH, Port, Signature, with_every_length_named
from layerbook.layers.tree import Tree, transformed
from layerbook.ops.graph import Value, placeholder
from layerbook.ops.types import FLOAT, DType, named
from layerbook.program import auto_precision
from layerbook.serialization.onnx.writing.lengths import Measured, with_brief_lengths
from layerbook.tensor import Tensor

_VAST = 2**26  # a model that takes no length from here upwards is tied to particular sizes


class Lowering(NamedTuple):
    """A trace for inputs with free lengths, and what it requires of those lengths."""

    trace: Trace
    facts: dims.Facts
    renamed: dict[str, Measured]  # by the text of a long expression


def stated_signature(model: Layer, end: int) -> Signature:
    """The model's own, or else that of the network that it begins (0) or ends (-1) with."""
    own = model.signature or Signature()
    is_silent = not (own.outputs if end else own.inputs)
    if is_silent and isinstance(model, PipelineNetwork) and model.layers:
        return stated_signature(model.layers[end], end)
    return own


def lowerings(model: Layer) -> Iterator[Lowering]:
    """For its own inputs, with and without long lengths renamed; then for its preprocessing."""
    tree = Tree(transformed(model, _for_export))
    if missing := tree.missing():
        raise WeightsError(
            f"an ONNX file needs every weight, and these are missing: {listing(missing)}"
        )
    tree.check_references()
    if ports := model.input_ports():
        signature = stated_signature(model, 0)
        if signature.any_batch:
            ports = _with_lengths(ports, {BATCH: signature.batch or BATCH})
    if plain := _lowered(tree, ports) if ports else _inferred(tree):
        results = (y for outputs in plain.trace.results.values() for y in outputs)
        is_long = any(len(repr(n)) > LONGEST for y in results for n in y.shape)
        if not is_long:
            yield plain
        if _may_fit(plain) and not solve(plain.facts).conflict:
            rank = plain.trace.inputs[0].ndim if plain.trace.inputs else 0
            yield _lowered(tree, ports or _ports(model, (None,) * rank), renaming=True)
        if is_long:
            yield plain
    steps = getattr(model, "preprocessing", None)
    if steps and steps.size:
        image: Any = (ports or _ports(model, (None,)))[0]
        shape = *image.shape[:1], *steps.sample_shape(*steps.size)
        yield _lowered(tree, (image.replace(shape=shape),))


def _for_export(path: str, layer: Layer) -> dict[str, Any]:
    """Give each activation a path of its own, and each tensor an array that identifies its key."""
    fields = {f: Tensor.adopt(held.array.view()) for f, held in layer if isinstance(held, Tensor)}
    mode: Any = getattr(layer, "activation", None)
    named = isinstance(layer, AffineLayer) and isinstance(mode, str)
    return fields | ({"activation": ActivationLayer(mode=mode)} if named else {})


def _lowered(tree: Tree, ports: tuple[Port, ...], renaming: bool = False) -> Lowering:
    """A length that the constraints leave one value for becomes that number."""
    types = _types(tree.root, ports)
    precision = tree.root.stated_precision() or auto_precision(tree, types)
    inputs = [placeholder(x.shape, dtype) for x, dtype in zip(symbolic_inputs(ports), types)]
    lowering = Lowering(Trace(tree), dims.Facts(), {})

    class Renaming(Scope):
        def run(self, inputs: Sequence[Value]) -> tuple[Value, ...]:
            return tuple(with_brief_lengths(y, lowering.renamed) for y in super().run(inputs))

    with lowering.facts.active(), suppress(ShapeError):
        lowering.trace.lower(inputs, precision, Renaming if renaming else None)
    indexing = lowering.trace.index_inputs
    typed = tuple(
        port.replace(dtype="int64") if port.dtype is None and x in indexing else port
        for port, x in zip(ports, inputs)
    )
    if typed != ports:
        return _lowered(tree, typed, renaming)
    stated = {n for port in ports for n in port.shape or ()}
    pinned = {name: n for name, n in _pinned(lowering.facts).items() if name in stated}
    return _lowered(tree, _with_lengths(ports, pinned), renaming) if pinned else lowering


def _types(model: Layer, ports: Sequence[Port]) -> list[DType]:
    """Those that are stated, unless the model has since been given a precision that none has."""
    # A model that gives wider floats than it works in stands in for one that also takes them.
    precision = PRECISIONS.get(model.output_precision or model.precision)
    stated = [named(p.dtype) if p.dtype and p.dtype != "bfloat16" else None for p in ports]
    if precision and not any(port.dtype == precision.name for port in ports):
        stated = [port.exact_type for port in ports]
    return [dtype or precision or FLOAT for dtype in stated]


def _pinned(facts: dims.Facts) -> dict[str, int]:
    """The names for which the constraints have one solution, and no other."""

    def is_only(name: str, value: int) -> bool:
        own = [c for c in facts.constraints if name in names_in(c.difference)]
        another = Constraint(dims.named(name) - value, "!=", "", "")
        return bool(solve(dims.Facts([*own, another], facts.least)).conflict)

    return {name: n for name, n in (solve(facts).sizes or {}).items() if is_only(name, n)}


def _with_lengths(ports: Sequence[Port], lengths: dict[Any, Any]) -> tuple[Port, ...]:
    return tuple(p.replace(shape=[lengths.get(n, n) for n in p.shape or ()]) for p in ports)


def _ports(model: Layer, shape: PortShape) -> tuple[Port, ...]:
    """The model's inputs, with this shape for each whose shape the signature leaves out."""
    names = model.input_names(model.input_counts()[0])
    ports = stated_signature(model, 0).inputs or [Port(name=name) for name in names]
    shapes = with_every_length_named([shape if p.shape is None else p.shape for p in ports])
    return tuple(port.replace(shape=each) for port, each in zip(ports, shapes))


def _inferred(tree: Tree) -> Lowering | None:
    """For a model that states no shape: images if it takes them, else signals, else rows."""
    if len(tree.root.input_counts()) > 2:  # any number of inputs
        return None
    for rank in 4, 3, 2:
        lowering = _lowered(tree, _ports(tree.root, (None,) * rank))
        only_ids = lowering.trace.index_inputs.issuperset(lowering.trace.inputs[:1])
        if _takes_free_sizes(lowering) and (rank == 2 or not only_ids):  # ids come in rows
            return lowering
    return None


def _may_fit(lowering: Lowering) -> bool:
    return all(isinstance(e, dims.UndecidedError) for e in lowering.trace.shape_errors)


def _takes_free_sizes(lowering: Lowering) -> bool:
    """Whether the inputs fit with no limit on their spatial lengths.

    A FullyConnectedLayer fits some tiny image, but that is not what it is meant for.
    """
    if not _may_fit(lowering):
        return False
    spatial = [n for x in lowering.trace.inputs for n in x.shape[2:]]
    vast = dims.Facts(lowering.facts.constraints, {repr(n): _VAST for n in spatial})
    with vast.active():
        refuted = any(vast.proved(c.difference, c.relation) is False for c in vast.constraints)
    is_free = all(isinstance(n, dims.Dim) for n in spatial)
    return is_free and not refuted and solve(vast).sizes is not None
