"""The run config: which model to run on which files, and what to write."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from layerbook.layers.fields import Count, Precision, Record
from layerbook.layers.preprocessing import Preprocessing

Name = Annotated[str, Field(min_length=1)]


class RunConfig(Record):
    """A job for `layerbook run`. In a file, paths are relative to that file."""

    model: Name
    """A zoo name or a model file."""
    inputs: Annotated[tuple[Name, ...], Field(min_length=1)]
    """Images, .npy arrays, folders (with their subfolders) and globs."""
    output: Name | None = None
    """A .csv, .jsonl or .npy file. Without one, a table is printed."""
    device: Name | None = None
    threads: Count | None = None
    precision: Precision = "Auto"
    top_k: Count = 5
    batch_size: Count = 16
    preprocessing: Preprocessing | None = None
    """The fields given here replace those of the model's own."""

    @field_validator("inputs", mode="before")
    @classmethod
    def _one_input(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value
