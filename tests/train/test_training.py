import csv
import dataclasses
import json
import math
import socket
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch

from psgcnet.data.dataset import read_dataset
from psgcnet.data.synthetic import write_synthetic_dataset
from psgcnet.errors import InputError, OutputExistsError, ParameterError
from psgcnet.model.checkpoint import load_checkpoint
from psgcnet.output_directory import lock_directory
from psgcnet.train import loop, monitor
from psgcnet.train.baseline import BaselineComparison
from psgcnet.train.loop import train
from psgcnet.train.recipes import RECIPES
from psgcnet.train.settings import Settings
from psgcnet.train.trainer import Trainer

SMALL_SETTINGS = Settings(
    backbone="mobilenet", weights="random", crop=32, batch=2, scale=1, steps=30, device="cpu"
)
SMALL_OPTIONS = "--backbone mobilenet --weights random --crop 32 --batch 2 --scale 1 --device cpu"


def load_weights(path):
    return load_checkpoint(path).network.state_dict()


def read_metrics(run):
    with (run / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def test_command_trains_and_eval_reproduces_the_validation_mae(
    run_cli, synthetic_dataset_directory, tmp_path
):
    process = run_cli(
        "train",
        synthetic_dataset_directory,
        "--out",
        tmp_path,
        "--epochs",
        1,
        *SMALL_OPTIONS.split(),
    )
    assert process.returncode == 0
    assert process.stderr.startswith("Training mobilenet on cpu, ")
    assert {p.name for p in tmp_path.glob("[!.]*")} == {
        "best.pth",
        "last.pth",
        "metrics.csv",
        "curves.png",
        "settings.toml",
    }

    metadata = load_checkpoint(tmp_path / "best.pth").metadata
    assert metadata.architecture.context == 32
    assert metadata.domain
    assert load_checkpoint(tmp_path / "last.pth").metadata.domain == metadata.domain
    assert len(metadata.training["image_keys"]) > 15
    assert "warning: " in process.stderr  # the model is useless, but the run is a smoke test
    assert metadata.training["steps"] == math.ceil(
        len(read_dataset(synthetic_dataset_directory).split("train")) / 2
    )
    evaluation = run_cli(
        "eval",
        tmp_path / "best.pth",
        synthetic_dataset_directory,
        "--split",
        "val",
        "--json",
        "--device",
        "cpu",
    )
    assert json.loads(evaluation.stdout)["mae"] == pytest.approx(
        metadata.validation["mae"], rel=1e-6
    )

    before = (tmp_path / "best.pth").read_bytes()
    second_run = run_cli(
        "train", synthetic_dataset_directory, "--out", tmp_path, *SMALL_OPTIONS.split()
    )
    assert second_run.returncode == 1 and "--overwrite" in second_run.stderr
    assert (tmp_path / "best.pth").read_bytes() == before


def test_resumed_run_matches_an_uninterrupted_run(
    synthetic_dataset_directory, tmp_path, monkeypatch
):
    dataset = read_dataset(synthetic_dataset_directory)
    train(dataset, tmp_path / "uninterrupted", SMALL_SETTINGS)

    def interrupt(fraction, status):
        if fraction > 0.5:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "_SAVE_INTERVAL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        train(dataset, tmp_path / "resumed", SMALL_SETTINGS, on_progress=interrupt)
    assert load_checkpoint(tmp_path / "resumed/last.pth").metadata.training["steps"] == 10

    with pytest.raises(ValueError, match="started with `steps` 30, not 40"):
        train(dataset, tmp_path / "resumed", replace(SMALL_SETTINGS, steps=40), resume=True)
    with pytest.raises(ValueError, match="other data"):
        train(
            read_dataset(synthetic_dataset_directory / "test"),
            tmp_path / "resumed",
            SMALL_SETTINGS,
            resume=True,
        )
    train(dataset, tmp_path / "resumed", Settings(device="cpu"), resume=True)
    for name in ("best.pth", "last.pth"):
        actual, expected = (
            load_weights(tmp_path / run / name) for run in ("resumed", "uninterrupted")
        )
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_run_that_version_1_interrupted_resumes(v1_model_directory, tmp_path):
    """The archive has last.pth at step 10 of 20. Most channels are zero, so it compresses."""
    with zipfile.ZipFile(v1_model_directory / "interrupted_run.zip") as archive:
        archive.extractall(tmp_path)
    settings = Settings(device="cpu", precision="fp32")
    metadata = train(read_dataset(tmp_path / "data"), tmp_path / "run", settings, resume=True)
    with (tmp_path / "uninterrupted.csv").open() as file:
        expected = list(csv.DictReader(file))
    assert metadata.training["steps"] == 20
    for name in ("loss", "predicted", "true", "val_mae"):
        actual = float(read_metrics(tmp_path / "run")[-1][name])
        assert actual == pytest.approx(float(expected[-1][name]), rel=1e-3)


def test_minutes_end_the_run_and_drive_the_schedule(
    synthetic_dataset_directory, tmp_path, monkeypatch
):
    clock = iter(range(10**6))
    monkeypatch.setattr(monitor, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    train(
        read_dataset(synthetic_dataset_directory),
        tmp_path,
        replace(SMALL_SETTINGS, steps=None, minutes=0.6),
    )
    rates = [float(row["learning_rate"]) for row in read_metrics(tmp_path)]
    assert len(rates) > 2 and rates == sorted(rates, reverse=True) and rates[-1] == 0


def test_the_defaults_learn_sparse_objects(tmp_path):
    write_synthetic_dataset(tmp_path / "data", 30, (256, 256), max_points=3)
    settings = replace(
        SMALL_SETTINGS,
        crop=96,
        batch=8,
        steps=160,
        validations=1,
        learning_rate=3e-3,
        precision="fp32",
    )
    train(read_dataset(tmp_path / "data"), tmp_path / "run", settings)
    last_rows = read_metrics(tmp_path / "run")[-4:]
    predicted, true, loss = (
        sum(float(r[n]) for r in last_rows) for n in ("predicted", "true", "loss")
    )
    assert 0.6 < predicted / true < 1.4
    assert loss < 2 * true  # the loss of a zero density map


@pytest.mark.parametrize(("value", "cause"), [(math.nan, "not finite"), (0.0, "collapsed to zero")])
def test_a_failed_run_stops_with_its_cause(
    synthetic_dataset_directory, tmp_path, monkeypatch, value, cause
):
    step = Trainer.step

    def corrupt_and_step(trainer, *arguments):
        if trainer.updater.step_count >= 10:
            for parameter in trainer.network.output.parameters():
                parameter.data.fill_(value)
        return step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "step", corrupt_and_step)
    monkeypatch.setattr(loop, "_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(monitor, "_COLLAPSE_ROW_COUNT", 2)
    with pytest.raises(FloatingPointError, match=cause):
        train(
            read_dataset(synthetic_dataset_directory), tmp_path, replace(SMALL_SETTINGS, steps=90)
        )
    assert all(tensor.isfinite().all() for tensor in load_weights(tmp_path / "last.pth").values())


@pytest.mark.accelerated
def test_triton_loss_trains_as_the_reference(synthetic_dataset_directory, tmp_path):
    pytest.importorskip("triton")
    losses = []
    for backend in ("triton", "reference"):
        settings = replace(
            SMALL_SETTINGS, steps=3, loss_backend=backend, device="auto", precision="fp32"
        )
        train(read_dataset(synthetic_dataset_directory), tmp_path / backend, settings)
        losses.append(float(read_metrics(tmp_path / backend)[0]["loss"]))
    assert losses[0] == pytest.approx(losses[1], rel=2e-3 if torch.cuda.is_available() else 1e-4)


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.gpu)])
def test_mixed_precision_runs_convolutions_in_half_precision(
    synthetic_dataset_directory, tmp_path, precision
):
    dtypes = set()

    def record_dtype(module, inputs, output):
        if isinstance(module, torch.nn.Conv2d) and output.requires_grad and output.shape[1] > 1:
            dtypes.add(output.dtype)

    settings = replace(SMALL_SETTINGS, steps=4, precision=precision, device="auto")
    with torch.nn.modules.module.register_module_forward_hook(record_dtype):
        metadata = train(read_dataset(synthetic_dataset_directory), tmp_path, settings)
    assert dtypes == {{"bf16": torch.bfloat16, "fp16": torch.float16}[precision]}
    assert math.isfinite(metadata.validation["mae"])


