"""The other engines, in true float32 unless asked otherwise, as functions on NumPy arrays.

A peer may give a view of a buffer that its next call overwrites, which spares it work that we do.
Each is imported where it is used, so that a process holds only the one that it times.
"""

import json
from functools import cache, partial

import numpy as np
from harness import THREADS

from layerbook.models import files

CONVOLUTIONAL = (
    "vgg16",
    "resnet18",
    "resnet50",
    "mobilenetv2",
    "efficientnet-b0",
    "mobilenetv3-small",
)


def onnx_runtime(model, x, threads=THREADS, blocked=True, bound=False):
    """`blocked` allows its band-blocked layout; `bound` has it write into one output array."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if not blocked:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    name, outputs = session.get_inputs()[0].name, [session.get_outputs()[0].name]
    if not bound:
        return lambda: session.run(outputs, {name: x})[0]
    binding, (y,) = session.io_binding(), session.run(outputs, {name: x})
    binding.bind_output(outputs[0], "cpu", 0, y.dtype, y.shape, y.ctypes.data)

    def run():
        binding.bind_cpu_input(name, x)
        session.run_with_iobinding(binding)
        return y

    return run


def onnx_runtime_function(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs)))[0]


def open_vino_function(model, precision="f32", shape=None, threads=THREADS):
    """With no precision, it works in the type that it prefers on this processor."""
    import openvino

    core = openvino.Core()
    model = core.read_model(model)
    if shape:
        model.reshape(shape)
    settings = {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    compiled = core.compile_model(model, "CPU", settings | {"INFERENCE_NUM_THREADS": threads})
    request = compiled.create_infer_request()
    return lambda *inputs: request.infer(
        [openvino.Tensor(x, shared_memory=True) for x in inputs], share_outputs=True
    )[0]


def open_vino(model, x, threads=THREADS):
    return partial(open_vino_function(model, "f32", x.shape, threads), x)


def quantize_with_nncf(source, target, batches):
    import nncf
    import openvino

    nncf.disable_logging()
    model = openvino.Core().read_model(source)
    small = nncf.quantize(model, nncf.Dataset(batches), subset_size=len(batches))
    openvino.save_model(small, target, compress_to_fp16=False)


def quantize_static(source, target, batches):
    import onnx
    from onnxruntime import quantization

    names = [each.name for each in onnx.load(source).graph.input]
    feeds = (dict(zip(names, inputs)) for inputs in batches)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    unsigned = quantization.QuantType.QUInt8  # which is its faster choice on x86
    quantization.quantize_static(
        source, target, Reader(), per_channel=True, activation_type=unsigned
    )


@cache
def _ncnn_memory():
    """With a pool of its caller's, ncnn does not copy its result. It must outlive the results."""
    import ncnn

    return ncnn.PoolAllocator()


def ncnn(description, weights=None, threads=THREADS, packed=True):
    """From one sample to its result. `packed` allows its band-blocked layout."""
    import ncnn

    net = ncnn.Net()
    options = net.opt
    options.num_threads, options.use_packing_layout = threads, packed
    options.use_fp16_storage = options.use_fp16_packed = options.use_fp16_arithmetic = False
    options.use_bf16_storage = options.use_bf16_packed = options.use_vulkan_compute = False
    options.use_winograd_convolution = options.use_sgemm_convolution = True
    if net.load_param_mem(description) or net.load_model(weights or ncnn.DataReaderFromEmpty()):
        raise RuntimeError("ncnn cannot load the model")
    options.blob_allocator = _ncnn_memory()  # only now, or weights would be kept in it

    def run(x):
        extractor, y = net.create_extractor(), ncnn.Mat()
        if extractor.input("in0", ncnn.Mat(x)) or extractor.extract("out0", y):
            raise RuntimeError("ncnn cannot run the model")
        return np.ascontiguousarray(y.numpy())

    return run


def pytorch(threads=THREADS, gradients=False):
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(gradients)
    return torch


def timm_model(name):
    """timm's own network, with the weights of our zoo's model of that name."""
    import timm

    repository = json.loads(files()[name].read_bytes())["weights"]["repository"]
    return timm.create_model(repository.removeprefix("timm/"), pretrained=True).eval()


def check_agreement(answers, tolerance):
    """Every answer must be ours, to within that share of our largest value."""
    ours = answers["ours"]
    for name, theirs in answers.items():
        assert theirs.shape == ours.shape, f"{name} gives {theirs.shape}, and we give {ours.shape}"
        error = np.abs(theirs - ours).max() / np.abs(ours).max()
        assert error <= tolerance, f"{name} differs from us by {error:.0e} of the largest value"
