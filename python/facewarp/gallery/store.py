"""Queries on a gallery's people, photos and cache."""

import itertools
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from .._sqlite import Database, get_pragma, get_user_version
from ..errors import FileError, GalleryError, InputError, NotEnrolledError
from ..io import atomic
from .person import Metadata, Person, PersonId, decode_metadata, encode_metadata, find_conflicting_key, get_sort_key
from .schema import CacheKind, Landmarks, Setting, begin_upgraded_write
from .token import Token

type RowIds = NDArray[np.int64]
type CacheValues = Mapping[CacheKind, bytes]
type CacheVersions = Mapping[CacheKind, str]
"""For each kind of cached value, the version of the models that compute it."""

BLOCK_SIZE = 1024
"""Cache block n holds the features of the photos with ``id // BLOCK_SIZE == n``."""

_MAX_SQL_PARAMETERS = 999  # in SQLite before 3.32
_PERSON_COLUMNS = "person, id_is_integer, name, metadata"
_VERSION_1_DETAILS = "(SELECT NULL AS owner, NULL AS id_is_integer, NULL AS metadata)"


@dataclass(frozen=True, slots=True)
class Photo:
    """An enrolled photo.

    Attributes
    ----------
    id : int
        Unique in its gallery, and not reused after a removal.
    person : str or int
        The person's id.
    name : str or None
        The person's display name.
    source : str
        Name of the file that the photo came from.
    """

    id: int
    person: PersonId
    name: str | None
    source: str
    metadata_json: str | None = field(default=None, repr=False)

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of the person's metadata. `Gallery.set_metadata` changes the stored one."""
        return decode_metadata(self.metadata_json)


class NewPhoto(NamedTuple):
    """A photo to insert. With `replaces_eyes`, its eye positions replace those of an enrolled copy."""

    person: Person
    source: str
    token: Token
    cache_values: CacheValues
    replaces_eyes: bool = False


class StoreState(NamedTuple):
    """What tells a reader whether its copy of the features is current.

    Attributes
    ----------
    revision : tuple
        Changes when a photo is deleted or reassigned, and when a backup is restored.
    last_photo_id : int
        Increases when a photo is added.
    """

    revision: tuple[object, int] | None
    last_photo_id: int


