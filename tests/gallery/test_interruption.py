"""Each command that changes files is killed at each of its file operations, and then run again."""

import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from fault_injection import (
    find_bytes,
    kill_at_each_operation,
    make_cli_command,
    read_tree,
    requires_fork,
    run_in_child,
    sample_chunks,
)
from gallery.helpers import dump_database, execute_sql
from PIL import Image

import facewarp as fw

pytestmark = requires_fork

SEED = 23
REMOVED = "Withdrawn-" + np.random.default_rng(SEED).bytes(6).hex()
COMMANDS = {
    "enroll-new": "enroll new.facewarp photos --keep-doubtful",
    "enroll-existing": "enroll older.facewarp photos --keep-doubtful",
    "export-directory": "export people.facewarp new",
    "export-directory-overwrite": "export older.facewarp exported --overwrite",
    "export-backup": "export people.facewarp new.facewarp",
    "export-backup-overwrite": "export people.facewarp older.facewarp --overwrite",
    "export-selection": "export people.facewarp older.facewarp Ada --overwrite",
    "import-directory": "import new.facewarp exported",
    "import-gallery": "import older.facewarp people.facewarp",
    "remove": f"remove people.facewarp {REMOVED}",
    "remove-photo": "remove people.facewarp --photo 2",
    "merge": "merge people.facewarp Bo Ada",
    "restore-new": "restore new.facewarp older.facewarp",
    "restore-overwrite": "restore people.facewarp older.facewarp --overwrite",
    "restore-damaged": "restore damaged older.facewarp --overwrite",
}


@pytest.fixture(scope="module")
def template_directory(make_variant, tmp_path_factory):
    """`people.facewarp` and `exported` hold Ada, `REMOVED` and Bo. `older.facewarp` holds only Ada."""
    directory = tmp_path_factory.mktemp("interruption")
    with fw.Gallery(directory / "people.facewarp") as gallery:
        gallery.add("Ada", make_variant(SEED), strict=False)
        gallery.export(directory / "older.facewarp")
        gallery.add(REMOVED, make_variant(SEED + 1), source=f"{REMOVED}.jpg", metadata={"a": REMOVED}, strict=False)
        gallery.add("Bo", make_variant(SEED + 2), strict=False)
        gallery.export(directory / "exported")
    (directory / "photos").mkdir()
    for offset, name in enumerate(["Cy", "Di"], 3):
        Image.fromarray(make_variant(SEED + offset)).save(directory / "photos" / f"{name}.png")
    (directory / "damaged").write_bytes(b"\xff" * 8192)
    return directory


@pytest.fixture(scope="module")
def removed_patterns(template_directory):
    """Byte strings of the removed person's id, token image and cached values."""
    query = "SELECT jpeg FROM tokens WHERE photo = 2 UNION SELECT value FROM cache WHERE photo = 2 AND kind = 'code'"
    blobs = [blob for (blob,) in execute_sql(template_directory / "people.facewarp", query)]
    return [REMOVED.encode(), *(chunk for blob in blobs for chunk in sample_chunks(blob))]


@pytest.fixture
def directory(template_directory, tmp_path):
    return shutil.copytree(template_directory, tmp_path / "work")


@pytest.fixture
def gallery_only_directory(template_directory, removed_patterns, tmp_path):
    shutil.copy(template_directory / "people.facewarp", tmp_path)
    assert len(find_bytes(tmp_path, removed_patterns)) >= len(removed_patterns) - 2  # A page boundary may split one.
    return tmp_path


def read_state(directory):
    """SQLite's header counts transactions, so databases are compared by their rows."""
    return {
        path: dump_database(directory / path) if (content or b"").startswith(b"SQLite format 3") else content
        for path, content in read_tree(directory).items()
    }


def run_to_completion(line, directory):
    result = run_in_child(make_cli_command(*line.split()), directory)
    assert result.exit_status == 0, result.output
    return result


@pytest.mark.parametrize("line", COMMANDS.values(), ids=COMMANDS)
def test_command_rerun_after_kill_equals_uninterrupted_run(line, directory, tmp_path):
    expected_directory = shutil.copytree(directory, tmp_path / "expected")
    run_to_completion(line, expected_directory)
    expected = read_state(expected_directory)
    assert expected != read_state(directory)
    command = make_cli_command(*line.split())
    for kill_point in kill_at_each_operation(command, directory):
        result = run_in_child(command, directory)
        assert read_state(directory) == expected, kill_point
        # A command that had committed reports that its work is done already.
        is_repeat = any(text in result.output for text in ("is not enrolled", "holds no photo", "--overwrite"))
        assert result.exit_status == 0 or (result.exit_status == 2 and is_repeat), (kill_point, result.output)


