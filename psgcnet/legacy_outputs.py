"""Recognizing the outputs of version 0.1, which have no records.

Only its points files and engines have a stored digest. An input's other outputs are identified by
its receipt and their modification time, and the remaining files by their header alone.
"""

import json
import os
import re
from pathlib import Path

from psgcnet.hashing import hash_bytes, hash_file

_BOM = b"\xef\xbb\xbf"
_COUNTS_HEADER = _BOM + b"input,frame,time,region,count,low,high,per_hectare,error\r\n"
_REPORT_HEADER = b'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>Counts</title>'
_REVIEW_HEADER = _BOM + b"picture,true,count,error,matched\r\n"
_METRICS_HEADER = b"step,minutes,learning_rate,loss,predicted,true,val_mae,val_bias\r\n"
_SIDECAR_HEADER = b'{\n  "format": "psgcnet",'
_HEADER_BYTES = 1024
_MAX_COPY_SECONDS = 60  # an output precedes its receipt, unless both were copied or it was edited
_REVIEW_NAME_PATTERN = re.compile(r"pictures\.csv|counts\.plot\.png|worst-[1-5]\.overlay\.jpg")
_RECEIPT_SUFFIX_PATTERN = re.compile(
    r"\.(csv|json|geojson|overlay\.(jpg|mp4)|plot\.png|density\.(tif|npy))$"
)


def find_legacy_source(path: Path) -> str | None:
    """Return an output's command or input ("" if it is unknown), or None for any other file."""
    if not path.is_file():
        return None
    try:
        return _identify_command(path) or _find_source_in_receipts(path)
    except (OSError, ValueError):  # the file, or one that describes it, is missing or corrupt
        return None


def _identify_command(path: Path) -> str | None:
    is_output = False
    if path.name in ("counts.csv", "report.html"):
        command = "count"
        is_output = _read_header(path).startswith((_COUNTS_HEADER, _REPORT_HEADER))
    elif _REVIEW_NAME_PATTERN.fullmatch(path.name):
        command = "eval"
        is_output = _read_header(path.with_name("pictures.csv")).startswith(_REVIEW_HEADER)
    elif path.name in ("metrics.csv", "curves.png"):
        command = "train"
        is_output = _read_header(path.with_name("metrics.csv")).startswith(_METRICS_HEADER)
    elif path.suffix == ".pth":
        command = "train"
        is_output = b"psgcnet" in _read_header(path)
    elif path.suffix == ".json":
        command = "export"
        is_output = _read_header(path).startswith(_SIDECAR_HEADER)
    elif path.suffix == ".onnx":
        command = "export"
        is_output = b'{"format": "psgcnet"' in path.read_bytes()
    elif path.suffix == ".plan":
        command = "export"
        is_output = hash_file(path).encode() in path.with_suffix(".json").read_bytes()
    return f"psgcnet {command}" if is_output else None


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEADER_BYTES)


def _find_source_in_receipts(path: Path) -> str | None:
    """The receipt is in the .done directory of `out`, which is one of the file's ancestors."""
    match = _RECEIPT_SUFFIX_PATTERN.search(path.name)
    if match is None:
        return None
    suffix = match[0]
    path = path.absolute()
    for directory in path.parents:
        if not (directory / ".done").is_dir():
            continue
        stem = str(path.relative_to(directory)).removesuffix(suffix)
        receipt_path = directory / ".done" / f"{hash_bytes(os.fsencode(stem))[:24]}.receipt"
        if not receipt_path.exists():
            continue
        receipt = json.loads(receipt_path.read_bytes())
        if suffix in receipt["points"]:
            is_output = receipt["points"][suffix] == hash_file(path)
        else:
            delay = path.stat().st_mtime - receipt_path.stat().st_mtime
            is_output = suffix in receipt["outputs"] and delay < _MAX_COPY_SECONDS
        if is_output:
            return _read_input_path(receipt_path.with_suffix(".rows"))
    return None


def _read_input_path(rows_path: Path) -> str:
    """The name is relative to the job's working directory, so it may not resolve from this one."""
    with rows_path.open() as file:
        path = Path(json.loads(file.readline())["input"])
    return str(path.resolve()) if path.exists() else ""
