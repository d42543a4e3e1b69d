"""`layerbook bench`."""

import time
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from layerbook.cli.app import app, say, table
from layerbook.cli.options import (
    InputShapes,
    Model,
    random_inputs,
    require_input_shape,
    with_input_shapes,
)
from layerbook.errors import ShapeError
from layerbook.layers import FullyConnectedLayer, Layer
from layerbook.layers.shapes import example_shapes
from layerbook.ops.graph import Array
from layerbook.program import Call
from layerbook.serialization import load
from layerbook.text import printable

if TYPE_CHECKING:
    from layerbook.engines.cpu.schedule import Step


@app.command()
def bench(
    model: Model,
    batch_size: Annotated[int, typer.Option(min=1, help="Samples in a call.")] = 1,
    threads: Annotated[int | None, typer.Option(help="All cores by default.")] = None,
    input_shape: InputShapes = None,
) -> None:
    """Time a model on the CPU, layer by layer. Missing weights get random values."""
    network = with_input_shapes(load(model), input_shape)
    require_input_shape(network, "timing")
    shapes = example_shapes(network, batch_size)
    if batch_size > 1 and all(shape[:1] != (batch_size,) for shape in shapes):
        raise ShapeError(f"the model takes no batch of {batch_size}; leave out --batch-size")
    steps, runs = _profile(network.initialized(), shapes, threads)
    seconds, peak = np.median(runs, axis=0), _peak(threads)

    rows = [("layer", "µs", "of peak", "kernels")]
    for origin, group in groupby(zip(steps, seconds), lambda pair: pair[0].origin):
        own, times = zip(*group)
        share = sum(step.flops / step.saving for step in own) / max(sum(times), 1e-9) / peak
        kernels = "; ".join(dict.fromkeys(step.description for step in own))
        rows.append(
            (
                printable(origin),
                f"{sum(times) * 1e6:9,.1f}",
                f"{share:5.0%}" if share else "",
                kernels,
            )
        )
    say(table(rows))
    say(
        f"{seconds.sum() * 1e3:.3f} ms for {' and '.join(map(str, shapes))}. The peak is "
        f"{peak / 1e9:.0f} GFLOP/s."
    )


def _peak(threads: int | None) -> float:
    """The FLOP/s of so many threads, each at its best on a product that stays in the cache.

    One thread is timed, and its quickest call counts. Other work on the machine could otherwise
    slow the product more than the model, and every share would come out too high.
    """
    from layerbook.engines.cpu import CpuEngine

    square = FullyConnectedLayer(outputs=512, bias=False, input_shape=(256,)).initialized()
    steps, runs = _profile(square, [(384, 256)], 1)
    best = float(runs.sum(axis=1).min())
    return CpuEngine(threads).threads * sum(step.flops for step in steps) / best


def _profile(
    model: Layer, shapes: Sequence[Sequence[int]], threads: int | None
) -> tuple[list["Step"], Array]:
    """The plan's steps, and their seconds in each call, over half a second or three calls."""
    from layerbook.engines.cpu.plan import CpuPlan

    given = random_inputs(model, shapes)
    prepared = model.compile("cpu", threads).prepared(
        Call(tuple((x.shape, x.dtype) for x in given))
    )
    plan, inputs = prepared.forward, prepared.adopted(given, prepared.program.data)
    assert isinstance(plan, CpuPlan)
    plan(inputs)
    runs: list[Array] = []
    stop = time.perf_counter() + 0.5
    while len(runs) < 3 or time.perf_counter() < stop:
        runs.append(plan.timed(inputs))
    return plan.steps, np.array(runs)
