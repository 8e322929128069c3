"""The public functions that find faces in a photo, and crop them."""

import os
from collections.abc import Iterator
from typing import Literal, NoReturn

from .._typing import ImageArray
from .._validation import validate_choice
from ..errors import InputError, InputTypeError, NoFaceError
from ..imaging.color import Fill
from ..imaging.geometry import to_xy
from ..imaging.resample import warp_similarity
from ..io.images import ImageLike, get_photo_path, read_image
from .alignment import CROP_EYE_DISTANCE, CROP_EYE_MIDPOINT, CROP_SIZE_WH, align, estimate_eye_transform, token_layout
from .detector import DetectorConfig
from .face import Eyes, Face, validate_eyes, validate_face
from .paper.appearance import AppearanceModel
from .paper.cascade import detect_face_candidates
from .paper.voting import load_part_models
from .pipelines import create_face, fit_appearance, iter_detected_faces, iter_voted_faces

type Pipeline = Literal["default", "paper"]
type Appearance = AppearanceModel | str | os.PathLike[str] | None


def locate(
    photo: ImageLike,
    *,
    min_face_size: float | None = None,
    min_confidence: float | None = None,
    pipeline: Pipeline = "default",
    appearance: Appearance = None,
) -> Face:
    """Find the main face: among confident detections, one that is large and central.

    The search ends as soon as no smaller face could be the main one, so a portrait's megapixels don't set its cost.

    Parameters
    ----------
    photo : ImageLike
        A path, file object, bytes, PIL image, or array of shape (H, W) or (H, W, 3) in RGB.
    min_face_size, min_confidence, pipeline, appearance
        See `locate_all`.

    Returns
    -------
    Face
        The first face of `locate_all`.

    Raises
    ------
    NoFaceError
        If there is no face.
    InputError
        If the photo can't be read, or an option is out of range.
    """
    config = DetectorConfig(min_face_size=min_face_size, min_confidence=min_confidence)
    return next(_iter_faces(photo, config, pipeline, appearance), None) or raise_no_face(photo)


def locate_all(
    photo: ImageLike,
    *,
    min_face_size: float | None = None,
    min_confidence: float | None = None,
    min_relative_size: float = 0,
    pipeline: Pipeline = "default",
    appearance: Appearance = None,
) -> list[Face]:
    """Find every face.

    Parameters
    ----------
    photo : ImageLike
        A path, file object, bytes, PIL image, or array of shape (H, W) or (H, W, 3) in RGB.
    min_face_size : float, optional
        The height in pixels of the smallest face to find, at least 12. The time falls with its square. The default is
        24, or √(width × height) / 150 if that is more: 46 in a 48-megapixel photo.
    min_confidence : float, optional
        The lowest `Face.confidence` to return, from 0 to 1. The default is 0.88.
    min_relative_size : float, default 0
        Skip faces smaller than this fraction of the main face. That saves most of the time on a portrait.
    pipeline : {"default", "paper"}
        "paper" is the method of Urschler et al.
    appearance : AppearanceModel or path, optional
        A model that places the eyes last, wherever it fits well.

    Returns
    -------
    list of Face
        The main face, then the others by decreasing confidence. It is empty if there is no face.

    Raises
    ------
    InputError
        If the photo can't be read, or an option is out of range.
    """
    config = DetectorConfig(
        min_face_size=min_face_size, min_confidence=min_confidence, min_relative_size=min_relative_size
    )
    return list(_iter_faces(photo, config, pipeline, appearance))


def locate_baseline(photo: ImageLike) -> Face:
    """Run the paper's baseline: the parts' mean positions in a Viola–Jones box, at OpenCV's default settings.

    Parameters
    ----------
    photo : ImageLike

    Returns
    -------
    Face
        All of its parts are `guessed`.

    Raises
    ------
    NoFaceError
        If the cascade finds no face.
    """
    image = read_image(photo)
    box, confidence = next(iter(detect_face_candidates(image, min_neighbors=3)), None) or raise_no_face(photo)
    return create_face(image, 0, box.apply_complex(load_part_models().means).tolist(), [False] * 3, confidence)


