"""Benchmark output: Markdown tables and JSON files."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from psgcnet.atomic import atomic_write


def format_row(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def format_table(header: list[str], rows: Iterable[Iterable[object]] = ()) -> str:
    return "\n".join([format_row(header), "|---" * len(header) + "|", *map(format_row, rows)])


def format_machine(machine: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in machine.items())


def write_json(path: Path, content: object) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2) + "\n")
