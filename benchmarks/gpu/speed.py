"""Pooling and resnet50 on CUDA, beside eager PyTorch with cuDNN's benchmark mode on.

    python benchmarks/gpu/speed.py [FOLDER]

Both have the same weights and precision, TF32 is off, and PyTorch gets the better of its two
layouts. Each ratio is its time divided by ours. Our plans are written to FOLDER.
"""

import json
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

import layerbook as lb
from layerbook import layers as L
from layerbook.engines.gpu.probe import cuda_library
from layerbook.models import files
from layerbook.program import Call

PRECISIONS = {"Float": np.float32, "Half": np.float16}
POOLINGS = {
    "max 2": (L.PoolingLayer(), partial(F.max_pool2d, kernel_size=2)),
    "max 3, stride 2": (
        L.PoolingLayer(window=3, stride=2, padding=1),
        partial(F.max_pool2d, kernel_size=3, stride=2, padding=1),
    ),
    "average 2": (L.PoolingLayer(mode="Avg"), partial(F.avg_pool2d, kernel_size=2)),
    "band average": (L.BandReducerLayer(mode="Avg"), partial(F.adaptive_avg_pool2d, output_size=1)),
    "band max": (L.BandReducerLayer(), partial(torch.amax, dim=(2, 3), keepdim=True)),
}


def untrained(name):
    document = json.loads(files()[name].read_bytes())
    kept = {key: document[key] for key in ("class", "input_shape", "layers")}
    return lb.from_json(json.dumps(kept)).initialized(0, (3, 224, 224))


def twin(layer, tensor):
    """A ResNet's layer as a PyTorch function. `tensor` takes a weight to the device."""
    held = {key: getattr(layer, key) for key in layer.weight_fields()}
    weights = {key: tensor(weight.array) for key, weight in held.items()}
    match layer:
        case L.PipelineNetwork() | L.DAGNetwork():
            parts = [(child.name, twin(child, tensor)) for child in layer.layers]
            return partial(network, parts, dict(getattr(layer, "links", {})))
        case L.ConvolutionLayer():
            return partial(F.conv2d, stride=layer.stride, padding=layer.padding, **weights)
        case L.BatchNormalizationLayer():
            names = "running_mean", "running_var", "weight", "bias"
            arguments = [weights[name] for name in names]
            return lambda x: F.batch_norm(x, *arguments)
        case L.FullyConnectedLayer():
            return lambda x: F.linear(x.flatten(1), **weights)
    return {
        L.ActivationLayer: torch.relu_,
        L.SumLayer: torch.Tensor.add_,
        L.PoolingLayer: POOLINGS["max 3, stride 2"][1],
        L.BandReducerLayer: POOLINGS["band average"][1],
    }[type(layer)]


def network(parts, links, x):
    known = {"input": x}
    for name, function in parts:
        x = known[name] = function(*[known[key] for key in links[name]] if name in links else [x])
    return x


class Bench:
    def __init__(self, folder, torch_device="cuda", duration=0.2):
        self.folder, self.torch_device, self.duration = Path(folder), torch_device, duration
        self.cupy = cuda_library().runtime.cupy

    def seconds(self, function):
        """For each call, when calls are queued back to back."""

        def timed(calls):
            start = time.perf_counter()
            for _ in range(calls):
                function()
            self.cupy.cuda.Device().synchronize()
            return (time.perf_counter() - start) / calls

        timed(2)
        calls = max(int(self.duration / 3 / timed(1)), 1)
        return statistics.median(timed(calls) for _ in range(3))

    def tensor(self, dtype, layout, array):
        x = torch.from_numpy(array.astype(dtype)).to(self.torch_device)
        return x.contiguous(memory_format=layout) if x.ndim == 4 else x

    def compare(self, name, layer, make_twin, x):
        """Our seconds, PyTorch's, our output and our plan."""
        run = layer.compile("cuda", precision="Half" if x.dtype == np.float16 else None)
        ours, times = self.cupy.asarray(x), []
        y, plan = run(ours).get(), run.prepared(Call(((x.shape, x.dtype),))).forward
        (self.folder / f"plan of {name}.txt").write_text(f"{plan}\n")
        for layout in torch.contiguous_format, torch.channels_last:
            tensor = partial(self.tensor, x.dtype, layout)
            theirs = partial(make_twin(tensor), tensor(x))
            expected = theirs().float().cpu().numpy().reshape(y.shape)
            error = np.abs(y - expected).max() / np.abs(expected).max()
            assert error < (3e-2 if x.dtype == np.float16 else 1e-4), f"{name} is out by {error}"
            times.append(self.seconds(theirs))
        return self.seconds(partial(run, ours)), min(times), y, plan

    def pooling(self, shape):
        print(f"\n| Pooling of {shape} | Ours, ms | PyTorch, ms | Ratio | Of copy speed | Kernel |")
        print("|---" * 6 + "|")
        images = np.random.default_rng(0).standard_normal(shape, np.float32)
        for precision, dtype in PRECISIONS.items():
            x = images.astype(dtype)
            copying = 2 * x.nbytes / self.seconds(self.cupy.asarray(x).copy)
            for name, (layer, function) in POOLINGS.items():
                name = f"{name}, {precision}"
                ours, theirs, y, plan = self.compare(name, layer, lambda _, f=function: f, x)
                share = (x.nbytes + y.nbytes) / ours / copying
                row(name, ours, theirs, f"{share:.0%}", plan.steps[0].name)

    def networks(self, name, batches, side=224):
        print(f"\n| {name} | Ours, ms | PyTorch, ms | Ratio | Steps by cuDNN |\n{'|---' * 5}|")
        model = untrained(name)
        # Without trained statistics, residual sums would outgrow half's range.
        scales = {key: w.array / 2 for key, w in model.parameters().items() if "bn" in key}
        model = model.with_parameters({k: w for k, w in scales.items() if k.endswith("weight")})
        for precision, dtype in PRECISIONS.items():
            for batch in batches:
                x = np.random.default_rng(0).normal(size=(batch, 3, side, side)).astype(dtype)
                label = f"batch {batch}, {precision}"
                ours, theirs, _, plan = self.compare(label, model, partial(twin, model), x)
                count = sum(step.name.startswith("cuDNN") for step in plan.steps)
                row(label, ours, theirs, f"{count} of {len(plan.steps)}")


def row(name, ours, theirs, *rest):
    cells = name, f"{ours * 1e3:.3f}", f"{theirs * 1e3:.3f}", f"{theirs / ours:.2f}", *rest
    print(f"| {' | '.join(cells)} |")


@torch.inference_mode()
def main(folder="."):
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    print(f"{cuda_library().runtime.describe()}, PyTorch {torch.__version__}")
    bench = Bench(folder)
    bench.pooling((64, 64, 224, 224))
    bench.networks("resnet50", (1, 64))


if __name__ == "__main__":
    main(*sys.argv[1:])
