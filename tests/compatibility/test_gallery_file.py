"""A gallery and an export directory that release 0.2.0 wrote open without loss."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import facewarp as fw

pytestmark = pytest.mark.usefixtures("released_files")

PHOTOS = [
    (1906, "Grace Hopper", "hopper.png"),
    (1906, "Grace Hopper", "mirrored gray é.png"),
    ("007", "Eileen Collins", "collins.png"),
]
METADATA = {"rank": "rear admiral", "tags": ["COBOL", 1.5, None, True], "é": {"n": 1}}


def read_manifest(directory):
    return json.loads(Path(directory, "people.json").read_text("utf-8"))


@pytest.fixture(params=["open", "import gallery", "import directory"])
def gallery(request, released_files):
    if request.param == "open":
        with fw.Gallery("people.facewarp", create=False) as opened:
            yield opened
    else:
        with fw.Gallery() as empty:
            imported = empty.import_from("people.facewarp" if request.param == "import gallery" else "export")
            assert not imported.errors
            yield empty


def test_gallery_keeps_ids_names_and_metadata(gallery):
    assert {(photo.person, photo.name, photo.source) for photo in gallery.photos()} == set(PHOTOS)
    assert len(gallery.photos()) == len(PHOTOS)
    assert gallery.metadata(1906) == METADATA
    assert gallery.metadata("007") == {}


def test_gallery_keeps_token_images(gallery):
    files = {
        photo["source"]: photo["file"] for person in read_manifest("export")["people"] for photo in person["photos"]
    }
    for photo in gallery.photos():
        np.testing.assert_array_equal(gallery.token(photo), Image.open(Path("export", files[photo.source])))


def test_gallery_identifies_enrolled_people(gallery, fixture_directory):
    assert gallery.identify(fixture_directory / "hopper.png").person == 1906
    assert gallery.identify(fixture_directory / "collins.png").person == "007"


def test_cache_rebuild_deletes_obsolete_templates():
    def list_cache_kinds():
        with closing(sqlite3.connect("people.facewarp")) as connection:
            return {kind for (kind,) in connection.execute("SELECT kind FROM cache")}

    assert list_cache_kinds() == {"code", "template"}
    fw.Gallery("people.facewarp", create=False).close()
    assert list_cache_kinds() == {"code"}


def test_add_recognizes_stored_photo_digest(gallery, fixture_directory):
    gallery.add("007", fixture_directory / "collins.png")
    assert len(gallery.photos("007")) == 1


def test_export_reproduces_released_directory():
    with fw.Gallery("people.facewarp", create=False) as gallery:
        gallery.export("new-export")
    assert read_manifest("new-export") == read_manifest("export")
    for path in Path("export").glob("*/*.jpg"):
        assert ("new-export" / path.relative_to("export")).read_bytes() == path.read_bytes()


def test_gallery_keeps_photo_ids_after_change():
    with fw.Gallery("people.facewarp", create=False) as gallery:
        gallery.rename("007", "Eileen")
    with fw.Gallery("people.facewarp", create=False) as gallery:
        assert [(photo.id, photo.person) for photo in gallery.photos()] == [(2, 1906), (3, "Eileen"), (4, 1906)]