def normalize(
    photo: ImageLike,
    width: int = 240,
    eyes: Eyes | None = None,
    face: Face | None = None,
    fill: Fill = "white",
    *,
    pipeline: Pipeline = "default",
    appearance: Appearance = None,
) -> ImageArray:
    """Make the ICAO token image, in which the eyes are level and at fixed positions.

    Parameters
    ----------
    photo : ImageLike
    width : int, default 240
        In pixels, from 8 to 8,192. The height is ``width / 0.75``.
    eyes : array-like of shape (2, 2), optional
        Eye centers as (x, y), image-left eye first.
    face : Face, optional
        A face in `photo`. If `eyes` and `face` are None, the main face is used.
    fill : int, (r, g, b), str or None, default "white"
        The color outside the photo. None replicates its border.
    pipeline, appearance
        See `locate_all`.

    Returns
    -------
    ndarray of shape (height, width) or (height, width, 3), dtype uint8

    Raises
    ------
    NoFaceError
        If detection finds no face.
    InputError
        If both `eyes` and `face` are given, or an eye lies outside the photo.
    """
    layout = token_layout(width)
    return align(*load_image_and_face(photo, eyes, face, pipeline, appearance), *layout, fill).pixels


def crop(photo: ImageLike, eyes: Eyes | None = None, face: Face | None = None) -> ImageArray:
    """Crop a face from forehead to chin, as `warp` and `WarpClassifier` expect it.

    The crop is upright, and its scale doesn't change with the yaw.

    Parameters
    ----------
    photo : ImageLike
    eyes, face
        See `normalize`.

    Returns
    -------
    ndarray of shape (162, 136) or (162, 136, 3), dtype uint8

    Raises
    ------
    NoFaceError
        If detection finds no face.
    InputError
        If both `eyes` and `face` are given, or an eye lies outside the photo.
    """
    image, face = load_image_and_face(photo, eyes, face)
    offset = (complex(*face.right_eye) - complex(*face.left_eye)) / face.transform.axis * CROP_EYE_DISTANCE / 2
    crop_eyes = to_xy(CROP_EYE_MIDPOINT - offset), to_xy(CROP_EYE_MIDPOINT + offset)
    return warp_similarity(image, estimate_eye_transform(image.shape, face, crop_eyes), CROP_SIZE_WH)


def load_image_and_face(
    photo: ImageLike,
    eyes: Eyes | None,
    face: Face | None,
    pipeline: Pipeline = "default",
    appearance: Appearance = None,
) -> tuple[ImageArray, Face]:
    """Return the image, and the face that `eyes` or `face` gives, or else the main face."""
    face, image = resolve_face(eyes, face), read_image(photo)
    if face is None:
        face = next(_iter_faces(image, DetectorConfig(), pipeline, appearance), None) or raise_no_face(photo)
    return image, validate_face(face)


def resolve_face(eyes: Eyes | None, face: Face | None) -> Face | None:
    """Return the face that `eyes` or `face` gives. Raises `InputError` if both are given."""
    if eyes is not None and face is not None:
        raise InputError("pass eyes= or face=, not both")
    return face if eyes is None else Face.from_eyes(*map(to_xy, validate_eyes(eyes)))


def raise_no_face(photo: ImageLike, label: str = "") -> NoReturn:
    """Raise `NoFaceError`, naming the photo by its path or else by `label`."""
    name = get_photo_path(photo) or label
    raise NoFaceError(f"{name}: no face was found" if name else "no face was found")


def _iter_faces(photo: ImageLike, config: DetectorConfig, pipeline: Pipeline, appearance: Appearance) -> Iterator[Face]:
    is_paper = validate_choice("pipeline", pipeline, ("default", "paper")) == "paper"
    if isinstance(appearance, str | os.PathLike):
        appearance = AppearanceModel.load(appearance)
    elif not isinstance(appearance, AppearanceModel | None):
        raise InputTypeError(f"appearance must be an AppearanceModel or a path, got {type(appearance).__name__}")
    if is_paper:
        appearance = appearance or AppearanceModel.shipped()
    image = read_image(photo)
    for face in (iter_voted_faces if is_paper else iter_detected_faces)(image, config):
        yield fit_appearance(image, face, appearance) if appearance else face
