"""Erasing people from a cards directory."""

import copy
import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..._validation import validate_path
from ...errors import InputTypeError, NotEnrolledError
from ...io.discovery import PathLike
from .assessment import ERASED_PERSON, is_same_holder
from .directory import open_directory
from .owners import OwnerMatcher
from .state import DirectoryState, PendingErasure, Person, UploadRecord
from .store import StateStore


class Erasure(NamedTuple):
    """The result of `erase`."""

    photos: list[Path]
    """The people's uploads that still exist. They are inputs, so they are never deleted."""
    left: list[Path]
    """Files that may still show the people, because the user has modified them or a program holds them open."""


def erase(folder: PathLike, person: str, *others: str, encoding: str | None = None) -> Erasure:
    """Erase people's cards, sheets, previews, plots and report rows from a cards directory.

    The uploads that belong to nobody but are named after one of the people, or are copies of their files, are erased
    too. If this function is interrupted, the next command on the directory completes the erasure.

    Parameters
    ----------
    folder : path
        The cards directory.
    person, *others : str
        Each an id, or the name or path of a card or of an upload.
    encoding : str, optional
        The encoding of an edited CSV report that is not Unicode.

    Returns
    -------
    Erasure

    Raises
    ------
    NotEnrolledError
        If the directory has no id, card or upload with one of the names. Nobody is erased then.
    FileError
        If `folder` is not a cards directory, or is in use.
    """
    names = [_validate_name(name) for name in (person, *others)]
    with open_directory(validate_path("folder", folder)) as directory:
        store = directory.store
        resumed_names = {name for completed in directory.completed_erasures for name in completed.erasure.names}
        if new_names := [name for name in names if name not in resumed_names]:
            person_ids, records = _find_people(store, new_names)
            _delete_from_state(store.state, new_names, person_ids, records, encoding)
            store.commit()
            directory.publish_cards()
        directory.publish_reports()
        completed = directory.completed_erasures
        upload_paths = [
            store.resolve_path(upload.source) for item in completed for upload in item.erasure.uploads.values()
        ]
        remaining_paths = dict.fromkeys(path for item in completed for path in item.remaining_paths)
        return Erasure([path for path in dict.fromkeys(upload_paths) if os.path.lexists(path)], list(remaining_paths))


def _validate_name(name: object) -> str:
    if isinstance(name, bool) or (not isinstance(name, str | os.PathLike) and not hasattr(name, "__index__")):
        raise InputTypeError(f"person must be an id or a path, got {name!r}")
    return str(name)


def _find_people(store: StateStore, names: Iterable[str]) -> tuple[set[str], list[UploadRecord]]:
    """Return the ids and the records, staged ones included, that `names` refer to."""
    state = store.state
    has_roster = state.info.roster is not None
    records = list(state.iter_all_records())
    people = {person_id: Person(person_id) for record in records for person_id in record.ownership.last_person_ids}
    people |= state.index_roster()
    matcher = OwnerMatcher(people.values())
    person_ids = set()
    record_ids = set[int]()
    for name in names:
        if name in people:
            person_ids.add(name)
            continue
        matches = _find_records_by_file(store, records, name)
        if not matcher.match_path(PurePosixPath(name)).person_id:  # a mistyped id must not pass for erased
            matches += _find_unassigned_records_by_stem(records, name)
        if not matches:
            raise NotEnrolledError(f"{store.directory} has no id, card or photo named {name}")
        record_ids.update(record.id for record in matches)
        person_ids.update(ids[0] for record in matches if len(ids := record.ownership.last_person_ids) == 1)
    record_ids.update(record.id for record in records if not person_ids.isdisjoint(record.ownership.last_person_ids))

    # A person may have sent a photo under an id that is now somebody else's.
    erased_names = {people[person_id].name for person_id in person_ids} - {""}
    for record in records if erased_names else ():
        former_name = record.ownership.person_name
        is_current = all(is_same_holder(former_name, people[key].name) for key in record.ownership.last_person_ids)
        if not is_current and any(is_same_holder(former_name, name) for name in erased_names):
            record_ids.add(record.id)

    # Without a roster, a copy of a file has a card of its own, and may be another person's.
    digests = {record.upload.digest for record in records if record.id in record_ids and has_roster} - {""}
    for record in records:
        if not record.ownership.last_person_ids:
            candidate_ids = matcher.match_path(PurePosixPath(record.upload.relative_path)).candidate_ids
            if record.upload.digest in digests or not person_ids.isdisjoint(candidate_ids):
                record_ids.add(record.id)
    return person_ids, [record for record in records if record.id in record_ids]


