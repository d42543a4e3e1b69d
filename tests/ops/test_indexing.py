"""Gather and scatter on every engine, against plain loops."""

import numpy as np
import pytest

from layerbook import Layer, LayerbookError, ShapeError, Weight, devices, dims, ops
from layerbook.ops.gradient import differentiate
from layerbook.ops.graph import FLOAT, INDEX, Graph, placeholder

# The table's shape, the indices' shape, and the axis.
SHAPES = {
    "vector": ((5,), (9,), 0),
    "first axis": ((4, 3), (6, 3), 0),
    "middle axis": ((2, 4, 3), (2, 7, 3), 1),
    "last axis": ((2, 3, 4), (2, 3, 6), -1),
    "embedding": ((1, 6, 37), (3, 8, 1), 1),
    "shared indices": ((3, 5, 2), (1, 4, 1), 1),
    "mixed": ((1, 2, 4, 1, 3), (3, 2, 5, 2, 1), 2),
    "single": ((1, 1), (1, 1), 1),
    "no indices": ((2, 3), (2, 0), 1),
    "empty table": ((2, 0), (2, 3), 1),
}


@pytest.fixture(params=["reference", "cpu", "opencl"])
def engine(request):
    if request.param == "opencl":
        request.getfixturevalue("opencl")
    return devices.engines(request.param, None)[0]


def whole_numbers(shape, seed, dtype=FLOAT):
    """Small, so that every sum is exact."""
    return np.random.default_rng(seed).integers(1, 9, shape).astype(dtype)


def awkward_indices(shape, length, dtype):
    """With repeats, negative indices, some just out of range and the extremes of the type."""
    indices = np.random.default_rng(0).integers(-length - 1, length + 1, shape, dtype)
    limits = np.iinfo(dtype)
    indices.reshape(-1)[1::7], indices.reshape(-1)[3::7] = limits.max, limits.min
    return indices


def selection(shape, indices, axis):
    """Its shape, and for each element in range, in C order: its place there and in the table."""
    axis %= len(shape)
    full = np.broadcast_shapes((*shape[:axis], 1, *shape[axis + 1 :]), indices.shape)
    pairs = []
    for place in np.ndindex(full):
        index = int(np.broadcast_to(indices, full)[place])
        if -shape[axis] <= index < shape[axis]:
            entry = [i if n > 1 else 0 for i, n in zip(place, shape)]
            pairs.append((place, (*entry[:axis], index % shape[axis], *entry[axis + 1 :])))
    return full, pairs


def run(engine, function, arrays, dy=None):
    """The output; or with dy, also the gradients of the inputs that are floats."""
    inputs = tuple(placeholder(x.shape, x.dtype) for x in arrays)
    graph = Graph(inputs, (function(*inputs),))
    if dy is None:
        return engine.prepare(graph)(arrays)[0]
    graph, backward = differentiate(graph, 1, [x for x in inputs if x.dtype == FLOAT])
    forward = engine.prepare(graph)
    y, *saved = forward(arrays)
    return y, *engine.prepare(backward, forward)([*saved, dy])


def assert_all_equal(actual, expected):
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("case", SHAPES)
def test_gather_and_its_gradient(engine, case, dtype):
    shape, index_shape, axis = SHAPES[case]
    x, indices = whole_numbers(shape, 1), awkward_indices(index_shape, shape[axis], dtype)
    full, pairs = selection(shape, indices, axis)
    y, dy, dx = np.zeros(full, FLOAT), whole_numbers(full, 2), np.zeros_like(x)
    for place, entry in pairs:
        y[place] = x[entry]
        dx[entry] += dy[place]
    actual = run(engine, lambda *xs: ops.gather(*xs, axis), [x, indices], dy)
    assert_all_equal(actual, [y, dx])


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("case", SHAPES)
def test_scatter_and_its_gradients(engine, case, overwrite):
    shape, index_shape, axis = SHAPES[case]
    x, indices = whole_numbers(shape, 1), awkward_indices(index_shape, shape[axis], "int64")
    full, pairs = selection(shape, indices, axis)
    updates, dy = whole_numbers(full, 2), whole_numbers(shape, 3)
    y, dx, d_updates = x.copy(), dy.copy(), np.zeros_like(updates)
    if overwrite:
        pairs = [(place, entry) for entry, place in {e: p for p, e in pairs}.items()]
    for place, entry in pairs:
        y[entry] = updates[place] + (0 if overwrite else y[entry])
        dx[entry], d_updates[place] = 0 if overwrite else dy[entry], dy[entry]
    actual = run(engine, lambda *xs: ops.scatter(*xs, axis, overwrite), [x, indices, updates], dy)
    assert_all_equal(actual, [y, dx, d_updates])


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_other_types_move_exactly(engine, dtype):
    x, indices = np.array([[2**62 + 1, -3, 7]], dtype), np.array([[2, 0, 0]])
    gathered = run(engine, lambda *xs: ops.gather(*xs, 1), [x, indices])
    added = run(engine, lambda x, i: ops.scatter(x - x, i, x, 1), [x, indices])
    assert_all_equal([gathered, added], [x[:, [2, 0, 0]], np.array([[4, 0, x[0, 0]]], dtype)])


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16"])
@pytest.mark.parametrize("columns", [1, 21])
def test_narrow_types_move_exactly(engine, dtype, columns):
    x = (whole_numbers((3, columns), 0, "int64") % 3 * -50).astype(dtype)
    indices = np.array([[2], [0], [2]])
    gathered = run(engine, lambda *xs: ops.gather(*xs, 0), [x, indices])
    written = run(engine, lambda x, i: ops.scatter(x, i, x, 0, overwrite=True), [x, indices])
    assert_all_equal([gathered, written], [x[[2, 0, 2]], x[[1, 1, 2]]])


