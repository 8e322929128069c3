import errno
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from cards.helpers import (
    IGNORED_CHECKS,
    LENIENT_FORMAT,
    edit_row,
    list_cards,
    read_files,
    read_rows,
    run_cli,
    run_with_roster,
    write_upload,
)

import facewarp as fw
from facewarp.cards import make_cards, read_corrections
from facewarp.cards.batch import job
from facewarp.cards.review import ReviewSession
from facewarp.io import atomic
from facewarp.io.images import encode_image, read_image


def list_rendered(*arguments, **options):
    return [entry.file.name for entry in make_cards(*arguments, **options).entries if not entry.reused]


def shift_eyes(table, target=None, separator=",", shift=9):
    """Move the eyes in ada's row."""
    (row,) = (row for row in read_rows(table) if row["file"].endswith("ada.jpg"))
    decimal_mark = "," if separator == ";" else "."
    cells = {
        column: f"{float(row[column]) + shift:g}".replace(".", decimal_mark) for column in ("xl", "yl", "xr", "yr")
    }
    edit_row(table, "ada.jpg", target, separator, **cells)


def test_make_cards_mirrors_directories_with_distinct_names(uploads):
    for name in "ADA.png", "ada (2).jpg", "j.smith":
        shutil.copy(uploads / "ada.jpg", uploads / name)
    before = read_files(uploads)
    run = make_cards("up", "out", n_jobs=2)
    assert {entry.file.name: entry.card.as_posix() for entry in run.entries} == {
        "ada.jpg": "out/ada.jpg",
        "ada (2).jpg": "out/ada (2).jpg",
        "ADA.png": "out/ADA (3).jpg",
        "j.smith": "out/j.smith.jpg",
        "bo.jpg": "out/team/bo.jpg",
    }
    assert read_files(uploads) == before


def test_make_cards_renders_only_changed_uploads(uploads, photo, tmp_path):
    assert list_rendered("up", "out") == ["ada.jpg", "bo.jpg"]
    first = read_files(tmp_path / "out")
    assert list_rendered("up", "out") == []
    assert read_files(tmp_path / "out") == first
    (uploads / "ada.jpg").write_bytes(encode_image(photo[10:], "JPEG"))
    assert list_rendered("up", "out") == ["ada.jpg"]
    (tmp_path / "out/team/bo.jpg").unlink()
    assert list_rendered("up", "out") == []
    assert (tmp_path / "out/team/bo.jpg").read_bytes() == first["team/bo.jpg"]
    assert list_rendered("up", "out", fill="red") == list_rendered("up", "out", "2x2") == ["ada.jpg", "bo.jpg"]
    assert read_files(tmp_path / "out").keys() == first.keys()


def test_make_cards_gives_same_files_on_processes(uploads, monkeypatch):
    make_cards("up", "threads")
    monkeypatch.setattr("facewarp.parallel.executor._PHOTOS_PER_PROCESS", 1)
    make_cards("up", "processes", n_jobs=2)
    assert read_files("processes") == read_files("threads")


def test_card_name_is_not_reused_by_another_upload(uploads, photo, tmp_path):
    make_cards("up", "out")
    card = (tmp_path / "out/ada.jpg").read_bytes()
    uploads.rename("moved")
    assert make_cards("moved", "out").entries[0].card.name == "ada.jpg"
    shutil.rmtree("moved")
    atomic.write_file("other/ada.jpg", encode_image(photo[:, ::-1], "JPEG"))
    assert make_cards("other", "out").entries[0].card.name == "ada (2).jpg"
    assert (tmp_path / "out/ada.jpg").read_bytes() == card


def test_make_cards_keeps_foreign_files(uploads, tmp_path):
    for name in "ada.jpg", "report.html":
        atomic.write_file(f"out/{name}", b"mine")
    make_cards("up", "out")
    (tmp_path / "out/team/bo.jpg").write_bytes(b"mine")
    run = make_cards("up", "out", "avatar")
    assert [entry.card.name for entry in run.entries] == ["ada (2).jpg", "bo (2).jpg"]
    assert [name for name, data in read_files(tmp_path / "out").items() if data == b"mine"] == [
        "ada.jpg",
        "report.html",
        "team/bo.jpg",
    ]


