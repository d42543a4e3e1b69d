"""The verifier catches broken passes, and every engine's passes reach it."""

from dataclasses import replace

import numpy as np
import pytest

from layerbook import layers as L
from layerbook import ops
from layerbook.engines.cpu import planner
from layerbook.engines.gpu import rewrites
from layerbook.ops import passes, verifier
from layerbook.ops.elementwise import Cast
from layerbook.ops.fusion import fused
from layerbook.ops.gradient import differentiate
from layerbook.ops.graph import DOUBLE, FLOAT, HALF, Graph, Value, placeholder, scalar
from layerbook.ops.movement import Reshape
from layerbook.ops.verifier import BrokenGraphError, verified

X, OTHER = placeholder((2, 3), FLOAT), placeholder((2, 3), FLOAT)
Y = ops.exp(X)
GRAPH = Graph((X,), (Y,), (X,))


def giving(y):
    return replace(GRAPH, outputs=(y,))


BROKEN = {
    r"Function float32\[2, 3\]> should be float32\[3\]": giving(
        Value(ops.exp, (ops.constant(np.ones(3, FLOAT)),), (2, 3), FLOAT)
    ),
    r"should be float64\[2, 3\]": giving(Value(Cast(DOUBLE), (X,), (2, 3), FLOAT)),
    "cannot be made from": giving(Value(Reshape((2, 3)), (scalar(1, FLOAT),), (2, 3), FLOAT)),
    "not among the graph's inputs": giving(X + OTHER),
    r"outputs changed .*float32\[3, 2\]": giving(ops.reshape(Y, (3, 2))),
    "outputs changed .*float64": giving(ops.cast(Y, DOUBLE)),
    r"saved changed .* to \[\]": replace(GRAPH, saved=()),
    "inputs changed": Graph((OTHER,), (ops.exp(OTHER),), (OTHER,)),
    "not distinct placeholders": replace(GRAPH, inputs=(X, X)),
}


@pytest.mark.parametrize("problem", BROKEN)
def test_a_broken_graph_is_caught(problem):
    with pytest.raises(BrokenGraphError, match=f"after my pass: .*{problem}"):
        verified("my pass", GRAPH, BROKEN[problem])


def test_a_pass_may_change_what_it_declares():
    after = replace(GRAPH, saved=())
    assert verified("my pass", GRAPH, after, keeps=["inputs", "outputs"]) is after


def test_it_checks_nothing_for_users(monkeypatch):
    monkeypatch.setattr(verifier, "enabled", False)
    assert verified("my pass", GRAPH, broken := giving(OTHER)) is broken


def test_half_is_read_as_float_only_where_that_is_allowed():
    x = placeholder((2, 2), HALF)
    graph = Graph((x,), (Value(ops.matmul, (x, x), (2, 2), FLOAT),))
    verified("my pass", graph, graph, reads_half=True)
    with pytest.raises(BrokenGraphError, match="should be float16"):
        verified("my pass", graph, graph)


def test_an_expression_needs_the_types_that_it_was_built_for():
    (y,) = fused(GRAPH, lambda *_: False).outputs
    with pytest.raises(BrokenGraphError, match="its expression takes float32"):
        verified("fusion", GRAPH, giving(Value(y.op, (ops.cast(X, DOUBLE),), y.shape, y.dtype)))


def test_a_composite_inside_a_definition_must_be_expanded_too(monkeypatch):
    monkeypatch.setattr(passes, "substituted", lambda definition, *_: definition)
    with pytest.raises(BrokenGraphError, match=r"after expansion: .* should be gone"):
        passes.expanded(giving(ops.softplus(X)))


def test_a_gradient_must_have_its_variables_shape(monkeypatch):
    monkeypatch.setattr("layerbook.ops.gradient.sum_to", lambda dx, shape: dx)
    bias = placeholder((3,), FLOAT)
    with pytest.raises(BrokenGraphError, match="after differentiation: the outputs changed"):
        differentiate(Graph((X, bias), (X + bias,)), 1, [bias])


@pytest.mark.parametrize(("module", "device"), [(planner, "cpu"), (rewrites, "opencl")])
def test_an_engine_that_does_not_fuse_is_caught(request, monkeypatch, module, device):
    if device == "opencl":
        request.getfixturevalue("opencl")
    monkeypatch.setattr(module, "fused", lambda graph, *_: graph)
    with pytest.raises(BrokenGraphError, match=r"after fusion: .* should be gone"):
        L.ActivationLayer(mode="Tanh").compile(device)(np.ones((2, 3), FLOAT))
