"""The library file: its schema, and the queries on its files, faces and clusters. See docs/library.md."""

import json
import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import msgspec

from .._sqlite import Database, apply_migrations, get_pragma, get_user_version
from ..errors import (
    FileError,
    GalleryError,
    InputError,
    MissingFileError,
    translate_library_errors,
    translate_os_errors,
)
from ..imaging.boxes import match_boxes
from ..recognition.template import Template

type PixelBox = tuple[int, int, int, int]

APPLICATION_ID = int.from_bytes(b"FWLB", "big")

_VERSION_1 = """
CREATE TABLE settings (name TEXT PRIMARY KEY, value);
CREATE TABLE photos (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    pixel_digest TEXT NOT NULL UNIQUE,
    width INTEGER NOT NULL,
    height INTEGER NOT NULL,
    model_version TEXT NOT NULL,
    detection_options TEXT NOT NULL
) STRICT;
CREATE TABLE files (
    path BLOB PRIMARY KEY,
    stat_signature TEXT NOT NULL,
    digest TEXT NOT NULL,
    photo_id INTEGER REFERENCES photos,
    error TEXT
) STRICT;
CREATE INDEX files_by_photo ON files (photo_id);
CREATE TABLE clusters (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    merged_into INTEGER REFERENCES clusters
) STRICT;
CREATE INDEX clusters_by_target ON clusters (merged_into);
CREATE TABLE faces (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    photo_id INTEGER NOT NULL REFERENCES photos ON DELETE CASCADE,
    cluster_id INTEGER REFERENCES clusters,
    bbox_left INTEGER NOT NULL,
    bbox_top INTEGER NOT NULL,
    bbox_right INTEGER NOT NULL,
    bbox_bottom INTEGER NOT NULL,
    is_erased INTEGER NOT NULL DEFAULT 0,
    quality_failure TEXT
) STRICT;
CREATE INDEX faces_by_photo ON faces (photo_id);
CREATE INDEX faces_by_cluster ON faces (cluster_id);
CREATE TABLE face_data (
    face_id INTEGER PRIMARY KEY REFERENCES faces ON DELETE CASCADE,
    template BLOB NOT NULL,
    crop BLOB NOT NULL
) STRICT;
CREATE TABLE enrollments (
    cluster_id INTEGER NOT NULL REFERENCES clusters ON DELETE CASCADE,
    face_id INTEGER UNIQUE REFERENCES faces ON DELETE SET NULL,
    token_digest BLOB NOT NULL,
    token_landmarks TEXT NOT NULL,
    is_added INTEGER NOT NULL
) STRICT;
CREATE INDEX enrollments_by_cluster ON enrollments (cluster_id)
"""
_MIGRATIONS = (_VERSION_1,)
FORMAT_VERSION = len(_MIGRATIONS)

_BBOX_COLUMNS = "bbox_left, bbox_top, bbox_right, bbox_bottom"
_IN_JSON_LIST = "IN (SELECT value FROM json_each(?))"
_DETECTION_OPTIONS = "detection_options"
_VACUUM_PENDING = "vacuum_pending"
_ERROR_MESSAGES = {
    "SQLITE_NOTADB": "not a facewarp library",
    "SQLITE_CORRUPT": "the file is damaged; delete it, and scan the photos again",
}


class FileRecord(NamedTuple):
    """A scanned file. It has either a `photo_id`, or the `error` that decoding it gave."""

    stat_signature: str
    digest: str
    photo_id: int | None
    error: str | None


class ExtractionKey(NamedTuple):
    """What a photo's faces were computed with."""

    model_version: str
    detection_options: str


class PhotoRecord(NamedTuple):
    """A stored photo. `size_wh` is in pixels as viewed."""

    size_wh: tuple[int, int]
    key: ExtractionKey


class ExtractedFace(NamedTuple):
    """A face to store. `bbox` is as `Face.bbox`, and `crop` is a JPEG file."""

    bbox: PixelBox
    quality_failure: str | None
    template: bytes
    crop: bytes


class ExtractedPhoto(NamedTuple):
    """A photo to store. Files that decode to the same pixels have the same `pixel_digest`."""

    pixel_digest: str
    size_wh: tuple[int, int]
    faces: list[ExtractedFace]