def test_tiny_images_train_with_rectangular_crops(write_files, tmp_path):
    sizes = {"a": (1, 1), "b": (20, 90), "c": (37, 21)}
    data = write_files(
        {f"{n}.png": size for n, size in sizes.items()}
        | {f"{n}.csv": "x,y\n1,1\n1,1" for n in sizes}
    )
    metadata = train(
        read_dataset(data), tmp_path / "run", replace(SMALL_SETTINGS, steps=3, crop_height=64)
    )
    assert math.isfinite(metadata.validation["mae"])


def test_fine_tuning_starts_from_the_model_and_stores_the_rasters_scale(
    v1_model_directory, synthetic_sample, write_files, write_raster, tmp_path
):
    rgb, points = synthetic_sample
    for name in ("train/a", "val/b"):
        rgb, points = rgb[:, ::-1], points * (-1, 1) + (320, 0)  # duplicates would be dropped
        (tmp_path / name).parent.mkdir()
        write_raster(f"{name}.tif", rgb.astype("uint16") * 257, step=0.25)
        write_files({f"{name}.csv": "x,y\n" + "".join(f"{x},{y}\n" for x, y in points)})
    settings = Settings(
        init=str(v1_model_directory / "sheep.pth"), steps=1, crop=128, freeze=0, device="cpu"
    )
    metadata = train(
        read_dataset(tmp_path), tmp_path / "run", replace(settings, learning_rate=1e-6)
    )
    assert metadata.validation["mae"] < 3
    assert metadata.preprocessing.ground_resolution == pytest.approx(0.25, rel=1e-3)
    assert metadata.preprocessing.white_level == 65535
    assert metadata.training["settings"]["init"] == "sheep.pth"


