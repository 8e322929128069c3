import os
from pathlib import Path, PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from facewarp.io import discovery

posix = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links and file modes")


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def find_names(*arguments):
    return [photo.relative.as_posix() for photo in discovery.find_photos(*arguments)]


def test_find_photos_matches_extension_or_content(tmp_path, portrait):
    photo = portrait.read_bytes()
    expected = {"a.JPG": photo, "B/empty.heic": b"", "B/no extension": photo, "B/wrong.txt": photo, "李雷.png": photo}
    ignored = (".hidden.jpg", "._a.JPG", "B/Thumbs.db", "__MACOSX/a.jpg", ".git/a.jpg")
    write_files(
        tmp_path, expected | dict.fromkeys(ignored, photo) | {"notes.txt": b"P1 is the first", "logo.svg": b"<svg/>"}
    )
    assert find_names(tmp_path) == list(expected)
    assert find_names(tmp_path, [tmp_path / "B"]) == ["a.JPG", "李雷.png"]


def test_find_photos_lists_named_file_once(tmp_path):
    write_files(tmp_path, {"a.jpg": b"", "notes.txt": b""})
    sources = [tmp_path / "notes.txt", tmp_path / "gone.jpg", tmp_path, tmp_path / "a.jpg", str(tmp_path)]
    assert find_names(sources) == ["notes.txt", "gone.jpg", "a.jpg"]


@posix
def test_find_photos_follows_links_without_cycles(tmp_path):
    write_files(tmp_path, {"in/z/1.jpg": b"", "out/2.jpg": b""})
    for link, target in {"in/z/up": "in", "in/more": "out", "in/self": "in/self", "in/alias": "in/z"}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    os.mkfifo(tmp_path / "in/pipe.jpg")
    assert find_names(tmp_path / "in") == ["more/2.jpg", "self", "z/1.jpg"]


@pytest.mark.parametrize("text", ["李雷", "O'Neil", "=1+1", "Ada Lovelace", "[red]"])
def test_sanitize_name_keeps_valid_name(text):
    assert discovery.sanitize_name(text) == text


@given(st.text() | st.sampled_from(["../x", "..", "CON", "nul.txt", "C:\\x", "a\udcff", "李" * 300, "a. ", "__MACOSX"]))
def test_sanitize_name_returns_visible_portable_name(tmp_path_factory, text):
    name, directory = discovery.sanitize_name(text), tmp_path_factory.mktemp("names")
    assert PureWindowsPath(name).parts == Path(name).parts == (name,)
    assert name.split(".")[0].upper() not in ("", "CON", "NUL") and name[-1] not in ". "
    (directory / f"{name}.jpg").touch()
    assert len(find_names(directory)) == 1


def test_list_inputs_accounts_for_every_file(tmp_path, monkeypatch):
    write_files(tmp_path, dict.fromkeys(["a.pdf", "b.docx", "~$b.docx", "closed/1.jpg", "notes.txt", "z.jpg"], b"text"))
    scandir = os.scandir

    def deny_closed_directory(directory):
        if Path(directory).name == "closed":
            raise PermissionError
        return scandir(directory)

    monkeypatch.setattr(os, "scandir", deny_closed_directory)  # a mode wouldn't keep root out
    photos, skipped = discovery.list_inputs(tmp_path)
    assert [photo.path.name for photo in photos] == ["a.pdf", "b.docx", "closed", "z.jpg"]
    assert [other.path.name for other in skipped] == ["notes.txt"]


@posix
def test_find_photos_follows_link_into_hidden_directory(tmp_path):
    write_files(tmp_path, {".store/1/a.jpg": b"", "Bo/b.jpg": b""})
    (tmp_path / "Ada").symlink_to(tmp_path / ".store/1")
    (tmp_path / "Also Bo").symlink_to(tmp_path / "Bo")
    (tmp_path / ".store/1/back").symlink_to(tmp_path / ".store")
    assert find_names(tmp_path) == ["Ada/a.jpg", "Bo/b.jpg"]


@pytest.mark.parametrize(
    "name", ["#recycle", "@Recycle", "$RECYCLE.BIN", "RECYCLER", ".Trash-1000", "#snapshot", "@Recently-Snapshot"]
)
def test_find_photos_ignores_recycle_bin(tmp_path, name):
    write_files(tmp_path, dict.fromkeys([f"{name}/Bo/1.jpg", f"Ada/{name}/2.jpg", "Ada/1.jpg"], b""))
    assert find_names(tmp_path) == ["Ada/1.jpg"]
