"""Which layers, fields and weights differ between two models."""

from collections.abc import Hashable, Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from layerbook.jsontext import inline
from layerbook.layers.base import Layer
from layerbook.layers.fields import Record, Shared
from layerbook.layers.records import differs
from layerbook.layers.tasks import Task
from layerbook.layers.tree import join
from layerbook.ops.types import is_float
from layerbook.tensor import Tensor

_Children = list[tuple[str, Layer]]
_MOST_SHOWN = 100  # characters of a value


def differences(old: Layer, new: Layer) -> list[str]:
    """A line for each: "- " a layer that only `old` has, "+ " only `new`, and "~ " a change."""
    return list(_layers(old, new, old.root_path, new.root_path))


def _layers(old: Layer, new: Layer, old_path: str, path: str) -> Iterator[str]:
    if type(old) is not type(new):
        yield f"~ {join(path, 'class')}: {type(old).__name__} -> {type(new).__name__}"
    before, after = _own_fields(old), _own_fields(new)
    for field in before | after:
        if type(old) is type(new) or (field in before and field in after):
            yield from _values(before.get(field), after.get(field), join(path, field))
    olds, news = list(old.children()), list(new.children())
    partners = _partners(olds, news)
    kept = set(partners.values())
    for i, (step, layer) in enumerate(olds):
        if i not in kept:
            yield f"- {join(old_path, step)} ({type(layer).__name__})"
    if (order := [partners[j] for j in sorted(partners)]) != sorted(order):
        yield f"~ {join(path, 'layers')}: in another order"
    for j, (step, layer) in enumerate(news):
        if j in partners:
            old_step, partner = olds[partners[j]]
            yield from _layers(partner, layer, join(old_path, old_step), join(path, step))
        else:
            yield f"+ {join(path, step)} ({type(layer).__name__})"


def _own_fields(layer: Layer) -> dict[str, Any]:
    holding = layer.mapped_children(lambda _, child: child)
    return {f: v for f, v in layer.__dict__.items() if f not in holding and f != "layers"}


def _partners(olds: _Children, news: _Children) -> dict[int, int]:
    """For each new layer's position, the old one's: by name, or else by lining up the unnamed."""
    named = {layer.name: i for i, (_, layer) in enumerate(olds) if layer.name}
    partners = {j: named[layer.name] for j, (_, layer) in enumerate(news) if layer.name in named}
    left, right = ([i for i, (_, it) in enumerate(side) if not it.name] for side in (olds, news))
    matcher = SequenceMatcher(
        None, [_outline(olds[i][1]) for i in left], [_outline(news[j][1]) for j in right]
    )
    for _, i, i_end, j, j_end in matcher.get_opcodes():
        partners.update(zip(right[j:j_end], left[i:i_end]))
    return partners


def _outline(layer: Layer) -> Hashable:
    """What a layer is, whatever values its weights have: a tensor's repr is its type and shape."""
    return type(layer), repr(_own_fields(layer))


def _values(old: Any, new: Any, key: str) -> Iterator[str]:
    if not differs(old, new):
        return
    match old, new:
        case Tensor(), Tensor() if old.shape == new.shape:
            yield f"~ {key}: {_tensors(old, new)}"
        case Record(), Record() if type(old) is type(new):
            yield from _values(old.__dict__, new.__dict__, key)
        case Mapping(), Mapping():
            for name in {**old, **new}:
                yield from _values(old.get(name), new.get(name), join(key, name))
        case tuple(), tuple() if len(inline(old)) > _MOST_SHOWN or len(inline(new)) > _MOST_SHOWN:
            if len(old) != len(new):
                yield f"~ {key}: {len(old)} items -> {len(new)} items"
            if changed := [i for i, pair in enumerate(zip(old, new)) if pair[0] != pair[1]]:
                i, more = changed[0], f" (and {len(changed) - 1} more)" if changed[1:] else ""
                yield f"~ {key}[{i}]: {_shown(old[i])} -> {_shown(new[i])}{more}"
        case _:
            yield f"~ {key}: {_shown(old)} -> {_shown(new)}"


def _tensors(old: Tensor, new: Tensor) -> str:
    a, b = old.array, new.array
    changed = (a != b) & ~(np.isnan(a) & np.isnan(b))
    parts = [f"{old.dtype} -> {new.dtype}"] if old.dtype != new.dtype else []
    if changed.any():
        with np.errstate(over="ignore"):
            exact = np.float64 if is_float(a.dtype) or is_float(b.dtype) else object
            gap = np.abs(a[changed].astype(exact) - b[changed].astype(exact)).max()
        parts.append(f"{changed.sum():,} of {a.size:,} values differ, by up to {gap:.3g}")
    return "; ".join(parts) or "only the bits of zeros or NaNs differ"


def _shown(value: Any) -> str:
    match value:
        case None:
            return "none"
        case Tensor():
            return f"{value.dtype}{list(value.shape)}"
        case Shared():
            return f"shared with {value.key}"
        case Task():
            value = value.document()
        case Record():
            value = value.model_dump(exclude_defaults=True)
    text = inline(value)
    return text if len(text) <= _MOST_SHOWN else f"{text[:_MOST_SHOWN]}..."
