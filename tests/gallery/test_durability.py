"""Durability, concurrency and erasure of the gallery file."""

import os
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from gallery.helpers import execute_sql

import facewarp as fw
from facewarp.gallery import enrollment, index

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="forks, and sets limits and users")

# Runs in a process of its own, where `enroll(name)` adds a new photo.
PRELUDE = """
import os, sys, zlib, cv2, facewarp as fw
from facewarp.io.images import read_image
cv2.setNumThreads(0)
path, image = sys.argv[1], read_image(sys.argv[2])[::2, ::2].copy()
face = fw.locate(image)
def enroll(gallery, name):
    image[0, :4, 0] = list(zlib.crc32(name.encode()).to_bytes(4, "big"))
    gallery.add(name, image, face=face)
with fw.Gallery() as warm:
    enroll(warm, "warm"), warm.identify(image)
"""


def start_script(script, *arguments):
    return subprocess.Popen([sys.executable, "-c", PRELUDE + script, *arguments], stdout=subprocess.PIPE, text=True)


def wait_for_output(process):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0
    return output.splitlines()


def assert_consistent(path):
    assert execute_sql(path, "PRAGMA integrity_check") == [("ok",)]
    with fw.Gallery(path) as gallery:
        assert {photo.person for photo in gallery.photos()} == set(gallery.people)
        assert all(gallery.token(photo).shape == (320, 240, 3) for photo in gallery.photos())
        return set(gallery.people)


@linux_only
def test_add_loses_no_acknowledged_photo_in_200_kills(path, portrait):
    script = """
import itertools, random, signal, time
random.seed(0)
for kill in range(200):
    read_end, write_end = os.pipe()
    if not (child := os.fork()):
        gallery = fw.Gallery(path, preload=False)
        for n in itertools.count():
            enroll(gallery, f"{kill}-{n}")
            os.write(1, f"{kill}-{n}\\n".encode())
            os.write(write_end, b".")
    os.close(write_end)
    if kill > 20:  # the first kills land around the making of the file
        os.read(read_end, 1)
    time.sleep(random.uniform(0, 0.012))
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    os.close(read_end)
"""
    acknowledged = set(wait_for_output(start_script(script, path, portrait)))
    assert len(acknowledged) >= 179
    assert acknowledged <= assert_consistent(path)


def test_reader_sees_concurrent_enrollment_by_two_processes(path, portrait):
    script = "gallery = fw.Gallery(path)\nfor n in range(20): enroll(gallery, sys.argv[3] + str(n))"
    with fw.Gallery(path) as reader:
        for writer in [start_script(script, path, portrait, name) for name in "ab"]:
            wait_for_output(writer)
        assert len(reader) == len(reader.identify(portrait, top=50).candidates) == 40
        wait_for_output(start_script("fw.Gallery(path).remove('a3')", path, portrait))
        assert "a3" not in {candidate.person for candidate in reader.identify(portrait, top=50).candidates}
    assert len(assert_consistent(path)) == 39


def test_gallery_is_thread_safe(path, make_variant):
    def work(seed):
        gallery.add(str(seed), make_variant(seed), strict=False)
        assert str(seed) in [item.person for item in gallery.identify(make_variant(seed), top=16).candidates]
        if seed % 2:
            gallery.remove(str(seed))

    with fw.Gallery(path) as gallery, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(16)))
    assert assert_consistent(path) == {str(seed) for seed in range(0, 16, 2)}


@linux_only
def test_add_raises_on_full_disk_without_data_loss(path, portrait):
    script = """
import resource
gallery = fw.Gallery(path)
resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
try:
    for n in range(100):
        enroll(gallery, str(n))
        print(n)
except fw.GalleryError as error:
    assert "disk is full" in str(error)
    assert len(gallery.identify(image, top=100).candidates) == n
"""
    acknowledged = set(wait_for_output(start_script(script, path, portrait)))
    assert 1 < len(acknowledged) < 100
    assert assert_consistent(path) == acknowledged


