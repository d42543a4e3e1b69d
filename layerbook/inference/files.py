"""From the paths, folders and globs that a user names to files, in a stable order."""

import glob
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple
from unicodedata import normalize

from layerbook.errors import LayerbookError, listing
from layerbook.inference.images import SUFFIXES


class Input(NamedTuple):
    """A file, or the sample at `position` in an array file."""

    name: str
    """As its row shows it: spelled the way the user did, whatever the working folder."""
    path: str
    position: int | None = None
    problem: str | None = None
    """Why it cannot be read, where that is known beforehand."""

    @property
    def is_array(self) -> bool:
        return self.path.lower().endswith(".npy")


def find(
    patterns: Sequence[str], folder: Path, outputs: Collection[Path] = ()
) -> tuple[list[Input], list[str]]:
    """The files that the patterns name in `folder`, and the names of those passed over.

    A file that is named outright always counts. A folder or a glob adds, sorted by name, the
    images and arrays in it that are not listed yet and are not among the job's own `outputs`.
    """
    files: list[Input] = []
    passed_over: dict[str, None] = {}
    written = {os.path.realpath(path) for path in outputs}
    listed: set[str] = set()
    problems = []
    for pattern in (_as_stored(pattern, folder) for pattern in patterns):
        if os.path.lexists(folder / pattern) and not os.path.isdir(folder / pattern):
            found = [_input(pattern, folder)]
            if os.path.realpath(found[0].path) in written:
                problems.append(f"{pattern} is both an input and the output")
        else:
            matches = sorted(_matches(pattern, folder), key=lambda file: file.name)
            found = [file for file in matches if _is_wanted(file) and not _is_among(file, written)]
            others = [file.name for file in matches if not _is_wanted(file)]
            if not found:
                problems.append(_nothing_in(pattern, folder, others))
            passed_over |= dict.fromkeys(others)
            found = [file for file in dict.fromkeys(found) if file.path not in listed]
        files += found
        listed.update(file.path for file in found)
    if problems:
        raise LayerbookError("\n".join(problems))
    return files, list(passed_over)


def _as_stored(pattern: str, folder: Path) -> str:
    """Accents have two spellings, and files from a Mac often have the one that nobody types."""
    typed = os.path.expanduser(pattern)
    spellings = typed, normalize("NFC", typed), normalize("NFD", typed)
    return next((name for name in spellings if os.path.lexists(folder / name)), typed)


def _input(name: str, folder: Path, problem: str | None = None) -> Input:
    text = os.fsencode(PurePath(name).as_posix()).decode(errors="backslashreplace")
    return Input(text, os.path.join(os.path.abspath(folder), PurePath(name)), None, problem)


def _matches(pattern: str, folder: Path) -> Iterator[Input]:
    if os.path.isdir(folder / pattern):
        yield from _walk(pattern, folder, frozenset())
        return
    stem, suffix = os.path.splitext(pattern)
    if suffix[1:].isalnum():  # cameras write .JPG
        suffix = "." + "".join(f"[{c.lower()}{c.upper()}]" for c in suffix[1:])
    for name in glob.iglob(stem + suffix, root_dir=folder, recursive=True):
        if os.path.isdir(folder / name):
            yield from _walk(name, folder, frozenset())
        else:
            yield _input(name, folder)


def _walk(name: str, folder: Path, around: frozenset[str]) -> Iterator[Input]:
    real = os.path.realpath(folder / name)
    if real in around:  # a link to a folder that encloses it
        return
    try:
        entries = list(os.scandir(folder / name))
    except OSError as error:
        yield _input(name, folder, f"cannot list this folder: {error.strerror}")
        return
    for entry in entries:
        if entry.is_dir() and not entry.name.startswith("."):
            yield from _walk(os.path.join(name, entry.name), folder, around | {real})
        else:
            yield _input(os.path.join(name, entry.name), folder)


def _is_wanted(file: Input) -> bool:
    name = os.path.basename(file.path).lower()
    return bool(file.problem) or (name.endswith((*SUFFIXES, ".npy")) and not name.startswith("."))


def _is_among(file: Input, written: set[str]) -> bool:
    return file.is_array and os.path.realpath(file.path) in written


def _nothing_in(pattern: str, folder: Path, others: Sequence[str]) -> str:
    if others or os.path.isdir(folder / pattern):
        only = f", only {listing(others, 5)}" if others else ""
        return f"{pattern} has no images or .npy arrays{only}"
    where = os.path.abspath(folder / pattern)
    return f"{pattern}: no file or folder matches {'this' if where == pattern else where}"
