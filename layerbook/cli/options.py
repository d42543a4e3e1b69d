"""Arguments and options that several commands take."""

import os
import re
from typing import Annotated

import typer

from layerbook.errors import LayerbookError
from layerbook.layers.base import Layer
from layerbook.layers.fields import LARGEST, SampleShape
from layerbook.layers.shapes import FREE_LENGTH

Model = Annotated[str, typer.Argument(help="A zoo name or a model file.")]
Output = Annotated[str | None, typer.Argument(help="The file to write: .json or .onnx.")]
OutputFlag = Annotated[
    str | None, typer.Option("--output", "-o", metavar="FILE", help="The same, as a flag.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output file.")]
InputShapes = Annotated[
    list[str] | None,
    typer.Option(
        "--input-shape",
        metavar="SHAPE",
        help="The shape of one sample, as in 3,224,224 or 3,any,any. Repeat it for each input.",
    ),
]


def chosen_output(model: str, argument: str | None, flag: str | None, overwrite: bool) -> str:
    """The file to write, which may be named as for `run`, with -o.

    A file that is there may hold trained weights, so it is kept, unless it is the model's own.
    """
    given = [name for name in (argument, flag) if name is not None]
    if len(given) != 1:
        raise LayerbookError("name one file to write, after the model or with -o")
    source, output = (os.path.realpath(os.path.expanduser(name)) for name in (model, *given))
    if os.path.isfile(output) and os.path.getsize(output) and output != source and not overwrite:
        raise LayerbookError(f"{given[0]} exists; use --overwrite to replace it")
    return given[0]


def with_input_shapes(model: Layer, shapes: list[str] | None) -> Layer:
    """The model with the input shape that the command line gives, if it gives one."""
    if not shapes:
        return model
    parsed = [_shape(text) for text in shapes]
    return model.replace(input_shape=parsed[0] if len(parsed) == 1 else parsed).check()


def require_input_shape(model: Layer, purpose: str) -> None:
    if not model.input_shapes():
        raise LayerbookError(
            f"{purpose} needs the shape of the input, and the model declares none; "
            "give it without the batch, as in --input-shape 3,224,224"
        )


def example_shapes(model: Layer) -> list[list[int]]:
    """Inputs that the model declares it takes: two samples, with free lengths filled in."""
    return [[2, *(n or FREE_LENGTH for n in sample)] for sample in model.input_shapes()]


def _shape(text: str) -> SampleShape:
    words = re.findall(r"[^\s,x()\[\]]+", text.lower())
    lengths = [int(word) if re.fullmatch(r"[0-9]{1,10}", word) else word for word in words]
    free = ("any", "null", "none")
    if len(lengths) > 31 or not all(
        0 < n <= LARGEST if isinstance(n, int) else n in free for n in lengths
    ):
        raise LayerbookError(
            f"--input-shape needs lengths from 1, as in 3,224,224 or 3,any,any; got {text:.80}"
        )
    return tuple(n if isinstance(n, int) else None for n in lengths)
