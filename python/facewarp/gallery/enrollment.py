"""Enrollment: extracting a photo's token, checking its id and its face, and storing it."""

import dataclasses
import functools
import itertools
import operator
import os
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import parallel
from .._progress import ProgressCallback
from .._typing import Float32Array
from .._validation import resolve_n_jobs
from ..errors import EmbedderError, EnrolmentError, FacewarpError, GalleryError, InputTypeError, LimitError
from ..io.images import ImageLike, get_photo_path
from ..localization import Face
from ..recognition.features import RowIndices
from ..recognition.recognizer import Recognizer
from ..recognition.scoring import compute_score_threshold
from ..recognition.template import Template
from .detection import FaceSelector
from .index import Index, StoredPhotos, serialize_template
from .person import (
    Metadata,
    Person,
    PersonId,
    encode_metadata,
    escape_surrogates,
    is_same_person,
    validate_name,
    validate_person_id,
)
from .store import NewPhoto, Photo, Store
from .token import Token

DUPLICATE_IDENTITY_SCORE = 3.7
"""The score against another person from which a photo is reported: a false alarm for at most 1 photo in 5,000."""
MIN_MATED_SCORE = -1
"""A photo is reported if its one-to-one score against each of its person's other photos is lower."""
COMMIT_BATCH_SIZE = 16
"""Photos per transaction. Syncing to the disk takes longer than writing."""


@dataclass(frozen=True)
class Entry:
    """A photo for `Gallery.add_all`.

    Attributes
    ----------
    person, photo, face, name, source, metadata
        As for `Gallery.add`.
    scope : str, optional
        The file, directory or roster within which `person` is unique. If the id is enrolled already, the photo is
        added only if the names agree, or if that scope also holds one of the person's enrolled photos.
    must_match : bool
        Whether `person` is inferred, so that the face must match theirs if they are enrolled already.
    """

    person: PersonId
    photo: ImageLike
    face: Face | None = None
    name: str | None = None
    source: str | None = None
    metadata: Metadata | None = field(default=None, kw_only=True, hash=False)
    scope: str | None = field(default=None, kw_only=True)
    must_match: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class Enrolment:
    """The result of enrolling one photo.

    Attributes
    ----------
    photo : Photo
    is_new : bool
        False if the person had this photo already.
    face : Face
        The detection that was enrolled.
    doubt : str or None
        A consistency warning: the face matches another enrolled person, or is clearly unlike this person's photos.
    """

    photo: Photo
    is_new: bool
    face: Face
    doubt: str | None = None


class _PreparedEntry(NamedTuple):
    entry: Entry
    new_photo: NewPhoto
    template: Template
    face: Face


class _UnconfirmedIdError(EnrolmentError):
    """An id that is enrolled, and may denote another person."""


