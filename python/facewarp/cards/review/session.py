"""What a reviewer can see and change in a cards directory. Each change is committed before its method returns."""

import contextlib
import copy
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..._typing import ImageArray
from ..._validation import validate_path
from ...errors import FacewarpError, FileError, InputError, NotEnrolledError
from ...gallery import Gallery
from ...io.atomic import compute_digest
from ...io.discovery import PathLike
from ...io.images import read_image
from ..batch.assessment import MAX_LISTED_IDS, Assessment, make_decision, store_decisions
from ..batch.directory import CardsDirectory
from ..batch.edits import apply_report_edits
from ..batch.job import CardRenderer, FileVersion, read_file_version, run_job
from ..batch.owners import OwnerMatcher
from ..batch.reports import list_reported_records
from ..batch.state import Adjustments, DirectoryInfo, EyePositions, Person, RenderOptions, UploadRecord
from ..batch.store import StateStore, open_store
from ..faults import REFUSAL_FAULTS, STATUSES, Fault, Status
from ..framing import Framing

_REPORT_DELAY_SECONDS = 5  # a large directory's reports take too long to write after every change
_MIN_FRAMING_HEIGHT = 8
_MAX_FRAMING_SCALE = 8  # relative to the image's longer side
_MAX_NOTE_LENGTH = 500


class ReviewItem(NamedTuple):
    """An upload, as a reviewer sees it."""

    record: UploadRecord
    assessment: Assessment
    owners: list[Person]
    output_names: dict[str, str]
    """The kind of each of its files, by name."""

    @property
    def version(self) -> str:
        """A digest of what a decision is based on. A change must quote it, so it applies only to what was seen."""
        identity_faults = list(map(str, self.assessment.identity_faults))
        basis = self.record.upload.digest, self.record.render.card_digest, self.owners, identity_faults
        return compute_digest(ascii(basis).encode())


class Comparison(NamedTuple):
    """A photo to show beside an upload that has an identity fault."""

    person: Person
    image_digest: str | None
    """The key of that person's upload among the state database's images. None stands for their photo in the gallery."""


