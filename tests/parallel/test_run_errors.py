"""A dead worker or a failed allocation is an error of the run: it is raised, blames no photo, and exits with 2."""

import errno
import os
import subprocess
import sys
import time
from pathlib import Path

import cv2
import joblib
import onnxruntime
import pytest
from PIL import ImageFile

import facewarp as fw
from facewarp import cli, parallel
from facewarp._process import is_process_alive
from facewarp.cli import output

PROCESS_BATCH = """
import os, sys, time
from facewarp import parallel
def get_worker_pid(item):
    os.getppid = lambda pid=os.getppid(): pid  # as on Windows, it doesn't change when the parent dies
    time.sleep(0.05)
    return os.getpid()
items = range(int(sys.argv[1]))
for pid in parallel.map_items(get_worker_pid, items, n_jobs=2, processes=2):
    print(pid, flush=True)
assert "PYTHONSAFEPATH" not in os.environ
"""
ONNX_ALLOCATION_ERROR = RuntimeError("[ONNXRuntimeError] : 6 : RUNTIME_EXCEPTION : Status Message: std::bad_alloc")


def make_raising_function(error):
    def raise_error(*arguments, **options):
        raise error

    return raise_error


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        cli.main(list(map(str, arguments)))
    return exit_info.value.code


@pytest.mark.parametrize(("backend", "processes"), [("threading", 2), ("loky", 0)])
def test_map_items_raises_for_killed_worker(backend, processes):
    with joblib.parallel_config(backend=backend), pytest.raises(fw.WorkerError):
        list(parallel.map_items(lambda item: item or os._exit(9), [1, 0, 2] * 20, n_jobs=2, processes=processes))


def test_map_items_raises_memory_error_for_opencv_allocation():
    def allocate(image):
        return cv2.resize(image, (2**24, 2**24))

    with pytest.raises(MemoryError):
        list(parallel.map_items(allocate, [fw.load_image(b"P5 1 1 255 a")] * 2, n_jobs=2))


@pytest.mark.parametrize(
    ("owner", "method", "error"),
    [
        (ImageFile.ImageFile, "load", MemoryError()),
        (ImageFile.ImageFile, "load", OSError("out of memory when reading image file")),
        (ImageFile.ImageFile, "load", OSError(errno.ENOMEM, "Cannot allocate memory")),
        (onnxruntime.InferenceSession, "run", ONNX_ALLOCATION_ERROR),
    ],
)
@pytest.mark.parametrize("command", ["locate up", "identify g up", "enroll g up", "normalize up -o out --roster r.csv"])
def test_command_exits_with_2_when_out_of_memory(
    portrait, tmp_path, monkeypatch, capsys, owner, method, error, command
):
    monkeypatch.chdir(tmp_path)
    Path("up").mkdir()
    for name in "ada", "bo":
        portrait.copy(f"up/{name}.jpg")
    Path("r.csv").write_text("id\nada\nbo\n")
    with fw.Gallery("g") as gallery:
        gallery.add("Grace", portrait)
    monkeypatch.setattr(owner, method, make_raising_function(error))
    assert run_command(*command.split()) == 2
    assert capsys.readouterr().err == "error: out of memory\n"
    assert not Path("out/chase.csv").exists()


def test_command_exits_with_2_on_unexpected_exception(portrait, monkeypatch, capsys):
    monkeypatch.setattr(parallel, "map_items", make_raising_function(RuntimeError("can't start new thread")))
    assert run_command("locate", portrait) == 2
    assert "RuntimeError: can't start new thread" in capsys.readouterr().err


def test_worker_processes_do_not_import_from_current_directory(tmp_path):
    (tmp_path / "script.py").write_text(PROCESS_BATCH)
    (uploads := tmp_path / "uploads").mkdir()
    for module in "random", "signal", "joblib", "multiprocessing":
        (uploads / f"{module}.py").write_text(f"open('imported-{module}', 'w').close()")
    subprocess.run([sys.executable, tmp_path / "script.py", "4"], cwd=uploads, check=True, capture_output=True)
    assert list(uploads.glob("imported-*")) == []


def test_module_entry_point_does_not_import_from_current_directory(tmp_path):
    (tmp_path / "typer.py").write_text("raise SystemExit(9)")
    assert subprocess.run([sys.executable, "-m", "facewarp", "--version"], cwd=tmp_path).returncode == 0


def test_worker_exits_when_parent_is_killed():
    with subprocess.Popen(
        [sys.executable, "-c", PROCESS_BATCH, "9999"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as parent:
        worker_pid, start_time = int(parent.stdout.readline()), time.time()
        assert is_process_alive(worker_pid, start_time)
        parent.kill()  # not reaped yet, so it stays as a zombie
        while is_process_alive(worker_pid, start_time) and time.time() < start_time + 60:
            time.sleep(0.1)
        assert not is_process_alive(worker_pid, start_time)


def test_map_items_uses_threads_in_frozen_program(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert set(parallel.map_items(lambda _: os.getpid(), range(4), n_jobs=2, processes=2)) == {os.getpid()}


@pytest.mark.parametrize(
    ("hint", "expected"),
    [
        ("`same_people=True`", "--same-people"),
        ("`skip_doubtful=False`", "--keep-doubtful"),
        ("`encoding='windows-1252'`", "--encoding windows-1252"),
        ("`n_jobs=1`", "--jobs 1"),
        ("a=b.jpg", "a=b.jpg"),
    ],
)
def test_format_error_writes_keyword_as_option(hint, expected):
    assert output.format_error(fw.InputError(f"pass {hint}.")) == f"pass {expected}."
