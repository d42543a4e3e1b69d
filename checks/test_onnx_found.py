"""Trained ONNX files that other people made, against ONNX Runtime.

Those from GitHub are read from the folder that LAYERBOOK_ONNX_FILES names; docs/onnx.md lists them.
"""

import os
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import layerbook as lb
from checks.helpers import assert_agrees
from tests.helpers.onnx_files import noise, runtime

CALLS = {
    "silero_vad_16k_op15": [
        (noise(batch, samples) / 9, noise(2, batch, 128) / 9, np.array(16000))
        for batch, samples in ((1, 576), (3, 576), (2, 512))
    ],
    "point_history_classifier_lstm": [
        (noise(batch, 32), np.array(least, np.float32)) for batch, least in ((1, 0.5), (9, 0.9))
    ],
    "mnv3_detection_opt": [(noise(1, 3, 224, 224),)],
    "version-slim-320": [(noise(1, 3, 240, 320),)],
    "yunet_n_dynamic": [(noise(1, 3, 64, 96) * 50 + 99,), (noise(2, 3, 160, 128) * 50 + 99,)],
    "FastestDet": [(abs(noise(1, 3, 352, 352)),)],
}


@pytest.mark.parametrize("name", CALLS)
def test_files_from_github(name, tmp_path):
    if "LAYERBOOK_ONNX_FILES" not in os.environ:
        pytest.skip("LAYERBOOK_ONNX_FILES names no folder")
    path = Path(os.environ["LAYERBOOK_ONNX_FILES"], f"{name}.onnx")
    assert_agrees(lb.load(path), runtime(path), CALLS[name], tmp_path)


def test_minilm_from_the_hub(tmp_path):
    def call(batch, length):
        ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
        mask = np.arange(length) < length - 3 * np.arange(batch)[:, None]
        return ids, mask.astype(np.int64), ids % 2

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert_agrees(lb.load(path), runtime(path), [call(1, 7), call(3, 40)], tmp_path)
