"""The gallery file's schema: tables, stored records, format checks and upgrades. See docs/gallery-format.md."""

import enum
import math
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import numpy as np

from .._sqlite import Database, apply_migrations, get_error_name, get_pragma, get_user_version
from ..errors import GalleryError, MissingFileError, translate_os_errors
from ..localization.face import validate_eyes

APPLICATION_ID = int.from_bytes(b"FWRP", "big")
BUSY_TIMEOUT_SECONDS = 60

# `_validate_tables` compares these statements with the file's, so they must never change.
_VERSION_1 = """
CREATE TABLE settings (name TEXT PRIMARY KEY, value);
CREATE TABLE people (id INTEGER PRIMARY KEY, person TEXT NOT NULL UNIQUE, name TEXT);
CREATE TABLE photos (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    owner INTEGER NOT NULL REFERENCES people ON DELETE CASCADE,
    source TEXT NOT NULL,
    digest BLOB NOT NULL,
    landmarks TEXT NOT NULL
);
CREATE INDEX photos_by_owner ON photos (owner);
CREATE INDEX photos_by_digest ON photos (digest);
CREATE TABLE tokens (photo INTEGER PRIMARY KEY REFERENCES photos ON DELETE CASCADE, jpeg BLOB NOT NULL);
CREATE TABLE cache (
    photo INTEGER NOT NULL REFERENCES photos ON DELETE CASCADE,
    kind TEXT NOT NULL,
    version TEXT NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (kind, photo)
);
CREATE INDEX cache_by_photo ON cache (photo)
"""
_VERSION_2 = """
CREATE TABLE person_details (
    owner INTEGER PRIMARY KEY REFERENCES people ON DELETE CASCADE,
    id_is_integer INTEGER NOT NULL DEFAULT 0,
    metadata TEXT
);
CREATE TABLE cache_blocks (
    number INTEGER NOT NULL,
    kind TEXT NOT NULL,
    version TEXT NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (kind, number)
)
"""
_MIGRATIONS = _VERSION_1, _VERSION_2
FORMAT_VERSION = len(_MIGRATIONS)
_SQLITE_HEADER_BYTES = 100
_SAME_FACE_TOLERANCE = 0.9  # in eye distances
_UNREADABLE_CAUSES = {
    "SQLITE_NOTADB": "not a facewarp gallery",
    "SQLITE_CORRUPT": "the file is damaged; restore a backup",
}


class UnreadableFileError(GalleryError):
    """A file whose header or schema SQLite cannot read."""


class Setting(enum.StrEnum):
    """The values of ``settings.name``."""

    EMBEDDER = "embedder"
    REVISION = "revision"
    VACUUM_PENDING = "rewrite_due"


class CacheKind(enum.StrEnum):
    """The values of ``cache.kind`` and ``cache_blocks.kind``."""

    FEATURES = "code"
    EXTERNAL_FEATURES = "embedding"
    OBSOLETE_TEMPLATE = "template"
    """Release 0.2.0 wrote it. It is deleted when its photo's features are recomputed."""


class Landmarks(msgspec.Struct, frozen=True):
    """The JSON in ``photos.landmarks``: (x, y) in the token image, and the eyes in the upright source photo."""

    left_eye: tuple[float, float] = msgspec.field(name="left_eye")
    right_eye: tuple[float, float] = msgspec.field(name="right_eye")
    mouth: tuple[float, float] = msgspec.field(name="mouth")
    source_left_eye: tuple[float, float] = msgspec.field(name="source_left_eye")
    source_right_eye: tuple[float, float] = msgspec.field(name="source_right_eye")

    def __post_init__(self) -> None:
        for points in (self.left_eye, self.right_eye), (self.left_eye, self.mouth), self.source_eyes:
            validate_eyes(points)

    @property
    def source_eyes(self) -> tuple[tuple[float, float], tuple[float, float]]:
        """Both eyes in the source photo."""
        return self.source_left_eye, self.source_right_eye

    def is_same_face(self, other: Landmarks) -> bool:
        """Return whether two faces from one source photo have the same position."""
        distance = math.dist(np.mean(self.source_eyes, axis=0), np.mean(other.source_eyes, axis=0))
        return distance < _SAME_FACE_TOLERANCE * math.dist(*self.source_eyes)


