"""Several classes, from training to every output."""

import csv
import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import psgcnet
from psgcnet.count.matching import count_matches
from psgcnet.data.dataset import read_dataset
from psgcnet.data.synthetic import generate_synthetic_image
from psgcnet.errors import InputError, ParameterError
from psgcnet.export.pipeline import Target, export
from psgcnet.inference import tiling
from psgcnet.inference.counter import Counter
from psgcnet.media.video import write_video
from psgcnet.model.checkpoint import load_checkpoint
from psgcnet.model.metadata import Metadata
from psgcnet.runtime.torch_runner import create_torch_runner
from psgcnet.train.baseline import list_underfit_classes
from psgcnet.train.loop import train
from psgcnet.train.settings import Settings
from psgcnet.train.setup import choose_classes, create_network

MARKED, PLAIN = "=marked<b>", "plain"  # the first must stay text in every output


def generate_flock(size, seed, sheep_count, marked_count):
    """Return an image in which the first `marked_count` sheep have a red mark, and all points."""
    rgb, points = generate_synthetic_image(size, seed, sheep_count)
    image = Image.fromarray(rgb)
    for point in points[:marked_count]:
        ImageDraw.Draw(image).circle(tuple(point - 0.5), 5, fill=(255, 40, 40))
    return image, points


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    """About one sheep in twelve is marked."""
    directory = tmp_path_factory.mktemp("flock")
    for seed in range(28):
        stem = directory / ("train" if seed < 24 else "test") / f"field_{seed}"
        stem.parent.mkdir(exist_ok=True)
        marked_count = seed % 3
        image, points = generate_flock((160, 128), seed, 9 + seed % 7, marked_count)
        image.save(stem.with_suffix(".png"))
        labels = [MARKED] * marked_count + [PLAIN] * (len(points) - marked_count)
        lines = (f"{x},{y},{label}\n" for (x, y), label in zip(points, labels, strict=True))
        stem.with_suffix(".csv").write_text("x,y,label\n" + "".join(lines))
    return directory


