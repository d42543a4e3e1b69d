"""A module's parameters and buffers, copied, and known to the builder by their keys."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from layerbook.errors import FormatError
from layerbook.ops.graph import Array
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.paths import enclosing, prefixes
from layerbook.serialization.building.values import Variable
from layerbook.serialization.pytorch.graphs import module_of
from layerbook.serialization.pytorch.tensors import array_of


class Parameter(NamedTuple):
    array: Array
    key: str
    frozen: bool


class State:
    """`values` has a Parameter or an array for each input of the graph that the module holds."""

    def __init__(
        self, builder: Builder, program: ExportedProgram, inputs: Sequence[fx.Node]
    ) -> None:
        self.builder = builder
        self.values: dict[fx.Node, Any] = {}
        tensors = {**program.state_dict, **program.constants}
        specs = [*zip(inputs, program.graph_signature.input_specs)]
        # A tensor that is tied has several keys, of which named_parameters gives the first.
        keys: dict[object, str] = {}
        for key, x in tensors.items():
            keys.setdefault(_identity(x), key)
        copies: dict[str, Any] = {}
        for node, spec in specs:
            if spec.kind != InputKind.USER_INPUT and node.users:
                x = tensors.get(str(spec.target))
                if not isinstance(x, torch.Tensor):
                    raise FormatError(f"{spec.target} is no tensor, and is not supported")
                if (key := keys[_identity(x)]) not in copies:
                    copies[key] = self._copied(x, key, spec.kind)
                self.values[node] = copies[key]
        uses = [
            (x.key, module_of(user))
            for node, x in self.values.items()
            if isinstance(x, Parameter)
            for user in node.users
        ]
        self._strays = {key for key, _ in uses} - {key for key, at in uses if _lies_in(key, at)}

    def _copied(self, x: torch.Tensor, key: str, kind: InputKind) -> Parameter | Array:
        try:
            array = array_of(x)
        except FormatError as error:
            raise FormatError(f"{key}: {error}") from None
        if "lifted_tensor_" not in key:  # export's name for a literal
            self.builder.name_weight(array, key)
        if kind == InputKind.PARAMETER and array.dtype.kind == "f" and array.size:
            return Parameter(array, key, not x.requires_grad)
        return array

    def home(self, node: fx.Node, parameters: Sequence[Parameter]) -> str:
        """The module that a node's layers go in. It is the one that ran it, with two exceptions.

        A module may apply the weights of one inside it, as attention does those of its out_proj.
        And a key must lie within its layer's network, so if a weight is used only away from its
        owner, as BART's embedding is, the first use goes there.
        """
        module, keys = module_of(node), [each.key for each in parameters]
        strays, self._strays = self._strays.intersection(keys), self._strays.difference(keys)
        owner = enclosing(*(key.rpartition(".")[0] for key in keys))
        is_layer = any(key == f"{owner}.weight" for key in keys)
        if is_layer and (strays or _lies_in(owner, module)):
            return owner
        return enclosing(module, owner) if strays else module

    def holds(self, node: fx.Node) -> bool:
        return node in self.values

    def as_data(self, parameter: Parameter) -> Variable:
        self.builder.module, module = parameter.key.rpartition(".")[0], self.builder.module
        x = self.builder.weight_as_data(parameter.array)
        self.builder.module = module
        if parameter.frozen and x.layer:
            x.layer = x.layer.replace(frozen=True)
        return x

    @contextmanager
    def holding(self, parameters: Sequence[Parameter]) -> Iterator[None]:
        """Lets the layers of one node hold its parameters, and freezes them if those are frozen.

        A layer is frozen as a whole. So beside trainable parameters, frozen ones stay data.
        """
        builder, before = self.builder, len(self.builder.variables)
        trainable = [each for each in parameters if not each.frozen]
        builder.learnt = [each.array for each in trainable or parameters]
        yield
        for y in builder.variables[before:] if parameters and not trainable else ():
            if y.layer and y.layer.parameters():
                y.layer = y.layer.replace(frozen=True)


def _lies_in(path: str, module: str) -> bool:
    return not module or module in prefixes(path)


def _identity(x: Any) -> object:
    """The same for one tensor, also after a program is saved and loaded."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or not x.data_ptr():
        return id(x)
    return x.data_ptr(), x.shape, x.stride(), x.dtype
