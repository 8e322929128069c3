"""The reports of a cards directory: a table, an HTML page and a follow-up list."""

import contextlib
import copy
import dataclasses
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ...datasets.eye_annotations import EYE_COLUMNS
from ...errors import FileError, translate_os_errors
from ...io import atomic, html, tables
from ...io.discovery import iter_numbered_names
from ...localization import Quality
from ..faults import IDENTITY_FAULTS, OFFICE_FAULTS, STATUSES, Fault, Reason, compose_advice
from .assessment import MAX_LISTED_IDS, Assessment, Assessments, format_ids
from .output import index_card_files, is_reported, is_unchanged, list_permission_sources, register_output
from .state import DirectoryState, Measurement, OutputFile, Person, UploadRecord
from .store import StateStore

TABLE_NAME = "report.csv"
PAGE_NAME = "report.html"
FOLLOW_UP_NAME = "chase.csv"
MEASUREMENT_COLUMNS = tuple(field.name for field in dataclasses.fields(Quality))

_REPORT_NAME = re.compile(r"(report|chase)( \(\d+\))?\.(csv|html|xlsx|ods)")


class FollowUp(NamedTuple):
    """A person who must be asked for a photo."""

    person: Person
    reasons: tuple[Reason, ...]

    @property
    def faults(self) -> list[str]:
        """The distinct faults, without their details, which may name other people."""
        return list(dict.fromkeys(reason.fault for reason in self.reasons))

    @property
    def advice(self) -> str:
        """Text to send to the person. A reviewer's note replaces the standard sentences."""
        notes = [reason.detail for reason in self.reasons if reason.fault == Fault.REFUSED and reason.detail]
        return " ".join(notes) or compose_advice(reason.fault for reason in self.reasons)


class ReportPaths(NamedTuple):
    """The files that `write_reports` wrote. There is no follow-up list without a roster."""

    table: Path
    page: Path
    follow_up_list: Path | None


def list_follow_ups(state: DirectoryState, assessments: Assessments) -> list[FollowUp]:
    """Return the people who sent no photo, or only photos that are rejected or refused.

    A person is not listed while one of their photos awaits review, or failed through no fault of the photo.
    """
    records_by_person = defaultdict(list)
    for record in state.records.values():
        for person_id in record.ownership.person_ids:
            records_by_person[person_id].append(record)
    follow_ups = []
    for person in state.info.roster or ():
        records = records_by_person[person.id]
        if any(_is_pending_or_printable(assessments[record.id]) for record in records):
            continue
        person_records = [
            record
            for record in records
            if record.upload.digest
            and record.owner_id
            and Fault.NAME_CHANGED not in assessments[record.id].identity_faults
        ]
        if newest := max(person_records, key=lambda record: record.upload.modified_time, default=None):
            follow_ups.append(FollowUp(person, _list_sender_reasons(newest, assessments[newest.id])))
        else:
            follow_ups.append(FollowUp(person, (Reason(Fault.NO_PHOTO, "", "reject"),)))
    return follow_ups


def _is_pending_or_printable(assessment: Assessment) -> bool:
    is_office_failure = assessment.failure is not None and assessment.failure.fault == Fault.NO_CARD
    return assessment.is_printable or assessment.status == "review" or (is_office_failure and not assessment.is_decided)


def _list_sender_reasons(record: UploadRecord, assessment: Assessment) -> tuple[Reason, ...]:
    """Return a reviewer's reasons, or else the automatic ones. Only a reviewer may allege an identity fault."""
    decision = record.decision if assessment.is_decided else None
    if decision and (decision.refusal_faults or decision.refusal_note):
        reasons = [Reason(fault, "", "reject") for fault in decision.refusal_faults]
        if decision.refusal_note:
            reasons.append(Reason(Fault.REFUSED, decision.refusal_note, "reject"))
        return tuple(reasons)
    reasons = [reason for reason in assessment.reasons if reason.fault not in IDENTITY_FAULTS | OFFICE_FAULTS]
    if not any(reason.status == "reject" for reason in reasons):
        reasons.append(Reason(Fault.REFUSED, "", "reject"))
    return tuple(reasons)


def list_reported_records(state: DirectoryState, assessments: Assessments) -> list[UploadRecord]:
    """Return the records that the reports show, by severity and then by path."""
    return sorted(
        filter(is_reported, state.records.values()),
        key=lambda record: (STATUSES.index(assessments[record.id].status), record.upload.source.casefold()),
    )


def find_report_files(store: StateStore) -> list[Path]:
    """Return the pages, the tables that facewarp wrote, and workbooks that the user saved of those, oldest first."""
    paths = [
        path
        for path in store.directory.glob("*")
        if _REPORT_NAME.fullmatch(path.name)
        and (path.suffix == ".html" or path.with_suffix(".csv").name in store.state.outputs)
        and path.is_file()
    ]
    with translate_os_errors(store.directory):
        return sorted(paths, key=lambda path: (path.stat().st_mtime, path.name))


def is_unchanged_report(store: StateStore, path: Path) -> bool:
    """Return whether a report is as facewarp wrote it."""
    return (path.suffix == ".html" and atomic.has_valid_checksum(path)) or is_unchanged(store, path.name)


