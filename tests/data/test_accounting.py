"""What a dataset declares, what is left out of it, and whether the totals add up."""

import json
import tracemalloc

import numpy as np
import pytest
from PIL import ExifTags, Image

from psgcnet.data import image_index, samples
from psgcnet.data.dataset import read_dataset
from psgcnet.data.formats import limits, read_annotations
from psgcnet.data.summary import summarize_dataset
from psgcnet.errors import InputError
from psgcnet.output_directory import Origin, write_output

SIZE = (40, 20)
CSV = "x,y\n10,10\n30,15\n"
YOLO = "0 0.5 0.5 0.1 0.1\n"


def create_files(stems, suffix=".csv", content=CSV):
    return {f"{stem}.png": SIZE for stem in stems} | {f"{stem}{suffix}": content for stem in stems}


def get_omissions(dataset):
    """Assert that the totals add up, and return the image and point counts by reason."""
    summary = summarize_dataset(dataset)
    used = [split for name, split in summary["splits"].items() if name != "unused"]
    for key in ("images", "points"):
        assert sum(split[key] for split in summary["splits"].values()) == summary[key]
        assert sum(part[key] for part in used + summary["left_out"]) == summary["found"][key]
    return {part["reason"]: (part["images"], part["points"]) for part in summary["left_out"]}


def get_stems(dataset):
    splits = (dataset.split(name) for name in ("train", "val", "test"))
    return ["".join(sample.path.stem for sample in split) for split in splits]


def test_every_omission_is_counted(write_files, run_cli):
    files = create_files("abcde", content="x,y,class\n10,10,cow\n30,15,Cow\n5,5,dog\n")
    files |= {"a.csv": "x,y,class\n10,10,cow\n900,15,cow\n", "f.png": SIZE, "g.csv": CSV}
    directory = write_files(files | {"train.txt": "a\nb\nc\n"})
    dataset = read_dataset(directory, labels=["cow"])
    assert dataset.classes == {"cow": 9, "dog": 4}
    assert get_omissions(dataset) == {
        "unlabeled": (1, 0),
        "missing_image": (0, 2),
        "out_of_bounds": (0, 1),
        "other_class": (0, 4),
        "unlisted": (2, 4),
    }
    output = run_cli("check", directory, "--label", "cow").stdout
    assert "left out, of 6 images and 16 points" in output
    assert "2 images and 4 points in no split list; add them" in output


def test_image_divided_into_regions_counts_once(write_files):
    dataset = read_dataset(write_files({"a.png": (5000, 8), "a.csv": "x,y\n9,4\n2500,4\n4900,4"}))
    assert get_omissions(dataset) == {}
    assert summarize_dataset(dataset)["splits"]["val"] == {"images": 0, "points": 1, "regions": 1}


def test_train_reports_unlisted_images(write_files, run_cli, monkeypatch, tmp_path):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr("psgcnet.train.loop.train", interrupt)
    directory = write_files(create_files("abc") | {"train.txt": "a\n"})
    result = run_cli("train", directory, "--out", tmp_path / "run")
    assert "2 images and 4 points in no split list" in result.stderr


@pytest.mark.parametrize("command", ["check", "train"])
@pytest.mark.parametrize("files", [create_files("ab", content="x,y\n"), create_files(["test/a"])])
def test_nothing_to_train_on_is_error(write_files, run_cli, command, files):
    directory = write_files(files)
    result = run_cli(command, directory)
    assert result.returncode == 1
    assert "nothing to train on" in result.stderr
    read_dataset(directory).raise_for_errors()  # it can still be evaluated on


def test_only_image_with_points_is_trained_on(write_files):
    dataset = read_dataset(write_files(create_files("a") | create_files("b", content="x,y\n")))
    assert get_stems(dataset) == ["ab", "", ""]


def test_isolated_image_whose_labels_do_not_fit_is_skipped(write_files, monkeypatch):
    monkeypatch.setattr(samples, "_MAX_SKIPPED_FRACTION", 0.25)
    directory = write_files(create_files("abcd") | {"d.csv": "x,y\n1,1\n90,90\n99,99"})
    dataset = read_dataset(directory)
    dataset.raise_for_errors()
    assert get_omissions(dataset) == {"out_of_bounds": (0, 2), "invalid": (1, 1)}


def test_repeated_rows_count_once_in_yolo_and_are_reported_elsewhere(write_files):
    directory = write_files(create_files(["yolo/a"], ".txt", YOLO * 2))
    assert get_omissions(read_dataset(directory / "yolo")) == {"repeated": (0, 1)}
    write_files(create_files(["csv/a"], content=CSV * 2))
    (problem,) = read_dataset(directory / "csv").problems
    assert "duplicate points" in problem.cause


