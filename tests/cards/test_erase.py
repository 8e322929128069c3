import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cards.helpers import (
    ADA_UPLOAD,
    IGNORED_CHECKS,
    LENIENT_FORMAT,
    decide_upload,
    edit_row,
    list_cards,
    read_files,
    read_follow_ups,
    read_rows,
    read_stored_images,
    run_cli,
    run_with_roster,
    write_upload,
)
from fault_injection import find_bytes, sample_chunks

import facewarp as fw
from facewarp.cards import erase, make_cards

OUT = Path("out")


def sample_stored_images(*names):
    return [chunk for name in names for image in read_stored_images(name) for chunk in sample_chunks(image)]


@pytest.mark.parametrize("name", ["007", "out/007.jpg", f"up/{ADA_UPLOAD}"])
def test_erase_leaves_no_trace(roster, name):
    run_with_roster(roster=None)
    edit_row(run_with_roster(sheet="4x6in").table, "008.jpg", status="ok")
    run_with_roster(sheet="4x6in", combined_sheet="a4")
    traces = [*sample_stored_images(ADA_UPLOAD), b"Quill", b"ada@", b"WhatsApp", b"007.jpg", b'"007"']
    assert {trace for _, trace in find_bytes(OUT, traces)} >= {*traces[-5:], traces[0]}
    assert run_cli("erase", "out", name) == 0
    assert find_bytes(OUT, traces) == []
    assert list_cards() == ["008.jpg", "cards.pdf", "sheets/008 4x6in.pdf"]
    assert len(read_rows("out/report.csv")) == len(read_rows("out/report (2).csv")) == 3
    assert Path("up", ADA_UPLOAD).exists()


@pytest.mark.parametrize("roster_text", [None, "id\nS1001\nS1002\n", "id,photo\nS1001,S1001.jpg\nS1002,\n"])
def test_erase_removes_other_uploads_named_after_id(workspace, photo, roster_text):
    names = ["S1001.jpg", "S1001 (1).jpg", "S1001_new.png", "S1001/IMG_3.jpg"]
    for index, name in enumerate(names):
        write_upload(f"up/{name}", photo[:, ::-1], 90 - index)
    write_upload("up/S1002.jpg", photo)
    Path("roster.csv").write_text(roster_text or "")
    run_with_roster(roster=roster_text and "roster.csv")
    traces = [b"S1001", *sample_stored_images(*names)]
    assert len(erase("out", "S1001").photos) == len(names)
    assert find_bytes(OUT, traces) == []
    assert list_cards() == ["S1002.jpg"]


def test_erase_removes_unassigned_copy_of_file(roster):
    shutil.copy(f"up/{ADA_UPLOAD}", "up/holiday.jpg")
    run_with_roster()
    traces = [b"holiday", *sample_stored_images(ADA_UPLOAD)]
    erase("out", "007")
    assert find_bytes(OUT, traces) == []


@pytest.mark.parametrize("plot_directory", ["plots", "out/plots"])
def test_erase_removes_plots(workspace, photo, plot_directory):
    write_upload("up/S1001/a.jpg", photo)
    write_upload("up/S1002/a.jpg", photo[:, ::-1])
    Path("roster.csv").write_text("id\nS1001\nS1002\n")
    options = "--roster", "roster.csv", "--ignore", ",".join(IGNORED_CHECKS), "--plot", plot_directory
    assert run_cli("normalize", "up", "-o", "out", *options) == 0
    shutil.copy(f"{plot_directory}/S1001/a.plot.png", f"{plot_directory}/S1001/.facewarp-0123456789abcdef.tmp")
    assert erase("out", "S1001").left == []
    assert list(read_files(plot_directory)) == ["S1002/a.plot.png"]
    assert not Path(plot_directory, "S1001").exists()


def test_erase_removes_unregistered_plots_in_directory(uploads):
    make_cards("up", "out")
    assert run_cli("locate", "up", "--plot", "out/plots") == 0
    erase("out", "team/bo")
    assert list_cards() == ["ada.jpg", "plots/ada.plot.png"]


