"""The local executor: threads decode the next batches while the model runs this one."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from layerbook.engines.cores import cores, within_quota
from layerbook.inference.files import Input
from layerbook.inference.predictor import Predictor, Sample
from layerbook.inference.rows import Batch

Item = TypeVar("Item")
_MOST_DECODERS = 8  # each may hold a whole photo, so this bounds memory


def execute(predictor: Predictor, inputs: Iterable[Input]) -> Generator[Batch, None, None]:
    """The inputs' rows, in order, a batch at a time."""
    decoders = min(predictor.config.threads or within_quota(cores()), _MOST_DECODERS)
    pool = ThreadPoolExecutor(decoders, "layerbook-decode")

    def samples() -> Iterator[Sample]:
        shares = chunks(inputs, -(-predictor.batch_size // decoders))
        tasks = (pool.submit(predictor.load, share) for share in shares)
        pending = deque(islice(tasks, 2 * decoders))
        while pending:
            yield from pending.popleft().result()
            pending.extend(islice(tasks, 1))

    try:
        for batch in chunks(samples(), predictor.batch_size):
            rows = predictor.rows(batch)
            ran = any(row.error is None for row in rows)
            device = predictor.compiled.device if ran else None
            yield Batch(rows, device, [s.path for s in batch], [s.checksum for s in batch])
    finally:
        pool.shutdown(cancel_futures=True)


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    rest = iter(items)
    while chunk := list(islice(rest, size)):
        yield chunk
