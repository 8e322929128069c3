"""Reading the statuses and eyes that a user typed into a report.

A row's `written` cell holds the values that facewarp wrote, so the cells that differ from it are the user's. An edited
report stays in the directory, and every run reads it. Each record therefore stores its row as it was last read, so
that an edit is applied once and never overrides a later decision.
"""

import copy
from collections import defaultdict
from pathlib import Path

from ...datasets.eye_annotations import EYE_COLUMNS, parse_corrected_face
from ...io import tables
from ..faults import Status
from .assessment import Assessment, assess_records, make_decision, store_decisions
from .output import is_unchanged
from .reports import find_report_files
from .state import EyePositions, Person, ReportRow, ReviewDecision, UploadRecord
from .store import StateStore

_STATUS_WORDS: dict[Status, tuple[str, ...]] = {
    "ok": ("ok", "okay", "approve", "approved", "accept", "accepted", "yes"),
    "review": ("review", "hold", "held"),
    "reject": ("reject", "rejected", "refuse", "refused", "no"),
}
_OPTIONAL_COLUMNS = ["id", "status", "reasons", *EYE_COLUMNS, "rotation", "located", "written", "fingerprint"]


def apply_report_edits(store: StateStore, encoding: str | None, corrections_path: Path | None = None) -> None:
    """Apply the edits in the directory's reports to `store.state`.

    Parameters
    ----------
    store : StateStore
    encoding : str or None
        The encoding of a CSV file that is not Unicode.
    corrections_path : Path, optional
        One more table to read statuses from. The caller reads its eyes, and those of the reports are then ignored.

    Raises
    ------
    InputError
        If a row is invalid. The message names its file and line.
    """
    state = store.state
    # A report that was edited and then reverted has its original digest again.
    previously_read = {name for record in state.records.values() for name in record.report_rows}
    paths = {
        path.name: path
        for path in find_report_files(store)
        if path.name.startswith("report")
        and path.suffix != ".html"
        and (path.name in previously_read or not is_unchanged(store, path.name))
    }
    if corrections_path and not any(map(corrections_path.samefile, paths.values())):
        paths[str(corrections_path.absolute())] = corrections_path
    if not paths:
        return

    assessments = assess_records(state)
    roster = state.index_roster()
    by_source = {record.upload.source: record for record in state.records.values()}
    by_digest = defaultdict(list)
    for record in state.records.values():
        by_digest[record.upload.digest].append(record)
    decisions = []
    for table_name, path in paths.items():
        for row in tables.read_table(path, ["file"], _OPTIONAL_COLUMNS, encoding=encoding):
            digest = row.get_text("fingerprint", "")
            if row.cells["file"] in by_source:
                record = by_source[row.cells["file"]]
            elif digest and len(by_digest[digest]) == 1:  # the upload has moved
                (record,) = by_digest[digest]
            else:
                continue
            if digest not in ("", record.upload.digest):
                continue
            assessment = assessments[record.id]
            previous, current = _read_row(row, table_name, record, assessment)
            if current.status and previous.status and current.status != previous.status:
                decisions.append((record, _make_typed_decision(row, record, assessment, current.status, roster)))
            if not corrections_path and current.eyes != previous.eyes:
                record.set_typed_eyes(current.eyes)
    store_decisions(state, decisions)


def _read_row(
    row: tables.Row, table_name: str, record: UploadRecord, assessment: Assessment
) -> tuple[ReportRow, ReportRow]:
    """Return the row as it was last read or else written, and as it is now, which is stored in `record`."""
    written = _parse_written_cell(row)
    face = parse_corrected_face(row) if "xl" in row.cells else None
    current = ReportRow(written.written, _parse_status(row), EyePositions.from_face(face) if face else None)
    stored_rows = dict(record.report_rows)
    last_read = stored_rows.pop(table_name, None)
    is_traceable = last_read or (written.written and row.has_value("fingerprint")) or Path(table_name).is_absolute()
    if current.status not in (None, written.status or assessment.status) and not is_traceable:
        raise row.make_error("a typed status needs its row's written and fingerprint cells; keep all the columns")
    record.report_rows = stored_rows if current == written else stored_rows | {table_name: current}
    return last_read if last_read and last_read.written == written.written else written, current


def _make_typed_decision(
    row: tables.Row, record: UploadRecord, assessment: Assessment, status: Status, roster: dict[str, Person]
) -> ReviewDecision:
    """Limit the decision to the id and the faults that the row shows, since the report may be out of date."""
    shown_faults = [
        fault for fault in assessment.identity_faults if "reasons" not in row.cells or fault in row.cells["reasons"]
    ]
    decision = make_decision(record, status, roster, shown_faults)
    shown_id = row.get_text("id", "")
    if shown_id != record.owner_id and shown_id in roster:
        return copy.replace(decision, person_id=shown_id, person_name=roster[shown_id].name)
    return decision


def _parse_written_cell(row: tables.Row) -> ReportRow:
    text = row.get_text("written", "").casefold()
    try:
        match text.partition("#")[0].split():
            case []:
                return ReportRow(text, None, None)
            case ["ok" | "review" | "reject" as status]:
                return ReportRow(text, status, None)
            case ["ok" | "review" | "reject" as status, left_x, left_y, right_x, right_y, rotation]:
                eyes = EyePositions(float(left_x), float(left_y), float(right_x), float(right_y), int(float(rotation)))
                return ReportRow(text, status, eyes)
    except ValueError, OverflowError:
        pass
    raise row.make_error(f"the written column was changed to {text[:60]!r}; edit only status, the eyes and rotation")


def _parse_status(row: tables.Row) -> Status | None:
    if not (word := row.get_text("status", "")):
        return None
    for status, words in _STATUS_WORDS.items():
        if word.casefold() in words:
            return status
    raise row.make_error(f"status must be ok, review or reject, got {word[:40]!r}")
