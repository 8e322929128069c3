"""Enrollment entries from files, directories and rosters."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from ..datasets.directory_labels import infer_labels
from ..datasets.eye_annotations import read_corrections
from ..datasets.roster import read_roster
from ..errors import InputError
from ..io import discovery
from ..io.discovery import PhotoFile
from .enrollment import Entry
from .person import validate_name


class EntryListing(NamedTuple):
    """The entries to enroll, and an account of every other input.

    Attributes
    ----------
    entries : list of Entry
    errors : list of (str or None, InputError)
        Each roster row or person without a usable photo, with the id if there is one.
    skipped_files : list of PhotoFile
        Files that are not photos.
    unmatched_photos : list of PhotoFile
        Photos that belong to no row of the roster.
    """

    entries: list[Entry]
    errors: list[tuple[str | None, InputError]]
    skipped_files: list[PhotoFile]
    unmatched_photos: list[PhotoFile]


def list_file_entries(
    sources: Sequence[Path], name: str | None = None, by: Literal["file", "folder"] | None = None
) -> EntryListing:
    """List the photos under `sources` as those of the person `name`, or else with labels inferred from their paths."""
    if name is not None:
        validate_name(name)
    photos, skipped_files = discovery.require_photos(sources)
    if name is not None:
        entries = [Entry(name, photo.path, source=photo.relative.as_posix()) for photo in photos]
    else:
        entries = [
            Entry(person, photo.path, source=photo.relative.as_posix(), scope=scope, must_match=must_match)
            for photo, (person, scope, must_match) in zip(photos, infer_labels(photos, by), strict=True)
        ]
    return EntryListing(entries, [], skipped_files, [])


def list_roster_entries(
    path: Path, sources: Sequence[Path], headings: Mapping[str, str | None], encoding: str | None
) -> EntryListing:
    """List the photos that the roster at `path` names, or that are named by id under `sources`."""
    photos, skipped_files = discovery.list_inputs(sources)
    roster = read_roster(path, photos, headings=headings, encoding=encoding)
    entries = []
    errors: list[tuple[str | None, InputError]] = [(None, error) for error in roster.problems]
    for member in roster.members:
        entries += [
            Entry(member.id, photo.path, name=member.name, source=photo.relative.as_posix(), scope=str(path))
            for photo in member.photos
        ]
        if not member.photos:
            label = f"{member.name} ({member.id})" if member.name else member.id
            errors.append((member.id, InputError(f"{path}, line {member.line}: {label} has no photo")))
    return EntryListing(entries, errors, [file for file in skipped_files if file.path != path], roster.unmatched_photos)


def apply_eye_corrections(entries: Sequence[Entry], table_path: Path, encoding: str | None) -> list[Entry]:
    """Set each entry's `face` from a table of corrected eye positions. The entries' photos must be paths."""
    paths = [Path(str(entry.photo)) for entry in entries]
    get_corrected_face = read_corrections(table_path, paths, encoding=encoding)
    return [
        dataclasses.replace(entry, face=get_corrected_face(path)) for entry, path in zip(entries, paths, strict=True)
    ]
