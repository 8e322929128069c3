"""The training set of an appearance model: landmark schemes, and the validation of annotations."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._validation import validate_list
from ...errors import InputError, InputTypeError
from ...imaging.geometry import ComplexPoints, to_complex
from ...io.images import ImageLike
from ...io.pts import read_pts

MIN_EXAMPLES = 5


class Markup(NamedTuple):
    """A landmark scheme, as zero-based indices.

    The two eyes define the model's coordinate system. For another object, give any two well-separated landmarks, each
    as a pair of equal indices.

    Attributes
    ----------
    region : tuple of int
        The landmarks to model. The corners are always included.
    left_corners, right_corners : (int, int)
        The two corners of the image-left and of the image-right eye.
    """

    region: tuple[int, ...]
    left_corners: tuple[int, int]
    right_corners: tuple[int, int]


MARKUPS = {
    189: Markup((*range(18, 50), *range(71, 87), 50, 52, 56, 58), (18, 22), (23, 27)),
    68: Markup((*range(17, 30), *range(36, 48)), (36, 39), (42, 45)),
}
"""The eye regions of the Face Research Lab's scheme and of Multi-PIE's and 300-W's, by number of landmarks."""


class TrainingSet(NamedTuple):
    """M photos, each with a name for error messages and N modeled landmarks."""

    photos: list[ImageLike]
    names: list[str]
    landmarks: ComplexPoints
    """Of shape (M, N), in pixels."""
    corners: NDArray[np.intp]
    """Of shape (2, 2): the indices among the N of each eye's corners."""


def load_training_set(
    photos: Iterable[ImageLike],
    landmarks: Iterable[Any] | None,
    markup: Markup | None,
    region: Sequence[int] | Literal["all"] | None,
) -> TrainingSet:
    """Read and validate the annotations. The parameters are those of `AppearanceModel.train`."""
    if isinstance(photos, bytes | os.PathLike):
        raise InputTypeError(f"photos must be a list of photos, got one {type(photos).__name__}")
    photo_list: list[Any] = validate_list("photos", photos, object)
    if landmarks is None:
        if not all(isinstance(photo, str | os.PathLike) for photo in photo_list):
            raise InputError("photos that are not files need landmarks=")
        landmarks = [Path(os.path.splitext(photo)[0] + ".pts") for photo in photo_list]  # noqa: PTH122 (any name works)
    sources = validate_list("landmarks", landmarks, object)
    if len(sources) != len(photo_list) or len(photo_list) < MIN_EXAMPLES:
        raise InputError(
            f"training needs landmarks for at least {MIN_EXAMPLES} photos, got {len(sources)} for {len(photo_list)}"
        )
    names, point_sets = zip(*(_read_landmarks(source, number) for number, source in enumerate(sources, 1)), strict=True)
    point_count = len(point_sets[0])
    for name, points in zip(names, point_sets, strict=True):
        if len(points) != point_count:
            raise InputError(f"{name} has {len(points)} points, but {names[0]} has {point_count}")

    if markup is None and (markup := MARKUPS.get(point_count)) is None:
        raise InputError(f"{names[0]}: pass markup= to say which of the {point_count} points are the eyes")
    if not isinstance(markup, Markup):
        raise InputTypeError(f"markup must be a Markup, got {type(markup).__name__}")
    corners = [_validate_indices("markup", eye, point_count) for eye in (markup.left_corners, markup.right_corners)]
    if any(len(eye) != 2 for eye in corners):
        raise InputError(f"markup must give two corners for each eye, got {corners}")
    if isinstance(region, str) and region == "all":
        region = range(point_count)
    modeled = _validate_indices("region", markup.region if region is None else region, point_count)
    indices = sorted({*modeled, *corners[0], *corners[1]})
    return TrainingSet(photo_list, list(names), np.array(point_sets)[:, indices], np.searchsorted(indices, corners))


def _validate_indices(name: str, indices: object, point_count: int) -> list[int]:
    values: list[Any] = validate_list(name, indices, object)
    for index in values:
        if not isinstance(index, int | np.integer) or not 0 <= index < point_count:
            raise InputError(f"{name} has the index {index!r}, which is not among the {point_count} points")
    return list(map(int, values))


def _read_landmarks(source: Any, number: int) -> tuple[str, ComplexPoints]:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source), read_pts(source)
    try:
        points = np.asarray(source, float)
        if points.ndim == 2 and points.shape[1] == 2 and np.isfinite(points).all():
            return f"example {number}", to_complex(points)
    except TypeError, ValueError:
        pass
    raise InputError(f"example {number}: landmarks must be a .pts file or an (N, 2) array of finite numbers")
