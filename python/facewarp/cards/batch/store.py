"""The hidden SQLite file of a cards directory, which holds its `DirectoryState` and its images."""

import functools
import json
import os
import secrets
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from ..._sqlite import Database, apply_migrations, get_user_version
from ...errors import FileError, InputError, MissingFileError, translate_os_errors
from ...io.atomic import compute_digest
from .migrations import list_migrations
from .state import DirectoryInfo, DirectoryState, OutputFile, UploadRecord

STORE_NAME = ".facewarp-cards"

_BUSY_TIMEOUT_SECONDS = 2
# The first transaction locks the file until it is closed. The journal then outlives each commit, so it is truncated.
_PRAGMAS = "locking_mode = EXCLUSIVE", "journal_size_limit = 0"
_INFO_KEY = "directory"


class StateStore:
    """An open state database. Changes to `state`, and added images, are stored by `commit`.

    Attributes
    ----------
    directory : Path
    is_unchanged : bool
        Whether the file is as the `previous` state database of `open_store` left it.
    """

    def __init__(self, directory: Path, database: Database, previous: StateStore | None) -> None:
        self.directory = directory
        self._real_directory = Path(os.path.realpath(directory))
        self._resolved_paths: dict[str, Path] = {}
        self._database = database
        self._new_images: dict[str, bytes] = {}
        with database.connect() as connection:
            self._revision: str = connection.execute("SELECT max(value) FROM revision").fetchone()[0]
            if previous and self._revision and previous._revision == self._revision:
                self._stored_state: DirectoryState = previous._stored_state
            else:
                self._stored_state = self._read_state(connection)
        self.is_unchanged = previous is not None and self._stored_state is previous._stored_state

    @functools.cached_property
    def state(self) -> DirectoryState:
        """The state to read and modify."""
        return self._stored_state.copy()

    @property
    def has_uncommitted_changes(self) -> bool:
        """Whether `state` differs from the stored state."""
        return self.state != self._stored_state

    def commit(self) -> None:
        """Store `state` in one transaction, and delete the images to which it no longer refers."""
        if not self.has_uncommitted_changes:
            return
        stored_tables = _get_tables(self._stored_state)
        stored_digests = _collect_image_digests(self._stored_state)
        digests = _collect_image_digests(self.state)
        with self._database.transaction("IMMEDIATE") as connection:
            for table, rows in _get_tables(self.state).items():
                _update_table(connection, table, rows, stored_tables[table])
            connection.executemany("DELETE FROM images WHERE digest = ?", zip(stored_digests - digests))
            new_images = [item for item in self._new_images.items() if item[0] in digests]
            connection.executemany("INSERT OR IGNORE INTO images VALUES (?, ?)", new_images)
            revision = _update_revision(connection)
        for digest, _ in new_images:  # the others are for records that are not yet in `state`
            del self._new_images[digest]
        self._revision = revision
        self._stored_state = self.state.copy()

    def compact(self) -> None:
        """Rewrite the file, so that it holds no copy of deleted data."""
        self._database.compact()

    def add_image(self, jpeg: bytes | None) -> str:
        """Return the digest under which the next `commit` stores `jpeg`, or an empty string for None."""
        if not jpeg:
            return ""
        digest = compute_digest(jpeg)
        self._new_images[digest] = jpeg
        return digest

    def read_image(self, digest: str) -> bytes | None:
        """Return the JPEG file that has `digest`, or None if there is none."""
        if digest in self._new_images:
            return self._new_images[digest]
        with self._database.connect() as connection:
            row = connection.execute("SELECT jpeg FROM images WHERE digest = ?", [digest]).fetchone()
        return row and row[0]

    def resolve_path(self, relative_path: str) -> Path:
        """Return the absolute path for a stored one, which is relative to the directory."""
        if relative_path not in self._resolved_paths:
            self._resolved_paths[relative_path] = Path(os.path.normpath(self._real_directory / relative_path))
        return self._resolved_paths[relative_path]

    def get_upload_path(self, record: UploadRecord) -> Path:
        """Return the absolute path of the upload of `record`, which may no longer exist."""
        return self.resolve_path(record.upload.source)

    def _read_state(self, connection: sqlite3.Connection) -> DirectoryState:
        def read_table[Key, Value](table: str, table_type: type[dict[Key, Value]]) -> dict[Key, Value]:
            rows = connection.execute(f"SELECT key, value FROM {table}")
            return msgspec.convert(
                {json.loads(key): json.loads(value) for key, value in rows}, table_type, str_keys=True
            )

        try:
            return DirectoryState(
                read_table("info", dict[str, DirectoryInfo]).get(_INFO_KEY, DirectoryInfo()),
                dict(sorted(read_table("uploads", dict[int, UploadRecord]).items())),
                read_table("outputs", dict[str, OutputFile]),
                read_table("staged_uploads", dict[str, UploadRecord]),
            )
        except (ValueError, TypeError) as error:
            raise FileError(f"{self.directory / STORE_NAME}: a stored record is damaged: {error}") from error


