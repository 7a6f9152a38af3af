"""Live streams, against an RTSP server on 127.0.0.1 that sends H.264 as RTP over TCP."""

import csv
import hashlib
import itertools
import json
import os
import re
import signal
import socketserver
import struct
import subprocess
import sys
import threading
import time
import traceback
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote

import pytest

from psgcnet.count.job import count_files
from psgcnet.count.task import Wanted
from psgcnet.data.synthetic import generate_synthetic_image
from psgcnet.errors import NetworkError, ParameterError
from psgcnet.media import live_stream
from psgcnet.media.live_stream import LiveStream
from psgcnet.media.video import read_frames
from psgcnet.urls import escape_url, redact_credentials

av = pytest.importorskip("av")

# Every part of a password contains SECRET, so that a partial leak is detected too.
SECRET = "hunter"
PASSWORD = "hunter1@hunter2:hunter3/hunter4#hunter5"
OBJECT_COUNT = 8
FRAME_RATE = 50
SDP = (
    "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=test\r\nc=IN IP4 127.0.0.1\r\nt=0 0\r\n"
    "m=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:track\r\n"
)


def compute_md5(text):
    return hashlib.md5(text.encode()).hexdigest()


class RtspHandler(socketserver.StreamRequestHandler):
    """One connection: OPTIONS, DESCRIBE, SETUP and PLAY, with digest authentication."""

    def handle(self):
        with suppress(ConnectionError):
            while request_line := self.rfile.readline().decode():
                method, url, _ = request_line.split()
                headers = self.read_headers()
                if not self.is_authorized(method, headers.get("Authorization", "")):
                    challenge = {"WWW-Authenticate": 'Digest realm="camera", nonce="nonce"'}
                    self.send_response(headers, "401 Unauthorized", challenge)
                    continue
                self.server.requested_urls.append(url)
                if method == "DESCRIBE":
                    self.send_response(headers, body=SDP)
                elif method == "SETUP":
                    transport = "RTP/AVP/TCP;unicast;interleaved=0-1"
                    self.send_response(headers, fields={"Transport": transport, "Session": "1"})
                else:
                    self.send_response(headers)
                if method == "PLAY":
                    self.send_frames()
                    return

    def read_headers(self):
        lines = iter(lambda: self.rfile.readline().decode().strip(), "")
        return dict(line.split(": ", 1) for line in lines)

    def is_authorized(self, method, authorization):
        if self.server.password is None:
            return True
        fields = dict(re.findall(r'(\w+)="(.*?)"', authorization))
        user_digest = compute_md5(f"admin:camera:{self.server.password}")
        request_digest = compute_md5(f"{method}:{fields.get('uri')}")
        return fields.get("response") == compute_md5(f"{user_digest}:nonce:{request_digest}")

    def send_response(self, request_headers, status="200 OK", fields=None, body=""):
        fields = {"CSeq": request_headers["CSeq"], "Content-Length": len(body)} | (fields or {})
        header = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        self.wfile.write(f"RTSP/1.0 {status}\r\n{header}\r\n{body}".encode())

    def send_frames(self):
        self.server.session_count += 1
        sequence_numbers = itertools.count()
        for frame_number in itertools.count():
            if self.server.disconnect.wait(1 / FRAME_RATE):
                self.server.disconnect.clear()
                return
            if self.server.stall.is_set():
                self.server.stall.clear()
                self.rfile.read()  # until the client disconnects
                return
            units = self.server.nal_units
            if frame_number < self.server.undecodable_frame_count:
                units = units[-1:]  # a slice without its parameter sets
            timestamp = frame_number * 90_000 // FRAME_RATE
            for unit in units:
                marker = 0x80 if unit is units[-1] else 0
                sequence_number = next(sequence_numbers) % 65536
                packet = struct.pack("!BBHII", 0x80, marker | 96, sequence_number, timestamp, 1)
                packet += unit
                self.wfile.write(struct.pack("!cBH", b"$", 0, len(packet)) + packet)


class RtspServer(socketserver.ThreadingTCPServer):
    """Repeats one key frame. `disconnect` drops the connection, and `stall` stops its data."""

    daemon_threads = True

    def __init__(self, nal_units):
        super().__init__(("127.0.0.1", 0), RtspHandler)
        self.nal_units = nal_units
        self.password = PASSWORD
        self.disconnect = threading.Event()
        self.stall = threading.Event()
        self.undecodable_frame_count = 0
        self.session_count = 0
        self.requested_urls = []
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.url = f"rtsp://admin:{PASSWORD}@{self.address}/live"
        self.redacted_url = f"rtsp://admin:***@{self.address}/live"


