"""Add a checkpoint to the package as a bundled model: python export/bundle.py CKPT NAME"""

import shutil
import tempfile
from pathlib import Path

from psgcnet.console import create_application, run_application
from psgcnet.export.pipeline import Target, export
from psgcnet.model.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from psgcnet.runtime import BUNDLED_DIRECTORY


def bundle(source: Path, name: str, interval: Path | None = None) -> None:
    """Store the weights in FP16 for fine-tuning and export, and an FP32 graph for inference.

    --interval names a checkpoint with the same recipe, whose interval calibration is used.
    """
    network, metadata, _ = load_checkpoint(source)
    if interval:
        metadata.validation["interval"] = load_checkpoint(interval).metadata.validation["interval"]
    for parameter in network.parameters():
        parameter.data = parameter.data.half()
    save_checkpoint(BUNDLED_DIRECTORY / f"{name}.pth", Checkpoint(network, metadata))
    with tempfile.TemporaryDirectory() as directory:  # the package ships no sidecar or records
        graph_path = export(name, directory, Target(format="onnx"))
        shutil.copyfile(graph_path, BUNDLED_DIRECTORY / f"{name}.onnx")


if __name__ == "__main__":
    run_application(create_application(bundle))
