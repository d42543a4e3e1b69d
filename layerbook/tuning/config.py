"""The train config: which model to fine-tune on which photos, and how."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from layerbook.inference.config import MAX_PIXELS, MaxPixels, Name, from_file, names_file, validated
from layerbook.layers.fields import Count, Record
from layerbook.layers.preprocessing import Preprocessing

Rate = Annotated[float, Field(gt=0)]
Whole = Annotated[int, Field(ge=0)]
_PATHS = "folder", "output", "validation", "curves", "checkpoint"


class TrainConfig(Record):
    """A job for `layerbook train`. In a file, paths are relative to that file."""

    model: Name
    """A zoo name, a model file, or the hf:// path of one on the Hugging Face hub."""
    folder: Name
    """Has a subfolder of photos for each class, whose name is its label."""
    output: Name | None = None
    """The .json or .onnx file to write."""
    epochs: Whole = 10
    """In which only the new head is trained."""
    whole_epochs: Whole = 0
    """In which the whole model is then trained."""
    learning_rate: Rate = 0.003
    """Of the head's epochs."""
    whole_learning_rate: Rate | None = None
    """By default, a thousandth of the size of the model's usual weight."""
    batch_size: Count = 16
    validation: float | Name = 0.2
    """The share of each class that is held out; or another folder of the same classes."""
    patience: Count | None = None
    """Each stage ends after so many epochs without a lower validation loss."""
    flip: bool = True
    """Whether photos are mirrored at random. Not for writing, or wherever left and right matter."""
    crop: bool = True
    """Whether, every other time, a random part of a photo is taken: at least half its area."""
    features: Name | None = None
    """The layer whose output the new head takes. By default, what the old head took."""
    preprocessing: Preprocessing | None = None
    """The fields given here replace those of the model's own."""
    curves: Name | None = None
    """A .png or .svg file for the curves of loss and accuracy."""
    checkpoint: Name | None = None
    """A folder for the run's state, from which the same command goes on if it is stopped."""
    seed: Whole = 0
    """Decides the split, the order, and the flips and crops."""
    max_pixels: MaxPixels = MAX_PIXELS
    """A larger photo is skipped."""
    device: Name | None = None
    threads: Count | None = None
    overwrite: bool = False
    """Replace the output and the curves if they exist."""

    @field_validator("model", *_PATHS, mode="before")
    @classmethod
    def _path(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("validation", mode="plain", json_schema_input_type=float | str)
    @classmethod
    def _share_or_folder(cls, value: Any) -> float | str:
        if isinstance(value, str | os.PathLike) and value:
            return str(value)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1:
            raise ValueError(f"needs a share from 0 and below 1, or a folder, got {value!r:.40}")
        return float(value)


def resolved(file: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> TrainConfig:
    """Paths in a file are relative to it, and those in the overrides to the working folder."""
    if file is None:
        return validated(TrainConfig, dict(overrides))
    path = Path(file).expanduser()
    config = from_file(TrainConfig, path, "train", "folder", lambda data: data | dict(overrides))
    fields = [*_PATHS, *["model"] * names_file(config.model, path.parent)]
    return config.replace(
        **{
            field: path.parent / os.path.expanduser(name)
            for field in fields
            if field not in overrides and isinstance(name := getattr(config, field), str)
        }
    )
