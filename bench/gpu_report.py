"""The GPU tables of docs/benchmarks.md, from gpu.json: python bench/gpu_report.py"""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

if not __package__:  # run as a script, possibly without installation
    sys.path.append(str(Path(__file__).resolve().parents[1]))

from psgcnet.atomic import atomic_write
from psgcnet.bench.tables import format_machine, format_table

_DOCS_DIRECTORY = Path(__file__).resolve().parents[1] / "docs"
_GENERATED_SECTION = re.compile(r"(?<=<!-- gpu.json -->\n).*(?=<!-- end of gpu.json -->)", re.S)
_BATCH_CASE, _LARGE_CASE = "8 crops of 512, 250 points each", "3072x2048, 12,865 points"
_NOT_MEASURED = "not measured"

type _Results = dict[str, Any]


def format_report(results: _Results) -> str:
    sections = [_format_targets(results)]
    if "machine" in results:
        sections.insert(0, f"Measured on {results['date']}: {format_machine(results['machine'])}.")
        details = (_format_loss, _format_training, _format_inference, _format_end_to_end)
        sections += [format_section(results) for format_section in details]
    return "\n\n".join(sections) + "\n"


def render_docs() -> str:
    """Return docs/benchmarks.md, with its generated section up to date."""
    report = format_report(json.loads((_DOCS_DIRECTORY / "results" / "gpu.json").read_text()))
    return _GENERATED_SECTION.sub(lambda _: report, (_DOCS_DIRECTORY / "benchmarks.md").read_text())


def _format_targets(results: _Results) -> str:
    def describe_loss(case_name: str) -> str:
        case = results["loss"][case_name]
        ours = case["ours"]
        fastest = min(value["p50"] for name, value in case.items() if not name.startswith("ours"))
        dense = case["dense"]["p50"]
        text = f"{dense / ours['p50']:.0f}x dense, {fastest / ours['p50']:.1f}x the fastest"
        if "ours, CUDA graph" in case:
            text += f"; as a graph, {dense / case['ours, CUDA graph']['p50']:.0f}x dense"
        return f"{text}; {ours['extra_mb']:.0f} MB"

    def describe_training(section_name: str) -> str:
        section = results[section_name]
        speedup = section["ours"]["crops_per_second"] / section["plain"]["crops_per_second"]
        return f"{speedup:.1f}x; {section['ours']['tflops'] / section['matmul_tflops']:.0%}"

    def describe_inference(model: str, baseline: str) -> str:
        section = results[f"inference {model}"]
        name = max({"checkpoint", "engine"} & set(section), key=lambda name: section[name]["fps"])
        best = section[name]
        text = f"{name}: {best['fps']:,.0f} FPS, {best['pipelined_fps']:,.0f} overlapped"
        if baseline in section:
            ratios = (best[key] / section[baseline]["fps"] for key in ("fps", "pipelined_fps"))
            text += "; {:.1f}x, {:.1f}x overlapped".format(*ratios)
        return text

    def describe_end_to_end() -> str:
        rows = (row for row in results["end_to_end"].values() if "network_fps" in row)
        fractions = [_compute_bottleneck_fraction(row) for row in rows]
        return f"{min(fractions):.0%} to {max(fractions):.0%}"

    targets: list[tuple[str, str, Callable[[], str]]] = [
        (f"loss, {_BATCH_CASE}", "20x dense, 2x the fastest", lambda: describe_loss(_BATCH_CASE)),
        (f"loss, {_LARGE_CASE}", "100x dense; under 64 MB", lambda: describe_loss(_LARGE_CASE)),
        (
            "training `mobilenet`",
            "4x plain PyTorch",
            lambda: describe_training("training mobilenet 256").partition(";")[0],
        ),
        (
            "training VGG-19",
            "1.5x plain PyTorch; 40% of the matmul rate",
            lambda: describe_training("training vgg19 512"),
        ),
        (
            "the paper's network at 1080p",
            "220 FPS; 3x eager PyTorch",
            lambda: describe_inference("paper", "eager"),
        ),
        (
            "`crowd` at 1080p",
            "1,000 FPS; 2x the plain engine",
            lambda: describe_inference("crowd", "plain engine"),
        ),
        ("files to counts", "85% of the slower stage", describe_end_to_end),
    ]
    rows = []
    for name, target, describe in targets:
        try:
            rows.append([name, target, describe()])
        except (KeyError, ValueError):  # its step did not finish
            rows.append([name, target, _NOT_MEASURED])
    return format_table(["", "target on an H100 or H200", "measured"], rows)


def _format_loss(results: _Results) -> str:
    cases = results.get("loss", {})
    names = list(dict.fromkeys(name for case in cases.values() for name in case))
    rows = [
        [case_name, *(f"{case[name]['p50']:.3g}" if name in case else "" for name in names)]
        for case_name, case in cases.items()
    ]
    return format_table(["loss, forward and backward, ms", *names], rows)


def _format_training(results: _Results) -> str:
    rows = [
        [
            "{backbone}, {batch} crops of {crop}".format(**variant),
            "{precision}, {mode}".format(**variant),
            f"{variant['crops_per_second']:,.0f}",
        ]
        for name, section in results.items()
        if name.startswith("training")
        for variant in (section[key] for key in ("plain", "ours") if key in section)
    ]
    return format_table(["training", "mode", "crops/s"], rows)


def _format_inference(results: _Results) -> str:
    rows = [
        [
            f"{model}, {name}",
            ", ".join([row["backend"], row["precision"], *row["features"]]),
            *(
                f"{row[key]:,.0f}" if key in row else ""
                for key in ("fps", "pipelined_fps", "network_fps")
            ),
            f"{row['difference']:.2%}",
        ]
        for model in ("crowd", "paper")
        for name, row in results.get(f"inference {model}", {}).items()
    ]
    header = ["1080p, batch size 1", "runs as", "FPS", "overlapped", "network alone", "count error"]
    return format_table(header, rows)


def _format_end_to_end(results: _Results) -> str:
    rows = [
        [
            name,
            *(
                f"{row[key]:,.0f}" if key in row else ""
                for key in ("fps", "decode_fps", "network_fps")
            ),
            f"{_compute_bottleneck_fraction(row):.0%}",
        ]
        for name, row in results.get("end_to_end", {}).items()
    ]
    header = ["files to counts", "FPS", "host decoding alone", "network alone", "of the slower"]
    return format_table(header, rows)


def _compute_bottleneck_fraction(row: dict[str, float]) -> float:
    return row["fps"] / min(row["decode_fps"], row.get("network_fps", row["decode_fps"]))


if __name__ == "__main__":
    content = render_docs()
    with atomic_write(_DOCS_DIRECTORY / "benchmarks.md") as temporary_path:
        temporary_path.write_text(content)
