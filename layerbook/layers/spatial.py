"""From a layer's window fields and its input to the windows on each axis."""

from layerbook import dims
from layerbook.errors import ShapeError
from layerbook.layers.fields import Ints, Padding, per_axis, per_side
from layerbook.ops import Value
from layerbook.ops.graph import Shape
from layerbook.ops.windows import Sliding


def plane_of(x: Value) -> Shape:
    """The lengths of the axes after batch and band."""
    if x.ndim not in (3, 4, 5):
        raise ShapeError(
            "needs an input of shape (batch, bands, height, width), (batch, bands, length) or "
            f"(batch, bands, depth, height, width), got {x.shape}"
        )
    if not all(dims.expect_at_least(n, 1) for n in x.shape[2:]):
        raise ShapeError(f"needs at least one cell in each band, got an input of shape {x.shape}")
    return x.shape[2:]


def sliding(
    plane: Shape,
    window: Ints,
    stride: Ints,
    dilation: Ints = 1,
    padding: Padding = 0,
    ceil: bool = False,
    count_padding: bool = False,
) -> tuple[Sliding, ...]:
    rank = len(plane)
    axes = zip(
        plane,
        per_axis(window, rank, "window"),
        per_axis(stride, rank, "stride"),
        per_axis(dilation, rank, "dilation"),
        per_side(padding, rank),
    )
    return tuple(Sliding.fit(*axis, ceil, count_padding) for axis in axes)
