"""Matrix products, and convolution with its two gradients."""

from dataclasses import dataclass

from layerbook.dims import expect_equal
from layerbook.errors import ShapeError
from layerbook.ops.elementwise import broadcast_shapes
from layerbook.ops.graph import DType, Gradients, Op, Shape, Value
from layerbook.ops.movement import reshape, swap_last
from layerbook.ops.windows import Sliding


@dataclass(frozen=True)
class MatMul(Op):
    """NumPy's matmul, for inputs of rank 2 or more."""

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        a, b = inputs
        if min(a.ndim, b.ndim) < 2:
            raise ShapeError(f"needs inputs of rank 2 or more, got ranks {a.ndim} and {b.ndim}")
        if not expect_equal(a.shape[-1], b.shape[-2]):
            raise ShapeError(f"cannot multiply {a.shape[-1]} columns by {b.shape[-2]} rows")
        return (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype

    def gradient(self, dy: Value, y: Value) -> Gradients:
        a, b = y.inputs
        da = self(dy, swap_last(b))
        if b.ndim == 2 and a.size and dy.size:  # one product, not one for each batch and a sum
            a, dy = (reshape(x, (x.size // x.shape[-1], x.shape[-1])) for x in (a, dy))
        # Computed transposed, so that a fully connected layer's gradient has its weight's layout.
        return da, swap_last(self(swap_last(dy), a))


matmul = MatMul()


@dataclass(frozen=True)
class Convolution(Op):
    """Cross-correlation of x with a weight of shape (out, in / groups, *window), zero padded."""

    windows: tuple[Sliding, ...]
    groups: int = 1

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        x, weight = inputs
        return (x.shape[0], weight.shape[0], *(axis.count for axis in self.windows)), x.dtype

    def gradient(self, dy: Value, y: Value) -> Gradients:
        x, weight = y.inputs
        return TransposedConvolution(self)(dy, weight), ConvolutionWeightGradient(self)(x, dy)


@dataclass(frozen=True)
class TransposedConvolution(Op):
    """The gradient of a convolution's input, from that of its output and the weight."""

    forward: Convolution

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        x, weight = inputs
        lengths = (axis.length for axis in self.forward.windows)
        return (x.shape[0], weight.shape[1] * self.forward.groups, *lengths), x.dtype

    def gradient(self, dy: Value, y: Value) -> Gradients:
        x, weight = y.inputs
        return self.forward(dy, weight), ConvolutionWeightGradient(self.forward)(dy, x)


@dataclass(frozen=True)
class ConvolutionWeightGradient(Op):
    """The gradient of a convolution's weight, from its input and the gradient of its output."""

    forward: Convolution

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        x, dy = inputs
        sizes = (axis.size for axis in self.forward.windows)
        return (dy.shape[1], x.shape[1] // self.forward.groups, *sizes), x.dtype
