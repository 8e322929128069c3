"""Matching uploads to people by their paths, and assigning the rest."""

import shutil
from pathlib import Path, PurePosixPath

import pytest
from cards.helpers import (
    ADA_UPLOAD,
    assign_upload,
    get_faults,
    list_cards,
    read_follow_ups,
    run_with_roster,
    write_upload,
)

import facewarp as fw
from facewarp.cards.batch.owners import OwnerMatcher
from facewarp.cards.batch.state import Person

PEOPLE = [
    Person("0904", "Ada Quill"),
    Person("0905", "Zoë Reed"),
    Person("0907", "Cy Marsh"),
    Person("S1001", "Di Vale"),
    Person("2024", "Ed Stone"),
    Person("001", "Flo Park"),
    Person("012", "Flo Park"),
    Person("12", "Gus Hill"),
    Person("AB-77"),
]


@pytest.mark.parametrize(
    ("path", "expected_id"),
    [
        ("904.jpg", "0904"),
        ("00904.JPG", "0904"),
        ("0905_Name.jpg", "0905"),
        ("0905_Zoe_Reed.jpg", "0905"),
        ("Reed, Zoe - 905.jpeg", "0905"),
        ("0907 (1).jpg", "0907"),
        ("0907 - Copy (2).jpg", "0907"),
        ("0907.jpg.jpg", "0907"),
        ("photo_s1001.png", "S1001"),
        ("ab_77.jpg", "AB-77"),
        ("Quill Ada.jpg", "0904"),
        ("904/IMG_1234.jpg", "0904"),
        ("0907 Cy Marsh/1.jpg", "0907"),
        ("class b/904.jpg", "0904"),
        ("12 (1).jpg", "12"),
    ],
)
def test_match_path_finds_unambiguous_owner(path, expected_id):
    assert OwnerMatcher(PEOPLE).match_path(PurePosixPath(path)).person_id == expected_id


@pytest.mark.parametrize(
    "path",
    [
        "IMG_0905.jpg",
        "2024-03-05 at 10.30.jpg",
        "0904_0905.jpg",
        "0905_Cy_Marsh.jpg",
        "0905_Ada.jpg",
        "0904/0905 (1).jpg",
        "0012.jpg",
        "Flo Park.jpg",
        "somebody/1.jpg",
        "1 photo.jpg",
        "S10011.jpg",
        "09040.jpg",
    ],
)
def test_match_path_leaves_ambiguous_path_unmatched(path):
    assert OwnerMatcher(PEOPLE).match_path(PurePosixPath(path)).person_id is None


def test_make_cards_does_not_chase_senders_of_inexact_names(workspace, photo):
    Path("roster.csv").write_text("id,name\n0904,Ada Quill\n0905,Bo Reed\n0907,Cy Marsh\n0908,Di Vale\n")
    for index, name in enumerate(["904.jpg", "0905_Name.jpg", "0907 (1).jpg", "IMG_0908.jpg"]):
        write_upload(f"up/{name}", photo, 90 - index)
    run_with_roster()
    assert list_cards() == ["0904.jpg", "0905.jpg", "0907.jpg"]
    assert read_follow_ups() == {"0908": "no photo"}


@pytest.mark.parametrize("name", ["007 (1).jpg", "008_other.jpg"])
def test_make_cards_prefers_named_file_and_exact_name(roster, photo, name):
    write_upload(f"up/{name}", photo, 80)
    (entry,) = (entry for entry in run_with_roster().entries if entry.file.name == name)
    assert (entry.person, entry.card) == (None, None)


def test_assign_owner_survives_runs_and_moves(roster):
    run_with_roster()
    assign_upload("stray.jpg", "010")
    assert (list_cards(), list(read_follow_ups())) == (["007.jpg", "010.jpg"], ["009"])
    assert get_faults(run_with_roster())["010"] == []
    shutil.move("up", "moved")
    assert get_faults(run_with_roster("moved"))["010"] == []


def test_assign_owner_expires_with_file(roster, photo):
    run_with_roster()
    assign_upload("stray.jpg", "010")
    write_upload("up/stray.jpg", photo, 80)
    run_with_roster()
    assert list_cards() == ["007.jpg"]


def test_assign_owner_can_be_undone(roster):
    run_with_roster()
    assign_upload("stray.jpg", "010")
    assign_upload("stray.jpg", None)
    run_with_roster()
    assert (list_cards(), list(read_follow_ups())) == (["007.jpg"], ["009", "010"])


@pytest.mark.parametrize(
    ("name", "person_id", "message"), [("stray.jpg", "999", "999"), (ADA_UPLOAD, "010", "belongs to 007")]
)
def test_assign_owner_rejects_invalid_request(roster, name, person_id, message):
    run_with_roster()
    with pytest.raises(fw.InputError, match=message):
        assign_upload(name, person_id)