def test_card_is_removed_when_new_photo_has_no_face(uploads, tmp_path):
    make_cards("up", "out")
    (uploads / "ada.jpg").write_bytes(encode_image(np.zeros((90, 90), np.uint8), "JPEG"))
    assert make_cards("up", "out").entries[0].error == "up/ada.jpg: no face was found"
    assert not (tmp_path / "out/ada.jpg").exists()


def test_make_cards_skips_its_own_output(uploads):
    make_cards("up", "up/cards")
    assert len(make_cards("up", "up/cards").entries) == 2
    with pytest.raises(fw.InputError, match="separate directory"):
        make_cards("up", "up")


@pytest.mark.parametrize(
    "options",
    [
        {"fill": "nothing"},
        {"background": "no"},
        {"pipeline": "x"},
        {"max_kb": 0},
        {"format": "9999x9px"},
        {"sheet": "a4"},
        {"format": "uk", "sheet": "a9"},
        {"format": "uk", "sheet": "a4", "sheet_type": "doc"},
        {"format": "uk", "combined_sheet": "a9"},
        {"combined_sheet": "a4"},
        {"format": None},
        {"sources": None},
        {"sources": [None]},
        {"sources": "up\0"},
        {"out": None},
        {"out": "out\0"},
        {"roster": ["S1001"]},
        {"gallery": 3},
        {"eyes": [(1, 2), (3, 4)]},
        {"appearance": 3},
        {"skip": None},
        {"fill": [[1, 2], [3]]},
        {"max_kb": "5"},
        {"n_jobs": 0},
        {"progress": True},
        {"pipeline": object()},
    ],
)
def test_make_cards_rejects_invalid_argument_before_writing(uploads, tmp_path, options):
    with pytest.raises(fw.InputError):
        make_cards(**{"sources": "up", "out": "out"} | options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("max_kb", [1, 2.5])
def test_unreachable_max_kb_deletes_nothing(uploads, capsys, max_kb):
    make_cards("up", "cards", "35x45")
    before = read_files("cards")
    assert run_cli("normalize", "up", "--format", "35x45", "--max-kb", max_kb) == 2
    assert "kB" in capsys.readouterr().err
    assert read_files("cards") == before
    assert list_rendered("up", "cards", "35x45") == []


def test_damaged_upload_keeps_earlier_card(uploads):
    card = make_cards("up", "out").entries[0].card
    before = card.read_bytes()
    (uploads / "ada.jpg").write_bytes(b"\xff\xd8 broken")
    ada, bo = make_cards("up", "out").entries
    assert (ada.status, bo.reused, card.read_bytes()) == ("reject", True, before)
    assert "the earlier card stays" in ada.error


def test_normalize_reports_every_input(uploads, photo, capsys):
    atomic.write_file("up/scan.pdf", encode_image(photo, "PDF", dpi=(150, 150)))
    atomic.write_file("up/letter.docx", b"PK\x03\x04")
    atomic.write_file("up/notes.txt", b"hello")
    assert run_cli("normalize", "up") == 3
    rows = {row["file"]: row for row in read_rows("cards/report.csv")}
    assert rows["../up/scan.pdf"]["card"] == "scan.jpg"
    assert rows["../up/letter.docx"]["reasons"].startswith("unreadable")
    assert "notes.txt" in capsys.readouterr().err


@pytest.mark.skipif(os.name == "nt", reason="Windows has no modes")
def test_outputs_are_no_more_readable_than_uploads(uploads, tmp_path):
    (uploads / "ada.jpg").chmod(0o600)
    make_cards("up", "out", LENIENT_FORMAT, sheet="4x6in")
    assert run_cli("normalize", "up/ada.jpg", "-o", "out/single.png") == 0
    shared = {path.name for path in (tmp_path / "out").rglob("*.*") if path.stat().st_mode & 0o077}
    assert shared <= {"bo.jpg", "bo 4x6in.pdf"}


def test_store_drops_images_of_deleted_upload(uploads, tmp_path):
    card = make_cards("up", "out").entries[0].card
    chunk = card.read_bytes()[-300:-200]
    assert chunk in (tmp_path / "out/.facewarp-cards").read_bytes()
    (uploads / "ada.jpg").unlink()
    make_cards("up", "out")
    card.unlink()
    make_cards("up", "out")
    assert not card.exists()
    assert chunk not in (tmp_path / "out/.facewarp-cards").read_bytes()


def test_make_cards_locks_directory(uploads):
    def start_second_run(items, *_):
        with pytest.raises(fw.FileError, match="another run"):
            make_cards("up", "out")
        return items

    assert all(entry.card for entry in make_cards("up", "out", progress=start_second_run).entries)


@pytest.mark.parametrize("separator", ",;")
def test_edited_eyes_move_only_their_card(uploads, separator):
    first = make_cards("up", "out")
    assert len(read_corrections(first.table)) == 0
    shift_eyes(first.table, separator=separator)
    edited = first.table.read_bytes()
    ada, bo = make_cards("up", "out", eyes=first.table).entries
    assert (ada.corrected, bo.corrected, bo.reused) == (True, False, True)
    assert np.subtract(ada.eyes, first.entries[0].eyes) == pytest.approx(9, abs=0.06)
    assert np.abs(read_image(ada.card).astype(float) - fw.normalize(ada.file, eyes=ada.eyes)).mean() < 3
    last = make_cards("up", "out", "2x2")
    assert last.entries[0].eyes == ada.eyes
    assert read_corrections(last.table)(ada.file).left_eye == ada.eyes[0]
    assert first.table.read_bytes() == edited


def test_correction_expires_with_its_photo(uploads, photo):
    table = make_cards("up", "out").table
    shift_eyes(table)
    make_cards("up", "out", eyes=table)
    (uploads / "ada.jpg").write_bytes(encode_image(photo[40:], "JPEG"))
    assert not make_cards("up", "out").entries[0].corrected
    assert not make_cards("up", "out", eyes=table).entries[0].corrected


def test_corrections_from_moved_report_find_their_photos(uploads, tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    shift_eyes(make_cards("up", "out").table, tmp_path / "a/b/edited.csv")
    assert make_cards("up", "out", eyes="a/b/edited.csv").entries[0].corrected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("up/ada.jpg,300,290,,290", "xr column is empty"),
        ("up/ada.jpg,400,290,300,290", "swapped"),
        ("absent.jpg,1,2,30,4", "no photo absent.jpg"),
        ("ada.jpg,1,2,30,4", "can be"),
        ("up/ada.jpg,1,2,30,4\nup/ada.jpg,1,2,31,4", "earlier row"),
    ],
)
def test_invalid_corrections_name_their_line(uploads, tmp_path, rows, message):
    shutil.copy(uploads / "ada.jpg", uploads / "team")
    (tmp_path / "eyes.csv").write_text(f"file,xl,yl,xr,yr\n{rows}")
    with pytest.raises(fw.InputError, match=rf"line \d: .*{message}"):
        make_cards("up", "out", eyes="eyes.csv")


