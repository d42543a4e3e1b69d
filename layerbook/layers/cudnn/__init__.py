"""The layers that cuDNN has primitives for: pooling, band reducers and convolution."""

from layerbook.layers.cudnn.band_reducer import BandReducerLayer
from layerbook.layers.cudnn.convolution import ConvolutionLayer, TransposedConvolutionLayer
from layerbook.layers.cudnn.pooling import PoolingLayer

__all__ = ["BandReducerLayer", "ConvolutionLayer", "PoolingLayer", "TransposedConvolutionLayer"]
