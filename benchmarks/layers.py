"""Single layers beside PyTorch, forward and backward, on a small and a large input.

    python benchmarks/layers.py [WORD ...]

Only the layers whose names have one of the words are timed. Arrays are float32, NCHW in and out.
Each ratio is PyTorch's time divided by ours, so above 1 we are faster. PyTorch has no stochastic
pooling; its nearest composition stands in, and the last lines compare ours with our max pooling.
"""

import sys

import numpy as np
from harness import THREADS, Contest, head, row

from layerbook import layers as L
from layerbook.engines.cpu import target

SHAPES = {"small": (1, 16, 28, 28), "large": (32, 64, 56, 56)}


def _stochastic(torch, x):
    patches = x.unfold(2, 2, 2).unfold(3, 2, 2).flatten(4)
    running = patches.detach().relu().cumsum(-1)
    chosen = (running < torch.rand_like(running[..., -1:]) * running[..., -1:]).sum(
        -1, keepdim=True
    )
    return patches.gather(-1, chosen)[..., 0]


def _expectation(F, x):
    return F.avg_pool2d(x.relu() * x, 2) / F.avg_pool2d(x.relu(), 2).clamp_min(1e-30)


def _table(torch, bands, side):
    """Each name's layer, its twin in PyTorch, and its traits. Without torch, just for our side."""
    F, nn = (torch.nn.functional, torch.nn) if torch else (None, None)
    lengths = lambda x: torch.arange(side) < (torch.arange(len(x)) % side + 1)[:, None]  # noqa: E731

    def module(make, then=lambda y: y):
        made = make() if torch else None
        twin = lambda x: then(made(x))  # noqa: E731
        twin.parameters = list(made.parameters()) if torch else []
        return twin

    def masked_mean(x):
        mask = lengths(x)[:, None, None]
        return (x * mask).sum(3, keepdim=True) / mask.sum(3, keepdim=True)

    pool, conv, fused = L.PoolingLayer, L.ConvolutionLayer, {"bands": bands, "activation": "ReLU"}
    activations = {
        "ReLU": "relu", "LeakyReLU": "leaky_relu", "ReLU6": "relu6", "ELU": "elu", "SELU": "selu",
        "Sigmoid": "sigmoid", "Tanh": "tanh", "Softplus": "softplus", "SiLU": "silu",
        "Mish": "mish", "GELU": "gelu", "HardSigmoid": "hardsigmoid", "HardSwish": "hardswish",
    }  # fmt: skip
    return {
        "max pooling 2x2": (pool(), lambda x: F.max_pool2d(x, 2)),
        "max pooling 3x3/2 ceil": (
            pool(window=3, stride=2, ceil=True), lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True)),
        "max pooling dilated": (
            pool(window=3, stride=1, dilation=2, padding=1), lambda x: F.max_pool2d(x, 3, 1, 1, 2)),
        "max pooling 1-D": (pool(window=3, stride=2), lambda x: F.max_pool1d(x, 3, 2), "1-D"),
        "average pooling 3x3": (
            pool(mode="Avg", window=3, stride=1, padding="SameUpper"),
            lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)),
        "sum pooling": (pool(mode="Sum"), lambda x: F.avg_pool2d(x, 2, divisor_override=1)),
        "Lp pooling": (pool(mode="Lp"), lambda x: F.lp_pool2d(x, 2, 2)),
        "max-abs pooling": (pool(mode="MaxAbs"), lambda x: x.flatten(2).gather(
            2, F.max_pool2d(x.detach().abs(), 2, return_indices=True)[1].flatten(2))),
        "band reducer max": (L.BandReducerLayer(), lambda x: x.amax((2, 3), keepdim=True)),
        "band reducer average": (L.BandReducerLayer(mode="Avg"), lambda x: x.mean((2, 3), True)),
        "adaptive max pooling": (
            L.AdaptivePoolingLayer(output_size=17), lambda x: F.adaptive_max_pool2d(x, 17)),
        "adaptive average pooling": (
            L.AdaptivePoolingLayer(mode="Avg", output_size=5),
            lambda x: F.adaptive_avg_pool2d(x, 5)),
        "fractional pooling": (
            L.FractionalMaxPoolingLayer(output_ratio=0.7),
            lambda x: F.fractional_max_pool2d(x, 2, output_ratio=(0.7, 0.7))),
        "fractional pooling, training": (
            L.FractionalMaxPoolingLayer(window=3, output_ratio=0.5),
            lambda x: F.fractional_max_pool2d(x, 3, output_ratio=(0.5, 0.5)), "training"),
        "stochastic pooling": (L.StochasticPoolingLayer(), lambda x: _expectation(F, x)),
        "stochastic pooling, training": (
            L.StochasticPoolingLayer(), lambda x: _stochastic(torch, x), "training"),
        "pool-depool, training": (
            L.StochasticPoolingLayer(depool=True),
            lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), "training"),
        "max pooling and unpooling": (
            L.DAGNetwork(layers=[pool(), L.UnpoolingLayer()], links={"1": ["0", "input"]}),
            lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)),
        "mean pooling": (L.MeanPoolingLayer(), lambda x: x.mean(1, keepdim=True)),
        "mean pooling with lengths": (L.MeanPoolingLayer(axis=3), masked_mean, "lengths"),
        "dropout": (L.DropoutLayer(), lambda x: F.dropout(x), "training"),
        "convolution 3x3 and ReLU": (
            conv(window=3, padding=1, **fused),
            module(lambda: nn.Conv2d(bands, bands, 3, padding=1), lambda y: y.relu())),
        "depthwise convolution": (
            conv(window=3, groups=bands, **fused),
            module(lambda: nn.Conv2d(bands, bands, 3, groups=bands), lambda y: y.relu())),
        "transposed convolution": (
            L.TransposedConvolutionLayer(window=4, stride=2, padding=1, **fused),
            module(lambda: nn.ConvTranspose2d(bands, bands, 4, 2, 1), lambda y: y.relu())),
        "fully connected and ReLU": (
            L.FullyConnectedLayer(outputs=64, activation="ReLU"),
            module(lambda: nn.Sequential(nn.Flatten(), nn.Linear(bands * side**2, 64), nn.ReLU()))),
        **{
            mode: (L.ActivationLayer(mode=mode), lambda x, name=name: getattr(F, name)(x))
            for mode, name in activations.items()
        },
        "PReLU": (L.ActivationLayer(mode="PReLU"), module(lambda: nn.PReLU(bands))),
        **{
            mode: (L.ActivationLayer(mode=mode), lambda x, mode=mode: getattr(x, mode.lower())(),
                   "positive")
            for mode in ("Exp", "Log", "Sqrt", "Sin", "Erf")
        },
        "softmax": (L.SoftmaxLayer(), lambda x: x.softmax(1)),
        "log-softmax": (L.SoftmaxLayer(mode="Log", axis=-1), lambda x: x.log_softmax(-1)),
        "batch normalisation": (
            L.BatchNormalizationLayer(), module(lambda: nn.BatchNorm2d(bands).eval())),
        "batch normalisation, training": (
            L.BatchNormalizationLayer(), module(lambda: nn.BatchNorm2d(bands)), "training"),
        "layer normalisation": (L.LayerNormalizationLayer(), module(lambda: nn.LayerNorm(side))),
        "local response normalisation": (
            L.LocalResponseNormalizationLayer(), lambda x: F.local_response_norm(x, 5)),
        "scale and bias": (
            L.PipelineNetwork(layers=[L.ScaleLayer(), L.BiasLayer()]),
            module(lambda: nn.BatchNorm2d(bands).eval())),
        "sum": (L.SumLayer(), lambda a, b: a + b, "two"),
        "product": (L.ProductLayer(), lambda a, b: a * b, "two"),
        "matrix product": (L.MatMulLayer(), lambda a, b: a @ b, "two"),
        "concat": (L.ConcatLayer(), lambda a, b: torch.cat([a, b], 1), "two"),
        "slice": (L.SliceLayer(step=2), lambda x: x[:, ::2].contiguous()),
        "pad": (L.PaddingLayer(padding=2), lambda x: F.pad(x, [2] * 4)),
        "pad by reflection": (
            L.PaddingLayer(mode="Reflect", padding=2), lambda x: F.pad(x, [2] * 4, "reflect")),
        "crop": (L.CropLayer(size=side - 4), lambda x: x[..., 2:-2, 2:-2].contiguous()),
        "reshape": (L.FlattenLayer(), lambda x: x.flatten(1).clone()),
        "transpose": (
            L.TransposeLayer(axes=(0, 2, 3, 1)), lambda x: x.permute(0, 2, 3, 1).contiguous()),
        "resize nearest": (L.ResizeLayer(scale=2), lambda x: F.interpolate(x, scale_factor=2)),
        "resize linear": (
            L.ResizeLayer(mode="Linear", scale=1.5),
            lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear")),
        "reduction": (L.ReductionLayer(axis=(0, 2)), lambda x: x.sum((0, 2), keepdim=True)),
        "Gramian": (L.GramianLayer(), lambda x: x.flatten(2) @ x.flatten(2).mT / side**2),
        "mean-square loss": (
            L.LossLayer(), lambda a, b: F.mse_loss(a, b, reduction="none").mean((1, 2, 3)), "two"),
        "cross-entropy loss": (
            L.LossLayer(mode="CrossEntropy"),
            lambda a, b: F.cross_entropy(a, b, reduction="none").mean((1, 2)), "two", "positive"),
    }  # fmt: skip


