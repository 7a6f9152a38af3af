import copy
import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from psgcnet.count.class_selection import select_model_classes
from psgcnet.count.evaluation import (
    ImageMetrics,
    evaluate,
    summarise,
)
from psgcnet.count.matching import count_matches
from psgcnet.count.review import write_review
from psgcnet.count.split_selection import (
    identify_training_images,
    select_split,
)
from psgcnet.data.dataset import read_dataset
from psgcnet.data.records import Sample
from psgcnet.errors import ParameterError
from psgcnet.inference import tiling
from psgcnet.inference.counter import Counter
from psgcnet.media.images import ImageFile, open_image
from psgcnet.model.metadata import merge_classes


def create_sample(image, points, video=None):
    size = (1, 1) if image is None else image.size
    return Sample(
        path=Path("a"), name="a", image=image, points=points, box=(0, 0, *size), video=video
    )


def create_metrics(true_count, count, video=None, interval=None):
    sample = create_sample(None, np.zeros((true_count, 2)), video)
    match_count = min(true_count, count) - 1
    return ImageMetrics(sample, count, interval, (1, 2, 3), count, match_count)


def replace_training_metadata(counter, **training):
    runner = copy.copy(counter.runner)
    runner.metadata = replace(runner.metadata, training=training)
    return Counter(runner)


