"""From a device's name to its engines."""

import logging
import os
import re
from functools import cache
from typing import NamedTuple

import numpy as np

from layerbook.engines import Engine
from layerbook.engines.reference import ReferenceEngine
from layerbook.errors import DeviceError, LayerbookError, suggestion

NAMES = ("auto", "cpu", "cuda", "opencl", "reference")
CUDNN_CHOICES = ("timed", "always", "never")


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


def engines(
    device: str | None, threads: int | None, cudnn: str | None = None, tf32: bool | None = None
) -> list[Engine]:
    """The engines to try, in order. A named device has one, or raises with the reason."""
    if cudnn is not None and str(cudnn).lower() not in CUDNN_CHOICES:
        raise LayerbookError(f'cudnn must be "timed", "always" or "never", got {cudnn!r:.40}')
    if tf32 is not None and not isinstance(tf32, bool | np.bool):
        raise LayerbookError(f"tf32 must be True or False, got {tf32!r:.40}")
    if threads is not None and (type(threads) is not int or not 1 <= threads <= 1024):
        raise LayerbookError(f"threads must be a whole number from 1 to 1024, got {threads!r:.40}")
    found = parsed(device)
    if found.kind == "reference":
        return [ReferenceEngine()]
    if found.kind == "cpu":
        return [_cpu(threads)]
    if found.kind == "auto":
        return [*_cuda_if_it_works(cudnn, tf32), _cpu(threads)]
    return [_gpu(found, cudnn, tf32)]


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


def _gpu(device: Device, cudnn: str | None, tf32: bool | None) -> Engine:
    from layerbook.engines.gpu.probe import cuda_engine, opencl_engine

    try:
        if device.kind == "opencl":
            return opencl_engine(device.number)
        choice = cudnn or _from_environment("LAYERBOOK_CUDNN", *CUDNN_CHOICES)
        tf32 = _from_environment("LAYERBOOK_TF32", "0", "1") == "1" if tf32 is None else bool(tf32)
        engine = cuda_engine(device.number, choice.lower(), tf32)
    except DeviceError as error:
        raise DeviceError(f"{device.name} is not available: {error}") from None
    if engine.note:
        _say_once(f'{engine.note}. cudnn="never" takes our own kernels without this message')
    return engine


def _from_environment(variable: str, *choices: str) -> str:
    """A setting that must be one of these. The first is the default."""
    text = os.environ.get(variable, "").strip().lower() or choices[0]
    if text not in choices:
        allowed = f"{', '.join(choices[:-1])} or {choices[-1]}"
        raise DeviceError(f"{variable} must be {allowed}, got {text!r:.40}")
    return text


def _cuda_if_it_works(cudnn: str | None, tf32: bool | None) -> list[Engine]:
    from layerbook.engines.gpu.driver import has_driver

    try:
        return [_gpu(Device("cuda", "cuda"), cudnn, tf32)] if has_driver() else []
    except DeviceError as error:
        _say_once(f'{error}. Running on the CPU; device="cpu" chooses it without this message')
        return []


@cache
def _say_once(message: str) -> None:
    logging.getLogger("layerbook").warning(message)
