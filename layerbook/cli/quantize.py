"""`layerbook quantize`."""

from typing import Annotated

import typer

from layerbook.cli import jobs
from layerbook.cli.app import app, say, table
from layerbook.cli.options import Model, Overwrite, chosen_output
from layerbook.errors import LayerbookError
from layerbook.serialization import load, save


@app.command()
def quantize(
    model: Model,
    inputs: Annotated[list[str], typer.Argument(help="Samples: any inputs that `run` takes.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="The .json file to write.")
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
    column: jobs.Column = None,
    header: jobs.Header = None,
    decimal: jobs.Decimal = None,
    encoding: jobs.Encoding = None,
    preprocessing: jobs.Preprocessing = None,
    audio: jobs.Audio = None,
    tokenizer: jobs.Tokenizer = None,
    max_tokens: jobs.MaxTokens = None,
    max_pixels: jobs.MaxPixels = None,
    overwrite: Overwrite = False,
) -> None:
    """Make a model smaller and faster: Int8 in the layers that can take it, and else Half."""
    given = jobs.settings(locals(), but=("model", "inputs", "output", "layers", "overwrite"))
    from layerbook import quantizing  # only now, because it brings Pillow

    output = chosen_output(model, None, output, overwrite)
    if not output.lower().endswith(".json"):
        raise LayerbookError(f"{output}: only a .json file holds a quantised model")
    small, report = quantizing.quantize(load(model), *inputs, report=True, **given)
    save(small, output)
    if layers:
        say(table([("layer", "precision"), *report.precisions.items()]))
    say(f"{report}\nwrote {output}")
