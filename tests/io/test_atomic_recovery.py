"""Atomic writes after a kill, and under the file semantics of Windows and macOS, which are simulated."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from fault_injection import kill_at_each_operation, requires_fork, run_in_child

import facewarp as fw
from facewarp.errors import FileLockedError
from facewarp.io import atomic

BLOCKED_WRITER = """
import sys
from facewarp.io import atomic
with atomic.WriteBatch() as batch:
    batch.write(sys.argv[1], b"face")
    print("ready", flush=True)
    sys.stdin.read()
"""


def read_tree(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


@pytest.fixture
def writer(tmp_path):
    """Another process, which commits `sub/a` when its standard input is closed."""
    command = [sys.executable, "-c", BLOCKED_WRITER, tmp_path / "sub" / "a"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process


@requires_fork
def test_write_batch_rerun_removes_killed_runs_files(tmp_path):
    def write_files():
        with atomic.WriteBatch() as batch:
            batch.write("a", b"first")
            batch.write("sub/b", b"second")

    kill_count = 0
    for kill_point in kill_at_each_operation(write_files, tmp_path):
        run_in_child(write_files, tmp_path)
        assert read_tree(tmp_path) == {"a": b"first", "sub/b": b"second"}, kill_point
        kill_count += 1
    assert kill_count >= 6


def test_remove_temporary_files_keeps_running_writers_files(tmp_path, writer):
    atomic.remove_temporary_files(tmp_path)
    writer.communicate()
    assert read_tree(tmp_path) == {"sub/a": b"face"}


def test_remove_temporary_files_keeps_open_batchs_files(tmp_path):
    with atomic.WriteBatch() as batch:
        batch.write(tmp_path / "a", b"face")
        atomic.remove_temporary_files(tmp_path)
    assert read_tree(tmp_path) == {"a": b"face"}


def test_remove_temporary_files_removes_killed_writers_files(tmp_path, writer):
    writer.kill()
    writer.wait()
    atomic.remove_temporary_files(tmp_path, recursive=False)
    assert len(read_tree(tmp_path)) == 1
    atomic.remove_temporary_files(tmp_path)
    assert read_tree(tmp_path) == {}


def test_remove_temporary_files_goes_by_name(tmp_path):
    reused_pid = f".facewarp-{os.getppid()}-1000-0a0a0a0a-0123456789abcdef.tmp"
    abandoned = [".facewarp-0123456789abcdef.tmp", reused_pid, f"{reused_pid}-journal"]
    expected_names = [".facewarp-cards", ".facewarp-cards-journal", ".facewarp-notes.tmp", "a.tmp"]
    for name in abandoned + expected_names:
        (tmp_path / name).touch()
    atomic.remove_temporary_files(tmp_path)
    atomic.remove_temporary_files(tmp_path / "missing")
    assert sorted(read_tree(tmp_path)) == expected_names


def test_write_file_lists_unchanged_directory_once(tmp_path, monkeypatch):
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    for name in "abc":
        atomic.write_file(tmp_path / name, b"")
    assert len(listed) == 1


@pytest.fixture
def lock_file(monkeypatch):
    """Return a function that makes `call_count` attempts to write or replace a file fail as they do on Windows."""
    monkeypatch.setattr(atomic, "_IS_WINDOWS", True)
    monkeypatch.setattr(atomic.time, "sleep", lambda seconds: None)

    def lock(path, call_count, functions=("open", "replace")):
        failures = iter(range(call_count))

        def wrap(function):
            def fail_while_locked(*arguments, **options):
                if str(path) in map(str, arguments) and next(failures, None) is not None:
                    raise PermissionError(13, "Access is denied")
                return function(*arguments, **options)

            return fail_while_locked

        for name in functions:
            monkeypatch.setattr(os, name, wrap(getattr(os, name)))

    return lock


def test_write_batch_changes_nothing_while_file_is_locked(tmp_path, lock_file):
    (tmp_path / "report.csv").write_bytes(b"old")
    lock_file(tmp_path / "report.csv", 100)
    assert atomic.is_locked(tmp_path / "report.csv")
    with pytest.raises(FileLockedError, match=r"report\.csv: .* another program"), atomic.WriteBatch() as batch:
        batch.write(tmp_path / "card.jpg", b"new")
        batch.write(tmp_path / "report.csv", b"new", overwrite=True)
    assert read_tree(tmp_path) == {"report.csv": b"old"}


def test_write_file_retries_briefly_locked_file(tmp_path, lock_file):
    (tmp_path / "report.csv").write_bytes(b"old")
    lock_file(tmp_path / "report.csv", 3, ["replace"])
    atomic.write_file(tmp_path / "report.csv", b"new", overwrite=True)
    assert read_tree(tmp_path) == {"report.csv": b"new"}


def test_write_file_flushes_drive_cache_on_macos(tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    calls = []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, command: calls.append((command, Path(tmp_path, "a").exists())))
    atomic.write_file(tmp_path / "a", b"data")
    assert calls == [(51, False), (51, True)]


def test_write_file_rejects_invalid_path():
    with pytest.raises(fw.InputError, match="valid path"):
        atomic.write_file("a\0b", b"")
