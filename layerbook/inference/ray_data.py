"""The Ray executor: each worker runs the local executor on a few whole batches at a time."""

import atexit
import os
import pickle
import socket
import zlib
from collections.abc import Generator, Iterable, Sequence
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
from layerbook.inference.files import Input
from layerbook.inference.predictor import Predictor
from layerbook.inference.rows import Batch

_TASK_BATCHES = 8  # at most: enough for decoding to overlap, and few enough that rows keep coming
_TASK_BYTES = 2**24  # of results, unless one batch has more
_TASKS_AHEAD = 4  # for each worker, whose results may wait to be written


class Done(NamedTuple):
    """What a worker sends back for a task."""

    batches: list[Batch]
    absent: list[str]
    """The paths that it could not find."""
    host: str


def execute(
    predictor: Predictor, inputs: Iterable[Input], count: int
) -> Generator[Batch, None, None]:
    """The rows of `count` inputs, in order, and in the batches that a local run would make."""
    with ExitStack() as stack:
        stack.enter_context(cluster.connected())
        atexit.register(stack.close)  # an abandoned job is collected too late for Ray to stop
        stack.callback(atexit.unregister, stack.close)
        batches = -(-count // predictor.batch_size)
        workers = cluster.workers_for(predictor.config, cluster.machines(), batches)
        try:
            results = iter(_results(predictor, inputs, batches, workers))
            stack.callback(results.close)
            for result in results:
                yield from _checked(pickle.loads(result["data"][0]))
        except RayError as error:
            raise LayerbookError(f"Ray could not finish the job: {error}") from error


def _results(
    predictor: Predictor, inputs: Iterable[Input], batches: int, workers: cluster.Workers
) -> Any:
    layout, size = predictor.layout, predictor.batch_size
    batch_bytes = size * prod(layout.shape) * layout.dtype.itemsize
    share = batches // (workers.number * _TASKS_AHEAD)
    per_task = max(min(_TASK_BATCHES, _TASK_BYTES // max(batch_bytes, 1), share), 1)
    # A task is one opaque cell, so Ray can neither split a batch nor convert a value. All tasks
    # are made beforehand, and compressed, their paths take a few bytes each.
    tasks = [
        {"data": zlib.compress(pickle.dumps(task))}
        for task in threads.chunks(inputs, per_task * size)
    ]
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
        fn_constructor_args=[ray.put(predictor.for_worker(workers.device, workers.cpus))],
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
    def predictor(self) -> Predictor:
        """Fetched by the first task, which can report a failure as the constructor cannot."""
        try:
            predictor: Predictor = ray.get(self._shipped)
        except RayError as error:
            reason = str(error).strip().rpartition("\n")[2]
            raise LayerbookError(f"a Ray worker cannot load the model: {reason}") from None
        predictor.load_model()
        return predictor

    def __call__(self, task: dict[str, Any]) -> dict[str, Any]:
        inputs: Sequence[Input] = pickle.loads(zlib.decompress(task["data"][0]))
        outcome: Done | LayerbookError
        try:
            outcome = self._run(inputs)
        except LayerbookError as error:  # raised here, it would arrive wrapped in a traceback
            outcome = error
        return {"data": np.array([pickle.dumps(outcome)], object)}

    def _run(self, inputs: Sequence[Input]) -> Done:
        batches = list(threads.execute(self.predictor, inputs))
        failed = (
            path for batch in batches for path, row in zip(batch.paths, batch.rows) if row.error
        )
        return Done(batches, list(filterfalse(os.path.exists, failed)), socket.gethostname())