def test_a_large_batch_is_sliced_and_adds_in_order():
    rng = np.random.default_rng(0)
    x, indices = rng.normal(size=(64, 9, 1000)).astype(FLOAT), rng.integers(9, size=(64, 20, 1))

    def there_and_back(x, indices):
        return ops.scatter(x, indices, ops.gather(-x, indices, 1), 1)

    expected = run(devices.engines("reference", None)[0], there_and_back, [x, indices])
    for threads in 1, 2:
        actual = run(devices.engines("cpu", threads)[0], there_and_back, [x, indices])
        assert_all_equal([actual], [expected])


class Lookup(Layer):
    weight: Weight = None

    def lower(self, scope, x):
        table = scope.weight("weight", (1, 9, 20), lambda rng, shape: rng.normal(size=shape))
        return ops.gather(table, ops.reshape(ops.cast(x, INDEX), (*x.shape, 1)), 1)


@pytest.mark.parametrize("precision", ["Float", "Half"])
def test_a_layer_can_look_up_its_weights(engine, precision):
    layer, ids = Lookup(precision=precision).initialized(0, (3,)), np.float32([[8, 0, 8]])
    y, backward = layer.compile(engine.name).vjp(ids)
    np.testing.assert_array_equal(y[0], np.asarray(layer.weight)[0, [8, 0, 8]].astype(y.dtype))
    uses = backward(np.ones_like(y)).parameters["weight"][0, :, 0]
    assert uses.tolist() == [1, 0, 0, 0, 0, 0, 0, 0, 2]


def test_shapes_may_have_free_lengths():
    n, t = dims.named("N"), dims.named("T")
    with dims.Facts().active() as facts:
        table, indices = placeholder((1, 50, 8), FLOAT), placeholder((n, t, 1), INDEX)
        rows = ops.gather(table, indices, 1)
        assert dims.same_shape(rows.shape, (n, t, 8))
        assert ops.scatter(table, indices, rows, 1, overwrite=True).shape == (1, 50, 8)
    assert not facts.constraints


def test_mistakes_are_named():
    x, indices = placeholder((2, 3), FLOAT), placeholder((2, 4), INDEX)
    with pytest.raises(ShapeError, match="rank, 2, got rank 1"):
        ops.gather(x, placeholder((4,), INDEX), 0)
    with pytest.raises(ShapeError, match="must broadcast on every axis but 0"):
        ops.gather(x, indices, 0)
    with pytest.raises(ShapeError, match=r"updates of shape \(2, 4\), got \(5, 2, 4\)"):
        ops.scatter(x, indices, placeholder((5, 1, 1), FLOAT), 1)
    with pytest.raises(LayerbookError, match="indices must be integers, got float32"):
        ops.gather(x, x, 0)
    with pytest.raises(LayerbookError, match="cannot add booleans"):
        ops.scatter(placeholder((2, 3), np.dtype(bool)), indices, indices, 1)


class Indexed(Layer):
    def lower(self, scope, table, indices):
        indices = ops.cast(indices, INDEX)
        if self.name == "scatter":
            return ops.scatter(table, indices, ops.full((1,), 1, table.dtype), 0)
        return ops.gather(table, indices, 0)


@pytest.mark.parametrize("name", ["gather", "scatter"])
def test_a_call_with_an_index_out_of_range_fails(name):
    run, table = Indexed(name=name).compile("reference"), np.float32([5, 6, 7])
    assert run(table, [-3, 2]).tolist() == {"gather": [5, 7], "scatter": [6, 6, 8]}[name]
    for index in -4, 3:
        with pytest.raises(LayerbookError, match=f"{name}: indices must lie from -3 to 2"):
            run(table, [0, index])
