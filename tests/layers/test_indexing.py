"""Embedding, gather, scatter, argmax, top-k and running sums, against PyTorch and NumPy."""

import tracemalloc

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from tests.helpers.checks import assert_close

torch = pytest.importorskip("torch", reason="needs PyTorch")
rng = np.random.default_rng(0)


def typed(layer, *arrays, device="reference"):
    """The layer's output for inputs that keep their types."""
    ports = [L.Port(name=str(i), dtype=x.dtype.name) for i, x in enumerate(arrays)]
    return layer.replace(signature=L.Signature(inputs=ports)).compile(device)(*arrays)


def awkward(shape, dtype="float32"):
    """Values with many ties, and with all the extremes of their type."""
    if np.dtype(dtype).kind == "f":
        special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, *rng.normal(size=20)]
        return rng.choice(np.array(special, dtype), shape)
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    return rng.choice(np.array([least, least + 1, most - 1, most, 0, 1, 7], dtype), shape)


@pytest.mark.parametrize("ids", [[5], [-1], [0.5], [np.nan], np.array([2**64 - 1], "uint64")])
def test_an_id_outside_the_table_fails_the_call(ids):
    layer = L.EmbeddingLayer(name="words", entries=5, outputs=2, weight=np.ones((5, 2)))
    with pytest.raises(lb.LayerbookError, match=r"words .*ids must be whole numbers from 0 to 4"):
        layer.compile("reference")(np.array(ids))


def test_the_padding_row_starts_at_zero_and_gets_no_gradient():
    layer = L.EmbeddingLayer(entries=4, outputs=3, padding_index=1).initialized(input_shape=[None])
    ids, dy = np.array([[1, 3, 3], [0, 1, 3]]), rng.standard_normal((2, 3, 3), np.float32)
    table = torch.tensor(layer.weight.array, requires_grad=True)
    expected = torch.nn.functional.embedding(torch.tensor(ids), table, padding_idx=1)
    expected.backward(torch.tensor(dy))
    y, backward = layer.compile("reference").vjp(ids)
    assert not y[0, 0].any()
    assert_close(y, expected.detach().numpy())
    assert_close(backward(dy).parameters["weight"], table.grad.numpy())


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("stored", "precision"), [("f4", "Float"), ("f2", "Float"), ("f4", "Half")]
)
def test_a_lookup_neither_copies_nor_casts_the_table(stored, precision, device):
    table = lb.Tensor(rng.standard_normal((20_000, 64), np.float32).astype(stored))
    layer = L.EmbeddingLayer(entries=20_000, outputs=64, weight=table, precision=precision)
    ids = np.array([[19_999, 2049]])
    layer.compile(device)(ids)  # which compiles the kernels
    tracemalloc.start()
    y = layer.compile(device)(ids)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.array.nbytes / 4
    np.testing.assert_array_equal(y, table.array[ids].astype(y.dtype))


@pytest.mark.parametrize("reduction", ["Replace", "Sum", "Avg", "Product", "Max", "Min"])
@pytest.mark.parametrize("axis", [0, 2])
def test_scatter_and_its_gradients(reduction, axis):
    x, updates, dy = (rng.normal(size=shape) for shape in [(4, 3, 5), (3, 2, 4), (4, 3, 5)])
    indices = rng.integers(0, 2, updates.shape)
    if reduction == "Replace":  # PyTorch leaves a collision undefined
        indices = rng.normal(size=updates.shape).argsort(axis)
    updates[0, 0, 0] = 0
    a, b = (torch.tensor(each, requires_grad=True) for each in (x, updates))
    theirs = {"Sum": "sum", "Avg": "mean", "Product": "prod", "Max": "amax", "Min": "amin"}
    operands = axis, torch.tensor(indices), b
    expected = (
        a.scatter_reduce(*operands, theirs[reduction])
        if reduction in theirs
        else a.scatter(*operands)
    )
    expected.backward(torch.tensor(dy))
    from_end = indices - x.shape[axis] * rng.integers(0, 2, indices.shape)
    layer = L.ScatterLayer(axis=axis, reduction=reduction)
    y, backward = layer.compile("reference").vjp(x, from_end, updates)
    dx, _, d_updates = backward(dy).inputs
    for actual, wanted in zip((y, dx, d_updates), (expected.detach(), a.grad, b.grad)):
        assert_close(actual, wanted.numpy())


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8"])
@pytest.mark.parametrize(
    ("reduction", "ufunc"),
    [("Sum", np.add), ("Product", np.multiply), ("Max", np.maximum), ("Min", np.minimum)],
)
def test_scatter_to_points_with_extreme_values(reduction, ufunc, dtype):
    x, updates = awkward((3, 4, 5), dtype), awkward((2, 9, 5), dtype)
    points = rng.integers(-3, 3, (2, 9, 2))
    y = typed(L.ScatterLayer(mode="Points", reduction=reduction), x, points, updates)
    with np.errstate(all="ignore"):
        ufunc.at(x, (points[..., 0], points[..., 1]), updates)
    np.testing.assert_allclose(y, x, rtol=1e-4 * (dtype == "float32"), atol=1e-30, strict=True)


