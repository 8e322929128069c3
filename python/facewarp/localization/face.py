"""The `Face` record, and the coordinate systems that it uses."""

from __future__ import annotations  # inspect.signature must work without importing Matplotlib

import cmath
import math
import numbers
import reprlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from .._typing import FloatArray, ImageArray
from ..errors import InputError, InputTypeError
from ..imaging.geometry import Point, SimilarityTransform, rot90_point, rot90_shape, to_xy, to_xy_array
from ..io.images import ImageLike, encode_image, read_image

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

type Eyes = Sequence[Sequence[float]]
"""((x, y), (x, y)), with the image-left eye first."""
type Box = tuple[int, int, int, int]

EYE_TO_MOUTH_RATIO = 1.1
"""The distance from the eye line to the mouth of an average face, in eye distances."""
LANDMARK_NAMES = ("left_eye", "right_eye", "mouth")
BOX_SIDE = 2.4
"""The side of `Face.box`, in face units."""
MAX_ROLL_DEGREES = 55
"""A face with a larger roll counts as turned by a quarter."""
DEFERRED: Any = ...
"""The value for a field of `Face` that the eye network computes on first use."""

_CENTER_OFFSET = 0.35  # the face's origin, as a fraction of the way from the eyes to the mouth
_NOSE_OFFSET, _MOUTH_HALF_WIDTH = 0.55, 0.41  # of an average face: such a fraction, and face units
_MAX_COORDINATE = 1e9
_JSON_FIELDS = (*LANDMARK_NAMES, "box", "confidence", "refined", "guessed", "rotation", "roll", "yaw")


class Measurements(Protocol):
    """The results of the eye and attribute networks for a detected face. Each is computed on first use."""

    @property
    def pupils(self) -> tuple[Point, Point]:
        """The pupil centers."""

    @property
    def pitch(self) -> float:
        """The head's pitch in degrees."""

    @property
    def thumbnail(self) -> ImageArray:
        """The face's box, at most 96 pixels on a side."""


