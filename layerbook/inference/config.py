"""The run config: which model to run on which files, and what to write."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, ValidationError, field_validator, model_validator

from layerbook import jsontext
from layerbook.errors import FormatError
from layerbook.layers.fields import Count, Precision, Record
from layerbook.layers.preprocessing import Audio, Preprocessing
from layerbook.layers.problems import problems
from layerbook.layers.tasks import AnyTask, Fraction
from layerbook.serialization import disk, hub

MAX_PIXELS = 120_000_000  # admits a 108-megapixel photo, which takes 430 MB to decode
_PILLOWS_LIMIT = 178_956_970  # it opens nothing larger

Name = Annotated[str, Field(min_length=1)]
MaxPixels = Annotated[int, Field(ge=1, le=_PILLOWS_LIMIT)]


Changed = TypeVar("Changed", bound=Record)
Checked = TypeVar("Checked", bound=Record)


class Settings(Record):
    """What decides an input's answer, in a job and in `predict`."""

    task: AnyTask | None = None
    """What the outputs mean. For the model's own task, the fields given here replace its own."""
    labels: Name | Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """The classes' names, or a text file with one on each line."""
    top_k: Count | None = None
    """The most classes or boxes to give for each input. Classify gives 5 by default."""
    threshold: Fraction | None = None
    """The least score of a class or a box."""
    raw: bool = False
    """Give the model's outputs as they are, whatever its task."""
    features: Name | None = None
    """Give the output of the layer with this name or path."""
    preprocessing: Preprocessing | None = None
    """The fields given here replace those of the model's own. So too for `audio`."""
    audio: Audio | None = None
    tokenizer: Name | None = None
    """A tokenizer.json, or the hf:// path of one."""
    max_tokens: Count | None = None
    """Longer texts are cut."""
    batch_size: Count | None = None
    """By default, about as many values as 16 photos of 224 x 224."""
    max_pixels: MaxPixels = MAX_PIXELS
    """A larger image gets an error row, and is not decoded."""

    @property
    def wants_values(self) -> bool:
        """Whether arrays are needed even of a classifier."""
        return False

    @property
    def names_files(self) -> bool:
        return bool(self.tokenizer) or isinstance(self.labels, str)

    @staticmethod
    def over(own: Changed | None, given: Changed | None) -> Changed | None:
        """A record of the model's, with the fields that are given in place of its own."""
        if own is None or type(own) is not type(given):
            return given or own
        assert given is not None
        changes = (own.model_fields_set, own), (given.model_fields_set, given)
        return type(own)(**{name: getattr(each, name) for names, each in changes for name in names})

    @field_validator("labels", "tokenizer", mode="before")
    @classmethod
    def _file(cls, value: Any) -> Any:
        return _as_text(value)


class RunConfig(Settings):
    """A job for `layerbook run`. In a file, paths are relative to that file."""

    model: Name
    """A zoo name, a model file, or the hf:// path of one on the Hugging Face hub."""
    inputs: tuple[str, ...]
    """Images, recordings, text files, tables, arrays, folders (with their subfolders) and globs."""
    output: Name | None = None
    """A .csv, .jsonl or .npy file, or a folder for pictures. Without one, a table is printed."""
    draw: Name | None = None
    """A folder for copies of the photos, with their boxes drawn on them."""
    column: tuple[Name, ...] | None = None
    """The name of a table's column to read, or a list of them."""
    header: bool | None = None
    """Whether a table's first row names its columns. By default, as its content shows."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark in a table. By default, as its numbers show."""
    encoding: Name | None = None
    """Of text files and tables. By default UTF-8, or UTF-16 where a file says so."""
    device: Name | None = None
    threads: Count | None = None
    precision: Precision = "Auto"
    executor: Literal["local", "ray"] = "local"
    """Run in this process, or on the workers of a Ray cluster."""
    workers: Count | None = None
    """The most Ray workers to use. By default, one for each CPU or GPU of the cluster."""
    overwrite: bool = False
    """Replace the output if it exists."""
    resume: bool = False
    """Keep the rows in the output that are still right, and run the other inputs."""

    @property
    def wants_values(self) -> bool:
        return (self.output or "").lower().endswith(".npy")

    @field_validator("column", mode="before", json_schema_input_type=str | list[str] | None)
    @classmethod
    def _columns(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        try:
            "a".encode(value or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"needs a name such as cp1252 or utf-8, got {value:.40}") from None
        return value

    @field_validator("inputs", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _paths(cls, value: Any) -> Any:
        paths = value if isinstance(value, list | tuple) else [value]
        if not paths or "" in paths or not all(isinstance(p, str | os.PathLike) for p in paths):
            raise ValueError(f"needs a path, or a list of paths, got {value!r:.60}")
        return tuple(map(os.fspath, paths))

    @field_validator("model", "output", "draw", mode="before")
    @classmethod
    def _path(cls, value: Any) -> Any:
        return _as_text(value)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.overwrite and self.resume:
            raise ValueError("choose overwrite or resume, not both")
        if self.resume and not self.output:
            raise ValueError("resume needs an output file")
        if self.workers and self.executor != "ray":
            raise ValueError(f"workers is for the executor ray, not {self.executor}")
        return self


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Source = RunConfig | Mapping[str, Any] | str | os.PathLike[str] | None


def resolved(source: Source, overrides: Mapping[str, Any]) -> tuple[RunConfig, Path]:
    """A config with the overrides in place, and the folder that its inputs are relative to.

    Paths in a file are relative to it, and those in the overrides to the working folder.
    """
    if not isinstance(source, str | os.PathLike):
        return validated(RunConfig, _overridden(dict(source or {}), overrides)), Path()
    path = Path(source)
    config = from_file(RunConfig, path, "run", "inputs", lambda data: _overridden(data, overrides))
    moved = {}
    if "model" not in overrides and names_file(config.model, path.parent):
        moved["model"] = path.parent / os.path.expanduser(config.model)
    for field in {"output", "draw", "labels", "tokenizer"} - overrides.keys():
        if isinstance(name := getattr(config, field), str) and not hub.is_address(name):
            moved[field] = path.parent / os.path.expanduser(name)
    return config.replace(**moved), Path() if "inputs" in overrides else path.parent


def from_file(
    kind: type[Checked],
    path: Path,
    command: str,
    data_field: str,
    overridden: Callable[[dict[str, Any]], dict[str, Any]],
) -> Checked:
    """A command's config, in which `data_field` is what the command takes after a model."""
    what = f"{command} config"
    try:
        with disk.regular_file(path, f"the {what}") as file:
            data, found = jsontext.parse(file.read())
        if not isinstance(data, dict):
            raise FormatError(f"a {what} is a JSON object, got {data!r:.40}")
        if "class" in data:
            raise FormatError(f"this is a model, not a {what}; name the {data_field} after it")
        data.pop("$schema", None)
        return validated(kind, overridden(data), found)
    except FormatError as error:
        raise FormatError(*(f"{path}: {problem}" for problem in error.problems)) from None
    except OSError as error:
        raise FormatError(f"{path}: cannot read this {what}: {error.strerror}") from None


def names_file(model: str, folder: Path) -> bool:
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


def validated(kind: type[Checked], data: dict[str, Any], found: Sequence[str] = ()) -> Checked:
    try:
        config = kind.model_validate(data)
    except ValidationError as error:
        raise FormatError(*found, *problems(error, data, kind, {})) from None
    if found:
        raise FormatError(*found)
    return config
