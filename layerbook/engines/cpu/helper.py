"""Calls a function in a subprocess. This file is also what that subprocess runs.

Multiprocessing would import the user's main module again, and the package takes longer to import
than LLVM takes over most kernels. So the function's file is run by its path.
"""

import atexit
import contextlib
import os
import pickle
import runpy
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

FAILURES = OSError, EOFError, pickle.UnpicklingError  # what a helper that cannot answer raises


class Helper:
    def __init__(
        self, function: Callable[..., Any], environment: Mapping[str, str], quiet: bool = False
    ) -> None:
        here, source = Path(__file__).parent, sys.modules[function.__module__].__file__
        folders = [str(here.parents[2]), *filter(None, sys.path)]
        self._owner = os.getpid()
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(source), function.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if quiet else None,
            env={**environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, folders))},
            cwd=here,  # a folder with no .numba_config.yaml
            start_new_session=True,  # so that Ctrl-C reaches only the user's process
        )
        atexit.register(self.stop)

    def __call__(self, *arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(pickle.dumps(arguments))
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def stop(self) -> None:
        if os.getpid() == self._owner:  # and not a fork of it
            atexit.unregister(self.stop)
            with contextlib.suppress(OSError), self._process:  # closes the pipes and waits
                self._process.kill()


def _serve(source: str, name: str) -> None:
    """Answer requests until the parent exits."""
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    function = runpy.run_path(source)[name]
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            answers.write(pickle.dumps(function(*pickle.load(sys.stdin.buffer))))
            answers.flush()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
