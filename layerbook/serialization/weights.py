"""The weights file: how a model file names it, and the safetensors in it."""

import hashlib
import os
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import safetensors.numpy
from pydantic import Field, model_validator

from layerbook import jsontext
from layerbook.errors import FormatError, WeightsError, listing
from layerbook.layers.fields import Record
from layerbook.ops.graph import Array
from layerbook.serialization import disk, hub
from layerbook.serialization.limits import MOST_UNPACKED_BYTES, tensor_values
from layerbook.tensor import Tensor

_DTYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
_MOST_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
_HUB_STEP = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_HubPath = Annotated[str, Field(pattern=f"^{_HUB_STEP}(/{_HUB_STEP})*$", max_length=200)]


def is_plain_name(name: str) -> bool:
    """Whether a file's name has no folder in it, on any system."""
    return not re.search(r"[/\\\0]|^[A-Za-z]:|^\.{0,2}$", name)


class WeightsFile(Record):
    """A safetensors file, whose tensors are matched to the model's weights by key."""

    repository: _HubPath | None = None
    """On the Hugging Face hub, as "owner/name". Without it, the file lies beside the model's."""
    revision: _HubPath | None = None
    """The repository's commit, tag or branch; "main" by default."""
    file: str
    size: Annotated[int, Field(ge=0, le=MOST_UNPACKED_BYTES)] | None = None
    """The file's size in bytes."""
    sha256: Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")]
    ignore: Annotated[tuple[Annotated[str, Field(max_length=200)], ...], Field(max_length=64)] = ()
    """Tensors in the file that the model does not use. A * stands for any text."""
    absent: tuple[str, ...] = ()
    """Keys of weights that the file does not give, and that are still to be initialized."""

    @model_validator(mode="after")
    def _check_place(self) -> Self:
        if self.repository and not re.fullmatch(f"{_HUB_STEP}(/{_HUB_STEP})*", self.file):
            raise ValueError(f"file needs a path inside the repository, got {self.file!r:.80}")
        if not self.repository and not is_plain_name(self.file):
            raise ValueError(
                f"file needs the name of a file in the model's own folder, got {self.file!r:.80}"
            )
        if self.revision and not self.repository:
            raise ValueError("revision is for a file in a repository")
        return self

    def is_at_hand(self) -> bool:
        """Whether reading it needs no download."""
        return self.repository is None or self._cached(self.repository) is not None

    def _cached(self, repository: str) -> Path | None:
        return hub.cached(repository, self.revision, self.file, self.sha256.lower())

    def read(self, folder: Path) -> dict[str, Tensor]:
        """The tensors, but for those ignored, from a file whose checksum is right."""
        if self.repository is None:
            return self._read(disk.beside(folder, self.file))
        cached = self._cached(self.repository)
        path = cached or hub.download(self.repository, self.revision, self.file)
        try:
            return self._read(path)
        except WeightsError as error:
            raise WeightsError(f"{error}; to download it again, delete {path.resolve()}") from None

    def _read(self, path: Path) -> dict[str, Tensor]:
        what = f"the weights file {self.file}"
        with disk.opened(path, what, MOST_UNPACKED_BYTES, WeightsError) as file:
            size = os.fstat(file.fileno()).st_size
            if size < (self.size or 8):
                raise WeightsError(_truncated(what, size, self.size or 8))
            head = file.read(8)
            length = int.from_bytes(head, "little")
            head += file.read(min(length, _MOST_HEADER_BYTES, size))
            # Tensors are views of the one buffer that is checked. The file is not mapped, since
            # writing to it later would then change the weights, or end the process with SIGBUS.
            body = np.empty(max(size - len(head), 0), np.uint8)
            count = file.readinto(body.data)
            body.flags.writeable = False
            body = body[:count]
        if (found := _sha256(head, body.data)) != self.sha256.lower():
            if not self.size and size < (needed := _declared_size(head)):
                raise WeightsError(_truncated(what, size, needed))
            raise WeightsError(
                f"{what} fails its checksum, so it is damaged or is another model's: "
                f"its SHA-256 is {found}, and should be {self.sha256}"
            )
        try:
            return self._tensors(_entries(head), body)
        except FormatError as error:
            raise WeightsError(f"{what} cannot be used: {error}") from None

    def _tensors(self, entries: dict[str, Any], body: Array) -> dict[str, Tensor]:
        used = {
            key: entry
            for key, entry in entries.items()
            if not any(fnmatchcase(key, pattern) for pattern in self.ignore)
        }
        if odd := [f"{k} ({e['dtype']:.20})" for k, e in used.items() if e["dtype"] not in _DTYPES]:
            raise FormatError(f"weights must be {', '.join(_DTYPES)}, unlike {listing(odd)}")
        tensors, reached = {}, 0
        for key, entry in sorted(used.items(), key=lambda item: item[1]["data_offsets"]):
            (start, stop), dtype = entry["data_offsets"], np.dtype(_DTYPES[entry["dtype"]])
            needed = tensor_values(key, entry["shape"]) * dtype.itemsize
            if not reached <= start <= stop <= body.size or stop - start != needed:
                raise FormatError(f"{key} needs {needed} bytes of its own, and does not have them")
            array = body[start:stop].view(dtype).reshape(entry["shape"])
            tensors[key], reached = Tensor.adopt(np.require(array, requirements="A")), stop
        return tensors


def pack(stem: str, tensors: Mapping[str, Tensor]) -> tuple[WeightsFile, bytes]:
    """A weights file's description and content. The same tensors give the same name and bytes."""
    content = safetensors.numpy.save({key: tensor.array for key, tensor in tensors.items()})
    sha256 = _sha256(content)
    return WeightsFile(file=packed_name(stem, sha256), sha256=sha256), content


def packed_name(stem: str, sha256: str) -> str:
    plain = re.sub(r"[\\:\ud800-\udfff]", "_", stem)  # what JSON or Windows would not take
    return f"{plain}.{sha256[:16]}.safetensors"


def _sha256(*parts: bytes | memoryview) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _truncated(what: str, size: int, needed: int) -> str:
    return f"{what} is truncated: it has {size:,} bytes, and needs at least {needed:,}"


def _entries(head: bytes) -> dict[str, Any]:
    """Each tensor's dtype, shape and data_offsets, from the start of a safetensors file."""
    try:
        header = jsontext.parse_unique(head[8:])
    except FormatError:
        header = None
    if isinstance(header, dict):
        header.pop("__metadata__", None)
        if all(map(_is_entry, header.values())):
            return header
    raise FormatError("it does not begin with a valid safetensors header")


def _is_entry(entry: Any) -> bool:
    match entry:
        case {"dtype": str(), "shape": [*shape], "data_offsets": [start, stop]}:
            return all(type(n) is int and 0 <= n < 2**64 for n in (*shape, start, stop))
    return False


def _declared_size(head: bytes) -> int:
    """The least size that a safetensors file says that it has, or 0 if it is no such file."""
    length = int.from_bytes(head[:8], "little")
    if len(head) < 8 + length <= _MOST_HEADER_BYTES:
        return 8 + length
    try:
        return len(head) + max((e["data_offsets"][1] for e in _entries(head).values()), default=0)
    except FormatError:
        return 0
