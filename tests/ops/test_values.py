"""What Python's operators and NumPy's functions do with the values in a layer's `lower`."""

import math

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook import ops
from layerbook.ops.graph import FLOAT, placeholder

X = np.float32([[0, 2, -1, np.nan], [1, 0, 3, 2]])
Y = np.float32([[0, 1, -1, np.nan], [2, 0, 3, 1]])
ROW = np.float32([0, 2, 3, 2])


def layer_of(function):
    class Custom(lb.Layer):
        def lower(self, scope, x, y):
            return function(x, y)

    return Custom(name="custom")


AS_IN_NUMPY = {
    "== number": lambda x, y: x == 0,
    "!= number": lambda x, y: x != 0,
    "number ==": lambda x, y: 2.0 == x,  # noqa: SIM300
    "== value": lambda x, y: x == y,
    "!= value": lambda x, y: x != y,
    "!= itself": lambda x, y: x != x,
    "== list": lambda x, y: x == [0, 2, 3, 2],
    "== array": lambda x, y: x == ROW,
    "== NumPy scalar": lambda x, y: x == np.int64(2),
    "array !=": lambda x, y: ROW != x,  # noqa: SIM300
    "array >": lambda x, y: ROW > x,  # noqa: SIM300
    "NumPy scalar >=": lambda x, y: np.float32(1) >= x,
    "NumPy scalar -": lambda x, y: np.float64(1) - x,
    "NumPy scalar **": lambda x, y: np.float32(2) ** x,
    "< and >=": lambda x, y: (x < y) + (x >= 3),
    "== of comparisons": lambda x, y: (x > 0) == (y > 1),
    "ufuncs": lambda x, y: np.maximum(np.negative(x), y),
    "shape": lambda x, y: x * np.shape(x)[1] + np.ndim(x) + np.size(x, axis=0),
    "masks": lambda x, y: ((x > 0) & ~(y > 1)) | ((x < 0) ^ (ROW > 2)),
    "masks of integers": lambda x, y: ~((x[1].astype(int) == 0)[None] | (y[1].astype(int) > 2)),
    "bits": lambda x, y: (x[1].astype(int) & 2 | 4) ^ y[1].astype(int),
    "// and %": lambda x, y: (x - 1.5) // -2 + (x - 2) % 1.5 + 7 % (y + 2) + -7 // (y + 2),
    "// and % of integers": lambda x, y: (-x[1].astype(int) // 2) * (-y[1].astype(int) % 3),
    "@": lambda x, y: x[1:] @ y.T[:, 1:] + ROW @ x[1] + (x[1] @ y.mT)[1] + (y @ ROW)[1],
    "numbers and slices": lambda x, y: x[-1, ::-2] + y[np.int64(0), 1:3] + +x[1, 2],
    "None and ellipsis": lambda x, y: x[..., None, 1] * y[None, 1, ..., :-1],
    "lists of indices": lambda x, y: x[:, [3, 0, -2]] + y[1, np.array([[0, 1, 1]] * 2)],
    "a value as indices": lambda x, y: x[..., y[1].astype(int), None],
    "unpacking": lambda x, y: [*x][1] * 2,
    "shapes": lambda x, y: x.reshape(2, -1, 2).transpose(2, 0, 1).reshape((-1,)),
    "reductions": lambda x, y: x.sum(0) + y.mean(axis=-1, keepdims=True)[1] + x[1].max(),
    "least": lambda x, y: x.min(axis=(0,)) * (y[1] + 1).prod() + y[1].astype(np.uint8).min(),
}


@pytest.mark.parametrize("function", AS_IN_NUMPY.values(), ids=AS_IN_NUMPY)
def test_operators_agree_with_numpy(function):
    y = layer_of(function).compile("reference")(X, Y)
    np.testing.assert_array_equal(y, function(X, Y).astype(np.float32), strict=True)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_mask_made_with_equality_has_gradients(device):
    layer = layer_of(lambda x, y: ops.where(x == 0, 1.0, x) * (x != y))
    run = L.PipelineNetwork(layers=[layer]).compile(device)
    y, backward = run.vjp(X[1:], np.float32([[2, 1, 3, 1]]))
    assert y.tolist() == [[1, 1, 0, 2]]
    assert backward(np.ones_like(y)).inputs[0].tolist() == [[1, 0, 0, 1]]


NEEDS_CONTENTS = {
    "if": lambda x, y: x if x else y,
    "if ==": lambda x, y: x if x == 0 else y,
    "if == value": lambda x, y: x if x == y else y,
    "chain": lambda x, y: 0 < x < 1,
    "or": lambda x, y: (x == 0) or (x == 1),
    "in": lambda x, y: ops.where(x in [0, 1], x, y),
    "in values": lambda x, y: ops.where(x in [y], x, y),
    "max": lambda x, y: max(x, 0),
    "math": lambda x, y: x * math.sqrt(y),
    "shift": lambda x, y: x >> y,
    "np.mean": lambda x, y: x - np.mean(x),
    "np.sum": lambda x, y: np.sum([x, y], axis=0),
    "np.where": lambda x, y: np.where(x > 0, x, y),
    "np.isnan": lambda x, y: np.isnan(x),
    "np.array_equal": lambda x, y: x * np.array_equal(x, y),
    "np.asarray": lambda x, y: x * np.asarray(y).size,
    "np.add.reduce": lambda x, y: np.add.reduce(x),
}


@pytest.mark.parametrize("function", NEEDS_CONTENTS.values(), ids=NEEDS_CONTENTS)
def test_what_cannot_be_answered_is_an_error(function):
    with pytest.raises(lb.LayerbookError, match=r"has no contents|needs whole numbers"):
        layer_of(function).compile("reference")(X, Y)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: x[2], "index 2 is out of range for an axis of length 2"),
        (lambda x, y: x[0, 0, 0], "2 indices at most"),
        (lambda x, y: x[x > 0], "For a mask, use ops.where"),
        (lambda x, y: x[x.astype(int) > 0], "For a mask, use ops.where"),
        (lambda x, y: x[[0], [1]], "one array of indices"),
        (lambda x, y: x[None][0, :, [1]], "one array of indices"),
        (lambda x, y: x[:, [4]], "indices must lie from -4 to 3"),
        (lambda x, y: x[::0], "a step that is not 0"),
        (lambda x, y: ~x.astype(int), "~ is for masks"),
        (lambda x, y: x.reshape(3, -1), "cannot give shape"),
        (lambda x, y: x.__setitem__(0, y), "never changes"),
    ],
)
def test_indices_and_operators_that_cannot_be_right_are_refused(function, message):
    with pytest.raises(lb.LayerbookError, match=message):
        layer_of(function).compile("reference")(X, Y)


def test_indexing_has_gradients_and_takes_free_lengths():
    layer = layer_of(lambda x, y: x[:, -1] * y[:, 1:].reshape(x.shape[0], -1).sum(1))
    layer = layer.replace(input_shape=[(None,), (None,)]).check()
    y, backward = layer.compile("reference").vjp(X[1:], Y[1:])
    dx, dy = backward(np.ones_like(y)).inputs
    assert (y.tolist(), dx.tolist(), dy.tolist()) == ([8], [[0, 0, 0, 4]], [[0, 2, 2, 2]])


def test_passes_tell_values_apart_by_identity():
    a, b = placeholder((2,), FLOAT), placeholder((3,), FLOAT)
    assert [a, b].index(b) == 1 and (a, b) != (a, a) and {a: 1, b: 2}[b] == 2


def test_lower_may_run_another_model():
    softmax = L.SoftmaxLayer().compile("reference")
    layer = layer_of(lambda x, y: (x == y) * softmax(np.zeros((1, 4), np.float32)))
    np.testing.assert_array_equal(layer.compile("reference")(X, Y), (X == Y) / 4)
