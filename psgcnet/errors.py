"""Exceptions for failures that the user can fix. Any other exception is a bug.

Each subclasses the built-in exception that callers expect. Messages write a parameter in backticks
as Python spells it (`count_weight`, `weights="random"`), and the command line renders it as an
option (--count-weight, --weights random).
"""

import os


class PsgcnetError(Exception):
    """Formats as "path, row N: cause; remedy", omitting the fields that are None."""

    def __init__(
        self,
        cause: str,
        remedy: str | None = None,
        *,
        path: str | os.PathLike[str] | None = None,
        row: int | None = None,
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy
        self.path = path
        self.row = row

    @property
    def location(self) -> str:
        """The prefix that names the path and the row; empty without a path."""
        if self.path is None:
            return ""
        return f"{self.path}: " if self.row is None else f"{self.path}, row {self.row}: "

    @property
    def message(self) -> str:
        """The cause and the remedy, without the location."""
        return self.cause if self.remedy is None else f"{self.cause}; {self.remedy}"

    def __str__(self) -> str:
        return self.location + self.message

    def __reduce__(self) -> tuple[object, ...]:
        # OSError's and ImportError's versions would lose fields on the way from a Dask worker.
        return type(self), (self.cause,), self.__dict__


class InputError(PsgcnetError, ValueError):
    """An image, video, label file or model is malformed or exceeds a limit."""


class ParameterError(PsgcnetError, ValueError):
    """A parameter has an invalid value, or conflicts with another."""


class MissingFileError(PsgcnetError, FileNotFoundError):
    """An input path does not exist."""


class UnexpectedDirectoryError(PsgcnetError, IsADirectoryError):
    """A path names a directory where a file is required."""


class OutputExistsError(PsgcnetError, FileExistsError):
    """Writing an output would destroy existing data."""


class NetworkError(PsgcnetError, OSError):
    """A download, a live stream or a cluster is unreachable."""


class MissingDependencyError(PsgcnetError, ModuleNotFoundError):  # type: ignore[misc]
    """An optional package is not installed."""


class DeviceError(PsgcnetError, RuntimeError):
    """The device or its runtime library cannot run the job."""


class NumericalError(PsgcnetError, FloatingPointError):
    """Training diverged or collapsed, or inference overflowed."""


def summarize_exception(error: BaseException) -> str:
    """Return the first line of a library's exception, for a one-line message."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
