import json
import math
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

from psgcnet.data import samples as samples_module
from psgcnet.data.dataset import read_dataset
from psgcnet.data.spacing import compute_neighbor_distances, suggest_scale
from psgcnet.errors import InputError, ParameterError

SIZE = (200, 100)
TWO_POINTS_CSV = "x,y\n10,20\n170,80\n"
ONE_POINT_YOLO = "0 0.5 0.5 0.1 0.1"


def create_files(stems, csv=TWO_POINTS_CSV, size=SIZE):
    """Return the argument of `write_files` for an image and a CSV file per stem."""
    files = {}
    for stem in stems:
        files[f"{stem}.png"] = size
        files[f"{stem}.csv"] = csv
    return files


def create_tiny_files(stems):
    return create_files(stems, csv="x,y\n2,2", size=(4, 4))


def format_csv(points):
    return "x,y\n" + "".join(f"{x},{y}\n" for x, y in points)


def get_names(samples):
    return {sample.name for sample in samples}


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def test_points_within_tolerance_are_clipped_to_image(write_files):
    dataset = read_dataset(write_files(create_files("a", "x,y\n-1.5,20\n201,102\n")))
    assert dataset.samples[0].points.tolist() == [[0, 20], [200, 100]]
    assert dataset.problems == []


PROBLEM_CASES = {
    "nan": (create_files("a", "x,y\n1,2\n\nnan,3\n"), "error", "a.csv, row 4: a coordinate is NaN"),
    "swapped_axes": (
        create_files("a", "x,y\n5,5\n10,150\n20,190\n"),
        "error",
        "a.csv, row 3: x and y appear to be swapped",
    ),
    "many_out_of_bounds": (
        create_files("a", "x,y\n5,5\n300,150\n390,190\n"),
        "error",
        "a.csv, row 3: 2 of 3 points are outside",
    ),
    "one_out_of_bounds": (
        create_files("a", TWO_POINTS_CSV + "900,20\n"),
        "warning",
        "a.csv, row 4: 1 of 3 points are outside",
    ),
    "downscaled_labels": (
        create_files("a", format_csv((index * 3, index * 1.5) for index in range(33))),
        "error",
        "top-left 48% by 48%",
    ),
    "declared_size": (
        {"a.png": SIZE, "a.json": {"shapes": [], "imageWidth": 100, "imageHeight": 50}},
        "error",
        "a.json: labels were made at another size, 100x50",
    ),
    "missing_image": (
        create_files("a") | {"b.csv": TWO_POINTS_CSV},
        "warning",
        "b.csv: 2 points are ignored",
    ),
    "corrupt_image": (create_files("ab") | {"b.png": b"junk"}, "error", "b.png: cannot be read"),
    "malformed_row": (
        create_files("ab") | {"b.csv": "x,y\n1,two\n"},
        "error",
        "b.csv, row 2: has 'two' for y",
    ),
    "unknown_format": (
        create_files("ab") | {"b.csv": "u,v\n1,2\n"},
        "error",
        "b.csv: is not in csv format",
    ),
    "duplicate_labels": (
        create_files("ab") | {"all.csv": "image,x,y\na.png,1,2\n"},
        "error",
        "a.png: is labeled twice",
    ),
    "ambiguous_image": (
        create_files("ab") | {"a.jpg": SIZE},
        "error",
        "a.csv: the image name 'a' matches both",
    ),
    "image_not_georeferenced": (
        {"a.png": SIZE, "a.geojson": {"features": []}},
        "error",
        "a.geojson: has map coordinates",
    ),
}


@pytest.mark.parametrize("case", PROBLEM_CASES)
def test_check_reports_problem(write_files, run_cli, case):
    files, severity, message = PROBLEM_CASES[case]
    directory = write_files(files)
    (problem,) = [item for item in read_dataset(directory).problems if message in str(item)]
    assert problem.severity == severity

    result = run_cli("check", directory, "--json")
    assert result.returncode == {"warning": 0, "error": 1}[severity]
    expected = {
        "severity": severity,
        "file": str(problem.file),
        "row": problem.row,
        "message": problem.message,
    }
    assert expected in json.loads(result.stdout)["problems"]


