"""Reading only what belongs to a model, and replacing files so that no crash can spoil them."""

import glob
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from layerbook.errors import FormatError, LayerbookError
from layerbook.serialization import hub
from layerbook.serialization.limits import check_size

_LFS_POINTER = b"version https://git-lfs"
_NONBLOCK = getattr(os, "O_NONBLOCK", 0)  # Windows has no such flag.
Result = TypeVar("Result")


class Version(NamedTuple):
    """What differs once a file has been written or replaced, even if its mtime was set back."""

    size: int
    mtime: int
    ctime: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)

    def is_current(self, path: str | Path) -> bool:
        try:
            return self == Version.of(os.stat(path))
        except OSError:
            return False


# The files that have been opened inside `read_together`, as they were when first opened.
_versions: ContextVar[dict[Path, Version] | None] = ContextVar("versions", default=None)


def followed(path: Path) -> Path:
    """The file that a link points to, unless it is in the hub cache, whose folders are links."""
    if not path.is_symlink():
        return path
    real = Path(os.path.realpath(path))
    return path if hub.holds(real) else real


def beside(folder: Path, name: str) -> Path:
    """The file of this name in a model's folder, refused if it is a link that leads elsewhere."""
    real = Path(os.path.realpath(folder / name))
    # A link may lead into the hub cache. A name may not, or it could reach another repository.
    is_named_inside = Path(os.path.abspath(folder / name)).is_relative_to(os.path.abspath(folder))
    if not (real.is_relative_to(os.path.realpath(folder)) or (is_named_inside and hub.holds(real))):
        raise FormatError(f"{name} leads outside the model's folder; put the file itself there")
    hub.fetch_beside(name)
    return folder / name


@contextmanager
def regular_file(
    path: str | os.PathLike[str], what: str, error: type[LayerbookError] = FormatError
) -> Iterator[io.FileIO]:
    """An unbuffered file to read. Any but a regular file, or a change meanwhile, is an `error`."""
    mode = os.stat(path).st_mode
    if not stat.S_ISREG(mode):  # A pipe or a device might never end.
        kind = "folder" if stat.S_ISDIR(mode) else "pipe, socket or device"
        raise error(f"{what} is a {kind}, not a file")
    # Without the flag, a pipe that has just taken the file's place would wait for a writer.
    with io.FileIO(path, opener=lambda name, flags: os.open(name, flags | _NONBLOCK)) as file:
        before = os.fstat(file.fileno())
        yield file
        after = os.fstat(file.fileno())
    # Renaming another file over this one changes its links and its ctime, but not its content.
    compared = slice(None if before.st_nlink == after.st_nlink else 2)
    if Version.of(before)[compared] != Version.of(after)[compared]:
        raise error(_changed(what))


@contextmanager
def opened(
    path: Path, what: str, most: int, error: type[LayerbookError] = FormatError
) -> Iterator[io.BufferedReader]:
    """One of a model's files, of at most `most` bytes, to read. `what` names it in an `error`."""
    with ExitStack() as stack:
        try:
            raw = stack.enter_context(regular_file(path, what, error))
        except FileNotFoundError:
            raise error(f"{what} is missing: there is no {path}") from None
        file: io.BufferedReader = io.BufferedReader(raw)
        version = Version.of(os.fstat(file.fileno()))
        if (versions := _versions.get()) is not None:
            versions.setdefault(path, version)
        check_size(what, version.size, most)
        if file.peek(len(_LFS_POINTER)).startswith(_LFS_POINTER):
            raise error(f"{what} is only a Git LFS pointer; fetch its content with `git lfs pull`")
        yield file


def read_together(read: Callable[[Path], Result], path: Path) -> Result:
    """`read(path)`, refused if it opens several files and one changes before it has finished.

    This is for formats without checksums, whose old and new weights could otherwise be mixed.
    """
    versions: dict[Path, Version] = {}
    token = _versions.set(versions)
    try:
        result = read(path)
    finally:
        _versions.reset(token)
    for file, version in versions.items():
        if len(versions) > 1 and not version.is_current(file):
            raise FormatError(_changed(file.name))
    return result


def _changed(what: str) -> str:
    return f"{what} changed while it was being read; try again once it is complete"


def replace(path: Path, content: bytes) -> None:
    """Give a file new content, all of it or none."""
    with saving_in(path.parent):
        commit(path, content, {})


@contextmanager
def saving_in(folder: Path) -> Iterator[None]:
    """Saves in one folder take turns, so that none removes what another is about to name."""
    if not folder.is_dir():
        raise FormatError(f"there is no folder {folder} to save in")
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):  # network file systems may have no locks
                handle = stack.enter_context(_handle(folder))
                fcntl.flock(handle, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # a forked child has it open too
        yield


def commit(path: Path, content: bytes, companions: Mapping[str, bytes]) -> None:
    """Write a file, and beside it the files that it names, then rename them into place, it last."""
    if path.exists() and not path.is_file():
        raise FormatError("this is not a file, so a model cannot take its place")
    folder, prefix = path.parent, f".{path.name}."
    for abandoned in folder.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):
            abandoned.unlink()
    mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
    files = {**companions, path.name: content}
    drafts = {name: folder / f"{prefix}{os.urandom(4).hex()}.partial" for name in files}
    try:
        for name, draft in drafts.items():
            _write(draft, files[name], mode)
        for name, draft in drafts.items():
            os.replace(draft, folder / name)
            with suppress(OSError), _handle(folder) as handle:  # not every system syncs folders
                os.fsync(handle)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def _write(path: Path, content: bytes, mode: int | None) -> None:
    with open(path, "xb") as file:
        if mode is not None:
            path.chmod(mode)  # a private model stays private
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _handle(folder: Path) -> Iterator[int]:
    handle = os.open(folder, os.O_RDONLY)
    try:
        yield handle
    finally:
        os.close(handle)