class ReviewSession:
    """A review of a cards directory. Its database is locked only during each call, so a run may update it meanwhile.

    Parameters
    ----------
    directory : path
        The cards directory. It is repaired, and the edits in its reports are applied.
    encoding : str, optional
        The encoding of an edited CSV report that is not Unicode.

    Raises
    ------
    FileError
        If `directory` is not a cards directory, or is in use.
    """

    def __init__(self, directory: PathLike, encoding: str | None = None) -> None:
        self.directory = validate_path("directory", directory).absolute()
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None
        self._previous: CardsDirectory | None = None
        self._are_reports_stale = True  # an earlier command may have been killed before it wrote them
        with self._open() as cards_directory:
            store = cards_directory.store
            previous_eyes = {record.id: record.adjustments.eyes for record in store.state.records.values()}
            apply_report_edits(store, encoding)
            for record in store.state.records.values():
                if record.adjustments.eyes != previous_eyes[record.id]:
                    with contextlib.suppress(InputError, FileError):  # the next run reports it
                        _render_card(store, record)
            if store.has_uncommitted_changes:
                self._publish(cards_directory)

    def list_items(self) -> tuple[list[ReviewItem], tuple[Person, ...] | None]:
        """Return the uploads of the reports, most severe first, and the roster or None."""
        with self._open() as directory:
            state = directory.store.state
            return _create_items(directory, list_reported_records(state, directory.assessments)), state.info.roster

    def get_item(self, record_id: int) -> ReviewItem:
        """Return one upload, or raise `NotEnrolledError`."""
        with self._open() as directory:
            return _get_items(directory, {record_id: None})[0]

    def read_stored_image(self, digest: str) -> bytes | None:
        """Return the card or preview that has `digest` as a JPEG file, or None."""
        with self._open() as directory:
            return directory.store.read_image(digest)

    def read_upload(self, record_id: int) -> ImageArray:
        """Decode an upload. Raises `InputError` if it is no longer the file that its card was made from."""
        with self._open() as directory:
            path, _ = _find_unchanged_upload(directory.store, _get_items(directory, {record_id: None})[0].record)
        return read_image(path)

    def read_gallery_photo(self, person_id: str) -> ImageArray:
        """Return the token image of a person's newest photo in the last run's gallery, or raise `NotEnrolledError`."""
        with self._open() as directory:
            info = directory.store.state.info
        with _open_gallery(info) as gallery:
            return gallery.token(gallery.photos(person_id)[-1])

    def list_comparisons(self, record_id: int) -> list[Comparison]:
        """Return the photos that an upload's identity faults refer to: its own id's, and those of the other ids."""
        with self._open() as directory:
            state = directory.store.state
            record, assessment, _, _ = _get_items(directory, {record_id: None})[0]
        if not assessment.identity_faults:
            return []
        roster = state.index_roster()
        face_ids = record.identity.duplicate_face_ids[:MAX_LISTED_IDS] if record.identity else ()
        with _open_gallery(state.info) as gallery:
            enrolled_ids = [person_id for person_id in (record.owner_id, *face_ids) if person_id in gallery]
        duplicates = [
            other
            for other in state.records.values()
            if (other.upload.digest == record.upload.digest or other.owner_id in face_ids)
            and other.owner_id not in ("", record.owner_id)
            and other.render.card_digest
        ]
        return [
            *(Comparison(roster.get(person_id, Person(person_id)), None) for person_id in enrolled_ids),
            *(Comparison(roster[other.owner_id], other.render.card_digest) for other in duplicates[:MAX_LISTED_IDS]),
        ]

    def suggest_owners(self, record_id: int) -> list[str]:
        """Return the ids that the roster gives an upload to, or else those that its path mentions."""
        with self._open() as directory:
            record = _get_items(directory, {record_id: None})[0].record
            matcher = OwnerMatcher(directory.store.state.info.roster or ())
        match = matcher.match_path(PurePosixPath(record.upload.relative_path))
        return sorted(record.ownership.person_ids or match.candidate_ids)[:MAX_LISTED_IDS]

    def decide(
        self, versions: Mapping[int, str], status: Status | None, faults: Sequence[str] = (), note: str = ""
    ) -> list[ReviewItem]:
        """Store one status for one or more uploads: for all of them, or for none if this raises.

        Parameters
        ----------
        versions : mapping of int to str
            The `ReviewItem.version` that the reviewer saw, by record id.
        status : {"ok", "review", "reject"} or None
            None leaves the status to the checks.
        faults : sequence of str
            The reasons for a refusal, from `REFUSAL_FAULTS`. The follow-up list gives these and no others.
        note : str
            A message for the sender of a refused photo. It replaces the standard advice.

        Returns
        -------
        list of ReviewItem
            Every upload whose status or files have changed, and those in `versions`.

        Raises
        ------
        InputError
            If an upload has changed or cannot be approved. One with an identity fault must be approved by itself.
        """
        if status not in (*STATUSES, None):
            raise InputError(f"status must be ok, review, reject or None, got {status!r}")
        if unknown := [fault for fault in faults if fault not in REFUSAL_FAULTS]:
            raise InputError(f"faults must be among {', '.join(REFUSAL_FAULTS)}, got {unknown[0]!r}")
        if len(note) > _MAX_NOTE_LENGTH:
            raise InputError(f"note must have at most {_MAX_NOTE_LENGTH} characters, got {len(note)}")
        note = " ".join(note.split())
        with self._open() as directory:
            state = directory.store.state
            roster = state.index_roster()
            decisions = []
            for record, assessment, _, _ in _get_items(directory, versions):
                name = record.upload.relative_path
                if status == "ok" and assessment.blocking_reason:
                    raise InputError(f"{name} cannot be approved, as {assessment.blocking_reason}")
                if status == "ok" and assessment.identity_faults and len(versions) > 1:
                    raise InputError(f"{name} has an identity warning, so it must be approved by itself")
                decision = make_decision(record, status, roster, assessment.identity_faults) if status else None
                if decision and status == "reject":
                    decision = copy.replace(decision, refusal_faults=tuple(map(Fault, faults)), refusal_note=note)
                decisions.append((record, decision))
            store_decisions(state, decisions)
            return self._publish(directory, *versions)

    def assign_owner(self, record_id: int, version: str, person_id: str | None) -> list[ReviewItem]:
        """Give an upload without a single owner to `person_id`, until its file changes. None undoes an assignment.

        The other parameters, the result and the errors are as for `decide`.
        """
        with self._open() as directory:
            record = _get_items(directory, {record_id: version})[0].record
            roster = directory.store.state.index_roster()
            if person_id is not None and person_id not in roster:
                raise InputError(f"person_id must be on the roster, got {person_id!r}")
            if record.owner_id not in ("", record.ownership.assigned_id):
                raise InputError(f"this photo belongs to {record.owner_id} by its name or by the roster; change those")
            record.ownership = copy.replace(record.ownership, assigned_id=person_id or "", last_person_ids=())
            record.set_owners((person_id,) if person_id else (), roster)
            return self._publish(directory, record_id)

    def set_eyes(self, record_id: int, version: str, eyes: EyePositions | None) -> list[ReviewItem]:
        """Render an upload's card with `eyes`, or with the detected eyes for None, and an automatic framing.

        The other parameters, the result and the errors are as for `decide`.
        """
        with self._open() as directory:
            record = _get_items(directory, {record_id: version})[0].record
            record.adjustments = Adjustments(record.adjustments.typed_eyes if eyes else None, eyes)
            record.edit_count += 1
            _render_card(directory.store, record)
            return self._publish(directory, record_id)

    def set_framing(self, record_id: int, version: str, framing: Framing) -> list[ReviewItem]:
        """Render an upload's card with `framing`. The rest is as for `set_eyes`."""
        with self._open() as directory:
            record = _get_items(directory, {record_id: version})[0].record
            limit = _MAX_FRAMING_SCALE * max(record.render.image_size_wh or [0])
            if not (_MIN_FRAMING_HEIGHT <= framing.height <= limit and all(abs(x) <= limit + 360 for x in framing)):
                raise InputError(f"framing is too small, too large or too far from the photo, got {tuple(framing)}")
            proportions = _get_options(directory.store).proportions
            record.adjustments = copy.replace(record.adjustments, framing=framing, framing_proportions=proportions)
            _render_card(directory.store, record)
            return self._publish(directory, record_id)

    def flush(self) -> None:
        """Reconcile the directory with its state, and bring the reports up to date."""
        with self._lock:
            if self._timer:
                self._timer.cancel()
            if self._are_reports_stale:
                with self._open(force_repair=True) as directory:
                    directory.publish_reports()
                self._are_reports_stale = False

    @contextlib.contextmanager
    def _open(self, force_repair: bool = False) -> Iterator[CardsDirectory]:
        """Lock the directory, and repair it if another process, or a change that failed, has written to it."""
        with (
            self._lock,
            open_store(self.directory, previous=self._previous.store if self._previous else None) as store,
        ):
            directory = CardsDirectory(store)
            if self._previous and store.is_unchanged and not force_repair:
                directory.assessments = self._previous.assessments
            else:
                directory.repair()
                if store.state.info.has_incomplete_run:
                    raise InputError(f"{self.directory}: the last run did not finish; run it again first")
            yield directory
            self._previous = directory

    def _publish(self, directory: CardsDirectory, *record_ids: int) -> list[ReviewItem]:
        self._are_reports_stale = True
        previous_assessments = directory.assessments
        directory.publish_cards()
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(_REPORT_DELAY_SECONDS, self._try_flush)
        self._timer.daemon = True
        self._timer.start()
        changed_ids = [
            key for key, assessment in directory.assessments.items() if assessment != previous_assessments[key]
        ]
        return _get_items(directory, dict.fromkeys([*record_ids, *changed_ids]))

    def _try_flush(self) -> None:
        with contextlib.suppress(FacewarpError):  # the reports stay stale, so the final flush retries and raises
            self.flush()


