"""The importer against the onnx package's own node tests and networks."""

import warnings
from math import prod, sqrt
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.checks import assert_close, outputs
from tests.helpers.onnx_files import loaded, noise, onnx, runtime

OPERATORS = """
    Conv ConvTranspose Gemm MatMul BatchNormalization LayerNormalization LRN MaxPool AveragePool
    LpPool GlobalMaxPool GlobalAveragePool GlobalLpPool Relu LeakyRelu PRelu Elu Sigmoid HardSigmoid
    HardSwish Tanh Softplus Mish Gelu Erf Clip Softmax LogSoftmax Add Sub Mul Div Sum Pow Sqrt Exp
    Log Abs Neg ReduceMean ReduceSum ReduceMax Concat Split Slice Pad Reshape Flatten Transpose
    Squeeze Unsqueeze Resize Dropout Identity InstanceNormalization GroupNormalization Selu Softsign
    Swish Reciprocal Sign Sin Cos Max Min Mean ReduceMin ReduceProd DepthToSpace Expand Tile Gather
    RMSNormalization LpNormalization MeanVarianceNormalization ReduceL1 ReduceSumSquare ReduceLogSum
    SpaceToDepth LSTM GRU RNN ReverseSequence
    CenterCropPad Col2Im DeformConv MaxUnpool RoiAlign
""".split()  # noqa: SIM905
ON_INDICES = """
    GatherElements GatherND Scatter ScatterElements ScatterND ArgMax ArgMin TopK CumSum Hardmax
    OneHot GridSample AffineGrid
    CenterCropPad Col2Im DeformConv MaxUnpool RoiAlign
""".split()  # noqa: SIM905
OPERATORS += ON_INDICES
# This test's data divides by what ceil_mode adds past the padding. ONNX Runtime and PyTorch do not.
COUNTS_THE_OVERHANG = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def in_scope(test):
    """One node, with data that is neither empty nor scalar, and float32 unless it has indices."""
    nodes, (inputs, expected) = test.model.graph.node, test.data_sets[0]
    if len(nodes) != 1 or nodes[0].op_type not in OPERATORS or "training" in test.name:
        return False
    arrays = [inputs[0], *expected]
    types = np.typecodes["AllInteger"] + "fd" if nodes[0].op_type in ON_INDICES else "f"
    if not all(isinstance(x, np.ndarray) and x.dtype.char in types for x in arrays):
        return False
    return inputs[0].ndim and all(x.size for x in arrays)


@pytest.fixture(scope="module")
def node_tests():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return list(filter(in_scope, collect_testcases(None)))


@pytest.mark.parametrize("operator", OPERATORS)
def test_node_tests(operator, node_tests, tmp_path):
    tests = [test for test in node_tests if test.model.graph.node[0].op_type == operator]
    assert tests
    for test in tests:
        (x, *rest), expected = test.data_sets[0]
        model = onnx.ModelProto.FromString(test.model.SerializeToString())
        for declared, values in zip(model.graph.input[1:], rest, strict=True):
            tensor = onnx.numpy_helper.from_array(np.asarray(values), declared.name)
            model.graph.initializer.append(tensor)
        model.ir_version = 10  # which ONNX Runtime reads
        network = loaded(model, tmp_path)
        if test.name == COUNTS_THE_OVERHANG:
            expected = runtime(tmp_path / "model.onnx")(x)
        sampled = test is tests[0] and operator in ("Conv", "Gemm", "MaxPool", "Resize", "Pad")
        for device in (
            ["reference", "cpu"] if sampled or "antialias" in test.name else ["reference"]
        ):
            for actual, wanted in zip(outputs(network.compile(device)(x)), expected, strict=True):
                np.testing.assert_allclose(
                    actual, wanted, test.rtol, test.atol, err_msg=test.name, strict=True
                )


def with_random_weights(model, data):
    """These networks make each weight with ConstantOfShape. Also exposes their logits.

    The weights go in the open file `data`, which spares protobuf from copying them time and again.
    """
    graph, pool = model.graph, noise(100_003)
    shapes = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for i, node in enumerate([node for node in graph.node if node.op_type == "ConstantOfShape"]):
        shape = tuple(shapes[node.input[0]])
        values = np.roll(pool, 97 * i)
        values = values / sqrt(prod(shape[1:]) or 1) if shape[1:] else 0.5 + abs(values) / 4
        tensor = graph.initializer.add(name=node.output[0], dims=shape, data_type=1)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=Path(data.name).name)
        tensor.external_data.add(key="offset", value=str(data.tell()))
        for start in range(0, prod(shape), len(values)):
            data.write(values[: prod(shape) - start])
        graph.node.remove(node)
    if graph.node[-1].op_type == "Softmax":
        logits = graph.node[-1].input[0]
        graph.output.append(onnx.helper.make_tensor_value_info(logits, 1, None))
    model.ir_version = 4  # the first in which a weight need not be listed as an input
    return model


@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
def test_light_networks_agree_with_the_runtime_at_any_batch(path, tmp_path):
    with open(tmp_path / "weights", "wb") as data:
        model = with_random_weights(onnx.load(path), data)
    network = loaded(model, tmp_path)
    assert len(LIGHT) == 9 and network.input_shape == (3, 224, 224)
    x, run = noise(2, 3, 224, 224), runtime(tmp_path / "model.onnx")
    expected = [np.concatenate(pair) for pair in zip(run(x[:1]), run(x[1:]))]
    (tmp_path / "weights").unlink()
    assert np.isfinite(expected[-1]).all() and np.ptp(expected[-1], axis=0).max() > 0
    for actual, wanted in zip(outputs(network.compile("cpu")(x)), expected, strict=True):
        assert_close(actual, wanted)
