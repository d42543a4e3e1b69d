"""Arguments and options that several commands take."""

import os
import re
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import typer

from layerbook.errors import LayerbookError
from layerbook.layers.base import Layer
from layerbook.layers.fields import LARGEST, SampleShape
from layerbook.ops.graph import Array
from layerbook.ops.types import limits

Model = Annotated[str, typer.Argument(help="A zoo name, a model file, or hf://owner/name/file.")]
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
    parsed = [parsed_shape(text) for text in shapes]
    return model.replace(input_shape=parsed[0] if len(parsed) == 1 else parsed).check()


def require_input_shape(model: Layer, purpose: str) -> None:
    if not model.input_ports():
        raise LayerbookError(
            f"{purpose} needs the shape of the input, and the model declares none; "
            "give it without the batch, as in --input-shape 3,224,224"
        )


def random_inputs(model: Layer, shapes: Sequence[Sequence[int]], below: int = 2) -> list[Array]:
    """Seeded arrays of the model's input types.

    Integers wider than a byte are usually indices, so they run from 0 to just `below` a limit.
    """
    rng, arrays = np.random.default_rng(0), []
    for port, shape in zip(model.input_ports(), shapes):
        if (dtype := port.exact_type) is None:
            arrays.append(np.asarray(rng.standard_normal(shape, np.float32)))
        else:
            low, high = limits(dtype) if dtype.itemsize == 1 else (0, below - 1)
            arrays.append(np.asarray(rng.integers(int(low), int(high) + 1, shape), dtype))
    return arrays


def parsed_shape(text: str) -> SampleShape:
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
