"""Patterns of nodes that become one layer. The layers that this leaves unused are dropped later."""

from math import isclose, sqrt

import numpy as np

from layerbook import dims
from layerbook import layers as L
from layerbook.layers import Layer
from layerbook.ops.graph import DType
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.values import Variable
from layerbook.serialization.shorthand import compact

_CHANNELS_LAST = 0, 2, 3, 1


def _activation(mode: str, **fields: float) -> Layer:
    return L.ActivationLayer.model_validate({"mode": mode, **fields})


_SHIFTED_RELU6 = [_activation("ReLU6"), _activation("Linear", offset=3)]
_HARD_SIGMOID = [_activation("Linear", slope=1 / 6), *_SHIFTED_RELU6]
# x * gate(x) is an activation: the gate's layers, last first, then its mode and a factor on it.
_GATES = [
    ([_activation("Sigmoid")], "SiLU", 1),
    ([_activation("HardSigmoid")], "HardSwish", 1),
    (_SHIFTED_RELU6, "HardSwish", 6),
    ([_activation("Tanh"), _activation("Softplus")], "Mish", 1),
    (
        [
            _activation("Linear", offset=1),
            _activation("Erf"),
            _activation("Linear", slope=sqrt(0.5)),
        ],
        "GELU",
        2,
    ),
]


class IdiomBuilder(Builder):
    """A builder that looks for a pattern each time that a layer is added."""

    def add(self, layer: Layer, *inputs: Variable, dtype: DType | None = None) -> Variable:
        is_plain = not dtype and all(x.dtype.kind == "f" for x in inputs)
        better = is_plain and (self._channels_first(layer, inputs) or self._idiom(layer, inputs))
        return better or super().add(layer, *inputs, dtype=dtype)

    def _idiom(self, layer: Layer, inputs: tuple[Variable, ...]) -> Variable | None:
        x = inputs[0]
        match layer, x.layer:
            case L.TransposeLayer(axes=axes), _ if axes == tuple(range(x.ndim)):
                return x
            case L.TransposeLayer(axes=axes), L.TransposeLayer(axes=earlier):
                return self.add(L.TransposeLayer(axes=tuple(earlier[a] for a in axes)), *x.inputs)
            case L.ReductionLayer(mode="Avg" | "Max" | "Sum" as mode, axis=(2, 3)), _ if (
                x.ndim == 4
            ):
                y = self.add(L.BandReducerLayer(mode=mode), x)
                return y if layer.keep_axes else self.add(L.FlattenLayer(), y)
            case L.ProductLayer(mode="Product"), _ if len(inputs) == 2:
                return self._gated(*inputs) or self._gated(*inputs[::-1])
            case _, L.ActivationLayer(alpha=alpha) if alpha != 1 and (factor := _factor(layer)):
                return self.add(x.layer.replace(alpha=_rounded(alpha * factor)), *x.inputs)
            case L.ActivationLayer(mode="Linear", slope=None), _ if slope := _factor(x.layer):
                return self.add(layer.replace(slope=slope), *x.inputs)
            case L.ActivationLayer(mode="Linear"), _ if source := _source(layer, x, _HARD_SIGMOID):
                return self.add(_activation("HardSigmoid"), source)
        return None

    def _gated(self, scaled: Variable, gate: Variable) -> Variable | None:
        gate, second = _unscaled(gate)
        for x, first in (scaled, 1.0), _unscaled(scaled):
            for chain, mode, factor in _GATES:
                if gate.inputs and _source(gate.layer, gate.inputs[0], chain) is x:
                    return self.add(_activation(mode, alpha=_rounded(first * second * factor)), x)
        return None

    def _channels_first(self, layer: Layer, inputs: tuple[Variable, ...]) -> Variable | None:
        """Do a layer before the transposes to channels-last, so that those meet and cancel."""
        if any(x.layer != L.TransposeLayer(axes=_CHANNELS_LAST) for x in inputs):
            return None
        images = [x.inputs[0] for x in inputs]
        if (moved := _moved(layer, images[0].shape[1])) is None:
            return None
        y = self.add(moved, *images)
        return self.add(L.TransposeLayer(axes=_CHANNELS_LAST), y) if y.ndim == 4 else y


def _moved(layer: Layer, channels: dims.Length) -> Layer | None:
    """The layer that does for channels-first images what this one does for channels-last."""
    match layer:
        case L.SumLayer() | L.ProductLayer() | L.ActivationLayer(weight=None):
            return layer
        case L.BiasLayer(mode="Element") | L.ScaleLayer(mode="Element"):
            (operand,) = layer.parameters().values()
            return (
                layer.replace(mode="Band") if dims.same_shape(operand.shape, [channels]) else None
            )
        case L.ReductionLayer(axis=(1, 2)):
            return layer.replace(axis=(2, 3))
        case L.PaddingLayer(axis=(1, 2)):
            return layer.replace(axis=None)
        case L.ConcatLayer() | L.SliceLayer() | L.SoftmaxLayer() | L.LayerNormalizationLayer():
            axes = np.take(_CHANNELS_LAST, layer.axis).reshape(-1).tolist()
            return layer.replace(axis=compact(axes)) if axes == sorted(axes) else None
    return None


def _factor(layer: Layer | None) -> float | None:
    """What a layer multiplies by, if it does nothing else."""
    scaling = isinstance(layer, L.ActivationLayer) and (layer.mode, layer.alpha) == ("Linear", 1)
    return getattr(layer, "slope", None) if scaling and not getattr(layer, "offset", 0) else None


def _unscaled(x: Variable) -> tuple[Variable, float]:
    factor = _factor(x.layer)
    return (x.inputs[0], factor) if factor else (x, 1.0)


def _source(layer: Layer | None, x: Variable, chain: list[Layer]) -> Variable | None:
    """What a chain, last first, starts from, if it ends with this layer on x."""
    for expected in chain:
        if not _matches(layer, expected):
            return None
        source, layer, x = x, x.layer, next(iter(x.inputs), x)
    return source


def _matches(layer: Layer | None, expected: Layer) -> bool:
    """Equal, but for what float32 does to numbers."""
    return type(layer) is type(expected) and all(
        a == b or (type(a) is type(b) is float and isclose(a, b, rel_tol=2e-7))
        for a, b in zip(vars(layer).values(), vars(expected).values())
    )


def _rounded(factor: float) -> float:
    return 1.0 if isclose(factor, 1, rel_tol=2e-7) else factor
