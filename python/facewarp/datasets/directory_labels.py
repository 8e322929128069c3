"""Person labels inferred from file and directory names."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from ..errors import InputError
from ..io.discovery import PhotoFile
from .roster import fold_text

_GENERIC_WORDS = {
    *("photo", "foto", "image", "img", "picture", "pic", "scan", "selfie", "portrait", "headshot", "face", "passport"),
    *("id", "profile", "avatar", "upload", "download", "untitled", "unnamed", "new", "folder", "copy", "me", "my"),
}


class DirectoryLabel(NamedTuple):
    """The person that a path names. The fields are those of `Entry`."""

    person: str
    scope: str | None
    must_match: bool


def infer_labels(photos: Sequence[PhotoFile], by: Literal["file", "folder"] | None = None) -> list[DirectoryLabel]:
    """Label each photo with the name of its top-level subdirectory, or with its file name if it has none.

    Parameters
    ----------
    photos : sequence of PhotoFile
        The photos to label.
    by : {"file", "folder"}, optional
        Whether file names or top-level subdirectories name the people.

    Returns
    -------
    labels : list of DirectoryLabel
        One for each photo.

    Raises
    ------
    InputError
        If `by` is None and the layout is ambiguous.
    """
    if by is None:
        _validate_layout(photos)
    groups = set() if by else _find_group_directories(photos)
    labels = []
    for photo in photos:
        by_file = by == "file" or len(photo.relative.parts) == 1
        origin = photo.path if by_file else photo.path.parents[len(photo.relative.parts) - 2]
        person = origin.stem if by_file else origin.name
        scope = None if _is_name(person) else str(origin)
        must_match = by_file or origin in groups
        labels.append(DirectoryLabel(person, scope, must_match))
    return labels


def _is_name(label: str) -> bool:
    """Return whether `label` looks like a person's name, and not like a number or a word such as "photo"."""
    words = "".join(char if char.isalpha() else " " for char in fold_text(label)).split()
    return not any(map(str.isdigit, label)) and not _GENERIC_WORDS.issuperset(words)


def _validate_layout(photos: Sequence[PhotoFile]) -> None:
    directories: dict[str, Path] = {}
    for photo in photos:
        first, *deeper = photo.relative.parts
        if len(deeper) > 1:
            raise InputError(
                f"{photo.path}: the person could be {first} or {deeper[-2]}. If {first} is one person, pass "
                f"`by='folder'`. If it is a group, enroll {photo.path.parents[1]} by itself, or pass `by='file'`"
            )
        if (
            not deeper
            and (directory := directories.setdefault(photo.path.stem, photo.path.parent)) != photo.path.parent
        ):
            raise InputError(
                f"{directory} and {photo.path.parent} both hold a photo named {photo.path.stem}, so they would be one "
                "person. If each directory is a person, give their parent directory"
            )


def _find_group_directories(photos: Sequence[PhotoFile]) -> set[Path]:
    """Return the directories whose files may be named after several people, as in Choir/Ada.jpg and Choir/Bo.jpg."""
    names = defaultdict(set)
    for photo in photos:
        directory, name = photo.path.parent, fold_text(photo.path.stem)
        if len(photo.relative.parts) > 1 and _is_name(name) and fold_text(directory.name) not in name:
            names[directory].add(name)
    return {directory for directory in names if len(names[directory]) > 1}
