"""What each kernel is told, as the planner writes it and the kernel reads it.

Every field is one 64-bit word. Lengths and strides count elements unless they say otherwise.
An address has the number of its base in the top bits, so that one table serves every call.
"""

from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from layerbook.engines import buffers

WORD = np.dtype("int64")
BASE_SHIFT = 48
# Bases: none, the call's working memory, the thread's own, and then the arrays.
ABSOLUTE, ARENA = buffers.ABSOLUTE, buffers.ARENA
SCRATCH, FIRST_ARRAY = 2, 3

# The planner gives a Buffer or a list of words; the kernel gets a pointer.
RealPointer: TypeAlias = Annotated[Any, "real"]
IndexPointer: TypeAlias = Annotated[Any, "int32"]
WordPointer: TypeAlias = Annotated[Any, "int64"]


class Partition(NamedTuple):
    """Units cut into pieces that are as even as whole grains allow."""

    units: int
    work_items: int
    grain: int = 1

    @property
    def largest(self) -> int:
        return -(-self.units // (self.grain * self.work_items)) * self.grain


class LoopNest(NamedTuple):
    """Calls `body` on tiles of rows by columns, which are counted through `axes` lengths.

    The last two of those count chunks of rows and of columns.
    """

    body: int
    tiles: Partition
    axes: int
    lengths: WordPointer
    rows: int
    row_chunk: int
    columns: int
    column_chunk: int
    arrays: int
    operands: WordPointer  # for each array: its address, then its stride in bytes along each axis
    frame: WordPointer  # what `body` reads: FRAME_HEAD words, then OPERAND words for each array
    scratch: WordPointer


# The head is a reduction's direction and divisor. An operand is its address, its row stride and
# its column stride; a plain number has its bits in place of the last. The output comes first.
FRAME_HEAD, OPERAND = 2, 3


class Pixels(NamedTuple):
    """Images, and the strides to the next image, row and column. Bands are adjacent in memory."""

    data: RealPointer
    height: int
    width: int
    image: int
    row: int
    column: int


class Padded(NamedTuple):
    """Images whose padding is read from one pixel of zeros."""

    pixels: Pixels
    top: int
    left: int
    zeros: RealPointer


class Destination(NamedTuple):
    """Where results go, and the operands of the formula that finishes them."""

    pixels: Pixels
    channels: int
    operands: WordPointer  # for each: an address, or the bits of a plain number
    side_input: Pixels  # the strides of the operands that have the output's shape


class Groups(NamedTuple):
    """How many independent products there are, and the strides from one to the next."""

    number: int
    a: int
    out: int
    channel: int


class Pairing(NamedTuple):
    """What a product needs to pair its terms: see cpu.pairing."""

    factors: RealPointer
    group: int  # the stride of the factors
    chunks: (
        WordPointer  # CHUNK_WORDS each: its offset in a and in the factors, its terms, and a third
    )
    passes: WordPointer  # the chunk that each starts with
    packed: RealPointer
    pitch: int  # of packed pixels
    least_spreads: WordPointer  # see cpu.pairing.Pairs


# A tile of paired terms, the terms in a chunk, and the rows of a panel that follow each pass.
PAIRED_ROWS, PAIRED_WIDTH, CHUNK, TRAILER = 8, 32, 48, 2
CHUNK_WORDS, PACKED_HEAD = 4, 4 * PAIRED_ROWS
LIFT = 2.0**32  # multiplies a pixel as it is packed, so that nothing underflows before it is scaled


class Gemm(NamedTuple):
    """Blocks of pixels times chunks of packed panels. Pieces count (block, group, chunk)."""

    a: Pixels
    offsets: (
        WordPointer  # of each step of the sum, from the pixel: this is what makes it a convolution
    )
    passes: int
    starts: WordPointer  # the step that each pass starts with
    b: RealPointer
    panel_size: int
    out: Destination
    groups: Groups
    pixels: Partition
    panels: Partition
    own_block: int  # whether a and out hold just this block, as in a thread's scratch memory
    places: WordPointer
    partial: RealPointer
    pairing: Pairing


PLACES = 3  # words for each pixel: its offset in a, in the output, and in the full operands


class Depthwise(NamedTuple):
    """One window for each band. Pieces count (some bands, some rows of the output)."""

    x: Padded
    weights: RealPointer
    window_height: int
    row_stride: int
    row_dilation: int
    out: Destination
    channels: Partition
    lines: Partition
    elements: WordPointer  # room for the addresses of the pixels that a tile reads
    totals: RealPointer  # (rows, bands) for the sum of each row of the output, or 0


DEPTHWISE_PIXELS = 7  # pixels in a depthwise tile; it divides the usual widths, from 7 to 112


# F(4x4) evaluates at these and their negatives. They make half the rounding error that 1 and 2 do.
POINTS = 11 / 16, 23 / 16


class Tiles(NamedTuple):
    """Winograd's tiles, transformed: a matrix of tiles by bands for each cell of a tile."""

    data: RealPointer
    element: int
    pitch: int
    down: int
    across: int
    share: Partition
    own_block: int
    verdicts: IndexPointer  # one for each tile


# A tile's results stand; or any flat or sparse windows in it need the direct sum; or all do.
ACCURATE, SUSPECT, INACCURATE = range(3)


class ToTiles(NamedTuple):
    x: Padded
    channels: int
    tiles: Tiles


class FromTiles(NamedTuple):
    tiles: Tiles
    out: Destination


class Fallback(NamedTuple):
    """Takes the direct sum where tiles' verdicts ask for it. A piece is some of the tiles.

    The product's first operand is the weights as they lie, and its panel has a window in each lane.
    """

    x: Padded
    channels: int
    size: int  # of a tile
    tiles: Tiles
    out: Destination
    gemm: int  # the kernel's address
    gemm_arguments: WordPointer  # and its arguments
    panel: RealPointer
    sums: RealPointer  # (output bands, lanes)
    windows: WordPointer  # for each lane, and one more: the addresses of a window's 9 pixels
    queue: (
        WordPointer  # for up to QUEUE pixels: the PLACES words, with a lane in place of the first
    )


FALLBACK_VECTORS, QUEUE = 2, 512


class WindowTable(NamedTuple):
    """The windows on one axis: see ops.windows.Runs."""

    length: int
    windows: int
    first: IndexPointer
    lowest: IndexPointer  # the least `first` in the vector that starts with this window
    sizes: IndexPointer
    step: int
    most: int  # cells in any window
    factors: RealPointer  # an average's divisors, or weights of shape (most, windows)


class PoolPixels(NamedTuple):
    """Pooling with the bands in a vector's lanes. A piece is some rows of the output."""

    x: Pixels
    y: Pixels
    channels: int
    rows: WindowTable
    columns: WindowTable
    lines: Partition


class PoolPlanes(NamedTuple):
    """Pooling with windows in a vector's lanes. Pieces count (block of planes, place).

    Each place is repeated, at these strides, through the planes of a block or down some rows.
    """

    x: RealPointer
    y: RealPointer
    planes: int
    block: int
    x_stride: int
    y_stride: int
    ahead: int  # how far the input is fetched before it is read
    pace: int  # and how much of it for each vector, or 0
    blank: RealPointer  # two vectors that change no result
    staging: RealPointer  # room for a strip of results on its way past the caches, or 0
    rows: WindowTable
    columns: WindowTable  # for as many rows as one vector can reach across
    places: WordPointer
    place_count: int
    share: Partition


class Place(NamedTuple):
    """A vector of windows: where it starts in a plane of x and of y, and in the axes' tables."""

    source: int
    target: int
    row: int
    column: int
    lowest: int  # the least `first` of its columns
    lanes: int
    span: int  # from `lowest` to the greatest `first`
    rows: int  # that it is repeated down


PLACE_WORDS = len(Place._fields)


class PickPlanes(NamedTuple):
    """Picking in small regular windows, which are visited as pooling visits them."""

    pool: PoolPlanes
    draws: RealPointer
    positions: IndexPointer


class PickElements(NamedTuple):
    x: RealPointer
    size: int
    draws: RealPointer
    y: RealPointer
    positions: IndexPointer
    rows: WindowTable
    columns: WindowTable
    tables: int  # planes take their `first` from this many tables in turn
    near: int
    lines: Partition


class MoveElements(NamedTuple):
    """Between whole planes and the values at chosen positions in them."""

    whole: RealPointer
    whole_size: int
    chosen: RealPointer
    positions: IndexPointer
    chosen_size: int
    planes: Partition


class Repeat(NamedTuple):
    """Runs a plan alone, on one slice of its arrays for each piece."""

    plan: WordPointer
    arrays: WordPointer  # for each: its address, and the bytes from one slice to the next
    memory: WordPointer
    ticks: WordPointer  # of the clock, when the first slice began and when each of its steps ended


# Threads meet in these arrays of words. What one thread writes and another polls has a cache
# line to itself.
LINE = 16

# A plan: this head, then for each step its pieces and up to CALLS of (kernel, arguments, repeats).
STEPS, THREADS, ARRAYS = range(3)
COUNTERS_START, THREADS_START, THREAD_BYTES, SCRATCH_START, ARENA_START, PLAN_HEAD = range(3, 9)
CALLS = 3
STEP_WORDS = 1 + 3 * CALLS

# A call's memory: this head, the counters, each thread's bases and scratch
# memory, and the arena. The plan's head says where each starts, in bytes.
PLAN, OBJECTS, COUNTERS, THREAD_MEMORY, STARTED, CALL_HEAD = range(6)
# A step has a line for each thread's claims, and one for the pieces finished and this clock tick.
ENDED = LINE // 2

# The team: the functions that it needs, its state, and then a line for each helper.
YIELD, LOCK, UNLOCK, RELEASE_GIL, ACQUIRE_GIL, MAKE_INTEGER = range(6)
BUSY, JOB, GENERATION, ACTIVE_WORKERS, WORKERS = LINE, 2 * LINE, 2 * LINE + 1, 3 * LINE, 4 * LINE
ASLEEP, SLEEP_LOCK = range(2)