@pytest.mark.parametrize(
    "case", [case for case, (_, severity, _) in PROBLEM_CASES.items() if severity == "error"]
)
def test_train_stops_on_error(write_files, run_cli, tmp_path, case):
    files, _, message = PROBLEM_CASES[case]
    result = run_cli("train", write_files(files), "--out", tmp_path / "run")
    assert result.returncode == 1
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_raise_for_errors_keeps_path_and_row(write_files):
    directory = write_files(create_files("ab", "x,y\n1,2\nnan,3\n"))
    with pytest.raises(InputError, match="lists 1 more") as raised:
        read_dataset(directory).raise_for_errors()
    assert (raised.value.path, raised.value.row) == (directory / "a.csv", 3)


def test_bug_in_validation_propagates(write_files, monkeypatch):
    def raise_value_error(*arguments):
        raise ValueError("a bug")

    monkeypatch.setattr(samples_module, "convert_annotations_to_pixels", raise_value_error)
    with pytest.raises(ValueError, match=r"^a bug$"):
        read_dataset(write_files(create_files("a")))


@pytest.mark.parametrize("orientation", range(2, 9))
def test_matlab_points_follow_exif_orientation(write_files, tmp_path, orientation):
    image = Image.new("L", SIZE)
    image.putpixel((30, 20), 255)
    image.save(tmp_path / "a.png", exif=create_exif(orientation))
    (sample,) = read_dataset(write_files({"a_ann.mat": {"annPoints": [[30.5, 20.5]]}})).samples

    x, y = sample.points[0].astype(int)
    patch = sample.image.decode().read(sample.box, sample.image.size)
    assert patch.rgb[y, x, 0] == 255


@pytest.mark.parametrize(("point", "expected"), [((30, 20), [30, 20]), ((170, 20), [80, 170])])
def test_csv_points_are_transposed_only_if_out_of_bounds(write_files, tmp_path, point, expected):
    Image.new("L", SIZE).save(tmp_path / "a.jpg", exif=create_exif(6))
    (sample,) = read_dataset(write_files({"a.csv": format_csv([point])})).samples
    assert sample.points.tolist() == [expected]


@pytest.mark.parametrize(
    ("label_files", "unlabelled", "sample_count", "action"),
    [
        ({"a.csv": TWO_POINTS_CSV}, None, 1, "skipped"),
        ({"a.csv": TWO_POINTS_CSV}, "empty", 2, "assumed to have no objects"),
        ({"a.csv": TWO_POINTS_CSV, "train.txt": "a\nb.png"}, None, 2, "assumed to have no objects"),
        ({"a.txt": ONE_POINT_YOLO}, None, 2, "assumed to have no objects"),
        ({"a.txt": ONE_POINT_YOLO}, "skip", 1, "skipped"),
    ],
)
def test_unlabeled_images_are_reported(write_files, label_files, unlabelled, sample_count, action):
    directory = write_files({"a.png": SIZE, "b.png": SIZE} | label_files)
    dataset = read_dataset(directory, unlabelled=unlabelled)
    assert len(dataset.samples) == sample_count
    (problem,) = dataset.problems
    assert problem.file == directory / "b.png"
    assert problem.cause.endswith(f": 1, {action}")


def test_problems_name_parameters_in_python_and_options_in_cli(write_files, run_cli):
    directory = write_files(create_files("a") | {"b.png": SIZE})
    assert '`unlabelled="empty"`' in str(read_dataset(directory).problems[0])
    assert "--unlabelled empty" in run_cli("check", directory).stdout
    assert "--unlabelled empty" in run_cli("check", directory, "--json").stdout


def test_unicode_names_match_and_system_files_are_ignored(write_files):
    files = create_files(["one/été 1", "two/été 1", "人群"]) | {"two/été 1.csv": "x,y\n5,5\n"}
    files |= {"B.JPG": SIZE, "b.csv": "x,y\n", "e\u0301.png": SIZE, "\u00e9.csv": TWO_POINTS_CSV}
    files |= {"Thumbs.db": b"x", "._B.JPG": b"x", "__MACOSX/人群.png": b"x", "notes.txt": "hello"}
    dataset = read_dataset(write_files(files))
    assert dataset.problems == []
    assert {sample.name: len(sample.points) for sample in dataset.samples} == {
        "B.JPG": 0,
        "e\u0301.png": 2,
        "人群.png": 2,
        "one/été 1.png": 2,
        "two/été 1.png": 1,
    }


def test_unknown_layout_error_lists_files_and_supported_layout(write_files):
    directory = write_files({"a.png": SIZE, "b.png": SIZE, "a.h5": b""})
    with pytest.raises(InputError, match=r"found 2 \.png, 1 \.h5 files.*CSV files of the same"):
        read_dataset(directory)


