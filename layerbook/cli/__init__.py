"""The `layerbook` command. Each module here adds its commands to `app`."""

import re
import sys

from layerbook.cli import (
    bench,
    check,
    compile,
    convert,
    devices,
    diff,
    eval,
    init,
    quantize,
    run,
    schema,
    show,
    train,
    zoo,
)
from layerbook.cli.app import command_line, report
from layerbook.errors import LayerbookError

__all__ = [
    "bench",
    "check",
    "compile",
    "convert",
    "devices",
    "diff",
    "eval",
    "init",
    "main",
    "quantize",
    "run",
    "schema",
    "show",
    "train",
    "zoo",
]


def main() -> None:
    """Exit status: 0 all done, 1 some inputs failed, 2 nothing could be done."""
    try:
        command_line()(prog_name="layerbook")
    except (LayerbookError, OSError) as error:
        report(f"error: {error}")
        if re.search(r"unknown layer class (?!.*here that is)", str(error)):
            report("For a layer of your own, name the module that registers it: --import MODULE")
        sys.exit(2)
