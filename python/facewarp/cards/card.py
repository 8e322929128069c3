"""Rendering one photo as one card."""

import bisect
import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._typing import ImageArray
from .._validation import validate_number, validate_path
from ..errors import InputError, InputTypeError
from ..imaging.color import Fill, parse_color
from ..imaging.geometry import rot90_shape
from ..io import atomic
from ..io.discovery import PathLike
from ..io.images import ImageLike, encode_image, read_image, read_rgb
from ..localization import SECOND_FACE_SIZE_RATIO, Face, Outline, Pipeline, Quality, align, locate_all, outline, quality
from ..localization.alignment import compute_valid_columns, estimate_eye_transform
from ..localization.api import Appearance, raise_no_face
from ..localization.external_matte import MatteModel
from ..localization.face import validate_face
from ..localization.matting import composite_over_color
from . import checks
from .background import Background, VisibleEdges, find_visible_edges
from .faults import Reason, Status, compute_status, sort_reasons
from .formats import Format, resolve_format
from .framing import Framing, Head, compute_framing, validate_framing
from .sheets import encode_sheet

FILE_TYPES = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF", ".bmp": "BMP"}
EXTEND = "extend"

_BYTES_PER_KB = 1000
_DEFAULT_JPEG_QUALITY = 92
_LOWER_JPEG_QUALITIES = range(_DEFAULT_JPEG_QUALITY - 2, 9, -2)
_HIGHER_JPEG_QUALITIES = range(_DEFAULT_JPEG_QUALITY + 1, 101)
# Below this confidence, a second face counts only if its eyes were refined: a collar can be detected as a profile.
_MIN_UNREFINED_CONFIDENCE = 0.95
_MAX_INVISIBLE_COLOR_DIFFERENCE = 6  # of 255
_WHITE = 255, 255, 255


@dataclass(frozen=True, eq=False)
class Card:
    """A card image, with the measurements and faults of its photo.

    Attributes
    ----------
    pixels : ndarray of shape (H, W, 3), dtype uint8
        The card, in sRGB.
    format : Format
    face : Face
    quality : Quality
        Its `padded` is the fraction of this card that lies outside the photo.
    reasons : tuple of Reason
        Most severe first.
    framing : Framing
    head_mm : float or None
        The distance from chin to crown on paper. None if the format has no resolution.
    upright_size_wh : (int, int)
        The photo's width and height in pixels, after the face's rotation.
    source : Path or None
        The photo's file, if it came from one.
    """

    pixels: ImageArray = dataclasses.field(repr=False)
    format: Format
    face: Face
    quality: Quality
    reasons: tuple[Reason, ...]
    framing: Framing
    head_mm: float | None
    upright_size_wh: tuple[int, int]
    source: Path | None = None

    @property
    def status(self) -> Status:
        """The most severe status among `reasons`: "ok", "review" or "reject"."""
        return compute_status(self.reasons)

    def encode(self, suffix: str = ".jpg", max_kb: float | None = None, *, sheet: str | None = None) -> bytes:
        """Encode the card as a file whose only metadata is its resolution.

        Parameters
        ----------
        suffix : str
            The file extension: ".jpg", ".png", ".tif" or ".bmp"; for a sheet, ".pdf" or ".jpg".
        max_kb : float, optional
            The maximum size in units of 1,000 bytes. A JPEG file gets the highest quality that fits. It also keeps
            to the format's `kb_range`.
        sheet : str, optional
            A paper, such as "4x6in" or "a4". The result is then that paper, filled with copies of the card.

        Returns
        -------
        bytes

        Raises
        ------
        InputError
            If an argument is invalid, or the file cannot be made small enough.
        """
        if not isinstance(suffix, str):
            raise InputTypeError(f"suffix must be a string, got {suffix!r}")
        if sheet is not None:
            if max_kb is not None:
                raise InputError(f"`max_kb` does not apply to a sheet, which is for printing, got {max_kb!r}")
            return encode_sheet(self.pixels, self.format, sheet, suffix)
        if not (file_type := FILE_TYPES.get(suffix.lower())):
            raise InputError(f"a card's file type must be one of {', '.join(FILE_TYPES)}, got {suffix!r}")
        min_kb, format_max_kb = (file_type == "JPEG" and self.format.kb_range) or (0, math.inf)
        limit_kb = min(validate_max_kb(max_kb) or math.inf, format_max_kb)
        tags: dict[str, Any] = {"dpi": (self.format.dpi,) * 2} if self.format.dpi else {}

        @functools.cache
        def encode_jpeg(jpeg_quality: int) -> bytes:
            options: dict[str, Any] = {"optimize": jpeg_quality < _DEFAULT_JPEG_QUALITY}
            if jpeg_quality > _DEFAULT_JPEG_QUALITY:
                options["subsampling"] = "4:4:4"
            return encode_image(self.pixels, "JPEG", quality=jpeg_quality, **options, **tags)

        def is_within_limit(jpeg_quality: int) -> bool:
            return len(encode_jpeg(jpeg_quality)) <= limit_kb * _BYTES_PER_KB

        if file_type != "JPEG":
            data = encode_image(self.pixels, file_type, **tags)
        elif is_within_limit(_DEFAULT_JPEG_QUALITY):
            data = encode_jpeg(_DEFAULT_JPEG_QUALITY)
            for jpeg_quality in _HIGHER_JPEG_QUALITIES:
                if len(data) >= min_kb * _BYTES_PER_KB or not is_within_limit(jpeg_quality):
                    break
                data = encode_jpeg(jpeg_quality)
        else:
            index = bisect.bisect(_LOWER_JPEG_QUALITIES, False, key=is_within_limit)
            data = encode_jpeg(_LOWER_JPEG_QUALITIES[min(index, len(_LOWER_JPEG_QUALITIES) - 1)])
        if len(data) > limit_kb * _BYTES_PER_KB:
            size_kb = math.ceil(len(data) / _BYTES_PER_KB)
            raise InputError(f"as {file_type} the card needs {size_kb} kB, but `max_kb` is {limit_kb:g}")
        return data

    def save(
        self, path: PathLike, max_kb: float | None = None, *, sheet: str | None = None, overwrite: bool = False
    ) -> None:
        """Write the card atomically, with no more permissions than its photo has.

        Parameters
        ----------
        path : path
            Its extension selects the file type.
        max_kb, sheet
            As for `encode`.
        overwrite : bool
            Whether to replace a different file at `path`. The photo itself is never replaced.

        Raises
        ------
        InputError
            As for `encode`.
        FileError
            If the file cannot be written.
        """
        path = validate_path("path", path)
        data = self.encode(path.suffix, max_kb, sheet=sheet)
        sources = [self.source] if self.source else []
        atomic.validate_outputs_are_not_inputs(sources, [path])
        atomic.write_file(path, data, overwrite=overwrite, sources=sources)

    def _repr_png_(self) -> bytes:
        return self.encode(".png")


