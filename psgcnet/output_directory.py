"""Output directories: a lock, and a record of each file that psgcnet wrote and of its origin.

The record of DIR/NAME is DIR/.psgcnet/NAME.record. One record for each file lets threads and Dask
workers write without coordination, while the process that started the job holds the lock.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from psgcnet.atomic import atomic_write
from psgcnet.errors import OutputExistsError
from psgcnet.hashing import hash_file
from psgcnet.legacy_outputs import find_legacy_source

RECORD_DIRECTORY_NAME = ".psgcnet"

_MAX_REHASHED_BYTES = 16 << 20  # a larger file is unmodified if its modification time is
_REMEDY = "move it, or use another `out`"


class Origin(NamedTuple):
    """What an output was made from."""

    source: str  # an input's real path, or a command such as "psgcnet eval"; empty if unknown
    key: str | None = None  # a digest of everything that the content depends on


@contextmanager
def lock_directory(directory: Path, scope: str = "") -> Iterator[None]:
    """Create and lock `directory`. The operating system releases the lock of a killed process.

    Jobs with different values of `scope` write different files, and may run concurrently.
    """
    import filelock

    directory.mkdir(parents=True, exist_ok=True)
    path = directory / RECORD_DIRECTORY_NAME / f"{scope}.lock"
    lock = filelock.FileLock(path, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise OutputExistsError(
            "is in use by another psgcnet job",
            "wait for that job to end, or use another `out`",
            path=directory / scope,
        ) from None
    try:
        yield
    finally:
        lock.release()


def is_unmodified_output(path: Path) -> bool:
    """Return whether psgcnet wrote this file, and it has not changed since."""
    return get_origin(path) is not None


def get_origin(path: Path) -> Origin | None:
    """Return the origin of an unmodified output, and None for any other path."""
    version = _find_version(path)
    return None if version is None else Origin(version["source"], version["key"])


def is_output_of(path: Path, source: str) -> bool:
    """Return whether `path` is an unmodified output, and not one of a different source."""
    version = _find_version(path)
    return version is not None and _has_source(version, path, source)


def require_replaceable(path: Path, source: str) -> None:
    """Raise OutputExistsError, unless `path` is absent or an unmodified output of `source`."""
    _get_replaceable_version(path, source)


@contextmanager
def write_output(path: Path, origin: Origin) -> Iterator[Path]:
    """Yield a temporary path, and publish it as `path` if the block succeeds."""
    with atomic_write(path) as temporary_path:
        yield temporary_path
        _record_replacement(temporary_path, path, origin)


def move_output(current_path: Path, path: Path, origin: Origin) -> None:
    """Publish a finished file as `path`. If that is refused, it stays at `current_path`."""
    _record_replacement(current_path, path, origin)
    current_path.replace(path)
    _get_record_path(current_path).unlink(missing_ok=True)


def remove_output(path: Path, source: str) -> None:
    """Delete `path` if it is an unmodified output of `source`."""
    if is_output_of(path, source):
        path.unlink()
        _get_record_path(path).unlink(missing_ok=True)


def _record_replacement(new_path: Path, path: Path, origin: Origin) -> None:
    """Record both the new and the current version, so that a kill at any time leaves one valid."""
    versions = [_describe_version(new_path, origin)]
    # This check is as late as possible, because a user may edit the file while the job runs.
    current_version = _get_replaceable_version(path, origin.source)
    if current_version is not None:
        versions.append(current_version)
    with atomic_write(_get_record_path(path), sync=False) as temporary_path:
        temporary_path.write_text(json.dumps(versions))


def _describe_version(path: Path, origin: Origin) -> dict[str, Any]:
    status = path.stat()
    return {
        **origin._asdict(),
        "directory": os.path.realpath(path.parent),
        "size": status.st_size,
        "mtime_ns": status.st_mtime_ns,
        "sha256": hash_file(path),
    }


def _get_replaceable_version(path: Path, source: str) -> dict[str, Any] | None:
    if not os.path.lexists(path):
        return None
    version = _find_version(path)
    if version is None and _get_record_path(path).exists():
        cause = "has changed since psgcnet wrote it, and may hold your edits"
        raise OutputExistsError(cause, _REMEDY, path=path)
    if version is None:
        cause = "is not recorded as an output of psgcnet, and would be overwritten"
        raise OutputExistsError(cause, _REMEDY, path=path)
    if not _has_source(version, path, source):
        cause = f"is an output of {version['source']}, and would be overwritten"
        raise OutputExistsError(cause, _REMEDY, path=path)
    return version


def _find_version(path: Path) -> dict[str, Any] | None:
    """Return the recorded version that has the file's content."""
    try:
        versions = json.loads(_get_record_path(path).read_bytes())
    except (OSError, ValueError):  # a power failure can leave a record empty
        source = find_legacy_source(path)
        return None if source is None else _describe_version(path, Origin(source))
    if not path.is_file():
        return None

    status = path.stat()
    for version in versions:
        if version["size"] != status.st_size:
            continue
        if status.st_size > _MAX_REHASHED_BYTES and version["mtime_ns"] == status.st_mtime_ns:
            return version
        if version["sha256"] == hash_file(path):
            return version
    return None


def _has_source(version: dict[str, Any], path: Path, source: str) -> bool:
    if version["source"] in (source, ""):
        return True
    # The input and the output may have been moved together.
    with suppress(ValueError):  # on Windows, paths on different drives have no relative path
        recorded = os.path.relpath(version["source"], version["directory"])
        return recorded == os.path.relpath(source, os.path.realpath(path.parent))
    return False


def _get_record_path(path: Path) -> Path:
    return path.parent / RECORD_DIRECTORY_NAME / f"{path.name}.record"
