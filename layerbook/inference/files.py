"""From the paths, folders and globs that a user names to files, in a stable order."""

import glob
import os
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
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


def file_name(name: str) -> str:
    """A row's name without the position of its sample, as in "x.npy" for "x.npy[3]"."""
    return re.sub(r"(?i)(?<=\.npy)\[\d+\]$", "", name)


def find(
    patterns: Sequence[str], folder: Path, outputs: Collection[Path] = ()
) -> tuple[list[Input], list[str]]:
    """The files that the patterns name in `folder`, and the names of those passed over.

    A file that is named outright always counts. A folder or a glob adds, sorted by name, the
    images and arrays in it that are not listed yet and are not among the job's own `outputs`.
    """
    folder = Path(os.path.abspath(folder))
    files: list[Input] = []
    passed_over: dict[str, None] = {}
    written = {os.path.realpath(path) for path in outputs}
    listed: set[str] = set()
    problems = []
    for pattern in (_as_stored(pattern, folder) for pattern in patterns):
        if os.path.lexists(folder / pattern) and not os.path.isdir(folder / pattern):
            found = [_input(str(PurePath(pattern)), folder)]
            if os.path.realpath(found[0].path) in written:
                problems.append(f"{pattern} is both an input and the output")
        else:
            matches = sorted(_matches(pattern, folder), key=lambda file: file.name)
            matches = [file for file in matches if not _is_among(file, written)]
            found = [file for file in matches if _is_wanted(file)]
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
    """`name` is in its plain form, as `PurePath` gives it, but for a leading "./"."""
    name = name.removeprefix(f".{os.sep}") or "."
    text = os.fsencode(name.replace(os.sep, "/")).decode(errors="backslashreplace")
    return Input(text, os.path.join(folder, name), None, problem)


def _matches(pattern: str, folder: Path) -> Iterator[Input]:
    names = [str(PurePath(pattern))] if os.path.isdir(folder / pattern) else _glob(pattern, folder)
    subfolders, searched = [], set()
    for name in names:
        if os.path.isdir(folder / name):
            subfolders.append(name)
        else:
            searched.add(os.path.dirname(name))
            yield _input(name, folder)
    real = {os.path.realpath(folder / name) for name in searched}
    for name, contents in _walk(subfolders, folder, real):
        if isinstance(contents, OSError):
            yield _input(name, folder, f"cannot list this folder: {contents.strerror}")
        else:
            yield from (_input(file, folder) for file in contents)


def _glob(pattern: str, folder: Path) -> list[str]:
    """What a pattern matches. `glob`'s own ** is not used, since it goes round link loops."""
    stem, suffix = os.path.splitext(pattern)
    if suffix[1:].isalnum():  # Cameras write .JPG.
        suffix = "." + "".join(f"[{c.lower()}{c.upper()}]" for c in suffix[1:])
    path = PurePath(stem + suffix)
    names, parts = [path.anchor], path.parts[bool(path.anchor) :]
    for count, part in enumerate(parts, 1):
        names = [name for name in names if os.path.isdir(folder / name)]
        if part != "**":
            names = [
                os.path.join(name, match)
                for name in names
                for match in glob.iglob(part, root_dir=folder / name)
            ]
        elif count < len(parts):  # At the end, ** means the folders themselves.
            names = [name for name, _ in _walk(names, folder)]
    only_folders = pattern.endswith(("/", os.sep))
    return [name for name in names if not only_folders or os.path.isdir(folder / name)]


def _walk(
    roots: Iterable[str], folder: Path, searched: Collection[str] = ()
) -> Iterator[tuple[str, list[str] | OSError]]:
    """Each folder under the roots, with the files in it, among which hidden folders count.

    A folder comes once, however many links lead to it, and under its own name if that is found.
    Links to the real paths in `searched` are not followed.
    """
    plain: deque[str] = deque()
    links: deque[str] = deque()
    visited = set()

    def enqueue(names: Iterable[str]) -> None:
        for name in sorted(names):
            if not os.path.islink(folder / name):
                plain.append(name)
            elif os.path.realpath(folder / name) not in searched:
                links.append(name)

    enqueue(roots)
    while plain or links:
        name = (plain or links).popleft()
        if (real := os.path.realpath(folder / name)) in visited:
            continue
        visited.add(real)
        try:
            entries = {os.path.join(name, each.name): each for each in os.scandir(folder / name)}
        except OSError as error:
            yield name, error
            continue
        subfolders = {path for path, entry in entries.items() if _is_subfolder(entry)}
        yield name, [path for path in entries if path not in subfolders]
        enqueue(subfolders)


def _is_subfolder(entry: os.DirEntry[str]) -> bool:
    # For a link that leads to itself, `entry.is_dir` would raise.
    is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
    return is_folder and not entry.name.startswith(".")


def _is_wanted(file: Input) -> bool:
    name = os.path.basename(file.path).lower()
    return bool(file.problem) or (name.endswith((*SUFFIXES, ".npy")) and not name.startswith("."))


def _is_among(file: Input, written: set[str]) -> bool:
    is_image = file.path.lower().endswith(SUFFIXES)  # Resolving each of these would be slow.
    return not is_image and os.path.realpath(file.path) in written


def _nothing_in(pattern: str, folder: Path, others: Sequence[str]) -> str:
    if others or os.path.isdir(folder / pattern):
        only = f", only {listing(others, 5)}" if others else ""
        return f"{pattern} has no images or .npy arrays{only}"
    where = os.path.abspath(folder / pattern)
    return f"{pattern}: no file or folder matches {'this' if where == pattern else where}"
