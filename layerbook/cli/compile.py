"""`layerbook compile`."""

from collections.abc import Sequence
from itertools import product
from typing import Annotated

import typer

from layerbook.cli.app import app, say
from layerbook.cli.options import InputShapes, Model, require_input_shape, with_input_shapes
from layerbook.compiled import prepare
from layerbook.errors import LayerbookError
from layerbook.layers import Layer
from layerbook.layers.batching import with_free_batch
from layerbook.layers.shapes import example_shapes
from layerbook.ops.graph import FLOAT
from layerbook.program import Call
from layerbook.serialization import load

# No kernel depends on a size, but the choice of kernels can. A length of 1 needs no loop, a large
# batch is taken in slices, and a sequence's length sets the width of attention's tiles.
_BATCHES = 1, 2, 17
_LENGTHS = (1,), (1, 40), (40, 1), (3,), (20,), (48,), (61, 99), (224,), (500,)
_THREADS = 1, 64  # the machine that runs the model may have more cores than this one


@app.command("compile")
def compile_kernels(
    model: Model,
    precision: Annotated[
        list[str] | None,
        typer.Option(help="Double, Float, Half or Int8; the model's own by default. Repeatable."),
    ] = None,
    batch_size: Annotated[
        list[int] | None, typer.Option(min=1, help="A batch to be sure of. Repeatable.")
    ] = None,
    input_shape: InputShapes = None,
    features: Annotated[str | None, typer.Option(help="For the output of this layer.")] = None,
) -> None:
    """Fill the cache with a model's CPU kernels, so that later runs need not compile."""
    from layerbook.engines.cpu import library, target

    network = with_input_shapes(load(model), input_shape)
    require_input_shape(network, "compiling")
    network = with_free_batch(network.initialized())
    calls = _calls(network, [*_BATCHES, *(batch_size or [])])
    for each in precision or ["Auto"]:
        _plan(network, each, features, calls)
    say(f"{library.saved()} kernels for {target.NAME} are in {library.folder()}")


def _calls(model: Layer, batches: Sequence[int]) -> list[Call]:
    types = [port.exact_type or FLOAT for port in model.input_ports()]
    shapes = (example_shapes(model, *sizes) for sizes in product(batches, _LENGTHS))
    return list(dict.fromkeys(Call(tuple(zip(each, types))) for each in shapes))


def _plan(model: Layer, precision: str, features: str | None, calls: list[Call]) -> None:
    from layerbook.engines.cpu import CpuEngine

    program = model.compile("cpu", None, precision, [features] if features else None).program
    engine, plans, errors = CpuEngine(), [], []
    for call, engine.threads in product(calls, _THREADS):
        try:
            plans.append(prepare(program, [engine], call))  # kept, to share their packed weights
        except LayerbookError as error:  # no call can have that size either
            errors.append(error)
    if not plans:
        raise errors[0]
