"""Runs with a roster, and decisions."""

import os
import shutil
from pathlib import Path

import pytest
from cards.helpers import (
    ADA_UPLOAD,
    IGNORED_CHECKS,
    blur_image,
    decide_upload,
    edit_row,
    get_faults,
    list_cards,
    read_follow_ups,
    read_rows,
    run_with_roster,
    write_upload,
)

import facewarp as fw
from facewarp.cards import card_format, erase
from facewarp.io import atomic
from facewarp.io.images import read_image


def test_make_cards_writes_only_printable_cards(roster):
    report = run_with_roster(sheet="4x6in")
    assert list_cards() == ["007.jpg", "sheets/007 4x6in.pdf"]
    assert [list(row.values())[:4] for row in read_rows(report.chase_list)] == [
        ["009", "Cy Marsh", "cy@example.org", "blurred"],
        ["010", "'=Di Vale", "di@example.org", "no photo"],
    ]
    assert "not on the roster" in Path("out/report.csv").read_text("utf-8")
    assert all(32 <= float(row["head_mm"]) <= 34 for row in read_rows(report.table))


def test_decision_lasts_until_photo_changes(roster, photo):
    run_with_roster(sheet="4x6in", sheet_type="jpg")
    decide_upload("008.jpg", "ok")
    decide_upload(ADA_UPLOAD, "reject")
    assert list_cards() == ["008.jpg", "sheets/008 4x6in.jpg"]
    assert read_follow_ups()["007"] == "refused"
    run_with_roster(max_kb=60)
    assert list_cards() == ["008.jpg"]
    write_upload("up/008.jpg", blur_image(photo), 80)
    write_upload(f"up/{ADA_UPLOAD}", photo, 80)
    run_with_roster()
    assert list_cards() == ["007.jpg"]


@pytest.mark.parametrize(("word", "separator"), [("ok", ","), (" Approved", ";")])
def test_typed_status_applies_once(roster, word, separator):
    edit_row(run_with_roster().table, "008.jpg", separator=separator, status=word)
    edited = Path("out/report.csv").read_bytes()
    assert run_with_roster().table.name == "report (2).csv"
    assert list_cards() == ["007.jpg", "008.jpg"]
    decide_upload("008.jpg", "reject")
    run_with_roster()
    assert list_cards() == ["007.jpg"]
    assert Path("out/report.csv").read_bytes() == edited


def test_stale_report_overrides_no_decision(roster):
    shutil.copy(run_with_roster().table, "open.csv")
    decide_upload("008.jpg", "ok")
    edit_row("open.csv", "1013.jpg", "out/report.csv", status="reject")
    run_with_roster()
    assert list_cards() == ["008.jpg"]


def test_typed_status_expires_with_its_photo(roster, photo):
    edit_row(run_with_roster().table, "008.jpg", status="ok")
    write_upload("up/008.jpg", blur_image(photo), 80)
    table = run_with_roster().table
    assert list_cards() == ["007.jpg"]
    edit_row(table, "008.jpg", status="okk")
    with pytest.raises(fw.InputError, match=r"line \d: status must be"):
        run_with_roster()


def test_approval_does_not_pass_to_another_id(roster):
    run_with_roster()
    decide_upload("008.jpg", "ok")
    roster.write_text("id,photo\n011,008.jpg\n")
    run_with_roster()
    assert list_cards() == []


def test_wrong_roster_loses_no_decision(roster):
    run_with_roster()
    decide_upload("008.jpg", "ok")
    decide_upload(ADA_UPLOAD, "reject")
    Path("swapped.csv").write_text("id,photo\n007,008.jpg\n008,WhatsApp Image 1013.jpg\n")
    run_with_roster(roster="swapped.csv")
    assert list_cards() == []
    run_with_roster()
    assert list_cards() == ["008.jpg"]


def test_approval_does_not_cover_later_identity_fault(roster):
    run_with_roster()
    decide_upload("008.jpg", "ok")
    shutil.copy("up/008.jpg", "up/010.jpg")
    run_with_roster()
    assert list_cards() == ["007.jpg"]
    decide_upload("008.jpg", "ok")
    run_with_roster()
    assert list_cards() == ["007.jpg", "008.jpg"]