def _inputs(shape, traits):
    rng = np.random.default_rng(0)
    shape = (*shape[:2], shape[2] * shape[3]) if "1-D" in traits else shape
    arrays = [rng.standard_normal(shape, np.float32) for _ in range(1 + ("two" in traits))]
    return [np.abs(x) + 0.1 for x in arrays] if "positive" in traits else arrays


def ours(name, shape, backward):
    layer, _, *traits = _table(None, *shape[1:3])[name]
    inputs, options = _inputs(shape, traits), {"training": True} if "training" in traits else {}
    if "lengths" in traits:
        inputs.append(np.arange(shape[0], dtype=np.float32) % shape[3] + 1)
    run = layer.initialized(0, [x.shape[1:] for x in inputs]).compile("cpu", THREADS)
    if not backward:
        return lambda: run(*inputs, **options) is None
    y, gradients = run.vjp(*inputs, **options)
    return lambda: gradients(y) is None


def pytorch(name, shape, backward):
    import torch

    torch.set_num_threads(THREADS)
    _, twin, *traits = _table(torch, *shape[1:3])[name]
    inputs = [torch.from_numpy(x).requires_grad_(backward) for x in _inputs(shape, traits)]
    torch.set_grad_enabled(backward)
    if not backward:
        return lambda: twin(*inputs) is None
    y, wanted = twin(*inputs), inputs + getattr(twin, "parameters", [])
    dy = y.detach().clone()
    # Some of its gradients are broadcast views; ours are always arrays, so have it make them.
    return lambda: (
        not [g.contiguous() for g in torch.autograd.grad(y, wanted, dy, retain_graph=True)]
    )


def main():
    words, contest, own = sys.argv[1:], Contest(rounds=3, duration=0.08), {}
    print(f"{target.describe()}; {THREADS} threads; shapes {SHAPES}\n")
    columns = [(size, backward) for backward in (False, True) for size in SHAPES]
    head("Layer", *(f"{'Backward' if back else 'Forward'}, {size}" for size, back in columns))
    for name in _table(None, 16, 28):
        if not words or any(word in name for word in words):
            cells = []
            for size, backward in columns:
                both = {"ours": ours, "PyTorch": pytorch}
                times, _ = contest.run(both, name, SHAPES[size], backward)
                own[name, size, backward] = times["ours"]
                cells.append(
                    f"{times['PyTorch'] / times['ours']:.1f} ({times['ours'] * 1e6:,.0f} µs)"
                )
            row(name, *cells)
    print()
    for (name, size, backward), seconds in own.items():
        plain = own.get(("max pooling 2x2", size, backward))
        if name.startswith("stochastic") and plain and not backward:
            print(f"{name}, {size}: {seconds / plain:.1f} times as long as our max pooling")


if __name__ == "__main__":
    main()
