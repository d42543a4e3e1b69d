"""Files that MindsEye wrote, with the answers that it gave."""

import json

import numpy as np
import pytest

import layerbook as lb

ON_CPU = [
    "cudnn_pooling_avg_2x2_pad1",
    "cudnn_simpleconv_3x3_2to3",
    "java_nthpower_sqrt",
    "net_cudnn_classifier",
    "trained_mnist_conv",
]


def array(entry):
    return np.reshape(entry["data"], entry["shape"])


def load(folder):
    (path,) = folder.glob("model.*")
    return lb.load(path)


def check(model, folder, device):
    case = json.loads((folder / "case.json").read_text())
    run, inputs = model.compile(device), [array(x) for x in case["inputs"]]
    pairs = [(run(*inputs), case["output"])]
    if "input_grads" in case:
        gradients = run.vjp(*inputs)[1](array(case["output_grad"]))
        pairs += zip(gradients.inputs, case["input_grads"], strict=True)
    for actual, expected in pairs:
        assert list(actual.shape) == expected["shape"], folder.name
        np.testing.assert_allclose(
            actual, array(expected), case["rtol"], case["atol"], err_msg=folder.name
        )


def test_every_case_passes_directly_and_after_saving(shared, tmp_path):
    folders = sorted((shared / "mindseye" / "cases").iterdir())
    assert len(folders) == 147
    for folder in folders:
        model = load(folder)
        check(model, folder, "reference")
        lb.save(model, tmp_path / "model.json")
        again = lb.load(tmp_path / "model.json")
        check(again, folder, "reference")
        assert again == model, folder.name


@pytest.mark.parametrize("name", ON_CPU)
def test_cases_pass_on_the_cpu_engine(shared, name):
    folder = shared / "mindseye" / "cases" / name
    check(load(folder), folder, "cpu")
