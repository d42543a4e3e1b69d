"""`layerbook quantize`."""

from typing import Annotated

import typer

from layerbook.cli.app import app, say, table
from layerbook.cli.options import Model, Overwrite, chosen_output
from layerbook.serialization import load, save


@app.command()
def quantize(
    model: Model,
    inputs: Annotated[list[str], typer.Argument(help="Samples: any inputs that `run` takes.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")
    ],
    agreement: Annotated[
        float | None,
        typer.Option(help="How often a classifier's best class must be Float's. 0.97 by default."),
    ] = None,
    error: Annotated[
        float | None,
        typer.Option(help="The most relative error in other outputs. 0.03 by default."),
    ] = None,
    device: Annotated[str | None, typer.Option(help="Where to run the samples.")] = None,
    layers: Annotated[bool, typer.Option("--layers", help="List each layer's precision.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Make a model smaller and faster: Int8 in the layers that can take it, and else Half."""
    from layerbook import quantizing  # only now, because it brings Pillow

    output = chosen_output(model, None, output, overwrite)
    small, report = quantizing.quantize(
        load(model), *inputs, agreement=agreement, error=error, device=device, report=True
    )
    save(small, output)
    if layers:
        say(table([("layer", "precision"), *report.precisions.items()]))
    say(f"{report}\nwrote {output}")
