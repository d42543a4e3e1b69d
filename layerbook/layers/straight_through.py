"""The straight-through estimator."""

from layerbook import dims
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.lowering import Scope
from layerbook.ops import Value
from layerbook.ops.elementwise import CompositeFunction

# Not x + detach(y - x), which loses y where x is huge or infinite.
_passed_through = CompositeFunction(
    "passed_through", lambda dy, _, x, y: (dy, None), lambda x, y: y
)


@register
class StraightThroughLayer(Layer):
    """The output of `layer`, such as a clip or a sign, with the gradient of the identity."""

    layer: Layer

    def lower(self, scope: Scope, x: Value) -> Value:
        y = scope.apply(self.layer, x)
        if not dims.expect_same_shape(y.shape, x.shape):
            raise ShapeError(f"needs a layer that keeps the shape {x.shape}, got {y.shape}")
        return _passed_through(x, y)
