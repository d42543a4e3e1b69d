"""Pooling, resnet50 and ViT-base on CUDA, beside eager PyTorch with cuDNN's benchmark mode on.

    python benchmarks/gpu/speed.py [FOLDER] [pooling | resnet50 | vit-base]...

Both have the same weights and precision, and TF32 is on for both or for neither. PyTorch gets the
better of its two layouts. Each ratio is its time divided by ours. Our plans are written to FOLDER,
with the reason for each cuDNN candidate that was skipped.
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
from layerbook.engines.gpu.probe import cuda_runtime, cudnn_handles
from layerbook.models import files
from layerbook.program import Call

PRECISIONS = {"Float": np.float32, "TF32": np.float32, "Half": np.float16}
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
    """A zoo model with random weights, which need no network."""
    document = json.loads(files()[name].read_bytes())
    keys = "class", "input_shape", "signature", "layers"
    kept = {key: document[key] for key in keys if key in document}
    model = lb.from_json(json.dumps(kept)).initialized(0)
    # Without trained statistics, a ResNet's residual sums would outgrow half's range.
    scales = {key: w.array / 2 for key, w in model.parameters().items() if "bn" in key}
    return model.with_parameters({k: w for k, w in scales.items() if k.endswith("weight")})


def vit_twin(model, tensor):
    """The zoo's ViT as a PyTorch function, on its fused attention."""
    held = {key.removeprefix("vit."): tensor(w.array) for key, w in model.parameters().items()}
    blocks = dict.fromkeys(key[: key.index("layernorm_b")] for key in held if "layernorm_b" in key)

    def weights(name):
        return held[f"{name}.weight"], held[f"{name}.bias"]

    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], *weights(name), eps=1e-12)

    def heads(x, name):
        return F.linear(x, *weights(name)).unflatten(-1, (-1, 64)).transpose(1, 2)

    def forward(x):
        x = F.conv2d(x, *weights("embeddings.patch_embeddings.projection"), 16).flatten(2).mT
        x = torch.cat([held["embeddings.cls_token"].expand(len(x), 1, -1), x], 1)
        x = x + held["embeddings.position_embeddings"]
        for block in blocks:
            y = norm(x, f"{block}layernorm_before")
            qkv = (heads(y, f"{block}attention.attention.{n}") for n in ("query", "key", "value"))
            y = F.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2)
            x = x + F.linear(y, *weights(f"{block}attention.output.dense"))
            y = F.linear(norm(x, f"{block}layernorm_after"), *weights(f"{block}intermediate.dense"))
            x = x + F.linear(F.gelu(y), *weights(f"{block}output.dense"))
        return F.linear(norm(x[:, 0], "layernorm"), *weights("classifier"))

    return forward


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
        self.cupy, self.wrong = cuda_runtime().cupy, []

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

    def compare(self, name, layer, make_twin, x, precision):
        """Our seconds, PyTorch's, our output and our plan."""
        tf32 = precision == "TF32"
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
        run = layer.compile("cuda", precision="Float" if tf32 else precision, tf32=tf32)
        ours, times, start = self.cupy.asarray(x), [], time.perf_counter()
        y, plan = run(ours).get(), run.prepared(Call(((x.shape, x.dtype),))).forward
        heading = f"{plan.traffic / 1e9:.2f} GB, planned in {time.perf_counter() - start:.1f} s"
        (self.folder / f"plan of {name}.txt").write_text(f"{heading}\n{plan}\n")
        for layout in torch.contiguous_format, torch.channels_last:
            tensor = partial(self.tensor, x.dtype, layout)
            theirs = partial(make_twin(tensor), tensor(x))
            expected = theirs().float().cpu().numpy().reshape(y.shape)
            error = np.abs(y - expected).max() / np.abs(expected).max()
            if not error < (1e-4 if precision == "Float" else 3e-2):
                self.wrong.append(f"{name} is out by {error:.1e}")
            times.append(self.seconds(theirs))
        return self.seconds(partial(run, ours)), min(times), y, plan

    def pooling(self, shape):
        print(f"\n| Pooling of {shape} | Ours, ms | PyTorch, ms | Ratio | Of copy speed | Kernel |")
        print("|---" * 6 + "|")
        images = np.random.default_rng(0).standard_normal(shape, np.float32)
        for precision in [name for name in PRECISIONS if name != "TF32"]:
            x = images.astype(PRECISIONS[precision])
            copying = 2 * x.nbytes / self.seconds(self.cupy.asarray(x).copy)
            for name, (layer, function) in POOLINGS.items():
                name = f"{name}, {precision}"
                ours, theirs, y, plan = self.compare(
                    name, layer, lambda _, f=function: f, x, precision
                )
                share = (x.nbytes + y.nbytes) / ours / copying
                row(name, ours, theirs, f"{share:.0%}", plan.steps[0].name)

    def networks(self, name, model, batches, side=224):
        columns = "Ours, ms", "PyTorch, ms", "Ratio", "Steps by cuDNN", "Skipped", "GB planned"
        print(f"\n| {name} | {' | '.join(columns)} |\n{'|---' * 7}|")
        make_twin = partial(vit_twin if name.startswith("vit") else twin, model)
        for precision, dtype in reversed(PRECISIONS.items()):
            for batch in batches:
                x = np.random.default_rng(0).normal(size=(batch, 3, side, side)).astype(dtype)
                label = f"batch {batch}, {precision}"
                ours, theirs, _, plan = self.compare(
                    f"{name}, {label}", model, make_twin, x, precision
                )
                steps = f"{plan.schedule.cudnn_calls} of {len(plan.steps)}"
                skipped = sum(map(len, plan.schedule.notes.values()))
                row(label, ours, theirs, steps, str(skipped), f"{plan.traffic / 1e9:.2f}")


def row(name, ours, theirs, *rest):
    cells = name, f"{ours * 1e3:.3f}", f"{theirs * 1e3:.3f}", f"{theirs / ours:.2f}", *rest
    print(f"| {' | '.join(cells)} |")


@torch.inference_mode()
def main(folder=".", *parts):
    torch.backends.cudnn.benchmark = True
    runtime, bench = cuda_runtime(), Bench(folder)
    print(f"{runtime.describe()}, {cudnn_handles(runtime).cudnn}, PyTorch {torch.__version__}")
    for part in parts or ("pooling", "resnet50", "vit-base"):
        if part == "pooling":
            bench.pooling((64, 64, 224, 224))
        else:
            bench.networks(part, untrained(part), (1, 64))
    if bench.wrong:
        sys.exit("\n".join(bench.wrong))


if __name__ == "__main__":
    main(*sys.argv[1:])
