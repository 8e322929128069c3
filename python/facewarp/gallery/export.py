"""Exporting people to a directory or to a new gallery, while other processes keep using the source."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from functools import partial
from pathlib import Path

import msgspec

from .._progress import ProgressCallback
from ..errors import ExistingFileError, FacewarpError, translate_os_errors
from ..io import atomic, tables
from .manifest import (
    JOURNAL_NAME,
    MANIFEST_NAME,
    TABLE_NAME,
    ManifestPerson,
    ManifestPhoto,
    PersonRecord,
    encode_manifest,
    read_manifest,
    read_store_records,
)
from .person import PersonId, make_directory_names
from .schema import Setting, open_database
from .store import NewPhoto, Store, remove_killed_backups

GALLERY_SUFFIX = ".facewarp"

_IMAGE_PATH_PATTERN = re.compile(r"(?!\.)[^/\\:\0]+/[0-9a-f]{16}\.jpg")


class ExportJournal(msgspec.Struct, frozen=True):
    """The images that an unfinished export creates or supersedes, as paths relative to its directory."""

    paths: list[str] = msgspec.field(name="files")


def export_people(
    store: Store, target: Path, person_ids: Sequence[PersonId] | None, overwrite: bool, progress: ProgressCallback
) -> None:
    """Export `person_ids`, or everyone. See `Gallery.export`."""
    source_paths = [store.database.path] if store.database.path else []
    if target.suffix.lower() != GALLERY_SUFFIX:
        writer = _DirectoryWriter(target, source_paths, overwrite, progress)
        store.retry_on_change(lambda: writer.write_export(read_store_records(store, person_ids)))
        return

    def write_gallery() -> None:
        if person_ids is None:
            fill_file = partial(_copy_gallery, store)
        else:
            records = read_store_records(store, person_ids)
            fill_file = partial(_fill_gallery, records, store.get_setting(Setting.EMBEDDER), progress)
        atomic.write_file(target, fill_file, overwrite=overwrite, sources=source_paths)

    remove_killed_backups(target.parent)
    atomic.validate_outputs_are_not_inputs(source_paths, [target])
    atomic.validate_output_path(target, overwrite)
    for journal in f"{target}-journal", f"{target}-wal":
        if os.path.lexists(journal):  # SQLite would apply it to the new file, and corrupt that.
            raise ExistingFileError(
                f"{journal}: a gallery of that name is or was being written; give a new name, or restore a backup to it"
            )
    store.retry_on_change(write_gallery)


def _copy_gallery(store: Store, path: Path) -> None:
    """Read a file through a second connection, so that other threads can keep searching."""
    database = store.database
    with closing(open_database(database.path, read_only=True)) if database.path else nullcontext(database) as source:
        source.copy_to(path)


def _fill_gallery(
    records: Sequence[PersonRecord], embedder: str | None, progress: ProgressCallback, path: Path
) -> None:
    """Store `records` without cached values, which the first search computes."""
    with closing(Store(open_database(path))) as store, store.begin_write():
        store.set_setting(Setting.EMBEDDER, embedder)
        for person, photos in progress(records, "Exporting", len(records)):
            for photo in photos:
                store.add_photo(NewPhoto(person, photo.source, photo.read_token(), {}), {})


class _DirectoryWriter:
    """Writes an export directory, with the rename of the manifest as the commit point.

    Images are written under their final names, so no hidden file ever holds a face. Before that, a journal lists every
    image that is created or superseded. `_reconcile` deletes the journal's images that the current manifest does not
    list. It thereby rolls back an export that stopped before its commit, and finishes one that stopped after it.
    """

    def __init__(self, directory: Path, source_paths: list[Path], overwrite: bool, progress: ProgressCallback) -> None:
        self._directory = directory
        self._source_paths = source_paths
        self._overwrite = overwrite
        self._progress = progress
        self._journal_path = directory / JOURNAL_NAME

    def write_export(self, records: Sequence[PersonRecord]) -> None:
        directory = self._directory
        outputs = [directory / name for name in (MANIFEST_NAME, TABLE_NAME, JOURNAL_NAME)]
        atomic.validate_outputs_are_not_inputs(self._source_paths, outputs)
        if directory.exists() and not directory.is_dir():
            raise ExistingFileError(f"{directory}: a file is there. Give a directory, or a name that ends in .facewarp")
        with translate_os_errors(directory):
            directory.mkdir(0o700, parents=True, exist_ok=True)  # Its subdirectories' names reveal who is enrolled.
        atomic.remove_temporary_files(directory)
        self._reconcile()
        people = list(_describe_people(records))
        try:
            with atomic.WriteBatch() as batch:
                write_file = partial(batch.write, overwrite=self._overwrite, sources=self._source_paths)
                write_file(directory / MANIFEST_NAME, encode_manifest(people))
                rows = ([person.id, person.name, photo.path] for person in people for photo in person.photos)
                write_file(directory / TABLE_NAME, tables.encode_csv(["id", "name", "file"], rows))
                self._write_journal(people)
                for record, person in zip(self._progress(records, "Exporting", len(records)), people, strict=True):
                    for photo_record, photo in zip(record.photos, person.photos, strict=True):
                        self._write_image(directory / photo.path, photo_record.read_token().jpeg)
                    atomic.sync_directory((directory / person.photos[0].path).parent)
                atomic.sync_directory(directory)
        finally:
            self._reconcile()

    def _write_journal(self, people: Sequence[ManifestPerson]) -> None:
        paths = [photo.path for person in people for photo in person.photos]
        paths = [path for path in paths if not os.path.lexists(self._directory / path)]
        for photo in self._read_listed_photos() if self._overwrite else ():
            with suppress(FacewarpError):  # An image that somebody has changed is theirs, and stays.
                if os.path.lexists(self._directory / photo.path):
                    photo.read_token(self._directory)
                paths.append(photo.path)
        atomic.write_file(self._journal_path, msgspec.json.encode(ExportJournal(paths)), sources=self._source_paths)

    def _write_image(self, path: Path, jpeg: bytes) -> None:
        with translate_os_errors(path):
            if os.path.lexists(path):
                if path.is_file() and path.stat().st_size == len(jpeg) and path.read_bytes() == jpeg:
                    return
                if not self._overwrite and (path.is_symlink() or path.stat().st_size):
                    raise ExistingFileError(f"{path}: another file is there; to replace it, pass `overwrite=True`")
                path.unlink()
            path.parent.mkdir(exist_ok=True)
            mode = atomic.compute_permitted_mode(path, self._source_paths)
            with open(path, "xb", opener=partial(os.open, mode=mode)) as file:
                file.write(jpeg)
                file.flush()
                os.fsync(file.fileno())

    def _reconcile(self) -> None:
        if not self._journal_path.is_file():
            return
        try:
            with translate_os_errors(self._journal_path):
                journal = msgspec.json.decode(self._journal_path.read_bytes(), type=ExportJournal)
        except msgspec.DecodeError as error:
            raise ExistingFileError(f"{self._journal_path}: facewarp did not write this file; move it") from error
        # Files are compared by identity, because Ada/ and ada/ are one directory on some file systems.
        listed_files = {atomic.get_file_identity(self._directory / photo.path) for photo in self._read_listed_photos()}
        for relative_path in filter(_IMAGE_PATH_PATTERN.fullmatch, journal.paths):
            path = self._directory / relative_path
            if path.is_file() and atomic.get_file_identity(path) not in listed_files:
                with translate_os_errors(path):
                    path.unlink()
            with suppress(OSError):  # It fails unless the directory is empty.
                path.parent.rmdir()
        with translate_os_errors(self._journal_path):
            self._journal_path.unlink()

    def _read_listed_photos(self) -> list[ManifestPhoto]:
        try:
            return [photo for person in read_manifest(self._directory) for photo in person.photos]
        except FacewarpError:
            if self._overwrite or not os.path.lexists(self._directory / MANIFEST_NAME):
                return []
            raise


def _describe_people(records: Sequence[PersonRecord]) -> Iterator[ManifestPerson]:
    """Name each image by its checksum, so that none ever replaces another."""
    reserved_names = MANIFEST_NAME, TABLE_NAME, JOURNAL_NAME
    directory_names = make_directory_names((str(record.person.id) for record in records), reserved_names)
    for person, photo_records in records:
        photos = []
        for photo_record in photo_records:
            token = photo_record.read_token()
            checksum = hashlib.sha256(token.jpeg).hexdigest()
            path = f"{directory_names[str(person.id)]}/{checksum[:16]}.jpg"
            photos.append(ManifestPhoto(path, checksum, photo_record.source, token.digest.hex(), token.landmarks))
        yield ManifestPerson(id=person.id, name=person.name, metadata=person.metadata, photos=photos)
