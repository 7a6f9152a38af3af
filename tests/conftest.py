import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from fast_interpreter import remove_interpreter_overhead
from hypothesis import HealthCheck, settings
from PIL import Image
from scipy.io import savemat

import psgcnet
from psgcnet.data.synthetic import generate_synthetic_image, write_synthetic_dataset

ROOT = Path(__file__).parents[1]
SLOW_DIRECTORIES = {"bench", "export", "kernels", "tests", "train"}

# Triton reads this when the kernels are defined.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):
        remove_interpreter_overhead()
CACHE_DIRECTORY = tempfile.TemporaryDirectory()
os.environ["PSGCNET_CACHE_DIR"] = CACHE_DIRECTORY.name
if os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "accelerator" in item.fixturenames:
            item.add_marker("accelerated")
    # Workers take files in this order, and finish together if the last files are quick.
    items.sort(key=lambda item: item.path.parent.name not in SLOW_DIRECTORIES)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("requires a CUDA GPU")


@pytest.fixture
def accelerator(request):
    """A CUDA GPU if there is one. Otherwise the CPU, with a test double of CUDA."""
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    request.getfixturevalue("fake_cuda")
    return torch.device("cpu")


@pytest.fixture
def fake_cuda(monkeypatch):
    from fake_cuda import install_fake_cuda

    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("the test double of CUDA requires Triton's interpreter")
    return install_fake_cuda(monkeypatch)


@pytest.fixture
def install_gpus(monkeypatch):
    """Return a function that makes the driver report (name, compute capability) pairs."""
    from fake_cuda import install_fake_driver

    from psgcnet.runtime.devices import list_gpus

    yield lambda *gpus: install_fake_driver(monkeypatch, gpus)
    list_gpus.cache_clear()


@pytest.fixture(scope="session")
def project_root():
    return ROOT


@pytest.fixture(scope="session")
def shared_data_directory():
    directory = ROOT.parent / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public sample data is not in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def v1_model_directory():
    """A model for synthetic sheep images, in format version 1."""
    return ROOT / "tests" / "stored" / "v1"


@pytest.fixture(scope="session")
def onnx_counter(v1_model_directory):
    return psgcnet.load(v1_model_directory / "sheep.onnx", "cpu")


@pytest.fixture(scope="session")
def synthetic_sample():
    """A 320x240 synthetic image of 30 sheep, and their points."""
    return generate_synthetic_image((320, 240), 7000, 30)


@pytest.fixture(scope="session")
def synthetic_dataset_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fields")
    write_synthetic_dataset(directory / "train", 24, (160, 128), 12)
    write_synthetic_dataset(directory / "test", 4, (160, 128), 12, seed=50)
    return directory


@pytest.fixture(scope="session")
def run_python():
    """Run Python in a subprocess."""

    def run(*arguments, cwd=None, env=None):
        environment = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)

    return run


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Run the psgcnet command in this process."""
    from psgcnet.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["psgcnet", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return subprocess.CompletedProcess(
            arguments, exit_info.value.code or 0, *capsys.readouterr()
        )

    return run


@pytest.fixture
def write_raster(tmp_path):
    """Write (H, W, bands) values as a GeoTIFF, in strips."""
    rasterio = pytest.importorskip("rasterio")

    def write(name, values, crs="EPSG:32611", origin=(500000, 3750000), step=0.5, **options):
        height, width, count = values.shape
        step_x, step_y = step if isinstance(step, tuple) else (step, step)
        transform = rasterio.Affine(step_x, 0, origin[0], 0, -step_y, origin[1])
        layout = {"driver": "GTiff", "width": width, "height": height, "count": count} | options
        with rasterio.open(
            tmp_path / name, "w", crs=crs, transform=transform, dtype=values.dtype, **layout
        ) as file:
            file.write(values.transpose(2, 0, 1))
        return tmp_path / name

    return write


@pytest.fixture
def write_files(tmp_path):
    """Write files from a mapping of names to contents. A (width, height) gives a random image."""
    random = np.random.default_rng(0)

    def write(files):
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, tuple):
                Image.fromarray(random.integers(256, size=content[::-1], dtype=np.uint8)).save(path)
            elif path.suffix == ".mat":
                savemat(path, content)
            elif path.suffix == ".npy":
                np.save(path, content)
            elif isinstance(content, dict | list):
                path.write_text(json.dumps(content))
            else:
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path

    return write
