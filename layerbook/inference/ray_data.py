"""The Ray executor: each worker runs the local executor on a few whole batches at a time."""

import atexit
import os
import pickle
import socket
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import filterfalse
from math import prod
from typing import Any, NamedTuple

import numpy as np
import ray.data
from ray.exceptions import RayError

from layerbook.errors import LayerbookError
from layerbook.inference import cluster, threads
from layerbook.inference.config import RunConfig
from layerbook.inference.files import Input
from layerbook.inference.predictor import Predictor
from layerbook.inference.rows import Batch
from layerbook.inference.samples import chunks

_TASK_BATCHES = 8  # at most: enough for decoding to overlap, and few enough that rows keep coming
_TASK_BYTES = 2**24  # of results, unless one batch has more
_ROUND_BYTES = 2**27  # of tasks that are made beforehand
_PICTURE_BYTES = 2**21
_TASKS_AHEAD = 4  # for each worker, whose results may wait to be written


class Done(NamedTuple):
    """What a worker sends back for a task."""

    batches: list[Batch]
    absent: list[str]
    """The paths that it could not find."""
    host: str


def execute(
    predictor: Predictor, inputs: Iterable[Input], config: RunConfig, count: int
) -> Generator[Batch, None, None]:
    """The rows of `count` inputs, in order, and in the batches that a local run would make."""
    with ExitStack() as stack:
        stack.enter_context(cluster.connected())
        atexit.register(stack.close)  # an abandoned job is collected too late for Ray to stop
        stack.callback(atexit.unregister, stack.close)
        batches = -(-count // predictor.window)
        workers = cluster.workers_for(config, cluster.machines(), batches)
        try:
            own = config.replace(device=workers.device, threads=workers.cpus)
            shipped, batch_bytes = ray.put((predictor, own)), _batch_bytes(predictor, config)
            share = batches // (workers.number * _TASKS_AHEAD)
            per_task = max(min(_TASK_BATCHES, _TASK_BYTES // max(batch_bytes, 1), share), 1)
            for tasks in _rounds(inputs, per_task * predictor.window):
                results = iter(_results(tasks, shipped, batch_bytes, workers))
                stack.callback(results.close)
                for result in results:
                    yield from _checked(pickle.loads(result["data"][0]))
        except RayError as error:
            raise LayerbookError(f"Ray could not finish the job: {error}") from error


def _batch_bytes(predictor: Predictor, config: RunConfig) -> int:
    """About how much the rows of one batch hold."""
    layout = predictor.layout
    if config.draw or "output" in layout.fields:
        return predictor.window * _PICTURE_BYTES
    values = sum(prod(shape) for _, shape in layout.parts) or prod(layout.shape)
    return predictor.window * values * layout.dtype.itemsize


def _rounds(inputs: Iterable[Input], per_task: int) -> Iterator[list[dict[str, bytes]]]:
    """Ray needs a dataset's tasks beforehand, so those of a large table make several datasets."""
    tasks, size = [], 0
    for task in chunks(inputs, per_task):
        # A task is one opaque cell, so Ray can neither split a batch nor convert a value.
        # Compressed, a path takes a few bytes.
        tasks.append({"data": (data := zlib.compress(pickle.dumps(task), 1))})
        if (size := size + len(data)) >= _ROUND_BYTES:
            yield tasks
            tasks, size = [], 0
    if tasks:
        yield tasks


def _results(
    tasks: list[dict[str, bytes]], shipped: Any, batch_bytes: int, workers: cluster.Workers
) -> Any:
    dataset = ray.data.from_items(tasks, override_num_blocks=len(tasks))

    context = dataset.context  # the dataset's own copy
    context.enable_progress_bars = False
    context.max_errored_blocks = 0
    context.execution_options.preserve_order = True
    context.execution_options.resource_limits = context.execution_options.resource_limits.copy(
        object_store_memory=workers.number * _TASKS_AHEAD * max(_TASK_BYTES, batch_bytes)
    )
    # Ray restarts a worker that dies and gives its tasks out again, each of which counts once.
    return dataset.map_batches(
        Worker,
        fn_constructor_args=[shipped],
        batch_size=1,
        compute=ray.data.ActorPoolStrategy(size=workers.number),
        num_cpus=workers.cpus,
        num_gpus=workers.gpus,
    ).iter_batches(batch_size=1)


def _checked(outcome: Done | LayerbookError) -> list[Batch]:
    """A file that only the worker lacks is a fault of the cluster's, and must not become a row."""
    if isinstance(outcome, LayerbookError):
        raise outcome
    if unseen := next(filter(os.path.exists, outcome.absent), None):
        raise LayerbookError(
            f"the Ray worker on {outcome.host} cannot see {unseen}; "
            "every machine needs the inputs at the same path, as on a shared drive"
        )
    return outcome.batches


class Worker:
    def __init__(self, shipped: Any) -> None:
        self._shipped = shipped

    @cached_property
    def job(self) -> tuple[Predictor, RunConfig]:
        """Fetched by the first task, which can report a failure as the constructor cannot."""
        try:
            predictor, config = ray.get(self._shipped)
        except RayError as error:
            reason = str(error).strip().rpartition("\n")[2]
            raise LayerbookError(f"a Ray worker cannot load the model: {reason}") from None
        return predictor.compiled_on(config.device, config), config

    def __call__(self, task: dict[str, Any]) -> dict[str, Any]:
        inputs: Sequence[Input] = pickle.loads(zlib.decompress(task["data"][0]))
        outcome: Done | LayerbookError
        try:
            outcome = self._run(inputs)
        except LayerbookError as error:  # raised here, it would arrive wrapped in a traceback
            outcome = error
        return {"data": np.array([pickle.dumps(outcome)], object)}

    def _run(self, inputs: Sequence[Input]) -> Done:
        predictor, config = self.job
        batches = list(threads.execute(predictor, inputs, config))
        rows = (row for batch in batches for row in batch.rows)
        # What has been read already came with the task, so its file need not be here.
        failed = (
            x.path
            for x, row in zip(inputs, rows)
            if row.error and not x.problem and x.content is None
        )
        return Done(batches, list(filterfalse(os.path.exists, failed)), socket.gethostname())
