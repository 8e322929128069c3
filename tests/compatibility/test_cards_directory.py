"""The cards directories that release 0.2.0 wrote open without loss.

`office/` has a roster. Its people have these histories:

====  ==================================================================
1001  frame placed in the review page, approved
1002  refused
1003  eyes placed in the review page, approved
1004  eyes and the status `ok` typed into `report.csv`
1005  no face
1006  no upload
1007  approved, then the upload was deleted
1008  approved, then the card was retouched
1009  waits for review
====  ==================================================================

`plain/` has no roster, and `team/b.jpg` was refused. `checked/` was compared with a gallery: both uploads show 1906,
whose own was approved.
"""

import csv
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from facewarp import cards
from facewarp.cli import main

pytestmark = pytest.mark.usefixtures("released_files")

APPROVED_CARDS = {"1001.jpg", "1003.jpg", "1004.jpg", "1007.jpg", "1008.jpg"}
STORED_COLUMNS = "file", "id", "name", "status", "reasons", "xl", "yl", "xr", "yr", "card", "head_mm", "decided"


def read_cards(directory):
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in Path(directory).rglob("*.jpg")}


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def read_stored_columns(path):
    return {row["file"]: [row.get(column) for column in STORED_COLUMNS] for row in read_rows(path)}


def run_review(directory):
    """Start `facewarp review`, and interrupt it at its first wait for a request."""
    with mock.patch("uvicorn.Server.run", side_effect=KeyboardInterrupt), pytest.raises(SystemExit) as exit_info:
        main(["review", directory, "--no-browser"])
    assert exit_info.value.code == 0


def run_office():
    report = cards.make_cards("uploads", "office", cards.card_format("35x45", width=140), roster="roster.csv")
    return {entry.person: entry for entry in report.entries}


@pytest.mark.parametrize(
    ("directory", "report_name"), [("office", "report (2).csv"), ("plain", "report.csv"), ("checked", "report.csv")]
)
def test_review_rebuilds_report_from_stored_state(directory, report_name):
    report = Path(directory, report_name)
    expected_cards, expected_rows = read_cards(directory), read_stored_columns(report)
    report.unlink()
    run_review(directory)
    assert read_cards(directory) == expected_cards
    assert read_stored_columns(report) == expected_rows


def test_make_cards_keeps_decisions_and_corrections():
    released_cards, edited_report = read_cards("office"), Path("office/report.csv").read_bytes()
    entries = run_office()
    assert {person: entry.status for person, entry in entries.items() if entry.decided} == {
        "1001": "ok",
        "1002": "reject",
        "1003": "ok",
        "1004": "ok",
        "1008": "ok",
    }
    assert {person: entry.eyes for person, entry in entries.items() if entry.corrected} == {
        "1003": ((142, 135), (186, 138)),
        "1004": ((132, 144), (176, 141)),
    }
    actual_cards = read_cards("office")
    assert actual_cards.keys() >= APPROVED_CARDS
    assert "1002.jpg" not in actual_cards
    assert actual_cards["1007.jpg"] == released_cards["1007.jpg"]
    assert released_cards["1008.jpg"] in actual_cards.values()
    assert Path("office/report.csv").read_bytes() == edited_report
    assert {row["id"] for row in read_rows("office/chase.csv")} >= {"1002", "1005", "1006"}


def test_make_cards_applies_stored_frame_at_new_size():
    expected = np.asarray(Image.open("office/1001.jpg"), float)
    cards.make_cards("uploads", "office", cards.card_format("35x45", width=280), roster="roster.csv")
    actual = np.asarray(Image.open("office/1001.jpg").reduce(2), float)
    assert np.abs(actual - expected).mean() < 6


def test_make_cards_reads_edit_in_released_report():
    report = Path("office/report (2).csv")
    report.write_bytes(report.read_bytes().replace(b"Student 1009,review,", b"Student 1009,ok,"))
    entry = run_office()["1009"]
    assert (entry.status, entry.decided) == ("ok", True)
    assert Path("office/1009.jpg").is_file()


def test_make_cards_keeps_decision_without_roster():
    report = cards.make_cards("plain-uploads", "plain", cards.card_format("token", width=120))
    assert {entry.file.name: entry.status for entry in report.entries if entry.decided} == {"b.jpg": "reject"}
    assert read_cards("plain").keys() == {"a.jpg", "team/b.jpg"}


def test_make_cards_keeps_approved_identity_warning():
    card_format = cards.card_format("35x45", width=140)
    report = cards.make_cards(
        "checked-uploads", "checked", card_format, roster="checked-roster.csv", gallery="people.facewarp"
    )
    entries = {entry.person: entry for entry in report.entries}
    assert "wrong person" in [reason.fault for reason in entries["007"].reasons]
    assert read_cards("checked").keys() == {"1906.jpg"}


def test_erase_removes_person_from_released_directory():
    cards.erase("office", "1003")
    assert read_cards("office").keys() == APPROVED_CARDS - {"1003.jpg"}
    assert [path for path in Path("office").rglob("*") if path.is_file() and b"Student 1003" in path.read_bytes()] == []
