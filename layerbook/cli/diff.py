"""`layerbook diff`."""

import typer

from layerbook.cli.app import app, say
from layerbook.cli.options import Model
from layerbook.serialization import load
from layerbook.serialization.differences import differences


@app.command()
def diff(old: Model, new: Model) -> None:
    """Say which layers, fields and weights differ. Exit status 1 means that some do."""
    lines = differences(load(old), load(new))
    say("\n".join(lines) or "the models are the same")
    raise typer.Exit(1 if lines else 0)