def test_yolo_rows_with_confidence_are_reported(write_files):
    dataset = read_dataset(write_files(create_files("a", ".txt", "0 0.5 0.5 0.1 0.1 0.93 1")))
    assert dataset.samples[0].points.tolist() == [[20, 10]]
    assert "may be predictions" in dataset.problems[0].cause


def test_yolo_class_names_come_from_obj_names(write_files):
    files = create_files(["obj_train_data/a"], ".txt", YOLO) | {"obj.names": "cow\nsheep\n"}
    assert read_dataset(write_files(files)).classes == {"cow": 1}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("train: first.txt\nval: [y]\ntest: z", ["ab", "c", "d"]),
        ("path: D:\\data\ntrain: ../x\nval: /home/me/y\ntest: ./z", ["ab", "c", "d"]),
        ("train: [x, z]\nval: y\ntest: y", ["abd", "c", ""]),
    ],
)
def test_splits_come_from_data_yaml(write_files, config, expected):
    files = create_files(["x/a", "x/b", "y/c", "z/d"], ".txt", YOLO)
    files |= {"first.txt": "./x/a.png\n./x/b.png", "data.yaml": f"{config}\nnames: [cow]"}
    assert get_stems(read_dataset(write_files(files))) == expected


def test_visdrone_det_has_splits_classes_and_ignored_regions(write_files):
    files = {}
    for stem, split in zip("abc", ("train", "val", "test-dev"), strict=True):
        root = f"VisDrone2019-DET-{split}"
        files[f"{root}/images/{stem}.png"] = SIZE
        files[f"{root}/annotations/{stem}.txt"] = (
            "0,0,9,9,0,0,0,0\n2,2,2,2,1,1,0,0\n20,8,4,4,1,4,0,0"
        )
        files[f"{root}/labels/{stem}.txt"] = YOLO
    dataset = read_dataset(write_files(files))
    assert (dataset.format, dataset.classes) == ("visdrone-det", {"car": 3})
    assert get_stems(dataset) == ["a", "b", "c"]
    assert get_omissions(dataset) == {"in_ignored_region": (0, 3)}
    assert dataset.samples[0].ignored_regions[0].tolist() == [[0, 0], [9, 0], [9, 9], [0, 9]]


@pytest.mark.parametrize(("attributes", "point_count"), [({}, 1), ({"occluded": False}, 2)])
def test_coco_crowd_is_ignored_region_unless_from_cvat(write_files, attributes, point_count):
    crowd = {"iscrowd": 1, "segmentation": {"size": [20, 40], "counts": [40, 60, 700]}}
    annotations = [
        annotation | {"image_id": 1, "attributes": attributes}
        for annotation in (crowd, {"bbox": [20, 5, 4, 4]})
    ]
    content = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": annotations}
    (sample,) = read_dataset(write_files({"a.png": SIZE, "coco.json": content})).samples
    assert len(sample.points) == point_count
    bounds = [[*region.min(0), *region.max(0)] for region in sample.ignored_regions]
    assert bounds == ([] if attributes else [[2, 0, 5, 20]])


