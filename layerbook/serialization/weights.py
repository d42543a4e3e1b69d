"""The weights file: how a model file names it, and the safetensors in it."""

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, BinaryIO, Self

import safetensors.numpy
from pydantic import Field, model_validator

from layerbook import jsontext
from layerbook.errors import FormatError, WeightsError, listing
from layerbook.layers.fields import Record
from layerbook.ops.types import named
from layerbook.serialization import disk, hub
from layerbook.serialization.limits import MOST_UNPACKED_BYTES, tensor_values
from layerbook.tensor import Tensor, check_booleans

_TYPE_NAMES = {
    "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "BOOL": "bool",
    "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64",
    "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64",
}  # fmt: skip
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
        if self.repository is None:
            return not hub.is_reading()
        return self._cached(self.repository) is not None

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
            if (found := hashlib.file_digest(file, "sha256").hexdigest()) != self.sha256.lower():
                if not self.size and size < (needed := _declared_size(file)):
                    raise WeightsError(_truncated(what, size, needed))
                raise WeightsError(
                    f"{what} fails its checksum, so it is damaged or is another model's: "
                    f"its SHA-256 is {found}, and should be {self.sha256}"
                )
            # The library opens a file by name. This name is that of the very file that was
            # checked, whatever has since been renamed. Windows cannot replace an open file.
            checked = Path(f"/dev/fd/{file.fileno()}")
            try:
                return self._tensors(checked if checked.exists() else path)
            except safetensors.SafetensorError as error:
                raise WeightsError(f"{what} is no valid safetensors file: {error!s:.200}") from None
            except (FormatError, ValueError) as error:
                raise WeightsError(f"{what} cannot be used: {error}") from None

    def _tensors(self, path: Path) -> dict[str, Tensor]:
        # "pread" reads each tensor straight into its array. The default reads through a memory
        # map, which doubles the peak, and ends the process with SIGBUS if the file is truncated.
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            used = [
                k for k in file.offset_keys() if not any(fnmatchcase(k, p) for p in self.ignore)
            ]
            codes = {key: file.get_slice(key).get_dtype() for key in used}
            if odd := [f"{key} ({code})" for key, code in codes.items() if code not in _TYPE_NAMES]:
                raise FormatError(
                    f"weights must be {', '.join(_TYPE_NAMES)}, unlike {listing(odd)}"
                )
            for key, code in codes.items():
                tensor_values(key, file.get_slice(key).get_shape())
                named(_TYPE_NAMES[code])  # the library asks NumPy for bfloat16 by name
            return {key: Tensor.adopt(check_booleans(file.get_tensor(key))) for key in used}


def pack(stem: str, tensors: Mapping[str, Tensor]) -> tuple[WeightsFile, bytes]:
    """A weights file's description and content. The same tensors give the same name and bytes."""
    content = safetensors.numpy.save({key: tensor.array for key, tensor in tensors.items()})
    sha256 = hashlib.sha256(content).hexdigest()
    return WeightsFile(file=packed_name(stem, sha256), sha256=sha256), content


def packed_name(stem: str, sha256: str) -> str:
    plain = re.sub(r"[\\:\ud800-\udfff]", "_", stem)  # what JSON or Windows would not take
    return f"{plain}.{sha256[:16]}.safetensors"


def _truncated(what: str, size: int, needed: int) -> str:
    return f"{what} is truncated: it has {size:,} bytes, and needs at least {needed:,}"


def _declared_size(file: BinaryIO) -> int:
    """The least size that a safetensors file says that it has, or 0 if it is no such file."""
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    if length > _MOST_HEADER_BYTES:
        return 0
    data = 0
    with suppress(FormatError, AttributeError, LookupError, TypeError):  # it may hold anything
        entries = jsontext.parse_unique(file.read(length))
        data = max(0, *(e["data_offsets"][1] for k, e in entries.items() if k != "__metadata__"))
    return 8 + length + data
