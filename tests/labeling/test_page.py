"""The labeling page in Chromium."""

import re
import shutil
import time
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from psgcnet.labeling.server import open_session
from psgcnet.survey.estimation import estimate_survey
from psgcnet.survey.sampling import sample_survey

LAPTOP = {"viewport": {"width": 1366, "height": 768}}
TABLET = {"viewport": {"width": 820, "height": 1180}, "has_touch": True, "device_scale_factor": 2}
MARKUP = "<img src=x onerror=alert(1)>"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("requires Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def open_page(browser, serve_session):
    @contextmanager
    def open_session_page(session, device):
        errors, urls = [], []
        with serve_session(session) as url, browser.new_context(**device) as context:
            page = context.new_page()
            page.on("pageerror", lambda error: errors.append(error))
            page.on("request", lambda request: urls.append(request.url))
            page.goto(url)
            yield page
        assert not errors and all(item.startswith(url) for item in urls)

    return open_session_page


def convert_to_screen(page, x, y, size=(256, 192)):
    """For an image of one window that is fitted to the canvas."""
    box = page.locator("canvas").bounding_box()
    scale = min(box["width"] / size[0], box["height"] / size[1])
    return (
        box["x"] + box["width"] / 2 + (x - size[0] / 2) * scale,
        box["y"] + box["height"] / 2 + (y - size[1] / 2) * scale,
    )


def drag_pointer(page, start, stop):
    page.mouse.move(*convert_to_screen(page, *start))
    page.mouse.down()
    page.mouse.move(*convert_to_screen(page, *stop), steps=4)
    page.mouse.up()


def wait_until(page, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        page.wait_for_timeout(50)


def test_labeling_with_mouse_and_keyboard(open_page, photo_directory, v1_model_directory, tmp_path):
    (tmp_path / "photos").mkdir()
    for index in range(2):
        shutil.copy(
            photo_directory / f"field_{index}.jpg", tmp_path / f"photos/{MARKUP}{index}.jpg"
        )
    directory, model_path = tmp_path / "labels", v1_model_directory / "sheep.pth"
    with (
        open_session([tmp_path / "photos"], directory, model_path) as session,
        open_page(session, LAPTOP) as page,
    ):
        expect(page.locator("#overview-name")).to_contain_text(MARKUP)
        drag_pointer(page, (100, 100), (124, 100))
        expect(page.locator("#size")).to_have_value(re.compile(r"2(3\.[89]|4\.[012])"))
        page.fill("#class-names", f"ewe, {MARKUP}")
        page.click("#start")
        expect(page.locator("#instruction")).to_contain_text("Correct the proposed points")

        page.keyboard.press("c")
        for point in [(20, 30), (60, 30), (100, 30), (60, 30)]:  # the last click removes
            page.mouse.click(*convert_to_screen(page, *point))
        drag_pointer(page, (100, 30), (110, 90))
        page.keyboard.press("2")
        page.mouse.click(*convert_to_screen(page, 200, 150))
        page.mouse.click(*convert_to_screen(page, 220, 150))
        page.keyboard.press("Control+z")
        page.keyboard.press("+")
        page.mouse.click(*convert_to_screen(page, 128 + 1.5 * 20, 96))
        wait_until(
            page, lambda: (148, 96) in [(round(x), round(y)) for x, y, _ in session.items[0].draft]
        )

        page.reload()
        expect(page.locator("#classes button")).to_have_text(["ewe: 2", f"{MARKUP}: 2"])
        assert not list(directory.glob("*.csv")) and page.locator("img").count() == 0
        page.keyboard.press("Enter")
        expect(page.locator("#title")).to_have_text("Window 2")
        error = abs(session.items[0].proposed_count - 4)
        expect(page.locator("#accuracy")).to_contain_text(f"{error} for 4 objects")
        page.keyboard.press("s")
        expect(page.get_by_text("No window is left")).to_be_visible()

    (path,) = directory.glob("*.csv")
    points = np.loadtxt(path, delimiter=",", skiprows=1, usecols=(0, 1))
    np.testing.assert_allclose(points, [(20, 30), (110, 90), (200, 150), (148, 96)], atol=0.6)


def test_survey_on_a_tablet(open_page, photo_directory, v1_model_directory, tmp_path):
    paths = sorted(photo_directory.glob("*.jpg"))[:2]
    sample_survey(paths, tmp_path, v1_model_directory / "sheep.onnx", scale=1)
    assert Image.open(tmp_path / "sample_001.png").size == (256, 192)
    with open_session([tmp_path]) as session, open_page(session, TABLET) as page:
        expect(page.locator("#classes button")).to_have_text(["object: 0"])
        page.touchscreen.tap(*convert_to_screen(page, 50, 50))
        page.tap("#skip")
        expect(page.locator("#title")).to_have_text("Window 2")
        for x in (50, 90):
            page.touchscreen.tap(*convert_to_screen(page, x, 50))
        page.tap("#confirm")
        expect(page.locator("#title")).to_have_text("Window 1")
        expect(page.locator("#confirm")).to_be_in_viewport()
        page.tap("#confirm")
        expect(page.locator("#totals")).to_have_text("Confirmed: 2 of 2 windows, 3 points")
    assert estimate_survey(tmp_path)["total"] == 3
