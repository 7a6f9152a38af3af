import csv
import errno
import json
import os
import shutil
import signal
import threading
from dataclasses import replace

import numpy as np
import pytest
import shapely
from PIL import Image

from psgcnet.count import cluster, images, job
from psgcnet.count.job import count_files
from psgcnet.count.matching import count_matches
from psgcnet.count.point_writers import POINT_FORMATS
from psgcnet.count.task import Wanted
from psgcnet.data.dataset import read_dataset
from psgcnet.data.synthetic import generate_synthetic_image
from psgcnet.errors import InputError, OutputExistsError
from psgcnet.hashing import hash_bytes
from psgcnet.inference import tiling
from psgcnet.inference.counter import Counter
from psgcnet.media.images import ImageFile
from psgcnet.media.video import read_frames
from psgcnet.output_directory import is_unmodified_output


@pytest.fixture
def model_path(v1_model_directory):
    return v1_model_directory / "sheep.onnx"


@pytest.fixture
def image_directory(tmp_path):
    """Four images with 3, 7, 11 and 15 objects, and a macOS metadata file."""
    directory = tmp_path / "images"
    (directory / "sub").mkdir(parents=True)
    for seed, name in enumerate(["a.jpg", "a.png", "sub/a.jpg", "sub/人群 é.JPG"]):
        rgb, _ = generate_synthetic_image((160, 128), seed, 3 + 4 * seed)
        Image.fromarray(rgb).save(directory / name)
    (directory / "._a.jpg").write_bytes(b"metadata")
    return directory


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_count(run_cli, model_path, output_directory):
    def run(*arguments, model=model_path):
        options = ["--model", model, "--device", "cpu", "--out", output_directory, "--json"]
        process = run_cli("count", *arguments, *options)
        return process, json.loads(process.stdout or "null")

    return run


@pytest.fixture
def record_calls(monkeypatch):
    """Wrap a function, and return the list of the threads that call it."""

    def record(owner, name):
        function = getattr(owner, name)
        threads = []

        def wrapper(*arguments, **keywords):
            threads.append(threading.current_thread())
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, wrapper)
        return threads

    return record


def read_csv(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write_triangle_region(path, name, side):
    geometry = {"type": "Polygon", "coordinates": [[[0, 0], [side, 0], [0, side]]]}
    feature = {"properties": {"name": name}, "geometry": geometry}
    path.write_text(json.dumps({"features": [feature]}))
    return path


def write_video(path, frames, rotation=0):
    av = pytest.importorskip("av")
    with av.open(str(path), "w", options={"movflags": "+faststart"}) as container:
        stream = container.add_stream("libx264", 10, {"crf": "10"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        if rotation:
            stream.set_display_rotation(rotation)
        for rgb in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb))))
        container.mux(stream.encode())
    return path


def generate_frames(counts):
    return [generate_synthetic_image((160, 128), 0, count)[0] for count in counts]


def test_bad_input_is_reported_and_others_are_counted(
    run_count, image_directory, output_directory, tmp_path
):
    (image_directory / "cut.jpg").write_bytes((image_directory / "a.jpg").read_bytes()[:900])
    missing_path = tmp_path / "missing.jpg"
    process, rows = run_count(image_directory, missing_path, "--overlays", "--density", "--report")
    assert process.returncode == 1
    assert "cut.jpg: cannot be read" in process.stderr
    assert rows[-1] == {"input": str(missing_path), "error": "no such file; check the path"}
    assert sum("error" in row for row in rows) == 2
    counts = [row["count"] for row in rows if "count" in row]
    assert counts == pytest.approx([3, 7, 11, 15], rel=0.2)

    records = read_csv(output_directory / "counts.csv")
    assert ",".join(records[0]) == (
        "input,frame,time,region,count,low,high,per_hectare,error,"
        "scale,out_of_domain,out_of_domain_fraction,outside,warning,unique_count,overlaps"
    )
    assert [record["input"] for record in records] == [row["input"] for row in rows]
    density_sums = sorted(np.load(path).sum() for path in output_directory.rglob("*.npy"))
    assert density_sums == pytest.approx(counts)
    assert len(list(output_directory.rglob("*.overlay.jpg"))) == 4
    assert (output_directory / "report.html").read_text().count("<img") == 4


