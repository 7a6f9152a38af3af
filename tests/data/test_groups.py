"""Images that are not independent stay on one side of the split."""

import shutil

import numpy as np
import pytest
from PIL import Image

from psgcnet.data.dataset import read_dataset

CSV = "x,y\n2,2\n"


def create_files(stems, size=(4, 4)):
    return {f"{stem}.png": size for stem in stems} | {f"{stem}.csv": CSV for stem in stems}


def get_stems(dataset, split):
    return [sample.path.stem for sample in dataset.split(split)]


def assert_pairs_are_together(dataset, pairs):
    samples = {sample.path.stem: sample for sample in dataset.samples}
    validation_stems = get_stems(dataset, "val")
    assert validation_stems
    for first, second in pairs:
        assert samples[first].group == samples[second].group is not None
        assert (first in validation_stems) == (second in validation_stems)


def test_independent_images_have_no_group(write_files):
    dataset = read_dataset(write_files(create_files(["a/x", "b/x", "IMG_1", "IMG_2"], (64, 64))))
    assert {sample.group for sample in dataset.samples} == {None}


def test_identical_files_are_together(write_files):
    pairs = [(f"IMG_{index}", f"{index} copy") for index in range(12)]
    directory = write_files(create_files([stem for pair in pairs for stem in pair]))
    for first, second in pairs:
        shutil.copyfile(directory / f"{first}.png", directory / f"{second}.png")
    assert_pairs_are_together(read_dataset(directory), pairs)


def test_reencoded_copy_with_same_labels_is_grouped(write_files):
    files = {"a.png": (64, 64), "c.png": (64, 64)}
    directory = write_files(files | {f"{stem}.csv": "x,y\n1,2\n30,9\n50,60" for stem in "abc"})
    Image.open(directory / "a.png").save(directory / "b.jpg")
    assert [sample.group for sample in read_dataset(directory).samples] == ["a", "a", None]


@pytest.mark.parametrize(
    ("suffix", "size"), [("jpg", (4, 4)), ("JPEG", (4, 4)), ("png", (4100, 4))]
)
def test_augmented_copies_are_together(write_files, suffix, size):
    pairs = [(f"{stem}_{suffix}.rf.01", f"{stem}_{suffix}.rf.ab") for stem in "abcd"]
    dataset = read_dataset(
        write_files(create_files([stem for pair in pairs for stem in pair], size))
    )
    assert_pairs_are_together(dataset, pairs)


def test_frames_named_after_video_file_are_together(write_files):
    pairs = [(f"DJI_{clip}_MOV-9_jpg.rf.0a", f"DJI_{clip}_MOV-10_jpg.rf.1b") for clip in range(6)]
    dataset = read_dataset(write_files(create_files([stem for pair in pairs for stem in pair])))
    assert_pairs_are_together(dataset, pairs)


@pytest.mark.parametrize("prefix", ["frame_", "IMG_"])
def test_single_clip_is_split_by_time_with_a_gap(write_files, prefix):
    directory = write_files(create_files([f"{prefix}{index}" for index in range(20)]))
    if prefix == "IMG_":  # only the pixels show that these are frames
        scene = np.random.default_rng(0).integers(256, size=(64, 140), dtype=np.uint8)
        for index in range(20):
            Image.fromarray(scene[:, 3 * index : 3 * index + 64]).save(
                directory / f"IMG_{index}.png"
            )
    dataset = read_dataset(directory)
    assert get_stems(dataset, "train") == [f"{prefix}{index}" for index in range(17)]
    assert get_stems(dataset, "val") == [f"{prefix}18", f"{prefix}19"]
    assert [omission.image_count for omission in dataset.list_omissions()] == [1]

    dataset = read_dataset(directory, fold=1)
    train, test = (
        np.array([int(stem.removeprefix(prefix)) for stem in get_stems(dataset, split)])
        for split in ("train", "test")
    )
    assert np.abs(train[:, None] - test).min() > 1


def test_leak_in_declared_split_is_reported(write_files):
    files = create_files(["train/a_jpg.rf.01", "valid/a_jpg.rf.02", "valid/b_jpg.rf.03"])
    (problem,) = read_dataset(write_files(files)).problems
    assert problem.cause.startswith("1 of 2 val images")


def test_image_keys_survive_label_edits_and_moves(write_files):
    root = write_files(create_files([f"before/{stem}" for stem in "abc"]))
    expected = read_dataset(root / "before").compute_image_keys()
    assert len({*expected["train"], *expected["val"]}) == 3
    (root / "before").rename(root / "after")
    write_files({"after/a.csv": "x,y\n1,1\n3,3"})
    assert read_dataset(root / "after").compute_image_keys() == expected
