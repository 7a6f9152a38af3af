import csv
import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from psgcnet.count.job import count_files
from psgcnet.count.totals import JobTotal
from psgcnet.data.synthetic import generate_synthetic_image


@pytest.fixture(scope="module")
def model_path(v1_model_directory):
    return v1_model_directory / "sheep.onnx"


@pytest.fixture(scope="module")
def rgb():
    return np.asarray(generate_synthetic_image((640, 256), 3, 80)[0])


def compute_total(paths, model_path, **options):
    total = JobTotal()
    for row in count_files(paths, model_path, scale=1, **options):
        total.add_row(row)
    return total


@pytest.fixture
def write_photo(tmp_path, rgb):
    def write(name, north_meters, xmp=None):
        exif = Image.Exif()
        seconds = round(north_meters / 30.9, 3)
        exif[ExifTags.IFD.GPSInfo] = {1: "N", 2: (47.0, 5.0, seconds), 3: "W", 4: (8.0, 1.0, 0.0)}
        Image.fromarray(rgb[:120, :160]).save(tmp_path / name, exif=exif, xmp=xmp)
        return tmp_path / name

    return write


def test_total_and_regions_count_each_place_once(write_raster, rgb, model_path, run_cli, tmp_path):
    expected = compute_total([write_raster("whole.tif", rgb)], model_path).count
    first = write_raster("a.tif", rgb[:, :448])
    second = write_raster("b.tif", rgb[:, 192:], origin=(500096, 3750000))
    ring = [[499990, 3750010], [500400, 3750010], [500400, 3749800], [499990, 3749800]]
    geometry = {"type": "Polygon", "coordinates": [[*ring, ring[0]]]}
    regions_path = tmp_path / "plots.geojson"
    regions_path.write_text(json.dumps({"properties": {"name": "all"}, "geometry": geometry}))
    options = ["--model", model_path, "--out", tmp_path / "out", "--regions", regions_path]

    run_cli("count", second, *options)  # its cached row has no overlap
    process = run_cli("count", first, second, *options, "--report")
    with (tmp_path / "out/counts.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    for region in ("", "all"):
        selected = [row for row in rows if row["region"] == region]
        assert sum(float(row["count"]) for row in selected) > 1.15 * expected
        total = sum(float(row["unique_count"]) for row in selected)
        assert total == pytest.approx(expected, rel=0.03)
    for text in (process.stderr, (tmp_path / "out/report.html").read_text()):
        assert f"Total of 2 images: {total:.1f}" in text and f"in all: {total:.1f}" in text


@pytest.mark.parametrize("options", [{"nodata": 0}, {}])
def test_empty_border_does_not_hide_another_raster(write_raster, rgb, model_path, options):
    whole = write_raster("whole.tif", rgb)
    bordered = np.where(np.arange(640)[:, None] < 320, rgb, 0).astype(np.uint8)
    total = compute_total([write_raster("a.tif", bordered, **options), whole], model_path)
    assert total.count == pytest.approx(compute_total([whole], model_path).count, rel=0.06)


def test_overlap_is_found_across_coordinate_systems(write_raster, rgb, model_path):
    from rasterio.warp import transform

    (x,), (y,) = transform("EPSG:32611", "EPSG:3857", [499900], [3750100])
    large = write_raster("large.tif", rgb, crs="EPSG:3857", origin=(x, y), step=2)
    _, row = count_files([large, write_raster("small.tif", rgb)], model_path, scale=1)
    assert row["count"] > 60 and row["unique"]["count"] == 0


def test_adjacent_tiles_do_not_overlap(write_raster, rgb, model_path):
    paths = [write_raster("a.tif", rgb), write_raster("b.tif", rgb, origin=(500320, 3750000))]
    assert not any("unique" in row for row in count_files(paths, model_path, scale=1))


@pytest.mark.parametrize(
    ("distance", "xmp", "overlaps"),
    [
        (100, None, True),
        (400, None, False),
        (100, b'<x drone-dji:RelativeAltitude="+30.0"/>', False),
        (40, b'<x drone-dji:RelativeAltitude="+30.0" drone-dji:GimbalYawDegree="0"/>', False),
        (40, b'<x drone-dji:RelativeAltitude="+30.0" drone-dji:GimbalYawDegree="-90"/>', True),
    ],
)
def test_overlapping_photos_are_not_added(
    write_photo, model_path, run_cli, tmp_path, distance, xmp, overlaps
):
    paths = [write_photo("a.jpg", 0, xmp), write_photo("b.jpg", distance, xmp)]
    process = run_cli("count", *paths, "--model", model_path)
    assert process.returncode == 0 and process.stdout.count("\n") == 2
    assert ("Total of 2" not in process.stderr) == ("orthomosaic" in process.stderr) == overlaps

    arguments = ["survey", "sample", *paths, "--model", model_path, "--out", tmp_path / "survey"]
    process = run_cli(*arguments)
    assert bool(process.returncode) == ("orthomosaic" in process.stderr) == overlaps
    assert run_cli(*arguments, "--assume-disjoint").returncode == 0
