"""Integers and booleans, on every engine, against Python's own unbounded integers."""

import math
from itertools import product

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook import ops
from layerbook.ops.types import limits

BIG = 2**60 + 1


@pytest.fixture(params=["reference", "cpu", "opencl"])
def device(request):
    if request.param == "opencl":
        request.getfixturevalue("opencl")
    return request.param


def typed(layer, *dtypes):
    ports = [{"name": f"x{i}", "dtype": dtype} for i, dtype in enumerate(dtypes)]
    return layer.replace(signature={"inputs": ports})


def run(layer, *arrays, device="reference"):
    return typed(layer, *(x.dtype.name for x in arrays)).compile(device)(*arrays)


def assert_equal(actual, expected, dtype):
    assert (actual.dtype, actual.tolist()) == (dtype, expected)


def wrapped(number, dtype):
    least, most = limits(np.dtype(dtype))
    return (number - least) % (most - least + 1) + least


def edges(dtype):
    least, most = limits(np.dtype(dtype))
    return sorted(
        {wrapped(n, dtype) for n in (least, least + 1, -7, -1, 0, 1, 2, 7, most - 1, most)}
    )


def truncated(a, b):
    return b and abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


# Each is the same formula on values and on Python's integers, unless a second is given.
FORMULAS = [
    (lambda a, b: a + b,),
    (lambda a, b: a - b,),
    (lambda a, b: a * b,),
    (lambda a, b: -a,),
    (lambda a, b: abs(a),),
    (lambda a, b: a < b,),
    (lambda a, b: a >= b,),
    (lambda a, b: a != b,),
    (ops.minimum, min),
    (ops.maximum, max),
    (ops.truncate_divide, truncated),
    (ops.fmod, lambda a, b: b and a - truncated(a, b) * b),
    (lambda a, b: ops.where(a, b, 5), lambda a, b: b if a else 5),
]


class Hash(lb.Layer):
    """Every formula in one kernel, since each kernel takes time to compile."""

    def keeps_integers(self):
        return True

    def lower(self, scope, a, b):
        return hashed(formulas[0](a, b) for formulas in FORMULAS)


def hashed(results):
    total = 0
    for y in results:
        total = total * 3 + y  # an odd factor loses no bits
    return total


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64", "uint64"])
def test_arithmetic_is_exact_wraps_around_and_never_traps(dtype, device):
    pairs = list(product(edges(dtype), repeat=2))
    expected = [wrapped(hashed(f[-1](*pair) for f in FORMULAS), dtype) for pair in pairs]
    assert_equal(run(Hash(), *np.array(pairs, dtype).T, device=device), expected, dtype)


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "uint64"])
def test_floats_are_truncated_and_saturate(dtype, device):
    least, most = limits(np.dtype(dtype))
    x = np.float32([2.9, -0.9, -2.9, np.nan, np.inf, -np.inf, most + 1, 1e30])
    expected = [2, 0, max(-2, least), 0, most, least, most, most]
    assert_equal(L.CastLayer(dtype=dtype).compile(device)(x), expected, dtype)


def test_other_casts(device):
    def cast(x, dtype):
        return run(L.CastLayer(dtype=dtype), x, device=device)

    assert_equal(cast(np.int64([BIG, -1, 256]), "uint8"), [1, 255, 0], "uint8")
    assert_equal(cast(np.int64([2**40, 0, -1]), "bool"), [True, False, True], "bool")
    assert_equal(cast(np.float16([np.nan, -0.0, 0.5]), "bool"), [True, False, True], "bool")
    assert_equal(cast(np.uint64([2**63, 3]), "float64"), [2.0**63, 3], "float64")
    assert_equal(cast(np.array([True, False]), "float16"), [1, 0], "float16")


@pytest.mark.parametrize(
    ("dtype", "mode", "fold", "result"),
    [
        ("int64", "Sum", sum, "int64"),
        ("int64", "Max", max, "int64"),
        ("int8", "Min", min, "int8"),
        ("uint8", "Product", math.prod, "uint64"),
        ("bool", "Sum", sum, "int64"),
    ],
)
def test_reductions(dtype, mode, fold, result, device):
    x = np.random.default_rng(0).choice(np.array(edges(dtype), dtype), (6, 37))
    x[0], x[:, 0] = limits(x.dtype)[0], limits(x.dtype)[1]
    for axis, lines in (1, x), (0, x.T):
        y = run(L.ReductionLayer(mode=mode, axis=axis, keep_axes=False), x, device=device)
        assert_equal(y, [wrapped(fold(line), result) for line in lines.tolist()], result)


@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool"])
def test_moves_keep_every_bit_at_any_precision(dtype, device):
    x = np.random.default_rng(0).choice(np.array(edges(dtype), dtype), (2, 3, 20))
    layers = [
        L.PaddingLayer(padding=2, value=1),
        L.TransposeLayer(axes=[0, 2, 1]),
        L.SliceLayer(step=-1),
        L.FlattenLayer(),
    ]
    y = run(L.PipelineNetwork(layers=layers, precision="Half"), x, device=device)
    expected = np.pad(x, [(0, 0), (0, 0), (2, 2)], constant_values=1).mT[:, ::-1].reshape(2, -1)
    assert_equal(y, expected.tolist(), dtype)


def masked():
    """x where ids are not BIG, and the ids plus 1."""
    return typed(
        L.DAGNetwork(
            inputs=["ids", "x"],
            layers=[
                L.ConstantLayer(name="big", value=np.int64(BIG)),
                L.ComparisonLayer(name="real", mode="NotEqual"),
                L.ProductLayer(name="y"),
                L.SumLayer(name="next"),
            ],
            links={"real": ["ids", "big"], "y": ["real", "x"], "next": ["ids", "real"]},
            outputs=["y", "next", "real"],
        ),
        "int64",
        "float32",
    )


