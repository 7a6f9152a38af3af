"""Settings files, and the outputs for following a run."""

import csv

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from psgcnet.data.dataset import read_dataset
from psgcnet.errors import InputError
from psgcnet.model.checkpoint import load_checkpoint
from psgcnet.train.config_file import format_config, read_config
from psgcnet.train.loop import train
from psgcnet.train.settings import Settings


@given(
    st.builds(
        Settings,
        minutes=st.none() | st.floats(1e-9, 1e20),
        turns=st.none() | st.booleans(),
        init=st.text(st.characters(exclude_categories=["Cs"])),
    )
)
def test_settings_round_trip(tmp_path, settings):
    (tmp_path / "a.toml").write_text(format_config(settings), encoding="utf-8")
    assert Settings(**read_config(tmp_path / "a.toml")) == settings


def test_keys_may_be_typed_like_options(write_files):
    directory = write_files({"a.toml": "\ufeff# mine\r\nLearning-Rate = 1\r\n\r\npsm = false\r\n"})
    assert read_config(directory / "a.toml") == {"learning_rate": 1.0, "psm": False}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("step = 5", "did you mean steps"),
        ('steps = "5"', "steps must be an integer"),
        ("steps = true", "steps must be an integer"),
        ("crop = 100", "crop must be a multiple of 16"),
        ("steps = 1\nSTEPS = 2", "sets steps twice"),
        ("steps: 5", "not TOML"),
        (b"\xff\xfe", "not TOML"),
    ],
)
def test_invalid_file_is_named_with_its_cause(write_files, content, message):
    with pytest.raises(InputError, match=f"a.toml: .*{message}"):
        read_config(write_files({"a.toml": content}) / "a.toml")


def test_saved_settings_repeat_a_run_and_metrics_are_reported(
    run_cli, synthetic_dataset_directory, v1_model_directory, tmp_path
):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    first, second = tmp_path / "first", tmp_path / "second"
    init = str(v1_model_directory / "sheep.pth")
    settings = Settings(init=init, steps=12, crop=32, batch=2, seed=3, device="cpu")
    rows = []
    train(read_dataset(synthetic_dataset_directory), first, settings, on_metrics=rows.append)
    with (first / "metrics.csv").open() as file:
        losses = [float(row["loss"]) for row in csv.DictReader(file)]
    assert [row["step"] for row in rows] == [10, 12] and "val_mae" in rows[-1]
    assert [row["loss"] for row in rows] == pytest.approx(losses)

    options = ["--config", first / "settings.toml", "--out", second, "--tensorboard"]
    assert run_cli("train", synthetic_dataset_directory, *options).returncode == 0
    weights = [load_checkpoint(run / "last.pth").network.state_dict() for run in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    scalars = events.EventAccumulator(str(second / "tensorboard")).Reload().Scalars("loss")
    assert [scalar.value for scalar in scalars] == pytest.approx(losses)