def test_add_all_reports_saved_count_on_full_disk(path, make_variant, monkeypatch):
    monkeypatch.setattr(enrollment, "COMMIT_BATCH_SIZE", 1)
    with fw.Gallery(path) as gallery:
        with gallery._store.database.transaction() as connection:
            connection.execute("PRAGMA max_page_count = 34")  # SQLite's error is that of a full disk
        with pytest.raises(fw.GalleryError, match="the disk is full") as raised:
            gallery.add_all(fw.Entry(str(seed), make_variant(seed)) for seed in range(8))
        assert str(raised.value).endswith(f"before that: {len(gallery)}")


@linux_only
def test_read_only_gallery_identifies_with_stale_cache(tmp_path, portrait):
    script = """
import shutil, sqlite3, tempfile
with tempfile.TemporaryDirectory() as directory:
    path = directory + "/people.facewarp"
    with fw.Gallery(path) as gallery:
        enroll(gallery, "Ada")
    with sqlite3.connect(path) as connection:
        connection.execute("UPDATE cache SET version = 'old'")
    before = open(path, "rb").read()
    os.chmod(path, 0o444), os.chmod(directory, 0o555)
    user = os.geteuid()
    os.seteuid(user or 65534)  # root may write anything
    with fw.Gallery(path) as gallery:
        print(gallery.identify(image).person)
        try:
            enroll(gallery, "Grace")
        except fw.GalleryError as error:
            print(error)
    os.seteuid(user)
    assert open(path, "rb").read() == before
"""
    person, error_message = wait_for_output(start_script(script, tmp_path, portrait))
    assert person == "Ada"
    assert "readonly" in error_message