def test_two_complete_formats_require_format_parameter(write_files):
    directory = write_files(create_files("a") | {"a.txt": ONE_POINT_YOLO})
    with pytest.raises(InputError, match="csv and yolo labels; choose with `format`"):
        read_dataset(directory)
    assert read_dataset(directory, format="yolo").samples[0].points.tolist() == [[100, 50]]


def test_labels_select_classes_ignoring_case(write_files, run_cli):
    directory = write_files(create_files("a", "x,y,class\n1,2,car\n3,4,Van\n5,6,van\n"))
    assert "classes: Van (2), car (1)" in run_cli("check", directory).stdout
    assert read_dataset(directory, labels=["van"]).samples[0].points.tolist() == [[3, 4], [5, 6]]
    with pytest.raises(ParameterError, match=r"no class 'bus'; its classes are: Van, car$"):
        read_dataset(directory, labels=["bus"])


@pytest.mark.parametrize("fold", [None, 2])
def test_select_classes_equals_read_dataset_without_reading_files(write_files, fold):
    # The cars alone fail the extent check, so the selection also changes the problems.
    cars = "".join(f"{index * 20},{index * 10},car\n" for index in range(5))
    stems = [f"data/{stem}" for stem in "abcdefghijkl"]
    directory = write_files(create_files(stems, f"x,y,class\n{cars}190,90,van\n")) / "data"
    cars_only = read_dataset(directory, labels=["car"], fold=fold)
    vans_only = read_dataset(directory, labels=["van"], fold=fold)
    all_classes = read_dataset(directory, fold=fold)
    shutil.rmtree(directory)
    assert (len(cars_only.problems), len(all_classes.problems)) == (1, 0)
    assert cars_only.compute_fingerprint() != all_classes.compute_fingerprint()

    for actual, expected, point_count in [
        (all_classes.select_classes(["CAR"]), cars_only, 5),
        (cars_only.select_classes(["van"]), vans_only, 1),
        (cars_only.select_classes([]), all_classes, 6),
    ]:
        assert {len(sample.points) for sample in actual.samples} == {point_count}
        assert actual.counted_classes == expected.counted_classes
        assert actual.problems == expected.problems
        assert actual.compute_fingerprint() == expected.compute_fingerprint()
        for split in ("train", "val", "test"):
            assert get_names(actual.split(split)) == get_names(expected.split(split))


def test_fingerprint_and_hash_splits_match_previous_release(write_files):
    directory = write_files(create_tiny_files(f"IMG_{index}" for index in range(20)))
    dataset = read_dataset(directory)
    assert dataset.compute_fingerprint() == "a678fc8ec7c1c053"
    assert get_names(dataset.split("val")) == {"IMG_3.png", "IMG_13.png", "IMG_17.png"}
    test_fold = read_dataset(directory, fold=1).split("test")
    assert get_names(test_fold) == {"IMG_1.png", "IMG_3.png", "IMG_7.png", "IMG_12.png"}


def test_splits_are_inferred_from_directory_names(write_files):
    files = {}
    for name, point_count in [("train", 1), ("Valid", 2), ("test", 3)]:
        files[f"images/{name}/a.png"] = SIZE
        files[f"labels/{name}/a.csv"] = format_csv([(5, 5)] * point_count)
    dataset = read_dataset(write_files(files))

    for split, name, point_count in [
        ("train", "train", 1),
        ("val", "Valid", 2),
        ("test", "test", 3),
    ]:
        (sample,) = dataset.split(split)
        assert (sample.name, len(sample.points)) == (f"images/{name}/a.png", point_count)


def test_image_in_two_splits_is_reported_and_excluded_from_training(write_files):
    directory = write_files(create_files("abcd") | {"train.txt": "a\nb\nc\n", "test.txt": "c\nd\n"})
    shutil.copyfile(directory / "d.png", directory / "b.png")
    dataset = read_dataset(directory)
    assert get_names(dataset.split("train")) == {"a.png"}
    assert "c.png is in two splits" in str(dataset.problems[0])
    assert "b.png: is the same image as d.png" in str(dataset.problems[1])


def test_adding_images_does_not_reassign_existing_ones(write_files):
    stems = [f"IMG_{index:04d}" for index in range(220)]
    before = read_dataset(write_files(create_tiny_files(stems[:150])))
    after = read_dataset(write_files(create_tiny_files(stems[150:])))
    assert 8 <= len(before.split("val")) <= 22
    for split in ("train", "val"):
        assert get_names(before.split(split)) < get_names(after.split(split))


