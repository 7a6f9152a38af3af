"""Loading MATLAB files in a child process, because a corrupt one can crash SciPy's parser."""

import atexit
import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from psgcnet.data.formats import limits, matlab_worker
from psgcnet.errors import InputError

_VARIABLE_NAMES = ("image_info", "annPoints", "center", "anno")


class _Worker:
    """One child process serves all files. It starts on first use, and again after a failure."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def load(self, path: Path) -> tuple[str, Any]:
        """Return the response that `matlab_worker` documents."""
        with self._lock:
            # An earlier file may have corrupted the heap, so only a new process's crash counts.
            attempt_count = 1 if self._process is None else 2
            for _ in range(attempt_count):
                with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
                    return self._send_request(path)
            return "error", "it is corrupt, and crashes SciPy's parser"

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(BrokenPipeError), process:
                process.kill()

    def _send_request(self, path: Path) -> tuple[str, Any]:
        try:
            process = self._process or self._start()
            assert process.stdin is not None and process.stdout is not None
            pickle.dump((str(path.absolute()), _VARIABLE_NAMES, limits.MAX_POINTS), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except BaseException:  # also KeyboardInterrupt, which would leave a response unread
            self.stop()
            raise

    def _start(self) -> subprocess.Popen[bytes]:
        self._process = subprocess.Popen(
            [sys.executable, "-P", matlab_worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # Each BLAS thread reserves memory, which would count against the worker's limit.
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        )
        assert self._process.stdout is not None
        try:
            pickle.load(self._process.stdout)
        except EOFError as error:
            raise RuntimeError(f"{matlab_worker.__file__} failed to start") from error
        return self._process


_WORKER = _Worker()
atexit.register(_WORKER.stop)


def load_matlab(path: Path) -> dict[str, Any]:
    """Return the variables that the readers use, as `scipy.io.loadmat` does."""
    kind, value = _WORKER.load(path)
    if kind == "rows":
        limits.check_point_count(value, path)
    if kind == "error":
        details = " ".join(value[:100].split())
        cause = f"cannot be read as a MATLAB file of version 7 or older ({details})"
        raise InputError(cause, "copy or save it again", path=path)
    return value
