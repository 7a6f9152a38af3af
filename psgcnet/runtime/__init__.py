"""One runner interface over checkpoints, ONNX graphs and TensorRT engines."""

import os
from importlib import import_module
from pathlib import Path

from psgcnet.errors import InputError, MissingFileError, ParameterError, UnexpectedDirectoryError
from psgcnet.runtime.runner import Runner

BUNDLED_DIRECTORY = Path(__file__).parents[1] / "bundled"

_MODULES_BY_SUFFIX = {
    ".pth": "torch_runner",
    ".pt": "torch_runner",
    ".onnx": "onnx_runner",
    ".plan": "tensorrt_runner",
}


def resolve_model_path(model: str | os.PathLike[str], suffix: str) -> Path:
    """Return the path of `model`. A bundled model's name resolves to its file with `suffix`."""
    path = Path(model)
    bundled_names = sorted(file.stem for file in BUNDLED_DIRECTORY.glob(f"*{suffix}"))
    if str(model) in bundled_names:
        return BUNDLED_DIRECTORY / f"{model}{suffix}"
    if path.is_dir():
        remedy = f"name the model file, such as {path / 'best.pth'}"
        raise UnexpectedDirectoryError("is a directory", remedy, path=path)
    if not path.exists():
        remedy = f"check the path, or use a bundled model: {', '.join(bundled_names)}"
        raise MissingFileError("no such model", remedy, path=path)
    return path


def open_runner(
    model: str | os.PathLike[str], device: str = "auto", precision: str | None = None
) -> Runner:
    """The file's suffix selects the backend, except that OpenVINO runs ONNX graphs in BF16."""
    path = resolve_model_path(model, ".onnx")
    module_name = _MODULES_BY_SUFFIX.get(path.suffix.lower())
    if module_name is None:
        raise InputError("not a model", "use a .pth, .onnx or .plan file", path=path)
    if module_name == "onnx_runner" and precision == "bf16":
        module_name = "openvino_runner"
    runner: Runner = import_module(f"{__name__}.{module_name}").load_runner(path, device, precision)
    if precision not in (None, runner.precision):
        remedy = f'export it with `precision="{precision}"`'
        raise ParameterError(f"has the precision {runner.precision}", remedy, path=path)
    return runner
