"""People in transfer: records read from a gallery or from an export directory, and that directory's schema."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ..errors import InputError, translate_os_errors
from ..io import discovery
from .person import (
    Person,
    PersonId,
    encode_metadata,
    escape_surrogates,
    get_sort_key,
    validate_name,
    validate_person_id,
)
from .schema import Landmarks
from .store import Photo, Store
from .token import Token

MANIFEST_NAME = "people.json"
TABLE_NAME = "people.csv"
JOURNAL_NAME = "unfinished-export.json"

_FORMAT = "facewarp people"
_VERSION = 1
_MAX_MANIFEST_BYTES = 2_000_000_000
_MAX_IMAGE_BYTES = 10_000_000


class ManifestPhoto(msgspec.Struct, frozen=True):
    """A photo in the manifest. `path` is relative to the directory, and the two hashes are hexadecimal."""

    path: str = msgspec.field(name="file")
    checksum: str = msgspec.field(name="sha256")
    source: str = msgspec.field(name="source")
    digest: str = msgspec.field(name="digest")
    landmarks: Landmarks = msgspec.field(name="landmarks")

    def __post_init__(self) -> None:
        if Path(self.path).anchor or ".." in Path(self.path).parts or "\0" in self.path:
            raise ValueError(f"file must be a path inside the directory, got {self.path!r}")
        bytes.fromhex(self.digest)

    def read_token(self, directory: Path) -> Token:
        """Read the image. Raise an `InputError` if it is missing, or does not match its checksum."""
        path = directory / self.path
        if not path.is_file():
            raise InputError(f"{path}: the image is missing")
        jpeg = discovery.read_bytes(path, _MAX_IMAGE_BYTES)
        if hashlib.sha256(jpeg).hexdigest() != self.checksum:
            raise InputError(f"{path}: the image has changed since the export; if that is intended, enroll it")
        return Token(jpeg, self.landmarks, bytes.fromhex(self.digest))


class ManifestPerson(msgspec.Struct, kw_only=True):
    """A person in the manifest. The values are normalized, because users may edit them."""

    id: int | str = msgspec.field(name="id")
    name: str | None = msgspec.field(name="name", default=None)
    metadata: dict[str, Any] | None = msgspec.field(name="metadata", default=None)
    photos: list[ManifestPhoto] = msgspec.field(name="photos")

    def __post_init__(self) -> None:
        self.id = validate_person_id(self.id, "id")
        self.name = None if self.name is None else validate_name(self.name)
        encode_metadata(self.metadata)
        if not self.photos:
            raise ValueError("photos must not be empty")


class Manifest(msgspec.Struct, frozen=True):
    """The file ``people.json``."""

    format: str = msgspec.field(name="format")
    version: int = msgspec.field(name="version")
    people: list[ManifestPerson] = msgspec.field(name="people")


class PhotoRecord(NamedTuple):
    """A photo in transfer. Its token is read on demand, so that a large gallery need not fit in memory."""

    source: str
    digest: bytes
    read_token: Callable[[], Token]


class PersonRecord(NamedTuple):
    """A person in transfer."""

    person: Person
    photos: list[PhotoRecord]


def read_store_records(store: Store, person_ids: Iterable[PersonId] | None) -> list[PersonRecord]:
    """Return the records of `person_ids`, or of everyone, from one transaction and sorted by id."""
    photos_by_person: dict[PersonId, list[Photo]] = {}
    digests: dict[int, bytes] = {}
    with store.database.transaction():
        for person_id in [None] if person_ids is None else dict.fromkeys(map(str, person_ids)):
            for photo in store.list_photos(person_id):
                photos_by_person.setdefault(photo.person, []).append(photo)
            digests |= store.get_digests(person_id)
    return [
        PersonRecord(
            Person(person_id, photos[0].name, encode_metadata(photos[0].metadata)),
            [PhotoRecord(photo.source, digests[photo.id], partial(store.get_token, photo.id)) for photo in photos],
        )
        for person_id, photos in sorted(photos_by_person.items(), key=lambda item: get_sort_key(item[0]))
    ]


def read_directory_records(directory: Path) -> tuple[list[PersonRecord], list[InputError]]:
    """Return the records of an export directory, and an error for each image that its manifest does not list."""
    people = read_manifest(directory)
    records = [
        PersonRecord(
            Person(person.id, person.name, encode_metadata(person.metadata)),
            [
                PhotoRecord(
                    escape_surrogates(photo.source), bytes.fromhex(photo.digest), partial(photo.read_token, directory)
                )
                for photo in person.photos
            ],
        )
        for person in people
    ]
    listed_paths = {Path(photo.path) for person in people for photo in person.photos}
    unlisted_paths = (photo.path for photo in discovery.find_photos(directory) if photo.relative not in listed_paths)
    return records, [InputError(f"{path}: {MANIFEST_NAME} doesn't list it; enroll it") for path in unlisted_paths]


def read_manifest(directory: Path) -> list[ManifestPerson]:
    """Return the people in a directory's manifest, or raise an `InputError` that locates the invalid value."""
    path = directory / MANIFEST_NAME
    with translate_os_errors(path):
        content = discovery.read_bytes(path, min(path.stat().st_size, _MAX_MANIFEST_BYTES))
    try:
        document = json.loads(content)  # Unlike msgspec's parser, it accepts lone surrogates in users' metadata.
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON in UTF-8 ({error})") from error
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise InputError(f"{path}: not a facewarp export. To add the photos beside it, enroll them")
    if document.get("version") != _VERSION:
        raise InputError(f"{path}: version must be {_VERSION}, got {document.get('version')!r}: upgrade facewarp")
    try:
        people = msgspec.convert(document, Manifest).people
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{path}: {error}") from error
    ids: set[str] = set()
    for person in people:
        if str(person.id) in ids:
            raise InputError(f"{path}: two people have the id {person.id!r}")
        ids.add(str(person.id))
    return people


def encode_manifest(people: Sequence[ManifestPerson]) -> Iterator[bytes]:
    """Yield the manifest's JSON, with one line for each person."""
    yield f'{{"format": "{_FORMAT}", "version": {_VERSION}, "people": ['.encode()
    for position, person in enumerate(people):
        line = json.dumps(msgspec.to_builtins(person), ensure_ascii=False)
        yield (b",\n" if position else b"\n") + line.encode(errors="backslashreplace")
    yield b"\n]}\n"