def test_eyes_outside_photo_fail_only_its_card(uploads, tmp_path):
    (tmp_path / "eyes.csv").write_text("File;XL;YL;XR;YR\nteam\\bo.jpg;3000;290;4000;290")
    ada, bo = make_cards("up", "out", eyes="eyes.csv").entries
    assert ada.card
    assert "not inside" in bo.error


def test_normalize_continues_after_bad_photo(uploads, tmp_path, capsys):
    (uploads / "z&<i>.jpg").touch()
    options = "--format", "35x45", "--ignore", ",".join(IGNORED_CHECKS), "--max-kb", 20, "--json", "--plot", "plots"
    assert run_cli("normalize", "up", *options) == 3
    printed = capsys.readouterr()
    ada, _, bad = json.loads(printed.out)
    assert (ada["status"], bad["status"], bad["card"]) == ("ok", "reject", None)
    assert ada["quality"]["eye_distance"] > 50
    assert "z&<i>.jpg: the file is empty" in printed.err
    assert (tmp_path / ada["card"]).stat().st_size <= 20_000
    assert list(read_files(tmp_path / "plots")) == ["ada.plot.png", "team/bo.plot.png"]
    page = (tmp_path / "cards/report.html").read_text()
    assert page.index("z&amp;&lt;i&gt;.jpg") < page.index("ada.jpg")
    assert page.count("<img") == 4


