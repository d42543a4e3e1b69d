"""Fields in the short forms that a person would write, for the readers of other formats."""

from collections.abc import Mapping, Sequence
from typing import Any

from layerbook.layers.base import Layer
from layerbook.layers.networks import implied_links


def compact(values: Sequence[Any]) -> Any:
    """A number for each axis, as the one that stands for all if they are equal."""
    return values[0] if len(set(values)) == 1 else tuple(values)


def amounts(sides: Sequence[tuple[int, int]]) -> Any:
    """(before, after) for each axis, as a `padding` field."""
    even = all(before == after for before, after in sides)
    return compact([before for before, _ in sides]) if even else tuple(sides)


def needed_links(
    inputs: Sequence[str], layers: Sequence[Layer], sources: Mapping[str, tuple[str, ...]]
) -> dict[str, tuple[str, ...]]:
    """Of what each layer takes, only what the layers' order does not already say."""
    implied = implied_links(inputs, zip(sources, layers))
    return {name: taken for name, taken in sources.items() if taken != implied[name]}
