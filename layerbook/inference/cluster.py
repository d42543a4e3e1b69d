"""The Ray cluster that a job runs on: joining or starting it, and fitting workers into it."""

import logging
import os
import re
import socket
import tempfile
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import ray

from layerbook import devices
from layerbook.errors import DeviceError, LayerbookError
from layerbook.inference.config import RunConfig

_NATIVE_LOG = re.compile(rb"\[[\d :,-]+ [DIW] \d+ \d+\] ")


class Workers(NamedTuple):
    """How many workers to ask for, and what each one gets."""

    number: int
    device: str
    cpus: int
    gpus: int


def workers_for(
    config: RunConfig, machines: Sequence[Mapping[str, float]], batches: int
) -> Workers:
    """No more workers than there are batches, or than fit: Ray would wait for room for ever."""
    device = devices.parsed(config.device)
    sizes = [(int(machine.get("CPU", 0)), int(machine.get("GPU", 0))) for machine in machines]
    sizes = [(cpus, gpus) for cpus, gpus in sizes if cpus]
    if not sizes:
        raise LayerbookError("the Ray cluster has no CPUs for workers; start a node that has some")
    with_gpus = [(cpus, gpus) for cpus, gpus in sizes if gpus]
    if device.needs_cuda and not with_gpus:
        raise DeviceError(f"{device.name} is not available: the Ray cluster has no GPU")
    on_gpus = bool(with_gpus) and device.may_use_cuda
    if on_gpus:
        sizes = with_gpus

    def fitting(threads: int) -> int:
        return sum(min(cpus // threads, gpus if on_gpus else cpus) for cpus, gpus in sizes)

    largest = max(cpus for cpus, _ in sizes)
    threads = min(config.threads or 1, largest)
    number = min(config.workers or batches, batches, fitting(threads))
    if not config.threads:
        threads = max(n for n in range(1, largest + 1) if fitting(n) >= number)
    # Left to choose, a worker would take a GPU that Ray has not set aside for it.
    name = "cpu" if device.may_use_cuda and not on_gpus else device.name
    return Workers(number, name, threads, int(on_gpus))


def machines() -> list[Mapping[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


@contextmanager
def connected() -> Iterator[None]:
    """The caller's Ray if it is running, or else that at RAY_ADDRESS, or else one of our own."""
    with ExitStack() as stack:
        stack.enter_context(_quiet())
        if not ray.is_initialized():
            address = os.environ.get("RAY_ADDRESS") or "local"
            # Ray's C++ logs a harmless error for every pool of workers that Ray Data makes. And
            # statistics stay off for the whole job, since Ray Data gathers its own as it runs.
            level = os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")
            stack.enter_context(
                _environment(RAY_BACKEND_LOG_LEVEL=level, RAY_USAGE_STATS_ENABLED="0")
            )
            with _without_native_log():  # where Ray would announce that level
                stack.enter_context(started() if address == "local" else _joined(address))
        yield


@contextmanager
def started(**options: Any) -> Iterator[Any]:
    """A Ray that listens on loopback and contacts no other host. Options are for `ray.init`."""
    # Ray has no public setting for either. Off macOS and Windows it takes the address that leads
    # to the internet. And with the dashboard and statistics off it still starts the dashboard's
    # process, only for that to ask cloud metadata services where it is.
    with (
        _environment(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
        ray.init("local", include_dashboard=False, log_to_driver=False, **options) as context,
    ):
        yield context


def _joined(address: str) -> Any:
    """A context that leaves the cluster, and does not stop it."""
    if not re.fullmatch(r"auto|[^/]+:[0-9]{1,5}", address):  # ray:// is no use to Ray Data
        raise LayerbookError(
            f"RAY_ADDRESS must be auto or host:port, on a machine of the cluster; got {address}"
        )
    try:
        if address != "auto":  # Ray would retry an unreachable address for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        return ray.init(address, log_to_driver=False)
    except (OSError, OverflowError, RuntimeError, ValueError) as error:
        raise LayerbookError(f"cannot join Ray at RAY_ADDRESS, {address}: {error}") from None


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    """Unlike `patch.dict`, this never empties the environment under Ray's threads."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _quiet() -> Iterator[None]:
    """Ray's log still goes to its files, but not to the terminal."""

    def refuse(record: logging.LogRecord) -> bool:
        return False

    with ExitStack() as stack:
        # Whatever log_to_driver says, Ray prints notices, as of a dead worker, on standard output.
        stack.enter_context(patch("ray._private.worker.print_to_stdstream", _warn))
        for name in "ray", "ray.data":
            for handler in logging.getLogger(name).handlers:
                if isinstance(handler, logging.StreamHandler):
                    handler.addFilter(refuse)
                    stack.callback(handler.removeFilter, refuse)
        yield


@contextmanager
def _without_native_log() -> Iterator[None]:
    """Holds back standard error, and then passes on the lines that are not from Ray's C++."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if not _NATIVE_LOG.match(line))


def _warn(notice: Mapping[str, Any], ignore_prefix: bool) -> None:
    for text in notice["lines"]:
        if "`ray.kill`" not in text:  # which is how a job that ends early stops its workers
            logging.getLogger("layerbook").warning("Ray: %s", textwrap.shorten(text, 200))
