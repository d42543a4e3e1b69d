"""What a job gives for each input."""

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import orjson

from layerbook.ops.graph import Array, DType, Shape
from layerbook.text import printable


class Prediction(NamedTuple):
    index: int  # type: ignore[assignment]  # hides the tuple's method, to match the JSON key
    label: str | None
    """None if the model has no labels."""
    score: float
    """A probability."""


@dataclass(frozen=True, eq=False)
class Row:
    """One input's predictions, or its values, or the reason why it has neither."""

    input: str
    predictions: tuple[Prediction, ...] = ()
    values: Array | None = None
    error: str | None = None
    note: str | None = None
    """What else the user should know of this input. It is logged, and not written to the output."""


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
    """What a job's rows hold: `top_k` predictions or, if that is 0, the array for one sample."""

    top_k: int
    shape: Shape
    dtype: DType


def shortest(values: Array) -> Any:
    """Nested lists in which a float32 has its own few digits, and not a float64's seventeen.

    They come by way of JSON, so NaN and the infinities are None.
    """
    if values.dtype.kind != "f":
        return np.atleast_1d(values).tolist()
    wide = np.array(values, np.result_type(values.dtype, np.float32), order="C", ndmin=1)
    return orjson.loads(orjson.dumps(wide, option=orjson.OPT_SERIALIZE_NUMPY))