def test_initial_weights_remain_best_if_fine_tuning_is_worse(
    v1_model_directory, synthetic_dataset_directory, tmp_path
):
    def interrupt(fraction, status):
        raise KeyboardInterrupt

    divergent = replace(
        SMALL_SETTINGS,
        init=str(v1_model_directory / "sheep.pth"),
        context=128,
        steps=3,
        learning_rate=0.1,
    )
    with pytest.raises(KeyboardInterrupt):
        train(read_dataset(synthetic_dataset_directory), tmp_path, divergent, on_progress=interrupt)
    metadata = train(read_dataset(synthetic_dataset_directory), tmp_path, divergent, resume=True)
    assert metadata.training["steps"] == 0 and len(read_metrics(tmp_path)) == 1
    torch.testing.assert_close(
        load_weights(tmp_path / "best.pth"), load_weights(v1_model_directory / "sheep.pth")
    )


def test_initial_weights_not_saved_as_best_when_validation_has_no_points(
    write_files, tmp_path, caplog
):
    files = {"train/a.png": (40, 40), "train/a.csv": "x,y\n9,9", "val/b.png": (48, 40)}
    data = read_dataset(write_files(files | {"val/b.csv": "x,y"}))
    settings = replace(SMALL_SETTINGS, init="crowd", steps=2)
    caplog.set_level("INFO", "psgcnet")
    metadata = train(data, tmp_path / "run", settings)
    assert caplog.messages[1].startswith("step 0") and metadata.training["steps"] == 2


def test_calibration_removes_the_bias(v1_model_directory, synthetic_dataset_directory):
    from psgcnet.train.validation import calibrate_output_scale, compute_validation_metrics

    network, metadata, _ = load_checkpoint(v1_model_directory / "sheep.pth")
    for parameter in network.output.parameters():
        parameter.data *= 0.85
    samples = read_dataset(synthetic_dataset_directory).split("train")
    assert compute_validation_metrics(network, metadata, samples)["bias"] < -0.3
    assert (
        abs(
            compute_validation_metrics(
                calibrate_output_scale(network, metadata, samples), metadata, samples
            )["bias"]
        )
        < 0.02
    )


