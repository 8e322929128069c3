"""The fault-injection harness itself, since a harness that missed kill points would make other tests pass."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from fault_injection import find_bytes, kill_at_each_operation, read_tree, requires_fork, run_in_child

pytestmark = requires_fork


def test_kill_at_each_operation_yields_each_intermediate_state_without_cleanup(tmp_path):
    def write_atomically():
        try:
            Path("temporary").write_bytes(b"new")
            Path("temporary").replace("target")
        finally:
            Path("temporary").unlink(missing_ok=True)

    (tmp_path / "target").write_bytes(b"old")
    assert [read_tree(tmp_path) for _ in kill_at_each_operation(write_atomically, tmp_path)] == [
        {"target": b"old"},
        {"target": b"old", "temporary": b""},
        {"target": b"old", "temporary": b"new"},
        {"target": b"new"},
    ]


def test_kill_at_each_operation_leaves_hot_sqlite_journal(tmp_path):
    def insert_row():
        with closing(sqlite3.connect("database")) as connection, connection:
            connection.execute("INSERT INTO names VALUES ('Ada')")

    def count_rows():
        with closing(sqlite3.connect(tmp_path / "database")) as connection:
            connection.execute("CREATE TABLE IF NOT EXISTS names (name)")
            return connection.execute("SELECT count(*) FROM names").fetchone()[0]

    count_rows()
    states = [(find_bytes(tmp_path, [b"Ada"]), count_rows()) for _ in kill_at_each_operation(insert_row, tmp_path)]
    assert states == [([], 0), ([("database", b"Ada")], 0)]
    assert count_rows() == 1


def test_run_in_child_reports_unhandled_exception(tmp_path):
    with pytest.raises(pytest.fail.Exception, match="ZeroDivisionError"):
        run_in_child(lambda: 1 / 0, tmp_path)


def test_find_bytes_searches_hidden_files_and_paths(tmp_path):
    (tmp_path / "Ada").mkdir()
    (tmp_path / ".hidden").write_bytes(b"--Ada--")
    assert find_bytes(tmp_path, [b"Ada", b"Bo"]) == [(".hidden", b"Ada"), ("Ada", b"Ada")]
