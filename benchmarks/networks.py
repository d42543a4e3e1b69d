"""Whole networks beside ONNX Runtime, OpenVINO and PyTorch, in float32 at 224 x 224.

    python benchmarks/networks.py [MODEL ...]

A model is a zoo name or an ONNX file. For a zoo model the peers run timm's own network. Each ratio
is the peer's time divided by ours, so above 1 we are faster.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from harness import THREADS, Contest, head, row

import layerbook as lb
from layerbook.engines.cpu import target
from layerbook.models import files

SIDE = 224


def images(batch):
    return np.random.default_rng(0).standard_normal((batch, 3, SIDE, SIDE), np.float32)


def timm_model(name):
    import timm

    repository = json.loads(files()[name].read_bytes())["weights"]["repository"]
    return timm.create_model(repository.removeprefix("timm/"), pretrained=True).eval()


def export(name, path, batch):
    import torch

    torch.onnx.export(timm_model(name), (torch.from_numpy(images(batch)),), path, dynamo=False)
    return lambda: None


def ours(name, path, batch):
    run, x = lb.load(name).compile("cpu", THREADS), images(batch)
    return lambda: run(x)


def onnx_runtime(name, path, batch):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options)
    feed = {session.get_inputs()[0].name: images(batch)}
    return lambda: session.run(None, feed)[0]


def open_vino(name, path, batch):
    import sys

    sys.modules["openvino_telemetry"] = None  # a benchmark has nothing to report to anyone
    import openvino

    core, x = openvino.Core(), images(batch)
    model = core.read_model(path)
    model.reshape(x.shape)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREADS}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer([x], share_inputs=True)[0]


def pytorch(name, path, batch):
    import torch

    torch.set_num_threads(THREADS)
    model = timm_model(name).to(memory_format=torch.channels_last)
    x = torch.from_numpy(images(batch)).contiguous(memory_format=torch.channels_last)
    return torch.inference_mode()(lambda: model(x).numpy())


PEERS = {"ONNX Runtime": onnx_runtime, "OpenVINO": open_vino, "PyTorch": pytorch}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    pretrained = [name for name, path in files().items() if b'"repository"' in path.read_bytes()]
    parser.add_argument("models", nargs="*", default=pretrained)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    arguments, contest = parser.parse_args(), Contest()
    print(f"{target.describe()}; {THREADS} threads\n")
    head("Model", "Batch", "Ours, ms", *arguments.peers, "Difference")
    for name in arguments.models:
        peers = {p: PEERS[p] for p in arguments.peers if name in files() or p != "PyTorch"}
        for batch in arguments.batches:
            with tempfile.TemporaryDirectory() as folder:
                path = str(Path(folder, "model.onnx")) if name in files() else name
                if name in files():
                    Contest(rounds=1, duration=0).run({"export": export}, name, path, batch)
                times, answers = contest.run({"ours": ours, **peers}, name, path, batch)
            own, answer = times.pop("ours"), answers.pop("ours")
            error = max(np.linalg.norm(answer - y) / np.linalg.norm(y) for y in answers.values())
            ratios = [f"{times[p] / own:.2f}" if p in times else "" for p in arguments.peers]
            row(Path(name).stem, batch, f"{own * 1e3:.2f}", *ratios, f"{error:.0e}")


if __name__ == "__main__":
    main()
