"""TensorRT's build timings and compiled kernels, stored between runs."""

import logging
import os
from pathlib import Path

from psgcnet.atomic import atomic_write
from psgcnet.hashing import hash_bytes

logger = logging.getLogger(__name__)


class TuningCache:
    """One file in the user's cache directory, or in PSGCNET_CACHE_DIR. Safe to delete."""

    def __init__(self, *key: object) -> None:
        from platformdirs import user_cache_path

        directory = Path(os.environ.get("PSGCNET_CACHE_DIR") or user_cache_path("psgcnet"))
        self._path = directory / f"{hash_bytes(repr(key).encode())[:32]}.cache"

    def read(self) -> bytes:
        """Return the stored content, or nothing if it is missing or corrupt."""
        try:
            digest, _, content = self._path.read_bytes().partition(b"\n")
        except OSError:
            return b""
        # TensorRT can crash on a corrupt cache.
        return content if digest == hash_bytes(content).encode() else b""

    def write(self, content: bytes) -> None:
        try:
            with atomic_write(self._path) as temporary_path:
                temporary_path.write_bytes(hash_bytes(content).encode() + b"\n" + content)
        except OSError as error:
            logger.warning("TensorRT's tuning is not cached for the next run: %s", error)
