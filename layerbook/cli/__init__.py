"""The `layerbook` command. Each module here adds its commands to `app`."""

import sys

from layerbook.cli import (
    bench,
    check,
    compile,
    convert,
    devices,
    diff,
    init,
    quantize,
    run,
    schema,
    show,
    zoo,
)
from layerbook.cli.app import app, report
from layerbook.errors import LayerbookError

__all__ = [
    "bench",
    "check",
    "compile",
    "convert",
    "devices",
    "diff",
    "init",
    "main",
    "quantize",
    "run",
    "schema",
    "show",
    "zoo",
]


def main() -> None:
    """Exit status: 0 all done, 1 some inputs failed, 2 nothing could be done."""
    try:
        app(prog_name="layerbook")
    except (LayerbookError, OSError) as error:
        report(f"error: {error}")
        sys.exit(2)
