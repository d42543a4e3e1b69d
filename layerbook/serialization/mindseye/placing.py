"""Padding, cropping, tiling and selecting: where an image's cells go."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from layerbook import layers as L
from layerbook.layers import Layer
from layerbook.layers.padding import Placement, sides
from layerbook.serialization.mindseye.composing import chain, wired
from layerbook.serialization.mindseye.source import Source
from layerbook.serialization.shorthand import amounts, compact

MOST_PARTS = 4096  # tiles, or runs of bands: a few bytes of the file could ask for billions
_MIRRORED: dict[str, Any] = {"mode": "Symmetric", "repeat": False}


def zero_padding(amount: Sequence[int]) -> Layer | None:
    return L.PaddingLayer(padding=compact(amount)) if any(amount) else None


def _alignments(source: Source, up: bool, default: str | None = None) -> list[Placement]:
    words: dict[str, Placement] = {"Left": "Start", "Right": "End", "Center": _centre(up)}
    return [source.choice(key, words, default) for key in ("verticalAlign", "horizontalAlign")]


def _centre(up: bool) -> Placement:
    return "CentreUp" if up else "Centre"


def _by_axis(steps: Callable[..., list[Layer]], *rules: Sequence[Any]) -> list[Layer]:
    """`steps(axis, *rule)` for the height and then the width, or once if their rules agree."""
    height, width = zip(*rules)
    return steps(None, *height) if height == width else steps(2, *height) + steps(3, *width)


def _sized(source: Source, aligns: list[Placement], **fill: Any) -> Layer:
    def steps(axis: int | None, align: Placement) -> list[Layer]:
        length = compact(size) if axis is None else size[axis - 2]
        place: dict[str, Any] = {"size": length, "align": align, "axis": axis}
        return [L.PaddingLayer(**place, **fill), L.CropLayer(**place)]

    size = source.pair("size", 1)
    return chain(*_by_axis(steps, aligns))


def crop(source: Source) -> Layer:
    value = source.number("baseValue", 0.0)
    if source.has("roundUp"):
        return _sized(source, _alignments(source, source.flag("roundUp")), value=value)
    # Files older than `roundUp` rounded in a way that is not known, so odd changes are refused.
    aligns = _alignments(source, False, "Center")
    layer = _sized(source, aligns, value=value)
    for axis, size, align in zip((2, 3), source.pair("size", 1), aligns):
        if align == "Centre":
            layer = L.SwitchLayer(axis=axis, modulus=2, ranges=((size % 2,) * 2,), layers=(layer,))
    return layer


def java_crop(source: Source) -> Layer:
    size = compact(source.pair("size", 1))
    return chain(L.PaddingLayer(size=size), L.CropLayer(size=size, align="CentreUp"))


def mirror_to_size(source: Source) -> Layer:
    return _sized(source, _alignments(source, source.flag("roundUp")), **_MIRRORED)


def mirror_by(source: Source) -> Layer:
    growth = list(map(sides, source.pair("size"), _alignments(source, False)))
    return L.PaddingLayer(padding=amounts(growth), **_MIRRORED)


def to_modulus(source: Source, grows: bool) -> Layer:
    """To a length that leaves `offset` modulo `size`. A negative size always goes down a step."""

    def steps(axis: int | None, size: int, offset: int) -> list[Layer]:
        rule: dict[str, Any] = {
            "multiple": abs(size),
            "remainder": offset % abs(size),
            "axis": axis,
        }
        if size > 0:
            return [(L.PaddingLayer if grows else L.CropLayer)(**rule, align=_centre(up))]
        # One cell goes first, so that even a length that fits goes down, unless it is the least
        # that does. Rounding the other way around that cell centres the whole change.
        least = rule["remainder"] or -size
        return [
            L.PaddingLayer(size=least + 1, align=_centre(not up), axis=axis),
            L.PaddingLayer(padding=((0, -1) if up else (-1, 0),) * (1 if axis else 2), axis=axis),
            L.CropLayer(**rule, align=_centre(not up)),
        ]

    up, sizes = source.flag("roundUp"), source.pair("size")
    if 0 in sizes:
        source.refuse("sizeX" if sizes[0] else "sizeY", "cannot be 0")
    return chain(*_by_axis(steps, sizes, source.pair("offset")))


def tile_select(source: Source) -> Layer:
    corner = [(-start, 0) for start in source.pair("position", 0)]
    skip = L.PaddingLayer(padding=amounts(corner))
    return chain(skip, L.CropLayer(size=compact(source.pair("size", 1)), align="Start"))


def tile_assembly(source: Source) -> Layer:
    rows, columns = source.whole("rows", 1), source.whole("columns", 1)
    if rows * columns > MOST_PARTS:
        source.refuse("rows", f"the limit is {MOST_PARTS} tiles, got {rows} x {columns}")
    tiles = [f"tile{i + 1}" for i in range(rows * columns)]
    across, down = L.ConcatLayer(axis=3), L.ConcatLayer(axis=2)
    lines: dict[str, Any] = {
        f"row{i + 1}": (across, *tiles[i * columns : (i + 1) * columns]) for i in range(rows)
    }
    return wired(tiles, **lines, image=(down, *lines))


def tile_cycle(source: Source) -> Layer:
    """Rolling by half is the middle of four copies."""
    return wired(
        ["x"],
        tall=(L.ConcatLayer(axis=2), "x", "x"),
        wide=(L.ConcatLayer(axis=3), "tall", "tall"),
        middle=(L.CropLayer(align="CentreUp"), "wide", "x"),
    )


def tile_subnet(source: Source) -> Layer:
    """An image that needs more than one tile is refused when it arrives."""
    layer = source.layer("inner", source.ranks)
    for axis, key in (3, "width"), (2, "height"):
        layer = L.SwitchLayer(axis=axis, ranges=((1, source.whole(key, 1)),), layers=(layer,))
    return layer


def concat(source: Source) -> Layer:
    most = source.whole("maxBands", default=0)
    return chain(L.ConcatLayer(), L.SliceLayer(stop=most) if most > 0 else None)


def band_range(source: Source, first: str = "from", stop: str = "to") -> Layer:
    start = source.whole(first, 0)
    return L.SliceLayer(start=start or None, stop=source.whole(stop, start + 1))


def band_list(source: Source) -> Layer:
    bands = source.wholes("bands", 0)
    runs = [
        [band for _, band in run] for _, run in groupby(enumerate(bands), lambda p: p[1] - p[0])
    ]
    if len(runs) > MOST_PARTS:
        source.refuse("bands", f"the limit is {MOST_PARTS} runs of bands, got {len(runs)}")
    parts = {
        f"bands{i}": (L.SliceLayer(start=run[0], stop=run[-1] + 1), "enough")
        for i, run in enumerate(runs, 1)
    }
    enough = L.CropLayer(size=max(bands) + 1, align="Start", axis=1)  # a slice would not complain
    return wired(["x"], enough=(enough, "x"), **parts, joined=(L.ConcatLayer(), *parts))


def linear_subnet(source: Source) -> Layer:
    slices, legs = {}, {}
    for i, leg in enumerate(source.parts("legs"), 1):
        slices[f"bands{i}"] = band_range(leg, "fromBand", "toBand"), "x"
        legs[f"leg{i}"] = leg.layer("network", (source.rank,)), f"bands{i}"
    return wired(["x"], **slices, **legs, sum=(L.SumLayer(), *legs))


def image_reshape(source: Source) -> Layer:
    """Moves cell (v, u) of each k x k block to band u * k + v, or back."""
    k, across = source.pair("kernelSize", 1)
    if across != k:
        source.refuse("kernelSizeX", f"must equal kernelSizeY, {k}, got {across}")
    if source.flag("expandPlasma"):
        return chain(
            L.TransposeLayer(axes=(0, 2, 3, 1)),
            L.ReshapeLayer(shape=(0, 0, 0, -1, k, k)),  # N, row, column, C, u, v
            L.TransposeLayer(axes=(0, 3, 2, 4, 1, 5)),
            L.ReshapeLayer(shape=(0, 0, 0, 0, -1)),  # N, C, column, u, H
            L.TransposeLayer(axes=(0, 1, 4, 2, 3)),
            L.ReshapeLayer(shape=(0, 0, 0, -1)),
        )
    return chain(
        L.ReshapeLayer(shape=(0, 0, 0, -1, k)),  # N, C, H, column, u
        L.TransposeLayer(axes=(0, 1, 4, 3, 2)),
        L.ReshapeLayer(shape=(0, 0, 0, 0, -1, k)),  # N, C, u, column, row, v
        L.TransposeLayer(axes=(0, 4, 3, 1, 2, 5)),
        L.ReshapeLayer(shape=(0, 0, 0, -1)),
        L.TransposeLayer(axes=(0, 3, 1, 2)),
    )