def test_decision_follows_copy_of_file(roster, photo):
    for name in "a", "b":
        write_upload(f"up/010/{name}.jpg", photo, 80)
    run_with_roster()
    decide_upload("010/b.jpg", "reject")
    decide_upload("008.jpg", "ok")
    assert list_cards() == ["007.jpg", "008.jpg"]
    shutil.copytree("up", "again")
    run_with_roster("again")
    assert (list_cards(), read_follow_ups()["010"]) == (["007.jpg", "008.jpg"], "refused")


def test_typed_status_applies_once_after_uploads_move(roster):
    edit_row(run_with_roster().table, "008.jpg", status="ok")
    decide_upload("008.jpg", "reject")
    Path("up").rename("moved")
    for _ in range(2):
        run_with_roster("moved")
        assert list_cards() == ["007.jpg"]


def test_typed_status_can_be_reverted_and_retyped(roster):
    table = run_with_roster().table
    for _ in range(2):
        original = table.read_bytes()
        edit_row(table, "008.jpg", status="ok")
        run_with_roster()
        assert list_cards() == ["007.jpg", "008.jpg"]
        table.write_bytes(original)
        run_with_roster()
        assert list_cards() == ["007.jpg"]


def test_typed_status_in_newer_report_applies_again(roster):
    edit_row(run_with_roster().table, "008.jpg", status="ok")
    decide_upload("008.jpg", None)
    edit_row("out/report (2).csv", "008.jpg", "out/report.csv", status="ok")
    run_with_roster()
    assert list_cards() == ["007.jpg", "008.jpg"]


def test_typed_status_needs_tracking_columns(roster):
    run_with_roster().table.write_text("file,status\n../up/008.jpg,review\n../up/WhatsApp Image 1013.jpg,reject\n")
    with pytest.raises(fw.InputError, match=r"line 3: .* keep all"):
        run_with_roster()


def test_card_of_outdated_size_is_held_back_but_kept(roster, photo):
    run_with_roster()
    card = Path("out/007.jpg").read_bytes()
    shutil.rmtree("up")
    write_upload("later/010.jpg", photo, 80)
    for _ in range(2):
        run_with_roster("later", card_format("2x2", ignore=IGNORED_CHECKS))
        assert (list_cards(), "007" in read_follow_ups()) == (["010.jpg"], False)
    run_with_roster("later")
    assert Path("out/007.jpg").read_bytes() == card


def test_deleted_upload_still_counts_as_duplicate(roster):
    run_with_roster()
    Path("later").mkdir()
    Path(f"up/{ADA_UPLOAD}").rename("later/010.jpg")
    for _ in range(2):
        assert get_faults(run_with_roster("later"))["010"] == ["somebody else's too"]
    decide_upload(ADA_UPLOAD, "ok")
    assert list_cards() == ["007.jpg"]


def test_shared_file_is_held_back(roster):
    shutil.copy(f"up/{ADA_UPLOAD}", "up/010.jpg")
    faults = get_faults(run_with_roster())
    assert faults["007"] == faults["010"] == ["somebody else's too"]
    assert list_cards() == []
    roster.write_text("id,photo\n1,stray.jpg\n2,stray.jpg\n")
    run_with_roster()
    with pytest.raises(fw.InputError, match="one person"):
        decide_upload("stray.jpg", "ok")
    assert read_follow_ups().keys() == {"1", "2"}


def test_later_uploads_add_to_directory(roster, photo):
    run_with_roster()
    card = Path("out/007.jpg").read_bytes()
    shutil.rmtree("up")
    write_upload("later/010.jpg", photo, 80)
    Path("other.csv").write_text("id\n555\n")
    for _ in range(2):
        run_with_roster("later", roster="other.csv")
        assert list_cards() == []
    run_with_roster("later")
    assert list_cards() == ["007.jpg", "010.jpg"]
    assert Path("out/007.jpg").read_bytes() == card
    assert read_follow_ups().keys() == {"008", "009"}


