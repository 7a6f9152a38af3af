import http.client
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import psgcnet
from psgcnet.data.dataset import read_dataset
from psgcnet.data.synthetic import generate_synthetic_image
from psgcnet.errors import OutputExistsError, ParameterError
from psgcnet.export.pipeline import Target, export
from psgcnet.labeling.server import open_session
from psgcnet.labeling.session import StaleWindowError
from psgcnet.media.images import open_image
from psgcnet.media.video import read_frames, write_video
from psgcnet.survey.window_files import LabeledPoint


@pytest.fixture(scope="module")
def checkpoint_path(v1_model_directory):
    return v1_model_directory / "sheep.pth"


@pytest.fixture
def short_updates(monkeypatch):
    monkeypatch.setattr("psgcnet.labeling.learner._STEPS", 1)


def confirm_points(session, points, label="object"):
    window = session.describe()["window"]
    labeled = [LabeledPoint(x, y, label) for x, y in points]
    session.save_points(window["name"], window["revision"], labeled)
    session.confirm(window["name"], window["revision"] + 1)
    session.learner.wait()
    return window


def send_request(url, path, body=None, **headers):
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    headers["Content-Type"] = "application/json"
    method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
    connection.request(method, path, content, headers)
    response = connection.getresponse()
    return response.status, response.read()


def test_quick_model_learns_counts_and_exports(photo_directory, tmp_path, run_cli):
    directory = tmp_path / "labels"
    with open_session([photo_directory], directory) as session:
        session.start((100, 100), 20, ["sheep"])
        for _ in range(4):
            name = Path(session.describe()["window"]["input"]).with_suffix(".csv")
            points = np.loadtxt(photo_directory / name, delimiter=",", skiprows=1, ndmin=2)
            confirm_points(session, points, "sheep")
        state = session.describe()
    assert state["proposals"] and state["window"]["points"]

    dataset = read_dataset(directory)
    assert not dataset.problems and len(dataset.samples) == 4  # without the unconfirmed window
    assert dataset.classes == {"sheep": state["confirmed_points"]}
    assert "trained on every image" in run_cli("eval", directory / "model.pth", directory).stderr

    counter = psgcnet.load(directory / "model.pth", "cpu")
    for sample in read_dataset(photo_directory).samples:  # half of them were not labeled
        result = counter(sample.path)
        assert result.class_counts == {"sheep": pytest.approx(len(sample.points), abs=2)}
    assert result.scale == 1.2
    graph_path = export(directory / "model.pth", tmp_path / "export", Target(format="onnx"))
    assert psgcnet.load(graph_path, "cpu")(sample.path).count == pytest.approx(
        result.count, rel=1e-3
    )
    arguments = ["--init", directory / "model.pth", "--steps", 1, "--crop", 64, "--batch", 2]
    assert run_cli("train", directory, "--out", tmp_path / "run", *arguments).returncode == 0


def test_each_window_is_shown_once(photo_directory, checkpoint_path, tmp_path, short_updates):
    inputs = []
    for _ in range(2):  # the second session continues the first
        with open_session([photo_directory], tmp_path, checkpoint_path) as session:
            if session.learner is None:
                session.start(None, None, [])
                assert len(session.describe()["window"]["points"]) > 0
            inputs += [confirm_points(session, [(5, 5)])["input"] for _ in range(4)]
            state = session.describe()
    assert sorted(inputs) == sorted(path.name for path in photo_directory.glob("*.jpg"))
    assert state["step"] == "done" and state["confirmed_points"] == 8


def test_added_class_and_edit_of_confirmed_window(
    photo_directory, checkpoint_path, tmp_path, short_updates
):
    with open_session([photo_directory], tmp_path, checkpoint_path) as session:
        session.start(None, None, ["ewe"])
        name = confirm_points(session, [(5, 5)], "ewe")["name"]
        session.add_class("lamb")
        for invalid_name in ("Lamb", "=1+1", ""):
            with pytest.raises(ParameterError):
                session.add_class(invalid_name)
        session.go_back()
        with pytest.raises(StaleWindowError):
            session.save_points(name, 0, [])
        confirm_points(session, [(7, 8)], "lamb")
        confirm_points(session, [])
        with pytest.raises(OutputExistsError), open_session([photo_directory], tmp_path):
            pass
    assert (tmp_path / f"{name}.csv").read_text() == "x,y,label\n7.00,8.00,lamb\n"
    assert psgcnet.load(tmp_path / "model.pth", "cpu").runner.metadata.classes.keys() == {
        "ewe",
        "lamb",
    }