class _DeferrableField:
    """A descriptor for a field of `Face`. If the field is `DEFERRED`, it reads the face's `measurements`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, face: Face | None, owner: type) -> Any:
        if face is None:
            return self
        value = vars(face)[self._name]
        return getattr(face.measurements, self._name) if value is DEFERRED else value

    def __set__(self, face: Face, value: Any) -> None:
        vars(face)[self._name] = value


@dataclass(frozen=True)
class Evidence:
    """Intermediate results that `Face.plot` draws, in the upright image. Points are x + iy."""

    candidates: tuple[Box, ...] = ()
    parts: tuple[complex, ...] = ()
    symmetry_line: tuple[complex, ...] = ()
    fitted_shape: tuple[complex, ...] = ()


@dataclass(frozen=True)
class Face:
    """A face in a photo.

    `bbox` and `landmarks` are in the image as viewed. Every other coordinate is in the upright image, which is the
    photo turned by `rotation`. Points are (x, y) in full-size pixels, and left is the image's left.

    Attributes
    ----------
    left_eye, right_eye, mouth : (float, float)
        The midpoint of each part's corners.
    box : (int, int, int, int)
        A square around the face as (x, y, width, height), clipped to the image.
    confidence : float
        From 0 to 1.
    refined : bool
        Whether the eye network placed both eyes.
    guessed : tuple of str
        Those of "left_eye", "right_eye" and "mouth" that are hidden or outside the image, and were inferred.
    rotation : {0, 90, 180, 270}
        The counterclockwise turn in degrees that sets the photo upright.
    yaw : float
        Degrees that the head is turned to the image's right. A profile is near ±90.
    """

    left_eye: Point
    right_eye: Point
    mouth: Point
    box: Box
    confidence: float = 1.0
    refined: bool = False
    guessed: tuple[str, ...] = ()
    rotation: int = 0
    yaw: float = 0.0
    evidence: Evidence = field(default=Evidence(), repr=False, compare=False)
    measurements: Measurements | None = field(default=None, repr=False, compare=False)
    viewed_geometry: tuple[Box, Sequence[complex]] | None = field(default=None, repr=False, compare=False)
    _cache: dict[str, tuple[int, Any]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def from_eyes(cls, left: Sequence[float], right: Sequence[float], *, rotation: int = 0) -> Face:
        """Create a face from known eye positions.

        Parameters
        ----------
        left, right : (float, float)
            The eye centers as (x, y), in the photo after it is turned by `rotation`.
        rotation : {0, 90, 180, 270}
            The counterclockwise turn in degrees that sets the photo upright.

        Returns
        -------
        Face
            Its mouth is inferred. Its box is not clipped at the right or the bottom, as the photo's size is unknown.

        Raises
        ------
        InputError
            If the eyes are swapped, less than a pixel apart or not finite, or `rotation` has another value.
        """
        left_eye, right_eye = validate_eyes((left, right))
        if not isinstance(rotation, numbers.Real) or rotation not in (0, 90, 180, 270):
            raise InputError(f"rotation must be 0, 90, 180 or 270, got {reprlib.repr(rotation)}")
        if (left_eye - right_eye).real > abs((left_eye - right_eye).imag):
            raise InputError(f"the eyes seem swapped: the image-left eye must come first, got {to_xy(left_eye)}")
        mouth = (left_eye + right_eye) / 2 + 1j * EYE_TO_MOUTH_RATIO * (right_eye - left_eye)
        box = compute_face_box(estimate_face_transform(left_eye, right_eye, mouth))
        return cls(to_xy(left_eye), to_xy(right_eye), to_xy(mouth), box, guessed=("mouth",), rotation=int(rotation))

    @property
    def bbox(self) -> Box:
        """The bounding box as (left, top, right, bottom) in the image as viewed: ``image[top:bottom, left:right]``."""
        return self._get_viewed_geometry()[0]

    @property
    def landmarks(self) -> FloatArray:
        """The eyes, the nose tip and the mouth corners, of shape (5, 2), as (x, y) in the image as viewed.

        The eyes are the detector's estimates, which are less precise than `left_eye` and `right_eye`. The nose tip and
        the mouth corners are those of an average face with these eyes and this mouth. A landmark can lie outside the
        image.
        """
        return to_xy_array(np.array(self._get_viewed_geometry()[1]))

    @property
    def eye_distance(self) -> float:
        """The distance between the eyes in pixels."""
        return math.dist(self.left_eye, self.right_eye)

    @property
    def roll(self) -> float:
        """The clockwise tilt of the eye line in degrees."""
        return math.degrees(cmath.phase(complex(*self.right_eye) - complex(*self.left_eye)))

    @property
    def size(self) -> float:
        """The face unit: about the eye distance in pixels that the face would have if seen from the front."""
        return self.transform.scale

    @property
    def transform(self) -> SimilarityTransform:
        """The transform from face units to pixels of the upright image."""
        return estimate_face_transform(complex(*self.left_eye), complex(*self.right_eye), complex(*self.mouth))

    @property
    def pupils(self) -> tuple[Point, Point]:
        """The pupil centers. A hidden pupil, or one of a face from `from_eyes`, is at its eye's center."""
        return (self.left_eye, self.right_eye) if self.measurements is None else self.measurements.pupils

    @property
    def pitch(self) -> float:
        """Degrees that the head is raised. It is 0 for a face from `from_eyes`."""
        return 0.0 if self.measurements is None else self.measurements.pitch

    @property
    def thumbnail(self) -> ImageArray | None:
        """The image inside `box`, at most 96 pixels on a side. It is None for a face from `from_eyes`."""
        return None if self.measurements is None else self.measurements.thumbnail

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and `roll` as JSON values, with `bbox` and `landmarks` if the face was detected."""
        return to_json_values(self, _JSON_FIELDS + (("bbox", "landmarks") if self.viewed_geometry else ()))

    def get_cached[Result](self, name: str, key: int, compute: Callable[[], Result]) -> Result:
        """Return the result that is cached under `name`, calling `compute` unless it was stored with this `key`."""
        entry = self._cache.get(name)
        if entry is None or entry[0] != key:
            entry = self._cache[name] = key, compute()
        return entry[1]

    def plot(self, photo: ImageLike, ax: Axes | None = None) -> Figure:
        """Draw the face and the detector's intermediate results on the upright image.

        Parameters
        ----------
        photo : ImageLike
            The photo that the face was found in.
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default there is a new figure.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from .plotting import plot_face

        parts = {name: complex(*getattr(self, name)) for name in LANDMARK_NAMES}
        points = {
            "symmetry line": self.evidence.symmetry_line,
            "detected parts": self.evidence.parts,
            "fitted shape": self.evidence.fitted_shape,
            "eyes and mouth": [point for name, point in parts.items() if name not in self.guessed],
            "guessed": [parts[name] for name in self.guessed],
        }
        title = f"confidence {self.confidence:.2f}, roll {round(self.roll)}°, yaw {round(self.yaw)}°"
        title += f", photo turned by {self.rotation}°" if self.rotation else ""
        boxes = {"candidates": self.evidence.candidates, "face": [self.box]}
        return plot_face(upright(photo, self), boxes, points, title, ax)

    def _get_viewed_geometry(self) -> tuple[Box, Sequence[complex]]:
        if self.viewed_geometry:
            return self.viewed_geometry
        if self.rotation:
            raise InputError(f"a face from eyes with rotation={self.rotation} has no position in the image as viewed")
        x, y, width, height = self.box
        parts = complex(*self.left_eye), complex(*self.right_eye), complex(*self.mouth)
        return (x, y, x + width, y + height), infer_landmarks(*parts)

    def _repr_png_(self) -> bytes | None:
        return None if self.thumbnail is None else encode_image(self.thumbnail, "PNG")


