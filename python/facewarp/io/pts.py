"""Landmark files in the ibug `.pts` format."""

import re

import numpy as np

from ..errors import InputError
from ..imaging.geometry import ComplexPoints, to_complex
from .discovery import PathLike, read_bytes

MAX_PTS_BYTES = 1_000_000


def read_pts(path: PathLike) -> ComplexPoints:
    """Read the landmarks of a .pts file.

    Returns
    -------
    points : ndarray of shape (N,), complex
        x + iy, converted from the file's 1-based pixels to 0-based ones.

    Raises
    ------
    InputError
        If the file is malformed or exceeds `MAX_PTS_BYTES`.
    FileError
        If it can't be read.
    """
    header, _, rest = read_bytes(path, MAX_PTS_BYTES).partition(b"{")
    body, closed, _ = rest.partition(b"}")
    count = re.search(rb"n_points\s*:\s*(\d{1,9})", header, re.IGNORECASE)
    if not (count and closed):
        raise InputError(f"{path}: a .pts file has a line 'n_points: N', then its points between {{ and }}")
    try:
        numbers = np.array([float(word) for word in re.findall(rb"[^\s,;]+", body)])
    except ValueError as error:
        raise InputError(f"{path}: a coordinate is not a number") from error
    if len(numbers) != 2 * int(count[1]):
        raise InputError(f"{path}: {int(count[1])} points are declared, but {len(numbers)} coordinates follow")
    if not np.isfinite(numbers).all():
        raise InputError(f"{path}: a coordinate is NaN or infinite")
    return to_complex(numbers.reshape(-1, 2) - 1)