def test_summary_matches_manual_calculation():
    summary = summarise(
        [create_metrics(10, 13, "011", (9, 17)), create_metrics(20, 16, "017", (14, 18))]
    )
    expected = {
        "mae": 3.5,
        "rmse": 12.5**0.5,
        "bias": -0.5,
        "relative_error": 0.25,
        "coverage": 0.5,
        "precision": 24 / 29,
        "recall": 24 / 30,
        "f_score": 48 / 59,
    }
    assert {name: summary[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("videos", [("011", "017"), ("00011", "00017")])
def test_dronecrowd_sequences_are_summarized_by_attribute(videos):
    summary = summarise([create_metrics(10, 13, videos[0]), create_metrics(20, 16, videos[1])])
    maes = {name: subset["mae"] for name, subset in summary["subsets"].items()}
    assert maes == {"large": 3, "cloudy": 3, "crowded": 3, "small": 4, "night": 4, "sparse": 4}


@pytest.mark.parametrize("videos", [("011", "012"), ("11", "17"), ("0000011", "0000017")])
def test_other_videos_have_no_attributes(videos):
    assert summarise([create_metrics(10, 13, video) for video in videos])["subsets"] == {}


def test_bootstrap_resamples_a_group_together():
    independent = [create_metrics(10, count) for count in [10] * 40 + [20] * 40]
    low, high = summarise(independent)["confidence"]["mae"]
    assert 3.5 < low < high < 6.5
    grouped = [
        replace(image, sample=replace(image.sample, group=f"clip {index // 10}"))
        for index, image in enumerate(independent)
    ]
    low, high = summarise(grouped)["confidence"]["mae"]
    assert low < 2 and high > 8


@pytest.mark.parametrize(
    ("counts", "video"), [([12], None), ([12, 13], None), ([12] * 9, None), (range(9, 30), "clip")]
)
def test_confidence_interval_is_absent_rather_than_too_narrow(counts, video):
    summary = summarise([create_metrics(10, count, video) for count in counts])
    assert summary["confidence"] == dict.fromkeys(["mae", "rmse", "bias", "relative_error"])


def test_ignored_regions_are_excluded(onnx_counter, synthetic_sample):
    rgb, points = synthetic_sample
    sample = create_sample(open_image(rgb), points[points[:, 0] > 160])
    left_half = np.array([[0.0, 0], [160, 0], [160, 240], [0, 240]])
    masked_sample = replace(sample, ignored_regions=[left_half, left_half / 2])
    unmasked, masked = evaluate(onnx_counter, [sample, masked_sample])
    assert unmasked.error > 10
    assert abs(masked.error) < 1.5
    assert masked.point_count - masked.match_count <= 1
    assert masked.game[0] < 3


def test_matching_is_one_to_one_and_maximum():
    assert count_matches(np.array([[0.0, 0], [1, 0]]), np.array([[0.0, 0]]), 5) == 1
    assert count_matches(np.array([[0.0, 0], [4, 0]]), np.array([[1.0, 0], [-3, 0]]), 3) == 2
    assert count_matches(np.empty((0, 2)), np.array([[0.0, 0]]), 5) == 0


def test_game_and_matches_detect_misplaced_objects(onnx_counter, synthetic_sample):
    rgb, points = synthetic_sample
    transposed_points = points[:, ::-1] * (4 / 3, 3 / 4)
    samples = [create_sample(open_image(rgb), labels) for labels in (points, transposed_points)]
    correct, misplaced = evaluate(onnx_counter, samples)
    assert correct.count == misplaced.count
    assert correct.game[1] < 7
    assert misplaced.game[1] > 2 * correct.game[1]
    assert correct.match_count >= 29 > misplaced.match_count


def test_review_reuses_predictions_of_five_worst_images(
    onnx_counter, synthetic_dataset_directory, tmp_path, monkeypatch
):
    samples = read_dataset(synthetic_dataset_directory).split("all")
    metrics = evaluate(onnx_counter, samples)
    largest_errors = sorted(abs(image.error) for image in metrics)[-5:]
    assert sorted(abs(image.error) for image in metrics if image.prediction) == largest_errors

    monkeypatch.delattr(Counter, "count_many")
    monkeypatch.delattr(ImageFile, "decode")
    write_review(metrics, tmp_path)
    names = sorted(path.name for path in tmp_path.glob("worst-*"))
    assert names == [f"worst-{rank}.overlay.jpg" for rank in range(1, 6)]


@pytest.mark.parametrize(
    ("model_classes", "expected_count"),
    [(["sheep"], 1), ([], 3), (["Cow", "horse"], 2), (["horse"], 3)],
)
def test_dataset_is_restricted_to_model_classes(
    onnx_counter, write_files, model_classes, expected_count
):
    labels = "x,y,label\n5,5,sheep\n20,20,cow\n30,30,cow\n"
    dataset = read_dataset(write_files({"a.png": (40, 40), "a.csv": labels}))
    metadata = replace(onnx_counter.runner.metadata, classes=merge_classes(model_classes))
    (sample,) = select_model_classes(dataset, metadata)[0].samples
    assert len(sample.points) == expected_count


def test_default_split_excludes_training_images(onnx_counter, synthetic_dataset_directory):
    assert select_split(read_dataset(synthetic_dataset_directory), onnx_counter)[0] == "test"
    dataset = read_dataset(synthetic_dataset_directory / "train")
    assert select_split(dataset, onnx_counter)[0] == "all"
    trained = replace_training_metadata(onnx_counter, data=dataset.compute_fingerprint())
    assert select_split(dataset, trained)[0] == "val"
    with pytest.raises(ParameterError, match="has no test images"):
        select_split(dataset, onnx_counter, "test")
    with pytest.raises(ParameterError, match="`fold=2`"):
        select_split(dataset, replace_training_metadata(onnx_counter, fold=2))


def test_training_images_are_not_scored_after_a_label_edit(
    onnx_counter, synthetic_dataset_directory, tmp_path, caplog
):
    directory = shutil.copytree(synthetic_dataset_directory / "train", tmp_path / "data")
    dataset = read_dataset(directory)
    counter = replace_training_metadata(
        onnx_counter,
        data=dataset.compute_fingerprint(),
        **identify_training_images(dataset.split("train")),
    )
    expected_names = [sample.name for sample in dataset.split("val")]
    trained_path = dataset.split("train")[0].path
    trained_path.with_suffix(".csv").write_text("x,y\n5,5\n")
    split, samples = select_split(read_dataset(directory), counter)
    assert (split, [sample.name for sample in samples]) == ("val", expected_names)

    assert len(select_split(read_dataset(directory), counter, "all")[1]) == 24
    assert f"was trained on {24 - len(expected_names)} of these 24 images" in caplog.text

    copy_directory = tmp_path / "copy/test"
    copy_directory.mkdir(parents=True)
    for path in (trained_path, trained_path.with_suffix(".csv")):
        shutil.copy(path, copy_directory)
    with pytest.raises(ParameterError, match="trained on every image"):
        select_split(read_dataset(copy_directory.parent), counter)


@pytest.mark.parametrize("clips", ["a", "abc"])
def test_frames_added_to_a_training_clip_are_not_scored(onnx_counter, write_files, clips):
    def write_frames(clip, numbers):
        files = {f"{clip}_frame{number:03d}.png": (24, 24) for number in numbers}
        return write_files(files | {name.replace(".png", ".csv"): "x,y\n20,20" for name in files})

    for clip in clips:
        directory = write_frames(clip, range(1, 21))
    dataset = read_dataset(directory)
    training = identify_training_images(dataset.split("train"))
    if len(clips) > 1:
        write_frames(dataset.split("train")[0].name[0], [21])
    counter = replace_training_metadata(onnx_counter, **training)
    samples = select_split(read_dataset(directory), counter)[1]
    assert [sample.name for sample in samples] == [sample.name for sample in dataset.split("val")]


def test_only_unseen_regions_of_a_divided_image_are_scored(onnx_counter, write_files):
    labels = "x,y\n5,5\n2500,5\n4900,5\n"
    dataset = read_dataset(write_files({"a.png": (5000, 16), "a.csv": labels}))
    training = identify_training_images(dataset.split("train"))
    counter = replace_training_metadata(onnx_counter, **training)
    (sample,) = select_split(dataset, counter)[1]
    assert sample.box == dataset.split("val")[0].box

    declared = replace(dataset, samples=[replace(dataset.samples[0], split="test")])
    with pytest.raises(ParameterError, match="trained on every image"):
        select_split(declared, counter)


def test_eval_reports_flagged_images_and_protects_files(
    run_cli, v1_model_directory, synthetic_dataset_directory, tmp_path, monkeypatch
):
    stitch = tiling.TilePlan.stitch

    def flag_resized_images(plan, outputs):
        result = stitch(plan, outputs)
        return replace(result, out_of_domain=result.scale != 1)

    monkeypatch.setattr(tiling.TilePlan, "stitch", flag_resized_images)
    arguments = ["eval", v1_model_directory / "sheep.onnx", synthetic_dataset_directory]
    arguments += ["--out", tmp_path]
    (tmp_path / "worst-5.overlay.jpg").write_text("mine")
    assert "worst-5.overlay.jpg: is not recorded" in run_cli(*arguments).stderr

    # With this header, the images beside the table are outputs of version 0.1.
    (tmp_path / "pictures.csv").write_bytes(b"\xef\xbb\xbfpicture,true,count,error,matched\r\n")
    process = run_cli(*arguments, "--scale", 0.5)
    assert "out of domain: 4 of 4 images" in process.stdout
    assert "set --scale or --resolution" in process.stderr
    assert len(list(tmp_path.glob("worst-*"))) == 4


def test_eval_command(run_cli, v1_model_directory, synthetic_dataset_directory, tmp_path):
    model = v1_model_directory / "sheep.onnx"
    process = run_cli("eval", model, synthetic_dataset_directory, "--json", "--out", tmp_path)
    summary = json.loads(process.stdout)
    with (tmp_path / "pictures.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))

    samples = read_dataset(synthetic_dataset_directory).split("test")
    assert list(rows[0]) == ["picture", "true", "count", "error", "matched", "out_of_domain"]
    assert [row["picture"] for row in rows] == [sample.name for sample in samples]
    assert summary["images"] == 4
    assert summary["mae"] < 1
    errors = [abs(float(row["error"])) for row in rows]
    assert summary["mae"] == pytest.approx(np.mean(errors), abs=1e-3)
    assert len(list(tmp_path.glob("worst-*"))) == 4
    assert (tmp_path / "counts.plot.png").exists()

    process = run_cli("eval", model, synthetic_dataset_directory / "test")
    assert "split 'all'" in process.stderr
    assert f"{summary['mae']:.2f}" in process.stdout