class _Composite(NamedTuple):
    image: ImageArray
    background: Background
    padded_fraction: float
    is_padding_invisible: bool


def make_card(
    photo: ImageLike,
    format: str | Format = "token",
    *,
    face: Face | None = None,
    framing: Framing | None = None,
    fill: Fill = EXTEND,
    background: Fill = None,
    matte_model: MatteModel = None,
    pipeline: Pipeline = "default",
    appearance: Appearance = None,
) -> Card:
    """Frame, render and check the card of one face.

    Parameters
    ----------
    photo : path, file object, bytes, PIL image or ndarray of shape (H, W) or (H, W, 3)
    format : str or Format
        A name for `card_format`, or its result.
    face : Face, optional
        The default is the highest-ranked detection.
    framing : Framing, optional
        The default is the format's, moved within its tolerances to stay inside the photo.
    fill : "extend", color or None
        The padding outside the photo. "extend" continues a plain background, and None repeats the edge pixels. A
        color is a gray level, (r, g, b), a name or "#rrggbb".
    background : color, optional
        Replaces everything but the person. An uncertain matte gives the status "review".
    matte_model : str or path, optional
        A MODNet-style ONNX file or its Hugging Face URL, which replaces the bundled matting network. For many calls,
        pass the result of `localization.load_matte_model`.
    pipeline : {"default", "paper"}
        The face detector.
    appearance : AppearanceModel or path, optional
        As for `locate`.

    Returns
    -------
    Card

    Raises
    ------
    NoFaceError
        If `face` is None and no face is detected.
    InputError
        If an argument is invalid, or the photo cannot be decoded.
    """
    format = resolve_format(format)
    fill_mode = parse_fill(fill)
    background_color = parse_color("background", background)
    framing = None if framing is None else validate_framing(framing)
    image = read_image(photo)
    has_manual_eyes = face is not None
    faces = locate_all(image, min_relative_size=SECOND_FACE_SIZE_RATIO, pipeline=pipeline, appearance=appearance)
    if face is None and not faces:
        raise_no_face(photo)
    face = faces[0] if face is None else _copy_detected_mouth(validate_face(face), faces)
    confident_faces = [other for other in faces if other.refined or other.confidence > _MIN_UNREFINED_CONFIDENCE]
    measurements = quality(image, face, confident_faces)

    segmentation = outline(image, face, matte_model=matte_model)
    shape_hw = rot90_shape(image.shape, face.rotation // 90)
    head = Head.from_face(face, segmentation)
    framing = framing or compute_framing(format, face, head, shape_hw)
    edges = find_visible_edges(framing, format.size, segmentation, shape_hw)
    composite = _composite_card(image, face, segmentation, format, framing, edges, fill_mode, background_color)
    measurements = dataclasses.replace(measurements, padded=composite.padded_fraction)

    scale = format.size[1] / framing.height
    visible_padding = 0 if composite.is_padding_invisible else composite.padded_fraction
    reasons = [
        *checks.check_face(image, face, measurements, composite.background, scale, has_manual_eyes),
        *checks.check_framing(format, head.height / framing.height, segmentation, edges, visible_padding),
        *checks.check_background(composite.background, is_replaced=background_color is not None),
    ]
    return Card(
        composite.image,
        format,
        face,
        measurements,
        sort_reasons(checks.suppress_side_effects([reason for reason in reasons if reason.fault in format.checks])),
        framing,
        format.convert_to_mm(head.height / framing.height * format.size[1]),
        (shape_hw[1], shape_hw[0]),
        Path(photo).absolute() if isinstance(photo, str | os.PathLike) else None,
    )


def parse_fill(fill: Fill) -> str | tuple[int, ...] | None:
    """Return `EXTEND`, an (r, g, b) color or None for the `fill` of `make_card`, or raise `InputError`."""
    return EXTEND if isinstance(fill, str) and fill.lower() == EXTEND else parse_color("fill", fill)


def validate_max_kb(max_kb: object) -> float | None:
    """Return `max_kb` as a float, or None for None. Raises `InputError` unless it is a positive number."""
    return None if max_kb is None else validate_number("max_kb", max_kb, 0, exclude_minimum=True)


def _copy_detected_mouth(face: Face, detections: Sequence[Face]) -> Face:
    """Complete manually placed eyes with the mouth and the yaw of the detection that they lie on."""
    for other in detections if "mouth" in face.guessed else ():
        is_near = abs(other.transform.origin - face.transform.origin) < 0.5 * other.size
        if is_near and other.rotation == face.rotation and "mouth" not in other.guessed:
            return dataclasses.replace(face, mouth=other.mouth, yaw=other.yaw, guessed=())
    return face


def _composite_card(
    image: ImageArray,
    face: Face,
    segmentation: Outline,
    format: Format,
    framing: Framing,
    edges: VisibleEdges,
    fill: str | tuple[int, ...] | None,
    background_color: tuple[int, ...] | None,
) -> _Composite:
    eyes = framing.project_eyes(face, format.size)
    aligned, padded_fraction = align(image, face, format.size, eyes, None)
    card = read_rgb(aligned)
    background = Background(card, framing, segmentation, rot90_shape(image.shape, face.rotation // 90))
    if not (padded_fraction or background_color):
        return _Composite(card, background, padded_fraction, True)

    transform = estimate_eye_transform(image.shape, face, eyes)
    first_columns, last_columns = compute_valid_columns(image.shape, transform, format.size)
    columns = np.arange(format.size[0])
    padding_mask = (columns < first_columns[:, None]) | (columns > last_columns[:, None])
    is_invisible = not any(edges.values()) and (not edges or bool(background_color) or checks.is_plain(background))
    # A reviewer may accept slight padding, so it is blended in too. More is left blank, to be unmistakable.
    is_blended = is_invisible or checks.is_padding_slight(edges, padded_fraction)
    if background_color:
        matte = segmentation.aligned_matte(card, eyes)
        unit = face.size * format.size[1] / framing.height
        card = composite_over_color(card, matte if is_blended else matte * ~padding_mask, background_color, unit)
    elif isinstance(fill, tuple):
        if is_invisible:
            is_invisible = np.abs(background.colors[padding_mask] - fill).mean() < _MAX_INVISIBLE_COLOR_DIFFERENCE
        card[padding_mask] = fill
    elif fill == EXTEND and not is_blended:
        card[padding_mask] = _WHITE
    elif fill == EXTEND and edges:
        card = background.extend_into(padding_mask, segmentation.aligned_matte(card, eyes))
    return _Composite(card, background, padded_fraction, bool(is_invisible))
