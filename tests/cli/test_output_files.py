"""The rules for inputs and written files, as the commands keep them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import facewarp as fw
from facewarp.cli import main
from facewarp.cli.sorting import LabeledPhoto, sort_photos

WRITERS = {
    "out.png": ["locate in/a.jpg --plot", "identify g in/a.jpg --plot", "compare in/a.jpg in/a.jpg --plot"],
    "out.html": ["audit g --report", "evaluate eyes.csv --pipeline default --report"],
}


@pytest.fixture
def run_command(tmp_path, portrait, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    Image.open(portrait).reduce(2).save("in/a.jpg")
    Path("eyes.csv").write_text("file,xl,yl,xr,yr\nin/a.jpg,111,96,153,94\n")
    with fw.Gallery("g") as gallery:
        gallery.add("Ада", "in/a.jpg")

    def command(line):
        with pytest.raises(SystemExit) as exit_info:
            main(line.split())
        return exit_info.value.code or 0, *capsys.readouterr()

    return command


@pytest.mark.parametrize(("line", "out"), [(line, out) for out in WRITERS for line in WRITERS[out]])
def test_command_replaces_only_own_output(run_command, line, out):
    Path(out).write_text("mine")
    for source in "in/a.jpg", "g":
        Path(source).chmod(0o600)
    status, _, message = run_command(f"{line} {out}")
    assert (status, Path(out).read_text()) == (2, "mine") and "--overwrite" in message
    assert run_command(f"{line} {out} --overwrite")[0] == run_command(f"{line} {out}")[0] == 0
    assert os.name != "posix" or Path(out).stat().st_mode & 0o777 == 0o600
    if out.endswith(".png"):
        Image.open(out).load()


@pytest.mark.parametrize("command", ["locate", "identify g"])
def test_command_accounts_for_every_input(run_command, command):
    Image.open("in/a.jpg").save("in/b.pdf")
    Path("in/c.docx").write_bytes(b"PK\x03\x04")
    Path("in/notes.txt").write_text("no photo")
    status, stdout, message = run_command(f"{command} in --json")
    failed = {Path(row["file"]).name: "error" in (*row, row.get("status")) for row in json.loads(stdout)}
    assert (status, failed) == (3, {"a.jpg": False, "b.pdf": False, "c.docx": True})
    assert "notes.txt" in message


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_identify_sorts_privately_and_survives_failed_copy(run_command):
    Path("in/a.jpg").chmod(0o600)
    assert run_command("identify g in --sort-into sorted")[0] == 0
    assert Path("sorted/Ада/a.jpg").stat().st_mode & 0o777 == 0o600
    status, stdout, _ = run_command("identify g in --sort-into eyes.csv")
    assert status == 3 and "Ада" in stdout


def test_sort_into_separates_groups_of_two_runs(tmp_path):
    for name in "aba":
        (tmp_path / name).write_text(name)
        assert not sort_photos(tmp_path / "out", [LabeledPhoto(tmp_path / name, None, 1)], [])
    actual = {path.relative_to(tmp_path / "out").as_posix() for path in tmp_path.glob("out/*/*")}
    assert actual == {"_unknown 1/a", "_unknown 1 (2)/b"}


def test_print_csv_and_json_use_utf8_in_any_locale():
    code = r"from facewarp.cli import output as o; o.print_csv(['\u674e\xeb'], []); o.print_json('\u674e\xeb')"
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    as_csv, as_json = printed.decode("utf-8").splitlines()
    assert as_csv == json.loads(as_json) == "李ë"


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_command_tolerates_closed_stream(run_command, monkeypatch, stream):
    monkeypatch.setattr(sys, stream, None)
    for gallery, status in ("g", 0), ("absent", 2):
        with pytest.raises(SystemExit, match=str(status)):
            main(["identify", gallery, "in/a.jpg"])
