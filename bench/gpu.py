"""Every GPU test and benchmark, within 8 minutes: python bench/gpu.py, or make gpu.

Tests and compilation run side by side. Then each timed step runs alone. Results are written to
gpu.json as they come, so an interrupted run keeps them. It needs no network.
"""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path
from typing import Annotated, Any

import typer

if not __package__:  # run as a script, possibly without installation
    sys.path.append(str(Path(__file__).resolve().parents[1]))

from psgcnet.bench.gpu_report import format_report
from psgcnet.bench.tables import write_json
from psgcnet.bench.timing import describe_machine
from psgcnet.console import create_application, run_application
from psgcnet.errors import DeviceError
from psgcnet.runtime.devices import list_gpus

_PROJECT_ROOT = Path(__file__).resolve().parents[1]
_RESULT_PREFIX = "RESULT "
_TOTAL_SECONDS, _UNTIMED_SECONDS, _STEP_SECONDS = 470, 200, 70

_TRAINING_STEPS = [
    f"training {backbone_and_crop} {variant}"
    for backbone_and_crop in ("mobilenet 256", "vgg19 512")
    for variant in ("plain", "ours")
]
_TIMED_STEPS = ["inference crowd", "inference paper", "loss", *_TRAINING_STEPS, "end_to_end"]
_COMPILING_STEPS = ["loss", "training mobilenet 256 ours", "training vgg19 512 ours"]

logger = logging.getLogger("psgcnet.bench")


class _Session:
    """Runs subprocesses within one deadline, and merges their results into gpu.json."""

    def __init__(self, out: Path, step_options: list[str], header: dict[str, Any]) -> None:
        self.results: dict[str, Any] = header | {"status": {}}
        self._out = out
        self._step_options = step_options
        self._deadline = time.monotonic() + _TOTAL_SECONDS
        self._lock = threading.Lock()

    def run_step(self, step: str, timeout: float, seconds: float | None) -> None:
        """Without `seconds`, the step only fills compilation caches, and is not recorded."""
        command = [sys.executable, __file__, "--step", step, "--seconds", str(seconds or 0)]
        name = step if seconds is not None else f"compile {step}"
        section = None if seconds is None else _get_section(step)
        self.run_command(name, command + self._step_options, timeout, section)

    def run_step_in_process(self, step: str, directory: Path, images: Path | None) -> None:
        """For a rehearsal, in which a subprocess would spend most of its time on imports."""
        start = time.monotonic()
        for result in _execute_step(step, directory, True, 0, images):
            self._record(_get_section(step), *result)
        self._record(
            "status", step, {"outcome": "passed", "seconds": round(time.monotonic() - start)}
        )

    def run_command(
        self, name: str, command: list[str], timeout: float, section: str | None = None
    ) -> None:
        start = time.monotonic()
        timeout = min(timeout, self._deadline - start)
        if timeout <= 0:
            self._record("status", name, {"outcome": "not run"})
            return
        last_line = ""
        with (
            (self._out / f"{name.replace(' ', '-')}.log").open("w", buffering=1) as log,
            subprocess.Popen(
                command,
                cwd=_PROJECT_ROOT,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,
            ) as process,
        ):
            timer = threading.Timer(timeout, os.killpg, (process.pid, signal.SIGKILL))
            timer.start()
            for line in process.stdout or ():
                log.write(line)
                if not line.startswith(_RESULT_PREFIX):
                    last_line = line.strip() or last_line
                elif section:
                    self._record(section, *json.loads(line.removeprefix(_RESULT_PREFIX)))
            timer.cancel()
        outcome = {0: "passed", -signal.SIGKILL: "timed out"}.get(process.returncode, "failed")
        status = {"outcome": outcome, "seconds": round(time.monotonic() - start)}
        if "pytest" in command:
            status["summary"] = last_line.strip("= ")
        self._record("status", name, status)
        logger.info("%s: %s in %s s", name, outcome, status["seconds"])

    def _record(self, section: str, key: str, value: Any) -> None:
        with self._lock:
            self.results.setdefault(section, {})[key] = value
            write_json(self._out / "gpu.json", self.results)


def main(
    out: Annotated[Path, typer.Option(help="For gpu.json and the logs.")] = Path("gpu-results"),
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Run every step on the CPU, with tiny inputs.")
    ] = False,
    images: Annotated[Path | None, typer.Option(help="JPEGs for the end-to-end step.")] = None,
    seconds: Annotated[float, typer.Option(help="For each measurement.")] = 2,
    step: Annotated[str | None, typer.Option(hidden=True)] = None,
    workspace: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run the GPU tests and benchmarks, and print the tables of docs/benchmarks.md.

    Example: python bench/gpu.py --out gpu-results
    """
    if step and workspace:
        for result in _execute_step(step, workspace, rehearse, seconds, images):
            print(_RESULT_PREFIX + json.dumps(result), flush=True)
        return
    if not (rehearse or list_gpus()):
        raise DeviceError("this machine has no CUDA GPU", "`rehearse` runs the steps on the CPU")
    out.mkdir(parents=True, exist_ok=True)
    device = "cpu (a rehearsal)" if rehearse else list_gpus()[0].name
    header = {"date": str(date.today()), "machine": {"device": device, **describe_machine()}}
    with tempfile.TemporaryDirectory() as directory:
        options = ["--workspace", directory]
        options += ["--rehearse"] if rehearse else []
        options += ["--images", str(images.absolute())] if images else []
        session = _Session(out, options, header)
        _run_untimed_steps(session, rehearse)
        for timed_step in _TIMED_STEPS:
            if rehearse:
                session.run_step_in_process(timed_step, Path(directory), images)
            else:
                session.run_step(timed_step, _STEP_SECONDS, seconds)
    print(format_report(session.results))
    if any(status["outcome"] != "passed" for status in session.results["status"].values()):
        raise typer.Exit(1)


def _run_untimed_steps(session: _Session, rehearse: bool) -> None:
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    if rehearse:
        pytest.append("--collect-only")
    with ThreadPoolExecutor(2 if rehearse else 16) as executor:
        test_command = [*pytest, "-n", "6", "-m", "gpu or accelerated"]
        futures = [executor.submit(session.run_command, "tests", test_command, _UNTIMED_SECONDS)]
        if not rehearse and shutil.which("compute-sanitizer"):
            # Without PyTorch's caching allocator, each tensor has bounds that it can check.
            sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer"]
            sanitizer += ["--error-exitcode", "1", "--launch-timeout", "0"]
            command = [*sanitizer, *pytest, "-m", "sanitized"]
            futures.append(
                executor.submit(session.run_command, "sanitizer", command, _UNTIMED_SECONDS)
            )

        start = time.monotonic()
        session.run_step("inputs", _STEP_SECONDS, 0)
        timeout = _UNTIMED_SECONDS - (time.monotonic() - start)
        for step in ("build crowd", "build paper"):
            futures.append(executor.submit(session.run_step, step, timeout, 0))
        for step in _COMPILING_STEPS[:1] if rehearse else _COMPILING_STEPS:
            futures.append(executor.submit(session.run_step, step, timeout, None))
    for future in futures:
        future.result()


def _execute_step(
    step: str, directory: Path, rehearse: bool, seconds: float, images: Path | None
) -> Iterator[tuple[str, Any]]:
    from psgcnet.bench.gpu_steps import STEPS, Workspace

    name, *arguments = step.split()
    return STEPS[name](Workspace(directory, rehearse, seconds, images), *arguments)


def _get_section(step: str) -> str:
    return step.removesuffix(" plain").removesuffix(" ours")


if __name__ == "__main__":
    run_application(create_application(main))
