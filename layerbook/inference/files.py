"""From the paths, folders and globs that a user names to files, in a stable order."""

import glob
import os
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple
from unicodedata import normalize

from layerbook.errors import LayerbookError, listing
from layerbook.inference.images import SUFFIXES

ARRAYS = ".npy", ".npz"


class Input(NamedTuple):
    """A file, or the sample at `position` in an array file or a table."""

    name: str
    """As its row shows it: spelled the way the user did, whatever the working folder."""
    path: str
    position: int | None = None
    problem: str | None = None
    """Why it cannot be read, where that is known beforehand."""
    content: Any = None
    """What a file that is read in order has for this sample: see `Intake.of_content`."""

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.path)[1].lower()

    @property
    def is_array(self) -> bool:
        return self.path.lower().endswith(".npy")


class Match(NamedTuple):
    """All the files that one of the user's inputs stands for."""

    pattern: str
    files: list[Input]
    root: str
    """The folder that it names, or that it begins in."""
    is_outright: bool


def file_name(name: str) -> str:
    """A row's name without the position of its sample, as in "x.npy" for "x.npy[3]"."""
    return re.sub(r"(?i)(?<=\.(?:np[yz]|txt|[ct]sv))\[\d+\]$", "", name)


def shown(name: str) -> str:
    """A path as a row has it, with slashes, and with any bytes that are not text spelled out."""
    return os.fsencode(name.replace(os.sep, "/")).decode(errors="backslashreplace")


def search(patterns: Sequence[str], folder: Path, outputs: Collection[Path] = ()) -> list[Match]:
    """What each pattern names in `folder`, sorted by name, and without the job's own `outputs`."""
    folder = Path(os.path.abspath(folder))
    written = {os.path.realpath(path) for path in outputs}
    matches, problems = [], []
    for pattern in (_as_stored(pattern, folder) for pattern in patterns):
        path = Path(os.path.abspath(folder / pattern))
        if os.path.lexists(folder / pattern) and not os.path.isdir(folder / pattern):
            file = _input(str(PurePath(pattern)), folder)
            if os.path.realpath(file.path) in written:
                problems.append(f"{pattern} is both an input and the output")
            matches.append(Match(pattern, [file], str(path.parent), True))
            continue
        found = sorted(_matches(pattern, folder), key=lambda file: file.name)
        if not (found or path.is_dir()):
            where = "this" if str(path) == pattern else path
            problems.append(f"{pattern}: no file or folder matches {where}")
        root = next(str(each) for each in (path, *path.parents) if os.path.isdir(each))
        matches.append(Match(pattern, [f for f in found if not _is_among(f, written)], root, False))
    if problems:
        raise LayerbookError("\n".join(problems))
    return matches


def chosen(
    matches: Sequence[Match],
    kinds: Sequence[tuple[str, tuple[str, ...]]],
    is_output: Callable[[Input], bool] = lambda file: False,
) -> tuple[list[Input], list[str]]:
    """The files to run, and the names of those passed over.

    A file that is named outright always counts. A folder or a glob adds those that are not listed
    yet, of the first of the `kinds` that it has. Each is a name, and its files' suffixes.
    """
    files: list[Input] = []
    passed_over: dict[str, None] = {}
    listed: set[str] = set()
    problems = []
    for pattern, found, _, is_outright in matches:
        if not is_outright:
            every = [file for file in found if not is_output(file)]
            of_each_kind = ([f for f in every if _is_wanted(f, suffixes)] for _, suffixes in kinds)
            wanted = dict.fromkeys(next(filter(None, of_each_kind), []))
            others = [file.name for file in every if file not in wanted]
            if not wanted:
                only = f", only {listing(others, 5)}" if others else ""
                problems.append(f"{pattern} has no {kinds[0][0]}{only}")
            passed_over |= dict.fromkeys(others)
            found = [file for file in wanted if file.path not in listed]
        files += found
        listed.update(file.path for file in found)
    if problems:
        raise LayerbookError("\n".join(problems))
    return files, list(passed_over)


def listed(file: Input, entries: Sequence[Input], folder: Path) -> list[Input]:
    """The files whose paths a list has as the content of these entries.

    Paths begin at the list's own folder or, if none is there and some are in `folder`, at that.
    """
    folder, paths = (
        Path(os.path.abspath(folder)),
        [each.content for each in entries if each.content],
    )
    relative = [path for path in paths if not os.path.isabs(os.path.expanduser(path))]

    def has_any(start: Path) -> bool:
        return any(os.path.lexists(start / _as_stored(path, start)) for path in relative)

    own = Path(file.path).parent
    start, prefix = (
        (folder, "") if not has_any(own) and has_any(folder) else (own, os.path.dirname(file.name))
    )

    def resolved(entry: Input) -> Input:
        if entry.problem:
            return entry
        path = _as_stored(entry.content, start)
        return Input(shown(str(PurePath(prefix, path))), str(start / path))

    return [*map(resolved, entries)]


def _as_stored(pattern: str, folder: Path) -> str:
    """Accents have two spellings, and files from a Mac often have the one that nobody types."""
    typed = os.path.expanduser(pattern)
    # Windows also copies a path in quotes, and with backslashes.
    portable = typed.strip('"').replace("\\", "/")
    spellings = typed, normalize("NFC", portable), normalize("NFD", portable)
    return next((name for name in spellings if os.path.lexists(folder / name)), typed)


def _input(name: str, folder: Path, problem: str | None = None) -> Input:
    """`name` is in its plain form, as `PurePath` gives it, but for a leading "./"."""
    name = name.removeprefix(f".{os.sep}") or "."
    return Input(shown(name), os.path.join(folder, name), None, problem)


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


def _is_wanted(file: Input, suffixes: tuple[str, ...]) -> bool:
    name = os.path.basename(file.path).lower()
    return bool(file.problem) or (name.endswith(suffixes) and not name.startswith("."))


def _is_among(file: Input, written: set[str]) -> bool:
    is_image = file.path.lower().endswith(SUFFIXES)  # Resolving each of these would be slow.
    return not is_image and os.path.realpath(file.path) in written
