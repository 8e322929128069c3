"""`facewarp enroll`."""

import dataclasses
import enum
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import FacewarpError, InputError
from . import common, faces, options, output

if TYPE_CHECKING:
    from ..gallery import Enrolment, Entry
    from ..gallery.entries import EntryListing

_COLUMNS = ("file", "person", "status", "photo", "error")


class LabelSource(enum.Enum):
    """What names the person."""

    FILE = "file"
    DIRECTORY = "folder"
    REGIONS = "regions"


def enroll(
    gallery_path: options.GalleryPath,
    sources: Annotated[
        list[Path] | None,
        typer.Argument(metavar="PHOTOS...", help="A directory for each person, or a file named after each person."),
    ] = None,
    name: Annotated[str | None, typer.Option(metavar="PERSON", help="All the photos are this person's.")] = None,
    by: Annotated[
        LabelSource | None,
        typer.Option(help="What names a person: each file, the first directory under the one given, or XMP regions."),
    ] = None,
    same_people: options.SamePeople = False,
    keep_doubtful: Annotated[
        bool,
        typer.Option("--keep-doubtful", help="Also enroll a face that matches another person, or is unlike its own."),
    ] = False,
    roster: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A .csv, .xlsx or .ods table of ids, names and photos.")
    ] = None,
    id_column: options.IdColumn = None,
    name_column: options.NameColumn = None,
    file_column: options.FileColumn = None,
    encoding: options.Encoding = None,
    eyes: Annotated[Path | None, typer.Option(metavar="FILE", help="A table of corrected eye positions.")] = None,
    face_number: Annotated[
        int | None,
        typer.Option("--face", metavar="N", min=1, help="Of several faces of similar size, the N-th from the left."),
    ] = None,
    embedder: Annotated[
        str | None, typer.Option(metavar="NAME", help="Set the gallery's embedder; none clears it. Needs no photos.")
    ] = None,
    min_face_size: options.MinFaceSize = None,
    min_confidence: options.MinConfidence = None,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
    jobs: options.Jobs = None,
) -> None:
    """Add people's photos to a gallery, and create it if it doesn't exist."""
    from ..gallery.entries import EntryListing, apply_eye_corrections, list_file_entries, list_roster_entries
    from ..gallery.regions import list_region_entries

    common.validate_output_format(as_json, as_csv)
    headings = {"id": id_column, "name": name_column, "file": file_column}
    if sum(option is not None for option in (name, by, roster)) > 1:
        raise InputError("--name, --by and --roster each say whose the photos are: give one of them")
    if any(headings.values()) and not roster:
        raise InputError("--id-column, --name-column and --file-column require --roster")
    detection_options: dict[str, Any] = {"min_face_size": min_face_size, "min_confidence": min_confidence}
    if roster:
        listing = list_roster_entries(roster, sources or [], headings, encoding)
    elif sources and by is not LabelSource.REGIONS:
        listing = list_file_entries(sources, name, by.value if by else None)
    elif sources:
        if eyes or face_number is not None:
            raise InputError("--by regions selects the faces, so it can't be combined with --eyes or --face")
        listing = list_region_entries(sources, n_jobs=jobs, progress=output.track_progress, **detection_options)
    elif embedder:
        listing = EntryListing([], [], [], [])
    else:
        raise InputError("give photos or directories to enroll, or --roster")
    _print_unused_inputs(listing, roster)
    entries = listing.entries
    if face_number is not None:
        if len(entries) != 1 or eyes:
            raise InputError("--face requires exactly one photo, and can't be combined with --eyes")
        entries = [_select_entry_face(entries[0], face_number, detection_options)]
    elif eyes:
        entries = apply_eye_corrections(entries, eyes, encoding)
    with common.open_gallery(gallery_path, embedder, create=bool(entries), n_jobs=jobs) as gallery:
        if embedder:
            gallery.remember_embedder()
            output.print_note(f"{gallery_path}: its embedder is now {gallery.embedder or 'none'}")
        entries = [
            dataclasses.replace(entry, person=common.resolve_person_id(gallery, entry.person)) for entry in entries
        ]
        results = gallery.add_all(
            entries, skip_doubtful=not keep_doubtful, same_people=same_people, **detection_options
        )
        person_count = len(gallery)
    rows = []
    for entry, result in zip(entries, results, strict=True):
        rows.append(_make_row(entry.photo, entry.person, result))
        if not isinstance(result, FacewarpError) and result.doubt:
            output.print_note(f"{entry.photo!s}: {result.doubt}")
    rows += (_make_row(None, person, error) for person, error in listing.errors)
    _print_rows_and_exit(rows, gallery_path, person_count, as_json, as_csv)


def format_summary(added_count: int, known_count: int, failed_count: int, gallery_path: Path, person_count: int) -> str:
    """Return the line that `enroll` and `import` print."""
    return (
        f"photos added: {added_count}, enrolled already: {known_count}, failed: {failed_count}; "
        f"people in {gallery_path}: {person_count}"
    )


def _print_unused_inputs(listing: EntryListing, roster: Path | None) -> None:
    """Print the skipped files. If there is nothing to enroll, print the listing's errors and raise."""
    output.print_skipped(listing.skipped_files)
    if roster:
        for photo in listing.unmatched_photos:
            output.print_note(f"{photo.path}: skipped, because no row of {roster} has it")
    elif listing.unmatched_photos:
        output.print_note(f"photos without a named face region: {len(listing.unmatched_photos)}")
    if not listing.entries and (roster or listing.errors):
        for _, error in listing.errors:
            output.print_error(error)
        if not roster:
            raise InputError("no face region can be enrolled")
        raise InputError(
            f"no photos were found in {roster}: name their column with --file-column, or give a directory of photos "
            "that are named by id"
        )


def _select_entry_face(entry: Entry, face_number: int, detection_options: dict[str, Any]) -> Entry:
    from ..localization import SECOND_FACE_SIZE_RATIO

    face = faces.select_face(
        Path(str(entry.photo)), face_number, min_relative_size=SECOND_FACE_SIZE_RATIO, **detection_options
    )
    return dataclasses.replace(entry, face=face)


def _make_row(path: object, person: object, result: Enrolment | FacewarpError) -> dict[str, Any]:
    outcome: tuple[Any, ...]
    if isinstance(result, FacewarpError):
        outcome = "failed", None, output.format_error(result)
    else:
        outcome = "added" if result.is_new else "known", result.photo.id, None
    return dict(zip(_COLUMNS, (path, person, *outcome), strict=True))


def _print_rows_and_exit(
    rows: list[dict[str, Any]], gallery_path: Path, person_count: int, as_json: bool, as_csv: bool
) -> None:
    for row in rows:
        if row["error"]:
            output.print_error(row["error"])
    counts = Counter(row["status"] for row in rows)
    if as_json:
        output.print_json(rows)
    elif as_csv:
        output.print_csv(_COLUMNS, (list(row.values()) for row in rows))
    else:
        output.print_line(
            format_summary(counts["added"], counts["known"], counts["failed"], gallery_path, person_count)
        )
    output.exit_with_status(done=counts["added"] + counts["known"], failed=counts["failed"])
