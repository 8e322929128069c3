"""Selecting a face by number, and printing its box. Both use the image as viewed, whatever the face's rotation."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import InputError

if TYPE_CHECKING:
    from ..localization import Face

BOX_COLUMNS = "x", "y", "width", "height"

FaceNumber = Annotated[
    int | None,
    typer.Option("--face", metavar="N", min=1, help="Use the N-th face from the left. [default: the main one]"),
]


def get_box(face: Face) -> tuple[int, int, int, int]:
    """Return a face's box as (x, y, width, height) in pixels."""
    return convert_bbox(face.bbox)


def convert_bbox(bbox: tuple[int, int, int, int]) -> tuple[int, int, int, int]:
    """Convert (left, top, right, bottom) to (x, y, width, height)."""
    left, top, right, bottom = bbox
    return left, top, right - left, bottom - top


def get_horizontal_position(face: Face) -> float:
    """Return a key that sorts faces from left to right."""
    return (face.bbox[0] + face.bbox[2]) / 2


def select_face(path: Path, face_number: int | None, **detection_options: Any) -> Face | None:
    """Return the face that is `face_number` from the left, counted from 1, or None if no number is given."""
    if face_number is None:
        return None
    from ..localization import locate_all

    faces = sorted(locate_all(path, **detection_options), key=get_horizontal_position)
    if face_number > len(faces):
        raise InputError(f"{path}: there is no face {face_number}; faces found: {len(faces)}")
    return faces[face_number - 1]