def test_normalize_single_file_needs_overwrite(uploads, tmp_path):
    single = "normalize", "up/ada.jpg", "-o"
    assert run_cli(*single, "a.png") == run_cli(*single, "a.png") == 0
    assert run_cli(*single, "a.png", "--width", 120) == 2
    assert np.array_equal(read_image("a.png"), fw.normalize("up/ada.jpg"))
    assert run_cli(*single, "a.png", "--width", 120, "--fill", "0,0,255", "--overwrite") == 0
    assert read_image("a.png").shape == (160, 120, 3)
    assert run_cli(*single, "up/ada.jpg", "--overwrite") == run_cli("normalize", "up", "-o", "b.png") == 2


@pytest.mark.parametrize("pipeline", ["default", "paper"])
def test_locate_matches_library(uploads, capsys, pipeline):
    assert run_cli("locate", "up/ada.jpg", "absent.jpg", "--json", "--pipeline", pipeline) == 3
    ada, absent = json.loads(capsys.readouterr().out)
    assert tuple(ada["left_eye"]) == fw.locate("up/ada.jpg", pipeline=pipeline).left_eye
    assert absent["error"] == "absent.jpg: no such file or directory"


def test_locate_lists_every_face_with_plot(uploads, photo, capsys):
    atomic.write_file("two.png", encode_image(np.hstack([photo, photo]), "PNG"))
    assert run_cli("locate", "two.png", "--all", "--plot", "how.png") == 0
    assert capsys.readouterr().out.count("two.png") == 2
    assert read_image("how.png").shape[1] == 700
    assert run_cli("locate", "two.png", "--plot", "two.png", "--overwrite") == 2


