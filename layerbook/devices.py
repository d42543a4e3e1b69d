"""From a device's name to its engines."""

import logging
import os
import re
from functools import cache
from typing import NamedTuple

from layerbook.engines import Engine
from layerbook.engines.reference import ReferenceEngine
from layerbook.errors import DeviceError, LayerbookError, suggestion

NAMES = ("auto", "cpu", "cuda", "opencl", "reference")


class Device(NamedTuple):
    """What a device's name asks for, which is known without starting its engine."""

    name: str
    kind: str  # one of NAMES
    number: int | None = None

    @property
    def needs_cuda(self) -> bool:
        return self.kind == "cuda"

    @property
    def may_use_cuda(self) -> bool:
        return self.kind in ("auto", "cuda")

    @property
    def may_use_gpu(self) -> bool:
        return self.may_use_cuda or self.kind == "opencl"


def engines(device: str | None, threads: int | None) -> list[Engine]:
    """The engines to try, in order. A named device has one, or raises with the reason."""
    if threads is not None and (type(threads) is not int or not 1 <= threads <= 1024):
        raise LayerbookError(f"threads must be a whole number from 1 to 1024, got {threads!r:.40}")
    found = parsed(device)
    if found.kind == "reference":
        return [ReferenceEngine()]
    if found.kind == "cpu":
        return [_cpu(threads)]
    if found.kind == "auto":
        return [*_cuda_if_it_works(), _cpu(threads)]
    return [_gpu(*found)]


def parsed(device: str | None) -> Device:
    name = chosen(device)
    if name in NAMES:
        return Device(name, name)
    if gpu := re.fullmatch("(cuda|opencl):([0-9]{1,9})", name):
        return Device(name, gpu[1], int(gpu[2]))
    source = "" if device else " in LAYERBOOK_DEVICE"
    near = "; did you mean cuda or opencl?" if name.startswith("gpu") else suggestion(name, NAMES)
    hint = near or f"; choose from {', '.join(NAMES)}, cuda:N and opencl:N"
    raise DeviceError(f"unknown device {name!r:.40}{source}{hint}")


def chosen(device: str | None) -> str:
    """The name that a `device` argument stands for."""
    return str(device or os.environ.get("LAYERBOOK_DEVICE") or "auto").strip().lower()


# Engines are imported on first use, so that reading and writing models stays quick.


def _cpu(threads: int | None) -> Engine:
    from layerbook.engines.cpu import CpuEngine

    return CpuEngine(threads)


def _gpu(name: str, kind: str, number: int | None) -> Engine:
    from layerbook.engines.gpu.probe import cuda_engine, opencl_engine

    try:
        return cuda_engine(number) if kind == "cuda" else opencl_engine(number)
    except DeviceError as error:
        raise DeviceError(f"{name} is not available: {error}") from None


def _cuda_if_it_works() -> list[Engine]:
    from layerbook.engines.gpu.driver import has_driver

    try:
        return [_gpu("cuda", "cuda", None)] if has_driver() else []
    except DeviceError as error:
        _say_once(f'{error}. Running on the CPU; device="cpu" chooses it without this message')
        return []


@cache
def _say_once(message: str) -> None:
    logging.getLogger("layerbook").warning(message)
