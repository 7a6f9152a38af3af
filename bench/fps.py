"""python bench/fps.py --engine psgc.plan, which is also psgcnet fps."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

if not __package__:  # run as a script, possibly without installation
    sys.path.append(str(Path(__file__).resolve().parents[1]))

from psgcnet.bench.tables import format_machine, format_table
from psgcnet.console import (
    DeviceOption,
    JsonOption,
    PrecisionOption,
    create_application,
    parse_size,
    run_application,
)


def fps(
    engine: Annotated[str, typer.Option(help="A .plan, .onnx or .pth file, or a bundled model.")],
    size: Annotated[str, typer.Option(help="The size of the network's input.")] = "1920x1080",
    batch: Annotated[int, typer.Option(min=1, help="The batch size.")] = 1,
    seconds: Annotated[float, typer.Option(min=0, help="For each measurement.")] = 5,
    source: Annotated[
        Path | None, typer.Option(help="A directory or a video, for the end-to-end throughput.")
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Run a checkpoint on every available backend.")
    ] = False,
    device: DeviceOption = "auto",
    precision: PrecisionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure FPS as on DroneCrowd: 1920x1080, batch size 1, warmed up, synchronized.

    Example: psgcnet fps --engine psgc.plan
    """
    from psgcnet.bench.timing import describe_machine

    results: dict[str, Any]
    if compare:
        from psgcnet.bench.backends import compare_backends

        rows = compare_backends(engine, parse_size(size), seconds, source, device)
        results = {**max(rows, key=lambda row: row["fps"]), "compared": rows}
    else:
        from psgcnet.bench.throughput import measure_model

        results = measure_model(engine, parse_size(size), batch, seconds, source, device, precision)
    results["machine"] = describe_machine()

    if as_json:
        print(json.dumps(results, indent=2))
        return
    if compare:
        _print_comparison(results["compared"])
    else:
        _print_model(results)
    print(format_machine(results["machine"]))


def _print_model(results: dict[str, Any]) -> None:
    headline = "{fps:,.2f} FPS at {size[0]}x{size[1]}, batch {batch}: {backend} on {device}"
    print(", ".join([headline.format(**results), results["precision"], *results["features"]]))
    print(
        "latency, with transfers: p50 {p50:.2f} ms, p99 {p99:.2f} ms".format(
            **results["latency_ms"]
        )
    )
    if "pipelined_fps" in results:
        print("with overlapped transfers: {pipelined_fps:,.2f} FPS".format(**results))
    print("network alone: {network_fps:,.2f} FPS, {tflops:.3g} TFLOP/s".format(**results))
    print(
        "end to end, on {source}: {fps:,.2f} FPS; decoding alone {decode_fps:,.1f}, "
        "the network alone on those frames {network_fps:,.2f}".format(**results["end_to_end"])
    )
    memory = "".join(
        f", peak {name} memory {mb:,.0f} MB" for name, mb in results["peak_mb"].items()
    )
    print(f"loading and the first frame: {results['setup_seconds']:.1f} s{memory}")


def _print_comparison(rows: list[dict[str, Any]]) -> None:
    columns = {
        "backend": "{backend}",
        "device": "{device}",
        "precision": "{precision}",
        "FPS": "{fps:,.2f}",
        "p50 ms": "{latency_ms[p50]:,.2f}",
        "p99 ms": "{latency_ms[p99]:,.2f}",
        "speedup": "{speedup:.1f}",
        "count error": "{difference:.3%}",
        "build s": "{build_seconds:.0f}",
    }
    cells = ([template.format(**row) for template in columns.values()] for row in rows)
    print(format_table(list(columns), cells))


if __name__ == "__main__":
    run_application(create_application(fps))