@dataclass(kw_only=True)
class Enroller:
    """One batch of enrollments. The options are those of `Gallery.add_all`."""

    store: Store
    index: Index
    selector: FaceSelector
    strict: bool
    skip_doubtful: bool
    same_people: bool
    progress: ProgressCallback
    n_jobs: int | None
    _results: list[Enrolment | FacewarpError] = field(default_factory=list, init=False)
    _deferred_entries: dict[int, Entry] = field(default_factory=dict, init=False)
    _confirmed_ids: set[tuple[str | None, PersonId]] = field(default_factory=set, init=False)
    """(scope, id) for each person who has an enrolled photo from that scope."""

    def enroll_all(self, entries: Iterable[Entry]) -> list[Enrolment | FacewarpError]:
        """Return each entry's result or error. An error of the gallery or of its embedder ends the batch."""
        recognizer = self.index.recognizer
        prepare_entry = functools.partial(_prepare_entry, recognizer, self.selector, self.strict)
        if self.strict:
            self.index.refresh()  # Rebuilds a stale cache now, outside the transactions.
        photos = [getattr(entry, "photo", None) for entry in entries] if isinstance(entries, list) else ()
        process_count = recognizer.choose_process_count(photos)
        entry_count = operator.length_hint(entries)
        prepared = parallel.map_items(prepare_entry, entries, n_jobs=self.n_jobs, processes=process_count)
        try:
            tracked = self.progress(prepared, "Enrolling", entry_count)
            for batch in itertools.batched(tracked, COMMIT_BATCH_SIZE, strict=False):
                self._commit_batch(batch)
            # Deferred entries come last, because a later photo may confirm their id. They are prepared again, so that
            # they need not stay in memory.
            if deferred := self._deferred_entries:
                prepared = parallel.map_items(prepare_entry, deferred.values(), n_jobs=self.n_jobs)
                for position, item in zip(deferred, self.progress(prepared, "Checking", len(deferred)), strict=True):
                    with self.index.begin_insert():
                        result = self._try_add(item, is_final_attempt=True)
                    self._results[position] = result
        except GalleryError as error:
            if saved_count := sum(isinstance(result, Enrolment) for result in self._results):
                raise GalleryError(f"{error}. Photos enrolled before that: {saved_count}") from error
            raise
        return self._results

    def _commit_batch(self, batch: Sequence[_PreparedEntry | FacewarpError]) -> None:
        with self.index.begin_insert():
            results = [self._try_add(item, is_final_attempt=False) for item in batch]
        for item, result in zip(batch, results, strict=True):
            if isinstance(item, _PreparedEntry) and isinstance(result, _UnconfirmedIdError):
                self._deferred_entries[len(self._results)] = item.entry
            self._results.append(result)

    def _try_add(self, item: _PreparedEntry | FacewarpError, *, is_final_attempt: bool) -> Enrolment | FacewarpError:
        if isinstance(item, EmbedderError):
            raise item
        if isinstance(item, FacewarpError):
            return item
        try:
            return self._add(item, is_final_attempt)
        except (EnrolmentError, LimitError) as error:
            if isinstance(error, _UnconfirmedIdError) and not is_final_attempt:
                return _UnconfirmedIdError()
            error_type = LimitError if isinstance(error, LimitError) else EnrolmentError
            return error_type(f"{get_photo_path(item.entry.photo) or item.new_photo.source}: {error}")

    def _add(self, item: _PreparedEntry, is_final_attempt: bool) -> Enrolment:
        """Check the id and then the face, because a reused id is the more useful diagnosis, and store the photo."""
        entry, new_photo, template, face = item
        person = new_photo.person
        enrolled = self.store.find_person(person.id)
        is_duplicate = enrolled is not None and self.store.find_duplicate(new_photo.token, person.id) is not None
        is_confirmed = enrolled is None or is_same_person(
            enrolled,
            person,
            is_asserted=self.same_people or not entry.scope,
            shares_photo=is_duplicate or (entry.scope, person.id) in self._confirmed_ids,
        )
        if self.strict and not is_duplicate and (duplicate := self.store.find_duplicate(new_photo.token)):
            raise EnrolmentError(f"this photo is enrolled already, as {duplicate.person}")
        if not is_confirmed:
            raise _make_unconfirmed_error(
                person.id, "from another file, directory or roster, where that id may have meant somebody else"
            )
        check = _ConsistencyCheck(template, person.id, self.index, resolve_n_jobs(self.n_jobs))
        needs_face_match = enrolled is not None and entry.must_match and not (is_duplicate or self.same_people)
        if needs_face_match and not (is_final_attempt and check.is_accepted()):
            raise _make_unconfirmed_error(
                person.id, "and this face is not shown to be theirs (if its directory is a group, pass `by='file'`)"
            )
        warning = check.find_warning() if self.strict and (not is_duplicate or new_photo.replaces_eyes) else None
        if warning and self.skip_doubtful:
            raise EnrolmentError(f"{warning}. If the name is right, pass `skip_doubtful=False`")
        photo, is_new = self.store.add_photo(new_photo, self.index.versions)
        self._confirmed_ids.add((entry.scope, photo.person))
        return Enrolment(photo, is_new, face, warning)


