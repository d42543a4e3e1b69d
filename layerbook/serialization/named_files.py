"""The files that a model file names, other than its weights: labels and a tokenizer."""

import hashlib
import json
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, model_validator

from layerbook.errors import FormatError
from layerbook.layers.fields import Record
from layerbook.layers.preprocessing import Tokenizer
from layerbook.layers.problems import problems
from layerbook.serialization import disk, hub
from layerbook.serialization.limits import MOST_UNPACKED_BYTES
from layerbook.text import printable

MOST_TEXT_BYTES = 2**26
_HUB_STEP = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_HubPath = Annotated[str, Field(pattern=f"^{_HUB_STEP}(/{_HUB_STEP})*$", max_length=200)]
Sha256 = Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")]


def is_plain_name(name: str) -> bool:
    """Whether a file's name has no folder in it, on any system."""
    return not re.search(r"[/\\\0]|^[A-Za-z]:|^\.{0,2}$", name)


class NamedFile(Record):
    """A file that a model names: beside its own, or on the hub."""

    repository: _HubPath | None = None
    """On the Hugging Face hub, as "owner/name". Without it, the file lies beside the model's."""
    revision: _HubPath | None = None
    """The repository's commit, tag or branch; "main" by default."""
    file: str
    size: Annotated[int, Field(ge=0, le=MOST_UNPACKED_BYTES)] | None = None
    """The file's size in bytes."""
    sha256: Sha256 | None = None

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
        if self.repository and not self.sha256:
            raise ValueError("a file in a repository needs its sha256")
        return self

    def is_at_hand(self) -> bool:
        """Whether reading it needs no download."""
        if self.repository is None:
            return not hub.is_reading()
        return self._cached(self.repository) is not None

    def _cached(self, repository: str) -> Path | None:
        return hub.cached(repository, self.revision, self.file, (self.sha256 or "").lower())

    def locate(self, folder: Path) -> Path:
        """For a model in this folder. A file on the hub is downloaded if need be."""
        if self.repository is None:
            return disk.beside(folder, self.file)
        cached = self._cached(self.repository)
        return cached or hub.download(self.repository, self.revision, self.file)

    def remedy(self, path: Path) -> str:
        """The end of a message which says that the file is damaged."""
        return f"; to download it again, delete {path.resolve()}" if self.repository else ""


def labels_beside(folder: Path, name: str) -> list[str]:
    if not is_plain_name(name) or printable(name) != name or name[-4:].lower() != ".txt":
        raise FormatError(
            f"needs a list, or the name of a .txt file in the model's own folder, got {name!r:.80}"
        )
    return read_labels(disk.beside(folder, name), name)


def read_labels(path: Path, name: str) -> list[str]:
    """One on each line."""
    labels = [line.strip() for line in re.split(r"\r\n?|\n", read_text(path, name).rstrip())]
    if "" in labels:  # to skip it or to count it would shift every later label, one way or another
        raise FormatError(f"line {labels.index('') + 1} of {name} is blank, and needs a label")
    return labels


def tokenizer_beside(folder: Path, stated: str | dict[str, Any]) -> dict[str, Any]:
    """A Tokenizer's fields, with the definition in the place of those that name its file."""
    fields = {"file": stated} if isinstance(stated, str) else stated
    naming = {name: value for name, value in fields.items() if name not in Tokenizer.model_fields}
    try:
        source = NamedFile.model_validate(naming)
    except ValidationError as error:
        raise FormatError(*problems(error, naming, NamedFile, {})) from None
    text = read_text(path := source.locate(folder), source.file)
    if source.sha256 and _sha256(text) != source.sha256.lower():
        raise FormatError(
            f"{source.file} fails its checksum, so it is damaged or is another model's"
            f"{source.remedy(path)}"
        )
    return {name: fields[name] for name in fields.keys() - naming} | {"definition": text}


def tokenizer_name(tokenizer: Tokenizer) -> str:
    """Named by its content, the file can serve every model in a folder, and never goes stale."""
    return f"tokenizer.{_sha256(tokenizer.definition)[:16]}.json"


def read_text(path: Path, name: str) -> str:
    with disk.opened(path, name, MOST_TEXT_BYTES) as file:
        raw = file.read()
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeError:
        raise FormatError(f"{name} is neither UTF-8 nor UTF-16; save it as UTF-8") from None


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
