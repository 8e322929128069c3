"""The crops that the eye, attribute and matting networks read, and the mapping from their outputs to the image."""

import math
import zlib
from typing import Any, NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._typing import FloatArray, ImageArray
from ..errors import InputTypeError
from ..imaging.geometry import ComplexPoints, SimilarityTransform, rot90_point, rot90_shape, to_complex
from ..imaging.resample import crop_square, downsample
from .face import Face, clip_bbox

_LOG_INTENSITIES = np.log(np.arange(256, dtype=np.float32) + 12)
_MIN_CONTRAST = 0.05
_REMAP_ROW_LENGTH = 1024  # OpenCV's maps have sides of at most 32,766
_MIN_PATCH_UNIT = 56  # pixels per face unit; the eye network reads up to 47


class FacePatch(NamedTuple):
    """The pixels around a face."""

    image: ImageArray
    rotation: int = 0
    """The counterclockwise turn in degrees that sets `image` upright."""
    transform: SimilarityTransform = SimilarityTransform(0, 1)
    """From pixels of the upright photo to pixels of `image` after that turn."""

    @classmethod
    def copy_from(cls, image: ImageArray, rotation: int, face_transform: SimilarityTransform) -> Self:
        """Copy the region that the eye and attribute networks read. A large face is reduced by an integer factor."""
        upright_image, (center, axis) = np.rot90(image, rotation // 90) if rotation else image, face_transform
        cosine, sine = abs(axis.real), abs(axis.imag)
        size_wh = 3.2 * cosine + 3.8 * sine, 3.8 * cosine + 3.2 * sine
        left, top, right, bottom = clip_bbox(center + 0.18j * axis, size_wh, upright_image.shape)
        factor = max(1, min(int(abs(axis) / _MIN_PATCH_UNIT), right - left, bottom - top))
        width, height = (right - left) // factor, (bottom - top) // factor
        region = upright_image[top : top + factor * height, left : left + factor * width]
        transform = SimilarityTransform((0.5 + 0.5j - complex(left, top)) / factor - (0.5 + 0.5j), 1 / factor)
        return cls(region.copy() if factor == 1 else downsample(region, (width, height), 2), 0, transform)

    def crop(self, spec: CropSpec, transform: SimilarityTransform) -> ImageArray:
        """Return the crop at `transform`, which maps to the upright photo."""
        return spec.crop(self.image, self.transform @ transform, self.rotation)


class CropSpec(NamedTuple):
    """The geometry of a crop, relative to a transform from face units to pixels of the upright photo."""

    width: int
    height: int
    pixels_per_unit: float
    y_offset: float = 0
    """The crop's center below the transform's origin, in face units."""

    def crop(self, image: ImageArray, transform: SimilarityTransform, rotation: int = 0) -> ImageArray:
        """Return the crop, of shape (height, width) or (height, width, 3). `rotation` sets `image` upright."""
        quarter_turns, side = rotation // 90, max(self.width, self.height)
        center = rot90_point(self.get_center(transform), rot90_shape(image.shape, quarter_turns), -quarter_turns)
        square_transform = SimilarityTransform(center, transform.axis * 1j**quarter_turns)
        square = crop_square(image, square_transform, side, side / self.pixels_per_unit)
        left, top = (side - self.width) // 2, (side - self.height) // 2
        return square[top : top + self.height, left : left + self.width]

    def get_center(self, transform: SimilarityTransform) -> complex:
        """Return the crop's center in the upright photo."""
        return transform.apply_complex(1j * self.y_offset)

    def compute_grid(self, transform: SimilarityTransform, stride: int = 1) -> ComplexPoints:
        """Return the position in the upright photo of each cell of a map with `stride`."""
        x, y = (np.arange(0, side, stride) - (side - stride) / 2 for side in (self.width, self.height))
        return self.get_center(transform) + transform.axis / self.pixels_per_unit * (x + 1j * y[:, None])

    def to_crop_coordinates(self, transform: SimilarityTransform, points: Any, stride: int = 1) -> Any:
        """Map complex points of the upright photo to cells of a map with `stride`."""
        offsets = (points - self.get_center(transform)) * (self.pixels_per_unit / stride / transform.axis)
        return offsets + complex(self.width / stride - 1, self.height / stride - 1) / 2

    def sample(self, plane: FloatArray, transform: SimilarityTransform, points: ComplexPoints) -> FloatArray:
        """Interpolate a map of the crop at complex points of the upright photo, replicating its border."""
        positions = self.to_crop_coordinates(transform, points, self.width // plane.shape[1])
        shape = positions.size // _REMAP_ROW_LENGTH + 1, _REMAP_ROW_LENGTH, 1
        rows = np.resize(positions.astype(np.complex64), shape).view(np.float32)
        values = cv2.remap(plane, rows, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return values.ravel()[: positions.size].reshape(positions.shape)


def validate_points(points: ArrayLike) -> ComplexPoints:
    """Return complex points, given as complex numbers x + iy or as real (x, y) pairs of shape (..., 2)."""
    try:
        array = np.asarray(points)
    except ValueError as error:
        raise InputTypeError(f"points must be a rectangular array: {error}") from error
    if array.dtype.kind not in "iufc":
        raise InputTypeError(f"points must be numbers, got an array of {array.dtype}")
    is_xy = array.dtype.kind != "c" and array.shape[-1:] == (2,)
    return to_complex(array) if is_xy else array.astype(np.complex128, copy=False)


def normalize_log_intensity(crop: ImageArray) -> NDArray[np.float32]:
    """Return log intensities, standardized on the crop's central half. A shadow then only offsets the values."""
    values = np.asarray(cv2.LUT(crop, _LOG_INTENSITIES), np.float32)
    height, width = crop.shape[:2]
    center = values[height // 4 : -height // 4, width // 4 : -width // 4]
    mean, deviation = (float(statistic[0, 0]) for statistic in cv2.meanStdDev(center.reshape(len(center), -1)))
    values -= mean
    values *= 1 / (deviation + _MIN_CONTRAST)
    return values


def make_color_batch(crop: ImageArray) -> NDArray[np.float32]:
    """Return `normalize_log_intensity` as a batch of shape (1, 3, H, W), for a grayscale crop too."""
    values = np.atleast_3d(normalize_log_intensity(crop)).transpose(2, 0, 1)
    return np.broadcast_to(values, (1, 3, *crop.shape[:2]))


def sigmoid(logits: FloatArray) -> FloatArray:
    """Return the logistic function, without overflow."""
    return 0.5 + 0.5 * np.tanh(logits / 2)


def compute_image_digest(image: ImageArray, transform: SimilarityTransform, rotation: int) -> int:
    """Return a checksum of the image's shape, and of sampled pixels on and around the face at `transform`."""
    center = rot90_point(transform.origin, rot90_shape(image.shape, rotation // 90), -rotation // 90)
    digest = zlib.crc32(repr((image.shape, transform, rotation)).encode())
    for radius in 1.5 * transform.scale, 5 * transform.scale:
        step = math.ceil(radius / 12)
        rows, columns = (
            slice(max(0, int(middle - radius)), max(0, int(middle + radius)), step)
            for middle in (center.imag, center.real)
        )
        digest = zlib.crc32(image[rows, columns].tobytes(), digest)
    return digest


def compute_cache_key(image: ImageArray, face: Face) -> int:
    """Return the key for `Face.get_cached`. It changes when the face is passed with another photo."""
    return compute_image_digest(image, face.transform, face.rotation)
