"""MindsEye's JSON and zip models, translated into compositions of our layers."""

import os
from typing import Any

from layerbook import jsontext
from layerbook.layers.base import Layer
from layerbook.serialization.mindseye.archive import opened
from layerbook.serialization.mindseye.reader import read
from layerbook.serialization.mindseye.source import PACKAGE

__all__ = ["is_mindseye", "read_document", "read_zip"]


def is_mindseye(data: Any) -> bool:
    """Whether parsed JSON is a MindsEye layer."""
    name = data.get("class") if isinstance(data, dict) else None
    return isinstance(name, str) and name.startswith(PACKAGE)


def read_document(data: Any) -> Layer:
    """The model in JSON from `jsontext.parse`. Raises a FormatError that names each bad layer."""
    return read(data, None)


def read_zip(path: str | os.PathLike[str]) -> Layer:
    """The model in a zip file. Nothing is unpacked to disk."""
    with opened(path) as archive:
        data = jsontext.parse_unique(archive.document())
        return read(data, archive)
