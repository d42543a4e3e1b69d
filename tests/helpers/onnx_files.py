"""Making small ONNX files, and asking ONNX Runtime what they compute."""

import numpy as np
import pytest

import layerbook as lb
from tests.helpers.checks import assert_close, outputs

onnx = pytest.importorskip("onnx", reason="needs the onnx extra")
onnxruntime = pytest.importorskip("onnxruntime", reason="needs ONNX Runtime to compare with")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def graph(text, opset=18, **weights):
    """A model from ONNX's text form, such as `(float[1, 3] x) => (y) { y = Relu(x) }`."""
    header = f'<ir_version: 9, opset_import: ["": {opset}]> test '
    model = onnx.parser.parse_model(header + text)
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    return model


def loaded(model, folder):
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return lb.load(folder / "model.onnx")


def runtime(path):
    """The file as a function, which gives a list."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(str(path), options)
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def one_at_a_time(run, batch=1):
    """For any batch, from a function that takes only this one."""

    def joined(x):
        parts = (run(x[i : i + batch]) for i in range(0, len(x), batch))
        return [np.concatenate(each) for each in zip(*parts)]

    return joined


def assert_same(model, run, *inputs, device="reference"):
    results = outputs(model.compile(device)(*inputs))
    for actual, expected in zip(results, run(*inputs), strict=True):
        assert_close(actual, expected)


def assert_as_runtime(model, folder, *inputs):
    """Gives the model as it is read, having compared a call with ONNX Runtime's."""
    network = loaded(model, folder)
    assert_same(network, runtime(folder / "model.onnx"), *inputs)
    return network


def kinds(network):
    return [type(layer).__name__.removesuffix("Layer") for layer in network.layers]