def test_raster_windows_keep_their_georeference(
    write_raster, checkpoint_path, tmp_path, short_updates
):
    rgb = np.array(generate_synthetic_image((960, 320), 1, 40)[0])
    rgb[:, :400] = 0
    path = write_raster("mosaic.tif", rgb, nodata=0)
    with open_session([path], tmp_path / "labels", checkpoint_path) as session:
        session.start((900, 10), 24, [])
        boxes = [confirm_points(session, [(9, 9)])["box"] for _ in range(2)]
        assert session.describe()["step"] == "done"  # the third window is nodata
    assert [box[0] for box in boxes] == [640, 320]
    window = open_image(tmp_path / "labels/mosaic_x320_y0.tif")
    assert window.transform.c == 500160
    patch = window.decode().read((0, 0, 320, 320), (320, 320))
    assert not patch.valid[:, :80].any() and (patch.rgb[:, 80:] == rgb[:, 400:640]).all()
    metadata = psgcnet.load(tmp_path / "labels/model.pth", "cpu").runner.metadata
    assert metadata.preprocessing.ground_resolution == pytest.approx(0.5, rel=0.01)


def test_video_windows_are_its_keyframes(checkpoint_path, tmp_path, short_updates):
    pytest.importorskip("av")
    path = tmp_path / "flight.mp4"
    with write_video(path) as add_frame:
        for number in range(300):
            add_frame(Image.new("RGB", (64, 48), (number // 2,) * 3), number / 25)
    with open_session([path], tmp_path / "labels", checkpoint_path) as session:
        session.start(None, None, [])
        windows = [confirm_points(session, [(9, 9)]) for _ in range(2)]
    assert sorted(window["frame"] for window in windows) == [0, 250]
    for frame in read_frames(path, 250):
        expected = frame.image.decode().patch.rgb
        actual = Image.open(tmp_path / f"labels/flight_x0_y0_frame{frame.number}.png")
        np.testing.assert_array_equal(actual, expected)


def test_server_refuses_other_sites_and_files(
    photo_directory, checkpoint_path, tmp_path, serve_session
):
    with (
        open_session([photo_directory], tmp_path, checkpoint_path) as session,
        serve_session(session) as url,
    ):
        start = {"classes": [], "size": 24}
        assert send_request(url, "/api/start", start, Origin="http://other.test")[0] == 403
        assert send_request(url, "/api/state", Host="other.test")[0] == 403
        assert send_request(url, "/api/overview", **{"Sec-Fetch-Site": "cross-site"})[0] == 403
        assert send_request(url, "/api/start", start | {"size": 0.1})[0] == 400
        status, content = send_request(url, "/api/start", start, Origin=url)
        name = json.loads(content)["window"]["name"]
        assert status == send_request(url, f"/api/view?name={name}")[0] == 200
        assert send_request(url, f"/api/view?name=../views/{name}")[0] == 400
        assert send_request(url, "/../server.py")[0] == 404
        for point in ([-1, 0, "object"], [1, 1, "other"]):
            body = {"name": name, "revision": 0, "points": [point]}
            assert send_request(url, "/api/points", body)[0] == 400


def test_points_survive_a_kill(photo_directory, checkpoint_path, tmp_path, project_root):
    command = [sys.executable, "-m", "psgcnet", "label", photo_directory, "--out", tmp_path]
    command += ["--model", checkpoint_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=project_root) as process:
        try:
            url = process.stdout.readline().strip().rstrip("/")
            assert url.startswith("http://127.0.0.1:")
            window = json.loads(send_request(url, "/api/start", {"classes": []})[1])["window"]
            body = {"name": window["name"], "revision": 0, "points": [[3, 4, "object"]]}
            assert send_request(url, "/api/points", body)[0] == 200
        finally:
            process.send_signal(signal.SIGKILL)
    with open_session([photo_directory], tmp_path, checkpoint_path) as session:
        assert session.describe()["window"]["points"] == [(3, 4, "object")]
    assert not list(tmp_path.glob("*.csv"))
