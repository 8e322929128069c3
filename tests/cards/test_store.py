"""The state database's schema and migrations. `tests/compatibility` opens the directories of release 0.2.0."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import msgspec
import pytest
from cards.helpers import edit_row, list_cards, read_files

import facewarp as fw
from facewarp.cards import card_format, erase, make_cards
from facewarp.cards.batch import state
from facewarp.cards.batch.store import encode_json, open_store
from facewarp.cards.review import ReviewSession
from facewarp.io.images import read_image

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED_RECORD = {
    "id": 4,
    "upload": {
        "source": "../up/a.jpg",
        "relative_path": "a.jpg",
        "digest": "x1",
        "modified_time": 2.5,
        "in_last_run": False,
    },
    "render": {
        "settings": "x2",
        "card": "x3",
        "card_preview": "x4",
        "photo_preview": "x5",
        "card_size": [413, 531, 300.0],
        "reasons": [["colour cast", "blue", "review"]],
        "image_size": [600, 800],
        "eyes": [1.0, 2.0, 3.0, 4.0, 90],
        "mouth": [5.0, 6.0],
        "framing": [7.0, 8.0, 9.0, 10.0],
        "head_mm": 33.0,
        "measurements": {"gaze": [1.0, 2.0], "second_face": True},
    },
    "failure": ["unreadable", "empty", "reject"],
    "ownership": {"ids": ["1"], "last_ids": ["2"], "name": "Ada", "assigned_id": "3"},
    "identity": {"id": "1", "eyes": None, "reasons": [], "duplicate_face_ids": ["5"]},
    "duplicates_erased": True,
    "decision": {
        "verdict": "reject",
        "id": "1",
        "name": "Ada",
        "eyes": None,
        "accepted_faults": ["somebody else's too"],
        "refusal_faults": ["glare"],
        "refusal_note": "Note.",
    },
    "adjustments": {"typed_eyes": None, "placed_eyes": None, "framing": None, "framing_proportions": "0.78 0.7"},
    "edit_count": 3,
    "report_rows": {"report.csv": {"written": "review #0", "verdict": "ok", "eyes": None}},
    "card_name": "a.jpg",
    "conflicting_name": "b.jpg",
    "plots": ["../plots/a.plot.png"],
}
STORED_INFO = {
    "options": {
        "format": {
            "size": [354, 472],
            "dpi": None,
            "eye_line": 0.4,
            "head": 0.7,
            "head_range": [0.6, 0.8],
            "eye_range": [0.3, 0.5],
            "crown_range": [0.1, 0.2],
            "checks": ["glare"],
            "face_width": 0.43,
            "kb_range": [41.0, 120.0],
        },
        "fill": "extend",
        "background": [1, 2, 3],
        "max_kb": 50.0,
        "pipeline": "paper",
        "appearance": "/model.npz",
        "sheet": ["a4", ".pdf"],
        "combined_sheet": "letter",
        "matte_model": "/matte.onnx",
    },
    "roster": [["1", "Ada", "ada@example.org"]],
    "roster_path": "/roster.csv",
    "gallery_path": "/people.facewarp",
    "checks_identity": True,
    "incomplete_run": True,
    "pending_erasure": {
        "names": ["a.jpg"],
        "ids": ["1"],
        "uploads": {"4": STORED_RECORD["upload"]},
        "plots": ["a.plot.png"],
        "encoding": "cp1252",
    },
}
STORED_OUTPUT = {"kind": "card", "record": 4, "content": "x3", "digests": ["x3"]}


def execute_sql(directory, statement):
    with contextlib.closing(sqlite3.connect(Path(directory, ".facewarp-cards"))) as connection, connection:
        connection.execute(statement)


@pytest.mark.parametrize(
    ("struct_type", "stored"),
    [(state.UploadRecord, STORED_RECORD), (state.DirectoryInfo, STORED_INFO), (state.OutputFile, STORED_OUTPUT)],
)
def test_schema_round_trips_stored_names(struct_type, stored):
    assert json.loads(encode_json(msgspec.convert(stored, struct_type, str_keys=True))) == stored


def test_format_1_opens_without_loss(workspace):
    """Release 0.1.0 made it from the portrait, with eyes typed for ada.jpg. gone.jpg was then deleted."""
    shutil.unpack_archive(FIXTURES / "cards-0.1.0.zip")
    before = read_files("out")
    edit_row("out/report.csv", "bo.jpg", status="ok")
    session = ReviewSession("out")
    items = {item.record.upload.relative_path: item for item in session.list_items()[0]}
    expected = {"blank.jpg": "reject", "ada.jpg": "review", "team/bo.jpg": "ok"}
    assert {name: item.assessment.status for name, item in items.items()} == expected
    assert session.read_stored_image(items["ada.jpg"].record.render.card_digest) == before["ada.jpg"]
    session.flush()
    ada, _, bo = make_cards("up", "out").entries
    assert (ada.corrected, ada.eyes, bo.status) == (True, ((74, 64), (102, 63)), "ok")
    after = read_files("out")
    assert after.keys() == {*before, "report (2).csv"}
    assert after["gone.jpg"] == before["gone.jpg"]
    assert read_image("out/ada.jpg").shape == (320, 240, 3)


def test_format_1_keeps_retouched_card(workspace):
    shutil.unpack_archive(FIXTURES / "cards-0.1.0.zip")
    Path("out/ada.jpg").write_bytes(b"retouched")
    ReviewSession("out").flush()
    make_cards("up", "out")
    assert Path("out/ada.jpg").read_bytes() == b"retouched"
    assert erase("out", "ada.jpg").left == [Path("out/ada.jpg")]


def test_format_2_with_interrupted_run_publishes_nothing_until_rerun(workspace):
    shutil.unpack_archive(FIXTURES / "cards-0.2.0.zip")
    execute_sql("office", "UPDATE notes SET value = 'true' WHERE name = 'unfinished'")
    Path("office/1001.jpg").unlink()
    with pytest.raises(fw.InputError, match="did not finish"):
        ReviewSession("office")
    erase("office", "1003")
    assert list_cards("office") == ["1004.jpg", "1007.jpg", "1008.jpg"]
    make_cards("uploads", "office", card_format("35x45", width=140), roster="roster.csv")
    assert "1001.jpg" in list_cards("office")


def test_format_2_holds_back_new_photo_without_its_gallery(workspace):
    shutil.unpack_archive(FIXTURES / "cards-0.2.0.zip")
    shutil.copy("uploads/1002.jpg", "checked-uploads/1906.jpg")
    format = card_format("35x45", width=140, ignore=fw.cards.CHECKS)
    make_cards("checked-uploads", "checked", format, roster="checked-roster.csv")
    assert list_cards("checked") == []


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 4", "format 4 is newer"),
        ("UPDATE uploads SET value = '{}'", "damaged"),
        ("UPDATE info SET value = 'not JSON'", "damaged"),
        ("DROP TABLE outputs", "no such table"),
    ],
)
def test_open_store_rejects_unusable_file(uploads, statement, message):
    make_cards("up", "out")
    before = read_files("out")
    execute_sql("out", statement)
    with pytest.raises(fw.FileError, match=message), open_store(Path("out")):
        pass
    assert read_files("out") == before
