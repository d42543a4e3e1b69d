"""Matrix products, convolutions and their gradients, all as one sum over strided axes."""

from collections.abc import Sequence
from math import prod
from typing import Literal, NamedTuple

from layerbook.engines.buffers import Buffer, round_up
from layerbook.engines.gpu import sweeps
from layerbook.engines.gpu.runtime import THREADS, Step
from layerbook.engines.gpu.source import Kernel, code
from layerbook.engines.gpu.sweeps import Finish, view
from layerbook.engines.gpu.windows import planar
from layerbook.ops.fusion import Formula
from layerbook.ops.graph import Shape
from layerbook.ops.linear import Convolution, ConvolutionWeightGradient, TransposedConvolution
from layerbook.ops.windows import down_and_across

Convolving = Convolution | TransposedConvolution | ConvolutionWeightGradient

TILE = 64
_THIN = 8  # with fewer rows or columns, most of a tile would be idle
# A sum is cut into parts until this many groups of threads have work, but none shorter than the
# first length, nor longer than the second, which keeps float32 accurate.
_ENOUGH_GROUPS, _SHORTEST, _LONGEST = 256, 256, 8192


class Axis(NamedTuple):
    """A loop, and what a step along it adds: to each factor's offset, and to a place in b."""

    role: Literal["batch", "row", "column", "depth"]
    length: int
    a: int = 0
    b: int = 0
    y: int = 0
    x: int = 0
    part: int = 0


class Image(NamedTuple):
    """The plane of the second factor: its size and strides, where it starts, and its spacing."""

    shape: Shape = (1, 1)
    strides: Shape = (0, 0)
    corner: Shape = (0, 0)
    spacing: Shape = (1, 1)


def multiply(a: Buffer, b: Buffer, finish: Finish) -> list[Step]:
    *batch, rows, columns = finish.out.shape
    a, b = (x.broadcast((*batch, *x.shape[-2:])) for x in (a, b))
    axes = [Axis("batch" if t else "row", n, s, t) for n, s, t in zip(batch, a.strides, b.strides)]
    axes += [
        Axis("row", rows, a=a.strides[-2]),
        Axis("column", columns, b=b.strides[-1]),
        Axis("depth", a.shape[-1], a.strides[-1], b.strides[-2]),
    ]
    return _sum("product", a, b, axes, Image(), finish)


def convolve(op: Convolving, b: Buffer, a: Buffer, finish: Finish) -> list[Step]:
    """b is the op's first input, the image; a is the weight or, for its gradient, dy."""
    forward = op if isinstance(op, Convolution) else op.forward
    groups, (down, across) = forward.groups, down_and_across(forward.windows)
    a, b = (view(each, planar(each.shape)) for each in (a, b))
    (a0, a1, a2, a3), (b0, b1, *plane) = a.strides, b.strides
    samples, bands = b.shape[0], b.shape[1] // groups
    image = Image(b.shape[2:], tuple(plane), (-down.before, -across.before))
    if isinstance(op, ConvolutionWeightGradient):
        name, outputs = "weight gradient", a.shape[1] // groups
        axes = [
            Axis("batch", groups, a1 * outputs, b1 * bands),
            Axis("row", outputs, a1),
            Axis("column", bands, b=b1),
            Axis("column", down.size, y=down.dilation),
            Axis("column", across.size, x=across.dilation),
            Axis("depth", samples, a0, b0),
            Axis("depth", down.count, a2, y=down.stride),
            Axis("depth", across.count, a3, x=across.stride),
        ]
        return _sum(name, a, b, axes, image, finish)
    outputs = a.shape[0] // groups
    if isinstance(op, Convolution):
        name, sign, row, inner = "convolution", 1, Axis("row", outputs, a0), a1
        places = (
            Axis("column", down.count, y=down.stride),
            Axis("column", across.count, x=across.stride),
        )
    else:
        name, sign, row, inner = "transposed convolution", -1, Axis("row", a.shape[1], a1), a0
        places = Axis("column", down.length, y=1), Axis("column", across.length, x=1)
        spacing = down.stride, across.stride
        image = image._replace(corner=(down.before, across.before), spacing=spacing)
    axes = [
        Axis("column", samples, b=b0),
        Axis("batch", groups, a0 * outputs, b1 * bands),
        row,
        *places,
        Axis("depth", bands, inner, b1),
        Axis("depth", down.size, a2, y=sign * down.dilation),
        Axis("depth", across.size, a3, x=sign * across.dilation),
    ]
    return _sum(name, a, b, axes, image, finish)


def _sum(
    name: str, a: Buffer, b: Buffer, axes: Sequence[Axis], image: Image, finish: Finish
) -> list[Step]:
    """`axes` are those of the output, in order, and then those that are summed."""
    batches, rows, columns, depth = (
        prod(axis.length for axis in axes if axis.role == role)
        for role in ("batch", "row", "column", "depth")
    )
    shape = tuple(axis.length for axis in axes if axis.role != "depth")
    thin = min(rows, columns) < _THIN
    tiles = batches * -(-rows // TILE) * -(-columns // TILE)
    groups = -(-prod(shape) // (THREADS * sweeps.CELLS)) if thin else tiles
    chunk = round_up(min(max(depth * groups // _ENOUGH_GROUPS, _SHORTEST), _LONGEST), 16)
    parts = max(-(-depth // chunk), 1)
    axes = [Axis("batch", parts, part=1), *axes]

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
    strides = {key: [getattr(axis, key) for axis in axes] for key in Axis._fields[2:]}

    def walk(role: str, *arrays: str) -> list[int]:
        own = [i for i, axis in enumerate(axes) if axis.role == role]
        kernel.walk(role, lengths, {key: strides[key] for key in arrays}, own)
        return own

    def launch(finish: Finish) -> list[Step]:
        walk("depth", "a", "b", "y", "x")
        if thin:
            return sweeps.cells(name, code("image", "dot"), kernel, strides, finish)
        order = walk("batch", "a", "b", "part") + walk("row", "a") + walk("column", "b", "y", "x")
        kernel.walk("cell", lengths, finish.add_to(kernel), order)
        return [kernel.launch(finish.named(name), code("image", "product"), parts * tiles)]

    finish = finish.split((1, *shape))
    if parts == 1:
        return launch(finish)
    sums, plain = Buffer.new((parts, *shape), finish.dtype), Formula((finish.dtype.name,))
    return launch(Finish.plain(sums)) + finish.after(
        lambda out: sweeps.reduce("Sum", plain, [sums], sums.shape, out), finish.dtype
    )
