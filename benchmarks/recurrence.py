"""Recurrent layers beside ONNX Runtime, which runs our export of the same layer.

    python benchmarks/recurrence.py

Inputs are float32, with as many features as the layer has units, and the batch second.
"""

import tempfile
from pathlib import Path

import numpy as np
from harness import THREADS, Contest, head, row

import layerbook as lb
from layerbook.engines.cpu import target

# Mode, direction, units, batch and steps.
CASES = [
    ("LSTM", "Forward", 64, 1, 10_000),
    ("LSTM", "Forward", 128, 1, 200),
    ("LSTM", "Forward", 256, 1, 100),
    ("LSTM", "Forward", 128, 32, 50),
    ("LSTM", "Both", 256, 1, 100),
    ("LSTM", "Both", 256, 16, 50),
    ("GRU", "Both", 128, 4, 100),
    ("RNN", "Forward", 128, 8, 100),
]


def _made(mode, direction, units, batch, steps):
    layer = lb.layers.RecurrentLayer(mode=mode, direction=direction, units=units, batch_first=False)
    x = np.random.default_rng(0).standard_normal((steps, batch, units), np.float32)
    return layer.replace(input_shape=(None, units)).initialized(), x


def ours(*case):
    layer, x = _made(*case)
    run = layer.compile("cpu", THREADS)
    return lambda: run(x)[-1]


def onnx_runtime(*case):
    import onnxruntime

    (layer, x), options = _made(*case), onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    with tempfile.TemporaryDirectory() as folder:
        lb.save(layer, path := Path(folder, "layer.onnx"))
        session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, {"input": x})[0][-1]


def main():
    contest = Contest(rounds=5, duration=0.1)
    print(f"{target.describe()}; {THREADS} threads; milliseconds\n")
    head("Mode", "Direction", "Units", "Batch", "Steps", "layerbook", "ONNX Runtime")
    for case in CASES:
        times, answers = contest.run({"ours": ours, "theirs": onnx_runtime}, *case)
        np.testing.assert_allclose(answers["ours"], answers["theirs"], atol=1e-4)
        row(*case, *(f"{seconds * 1e3:.2f}" for seconds in times.values()))


if __name__ == "__main__":
    main()
