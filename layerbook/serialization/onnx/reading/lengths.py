"""Numbers that follow from the inputs' lengths, as data from layers that read those lengths."""

from itertools import combinations
from math import prod

import numpy as np

from layerbook import layers as L
from layerbook.errors import FormatError
from layerbook.serialization.onnx.probes import the_same
from layerbook.serialization.onnx.reading.draft import FIX_SIZE, Draft, Flow, Sized, number

_NO_RULE = f"computes with the input's lengths in a way that no layer does; {FIX_SIZE}"


def as_data(draft: Draft, x: Sized) -> Flow:
    """Either a constant that is repeated along free axes, or one that follows a count of cells."""
    free = [axis for axis in range(x.ndim) if draft.fixed(x, axis) is None]
    return _repeated(draft, x, free) if free else _counted(draft, x)


def _ones(draft: Draft, x: Flow, kept: tuple[int, ...]) -> Flow:
    """Ones, with x's lengths on these axes and 1 on the others."""
    for axis in range(x.ndim):
        if axis not in kept and draft.fixed(x, axis) != 1:
            x = draft.add(L.SliceLayer(axis=axis, stop=1), x, dtype=draft.dtype)
    # Anything to the power of 0 is 1, even NaN.
    return draft.add(L.ActivationLayer(mode="Power", exponent=0), x, dtype=draft.dtype)


def _repeated(draft: Draft, x: Sized, free: list[int]) -> Flow:
    arrays = [x.arrays[probe] for probe in draft.probes]
    core = arrays[0][tuple(slice(1 if axis in free else None) for axis in range(x.ndim))]
    like = draft.alike({axis: draft.lengths(x, axis) for axis in free})
    # A view that repeats its values needs no comparing along those axes.
    stored = [a[tuple(slice(None if step else 1) for step in a.strides)] for a in arrays]
    if like is None or not core.size or not all((each == core).all() for each in stored):
        raise FormatError(_NO_RULE)
    shape = tuple(int(axis not in free) for axis in range(x.ndim))
    ones = draft.add(L.ReshapeLayer(shape=shape), _ones(draft, like, tuple(free)))
    return draft.add(L.ProductLayer(), ones, draft.flow(core))


def _counted(draft: Draft, x: Sized) -> Flow:
    arrays = [x.arrays[probe] for probe in draft.probes]
    if arrays[0].size != 1:
        raise FormatError(_NO_RULE)
    values = np.array(arrays, float).ravel()
    for data in *draft.inputs, *draft.flows:
        free = [axis for axis in range(data.ndim) if not the_same(draft.lengths(data, axis))][:4]
        for axes in (each for count in range(len(free)) for each in combinations(free, count + 1)):
            cells = np.array([float(prod(shape[a] for a in axes)) for shape in draft.shapes(data)])
            for offset in 0, -1:  # a variance divides by one less
                slope = (values[0] - offset) / cells[0]
                if np.allclose(values, slope * cells + offset, rtol=2e-7, atol=0):
                    layer = L.ReductionLayer(axis=tuple(range(data.ndim)), alpha=number(slope))
                    y = draft.add(layer, _ones(draft, data, axes), dtype=x.dtype)
                    if offset:
                        y = draft.add(L.ActivationLayer(mode="Linear", offset=offset), y)
                    return draft.add(L.ReshapeLayer(shape=(1,) * x.ndim), y)
    raise FormatError(_NO_RULE)
