"""From a module or an exported program to a network."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from layerbook.errors import FormatError, LayerbookError, ShapeError
from layerbook.layers import Layer
from layerbook.layers.signature import bound_lengths
from layerbook.ops.graph import FLOAT
from layerbook.serialization.building.assembly import assembled
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.idioms import IdiomBuilder
from layerbook.serialization.building.operators.table import Unsupported
from layerbook.serialization.building.ports import signature
from layerbook.serialization.building.values import Variable
from layerbook.serialization.pytorch import examples
from layerbook.serialization.pytorch.graphs import FlatGraph
from layerbook.serialization.pytorch.nodes import Translation
from layerbook.serialization.pytorch.operators.table import typed
from layerbook.serialization.pytorch.sizes import Sizes, ports_for
from layerbook.serialization.pytorch.state import Parameter, State
from layerbook.serialization.pytorch.tracing import Traced, shape_env_of, traced

_OPSET = 23  # whose meanings the builder's operators are to have


def converted(module: Any, args: Sequence[Any], kwargs: Any, dynamic_shapes: Any) -> Layer:
    if isinstance(module, ExportedProgram):
        if dynamic_shapes is not None:
            raise LayerbookError("an ExportedProgram has its own dynamic_shapes; give none here")
        return _network(Traced(module, _guards(module)), None)
    if not isinstance(module, torch.nn.Module):
        raise LayerbookError(
            f"from_torch needs a torch.nn.Module or an ExportedProgram, got {type(module).__name__}"
        )
    example = examples.given(module, args, kwargs, dynamic_shapes)
    if not example.tensors:
        raise LayerbookError("from_torch needs example inputs, with at least one tensor")
    *freer, last = examples.attempts(example, find_batch=dynamic_shapes is None)
    for attempt in freer:
        try:
            return _from_module(module, attempt, example)
        except LayerbookError:
            continue
    return _from_module(module, last, example)


def _from_module(
    module: torch.nn.Module, attempt: examples.Example, given: examples.Example
) -> Layer:
    model = _network(traced(module, attempt), attempt.free)
    try:
        bound_lengths(model.signature, (), [tuple(x.shape) for x in given.tensors])
    except ShapeError as error:
        raise FormatError(
            f"with those lengths free, the model would refuse its own example: it {error}; "
            "give an example whose free lengths are 2 or more, and in their ranges"
        ) from None
    return model.replace(name=type(module).__name__)


def _guards(program: ExportedProgram) -> list[Any]:
    """What a program that was exported elsewhere has assumed of its free lengths."""
    shape_env = shape_env_of(program)
    if program._guards_code:
        _replay_guards(program)
    guards = [each.expr for each in shape_env.guards] if shape_env else []
    for size, bounds in program.range_constraints.items():
        guards += [size >= bounds.lower] if bounds.lower > 2 else []
        guards += [size <= bounds.upper] if bounds.upper < 2**31 else []
    return guards


def _replay_guards(program: ExportedProgram) -> None:
    """A program that was loaded has its guards only as code. Running that records them again."""
    nodes = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    inputs = [node.meta["val"] for node, spec in nodes if spec.kind == InputKind.USER_INPUT]
    if (check := getattr(program.module(), "_guards_fn", None)) is None:
        raise FormatError("the program's guards cannot be read; save it with its example_inputs")
    check(*inputs)


def _network(source: Traced, free: Sequence[examples.Axes] | None) -> Layer:
    program, flat = source.program, FlatGraph(source.program.graph_module)
    inputs = _user_inputs(program, flat)
    tensors = {name: node.meta["val"] for name, node in inputs.items()}
    stored = sum(x.numel() for x in program.state_dict.values())
    builder = IdiomBuilder(ports_for(tensors, free or []), None, _OPSET, stored)
    state = State(builder, program, flat.inputs)
    if not any(x.dtype.kind == "f" for x in builder.inputs):
        types = (x.array.dtype for x in state.values.values() if isinstance(x, Parameter))
        builder.dtype = next(types, FLOAT)
    results = _user_outputs(program, flat)
    with np.errstate(all="ignore"), builder.facts.active():
        sizes = Sizes(builder, [*tensors.values()])
        sizes.keep_to(free or [])
        for relation in (
            *source.conditions,
            *(g for g in flat.guards if not isinstance(g, sympy.Ne)),
        ):
            sizes.assume(shape_env_of(program).replace(relation))
        walk = Translation(sizes, state, state.values | dict(zip(inputs.values(), builder.inputs)))
        walk.walk(flat.graph, [y for y in results.values() if isinstance(y, fx.Node)])
        if problems := walk.problems():
            raise FormatError(*problems)
        builder.module = ""
        outputs = [
            _output(builder, name, walk.value(y) if isinstance(y, fx.Node) else y)
            for name, y in results.items()
        ]
    stated = signature(builder, [*results], outputs).replace(requires=tuple(sizes.conditions))
    return assembled(builder, outputs, {"signature": stated}).check()


def _output(builder: Builder, name: str, y: Any) -> Variable:
    if isinstance(y, Unsupported):
        raise FormatError(f"output {name} is {y.what}, which is not supported")
    if not hasattr(y, "dtype"):  # a number or a length
        y = typed(builder, y, np.dtype(type(y) if isinstance(y, bool | float) else np.int64))
    return builder.variable(y)


def _user_inputs(program: ExportedProgram, flat: FlatGraph) -> dict[str, fx.Node]:
    """The tensors among the arguments, by name. Other arguments are fixed in the graph."""
    specs = program.graph_signature.input_specs
    nodes = [node for node, spec in zip(flat.inputs, specs) if spec.kind == InputKind.USER_INPUT]
    call: Any = program.module_call_graph[0].signature
    args, kwargs = call.in_spec.children()
    names = call.forward_arg_names or [f"input{i}" for i in range(args.num_children)]
    names = [*names[: args.num_children], *kwargs.context]
    trees = zip(names, (*args.children(), *kwargs.children()))
    paths = [path for name, tree in trees for path in _leaf_names(tree, name)]
    if any(isinstance(node.meta.get("val"), torch.SymInt) for node in nodes):
        raise FormatError("an argument that is a free integer is not supported; pass a tensor")
    return {p: n for p, n in zip(paths, nodes) if isinstance(n.meta.get("val"), torch.Tensor)}


def _user_outputs(program: ExportedProgram, flat: FlatGraph) -> dict[str, Any]:
    results = []
    for y, spec in zip(flat.outputs, program.graph_signature.output_specs):
        if spec.kind == OutputKind.USER_OUTPUT:
            results.append(y)
        elif spec.kind == OutputKind.BUFFER_MUTATION:
            raise FormatError(
                f"it changes {spec.target} as it runs; export the module after eval()"
            )
    named = [
        (n, y)
        for n, y in zip(_leaf_names(program.call_spec.out_spec, ""), results)
        if y is not None
    ]
    if not named:
        raise FormatError("the module gives no tensor")
    if len(named) == 1 and not named[0][0].isidentifier():
        return {"output": named[0][1]}
    return {name if name[0].isalpha() else f"output{name}": y for name, y in named}


def _leaf_names(tree: Any, name: str) -> Iterator[str]:
    """A name for each leaf, from the keys, fields and positions on the way to it."""
    if tree.is_leaf():
        yield name
        return
    keys = getattr(tree.context, "_fields", tree.context)  # a named tuple's is its class
    if isinstance(keys, list) and len(keys) == 2 and isinstance(keys[0], list):  # a dataclass's
        keys = keys[0]
    if not (isinstance(keys, list | tuple) and len(keys) == tree.num_children):
        keys = range(tree.num_children)
    for key, child in zip(keys, tree.children()):
        yield from _leaf_names(child, f"{name}_{key}" if name else str(key))
