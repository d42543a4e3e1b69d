"""Each MindsEye class that is covered, and what it becomes. The reader adds the common fields."""

from collections.abc import Callable
from math import prod
from typing import TypeAlias

from layerbook import layers as L
from layerbook.serialization.mindseye import arithmetic, formulas, placing, windows
from layerbook.serialization.mindseye.composing import chain, flat, flattened
from layerbook.serialization.mindseye.formulas import function
from layerbook.serialization.mindseye.networks import network
from layerbook.serialization.mindseye.source import Source
from layerbook.serialization.shorthand import compact

Translation: TypeAlias = Callable[[Source], L.Layer]


def _scaled(translation: Translation) -> Translation:
    """For a class with `alpha`, which files from before it was added leave out."""
    return lambda s: translation(s).replace(alpha=s.number("alpha", 1.0))


def _inner(source: Source) -> L.Layer:
    return source.layer("inner", source.ranks)


def _zero_padding(source: Source) -> L.Layer:
    return L.PaddingLayer(padding=compact(source.pair("size")))


CUDNN: dict[str, Translation] = {
    "ActivationLayer": _scaled(lambda s: function(s.choice("mode", {0: "Sigmoid", 1: "ReLU"}))),
    "AvgReducerLayer": lambda s: arithmetic.image_reducer(s, "Avg"),
    "BandAvgReducerLayer": _scaled(lambda s: L.BandReducerLayer(mode="Avg")),
    "BandReducerLayer": _scaled(
        lambda s: L.BandReducerLayer(mode=s.choice("mode", windows.POOLING_MODES))
    ),
    "BinarySumLayer": arithmetic.binary_sum,
    "GateBiasLayer": lambda s: arithmetic.stretched(s, L.SumLayer()),
    "GramianLayer": _scaled(lambda s: chain(L.GramianLayer(), L.ReshapeLayer(shape=(0, -1, 1, 1)))),
    "ImgBandBiasLayer": lambda s: L.BiasLayer(bias=arithmetic.vector(s)),
    "ImgBandDynamicBiasLayer": lambda s: arithmetic.stretched(s, L.SumLayer()),
    "ImgBandSelectLayer": placing.band_range,
    "ImgConcatLayer": placing.concat,
    "ImgCropLayer": placing.crop,
    "ImgLinearSubnetLayer": placing.linear_subnet,
    "ImgMinSizeLayer": lambda s: L.PaddingLayer(size=compact([max(n, 1) for n in s.pair("size")])),
    "ImgModulusCropLayer": lambda s: placing.to_modulus(s, grows=False),
    "ImgModulusPaddingLayer": lambda s: placing.to_modulus(s, grows=True),
    "ImgPaddingLayer": placing.mirror_to_size,
    "ImgTileAssemblyLayer": placing.tile_assembly,
    "ImgTileCycleLayer": placing.tile_cycle,
    "ImgTileSelectLayer": placing.tile_select,
    "ImgTileSubnetLayer": placing.tile_subnet,
    "ImgZeroPaddingLayer": _zero_padding,
    "LRNLayer": lambda s: L.LocalResponseNormalizationLayer(
        window=s.whole("width", 1),
        scale=s.number("alpha"),
        exponent=s.number("beta"),
        offset=s.number("k"),
    ),
    "NProductLayer": lambda s: L.ProductLayer(),
    "PoolingLayer": _scaled(windows.pooling),
    "ProductLayer": arithmetic.product,
    "SoftmaxActivationLayer": arithmetic.softmax,
    "SpatialReflectionPadding": placing.mirror_by,
    "SquareActivationLayer": _scaled(lambda s: function("Square")),
    "SumInputsLayer": lambda s: L.SumLayer(),
    "SumReducerLayer": lambda s: arithmetic.image_reducer(s, "Sum"),
    "ValueLayer": lambda s: arithmetic.constant([s.tensor("value")]),
    "conv.ConvolutionLayer": windows.convolution,
    "conv.FullyConnectedLayer": lambda s: arithmetic.fully_connected(s, inputs_first=True),
    "conv.SimpleConvolutionLayer": windows.simple_convolution,
}

