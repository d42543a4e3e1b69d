"""Every layer: its fields, and how it lowers to ops."""

from typing import TYPE_CHECKING

from layerbook.errors import suggestion
from layerbook.layers import other_names
from layerbook.layers.activation import ActivationLayer, SoftmaxLayer
from layerbook.layers.arithmetic import (
    BiasLayer,
    BinaryLayer,
    ConstantLayer,
    DivisionLayer,
    ParameterLayer,
    ProductLayer,
    ReductionLayer,
    ScaleLayer,
    SelectLayer,
    SumLayer,
)
from layerbook.layers.attention import AttentionLayer, RotaryLayer
from layerbook.layers.base import Layer
from layerbook.layers.cudnn import (
    BandReducerLayer,
    ConvolutionLayer,
    PoolingLayer,
    TransposedConvolutionLayer,
)
from layerbook.layers.deformable import DeformableConvolutionLayer, RegionAlignLayer
from layerbook.layers.embedding import EmbeddingLayer
from layerbook.layers.fields import Shared, choices
from layerbook.layers.indexing import GatherLayer, ScatterLayer
from layerbook.layers.lengths import BroadcastLayer, LengthLayer, RangeLayer
from layerbook.layers.linear import FullyConnectedLayer, GramianLayer, MatMulLayer
from layerbook.layers.logic import (
    BitwiseLayer,
    CastLayer,
    ComparisonLayer,
    DetachLayer,
    LogicLayer,
    TriangleLayer,
)
from layerbook.layers.loss import LossLayer
from layerbook.layers.mindseye import (
    EachLayer,
    FilterBankLayer,
    FlatLayer,
    StraightThroughLayer,
    SwitchLayer,
)
from layerbook.layers.networks import DAGNetwork, PipelineNetwork, SharedLayer
from layerbook.layers.normalization import (
    BatchNormalizationLayer,
    GroupNormalizationLayer,
    InstanceNormalizationLayer,
    LayerNormalizationLayer,
    LocalResponseNormalizationLayer,
    RMSNormalizationLayer,
)
from layerbook.layers.ordering import ArgMaxLayer, CumulativeSumLayer, TopKLayer
from layerbook.layers.padding import CropLayer, PaddingLayer
from layerbook.layers.patches import FoldLayer
from layerbook.layers.pooling import (
    AdaptivePoolingLayer,
    DropoutLayer,
    FractionalMaxPoolingLayer,
    MeanPoolingLayer,
    StochasticPoolingLayer,
    UnpoolingLayer,
)
from layerbook.layers.pooling_indices import ArgMaxPoolingLayer, MaxUnpoolingLayer
from layerbook.layers.preprocessing import Audio, Preprocessing, Tokenizer
from layerbook.layers.quantization import QuantizationLayer
from layerbook.layers.recurrent import RecurrentLayer
from layerbook.layers.resizing import ResizeLayer
from layerbook.layers.sampling import AffineGridLayer, GridSampleLayer
from layerbook.layers.shaping import (
    ConcatLayer,
    ExpandLayer,
    FlattenLayer,
    PixelShuffleLayer,
    ReshapeLayer,
    SliceLayer,
    TransposeLayer,
)
from layerbook.layers.signature import Port, Signature

__all__ = [
    "ActivationLayer",
    "AdaptivePoolingLayer",
    "AffineGridLayer",
    "ArgMaxLayer",
    "ArgMaxPoolingLayer",
    "AttentionLayer",
    "Audio",
    "BandReducerLayer",
    "BatchNormalizationLayer",
    "BiasLayer",
    "BinaryLayer",
    "BitwiseLayer",
    "BroadcastLayer",
    "CastLayer",
    "ComparisonLayer",
    "ConcatLayer",
    "ConstantLayer",
    "ConvolutionLayer",
    "CropLayer",
    "CumulativeSumLayer",
    "DAGNetwork",
    "DeformableConvolutionLayer",
    "DetachLayer",
    "DivisionLayer",
    "DropoutLayer",
    "EachLayer",
    "EmbeddingLayer",
    "ExpandLayer",
    "FilterBankLayer",
    "FlatLayer",
    "FlattenLayer",
    "FoldLayer",
    "FractionalMaxPoolingLayer",
    "FullyConnectedLayer",
    "GatherLayer",
    "GramianLayer",
    "GridSampleLayer",
    "GroupNormalizationLayer",
    "InstanceNormalizationLayer",
    "Layer",
    "LayerNormalizationLayer",
    "LengthLayer",
    "LocalResponseNormalizationLayer",
    "LogicLayer",
    "LossLayer",
    "MatMulLayer",
    "MaxUnpoolingLayer",
    "MeanPoolingLayer",
    "PaddingLayer",
    "ParameterLayer",
    "PipelineNetwork",
    "PixelShuffleLayer",
    "PoolingLayer",
    "Port",
    "Preprocessing",
    "ProductLayer",
    "QuantizationLayer",
    "RMSNormalizationLayer",
    "RangeLayer",
    "RecurrentLayer",
    "ReductionLayer",
    "RegionAlignLayer",
    "ReshapeLayer",
    "ResizeLayer",
    "RotaryLayer",
    "ScaleLayer",
    "ScatterLayer",
    "SelectLayer",
    "Shared",
    "SharedLayer",
    "Signature",
    "SliceLayer",
    "SoftmaxLayer",
    "StochasticPoolingLayer",
    "StraightThroughLayer",
    "SumLayer",
    "SwitchLayer",
    "Tokenizer",
    "TopKLayer",
    "TransposeLayer",
    "TransposedConvolutionLayer",
    "TriangleLayer",
    "UnpoolingLayer",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        """Answers a misspelt class, or another library's, as a file's is answered."""
        if not name[:1].isupper():  # as when `from layerbook.layers import` looks for a module
            raise AttributeError(f"layerbook.layers has no {name}")
        ours = other_names.layer_for(name, choices(ActivationLayer, "mode"))
        hint = f"; here that is {ours}" if ours else suggestion(name, __all__)
        raise AttributeError(f"layerbook.layers has no {name}{hint}")
