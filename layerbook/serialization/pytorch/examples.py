"""The example inputs, and which of their lengths are asked to be free."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ShapesCollection
from torch.export import dynamic_shapes as specifications
from torch.utils import _pytree as pytree

from layerbook.errors import FormatError
from layerbook.layers.signature import BATCH
from layerbook.serialization.building.values import axis_in

Axes = dict[int, Any]  # by axis, a torch.export.Dim or a hint such as Dim.AUTO


@dataclass
class Example:
    """The arguments of one call, with the free axes of each tensor among them."""

    arguments: Any  # (args, kwargs)
    free: list[Axes]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [x for x in pytree.tree_leaves(self.arguments) if isinstance(x, torch.Tensor)]

    def for_export(self) -> tuple[Any, Any, Any]:
        """The args, kwargs and dynamic_shapes to export with.

        Names and ranges are held back for the signature. Given those, torch.export refuses most
        convolutional networks, for want of a proof that no length ever comes down to 1.
        """
        fresh = Example(pytree.tree_map(_own, self.arguments), self.free)  # export marks them
        shapes: Any = ShapesCollection()
        for x, axes in zip(fresh.tensors, self.free):
            shapes[x] = {a: Dim.AUTO if _is_optional(n) else Dim.DYNAMIC for a, n in axes.items()}
        args, kwargs = fresh.arguments
        return args, kwargs, shapes if any(self.free) else None

    def enlarged(self, optional_too: bool) -> "Example":
        """With 2 in place of each free length of 1, which torch.export would take to be fixed."""
        free = iter(self.free)

        def larger(x: torch.Tensor) -> torch.Tensor:
            for axis, length in next(free).items():
                if x.shape[axis] == 1 and (optional_too or not _is_optional(length)):
                    x = torch.cat([x, x], axis)
            return x

        return Example(pytree.tree_map_only(torch.Tensor, larger, self.arguments), self.free)


def _is_optional(length: Any) -> bool:
    return bool(getattr(length, "type", None) == Dim.AUTO.type)


def _is_free(length: Any) -> bool:
    is_static = length is None or getattr(length, "type", None) == Dim.STATIC.type
    return not (is_static or isinstance(length, int | specifications._StaticDim))


def _own(x: Any) -> Any:
    """A copy, since torch.export takes one tensor that is passed twice to be one input."""
    x = torch.tensor(x) if isinstance(x, np.ndarray) else x
    return x.detach().clone() if isinstance(x, torch.Tensor) else x


def given(module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> Example:
    try:
        if hasattr(dynamic_shapes, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
        example = Example(pytree.tree_map(_own, (tuple(args), kwargs)), [])
        by_name = specifications._combine_args(module, *example.arguments)
        if isinstance(dynamic_shapes, dict):  # which may name what goes to **kwargs
            by_name = example.arguments[1] | by_name
        stated = {} if dynamic_shapes is None else _stated(by_name, dynamic_shapes)
    except (TypeError, ValueError, RuntimeError) as error:
        what = "example inputs" if dynamic_shapes is None else "example inputs and dynamic_shapes"
        is_packed = len(args) == 1 and isinstance(args[0], tuple)
        hint = "; give each input by itself, as in from_torch(module, *inputs)" * is_packed
        name = type(module).__name__
        raise FormatError(f"the {what} do not fit {name}: {error}{hint}") from error
    example.free = [stated.get(id(x), {}) for x in example.tensors]
    return example


def _stated(arguments: dict[str, Any], dynamic_shapes: Any) -> dict[int, Axes]:
    """The free axes of each tensor, by its id."""
    found: dict[int, Axes] = {}

    def note(_: Any, x: Any, shape: Any) -> None:
        if isinstance(x, torch.Tensor) and shape is not None:
            axes = shape.items() if isinstance(shape, dict) else enumerate(shape)
            found[id(x)] = {axis_in(x.ndim, axis): n for axis, n in axes if _is_free(n)}

    if is_named := isinstance(dynamic_shapes, dict):  # an argument that it leaves out is fixed
        arguments = {name: x for name, x in arguments.items() if name in dynamic_shapes}
    specifications._check_dynamic_shapes(arguments, dynamic_shapes)
    tree = arguments if is_named else type(dynamic_shapes)(arguments.values())
    specifications._tree_map_with_path(note, tree, dynamic_shapes, tree_name="inputs")
    return found


def attempts(example: Example, find_batch: bool) -> Iterator[Example]:
    """What to export, from the freest to the most fixed. The first that works is used."""
    tensors = example.tensors
    if find_batch:
        size = next((len(x) for x in tensors if x.ndim), None)
        batch, first = Dim(BATCH), [i for i, x in enumerate(tensors) if x.shape[:1] == (size,)]
        # A later input may have that first length by chance, as a mask for all samples may.
        for chosen in dict.fromkeys([tuple(first), tuple(first[:1])] if size else []):
            free = [{0: batch} if i in chosen else {} for i in range(len(tensors))]
            yield Example(example.arguments, free).enlarged(True)
    axes = ((x.shape[a], n) for x, free in zip(tensors, example.free) for a, n in free.items())
    if any(length == 1 and _is_optional(n) for length, n in axes):
        yield example.enlarged(True)
    yield example.enlarged(False)
