"""The rarer elementwise functions. They share networks, since each network compiles kernels."""

from layerbook import layers as L
from layerbook.layers.fields import choices
from tests.cases.case import Case

ROWS = 3, 5
# In this order, each gives values that the next can take.
CIRCULAR = "Atan", "Tanh", "Asin", "Tanh", "Acos", "Cos", "Tan"
HYPERBOLIC = "Asinh", "Tanh", "Atanh", "Exp", "Log1p", "Expm1", "Cosh", "Acosh", "Asinh", "Sinh"
ROUNDING = "Round", "Floor", "Ceil"
MODES = {*CIRCULAR, *HYPERBOLIC, *ROUNDING, "WholePower"} - {"Cos", "Exp", "Tanh"}


def chain(modes):
    return L.PipelineNetwork(layers=[L.ActivationLayer(mode=mode) for mode in modes])


def summed(layers, sources, *before):
    """The sum, as floats, of layers that all take the first of the same sources."""
    named = [layer.replace(name=layer.mode) for layer in layers]
    links = {layer.name: sources[: layer.input_counts()[0]] for layer in named}
    links["sum"] = [layer.name for layer in named]
    return [*before, *named, L.SumLayer(name="sum", mode="Avg")], links


def rounding():
    layers, links = summed([L.ActivationLayer(mode=mode) for mode in ROUNDING], ["input"])
    return L.DAGNetwork(layers=layers, links=links)


def on_integers():
    functions = [L.BitwiseLayer(mode=mode) for mode in choices(L.BitwiseLayer, "mode")]
    casts = [L.CastLayer(name=name, dtype="int8") for name in "pq"]
    functions.append(L.BinaryLayer(mode="WholePower"))
    layers, links = summed(functions, ["p", "q"], *casts)
    return L.DAGNetwork(inputs=["a", "b"], layers=layers, links=links | {"p": ["a"], "q": ["b"]})


CASES = [
    Case(chain(CIRCULAR), ROWS),
    Case(chain(HYPERBOLIC), ROWS),
    Case(rounding(), ROWS),
]
INTEGER_CASES = [Case(on_integers(), ROWS, ROWS)]
