"""Normalisations and GELU, where they are spelt out in arithmetic."""

from math import isclose, pi, sqrt

from layerbook import dims
from layerbook import layers as L
from layerbook.serialization.building.operators.movement import reshaped
from layerbook.serialization.building.patterns.masks import single_number
from layerbook.serialization.building.patterns.rewriting import Rewriter
from layerbook.serialization.building.values import Variable, axis_in
from layerbook.serialization.shorthand import compact

_BY_BAND = L.GroupNormalizationLayer, L.InstanceNormalizationLayer
_BY_AXES = L.LayerNormalizationLayer, L.RMSNormalizationLayer


def _power(x: Variable) -> tuple[Variable, float]:
    """x as something to a power."""
    exponents = {"Square": 2, "Sqrt": 0.5, "Reciprocal": -1}
    total = 1.0
    if x.layer == L.ProductLayer(mode="Quotient") and len(x.inputs) == 2:
        top, bottom = x.inputs
        if single_number(top) == 1 and dims.same_shape(bottom.shape, x.shape):
            x, total = bottom, -1.0
    while isinstance(layer := x.layer, L.ActivationLayer) and layer.alpha == 1:
        exponent = layer.exponent if layer.mode == "Power" else exponents.get(layer.mode)
        # Powers multiply only from a root outwards: the root of a square is not x, but |x|.
        if not exponent or (total != 1 and exponent not in (0.5, -0.5)):
            break
        x, total = x.inputs[0], total * exponent
    return x, total


def _linear(x: Variable) -> tuple[Variable, float, float]:
    """x as slope * something + offset."""
    if isinstance(x.layer, L.ActivationLayer) and (x.layer.mode, x.layer.alpha) == ("Linear", 1):
        return x.inputs[0], *x.layer.settings().values()  # type: ignore[return-value]
    return x, 1, 0


def _averaged(x: Variable) -> tuple[Variable, tuple[int, ...]] | None:
    """What x is the mean of, and along which axes, if those are kept."""
    match x.layer:
        case L.ReductionLayer(mode="Avg", keep_axes=True, alpha=1, axis=int() | tuple() as axis):
            axes = axis if isinstance(axis, tuple) else (axis,)
            return x.inputs[0], tuple(sorted(axis_in(x.ndim, each) for each in axes))
        case L.BandReducerLayer(mode="Avg", alpha=1):
            return x.inputs[0], tuple(range(2, x.ndim))
    return None


def _centred(x: Variable, axes: tuple[int, ...]) -> Variable | None:
    """What x is, with its mean along these axes taken away."""
    is_difference = isinstance(x.layer, L.SumLayer) and x.layer.factors == (1, -1)
    return x.inputs[0] if is_difference and _averaged(x.inputs[1]) == (x.inputs[0], axes) else None


def normalization(rewriter: Rewriter, y: Variable) -> Variable | None:
    """x / sqrt(mean(x ** 2) + epsilon), where x may have been centred; or groups as instances."""
    if isinstance(y.layer, L.ReshapeLayer):
        return _in_groups(rewriter, y)
    if not isinstance(y.layer, L.ProductLayer) or len(y.inputs) != 2 or y.layer.alpha != 1:
        return None
    is_quotient = y.layer.mode == "Quotient"
    for x, factor in [y.inputs] if is_quotient else [y.inputs, y.inputs[::-1]]:
        shifted, exponent = _power(factor)
        variance, slope, epsilon = _linear(shifted)
        mean = _averaged(variance)
        if exponent != (0.5 if is_quotient else -0.5) or slope != 1 or epsilon < 0 or not mean:
            continue
        (deviation, exponent), axes = _power(mean[0]), mean[1]
        source = _centred(x, axes)
        is_own = deviation is x or (source and _centred(deviation, axes) is source)
        if exponent != 2 or not is_own:
            continue
        fields = {"epsilon": float(epsilon), "affine": False}
        if source and x.ndim > 3 and axes == tuple(range(2, x.ndim)):
            return rewriter.builder.add(L.InstanceNormalizationLayer.model_validate(fields), source)
        kind = L.LayerNormalizationLayer if source else L.RMSNormalizationLayer
        axis = -1 if axes == (x.ndim - 1,) else compact(axes)
        return rewriter.builder.add(kind.model_validate(fields | {"axis": axis}), source or x)
    return None


