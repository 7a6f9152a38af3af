"""Count objects in aerial, drone and crowd images, from one click on each object."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from psgcnet.inference.counter import load
    from psgcnet.kernels import BayesianLoss
    from psgcnet.model.network import PSGCNet

__version__ = "0.2.0"
__all__ = ["BayesianLoss", "PSGCNet", "load"]

# Imported on first use, so that counting with an ONNX file never loads torch.
_LAZY_IMPORTS = {
    "BayesianLoss": "psgcnet.kernels",
    "PSGCNet": "psgcnet.model.network",
    "load": "psgcnet.inference.counter",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'psgcnet' has no attribute {name!r}")
    return getattr(import_module(_LAZY_IMPORTS[name]), name)