def test_interrupted_run_keeps_last_result_and_its_renders(uploads, monkeypatch):
    def interrupt_at_end(results, *_):
        yield from results
        raise KeyboardInterrupt

    make_cards("up", "out")
    before = read_files("out")
    monkeypatch.setattr("facewarp.cards.batch.run._COMMIT_INTERVAL_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        make_cards("up", "out", "2x2", progress=interrupt_at_end)
    ReviewSession("out").flush()
    assert read_files("out") == before
    assert list_rendered("up", "out", "2x2") == []
    make_cards("up", "new", "2x2")
    assert read_files("out") == read_files("new")


@pytest.mark.parametrize("target", ["PIL.Image.open", "facewarp.cards.batch.job.CardRenderer.compute_settings_digest"])
def test_memory_error_ends_run_without_blaming_photo(roster, photo, target, capsys):
    def raise_memory_error(*_, **__):
        raise MemoryError

    run_with_roster()
    before = read_files("out")
    write_upload("up/010.jpg", photo, 80)
    arguments = (
        "normalize",
        "up",
        "-o",
        "out",
        "--roster",
        roster,
        "--format",
        "35x45",
        "--ignore",
        ",".join(IGNORED_CHECKS),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(target, raise_memory_error)
        assert run_cli(*arguments) == 2
    assert "010.jpg" not in capsys.readouterr().err
    assert read_files("out") == before
    assert run_cli(*arguments) == 0
    assert list_cards() == ["007.jpg", "010.jpg"]


class WorkerKillingRenderer(job.CardRenderer):
    """Unpickling it ends the worker process, as the kernel's out-of-memory killer would."""

    def __reduce__(self):
        return os._exit, (9,)


def test_killed_worker_ends_run_without_blaming_photo(roster, photo, monkeypatch):
    run_with_roster()
    before = read_files("out")
    monkeypatch.setattr("facewarp.cards.batch.run.CardRenderer", WorkerKillingRenderer)
    monkeypatch.setattr("facewarp.parallel.choose_process_count", lambda _: 2)
    with pytest.raises(fw.errors.WorkerError):
        run_with_roster(max_kb=90, n_jobs=2)
    assert read_files("out") == before


def test_file_system_error_does_not_chase_sender(roster, monkeypatch):
    def raise_io_error(path):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(job, "read_image", fw.errors.translate_os_errors("upload")(raise_io_error))
    report = run_with_roster()
    assert all("Input/output error" in entry.error for entry in report.entries)
    assert [follow_up.person.id for follow_up in report.chased] == ["010"]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no modes")
@pytest.mark.parametrize("private_path", ["up", "up/ada.jpg"])
@pytest.mark.parametrize("command", ["normalize", "review", "erase"])
def test_permissions_follow_uploads_made_private(uploads, private_path, command):
    def list_shared_files():
        paths = [*Path("out").rglob("*.*"), *Path("plots").rglob("*.*")]
        return {path.name for path in paths if path.stat().st_mode & 0o077}

    options = "--format", "35x45", "--ignore", ",".join(IGNORED_CHECKS), "--sheet", "4x6in", "--combined-sheet", "a4"
    assert run_cli("normalize", "up", "-o", "out", *options, "--plot", "plots") == 0
    edit_row("out/report.csv", "bo.jpg", status="review")
    assert list_shared_files() >= {"ada.jpg", "ada 4x6in.pdf", "ada.plot.png", "cards.pdf", "report.csv"}
    Path(private_path).chmod(0o700)
    match command:
        case "normalize":
            run_cli("normalize", "up", "-o", "out", *options)
        case "review":
            ReviewSession("out").flush()
        case "erase":
            fw.cards.erase("out", "team/bo")
    is_bo_shared = private_path != "up" and command != "erase"
    assert list_shared_files() == ({"bo.jpg", "bo.plot.png"} if is_bo_shared else set())


def test_locked_report_gets_numbered_name(roster, photo, monkeypatch):
    """Windows lets nobody replace or delete a file that Excel has open."""

    def deny_access_to_reports(function):
        def call(*paths, **options):
            if Path(paths[-1]).name in ("report.csv", "chase.csv"):
                raise PermissionError(errno.EACCES, "Access is denied")
            return function(*paths, **options)

        return call

    run_with_roster()
    write_upload("up/010.jpg", photo, 80)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", deny_access_to_reports(os.replace))
        patch.setattr(os, "unlink", deny_access_to_reports(os.unlink))
        report = run_with_roster()
        assert (report.table.name, report.chase_list.name) == ("report (2).csv", "chase (2).csv")
        assert [row["id"] for row in read_rows(report.chase_list)] == ["009"]
        assert {path.name for path in fw.cards.erase("out", "009").left} == {"report.csv", "chase.csv"}
    assert run_with_roster().table.name == "report.csv"
    assert list(Path("out").glob("*(2)*")) == []


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
@pytest.mark.parametrize("output", ["out", "card.jpg"])
def test_normalize_prints_eyes_in_image_as_viewed(workspace, photo, capsys, quarter_turns, output):
    marker = np.zeros(photo.shape[:2])
    marker[tuple(np.rint(fw.locate(photo).left_eye[::-1]).astype(int))] = 1
    expected = np.argwhere(np.rot90(marker, quarter_turns))[0, ::-1]
    write_upload("up/a.jpg", np.rot90(photo, quarter_turns))
    assert run_cli("normalize", "up/a.jpg", "-o", output, "--json") == 0
    (entry,) = json.loads(capsys.readouterr().out)
    assert entry["left_eye"] == pytest.approx(expected, abs=5)


def test_report_has_eyes_in_rotated_image(workspace, photo):
    write_upload("up/a.jpg", np.rot90(photo))
    (row,) = read_rows(make_cards("up", "out").table)
    assert row["rotation"] == "270"
    assert (float(row["xl"]), float(row["yl"])) == pytest.approx(fw.locate(photo).left_eye, abs=5)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such a name")
def test_make_cards_stores_undecodable_file_name(uploads):
    name = os.fsdecode(b"caf\xe9.jpg")
    (uploads / "ada.jpg").rename(uploads / name)
    make_cards("up", "out")
    assert list_rendered("up", "out") == []
    assert list_cards() == [name, "team/bo.jpg"]
