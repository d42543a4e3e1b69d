"""Files that one job at a time has open.

The lock is on the open file, so it holds against other jobs in this process and under any other
name for the file, and the system releases it when a job is killed.
"""

import os
import sys
from io import FileIO
from pathlib import Path
from weakref import WeakSet

_LOCKED: WeakSet[FileIO] = WeakSet()


def acquire(path: Path, flags: int = 0) -> FileIO:
    """The file, opened with these extra flags. BlockingIOError if another job has it."""
    while True:
        file = FileIO(path, "r+", opener=lambda name, usual: os.open(name, usual | flags, 0o666))
        _LOCKED.add(file)
        try:
            _flock(file, exclusive=True)
        except BlockingIOError:
            file.close()
            raise
        # The last holder may have removed or replaced the file just before it let go.
        if is_at(file.fileno(), path):
            return file
        release(file)


def is_at(descriptor: int, path: Path) -> bool:
    """Whether the path still names this open file."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


def release(file: FileIO) -> None:
    if not file.closed:
        _flock(file, exclusive=False)  # A child that was forked just now may have it open too.
        file.close()


def _flock(file: FileIO, exclusive: bool) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_UN)
        except BlockingIOError:
            raise
        except OSError:  # Some network file systems have no locks.
            pass


def _close_in_child() -> None:
    """A forked child would otherwise keep the locks after its parent was killed."""
    for file in list(_LOCKED):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
