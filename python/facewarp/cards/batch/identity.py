"""Comparing each card's face with a gallery and with the other uploads."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ... import parallel
from ..._progress import ProgressCallback
from ...errors import EmbedderError, InputError
from ...gallery import Entry, Gallery
from ...gallery.identification import Identifier
from ...io.images import ImageLike
from ...localization import Face
from ...recognition.scoring import compute_score_threshold
from ..faults import Fault, Reason
from .assessment import MAX_LISTED_IDS
from .state import IdentityCheck, UploadRecord
from .store import StateStore

_MAX_PAIRS_PER_UPLOAD = 4


class _Probe(NamedTuple):
    """An image, and the id that it is claimed to show."""

    person_id: str
    is_enrolled: bool
    image: ImageLike
    face: Face | None


def check_identities(
    store: StateStore, records: Sequence[UploadRecord], gallery: Gallery, n_jobs: int | None, progress: ProgressCallback
) -> None:
    """Set the `identity` of `records`, each of which has a card and an owner."""
    enrolled_ids = set(map(str, gallery.people))
    probes = [_create_probe(store, record, record.owner_id in enrolled_ids) for record in records]
    findings: list[tuple[tuple[Reason, ...], set[str]]] = [((), set()) for _ in records]
    if enrolled_ids:
        results = parallel.map_items(_compare_with_gallery, probes, shared=gallery, n_jobs=n_jobs)
        findings = list(progress(parallel.raise_first_error(results), "comparing faces", len(probes)))
    min_score = compute_score_threshold(gallery.false_accept_rate)
    duplicates = _find_duplicate_faces(records, probes, min_score, n_jobs, progress)
    for record, (reasons, gallery_ids), upload_ids in zip(records, findings, duplicates, strict=True):
        other_ids = tuple(sorted((gallery_ids | upload_ids) - {record.owner_id}))
        record.identity = IdentityCheck(record.owner_id, record.render.eyes, reasons, other_ids)


def _create_probe(store: StateStore, record: UploadRecord, is_enrolled: bool) -> _Probe:
    """Substitute the card for an upload that is missing, unreadable or not known to be unchanged."""
    render = record.render
    if record.failure or not (record.upload.is_in_last_run and render.eyes and render.mouth):
        return _Probe(record.owner_id, is_enrolled, store.read_image(render.card_digest) or b"", None)
    face = copy.replace(render.eyes.to_face(), mouth=render.mouth, guessed=())
    return _Probe(record.owner_id, is_enrolled, store.get_upload_path(record), face)


def _compare_with_gallery(gallery: Identifier, probe: _Probe) -> tuple[tuple[Reason, ...], set[str]]:
    """Return the reasons against the probe's id, and the other ids that its face matches."""
    try:
        if not probe.is_enrolled:
            match = gallery.identify(probe.image, face=probe.face, top=1)
            return (), {str(match.candidates[0].person)} if match.status in ("match", "ambiguous") else set()
        match = gallery.verify(probe.person_id, probe.image, face=probe.face)
    except EmbedderError:
        raise
    except InputError:
        return (Reason(Fault.IDENTITY_NOT_CHECKED),), set()
    if match:
        return (), set()
    if match.status == "poor":
        return (Reason(Fault.IDENTITY_NOT_CHECKED, match.reason),), set()
    return (Reason(Fault.WRONG_PERSON, "it doesn't match the gallery's photo"),), set()


def _find_duplicate_faces(
    records: Sequence[UploadRecord],
    probes: Sequence[_Probe],
    min_score: float,
    n_jobs: int | None,
    progress: ProgressCallback,
) -> list[set[str]]:
    """For each record, return owners of other files with the same face. Copies of one file are compared once."""
    indices_by_card = defaultdict[str, list[int]](list)
    for index, record in enumerate(records):
        indices_by_card[record.render.card_digest].append(index)
    groups = list(indices_by_card.values())
    owner_ids = [sorted({records[index].owner_id for index in group})[: MAX_LISTED_IDS + 1] for group in groups]
    duplicates: list[set[str]] = [set() for _ in records]
    for group, ids in zip(groups, owner_ids, strict=True):
        first_digest = records[group[0]].upload.digest
        if any(records[index].upload.digest != first_digest for index in group):  # they differ only in metadata
            for index in group:
                duplicates[index].update(ids)
    if len({record.owner_id for record in records}) < 2:
        return duplicates

    # The audit pairs different labels, so a file that several people sent gets a label of its own.
    entries = [
        Entry(ids[0] if len(ids) == 1 else f"shared file {index}", probe.image, probe.face, source=str(index))
        for index, (ids, probe) in enumerate(zip(owner_ids, (probes[group[0]] for group in groups), strict=True))
    ]
    with Gallery(n_jobs=n_jobs, progress=progress) as uploads:
        list(uploads.add_all(entries, strict=False))
        findings = uploads.audit(_MAX_PAIRS_PER_UPLOAD * len(entries)).findings
    for finding in findings:
        if finding.kind == "one-face-two-names" and finding.score >= min_score:
            first, second = int(finding.first.source), int(finding.second.source)
            for group_index, other_index in (first, second), (second, first):
                for index in groups[group_index]:
                    duplicates[index].update(owner_ids[other_index])
    return duplicates
