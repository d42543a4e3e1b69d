import numpy as np

from layerbook import layers as L
from layerbook.layers.fields import choices
from tests.cases import functions
from tests.cases.case import Case, Fixed

IMAGES, ROWS = (2, 4, 6, 5), (3, 21)
NEED_POSITIVE = "Sqrt", "Log", "Reciprocal", "Power"
FIELDS = {
    "ClippedReLU": {"cap": 1.5},
    "Clip": {"floor": -1.0, "cap": float("inf")},
    "Power": {"exponent": -1.3},
    "Linear": {"slope": 2.0, "offset": -1.0},
    "ELU": {"scale": 0.7},
}


def conv(bands, window, **fields):
    return L.ConvolutionLayer(bands=bands, window=window, **fields)


def transposed(bands, window, **fields):
    return L.TransposedConvolutionLayer(bands=bands, window=window, **fields)


def yes_no_loss(activation):
    layers = [
        L.FullyConnectedLayer(name="head", outputs=3, activation=activation),
        L.LossLayer(name="loss", mode="ProbabilityBinaryCrossEntropy"),
    ]
    links = {"head": ["x"], "loss": ["head", "target"]}
    return L.DAGNetwork(inputs=["x", "target"], layers=layers, links=links)


RESIDUAL = L.DAGNetwork(
    layers=[
        conv(4, 3, padding=1, bias=False),
        L.BatchNormalizationLayer(name="norm"),
        L.SumLayer(name="add"),
        L.ActivationLayer(),
    ],
    links={"add": ["norm", "input"]},
)
CLASSIFIER = L.PipelineNetwork(
    layers=[
        conv(4, 3, activation="ReLU"),
        RESIDUAL,
        L.PoolingLayer(window=3, stride=2, padding=1),
        L.BandReducerLayer(mode="Avg"),
        L.FlattenLayer(),
        L.FullyConnectedLayer(outputs=3),
        L.SoftmaxLayer(),
    ]
)
SIAMESE = L.DAGNetwork(
    inputs=["left", "right"],
    layers=[
        L.FullyConnectedLayer(name="encode", outputs=21, activation="Tanh"),
        L.SharedLayer(name="again", layer="encode"),
        L.FullyConnectedLayer(name="tied", outputs=21, weight=L.Shared("encode.weight")),
        L.ProductLayer(name="both"),
    ],
    links={"encode": ["left"], "again": ["right"], "both": ["encode", "tied"]},
    outputs=["both", "again"],
)


def scaled_by(source):
    """Rows of a length T, times the output of a layer that takes no input."""
    return L.DAGNetwork(
        signature=L.Signature(inputs=[L.Port(name="x", shape=(None, "T"))]),
        layers=[source.replace(name="source"), L.ProductLayer(name="product")],
        links={"product": ["x", "source"]},
    )