@contextmanager
def open_store(directory: Path, *, create: bool = False, previous: StateStore | None = None) -> Iterator[StateStore]:
    """Open, lock and migrate the state database of `directory`. Changes that are not committed are discarded.

    Parameters
    ----------
    directory : Path
    create : bool
        Whether to create the directory and its state database if they are missing.
    previous : StateStore, optional
        A closed state database of the same directory. Its decoded state is reused if the file has not changed.

    Raises
    ------
    FileError
        If the state database is missing, damaged, locked by another process or of a newer format.
    """
    path = directory / STORE_NAME
    with translate_os_errors(directory):
        if directory.exists() and not directory.is_dir():
            raise InputError(f"{directory}: expected a directory, found a file")
        if not path.exists():
            if not create:
                raise MissingFileError(f"{directory}: not a cards directory, as it has no {STORE_NAME}")
            directory.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
    messages = {"SQLITE_BUSY": "another run is writing to this directory"}
    database = Database(
        path, str(path), timeout_seconds=_BUSY_TIMEOUT_SECONDS, pragmas=_PRAGMAS, error_messages=messages
    )
    with closing(database):
        migrations = list_migrations(directory)
        with database.transaction("EXCLUSIVE") as connection:
            if (version := get_user_version(connection)) > len(migrations):
                raise FileError(f"{path}: format {version} is newer than format {len(migrations)}; upgrade facewarp")
            try:
                apply_migrations(connection, migrations)
            except (ValueError, TypeError, LookupError) as error:
                raise FileError(f"{path}: a stored record is damaged: {error!r}") from error
            # A kill during a commit can leave a journal with deleted data. SQLite removes it only with the next write.
            if path.with_name(f"{STORE_NAME}-journal").exists():
                _update_revision(connection)
        yield StateStore(directory, database, previous)


def _update_revision(connection: sqlite3.Connection) -> str:
    revision = secrets.token_hex(8)
    connection.execute("UPDATE revision SET value = ?", [revision])
    return revision


def _get_tables(state: DirectoryState) -> dict[str, Mapping[Any, msgspec.Struct]]:
    return {
        "info": {_INFO_KEY: state.info},
        "uploads": state.records,
        "outputs": state.outputs,
        "staged_uploads": state.staged_records,
    }


def _update_table(
    connection: sqlite3.Connection,
    table: str,
    rows: Mapping[Any, msgspec.Struct],
    stored_rows: Mapping[Any, msgspec.Struct],
) -> None:
    removed_keys = ([encode_json(key)] for key in stored_rows if key not in rows)
    connection.executemany(f"DELETE FROM {table} WHERE key = ?", removed_keys)
    changed_rows = ((encode_json(key), encode_json(row)) for key, row in rows.items() if row != stored_rows.get(key))
    connection.executemany(f"INSERT OR REPLACE INTO {table} VALUES (?, ?)", changed_rows)


def encode_json(value: object) -> str:
    """Return the stored form of a struct or a key.

    Unlike msgspec's encoder, that of the standard library accepts the surrogates in an undecodable file name.
    """
    return json.dumps(msgspec.to_builtins(value, enc_hook=lambda numpy_scalar: numpy_scalar.item()))


def _collect_image_digests(state: DirectoryState) -> set[str]:
    return {digest for record in state.iter_all_records() for digest in record.render.image_digests}
