"""The ABI between the planner and the CPU kernels: one argument record for each kernel.

Every field is one 64-bit word. Lengths and strides count elements unless stated otherwise. A
pointer is stored as an offset, with the number of its base address in the top bits, so one table
serves every call wherever that call's arrays are.
"""

from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from layerbook.engines import buffers

WORD = np.dtype("int64")
BASE_SHIFT = 48
# Base addresses: 0, the call's arena, the thread's scratch memory, then each input and result.
ABSOLUTE, ARENA = buffers.ABSOLUTE, buffers.ARENA
SCRATCH, FIRST_ARRAY = 2, 3

# For these fields the planner passes a Buffer or a list of words, and the kernel sees a pointer.
RealPointer: TypeAlias = Annotated[Any, "real"]
IndexPointer: TypeAlias = Annotated[Any, "int32"]
WordPointer: TypeAlias = Annotated[Any, "int64"]


class Partition(NamedTuple):
    """Splits range(units) into near-equal work items, at multiples of `grain`."""

    units: int
    work_items: int
    grain: int = 1

    @property
    def largest(self) -> int:
        return -(-self.units // (self.grain * self.work_items)) * self.grain


class LoopNest(NamedTuple):
    """A loop nest that calls the kernel at address `body` on each 2-D tile of some arrays.

    `lengths` has the trip counts of the `axes` loops. The last two step through chunks of rows and
    chunks of columns.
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


# The frame that a loop body reads. Its head holds a reduction's direction and divisor. Each
# operand, the output first, then has an address, a row stride and a column stride; a scalar has its
# bits in place of the column stride.
FRAME_HEAD, OPERAND = 2, 3


class Pixels(NamedTuple):
    """A channels-last batch of images, with the strides to the next image, row and column."""

    data: RealPointer
    height: int
    width: int
    image: int
    row: int
    column: int


class Padded(NamedTuple):
    """Images with implicit padding: a read outside the image is redirected to `zeros`."""

    pixels: Pixels
    top: int
    left: int
    zeros: RealPointer


class Destination(NamedTuple):
    """Where a kernel stores its results, and the operands of its epilogue."""

    pixels: Pixels
    channels: int
    operands: WordPointer  # each an address, or the bits of a scalar
    side_input: Pixels  # the strides of the operands that have the output's shape


class Groups(NamedTuple):
    """A batch of independent GEMMs: their number, and the strides from one to the next."""

    number: int
    a: int
    out: int
    channel: int


class Packing(NamedTuple):
    """For a GEMM that scales its inputs as it packs them: see `cpu.pairing` and `cpu.integers`."""

    factors: RealPointer
    group: int  # the stride of `factors` from one group to the next
    # CHUNK_WORDS per chunk: its offset in a, its offset in `factors` and its term count; then for
    # pairs a third of that count rounded up, and for integers its place among the packed terms.
    chunks: WordPointer
    passes: WordPointer  # the first chunk of each pass
    packed: RealPointer
    pitch: int  # the size of one packed pixel
    least_spreads: WordPointer  # see `Pairs` and `Integers`
    spare: RealPointer  # a tile of sums, for the pixels that integers cannot hold


# The paired GEMM's register tile (rows, columns), and the terms in a chunk.
PAIRED_ROWS, PAIRED_WIDTH, CHUNK = 8, 32, 48
CHUNK_WORDS, PACKED_HEAD = 4, 4 * PAIRED_ROWS
LIFT = 2.0**32  # scales inputs up during packing, so that none underflows before normalising
# The 2-norms of int16 operands. With what rounding adds to them, their product is below 2 ** 31.
INPUT_NORM, WEIGHT_NORM = 32_700, 65_000
# Paired int16 adds an input to a weight, so their largest values together must fit in 16 bits.
MOST_PAIRED_INPUT, MOST_PAIRED_WEIGHT = 20_400, 12_300
# The terms in a pass, by their bits. Of more, int16 would keep fewer bits than float16 does.
MOST_TERMS = {16: 768, 8: 1024}
PAIRED_SLACK = 32  # words of zeros after a packed pixel, into which the sum of its pairs may read
# Fixed, since a register for each row's address makes the paired kernel a sixth slower.
PAIRED_PITCH = MOST_TERMS[16] // 2 + PAIRED_SLACK | 16
SPREAD_UNIT = 16


class Gemm(NamedTuple):
    """C = A B, where A's rows are pixels and B is packed in column panels.

    A work item is one (block of pixels, group, chunk of panels).
    """

    a: Pixels
    # Where each term of the reduction (K) axis is, relative to the pixel; this indirection lets
    # the GEMM run convolutions without im2col. Integers are packed in order, and need none.
    offsets: WordPointer
    passes: int
    starts: WordPointer  # where each pass (a cache block of the K axis) starts in `offsets`
    b: RealPointer
    panel_size: int
    out: Destination
    groups: Groups
    pixels: Partition
    panels: Partition
    own_block: int  # whether a and out hold only this block, as in a thread's scratch memory
    places: WordPointer
    partial: RealPointer
    packing: Packing


PLACES = 3  # words per pixel: its offsets in a, in the output, and in full-size operands


class Depthwise(NamedTuple):
    """Depthwise convolution. A work item is a range of channels by a range of output rows."""

    x: Padded
    weights: RealPointer
    window_height: int
    row_stride: int
    row_dilation: int
    out: Destination
    channels: Partition
    lines: Partition
    elements: WordPointer  # scratch for the addresses of the input pixels that a tile reads
    totals: RealPointer  # receives each output row's sum, as (rows, channels); or null


DEPTHWISE_PIXELS = 7  # pixels in a depthwise tile; it divides the usual widths, from 7 to 112


# Winograd F(4x4) interpolates at these points and their negatives, which gives half the rounding
# error of the usual 1 and 2.
POINTS = 11 / 16, 23 / 16


class Tiles(NamedTuple):
    """Winograd-domain data: one (tiles, channels) matrix for each position in a tile."""

    data: RealPointer
    element: int
    pitch: int
    down: int
    across: int
    share: Partition
    own_block: int
    verdicts: IndexPointer  # one for each tile


# A tile's verdict: keep its results; recompute its flat or sparse windows by direct convolution; or
# recompute all of it.
ACCURATE, SUSPECT, INACCURATE = range(3)


class ToTiles(NamedTuple):
    x: Padded
    channels: int
    tiles: Tiles


class FromTiles(NamedTuple):
    tiles: Tiles
    out: Destination


class Fallback(NamedTuple):
    """Recomputes by direct convolution the pixels that Winograd's verdicts reject.

    A work item is a range of tiles. The GEMM's A is the unpacked weights, and each column (lane) of
    its B panel is one input window.
    """

    x: Padded
    channels: int
    size: int  # the side of an output tile
    tiles: Tiles
    out: Destination
    gemm: int  # the GEMM kernel's address
    gemm_arguments: WordPointer  # that kernel's argument record
    panel: RealPointer
    sums: RealPointer  # (output channels, lanes)
    windows: WordPointer  # for each lane, and one more: the addresses of a window's 9 pixels
    queue: WordPointer  # up to QUEUE pixels, PLACES words each; the first word is the pixel's lane


FALLBACK_VECTORS, QUEUE = 2, 512


class WindowTable(NamedTuple):
    """The pooling windows along one axis, as tables: see `ops.windows.Runs`."""

    length: int
    windows: int
    first: IndexPointer
    lowest: IndexPointer  # the smallest `first` among the windows in the same SIMD vector
    sizes: IndexPointer
    step: int
    most: int  # the size of the largest window
    factors: RealPointer  # an average's divisors, or weights of shape (most, windows)


class PoolPixels(NamedTuple):
    """Channels-last pooling, vectorised over channels. A work item is a range of output rows."""

    x: Pixels
    y: Pixels
    channels: int
    rows: WindowTable
    columns: WindowTable
    lines: Partition


class ArgPoolPixels(NamedTuple):
    pool: PoolPixels
    positions: IndexPointer  # laid out as the pooled values are


class PoolPlanes(NamedTuple):
    """Channels-first pooling, vectorised over neighbouring windows.

    A plane is one channel of one sample. A work item is one `Place` in a block of planes. The place
    is repeated at `x_stride` and `y_stride`, either through those planes or down rows.
    """

    x: RealPointer
    y: RealPointer
    planes: int
    block: int
    x_stride: int
    y_stride: int
    ahead: int  # prefetch distance, in elements
    pace: int  # elements to prefetch per output vector, or 0 for no prefetching
    blank: RealPointer  # two vectors of the reduction's identity, read for missing rows
    # Scratch for a strip of results that is then stored non-temporally; or null.
    staging: RealPointer
    rows: WindowTable
    columns: WindowTable  # repeated for as many output rows as one vector can span
    places: WordPointer
    place_count: int
    share: Partition


class Place(NamedTuple):
    """One SIMD vector of windows: its offsets in a plane of x and of y, and in the tables."""

    source: int
    target: int
    row: int
    column: int
    lowest: int  # the leftmost input column that it reads
    lanes: int
    span: int  # the distance from `lowest` to the start of its last window
    rows: int  # how many output rows it is repeated for


PLACE_WORDS = len(Place._fields)


class ArgPoolPlanes(NamedTuple):
    """Argmax or stochastic pooling of small regular windows, in the order of `PoolPlanes`."""

    pool: PoolPlanes
    draws: RealPointer
    positions: IndexPointer


class ArgPoolRows(NamedTuple):
    x: RealPointer
    size: int
    draws: RealPointer
    y: RealPointer
    positions: IndexPointer
    rows: WindowTable
    columns: WindowTable
    tables: int  # the number of `first` tables; plane i uses table i % tables
    near: int
    lines: Partition


class MoveOffsets(NamedTuple):
    table: int
    selection: int
    indices: int


class Move(NamedTuple):
    """A gather or a scatter, as rows of the selection: see `planning.IndexedTable`.

    A work item is a range of units. Each unit has `rows` rows; a scatter's also owns the next
    `cleared` elements of the table, which it first sets to 0.
    """

    table: RealPointer
    selection: RealPointer
    indices: IndexPointer  # or int64, if the kernel is built for that
    length: int
    stride: int
    units: Partition
    rows: int
    cleared: int
    depth: int  # loops over the rows
    loops: WordPointer  # innermost first: each one's trip count, then its MoveOffsets
    columns: int
    column: MoveOffsets


class Sort(NamedTuple):
    """The positions of the first `kept` values of each row, in order."""

    x: RealPointer
    positions: WordPointer
    rows: Partition
    length: int
    kept: int
    capacity: int  # entries that each of the two scratch buffers holds
    entries: WordPointer
    spare: WordPointer


SLICED_AXES = 3


class Repeat(NamedTuple):
    """Runs a single-threaded inner plan on one slice of some arrays per work item."""

    plan: WordPointer
    counts: WordPointer  # of the slices along each of SLICED_AXES axes
    arrays: WordPointer  # for each: its address, and the bytes to the next slice along each axis
    memory: WordPointer
    # Timestamps: the start of the first slice, then the end of each of its steps.
    ticks: WordPointer


class Scan(NamedTuple):
    """Loops that each run an inner plan `steps` times: one for each of the `parts` of each group.

    A loop has one work item for each of the inner plan's threads, which make its team.
    """

    plan: WordPointer
    steps: int
    parts: int
    arrays: WordPointer  # for each: its address, and the bytes to the next group, part and step
    memory: WordPointer  # the inner plan's working memory, `memory_bytes` for each loop
    memory_bytes: int
    # Zeros, `counter_words` for each loop. Each inner step has a LINE that counts its finished work
    # items, and then one for each work item, with the number of times that it has been claimed.
    counters: WordPointer
    counter_words: int
    pool: WordPointer


# The rest are word offsets into the arrays that threads share. A word that one thread writes and
# another polls gets LINE words to itself, to avoid false sharing.
LINE = 16

# A plan table: this header, then for each step its work item count and up to CALLS triples of
# (kernel, arguments, repeats).
STEPS, THREADS, ARRAYS = range(3)
COUNTERS_START, THREADS_START, THREAD_BYTES, SCRATCH_START, ARENA_START, PLAN_HEAD = range(3, 9)
CALLS = 3
STEP_WORDS = 1 + 3 * CALLS

# A call's working memory: this header, the work counters, each thread's base addresses and scratch
# memory, and the arena. The plan's header gives each part's offset in bytes.
PLAN, OBJECTS, COUNTERS, THREAD_MEMORY, STARTED, CALL_HEAD = range(6)
# Each step has one LINE per thread, counting the work items claimed from that thread's share, and
# one LINE counting those finished. The step's end time is at this offset in that last one.
ENDED = LINE // 2

# The thread pool: addresses of C functions that it calls, its state, then one LINE per worker.
YIELD, LOCK, UNLOCK, RELEASE_GIL, ACQUIRE_GIL, MAKE_INTEGER = range(6)
BUSY, JOB, GENERATION, ACTIVE_WORKERS, WORKERS = LINE, 2 * LINE, 2 * LINE + 1, 3 * LINE, 4 * LINE
JOBS_DONE = GENERATION + 1
ASLEEP, SLEEP_LOCK = range(2)
