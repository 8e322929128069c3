"""Large and failing batches: duplicates, worker failures, and invalid arguments."""

import os
import signal

import numpy as np
import pytest
from fault_injection import requires_fork
from gallery.helpers import execute_sql

import facewarp as fw
from facewarp.cli import sorting
from facewarp.recognition.recognizer import Recognizer


def count_sqlite_steps(gallery, function):
    """Return the number of virtual machine instructions that SQLite runs during `function`."""
    steps = []
    connection = gallery._store.database._connection
    connection.set_progress_handler(lambda: steps.append(1), 1)
    function()
    connection.set_progress_handler(None, 1)
    return len(steps)


@pytest.mark.parametrize("strict", [False, True])
def test_add_cost_does_not_grow_with_copies_of_photo(path, make_variant, strict):
    image = make_variant(0)
    with fw.Gallery(path) as gallery:
        gallery.add("first", image)

        def count_steps(person):
            gallery.load()
            return count_sqlite_steps(gallery, lambda: gallery.add_all([fw.Entry(person, image)], strict=strict))

        baseline = count_steps("second")
        numbers = "WITH numbers(n) AS (SELECT 100 UNION ALL SELECT n + 1 FROM numbers WHERE n < 600)"
        execute_sql(path, f"{numbers} INSERT INTO people SELECT n, n, NULL FROM numbers")
        for table, columns, key in (
            ("photos", "n, n, source, digest, landmarks", "id"),
            (
                "cache",
                "n, kind, version, value",
                "photo",
            ),
        ):
            execute_sql(path, f"{numbers} INSERT INTO {table} SELECT {columns} FROM numbers, {table} WHERE {key} = 1")
        assert count_steps("third") < 1.2 * baseline


def test_sort_photos_reads_each_file_a_bounded_number_of_times(tmp_path, monkeypatch):
    photos = []
    for number in range(40):
        (path := tmp_path / str(number) / "photo.jpg").parent.mkdir()
        path.write_text(str(number // 2))
        photos.append(sorting.LabeledPhoto(path, "Ada", None))
    probed_paths = []
    lexists = os.path.lexists
    monkeypatch.setattr(os.path, "lexists", lambda path: probed_paths.append(path) or lexists(path))
    for _ in range(2):
        assert sorting.sort_photos(tmp_path / "sorted", photos, ["Ada"]) == []
    assert sorted(int(path.read_text()) for path in (tmp_path / "sorted/Ada").iterdir()) == list(range(20))
    assert len(probed_paths) < 7 * len(photos)


def test_group_unknown_accepts_generator(gallery, get_photo):
    photos = [get_photo(10), get_photo(0, 1), get_photo(11), get_photo(10, 1)]
    assert fw.group_unknown(map(gallery.identify, photos)) == [1, None, 2, 1]


@pytest.mark.parametrize("command", ["enroll {path} {photo}", "identify {path} {photo}", "verify {path} 0 {photo}"])
def test_command_reports_memory_error_as_failure_of_run(run_cli, gallery, path, get_photo, monkeypatch, command):
    def raise_memory_error(*arguments, **options):
        raise MemoryError

    monkeypatch.setattr(Recognizer, "create_template", raise_memory_error)
    message = run_cli(*command.format(path=path, photo=get_photo(7)).split(), status=2)
    assert "memory" in message
    assert get_photo(7).name not in message


class LethalPath(os.PathLike):
    """Kills the process that unpickles it."""

    def __init__(self, path):
        self.path = str(path)

    def __fspath__(self):
        return self.path

    def __reduce__(self):
        return signal.raise_signal, (signal.SIGKILL,)


@requires_fork
@pytest.mark.parametrize("method", ["add_all", "identify_each"])
def test_batch_raises_worker_error_when_worker_is_killed(gallery, get_photo, monkeypatch, method):
    monkeypatch.setattr(Recognizer, "choose_process_count", lambda self, photos: 2)
    gallery.n_jobs = 2
    photos = [LethalPath(get_photo(7))] * 2
    with pytest.raises(fw.WorkerError):
        list(getattr(gallery, method)([fw.Entry(7, photo) for photo in photos] if method == "add_all" else photos))
    assert len(gallery) == 6


INVALID_VALUES = {
    "none": None,
    "nul": "a\0b",
    "ragged": [[1, 2], [3]],
    "object": object(),
    "nan": float("nan"),
    "object-array": np.array([[1, 2], [3]], dtype=object),
    "huge": 10**30,
}


@pytest.mark.parametrize("value", INVALID_VALUES.values(), ids=INVALID_VALUES)
def test_gallery_api_raises_only_facewarp_errors_for_invalid_arguments(make_variant, tmp_path, monkeypatch, value):
    """Each parameter gets `value` in turn. Some values are valid for some parameters, so a call may also succeed."""
    monkeypatch.chdir(tmp_path)
    image = make_variant(0)
    face = fw.locate(image)
    probe = {"photo": image, "eyes": None, "face": face}
    with fw.Gallery(warn=lambda message: None) as gallery:
        gallery.add("Ada", image, face=face)
        gallery.export("b.facewarp")
        calls = {
            fw.Gallery: dict.fromkeys(["path", "embedder", "n_jobs"]) | {"false_accept_rate": 0.1, "progress": max},
            fw.compare: {"first": image, "second": image, "face": (face, face), "false_accept_rate": 0.1},
            fw.group_unknown: {"matches": [], "false_accept_rate": 0.1},
            fw.restore_gallery: {"gallery": "restored", "backup": "b.facewarp"},
            gallery.add: probe | {"person": "Ada", "name": None, "metadata": None, "source": None},
            gallery.add_all: {"entries": []},
            gallery.identify: probe | {"top": 1, "min_face_size": None, "min_confidence": None},
            gallery.identify_all: {"photo": image, "top": 1},
            gallery.identify_each: {"photos": [], "top": 1},
            gallery.verify: probe | {"person": "Ada"},
            gallery.rank: probe | {"method": "none", "top": 1, "pipeline": "default"},
            gallery.export: {"target": "out", "people": None},
            gallery.import_from: {"source": "b.facewarp", "people": None},
            gallery.audit: {"limit": 1},
            gallery.photos: {"person": None},
            gallery.metadata: {"person": "Ada"},
            gallery.token: {"photo": 1},
            gallery.set_name: {"person": "Ada", "name": "Ada"},
            gallery.set_metadata: {"person": "Ada", "metadata": None},
            gallery.merge: {"person": "Ada", "into": "Ada"},
            gallery.rename: {"person": "Ada", "new": "Ada"},
            gallery.remove_photo: {"photo": 1},
            gallery.remove: {"person": "Ada"},
        }
        error_count = 0
        for function, arguments in calls.items():
            for parameter in arguments:
                try:
                    result = function(**arguments | {parameter: value})
                except fw.FacewarpError:
                    error_count += 1
                else:
                    if isinstance(result, fw.Gallery):
                        result.close()
    assert error_count > len(calls)