def _in_groups(rewriter: Rewriter, y: Variable) -> Variable | None:
    """PyTorch writes a group normalisation as one of instances, between two reshapes."""
    inner = y.inputs[0]
    if not isinstance(inner.layer, L.InstanceNormalizationLayer) or inner.layer.affine:
        return None
    grouped = inner.inputs[0]
    if not isinstance(grouped.layer, L.ReshapeLayer | L.FlattenLayer) or y.ndim < 2:
        return None
    (batch, groups, *_), bands = grouped.shape, y.shape[1]
    is_whole = isinstance(groups, int) and isinstance(bands, int) and groups and not bands % groups
    if not (is_whole and dims.known_equal(batch, y.shape[0]) and rewriter.is_single(inner)):
        return None
    builder = rewriter.builder
    layer = L.GroupNormalizationLayer(groups=groups, epsilon=inner.layer.epsilon, affine=False)
    return builder.add(layer, builder.variable(reshaped(builder, grouped.inputs[0], y.shape)))


def affine(rewriter: Rewriter, y: Variable) -> Variable | None:
    """A scale, and then a bias, go into the normalisation before them."""
    if not isinstance(y.layer, L.ScaleLayer | L.BiasLayer) or y.layer.alpha != 1:
        return None
    (x,), (values,) = y.inputs, y.layer.parameters().values()
    norm = x.layer
    if not isinstance(norm, _BY_BAND + _BY_AXES) or not rewriter.is_single(x):
        return None
    given = (1,) if isinstance(norm, _BY_BAND) else norm.axis
    axes = sorted(axis_in(x.ndim, a) for a in (given if isinstance(given, tuple) else [given]))
    spanned = [1] if y.layer.mode == "Band" else list(range(x.ndim - len(values.shape), x.ndim))
    fits = spanned == axes and dims.same_shape(values.shape, [x.shape[axis] for axis in axes])
    if not fits or (norm.precision, norm.frozen) != (y.layer.precision, y.layer.frozen):
        return None
    if isinstance(y.layer, L.ScaleLayer) and not norm.affine:
        return rewriter.builder.add(norm.replace(affine=True, weight=values), *x.inputs)
    if isinstance(y.layer, L.BiasLayer) and norm.affine and getattr(norm, "bias", None) is False:
        return rewriter.as_part_of(x).add(norm.replace(bias=values), *x.inputs)
    return None


def _factors(x: Variable, depth: int = 4) -> tuple[float, list[Variable]]:
    """x as a number times some variables."""
    source, slope, offset = _linear(x)
    if depth and source is not x and not offset:
        number, rest = _factors(source, depth - 1)
        return slope * number, rest
    if depth and x.layer == L.ProductLayer() and len(x.inputs) == 2:
        (a, first), (b, second) = (_factors(each, depth - 1) for each in x.inputs)
        return a * b, first + second
    base, exponent = _power(x)
    return 1, [base] * int(exponent) if exponent in (2, 3) else [x]


def tanh_gelu(rewriter: Rewriter, y: Variable) -> Variable | None:
    """0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))."""
    half, parts = _factors(y)
    for x, gate in (parts, parts[::-1]) if half == 0.5 and len(parts) == 2 else ():
        tanh, *line = _linear(gate)
        if line != [1, 1] or tanh.layer != L.ActivationLayer(mode="Tanh"):
            continue
        slope, (total, *others) = _factors(tanh.inputs[0])
        if others or total.layer != L.SumLayer() or not isclose(slope, sqrt(2 / pi), rel_tol=2e-7):
            continue
        terms = [_factors(term) for term in total.inputs if term is not x]
        if len(total.inputs) == 2 and terms == [(0.044715, [x] * 3)]:
            return rewriter.builder.add(L.ActivationLayer(mode="GELUTanh"), x)
    return None
