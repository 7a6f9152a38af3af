"""Optional dependencies, imported on first use."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from psgcnet.errors import MissingDependencyError

_MODULES_BY_EXTRA = {
    "cluster": ("distributed",),
    "geo": ("rasterio",),
    "gpu-decode": ("torchcodec",),
    "heif": ("pillow_heif",),
    "openvino": ("openvino",),
    "tensorboard": ("tensorboard",),
    "tensorrt": ("tensorrt", "tensorrt_rtx"),
    "video": ("av",),
}


def find_optional(extra: str) -> str | None:
    """Return the name of the first installed module of `extra`, without importing it."""
    return next(filter(find_spec, _MODULES_BY_EXTRA[extra]), None)


def import_optional(extra: str, purpose: str, module_name: str | None = None) -> Any:
    """Import a module of `extra`, or raise an error that gives its install command.

    `module_name` selects another module than the extra's main one.
    """
    candidates = (module_name,) if module_name else _MODULES_BY_EXTRA[extra]
    installed_name = next(filter(find_spec, candidates), None)
    if installed_name is None:
        raise MissingDependencyError(
            f"{purpose} requires {' or '.join(candidates)}",
            f"in the psgcnet checkout, run: pip install '.[{extra}]'",
        )
    return import_module(installed_name)
