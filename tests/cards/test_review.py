"""The review page: its server's guards, and its use in a browser."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cards.helpers import blur_image, find_item, list_cards, read_follow_ups, run_with_roster, write_upload
from fastapi.testclient import TestClient

import facewarp as fw
from facewarp.cards.review import ReviewSession
from facewarp.cards.review.server import create_app
from facewarp.io.images import read_image


@pytest.fixture
def client(roster):
    run_with_roster()
    session = ReviewSession("out")
    yield TestClient(create_app(session, "secret"), "http://localhost")
    session.flush()


@pytest.fixture
def record(client):
    """The summary of the upload that waits for review."""
    return next(record for record in client.get("/secret/records").json()["records"] if record["file"] == "008.jpg")


def test_server_requires_secret_and_own_origin(client, record):
    path = "/secret/decisions"
    approval = {"versions": {record["id"]: record["version"]}, "status": "ok"}
    for other_path in "/", "/records", "/static/review.js", "/secre/records", "/é/records":
        assert client.get(other_path).status_code == 403
    assert client.get("/secret/records", headers={"Host": "other.example"}).status_code == 400
    for origin in "http://other.example", "http://localhost:81", "null":
        assert client.post(path, json=approval, headers={"Origin": origin}).status_code == 403
    assert client.post(path, data={"status": "ok"}).status_code == 415
    assert list_cards() == ["007.jpg"]
    response = client.post(path, json=approval)
    assert list_cards() == ["007.jpg", "008.jpg"]
    assert "Set-Cookie" not in response.headers
    assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    "change",
    [
        {"status": "maybe"},
        {"status": "ok", "versions": {"999": "x"}},
        {"status": "reject", "faults": ["freckles"]},
        {"status": "reject", "note": "x" * 501},
        {"eyes": None, "version": "xold"},
        {"eyes": [1, 2, 3]},
        {"eyes": [400, 290, 300, 290, 0]},
        {"eyes": [3000, 290, 4000, 290, 0]},
        {"eyes": [300, 290, 400, 290, 45]},
        {"framing": [1, 2, 0, 0]},
        {"framing": [1, 2, float("nan"), 0]},
        {"owner": "nobody"},
    ],
)
def test_server_rejects_invalid_change(client, record, change):
    path = f"/secret/records/{record['id']}"
    before = client.get(path).json()
    if "status" in change:
        response = client.post("/secret/decisions", json={"versions": {record["id"]: record["version"]}} | change)
    else:
        body = json.dumps({"version": record["version"]} | change)  # The client's own encoder refuses NaN.
        response = client.post(
            f"{path}/{next(iter(change))}", content=body, headers={"Content-Type": "application/json"}
        )
    assert (response.status_code, list(response.json())) == (409, ["error"])
    assert client.get(path).json() == before


def test_server_does_not_show_replaced_photo(client, record, photo):
    write_upload("up/008.jpg", photo)
    assert "has changed" in client.get(f"/secret/records/{record['id']}/photo/0").json()["error"]


def test_bulk_approval_excludes_identity_warning(roster, photo):
    for name in "009.jpg", "010.jpg":
        write_upload(f"up/{name}", photo, 80)
    run_with_roster()
    session = ReviewSession("out")
    items = [find_item(session, name) for name in ("008.jpg", "010.jpg")]
    with pytest.raises(fw.InputError, match=r"010\.jpg has an identity warning"):
        session.decide({item.record.id: item.version for item in items}, "ok")
    session.flush()
    assert list_cards() == ["007.jpg"]


def test_refusal_is_stored_when_card_cannot_be_removed(roster, monkeypatch):
    def deny_access(path):
        raise PermissionError(13, "Access is denied")

    run_with_roster()
    session = ReviewSession("out")
    (item,) = (item for item in session.list_items()[0] if item.assessment.is_printable)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(fw.FileError, match=r"007\.jpg"):
        patch.setattr(os, "unlink", deny_access)
        session.decide({item.record.id: item.version}, "reject")
    session.list_items()
    assert list_cards() == []


class Page:
    """A browser that shows the review page."""

    def __init__(self, browser):
        self.browser = browser

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def read_texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((element) => element.textContent)"
        return self.browser.execute_script(script, selector)

    def wait_until(self, condition):
        from selenium.webdriver.support.wait import WebDriverWait

        WebDriverWait(self.browser, 60, 0.05).until(lambda _: condition())

    def create_actions(self):
        from selenium.webdriver import ActionChains

        return ActionChains(self.browser)

    def press_keys(self, keys):
        self.create_actions().send_keys(keys).perform()

    def drag_element(self, selector, x, y):
        self.create_actions().drag_and_drop_by_offset(self.find(selector), x, y).perform()

    def wait_for_photo(self, label):
        self.wait_until(lambda: self.find("#label").text == label and self.find("#photo").get_dom_attribute("href"))


@contextlib.contextmanager
def open_review_page(directory):
    """Yield a browser on the page of `facewarp review`, which then gets SIGTERM."""
    webdriver = pytest.importorskip("selenium.webdriver")
    driver, binary = shutil.which("chromedriver"), shutil.which("chromium") or shutil.which("google-chrome")
    if not (driver and binary):
        (pytest.fail if os.environ.get("FACEWARP_NEEDS_BROWSER") else pytest.skip)("Chromium or its driver is absent")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for flag in "headless=new", "no-sandbox", "disable-gpu", "disable-dev-shm-usage", "window-size=1400,900":
        options.add_argument(f"--{flag}")
    options.add_argument("--no-proxy-server")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    arguments = [sys.executable, "-m", "facewarp", "review", directory, "--no-browser"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        try:
            with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
                url = server.stdout.readline().strip()
                assert url.startswith("http://127.0.0.1:")
                browser.get(url)
                yield Page(browser)
                assert browser.get_log("browser") == []
        finally:
            server.terminate()


def test_page_decides_and_adjusts_cards(roster, photo):
    def read_render():
        return find_item(ReviewSession("out"), "010.jpg").record.render

    def change_card(action):
        before = Path("out/010.jpg").read_bytes()
        page.wait_for_photo("010 =Di Vale")
        photo_url = page.find("#photo").get_dom_attribute("href")
        action()
        page.wait_until(lambda: Path("out/010.jpg").read_bytes() != before)
        page.wait_until(lambda: page.find("#photo").get_dom_attribute("href") not in (photo_url, None))
        return read_render()

    write_upload("up/010.jpg", np.hstack([photo, photo[:, ::-1]]))
    run_with_roster()
    with open_review_page("out") as page:
        page.wait_for_photo("008 Bo <b>Reed</b>")
        page.press_keys("r")
        page.find("#refusal input[value=glare]").click()
        page.press_keys("\n")
        page.wait_until(
            lambda: page.find("#label").text.startswith("010") and page.read_texts("#faces text") == ["1", "2"]
        )
        page.press_keys("a")
        page.wait_until(lambda: "last photo" in page.find("#message").text and page.find("#faces").text)
        assert list_cards() == ["007.jpg", "010.jpg"]

        was_left = read_render().eyes.left_x < photo.shape[1]
        chosen = change_card(lambda: page.press_keys("2" if was_left else "1"))
        assert (chosen.eyes.left_x > photo.shape[1]) == was_left
        moved = change_card(lambda: page.drag_element("#left-eye", 0, 6))
        assert moved.eyes.left_y > chosen.eyes.left_y + 5
        resized = change_card(lambda: page.drag_element("#corner", 15, 15))
        assert resized.framing.height > 1.05 * moved.framing.height

    if os.name != "nt":  # Windows has no SIGTERM handler
        assert read_follow_ups() == {"008": "glare; blurred", "009": "blurred"}
    card = read_image("out/010.jpg")
    assert all(entry.reused for entry in run_with_roster().entries)
    assert np.array_equal(read_image("out/010.jpg"), card)


def test_page_approves_in_bulk_and_assigns_owner(roster, photo):
    roster.write_text(roster.read_text() + "011,Ed Stone,,\n012,Flo Park,,\n013,Gus Hill,,\n")
    write_upload("up/011.jpg", blur_image(photo), 80)
    for name in "012.jpg", "013.jpg":
        write_upload(f"up/{name}", photo, 80)
    run_with_roster()
    with open_review_page("out") as page:
        page.wait_for_photo("008 Bo <b>Reed</b>")
        page.press_keys("gsa")
        page.wait_until(lambda: page.find("#message").text.startswith("2 approved"))
        assert list_cards() == ["007.jpg", "008.jpg", "011.jpg"]
        assert page.read_texts("#tiles [aria-checked=true] button") == ["012 Flo Park", "013 Gus Hill"]

        page.find("#tiles [aria-checked=true] button").click()
        page.wait_for_photo("012 Flo Park")
        assert page.read_texts("#comparisons figcaption") == ["Sent by 013 Gus Hill"]
        assert page.find("#comparisons img").get_property("naturalHeight") == 531

        page.find("[data-filter=all]").click()
        page.find("#fault-filter option[value=blurred]").click()
        assert page.read_texts("#list b") == ["009 Cy Marsh", "008 Bo <b>Reed</b>", "011 Ed Stone"]

        page.find("[data-filter=unassigned]").click()
        page.wait_for_photo("stray.jpg")
        page.find("#owner").send_keys("010\n")
        page.wait_for_photo("010 =Di Vale")
        assert list_cards() == ["007.jpg", "008.jpg", "010.jpg", "011.jpg"]
