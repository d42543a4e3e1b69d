"""Matrix products, convolutions and their gradients, all as one implicit GEMM."""

from collections.abc import Sequence
from math import prod
from typing import Literal, NamedTuple

from layerbook.engines.buffers import Buffer, round_up
from layerbook.engines.gpu import loops
from layerbook.engines.gpu.loops import GpuEpilogue, view
from layerbook.engines.gpu.runtime import THREADS, Command
from layerbook.engines.gpu.source import Kernel, code
from layerbook.engines.gpu.windows import planar
from layerbook.ops.fusion import FusedExpression
from layerbook.ops.graph import Shape
from layerbook.ops.linear import Convolution, ConvolutionWeightGradient, TransposedConvolution
from layerbook.ops.windows import down_and_across

Convolving = Convolution | TransposedConvolution | ConvolutionWeightGradient

TILE = 64
_THIN = 8  # with fewer rows or columns, most of a tile would be idle
# Split-K: the reduction is split until this many thread blocks have work. A part is at least
# _SHORTEST long, and at most _LONGEST, which keeps float32 sums accurate.
_ENOUGH_GROUPS, _SHORTEST, _LONGEST = 256, 256, 8192


class GemmAxis(NamedTuple):
    """One loop of the GEMM: its strides in a and b, in b's (y, x), and in the split-K part."""

    role: Literal["batch", "row", "column", "depth"]
    length: int
    a: int = 0
    b: int = 0
    y: int = 0
    x: int = 0
    part: int = 0


class Image(NamedTuple):
    """The spatial axes of b: size, strides, origin (for padding) and input dilation."""

    shape: Shape = (1, 1)
    strides: Shape = (0, 0)
    corner: Shape = (0, 0)
    spacing: Shape = (1, 1)


def matmul(a: Buffer, b: Buffer, epilogue: GpuEpilogue) -> list[Command]:
    *batch, rows, columns = epilogue.out.shape
    a, b = (x.broadcast((*batch, *x.shape[-2:])) for x in (a, b))
    axes = [
        GemmAxis("batch" if t else "row", n, s, t) for n, s, t in zip(batch, a.strides, b.strides)
    ]
    axes += [
        GemmAxis("row", rows, a=a.strides[-2]),
        GemmAxis("column", columns, b=b.strides[-1]),
        GemmAxis("depth", a.shape[-1], a.strides[-1], b.strides[-2]),
    ]
    return _sum("product", a, b, axes, Image(), epilogue)


def convolve(op: Convolving, b: Buffer, a: Buffer, epilogue: GpuEpilogue) -> list[Command]:
    """b is the op's first input, the image; a is the weight or, for its gradient, dy."""
    forward = op if isinstance(op, Convolution) else op.forward
    groups, (down, across) = forward.groups, down_and_across(forward.windows)
    a, b = (view(each, planar(each.shape)) for each in (a, b))
    (a0, a1, a2, a3), (b0, b1, *plane) = a.strides, b.strides
    samples, channels = b.shape[0], b.shape[1] // groups
    image = Image(b.shape[2:], tuple(plane), (-down.before, -across.before))
    if isinstance(op, ConvolutionWeightGradient):
        name, outputs = "weight gradient", a.shape[1] // groups
        axes = [
            GemmAxis("batch", groups, a1 * outputs, b1 * channels),
            GemmAxis("row", outputs, a1),
            GemmAxis("column", channels, b=b1),
            GemmAxis("column", down.size, y=down.dilation),
            GemmAxis("column", across.size, x=across.dilation),
            GemmAxis("depth", samples, a0, b0),
            GemmAxis("depth", down.count, a2, y=down.stride),
            GemmAxis("depth", across.count, a3, x=across.stride),
        ]
        return _sum(name, a, b, axes, image, epilogue)
    outputs = a.shape[0] // groups
    if isinstance(op, Convolution):
        name, sign, row, inner = "convolution", 1, GemmAxis("row", outputs, a0), a1
        places = (
            GemmAxis("column", down.count, y=down.stride),
            GemmAxis("column", across.count, x=across.stride),
        )
    else:
        name, sign, row, inner = "transposed convolution", -1, GemmAxis("row", a.shape[1], a1), a0
        places = GemmAxis("column", down.length, y=1), GemmAxis("column", across.length, x=1)
        spacing = down.stride, across.stride
        image = image._replace(corner=(down.before, across.before), spacing=spacing)
    axes = [
        GemmAxis("column", samples, b=b0),
        GemmAxis("batch", groups, a0 * outputs, b1 * channels),
        row,
        *places,
        GemmAxis("depth", channels, inner, b1),
        GemmAxis("depth", down.size, a2, y=sign * down.dilation),
        GemmAxis("depth", across.size, a3, x=sign * across.dilation),
    ]
    return _sum(name, a, b, axes, image, epilogue)


def _sum(
    name: str, a: Buffer, b: Buffer, axes: Sequence[GemmAxis], image: Image, epilogue: GpuEpilogue
) -> list[Command]:
    """`axes` are those of the output, in order, and then those that are summed."""
    batches, rows, columns, depth = (
        prod(axis.length for axis in axes if axis.role == role)
        for role in ("batch", "row", "column", "depth")
    )
    shape = tuple(axis.length for axis in axes if axis.role != "depth")
    thin = min(rows, columns) < _THIN
    tiles = batches * -(-rows // TILE) * -(-columns // TILE)
    groups = -(-prod(shape) // (THREADS * loops.ELEMENTS)) if thin else tiles
    chunk = round_up(min(max(depth * groups // _ENOUGH_GROUPS, _SHORTEST), _LONGEST), 16)
    parts = max(-(-depth // chunk), 1)
    axes = [GemmAxis("batch", parts, part=1), *axes]

    kernel = Kernel(*["SPACED"] * (image.spacing != (1, 1)), TILE=TILE)
    kernel.array("a", a)
    kernel.array("b", b)
    height, width = (n * apart for n, apart in zip(image.shape, image.spacing))
    numbers = chunk, height, width, *image.strides, *image.corner
    kernel.numbers.update(
        zip(("chunk", "height", "width", "b_row", "b_column", "top", "left"), numbers)
    )
    kernel.divisor("down", image.spacing[0])
    kernel.divisor("across", image.spacing[1])
    lengths = tuple(axis.length for axis in axes)
    strides = {key: [getattr(axis, key) for axis in axes] for key in GemmAxis._fields[2:]}

    def walk(role: str, *arrays: str) -> list[int]:
        own = [i for i, axis in enumerate(axes) if axis.role == role]
        kernel.walk(role, lengths, {key: strides[key] for key in arrays}, own)
        return own

    def launch(epilogue: GpuEpilogue) -> list[Command]:
        walk("depth", "a", "b", "y", "x")
        if thin:
            return loops.for_each(name, code("image", "dot"), kernel, strides, epilogue)
        order = walk("batch", "a", "b", "part") + walk("row", "a") + walk("column", "b", "y", "x")
        kernel.walk("element", lengths, epilogue.add_to(kernel), order)
        return [kernel.launch(epilogue.named(name), code("image", "gemm"), parts * tiles)]

    epilogue = epilogue.split((1, *shape))
    if parts == 1:
        return launch(epilogue)
    sums, plain = (
        Buffer.new((parts, *shape), epilogue.dtype),
        FusedExpression((epilogue.dtype.name,)),
    )
    out, rest = epilogue.following(epilogue.dtype)
    summing = loops.reduce("Sum", plain, [sums], sums.shape, out)
    return launch(GpuEpilogue.plain(sums)) + summing + rest
