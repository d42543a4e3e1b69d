"""What a job gives for each input."""

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import orjson

from layerbook.ops.graph import FLOAT, Array, DType, Shape
from layerbook.text import printable


class Prediction(NamedTuple):
    index: int  # type: ignore[assignment]  # hides the tuple's method, to match the JSON key
    label: str | None
    """None if the model has no labels."""
    score: float
    """A probability."""


class Detection(NamedTuple):
    index: int  # type: ignore[assignment]
    label: str | None
    score: float
    box: tuple[float, ...]
    """Left, top, right and bottom, in the pixels of the upright original."""


@dataclass(frozen=True, eq=False)
class Row:
    """One input's answer, in the field that its task fills, or the reason why it has none."""

    input: str
    predictions: tuple[Prediction, ...] = ()
    values: Any = None
    """An array, or several by name."""
    error: str | None = None
    note: str | None = None
    """What else the user should know of this input. It is logged, and not written to the output."""
    detections: tuple[Detection, ...] = ()
    output: str | None = None
    """The path of the picture that was written."""
    picture: Any = None
    """That picture on its way there: a Pillow image, and then the bytes of its file."""
    text: str | None = None
    """How an input that is a text begins."""
    is_truncated: bool = False
    """Whether that text reached the most tokens, past which any more was cut."""


def log_note(name: str, note: str) -> None:
    logging.getLogger("layerbook").warning("layerbook: %s: %s", printable(name), note)


class Batch(NamedTuple):
    """Rows that were run together."""

    rows: list[Row]
    device: str | None
    """None if no input got a result."""
    paths: list[str]
    """Of each row's file."""
    checksums: list[int]
    """Of each row's input as it was read, or 0 if it could not be."""


class Layout(NamedTuple):
    """What a job's rows hold."""

    fields: tuple[str, ...]
    """Those of Row that are filled."""
    top_k: int = 0
    """The most predictions."""
    shape: Shape = ()
    """Of one sample's values."""
    dtype: DType = FLOAT
    parts: tuple[tuple[str, Shape], ...] = ()
    """The name and shape of each array, if the values are several."""


def shortest(values: Array) -> Any:
    """Nested lists in which a float32 has its own few digits, and not a float64's seventeen.

    They come by way of JSON, so NaN and the infinities are None.
    """
    if values.dtype.kind != "f":
        return np.atleast_1d(values).tolist()
    wide = np.array(values, np.result_type(values.dtype, np.float32), order="C", ndmin=1)
    return orjson.loads(orjson.dumps(wide, option=orjson.OPT_SERIALIZE_NUMPY))
