"""Importing people from another gallery, an export directory or a directory of photos."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from .. import parallel
from .._progress import ProgressCallback
from ..errors import EmbedderError, EnrolmentError, FacewarpError, InputError, MissingFileError, NotEnrolledError
from ..recognition.recognizer import Recognizer
from . import enrollment
from .detection import FaceSelector
from .entries import list_file_entries
from .index import Index, compute_cache_values
from .manifest import JOURNAL_NAME, MANIFEST_NAME, PersonRecord, read_directory_records, read_store_records
from .person import PersonId, find_conflicting_key, is_same_person
from .schema import open_database
from .store import NewPhoto, Photo, Store


@dataclass(frozen=True)
class Imported:
    """The outcome of each photo of an import.

    Attributes
    ----------
    added : list of Photo
    known : list of Photo
        Photos that their people had already.
    errors : list of FacewarpError
        One for each photo that was not imported.
    """

    added: list[Photo] = field(default_factory=list)
    known: list[Photo] = field(default_factory=list)
    errors: list[FacewarpError] = field(default_factory=list)


@dataclass(kw_only=True)
class Importer:
    """One import. The options are those of `Gallery.import_from`."""

    store: Store
    index: Index
    selector: FaceSelector
    same_people: bool
    progress: ProgressCallback
    n_jobs: int | None
    _result: Imported = field(default_factory=Imported, init=False)
    _confirmed_ids: set[PersonId] = field(default_factory=set, init=False)

    def import_people(self, source: Path, person_ids: Sequence[PersonId] | None) -> Imported:
        """Import `person_ids`, or everyone, from `source`."""
        if not os.path.lexists(source):
            raise MissingFileError(f"{source}: no such gallery or directory")
        if not source.is_dir():
            with closing(Store(open_database(source, read_only=True))) as source_store:
                self._add_records(read_store_records(source_store, person_ids))
        elif os.path.lexists(source / MANIFEST_NAME):
            records, unlisted_errors = read_directory_records(source)
            self._add_records(records if person_ids is None else _select_records(records, person_ids, source))
            self._result.errors.extend(unlisted_errors if person_ids is None else ())
        elif os.path.lexists(source / JOURNAL_NAME):
            raise InputError(f"{source}: the export to this directory did not finish; run it again")
        elif person_ids is None:
            self._enroll_directory(source)
        else:
            raise InputError(f"{source}: people can be selected only from a gallery or an export directory")
        return self._result

    def _enroll_directory(self, directory: Path) -> None:
        entries = [
            dataclasses.replace(entry, person=enrolled.id)  # The directory "7" also denotes the integer id 7.
            if (enrolled := self.store.find_person(entry.person))
            else entry
            for entry in list_file_entries([directory]).entries
        ]
        enroller = enrollment.Enroller(
            store=self.store,
            index=self.index,
            selector=self.selector,
            strict=True,
            skip_doubtful=True,
            same_people=self.same_people,
            progress=self.progress,
            n_jobs=self.n_jobs,
        )
        for result in enroller.enroll_all(entries):
            if isinstance(result, FacewarpError):
                self._result.errors.append(result)
            else:
                self._record_photo(result.photo, result.is_new)

    def _add_records(self, records: Sequence[PersonRecord]) -> None:
        """Each batch is committed when it is ready, so a rerun finishes an interrupted import."""
        owners = [record for record in records for _ in record.photos]
        add_cache_values = partial(_add_cache_values, self.index.recognizer)
        new_photos = parallel.map_items(add_cache_values, _read_new_photos(records), n_jobs=self.n_jobs)
        pairs = zip(owners, self.progress(new_photos, "Importing", len(owners)), strict=True)
        for batch in itertools.batched(pairs, enrollment.COMMIT_BATCH_SIZE, strict=False):
            with self.index.begin_insert():
                for record, new_photo in batch:
                    self._try_add(record, new_photo)

    def _try_add(self, record: PersonRecord, new_photo: NewPhoto | FacewarpError) -> None:
        if isinstance(new_photo, EmbedderError):
            raise new_photo
        if isinstance(new_photo, FacewarpError):
            self._result.errors.append(new_photo)
            return
        try:
            self._confirm_person(record)
        except EnrolmentError as error:
            self._result.errors.append(EnrolmentError(f"{new_photo.source}: {error}"))
        else:
            self._record_photo(*self.store.add_photo(new_photo, self.index.versions))
            self._confirmed_ids.add(record.person.id)

    def _confirm_person(self, record: PersonRecord) -> None:
        person = record.person
        if not (enrolled := self.store.find_person(person.id)):
            return
        shares_photo = person.id in self._confirmed_ids or not set(
            self.store.get_digests(person.id).values()
        ).isdisjoint(photo.digest for photo in record.photos)
        if not is_same_person(enrolled, person, is_asserted=self.same_people, shares_photo=shares_photo):
            raise EnrolmentError(
                f"{person.id} is enrolled already, and may be somebody else. "
                "Rename one of the two or, if they are one person, pass `same_people=True`"
            )
        if (key := find_conflicting_key(person.metadata, enrolled.metadata)) is not None:
            raise EnrolmentError(f"the metadata of {person.id} has another value for {key!r} here; change one first")

    def _record_photo(self, photo: Photo, is_new: bool) -> None:
        (self._result.added if is_new else self._result.known).append(photo)


def _select_records(
    records: Sequence[PersonRecord], person_ids: Iterable[PersonId], directory: Path
) -> list[PersonRecord]:
    selected_ids = set(map(str, person_ids))
    if missing_ids := selected_ids - {str(record.person.id) for record in records}:
        raise NotEnrolledError(f"{min(missing_ids)} is not in {directory}")
    return [record for record in records if str(record.person.id) in selected_ids]


def _read_new_photos(records: Iterable[PersonRecord]) -> Iterator[NewPhoto | FacewarpError]:
    for person, photos in records:
        for photo in photos:
            try:
                token = photo.read_token()
            except FacewarpError as error:
                yield error
            else:
                yield NewPhoto(person, photo.source, token, {})


def _add_cache_values(recognizer: Recognizer, new_photo: NewPhoto | FacewarpError) -> NewPhoto:
    """Recompute the values, because the source's cache may come from other models, or be wrong."""
    if isinstance(new_photo, FacewarpError):
        raise new_photo
    try:
        return new_photo._replace(cache_values=compute_cache_values(recognizer, new_photo.token))
    except EmbedderError:
        raise
    except InputError as error:
        raise InputError(f"{new_photo.source}: this photo of {new_photo.person.id} can't be used ({error})") from error
