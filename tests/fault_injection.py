"""Kill a command at each of its file operations, and inspect the files that it leaves.

A command is a function without parameters. It runs in a fork of the test process, so imports and loaded models are
reused. `SIGKILL` ends it, so no ``finally`` block or exit handler runs. The kill points are:

- before and after opening a file for writing
- before a rename, link, unlink, truncate, mkdir, rmdir or chmod
- before an SQLite ``COMMIT`` or ``VACUUM``
- before SQLite deletes or truncates a file, which leaves a hot journal

The operations of the command's own subprocesses are not counted. A typical test::

    command = make_cli_command("remove", "people.facewarp", "Ada")
    for kill_point in kill_at_each_operation(command, directory):
        run_in_child(command, directory)
        assert find_bytes(directory, [b"Ada"]) == [], kill_point
"""

import _sqlite3
import ctypes
import gc
import itertools
import os
import shutil
import signal
import sqlite3
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

import cv2
import pytest
import typer

from facewarp import cli

type Command = Callable[[], object]
type OperationCallback = Callable[[str], None]

requires_fork = pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has loaded native libraries")

TIMEOUT_SECONDS = 120
_AUDIT_EVENTS = {"os.rename", "os.link", "os.symlink", "os.remove", "os.truncate", "os.mkdir", "os.rmdir", "os.chmod"}
_UNHANDLED_EXCEPTION_STATUS = 70


class ChildResult(NamedTuple):
    """The outcome of `run_in_child`."""

    exit_status: int | None
    """None if the child was killed."""
    operations: list[str]
    """The kill points that the child reached, in order."""
    output: str
    """Standard output and standard error."""


def make_cli_command(*arguments: object) -> Command:
    """Return a command that runs ``facewarp`` with `arguments`."""
    # Typer imports pydantic when it first parses an argument. Otherwise each child would repeat that.
    typer.main.get_command(cli.app).commands["list"].make_context("list", ["unused"])
    return lambda: cli.main([str(argument) for argument in arguments])


def run_in_child(command: Command, directory: Path, kill_index: int | None = None) -> ChildResult:
    """Run `command` in a forked child with working directory `directory`, and kill it at kill point `kill_index`.

    The test fails if the command raises an exception other than `SystemExit`, crashes or exceeds `TIMEOUT_SECONDS`.
    """
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)  # Joins OpenCV's workers. A child that tried to would deadlock, as threads survive no fork.
    with tempfile.TemporaryFile() as operation_log, tempfile.TemporaryFile() as output_log:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
            process_id = os.fork()
        if process_id == 0:
            _run_and_exit(command, directory, kill_index, operation_log.fileno(), output_log.fileno())
        exit_status = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
        cv2.setNumThreads(thread_count)
        operation_log.seek(0)
        output_log.seek(0)
        operations = operation_log.read().decode().splitlines()
        output = output_log.read().decode(errors="replace")
    if exit_status == -signal.SIGKILL and len(operations) - 1 == kill_index:
        return ChildResult(None, operations, output)
    if exit_status < 0 or exit_status == _UNHANDLED_EXCEPTION_STATUS:
        pytest.fail(f"the child ended with status {exit_status} after {operations[-1:]}:\n{output}")
    return ChildResult(exit_status, operations, output)


def kill_at_each_operation(command: Command, directory: Path) -> Iterator[str]:
    """For each kill point: reset `directory` to its initial content, run `command` until then, and yield its label.

    The last run is uninterrupted and is not yielded, so `directory` holds its result afterwards. Resetting preserves
    paths, modes and modification times, but not inode numbers.
    """
    with tempfile.TemporaryDirectory() as backup_directory:
        shutil.copytree(directory, backup_directory, symlinks=True, dirs_exist_ok=True)
        for kill_index in itertools.count():
            result = run_in_child(command, directory, kill_index)
            if result.exit_status is not None:
                assert kill_index > 0, f"the command performed no file operation:\n{result.output}"
                return
            yield f"kill point {kill_index}: {result.operations[-1]}"
            for path in directory.iterdir():  # `directory` itself stays, because it may be the working directory.
                (shutil.rmtree if path.is_dir(follow_symlinks=False) else os.unlink)(path)
            shutil.copytree(backup_directory, directory, symlinks=True, dirs_exist_ok=True)


