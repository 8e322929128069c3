"""`facewarp serve` as a real process on loopback. Every response is checked against its OpenAPI document."""

import base64
import contextlib
import http.client
import io
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import httpx2
import jsonschema
import numpy as np
import openapi_spec_validator
import psutil
import pytest
from PIL import Image

import facewarp as fw
from facewarp import cli
from facewarp.io.images import encode_image, read_image

TOKEN = "a-token-for-the-tests"
MAX_REQUESTS = 10
BLANK_IMAGE = encode_image(np.full((64, 64), 128, np.uint8), "PNG")


class ApiClient:
    """A client that asserts that each response's status and body are those that the server documents."""

    def __init__(self, url, token):
        self.http = httpx2.Client(
            base_url=url, headers={"Authorization": f"Bearer {token}"}, timeout=120, trust_env=False
        )
        self.document = self.http.get("/openapi.json").json()

    def send(self, method, path, status=200, **options):
        response = self.http.request(method, path, **options)
        assert response.status_code == status, response.text
        operation = self.document["paths"][re.sub("/people/.*", "/people/{person}", path)][method.lower()]
        description = operation["responses"][str(status)]
        schema = description["content"][response.headers["Content-Type"]]["schema"]
        jsonschema.Draft202012Validator(schema | {"components": self.document["components"]}).validate(response.json())
        assert status == 200 or f"`{response.json()['code']}`" in description["description"]
        return response.json()

    def post(self, operation, status=200, /, **fields):
        files = {key: ("upload.jpg", value) for key, value in fields.items() if isinstance(value, bytes)}
        texts = {key: (None, str(value)) for key, value in fields.items() if key not in files}
        return self.send("POST", f"/v1/{operation}", status, files=files | texts)

    def remove(self, person, status=200):
        return self.send("DELETE", f"/v1/people/{quote(person, safe='')}", status)

    @contextlib.contextmanager
    def start_upload(self, byte_count, token=TOKEN):
        """Yield a connection that has sent a request's headers, and none of its body."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.http.base_url.port, 60)) as connection:
            connection.putrequest("POST", "/v1/locate")
            connection.putheader("Authorization", f"Bearer {token}")
            connection.putheader("Content-Type", "multipart/form-data; boundary=x")
            connection.putheader("Content-Length", byte_count)
            connection.endheaders()
            yield connection


@contextlib.contextmanager
def start_server(gallery_path, *options, token=None):
    """Yield a client of a new server, which must then exit cleanly on SIGTERM."""
    environment = {name: value for name, value in os.environ.items() if name != "FACEWARP_TOKEN"}
    command = [sys.executable, "-m", "facewarp", "serve", gallery_path, "--port", "0", *map(str, options)]
    log_path = gallery_path.with_suffix(".log")
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment) as process,
    ):
        try:
            url = process.stdout.readline().strip()
            assert url, log_path.read_text()
            client = ApiClient(url, token or process.stdout.readline().removeprefix("token: ").strip())
            client.process = psutil.Process(process.pid)
            with contextlib.closing(client.http):
                yield client
        finally:
            process.terminate()
    assert "Traceback" not in log_path.read_text()
    assert process.returncode == 0 or os.name == "nt"


@pytest.fixture(scope="module")
def read_photo(get_photo):
    return lambda person, shot=0: get_photo(person, shot).read_bytes()


@pytest.fixture(scope="module")
def gallery_path(get_photo, tmp_path_factory):
    """A gallery with the integer ids 0 to 3."""
    path = tmp_path_factory.mktemp("server") / "people.facewarp"
    with fw.Gallery(path) as gallery:
        for person in range(4):
            gallery.add(person, get_photo(person))
    return path


@pytest.fixture(scope="module")
def api(gallery_path):
    token_path = gallery_path.with_name("token.txt")
    token_path.write_text(f"{TOKEN}\r\n", "utf-16")  # as Windows PowerShell saves it
    options = "--token-file", token_path, "--max-request-mb", 2, "--max-requests", MAX_REQUESTS, "--jobs", 2
    with start_server(gallery_path, *options, token=TOKEN) as client:
        yield client


def test_openapi_document_is_valid(api):
    openapi_spec_validator.validate(api.document)
    assert list(api.document["paths"]["/v1/enroll"]["post"]["requestBody"]["content"]) == ["multipart/form-data"]


def test_documentation_page_loads_nothing(api):
    page = api.http.get("/docs").text
    assert [path for path in api.document["paths"] if path not in page] == []
    assert "a printed photo or a screen" in page
    assert re.findall(r"//|<script|<link|src=", page) == []


def test_server_has_only_loopback_sockets(api):
    api.send("GET", "/health")
    assert {connection.laddr.ip for connection in api.process.net_connections()} == {"127.0.0.1"}


@pytest.mark.parametrize("authorization", ["", "Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer é".encode()])
def test_every_operation_requires_token(api, authorization):
    headers = {"Authorization": authorization}
    for path, operations in api.document["paths"].items():
        for method, operation in operations.items():
            assert ("security" in operation) == (path != "/health")
            api.send(method, path.format(person=0), 200 if path == "/health" else 401, headers=headers)


def test_identify_equals_library(api, gallery_path, get_photo):
    group = encode_image(np.hstack([read_image(get_photo(person, 1)) for person in (1, 9, 2)]), "PNG")
    matches = api.post("identify", photo=group, top=3)["matches"]
    with fw.Gallery(gallery_path) as gallery:
        expected = gallery.identify_all(group, top=3)
    assert [match["person"] for match in sorted(matches, key=lambda match: match["face"]["bbox"])] == [1, None, 2]
    assert [match["score"] for match in matches] == pytest.approx([match.score for match in expected])
    assert [len(match["candidates"]) for match in matches] == [3, 3, 3]


def test_verify_reveals_nobody_else(api, read_photo):
    assert api.post("verify", person=1, photo=read_photo(1, 1))["same"] is True
    result = api.post("verify", person=2, photo=read_photo(1, 1))
    assert result["same"] is False
    assert "1-0.jpg" not in json.dumps(result)


def test_compare_decides_same_and_different(api, read_photo):
    assert api.post("compare", first=read_photo(8), second=read_photo(8, 1))["same"] is True
    assert api.post("compare", first=read_photo(8), second=read_photo(9))["same"] is False


def test_locate_equals_library(api, portrait):
    (face,) = api.post("locate", photo=portrait.read_bytes())["faces"]
    assert tuple(face["bbox"]) == fw.locate(portrait).bbox
    assert api.post("locate", photo=BLANK_IMAGE) == {"faces": []}


def test_check_card_gives_advice_and_card(api, portrait):
    dark_photo = encode_image(read_image(portrait) // 5, "PNG")
    result = api.post("check-card", photo=dark_photo, format="35x45mm", include_card=True)
    advice = {reason["fault"]: reason["advice"] for reason in result["reasons"]}
    assert result["status"] != "ok"
    assert advice["too dark"] in result["advice"]
    assert Image.open(io.BytesIO(base64.b64decode(result["card"].partition(",")[2]))).size == (413, 531)
    result = api.post("check-card", photo=dark_photo, ignore="too dark")
    assert "too dark" not in [reason["fault"] for reason in result["reasons"]]


def test_enroll_and_remove_round_trip(api, gallery_path, read_photo):
    person, metadata = "Zoë/7 ?#%", {"team": "red", "\ud800": "\udfff"}
    fields = {"person": person, "name": "Zoë", "metadata": json.dumps(metadata), "photo": read_photo(6)}
    assert [api.post("enroll", **fields)["is_new"] for _ in range(2)] == [True, False]
    (match,) = api.post("identify", photo=read_photo(6, 1))["matches"]
    assert (match["person"], match["name"], match["metadata"]) == (person, "Zoë", metadata)
    assert api.send("GET", "/v1/people") == {"people": [0, 1, 2, 3, person]}
    api.remove(person)
    assert person.encode() not in gallery_path.read_bytes()
    assert api.post("identify", photo=read_photo(6, 1))["matches"][0]["status"] == "unknown"
    assert api.remove(person, 404)["error"] == f"{person} is not enrolled in the gallery"


def test_enroll_keeps_integer_id(api, read_photo):
    result = api.post("enroll", person="3", photo=read_photo(3))
    assert (result["person"], result["is_new"]) == (3, False)


def test_enroll_refuses_face_of_other_person(api, read_photo):
    assert "enrolled already, as 0" in api.post("enroll", 409, person="new", photo=read_photo(0, 1))["error"]


def test_path_is_not_read_as_photo(api, portrait):
    for location in str(portrait), portrait.as_uri():
        assert api.post("locate", 422, photo=location)["code"] == "invalid_input"
        assert api.post("locate", 422, photo=location.encode())["code"] == "invalid_image"
        api.send("POST", "/v1/locate", 422, files={"photo": (location, b"")})


@pytest.mark.parametrize(
    ("operation", "fields", "status", "expected_text"),
    [
        ("identify", {"top": 0}, 422, "top"),
        ("identify", {"false_accept_rate": 0.9}, 422, "false_accept_rate"),
        ("identify", {"min_face_size": "nan"}, 422, "min_face_size"),
        ("identify", {"min_face_size": "inf"}, 422, "min_face_size"),
        ("verify", {}, 422, "person"),
        ("verify", {"person": "nobody"}, 404, "nobody is not enrolled"),
        ("verify", {"person": 0}, 422, "no face"),
        ("enroll", {"person": " "}, 422, "person"),
        ("enroll", {"person": "x" * 1001}, 413, "person"),
        ("enroll", {"person": "x", "metadata": "[1]"}, 422, "metadata"),
        ("enroll", {"person": "x", "metadata": '{"a": NaN}'}, 422, "metadata"),
        ("check-card", {"format": "atlantis"}, 422, "format"),
        ("check-card", {"format": "8000x8000px"}, 413, "format"),
        ("check-card", {"background": "no color"}, 422, "background"),
        ("check-card", {"ignore": "freckles"}, 422, "ignore"),
    ],
)
def test_invalid_field_is_named(api, operation, fields, status, expected_text):
    assert expected_text in api.post(operation, status, photo=BLANK_IMAGE, **fields)["error"]


@pytest.mark.parametrize(
    ("content_type", "status"),
    [("multipart/form-data", 400), ("multipart/form-data; boundary=x", 400), ("application/json", 422)],
)
def test_malformed_body_is_rejected(api, content_type, status):
    api.send("POST", "/v1/identify", status, content=b'{"photo": 1}', headers={"Content-Type": content_type})


def test_oversized_body_gets_413(api):
    assert "2,000,000 bytes" in api.post("locate", 413, photo=bytes(10_000_000))["error"]
    chunks = [b'--x\r\nContent-Disposition: form-data; name="photo"; filename="a"\r\n\r\n', *[bytes(10**6)] * 3]
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    assert "2,000,000 bytes" in api.send("POST", "/v1/locate", 413, content=iter(chunks), headers=headers)["error"]


@pytest.mark.parametrize(("byte_count", "token", "status"), [(10**9, TOKEN, 413), (1000, "wrong", 401)])
def test_rejection_precedes_upload(api, byte_count, token, status):
    with api.start_upload(byte_count, token) as connection:
        assert connection.getresponse().status == status


def wait_for_status(api, status):
    deadline = time.monotonic() + 30
    while (response := api.http.get("/v1/people")).status_code != status:
        assert time.monotonic() < deadline
    return response


def test_overload_gets_503_until_clients_disconnect(api):
    with contextlib.ExitStack() as uploads:
        for _ in range(MAX_REQUESTS):
            uploads.enter_context(api.start_upload(1000))
            api.send("GET", "/health")  # After this round trip, the server has read the upload's headers.
        assert wait_for_status(api, 503).headers["Retry-After"] == "1"
        assert api.post("locate", 503, photo=BLANK_IMAGE)["code"] == "overloaded"
    wait_for_status(api, 200)


def test_concurrent_changes_give_no_wrong_answer(api, read_photo):
    photos = {person: read_photo(person, 1) for person in (0, 1, 2, 3, 7, 9)}
    is_done = threading.Event()

    def identify_until_done(person):
        answers = set()
        while not (answers and is_done.is_set()):
            answers.add(api.post("identify", photo=photos[person])["matches"][0]["person"])
        return answers

    with ThreadPoolExecutor(len(photos)) as pool:
        futures = {person: pool.submit(identify_until_done, person) for person in photos}
        try:
            for _ in range(3):
                api.post("enroll", person="temporary", photo=read_photo(7))
                assert api.post("identify", photo=photos[7])["matches"][0]["person"] == "temporary"
                api.remove("temporary")
                assert api.post("identify", photo=photos[7])["matches"][0]["person"] is None
        finally:
            is_done.set()
    answers = {person: future.result() for person, future in futures.items()}
    assert answers.pop(7) <= {None, "temporary"}
    assert answers == {0: {0}, 1: {1}, 2: {2}, 3: {3}, 9: {None}}


def test_new_server_prints_token_and_survives_failures(tmp_path, read_photo):
    path = tmp_path / "new.facewarp"
    with start_server(path, "--upload-timeout", 2) as api:
        assert "empty" in api.post("identify", 422, photo=read_photo(0))["error"]
        with api.start_upload(1000, api.http.headers["Authorization"].removeprefix("Bearer ")) as connection:
            assert connection.getresponse().status == 408
        path.write_bytes(b"damaged" * 1000)
        result = api.send("GET", "/v1/people", 503)
    assert "new.facewarp" not in result["error"]
    assert f"error: {path}" in path.with_suffix(".log").read_text()


@pytest.mark.parametrize(
    ("token", "options", "expected_text"),
    [
        ("", [], "at least 16 characters"),
        ("é" * 16, [], "ASCII"),
        (TOKEN, ["--host", ""], "--host"),
        (TOKEN, [], "cannot be used"),
    ],
)
def test_serve_refuses_invalid_setup(tmp_path, monkeypatch, capsys, token, options, expected_text):
    monkeypatch.setenv("FACEWARP_TOKEN", token)
    with socket.create_server(("127.0.0.1", 0)) as occupied, pytest.raises(SystemExit, match="2"):
        cli.main(["serve", str(tmp_path / "new.facewarp"), "--port", str(occupied.getsockname()[1]), *options])
    assert expected_text in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
