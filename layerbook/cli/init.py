"""`layerbook init`."""

from typing import Annotated

import typer

from layerbook.cli.app import app, say
from layerbook.cli.options import (
    InputShapes,
    Model,
    Output,
    OutputFlag,
    Overwrite,
    chosen_output,
    require_input_shape,
    with_input_shapes,
)
from layerbook.layers.tree import Tree
from layerbook.serialization import load, save
from layerbook.text import counted


@app.command()
def init(
    model: Model,
    output: Output = None,
    flag: OutputFlag = None,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same weights.")] = 0,
    input_shape: InputShapes = None,
    overwrite: Overwrite = False,
) -> None:
    """Give a model random values for the weights that it lacks."""
    output = chosen_output(model, output, flag, overwrite)
    architecture = with_input_shapes(load(model), input_shape)
    if missing := Tree(architecture).missing():
        require_input_shape(architecture, "choosing weights")
    save(architecture.initialized(seed), output)
    say(f"wrote {output}, with {counted(len(missing), 'tensor')} initialized")