def test_dotdotgoose_ignores_exif_orientation(write_files, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    Image.new("L", SIZE).save(tmp_path / "a.jpg", exif=exif)
    directory = write_files({"a.pnt": {"points": {"a.jpg": {"cow": [{"x": 30, "y": 5}]}}}})
    assert read_dataset(directory).samples[0].points.tolist() == [[10, 15]]


def test_formats_with_equal_counts_need_no_choice(write_files):
    directory = write_files(create_files("a") | {"a.txt": "10 10\n30 15\n"})
    assert read_dataset(directory).format == "csv"


@pytest.fixture
def sequence_directory(write_files):
    """Sequence 2 has labels for 30 frames, and 3 images. A point's x is its frame number."""
    files = {f"sequences/0000{clip}/0000{frame}.png": SIZE for clip in "12" for frame in "123"}
    files["annotations/00001.txt"] = "1,1,5\n2,2,5\n3,3,5\n"
    rows = (f"{frame},0,{frame - 1},4,2,2,1,1,0,0\n" for frame in range(1, 31))
    files["annotations/00002.txt"] = "".join(rows)
    return write_files(files | {"trainlist.txt": "00001", "testlist.txt": "00002"})


def test_subsampled_sequence_is_left_out_without_frame_step(sequence_directory, run_cli):
    assert get_omissions(read_dataset(sequence_directory))["unpaired_frames"] == (3, 30)
    assert "add --frame-step 10" in run_cli("check", sequence_directory).stdout
    with pytest.raises(InputError, match="too few for 3 images at step 20"):
        read_dataset(sequence_directory, frame_step=20).raise_for_errors()


@pytest.mark.parametrize(("frame_step", "expected"), [(10, [1, 11, 21]), (1, [1, 2, 3])])
def test_frame_step_applies_only_to_subsampled_sequences(sequence_directory, frame_step, expected):
    dataset = read_dataset(sequence_directory, frame_step=frame_step)
    assert [sample.points[0, 0] for sample in dataset.samples] == [1, 2, 3, *expected]
    assert [sample.split for sample in dataset.samples] == ["train"] * 3 + ["test"] * 3
    assert (dataset.classes, get_omissions(dataset)["skipped_frames"]) == ({}, (0, 27))


def write_prediction(path, content):
    with write_output(path, Origin("input")) as temporary_path:
        temporary_path.write_bytes(content)


def test_outputs_are_not_images(write_files):
    directory = write_files(create_files("a", ".txt", YOLO) | {"a.overlay.jpg": SIZE})
    write_prediction(directory / "curves.png", (directory / "a.png").read_bytes())
    dataset = read_dataset(directory)
    assert ([sample.name for sample in dataset.samples], dataset.problems) == (["a.png"], [])


def test_predictions_are_labels_only_after_correction(write_files, run_cli):
    directory = write_files({"a.png": SIZE, "b.png": SIZE})
    for stem in "ab":
        write_prediction(directory / f"{stem}.csv", CSV.encode())
    with pytest.raises(InputError, match="own predictions"):
        read_dataset(directory)

    write_files({"a.csv": CSV + "5,5\n"})
    assert get_omissions(read_dataset(directory, unlabelled="empty")) == {"unreviewed": (1, 0)}
    assert "--include-unreviewed" in run_cli("check", directory).stdout
    summary = json.loads(run_cli("check", directory, "--include-unreviewed", "--json").stdout)
    assert summary["points"] == 5


@pytest.mark.parametrize(
    ("image", "label"),
    [("{}/images/a.png", "{}/labels/a.csv"), ("images/{}/rgb/a.png", "labels/{}/a.csv")],
)
def test_matching_is_linear_where_images_share_a_name(tmp_path, monkeypatch, image, label):
    calls = []
    score = image_index._score_candidate
    monkeypatch.setattr(
        image_index, "_score_candidate", lambda *arguments: calls.append(1) or score(*arguments)
    )
    index = image_index.ImageIndex(tmp_path / image.format(number) for number in range(300))
    for number, expected in enumerate(index.paths):
        assert index.find_image("a", tmp_path / label.format(number)) == expected
    assert len(calls) <= 300


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "x,y\n" + "1,2\n" * 200_000),
        ("a.json", '{"points": [' + "[1.5, 2.5]," * 200_000 + "[1, 2]]}"),
        ("a.npy", np.zeros((800_000, 2), np.uint8)),
        ("a.mat", {"annPoints": np.zeros((800_000, 2))}),
    ],
    ids=["csv", "json", "npy", "mat"],
)
def test_point_limit_is_checked_before_parsing(write_files, monkeypatch, name, content):
    monkeypatch.setattr(limits, "MAX_POINTS", 1000)
    path = write_files({name: content}) / name
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="over 1,000 points"):
            read_annotations(path)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_matlab_file_that_crashes_scipy_gives_one_error(write_files):
    directory = write_files(create_files("ab", ".mat", {"annPoints": [[10.0, 10.0]]}))
    content = bytearray((directory / "a.mat").read_bytes())
    content[-24] = 0  # the data type in the tag of the two numbers
    (directory / "a.mat").write_bytes(content)
    dataset = read_dataset(directory)
    (error,) = [problem for problem in dataset.problems if problem.severity == "error"]
    assert error.file == directory / "a.mat"
    assert [sample.name for sample in dataset.samples] == ["b.png"]


@pytest.mark.parametrize("format", [None, "dota", "yolo"])
def test_each_of_two_text_formats_can_be_selected(write_files, format):
    files = {"images/a.png": SIZE, "images/b.png": SIZE, "labels/a.txt": YOLO, "labels/b.txt": ""}
    files |= {"original/a.txt": "1 1 9 1 9 9 1 9 ship 0", "original/b.txt": "gsd:0.2"}
    dataset = read_dataset(write_files(files), format)
    dataset.raise_for_errors()
    assert (dataset.format, len(dataset.samples)) == (format or "dota", 2)