CASES = [
    *(
        Case(
            L.ActivationLayer(mode=mode, **FIELDS.get(mode, {})),
            ROWS,
            positive=mode in NEED_POSITIVE,
        )
        for mode in choices(L.ActivationLayer, "mode")
        if mode not in functions.MODES
    ),
    Case(L.SoftmaxLayer(), ROWS),
    Case(L.SoftmaxLayer(mode="Log", axis=(1, 3)), IMAGES),
    Case(conv(5, 3, padding=1), IMAGES),
    Case(conv(70, 1, activation="ReLU"), IMAGES),
    Case(conv(33, 3, padding=1, activation="ReLU"), (2, 20, 13, 14)),
    Case(conv(6, (3, 2), stride=(2, 1), padding=[[2, 0], [0, 1]], groups=2, bias=False), IMAGES),
    Case(conv(3, 2, mode="Convolution", dilation=2, padding="SameUpper"), IMAGES),
    Case(conv(4, 3, groups=4, stride=2, padding=1, activation="SiLU"), IMAGES),
    Case(conv(8, 3, groups=4, activation="PReLU"), IMAGES),
    Case(conv(3, 4, stride=3, activation=L.ActivationLayer(mode="LeakyReLU")), (2, 2, 17)),
    Case(transposed(3, 3, stride=2, padding=1, output_padding=1, activation="ReLU"), IMAGES),
    Case(transposed(6, (2, 3), mode="Convolution", stride=(3, 1), dilation=2, groups=2), IMAGES),
    Case(transposed(2, 4, stride=2, padding="SameUpper"), (2, 3, 9)),
    Case(L.FullyConnectedLayer(outputs=7, activation="Mish"), IMAGES),
    Case(L.FullyConnectedLayer(mode="LastAxis", outputs=18, bias=False), IMAGES),
    Case(L.MatMulLayer(), (2, 3, 4, 5), (2, 1, 5, 19)),
    Case(L.GramianLayer(), IMAGES),
    Case(L.GramianLayer(mode="Sum"), (2, 3, 8)),
    Case(L.BatchNormalizationLayer(), IMAGES),
    Case(L.BatchNormalizationLayer(), IMAGES, training=True),
    Case(L.BatchNormalizationLayer(), (5, 3), training=True),
    Case(L.LayerNormalizationLayer(), ROWS),
    Case(L.LayerNormalizationLayer(axis=1, bias=False), IMAGES),
    Case(L.LocalResponseNormalizationLayer(window=2, scale=0.3), IMAGES),
    Case(L.SumLayer(), IMAGES, (2, 4, 1, 1), IMAGES),
    Case(L.SumLayer(mode="Avg", factors=(1, -2)), (3, 1), ROWS),
    Case(L.ProductLayer(), IMAGES, (2, 1, 6, 1)),
    Case(L.ProductLayer(mode="Quotient"), ROWS, ROWS, positive=True),
    *(
        Case(L.BinaryLayer(mode=mode), ROWS, ROWS, positive=mode == "Power")
        for mode in choices(L.BinaryLayer, "mode")
        if mode not in functions.MODES
    ),
    Case(L.SelectLayer(), Fixed([[1], [0], [2]]), ROWS, ROWS),
    *(
        Case(kind(mode=mode), IMAGES)
        for kind in (L.BiasLayer, L.ScaleLayer)
        for mode in ("Band", "Element")
    ),
    Case(L.ConstantLayer(value=np.float32([[0.1, 2.0]])), mixes_samples=True),
    Case(
        L.DAGNetwork(
            layers=[L.ParameterLayer(name="token", shape=(1, 4)), L.ProductLayer()],
            links={"1": ["input", "token"]},
        ),
        (3, 4),
    ),
    Case(
        L.FullyConnectedLayer(outputs=3, transposed=True, weight_keys={"weight": "kernel"}), (2, 5)
    ),
    Case(L.ReductionLayer(), IMAGES),
    Case(L.ReductionLayer(mode="Avg", axis=(0, 2)), IMAGES, mixes_samples=True),
    Case(L.ReductionLayer(mode="Max", axis=(1, 3), keep_axes=False), IMAGES),
    Case(L.ReductionLayer(mode="Min", axis=2), IMAGES),
    Case(L.ReductionLayer(mode="Product", axis=-1), IMAGES),
    Case(L.LossLayer(), IMAGES, IMAGES),
    Case(L.LossLayer(mode="CrossEntropy"), ROWS, Fixed([20, 0, 3])),
    Case(L.LossLayer(mode="CrossEntropy"), IMAGES, IMAGES, positive=True),
    Case(L.LossLayer(mode="ProbabilityCrossEntropy"), ROWS, ROWS, positive=True),
    Case(L.LossLayer(mode="BinaryCrossEntropy"), (3, 1), Fixed([1, 0, 1])),
    Case(L.LossLayer(mode="BinaryCrossEntropy"), ROWS, Fixed([20, 0, 3])),
    *(
        Case(yes_no_loss(activation), IMAGES, Fixed([[1, 0, 1], [0, 0, 1]]))
        for activation in ("Sigmoid", L.ActivationLayer(mode="HardSigmoid", slope=0.02))
    ),
    Case(L.ConcatLayer(), IMAGES, (2, 1, 6, 5)),
    Case(L.ConcatLayer(axis=0), ROWS, (1, 21), mixes_samples=True),
    Case(L.SliceLayer(start=1, stop=-1), IMAGES),
    Case(L.SliceLayer(axis=-1, start=-2, step=-3), ROWS),
    Case(L.FlattenLayer(), IMAGES),
    Case(L.GatherLayer(axis=2), (2, 3, 4, 5), Fixed([[3, 0, -1], [1, 1, 2]]), mixes_samples=True),
    Case(L.BroadcastLayer(shape=(4, 1)), (2, 1, 5)),
    Case(L.BroadcastLayer(), (2, 1, 1, 5), IMAGES),
    Case(scaled_by(L.LengthLayer(value="2*T + 1")), ROWS),
    Case(scaled_by(L.LengthLayer(value=("T", 3))), (3, 2)),
    Case(scaled_by(L.RangeLayer(start="2*T", stop=0, step=-2)), ROWS),
    Case(L.ReshapeLayer(shape=(0, -1, 3)), IMAGES),
    Case(L.TransposeLayer(axes=(0, 2, 3, 1)), IMAGES),
    Case(L.TransposeLayer(axes=(1, 0)), ROWS, mixes_samples=True),
    Case(CLASSIFIER, (3, 2, 8, 9)),
    Case(CLASSIFIER, (3, 2, 8, 9), training=True),
    Case(SIAMESE, ROWS, ROWS),
]
