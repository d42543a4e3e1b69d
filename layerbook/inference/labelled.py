"""Inputs whose classes are known: a folder with a subfolder for each class."""

import os
from collections.abc import Iterable
from pathlib import Path, PurePath

from layerbook.errors import LayerbookError, listing
from layerbook.inference import files, images
from layerbook.inference.files import Input


def class_folders(folder: str | os.PathLike[str]) -> dict[str, list[Input]]:
    """The images under each subfolder, by its name, in sorted order."""
    root = os.path.expanduser(folder)
    if not os.path.isdir(root):
        raise LayerbookError(f"{folder}: there is no such folder")
    found, _ = files.chosen(files.search([root], Path()), [("images", images.SUFFIXES)])
    classes: dict[str, list[Input]] = {}
    for file, name in zip(found, class_names(found, root)):
        classes.setdefault(name, []).append(file)
    return dict(sorted(classes.items()))


def class_names(found: Iterable[Input], root: str) -> list[str]:
    """For each file, the name of the subfolder of `root` that it is under."""
    places = [(file, PurePath(os.path.relpath(file.path, root)).parts) for file in found]
    if loose := [file.name for file, parts in places if not (parts[1:] or file.problem)]:
        raise LayerbookError(
            f"{root} needs a subfolder for each class, but these are in none: {listing(loose, 3)}"
        )
    return [files.shown(parts[0]) for _, parts in places]