def test_checkpoints_are_ranked_by_regional_errors(v1_model_directory, synthetic_dataset_directory):
    from psgcnet.train.validation import compute_validation_metrics, is_improvement

    network, metadata, _ = load_checkpoint(v1_model_directory / "sheep.pth")
    samples = read_dataset(synthetic_dataset_directory).split("test")
    mirrored = [replace(sample, points=sample.image.size - sample.points) for sample in samples]
    located, misplaced = (
        compute_validation_metrics(network, metadata, items) for items in (samples, mirrored)
    )
    assert located["mae"] == misplaced["mae"]
    assert is_improvement(located, misplaced) and not is_improvement(misplaced, located)


def test_validation_excludes_ignored_regions(v1_model_directory, synthetic_dataset_directory):
    from psgcnet.train.validation import compute_validation_metrics

    network, metadata, _ = load_checkpoint(v1_model_directory / "sheep.pth")
    sample = max(read_dataset(synthetic_dataset_directory).samples, key=lambda s: len(s.points))
    whole_image = np.array([[0.0, 0], [160, 0], [160, 128], [0, 128]])
    sample = replace(sample, points=np.empty((0, 2)), ignored_regions=[whole_image])
    assert compute_validation_metrics(network, metadata, [sample])["mae"] == 0


@pytest.mark.parametrize("scale", [None, 1.5])
def test_init_keeps_scale_and_resolution_unless_overridden(
    write_files, write_raster, synthetic_sample, tmp_path, scale
):
    import psgcnet

    for name in "ab":
        path = write_raster(f"{name}.tif", synthetic_sample[0][:48, :48], step=0.3)
        write_files({f"{name}.csv": "x,y\n9,9\n30,30\n"})
    settings = replace(SMALL_SETTINGS, init="trees", steps=1, scale=scale)
    train(read_dataset(tmp_path), tmp_path / "run", settings)
    expected = scale or psgcnet.load("trees", "cpu")(path).scale
    assert psgcnet.load(tmp_path / "run/best.pth", "cpu")(path).scale == pytest.approx(expected)


@pytest.mark.parametrize(
    ("density", "message"),
    [(1e-4, "the model counts nothing"), (0.04, "no better than a constant")],
)
def test_run_that_ends_with_a_constant_output_fails(
    run_cli, synthetic_dataset_directory, tmp_path, monkeypatch, density, message
):
    def create_constant_network(*arguments):
        network = create_network(*arguments)
        network.output.weight.data.zero_()
        network.output.bias.data.fill_(density)
        return network

    create_network = loop.setup.create_network
    monkeypatch.setattr(loop.setup, "create_network", create_constant_network)
    monkeypatch.setattr(monitor, "_MIN_STEPS_FOR_FAILURE", 2)
    options = ["--out", tmp_path, "--steps", 2, "--learning-rate", 1e-9, *SMALL_OPTIONS.split()]
    process = run_cli("train", synthetic_dataset_directory, *options)
    assert process.returncode == 1
    assert message in process.stderr
    assert "Next:" not in process.stderr
    assert (tmp_path / "best.pth").exists()


@pytest.mark.parametrize(
    ("mae", "constant_mae", "mean_prediction", "expected"),
    [(20, 40, 100, True), (39, 40, 100, False), (5, 0, 100, True), (88, 100, 12, False)],
)
def test_model_must_beat_the_constant_or_be_accurate(mae, constant_mae, mean_prediction, expected):
    comparison = BaselineComparison(mae, 100, constant_mae, 100, mean_prediction)
    assert comparison.is_model_better == expected


def test_interrupted_overwrite_does_not_resume_the_earlier_run(write_files, tmp_path, monkeypatch):
    def interrupt(fraction, status):
        raise KeyboardInterrupt

    dataset = read_dataset(write_files({"a.png": (40, 40), "a.csv": "x,y\n9,9"}))
    run = tmp_path / "run"
    settings = replace(SMALL_SETTINGS, steps=1)
    train(dataset, run, settings)
    with pytest.raises(ParameterError):
        train(dataset, run, replace(settings, precision="fp16"), overwrite=True)
    assert train(dataset, run, settings, resume=True).training["steps"] == 1

    with pytest.raises(KeyboardInterrupt):
        train(dataset, run, replace(settings, steps=2), overwrite=True, on_progress=interrupt)
    with pytest.raises(InputError, match="belongs to an earlier run"):
        train(dataset, run, Settings(device="cpu"), resume=True)
    assert load_checkpoint(run / "best.pth").metadata.training["steps"] == 1

    def interrupt_after_checkpoint(fraction, status):
        if fraction == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "_SAVE_INTERVAL_SECONDS", 0)
    options = {"overwrite": True, "resume": True}
    settings = replace(settings, steps=11)
    with pytest.raises(KeyboardInterrupt):
        train(dataset, run, settings, **options, on_progress=interrupt_after_checkpoint)
    assert not (run / "best.pth").exists()
    assert train(dataset, run, settings, **options).training["steps"] == 11