for _name in "left_eye", "right_eye", "refined", "guessed":
    setattr(Face, _name, _DeferrableField(_name))


def estimate_face_transform(left_eye: complex, right_eye: complex, mouth: complex) -> SimilarityTransform:
    """Return the transform from face coordinates to pixels. Its unit is the frontal eye distance.

    The mouth contributes to the scale, because yaw shortens the eye distance but not the eye-to-mouth distance.
    """
    eye_midpoint = (left_eye + right_eye) / 2
    horizontal = right_eye - left_eye
    vertical = (mouth - eye_midpoint) / (1j * EYE_TO_MOUTH_RATIO)
    direction = horizontal + vertical or 1
    scale = max(abs(vertical), (abs(horizontal) + abs(vertical)) / 2)
    center = eye_midpoint + _CENTER_OFFSET * (mouth - eye_midpoint)
    return SimilarityTransform(center, scale * direction / abs(direction))


def infer_landmarks(left_eye: complex, right_eye: complex, mouth: complex) -> list[complex]:
    """Return five landmarks, with the nose tip and the mouth corners of an average face."""
    eye_midpoint, half_mouth = (left_eye + right_eye) / 2, _MOUTH_HALF_WIDTH * (right_eye - left_eye)
    nose = eye_midpoint + _NOSE_OFFSET * (mouth - eye_midpoint)
    return [left_eye, right_eye, nose, mouth - half_mouth, mouth + half_mouth]


def count_quarter_turns(direction: complex, preferred: int = 0) -> int:
    """Return the counterclockwise quarter turns that level an eye line's `direction`. A mere tilt keeps `preferred`."""
    roll = math.degrees(cmath.phase(direction / 1j**preferred))
    return preferred if abs(roll) < MAX_ROLL_DEGREES else (preferred + round(roll / 90)) % 4


def is_overlapping(first: SimilarityTransform, second: SimilarityTransform) -> bool:
    """Return whether two face transforms are too close together to belong to different faces."""
    return abs(first.origin - second.origin) < 0.95 * max(first.scale, second.scale)


