"""Pooling over whole bands."""

from layerbook.layers.base import Layer, register
from layerbook.layers.cudnn.pooling import Exponent, PoolingLayer, PoolingMode
from layerbook.layers.lowering import Scope
from layerbook.layers.spatial import plane_of
from layerbook.ops import Value
from layerbook.ops.graph import Shape


@register
class BandReducerLayer(Layer):
    """(N, C, H, W) to (N, C, 1, 1): the PoolingLayer whose window is the whole input.

    It takes (N, C, L) and (N, C, D, H, W) too.

    >>> BandReducerLayer(mode="Avg", alpha=2.0)([[[[1.0, 2.0], [3.0, 6.0]]]]).tolist()
    [[[[6.0]]]]
    """

    mode: PoolingMode = "Max"
    p: Exponent = 2.0
    """The exponent of Lp."""

    def pooling_layer(self, plane: Shape) -> PoolingLayer:
        """The layer that this one is, for bands of that size."""
        return PoolingLayer(
            mode=self.mode, precision=self.precision, alpha=self.alpha, window=plane, p=self.p
        )

    def lower(self, scope: Scope, x: Value) -> Value:
        # The scope applies this layer's precision and alpha, so the pooling's must not apply again.
        return self.pooling_layer(plane_of(x)).lower(scope, x)
