"""Inputs and outputs by name."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from layerbook.errors import LayerbookError, UnknownNameError, listing, suggestion


class Arrays(tuple[Any, ...]):
    """A tuple that also takes the names of its items: y[0], or y["logits"]."""

    names: tuple[str, ...]

    @classmethod
    def of(cls, arrays: Iterable[Any], names: tuple[str, ...]) -> Self:
        named = cls(arrays)
        named.names = names
        return named

    def keys(self) -> tuple[str, ...]:
        return self.names

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if key not in self.names:
                hint = suggestion(key, self.names) or f", only {listing(self.names)}"
                raise UnknownNameError(f"there is no {key:.80}{hint}")
            key = self.names.index(key)
        return super().__getitem__(key)


def in_order(arrays: Mapping[str, Any], names: Sequence[str], what: str) -> tuple[Any, ...]:
    """The arrays that a mapping has for exactly these names."""
    faults = [
        f"there is no {what} {key!s:.80}{suggestion(key, names)}"
        for key in arrays
        if key not in names
    ]
    faults += (f"{what} {name} is missing" for name in names if name not in arrays)
    if faults:
        raise LayerbookError(f"needs {listing(names)}: {'; '.join(faults[:10])}")
    return tuple(arrays[name] for name in names)
