"""Rosters: tables of people, and the assignment of uploads to them."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .._validation import validate_path
from ..errors import InputError
from ..io import tables
from ..io.discovery import PathLike, PhotoFile
from ..io.tables import Row

_PERSON_NOUNS = ("person", "student", "pupil", "employee", "staff", "personnel", "member", "user", "badge", "card")

# For each column, the first alias that the table has is used.
COLUMN_ALIASES = {
    "id": (
        *(f"{noun} {word}" for noun in _PERSON_NOUNS for word in ("id", "number", "no")),
        *("id number", "id no", "sis id", "matriculation number", "registration number", "roll number", "number"),
    ),
    "name": ("full name", "display name", *(f"{noun} name" for noun in _PERSON_NOUNS[:7])),
    "first name": ("given name", "given names", "first names", "forename", "forenames", "first"),
    "last name": ("surname", "family name", "last"),
    "email": ("email address", "mail"),
    "file": (
        *("photo", "path", "image", "file name", "picture", "file path"),
        *(f"{kind} {word}" for kind in ("photo", "image", "picture") for word in ("file", "file name", "path")),
    ),
}
NAME_COLUMNS = ("name", "first name", "last name")

_COUNTER_DIGITS = 2
_ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?E\+\d+", re.IGNORECASE)


def parse_full_name(row: Row) -> str:
    """Return the name in a row that was read with `NAME_COLUMNS`, whole or from its parts. It may be empty."""
    name, first, last = (row.get_text(column, "") for column in NAME_COLUMNS)
    # Beside only "Surname", or only "First name", the column "Name" means the other part.
    if name and last and "first name" not in row.cells and last.casefold() not in name.casefold():
        return f"{name} {last}"
    if name and first and "last name" not in row.cells and first.casefold() not in name.casefold():
        return f"{first} {name}"
    return name or f"{first} {last}".strip()


def fold_text(text: str) -> str:
    """Return a key that ignores letter case, spacing, the kind of apostrophe and Unicode normalization."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("’", "'").split())


def is_same_name(first: str, second: str) -> bool:
    """Return whether two names are equal under `fold_text`."""
    return fold_text(first) == fold_text(second)


@dataclass
class Member:
    """A person on a roster, who may have several rows. A name or email that it doesn't give is None."""

    id: str
    line: int
    name: str | None = None
    email: str | None = None
    photos: list[PhotoFile] = field(default_factory=list)
    """A file that the roster names is listed even if it is missing, so that reading it reports that."""
    has_named_file: bool = False
    """Whether any of the person's rows names a file."""


@dataclass(frozen=True)
class Roster:
    """The result of `read_roster`."""

    path: Path
    members: list[Member]
    problems: list[InputError]
    """One for each row that could not be used."""
    unmatched_photos: list[PhotoFile]
    """The uploads that belong to no row."""


def read_roster(
    path: PathLike,
    uploads: Sequence[PhotoFile] = (),
    *,
    headings: Mapping[str, str | None] | None = None,
    encoding: str | None = None,
) -> Roster:
    """Read a roster, and assign photos to its people.

    Parameters
    ----------
    path : path
        A CSV file or workbook with a column of ids.
    uploads : sequence of PhotoFile
        A file that a row names is resolved from the roster's directory, then among these. A person whose rows name
        none gets the uploads whose file or directory name is their id.
    headings : mapping, optional
        Other column names for "id", "name", "email" and "file".
    encoding : str, optional
        For a CSV file that is not Unicode.

    Returns
    -------
    roster : Roster
        Its members are in the table's order.

    Raises
    ------
    InputError
        If the table can't be parsed, or gives one id two names or emails.
    FileError
        If it can't be read.
    """
    path = validate_path("roster", path)
    members: dict[str, Member] = {}
    problems: list[InputError] = []
    upload_index = _UploadIndex(uploads)
    for row in tables.read_table(
        path, ["id"], [*NAME_COLUMNS, "email", "file"], COLUMN_ALIASES, headings=headings, encoding=encoding
    ):
        try:
            person = _parse_id(row)
        except InputError as problem:
            problems.append(problem)
            continue
        member = members.setdefault(person, Member(person, row.line))
        member.name = _merge_value(row, member, member.name, parse_full_name(row))
        member.email = _merge_value(row, member, member.email, row.get_text("email", ""))
        member.has_named_file |= row.has_value("file")
        try:
            if row.has_value("file") and (photo := upload_index.resolve_file(row)) not in member.photos:
                member.photos.append(photo)
        except InputError as problem:
            problems.append(problem)
    named_paths = {_make_path_key(photo) for member in members.values() for photo in member.photos}
    unmatched = _assign_by_id([photo for photo in uploads if _make_path_key(photo) not in named_paths], members)
    return Roster(path, list(members.values()), problems, unmatched)


def _assign_by_id(uploads: Sequence[PhotoFile], members: Mapping[str, Member]) -> list[PhotoFile]:
    """Assign uploads by id to the members without a photo. Return the rest, including any that match two ids."""
    ids_without_photo = {person for person in members if not members[person].photos}
    by_id = defaultdict(set)
    unmatched = []
    for person in members:
        by_id[fold_text(person)].add(person)
    for photo in uploads:
        directories = photo.relative.parent.parts
        # In 7/1.jpg, the file may only number the photos of person 7, even if no row has that id.
        is_counter = bool(directories) and directories[-1].isdecimal() and len(photo.path.stem) <= _COUNTER_DIGITS
        names = directories[-1:] if is_counter else (*directories[-1:], photo.path.stem)
        owners = {person for name in names for person in by_id.get(fold_text(name), ())}
        if len(owners) == 1 and owners <= ids_without_photo:
            members[owners.pop()].photos.append(photo)
        else:
            unmatched.append(photo)
    return unmatched


def _parse_id(row: tables.Row) -> str:
    person = row.get_text("id")
    if _ROUNDED_NUMBER.fullmatch(person):
        raise row.make_error(
            f"a spreadsheet has rounded the id to {person}: format the column as text, and save it again"
        )
    return person


def _merge_value(row: tables.Row, member: Member, earlier: str | None, given: str) -> str | None:
    if earlier and given and not is_same_name(earlier, given):
        raise row.make_error(f"the id {member.id} is {given} here, but {earlier} in an earlier row")
    return earlier or given or None


def _make_path_key(photo: PhotoFile) -> str:
    return os.path.normcase(os.path.abspath(photo.path))  # noqa: PTH100 (links stay apart)


class _UploadIndex:
    """Finds uploads by what a roster calls them, in any letter case."""

    def __init__(self, uploads: Sequence[PhotoFile]) -> None:
        self._by_path, self._by_name = (defaultdict[str, list[PhotoFile]](list) for _ in range(2))
        for photo in uploads:
            self._by_path[fold_text(photo.relative.as_posix())].append(photo)
            for name in {photo.path.name, photo.path.stem}:
                self._by_name[fold_text(name)].append(photo)

    def resolve_file(self, row: tables.Row) -> PhotoFile:
        cell_path = Path(row.cells["file"].replace("\\", "/"))
        local_path = row.get_path("file")
        key = fold_text(cell_path.as_posix())
        matches = [] if local_path.is_file() else self._by_path.get(key) or self._by_name.get(key, [])
        if len(matches) > 1:
            raise row.make_error(f"{cell_path} could be {matches[0].path} or {matches[1].path}")
        return PhotoFile(matches[0].path if matches else local_path, cell_path)