@pytest.fixture(scope="module")
def checkpoint_path(dataset_directory, v1_model_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    init = str(v1_model_directory / "sheep.pth")
    settings = Settings(
        init=init,
        steps=400,
        crop=64,
        batch=4,
        freeze=0,
        learning_rate=2e-3,
        validations=1,
        precision="fp32",
    )
    train(read_dataset(dataset_directory), directory, settings)
    return directory / "best.pth"


@pytest.fixture(scope="module")
def graph_path(checkpoint_path):
    return export(checkpoint_path, checkpoint_path.parent, Target(format="onnx", size=(320, 240)))


@pytest.fixture(scope="module")
def flock():
    return generate_flock((320, 240), 7000, 30, 4)


@pytest.fixture(scope="module")
def expected_counts(checkpoint_path, flock):
    return psgcnet.load(checkpoint_path, "cpu", scale=1)(flock[0]).class_counts


def test_rare_class_is_counted_and_located(checkpoint_path, flock):
    image, points = flock
    result = psgcnet.load(checkpoint_path, "cpu", scale=1)(image)
    assert 2 < result.class_counts[MARKED] < 6  # 4 are marked, and the run is short
    assert result.class_counts[PLAIN] == pytest.approx(26, rel=0.2)
    assert result.density.sum() == pytest.approx(result.count)
    marked_points = result.points[np.equal(result.point_classes, MARKED)]
    assert len(marked_points) <= 5 and count_matches(marked_points, points[:4], 6) >= 3


def test_onnx_and_openvino_give_the_class_counts(graph_path, flock, expected_counts):
    pytest.importorskip("openvino")
    from psgcnet.runtime.openvino_runner import OpenVinoRunner

    for runner in (psgcnet.load(graph_path, "cpu").runner, OpenVinoRunner(graph_path, "fp32")):
        counts = Counter(runner, scale=1)(flock[0]).class_counts
        assert counts == pytest.approx(expected_counts, rel=1e-3)


def test_gpu_runner_gives_the_class_counts(accelerator, checkpoint_path, flock, expected_counts):
    network, metadata, _ = load_checkpoint(checkpoint_path)
    counter = Counter(create_torch_runner(network, metadata, accelerator, "fp32"), scale=1)
    for _ in range(4):  # the last call replays a graph
        assert counter(flock[0]).class_counts == pytest.approx(expected_counts, rel=1e-3)


def test_engine_gives_the_class_counts(
    fake_cuda,
    install_gpus,
    checkpoint_path,
    graph_path,
    flock,
    expected_counts,
    monkeypatch,
    tmp_path,
):
    import fake_tensorrt
    import onnx

    library = fake_tensorrt.create_fake_module("tensorrt", pytest.importorskip("tensorrt_rtx"))
    monkeypatch.setitem(sys.modules, "tensorrt", library)
    monkeypatch.setattr("psgcnet.export.pipeline.export_onnx", lambda *_: onnx.load(graph_path))
    install_gpus(("RTX 4090", 89))
    flock[0].save(tmp_path / "a.png")
    plan_path = export(checkpoint_path, tmp_path, check=tmp_path / "a.png")
    counts = psgcnet.load(plan_path, scale=1)(flock[0]).class_counts
    assert counts == pytest.approx(expected_counts, rel=0.03)  # the engine pads small images


def test_tiles_and_masks_apply_to_every_class(graph_path, flock, expected_counts, monkeypatch):
    monkeypatch.setattr(tiling, "_TILE_SIDE", 256)
    mosaic = Image.new("RGBA", (1024, 240))
    mosaic.paste(flock[0])
    result = psgcnet.load(graph_path, "cpu", scale=1)(mosaic)
    assert result.class_counts == pytest.approx(expected_counts, rel=0.1)
    assert not result.class_density[:, :, 40:].any()


def test_count_writes_classes_in_every_output(
    run_cli, graph_path, flock, expected_counts, write_raster, write_files, tmp_path
):
    import rasterio

    image, _ = flock
    raster_path = write_raster("map.tif", np.asarray(image))
    with write_video(tmp_path / "clip.mp4") as add_frame:
        add_frame(image, 0)
    square = [[[-1000, -1000], [1000, -1000], [1000, 1000], [-1000, 1000], [-1000, -1000]]]
    write_files({"plots.geojson": {"type": "Polygon", "coordinates": square}})
    out = tmp_path / "out"
    options = ["--model", graph_path, "--scale", 1, "--out", out, "--points", "csv", "--json"]
    options += ["--regions", tmp_path / "plots.geojson", "--density", "--overlays", "--report"]
    row, frame = json.loads(run_cli("count", raster_path, tmp_path / "clip.mp4", *options).stdout)

    assert row["classes"] == pytest.approx(expected_counts, rel=1e-3)
    assert row["regions"]["region 1"]["classes"] == pytest.approx(row["classes"])
    with (out / "counts.csv").open(encoding="utf-8-sig") as file:
        cells = [float(record[f"count_{MARKED}"]) for record in csv.DictReader(file)]
    assert cells == pytest.approx(
        [row["classes"][MARKED]] * 2 + [frame["classes"][MARKED]] * 2, abs=1e-3
    )
    with rasterio.open(out / "map.density.tif") as density:
        sums = dict(zip(density.descriptions, density.read().sum((1, 2)), strict=True))
    assert sums == pytest.approx(row["classes"], rel=1e-4)
    frame_sums = np.load(out / "clip.density.npz")["0"].sum((1, 2))
    assert frame_sums == pytest.approx(list(frame["classes"].values()), rel=1e-4)
    for name in ("map.csv", "clip.csv"):
        with (out / name).open() as file:
            assert {record["label"] for record in csv.DictReader(file)} == {f"'{MARKED}", PLAIN}
    assert "<td>=marked&lt;b&gt;</td>" in (out / "report.html").read_text()


def test_eval_scores_each_class(run_cli, graph_path, dataset_directory):
    command = ["eval", graph_path, dataset_directory, "--json"]
    summary = json.loads(run_cli(*command).stdout)
    marked, plain = summary["classes"].values()
    assert marked["mean_count"] == 0.75 and marked["mae"] < 0.5
    assert marked["bias"] + plain["bias"] == pytest.approx(summary["bias"])
    selected = json.loads(run_cli(*command, "--label", "PLAIN").stdout)
    assert list(selected["classes"]) == [PLAIN]
    assert selected["mae"] == pytest.approx(plain["mae"])
    assert "the model has no class 'goat'" in run_cli(*command, "--label", "goat").stderr


def test_fine_tuning_keeps_the_matching_classes(checkpoint_path):
    pretrained = load_checkpoint(checkpoint_path)
    settings = Settings(backbone="mobilenet")
    network = create_network(settings, pretrained, ["PLAIN", "goat", "lamb"])
    assert torch.equal(network.classifier.weight[0], pretrained.network.classifier.weight[1])
    assert not network.classifier.weight[1:].any()
    assert torch.equal(create_network(settings, pretrained).output.weight, network.output.weight)


def test_class_that_does_not_beat_a_constant_is_named(checkpoint_path, dataset_directory):
    samples = read_dataset(dataset_directory).samples
    validation = {"classes": {MARKED: {"mae": 0.7}, PLAIN: {"mae": 0.7}}}
    metadata = replace(load_checkpoint(checkpoint_path).metadata, validation=validation)
    assert list_underfit_classes(metadata, samples, samples) == [MARKED]


def test_merging_and_the_class_limit(dataset_directory):
    dataset = read_dataset(dataset_directory)
    assert choose_classes(dataset, Settings(merge_classes=True)) == {"object": [MARKED, PLAIN]}
    dataset = replace(dataset, class_groups={str(index): [] for index in range(101)})
    with pytest.raises(ParameterError, match=r"101 classes.*merge_classes"):
        choose_classes(dataset, Settings())


@pytest.mark.parametrize("classes", [{"a": []}, ["a", "b"], {"a": [], "b": [1]}])
def test_invalid_classes_are_refused(checkpoint_path, classes):
    content = load_checkpoint(checkpoint_path).metadata.to_dict() | {"classes": classes}
    with pytest.raises(InputError, match="invalid metadata"):
        Metadata.from_dict(content, checkpoint_path)