class _ConsistencyCheck:
    """Compares a new face with the enrolled photos. The search runs on first use."""

    def __init__(self, template: Template, person_id: PersonId, index: Index, thread_count: int) -> None:
        self._template = template
        self._person_id = person_id
        self._index = index
        self._recognizer = index.recognizer
        self._thread_count = thread_count

    def is_accepted(self) -> bool:
        """Return whether the face verifies against its person's photos."""
        _, similarities, labels, is_mated = self._comparison
        if not is_mated.any():
            return False
        ranking = self._recognizer.rank_people(similarities[is_mated], labels[is_mated])
        return bool(ranking.scores[0] >= compute_score_threshold())

    def find_warning(self) -> str | None:
        """Return a warning if the face matches another person, or is clearly unlike its own person."""
        photos, similarities, labels, is_mated = self._comparison
        if not len(labels):
            return None
        ranking = self._recognizer.rank_people(similarities, labels)
        if not is_mated[ranking.rows[0]] and ranking.scores[0] >= DUPLICATE_IDENTITY_SCORE:
            (other,) = photos.get_rows(ranking.rows[:1].tolist())
            return f"this face seems to be enrolled already, as {other.person} ({other.source})"
        if is_mated.any() and self._recognizer.score_pairs(similarities[is_mated]).max() < MIN_MATED_SCORE:
            return f"this face is unlike the other photos of {self._person_id}"
        return None

    @functools.cached_property
    def _comparison(self) -> tuple[StoredPhotos, Float32Array, RowIndices, NDArray[np.bool_]]:
        photos, references = self._index.refresh()
        labels = references.people
        row = photos.find_row(self._person_id)
        similarities = np.zeros(0, np.float32)
        if len(labels):
            similarities = self._recognizer.compare_frames([self._template], references, self._thread_count)
        return photos, similarities, labels, labels == (-1 if row is None else labels[row])


def _make_unconfirmed_error(person_id: PersonId, cause: str) -> _UnconfirmedIdError:
    return _UnconfirmedIdError(
        f"{person_id} is enrolled already, {cause}. "
        "Give this person another name or id or, if they are one person, pass `same_people=True`"
    )


def extract_reference(recognizer: Recognizer, token: Token, face: Face) -> Template:
    """Return the template to enroll for `token`, whose source is `face`.

    The features come from the token, so that a rebuilt cache equals the first one. The `quality_failure` also depends
    on the size and the yaw in the source photo.
    """
    aligned_face = token.align()
    as_captured = dataclasses.replace(aligned_face, size=face.size, yaw=max(face.yaw, aligned_face.yaw, key=abs))
    template = recognizer.create_template(aligned_face, is_reference=True)
    return dataclasses.replace(template, quality_failure=as_captured.find_quality_failure())


def _prepare_entry(recognizer: Recognizer, selector: FaceSelector, strict: bool, entry: Entry) -> _PreparedEntry:
    if not isinstance(entry, Entry):
        raise InputTypeError(f"entries must hold facewarp.Entry objects, got {reprlib.repr(entry)}")
    for parameter, value in ("scope", entry.scope), ("source", entry.source):
        if not isinstance(value, str | int | os.PathLike | None):
            raise InputTypeError(f"{parameter} must be a string or None, got {reprlib.repr(value)}")
    person = Person(
        id=validate_person_id(entry.person),
        name=None if entry.name is None else validate_name(entry.name),
        metadata_json=encode_metadata(entry.metadata),
    )
    image, faces = selector.load_subject_faces(entry.photo, entry.face)
    path = get_photo_path(entry.photo)
    if strict and len(faces) > 1:
        raise EnrolmentError(
            f"{path or 'the photo'}: it shows {len(faces)} faces of similar size; choose one, or crop it"
        )
    face = faces[0]
    token = Token.from_face(image, face)
    template = extract_reference(recognizer, token, face)
    if strict and template.quality_failure:
        raise EnrolmentError(f"{path or 'the photo'}: {template.quality_failure} to enroll")
    source = escape_surrogates(str(entry.source or Path(path).name or "an unnamed photo"))
    new_photo = NewPhoto(person, source, token, serialize_template(template), replaces_eyes=entry.face is not None)
    return _PreparedEntry(entry, new_photo, template, face)
