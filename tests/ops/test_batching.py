"""The proof that samples stay apart, against running them together and alone."""

import numpy as np
import pytest

import layerbook as lb
from layerbook import dims, ops
from layerbook.dims.cases import each_case
from layerbook.layers.lowering import Trace
from layerbook.layers.tree import Tree
from layerbook.ops.batching import keeps_samples_apart
from layerbook.ops.graph import FLOAT, Op, placeholder
from tests.cases import CASES
from tests.helpers.strategies import image_shape, network

N = dims.named("N")


def proved(layer, shapes, **options):
    def lowered():
        inputs = [placeholder((N, *shape[1:]), FLOAT) for shape in shapes]
        try:
            return inputs, Trace(Tree(layer), **options).lower(inputs, FLOAT)
        except lb.ShapeError:
            return [], []

    return keeps_samples_apart(*next(each_case(lowered))[1])


def stays_apart(layer, inputs):
    """Whether each sample gets the same answer alone as among the others."""

    def run(*xs):
        ys = layer.compile("reference")(*xs)
        return ys if isinstance(ys, tuple) else (ys,)

    together, count = run(*inputs), len(inputs[0])
    try:
        alone = [run(*(x[i : i + 1] for x in inputs)) for i in range(count)]
    except lb.ShapeError:
        return False
    return all(
        y.shape == (count, *part.shape[1:]) and np.allclose(y[i : i + 1], part, 1e-4, 1e-5, True)
        for i, parts in enumerate(alone)
        for y, part in zip(together, parts)
    )


@pytest.mark.parametrize("case", [case for case in CASES if not case.options], ids=repr)
def test_every_layer(case):
    assert proved(case.layer, case.shapes) == (not case.mixes_samples)


def test_random_numbers_depend_on_a_samples_place():
    assert not proved(lb.layers.DropoutLayer(), [(2, 3)], training=True)


@pytest.mark.parametrize("seed", range(20))
def test_random_networks(seed):
    rng = np.random.default_rng(seed)
    shape = image_shape(rng)
    model = network(rng, shape).initialized(input_shape=shape[1:])
    x = rng.normal(size=(3, *shape[1:])).astype(np.float32)
    assert proved(model, [shape]) == stays_apart(model, [x])


def shuffled(x, rng):
    """A few random ops, which move the batch about, merge it with other axes and split it off."""
    for _ in range(rng.integers(1, 4)):
        order = rng.permutation(3).tolist()
        moved = ops.transpose(x, order)
        a, b, c = moved.shape
        y = ops.reshape(moved, [(a * b, c), (a, b * c), (b, a, c), (a, b, c)][rng.integers(4)])
        axis = int(rng.integers(y.ndim))
        y = [
            lambda y, axis: ops.softmax(y, axis),
            lambda y, axis: ops.flip(y, axis),
            lambda y, axis: y * ops.along(ops.count((y.shape[axis],), y.dtype), axis, y.ndim),
            lambda y, axis: y - ops.reduce("Max", y, axis),
            lambda y, axis: y + y.shape[axis],
        ][rng.integers(5)](y, axis)
        back = ops.transpose(ops.reshape(y, moved.shape), np.argsort(order).tolist())
        x = x + (back if rng.random() < 0.85 else ops.reshape(y, x.shape))
    return x


class Shuffled(lb.Layer):
    seed: int

    def lower(self, scope, x):
        return shuffled(x, np.random.default_rng(self.seed))


def test_nothing_false_is_proved_of_random_rearrangements():
    x = np.random.default_rng(0).normal(size=(6, 2, 3)).astype(np.float32)
    layers = [layer for seed in range(400) if proved(layer := Shuffled(seed=seed), [x.shape])]
    assert len(layers) > 30
    assert all(stays_apart(layer, [x]) for layer in layers)


def attention(x):
    """With the sequence first and the heads merged into the batch, as PyTorch has it."""
    n, t, _ = x.shape
    heads = ops.transpose(ops.reshape(ops.transpose(x, (1, 0, 2)), (t, n * 2, 4)), (1, 0, 2))
    weights = ops.softmax(ops.matmul(heads, ops.transpose(heads, (0, 2, 1))), -1)
    rows = ops.reshape(ops.transpose(ops.matmul(weights, heads), (1, 0, 2)), (t * n, 8))
    mixed = ops.matmul(rows, ops.constant(np.eye(8, dtype="f")))
    return ops.transpose(ops.reshape(mixed, (t, n, 8)), (1, 0, 2))


def class_token(x):
    return ops.concat([ops.broadcast(ops.constant(np.ones(8, "f")), (N, 1, 8)), x], 1)


class Unknown(Op):
    def result(self, x):
        return x.shape, x.dtype


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (attention, True),
        (class_token, True),
        (lambda x: x / x.shape[1], True),
        (lambda x: x / N, False),
        (lambda x: ops.section(ops.pad(x, 1, N, 0), 1, 0, 1), False),
        (lambda x: x - ops.reduce("Max", x, (0, 1, 2)), False),
        (lambda x: x * ops.constant(np.ones((4, 1, 1), "f")), False),
        (lambda x: ops.concat([x, ops.constant(np.ones((1, 1, 8), "f"))], 1), False),
        (lambda x: ops.matmul(ops.transpose(x, (1, 0, 2)), ops.transpose(x, (1, 2, 0))), False),
        (lambda x: ops.reshape(x, (1, x.size)), False),
        (Unknown(), False),
    ],
)
def test_graphs_with_a_free_length(function, expected):
    x = placeholder((N, dims.named("T"), 8), FLOAT)
    assert keeps_samples_apart([x], [function(x)]) == expected
