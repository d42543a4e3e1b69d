"""Plans the steps of direct, depthwise and Winograd convolution."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, isqrt
from typing import Any

import numpy as np

from layerbook.engines.buffers import Block, Buffer, channels_last, dense, round_up
from layerbook.engines.cpu import arguments as at
from layerbook.engines.cpu import library, target
from layerbook.engines.cpu.gemm import (
    Blocking,
    Epilogue,
    Weights,
    blocked,
    dense_output,
    element_offsets,
    gemm_call,
    grid_offsets,
    plain,
)
from layerbook.engines.cpu.ops import Convolve, Tiles
from layerbook.engines.cpu.packing import best_variant, variant_width
from layerbook.engines.cpu.schedule import WORK_ITEMS_PER_THREAD, KernelCall, Schedule
from layerbook.engines.cpu.variants import PLAIN, Variant
from layerbook.ops.graph import FLOAT, INDEX, Shape
from layerbook.ops.windows import Sliding, down_and_across

_TILES_BYTES = 1 << 19  # cache budget for tiles between Winograd's input and output transforms
_SAVINGS = {"winograd2": 36 / 16, "winograd4": 144 / 36}
_INTEGER_CAUTION = 48 // target.lanes(FLOAT)  # the same threshold for AVX2 as for AVX-512
_FALLBACK_WIDTH = at.FALLBACK_VECTORS * target.lanes(FLOAT)
_FALLBACK_TILES = 16  # the least per work item, since one with any work reads every weight


def pixels(x: Buffer) -> at.Pixels:
    """Describe an (N, C, H, W) buffer to a kernel. (N, C, L) is treated as one row."""
    (height, width), (row, column) = (1, *x.shape[2:])[-2:], (0, *x.strides[2:])[-2:]
    return at.Pixels(x, height, width, x.strides[0], row, column)


def convolve(
    schedule: Schedule,
    op: Convolve,
    inputs: Sequence[tuple[Buffer, Weights]],
    out: Buffer,
    epilogue: Epilogue,
) -> None:
    # The epilogue's full-size operands are dense and channels-last. Slicing this view at address 0
    # gives each part's offset and strides within them. They are floats even if `out` is narrower.
    strides = dense(out.shape, channels_last(len(out.shape)))
    operand_type = np.dtype(epilogue.expression.inputs[0])
    nowhere = Buffer(Block(0, at.ABSOLUTE), operand_type, out.shape, strides)
    for part, (x, weights) in zip(op.parts, inputs):
        own, side_input = out, nowhere
        for axis, positions in enumerate(part.positions, 2):
            if positions != range(out.shape[axis]):
                own, side_input = own.sliced(axis, positions), side_input.sliced(axis, positions)
        output = at.Destination(
            pixels(own), out.shape[1], list(epilogue.operands), pixels(side_input)
        )
        down, across = down_and_across(part.windows)
        plan = {"direct": _direct, "depthwise": _depthwise}.get(part.algorithm, _winograd)
        plan(schedule, x, down, across, weights, output, epilogue)
        flops = 2 * own.size * x.shape[1] // op.groups * down.size * across.size
        schedule.amend(flops=flops, saving=_SAVINGS.get(part.algorithm, 1))
        if part.has_alternatives:
            fixed = weights.operand.block.base == at.ABSOLUTE
            _load_alternatives(x.shape[1], out.shape[1], epilogue, fixed, part.bits)


def _caution(variant: Variant) -> int:
    """With int16, a pixel that is only a few times smaller than its tile errs more than float16."""
    return _INTEGER_CAUTION if variant.instruction else 1


def _load_alternatives(
    depth: int, channels: int, epilogue: Epilogue, fixed: bool, bits: int
) -> None:
    """Compile every 3x3 algorithm now, so that a new image size never triggers compilation."""
    for taps, tail in (9, epilogue), (1, Epilogue(plain(FLOAT))):
        variant = best_variant(taps, depth, channels, bits, True, taps == 1) if fixed else PLAIN
        width = variant_width(variant, channels)
        library.address("gemm.gemm", width, variant, tail.expression, tail.kinds)
    for size in 2, 4:
        library.address("winograd.to_tiles", FLOAT.name, size)
        library.address(
            "winograd.from_tiles", size, _caution(variant), epilogue.expression, epilogue.kinds
        )
    library.address("gemm.gemm", _FALLBACK_WIDTH, PLAIN, plain(FLOAT), ())
    library.address("fallback.fallback", epilogue.expression, epilogue.kinds)


def _direct(
    schedule: Schedule,
    x: Buffer,
    down: Sliding,
    across: Sliding,
    b: Weights,
    out: at.Destination,
    epilogue: Epilogue,
) -> None:
    groups, a = b.panels.shape[0], pixels(x)
    depth, channels = x.shape[1] // groups, out.channels // groups
    steps = down.dilation * a.row, across.dilation * a.column, x.strides[1]
    offsets = grid_offsets((down.size, across.size, depth), steps)
    a = a._replace(row=a.row * down.stride, column=a.column * across.stride)
    count = x.shape[0] * out.pixels.height * out.pixels.width
    layout = at.Groups(groups, depth * x.strides[1], channels, channels)
    cut = blocked(schedule, count, b, offsets.size)
    call = gemm_call(
        schedule, a, offsets, b, out._replace(channels=channels), layout, cut, epilogue
    )
    name = epilogue.described(b.described(f"convolution {down.size}x{across.size}"))
    schedule.add(name, cut.work_items(groups), call)


def _zero_padded(x: Buffer, down: Sliding, across: Sliding) -> at.Padded:
    zeros = Buffer.of(np.zeros(x.shape[1], x.dtype))
    return at.Padded(pixels(x), down.before, across.before, zeros)


def _depthwise(
    schedule: Schedule,
    x: Buffer,
    down: Sliding,
    across: Sliding,
    weights: Weights,
    out: at.Destination,
    epilogue: Epilogue,
) -> None:
    lanes, rows = target.lanes(x.dtype), x.shape[0] * out.pixels.height
    work = rows * out.pixels.width * out.channels / lanes * (down.size * across.size + 4)
    channels, lines = at.Partition(out.channels, 1), schedule.share(rows, work)
    # With few rows, splitting by rows would have two threads read most of them. Split by channels
    # instead.
    if rows < 2 * (down.size - 1) * schedule.threads and not out.channels % lanes:
        work_items = min(lines.work_items, ceil(out.channels / at.PAIRED_WIDTH))
        channels, lines = (
            at.Partition(out.channels, work_items, at.PAIRED_WIDTH),
            at.Partition(rows, 1),
        )
    arguments = at.Depthwise(
        x=_zero_padded(x, down, across),
        weights=weights.operand,
        window_height=down.size,
        row_stride=down.stride,
        row_dilation=down.dilation,
        out=out,
        channels=channels,
        lines=lines,
        elements=schedule.scratch(down.size * (at.DEPTHWISE_PIXELS * across.size + 16)),
        totals=epilogue.row_sums or 0,
    )
    settings = across.size, across.stride, across.dilation, epilogue.expression, epilogue.kinds
    name = epilogue.described(f"depthwise {down.size}x{across.size}")
    schedule.add(
        name,
        channels.work_items * lines.work_items,
        KernelCall(("depthwise.depthwise", x.dtype.name, *settings), arguments),
    )


def _winograd(
    schedule: Schedule,
    x: Buffer,
    down: Sliding,
    across: Sliding,
    b: Weights,
    out: at.Destination,
    epilogue: Epilogue,
) -> None:
    """Plan the input transform, the batched GEMM and the output transform.

    With many tiles they are fused: each thread takes a block of tiles through all three in its own
    cache. With few, fusing would make every thread read all the weights, so they are separate
    steps.
    """
    elements, depth, dtype = b.panels.shape[0], x.shape[1], x.dtype
    size = isqrt(elements) - 2
    high, wide = ceil(out.pixels.height / size), ceil(out.pixels.width / size)
    count = x.shape[0] * high * wide
    pitches = [_pitch(depth), _pitch(out.channels)]
    fitting = _TILES_BYTES // (elements * max(pitches) * dtype.itemsize)
    least = 24 if b.panels.block.size < 2 * _TILES_BYTES else 54
    block = round_up(max(fitting - fitting % b.variant.rows, least), b.variant.rows)
    together = count >= schedule.threads * 24 and (count >= depth // 2 or count <= block)
    if together:
        share = at.Partition(count, round_up(ceil(count / block), schedule.threads), 2)
        # Each GEMM writes over the input of the previous one, which halves the cache footprint.
        strides = [share.largest * max(pitches) | 16] * 2
        products = schedule.scratch((elements + 1) * strides[0], dtype)
        data = [replace(products, start=strides[0]), products]
    else:
        share = schedule.share(count, count * elements * depth / target.lanes(dtype) * 3)
        strides = [count * pitch | 16 for pitch in pitches]
        data = [Buffer.new((elements * stride,), dtype) for stride in strides]
    verdicts = Buffer.new((count,), INDEX)
    before, after = (
        at.Tiles(*where, high, wide, share, together, verdicts)
        for where in zip(data, strides, pitches)
    )

    to_tiles = at.ToTiles(_zero_padded(x, down, across), depth, before)
    first = KernelCall(("winograd.to_tiles", dtype.name, size), to_tiles)
    from_tiles = at.FromTiles(after, out)
    last = KernelCall(
        ("winograd.from_tiles", size, _caution(b.variant), epilogue.expression, epilogue.kinds),
        from_tiles,
    )

    bare, layout = Epilogue(plain(dtype)), at.Groups(elements, before.element, after.element, 0)
    a, c = (_matrix(tiles.data, count, tiles.pitch) for tiles in (before, after))
    whole = at.Partition(b.panels.shape[1], 1)
    cut = Blocking(share, whole, True) if together else blocked(schedule, count, b, depth)
    output = dense_output(c, out.channels, bare)
    middle = gemm_call(schedule, a, np.arange(depth), b, output, layout, cut, bare)
    name = b.described(f"winograd F({size}x{size})")
    if together:
        schedule.add(
            epilogue.described(name),
            share.work_items,
            first,
            middle._replace(repeats=elements),
            last,
        )
    else:
        schedule.add(f"{name} input", share.work_items, first)
        schedule.add(f"{name} products", cut.work_items(elements), middle)
        schedule.add(epilogue.described(f"{name} output"), share.work_items, last)
    assert b.unpacked is not None
    _fallback(schedule, to_tiles, size, b.unpacked, out, epilogue)


def tiles(schedule: Schedule, op: Tiles, x: Buffer, shape: Shape) -> Buffer:
    """Plan a transform by itself, for a weight's gradient. No tile's verdict is acted on."""
    (down, across), channels = op.windows, x.shape[1]
    high, wide, source = ceil(down.count / 4), ceil(across.count / 4), _zero_padded(x, down, across)
    count = x.shape[0] * high * wide
    if op.width:
        kernel: tuple[Any, ...] = "winograd.gradient_tiles", op.width
        source, strides = source._replace(top=0, left=0), dense(shape)
    else:
        kernel = "winograd.to_tiles", x.dtype.name, 4
        strides = count * _pitch(channels) | 16, _pitch(channels), 1
    data, verdicts = Buffer.new((36 * strides[0],), x.dtype), Buffer.new((count,), INDEX)
    share = schedule.share(count, count * 36 * channels / target.lanes(x.dtype) * 3)
    where = at.Tiles(data, strides[0], strides[-2], high, wide, share, False, verdicts)
    name = f"winograd F(4x4) {'gradient' if op.width else 'input'}"
    schedule.add(name, share.work_items, KernelCall(kernel, at.ToTiles(source, channels, where)))
    return replace(data, shape=shape, strides=strides)


def _pitch(channels: int) -> int:
    """Rows are padded to an odd number of cache lines, to avoid cache set conflicts."""
    return round_up(channels, 16) | 16


def _fallback(
    schedule: Schedule,
    source: at.ToTiles,
    size: int,
    weight: Buffer,
    out: at.Destination,
    epilogue: Epilogue,
) -> None:
    """Add the step that recomputes by direct convolution where Winograd was inaccurate.

    It rarely has work, so it reads the model's own weights instead of keeping a packed copy.
    """
    bare, depth, count = Epilogue(plain(FLOAT)), 9 * source.channels, source.tiles.share.units
    panel = replace(
        schedule.scratch(depth * _FALLBACK_WIDTH, FLOAT), shape=(1, 1, depth, _FALLBACK_WIDTH)
    )
    sums = schedule.scratch(out.channels * _FALLBACK_WIDTH, FLOAT)
    product = gemm_call(
        schedule,
        _matrix(weight, out.channels, weight.strides[0]),
        element_offsets(weight, 1),
        Weights(panel, None),
        dense_output(_matrix(sums, out.channels, _FALLBACK_WIDTH), _FALLBACK_WIDTH, bare),
        at.Groups(1, 0, 0, 0),
        Blocking(at.Partition(out.channels, 1), at.Partition(1, 1), True),
        bare,
    )
    work_items = min(ceil(count / _FALLBACK_TILES), schedule.threads * WORK_ITEMS_PER_THREAD)
    arguments = at.Fallback(
        x=source.x,
        channels=source.channels,
        size=size,
        tiles=source.tiles._replace(data=0, share=at.Partition(count, work_items)),
        out=out,
        gemm=library.address(*product.kernel),
        gemm_arguments=[product.arguments],
        panel=panel,
        sums=sums,
        windows=schedule.scratch(9 * (_FALLBACK_WIDTH + 1)),
        queue=schedule.scratch(at.PLACES * at.QUEUE),
    )
    kernel = "fallback.fallback", epilogue.expression, epilogue.kinds
    schedule.add("direct sums where needed", work_items, KernelCall(kernel, arguments))


def _matrix(data: Buffer, rows: int, pitch: int) -> at.Pixels:
    return at.Pixels(data, 1, rows, 0, 0, pitch)
