"""A printable card shows the person whose id it has."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from cards.helpers import (
    ADA_UPLOAD,
    IGNORED_CHECKS,
    assign_upload,
    decide_upload,
    edit_row,
    find_item,
    get_faults,
    list_cards,
    read_follow_ups,
    read_rows,
    run_with_roster,
    write_upload,
)

import facewarp as fw
from facewarp.cards import card_format
from facewarp.cards.batch import job
from facewarp.cards.batch.state import EyePositions
from facewarp.cards.review import ReviewSession
from facewarp.io import atomic
from facewarp.io.images import read_image

ORL_FORMAT = card_format("35x45", ignore=[*IGNORED_CHECKS, "blurred"])  # the photos are enlarged
DUPLICATE = ["somebody else's too"]


@pytest.fixture
def gallery(workspace, get_photo):
    """Ids 1 to 4 are enrolled, ids 1 to 8 are on the roster, and 1 has sent their own photo."""
    with fw.Gallery("last.facewarp") as gallery:
        for index in 1, 2, 3, 4:
            gallery.add(str(index), get_photo(index))
    Path("roster.csv").write_text("\n".join(["id", *"12345678"]))
    Path("up").mkdir()
    shutil.copy(get_photo(1, 1), "up/1.jpg")
    return Path("last.facewarp")


def rename_on_roster(old_name, new_name):
    Path("roster.csv").write_text(Path("roster.csv").read_text().replace(old_name, new_name))


def test_gallery_holds_back_other_peoples_faces(gallery, get_photo):
    for person_id, shot in {2: (5, 0), 5: (3, 1), 6: (6, 0), 7: (6, 1), 8: (8, 0)}.items():
        shutil.copy(get_photo(*shot), f"up/{person_id}.jpg")
    expected = {"1": [], "2": ["wrong person"], "5": DUPLICATE, "6": DUPLICATE, "7": DUPLICATE, "8": []}
    assert get_faults(run_with_roster(format=ORL_FORMAT, gallery=gallery)) == expected
    assert list_cards() == ["1.jpg", "8.jpg"]


def test_gallery_of_earlier_run_checks_later_uploads(gallery, get_photo):
    run_with_roster(format=ORL_FORMAT, gallery=gallery)
    shutil.copy(get_photo(5), "up/2.jpg")
    shutil.copy(get_photo(3, 1), "up/3.jpg")
    assert get_faults(run_with_roster(format=ORL_FORMAT)) == {"1": [], "2": ["wrong person"], "3": []}
    assert list_cards() == ["1.jpg", "3.jpg"]


@pytest.mark.parametrize("name", ["1.jpg", "2.jpg"])
def test_missing_gallery_holds_back_new_uploads(gallery, get_photo, name):
    shutil.copy(get_photo(3, 1), "up/3.jpg")
    run_with_roster(format=ORL_FORMAT, gallery=gallery)
    gallery.unlink()
    shutil.copy(get_photo(5), f"up/{name}")
    assert get_faults(run_with_roster(format=ORL_FORMAT))[name[0]] == ["identity not checked"]
    assert set(list_cards()) == {"1.jpg", "3.jpg"} - {name}


def test_gallery_does_not_replace_omitted_roster(gallery):
    run_with_roster(format=ORL_FORMAT, gallery=gallery)
    with pytest.raises(fw.InputError, match="roster again"):
        run_with_roster(format=ORL_FORMAT, gallery=gallery, roster=None)


def test_gallery_without_roster_checks_later_uploads(gallery, get_photo):
    run_with_roster(format=ORL_FORMAT, gallery=gallery, roster=None)
    shutil.copy(get_photo(5), "up/2.jpg")
    run_with_roster(format=ORL_FORMAT, roster=None)
    assert list_cards() == ["1.jpg"]


def test_assigned_upload_waits_for_identity_check(gallery, get_photo):
    shutil.copy(get_photo(2, 1), "up/selfie.jpg")
    run_with_roster(format=ORL_FORMAT, gallery=gallery)
    assign_upload("selfie.jpg", "2")
    assert list_cards() == ["1.jpg"]
    run_with_roster(format=ORL_FORMAT)
    assert list_cards() == ["1.jpg", "2.jpg"]


def test_approval_does_not_cover_another_face_with_gallery(gallery, get_photo):
    image = np.hstack([read_image(get_photo(1, 1)), read_image(get_photo(5))])
    write_upload("up/1.jpg", image)
    run_with_roster(format=ORL_FORMAT, gallery=gallery)
    decide_upload("1.jpg", "ok")
    session = ReviewSession("out")
    item = find_item(session, "1.jpg")
    other_face = max(fw.locate_all(image), key=lambda face: abs(face.left_eye[0] - item.record.render.eyes.left_x))
    (changed,) = session.set_eyes(item.record.id, item.version, EyePositions.from_face(other_face))
    session.flush()
    assert (changed.assessment.identity_faults, list_cards()) == (("identity not checked",), [])


def test_review_shows_photos_that_warning_refers_to(gallery, get_photo):
    for person_id, shot in {2: (5, 0), 6: (6, 0), 7: (6, 1)}.items():
        shutil.copy(get_photo(*shot), f"up/{person_id}.jpg")
    run_with_roster(format=ORL_FORMAT, gallery=gallery)
    session = ReviewSession("out")
    assert session.list_comparisons(find_item(session, "2.jpg").record.id) == [(("2", "", ""), None)]
    with fw.Gallery(gallery) as opened:
        assert opened.identify(session.read_gallery_photo("2")).person == "2"
    other_card = find_item(session, "7.jpg").record.render.card_digest
    assert session.list_comparisons(find_item(session, "6.jpg").record.id) == [(("7", "", ""), other_card)]


@pytest.mark.parametrize(("faults", "expected"), [((), "refused"), (["wrong person"], "wrong person")])
def test_follow_up_says_wrong_person_only_if_reviewer_does(gallery, get_photo, faults, expected):
    shutil.copy(get_photo(5), "up/2.jpg")
    run_with_roster(format=ORL_FORMAT, gallery=gallery)
    assert "2" not in read_follow_ups()
    decide_upload("2.jpg", "reject", faults=faults)
    assert read_follow_ups()["2"] == expected


def test_follow_up_omits_unreviewed_identity_fault_of_rejected_photo(roster):
    shutil.copy("up/009.jpg", "up/010.jpg")
    assert get_faults(run_with_roster())["009"] == ["blurred", *DUPLICATE]
    assert read_follow_ups() == {"009": "blurred", "010": "blurred"}


@pytest.mark.parametrize("is_upload_deleted", [False, True])
@pytest.mark.parametrize("is_approved", [False, True])
def test_reassigned_id_loses_former_holders_card(roster, photo, is_upload_deleted, is_approved):
    write_upload("up/010.jpg", photo, 80)
    run_with_roster()
    if is_approved:
        decide_upload("010.jpg", "ok")
    if is_upload_deleted:
        Path("up/010.jpg").unlink()
    rename_on_roster("=Di Vale", "Ed Stone")
    for _ in range(2):
        run_with_roster()
        assert (list_cards(), read_follow_ups()["010"]) == (["007.jpg"], "no photo")
    rename_on_roster("Ed Stone", "Vale Dí")
    run_with_roster()
    assert list_cards() == ["007.jpg", "010.jpg"]


def test_reassigned_id_accepts_new_holders_photo(roster, photo):
    run_with_roster()
    rename_on_roster("Ada Quill", "Ed Stone")
    write_upload(f"up/{ADA_UPLOAD}", photo, 80)
    assert get_faults(run_with_roster())["007"] == []


def test_reassigned_id_is_detected_in_renamed_file(roster, photo):
    write_upload("up/010.jpg", photo, 80)
    run_with_roster()
    rename_on_roster("=Di Vale", "Ed Stone")
    shutil.copy("up/010.jpg", "up/010 (1).jpg")
    run_with_roster()
    assert list_cards() == ["007.jpg"]


def test_partly_changed_name_waits_for_review(roster):
    run_with_roster()
    rename_on_roster("Ada Quill", "Ada Stone")
    assert get_faults(run_with_roster())["007"] == ["name changed"]
    assert (list_cards(), "007" in read_follow_ups()) == ([], False)
    decide_upload(ADA_UPLOAD, "ok")
    run_with_roster()
    assert list_cards() == ["007.jpg"]
    rename_on_roster("Ada Stone", "Ed Stone")
    run_with_roster()
    assert list_cards() == []


@pytest.mark.parametrize("name", ["010.docx", "010.png"])
@pytest.mark.parametrize("is_upload_deleted", [False, True])
def test_file_without_face_keeps_earlier_card(roster, photo, name, is_upload_deleted):
    write_upload("up/010.jpg", photo, 80)
    run_with_roster()
    card = Path("out/010.jpg").read_bytes()
    if is_upload_deleted:
        Path("up/010.jpg").unlink()
    atomic.write_file("up/010.docx", b"PK\x03\x04")
    if name.endswith(".png"):
        write_upload(f"up/{name}", np.zeros((90, 90), np.uint8))
    for _ in range(2):
        run_with_roster()
        assert (Path("out/010.jpg").read_bytes(), list(read_follow_ups())) == (card, ["009"])


def test_typed_approval_does_not_cover_fault_that_its_report_lacks(roster):
    shutil.copy(run_with_roster().table, "open.csv")
    shutil.copy("up/008.jpg", "up/010.jpg")
    run_with_roster()
    edit_row("open.csv", "008.jpg", "out/report.csv", status="ok")
    run_with_roster()
    assert list_cards() == ["007.jpg"]


def test_decide_rejects_approval_of_outdated_view(roster):
    run_with_roster()
    session = ReviewSession("out")
    item = find_item(session, "008.jpg")
    shutil.copy("up/008.jpg", "up/010.jpg")
    run_with_roster()
    with pytest.raises(fw.InputError, match="has changed"):
        session.decide({item.record.id: item.version}, "ok")


def test_upload_replaced_during_run_gets_no_card(roster, photo):
    def replace_upload(items, *_):
        write_upload(f"up/{ADA_UPLOAD}", photo[:, ::-1], 70)
        return items

    report = run_with_roster(progress=replace_upload, n_jobs=1)
    assert (get_faults(report)["007"], list_cards(), "007" in read_follow_ups()) == (["no card"], [], False)


def test_shared_placeholder_costs_one_render_and_linear_report(workspace, photo, monkeypatch):
    def measure_bytes_per_person(count):
        Path("roster.csv").write_text("\n".join(["id", *map(str, range(1000, 1000 + count))]))
        for index in range(count):
            shutil.copy("placeholder.jpg", f"up/{1000 + index}.jpg")
        report = run_with_roster()
        return (report.table.stat().st_size + report.page.stat().st_size) / count

    decoded_paths = []
    monkeypatch.setattr(job, "read_image", lambda path: decoded_paths.append(path) or read_image(path))
    write_upload("placeholder.jpg", photo)
    Path("up").mkdir()
    assert measure_bytes_per_person(30) >= measure_bytes_per_person(300)
    assert len(decoded_paths) == 1
    expected = "somebody else's too (the same file as 1001, 1002, 1003, 1004, 1005, and 294 more)"
    assert read_rows("out/report.csv")[0]["reasons"] == expected


def test_same_file_reason_lists_only_identical_files(gallery, get_photo):
    for person_id, shot in {5: (6, 0), 6: (6, 0), 7: (6, 1)}.items():
        shutil.copy(get_photo(*shot), f"up/{person_id}.jpg")
    report = run_with_roster(format=ORL_FORMAT, gallery=gallery)
    assert {entry.person: [reason.detail for reason in entry.reasons] for entry in report.entries} == {
        "1": [],
        "5": ["the same file as 6", "the same face as 7"],
        "6": ["the same file as 5", "the same face as 7"],
        "7": ["the same face as 5, 6"],
    }