@pytest.mark.parametrize("padding_bytes", [0, 6_000_000], ids=["in-cache", "spilling"])
def test_remove_rerun_after_kill_leaves_no_bytes(gallery_only_directory, removed_patterns, padding_bytes):
    directory = gallery_only_directory
    execute_sql(directory / "people.facewarp", f"CREATE TABLE padding AS SELECT zeroblob({padding_bytes})")
    command = make_cli_command("remove", "people.facewarp", REMOVED)
    for kill_point in kill_at_each_operation(command, directory):
        run_in_child(command, directory)
        assert find_bytes(directory, removed_patterns) == [], kill_point
        assert list(read_tree(directory)) == ["people.facewarp"], kill_point


def test_restore_rerun_after_kill_leaves_no_bytes_of_replaced_people(
    gallery_only_directory, template_directory, removed_patterns
):
    directory = gallery_only_directory
    command = make_cli_command("restore", "people.facewarp", template_directory / "older.facewarp", "--overwrite")
    for kill_point in kill_at_each_operation(command, directory):
        run_in_child(command, directory)
        assert find_bytes(directory, removed_patterns) == [], kill_point


@pytest.mark.parametrize("is_replacing", [False, True])
@pytest.mark.parametrize("target", ["out", "backups/out.facewarp", f"backups/out.facewarp {REMOVED}"])
def test_export_overwrite_after_kill_and_remove_leaves_no_bytes(
    gallery_only_directory, template_directory, removed_patterns, target, is_replacing
):
    directory = gallery_only_directory
    target_path = target.split()[0]
    if is_replacing:
        run_to_completion(f"export people.facewarp {target_path} Ada", directory)
    command = make_cli_command("export", "people.facewarp", *target.split(), "--overwrite")
    for kill_point in kill_at_each_operation(command, directory):
        with fw.Gallery(directory / "people.facewarp", preload=False) as gallery:
            gallery.remove(REMOVED)
            gallery.export(directory / target_path, overwrite=True)
        assert find_bytes(directory, removed_patterns) == [], kill_point


def test_remove_deletes_killed_backup_beside_gallery(gallery_only_directory, removed_patterns):
    directory = gallery_only_directory
    leak_count = 0
    for kill_point in kill_at_each_operation(make_cli_command("export", "people.facewarp", "b.facewarp"), directory):
        (directory / "b.facewarp").unlink(missing_ok=True)  # A finished backup is the user's to delete.
        leak_count += any(path != "people.facewarp" for path, _ in find_bytes(directory, removed_patterns))
        run_to_completion(f"remove people.facewarp {REMOVED}", directory)
        assert find_bytes(directory, removed_patterns) == [], kill_point
    assert leak_count > 0


@pytest.mark.parametrize("is_replacing", [False, True])
def test_killed_directory_export_hides_no_face_and_imports_whole_or_not_at_all(
    gallery_only_directory, removed_patterns, is_replacing
):
    directory = gallery_only_directory
    if is_replacing:
        run_to_completion("export people.facewarp out Ada", directory)
    outcomes = set()
    command = make_cli_command("export", "people.facewarp", "out", REMOVED, "Bo", "--overwrite")
    for kill_point in kill_at_each_operation(command, directory):
        assert [path for path, _ in find_bytes(directory, removed_patterns[1:]) if "/." in path] == [], kill_point
        with fw.Gallery(warn=lambda message: None) as gallery:
            try:
                gallery.import_from(directory / "out")
            except fw.FacewarpError:
                assert not is_replacing, kill_point
            outcomes.add(tuple(gallery.people))
    assert outcomes == {("Ada",) if is_replacing else (), ("Bo", REMOVED)}


def list_unlinked_open_files():
    targets = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            targets.add(str(descriptor.readlink()))
    return {target for target in targets if target.endswith(" (deleted)")}


@pytest.mark.parametrize(("name", "expected_count"), [("O'Neil", 1), ("not-utf-8-\udcff", 0)], ids=["disk", "memory"])
def test_remove_opens_temporary_files_only_beside_gallery(template_directory, tmp_path, name, expected_count):
    (directory := tmp_path / name).mkdir()
    path = shutil.copy(template_directory / "people.facewarp", directory)
    execute_sql(path, "CREATE TABLE padding AS SELECT zeroblob(6000000)")  # More than SQLite's page cache.
    initial_files = list_unlinked_open_files()
    observed_files = set()
    with fw.Gallery(path, preload=False) as gallery:
        with gallery._store.database.connect() as connection:
            connection.set_progress_handler(lambda: observed_files.update(list_unlinked_open_files()), 10)
        gallery.remove(REMOVED)
    assert [Path(file).parent for file in observed_files - initial_files] == [directory] * expected_count