def test_erase_scrubs_tables_that_spreadsheet_saved(roster):
    shutil.copy(f"up/{ADA_UPLOAD}", "up/010.jpg")
    run_with_roster()
    decide_upload(ADA_UPLOAD, "reject")
    for table in OUT.glob("*.csv"):
        table.write_text(table.read_text("utf-8-sig").replace("\n007,", "\n7,").replace(",007,", ",7,"), "utf-8")
    assert erase("out", "007").left == []
    assert find_bytes(OUT, [b"Quill", b"ada@", b"as 007", b'"007"']) == []
    assert read_follow_ups().keys() == {"009"}
    assert "the same file as an erased person" in Path("out/report.csv").read_text("utf-8")
    assert list_cards() == []


def test_erase_removes_photo_sent_under_former_id(roster):
    run_with_roster()
    roster.write_text(roster.read_text().replace("Ada Quill,ada@", "Ed Stone,ed@") + "011,Ada Quill,,\n")
    run_with_roster()
    traces = [b"Quill", *sample_stored_images(ADA_UPLOAD)]
    erase("out", "011")
    assert find_bytes(OUT, traces) == []
    assert read_follow_ups()["007"] == "no photo"


def test_erase_reports_foreign_file_named_by_id(roster):
    run_with_roster()
    Path("out/010.jpg").write_bytes(b"a scan")
    assert erase("out", "010").left == [Path("out/010.jpg")]


def test_erase_rejects_unknown_name_without_erasing_others(roster, photo):
    write_upload("up/007 (1).jpg", photo, 80)
    run_with_roster()
    before = read_files("out")
    with pytest.raises(fw.InputError, match="no id, card or photo named 7"):
        erase("out", "007", "7")
    assert read_files("out") == before


def test_erase_withdraws_and_reports_retouched_card(roster):
    run_with_roster()
    Path("out/007.jpg").write_bytes(b"retouched")
    assert erase("out", "007", "010").left == [Path("out/withdrawn/007.jpg")]
    assert (list_cards(), list(read_follow_ups())) == (["withdrawn/007.jpg"], ["009"])


def test_erase_without_roster_keeps_namesake_in_other_directory(uploads, photo):
    write_upload("up/bo.jpg", photo, 80)
    make_cards("up", "out")
    erase("out", "team/bo")
    assert list_cards() == ["ada.jpg", "bo.jpg"]
    assert not Path("out/team").exists()


def test_erase_finds_person_of_interrupted_first_run(roster, monkeypatch):
    def interrupt_at_end(results, *_):
        yield from results
        raise KeyboardInterrupt

    monkeypatch.setattr("facewarp.cards.batch.run._COMMIT_INTERVAL_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        run_with_roster(progress=interrupt_at_end)
    traces = [b"WhatsApp", *sample_chunks(fw.cards.make_card(f"up/{ADA_UPLOAD}", LENIENT_FORMAT).encode())]
    assert len(find_bytes(OUT, traces)) > 2
    assert erase("out", "007").photos == [Path("up", ADA_UPLOAD).resolve()]
    assert (find_bytes(OUT, traces), list_cards()) == ([], [])


@pytest.mark.skipif(os.name == "nt", reason="SQLITE_TMPDIR has no effect on Windows")
def test_erase_creates_no_file_in_system_temporary_directory(workspace, photo):
    """SQLite unlinks its temporary files at once, but that changes the directory's modification time."""
    for index in range(60):  # the state database must exceed SQLite's page cache of 2 MB, or nothing would be spilled
        write_upload(f"up/{index}.jpg", photo[index:])
    make_cards("up", "out", fw.cards.card_format("2x2"))
    assert Path("out/.facewarp-cards").stat().st_size > 3_000_000
    temporary_directory = workspace / "tmp"
    temporary_directory.mkdir()
    os.utime(temporary_directory, (0, 0))
    environment = os.environ | dict.fromkeys(("SQLITE_TMPDIR", "TMPDIR"), str(temporary_directory))
    subprocess.run([sys.executable, "-m", "facewarp", "erase", "out", "1"], env=environment, check=True)
    assert temporary_directory.stat().st_mtime == 0
