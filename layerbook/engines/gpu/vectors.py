"""Vectorisation: a thread takes several neighbouring elements, its lanes, 16 bytes at a time.

That needs rows that are whole multiples of 16 bytes, and aligned. An array whose lanes are not
side by side, such as a transposed or a broadcast one, is still read an element at a time.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod
from typing import NamedTuple

from layerbook.engines.buffers import Buffer, merged
from layerbook.engines.gpu.runtime import WORD
from layerbook.engines.gpu.source import TYPES, Kernel
from layerbook.ops.graph import HALF, Shape

LEAST_ELEMENTS = 2048  # fewer would not fill one thread block with vectors

_aligned = ContextVar("aligned", default=True)


class Lanes(NamedTuple):
    width: int
    steps: Mapping[str, int]  # from one lane to the next, in each array
    packed: frozenset[str]  # the arrays that move in whole words


@contextmanager
def aligned(is_so: bool) -> Iterator[None]:
    """Say whether the blocks of the kernels made inside will lie at multiples of a word."""
    token = _aligned.set(is_so)
    try:
        yield
    finally:
        _aligned.reset(token)


def is_aligned(x: Buffer, *strides: int) -> bool:
    """Whether a buffer's first element starts a word, and so do all that these strides reach."""
    return all(n * x.dtype.itemsize % WORD == 0 for n in (x.start, *strides))


def widen(
    kernel: Kernel,
    shape: Shape,
    axes: Sequence[int],
    strides: Mapping[str, Sequence[int]],
    pitches: Mapping[str, Shape] | None = None,
    most: int = WORD,
) -> Lanes:
    """Give a kernel lanes along the innermost of `axes`, if an array then moves in whole words.

    `pitches` are other strides by which the kernel moves in an array, as it does within a window.
    """
    axes = [axis for axis in axes if shape[axis] != 1]
    if not axes or prod(shape) < LEAST_ELEMENTS or not _aligned.get():
        return Lanes(1, {}, frozenset())
    length, _ = merged((shape[i], tuple(each[i] for each in strides.values())) for i in axes)[-1]
    inner = next(axes[i:] for i in range(len(axes)) if prod(shape[j] for j in axes[i:]) == length)
    outer = [axis for axis, n in enumerate(shape) if n > 1 and axis not in inner]
    steps = {name: each[axes[-1]] for name, each in strides.items()}
    in_a_word = {
        name: WORD // x.dtype.itemsize
        for name, x in kernel.arrays.items()
        if steps.get(name) == 1
        and is_aligned(x, *(strides[name][i] for i in outer), *(pitches or {}).get(name, ()))
    }
    width = max((n for n in in_a_word.values() if length % n == 0 and n <= most), default=1)
    lanes = Lanes(width, steps, frozenset(name for name, n in in_a_word.items() if n <= width))
    if width > 1:
        _define(kernel, lanes)
    return lanes


def fetching(kernel: Kernel, name: str) -> None:
    """Defines FETCH_name(index, to), which reads an element for each lane."""
    stored, widened, _ = _conversions(kernel.arrays[name])
    kernel.macros[f"FETCH_{name}(i, to)"] = f"FETCH({name}, {stored}, {widened}, i, to)"


def _define(kernel: Kernel, lanes: Lanes) -> None:
    macros, fetches, kernel.lanes = kernel.macros, [], lanes.width
    for name, step in lanes.steps.items():
        macros[f"STEP_{name}"] = step if step in (0, 1) else f"{name}_lane_step"
        if step not in (0, 1):
            kernel.numbers[f"{name}_lane_step"] = int(step)
    for name, x in kernel.arrays.items():
        if name == "out" and name in lanes.packed:
            stored, _, narrowed = _conversions(x)
            macros["PUT_out(i, from)"] = f"PUT(out, {stored}, {narrowed}, i, from)"
        elif name in lanes.packed:
            fetching(kernel, name)
            if f"READ_{name}" in macros:
                macros[f"READ_{name}"] = f"{name}_lanes[lane]"
                fetches += [f"{TYPES[x.dtype.name]} {name}_lanes[LANES];"]
                fetches += [f"FETCH_{name}(FIRST({name}), {name}_lanes)"]
    macros["FETCH_OPERANDS"] = " ".join(fetches)


def _conversions(x: Buffer) -> tuple[str, str, str]:
    """An element's C type in memory, and the functions to and from its type in a register."""
    if x.dtype == HALF:
        return "u16", "from_half", "to_half"
    return TYPES[x.dtype.name], "AS_IT_IS", "AS_IT_IS"