def upright(photo: ImageLike, face: Face) -> ImageArray:
    """Turn a photo by `face.rotation`.

    Parameters
    ----------
    photo : ImageLike
        The photo that the face was found in.
    face : Face

    Returns
    -------
    ndarray of shape (H, W) or (H, W, 3), dtype uint8
        The upright image, which the face's eyes, mouth and `box` refer to.
    """
    return np.ascontiguousarray(np.rot90(read_image(photo), validate_face(face).rotation // 90))


def unrotate_point(point: Point, face: Face, shape_hw: tuple[int, ...]) -> complex:
    """Map a point of the upright image to the image as viewed, which has `shape_hw`."""
    quarter_turns = face.rotation // 90
    return rot90_point(complex(*point), rot90_shape(shape_hw, quarter_turns), -quarter_turns)


def unrotate_landmarks(face: Face, shape_hw: tuple[int, ...]) -> list[complex]:
    """Return the left eye, the right eye and the mouth in the image as viewed, which has `shape_hw`."""
    return [unrotate_point(point, face, shape_hw) for point in (face.left_eye, face.right_eye, face.mouth)]


def to_viewed_dict(face: Face, shape_hw: tuple[int, ...]) -> dict[str, Any]:
    """Return `Face.to_dict` with every coordinate in the image as viewed, which has `shape_hw`."""
    x, y, width, height = face.box
    corners = [unrotate_point(corner, face, shape_hw) for corner in ((x, y), (x + width - 1, y + height - 1))]
    (left, top), (right, bottom) = np.sort(to_xy_array(np.array(corners)), axis=0).astype(int).tolist()
    points = to_xy_array(np.array(unrotate_landmarks(face, shape_hw))).tolist()
    box = [left, top, right - left + 1, bottom - top + 1]
    return face.to_dict() | dict(zip(LANDMARK_NAMES, points, strict=True)) | {"box": box}


def clip_bbox(center: complex, size_wh: tuple[float, float], shape_hw: Sequence[float]) -> Box:
    """Return (left, top, right, bottom) of a box, clipped to the image and at least one pixel large."""
    x, y, (width, height) = center.real + 0.5, center.imag + 0.5, size_wh
    left = round(min(max(x - width / 2, 0), shape_hw[1] - 1))
    top = round(min(max(y - height / 2, 0), shape_hw[0] - 1))
    right, bottom = round(min(x + width / 2, shape_hw[1])), round(min(y + height / 2, shape_hw[0]))
    return left, top, max(right, left + 1), max(bottom, top + 1)


def compute_face_box(transform: SimilarityTransform, shape_hw: Sequence[float] = (math.inf, math.inf)) -> Box:
    """Return the square around a face as (x, y, width, height), clipped to the image."""
    side = BOX_SIDE * transform.scale
    left, top, right, bottom = clip_bbox(transform.origin, (side, side), shape_hw)
    return left, top, right - left, bottom - top


def to_json_values(record: object, names: Iterable[str]) -> dict[str, Any]:
    """Return the named attributes, with lists for tuples and Python's numbers for NumPy's."""
    return {name: np.asarray(getattr(record, name)).tolist() for name in names}


def validate_face(face: Face) -> Face:
    """Return `face`, or raise `InputTypeError` if it is not a `Face`."""
    if not isinstance(face, Face):
        raise InputTypeError(f"face must be a Face from locate() or Face.from_eyes(), got {type(face).__name__}")
    return face


def validate_eyes_in_bounds(face: Face, shape_hw: tuple[int, ...]) -> None:
    """Raise `InputError` unless both eyes lie in the photo, which has `shape_hw` as viewed."""
    height, width = rot90_shape(shape_hw, validate_face(face).rotation // 90)
    if not all(-0.5 <= x <= width - 0.5 and -0.5 <= y <= height - 0.5 for x, y in (face.left_eye, face.right_eye)):
        raise InputError(f"the eyes at {face.left_eye} and {face.right_eye} are not inside the {width}×{height} image")


def validate_eyes(eyes: Any) -> tuple[complex, complex]:
    """Return `eyes` as complex points. Raises `InputError` unless they are two finite points a pixel or more apart."""
    try:
        (left_x, left_y), (right_x, right_y) = eyes
    except (TypeError, ValueError) as error:
        raise InputError(f"eyes must be two points, ((x, y), (x, y)), got {reprlib.repr(eyes)}") from error
    coordinates = left_x, left_y, right_x, right_y
    if not all(isinstance(value, numbers.Real) for value in coordinates):
        raise InputTypeError(f"the eyes' coordinates must be numbers, got {reprlib.repr(eyes)}")
    if not all(abs(value) < _MAX_COORDINATE for value in coordinates):
        raise InputError(f"the eyes' coordinates must be finite and within an image, got {eyes!r}")
    left, right = complex(left_x, left_y), complex(right_x, right_y)
    if abs(right - left) < 1:
        raise InputError(f"the eyes must be at least a pixel apart, got {to_xy(left)} and {to_xy(right)}")
    return left, right