def read_tree(directory: Path) -> dict[str, bytes | None]:
    """Map each relative path under `directory`, hidden ones included, to its content, or to None for a directory."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() if path.is_file() else None
        for path in sorted(directory.rglob("*"))
    }


def find_bytes(directory: Path, patterns: Iterable[bytes]) -> list[tuple[str, bytes]]:
    """Return (relative path, pattern) for each pattern that occurs in a path or in a file under `directory`."""
    return [
        (path, pattern)
        for (path, content), pattern in itertools.product(read_tree(directory).items(), patterns)
        if pattern in os.fsencode(path) or pattern in (content or b"")
    ]


def sample_chunks(data: bytes, count: int = 4, length: int = 32) -> list[bytes]:
    """Return patterns for `find_bytes` from the second half of `data`, which excludes headers that files share.

    SQLite splits a large value across pages, so a search for all of `data` would miss it.
    """
    step = len(data) // (2 * count)
    return [data[len(data) // 2 + index * step :][:length] for index in range(count)]


def _run_and_exit(
    command: Command, directory: Path, kill_index: int | None, operation_descriptor: int, output_descriptor: int
) -> NoReturn:
    counter = itertools.count()

    def record_operation(description: str) -> None:
        os.write(operation_descriptor, description.encode("unicode_escape") + b"\n")
        if next(counter) == kill_index:
            os.kill(os.getpid(), signal.SIGKILL)

    exit_status = 0
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(TIMEOUT_SECONDS)
        sys.stdout = sys.stderr = os.fdopen(output_descriptor, "w", buffering=1, encoding="utf-8")
        sys.dont_write_bytecode = True
        gc.disable()  # A collection would copy every page of the parent's heap.
        os.chdir(directory)
        _trace_sqlite_statements(record_operation)
        _callbacks = _trace_sqlite_system_calls(record_operation)
        _trace_python_operations(record_operation)
        command()
    except SystemExit as system_exit:
        exit_status = int(system_exit.code or 0)
    except BaseException:
        traceback.print_exc()
        exit_status = _UNHANDLED_EXCEPTION_STATUS
    finally:
        os._exit(exit_status)


def _trace_python_operations(record_operation: OperationCallback) -> None:
    def handle_audit_event(event: str, arguments: tuple) -> None:
        if event in _AUDIT_EVENTS and not (event == "os.mkdir" and Path(arguments[0]).is_dir()):
            record_operation(f"before {event} {arguments[0]}")
        elif event == "open" and not isinstance(arguments[0], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            if sys.getprofile() is not handle_profile_event:  # `open` with an opener raises the event twice.
                record_operation(f"before open {arguments[0]}")
            sys.setprofile(handle_profile_event)

    def handle_profile_event(frame: object, event: str, function: object) -> None:
        if event == "c_return":  # Audit events precede an operation. This is the return from `open` on this thread.
            sys.setprofile(None)
            record_operation("after open")

    sys.addaudithook(handle_audit_event)


def _trace_sqlite_statements(record_operation: OperationCallback) -> None:
    connect = sqlite3.connect

    def connect_with_trace(*arguments: object, **options: object) -> sqlite3.Connection:
        has_changes = False

        def handle_statement(statement: str) -> None:
            nonlocal has_changes
            keyword = statement.split()[0].upper()
            if keyword == "VACUUM" or (keyword == "COMMIT" and has_changes):
                record_operation(f"before SQLite {keyword}")
            if keyword not in ("BEGIN", "SELECT", "PRAGMA"):
                has_changes = keyword not in ("COMMIT", "ROLLBACK", "VACUUM")

        connection = connect(*arguments, **options)
        connection.set_trace_callback(handle_statement)
        return connection

    sqlite3.connect = connect_with_trace


class _SqliteVfs(ctypes.Structure):
    """The prefix of ``sqlite3_vfs`` that ends with ``xSetSystemCall``, SQLite's interface for fault injection."""

    _fields_ = (
        ("integers", ctypes.c_int * 3),
        ("pointers", ctypes.c_void_p * 16),
        ("set_system_call", ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)),
    )


def _trace_sqlite_system_calls(record_operation: OperationCallback) -> list[object]:
    """Return the C callbacks, which the caller must keep alive. There are none if SQLite's symbols are hidden."""
    libc = ctypes.CDLL(None, use_errno=True)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, use_errno=True)
    def unlink(path: bytes) -> int:
        record_operation(f"before SQLite unlink {os.fsdecode(path)}")
        return libc.unlink(path)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int64, use_errno=True)
    def truncate(descriptor: int, size: int) -> int:
        record_operation("before SQLite ftruncate")
        return libc.ftruncate(descriptor, ctypes.c_int64(size))

    find_vfs = getattr(ctypes.CDLL(getattr(_sqlite3, "__file__", None)), "sqlite3_vfs_find", None)
    if find_vfs is None:
        return []
    find_vfs.restype = ctypes.POINTER(_SqliteVfs)
    vfs = find_vfs(None)
    vfs.contents.set_system_call(vfs, b"unlink", unlink)
    vfs.contents.set_system_call(vfs, b"ftruncate", truncate)
    return [unlink, truncate]
