"""Quantising ONNX files with ONNX Runtime's own tools."""

from types import SimpleNamespace

from layerbook import layers as L
from layerbook.layers.tree import Tree
from tests.helpers.onnx_files import onnxruntime


def quantize_statically(source, target, batches, layout, **options):
    """`layout` is QDQ or QOperator. Each batch is a dict of inputs, for the calibration."""
    from onnxruntime import quantization

    batches = iter(batches)
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    layout = quantization.QuantFormat[layout]
    quantization.quantize_static(source, target, reader, layout, **options)
    return target


def run_quantized(path, *inputs, optimised=False):
    """Optimised, ONNX Runtime fuses QDQ nodes into integer kernels, which round differently.

    A file that has integer products already needs the optimiser. Without it, their sums saturate
    at 16 bits on x86 processors that lack VNNI.
    """
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = (
        levels.ORT_ENABLE_ALL if optimised else levels.ORT_DISABLE_ALL
    )
    options.add_session_config_entry("session.x64quantprecision", "1")  # no saturation
    session = onnxruntime.InferenceSession(str(path), options)
    names = [each.name for each in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


def steps(network):
    """The kinds of its layers at any depth, and for quantisation the mode."""
    return [
        layer.mode if isinstance(layer, L.QuantizationLayer) else type(layer).__name__[:-5]
        for layer in Tree(network).layers.values()
        if not layer.is_container
    ]
