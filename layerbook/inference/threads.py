"""The local executor: threads decode the next batches while the model runs this one."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

from layerbook.engines.cores import cores, within_quota
from layerbook.inference import pictures
from layerbook.inference.config import RunConfig
from layerbook.inference.files import Input
from layerbook.inference.predictor import Predictor
from layerbook.inference.rows import Batch
from layerbook.inference.samples import Sample, chunks

_MOST_DECODERS = 8  # each may hold a whole photo, so this bounds memory


def execute(
    predictor: Predictor, inputs: Iterable[Input], config: RunConfig
) -> Generator[Batch, None, None]:
    """The inputs' rows, in order, a batch at a time."""
    decoders = min(config.threads or within_quota(cores()), _MOST_DECODERS)
    pool = ThreadPoolExecutor(decoders, "layerbook-decode")

    def samples() -> Iterator[Sample]:
        shares = chunks(inputs, -(-predictor.window // decoders))
        tasks = (pool.submit(predictor.intake.load, share) for share in shares)
        pending = deque(islice(tasks, 2 * decoders))
        while pending:
            yield from pending.popleft().result()
            pending.extend(islice(tasks, 1))

    try:
        for batch in chunks(samples(), predictor.window):
            rows, paths = predictor.rows(batch), [sample.path for sample in batch]
            if config.draw or "output" in predictor.layout.fields:
                encoded = partial(pictures.with_file_content, config, predictor.intake.steps)
                rows = list(pool.map(encoded, rows, paths))
            ran = any(row.error is None for row in rows)
            device = predictor.compiled.device if ran else None
            yield Batch(rows, device, paths, [s.checksum for s in batch])
    finally:
        pool.shutdown(cancel_futures=True)