@pytest.mark.parametrize(
    ("layer", "indices", "words"),
    [
        (
            L.GatherLayer(mode="Points"),
            [[0, 3]],
            "coordinates 1 must be whole numbers from -3 to 2",
        ),
        (L.GatherLayer(mode="Points"), [[0, 0, 0]], "last axis has 1 to 2 coordinates"),
        (L.GatherLayer(mode="Elements"), [[-4]], "indices must be whole numbers from -3 to 2"),
        (L.GatherLayer(mode="Elements"), [[0]] * 3, "longer than it only on axis 1"),
        (L.GatherLayer(indices=[3]), None, "need an axis of length 4 or more, got 3"),
        (L.TopKLayer(k=4), None, "cannot take 4 values from an axis of length 3"),
    ],
)
def test_what_does_not_fit_is_refused(layer, indices, words):
    with pytest.raises(lb.LayerbookError, match=words):
        layer.compile("reference")(np.ones((2, 3)), *([np.array(indices)] if indices else []))


@pytest.mark.parametrize("dtype", ["float32", "int8", "int64", "uint64"])
@pytest.mark.parametrize("mode", ["Max", "Min"])
def test_argmax_is_numpys(mode, dtype):
    x, function = awkward((40, 6, 2), dtype), getattr(np, f"arg{mode.lower()}")
    np.testing.assert_array_equal(typed(L.ArgMaxLayer(mode=mode), x), function(x, 1), strict=True)
    last = typed(L.ArgMaxLayer(mode=mode, ties="Last"), x)
    np.testing.assert_array_equal(last, 5 - function(x[:, ::-1], 1))


@pytest.mark.parametrize("device", ["reference", "cpu", "opencl"])
@pytest.mark.parametrize(
    ("mode", "dtype"), [("Max", "float32"), ("Min", "float64"), ("Max", "int64")]
)
def test_top_k_is_a_stable_sort(mode, dtype, device, request):
    if device == "opencl":
        request.getfixturevalue(device)
    for shape, k in ((3, 1), 1), ((3, 77), None), ((2, 1000), 5), ((2, 9), 0), ((0, 9), 2):
        x = awkward(shape, dtype)
        x[:1] = np.sort(x[:1])  # the worst case, in which every value beats those before it
        order = torch.tensor(x).sort(descending=mode == "Max", stable=True).indices[:, :k].numpy()
        values, indices = typed(L.TopKLayer(mode=mode, k=k), x, device=device)
        np.testing.assert_array_equal(indices, order, strict=True)
        np.testing.assert_array_equal(values, np.take_along_axis(x, order, 1), strict=True)


def test_k_may_be_an_expression():
    signature = L.Signature(inputs=[L.Port(name="x", shape=["N", "T"])])
    layer = L.TopKLayer(k="min(T, 3)", signature=signature).check()
    assert [layer.output_shape((2, n))[1] for n in (2, 9)] == [(2, 2), (2, 3)]


@pytest.mark.parametrize("dtype", ["float64", "int64", "bool"])
def test_running_sums_of_every_length(dtype):
    for length in *range(10), 31, 100:
        x = rng.random((5, length)) > 0.5 if dtype == "bool" else awkward((5, length), dtype)
        with np.errstate(all="ignore"):
            forwards = np.cumsum(x, 1)
        before = np.concatenate([np.zeros((5, 1), forwards.dtype), forwards], 1)[:, :-1]
        y = typed(L.CumulativeSumLayer(), x)
        z = typed(L.CumulativeSumLayer(exclusive=True, reverse=True), x[:, ::-1])[:, ::-1]
        for actual, expected in (y, forwards), (z, before):
            if dtype == "float64":
                assert_close(actual, expected)
            else:
                np.testing.assert_array_equal(actual, expected, strict=True)
