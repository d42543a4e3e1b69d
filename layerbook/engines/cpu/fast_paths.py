"""Which graphs and weights may use Winograd convolution and the paired GEMM (`pairing.py`).

Both save multiplications by adding terms that a direct sum keeps apart and cancelling them later,
so they round differently. This module makes the checks that depend on the graph and the weights.
The kernels check the data as they run, and fall back to the direct sum per pixel.
"""

from functools import lru_cache

import numpy as np

from layerbook.ops.activations import Activation
from layerbook.ops.attention import Attention
from layerbook.ops.elementwise import (
    Cast,
    Function,
    absolute,
    add,
    floor,
    fmod,
    multiply,
    negative,
    rint,
    sign,
    subtract,
)
from layerbook.ops.graph import FLOAT, Array, Graph, Scalar, Value, placeholder
from layerbook.ops.linear import Convolution, MatMul, TransposedConvolution
from layerbook.ops.ordering import ArgMax, ArgSort
from layerbook.ops.passes import inlined
from layerbook.ops.pooling import ArgPool, ArgPoolInRegions, Pool
from layerbook.ops.quantization import rint_straight_through
from layerbook.ops.recurrence import Recurrence
from layerbook.ops.sampling import GridSample
from layerbook.ops.types import is_float

_PRODUCTS = MatMul, Convolution, TransposedConvolution, Attention, Recurrence
_COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
_STEPPED = {op.name for op in (sign, floor, rint, rint_straight_through, fmod)}
_NEGLIGIBLE = 2.0**-10  # relative to nearby weights; one in 1,500 trained weights is smaller
_MOST_NEGLIGIBLE = 1 / 32  # the share of negligible weights above which a filter counts as pruned
_WHOLE_BITS = 8  # with weights and inputs of this many bits, float32 sums are exact
_SAMPLE = 64  # weights sampled per column, enough to show that they are not integers


def allows_fast_paths(graph: Graph) -> bool:
    """False where a difference in the last bit of a product could change a result by far more.

    A tie decides which position is picked, and how a comparison, a sign or a floor comes out. In a
    forward pass that is differentiated, the sign of every ReLU's input also decides a gradient.
    A step of training is spared that, and max pooling's ties: either gradient is as good to it.
    """
    if graph.saved and not graph.learns:
        return False
    if any(_hides_ties(x.op, len(x.inputs)) for x in graph.computed if type(x.op) is Activation):
        graph = inlined(graph, Activation)
    inexact: set[Value] = set()
    for value in graph.values:
        if not inexact.isdisjoint(value.inputs):
            if _depends_on_ties(value) and not (graph.learns and isinstance(value.op, ArgPool)):
                return False
            inexact.add(value)
        elif isinstance(value.op, _PRODUCTS):
            inexact.add(value)
    return True


@lru_cache(256)
def _hides_ties(op: Activation, arity: int) -> bool:
    """Whether the search for ties could find anything inside this activation."""
    inputs = tuple(placeholder((), FLOAT) for _ in range(arity))
    inside = inlined(Graph(inputs, (op(*inputs),)), Activation)
    compares = any(getattr(x.op, "name", "") in _COMPARISONS for x in inside.values)
    (y,) = inside.outputs
    is_telling = y.op == absolute or _is_difference(y) or _is_negated(y)
    return compares or is_telling or any(map(_depends_on_ties, inside.values))


def _depends_on_ties(value: Value) -> bool:
    op = value.op
    if isinstance(op, Function):
        if op.name not in _COMPARISONS:
            return op.name in _STEPPED
        # Comparing with a constant is safe: piecewise activations do so, and are continuous at the
        # threshold.
        varying = {x for x in value.inputs if not x.constant}
        return len(varying) == 2 or any(map(_is_difference, varying))
    if isinstance(op, GridSample):
        return op.mode == "Nearest"
    if isinstance(op, Cast):
        return not is_float(op.dtype)
    return isinstance(op, ArgMax | ArgSort | ArgPool | ArgPoolInRegions) or (
        isinstance(op, Pool) and op.mode == "MaxAbs"
    )


def _is_difference(value: Value) -> bool:
    """Whether this is a - b, a + b * -1 or the magnitude of one, which is 0 where a and b tie."""
    if value.op == absolute:
        return _is_difference(value.inputs[0])
    if any(x.constant for x in value.inputs):
        return False
    return value.op == subtract or (value.op == add and any(map(_is_negated, value.inputs)))


def _is_negated(value: Value) -> bool:
    factors = value.inputs if value.op == multiply else ()
    return value.op == negative or any(
        isinstance(x.op, Scalar) and x.op.number < 0 for x in factors
    )


def has_whole_column(matrix: Array) -> bool:
    """Whether some output's weights are small whole numbers, or those times a power of two.

    Such weights count or compare things, and the direct sum then gives exact answers.
    """
    sample = matrix[:: -(-len(matrix) // _SAMPLE)]
    largest = np.abs(sample).max(0)
    units = np.ldexp(sample, _WHOLE_BITS - np.frexp(largest)[1])
    return bool(((units == np.rint(units)).all(0) & (largest > 0)).any())


def tileable(weight: Array, bits: int) -> Array | None:
    """A view of (out, in, 3, 3) weights if they suit Winograd convolution, else None.

    Every filter must use nearly all of its window. Then a pixel's outputs are all large or all
    small together, which the kernel's accuracy check on each tile relies on. Int8 is exempt: its
    rounding makes many weights 0, and already errs in proportion to a window's largest input.
    """
    size, filters = np.abs(weight), weight.reshape(len(weight), -1)
    with np.errstate(all="ignore"):
        sums = np.einsum("kcij->kc", size)
        # Compare within a channel: an input or output channel with uniformly small weights is
        # scaled, not pruned.
        usual = np.minimum(sums.mean(0), sums.mean(1, keepdims=True)) / 9
        negligible = np.count_nonzero(size < _NEGLIGIBLE * usual[..., None, None], (1, 2, 3))
        is_pruned = negligible.max() > _MOST_NEGLIGIBLE * filters.shape[1]
        is_nearly_identity = (2 * size.max((1, 2, 3)) > sums.sum(1)).any()
        if bits > 8 and (is_pruned or is_nearly_identity or has_whole_column(filters.T)):
            return None
    return np.require(weight, requirements="A").view() if np.isfinite(sums).all() else None
