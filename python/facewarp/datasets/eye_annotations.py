"""Eye annotations from a table of `file,xl,yl,xr,yr`, or from the edited report of a cards run."""

import os
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .._validation import validate_path, validate_paths
from ..errors import InputError
from ..io import tables
from ..io.atomic import compute_digest
from ..io.discovery import PathLike
from ..localization.face import Face

EYE_COLUMNS = ("xl", "yl", "xr", "yr")
_ROUNDING_TOLERANCE = 0.051  # a report holds tenths of a pixel


@dataclass(frozen=True)
class EyeCorrections:
    """The annotated faces of a table, by photo."""

    _faces: dict[str, tuple[Face, str]]

    def __call__(self, photo: PathLike) -> Face | None:
        """Return the annotated face of the file `photo`, or None if it has none or has changed since."""
        face, digest = self._faces.get(_make_path_key(validate_path("photo", photo)), (None, ""))
        return None if digest and digest != compute_digest(photo) else face

    def __len__(self) -> int:
        return len(self._faces)


def read_corrections(path: PathLike, photos: Iterable[PathLike] = (), *, encoding: str | None = None) -> EyeCorrections:
    """Read eye annotations from a table.

    Parameters
    ----------
    path : path
        A table with the columns ``file,xl,yl,xr,yr``, or a cards report. A report's rows are skipped if their eyes are
        empty or unchanged.
    photos : iterable of paths
        A row's file is resolved from the table's directory, then from the current one, then as a suffix of these.
    encoding : str, optional
        For a CSV file that is not Unicode.

    Returns
    -------
    corrections : Corrections
        Call it with a photo's path for its `Face`, or None.

    Raises
    ------
    InputError
        If a row is invalid, contradicts another, or matches no photo or several.
    FileError
        If the table can't be read.
    """
    by_name: dict[str, list[Path]] = {}
    for photo_path in validate_paths("photos", photos):
        by_name.setdefault(_split_path(photo_path)[-1], []).append(photo_path.absolute())
    faces: dict[str, tuple[Face, str]] = {}
    for row in tables.read_table(
        path, ("file", *EYE_COLUMNS), ("rotation", "located", "fingerprint"), encoding=encoding
    ):
        if (face := parse_corrected_face(row)) is None:
            continue
        photo = _resolve_photo(row, by_name)
        if photo is None:
            raise row.make_error(
                f"there is no photo {row.get_text('file')}; name it from this file's directory, or remove the row"
            )
        if faces.setdefault(_make_path_key(photo), (face, row.get_text("fingerprint", "")))[0] != face:
            raise row.make_error(f"an earlier row gives other eyes for {row.get_text('file')}")
    return EyeCorrections(faces)


def parse_corrected_face(row: tables.Row) -> Face | None:
    """Return a row's face, or None if its eyes are empty or as detected. Raises `InputError` if they are invalid."""
    if not any(map(row.has_value, EYE_COLUMNS)):
        return None
    xl, yl, xr, yr = map(row.get_number, EYE_COLUMNS)
    rotation = row.get_number("rotation") if row.has_value("rotation") else 0
    try:
        detected = [float(word) for word in row.get_text("located", "").split()]
    except ValueError:
        raise row.make_error("the located column was changed; edit only xl, yl, xr, yr and rotation") from None
    given = xl, yl, xr, yr, rotation
    if len(detected) == len(given) and all(
        abs(a - b) < _ROUNDING_TOLERANCE for a, b in zip(given, detected, strict=True)
    ):
        return None
    try:
        return Face.from_eyes((xl, yl), (xr, yr), rotation=rotation)  # type: ignore[arg-type]
    except InputError as error:
        raise row.make_error(str(error)) from error


def _resolve_photo(row: tables.Row, by_name: dict[str, list[Path]]) -> Path | None:
    cell_path = Path(row.cells["file"].replace("\\", "/"))
    for path in row.get_path("file"), cell_path:
        if path.is_file():
            return path
    suffix = _split_path(cell_path)
    matches = [photo for photo in by_name.get(suffix[-1], ()) if _split_path(photo)[-len(suffix) :] == suffix]
    if len(matches) > 1:
        raise row.make_error(f"{cell_path} can be {matches[0]} or {matches[1]}")
    return matches[0] if matches else None


def _split_path(path: PathLike) -> list[str]:
    return [unicodedata.normalize("NFC", part).casefold() for part in Path(path).parts if part != ".."] or [""]


def _make_path_key(path: PathLike) -> str:
    return os.path.normcase(os.path.realpath(path))
