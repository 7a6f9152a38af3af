"""Checkpoint to ONNX to TensorRT. A file gets its final name only after verification."""

import json
import logging
import os
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import onnx
import torch

from psgcnet.errors import ParameterError
from psgcnet.export.engine_builder import build_engine
from psgcnet.export.onnx_export import attach_metadata, export_onnx
from psgcnet.export.rewrites import optimize_for_cpu
from psgcnet.export.sample_inputs import SampleInputs, select_sample_inputs
from psgcnet.export.target import Target
from psgcnet.export.verification import Verifier
from psgcnet.hashing import hash_bytes, hash_file
from psgcnet.model.checkpoint import load_checkpoint
from psgcnet.model.fp16_range import require_fp16_headroom
from psgcnet.model.inference_model import InferenceModel
from psgcnet.model.metadata import Metadata
from psgcnet.model.network import PSGCNet
from psgcnet.output_directory import (
    Origin,
    get_origin,
    lock_directory,
    remove_output,
    require_replaceable,
    write_output,
)
from psgcnet.runtime import open_runner, resolve_model_path
from psgcnet.runtime.devices import list_gpus

__all__ = ["Target", "export"]

_SOURCE = "psgcnet export"

logger = logging.getLogger(__name__)


def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str] = "psgc",
    target: Target | None = None,
    *,
    check: Path | None = None,
    calibrate: Path | None = None,
) -> Path:
    """Write `out`.onnx, .plan and .json, and return the path of the model to run.

    Counts are verified on the images in `check`, or on synthetic ones. INT8 is calibrated on some
    of the images in `calibrate`, and verified on others.
    """
    target = target or Target()
    precision = target.resolved_precision
    if (precision == "int8") != (calibrate is not None):
        raise ParameterError('`precision="int8"` and `calibrate` require each other')
    stem = _get_output_stem(Path(out))
    onnx_path, plan_path, json_path = (Path(f"{stem}.{name}") for name in ("onnx", "plan", "json"))
    checkpoint_path = resolve_model_path(model, ".pth")
    network, metadata, _ = load_checkpoint(checkpoint_path)
    origin = Origin(_SOURCE, hash_file(checkpoint_path))

    with lock_directory(stem.parent, stem.name), tempfile.TemporaryDirectory() as directory:
        for path in (onnx_path, plan_path, json_path):
            require_replaceable(path, _SOURCE)
        inputs = select_sample_inputs(
            network, metadata.preprocessing, target.profile, check, calibrate
        )
        verifier = Verifier(network, inputs, precision)
        graph, metadata = _build_graph(network, metadata, target, inputs)

        staged_onnx = Path(directory, "model.onnx")
        staged_plan, staged_json = map(staged_onnx.with_suffix, (".plan", ".json"))
        onnx.save(graph, staged_onnx)
        _write_sidecar(staged_json, metadata)
        verifier.verify(open_runner(staged_onnx, "cpu", precision), onnx_path)

        if target.format == "onnx":
            if plan_path.exists() and get_origin(plan_path) == origin:
                _publish({onnx_path: staged_onnx}, origin)  # the JSON file describes the engine
                return onnx_path
            if plan_path.exists():
                logger.warning("%s: deleted, because it is of an earlier checkpoint", plan_path)
                remove_output(plan_path, _SOURCE)
            _publish({onnx_path: staged_onnx, json_path: staged_json}, origin)
            return onnx_path

        # If the build fails, the graph is still useful, unless it would orphan an engine.
        if not plan_path.exists():
            _publish({onnx_path: staged_onnx, json_path: staged_json}, origin)
        _build_plan(staged_onnx, staged_plan, metadata, target)
        if list_gpus():
            verifier.verify(open_runner(staged_plan, "cuda", precision), plan_path)
        else:
            logger.info("%s: not verified, because this machine has no GPU", plan_path)
        _publish({onnx_path: staged_onnx, json_path: staged_json, plan_path: staged_plan}, origin)
    return plan_path


def _get_output_stem(out: Path) -> Path:
    if out.is_dir():
        return out / "psgc"
    return out.with_suffix("") if out.suffix.lower() in (".onnx", ".plan", ".json") else out


def _build_graph(
    network: PSGCNet, metadata: Metadata, target: Target, inputs: SampleInputs
) -> tuple[onnx.ModelProto, Metadata]:
    half = target.float_precision == "fp16"
    if half:
        frames = [torch.tensor(batch) for batch in inputs.verification]
        headroom = require_fp16_headroom(InferenceModel(network), frames)
        logger.info("FP16 headroom over the largest activation: %sx", f"{headroom:,.0f}")

    graph = export_onnx(network, half, target.size if target.fixed else None)
    if target.format == "onnx" and not half:
        graph = optimize_for_cpu(graph)
    fields: dict[str, object] = {"precision": target.resolved_precision}
    if inputs.calibration:
        from psgcnet.export.quantization import quantize

        graph = quantize(graph, inputs.calibration)
        fields["float_precision"] = target.float_precision
    if target.fixed:
        fields |= {"min_size": target.size, "max_size": target.size}
    return graph, attach_metadata(graph, metadata, fields)


def _build_plan(onnx_path: Path, plan_path: Path, metadata: Metadata, target: Target) -> None:
    """Write the plan, and its sidecar file."""
    start_time = time.perf_counter()
    profile = target.profile
    plan, build = build_engine(onnx_path.read_bytes(), profile)
    logger.info(
        "%s %s built an %s engine in %.0f s",
        build["library"],
        build["version"],
        target.resolved_precision,
        time.perf_counter() - start_time,
    )
    build |= {
        "sha256": hash_bytes(plan),
        "max_batch": profile.max_batch,
        "min_size": profile.min_size,
        "max_size": profile.max_size,
    }
    plan_path.write_bytes(plan)
    _write_sidecar(
        plan_path.with_suffix(".json"), replace(metadata, export=metadata.export | build)
    )


def _publish(staged_paths: dict[Path, Path], origin: Origin) -> None:
    """Copy the values to the keys. A kill may leave files missing, but never from two exports."""
    for path in staged_paths:
        require_replaceable(path, _SOURCE)
    for path in reversed(list(staged_paths)[1:]):
        remove_output(path, _SOURCE)
    for path, staged_path in staged_paths.items():
        with write_output(path, origin) as temporary_path:
            shutil.copyfile(staged_path, temporary_path)


def _write_sidecar(path: Path, metadata: Metadata) -> None:
    path.write_text(json.dumps(metadata.to_dict(), indent=2) + "\n")
