import shutil
import sqlite3
from contextlib import closing

import pytest
from fault_injection import kill_at_each_operation, requires_fork
from gallery.helpers import dump_database, execute_sql

import facewarp as fw
from facewarp.gallery import schema
from facewarp.recognition.recognizer import Recognizer


@pytest.fixture(scope="module")
def template_directory(get_photo, tmp_path_factory):
    """Two galleries with equal photo ids and revisions: Ada and Bo, and Cy and Di."""
    directory = tmp_path_factory.mktemp("restore")
    for name, people in ("backup", {"Ada": 0, "Bo": 1}), ("current", {"Cy": 2, "Di": 3}):
        with fw.Gallery(directory / name) as gallery:
            gallery.add_all([fw.Entry(person, get_photo(subject)) for person, subject in people.items()])
    return directory


@pytest.fixture
def backup_path(template_directory, tmp_path):
    return shutil.copyfile(template_directory / "backup", tmp_path / "backup.facewarp")


@pytest.fixture
def current_path(template_directory, path):
    return shutil.copyfile(template_directory / "current", path)


def test_restore_command_requires_overwrite_for_existing_gallery(run_cli, current_path, backup_path):
    current_bytes, backup_bytes = current_path.read_bytes(), backup_path.read_bytes()
    assert "--overwrite" in run_cli("restore", current_path, backup_path, status=2)
    assert current_path.read_bytes() == current_bytes
    assert run_cli("restore", current_path, backup_path, "--overwrite").startswith("restored")
    assert dump_database(current_path) == dump_database(backup_path)
    assert backup_path.read_bytes() == backup_bytes


@requires_fork
@pytest.mark.parametrize("crashed_file", ["kept", "deleted", "copied-over"])
def test_restore_ignores_stale_journal(current_path, backup_path, tmp_path, crashed_file):
    def remove_person():
        fw.Gallery(current_path, preload=False).remove("Cy")

    journal_count = 0
    for kill_point in kill_at_each_operation(remove_person, tmp_path):
        journal_count += (tmp_path / "people.facewarp-journal").exists()
        if crashed_file == "deleted":
            current_path.unlink()
        elif crashed_file == "copied-over":
            shutil.copyfile(backup_path, current_path)
        fw.restore_gallery(current_path, backup_path, overwrite=crashed_file != "deleted")
        assert sorted(tmp_path.iterdir()) == [backup_path, current_path], kill_point
        assert dump_database(current_path) == dump_database(backup_path), kill_point
        assert current_path.stat().st_mode & 0o777 == 0o600 or crashed_file != "deleted"
    assert journal_count >= 3


@pytest.mark.parametrize("damage", [slice(0, 16), slice(100, 8192), slice(8192, 30_000), slice(50, None)])
def test_restore_replaces_damaged_gallery_only_with_overwrite(current_path, backup_path, damage):
    content = bytearray(current_path.read_bytes())
    content[damage] = b"" if damage.stop is None else b"\xff" * (damage.stop - damage.start)
    current_path.write_bytes(content)
    with pytest.raises(fw.ExistingFileError, match="overwrite=True"):
        fw.restore_gallery(current_path, backup_path)
    assert current_path.read_bytes() == content
    fw.restore_gallery(current_path, backup_path, overwrite=True)
    assert dump_database(current_path) == dump_database(backup_path)


@pytest.mark.parametrize("kind", ["missing", "empty", "truncated", "damaged", "foreign", "directory", "same-file"])
def test_restore_rejects_unusable_backup_and_changes_nothing(current_path, backup_path, kind):
    content = backup_path.read_bytes()
    backup_path.unlink()
    match kind:
        case "empty" | "truncated":
            backup_path.write_bytes(content[: 0 if kind == "empty" else len(content) // 2])
        case "damaged":
            backup_path.write_bytes(content[:16384] + bytes(8192) + content[24576:])
        case "foreign":
            execute_sql(backup_path, "CREATE TABLE recipes (name)")
        case "directory":
            backup_path.mkdir()
        case "same-file":
            backup_path.hardlink_to(current_path)
    expected = current_path.read_bytes()
    with pytest.raises(fw.FacewarpError, match="facewarp"):
        fw.restore_gallery(current_path, backup_path, overwrite=True)
    assert current_path.read_bytes() == expected


@pytest.mark.parametrize("journal_mode", ["DELETE", "WAL"])
def test_restore_reaches_open_gallery(current_path, backup_path, get_photo, journal_mode):
    """The photo ids are equal, so a stale index would accept Cy's face as Ada."""
    execute_sql(current_path, f"PRAGMA journal_mode = {journal_mode}")
    with fw.Gallery(current_path) as gallery:
        assert gallery.identify(get_photo(2, 1)).person == "Cy"
        fw.restore_gallery(current_path, backup_path, overwrite=True)
        assert [gallery.identify(get_photo(subject, 1)).person for subject in (0, 2)] == ["Ada", None]


def test_restore_during_search_gives_no_wrong_name(current_path, backup_path, get_photo, monkeypatch):
    rank = Recognizer.rank_people

    def restore_and_rank(*arguments):
        monkeypatch.undo()
        fw.restore_gallery(current_path, backup_path, overwrite=True)
        return rank(*arguments)

    with fw.Gallery(current_path) as gallery:
        monkeypatch.setattr(Recognizer, "rank_people", restore_and_rank)
        assert gallery.identify(get_photo(2, 1)).person is None


def test_restore_during_cache_rebuild_gives_no_wrong_name(current_path, backup_path, get_photo):
    def restore_midway(items, description, total):
        for item in items:
            fw.restore_gallery(current_path, backup_path, overwrite=True)
            yield item

    execute_sql(current_path, "DELETE FROM cache")
    with fw.Gallery(current_path, progress=restore_midway) as gallery:
        assert [gallery.identify(get_photo(subject, 1)).person for subject in (0, 2)] == ["Ada", None]


def test_restore_times_out_on_locked_gallery(current_path, backup_path, monkeypatch):
    monkeypatch.setattr(schema, "BUSY_TIMEOUT_SECONDS", 0.05)
    expected = current_path.read_bytes()
    with closing(sqlite3.connect(current_path, isolation_level=None)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        with pytest.raises(fw.GalleryError, match="locked"):
            fw.restore_gallery(current_path, backup_path, overwrite=True)
    assert current_path.read_bytes() == expected
