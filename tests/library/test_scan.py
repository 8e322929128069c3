import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from fault_injection import kill_at_each_operation, make_cli_command, requires_fork
from PIL import Image

import facewarp as fw
from facewarp.library import scan

EXPECTED_FILES = [
    ["0-0.jpg", "0-1.jpg", "group.jpg"],
    ["1-0.jpg", "1-1.jpg", "group.jpg"],
    ["2-0.jpg", "2-1.jpg"],
    ["3-0.jpg"],
]


def list_file_names(library):
    clusters = library.list_clusters()
    return sorted(sorted(Path(path).name for face in item.faces for path in face.paths) for item in clusters)


def map_face_ids(library):
    return {face.id: cluster.id for cluster in library.list_clusters() for face in cluster.faces}


def get_counts(report):
    return report.read_count, report.unchanged_count, report.copied_count, report.removed_count, len(report.errors)


def test_scan_groups_faces_without_gallery(library):
    assert list_file_names(library) == EXPECTED_FILES
    assert not Path("people.facewarp").exists()


def test_scan_creates_private_file(scanned_directory):
    assert (scanned_directory / "people.facewarp-library").stat().st_mode & 0o777 == 0o600


def test_rescan_opens_no_unchanged_file(library, monkeypatch):
    monkeypatch.setattr(scan.atomic, "compute_digest", None)
    monkeypatch.setattr(scan, "read_image", None)
    expected = library.path.read_bytes()
    assert get_counts(library.scan("photos")) == (0, 8, 0, 0, 0)
    assert library.path.read_bytes() == expected


def test_rescan_adds_faces_to_existing_clusters(library, get_cluster, get_photo):
    previous = map_face_ids(library)
    for person in 3, 4:
        get_photo(person, 1).copy_into("photos")
    assert get_counts(library.scan("photos")) == (2, 8, 0, 0, 0)
    assert previous.items() < map_face_ids(library).items()
    assert get_cluster("3-1.jpg") == get_cluster("3-0.jpg")
    assert get_cluster("4-1.jpg").id not in previous.values()


def test_rescan_follows_moved_library(library):
    expected = map_face_ids(library)
    Path("photos").rename("фото")
    Path("фото/3-0.jpg").rename(name := os.fsdecode("фото/".encode() + b"caf\xe9.jpg"))
    assert get_counts(library.scan("фото")) == (0, 0, 8, 8, 0)
    assert map_face_ids(library) == expected
    assert library.list_clusters()[-1].faces[0].paths == (str(Path(name).absolute()),)


def test_rescan_drops_photos_deleted_from_moved_library(library):
    Path("photos").rename("moved")
    Path("moved/3-0.jpg").unlink()
    library.scan("moved")
    assert list_file_names(library) == EXPECTED_FILES[:3]


def test_rescan_keeps_unmounted_drive_that_has_one_copied_photo(library):
    Path("photos").rename("unmounted")
    Path("other").mkdir()
    Path("unmounted/3-0.jpg").copy_into("other")
    library.scan("other")
    assert list_file_names(library) == EXPECTED_FILES


def test_rescan_follows_swapped_names(library, get_cluster):
    expected = get_cluster("3-0.jpg").id
    for source, target in ("3-0", "other"), ("2-0", "3-0"), ("other", "2-0"):
        Path(f"photos/{source}.jpg").rename(f"photos/{target}.jpg")
    library.scan("photos")
    assert get_cluster("2-0.jpg").id == expected


def test_rescan_counts_duplicates_once(library, get_cluster):
    shutil.copy("photos/3-0.jpg", "photos/copy.jpg")
    Image.open("photos/3-0.jpg").save("photos/lossless.png")
    library.scan("photos")
    (face,) = get_cluster("3-0.jpg").faces
    assert [Path(path).name for path in face.paths] == ["3-0.jpg", "copy.jpg", "lossless.png"]


def test_rescan_drops_deleted_photos_and_never_reuses_ids(library, get_cluster, get_photo):
    previous = map_face_ids(library)
    Path("photos/3-0.jpg").unlink()
    assert get_counts(library.scan("photos")) == (0, 7, 0, 1, 0)
    assert list_file_names(library) == EXPECTED_FILES[:3]
    get_photo(4).copy_into("photos")
    library.scan("photos")
    assert get_cluster("4-0.jpg").id > max(previous.values())
    assert get_cluster("4-0.jpg").faces[0].id > max(previous)


def test_rescan_keeps_cluster_of_edited_photo(library, get_cluster):
    expected = get_cluster("3-0.jpg").id
    Image.open("photos/3-0.jpg").resize((300, 358)).save("photos/3-0.jpg")
    library.scan("photos")
    assert (get_cluster("3-0.jpg").id, len(get_cluster("3-0.jpg").faces)) == (expected, 1)


