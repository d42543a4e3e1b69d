"""The record beside an output, which says how each of its rows was made.

Its first line is the job's `Recipe`, as JSON. Then, for each row of the output in order, a line has
the checksum of the row's input and the checksum of the row itself.
"""

import os
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from typing import IO, Annotated, Self

import numpy as np
import PIL
from pydantic import BaseModel, Field, ValidationError
from xxhash import xxh3_64_intdigest

from layerbook.inference import checksums
from layerbook.inference.formats import Format
from layerbook.inference.predictor import Predictor
from layerbook.inference.rows import Layout
from layerbook.layers import records
from layerbook.layers.tree import Tree

# These fields of a config change a row by rounding at most. Any other counts, as a new one will.
_NEUTRAL = {"inputs", "output", "overwrite", "resume"}
_NEUTRAL |= {"device", "threads", "batch_size", "executor", "workers"}
_LINE_BYTES = 34


class Recipe(BaseModel, frozen=True):
    """Everything but its input that a row depends on."""

    choices: dict[str, str]
    """A checksum of the model, and of each setting that is not at its default."""
    max_pixels: int
    code: str
    """A checksum of the versions of layerbook and Pillow, what users' layers do, and the scores."""
    fields: tuple[Annotated[str, Field(pattern="^(predictions|values|detections|output)$")], ...]
    parts: tuple[tuple[str, tuple[int, ...]], ...]
    top_k: int
    shape: tuple[int, ...]
    dtype: Annotated[str, Field(pattern="^(bool|float(16|32|64)|u?int(8|16|32|64))$")]

    @classmethod
    def of(cls, predictor: Predictor) -> Self:
        fields, top_k, shape, dtype, parts = predictor.layout
        intake, chosen = predictor.intake, dict(records.written(predictor.config))
        # For these, what is in effect counts, and not how it was asked for.
        chosen |= {"model": predictor.model, "preprocessing": intake.steps, "top_k": top_k}
        chosen["tokenizer"] = intake.text and intake.text.tokenizer.definition
        chosen["label list"] = predictor.labels
        if "draw" in chosen:
            chosen["draw"] = os.path.abspath(chosen["draw"])
        for field in *_NEUTRAL, "max_pixels", "labels":
            chosen.pop(field, None)
        modules = {type(layer).__module__ for layer in Tree(predictor.model).layers.values()}
        is_ours = all(module.startswith("layerbook.") for module in modules)
        code = _version(), PIL.__version__, None if is_ours else predictor.program().graph
        return cls(
            choices={field: checksums.of_value(value) for field, value in chosen.items()},
            max_pixels=predictor.config.max_pixels,
            code=checksums.of_value((*code, predictor.decoder.scores, intake.usual_rate)),
            fields=fields,
            parts=parts,
            top_k=top_k,
            shape=shape,
            dtype=dtype.name,
        )

    @classmethod
    def read(cls, file: IO[bytes]) -> Self | None:
        """The recipe in a record, or None if the record is empty or damaged."""
        try:
            return cls.model_validate_json(file.readline())
        except ValidationError:
            return None

    @property
    def layout(self) -> Layout:
        return Layout(self.fields, self.top_k, self.shape, np.dtype(self.dtype), self.parts)

    def changes_since(self, old: Self) -> list[str]:
        """The config's fields that now differ. A higher `max_pixels` changes no earlier result."""
        fields = self.choices | old.choices
        changed = [name for name in fields if self.choices.get(name) != old.choices.get(name)]
        return changed + ["max_pixels"] * (self.max_pixels < old.max_pixels)


def _version() -> str | None:
    try:
        return version("layerbook")
    except PackageNotFoundError:  # It is being run from a checkout.
        return None


class RecordFormat(Format):
    def __init__(self, recipe: Recipe) -> None:
        self._header = recipe.model_dump_json().encode() + b"\n"

    def header(self, count: int) -> bytes:
        return self._header

    def read_header(self, file: IO[bytes]) -> bool:
        return file.readline().endswith(b"\n")

    def read_rows(self, file: IO[bytes]) -> Iterator[bytes]:
        while len(line := file.read(_LINE_BYTES)) == _LINE_BYTES:
            yield line


def line(input_checksum: int, row: bytes) -> bytes:
    return b"%016x %016x\n" % (input_checksum, xxh3_64_intdigest(row, input_checksum))


def input_checksum(recorded: bytes, row: bytes) -> int | None:
    """The checksum of the input that a row was made from, or None if this is not its line."""
    try:
        checksum = int(recorded[:16], 16)
    except ValueError:
        return None
    return checksum if checksum >= 0 and recorded == line(checksum, row) else None
