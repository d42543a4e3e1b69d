"""From a device's name to its engines."""

import os

from layerbook.engines import Engine
from layerbook.engines.reference import ReferenceEngine
from layerbook.errors import DeviceError, LayerbookError, suggestion

NAMES = ("auto", "cpu", "cuda", "reference")


def engines(device: str | None, threads: int | None) -> list[Engine]:
    """The engines to try, in order. A named device has one, or raises with the reason."""
    if threads is not None and (type(threads) is not int or not 1 <= threads <= 1024):
        raise LayerbookError(f"threads must be a whole number from 1 to 1024, got {threads!r:.40}")
    name = str(device or os.environ.get("LAYERBOOK_DEVICE") or "auto").lower()
    if name == "reference":
        return [ReferenceEngine()]
    if name in ("auto", "cpu"):
        from layerbook.engines.cpu import CpuEngine

        return [CpuEngine(threads)]
    raise DeviceError(f"unknown device {name:.40}{suggestion(name, NAMES)}")