@pytest.mark.parametrize("pattern", ["{}_{:05d}", "{}/{:03d}", "{}.mp4_frame{}"])
def test_frames_of_one_video_are_in_one_split(write_files, pattern):
    stems = [pattern.format(video, number) for video in "abcd" for number in range(95, 105)]
    dataset = read_dataset(write_files(create_tiny_files(stems)))
    train_videos = {sample.name[0] for sample in dataset.split("train")}
    validation_videos = {sample.name[0] for sample in dataset.split("val")}
    assert train_videos and validation_videos
    assert train_videos.isdisjoint(validation_videos)


def test_dronecrowd_val_data_is_unused(write_files):
    image_info = np.empty((1, 1), object)
    image_info[0, 0] = {"location": np.ones((1, 2))}
    files = {}
    for split, frame in [("train", "001001"), ("train", "002001"), ("val", "011001")]:
        files[f"{split}_data/images/img{frame}.jpg"] = SIZE
        files[f"{split}_data/ground_truth/GT_img{frame}.mat"] = {"image_info": image_info}
    dataset = read_dataset(write_files(files))

    assert [sample.split for sample in dataset.samples] == ["train", "train", "unused"]
    (validation_sample,) = dataset.split("val")
    assert validation_sample.name.startswith("train_data/")


def test_single_large_image_is_split_by_region(write_files):
    points = [(x, y) for x in range(0, 5000, 250) for y in (0, 40)]
    dataset = read_dataset(write_files(create_files("a", format_csv(points), (5000, 40))))
    train_samples, validation_samples = dataset.split("train"), dataset.split("val")
    assert (len(train_samples), len(validation_samples)) == (2, 1)

    regions = train_samples + validation_samples
    assert sum(len(region.points) for region in regions) == len(points)
    for region in regions:
        assert (region.points >= region.box[:2]).all()
        assert (region.points <= region.box[2:]).all()


def test_five_folds_partition_dataset(write_files):
    directory = write_files(create_tiny_files(range(20)))
    folds = [get_names(read_dataset(directory, fold=fold).split("test")) for fold in range(1, 6)]
    assert [len(fold) for fold in folds] == [4] * 5
    assert len(set().union(*folds)) == 20


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"fold": 6}, "`fold` must be from 1 to 5, got 6"),
        ({"fold": 1}, "`fold` requires a dataset without splits"),
        ({"unlabelled": "drop"}, "`unlabelled` must be .* got 'drop'"),
        ({"format": "kitti"}, "unknown format 'kitti'"),
    ],
)
def test_invalid_parameter_is_rejected(write_files, parameters, message):
    with pytest.raises(ParameterError, match=message):
        read_dataset(write_files(create_files(["train/a"])), **parameters)


@pytest.mark.parametrize(
    ("size", "spacing", "point_count", "expected_scale"),
    [
        ((400, 9), 8, 40, 3),
        ((400, 9), 30, 9, 1),
        ((8192, 9), 200, 40, 0.25),
        ((8192, 9), 900, 9, 1),
    ],
)
def test_suggested_scale_follows_spacing(write_files, size, spacing, point_count, expected_scale):
    csv = format_csv((index * spacing, 4) for index in range(point_count))
    dataset = read_dataset(write_files(create_files("a", csv, size)))
    assert suggest_scale(dataset.samples) == expected_scale


def test_check_writes_point_overlay_and_entropy_map(write_files, run_cli, tmp_path):
    directory = write_files(create_files(["data/a"])) / "data"
    Image.new("RGB", SIZE, "blue").save(directory / "a.png")
    assert run_cli("check", directory, "--out", tmp_path / "out", "--entropy").returncode == 0

    red_channel = np.array(Image.open(tmp_path / "out/1-a.points.jpg"))[..., 0]
    assert red_channel[75:86, 165:176].max() > 150  # around the point at (170, 80)
    assert red_channel[45:56, 95:106].max() < 150

    # The posterior is most uncertain at half of the background margin from a point.
    entropy = np.array(Image.open(tmp_path / "out/1-a.entropy.png").convert("L"))
    assert entropy[80, 170 - 7] > entropy[50, 100]


@pytest.mark.parametrize("point_count", [0, 1, 2, 120, 121, 400])
def test_neighbor_distances_match_brute_force(point_count):
    points = np.random.default_rng(point_count).integers(0, 90, (point_count, 2)) + 1e5
    expected = []
    for index, point in enumerate(points):
        others = np.delete(points, index, axis=0)
        expected.append(min((math.dist(point, other) for other in others), default=math.inf))
    np.testing.assert_allclose(compute_neighbor_distances(points), expected, strict=True)
