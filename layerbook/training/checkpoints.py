"""A run's whole state as one safetensors file, which is replaced all at once or not at all."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from layerbook.errors import FormatError, LayerbookError, listing
from layerbook.layers.base import Layer
from layerbook.layers.tree import Tree
from layerbook.ops.graph import Array
from layerbook.ops.types import named
from layerbook.serialization import disk
from layerbook.serialization.files import naming
from layerbook.tensor import Tensor
from layerbook.training.batches import Batch, digest_of

NAME, _VERSION = "checkpoint.safetensors", 1


class Snapshot(NamedTuple):
    identity: dict[str, Any]
    """What run this is: its settings, and digests of its model and its data."""
    progress: dict[str, Any]
    arrays: dict[str, dict[str, Array]]
    """In groups, by key."""
    first: Batch | None
    """The batch that the losses were chosen from, so that the same ones are chosen again."""


def without_samples(batch: Batch) -> Batch:
    """Only the shapes and types of the inputs matter to the choice of a loss."""
    blanks = tuple(_blank(x.shape, x.dtype.name) for x in batch.inputs)
    return Batch(blanks, Batch((), batch.targets).mapped(np.array).targets)


def _blank(shape: Any, dtype: str) -> Array:
    return np.broadcast_to(np.zeros((), named(dtype)), shape)


def file_in(folder: str | os.PathLike[str]) -> Path:
    """The checkpoint's file. Its folder is made, so that a bad place shows before any training."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise LayerbookError(f"checkpoint needs the path of a folder, got {folder!r:.40}")
    path = Path(folder).expanduser()
    with naming(folder):
        if path.exists() and not path.is_dir():
            raise FormatError("this is a file, and a checkpoint needs a folder")
        path.mkdir(parents=True, exist_ok=True)
    return path / NAME


def write(folder: str | os.PathLike[str], snapshot: Snapshot) -> None:
    groups, first = dict(snapshot.arrays), None
    if batch := snapshot.first:
        groups["targets"] = {str(i): y for i, y in enumerate(batch.target_arrays)}
        names = list(batch.targets) if isinstance(batch.targets, dict) else None
        first = {"inputs": [(x.shape, x.dtype.name) for x in batch.inputs], "names": names}
    arrays = {
        f"{name}/{key}": np.asarray(array, order="C")
        for name, group in groups.items()
        for key, array in group.items()
    }
    parts = {"identity": snapshot.identity, "progress": snapshot.progress, "first": first}
    text = json.dumps({"version": _VERSION, "groups": list(groups)} | parts)
    content = safetensors.numpy.save(arrays, {"run": text, "digest": _digest(text, arrays)})
    with naming(path := file_in(folder)):
        disk.replace(path, content)


def _digest(text: str, arrays: Mapping[str, Array]) -> str:
    return digest_of([np.frombuffer(text.encode(), np.uint8), *map(arrays.get, sorted(arrays))])


def read(folder: str | os.PathLike[str], identity: Mapping[str, Any]) -> Snapshot | None:
    """None if nothing has been saved there. Raises if it is damaged, or is another run's."""
    if not (path := file_in(folder)).exists():
        return None
    with naming(path):
        run, arrays = _contents(path)
        if run["version"] != _VERSION:
            raise FormatError("this checkpoint is from another version of layerbook")
        wanted = json.loads(json.dumps(identity))
        if others := [name for name in wanted if run["identity"].get(name) != wanted[name]]:
            raise FormatError(
                f"this checkpoint is of a run that differs in its {listing(others)}; give the "
                "same again, or start afresh in another folder"
            )
    groups: dict[str, dict[str, Array]] = {name: {} for name in run["groups"]}
    for name, array in arrays.items():
        group, _, key = name.partition("/")
        groups[group][key] = array
    batch = None
    if first := run["first"]:
        given = groups.pop("targets")
        targets = tuple(given[str(i)] for i in range(len(given)))
        inputs = tuple(_blank(*kind) for kind in first["inputs"])
        batch = Batch(inputs, dict(zip(first["names"], targets)) if first["names"] else targets)
    return Snapshot(run["identity"], run["progress"], groups, batch)


def _contents(path: Path) -> tuple[dict[str, Any], dict[str, Array]]:
    try:
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            notes = file.metadata() or {}
            arrays = {key: file.get_tensor(key) for key in file.offset_keys()}
        if "run" in notes and notes.get("digest") == _digest(notes["run"], arrays):
            return json.loads(notes["run"]), arrays
    except safetensors.SafetensorError:
        pass
    raise FormatError("this checkpoint is damaged; delete it to start afresh")


def digest_of_model(model: Layer) -> str:
    """Of its layers' fields and its weights. Unlike a file, it needs no class to be registered."""
    arrays: list[Array] = []
    for path, layer in Tree(model).layers.items():
        inside = layer.mapped_children(lambda _, child: child)
        fields = [(name, value) for name, value in layer if name not in inside]
        text = repr((path, type(layer).__name__, fields))
        arrays.append(np.frombuffer(text.encode(), np.uint8))
        arrays += (value.array for _, value in fields if isinstance(value, Tensor))
    return digest_of(arrays)


def described(setting: Any) -> Any:
    """A loss, or a number, or several of those, as JSON data."""
    if isinstance(setting, Mapping):
        return {str(name): described(value) for name, value in setting.items()}
    if isinstance(setting, list | tuple):
        return [described(item) for item in setting]
    return digest_of_model(setting) if isinstance(setting, Layer) else str(setting).lower()
