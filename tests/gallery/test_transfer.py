"""Exports, imports and backups are lossless, and change nothing else."""

import csv
import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

import facewarp as fw

pytestmark = pytest.mark.filterwarnings("ignore:.*not imported")

IDS = [7, "007", "=1+1", "../x", "Ada", "ada", "CON", "people.json", "李" * 300, "a\nb\0c"]
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "version-1.facewarp"


@pytest.fixture(scope="module")
def original(make_variant, tmp_path_factory):
    path = tmp_path_factory.mktemp("original") / "original.facewarp"
    entries = [
        fw.Entry(
            person, make_variant(n), name=f"@Name {n}" if n % 2 else None, source=f"{n}.png", metadata={"n": [n, "é"]}
        )
        for n, person in enumerate(IDS)
    ]
    with fw.Gallery(path) as gallery:
        gallery.add_all([*entries, fw.Entry(7, make_variant(20)), fw.Entry("Ada", make_variant(20))], strict=False)
        gallery.set_metadata("CON", {"odd": "\ud800\\"})
    return path


@pytest.fixture
def source(original, path):
    with fw.Gallery(shutil.copy(original, path)) as gallery:
        yield gallery


def read_contents(gallery, people=None):
    return {
        person: [(p.name, p.metadata, p.source, gallery._store.get_token(p.id)) for p in gallery.photos(person)]
        for person in people or gallery.people
    }


@pytest.mark.parametrize("name", ["directory", "copy.facewarp"])
@pytest.mark.parametrize("people", [None, [7, "ada"]])
def test_export_import_round_trip_is_lossless(source, tmp_path, make_variant, name, people):
    source.export(tmp_path / name, people)
    with fw.Gallery() as target:
        first, again = target.import_from(tmp_path / name), target.import_from(tmp_path / name)
        assert read_contents(target) == read_contents(source, people)
        assert (first.errors, again.errors, again.added, again.known) == ([], [], [], first.added)
        if people is None:
            assert target.identify(make_variant(30)).score == source.identify(make_variant(30)).score
    assert {path.name for path in tmp_path.iterdir()} == {"people.facewarp", name}


def test_export_sanitizes_ids_in_paths_and_csv(source, tmp_path):
    source.export(output_directory := tmp_path / "out")
    directories = [path for path in output_directory.iterdir() if path.is_dir()]
    assert len({directory.name.casefold() for directory in directories}) == len(IDS)
    rows = list(
        csv.reader((output_directory / "people.csv").read_text("utf-8-sig").replace("\0", "").splitlines(keepends=True))
    )
    assert len(rows) == 1 + len(source.photos())
    assert not any(cell.startswith(("=", "@")) for row in rows for cell in row)
    if sys.platform != "win32":
        assert not any(
            path.stat().st_mode & 0o077
            for path in [output_directory, *output_directory.rglob("*.*")]
            if path not in directories
        )


def test_import_never_merges_people_or_replaces_values(source, make_variant):
    with fw.Gallery() as target:
        target.add("Ada", make_variant(40), strict=False)
        target.add("7", make_variant(41), strict=False)
        target.add("007", make_variant(42), name="Bo", strict=False)
        target.add("=1+1", make_variant(2), metadata={"n": 0}, strict=False)
        before, people = read_contents(target), target.people
        with pytest.warns(UserWarning, match="not imported: 6"):
            errors = " ".join(map(str, target.import_from(source.path, people).errors))
        assert all(cause in errors for cause in ("same_people=True", "can't hold 7", "belongs to Bo", "value for 'n'"))
        assert read_contents(target) == before
        assert len(target.import_from(source.path, people, same_people=True).added) == 2
        assert len(target.photos("Ada")) == 3


def test_import_reports_missing_changed_and_unlisted_images(source, tmp_path, portrait):
    source.export(output_directory := tmp_path / "out", [7, "007"])
    missing, changed = (output_directory / "7").iterdir()
    missing.unlink()
    for image_path in changed, output_directory / "007" / "new.jpg":
        shutil.copyfile(portrait, image_path)
    with fw.Gallery() as target:
        errors = " ".join(map(str, target.import_from(output_directory).errors))
        assert target.people == ["007"]
    assert all(cause in errors for cause in ("is missing", "has changed", "doesn't list"))


@pytest.mark.parametrize(
    "change",
    [('"file": "', '"file": "../'), ('"id"', '"di"'), ("]}", ""), ('"007"', '"7"'), ('"version": 1', '"version": 2')],
)
def test_import_rejects_damaged_manifest_before_any_change(source, tmp_path, change):
    source.export(output_directory := tmp_path / "out", [7, "007"])
    manifest = output_directory / "people.json"
    manifest.write_bytes(manifest.read_text("utf-8").replace(*change).encode())
    with fw.Gallery() as target:
        with pytest.raises(fw.InputError, match=r"people\.json"):
            target.import_from(output_directory)
        assert not target.people


