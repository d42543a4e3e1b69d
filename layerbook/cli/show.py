"""`layerbook show`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from layerbook import jsontext, models
from layerbook.cli.app import app, report, say
from layerbook.cli.options import InputShapes, Model, with_input_shapes
from layerbook.errors import LayerbookError
from layerbook.layers.base import Layer
from layerbook.layers.shapes import example_shapes
from layerbook.serialization import disk, load, reading
from layerbook.serialization.files import locate, naming
from layerbook.text import printable

_PIPE_SIZE = 200, 0  # wide enough that each layer has one line, for grep


@app.command()
def show(
    model: Model,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="Draw the graph in this .html file."),
    ] = None,
    input_shape: InputShapes = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a file that show did not write.")
    ] = False,
) -> None:
    """List a model's layers with their output shapes, parameters and operations, or draw them."""
    path = None if output is None else _page_path(output, overwrite)
    summary = _without_download(model, input_shape).summary()
    if path is None:
        say(summary.text(shutil.get_terminal_size(_PIPE_SIZE).columns))
        return
    page = summary.page(summary.root.layer.name or locate(model).stem)
    with naming(path):
        disk.replace(disk.followed(path), page.encode())
    if summary.note:
        report(printable(summary.note))
    say(f"wrote {output}")


def _without_download(source: str, shapes: list[str] | None) -> Layer:
    """A zoo model comes as its architecture, from which every count follows."""
    path = locate(source)
    if path not in models.files().values():
        return with_input_shapes(load(source), shapes)
    data, found = jsontext.parse(path.read_bytes())
    architecture = reading.read(data | {"weights": None}, found, path.parent)
    resized = with_input_shapes(architecture, shapes)
    # With no weights to object, any shape would pass, and be counted as some other network.
    architecture.output_shape(*example_shapes(resized, 1))
    return resized


def _page_path(name: str, overwrite: bool) -> Path:
    """An earlier page is replaced, since it can be drawn again. Any other file is kept."""
    from layerbook.summary.page import SIGNATURE  # which the other commands need not wait for

    path, start = Path(name).expanduser(), SIGNATURE.encode()
    if path.suffix.lower() not in (".html", ".htm"):
        raise LayerbookError(f"{name}: the page's name must end in .html")
    if path.is_file() and not overwrite:
        with naming(name), path.open("rb") as file:
            if not start.startswith(file.read(len(start))):
                raise LayerbookError(
                    f"{name} exists, and is not a page that show wrote; --overwrite replaces it"
                )
    return path
