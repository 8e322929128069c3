import csv
import io
import json
import shutil
import subprocess
import sys

from PIL import Image

NAMES = ["=1+1", "O'Neil", "../x", "[red]", "李雷", "<b>$\\x$"]


def copy_file(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copyfile(source, target)


def test_commands_enroll_identify_and_edit_gallery(run_cli, get_photo, tmp_path):
    copy_file(get_photo(0), tmp_path / "photos/Ada/1.JPG")
    copy_file(get_photo(1), tmp_path / "photos/Bo.jpg")
    for junk in "Ada/.DS_Store", "Ada/._1.JPG", "Thumbs.db":
        (tmp_path / "photos" / junk).write_bytes(b"junk")
    assert "added: 2" in run_cli("enroll", "g.facewarp", "photos")
    (tmp_path / "photos/Cy.jpg").write_bytes(b"")
    assert [row["status"] for row in json.loads(run_cli("enroll", "g.facewarp", "photos", "--json", status=3))] == [
        "known",
        "known",
        "failed",
    ]
    assert run_cli("list", "g.facewarp").split() == ["person", "photos", "Ada", "1", "Bo", "1"]
    assert "Ada/1.JPG" in run_cli("identify", "g.facewarp", get_photo(0, 1))

    Image.new("RGB", (200, 200)).save("blank.png")
    probes = get_photo(1, 1), get_photo(2, 1), "blank.png"
    rows = json.loads(run_cli("identify", "g.facewarp", *probes, "--json", "--top", 2, status=1))
    assert [(row["status"], row["person"]) for row in rows] == [("match", "Bo"), ("unknown", None), ("no-face", None)]
    assert [candidate["person"] for candidate in rows[0]["candidates"]] == ["Bo", "Ada"]
    run_cli("identify", "g.facewarp", get_photo(1, 1), "absent.jpg", status=3)

    run_cli("rename", "g.facewarp", "Bo", "Bea")
    run_cli("merge", "g.facewarp", "Bea", "Ada")
    run_cli("remove", "g.facewarp", "--photo", 1)
    assert json.loads(run_cli("list", "g.facewarp", "--photos", "--json")) == [
        {"person": "Ada", "name": None, "photo": 2, "source": "Bo.jpg"}
    ]
    assert "Bo is not enrolled" in run_cli("remove", "g.facewarp", "Bo", status=2)


def test_commands_do_not_create_missing_gallery(run_cli, portrait, tmp_path):
    for command in ["list"], ["identify", portrait], ["remove", "Ada"], ["audit"]:
        assert "no such gallery" in run_cli(command[0], "typo.facewarp", *command[1:], status=2)
    assert not list(tmp_path.iterdir())


def test_enroll_rejects_directories_of_numbered_photos(run_cli, portrait, tmp_path):
    for person in "Ada", "Bo":
        copy_file(portrait, tmp_path / person / "1.jpg")
    assert "parent directory" in run_cli("enroll", "g.facewarp", "Ada", "Bo", status=2)


def test_commands_escape_special_characters_in_names(run_cli, get_photo, tmp_path):
    for person, name in enumerate(NAMES):
        run_cli("enroll", "g.facewarp", get_photo(person), "--name", name)
    probes = [get_photo(person, 1) for person in range(len(NAMES))]
    table = run_cli("identify", "g.facewarp", *probes, "--sort-into", "sorted", "--plot", "plots")
    assert all(name in table for name in NAMES)
    assert [row["person"] for row in json.loads(run_cli("identify", "g.facewarp", *probes, "--json"))] == NAMES
    rows = csv.DictReader(io.StringIO(run_cli("identify", "g.facewarp", *probes, "--csv")))
    assert [row["person"] for row in rows] == ["'=1+1", *NAMES[1:]]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["g.facewarp", "plots", "sorted"]
    assert len(list(tmp_path.glob("sorted/*/*.jpg"))) == len(list(tmp_path.glob("plots/*.png"))) == len(NAMES)
    run_cli("enroll", "g.facewarp", probes[-1], "--name", "alias", "--keep-doubtful")
    run_cli("audit", "g.facewarp", "--report", "audit.html")
    assert "&lt;b&gt;$" in (tmp_path / "audit.html").read_text(encoding="utf-8")


def test_enroll_roster_separates_namesakes_and_applies_eye_corrections(run_cli, get_photo, tmp_path):
    for person in range(2):
        copy_file(get_photo(person), tmp_path / f"uploads/{person}.jpg")
    roster = "Class list\r\nID;Name;File\r\n\r\n007;Wei Li;uploads\\0.jpg\r\n008;Wei Li;uploads\\1.jpg\r\n"
    (tmp_path / "roster.csv").write_text(roster, encoding="utf-8-sig", newline="")
    run_cli("enroll", "g.facewarp", "--roster", "roster.csv")
    assert "Wei Li (008)" in run_cli("identify", "g.facewarp", get_photo(1, 1))
    (tmp_path / "eyes.csv").write_text("file,xl,yl,xr,yr\nuploads/0.jpg,137,212,240,212\n")
    assert "added: 1, enrolled already: 1" in run_cli(
        "enroll", "g.facewarp", "--roster", "roster.csv", "--eyes", "eyes.csv"
    )


def test_identify_sorts_unknown_faces_by_group_idempotently(run_cli, get_photo, tmp_path):
    run_cli("enroll", "g.facewarp", get_photo(0), "--name", "_unknown")
    for directory, photo in zip("abcd", [get_photo(0, 1), get_photo(5), get_photo(5, 1), get_photo(6)], strict=True):
        copy_file(photo, tmp_path / "new" / directory / "photo.jpg")
    for _ in range(2):
        run_cli("identify", "g.facewarp", "new", "--group-unknown", "--sort-into", "sorted", status=1)
    assert sorted(len(list(directory.iterdir())) for directory in (tmp_path / "sorted").iterdir()) == [1, 1, 2]


def test_compare_command_reports_decision_or_energy(run_cli, get_photo, orl, tmp_path):
    assert run_cli("compare", get_photo(0), get_photo(0, 1), "--plot", "why.png").startswith("the same person")
    assert not json.loads(run_cli("compare", get_photo(0), get_photo(1), "--json", status=1))["same"]
    crops = orl / "s1/1.pgm", orl / "s1/2.pgm"
    assert run_cli("compare", *crops, "--crops", "--method", "zow", "--plot", "why.svg").startswith("zow energy")
    assert "overwrite" in run_cli("compare", "why.png", get_photo(0), "--plot", "why.png", status=2)


def test_identify_imports_neither_scikit_learn_nor_matplotlib(portrait, path):
    script = f"""
import contextlib, sys
from facewarp import cli
for command in "enroll", "identify":
    with contextlib.suppress(SystemExit):
        cli.main([command, {str(path)!r}, {str(portrait)!r}])
print(sorted({{"sklearn", "matplotlib", "scipy"}} & sys.modules.keys()))
"""
    *_, result_line, imported = subprocess.check_output([sys.executable, "-c", script], encoding="utf-8").splitlines()
    assert "like grace_hopper.jpg" in result_line
    assert imported == "[]"
