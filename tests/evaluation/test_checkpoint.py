import contextlib
import shutil
import sqlite3

import pytest
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier

import facewarp as fw
from facewarp.evaluation import evaluate, read_task


def run_counting_probes(task, methods, *, interrupt_after=None, **options):
    """Return the evaluation, and the number of probes that were computed."""
    computed = []

    def track(results, description, total):
        for result in results:
            if description.endswith("probing"):
                if len(computed) == interrupt_after:
                    raise KeyboardInterrupt
                computed.append(result)
            yield result

    return evaluate(task, methods, progress=track, n_jobs=1, **options), len(computed)


@pytest.fixture
def task(crops_task):
    return read_task(crops_task, crops=True)


@pytest.fixture
def checkpoint(tmp_path):
    return tmp_path / "runs" / "checkpoint"


def test_checkpoint_resumes_interrupted_run(task, checkpoint):
    methods = ["none", "zow"]
    with pytest.raises(KeyboardInterrupt):
        run_counting_probes(task, methods, checkpoint=checkpoint, interrupt_after=11)
    actual, probe_count = run_counting_probes(task, methods, checkpoint=checkpoint)
    assert probe_count == 16 - 11
    assert [run.trials for run in actual.runs] == [run.trials for run in evaluate(task, methods).runs]
    assert "zow: 3 of 8 trials are from the checkpoint." in actual.notes


@pytest.mark.parametrize(
    ("changed_image", "options", "expected_count"),
    [(None, {}, 0), ("0-1.png", {}, 1), ("0-0.png", {}, 8), (None, {"threshold": None}, 8), (None, {"ranks": 2}, 8)],
)
def test_checkpoint_recomputes_outdated_trials(task, checkpoint, tmp_path, changed_image, options, expected_count):
    evaluate(task, "none", checkpoint=checkpoint)
    if changed_image:
        shutil.copy(tmp_path / "3-1.png", tmp_path / changed_image)
    actual, probe_count = run_counting_probes(task, "none", checkpoint=checkpoint, **options)
    assert probe_count == expected_count
    assert actual["none"].trials == evaluate(task, "none", **options)["none"].trials


def test_checkpoint_is_not_used_for_custom_classifiers(task, checkpoint):
    for _ in range(2):
        assert run_counting_probes(task, {"mine": KNeighborsClassifier(1)}, checkpoint=checkpoint)[1] == 8


def test_checkpoint_restores_eyes_and_missed_faces(portrait, tmp_path, checkpoint):
    Image.new("L", (99, 99)).save(tmp_path / "blank.png")
    (tmp_path / "eyes.csv").write_text(f"file,xl,yl,xr,yr\n{portrait},220,190,300,190\nblank.png,30,40,60,40")
    expected = evaluate(tmp_path / "eyes.csv", "default", checkpoint=checkpoint)
    actual, probe_count = run_counting_probes(tmp_path / "eyes.csv", "default", checkpoint=checkpoint)
    assert probe_count == 0
    assert actual["default"].trials == expected["default"].trials


def test_checkpoint_recomputes_damaged_rows(task, checkpoint):
    expected = evaluate(task, "none", checkpoint=checkpoint)
    with contextlib.closing(sqlite3.connect(checkpoint, autocommit=True)) as connection:
        connection.execute("UPDATE trials SET trial = iif(rowid = 1, '{', '{\"rank\": 1}') WHERE rowid <= 2")
    actual, probe_count = run_counting_probes(task, "none", checkpoint=checkpoint)
    assert probe_count == 2
    assert actual["none"].trials == expected["none"].trials


def test_checkpoint_leaves_other_files_unchanged(crops_task, task, tmp_path):
    fw.Gallery(tmp_path / "people.facewarp").close()
    (tmp_path / "one-byte").write_bytes(b"x")
    for path in crops_task, tmp_path / "people.facewarp", tmp_path / "one-byte":
        content = path.read_bytes()
        with pytest.raises(fw.ExistingFileError, match="checkpoint"):
            evaluate(task, "none", checkpoint=path)
        assert path.read_bytes() == content


def test_checkpoint_option_resumes_command(crops_task, checkpoint, command):
    first, second = (command(crops_task, "--crops", "--checkpoint", checkpoint) for _ in range(2))
    assert first[:2] == second[:2]
    assert "8 of 8 trials are from the checkpoint" in second[2]
