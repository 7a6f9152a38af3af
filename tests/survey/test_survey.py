import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from psgcnet.data.synthetic import generate_synthetic_image
from psgcnet.errors import InputError
from psgcnet.survey.design import Design
from psgcnet.survey.estimation import estimate_survey
from psgcnet.survey.sampling import sample_survey


def read_samples(directory):
    with (directory / "samples.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write_labels(directory, points_by_input, rows=None):
    for row in read_samples(directory) if rows is None else rows:
        start, stop = np.reshape(
            [int(row[key]) for key in ("left", "top", "right", "bottom")], (2, 2)
        )
        points = points_by_input[row["input"]]
        points = points[((points >= start) & (points < stop)).all(1)] - start
        np.savetxt(directory / row["labels"], points, "%.2f", ",", header="x,y", comments="")


@pytest.fixture(scope="module")
def model_path(v1_model_directory):
    return v1_model_directory / "sheep.onnx"


@pytest.fixture(scope="module")
def field(tmp_path_factory):
    path = tmp_path_factory.mktemp("field") / "<b>field.png"
    rgb, points = generate_synthetic_image((1920, 1600), 1, 900)
    Image.fromarray(np.asarray(rgb)).save(path, compress_level=1)
    return path, {str(path): np.asarray(points)}


@pytest.fixture(scope="module")
def sampled_directory(field, model_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("survey")
    sample_survey([field[0]], directory, model_path, samples=16, scale=1)
    return directory


@pytest.fixture
def directory(sampled_directory, field, tmp_path):
    directory = shutil.copytree(sampled_directory, tmp_path / "survey")
    write_labels(directory, field[1])
    return directory


def test_sample_images_are_the_windows(sampled_directory, field):
    rows = read_samples(sampled_directory)
    assert len({(row["left"], row["top"]) for row in rows}) == len(rows) == 16
    source = Image.open(field[0])
    for row in rows:
        expected = source.crop([int(row[key]) for key in ("left", "top", "right", "bottom")])
        np.testing.assert_array_equal(Image.open(sampled_directory / row["image"]), expected)
        assert not (sampled_directory / row["labels"]).exists()
    with pytest.raises(InputError, match="has 0 labeled samples"):
        estimate_survey(sampled_directory)


def test_estimate_command_reports_total_and_regions(directory, field, run_cli, tmp_path):
    def create_feature(name, left, right):
        ring = [[left, 0], [right, 0], [right, 1600], [left, 1600], [left, 0]]
        return {
            "properties": {"name": name},
            "geometry": {"type": "Polygon", "coordinates": [ring]},
        }

    bounds = [("<i>west", 0, 1800), ("east", 1800, 1920), ("far", 3000, 4000)]
    regions_path = tmp_path / "plots.geojson"
    regions_path.write_text(json.dumps({"features": [create_feature(*item) for item in bounds]}))
    process = run_cli("survey", "estimate", directory, "--json", "--regions", regions_path)
    summary = json.loads(process.stdout)
    (points,) = field[1].values()
    low, high = summary["interval"]
    assert low < len(points) < high < 1.3 * low and summary["labeled_samples"] == 16

    west, east, far = summary["regions"].values()
    assert west["interval"][0] < (points[:, 0] < 1800).sum() < west["interval"][1]
    assert west["model_total"] + east["model_total"] == pytest.approx(summary["model_total"])
    assert east["interval"] is None and far == {"outside": True}
    page = (directory / "report.html").read_text()
    assert "&lt;i&gt;west" in page and "<i>" not in page and f"{summary['total']:,.0f}" in page
    assert f"{low:,.0f} to {high:,.0f}" in run_cli("survey", "estimate", directory).stdout


def test_labels_correct_a_biased_model(directory, field):
    design = Design.load(directory)
    replace(design, class_counts=design.class_counts / 2).save(directory)
    summary = estimate_survey(directory)
    assert summary["model_total"] < 550 < summary["interval"][0] < 900 < summary["interval"][1]


def test_classes_are_estimated_separately(directory):
    design = Design.load(directory)
    counts = design.class_counts * [0.5, 0.5]
    replace(design, classes=["ewe", "lamb"], class_counts=counts).save(directory)
    with pytest.raises(InputError, match="one of ewe, lamb"):
        estimate_survey(directory)
    for path in directory.glob("sample_*.csv"):
        rows = path.read_text().splitlines()[1:]
        path.write_text("x,y,label\n" + "".join(f"{row},Ewe\n" for row in rows))
    summary = estimate_survey(directory)
    ewe, lamb = summary["classes"].values()
    assert ewe["total"] == pytest.approx(900, rel=0.15) and lamb["total"] < 100


def test_skipped_sample_is_reported(directory, run_cli):
    complete = estimate_survey(directory)
    (directory / "sample_003.csv").unlink()
    process = run_cli("survey", "estimate", directory, "--json")
    summary = json.loads(process.stdout)
    assert summary["skipped_samples"] == ["sample_003"] and summary["labeled_samples"] == 15
    assert np.ptp(summary["interval"]) > np.ptp(complete["interval"])
    assert (
        "sample_003" in process.stderr and "sample_003" in (directory / "report.html").read_text()
    )


def test_spreadsheet_labels_give_the_same_total(directory):
    expected = estimate_survey(directory)
    for path in directory.glob("sample_*.csv"):
        text = path.read_text().replace(",", ";").replace(".", ",").upper()
        path.write_text(f"My counts\r\n\r\n{text};\r\n", encoding="utf-8-sig")
    assert estimate_survey(directory) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [("x,y\n5,5\n6,6\n900,5\n", "row 4.*outside"), ("17\n", "no header"), ("x,y\nnan,1\n", "NaN")],
)
def test_invalid_labels_are_refused(directory, content, message):
    (directory / "sample_002.csv").write_text(content)
    with pytest.raises(InputError, match=f"sample_002.csv.*{message}"):
        estimate_survey(directory)


def test_extension_keeps_samples_and_census_is_exact(directory, field, model_path, run_cli):
    rows = read_samples(directory)
    arguments = ["survey", "sample", field[0], "--out", directory, "--model", model_path]
    assert "another model, scale or seed" in run_cli(*arguments, "--seed", 1).stderr
    assert "30 of 30 windows" in run_cli(*arguments, "--scale", 1, "--samples", 99).stdout
    assert read_samples(directory)[:16] == rows
    write_labels(directory, field[1], read_samples(directory)[16:])
    summary = estimate_survey(directory)
    assert summary["interval"] == [900, 900] and summary["samples_to_halve_interval"] == 0


def test_overlapping_rasters_are_surveyed_once(write_raster, model_path, run_cli, tmp_path):
    rgb, points = map(np.asarray, generate_synthetic_image((900, 320), 3, 80))
    first = write_raster("a.tif", rgb[:, :600])
    second = write_raster("b.tif", rgb[:, 250:], origin=(500125, 3750000))
    directory = tmp_path / "survey"
    sample_survey([first, second], directory, model_path, scale=1)
    write_labels(directory, {str(first): points, str(second): points - (250, 0)})
    summary = json.loads(run_cli("survey", "estimate", directory, "--json").stdout)
    assert summary["total"] == 80 and summary["model_total"] == pytest.approx(80, rel=0.1)
    assert "assigned to the first" in (directory / "report.html").read_text()


def test_corrupt_design_gets_one_line(directory, run_cli):
    path = directory / "design.npz"
    path.write_bytes(path.read_bytes()[:200])
    process = run_cli("survey", "estimate", directory)
    assert process.returncode == 1 and process.stderr.count("\n") == 1
    assert "design.npz: is not a survey design" in process.stderr
