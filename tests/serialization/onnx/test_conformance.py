"""The importer against the onnx package's own node tests and networks."""

import warnings
from collections import defaultdict
from contextlib import suppress
from math import prod, sqrt
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import pytest

import layerbook as lb
from layerbook.ops.types import TypeName
from tests.helpers.checks import assert_close, outputs
from tests.helpers.onnx_files import loaded, noise, onnx, runtime

# The operators of which some tests are refused. No test of any operator may be wrong.
REFUSED = """
    Adagrad Adam ArrayFeatureExtractor BatchNormalization Bernoulli Binarizer BitCast BlackmanWindow
    ConstantOfShape DequantizePacked Dropout FlexAttention HammingWindow HannWindow ImageDecoder
    Loop MelWeightMatrix Momentum NonMaxSuppression NonZero OptionalGetElement OptionalHasElement
    Range Scan TfIdfVectorizer TreeEnsemble Unique
""".split()  # noqa: SIM905
ALSO_ON_THE_CPU = "Conv", "Gemm", "MaxPool", "Resize", "Pad", "QLinearConv"
# This test's data divides by what ceil_mode adds past the padding. ONNX Runtime and PyTorch do not.
COUNTS_THE_OVERHANG = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


class NodeTest(NamedTuple):
    name: str
    model: object  # in which all inputs but the first are constants
    inputs: list
    expected: list
    tolerances: tuple

    def check(self, run):
        for actual, wanted in zip(outputs(run(*self.inputs)), self.expected, strict=True):
            np.testing.assert_allclose(
                actual, wanted, *self.tolerances, err_msg=self.name, strict=True
            )


def as_array(x):
    if isinstance(x, onnx.TensorProto):
        return onnx.numpy_helper.to_array(x)
    return np.asarray(x) if isinstance(x, np.generic) else x


@pytest.fixture(scope="module")
def node_tests():
    """By operator, those with one node, the usual types, and data that is not empty."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases(None) if len(case.model.graph.node) == 1]
    tests = defaultdict(list)
    for case in cases:
        inputs, expected = ([*map(as_array, side)] for side in case.data_sets[0])
        types = {x.dtype.name if isinstance(x, np.ndarray) else "" for x in (*inputs, *expected)}
        if types <= {*get_args(TypeName)} and all(x.size for x in (*inputs[:1], *expected)):
            model = onnx.ModelProto.FromString(case.model.SerializeToString())
            for declared, x in zip(model.graph.input[1:], inputs[1:], strict=True):
                model.graph.initializer.append(onnx.numpy_helper.from_array(x, declared.name))
            test = NodeTest(case.name, model, inputs[:1], expected, (case.rtol, case.atol))
            tests[model.graph.node[0].op_type].append(test)
    return tests


def amended(operator, test, path):
    if test.name == COUNTS_THE_OVERHANG:
        return test._replace(expected=runtime(path)(*test.inputs))
    if operator in (
        "DFT",
        "STFT",
    ):  # where terms cancel, float32 leaves the rounding of the largest
        return test._replace(tolerances=(0, 1e-6 * abs(test.expected[0]).max()))
    return test


@pytest.fixture(scope="module")
def outcomes(node_tests, tmp_path_factory):
    """The tests that are refused and those that are wrong, each by name with its error."""
    folder, refused, wrong = tmp_path_factory.mktemp("nodes"), {}, {}
    for operator, tests in node_tests.items():
        for test in tests:
            try:
                network = loaded(test.model, folder)
            except lb.FormatError as error:
                refused[test.name] = error
                continue
            sampled = operator in ALSO_ON_THE_CPU and (test is tests[0] or "antialias" in test.name)
            try:
                for device in ["reference", "cpu"] if sampled else ["reference"]:
                    amended(operator, test, folder / "model.onnx").check(network.compile(device))
            except (AssertionError, lb.LayerbookError) as error:
                wrong[test.name] = error
    return refused, wrong


def test_no_node_test_is_wrong(outcomes):
    assert outcomes[1] == {}


def test_only_the_listed_operators_are_refused(node_tests, outcomes):
    refused = {op for op, tests in node_tests.items() for test in tests if test.name in outcomes[0]}
    assert refused <= {*REFUSED}


def test_nearly_all_that_the_runtime_passes_are_passed(node_tests, outcomes, tmp_path):
    theirs = set()
    for test in (test for tests in node_tests.values() for test in tests):
        onnx.save(test.model, tmp_path / "model.onnx")
        with suppress(Exception):  # the runtime's errors have no other class in common
            test.check(lambda *inputs: tuple(runtime(tmp_path / "model.onnx")(*inputs)))
            theirs.add(test.name)
    ours = theirs.difference(*outcomes)
    print(f"{len(ours)} of the {len(theirs)} node tests that ONNX Runtime passes")
    assert len(theirs) > 1000 and len(ours) >= 0.94 * len(theirs)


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