def make_block_dtype(embedding_size: int, stats_size: int) -> np.dtype[np.void]:
    """Return the layout of one photo's record in ``cache_blocks.value``."""
    return np.dtype([("photo_id", "<i8"), ("stats", "<f4", (stats_size,)), ("embedding", "<i2", (embedding_size,))])


def connect_file(path: Path, *, create: bool) -> Database:
    """Open `path` as an SQLite database, whatever it holds. A new file, and so its journal, is private to its owner."""
    with translate_os_errors(path):
        if create:
            with suppress(FileExistsError):
                path.touch(0o600, exist_ok=False)
        if not os.path.lexists(path):
            raise MissingFileError(f"{path}: no such gallery")
        size = path.stat().st_size
        if not path.is_file():
            raise GalleryError(f"{path}: a gallery must be a file, not a directory or device")
    if 0 < size < _SQLITE_HEADER_BYTES:  # SQLite treats a file of one byte as empty.
        raise UnreadableFileError(f"{path}: not a facewarp gallery")
    try:
        return _create_database(path, str(path))
    except GalleryError as error:
        if cause := _UNREADABLE_CAUSES.get(get_error_name(error.__cause__)):
            raise UnreadableFileError(f"{path}: {cause}") from error.__cause__
        raise


def open_database(path: Path | None, *, create: bool = True, read_only: bool = False) -> Database:
    """Open a gallery's database, and validate its format.

    Parameters
    ----------
    path : Path or None
        None creates a gallery in memory.
    create : bool
        Whether to create a missing file.
    read_only : bool
        Whether the file is only a source of data. It then must exist, and an empty file is not initialized.

    Raises
    ------
    MissingFileError
        If the file does not exist and is not created.
    GalleryError
        If the file is not a gallery, has a newer format, or holds triggers, indexes or tables that differ from ours.
    """
    if path is None:
        database = _create_database(None, "the gallery")
    else:
        database = connect_file(path, create=create and not read_only)
    try:
        if not read_only and is_empty(database):
            _initialize(database)
        with database.transaction() as connection:
            _validate_version(connection, database.name)
            _validate_tables(connection, database.name)
    except BaseException:
        database.close()
        raise
    return database


def is_empty(database: Database) -> bool:
    """Return whether no program has stored anything in `database`."""
    with database.transaction() as connection:
        return not any(get_pragma(connection, name) for name in ("application_id", "user_version", "schema_version"))


@contextmanager
def begin_upgraded_write(database: Database) -> Iterator[sqlite3.Connection]:
    """Begin a write transaction that also upgrades an older format. Until its first change, a file is read as it is."""
    with database.transaction("IMMEDIATE") as connection:
        apply_migrations(connection, _MIGRATIONS)
        yield connection


def _create_database(path: Path | None, name: str) -> Database:
    return Database(
        path, name, error_type=GalleryError, timeout_seconds=BUSY_TIMEOUT_SECONDS, pragmas=["page_size = 8192"]
    )


def _initialize(database: Database) -> None:
    with database.transaction("IMMEDIATE") as connection:
        if not is_empty(database):  # Another process initialized it first.
            return
        if database.path:
            with translate_os_errors(database.name):
                database.path.chmod(0o600)  # Another program may have created the empty file.
        with begin_upgraded_write(database):
            connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")


def _validate_version(connection: sqlite3.Connection, name: str) -> None:
    version = get_user_version(connection)
    if get_pragma(connection, "application_id") != APPLICATION_ID or version < 1:
        raise GalleryError(f"{name}: not a facewarp gallery")
    if version > FORMAT_VERSION:
        raise GalleryError(f"{name}: format version {version} is newer than {FORMAT_VERSION}: upgrade facewarp")


def _validate_tables(connection: sqlite3.Connection, name: str) -> None:
    """Reject triggers, indexes and changed tables, which could run the file's own SQL as part of our statements."""
    migrations = _MIGRATIONS[: get_user_version(connection)]
    missing = {" ".join(statement.split()) for migration in migrations for statement in migration.split(";")}
    rows = connection.execute("SELECT type, name, sql FROM sqlite_master WHERE sql IS NOT NULL").fetchall()
    for object_type, object_name, sql in rows:
        if (statement := " ".join(str(sql).split())) in missing:
            missing.remove(statement)
        elif object_type not in ("table", "view"):  # Additional tables and views are never read.
            raise GalleryError(f"{name}: it holds the {object_type} {object_name!r}, which facewarp won't run; drop it")
    if missing:
        raise GalleryError(f"{name}: its tables are damaged, or another program has changed them")
