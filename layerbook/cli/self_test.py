"""`layerbook devices --check`: small models on each device, against the reference engine."""

import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NamedTuple

import numpy as np

from layerbook import layers as L
from layerbook.compiled import CompiledLayer
from layerbook.engines.gpu.engine import GpuPlan
from layerbook.layers.base import Layer
from layerbook.ops.graph import FLOAT, Array, Shape
from layerbook.program import Call

TOLERANCES = {"Float": 1e-4, "Half": 4e-3}  # the published ones
_PACKAGES = (
    "layerbook", "numpy", "numba", "llvmlite", "pyopencl", "cupy-cuda12x", "cupy-cuda13x",
    "nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc",
    "torch",
)  # fmt: skip


class Check(NamedTuple):
    name: str
    layer: Layer
    shape: Shape
    gradients: bool = False  # in Float; in Half a rounding can move a maximum or a ReLU's corner
    spoilt: bool = False  # by ties, NaN and infinities


class Outcome(NamedTuple):
    passed: bool
    text: str
    notes: Sequence[str] = ()


def checks() -> list[Check]:
    convolution = L.ConvolutionLayer(bands=16, window=3, padding=1)
    pooling = L.PoolingLayer(window=3, stride=2, padding=1)
    parts = {
        "convolution": convolution,
        "norm": L.BatchNormalizationLayer(),
        "sum": L.SumLayer(),
        "relu": L.ActivationLayer(mode="ReLU"),
    }
    block = L.DAGNetwork(
        layers=tuple(layer.replace(name=name) for name, layer in parts.items()),
        links={"sum": ("norm", "input")},
    )
    poolings = L.PipelineNetwork(layers=(pooling, L.BandReducerLayer(mode="Avg")))
    volumes = L.PipelineNetwork(layers=(convolution.replace(bands=8), L.PoolingLayer()))
    qkv, output = (L.FullyConnectedLayer(mode="LastAxis", outputs=n) for n in (96, 32))
    return [
        Check("residual block", block, (2, 16, 8, 8), gradients=True),
        Check("pooling", poolings, (2, 8, 16, 32), gradients=True),
        Check(
            "NaN and ties", L.PipelineNetwork(layers=(block, pooling)), (2, 16, 8, 8), spoilt=True
        ),
        Check("attention", L.AttentionLayer(heads=2, qkv=qkv, output=output), (1, 40, 32)),
        Check("3-D windows", volumes, (1, 8, 4, 4, 4)),
    ]


def environment() -> str:
    found = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found.append(f"{package} {version(package)}")
    return f"{platform.platform()}\n{', '.join(found)}"


def outcomes(device: str) -> Iterator[tuple[str, Outcome]]:
    for check in checks():
        for precision in TOLERANCES:
            try:
                outcome = _outcome(check, device, precision)
            except Exception as error:  # the report is for bugs, so it goes on after any
                outcome = Outcome(False, " ".join(f"{type(error).__name__}: {error}".split()))
            yield f"{check.name}, {precision}", outcome


def _outcome(check: Check, device: str, precision: str) -> Outcome:
    generator = np.random.default_rng(0)
    layer = check.layer.initialized(0, check.shape[1:])
    moved = {  # a bias that is still 0, or a scale that is 1, could hide a mistake
        key: weight.array + generator.random(weight.shape, FLOAT) / 2
        for key, weight in layer.parameters().items()
        if len(weight.shape) == 1
    }
    layer = layer.with_parameters(moved)
    x = generator.standard_normal(check.shape, FLOAT)
    if check.spoilt:
        x = x.round()
        x[0, 0, 0, 0], x[1, 1, -1, -1] = np.nan, -np.inf
    gradients = check.gradients and precision == "Float"
    # cuDNN takes all that it gets right, however small the model.
    run = CompiledLayer(layer, device, precision=precision, cudnn="always", tf32=False)
    reference = CompiledLayer(layer, "reference", precision=precision)
    pairs = zip(*(_results(each, x, gradients) for each in (run, reference)), strict=True)
    error = max(_error(*pair) for pair in pairs)
    text = f"error {error:.0e}" if error < np.inf else "NaN or infinities in the wrong places"
    schedules = [plan.schedule for plan in _plans(run, x, gradients) if isinstance(plan, GpuPlan)]
    notes = [note for each in schedules for notes in each.notes.values() for note in notes]
    if calls := sum(each.cudnn_calls for each in schedules):
        text += f", with {calls} cuDNN call{'s' * (calls > 1)}"
    return Outcome(error <= TOLERANCES[precision], text, list(dict.fromkeys(notes)))


def _results(run: CompiledLayer, x: Array, gradients: bool) -> list[Array]:
    results = [run(x), run(x)]  # on CUDA, the second call replays a graph
    if gradients:
        y, backward = run.vjp(x)
        found = backward(np.random.default_rng(1).standard_normal(y.shape, FLOAT))
        results += [*found.inputs, *found.parameters.values()]
    return results


def _plans(run: CompiledLayer, x: Array, gradients: bool) -> list[Any]:
    calls = [Call(((x.shape, x.dtype),), gradients=each) for each in {False, gradients}]
    return [plan for each in map(run.prepared, calls) for plan in (each.forward, each.backward)]


def _error(actual: Array, expected: Array) -> float:
    """The largest error as a share of the largest value, or inf if those not finite differ."""
    finite = np.isfinite(expected)
    if not np.array_equal(np.where(finite, 0, actual), np.where(finite, 0, expected), True):
        return np.inf
    a, b = (each[finite].astype(float) for each in (actual, expected))
    return float(np.nan_to_num(abs(a - b).max() / abs(b).max(), nan=np.inf, posinf=np.inf))