class Store:
    """The rows of one gallery. Each method is one transaction, or joins the caller's.

    Parameters
    ----------
    database : Database
        From `schema.open_database`.
    """

    def __init__(self, database: Database) -> None:
        self.database = database
        self.name = database.name

    def close(self) -> None:
        """Close the database."""
        self.database.close()

    def begin_write(self) -> AbstractContextManager[sqlite3.Connection]:
        """Return a write transaction on the current format."""
        return begin_upgraded_write(self.database)

    def get_setting(self, setting: Setting) -> Any:
        """Return the value of `setting`, or None."""
        row = self._fetch_one("SELECT value FROM settings WHERE name = ?", setting)
        return row[0] if row else None

    def set_setting(self, setting: Setting, value: str | int | None) -> None:
        """Store the value of `setting`."""
        with self.begin_write() as connection:
            connection.execute("REPLACE INTO settings VALUES (?, ?)", (setting, value))

    def get_state(self) -> StoreState:
        """Return the current revision and the last photo's id."""
        query = "SELECT (SELECT value FROM settings WHERE name = ?), max(id) FROM photos"
        with self.database.transaction() as connection:
            revision, last_photo_id = connection.execute(query, (Setting.REVISION,)).fetchone()
            # A restore copies the backup's revision, but SQLite increments schema_version.
            return StoreState((revision, get_pragma(connection, "schema_version")), last_photo_id or 0)

    def retry_on_change[T](self, operation: Callable[[], T], *, on_any_change: bool = False) -> T:
        """Call `operation`, and again if a concurrent change removed a photo that it needed.

        With `on_any_change`, also call it again whenever the revision changed while it ran.
        """
        while True:
            revision = self.get_state().revision
            try:
                result = operation()
            except NotEnrolledError:
                if self.get_state().revision == revision:
                    raise
            else:
                if not on_any_change or self.get_state().revision == revision:
                    return result

    def list_people(self) -> list[PersonId]:
        """Return every person's id, sorted."""
        with self.database.transaction() as connection:
            rows = connection.execute(f"SELECT person, id_is_integer FROM {_get_people_table(connection)}")
            return sorted((_decode_person_id(*row) for row in rows), key=get_sort_key)

    def count_people(self) -> int:
        """Return the number of enrolled people."""
        return int(self._fetch_one("SELECT count(*) FROM people")[0])

    def find_person(self, person_id: PersonId) -> Person | None:
        """Return the person whose id equals `person_id` as text, or None."""
        with self.database.transaction() as connection:
            query = f"SELECT {_PERSON_COLUMNS} FROM {_get_people_table(connection)} WHERE person = ?"
            row = connection.execute(query, (str(person_id),)).fetchone()
        return _decode_person(*row) if row else None

    def get_person(self, person_id: PersonId) -> Person:
        """Return the person of `find_person`, or raise a `NotEnrolledError`."""
        if (person := self.find_person(person_id)) is None:
            raise self._make_missing_person_error(person_id)
        return person

    def list_photos(self, person_id: PersonId | None = None) -> list[Photo]:
        """Return one person's photos, or all, in order of enrollment."""
        with self.database.transaction():
            if person_id is None:
                return self._select_photos("TRUE")
            return self._select_photos("photos.owner = ?", self._get_owner_id(person_id))

    def get_photos(self, owner_ids: Mapping[int, int]) -> dict[int, Photo]:
        """Return photos by id. Raise a `NotEnrolledError` if one no longer has the owner that `owner_ids` gives it."""
        photos = {}
        with self.database.transaction() as connection:
            for batch in itertools.batched(owner_ids, _MAX_SQL_PARAMETERS, strict=False):
                rows = _select_photo_rows(connection, f"photos.id IN ({','.join('?' * len(batch))})", batch)
                for owner_id, photo_id, *columns in rows:
                    if owner_id == owner_ids[photo_id]:
                        photos[photo_id] = _decode_photo(photo_id, *columns)
        if missing_ids := owner_ids.keys() - photos.keys():
            raise self._make_missing_photo_error(min(missing_ids))
        return photos

    def list_photo_ids(self, after_id: int) -> tuple[RowIds, RowIds]:
        """Return the photo ids above `after_id` in ascending order, and each one's row id in ``people``."""
        # Parsing two strings is several times faster than a Python object for each row. For a full scan, the index
        # is much smaller than the table.
        table = "photos NOT INDEXED" if after_id else "photos INDEXED BY photos_by_owner"
        columns = self._fetch_one(
            f"SELECT group_concat(photos.id), group_concat(people.id) FROM {table} "
            "CROSS JOIN people ON people.id = owner WHERE photos.id > ?",
            after_id,
        )
        try:
            photo_ids, owner_ids = (np.fromstring(text or "", np.int64, sep=",") for text in columns)
            order = np.argsort(photo_ids, kind="stable")
            return photo_ids[order], owner_ids[order]
        except (ValueError, IndexError) as error:
            raise GalleryError(f"{self.name}: its photos table is damaged") from error

    def get_digests(self, person_id: PersonId | None = None) -> dict[int, bytes]:
        """Return the digests of one person's photos, or of all, by photo id."""
        with self.database.transaction() as connection:
            if person_id is None:
                return dict(connection.execute("SELECT id, digest FROM photos"))
            owner_id = self._get_owner_id(person_id)
            return dict(connection.execute("SELECT id, digest FROM photos WHERE owner = ?", (owner_id,)))

    def get_token(self, photo_id: int) -> Token:
        """Return a photo's token, or raise a `NotEnrolledError`."""
        query = "SELECT jpeg, landmarks, digest FROM photos JOIN tokens ON photo = id WHERE id = ?"
        if not (row := self._fetch_one(query, photo_id)):
            raise self._make_missing_photo_error(photo_id)
        jpeg, landmarks, digest = row
        if not (isinstance(jpeg, bytes) and isinstance(digest, bytes)):
            raise GalleryError(f"{self.name}: the image of photo {photo_id} is damaged")
        return Token(jpeg, self._decode_landmarks(photo_id, landmarks), digest)

    def find_duplicate(self, token: Token, person_id: PersonId | None = None) -> Photo | None:
        """Return the first photo, of one person or of anyone, that shows the same face of the same source photo.

        The cost does not grow with the number of other people who have that source photo.
        """
        query = "SELECT id, landmarks FROM photos INDEXED BY photos_by_digest WHERE digest = ?"
        parameters: tuple[object, ...] = (token.digest,)
        if person_id is not None:
            query = (
                "SELECT id, landmarks FROM photos INDEXED BY photos_by_owner "
                "WHERE digest = ? AND owner = (SELECT id FROM people WHERE person = ?)"
            )
            parameters += (str(person_id),)
        with self.database.transaction() as connection:
            for photo_id, landmarks in connection.execute(query, parameters):
                is_same_face = self._decode_landmarks(photo_id, landmarks).is_same_face(token.landmarks)
                if is_same_face and (photos := self._select_photos("photos.id = ?", photo_id)):
                    return photos[0]
        return None

    def add_photo(self, new_photo: NewPhoto, versions: CacheVersions) -> tuple[Photo, bool]:
        """Insert a photo, unless its person has it. The caller has decided that the id denotes that person.

        Returns
        -------
        photo : Photo
        is_new : bool
        """
        person, source, token, cache_values, replaces_eyes = new_photo
        with self.begin_write() as connection:
            if enrolled := self.find_person(person.id):
                self._update_person(enrolled, person.name, person.metadata)
            else:
                connection.execute("INSERT INTO people (person, name) VALUES (?, ?)", (str(person.id), person.name))
                self._set_details(person.id, person.metadata_json)
            if enrolled and (duplicate := self.find_duplicate(token, person.id)):
                stored_eyes = self.get_token(duplicate.id).landmarks.source_eyes
                if not replaces_eyes or stored_eyes == token.landmarks.source_eyes:
                    return duplicate, False
                self._delete_photo(duplicate.id)
            row = self._get_owner_id(person.id), source, token.digest, msgspec.json.encode(token.landmarks).decode()
            photo_id = connection.execute("INSERT INTO photos VALUES (NULL, ?, ?, ?, ?)", row).lastrowid or 0
            connection.execute("INSERT INTO tokens VALUES (?, ?)", (photo_id, token.jpeg))
            self.write_cache({photo_id: cache_values}, versions)
            return self._select_photos("photos.id = ?", photo_id)[0], True

    def remove_people(self, person_ids: Sequence[PersonId]) -> None:
        """Delete people with their photos, and rewrite the file."""
        with self.begin_write() as connection:
            owner_ids = [(self._get_owner_id(person_id),) for person_id in person_ids]
            blocks = f"SELECT id / {BLOCK_SIZE} FROM photos WHERE owner = ?"
            connection.executemany(f"DELETE FROM cache_blocks WHERE number IN ({blocks})", owner_ids)
            connection.executemany("DELETE FROM people WHERE id = ?", owner_ids)
            self.set_setting(Setting.VACUUM_PENDING, self._increment_revision())
        self._finish_removal()

    def remove_photo(self, photo_id: int) -> None:
        """Delete a photo, and its person if it was their last, and rewrite the file."""
        with self.begin_write() as connection:
            if not (owner_row := self._fetch_one("SELECT owner FROM photos WHERE id = ?", photo_id)):
                raise self._make_missing_photo_error(photo_id)
            self._delete_photo(photo_id)
            connection.execute("DELETE FROM people WHERE id = ? AND id NOT IN (SELECT owner FROM photos)", owner_row)
            self.set_setting(Setting.VACUUM_PENDING, self.get_setting(Setting.REVISION))
        self._finish_removal()

    def resume_removal(self) -> None:
        """Try to rewrite the file, if a crash or a full disk kept an earlier removal from doing so."""
        if self.get_setting(Setting.VACUUM_PENDING) is not None and self.database.is_writable():
            with suppress(GalleryError):
                self._finish_removal()

    def set_name(self, person_id: PersonId, name: str) -> None:
        """Set a person's display name."""
        with self.begin_write() as connection:
            connection.execute("UPDATE people SET name = ? WHERE id = ?", (name, self._get_owner_id(person_id)))

    def set_metadata(self, person_id: PersonId, metadata_json: str | None) -> None:
        """Replace a person's metadata."""
        with self.begin_write():
            self._set_details(self.get_person(person_id).id, metadata_json)

    def rename_person(self, person_id: PersonId, new_id: PersonId) -> None:
        """Change a person's id. Raise an `InputError` if another person has `new_id`."""
        with self.begin_write() as connection:
            person = self.get_person(person_id)
            if str(new_id) != str(person_id) and self.find_person(new_id):
                raise InputError(f"{new_id} is enrolled already: merge the two if they are one person")
            connection.execute("UPDATE people SET person = ? WHERE person = ?", (str(new_id), str(person_id)))
            self._set_details(new_id, person.metadata_json)

    def merge_people(self, source_id: PersonId, target_id: PersonId) -> None:
        """Move one person's photos and metadata to another. Raise an `InputError` if their metadata conflict."""
        with self.begin_write() as connection:
            source = self.get_person(source_id)
            target = self.get_person(target_id)
            if source.id == target.id:
                return
            if (key := find_conflicting_key(source.metadata, target.metadata)) is not None:
                raise InputError(f"the metadata of {source_id} and {target_id} differ in {key!r}: change one first")
            self._update_person(target, source.name, source.metadata)
            source_owner_id = self._get_owner_id(source_id)
            target_owner_id = self._get_owner_id(target_id)
            connection.execute("UPDATE photos SET owner = ? WHERE owner = ?", (target_owner_id, source_owner_id))
            connection.execute("DELETE FROM people WHERE id = ?", (source_owner_id,))
            self._increment_revision()

    def write_cache(self, values_by_photo: Mapping[int, CacheValues], versions: CacheVersions) -> None:
        """Store cached values for those of the photos that still exist."""
        rows = [
            (kind, versions[kind], value, photo_id)
            for photo_id, values in values_by_photo.items()
            for kind, value in values.items()
        ]
        with self.begin_write() as connection:
            connection.executemany("REPLACE INTO cache SELECT id, ?, ?, ? FROM photos WHERE id = ?", rows)
            obsolete_rows = [(CacheKind.OBSOLETE_TEMPLATE, photo_id) for photo_id in values_by_photo]
            connection.executemany("DELETE FROM cache WHERE kind = ? AND photo = ?", obsolete_rows)

    def read_cache(self, kind: CacheKind, version: str, first_id: int, last_id: int) -> Iterator[tuple[int, Any]]:
        """Yield (photo id, value) for the photos from `first_id` to `last_id` that have a value of `version`."""
        query = "SELECT photo, value FROM cache WHERE kind = ? AND photo BETWEEN ? AND ? AND version = ?"
        with self.database.transaction() as connection:
            yield from connection.execute(query, (kind, first_id, last_id, version))

    def read_block(self, kind: CacheKind, version: str, block_number: int) -> object:
        """Return a cache block's value, or None if there is none of `version`."""
        query = "SELECT value FROM cache_blocks WHERE kind = ? AND number = ? AND version = ?"
        with self.database.transaction() as connection:
            row = self._fetch_one(query, kind, block_number, version) if get_user_version(connection) > 1 else None
        return row[0] if row else None

    def write_block(self, kind: CacheKind, version: str, block_number: int, value: bytes) -> None:
        """Store a cache block."""
        with self.begin_write() as connection:
            connection.execute("REPLACE INTO cache_blocks VALUES (?, ?, ?, ?)", (block_number, kind, version, value))

    def _fetch_one(self, query: str, *parameters: object) -> Any:
        with self.database.transaction() as connection:
            return connection.execute(query, parameters).fetchone()

    def _select_photos(self, condition: str, *parameters: object) -> list[Photo]:
        with self.database.transaction() as connection:
            return [_decode_photo(*row[1:]) for row in _select_photo_rows(connection, condition, parameters)]

    def _get_owner_id(self, person_id: PersonId) -> int:
        if not (row := self._fetch_one("SELECT id FROM people WHERE person = ?", str(person_id))):
            raise self._make_missing_person_error(person_id)
        return int(row[0])

    def _update_person(self, person: Person, name: str | None, metadata: Metadata) -> None:
        """Set the keys of `metadata`, and `name` if the person has none."""
        merged_json = encode_metadata({**person.metadata, **metadata})  # First, because it may exceed the limit.
        if name and not person.name:
            self.set_name(person.id, name)
        if merged_json != person.metadata_json:
            self.set_metadata(person.id, merged_json)

    def _set_details(self, person_id: PersonId, metadata_json: str | None) -> None:
        with self.begin_write() as connection:
            row = self._get_owner_id(person_id), isinstance(person_id, int), metadata_json
            connection.execute("REPLACE INTO person_details VALUES (?, ?, ?)", row)

    def _delete_photo(self, photo_id: int) -> None:
        with self.begin_write() as connection:
            connection.execute("DELETE FROM photos WHERE id = ?", (photo_id,))
            connection.execute("DELETE FROM cache_blocks WHERE number = ?", (photo_id // BLOCK_SIZE,))
            self._increment_revision()

    def _increment_revision(self) -> int:
        previous = self.get_setting(Setting.REVISION)
        revision = previous + 1 if isinstance(previous, int) else 1
        self.set_setting(Setting.REVISION, revision)
        return revision

    def _finish_removal(self) -> None:
        pending_revision = self.get_setting(Setting.VACUUM_PENDING)
        if self.database.path:
            remove_killed_backups(self.database.path.parent)
        try:
            self.database.compact()
            with self.begin_write() as connection:  # The flag stays if another process has removed more meanwhile.
                query = "DELETE FROM settings WHERE name = ? AND value = ?"
                connection.execute(query, (Setting.VACUUM_PENDING, pending_revision))
        except GalleryError as error:
            raise GalleryError(
                f"{error}. The removal is saved, but the file could not be rewritten, so deleted data may remain in "
                "it. The rewrite is retried whenever the gallery is opened"
            ) from error

    def _decode_landmarks(self, photo_id: int, text: Any) -> Landmarks:
        try:
            return msgspec.json.decode(text, type=Landmarks)
        except (msgspec.DecodeError, TypeError) as error:
            raise GalleryError(f"{self.name}: the landmarks of photo {photo_id} are damaged ({error})") from error

    def _make_missing_person_error(self, person_id: PersonId) -> NotEnrolledError:
        return NotEnrolledError(f"{person_id} is not enrolled in {self.name}")

    def _make_missing_photo_error(self, photo_id: int) -> NotEnrolledError:
        return NotEnrolledError(f"{self.name} holds no photo {photo_id}")


def remove_killed_backups(directory: Path) -> None:
    """Delete the temporary files that killed exports left in `directory`, which hold copies of enrolled people."""
    with suppress(FileError):  # Another user's files must not stop the caller.
        atomic.remove_temporary_files(directory, recursive=False)


def _get_people_table(connection: sqlite3.Connection) -> str:
    details = "person_details" if get_user_version(connection) > 1 else _VERSION_1_DETAILS
    return f"people LEFT JOIN {details} AS details ON details.owner = people.id"


def _select_photo_rows(connection: sqlite3.Connection, condition: str, parameters: Sequence[object]) -> sqlite3.Cursor:
    columns = f"people.id, photos.id, source, {_PERSON_COLUMNS}"
    tables = f"{_get_people_table(connection)} JOIN photos ON photos.owner = people.id"
    return connection.execute(f"SELECT {columns} FROM {tables} WHERE {condition} ORDER BY photos.id", parameters)


# Rows are decoded leniently, so that people can be listed and removed after another program has edited them.
def _decode_person_id(stored_id: object, is_integer: object) -> PersonId:
    if is_integer:
        with suppress(ValueError):
            if str(number := int(str(stored_id))) == stored_id:
                return number
    return str(stored_id)


def _decode_person(stored_id: object, is_integer: object, name: object, metadata_json: object) -> Person:
    person_id = _decode_person_id(stored_id, is_integer)
    return Person(person_id, str(name) if name else None, str(metadata_json) if metadata_json else None)


def _decode_photo(photo_id: int, source: object, *person_columns: object) -> Photo:
    person_id, name, metadata_json = _decode_person(*person_columns)
    return Photo(photo_id, person_id, name, str(source), metadata_json)
