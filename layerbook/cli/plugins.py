"""Users' own layers: the modules that `--import` names, and installed packages' entry points.

What is imported is decided before any model is opened, so a file has no say in it.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

from layerbook.errors import LayerbookError

GROUP = "layerbook.layers"


def import_named(names: list[str] | None) -> None:
    """Each is a module, which may also be in the current folder, or the path of a .py file."""
    for name in names or ():
        file = Path(name).expanduser() if name.endswith(".py") else None
        if file and not file.is_file():
            raise LayerbookError(f"--import {name}: there is no such file")
        # Last on the path, so that nothing in the folder takes the place of a module that we use.
        folder = os.path.abspath(file.parent if file else ".")
        if folder not in sys.path:
            sys.path.append(folder)
        module = _loaded(f"--import {name}", partial(import_module, file.stem if file else name))
        if file and not file.samefile(getattr(module, "__file__", None) or folder):
            raise LayerbookError(f"--import {name}: another module is named {file.stem}; rename it")


def import_installed(report: Callable[[str], None]) -> None:
    """A package that is broken must not stop the commands that do not need it."""
    from importlib.metadata import entry_points

    for point in entry_points(group=GROUP):
        try:
            _loaded(f"the entry point {point.name} ({point.value})", point.load)
        except LayerbookError as error:
            report(f"warning: {error}")


def _loaded(what: str, load: Callable[[], object]) -> object:
    try:
        return load()
    except Exception as error:  # it is the user's code, which may raise anything
        raise LayerbookError(f"{what}: {type(error).__name__}: {error}") from None