def test_newest_printable_photo_is_used(roster, photo):
    for age, image in enumerate([blur_image(photo), photo[9:], photo[20:]]):
        write_upload(f"up/010/{age}.jpg", image)
        os.utime(f"up/010/{age}.jpg", (0, 1e9 - age))
    assert [entry.file.name for entry in run_with_roster().entries if entry.person == "010" and entry.card] == ["1.jpg"]


def test_make_cards_requires_roster_of_earlier_run(roster):
    run_with_roster(roster=None)
    run_with_roster()
    assert list_cards() == ["007.jpg"]
    with pytest.raises(fw.InputError, match="roster again"):
        run_with_roster(roster=None)


def test_make_cards_rejects_ids_with_same_file_name(roster):
    roster.write_text("id\na/1\nA_1\n")
    with pytest.raises(fw.InputError, match="share the file"):
        run_with_roster()


def test_retouched_card_is_withdrawn_when_outdated(roster, photo):
    run_with_roster()
    Path("out/007.jpg").write_bytes(b"retouched")
    assert run_with_roster().withdrawn == []
    decide_upload(ADA_UPLOAD, "reject")
    assert list_cards() == ["withdrawn/007.jpg"]
    decide_upload(ADA_UPLOAD, None)
    Path("out/007.jpg").write_bytes(b"again")
    write_upload(f"up/{ADA_UPLOAD}", photo, 80)
    assert run_with_roster().withdrawn == [Path("out/withdrawn/007 (2).jpg")]
    assert read_image("out/007.jpg").shape == (531, 413, 3)
    assert [path.read_bytes() for path in erase("out", "007").left] == [b"again", b"retouched"]


def test_foreign_file_is_not_replaced(roster):
    atomic.write_file("out/007.jpg", b"retouched")
    (error,) = (entry.error for entry in run_with_roster().entries if entry.error)
    assert "007.jpg is not as facewarp wrote it" in error
    assert Path("out/007.jpg").read_bytes() == b"retouched"


def test_deleted_upload_with_deleted_card_is_not_restored(roster):
    run_with_roster()
    chunk = Path("out/007.jpg").read_bytes()[-300:-260]
    roster.write_text("id\n007\n")
    for path in Path("up", ADA_UPLOAD), Path("out/007.jpg"):
        path.unlink()
    run_with_roster()
    assert (list_cards(), read_follow_ups()) == ([], {"007": "no photo"})
    assert chunk not in Path("out/.facewarp-cards").read_bytes()


@pytest.mark.parametrize(
    ("refusal", "reasons", "advice"),
    [
        ({}, "blurred; refused", "Hold the camera still, and let it focus on your face. Send another photo."),
        ({"faults": ["sunglasses"]}, "sunglasses", "Take off sunglasses and tinted glasses."),
        ({"faults": ["glare"], "note": "=Wear your\nuniform."}, "glare; refused", "'=Wear your uniform."),
    ],
)
def test_follow_up_gives_reviewers_reason(roster, refusal, reasons, advice):
    run_with_roster()
    decide_upload("008.jpg", "reject", **refusal)
    run_with_roster()
    assert (read_follow_ups()["008"], read_follow_ups("advice")["008"]) == (reasons, advice)


@pytest.mark.parametrize(
    ("faults", "contradictions"),
    [
        (["too small", "tight crop"], ["Come closer", "Step back"]),
        (["too bright", "too dark"], ["more light", "out of direct sun"]),
        (["glare", "uneven light"], ["Face the light", "move the light"]),
    ],
)
def test_follow_up_has_no_contradictory_advice(roster, faults, contradictions):
    run_with_roster()
    assert all(any(text in fw.cards.CHECKS[fault] for fault in faults) for text in contradictions)
    decide_upload("008.jpg", "reject", faults=[*faults, "mouth open"])
    advice = read_follow_ups("advice")["008"]
    assert (advice.count("."), advice.endswith("Keep your lips together.")) == (2, True)
    assert [text for text in contradictions if text in advice] == []
