"""The image file directories (IFDs) of a TIFF: its pages, overviews and masks."""

from pathlib import Path
from typing import NamedTuple

_NEW_SUBFILE_TYPE_TAG = 254
_OVERVIEW_FLAG = 1
_MASK_FLAG = 4
_BIG_TIFF_VERSION = 43


class TiffLayout(NamedTuple):
    page_count: int  # without overviews and masks
    has_mask: bool


def read_tiff_layout(path: Path) -> TiffLayout:
    """Read the tags only. Pillow's `seek` would fail on a mask, or on an unknown pixel format."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    flags_by_offset: dict[int, int] = {}
    with path.open("rb") as file:
        header = file.read(16)
        directory = ImageFileDirectory_v2(
            header if _BIG_TIFF_VERSION in header[2:4] else header[:8]
        )
        while directory.next and directory.next not in flags_by_offset:
            offset = directory.next
            file.seek(offset)
            directory.load(file)
            flags_by_offset[offset] = directory.get(_NEW_SUBFILE_TYPE_TAG, 0)

    later_flags = list(flags_by_offset.values())[1:]
    page_count = 1 + sum(not flags & (_OVERVIEW_FLAG | _MASK_FLAG) for flags in later_flags)
    return TiffLayout(page_count, any(flags & _MASK_FLAG for flags in later_flags))