@pytest.fixture(scope="module")
def nal_units():
    codec = av.CodecContext.create("libx264", "w")
    codec.width, codec.height, codec.pix_fmt = 160, 128, "yuv420p"
    codec.options = {"crf": "10", "tune": "zerolatency", "profile": "baseline"}
    rgb, _ = generate_synthetic_image((160, 128), 0, OBJECT_COUNT)
    packets = codec.encode(av.VideoFrame.from_ndarray(rgb)) + codec.encode()
    return re.split(b"\x00?\x00\x00\x01", b"".join(map(bytes, packets)))[1:]


@pytest.fixture
def server(nal_units):
    with RtspServer(nal_units) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def model_path(v1_model_directory):
    return v1_model_directory / "sheep.onnx"


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def assert_no_secret_in_directory(directory):
    paths = list(directory.rglob("*"))
    assert paths
    for path in paths:
        assert SECRET not in path.name
        assert path.is_dir() or SECRET.encode() not in path.read_bytes()


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://camera:554/live", "rtsp://camera:554/live"),
        ("rtsp://admin@camera/live", "rtsp://admin@camera/live"),
        (f"rtsp://admin:{PASSWORD}@camera:554/live", "rtsp://admin:***@camera:554/live"),
        (f"rtsp:/admin:{PASSWORD}@camera/live", "rtsp:/admin:***@camera/live"),
        ("RTSP://a b@c.org:hunter hunter@camera", "RTSP://a b@c.org:***@camera"),
        ("rtsp://admin:hunterkey=hunter@camera/live", "rtsp://admin:***"),
        ("rtsp://camera/?password=hunter&hunter&a=1", "rtsp://camera/?password=***&a=1"),
        ("rtsp://camera/user=admin_password=hunter.sdp", "rtsp://camera/user=admin_password=***"),
        (f"rtsp://camera:554/?password={PASSWORD}", "rtsp://camera:***"),
        ("rtsp://a:hunter@camera/?Token=hunter", "rtsp://a:***@camera/?Token=***"),
        ("rtsp://camera/?pwd=***: reconnected", "rtsp://camera/?pwd=***: reconnected"),
        ("images/key=1.jpg", "images/key=1.jpg"),
    ],
)
def test_credentials_are_redacted(url, expected):
    assert redact_credentials(url) == expected


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        (
            "rtsp://admin:a@b:c/d#e f?@camera/live",
            "rtsp://admin:a%40b:c%2Fd%23e%20f%3F@camera/live",
        ),
        ("rtsp://admin:a%40b@camera/live", "rtsp://admin:a%40b@camera/live"),
        ("rtsp://admin:12/3@camera/?password=a@b", "rtsp://admin:12%2F3@camera/?password=a@b"),
        ("rtsp://camera:554/?user=a@b.org", "rtsp://camera:554/?user=a@b.org"),
        ("rtsp://127.0.0.1:554/a@b c", "rtsp://127.0.0.1:554/a@b%20c"),
    ],
)
def test_only_userinfo_and_whitespace_are_escaped(url, expected):
    assert escape_url(url) == expected


@pytest.mark.parametrize("password", [PASSWORD, quote(PASSWORD, safe="")])
def test_password_with_reserved_characters_authenticates(server, password):
    stream = LiveStream(f"rtsp://admin:{password}@{server.address}/live")
    with closing(iter(stream)) as frames:
        assert next(frames).image.size == (160, 128)
    assert stream.name == server.redacted_url


@pytest.mark.parametrize("frame_step", [1, 3])
def test_slow_consumer_receives_newest_frame_and_drops_are_counted(server, frame_step):
    stream = LiveStream(server.url, frame_step)
    with closing(iter(stream)) as frames:
        first = next(frames)
        wait_until(lambda: stream._received_count > first.number + 5 * frame_step + 1)
        second = next(frames)
    assert second.number >= first.number + 5 * frame_step
    assert second.number % frame_step == 0
    assert second.time > first.time
    assert stream.delivered_count == 2
    assert stream.dropped_count == second.number // frame_step - 1


def test_packets_before_first_key_frame_are_skipped(server):
    server.undecodable_frame_count = 5
    with closing(iter(LiveStream(server.url))) as frames:
        assert next(frames).image.size == (160, 128)
    assert server.session_count == 1


def test_stalled_connection_times_out_and_reconnects(server, monkeypatch):
    monkeypatch.setattr(live_stream, "_TIMEOUT_SECONDS", 2)
    stream = LiveStream(server.url)
    with closing(iter(stream)) as frames:
        next(frames)
        server.stall.set()
        wait_until(lambda: stream.reconnection_count == 1)
    assert server.session_count == 2


def test_wrong_password_raises_without_password_in_traceback(server):
    server.password = "different"
    with pytest.raises(NetworkError, match="401") as exception_info:
        list(LiveStream(server.url))
    error = exception_info.value
    assert error.path == server.redacted_url
    assert error.__context__ is None
    assert SECRET not in "".join(traceback.format_exception(error)) + repr(vars(error))


