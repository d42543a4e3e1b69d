"""An input on its way through a model."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple, TypeAlias, TypeVar

from layerbook.inference.images.geometry import Geometry
from layerbook.ops.graph import Array, DType, Shape

Item = TypeVar("Item")
Kind: TypeAlias = tuple[tuple[Shape, DType], ...]  # of each input of a call


def kind_of(arrays: Iterable[Array]) -> Kind:
    return tuple([(x.shape, x.dtype) for x in arrays])


class Sample(NamedTuple):
    """An input as the model takes it, or else the reason why it cannot."""

    name: str = ""
    path: str = ""
    arrays: tuple[Array, ...] = ()
    """The inputs of a call with this sample alone."""
    error: str | None = None
    checksum: int = 0
    note: str | None = None
    geometry: Geometry | None = None
    """Of a photo."""
    mask: Array | None = None
    """Which tokens are not padding."""
    text: str | None = None
    """How a text begins."""
    is_truncated: bool = False


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    rest = iter(items)
    while chunk := list(islice(rest, size)):
        yield chunk