def _find_unassigned_records_by_stem(records: Iterable[UploadRecord], name: str) -> list[UploadRecord]:
    """For the name `a/S1`, return the unassigned uploads such as `a/S1.png`, `a/S1 (1).jpg` and `a/S1/1.jpg`."""
    path = PurePosixPath(name.replace(os.sep, "/"))
    matcher = OwnerMatcher([Person(path.name)])
    matches = []
    for record in records:
        relative_path = PurePosixPath(record.upload.relative_path)
        if not record.ownership.last_person_ids and path.parent in relative_path.parents:
            first_part, *other_parts = relative_path.relative_to(path.parent).parts
            if matcher.match_path(PurePosixPath(f"{first_part}.jpg" if other_parts else first_part)).person_id:
                matches.append(record)
    return matches


def _find_records_by_file(store: StateStore, records: Iterable[UploadRecord], name: str) -> list[UploadRecord]:
    """Return the records whose upload, card or sheet has the name or path `name`."""
    if "\0" in name or not name:
        return []
    typed_path = Path(name)
    real_path = os.path.realpath(name)
    output_names: dict[int | None, list[str]] = {}
    for output_name, output in store.state.outputs.items():
        output_names.setdefault(output.record_id, []).append(output_name)
    matches = []
    for record in records:
        file_names = [record.upload.source, *output_names.get(record.id, ())]
        aliases = [record.upload.relative_path, record.card_name, record.card_name.removesuffix(".jpg"), *file_names]
        paths = [store.resolve_path(file_name) for file_name in file_names if file_name.endswith(typed_path.name)]
        if typed_path.as_posix() in aliases or real_path in map(os.path.realpath, paths):
            matches.append(record)
    return matches


def _delete_from_state(
    state: DirectoryState, names: list[str], person_ids: set[str], records: list[UploadRecord], encoding: str | None
) -> None:
    """Delete `records` and every mention of `person_ids`, and store what remains to be removed from the files."""
    roster = state.info.roster
    erasure = PendingErasure(
        tuple(names),
        tuple(sorted(person_ids)),
        {record.id: record.upload for record in records},
        tuple(path for record in records for path in record.plot_paths),
        encoding,
    )
    state.info = copy.replace(
        state.info,
        roster=None if roster is None else tuple(person for person in roster if person.id not in person_ids),
        pending_erasure=erasure,
    )
    state.staged_records.clear()
    for record_id in erasure.uploads:
        state.records.pop(record_id, None)

    owned_digests = {record.upload.digest for record in records if record.ownership.person_ids}
    for record in state.records.values():
        # An upload that was held back because of an erased person stays held back.
        record.duplicates_erased_person |= bool(record.owner_id) and record.upload.digest in owned_digests
        if record.ownership.assigned_id in person_ids:
            record.ownership = copy.replace(record.ownership, assigned_id="")
        if record.decision and record.decision.person_id in person_ids:
            record.decision = copy.replace(record.decision, person_id=ERASED_PERSON, person_name="", refusal_note="")
        if record.identity and record.identity.person_id in person_ids:
            record.identity = None
        if record.identity:
            other_ids = (ERASED_PERSON if id in person_ids else id for id in record.identity.duplicate_face_ids)
            record.identity = copy.replace(record.identity, duplicate_face_ids=tuple(dict.fromkeys(other_ids)))
