"""Removing erased people from the files that are not derived from the state: plots and edited reports."""

import contextlib
import glob
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from ...errors import FileError, InputError
from ...io import atomic, discovery, tables
from ..naming import strip_image_suffix
from .assessment import ERASED_PERSON
from .output import SHEETS_DIRECTORY, remove_empty_parents
from .reports import ReportPaths, find_report_files, is_unchanged_report
from .state import PendingErasure
from .store import StateStore

PLOT_SUFFIX = ".plot.png"

_ID_LIST = re.compile(rb"(?:(?<=\(the same (?:file|face) as )|(?<=\(the roster gives it to ))[^)]*")


def scrub_files(store: StateStore, erasure: PendingErasure, current_reports: ReportPaths) -> list[Path]:
    """Remove the plots and the report rows of `erasure`.

    Returns
    -------
    list of Path
        The files that may still show the people, because the user has modified them or a program holds them open.
    """
    remaining_paths = []
    directory_names = {name for upload in erasure.uploads.values() for name in upload.relative_path.split("/")[:-1]}
    for path in sorted(set(_iter_plot_paths(store, erasure))):
        atomic.remove_temporary_files(path.parent, recursive=False)
        if path.is_file() and not (atomic.has_valid_checksum(path) and _try_remove_file(path)):
            remaining_paths.append(path)
        # A plot's path repeats the subdirectories of its upload, which may be named after the person.
        for parent in itertools.takewhile(lambda parent: parent.name in directory_names, path.parents):
            with contextlib.suppress(OSError):
                parent.rmdir()
    for upload in erasure.uploads.values():  # a killed run may have created these for a temporary file
        for name in upload.relative_path, f"{SHEETS_DIRECTORY}/{upload.relative_path}":
            remove_empty_parents(store.directory, name)

    state = store.state
    retained_digests = {record.upload.digest for record in state.records.values()}
    # A spreadsheet saves the id 007 as 7, and a moved upload's row has its former path.
    numbers = {person_id.lstrip("0") for person_id in erasure.person_ids if person_id.isdecimal()}
    cell_values = {
        "id": {*erasure.person_ids, *(numbers - state.index_roster().keys())},
        "file": {upload.source for upload in erasure.uploads.values()},
        "fingerprint": {upload.digest for upload in erasure.uploads.values()} - retained_digests,
    }
    for path in find_report_files(store):
        if path not in current_reports:
            is_editable = path.suffix != ".html" and not is_unchanged_report(store, path)
            if not (is_editable and _remove_rows(path, cell_values, erasure.person_ids, erasure.encoding)):
                remaining_paths.append(path)
    return remaining_paths


def _iter_plot_paths(store: StateStore, erasure: PendingErasure) -> Iterator[Path]:
    """Yield the registered plots, and those inside the directory that are named after an erased upload."""
    yield from map(store.resolve_path, erasure.plot_paths)
    root = store.resolve_path(".")
    retained_paths = {store.resolve_path(path) for record in store.state.records.values() for path in record.plot_paths}
    plot_paths = [path for path in root.rglob(f"*{PLOT_SUFFIX}") if path not in retained_paths]
    for upload in erasure.uploads.values() if plot_paths else ():
        pattern = glob.escape(strip_image_suffix(upload.relative_path)) + PLOT_SUFFIX
        yield from (path for path in plot_paths if path.match(pattern))


def _try_remove_file(path: Path) -> bool:
    with contextlib.suppress(OSError):
        path.unlink()
    return not path.exists()


def _remove_rows(
    path: Path, cell_values: dict[str, set[str]], person_ids: Collection[str], encoding: str | None
) -> bool:
    """Delete the rows that have any of `cell_values` from a table, and `person_ids` from the other rows' reasons.

    All other bytes are preserved. Returns False if the table may still name the people.
    """
    try:
        rows = tables.read_table(path, [], [*cell_values, "reasons"], encoding=encoding)
        data = discovery.read_bytes(path, tables.MAX_BYTES)
    except InputError, FileError:
        return False

    def is_erased_row(row: tables.Row) -> bool:
        shared_ids = row.get_text("id", "").split(", ")  # the roster may give one file to several people
        return any(person_id in person_ids for person_id in shared_ids) or any(
            row.has_value(column) and row.get_text(column) in values for column, values in cell_values.items()
        )

    if b"\0" in data:  # a workbook, or UTF-16
        words = {word for row in rows for word in re.split(r" as |, |\)", row.get_text("reasons", ""))}
        return words.isdisjoint(person_ids) and not any(map(is_erased_row, rows))
    lines = data.splitlines(keepends=True)
    end_lines = [*(row.line for row in rows), len(lines) + 1][1:]
    for row, end_line in zip(rows, end_lines, strict=True):
        if is_erased_row(row):
            lines[row.line - 1 : end_line - 1] = [b""] * (end_line - row.line)
    replacements = {
        person_id.encode(encoding or "utf-8", "replace"): ERASED_PERSON.encode() for person_id in person_ids
    }
    scrubbed = _ID_LIST.sub(
        lambda match: b", ".join(replacements.get(word, word) for word in match[0].split(b", ")), b"".join(lines)
    )
    if scrubbed != data:
        try:
            atomic.write_file(path, scrubbed, overwrite=True)
        except FileError:
            return False
    return True
