"""The weights file: how a model file names it, and the safetensors in it."""

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, BinaryIO

import safetensors.numpy
from pydantic import Field

from layerbook import jsontext
from layerbook.errors import FormatError, WeightsError, listing
from layerbook.ops.types import named
from layerbook.serialization import disk
from layerbook.serialization.limits import MOST_UNPACKED_BYTES, tensor_values
from layerbook.serialization.named_files import NamedFile, Sha256
from layerbook.tensor import Tensor, check_booleans

_TYPE_NAMES = {
    "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "BOOL": "bool",
    "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64",
    "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64",
}  # fmt: skip
_MOST_HEADER_BYTES = 100_000_000  # the safetensors format's own limit


class WeightsFile(NamedFile):
    """A safetensors file, whose tensors are matched to the model's weights by key."""

    sha256: Sha256
    ignore: Annotated[tuple[Annotated[str, Field(max_length=200)], ...], Field(max_length=64)] = ()
    """Tensors in the file that the model does not use. A * stands for any text."""
    absent: tuple[str, ...] = ()
    """Keys of weights that the file does not give, and that are still to be initialized."""

    def read(self, folder: Path) -> dict[str, Tensor]:
        """The tensors, but for those ignored, from a file whose checksum is right."""
        path = self.locate(folder)
        try:
            return self._read(path)
        except WeightsError as error:
            raise WeightsError(f"{error}{self.remedy(path)}") from None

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