def test_images_share_one_count_many_call_and_are_decoded_once(
    image_directory, model_path, output_directory, record_calls
):
    write_video(image_directory / "b.mp4", generate_frames([2, 4]))
    count_many_calls = record_calls(Counter, "count_many")
    decode_calls = record_calls(ImageFile, "decode")
    save_points_calls = record_calls(images, "_write_points")
    fractions = []
    options = Wanted(overlays=True, points="csv", report=True)
    rows = count_files(
        [image_directory],
        model_path,
        options,
        out=output_directory,
        device="cpu",
        on_progress=fractions.append,
    )
    assert [row["count"] for row in rows] == pytest.approx([3, 7, 2, 4, 11, 15], rel=0.2)
    assert len(count_many_calls) == 2  # the images, and the video
    assert len(decode_calls) == 4
    assert len(save_points_calls) == 4
    assert threading.current_thread() not in save_points_calls
    assert fractions == sorted(fractions)
    assert fractions[-1] == pytest.approx(1)


@pytest.mark.parametrize("name", ["a.png", "video.mp4"])
def test_bug_propagates_instead_of_becoming_error_row(
    image_directory, model_path, output_directory, monkeypatch, name
):
    def raise_value_error(*arguments, **keywords):
        raise ValueError("a bug")

    write_video(image_directory / "video.mp4", generate_frames([2]))
    monkeypatch.setattr(Image.Image, "paste", raise_value_error)
    options = Wanted(overlays=True)
    with pytest.raises(ValueError, match="a bug"):
        list(count_files([image_directory / name], model_path, options, out=output_directory))


@pytest.mark.parametrize("format", ["geojson", "gpkg"])
def test_map_points_without_georeference_keep_the_count(
    run_count, image_directory, model_path, output_directory, format
):
    path = image_directory / "a.png"
    (row,) = count_files([path], model_path, Wanted(points=format), out=output_directory)
    assert row["count"] == pytest.approx(7, rel=0.2)
    assert row["warning"].endswith('; use `points="csv"`')
    process, (row,) = run_count(path, "--points", format)
    assert process.returncode == 0
    assert row["warning"] == f"is not georeferenced, so it has no {format} file; use --points csv"
    assert f"{path}: {row['warning']}" in process.stderr


