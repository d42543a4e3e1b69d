"""MindsEye's tensors: nested lists, or big-endian bytes in one of five encodings."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from layerbook.ops.graph import Array
from layerbook.serialization.limits import MOST_UNPACKED_BYTES, check_size, tensor_values
from layerbook.serialization.mindseye.archive import Archive
from layerbook.tensor import Tensor

_ENCODINGS = {
    "Double": ">f8",
    "Float": ">f4",
    "Uniform32": ">i4",
    "Uniform16": ">i2",
    "Uniform8": ">i1",
}
_HEADER = 8  # bytes before uniform values: their least and greatest, as float32


def _counted(shape: Sequence[int], needed: int | None) -> int:
    count = tensor_values("the tensor", shape)
    if not count or needed not in (None, count):
        raise ValueError(f"needs {needed or 'some'} values, got {count}")
    return count


class Tensors:
    """Decodes one file's tensors. Many may name one zip entry, so their total size is limited."""

    def __init__(self, archive: Archive | None) -> None:
        self._archive, self._total = archive, 0

    def read(self, value: Any, needed: int | None) -> Array:
        """The values in NumPy's order of axes. Raises a ValueError or a FormatError."""
        if isinstance(value, dict):
            return self._decoded(value, needed)
        array = Tensor.read(value if isinstance(value, list) else [value]).array
        _counted(array.shape, needed)
        return array

    def _decoded(self, fields: dict[str, Any], needed: int | None) -> Array:
        lengths, precision = fields.get("length"), fields.get("precision")
        if not isinstance(lengths, list) or not lengths or any(type(n) is not int for n in lengths):
            raise ValueError(f"length needs a list of dimensions, got {lengths!r:.60}")
        if not isinstance(precision, str) or precision not in _ENCODINGS:
            raise ValueError(f"precision needs {' or '.join(_ENCODINGS)}, got {precision!r:.40}")
        count, dtype = _counted(lengths, needed), np.dtype(_ENCODINGS[precision])
        header = _HEADER if dtype.kind == "i" else 0
        self._total += count * (8 if header else dtype.itemsize)
        check_size("the model, unpacked,", self._total, MOST_UNPACKED_BYTES)
        raw = self._bytes(fields, header + count * dtype.itemsize)
        values = np.frombuffer(raw, dtype, offset=header).reshape(lengths[::-1])
        if not header:
            return values.astype(dtype.newbyteorder("="))
        least, most = np.frombuffer(raw, ">f4", 2).tolist()
        if not np.isfinite([least, most]).all():
            raise ValueError(f"needs a finite range for {precision}, got {least} to {most}")
        steps = np.iinfo(dtype).max
        return np.asarray(values * ((most - least) / 2) / steps + (most + least) / 2)

    def _bytes(self, fields: dict[str, Any], size: int) -> bytes:
        if isinstance(text := fields.get("base64"), str):
            raw = base64.b64decode(text, validate=True)
            if len(raw) != size:
                raise ValueError(f"needs {size} bytes, and its base64 has {len(raw)}")
            return raw
        if not isinstance(name := fields.get("resource"), str):
            raise ValueError("needs base64 or the name of a resource")
        if self._archive is None:
            raise ValueError("its values are in the zip that this JSON came from; load the zip")
        return self._archive.resource(name, size)
