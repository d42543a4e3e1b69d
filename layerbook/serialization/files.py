"""`load` and `save`: which format a file is in, and errors that name the file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from layerbook import jsontext, models
from layerbook.errors import FormatError, LayerbookError, ShapeError, WeightsError, suggestion
from layerbook.layers.base import Layer
from layerbook.layers.ending import check_labels
from layerbook.serialization import disk, hub, reading, writing
from layerbook.serialization.limits import MOST_FILE_BYTES

# What else gets given as a model: other libraries' files, and an input in the model's place.
_FOREIGN = {".pt", ".pth", ".ckpt", ".pkl", ".h5", ".hdf5", ".keras", ".pb", ".tflite"}
_DATA = {".jpg", ".jpeg", ".png", ".npy"}
_READABLE = "a model is layerbook's JSON, MindsEye's JSON or zip, or ONNX"
LIBRARIES = "timm:", "transformers:"  # what `convert` takes too


def load(source: str | os.PathLike[str]) -> Layer:
    """The model in a file (our JSON, MindsEye's JSON or zip, or ONNX), or a zoo model by name.

    A file on the Hugging Face hub is "hf://owner/name/file", with any "@revision" after the name.
    Loading runs no code, and reads nothing outside the model's folder and the hub cache.
    """
    path = locate(source)
    with naming(source):
        if hub.is_address(name := os.fspath(source)):
            with hub.reading(hub.Address.parse(name), path):
                return _read(path)
        while True:
            seen = _version(path)
            try:
                return _read(disk.followed(path))
            except WeightsError:
                # A save may have replaced the file, and removed its weights, since it was read.
                if _version(path) == seen:
                    raise


def save(model: Layer, path: str | os.PathLike[str]) -> None:
    """Write a model as our JSON or as ONNX, whichever the name ends in.

    A model that `load` or `layerbook check` would refuse is not written. However a save ends, it
    leaves either the old model or the new one whole.
    """
    if not isinstance(model, Layer):
        raise LayerbookError(f"save needs a layer and then a path, got a {type(model).__name__}")
    given = _as_path(path)
    with naming(path):
        check_destination(path)
        check_labels(model)
        if given.suffix.lower() == ".json":
            writing.write(model, disk.followed(given))
        else:
            from layerbook.serialization import onnx

            disk.replace(disk.followed(given), onnx.to_bytes(model))


def check_destination(path: str | os.PathLike[str]) -> None:
    if hub.is_address(os.fspath(path)):
        raise FormatError("the hub is only read from; save to a file, and upload that")
    if Path(path).suffix.lower() not in (".json", ".onnx"):
        raise FormatError("the name must end in .json or .onnx, to say which to write")


def locate(source: str | os.PathLike[str]) -> Path:
    """The file that `load` reads: the one at this path, or else the zoo's of this name.

    One on the hub is fetched into the cache.
    """
    path, zoo = _as_path(source), models.files()
    if hub.is_address(os.fspath(source)):
        with naming(source):
            address = hub.Address.parse(os.fspath(source))
            if path.suffix.lower() in _FOREIGN | _DATA | {".safetensors", ".bin"}:
                raise _not_a_model(path.suffix.lower())  # before a download that may be large
            return address.fetch()
    if not os.path.isfile(path) and os.fspath(source) in zoo:
        return zoo[os.fspath(source)]
    if not os.path.exists(path):
        if os.fspath(source).startswith(LIBRARIES):
            raise FormatError(f"{source}: convert it first: layerbook convert {source} model.json")
        hint = suggestion(os.fspath(source), zoo) or f"; the zoo has {', '.join(zoo)}"
        raise FormatError(f"{path}: there is no such file{'' if path.suffix else hint}")
    return path


@contextmanager
def naming(source: str | os.PathLike[str]) -> Iterator[None]:
    """Make whatever goes wrong with a file a LayerbookError, each line led by the file's name."""
    name = os.fspath(source)
    try:
        yield
    except FormatError as error:
        raise FormatError(*(f"{name}: {problem}" for problem in error.problems)) from None
    except (ShapeError, WeightsError) as error:
        raise type(error)("\n".join(f"{name}: {line}" for line in str(error).split("\n"))) from None
    except OSError as error:
        raise LayerbookError(f"{name}: {error.strerror or error}") from error
    except MemoryError:
        raise LayerbookError(f"{name}: there is not enough memory for this model") from None


def _as_path(source: object) -> Path:
    text = os.fspath(source) if isinstance(source, os.PathLike) else source
    if not isinstance(text, str) or not text or "\0" in text:
        raise LayerbookError(f"needs the path of a model file, got {source!r:.60}")
    if text.lstrip().startswith("{") and '"class"' in text:
        raise LayerbookError("needs the path of a model file; from_json is what reads JSON text")
    return Path(os.path.expanduser(text))


def _version(path: Path) -> tuple[int, int]:
    found = path.stat()
    return found.st_ino, found.st_mtime_ns


def _not_a_model(suffix: str) -> FormatError:
    if suffix == ".safetensors":
        return FormatError("this holds only weights; load the JSON file that names it")
    if suffix in _DATA:
        return FormatError(f"this looks like an input; {_READABLE}")
    return FormatError(f"{_READABLE}; export this one as ONNX from the library that made it")


def _read(path: Path) -> Layer:
    with disk.opened(path, "the file", MOST_FILE_BYTES) as file:
        start, suffix = file.peek(16), path.suffix.lower()
        is_zip = start.startswith(b"PK")
        is_onnx = suffix == ".onnx" or start.startswith(b"\x08")  # its IR version
        if suffix in _DATA | {".safetensors"} or (suffix in _FOREIGN and not is_onnx):
            raise _not_a_model(suffix)
        text = b"" if is_zip or is_onnx else file.read()
    if is_onnx and not is_zip:
        from layerbook.serialization import onnx

        return disk.read_together(onnx.read, path)
    if is_zip:
        from layerbook.serialization import mindseye

        return mindseye.read_zip(path)
    data, found = jsontext.parse(text)
    if not (isinstance(data, dict) and "format" in data):
        from layerbook.serialization import mindseye

        if mindseye.is_mindseye(data):
            if found:
                raise FormatError(*found)
            return mindseye.read_document(data)
    return reading.read(data, found, path.parent)
