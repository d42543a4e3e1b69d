"""Each rule at many sizes and field values, against the same rule written out in NumPy."""

from functools import partial
from itertools import product

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import layerbook as lb
from tests.helpers.mindseye_files import cudnn, dense, in_a_row, java, layer, network, read, xy

ALIGNMENTS = "Left", "Right", "Center"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def saved(document):
    """The model as it is after a trip through our JSON, ready to run."""
    return lb.from_json(read(document).to_json()).compile("reference")


def agree(document, rule, *calls):
    """Compares each call for which the rule gives an output, and says how many those were."""
    run, compared = saved(document), 0
    for inputs in calls:
        inputs = inputs if isinstance(inputs, tuple) else (inputs,)
        with np.errstate(all="ignore"):
            expected = rule(*inputs)
        if expected is not None and expected.size:
            shapes = f"{document}, {[x.shape for x in inputs]}"
            np.testing.assert_allclose(
                run(*inputs), expected, 1e-11, 1e-12, err_msg=shapes, strict=True
            )
            compared += 1
    return compared


def images(rng, count=6, bands=2, most=13):
    return [rng.normal(size=(2, bands, *rng.integers(1, most, 2))) for _ in range(count)]


def place(x, sizes, aligns=("Center", "Center"), up=False, fill=0.0, mirror=False):
    """out[i] = in[i - offset], on each axis."""
    for axis, m, align in zip((2, 3), sizes, aligns):
        n = x.shape[axis]
        centre = -((n - m) // 2) if up else (m - n) // 2
        i = np.arange(m) - {"Left": 0, "Right": m - n, "Center": centre}[align]
        if mirror:
            i = np.where(i < 0, -1 - i, np.where(i >= n, 2 * n - 1 - i, i))
        beyond = np.full_like(x, fill, shape=(*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        x = np.concatenate([x, beyond], axis).take(np.where((i >= 0) & (i < n), i, n), axis)
    return x


def grown(x, each_side, fill=0.0):
    if x is None or min(sizes := x.shape[2:] + 2 * np.array(each_side)) < 1:
        return None
    return place(x, sizes, fill=fill)


def windows(x, window, stride):
    if x is None or (x.shape[2:] < np.array(window)).any():
        return None
    return sliding_window_view(x, tuple(window), (2, 3))[:, :, :: stride[0], :: stride[1]]


def pooled(mode, w, s, p, alpha, x):
    n = np.array(x.shape[2:])
    c = (np.ceil(n / s).astype(int) - 1) * s + w - n
    if (c > 0).any():
        x = place(x, n + c, mirror=True)
    cells = windows(grown(x, np.maximum(0, p - np.trunc((c + 1) / 2).astype(int)), np.nan), w, s)
    if cells is None or np.isnan(cells).all((4, 5)).any():
        return None
    return alpha * (np.nanmean if mode else np.nanmax)(cells, (4, 5))


def test_pooling(rng):
    square = [np.repeat([rule], 2, 0).T for rule in product(range(1, 6), range(1, 5), range(3))]
    uneven = [rng.integers([[1], [1], [0]], [[6], [6], [3]], (3, 2)) for _ in range(60)]
    compared = 0
    for (w, s, p), mode in product(square + uneven, (0, 2)):
        fields = xy(window=w, stride=s, padding=p)
        document = cudnn("PoolingLayer", mode=mode, alpha=-1.5, **fields)
        compared += agree(document, partial(pooled, mode, w, s, p, -1.5), *images(rng))
    assert compared > 1000


def simply_convolved(kernels, s, p, x):
    if x is None:
        return None
    n, k = np.array(x.shape[2:]), np.array(kernels.shape[2:])
    c = (k - n) % s
    z = grown(place(x, n + np.where(c >= k, c - k, c)), np.maximum(0, p - (c + 1) // 2))
    cells = windows(z, k, s)
    return (
        None if cells is None else np.einsum("nbijuv,obuv->noij", cells, kernels[..., ::-1, ::-1])
    )


def convolved(kernels, s, p, x):
    k = np.array(kernels.shape[2:])
    q = (k - 1) // 2
    y = simply_convolved(kernels, s, k // 2, grown(grown(x, p), q))
    return grown(grown(y, -q), np.minimum(p, 0))


def convolution_rules(rng, paddings):
    square = [np.repeat([r], 2, 0).T for r in product(range(1, 6), range(1, 5), paddings)]
    bounds = [[1], [1], [paddings[0]]], [[6], [6], [paddings[-1] + 1]]
    return square + [rng.integers(*bounds, (3, 2)) for _ in range(40)]


def test_simple_convolution_takes_its_band_counts_from_the_input(rng):
    compared = 0
    for k, s, p in convolution_rules(rng, range(4)):
        filters = rng.normal(size=(6, *k))
        document = cudnn("conv.SimpleConvolutionLayer", filter=filters, **xy(stride=s, padding=p))

        def rule(x, filters=filters, k=k, s=s, p=p):
            return simply_convolved(filters.reshape(-1, x.shape[1], *k), s, p, x)

        compared += agree(document, rule, *images(rng, 4, 2), *images(rng, 3, 3))
    assert compared > 600


def test_convolution(rng):
    compared = 0
    for k, s, p in convolution_rules(rng, range(-1, 2)):
        filters = rng.normal(size=(6, *k))
        fields = {"inputBands": 2, "outputBands": 3, **xy(stride=s, padding=p)}
        rule = partial(convolved, filters.reshape(2, 3, *k).swapaxes(0, 1), s, p)
        document = cudnn("conv.ConvolutionLayer", filter=filters, **fields)
        compared += agree(document, rule, *images(rng, most=24))
    assert compared > 300


@pytest.mark.parametrize(
    ("aligns", "up"), list(product(product(ALIGNMENTS, repeat=2), (False, True)))
)
def test_placing_in_a_new_size(rng, aligns, up):
    size, growth = rng.integers(1, 12, 2), rng.integers(-2, 9, 2)
    fields = {"verticalAlign": aligns[0], "horizontalAlign": aligns[1], "roundUp": up}
    placed, xs = partial(place, sizes=size, aligns=aligns, up=up), images(rng, 8)
    crop = cudnn("ImgCropLayer", baseValue=0.5, **fields, **xy(size=size))
    assert agree(crop, partial(placed, fill=0.5), *xs)
    assert agree(
        cudnn("ImgPaddingLayer", **fields, **xy(size=size)), partial(placed, mirror=True), *xs
    )
    assert agree(
        cudnn("SpatialReflectionPadding", **fields, **xy(size=growth)),
        lambda x: place(x, np.maximum(x.shape[2:] + growth, 0), aligns, mirror=True),
        *xs,
    )


def at_modulus(size, offset, up, crops, x):
    n, step = np.array(x.shape[2:]), abs(size)
    p = (offset - n) % step
    p = np.where((size < 0) & (n + p > step), p - step, p)
    p = np.where(crops & (p > 0), p - step, p)
    return place(x, np.maximum(n + p, 0), up=up)


@pytest.mark.parametrize(("crops", "up"), list(product((False, True), repeat=2)))
def test_modulus_layers(rng, crops, up):
    kind, compared = "ImgModulusCropLayer" if crops else "ImgModulusPaddingLayer", 0
    rules = [([m, m], [r, r]) for m in (-4, -1, 1, 3) for r in (0, 2)]
    rules += [(rng.choice([-5, -2, 2, 5], 2), rng.integers(-6, 7, 2)) for _ in range(12)]
    for size, offset in rules:
        document = cudnn(kind, roundUp=up, **xy(size=size, offset=offset))
        rule = partial(at_modulus, np.array(size), np.array(offset), up, crops)
        compared += agree(document, rule, *images(rng, 8))
    assert compared > 100


def java_cropped(x):
    for axis, m in (2, 5), (3, 6):
        sizes = [m if a == axis else x.shape[a] for a in (2, 3)]
        x = place(x, sizes, up=m < x.shape[axis])
    return x


def rolled(x):
    return np.roll(x, (-(x.shape[2] // 2), -(x.shape[3] // 2)), (2, 3))


def gramian(x):
    return np.einsum("nahw,nbhw->nab", x, x).reshape(len(x), -1, 1, 1) / x[0, 0].size * 3


def normalized(x):
    sums = [(x[:, max(c - 1, 0) : c + 3] ** 2).sum(1) for c in range(x.shape[1])]
    return x / (2 + 0.3 / 4 * np.stack(sums, 1)) ** 0.6


IMAGE_RULES = [
    (java("ImgCropLayer", sizeY=5, sizeX=6), java_cropped),
    (
        cudnn("ImgMinSizeLayer", sizeY=5, sizeX=8),
        lambda x: place(x, np.maximum(x.shape[2:], (5, 8))),
    ),
    (cudnn("ImgZeroPaddingLayer", sizeY=-1, sizeX=2), lambda x: grown(x, (-1, 2))),
    (cudnn("ImgTileCycleLayer"), rolled),
    (cudnn("GramianLayer", alpha=3.0), gramian),
    (cudnn("LRNLayer", width=4, alpha=0.3, beta=0.6, k=2.0), normalized),
    (cudnn("BandReducerLayer", mode=0, alpha=-2.0), lambda x: -2 * x.max((2, 3), keepdims=True)),
    (java("ImgBandSelectLayer", bands=[1, 2, 2, 0, 3]), lambda x: x[:, [1, 2, 2, 0, 3]]),
    (
        cudnn("ImgTileSelectLayer", **xy(size=(2, 3), position=(1, 0))),
        lambda x: x[:, :, 1:3, :3] if min(x.shape[2:]) > 2 else None,
    ),
]


@pytest.mark.parametrize(("document", "rule"), IMAGE_RULES, ids=[d["name"] for d, _ in IMAGE_RULES])
def test_image_layers(rng, document, rule):
    assert agree(document, rule, *images(rng, 12, bands=5)) > 5


def in_blocks(kind, window, x):
    for axis, k in enumerate(window, 1):
        n = x.shape[axis]
        if n < k:
            return None
        starts = np.minimum(np.arange(0, n, k), n - k) if kind == "Max" else np.arange(n // k) * k
        blocks = x.take(starts[:, None] + np.arange(k), axis)
        x = blocks.max(axis + 1) if kind == "Max" else blocks.mean(axis + 1)
    return x


@pytest.mark.parametrize("kind", ["Max", "Avg"])
@pytest.mark.parametrize("window", [(1, 2, 3), (2, 1, 3), (3, 2, 2), (1, 1, 1), (3,), (2, 3)])
def test_java_pooling(rng, kind, window):
    xs = [rng.normal(size=(2, *rng.integers(2, 10, len(window)))) for _ in range(12)]
    document = java(f"{kind}PoolingLayer", heapCopy=list(window[::-1]))
    assert agree(document, partial(in_blocks, kind, window), *xs) > 5


@pytest.mark.parametrize("k", [1, 2, 3])
def test_image_reshape(rng, k):
    condense, expand = (
        saved(java("ImgReshapeLayer", expandPlasma=flag, **xy(kernelSize=(k, k))))
        for flag in (False, True)
    )
    for bands, rows, columns in (1, 1, 1), (2, 3, 1), (3, 2, 4):
        x = rng.normal(size=(2, bands, rows * k, columns * k))
        y = condense(x)
        for c, u, v in product(range(bands), range(k), range(k)):
            np.testing.assert_array_equal(y[:, c * k * k + u * k + v], x[:, c, v::k, u::k])
        np.testing.assert_array_equal(expand(y), x)


def finite(y):
    return np.where(np.isfinite(y), y, 0)


def hyperbola(x):
    a, g = np.where(x >= 0, 1.5, 0.5), np.where(x >= 0, 1, 0)
    return g * (np.sqrt((a * x) ** 2 + 1) - a) / a


FORMULAS = [
    (java("ReLuActivationLayer", weights=[-2.0]), lambda x: np.maximum(0, -2 * x)),
    (java("LinearActivationLayer", weights=[1e10, 0.5]), lambda x: finite(1e10 * x + 0.5)),
    (java("SigmoidActivationLayer", balanced=False), lambda x: 1 / (1 + np.exp(-x.clip(-20, 20)))),
    (java("SinewaveActivationLayer", balanced=True), np.sin),
    (java("LogActivationLayer"), lambda x: np.where(x == 0, 0, np.log(abs(x)))),
    (java("EntropyLayer"), lambda x: np.where(x == 0, 0, -x * np.log(abs(x)))),
    (java("BoundedActivationLayer", maxValue=np.inf), lambda x: x),
    (
        java("GaussianActivationLayer", mean=1.0, stddev=2.0),
        lambda x: np.exp(np.maximum(-20, -((x - 1) ** 2) / 8)) / (2 * np.sqrt(2 * np.pi)),
    ),
    (java("HyperbolicActivationLayer", weights=[1.5, 0.5], negativeMode=0), hyperbola),
    *(
        (java("NthPowerActivationLayer", power=p), lambda x, p=p: finite(x**p) * (abs(x) >= 1e-20))
        for p in (-2.0, -1.0, -0.5, 0.5, 1.0, 1.7, 3.0)
    ),
    *((java("NthPowerActivationLayer", power=p), lambda x, p=p: x**p) for p in (0.0, 2.0)),
]


@pytest.mark.parametrize(("document", "rule"), FORMULAS, ids=[d["name"] for d, _ in FORMULAS])
def test_formulas_at_their_edges(rng, document, rule):
    edges = np.array([[0, 1e-25, -1e-25, 1e-20, 1, -1, 25, -25, 1e300, np.inf, np.nan]])
    assert agree(document, rule, edges, rng.normal(size=(2, 3, 4)))


@pytest.mark.parametrize(
    "document",
    [java("NthPowerActivationLayer", power=-0.5), java("LogActivationLayer"), java("EntropyLayer")],
)
def test_a_value_set_to_zero_has_no_gradient(document):
    _, backward = saved(document).vjp(np.zeros((1, 1)))
    assert backward(np.ones((1, 1))).inputs[0].tolist() == [[0]]


def test_a_straight_through_clip_passes_every_gradient():
    clip = lb.layers.StraightThroughLayer(layer=lb.layers.ActivationLayer(mode="HardTanh"))
    y, backward = clip.compile("reference").vjp(np.array([-np.inf, 0.5, 1e30]))
    assert y.tolist() == [-1, 0.5, 1]
    assert backward(np.array([1.0, 2.0, 3.0])).inputs[0].tolist() == [1, 2, 3]


def flat(x):
    return x.reshape(len(x), -1)


def column(reduce, *xs):
    return sum(reduce(flat(x), 1, keepdims=True) for x in xs)


def softmax(x):
    return np.exp(x) / np.exp(flat(x)).sum(1).reshape(-1, *[1] * (x.ndim - 1))


BIAS = np.arange(12.0)
SAMPLES = [[(3, 12)], [(3, 4, 3)], [(3, 3, 2, 2)]]
MIXED = [[(3, 2, 6)], [(3, 5), (3, 2, 2, 2)], [(2, 3), (2, 1), (2, 2, 2)]]
PAIRS = [[(3, 2, 6), (3, 12)], [(3, 12), (3, 12)]]
STRETCHED = [*PAIRS, [(3, 3, 2, 2), (3, 1)], [(3, 3, 2, 2), (1, 4, 3)]]
BY_POSITION = [
    (java("BiasLayer", bias=BIAS.reshape(2, 6)), lambda x: x + BIAS.reshape(x.shape[1:]), SAMPLES),
    (java("BiasLayer", bias=[[[2.0]]]), lambda x: x + 2, SAMPLES),
    (java("SoftmaxLayer"), softmax, SAMPLES),
    (cudnn("SoftmaxActivationLayer", mode="INSTANCE", algorithm="FAST"), softmax, SAMPLES),
    (java("AssertDimensionsLayer", dims=[6, 2]), lambda x: x, SAMPLES),
    (
        java("L1NormalizationLayer"),
        lambda x: (flat(x) / column(np.sum, x)).reshape(x.shape),
        SAMPLES,
    ),
    (java("SumReducerLayer"), partial(column, np.sum), MIXED),
    (java("AvgReducerLayer"), partial(column, np.mean), MIXED),
    (java("TensorConcatLayer"), lambda *xs: np.hstack([*map(flat, xs)]), MIXED),
    (java("ProductLayer"), lambda *xs: column(np.prod, np.hstack([*map(flat, xs)])), MIXED),
    (java("SumInputsLayer"), lambda a, b: (flat(a) + flat(b)).reshape(a.shape), STRETCHED),
    (java("ProductInputsLayer"), lambda a, b: (flat(a) * flat(b)).reshape(a.shape), STRETCHED),
    (java("ProductInputsLayer"), lambda a, b: a.item() * b, [[(1, 1), (3, 2, 2)]]),
    (java("BiasMetaLayer"), lambda a, b: a + b[0].reshape(a.shape[1:]), PAIRS),
    (java("MeanSqLossLayer"), lambda a, b: column(np.mean, (flat(a) - b) ** 2), PAIRS),
    (
        java("EntropyLossLayer"),
        lambda a, b: column(np.sum, -np.log(flat(a).clip(1e-12, 1)) * b * (b > 0)),
        [*PAIRS, [(3, 1), (3, 1)]],
    ),
    (
        cudnn("BinarySumLayer", leftFactor=2.0, rightFactor=-1.0),
        lambda a, b: (2 * a - b).reshape(3, 1, -1, 4),
        [[(3, 4), (3, 4)], [(3, 2, 4), (3, 2, 4)]],
    ),
    (
        cudnn("BinarySumLayer", leftFactor=1.0, rightFactor=1.0),
        lambda *xs: sum(xs),
        [[(2, 2, 3, 4)] * n for n in (1, 3)],
    ),
    (
        cudnn("ProductLayer", bypassOnError=False),
        lambda a, b: a * b.reshape(3, 1, 1, -1),
        [[(3, 3, 3, 3), b] for b in ((3, 1), (3, 3), (3, 1, 1, 3))],
    ),
    (
        cudnn("ProductLayer", bypassOnError=True),
        lambda a, b: a * b if b.shape[2:] == (1, 1) else a,
        [[(2, 3, 4, 1), b] for b in ((1, 3, 1, 1), (2, 3, 5, 1), (2, 3, 4, 2))],
    ),
    (
        java("AvgMetaLayer", minBatchCount=2, lastResult=[7.0, 8.0]),
        lambda x: x.mean(0, keepdims=True) if len(x) > 2 else np.array([[7.0, 8.0]]),
        [[(n, 2)] for n in (1, 2, 3)],
    ),
]


@pytest.mark.parametrize(
    ("document", "rule", "calls"), BY_POSITION, ids=[d["name"] for d, *_ in BY_POSITION]
)
def test_rules_for_any_rank_and_number_of_inputs(rng, document, rule, calls):
    for shapes in calls:
        inputs = tuple(rng.normal(size=shape) for shape in shapes)
        assert agree(document, rule, inputs)
        # Inside a network, layers whose ranks are known get shorter translations.
        settled = [(java("ReshapeLayer", outputDims=[*s[:0:-1]]), i) for i, s in enumerate(shapes)]
        count = len(shapes)
        assert agree(network(count, *settled, (document, *range(count, 2 * count))), rule, inputs)


def test_a_sum_of_zero_is_not_divided_by():
    x = np.array([[1.0, -1.0], [1.0, 3.0]])
    assert saved(java("L1NormalizationLayer"))(x).tolist() == [[1, -1], [0.25, 0.75]]


def test_a_shared_layer_suits_each_of_its_uses(rng):
    shared = java("SoftmaxLayer")
    document = in_a_row(dense(np.eye(4)), shared, java("ReshapeLayer", outputDims=[2, 2]), shared)
    assert agree(document, lambda x: softmax(softmax(x)).reshape(3, 2, 2), rng.normal(size=(3, 4)))


def test_constants_have_a_sample_for_each_tensor():
    run = saved(layer("layers.ValueLayer", values=[[1.0, 2.0], [3.0, 4.0]]))
    assert run().tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    "document",
    [
        cudnn("ImgTileSelectLayer", **xy(size=(2, 2), position=(3, 0))),
        cudnn("ImgTileSubnetLayer", inner=java("SqActivationLayer"), width=4, height=4),
        cudnn("ImgCropLayer", sizeY=2, sizeX=2),  # an old file, and an odd change of width
        java("ImgBandSelectLayer", bands=[0, 3]),
        java("AssertDimensionsLayer", dims=[7]),
        java("BiasLayer", bias=[1.0] * 5),
    ],
    ids=lambda document: document["name"],
)
def test_an_input_outside_the_rule_is_refused(document):
    with pytest.raises(lb.ShapeError):
        saved(document)(np.zeros((1, 3, 4, 5)))
