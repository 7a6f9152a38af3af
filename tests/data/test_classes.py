"""Selecting and grouping classes."""

import pytest

from psgcnet.data.classes import count_classes
from psgcnet.data.dataset import read_dataset
from psgcnet.errors import ParameterError

LABELS = "x,y,label\n5,5,car\n9,9,Car\n15,5,van\n25,5,a=b+c\n35,5,\n"


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([], {"a=b+c": 1, "car": 2, "object": 1, "van": 1}),
        (["VAN", "van"], {"van": 1}),
        (["auto = CAR + van", "a=b+c"], {"a=b+c": 1, "auto": 3}),
        (["car", "Car=van"], {"car": 3}),
    ],
)
def test_groups_count_their_classes(write_files, labels, expected):
    dataset = read_dataset(write_files({"a.png": (40, 40), "a.csv": LABELS}), labels=labels)
    counts = count_classes(dataset.samples[0], dataset.class_groups)
    assert dict(zip(dataset.class_groups, counts, strict=True)) == expected


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["auto=car+bus"], "has no class 'bus'"), (["auto=car+van", "van"], "'van' is in both")],
)
def test_invalid_group_is_refused(write_files, labels, message):
    with pytest.raises(ParameterError, match=message):
        read_dataset(write_files({"a.png": (40, 40), "a.csv": LABELS}), labels=labels)


def test_regions_of_a_large_image_keep_their_classes(write_files):
    labels = "x,y,label\n4000,5,east\n5,5,west\n4001,9,east\n"
    dataset = read_dataset(write_files({"a.png": (4100, 40), "a.csv": labels}))
    regions = dataset.split("train") + dataset.split("val")
    pairs = [
        (x > 2000, name)
        for sample in regions
        for (x, _), name in zip(sample.points, sample.class_names, strict=True)
    ]
    assert len(regions) > 1
    assert sorted(pairs) == [(False, "west"), (True, "east"), (True, "east")]
