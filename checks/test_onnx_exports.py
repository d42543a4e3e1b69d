"""Each architecture, through each of PyTorch's ONNX exporters, against ONNX Runtime."""

import warnings

import pytest
import torch
from torch.export._patches import register_lstm_while_loop_decomposition

import layerbook as lb
from checks.architectures import ARCHITECTURES
from checks.helpers import assert_agrees
from tests.helpers.onnx_files import runtime


def export(case, exporter, path):
    if exporter == "dynamo":
        options = {"dynamic_shapes": case.dynamic_shapes(), "verbose": False}
    else:
        options = {"dynamo": False, "dynamic_axes": case.free, "opset_version": 17}
    # Left to itself, the default exporter unrolls an LSTM, and fails if its length is free.
    with warnings.catch_warnings(action="ignore"), register_lstm_while_loop_decomposition():
        torch.onnx.export(case.module, case.inputs[0], path, input_names=[*case.free], **options)


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_exports_agree_with_the_runtime(name, exporter, tmp_path):
    case, path = ARCHITECTURES[name](), tmp_path / "model.onnx"
    export(case, exporter, path)
    calls = [[x.numpy() for x in inputs] for inputs in case.inputs]
    assert_agrees(lb.load(path), runtime(path), calls, tmp_path)
