"""`layerbook init`."""

from typing import Annotated

import typer

from layerbook.cli.app import app, counted, say
from layerbook.cli.options import (
    InputShapes,
    Model,
    Output,
    OutputFlag,
    chosen_output,
    require_input_shape,
    with_input_shapes,
)
from layerbook.layers.tree import Tree
from layerbook.serialization import load, save


@app.command()
def init(
    model: Model,
    output: Output = None,
    flag: OutputFlag = None,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same weights.")] = 0,
    input_shape: InputShapes = None,
) -> None:
    """Give a model random values for the weights that it lacks."""
    output = chosen_output(output, flag)
    architecture = with_input_shapes(load(model), input_shape)
    if missing := Tree(architecture).missing():
        require_input_shape(architecture, "choosing weights")
    save(architecture.initialized(seed), output)
    say(f"wrote {output}, with {counted(len(missing), 'tensor')} initialized")
