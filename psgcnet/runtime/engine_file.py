"""Validating a TensorRT plan before it is loaded: a mismatched one can crash the process."""

import json
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from psgcnet.errors import DeviceError, InputError, MissingDependencyError
from psgcnet.hashing import hash_bytes
from psgcnet.model.metadata import Metadata
from psgcnet.runtime.devices import choose_gpu_index, list_gpus

RTX_LIBRARY = "tensorrt_rtx"
REBUILD_REMEDY = "export it again on this machine"

_LIBRARIES = ("tensorrt", RTX_LIBRARY)


class EngineFile(NamedTuple):
    plan: bytes
    metadata: Metadata
    library: Any  # the TensorRT module that built it
    gpu_index: int


def open_engine_file(path: Path, device: str) -> EngineFile:
    plan = path.read_bytes()
    metadata = _read_sidecar(path)
    build = metadata.export
    if build.get("sha256") != hash_bytes(plan) or build.get("library") not in _LIBRARIES:
        cause = f"is truncated, or is not the engine that {path.stem}.json describes"
        raise InputError(cause, "copy both files again", path=path)

    if device == "cpu" or not list_gpus():
        remedy = f"use {path.with_suffix('.onnx')} on a CPU"
        raise DeviceError("an engine requires an NVIDIA GPU, and none is in use", remedy, path=path)
    gpu_index = choose_gpu_index(device) or 0
    gpu = list_gpus()[gpu_index]
    if build["gpu"] not in (None, gpu.name):
        raise DeviceError(
            f"was built for {build['gpu']}, not {gpu.name}", REBUILD_REMEDY, path=path
        )
    capabilities = build.get("compute_capabilities")
    if capabilities and gpu.compute_capability not in capabilities:
        cause = f"was built for sm {capabilities}, and {gpu.name} is sm {gpu.compute_capability}"
        raise DeviceError(cause, REBUILD_REMEDY, path=path)

    name, version = build["library"], build["version"]
    if not find_spec(name):
        remedy = f"run: pip install {name}=={version}"
        raise MissingDependencyError(f"requires {name}", remedy, path=path)
    library = import_module(name)
    if library.__version__ != version:
        cause = f"was built with {name} {version}, not {library.__version__}"
        raise DeviceError(cause, REBUILD_REMEDY, path=path)
    return EngineFile(plan, metadata, library, gpu_index)


def _read_sidecar(path: Path) -> Metadata:
    sidecar_path = path.with_suffix(".json")
    try:
        stored = json.loads(sidecar_path.read_bytes())
    except (OSError, ValueError) as error:
        remedy = f"copy it along with {path.name}"
        raise InputError("is missing or corrupt", remedy, path=sidecar_path) from error
    return Metadata.from_dict(stored, sidecar_path)