def _create_items(directory: CardsDirectory, records: Sequence[UploadRecord]) -> list[ReviewItem]:
    state = directory.store.state
    roster = state.index_roster()
    output_names: dict[int | None, dict[str, str]] = {record.id: {} for record in records}
    for name, output in state.outputs.items():
        if output.record_id in output_names:
            output_names[output.record_id][name] = output.kind
    return [
        ReviewItem(
            record,
            directory.assessments[record.id],
            [roster[person_id] for person_id in record.ownership.person_ids[:MAX_LISTED_IDS]],
            output_names[record.id],
        )
        for record in records
    ]


def _get_items(directory: CardsDirectory, versions: Mapping[int, str | None]) -> list[ReviewItem]:
    """Return the uploads with the given record ids, each of which must have its given version unless that is None."""
    records = directory.store.state.records
    if not versions.keys() <= records.keys():
        raise NotEnrolledError("this photo is no longer in the directory; reload the page")
    items = _create_items(directory, [records[record_id] for record_id in versions])
    for item in items:
        if versions[item.record.id] not in (None, item.version):
            raise InputError(f"{item.record.upload.relative_path} has changed since it was shown; reload the page")
    return items


def _open_gallery(info: DirectoryInfo) -> Gallery:
    """Open the last run's gallery without preparing it for searches. If it is gone, the result is an empty one."""
    path = info.gallery_path if info.gallery_path and Path(info.gallery_path).exists() else None
    return Gallery(path, embedder=False, remember=False, create=False, preload=False)


def _get_options(store: StateStore) -> RenderOptions:
    if not (options := store.state.info.options):
        raise InputError(f"facewarp 0.1 made {store.directory}: make its cards again once, to adjust them")
    return options


def _find_unchanged_upload(store: StateStore, record: UploadRecord) -> tuple[Path, FileVersion]:
    path = store.get_upload_path(record)
    if (version := read_file_version(path)).digest != record.upload.digest:
        raise InputError("the photo has changed since its card was made: make the cards again")
    return path, version


def _render_card(store: StateStore, record: UploadRecord) -> None:
    renderer = CardRenderer(_get_options(store))
    result = run_job(renderer, renderer.create_job(*_find_unchanged_upload(store, record), record.adjustments))
    if result.failure:
        raise InputError(result.failure.detail)
    record.render = result.store_images(store)
    record.failure = None
