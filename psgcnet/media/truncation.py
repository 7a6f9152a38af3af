"""Detecting a truncated video file, which FFmpeg decodes up to its end without an error."""

import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

_MATROSKA_SEGMENT_ID = 0x08538067  # without its length marker
_UNKNOWN_RIFF_SIZES = (0, 0xFFFFFFFF)
_ASF_FILE_PROPERTIES_ID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ASF_HEADER_BYTES = 1 << 16


def is_truncated(path: Path, stream: Any) -> bool:
    """Return whether the container's header or index declares data past the end of the file.

    MPEG streams, and files that were written to a pipe, declare no size.
    """
    file_size = path.stat().st_size
    entries = stream.index_entries
    if len(entries) > 0:
        last_entry = entries[len(entries) - 1]
        if last_entry.pos + max(last_entry.size, 1) > file_size:
            return True
    read_declared_size = _SIZE_READERS.get(get_container_format(stream))
    if read_declared_size is None:
        return False
    with path.open("rb") as file:
        return read_declared_size(file) > file_size


def get_container_format(stream: Any) -> str:
    """Return the demuxer's first name: mov, matroska, avi, asf, mpeg or mpegts."""
    return str(stream.container.format.name).partition(",")[0]


def _read_matroska_size(file: BinaryIO) -> int:
    while (element_id := _read_ebml_integer(file)) is not None:
        size = _read_ebml_integer(file)
        if size is None:
            break
        end = file.tell() + size
        if element_id == _MATROSKA_SEGMENT_ID:
            return end
        file.seek(end)
    return 0


def _read_ebml_integer(file: BinaryIO) -> int | None:
    """Return None at the end of the file, or for the value that means "unknown"."""
    first_byte = file.read(1)
    if first_byte in (b"", b"\0"):
        return None
    byte_count = 9 - first_byte[0].bit_length()
    mask = (1 << 7 * byte_count) - 1
    value = int.from_bytes(first_byte + file.read(byte_count - 1)) & mask
    return None if value == mask else value


def _read_avi_size(file: BinaryIO) -> int:
    """A file over 1 GB is a sequence of RIFF chunks."""
    end = 0
    while len(header := file.read(8)) == 8:
        chunk_id, size = struct.unpack("<4sI", header)
        if chunk_id != b"RIFF" or size in _UNKNOWN_RIFF_SIZES:
            break
        end = file.tell() + size
        file.seek(size + size % 2, os.SEEK_CUR)
    return end


def _read_asf_size(file: BinaryIO) -> int:
    _, _, properties = file.read(_ASF_HEADER_BYTES).partition(_ASF_FILE_PROPERTIES_ID)
    return int.from_bytes(properties[24:32], "little")  # after the object's size and the file's ID


_SIZE_READERS: dict[str, Callable[[BinaryIO], int]] = {
    "matroska": _read_matroska_size,
    "avi": _read_avi_size,
    "asf": _read_asf_size,
}