@pytest.mark.parametrize("kind", ["x", "text", "photo", "database", "newer"])
def test_open_rejects_foreign_file_without_changing_it(path, portrait, kind):
    if kind == "newer":
        fw.Gallery(path).close()
        execute_sql(path, "PRAGMA user_version = 3")
    elif kind == "database":
        execute_sql(path, "CREATE TABLE recipes (name)")
    else:
        path.write_bytes(portrait.read_bytes() if kind == "photo" else kind.encode() * len(kind) ** 4)
    before = path.read_bytes()
    with pytest.raises(fw.GalleryError, match="newer" if kind == "newer" else "not a facewarp gallery"):
        fw.Gallery(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@linux_only
def test_new_gallery_is_readable_only_by_owner(path):
    mask = os.umask(0)
    try:
        fw.Gallery(path).close()
    finally:
        os.umask(mask)
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_remove_leaves_no_bytes(path, make_variant, journal):
    def read_all_bytes():
        return b"".join(file.read_bytes() for file in path.parent.iterdir())

    fw.Gallery(path).close()
    execute_sql(path, f"PRAGMA journal_mode = {journal}")
    with fw.Gallery(path) as gallery:
        for seed in range(6):
            gallery.add(f"Person-{seed}", make_variant(seed), source=f"source-{seed}", strict=False)
        blobs = execute_sql(
            path, "SELECT jpeg FROM tokens WHERE photo = 3 UNION SELECT value FROM cache WHERE photo = 3"
        )
        traces = [b"Person-2", b"source-2", *(blob[len(blob) // 2 :][:48] for (blob,) in blobs)]
        assert sum(trace in read_all_bytes() for trace in traces) >= 4  # a page's end may cut one
        gallery.remove("Person-2")
        assert not any(trace in read_all_bytes() for trace in traces)
    assert list(path.parent.iterdir()) == [path]


@linux_only
def test_remove_on_full_disk_is_finished_at_next_open(path, portrait):
    script = """
import resource
gallery = fw.Gallery(path)
for n in range(20):
    enroll(gallery, str(n))
compact = gallery._store.database.compact
def compact_on_full_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    compact()
gallery._store.database.compact = compact_on_full_disk
try:
    gallery.remove("3")
except fw.GalleryError as error:
    print(error)
"""
    (message,) = wait_for_output(start_script(script, path, portrait))
    assert "disk is full" in message
    assert "removal is saved" in message
    assert execute_sql(path, "PRAGMA freelist_count") != [(0,)]
    assert assert_consistent(path) == {str(n) for n in range(20)} - {"3"}
    assert execute_sql(path, "PRAGMA freelist_count") == [(0,)]
    assert not execute_sql(path, "SELECT * FROM settings WHERE name = 'rewrite_due'")


@linux_only
def test_gallery_works_in_child_forked_during_write(path, portrait):
    script = """
import signal, threading, time
gallery, writing = fw.Gallery(path), threading.Event()
def write():
    with gallery._store.begin_write():
        enroll(gallery, "parent")
        writing.set()
        time.sleep(0.3)
thread = threading.Thread(target=write)
thread.start()
writing.wait()
if not (child := os.fork()):
    signal.alarm(30)
    enroll(fw.Gallery(path), "opened anew"), enroll(gallery, "inherited")
    gallery.close()
    os._exit(0)
thread.join()
assert os.waitpid(child, 0)[1] == 0
enroll(gallery, "later")
"""
    wait_for_output(start_script(script, path, portrait))
    assert assert_consistent(path) == {"parent", "opened anew", "inherited", "later"}


@pytest.mark.parametrize(
    "change",
    [
        "CREATE TRIGGER keep BEFORE DELETE ON people BEGIN SELECT RAISE(IGNORE); END",
        "CREATE INDEX slow ON people (length(zeroblob(1000000000)))",
        "ALTER TABLE people RENAME TO others; CREATE VIEW people AS SELECT * FROM others",
        "DROP TABLE tokens; CREATE TABLE tokens (photo INTEGER PRIMARY KEY, jpeg BLOB NOT NULL)",
    ],
)
def test_open_rejects_triggers_indexes_and_changed_tables(path, change):
    fw.Gallery(path).close()
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(change)
    before = path.read_bytes()
    with pytest.raises(fw.GalleryError, match=r"won't run|changed them"):
        fw.Gallery(path)
    assert path.read_bytes() == before


def test_open_ignores_additional_tables_and_views(path, portrait):
    fw.Gallery(path).close()
    for statement in "CREATE TABLE notes (note UNIQUE)", "CREATE VIEW names AS SELECT name FROM people", "ANALYZE":
        execute_sql(path, statement)
    with fw.Gallery(path) as gallery:
        gallery.add("Ada", portrait)
        gallery.remove("Ada")
    assert not execute_sql(path, "SELECT * FROM names")


def test_open_passes_path_to_sqlite_instead_of_uri(tmp_path, monkeypatch):
    connect, calls = sqlite3.connect, []
    monkeypatch.setattr(
        sqlite3, "connect", lambda *a, **options: calls.append((a[0], options)) or connect(*a, **options)
    )
    path = tmp_path / "a #%20b.facewarp"
    fw.Gallery(path).close()
    assert [(Path(address), options.get("uri", False)) for address, options in calls] == [(path, False)]
    assert list(tmp_path.iterdir()) == [path]


def test_cache_rebuild_resumes_and_gives_equal_matches(path, make_variant, monkeypatch):
    with fw.Gallery(path) as gallery:
        for seed in range(5):
            gallery.add(str(seed), make_variant(seed), strict=False)
        expected = gallery.identify(make_variant(9))
    execute_sql(path, "UPDATE cache SET version = 'old', value = zeroblob(length(value))")
    monkeypatch.setattr(index, "REBUILD_BATCH_SIZE", 2)
    totals = []

    def progress(items, description, total):
        totals.append(total)
        for done, item in enumerate(items):
            if total == 5 and done == 2:
                raise KeyboardInterrupt
            yield item

    with pytest.raises(KeyboardInterrupt):
        fw.Gallery(path, progress=progress)
    for _ in range(2):
        with fw.Gallery(path, progress=progress) as gallery:
            assert gallery.identify(make_variant(9)) == expected
    assert totals == [5, 3]


def test_version_1_file_opens_completely(path, portrait):
    shutil.copyfile(Path(__file__).parents[1] / "fixtures" / "version-1.facewarp", path)
    with fw.Gallery(path) as gallery:
        assert gallery.photos() == [fw.Photo(1, "1906", "Grace Hopper", "grace_hopper.jpg")]
        assert gallery.identify(portrait).person == "1906"