def test_rescan_detects_change_with_same_size_and_mtime(library):
    status = (path := Path("photos/group.jpg")).stat()
    path.write_bytes(path.read_bytes().replace(b"\x01\x12\0\x03\0\0\0\x01\0\x06", b"\x01\x12\0\x03\0\0\0\x01\0\x01"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert library.scan("photos").read_count == 1


def test_rescan_keeps_ids_after_model_change(library, monkeypatch):
    expected = map_face_ids(library)
    monkeypatch.setattr("facewarp.recognition.template._EXTRACTION_VERSION", 0)
    assert library.scan("photos").read_count == 8
    assert map_face_ids(library) == expected


def test_rescan_remembers_detection_options(library):
    expected = map_face_ids(library)
    assert library.scan("photos", min_face_size=100).read_count == 8
    assert library.scan("photos").read_count == 0
    assert map_face_ids(library) == expected


def test_rescan_keeps_photos_of_other_sources(library, get_photo):
    Path("photos").rename("unmounted")
    Path("photos").mkdir()
    Path("photos 2").mkdir()
    get_photo(4).copy_into("photos 2")
    assert get_counts(library.scan(["photos", "photos 2"])) == (1, 0, 0, 0, 1)
    assert list_file_names(library) == [*EXPECTED_FILES, ["4-0.jpg"]]


def test_rescan_keeps_photos_behind_broken_link(library, tmp_path):
    Path("drive").mkdir()
    Path("photos/3-0.jpg").move_into("drive")
    Path("photos/link").symlink_to(tmp_path / "drive")
    library.scan("photos")
    Path("drive").rename("unmounted")
    assert get_counts(library.scan("photos")) == (0, 7, 0, 0, 1)
    assert list_file_names(library) == EXPECTED_FILES


@pytest.mark.parametrize(("source", "error_type"), [("absent", FileNotFoundError), ("empty", fw.InputError)])
def test_scan_rejects_source_without_photos(tmp_path, source, error_type):
    (tmp_path / "empty").mkdir()
    with pytest.raises(error_type, match=source):
        fw.Library(tmp_path / "people.facewarp").scan(tmp_path / source)
    assert not (tmp_path / "people.facewarp-library").exists()


def test_scan_remembers_damaged_file_until_it_changes(library, get_photo):
    (path := Path("photos/4-0.jpg").absolute()).write_bytes(get_photo(4).read_bytes()[:5000])
    (error,) = library.scan("photos").errors
    assert "4-0.jpg: the image is damaged" in str(error)
    report = library.scan("photos")
    assert (report.errors, report.failed_earlier) == ([], [path])
    get_photo(4).copy(path)
    assert get_counts(library.scan("photos")) == (1, 8, 0, 0, 0)


def test_scan_resumes_after_interruption(library, get_photo):
    def interrupt_after_two(items, description, total):
        yield from list(items)[:2]
        raise KeyboardInterrupt

    for shot in range(3):
        get_photo(4, shot).copy_into("photos")
    with pytest.raises(KeyboardInterrupt):
        fw.Library("people.facewarp", n_jobs=1, progress=interrupt_after_two).scan("photos")
    with pytest.warns(UserWarning, match="interrupted"):
        assert list_file_names(library) == EXPECTED_FILES
    assert library.scan("photos").read_count == 1
    assert list_file_names(library) == [*EXPECTED_FILES, ["4-0.jpg", "4-1.jpg", "4-2.jpg"]]


@requires_fork
def test_scan_recovers_from_kill_at_each_operation(library, get_photo, tmp_path):
    expected = map_face_ids(library)
    Path("photos/2-1.jpg").rename("photos/moved.jpg")
    get_photo(3, 1).copy_into("photos")
    for kill_point in kill_at_each_operation(make_cli_command("cluster", "photos", "-j", 1), tmp_path):
        library.scan("photos")
        assert expected.items() < map_face_ids(library).items(), kill_point
        assert list_file_names(library)[2:] == [["2-0.jpg", "moved.jpg"], ["3-0.jpg", "3-1.jpg"]], kill_point


@pytest.mark.parametrize(
    ("statement", "message"),
    [("PRAGMA user_version = 2", "upgrade facewarp"), ("PRAGMA application_id = 1", "not a facewarp library")],
)
def test_library_refuses_other_format(library, statement, message):
    with closing(sqlite3.connect(library.path)) as connection:
        connection.execute(statement)
    expected = library.path.read_bytes()
    with pytest.raises(fw.GalleryError, match=message):
        library.scan("photos")
    assert library.path.read_bytes() == expected