def test_names_are_escaped_in_csv_and_html(
    run_count, image_directory, output_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(image_directory)
    name = "=1+<script>.jpg"
    shutil.copy("a.jpg", name)
    regions_path = write_triangle_region(tmp_path / "regions.json", "@<svg>", 99)
    run_count(name, "--regions", regions_path, "--report")
    records = read_csv(output_directory / "counts.csv")
    assert [(record["input"], record["region"]) for record in records] == [
        (f"'{name}", ""),
        (f"'{name}", "'@<svg>"),
    ]
    page = (output_directory / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "&lt;svg&gt;" in page
    assert "<script" not in page
    assert "<svg" not in page


def test_cached_inputs_are_skipped_and_keep_their_thumbnails(
    run_count, image_directory, output_directory, monkeypatch
):
    _, expected_rows = run_count(image_directory, "--report")
    expected_page = (output_directory / "report.html").read_text()
    (output_directory / "report.html").unlink()
    monkeypatch.delattr(Counter, "count_many")
    process, rows = run_count(image_directory, "--report")
    assert rows == expected_rows
    assert "4 of 4 inputs are already done" in process.stderr
    assert (output_directory / "report.html").read_text() == expected_page


def test_cache_is_invalidated_by_input_outputs_options_and_model(
    run_count, image_directory, output_directory, model_path, tmp_path
):
    bitmap_path = image_directory / "b.bmp"
    Image.new("RGB", (64, 64)).save(bitmap_path)
    status = bitmap_path.stat()
    run_count(image_directory, "--overlays")

    # The new pixels have the same file size and modification time.
    Image.fromarray(generate_synthetic_image((64, 64), 0, 3)[0]).save(bitmap_path)
    os.utime(bitmap_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    (output_directory / "sub/a.overlay.jpg").unlink()
    process, rows = run_count(image_directory, "--overlays")
    assert "3 of 5" in process.stderr
    assert rows[2]["count"] > 1

    other_model_path = tmp_path / "other.onnx"
    other_model_path.write_bytes(model_path.read_bytes().replace(b'"scale": 1.0', b'"scale": 2.0'))
    for model in (model_path, other_model_path):
        process, _ = run_count(image_directory, "--overlays", "--density", model=model)
        assert process.returncode == 0
        assert "already done" not in process.stderr


def test_cache_is_invalidated_by_changed_regions(run_count, image_directory, tmp_path):
    counts = []
    for side in (4, 999):
        regions_path = write_triangle_region(tmp_path / "regions.json", "a", side)
        _, (row,) = run_count(image_directory / "a.png", "--regions", regions_path)
        counts.append(row["regions"]["a"]["count"])
    assert counts == pytest.approx([0, row["count"]], abs=0.05)


def test_full_disk_ends_job_and_leaves_no_incomplete_output(
    run_count, image_directory, output_directory, monkeypatch
):
    def fail_to_save(path, values):
        path.write_bytes(b"truncated")
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    monkeypatch.setattr(np, "save", fail_to_save)
    process, _ = run_count(image_directory, "--density")
    assert process.returncode == 1
    assert "No space left" in process.stderr
    file_names = [path.name for path in output_directory.rglob("*") if path.is_file()]
    assert set(file_names) - {".lock"} == {"counts.partial.csv"}


def test_inputs_are_never_overwritten(run_cli, model_path, image_directory):
    directory = image_directory / "sub"
    options = ["--model", model_path, "--out", directory, "--overlays"]
    for _ in range(2):
        assert len(run_cli("count", directory, *options).stdout.splitlines()) == 2
    process = run_cli("count", directory / "a.jpg", directory / "a.overlay.jpg", *options)
    assert process.returncode == 1
    assert "would be overwritten" in process.stderr


@pytest.mark.parametrize("format", ["csv", "labelme"])
def test_points_are_valid_labels_and_edits_are_preserved(
    run_count, image_directory, output_directory, tmp_path, format
):
    _, rows = run_count(image_directory, "--points", format)
    for path in output_directory.rglob(f"*{POINT_FORMATS[format].suffix}"):
        if path.name != "counts.csv":
            path.write_text(path.read_text() + "\n")  # unedited predictions are not labels
    point_counts = [len(sample.points) for sample in read_dataset(tmp_path, format).samples]
    assert point_counts == [round(row["count"]) for row in rows]

    (edited_path,) = (output_directory / "sub").glob("a.*")
    edited_path.write_text("edited")
    process, _ = run_count(image_directory, "--points", format, "--density")
    assert process.stderr.count("may hold your edits") == 4
    assert edited_path.read_text() == "edited"


@pytest.mark.parametrize("crs", ["EPSG:32611", "EPSG:32611+5703"])
def test_raster_gives_georeferenced_density_and_points(
    run_count, write_raster, synthetic_sample, output_directory, tmp_path, crs
):
    import rasterio

    rgb, true_points = synthetic_sample
    _, (row,) = run_count(write_raster("a.tif", rgb, crs), "--density", "--points", "geojson")
    density_path = output_directory / "a.density.tif"
    with rasterio.open(density_path) as density:
        assert density.read().sum() == pytest.approx(row["count"])
        assert tuple(density.bounds) == (500000, 3750000 - 120, 500160, 3750000)
    features = json.loads((output_directory / "a.geojson").read_text())["features"]
    assert features[0]["geometry"]["coordinates"] == pytest.approx([-117, 33.89], abs=0.01)

    density_path.unlink()
    with (output_directory / "a.geojson").open("a") as file:
        file.write("\n")  # unedited predictions are not labels
    (sample,) = read_dataset(tmp_path, "geojson").samples
    assert count_matches(sample.points, true_points, 4) >= 28


@pytest.mark.parametrize("rotation", [0, 90])
def test_video_gives_count_and_time_for_each_frame(run_count, output_directory, tmp_path, rotation):
    frames = generate_frames([2, 4, 6, 8, 10])
    stored_frames = [np.rot90(frame, -rotation // 90) for frame in frames]
    path = write_video(tmp_path / "v.mp4", stored_frames, rotation)
    decoded = next(read_frames(path)).image.decode().patch.rgb
    assert np.abs(decoded.astype(int) - frames[0]).mean() < 5

    _, rows = run_count(path, "--every", 2, "--overlays", "--report")
    assert [(row["frame"], row["time"]) for row in rows] == [(0, 0), (2, 0.2), (4, 0.4)]
    assert [row["count"] for row in rows] == pytest.approx([2, 6, 10], rel=0.2)

    overlay_frames = list(read_frames(output_directory / "v.overlay.mp4"))
    assert [frame.time for frame in overlay_frames] == pytest.approx([0, 0.2, 0.4])
    assert overlay_frames[0].image.size == (160, 128)
    assert (output_directory / "v.plot.png").exists()
    page = (output_directory / "report.html").read_text()
    assert "on average in 3 frames" in page
    assert page.count("<img") == 1


def test_abandoned_video_leaves_no_output_or_receipt(model_path, output_directory, tmp_path):
    path = write_video(tmp_path / "v.mp4", generate_frames([2]) * 40)
    rows = count_files([path], model_path, Wanted(overlays=True), out=output_directory)
    assert "count" in next(rows)
    rows.close()
    file_names = [path.name for path in output_directory.rglob("*") if path.is_file()]
    assert set(file_names) - {".lock"} == {"counts.partial.csv"}


def test_truncated_video_and_playlist_are_errors(run_count, tmp_path):
    frames = [generate_synthetic_image((64, 64), seed, 3)[0] for seed in range(20)]
    content = write_video(tmp_path / "v.mp4", frames).read_bytes()
    (tmp_path / "truncated.mp4").write_bytes(content[: len(content) // 2])
    (tmp_path / "playlist.mp4").write_text("ffconcat version 1.0\nfile v.mp4\n")
    for name in ("truncated.mp4", "playlist.mp4"):
        process, rows = run_count(tmp_path / name)
        assert process.returncode == 1
        assert "copy it again" in rows[-1]["error"]


def test_video_gives_points_and_density_of_each_frame(run_count, output_directory, tmp_path):
    path = write_video(tmp_path / "v.mp4", generate_frames([2, 4, 6]))
    _, rows = run_count(path, "--every", 2, "--points", "csv", "--density")
    points = read_csv(output_directory / "v.csv")
    expected_frames = [str(row["frame"]) for row in rows for _ in range(round(row["count"]))]
    assert [point["frame"] for point in points] == expected_frames
    assert points[-1]["time"] == "0.2"
    with np.load(output_directory / "v.density.npz") as densities:
        sums = {int(frame): density.sum() for frame, density in densities.items()}
    assert sums == pytest.approx({row["frame"]: row["count"] for row in rows})

    process, rows = run_count(path, "--points", "labelme")
    assert len(rows) == 3
    assert process.stderr.count("a video has no labelme file; use --points csv") == 1


def test_bad_frames_and_truncation_lose_no_other_frame(
    run_count, output_directory, tmp_path, monkeypatch
):
    def read_damaged_video(counter, path, frame_step):
        for frame in read_frames(path):
            if frame.number in (0, 2, 4):
                frame = frame._replace(image=None, error=InputError("is corrupt", path=path))
            yield frame
        raise InputError("is truncated", path=path)

    monkeypatch.setattr(Counter, "read_video", read_damaged_video)
    path = write_video(tmp_path / "v.mp4", generate_frames([3]) * 5)
    process, rows = run_count(path, "--overlays", "--report")
    assert process.returncode == 1
    assert [row.get("frame") for row in rows] == [0, 1, 2, 3, 4, None]
    assert [row["frame"] for row in rows if "count" in row] == [1, 3]
    assert "v.mp4, frame 2: is corrupt" in process.stderr
    assert len(list(read_frames(output_directory / "v.overlay.mp4"))) == 2
    page = (output_directory / "report.html").read_text()
    for text in ("on average in 2 frames", "cannot be decoded: 3", "is truncated", "<img"):
        assert text in page


def test_every_input_that_is_not_counted_is_named(run_count, tmp_path):
    directory = tmp_path / "mixed"
    directory.mkdir()
    image = Image.fromarray(generate_frames([3])[0])
    image.save(directory / "pages.tif", save_all=True, append_images=[image, image])
    image.save(directory / "photo.jpg")
    image.save(directory / "mine.overlay.jpg")
    for name in ("photo.DNG", "raw.nef", "notes.txt"):
        (directory / name).write_text("content")
    process, (pages, photo, raw) = run_count(directory)
    assert process.returncode == 1
    assert pages["warning"] == "not counted: pages 2 to 3"
    assert "count" in pages and "count" in photo
    assert raw["input"].endswith("raw.nef") and ".nef format is not supported" in raw["error"]
    assert "photo.DNG: not counted" in process.stderr
    assert "mine.overlay.jpg: not counted" in process.stderr
    assert "notes.txt" not in process.stderr


def test_region_outside_the_image_has_no_count(
    run_cli, model_path, image_directory, output_directory, tmp_path
):
    geometry = {"type": "Polygon", "coordinates": [[[900, 900], [999, 900], [900, 999]]]}
    regions_path = tmp_path / "regions.json"
    regions_path.write_text(json.dumps({"features": [{"id": "far", "geometry": geometry}]}))
    options = ["--model", model_path, "--regions", regions_path, "--report"]
    process = run_cli("count", image_directory / "a.png", *options, "--out", output_directory)
    assert process.stdout.splitlines()[1].split() == ["outside", "far"]
    record = read_csv(output_directory / "counts.csv")[1]
    assert (record["count"], record["outside"]) == ("", "True")
    assert "<td>outside</td>" in (output_directory / "report.html").read_text()


@pytest.mark.parametrize("format", ["csv", "labelme", "geojson", "gpkg"])
def test_points_have_the_class_name(
    run_count, onnx_counter, write_raster, synthetic_sample, output_directory, monkeypatch, format
):
    pyogrio = pytest.importorskip("pyogrio")
    metadata = replace(onnx_counter.runner.metadata, classes={"ewe, adult": []})
    monkeypatch.setattr(onnx_counter.runner, "metadata", metadata)
    monkeypatch.setattr(job, "load", lambda *arguments, **options: onnx_counter)
    rgb, true_points = synthetic_sample
    inputs = [write_raster("a.tif", rgb), write_raster("blank.tif", np.zeros_like(rgb))]
    process, (row, _) = run_count(*inputs, "--points", format)
    assert process.returncode == 0
    path = output_directory / f"a{POINT_FORMATS[format].suffix}"
    if format == "labelme":
        labels = [shape["label"] for shape in json.loads(path.read_text())["shapes"]]
    else:
        info, _, geometries, fields = pyogrio.raw.read(path, columns=["label"])
        labels = list(fields[0])
    assert labels == ["ewe, adult"] * round(row["count"])
    if format == "gpkg":
        assert info["crs"] == "EPSG:32611"
        coordinates = shapely.get_coordinates(shapely.from_wkb(geometries))
        assert count_matches((coordinates - (500000, 3750000)) * (2, -2), true_points, 4) >= 28


def test_out_of_domain_inputs_are_flagged_in_every_output(
    run_cli, model_path, image_directory, output_directory, monkeypatch
):
    stitch = tiling.TilePlan.stitch

    def flag_dense_images(plan, outputs):
        result = stitch(plan, outputs)
        is_flagged = result.count > 9
        fraction = 0.75 if is_flagged else 0.0
        return replace(result, out_of_domain=is_flagged, out_of_domain_fraction=fraction)

    monkeypatch.setattr(tiling.TilePlan, "stitch", flag_dense_images)
    write_video(image_directory / "b.mp4", generate_frames([2, 2, 2, 14]))
    for _ in range(2):  # the second job reads the cache
        options = ["--model", model_path, "--out", output_directory, "--report"]
        process = run_cli("count", image_directory, *options)
        assert process.returncode == 0
        assert process.stdout.count("OUT OF DOMAIN  (75.0% of the area") == 3
        assert process.stderr.count("set --scale or --resolution") == 1
        assert "b.mp4: 1 of 4 frames (25%) are out of domain" in process.stderr
    flags = [record["out_of_domain"] for record in read_csv(output_directory / "counts.csv")]
    assert flags == ["False"] * 5 + ["True"] * 3
    page = (output_directory / "report.html").read_text()
    assert page.count("Out of domain") == 3
    assert "--init" in page


def test_scale_is_applied_and_replaces_stale_outputs(run_count, image_directory, output_directory):
    path = image_directory / "a.png"
    density_path = output_directory / "a.density.npy"
    _, (row,) = run_count(path, "--density", "--points", "csv", "--report")
    assert row["scale"] == 1
    run_count(path, "--overlays")
    assert density_path.exists()  # it still belongs to this count
    assert (output_directory / "report.html").exists()

    (output_directory / "a.csv").write_text("x,y\n1,1\n")
    process, (row,) = run_count(path, "--scale", 0.5)
    assert row["scale"] == 0.5
    assert sorted(path.name for path in output_directory.glob("[!.]*")) == ["a.csv", "counts.csv"]
    run_count(path, "--scale", 0.5, "--density")
    assert np.load(density_path).shape == (8, 10)
    process, _ = run_count(path, "--resolution", 0.5)
    assert "--resolution requires a model that was trained on georeferenced" in process.stderr


def test_cache_is_invalidated_by_a_sidecar_file(run_count, image_directory):
    run_count(image_directory / "a.png")
    (image_directory / "a.pgw").write_text("1\n0\n0\n-1\n0\n0\n")
    assert "already done" not in run_count(image_directory / "a.png")[0].stderr


@pytest.mark.parametrize(
    "name", ["counts.csv", "counts.partial.csv", "report.html", "a.overlay.jpg", "a.density.npy"]
)
def test_users_file_is_never_overwritten(run_count, image_directory, output_directory, name):
    output_directory.mkdir()
    (output_directory / name).write_text("mine")
    process, _ = run_count(image_directory / "a.png", "--report", "--overlays", "--density")
    assert process.returncode == 1
    assert name in process.stderr
    assert (output_directory / name).read_text() == "mine"


def test_results_of_other_inputs_are_preserved(run_count, image_directory, output_directory):
    run_count(image_directory / "a.jpg", "--density")
    expected = {path: path.read_bytes() for path in output_directory.glob("[!.]*")}
    process, _ = run_count(image_directory / "sub/a.jpg", "--density")
    assert process.returncode == 1
    assert "has the same output name" in process.stderr
    assert {path: path.read_bytes() for path in output_directory.glob("[!.]*")} == expected

    for _ in range(2):
        assert run_count(image_directory / "sub/人群 é.JPG")[0].returncode == 0
    (archive_path,) = output_directory.glob("counts.*.csv")
    assert archive_path.read_bytes() == expected[output_directory / "counts.csv"]


def test_edits_made_during_the_job_are_preserved(image_directory, model_path, output_directory):
    inputs = [image_directory / "a.png"]
    list(count_files(inputs, model_path, Wanted(points="csv"), out=output_directory))
    paths = [output_directory / "a.csv", output_directory / "counts.csv"]

    def edit_outputs(fraction):
        for path in paths:
            path.write_text("edited")

    options = Wanted(points="csv", density=True)
    rows = count_files(inputs, model_path, options, out=output_directory, on_progress=edit_outputs)
    assert "may hold your edits" in next(rows)["error"]
    with pytest.raises(OutputExistsError, match=r"counts\.csv"):
        next(rows)
    assert [path.read_text() for path in paths] == ["edited", "edited"]
    assert len(read_csv(output_directory / "counts.partial.csv")) == 1


def test_interrupted_job_accepts_its_own_points_files(
    run_count, image_directory, model_path, output_directory, monkeypatch
):
    write_points = images._write_points

    def write_and_interrupt(*arguments):
        write_points(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(images, "_write_points", write_and_interrupt)
        list(count_files([image_directory], model_path, Wanted(points="csv"), out=output_directory))
    assert (output_directory / "a.jpg.csv").exists()
    assert run_count(image_directory, "--points", "csv")[0].returncode == 0


def test_second_job_in_a_directory_is_refused(
    run_count, image_directory, model_path, output_directory
):
    rows = count_files([image_directory], model_path, out=output_directory)
    next(rows)
    process, _ = run_count(image_directory / "a.png")
    assert process.returncode == 1
    assert "in use by another psgcnet job" in process.stderr
    assert len(list(rows)) == 3
    assert len(read_csv(output_directory / "counts.csv")) == 4


def test_outputs_of_version_0_1_are_replaced(run_count, image_directory, output_directory):
    path = image_directory / "a.png"
    table = b"\xef\xbb\xbfinput,frame,time,region,count,low,high,per_hectare,error\r\n"
    receipt = {
        "key": "0",
        "outputs": [".overlay.jpg", ".density.npy", ".csv"],
        "points": {".csv": hash_bytes(b"x,y\n"), ".json": hash_bytes(b"unedited")},
    }
    stem = f".done/{hash_bytes(b'a')[:24]}"
    contents = {
        "counts.csv": table,
        "report.html": b'<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        b"<title>Counts</title>",
        "a.csv": b"x,y\n",
        "a.json": b"edited",
        "a.overlay.jpg": b"JPEG",
        "a.density.npy": b"NUMPY",
        f"{stem}.receipt": json.dumps(receipt).encode(),
        f"{stem}.rows": json.dumps({"input": str(path), "count": 123}).encode(),
    }
    (output_directory / ".done").mkdir(parents=True)
    for name, content in contents.items():
        (output_directory / name).write_bytes(content)
    assert is_unmodified_output(output_directory / "a.csv")
    assert "has the same output name" in run_count(image_directory / "a.jpg")[0].stderr

    _, (row,) = run_count(path, "--points", "csv", "--overlays", "--report")
    assert len(read_csv(output_directory / "a.csv")) == round(row["count"]) > 0
    assert not (output_directory / "a.density.npy").exists()
    assert (output_directory / "a.json").read_bytes() == b"edited"
    assert (output_directory / "counts.1.csv").read_bytes() == table


def test_cluster_matches_local_counts_when_a_worker_is_killed(
    image_directory, model_path, output_directory, write_raster, monkeypatch, caplog
):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(cluster, "_MOSAIC_PIXELS", 10_000)
    monkeypatch.setattr(cluster, "_CALLS_PER_THREAD", 1)
    monkeypatch.setattr(tiling, "_TILE_SIDE", 384)
    write_video(image_directory / "b.mp4", generate_frames([2, 4]))
    (image_directory / "c.jpg").write_text("not an image")
    mosaic_path = write_raster("mosaic.tif", generate_synthetic_image((3000, 300), 0, 200)[0])
    inputs = [image_directory, mosaic_path]
    expected = list(count_files(inputs, model_path, device="cpu", scale=0.9))

    # From here on, inference in this process fails.
    monkeypatch.delattr(Counter, "count_many")
    monkeypatch.delattr(Counter, "count_tiles")
    caplog.set_level("INFO", "psgcnet")
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    ) as local_cluster:
        killed_at = []

        def kill_worker_during_mosaic(fraction):
            if fraction > 6 / 7 and not killed_at:
                os.kill(local_cluster.workers[0].pid, signal.SIGKILL)
                killed_at.append(fraction)

        rows = count_files(
            inputs,
            model_path,
            Wanted(density=True),
            out=output_directory,
            device="cpu",
            scale=0.9,
            cluster=local_cluster.scheduler_address,
            on_progress=kill_worker_during_mosaic,
        )
        assert list(rows) == expected
    assert killed_at[0] < 1
    assert len(list(output_directory.rglob("*.density.???"))) == 6
    assert "2 workers with onnxruntime on cpu" in caplog.text