class FaceRecord(NamedTuple):
    """A stored face.

    Attributes
    ----------
    id, photo_id : int
    cluster_id : int or None
        None until the scan that found it has finished.
    subcluster_id : int or None
        Its cluster before any merge by the user.
    quality_failure : str or None
    model_version : str
        That of its template.
    bbox : (int, int, int, int)
    """

    id: int
    photo_id: int
    cluster_id: int | None
    subcluster_id: int | None
    quality_failure: str | None
    model_version: str
    bbox: PixelBox


class EnrollmentLink(NamedTuple):
    """A gallery photo that names a cluster. `is_added` is false if the gallery had it before the cluster was named."""

    cluster_id: int
    face_id: int | None
    token_digest: bytes
    token_landmarks: str
    is_added: bool


def get_state_path(gallery_path: Path) -> Path:
    """Return the path of a gallery's library file. It is derived, as a gallery must not name files to open."""
    return Path(f"{os.path.realpath(gallery_path)}-library")


class LibraryState:
    """An open library file. Each method is one transaction, or joins the caller's.

    Parameters
    ----------
    path : Path
    create : bool
        Whether to create a missing file, which only its owner can read.

    Raises
    ------
    MissingFileError
        If the file does not exist and `create` is false.
    GalleryError
        If it is not a library, is damaged or has a newer format.
    """

    def __init__(self, path: Path, *, create: bool = False) -> None:
        with translate_os_errors(path):
            if create and not os.path.lexists(path):
                path.touch(0o600)
            if not path.is_file():
                raise MissingFileError(f"{path}: no such library; scan the photos first")
        self.path = path
        self._database = Database(path, str(path), error_type=GalleryError, error_messages=_ERROR_MESSAGES)
        try:
            if self._validate_version() < FORMAT_VERSION:
                with self.begin_write() as connection:
                    connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                    apply_migrations(connection, _MIGRATIONS)
            with suppress(FileError):  # it may be read-only
                self.compact_if_pending()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Close the file."""
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def begin_read(self) -> AbstractContextManager[sqlite3.Connection]:
        """Return a transaction in which every query sees the same state."""
        return self._database.transaction()

    def begin_write(self) -> AbstractContextManager[sqlite3.Connection]:
        """Return a write transaction."""
        return self._database.transaction("IMMEDIATE")

    @contextmanager
    def begin_erasure(self) -> Iterator[None]:
        """Begin a write transaction, after which the file is rewritten, so that no copy of a deleted row remains."""
        with self.begin_write() as connection:
            yield
            connection.execute("REPLACE INTO settings VALUES (?, random())", (_VACUUM_PENDING,))
        self.compact_if_pending()

    def compact_if_pending(self) -> None:
        """Rewrite the file if an erasure has not yet done so."""
        for (value,) in self._query("SELECT value FROM settings WHERE name = ?", _VACUUM_PENDING):
            self._database.compact()
            self._execute("DELETE FROM settings WHERE name = ? AND value = ?", _VACUUM_PENDING, value)

    def update_options(self, **changes: float | None) -> str:
        """Store the detection options that are not None, and return all the stored ones as JSON."""
        with self.begin_write():
            rows = self._query("SELECT value FROM settings WHERE name = ?", _DETECTION_OPTIONS)
            stored_json = rows[0][0] if rows else "{}"
            options = self.decode_options(stored_json)
            options |= {name: float(value) for name, value in changes.items() if value is not None}
            if (options_json := json.dumps(options, sort_keys=True)) != stored_json:
                self._execute("REPLACE INTO settings VALUES (?, ?)", _DETECTION_OPTIONS, options_json)
        return options_json

    def decode_options(self, options_json: str) -> dict[str, Any]:
        """Parse stored detection options into keyword arguments of `locate_all`."""
        with translate_library_errors(f"{self.path}: its detection options are damaged", GalleryError):
            return msgspec.json.decode(options_json, type=dict[Literal["min_face_size", "min_confidence"], float])

    def list_files(self) -> dict[str, FileRecord]:
        """Return every file's record by its absolute path, in order of path."""
        rows = self._query("SELECT path, stat_signature, digest, photo_id, error FROM files ORDER BY path")
        return {os.fsdecode(path): FileRecord(*columns) for path, *columns in rows}

    def list_paths_by_photo(self) -> dict[int, list[str]]:
        """Return the paths of each photo's copies."""
        paths = defaultdict(list)
        for path, record in self.list_files().items():
            if record.photo_id is not None:
                paths[record.photo_id].append(path)
        return dict(paths)

    def put_file(self, path: str, record: FileRecord) -> None:
        """Insert or replace a file's record."""
        self._execute("REPLACE INTO files VALUES (?, ?, ?, ?, ?)", os.fsencode(path), *record)

    def delete_files(self, paths: Iterable[str]) -> None:
        """Delete the records of `paths`, and then the photos, faces and clusters that no file has."""
        with self.begin_write() as connection:
            connection.executemany("DELETE FROM files WHERE path = ?", zip(map(os.fsencode, paths)))
            connection.execute("DELETE FROM photos WHERE NOT EXISTS (SELECT 1 FROM files WHERE photo_id = photos.id)")
            self._delete_empty_clusters()

    def list_photos(self) -> dict[int, PhotoRecord]:
        """Return every photo's record by its id."""
        rows = self._query("SELECT id, width, height, model_version, detection_options FROM photos")
        return {row[0]: PhotoRecord(row[1:3], ExtractionKey(*row[3:])) for row in rows}

    def put_photo(self, photo: ExtractedPhoto, key: ExtractionKey) -> int:
        """Store a photo, and return its id. A face at a stored face's position keeps that one's id and cluster."""
        with self.begin_write():
            ((photo_id,),) = self._execute(
                "INSERT INTO photos VALUES (NULL, ?1, ?2, ?3, ?4, ?5) "
                "ON CONFLICT DO UPDATE SET (model_version, detection_options) = (?4, ?5) RETURNING id",
                photo.pixel_digest,
                *photo.size_wh,
                *key,
            )
            stored = self._query(f"SELECT id, is_erased, {_BBOX_COLUMNS} FROM faces WHERE photo_id = ?", photo_id)
            matches = match_boxes([face.bbox for face in photo.faces], [row[2:] for row in stored])
            for index, face in enumerate(photo.faces):
                face_id, is_erased = stored[matches[index]][:2] if index in matches else (None, False)
                if not is_erased:
                    self._put_face(face_id, photo_id, face)
            for index, (face_id, is_erased, *_) in enumerate(stored):
                if not is_erased and index not in matches.values():
                    self._execute("DELETE FROM faces WHERE id = ?", face_id)
        return int(photo_id)

    def has_unclustered_faces(self) -> bool:
        """Return whether a scan has stored a face that is in no cluster yet."""
        return bool(self._query("SELECT 1 FROM faces WHERE cluster_id IS NULL AND NOT is_erased LIMIT 1"))

    def list_faces(self, *, has_file: bool = False) -> list[FaceRecord]:
        """Return the faces that are not erased, in order of id. Only during a scan can a face have no file."""
        rows = self._query(
            "SELECT faces.id, photo_id, coalesce(merged_into, cluster_id), cluster_id, quality_failure, model_version, "
            f"{_BBOX_COLUMNS} FROM faces JOIN photos ON photos.id = photo_id "
            "LEFT JOIN clusters ON clusters.id = cluster_id WHERE NOT is_erased "
            "AND (NOT ? OR EXISTS (SELECT 1 FROM files WHERE files.photo_id = photos.id)) ORDER BY faces.id",
            has_file,
        )
        return [FaceRecord._make((*row[:6], row[6:])) for row in rows]

    def read_templates(self, faces: Iterable[FaceRecord]) -> list[Template]:
        """Return the templates of faces that have the current model version."""
        with self.begin_read():
            try:
                return [Template.from_bytes(self._read_face_data("template", face.id)) for face in faces]
            except InputError as error:
                raise GalleryError(f"{self.path}: {_ERROR_MESSAGES['SQLITE_CORRUPT']} ({error})") from error

    def read_crop(self, face_id: int) -> bytes:
        """Return a face's crop as a JPEG file."""
        return self._read_face_data("crop", face_id)

    def assign_faces(self, face_ids: Sequence[int], cluster_id: int | None = None) -> int:
        """Move faces to a cluster, by default to a new one, and return its id."""
        with self.begin_write():
            if cluster_id is None:
                ((cluster_id,),) = self._execute("INSERT INTO clusters VALUES (NULL, NULL) RETURNING id")
            self._execute(f"UPDATE faces SET cluster_id = ? WHERE id {_IN_JSON_LIST}", cluster_id, json.dumps(face_ids))
        return cluster_id

    def resolve_cluster_id(self, cluster_id: int) -> int | None:
        """Return the id of the cluster that `cluster_id` is or was merged into, or None if there is none."""
        rows = self._query("SELECT coalesce(merged_into, id) FROM clusters WHERE id = ?", cluster_id)
        return rows[0][0] if rows else None

    def merge_cluster(self, cluster_id: int, target_id: int) -> None:
        """Make one cluster part of another. Both ids are resolved, and they differ."""
        self._execute("UPDATE clusters SET merged_into = ? WHERE ? IN (id, merged_into)", target_id, cluster_id)

    def erase_faces(self, face_ids: Sequence[int]) -> None:
        """Delete all of each face but its position, which keeps a later scan from adding it again."""
        with self.begin_write():
            for statement in (
                "DELETE FROM face_data WHERE face_id",
                "DELETE FROM enrollments WHERE face_id",
                "UPDATE faces SET is_erased = 1, cluster_id = NULL, quality_failure = NULL WHERE id",
            ):
                self._execute(f"{statement} {_IN_JSON_LIST}", json.dumps(face_ids))
            self._delete_empty_clusters()

    def list_links(self) -> list[EnrollmentLink]:
        """Return every link, oldest first, with the resolved id of its cluster."""
        rows = self._query(
            "SELECT coalesce(merged_into, id), face_id, token_digest, token_landmarks, is_added "
            "FROM enrollments JOIN clusters ON id = cluster_id ORDER BY enrollments.rowid"
        )
        return list(map(EnrollmentLink._make, rows))

    def put_link(self, link: EnrollmentLink) -> None:
        """Store a link, which replaces that of its face."""
        self._execute("REPLACE INTO enrollments VALUES (?, ?, ?, ?, ?)", *link)

    def delete_link(self, link: EnrollmentLink) -> None:
        """Delete a link of `list_links`."""
        query = "DELETE FROM enrollments WHERE face_id IS ? AND token_digest = ? AND token_landmarks = ?"
        self._execute(query, link.face_id, link.token_digest, link.token_landmarks)

    def _validate_version(self) -> int:
        with self.begin_read() as connection:
            version = get_user_version(connection)
            is_empty = not version and not get_pragma(connection, "schema_version")
            if not is_empty and get_pragma(connection, "application_id") != APPLICATION_ID:
                raise GalleryError(f"{self.path}: {_ERROR_MESSAGES['SQLITE_NOTADB']}")
        if version > FORMAT_VERSION:
            raise GalleryError(
                f"{self.path}: format version {version} is newer than {FORMAT_VERSION}: upgrade facewarp"
            )
        return version

    def _put_face(self, face_id: int | None, photo_id: int, face: ExtractedFace) -> None:
        columns = f"{_BBOX_COLUMNS}, quality_failure"
        ((face_id,),) = self._execute(
            f"INSERT INTO faces (id, photo_id, {columns}) VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) "
            f"ON CONFLICT DO UPDATE SET ({columns}) = (?3, ?4, ?5, ?6, ?7) RETURNING id",
            face_id,
            photo_id,
            *face.bbox,
            face.quality_failure,
        )
        self._execute("REPLACE INTO face_data VALUES (?, ?, ?)", face_id, face.template, face.crop)

    def _read_face_data(self, column: str, face_id: int) -> bytes:
        if not (rows := self._query(f"SELECT {column} FROM face_data WHERE face_id = ?", face_id)):
            raise GalleryError(f"{self.path}: face {face_id} has been deleted")
        return bytes(rows[0][0])

    def _delete_empty_clusters(self) -> None:
        self._execute(
            "DELETE FROM clusters WHERE coalesce(merged_into, id) NOT IN "
            "(SELECT coalesce(merged_into, cluster_id) FROM faces JOIN clusters ON clusters.id = cluster_id)"
        )

    def _query(self, query: str, *parameters: object) -> list[Any]:
        with self.begin_read() as connection:
            return connection.execute(query, parameters).fetchall()

    def _execute(self, statement: str, *parameters: object) -> list[Any]:
        with self.begin_write():
            return self._query(statement, *parameters)