@pytest.mark.parametrize("name", ["best.pth", "metrics.csv", "curves.png"])
def test_users_file_is_not_overwritten(synthetic_dataset_directory, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(OutputExistsError, match=name):
        train(read_dataset(synthetic_dataset_directory), tmp_path, SMALL_SETTINGS, overwrite=True)
    assert (tmp_path / name).read_text() == "mine"


def test_second_run_in_a_directory_is_refused(synthetic_dataset_directory, tmp_path):
    with lock_directory(tmp_path), pytest.raises(OutputExistsError, match="in use"):
        train(read_dataset(synthetic_dataset_directory), tmp_path, SMALL_SETTINGS)


RANK_SCRIPT = """
import os, shutil, sys, torch
from psgcnet.cli import main
from psgcnet.train import loop, trainer

step, loop._SAVE_INTERVAL_SECONDS = trainer.Trainer.step, 0

def record_step(self, batch, *rest):
    if self.updater.step_count == 13 and os.environ["RANK"] == "0":
        shutil.copytree(sys.argv[4], sys.argv[4] + "-13")  # what a kill would leave
    result = step(self, batch, *rest)
    state = {"weights": dict(self.network.named_parameters()), "frames": batch.frames}
    if self.updater.step_count == 20:
        torch.save(state, f"{sys.argv[4]}-{os.environ['RANK']}")
    return result

trainer.Trainer.step = record_step
main()
"""


def test_ddp_ranks_end_with_equal_weights_and_resume(
    run_python, synthetic_dataset_directory, tmp_path
):
    (tmp_path / "ranks.py").write_text(RANK_SCRIPT)

    def run_distributed(out, *options):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        process = run_python(
            *("-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"),
            *("--local-addr", "127.0.0.1", "--master-port", port, tmp_path / "ranks.py"),
            *(
                "train",
                synthetic_dataset_directory,
                "--out",
                tmp_path / out,
                "--steps",
                20,
                *SMALL_OPTIONS.split(),
                *options,
            ),
            env={"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
        )
        assert process.returncode == 0, process.stderr
        return process

    assert run_distributed("uninterrupted").stderr.count("with DDP in 2 processes") == 1
    first, second = (torch.load(tmp_path / f"uninterrupted-{rank}") for rank in (0, 1))
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert not first["frames"].equal(second["frames"])

    (tmp_path / "uninterrupted-13").rename(tmp_path / "resumed")
    assert "from step 10" in run_distributed("resumed", "--resume").stderr
    actual, expected = (
        load_weights(tmp_path / run / "last.pth") for run in ("resumed", "uninterrupted")
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_recipes_are_valid_and_options_override_them(
    run_cli, synthetic_dataset_directory, tmp_path
):
    papers = [Settings(**overrides) for name, overrides in RECIPES.items() if name != "default"]
    assert {(s.batch, s.learning_rate, s.backbone) for s in papers} == {(1, 1e-5, "vgg19")}
    options = ["--recipe", "bayesian-ucf-qnrf", "--steps", 2, *SMALL_OPTIONS.split()]
    assert (
        run_cli("train", synthetic_dataset_directory, "--out", tmp_path, *options).returncode == 0
    )
    metadata = load_checkpoint(tmp_path / "best.pth").metadata
    assert (metadata.architecture.psm, metadata.architecture.context) == (False, None)
    assert (metadata.preprocessing.short_side, metadata.training["settings"]["crop"]) == (2048, 32)


def test_the_docs_list_every_setting(project_root):
    docs = (project_root / "docs/training.md").read_text()
    assert [
        f.name for f in dataclasses.fields(Settings) if f"--{f.name.replace('_', '-')}`" not in docs
    ] == []