def test_gradients_skip_integers(device):
    ids, x = np.int64([BIG, BIG + 1]), np.float32([2, 3])
    (y, following, real), backward = masked().compile(device).vjp(ids, x)
    assert_equal(y, [0, 3], "float32")
    assert_equal(following, [BIG, BIG + 2], "int64")
    assert_equal(real, [False, True], "bool")
    by_ids, by_x = backward(x, ids, real).inputs
    assert_equal(by_ids, [0, 0], "int64")
    assert_equal(by_x, [0, 3], "float32")


def test_a_nested_model_gets_its_integers_exactly():
    outer = L.DAGNetwork(
        inputs=["a", "b"],
        layers=[masked(), L.FlattenLayer(axis=0)],
        links={"1": ["a"]},
        outputs=["0:1", "1"],
    )
    following, plain = outer.compile("reference")(np.int64([BIG + 1]), np.float32([2]))
    assert_equal(following, [BIG + 2], "int64")
    assert_equal(plain, [2.0**60], "float32")
    with pytest.raises(lb.LayerbookError, match=r"0 \(DAGNetwork\): x0 must be int64"):
        outer.compile("reference")(np.float32([0.5]), np.float32([2]))


@pytest.mark.parametrize(
    ("dtype", "exact", "inexact"),
    [
        ("uint8", np.int64([255]), np.int64([256])),
        ("uint64", np.int8([127]), np.int8([-1])),
        ("int64", np.uint64([BIG]), np.uint64([2**63])),
        ("int64", np.float64([-(2.0**63)]), np.float64([2.0**63])),
        ("int32", np.float16([3]), np.float16([np.nan])),
        ("bool", np.array([1], ">i4"), np.float32([0.5])),
    ],
)
def test_other_arrays_are_converted_only_if_that_is_exact(dtype, exact, inexact):
    model = typed(L.FlattenLayer(axis=0), dtype).compile("reference")
    assert_equal(model(exact), exact.tolist(), dtype)
    with pytest.raises(lb.LayerbookError, match=f"x0 must be {dtype}, got values"):
        model(inexact)


class Halve(lb.Layer):
    def lower(self, scope, x):
        assert x.dtype == scope.dtype
        return x / 2


A, B, MASK = np.int8([-7, 7]), np.uint8([2, 200]), np.array([True, False])


@pytest.mark.parametrize(
    ("layer", "arrays", "expected", "dtype"),
    [
        (L.SumLayer(), [A, B], [-5, 207], "int16"),
        (L.SumLayer(factors=[1, -2]), [B, B], [254, 56], "uint8"),
        (L.SumLayer(), [MASK, MASK], [2, 0], "int64"),
        (L.SumLayer(factors=[0.5]), [A], [-3.5, 3.5], "float32"),
        (L.SumLayer(alpha=2), [A], [-14, 14], "float32"),
        (L.SumLayer(), [np.int64([1]), np.float32([0.5])], [1.5], "float32"),
        (L.ProductLayer(mode="Quotient"), [A, B[:1]], [-3.5, 3.5], "float32"),
        (L.DivisionLayer(mode="Floor"), [A, B], [-4, 0], "int16"),
        (L.DivisionLayer(mode="Remainder"), [A, np.int8([2, -2])], [1, -1], "int8"),
        (L.DivisionLayer(), [np.float32([-7, 1]), np.float32([2, 0.1])], [-3, 9], "float32"),
        (L.BinaryLayer(mode="Less"), [A, B], [1, 1], "int16"),
        (L.SelectLayer(), [np.float32([0.5, 0]), np.int64([BIG]), A], [BIG, 7], "int64"),
        (L.SelectLayer(), [np.int64([256, 0]), B, B[::-1]], [2, 2], "uint8"),
        (L.ConcatLayer(axis=0), [MASK, A], [1, 0, -7, 7], "int8"),
        (L.CropLayer(axis=0, align="Start"), [A, np.float32([0])], [-7], "int8"),
        (L.LogicLayer(mode="Xor"), [MASK, A], [False, True], "bool"),
        (L.LogicLayer(mode="Not"), [MASK], [False, True], "bool"),
        (L.ReductionLayer(mode="Min", axis=0), [MASK], [False], "bool"),
        (L.ReductionLayer(mode="Avg", axis=0), [B], [101], "float32"),
        (Halve(precision="Double"), [A], [-3.5, 3.5], "float64"),
    ],
)
def test_which_type_a_layer_gives(layer, arrays, expected, dtype):
    assert_equal(run(layer, *arrays), expected, dtype)


@pytest.mark.parametrize("dtypes", [[], [None], ["float32"]])
def test_integers_are_floats_unless_the_signature_says_otherwise(dtypes):
    model = typed(L.SumLayer(factors=[2]), *dtypes).compile("reference")
    assert_equal(model(B), [4, 400], "float32")


def test_types_that_do_not_go_together_are_refused():
    with pytest.raises(lb.LayerbookError, match="SumLayer: no integer type holds both"):
        run(L.SumLayer(), A, np.uint64([1]))
    with pytest.raises(lb.LayerbookError, match="uint8 cannot be filled with -1"):
        run(L.PaddingLayer(padding=1, axis=0, value=-1), B)


def test_fit_leaves_integer_weights_alone():
    scale = L.ScaleLayer(weight=lb.Tensor(np.int64([2])))
    model = typed(L.PipelineNetwork(layers=[scale, L.BiasLayer(bias=[0.0])]), "int64")
    x = np.arange(8)[:, None]
    trained = lb.fit(model, x, 2.0 * x + 1, epochs=2, device="reference")
    assert trained.layers[0] == scale and trained.layers[1].bias.array[0] > 0
