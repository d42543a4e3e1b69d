"""Pooling and convolution. Their padding depends on the input's length modulo the stride."""

from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from layerbook import layers as L
from layerbook.layers import Layer
from layerbook.layers.padding import sides
from layerbook.ops.graph import Array
from layerbook.serialization.mindseye.composing import IDENTITY, by_remainder, chain, wired
from layerbook.serialization.mindseye.placing import zero_padding
from layerbook.serialization.mindseye.source import Source
from layerbook.serialization.shorthand import amounts, compact
from layerbook.tensor import Tensor

POOLING_MODES: dict[int, Literal["Max", "Avg"]] = {0: "Max", 2: "Avg"}
LONGEST_STRIDE = 256  # where a rule is worked out for each remainder


class _Axis(NamedTuple):
    axis: int
    window: int
    stride: int
    padding: int

    def excess(self, length: int) -> int:
        """How far pooling's ceil(length / stride) windows reach past the input."""
        return -length % self.stride + self.window - self.stride

    def pooling_padding(self, length: int) -> int:
        return max(0, self.padding - int((self.excess(length) + 1) / 2))

    def convolution_sides(self, length: int) -> tuple[int, int]:
        growth = (self.window - length) % self.stride
        padding = max(0, self.padding - (growth + 1) // 2)
        before, after = sides(growth - self.window * (growth >= self.window), "Centre")
        return before + padding, after + padding


def _axes(*fields: tuple[int, ...]) -> list[_Axis]:
    return [_Axis(*values) for values in zip((2, 3), *fields)]


def _limit_strides(source: Source, axes: list[_Axis]) -> None:
    for key, a in zip(("strideY", "strideX"), axes):
        if a.stride > LONGEST_STRIDE:
            source.refuse(key, f"the limit is {LONGEST_STRIDE}, got {a.stride}")


def pooling(source: Source) -> Layer:
    """Mirrors the input until ceil(n / stride) windows fit, and pads by what that leaves over."""
    mode = source.choice("mode", POOLING_MODES)
    window, stride = source.pair("window", 1), source.pair("stride", 1)
    axes = _axes(window, stride, source.pair("padding"))
    # The excess is least at remainder 0 and greatest at 1, so those two speak for the rest.
    if any(a.window < a.stride or a.pooling_padding(0) != a.pooling_padding(1) for a in axes):
        _limit_strides(source, axes)
        return _pooling_by_remainder(mode, axes)
    padding = compact([a.pooling_padding(0) for a in axes])
    steps = None if stride == window else compact(stride)
    pool = L.PoolingLayer(mode=mode, window=compact(window), stride=steps, padding=padding)
    if not padding and max(window) <= (3 if mode == "Max" else 2):
        return pool.replace(padding="SameUpper")  # a mirrored cell only repeats its neighbour
    mirror = L.PaddingLayer(
        mode="Symmetric", window=compact(window), stride=compact(stride), repeat=False
    )
    return chain(mirror, pool)


def _pooling_by_remainder(mode: Literal["Max", "Avg"], axes: list[_Axis]) -> Layer:
    """Pools one axis at a time, so that each step still sees that axis's first length."""

    def step(a: _Axis, length: int, resize: bool) -> Layer:
        window, stride, padding = [1, 1], [1, 1], [0, 0]
        window[a.axis - 2], stride[a.axis - 2] = a.window, a.stride
        padding[a.axis - 2] = a.pooling_padding(length)
        change = amounts([sides(a.excess(length), "Centre")])
        mirror = L.PaddingLayer(mode="Symmetric", padding=change, axis=a.axis, repeat=False)
        pool = L.PoolingLayer(
            mode=mode, window=compact(window), stride=compact(stride), padding=compact(padding)
        )
        return chain(mirror if resize and change else None, pool)

    def steps(resize: bool) -> Layer:
        tables = {a: [step(a, n, resize) for n in range(a.stride)] for a in axes}
        return chain(*(by_remainder(a.axis, table) for a, table in tables.items()))

    resized = steps(True)
    if any(a.window > a.stride for a in axes) or all(a.window == a.stride for a in axes):
        return resized
    # An axis with a negative excess is cropped only if the other has a positive one.
    layer = steps(False)
    for a in reversed([a for a in axes if a.window > 1]):
        ranges = ((1, a.window - 1),)
        layer = L.SwitchLayer(axis=a.axis, modulus=a.stride, ranges=ranges, layers=(resized, layer))
    return layer


def simple_convolution(source: Source) -> Layer:
    """The file gives only the product of the input's and the output's band counts."""
    filters = _filters(source)
    window, stride = filters.shape[1:], source.pair("stride", 1)
    layer = L.FilterBankLayer(
        filters=len(filters), window=compact(window), stride=compact(stride), weight=Tensor(filters)
    )
    return chain(*_padded(source, layer, _axes(window, stride, source.pair("padding"))))


def convolution(source: Source) -> Layer:
    """A simple convolution between a padding and a crop, which at stride 1 fold into it."""
    inputs, outputs = source.whole("inputBands", 1), source.whole("outputBands", 1)
    filters = _filters(source)
    if len(filters) != inputs * outputs:
        source.refuse("filter", f"needs {inputs} x {outputs} filters, got {len(filters)}")
    window, stride = filters.shape[1:], source.pair("stride", 1)
    weight = Tensor(filters.reshape(inputs, outputs, *window).swapaxes(0, 1))
    layer = L.ConvolutionLayer(
        bands=outputs, window=compact(window), stride=compact(stride), weight=weight, bias=False
    )
    given = source.has("paddingX") or source.has("paddingY")
    extra = source.pair("padding") if given else (0, 0)
    crop = [min(p, 0) for p in extra]
    grow = [max(p, 0) for p in extra]
    if stride == (1, 1):
        padded = layer.replace(padding=compact([p + k // 2 for p, k in zip(grow, window)]))
        return chain(zero_padding(crop), padded, zero_padding(crop))
    margin = [(k - 1) // 2 for k in window]
    return chain(
        zero_padding(crop),
        zero_padding([p + q for p, q in zip(grow, margin)]),
        *_padded(source, layer, _axes(window, stride, tuple(k // 2 for k in window))),
        zero_padding([p - q for p, q in zip(crop, margin)]),
    )


def _filters(source: Source) -> Array:
    """Flipped, since MindsEye's are true convolutions."""
    filters = source.tensor("filter")
    if filters.ndim != 3:
        source.refuse("filter", f"needs three dimensions, got {filters.ndim}")
    return np.flip(filters, (1, 2))


def _padded(source: Source, layer: Layer, axes: list[_Axis]) -> list[Layer]:
    """A convolution with MindsEye's padding: in its own field wherever that can say it."""
    _limit_strides(source, axes)
    fixed = [_fixed_sides(a) for a in axes]
    if None in fixed and all(_pads_like(a, None) for a in axes):
        return [layer.replace(padding="SameUpper")]

    def padding(a: _Axis, length: int) -> Layer:
        amount: Any = amounts([a.convolution_sides(length)])
        return L.PaddingLayer(padding=amount, axis=a.axis) if amount else IDENTITY

    varying = [a for a, pair in zip(axes, fixed) if pair is None]
    first = [by_remainder(a.axis, [padding(a, n) for n in range(a.stride)]) for a in varying]
    return [*first, layer.replace(padding=amounts([pair or (0, 0) for pair in fixed]))]


def _fixed_sides(a: _Axis) -> tuple[int, int] | None:
    least = max(a.padding, 0)
    candidates = (least, least), (least, least + a.stride - 1)
    return next((pair for pair in candidates if _pads_like(a, pair)), None)


def _pads_like(a: _Axis, pair: tuple[int, int] | None) -> bool:
    """Whether this padding (None for SameUpper) places the same windows at every length.

    Both rules repeat with the stride, so one length for each remainder settles it.
    """

    def windows(length: int, before: int, after: int) -> tuple[int, int]:
        return before, (length + before + after - a.window) // a.stride

    return all(
        windows(n, *a.convolution_sides(n))
        == windows(n, *(pair or sides(max(a.excess(n), 0), "Centre")))
        for n in range(a.stride)
    )


def block_pooling(source: Source, mode: Literal["Max", "Avg"]) -> Layer:
    """Adjacent blocks along every axis of a sample, bands included."""
    window = source.shape("heapCopy")
    blocks = [(axis, k) for axis, k in enumerate(window, 1) if k > 1]
    whole = [_whole_blocks(mode, axis, k) for axis, k in blocks]
    if len(window) == 3 and window[0] == 1 and prod(window) > 1:
        pool = L.PoolingLayer(mode=mode, window=compact(window[1:]))
        return pool if mode == "Avg" else chain(*whole, pool)
    rank = len(window) + 1
    steps = (step for axis, k in blocks for step in _reduce_blocks(mode, rank, axis, k))
    return chain(*whole, *steps)


def _whole_blocks(mode: str, axis: int, k: int) -> Layer:
    """An average drops a remainder. A maximum takes a last block that overlaps its neighbour."""
    crop = L.CropLayer(multiple=k, align="Start", axis=axis)
    if mode == "Avg":
        return crop
    overlapping = wired(
        ["x"],
        whole=(crop, "x"),
        last=(L.SliceLayer(axis=axis, start=-k), "x"),
        joined=(L.ConcatLayer(axis=axis), "whole", "last"),
    )
    return L.SwitchLayer(axis=axis, modulus=k, ranges=((0, 0),), layers=(IDENTITY, overlapping))


def _reduce_blocks(mode: Literal["Max", "Avg"], rank: int, axis: int, k: int) -> list[Layer | None]:
    order = list(range(rank))
    order[axis], order[-1] = order[-1], order[axis]
    swap = L.TransposeLayer(axes=tuple(order)) if axis < rank - 1 else None
    split = L.ReshapeLayer(shape=(*[0] * (rank - 1), -1, k))
    return [swap, split, L.ReductionLayer(mode=mode, axis=-1, keep_axes=False), swap]