def write_reports(store: StateStore, assessments: Assessments) -> ReportPaths:
    """Write the reports, and remove outdated ones.

    A report that the user has edited, or that another program holds open, is kept. The new one gets a numbered name.
    """
    state = store.state
    records = list_reported_records(state, assessments)
    follow_ups = None if state.info.roster is None else list_follow_ups(state, assessments)
    sources = list_permission_sources(store, records)

    def write_page(path: Path) -> None:
        parts = _encode_page(store, records, assessments, follow_ups)
        atomic.write_file(path, parts, overwrite=True, sources=sources, checksum=True)

    def write_table(path: Path, data: bytes) -> None:
        if not (path.is_file() and atomic.compute_digest(path) == atomic.compute_digest(data)):
            with atomic.WriteBatch() as batch:
                batch.write(path, data, overwrite=True, sources=sources)
                register_output(store, path.name, OutputFile("report"), data)
                store.commit()
        state.outputs[path.name] = copy.replace(state.outputs[path.name], file_digests=(atomic.compute_digest(data),))
        for record in state.records.values():
            if path.name in record.report_rows:
                record.report_rows = {name: row for name, row in record.report_rows.items() if name != path.name}

    def write_report(name: str, parts: Iterator[bytes] | None = None) -> Path:
        data = b"".join(parts or ())
        candidates = (store.directory / candidate for candidate in iter_numbered_names(Path(name)))
        while True:
            path = next(path for path in candidates if not os.path.lexists(path) or is_unchanged_report(store, path))
            try:
                write_table(path, data) if parts else write_page(path)
            except FileError as error:
                if not (isinstance(error.__cause__ or error, PermissionError) and path.exists()):
                    raise
            else:
                return path

    page = write_report(PAGE_NAME)
    table = write_report(TABLE_NAME, _encode_table(state, records, assessments))
    follow_up_list = None if follow_ups is None else write_report(FOLLOW_UP_NAME, _encode_follow_ups(follow_ups))
    paths = ReportPaths(table, page, follow_up_list)
    for path in find_report_files(store):
        if path not in paths and is_unchanged_report(store, path):
            with translate_os_errors(path), contextlib.suppress(PermissionError):  # a later command removes it
                path.unlink()
    store.commit()
    return paths


def _encode_table(state: DirectoryState, records: Sequence[UploadRecord], assessments: Assessments) -> Iterator[bytes]:
    roster = state.index_roster()
    card_files = index_card_files(state)

    def make_row(record: UploadRecord) -> dict[str, object]:
        render = record.render
        assessment = assessments[record.id]
        person_ids = record.ownership.person_ids
        manual_eyes = record.adjustments.eyes
        eyes = manual_eyes or [round(value, 1) for value in render.eyes or ()]
        return {
            "file": record.upload.source,
            "id": format_ids(person_ids),
            "name": ", ".join(roster[person_id].name for person_id in person_ids[:MAX_LISTED_IDS]),
            "status": assessment.status,
            "reasons": "; ".join(map(str, assessment.reasons)),
            **dict(zip((*EYE_COLUMNS, "rotation"), eyes, strict=False)),
            "card": card_files.get(record.id),
            "head_mm": render.head_mm and round(render.head_mm, 1),
            "decided": "by you" if assessment.is_decided else "",
            **{name: _format_measurement(value) for name, value in render.measurements.items()},
            "located": "" if manual_eyes else " ".join(map(str, eyes)),
            "written": " ".join(map(str, [assessment.status, *(manual_eyes or ())])) + f" #{record.edit_count}",
            "fingerprint": record.upload.digest,
        }

    roster_columns = () if state.info.roster is None else ("id", "name")
    columns = ["file", *roster_columns, "status", "reasons", *EYE_COLUMNS, "rotation", "card", "head_mm", "decided"]
    columns += [*MEASUREMENT_COLUMNS, "located", "written", "fingerprint"]
    return tables.encode_csv(columns, ([row.get(column) for column in columns] for row in map(make_row, records)))


def _format_measurement(value: Measurement) -> object:
    return " ".join(str(round(part, 3)) for part in value) if isinstance(value, tuple) else round(value, 3)


def _encode_follow_ups(follow_ups: Sequence[FollowUp]) -> Iterator[bytes]:
    rows = ([*follow_up.person, "; ".join(follow_up.faults), follow_up.advice] for follow_up in follow_ups)
    return tables.encode_csv(["id", "name", "email", "reasons", "advice"], rows)


def _encode_page(
    store: StateStore, records: Sequence[UploadRecord], assessments: Assessments, follow_ups: Sequence[FollowUp] | None
) -> Iterator[bytes]:
    return html.encode_page(
        "cards.html",
        record_count=len(records),
        groups={
            status: [record for record in records if assessments[record.id].status == status] for status in STATUSES
        },
        assessments=assessments,
        fault_counts=Counter(
            reason.fault for record in records for reason in assessments[record.id].reasons
        ).most_common(),
        follow_ups=follow_ups,
        read_image=store.read_image,
    )
