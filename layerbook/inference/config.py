"""The run config: which model to run on which files, and what to write."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from layerbook import jsontext
from layerbook.errors import FormatError
from layerbook.layers.fields import Count, Precision, Record
from layerbook.layers.preprocessing import Preprocessing
from layerbook.layers.problems import problems
from layerbook.serialization import disk, hub

MAX_PIXELS = 120_000_000  # admits a 108-megapixel photo, which takes 430 MB to decode
_PILLOWS_LIMIT = 178_956_970  # it opens nothing larger

Name = Annotated[str, Field(min_length=1)]


class RunConfig(Record):
    """A job for `layerbook run`. In a file, paths are relative to that file."""

    model: Name
    """A zoo name, a model file, or the hf:// path of one on the Hugging Face hub."""
    inputs: tuple[str, ...]
    """Images, .npy arrays, folders (with their subfolders) and globs."""
    output: Name | None = None
    """A .csv, .jsonl or .npy file. Without one, the command prints a table."""
    top_k: Count | None = None
    """How many classes to give for each input, where rows hold classes. 5 by default."""
    raw: bool = False
    """Give the model's output as it is, in place of classes."""
    features: Name | None = None
    """Give the output of the layer with this name or path."""
    preprocessing: Preprocessing | None = None
    """The fields given here replace those of the model's own."""
    device: Name | None = None
    threads: Count | None = None
    precision: Precision = "Auto"
    batch_size: Count | None = None
    """By default, about as many values as 16 photos of 224 x 224."""
    executor: Literal["local", "ray"] = "local"
    """Run in this process, or on the workers of a Ray cluster."""
    workers: Count | None = None
    """The most Ray workers to use. By default, one for each CPU or GPU of the cluster."""
    max_pixels: Annotated[int, Field(ge=1, le=_PILLOWS_LIMIT)] = MAX_PIXELS
    """A larger image gets an error row, and is not decoded."""
    overwrite: bool = False
    """Replace the output file if it exists."""
    resume: bool = False
    """Keep the rows in the output file that are still right, and run the other inputs."""

    @property
    def wants_values(self) -> bool:
        """Whether the job asks for arrays even of a classifier."""
        return self.raw or bool(self.features) or (self.output or "").lower().endswith(".npy")

    @field_validator("inputs", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _paths(cls, value: Any) -> Any:
        paths = value if isinstance(value, list | tuple) else [value]
        if not paths or "" in paths or not all(isinstance(p, str | os.PathLike) for p in paths):
            raise ValueError(f"needs a path, or a list of paths, got {value!r:.60}")
        return tuple(map(os.fspath, paths))

    @field_validator("model", "output", mode="before")
    @classmethod
    def _path(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.overwrite and self.resume:
            raise ValueError("choose overwrite or resume, not both")
        if self.resume and not self.output:
            raise ValueError("resume needs an output file")
        if self.workers and self.executor != "ray":
            raise ValueError(f"workers is for the executor ray, not {self.executor}")
        return self


Source = RunConfig | Mapping[str, Any] | str | os.PathLike[str] | None


def resolved(source: Source, overrides: Mapping[str, Any]) -> tuple[RunConfig, Path]:
    """A config with the overrides in place, and the folder that its inputs are relative to.

    Paths in a file are relative to it, and those in the overrides to the working folder.
    """
    if not isinstance(source, str | os.PathLike):
        return _validated(_overridden(dict(source or {}), overrides)), Path()
    path = Path(source)
    try:
        with disk.regular_file(path, "the run config") as file:
            data, found = jsontext.parse(file.read())
        if not isinstance(data, dict):
            raise FormatError(f"a run config is a JSON object, got {data!r:.40}")
        if "class" in data:
            raise FormatError("this is a model, not a run config; name the inputs after it")
        data.pop("$schema", None)
        config = _validated(_overridden(data, overrides), found)
    except FormatError as error:
        raise FormatError(*(f"{path}: {problem}" for problem in error.problems)) from None
    except OSError as error:
        raise FormatError(f"{path}: cannot read this run config: {error.strerror}") from None
    moved = {}
    if "model" not in overrides and _names_file(config.model, path.parent):
        moved["model"] = path.parent / os.path.expanduser(config.model)
    if "output" not in overrides and config.output:
        moved["output"] = path.parent / os.path.expanduser(config.output)
    return config.replace(**moved), Path() if "inputs" in overrides else path.parent


def _names_file(model: str, folder: Path) -> bool:
    if hub.is_address(model):
        return False
    return bool(Path(model).suffix) or Path(model).name != model or os.path.isfile(folder / model)


def _overridden(data: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An override also withdraws the fields that it rules out."""
    if overrides.get("overwrite") or overrides.get("resume"):
        data |= {"overwrite": False, "resume": False}
    if str(overrides.get("executor")).lower() == "local":
        data |= {"workers": None}
    return data | dict(overrides)


def _validated(data: dict[str, Any], found: Sequence[str] = ()) -> RunConfig:
    try:
        config = RunConfig.model_validate(data)
    except ValidationError as error:
        raise FormatError(*found, *problems(error, data, RunConfig, {})) from None
    if found:
        raise FormatError(*found)
    return config