JAVA: dict[str, Translation] = {
    "AbsActivationLayer": lambda s: function("Abs"),
    "AssertDimensionsLayer": lambda s: flat(s, L.ReshapeLayer(shape=(0, prod(s.shape("dims"))))),
    "AvgMetaLayer": lambda s: arithmetic.over_batch(s, "Avg", "minBatchCount"),
    "AvgPoolingLayer": lambda s: windows.block_pooling(s, "Avg"),
    "AvgReducerLayer": lambda s: arithmetic.reducer(s, "Avg"),
    "BiasLayer": arithmetic.bias,
    "BiasMetaLayer": lambda s: arithmetic.with_first(flat(s, L.SumLayer()), axis=0),
    "BinaryEntropyActivationLayer": formulas.binary_entropy,
    "BoundedActivationLayer": formulas.bounded,
    "EntropyLayer": formulas.entropy,
    "EntropyLossLayer": arithmetic.entropy_loss,
    "FullyConnectedLayer": lambda s: arithmetic.fully_connected(s, inputs_first=False),
    "FullyConnectedReferenceLayer": lambda s: arithmetic.fully_connected(s, inputs_first=False),
    "GaussianActivationLayer": formulas.gaussian,
    "HyperbolicActivationLayer": formulas.hyperbolic,
    "ImgBandBiasLayer": lambda s: L.BiasLayer(bias=arithmetic.vector(s)),
    "ImgBandScaleLayer": lambda s: L.ScaleLayer(weight=arithmetic.vector(s)),
    "ImgBandSelectLayer": placing.band_list,
    "ImgConcatLayer": placing.concat,
    "ImgCropLayer": placing.java_crop,
    "ImgPixelGateLayer": lambda s: arithmetic.with_first(L.ProductLayer(), axis=1),
    "ImgPixelSoftmaxLayer": lambda s: L.SoftmaxLayer(),
    "ImgPixelSumLayer": lambda s: L.ReductionLayer(axis=1),
    "ImgReshapeLayer": placing.image_reshape,
    "ImgZeroPaddingLayer": _zero_padding,
    "L1NormalizationLayer": arithmetic.l1_normalization,
    "LinearActivationLayer": formulas.linear,
    "LogActivationLayer": formulas.log,
    "MaxImageBandLayer": lambda s: L.BandReducerLayer(mode="Max"),
    "MaxPoolingLayer": lambda s: windows.block_pooling(s, "Max"),
    "MeanSqLossLayer": arithmetic.mean_square_loss,
    "NthPowerActivationLayer": formulas.power,
    "ProductInputsLayer": lambda s: flat(s, L.ProductLayer()),
    "ProductLayer": lambda s: chain(
        flattened(s), L.ConcatLayer(), L.ReductionLayer(mode="Product")
    ),
    "ReLuActivationLayer": formulas.relu,
    "ReshapeLayer": lambda s: L.ReshapeLayer(shape=(0, *s.shape("outputDims"))),
    "ScaleMetaLayer": lambda s: arithmetic.with_first(flat(s, L.ProductLayer()), axis=0),
    "SigmoidActivationLayer": formulas.sigmoid,
    "SinewaveActivationLayer": formulas.sine,
    "SoftmaxActivationLayer": lambda s: flat(s, L.SoftmaxLayer()),  # SoftmaxLayer's earlier name
    "SoftmaxLayer": lambda s: flat(s, L.SoftmaxLayer()),
    "SqActivationLayer": lambda s: function("Square"),
    "SumInputsLayer": lambda s: flat(s, L.SumLayer()),
    "SumMetaLayer": lambda s: arithmetic.over_batch(s, "Sum", "minBatches"),
    "SumReducerLayer": lambda s: arithmetic.reducer(s, "Sum"),
    "TensorConcatLayer": lambda s: chain(flattened(s), L.ConcatLayer()),
}


def _in_precision(translation: Translation, stated: bool) -> Translation:
    """The `java` classes, and cuDNN's from before they had the field, work in float64."""

    def translate(source: Source) -> L.Layer:
        words = {"Double": "Double", "Float": "Float"}
        precision = source.choice("precision", words, "Double") if stated else "Double"
        return translation(source).replace(precision=precision)

    return translate


CLASSES: dict[str, Translation] = {
    **{f"layers.cudnn.{name}": _in_precision(t, stated=True) for name, t in CUDNN.items()},
    **{f"layers.java.{name}": _in_precision(t, stated=False) for name, t in JAVA.items()},
    "layers.ValueLayer": _in_precision(arithmetic.constants, stated=False),
    # These only hold other layers, each of which has its own precision.
    "layers.MonitoringWrapperLayer": _inner,
    "layers.java.VariableLayer": _inner,
    "layers.cudnn.MeanSqLossLayer": network,
    "layers.cudnn.ScaleLayer": network,
    "layers.java.NormalizationMetaLayer": network,
    "network.PipelineNetwork": network,
}
