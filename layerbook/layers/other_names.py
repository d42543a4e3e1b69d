"""What PyTorch and Keras call things, for messages only: a file has one name for each thing.

The nearest spelling is no guide to these. That of MaxPooling2D is MeanPoolingLayer, and that of
swish is HardSwish, both of which load and then compute something else.
"""

import re
from collections.abc import Collection

from layerbook.errors import suggestion

# Ours, then theirs as `_key` gives them.
_LAYERS = {
    "PipelineNetwork": "sequential",
    "DAGNetwork": "functional",
    "ConvolutionLayer": "conv",
    "ConvolutionLayer with groups": "depthwiseconv",
    "TransposedConvolutionLayer": "convtranspose",
    "FullyConnectedLayer": "linear dense fc",
    "PoolingLayer with mode Max": "maxpool maxpooling",
    "PoolingLayer with mode Avg": "avgpool avgpooling averagepool averagepooling",
    "PoolingLayer with mode Lp": "lppool",
    "BandReducerLayer with mode Max": "globalmaxpool globalmaxpooling",
    "BandReducerLayer with mode Avg": "globalavgpool globalaveragepool globalaveragepooling",
    "AdaptivePoolingLayer with mode Max": "adaptivemaxpool",
    "AdaptivePoolingLayer with mode Avg": "adaptiveavgpool",
    "UnpoolingLayer": "maxunpool",
    "AttentionLayer": "multiheadattention selfattention",
    "DeformableConvolutionLayer": "deformconv",
    "RegionAlignLayer": "roialign",
    "FoldLayer": "col2im",
    "DropoutLayer with mode Band": "spatialdropout",
    "BatchNormalizationLayer": "batchnorm",
    "LayerNormalizationLayer": "layernorm",
    "RMSNormalizationLayer": "rmsnorm",
    "GroupNormalizationLayer": "groupnorm",
    "InstanceNormalizationLayer": "instancenorm",
    "PixelShuffleLayer": "pixelunshuffle depthtospace spacetodepth",
    "LocalResponseNormalizationLayer": "localresponsenorm lrn",
    "SoftmaxLayer with mode Log": "logsoftmax",
    "ActivationLayer with mode SiLU": "swish",
    "RecurrentLayer with mode LSTM": "lstm",
    "RecurrentLayer with mode GRU": "gru",
    "RecurrentLayer with mode RNN": "rnn simplernn",
    "SumLayer": "add",
    "ProductLayer": "multiply",
    "TransposeLayer": "permute",
    "PaddingLayer": "zeropad zeropadding constantpad",
    "PaddingLayer with mode Reflect": "reflectionpad",
    "PaddingLayer with mode Edge": "replicationpad",
    "ResizeLayer": "upsample upsampling",
}
_FIELDS = {
    "bands": "outchannels channels filters",
    "window": "kernelsize kernel poolsize",
    "dilation": "dilationrate",
    "outputs": "outfeatures units embeddingdim outputdim",
    "entries": "numembeddings",
    "padding_index": "paddingidx",
    "groups": "numgroups",
    "factor": "upscalefactor downscalefactor blocksize",
    "units": "hiddensize",
    "direction": "bidirectional gobackwards",
    "returns": "returnsequences returnstate",
    "projection": "projsize",
    "gate_activation": "recurrentactivation",
    "ratio": "p",
    "ceil": "ceilmode",
    "count_padding": "countincludepad",
    "axis": "dim startdim",
    "slope": "negativeslope",
    "scale": "scalefactor",
    "precision": "dtype",
}
_WORDS = {
    "Avg": "mean average",
    "Double": "float64 fp64",
    "Float": "float32 fp32",
    "Half": "float16 fp16",
    "SiLU": "swish",
    "MeanSquare": "mse mseloss meansquarederror",
    "CrossEntropy": "categoricalcrossentropy sparsecategoricalcrossentropy crossentropyloss",
    "BinaryCrossEntropy": "bce bceloss bcewithlogitsloss binarycrossentropy",
}
_ACTIVATIONS = {"SiLU": "swish", "a SoftmaxLayer after this layer": "softmax logsoftmax"}
# Our field for what Keras, PyTorch or ONNX call alpha, by activation or by class.
ALPHA_ELSEWHERE = {
    "LeakyReLU": "slope",
    "PReLU": "weight",
    "ELU": "scale",
    "HardSigmoid": "slope",
    "LocalResponseNormalizationLayer": "scale",
}
_INPUT_SIZES = "inchannels", "infeatures", "numfeatures", "inputdim"


def layer_for(name: object, activations: Collection[str]) -> str | None:
    """Our class for one of theirs. They have a class for each activation, where we have a mode."""
    modes = (f"ActivationLayer with mode {m}" for m in activations if _key(m) == _key(name))
    return _ours(name, _LAYERS) or next(modes, None)


def activation_for(name: object) -> str | None:
    return _ours(name, _ACTIVATIONS)


def field_hint(name: str, fields: Collection[str]) -> str:
    """The end of a message about a field that is none of `fields`."""
    if _key(name) in _INPUT_SIZES and "input_shape" in fields:
        return "; leave it out, as it follows from the input"
    if _key(name) == "trainable" and "frozen" in fields:
        return "; here there is frozen, its opposite"
    return _hint(name, fields, _FIELDS)


def word_hint(word: object, words: Collection[str]) -> str:
    """The end of a message about a value that is none of `words`."""
    return _hint(word, words, _WORDS)


def _hint(name: object, choices: Collection[str], table: dict[str, str]) -> str:
    ours = _ours(name, table)
    return f"; did you mean {ours}?" if ours in choices else suggestion(name, choices)


def _ours(name: object, table: dict[str, str]) -> str | None:
    key = _key(name)
    return next((ours for ours, theirs in table.items() if key in theirs.split()), None)


def _key(name: object) -> str:
    """The same for Conv2d, nn.Conv1D and ConvLayer."""
    return re.sub(r"^.*\.|_|[12]d|layer$", "", str(name)[:100].lower())