def test_job_reconnects_and_finalizes_outputs_on_stop(server, model_path, tmp_path, caplog):
    caplog.set_level("INFO", "psgcnet")
    stop = threading.Event()
    options = Wanted(overlays=True, report=True)
    rows = []
    for row in count_files([server.url], model_path, options, out=tmp_path, duration=60, stop=stop):
        rows.append(row)
        if len(rows) == 3:
            server.disconnect.set()
        if sum(row["reconnections"] for row in rows) == 3:
            stop.set()

    assert server.session_count == 2
    assert rows[0]["reconnections"] == 0
    assert rows[-1]["reconnections"] == 1
    for index, row in enumerate(rows):
        assert row["input"] == server.redacted_url
        assert row["count"] == pytest.approx(OBJECT_COUNT, rel=0.2)
        assert row["frame"] == index + row["dropped_frames"]

    dropped_count = rows[-1]["dropped_frames"]
    assert "connection lost" in caplog.text
    assert caplog.messages[-1].endswith(
        f"frames counted: {len(rows)}, frames dropped: {dropped_count}, reconnections: 1"
    )
    with (tmp_path / "counts.csv").open(encoding="utf-8-sig") as file:
        records = list(csv.DictReader(file))
    assert len(records) == len(rows)
    assert records[-1]["dropped_frames"] == str(dropped_count)
    assert len(list(read_frames(tmp_path / "stream.overlay.mp4"))) == len(rows)
    assert (tmp_path / "stream.plot.png").exists()
    page = (tmp_path / "report.html").read_text()
    assert "Reconnections: 1" in page
    assert "<img" in page
    assert SECRET not in caplog.text
    assert_no_secret_in_directory(tmp_path)


def test_stop_before_first_frame_gives_empty_outputs(server, model_path, tmp_path):
    stop = threading.Event()
    stop.set()
    options = Wanted(overlays=True, report=True)
    assert list(count_files([server.url], model_path, options, out=tmp_path, stop=stop)) == []
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["counts.csv", "report.html"]


def test_duration_ends_stream_which_is_never_cached(server, run_cli, model_path, tmp_path):
    server.password = None
    url = f"rtsp://{server.address}/live?password=hunter1&channel=1"
    options = ["--model", model_path, "--out", tmp_path, "--report", "--duration", 0.5, "--json"]
    for expected_session_count in (1, 2):
        process = run_cli("count", url, *options)
        assert process.returncode == 0
        assert server.session_count == expected_session_count
        rows = json.loads(process.stdout)
        assert rows[0]["input"] == f"rtsp://{server.address}/live?password=***&channel=1"
        assert SECRET not in process.stdout + process.stderr
    assert url in server.requested_urls
    assert_no_secret_in_directory(tmp_path)


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_finalizes_outputs_and_exits_with_zero(
    server, model_path, project_root, tmp_path, signal_number
):
    options = ["--model", model_path, "--out", tmp_path, "--overlays", "--json"]
    with subprocess.Popen(
        [sys.executable, "-m", "psgcnet", "count", server.url, *options],
        cwd=project_root,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        bufsize=0,  # communicate() would not see data that readline() had buffered
    ) as process:
        try:
            first_line = process.stdout.readline()
            process.send_signal(signal_number)
            stdout, stderr = process.communicate(timeout=120)
        finally:
            process.kill()

    assert process.returncode == 0, stderr
    rows = json.loads(first_line + stdout)
    assert len(list(read_frames(tmp_path / "stream.overlay.mp4"))) == len(rows)
    assert (tmp_path / "counts.csv").exists()
    assert b"frames dropped: " in stderr
    assert SECRET.encode() not in first_line + stdout + stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{url} --json --out out --report", "cannot be opened"),
        ("{url} a.jpg", "must be the only input"),
        ("{url} --cluster tcp://{address}", "remove --cluster"),
        ("{url} --duration 0", "--duration must be > 0"),
        ("{url} --duration nan", "--duration must be > 0"),
        ("a.jpg --duration 1", "--duration applies only to a live stream"),
        ("a.jpg --every {url}", "--every"),
        ("http://admin:{password}@{address}/live", "only URLs that start with rtsp://"),
    ],
)
def test_errors_contain_no_password(
    server, run_cli, model_path, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    server.password = "different"
    arguments = arguments.format(url=server.url, address=server.address, password=PASSWORD)
    process = run_cli("count", *arguments.split(), "--model", model_path)
    assert process.returncode != 0
    assert message in process.stderr
    assert SECRET not in process.stdout + process.stderr
    if "--out" in arguments:
        assert_no_secret_in_directory(tmp_path)


def test_url_in_path_object_is_rejected_without_password(server, model_path):
    with pytest.raises(ParameterError) as exception_info:
        list(count_files([Path(server.url)], model_path))
    assert SECRET not in str(exception_info.value)