def test_export_overwrite_is_required_and_drops_removed_people(source, tmp_path):
    targets = tmp_path / "out", tmp_path / "backup.facewarp"
    for target in targets:
        source.export(target)
    (tmp_path / "out" / "notes.txt").write_text("mine")
    source.remove("007")
    for target in targets:
        with pytest.raises(fw.ExistingFileError):
            source.export(target)
        source.export(target, overwrite=True)
    assert not (tmp_path / "out" / "007").exists()
    assert (tmp_path / "out" / "notes.txt").exists()
    with fw.Gallery(targets[1]) as backup:
        assert backup.photos() == source.photos()
    with pytest.raises(fw.InputError, match="overwrite the input"):
        source.export(tmp_path / "people.facewarp", overwrite=True)
    (tmp_path / "backup.facewarp-journal").touch()
    with pytest.raises(fw.ExistingFileError, match="journal"):
        source.export(targets[1], overwrite=True)


def test_import_rerun_finishes_interrupted_import(source, monkeypatch):
    def progress(items, description, total):
        for done, item in enumerate(items):
            if done == stop:
                raise KeyboardInterrupt
            yield item

    monkeypatch.setattr("facewarp.gallery.enrollment.COMMIT_BATCH_SIZE", 1)
    with fw.Gallery(progress=progress) as target:
        stop = 1  # between the two photos of one person
        with pytest.raises(KeyboardInterrupt):
            target.import_from(source.path, [7])
        stop = None
        assert len(target.import_from(source.path, [7]).known) == 1
        assert read_contents(target) == read_contents(source, [7])


def test_export_restarts_after_concurrent_removal(source, path, tmp_path):
    def progress(items, description, total):
        if "ada" in source:
            source.remove("ada")
        return items

    with fw.Gallery(path, progress=progress) as gallery, fw.Gallery() as target:
        gallery.export(tmp_path / "out")
        assert not target.import_from(tmp_path / "out").errors
        assert read_contents(target) == read_contents(source)


def test_backup_excludes_uncommitted_changes(source, path, tmp_path):
    with closing(sqlite3.connect(path)) as writer:
        writer.execute("DELETE FROM tokens")  # and not yet committed
        source.export(tmp_path / "backup.facewarp")
    with fw.Gallery(tmp_path / "backup.facewarp") as backup:
        assert read_contents(backup) == read_contents(source)


def test_version_1_file_is_upgraded_only_by_first_change(path, tmp_path, portrait):
    shutil.copyfile(VERSION_1, path)
    with fw.Gallery(path, preload=False) as old, fw.Gallery(path, preload=False) as writer, fw.Gallery() as target:
        target.import_from(path)
        old.export(tmp_path / "backup.facewarp")
        before = read_contents(old)
        assert read_contents(target) == before
        with pytest.raises(fw.NotEnrolledError):
            writer.set_metadata("nobody", {"a": 1})
        assert path.read_bytes() == VERSION_1.read_bytes()
        writer.rename("1906", 1906)
        assert read_contents(old) == {1906: before["1906"]}
    for file, person in (path, 1906), (tmp_path / "backup.facewarp", "1906"):
        with fw.Gallery(file) as gallery:
            assert gallery.identify(portrait).person == person


def test_export_and_import_commands_transfer_people(run_cli, portrait):
    Path("photos/Ada").mkdir(parents=True)
    shutil.copyfile(portrait, "photos/Ada/1.jpg")
    assert "added: 1" in run_cli("import", "a", "photos")
    run_cli("export", "a", "out")
    run_cli("export", "a", "b.facewarp", "Ada")
    assert "Bo is not enrolled" in run_cli("export", "a", "none", "Bo", status=2)
    run_cli("import", "none", "absent", status=2)
    assert not Path("none").exists()
    assert json.loads(run_cli("import", "b.facewarp", "out", "--json")) == {
        "added": 0,
        "known": 1,
        "errors": [],
        "people": 1,
    }
    assert "added: 1" in run_cli("enroll", "c", "--roster", "out/people.csv")


def test_read_only_version_1_file_is_searchable(path, portrait):
    shutil.copyfile(VERSION_1, path)
    with fw.Gallery(path, preload=False) as gallery:
        gallery._store.database._connection.execute("PRAGMA query_only = ON")
        assert gallery.verify("1906", portrait).name == "Grace Hopper"
    assert path.read_bytes() == VERSION_1.read_bytes()


@pytest.mark.skipif(sys.platform == "win32", reason="no modes")
@pytest.mark.parametrize("people", [None, ["Ada"]])
def test_export_of_memory_gallery_creates_private_file(path, portrait, people):
    with fw.Gallery() as gallery:
        gallery.add("Ada", portrait)
        gallery.export(path, people)
    assert path.stat().st_mode & 0o777 == 0o600
    with fw.Gallery(path) as saved:
        assert saved.identify(portrait).person == "Ada"
