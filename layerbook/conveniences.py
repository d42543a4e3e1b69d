"""What Layer's methods do, where that needs more of the package than a layer may import."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import ValidationError

from layerbook.compiled import CompiledLayer
from layerbook.compiled import on_default_device as on_default_device
from layerbook.errors import ShapeError
from layerbook.layers import shapes
from layerbook.layers.base import REGISTRY, Layer
from layerbook.layers.editing import cut as cut
from layerbook.layers.editing import part as part
from layerbook.layers.editing import with_frozen as with_frozen
from layerbook.layers.editing import with_layers as with_layers
from layerbook.layers.editing import with_parameters as with_parameters
from layerbook.layers.lowering import Trace
from layerbook.layers.problems import problems
from layerbook.layers.tree import AnyLayer, Tree, with_weights
from layerbook.ops.graph import FLOAT, Shape, placeholder

if TYPE_CHECKING:
    from layerbook.summary import Summary

compiled = CompiledLayer


def output_shape(model: Layer, input_shapes: Sequence[Sequence[int]]) -> Shape | tuple[Shape, ...]:
    given = [np.asarray(shape) for shape in input_shapes]
    if any(s.ndim != 1 or (s.size and (s.dtype.kind not in "iu" or s.min() < 0)) for s in given):
        raise ShapeError(f"needs a tuple of lengths for each input, got {input_shapes!r:.80}")
    inputs = [placeholder(tuple(shape.tolist()), FLOAT) for shape in given]
    outputs = Trace(Tree(model)).lower(inputs, FLOAT)
    return outputs[0].shape if len(outputs) == 1 else tuple(y.shape for y in outputs)


def checked(model: AnyLayer, on_load: bool = False) -> AnyLayer:
    tree = Tree(model)
    tree.check_references()
    shapes.check_shapes(tree, on_load)
    return model


def initialized(model: AnyLayer, seed: int, input_shape: Sequence[Any] | None) -> AnyLayer:
    if not Tree(model).missing():
        return model
    sized = _sized(model, input_shape)
    if not (ports := sized.input_ports()):
        raise ShapeError(
            "the weights' shapes depend on the input's: give input_shape, without the batch, "
            "to the model or to initialized()"
        )
    shapes.check_shapes(tree := Tree(sized), on_load=True)
    return with_weights(model, shapes.first_weights(tree, ports, seed))


def _sized(model: AnyLayer, input_shape: Sequence[Any] | None) -> AnyLayer:
    try:
        return model if input_shape is None else model.replace(input_shape=input_shape)
    except ValidationError as error:
        raise ShapeError("\n".join(problems(error, {}, Layer, REGISTRY))) from None


# These two packages take long to import, and most programs need neither.


def inference() -> Any:
    return import_module("layerbook.inference")


def summary(model: Layer, input_shape: Sequence[Any] | None) -> Summary:
    from layerbook.summary import summarize

    return summarize(model if input_shape is None else checked(_sized(model, input_shape)))


def notebook_view(model: Layer) -> str | None:
    from layerbook.summary import at_a_glance

    return at_a_glance(model)
