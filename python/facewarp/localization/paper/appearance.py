"""A multi-resolution Active Appearance Model (Cootes, Edwards and Taylor; the paper's §2.2 and §3.5)."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..._typing import FloatArray, ImageArray
from ..._validation import validate_integer, validate_list, validate_number, validate_path
from ...errors import FacewarpError, InputError
from ...imaging.geometry import ComplexPoints, Point, SimilarityTransform, is_inside, to_xy, to_xy_array
from ...imaging.resample import crop_gray_square
from ...io.images import ImageLike, read_image
from ...io.models import load_bundled_model, read_arrays, write_arrays
from ..face import validate_eyes
from .appearance_data import MARKUPS as MARKUPS
from .appearance_data import Markup as Markup
from .appearance_data import TrainingSet, load_training_set
from .appearance_level import MAX_TEXTURE_PIXELS, Level, extract_patch, sample_mesh, train_level

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MIN_FIT_CONFIDENCE = 0.5
"""`locate` keeps the detector's eyes if the fit's confidence is lower."""

_FORMAT_VERSION = 2
_DEFAULT_RESOLUTIONS = (11, 20, 36)  # and those of every file of format 1
_RESOLUTION_RANGE = 4, 256
_MIN_SPAN, _MAX_SPAN = 3, 12  # in eye distances
_MAX_EYE_SHIFT = 0.3  # in eye distances; a fit that moves an eye further has diverged
_MAX_STORED_VALUE = 6e4  # within float16
# Format 1 has no intensity model, so its contrast-normalized texture is shown around this mean, at this contrast.
_TEXTURE_GRAY, _TEXTURE_CONTRAST = 128, 40
# The arrays of level k are stored under these names, followed by k.
_LEVEL_DTYPES = {
    "mean_shape": np.complex128,
    "mesh": np.float32,
    "mean_texture": np.float32,
    "shape_modes": np.float64,
    "texture_modes": np.float16,
    "shape_projection": np.float64,
    "texture_projection": np.float16,
    "regression": np.float16,
}


class Fit(NamedTuple):
    """The result of `AppearanceModel.fit`. Points are (x, y) in pixels of the photo.

    Attributes
    ----------
    left_eye, right_eye : (float, float)
    shape : ndarray of shape (N, 2)
        The modeled landmarks, in ascending order of their indices.
    confidence : float
        The fraction of the texture's variance that the model explains, or 0 if the fit diverged.
    parameters : ndarray of shape (mode_count,)
        The appearance parameters, in standard deviations, for `AppearanceModel.synthesize`.
    """

    left_eye: Point
    right_eye: Point
    shape: FloatArray
    confidence: float
    parameters: FloatArray


class Synthesis(NamedTuple):
    """The result of `AppearanceModel.synthesize`.

    Attributes
    ----------
    image : ndarray of shape (S, S), dtype uint8
        Grayscale, centered on the midpoint of the mean shape's eyes, and white outside `mask`.
    mask : ndarray of shape (S, S), dtype bool
        The pixels inside the landmarks' mesh.
    shape : ndarray of shape (N, 2)
        The landmarks as (x, y) in pixels of `image`.
    """

    image: ImageArray
    mask: NDArray[np.bool_]
    shape: FloatArray


class AppearanceModel:
    """A linear model of the joint variation of landmarks and texture.

    Create one with `train`, `load` or `shipped`. Pass it to `locate` as ``appearance=`` to refine the eyes, or use
    `fit` and `synthesize` directly.
    """

    def __init__(self, levels: Sequence[Level], corners: NDArray[np.intp], intensity_modes: FloatArray) -> None:
        self._levels = levels
        self._corners = corners
        self._intensity_modes = intensity_modes  # (1 + K, P): the finest level's mean gray values, then their modes

    @classmethod
    def train(
        cls,
        photos: Iterable[ImageLike],
        landmarks: Iterable[Any] | None = None,
        markup: Markup | None = None,
        *,
        region: Sequence[int] | Literal["all"] | None = None,
        resolutions: Sequence[int] = _DEFAULT_RESOLUTIONS,
        max_modes: int = 25,
        retained_variance: float = 0.95,
    ) -> AppearanceModel:
        """Train a model from annotated photos.

        Parameters
        ----------
        photos : iterable of images
            At least five.
        landmarks : iterable, optional
            For each photo, a ``.pts`` file or an array of shape (N, 2) of zero-based (x, y). The default is the
            ``.pts`` file beside each photo.
        markup : Markup, optional
            The landmark scheme. The 68-point and 189-point schemes are built in.
        region : sequence of int or "all", optional
            The indices of the landmarks to model. The default is ``markup.region``: for the built-in schemes, the eyes,
            brows and nose bridge.
        resolutions : sequence of int
            The eye distance in pixels at each level, in ascending order, each from 4 to 256.
        max_modes : int
            The maximum number of modes. With more, the model also explains misplaced textures, so fits drift.
        retained_variance : float
            The fraction of the variance that each PCA keeps, up to `max_modes`. Coarse levels keep less of the shape's.

        Returns
        -------
        AppearanceModel

        Raises
        ------
        InputError
            If the annotations are inconsistent or don't vary, or a parameter is out of range.
        LimitError
            If a level's texture has more than 32,766 pixels.
        """
        resolutions = _validate_resolutions(resolutions)
        max_modes = validate_integer("max_modes", max_modes, 1)
        validate_number("retained_variance", retained_variance, 0, 0.9999, exclude_minimum=True)
        examples = load_training_set(photos, landmarks, markup, region)
        transforms, shapes, span = _normalize_shapes(examples)
        patches: dict[int, list[FloatArray]] = {resolution: [] for resolution in resolutions}
        gray_patches = []
        for photo, name, transform in zip(examples.photos, examples.names, transforms, strict=True):
            image = read_image(photo)
            if not is_inside(transform.apply_complex(np.array([-0.5, 0.5])), image.shape).all():
                raise InputError(f"{name}: the eyes must lie inside the photo, of shape {image.shape[:2]}")
            for resolution in resolutions:
                patches[resolution].append(extract_patch(image, transform, resolution, span))
            gray_patches.append(crop_gray_square(image, transform, span * resolutions[-1], span).astype(np.float32))

        rng = np.random.default_rng(0)
        options: dict[str, Any] = {
            "span": span,
            "max_modes": max_modes,
            "retained_variance": retained_variance,
            "rng": rng,
        }
        levels = [train_level(patches[r], shapes, examples.corners, resolution=r, **options) for r in resolutions]
        intensity_modes = _fit_intensity_modes(levels[-1], patches[resolutions[-1]], gray_patches, shapes)
        # The round trip rounds the values as saving does, so a model fits alike before and after it is saved.
        return cls._from_arrays(cls(levels, examples.corners, intensity_modes)._to_arrays(), "the model")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> AppearanceModel:
        """Load a model that `save` wrote.

        Parameters
        ----------
        path : str or path

        Returns
        -------
        AppearanceModel

        Raises
        ------
        InputError
            If the file is not an appearance model, or is damaged.
        FileError
            If it can't be read.
        """
        path = validate_path("path", path)
        return cls._from_arrays(read_arrays(path), os.fspath(path))

    @staticmethod
    def shipped() -> AppearanceModel:
        """Return the bundled model of the eye region, which ``pipeline="paper"`` uses by default."""
        return load_bundled_model("appearance.npz", AppearanceModel._from_bytes)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model as an .npz archive.

        Parameters
        ----------
        path : str or path
        overwrite : bool
            Whether to replace a file that is not an appearance model.

        Raises
        ------
        ExistingFileError
            If such a file is at `path` and `overwrite` is False.
        """
        path = validate_path("path", path)
        if not overwrite and path.is_file() and not path.is_symlink():
            with contextlib.suppress(FacewarpError):
                overwrite = bool(AppearanceModel.load(path))
        write_arrays(path, self._to_arrays(), overwrite=overwrite)

    @property
    def mode_count(self) -> int:
        """The number of appearance parameters at the finest level."""
        return len(self._levels[-1].shape_modes)

    def fit(self, photo: ImageLike, left_eye: Point, right_eye: Point) -> Fit:
        """Fit the model, coarse to fine, starting from the mean shape.

        Parameters
        ----------
        photo : image
        left_eye, right_eye : (float, float)
            Approximate eye positions as (x, y) in pixels, image-left eye first.

        Returns
        -------
        Fit

        Raises
        ------
        InputError
            If the eyes are not two distinct finite points.
        """
        left, right = validate_eyes((left_eye, right_eye))
        image = read_image(photo)
        transform = SimilarityTransform((left + right) / 2, right - left)
        shape = self._levels[0].mean_shape
        for level in self._levels:
            shape, parameters, error = level.fit(extract_patch(image, transform, level.resolution, level.span), shape)
        eyes = shape[self._corners].mean(axis=1)
        has_diverged = np.abs(eyes - [-0.5, 0.5]).max() > _MAX_EYE_SHIFT
        left, right = transform.apply_complex(eyes)
        confidence = 0.0 if has_diverged else max(0.0, 1 - error)
        return Fit(to_xy(left), to_xy(right), to_xy_array(transform.apply_complex(shape)), confidence, parameters)

    def synthesize(self, parameters: ArrayLike = (), *, resolution: int | None = None) -> Synthesis:
        """Render the shape and the texture for given appearance parameters.

        Parameters
        ----------
        parameters : array-like of shape (k,), with k <= `mode_count`
            In standard deviations, such as `Fit.parameters`. The remaining ones are 0, so the default is the mean.
        resolution : int, optional
            The eye distance of the output in pixels, from 4 to 256. The default is that of the finest level.

        Returns
        -------
        Synthesis
            The bundled model, and files from releases before 0.3.0, give the contrast-normalized texture.

        Raises
        ------
        InputError
            If `parameters` has too many values, or one beyond ±100.
        """
        level = self._levels[-1]
        resolution = validate_integer(
            "resolution", level.resolution if resolution is None else resolution, *_RESOLUTION_RANGE
        )
        values = _pad_parameters(parameters, self.mode_count)
        shape = level.compute_shape(values)
        intensities, mask = level.render(shape, np.r_[1, values] @ self._intensity_modes, resolution)
        image = np.where(mask, intensities.clip(0, 255).round(), 255).astype(np.uint8)
        return Synthesis(image, mask, to_xy_array(shape) * resolution + (len(image) - 1) / 2)

    def plot_modes(self, count: int = 3, deviation: float = 2, ax: Axes | None = None) -> Figure:
        """Draw the leading modes, one per row, at -`deviation`, 0 and `deviation`.

        Parameters
        ----------
        count : int
            The number of modes. At most `mode_count` are drawn.
        deviation : float
            In standard deviations.
        ax : matplotlib.axes.Axes, optional
            Where to draw. The default is a new figure.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from ...io.plotting import create_panels

        count = min(validate_integer("count", count, 1), self.mode_count)
        validate_number("deviation", deviation, 0, 100, exclude_minimum=True)
        offsets = -deviation, 0, deviation
        syntheses = [[self.synthesize([0] * mode + [x], resolution=96) for x in offsets] for mode in range(count)]
        points = np.concatenate([synthesis.shape for row in syntheses for synthesis in row])
        (left, top), (right, bottom) = points.min(axis=0) - 4, points.max(axis=0) + 4
        row_height = 2.2 * min((bottom - top) / (right - left), 2)
        figure, rows = create_panels(ax, (7, row_height * count + 0.4), count, len(offsets))
        for mode, (panels, row) in enumerate(zip(rows, syntheses, strict=True)):
            for panel, synthesis, offset in zip(panels, row, offsets, strict=True):
                panel.imshow(synthesis.image, cmap="gray", vmin=0, vmax=255)
                panel.plot(*synthesis.shape.T, ".", color="lime", markersize=1.5)
                title = "" if mode else f"{offset:+g} σ" if offset else "mean"
                panel.set(xlim=(left, right), ylim=(bottom, top), xticks=[], yticks=[], title=title)
            panels[0].set_ylabel(f"mode {mode + 1}")
        return figure

    def _to_arrays(self) -> dict[str, Any]:
        arrays = {
            "format": np.array(_FORMAT_VERSION),
            "corners": self._corners,
            "resolutions": np.array([level.resolution for level in self._levels]),
            "span": np.array(self._levels[0].span),
            "intensity_modes": self._intensity_modes.astype(np.float16),
        }
        for index, level in enumerate(self._levels):
            arrays |= {f"{name}{index}": getattr(level, name).astype(dtype) for name, dtype in _LEVEL_DTYPES.items()}
        return arrays

    @classmethod
    def _from_bytes(cls, content: bytes, name: str) -> AppearanceModel:
        return cls._from_arrays(read_arrays(content, name), name)

    @classmethod
    def _from_arrays(cls, arrays: dict[str, Any], name: str) -> AppearanceModel:
        try:
            version = arrays["format"].tolist()
            if version not in (1, _FORMAT_VERSION):
                raise ValueError(f"its format must be at most {_FORMAT_VERSION}, got {version!r}")
            resolutions = (
                _DEFAULT_RESOLUTIONS if version == 1 else _validate_resolutions(arrays["resolutions"].tolist())
            )
            span = (
                _MIN_SPAN if version == 1 else validate_integer("span", arrays["span"].tolist(), _MIN_SPAN, _MAX_SPAN)
            )
            levels = [_parse_level(arrays, index, resolution, span) for index, resolution in enumerate(resolutions)]
            finest = levels[-1]
            corners = arrays["corners"]
            if (
                corners.shape != (2, 2)
                or corners.dtype.kind != "i"
                or not np.isin(corners, range(len(finest.mean_shape))).all()
            ):
                raise ValueError("its eye corners are not among its points")
            intensity_modes = _TEXTURE_CONTRAST * np.vstack([finest.mean_texture, finest.texture_modes])
            intensity_modes[0] += _TEXTURE_GRAY
            if version > 1:
                intensity_modes = _parse_array(arrays, "intensity_modes", intensity_modes.shape, np.float32)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{name}: not an appearance model, or a damaged one ({error})") from error
        return cls(levels, corners, intensity_modes)


def _validate_resolutions(resolutions: object) -> tuple[int, ...]:
    items = validate_list("resolutions", resolutions, object)
    values = [validate_integer("each of resolutions", item, *_RESOLUTION_RANGE) for item in items]
    if not values or values != sorted(set(values)):
        raise InputError(f"resolutions must be one or more ascending values, got {values}")
    return tuple(values)


def _pad_parameters(parameters: ArrayLike, mode_count: int) -> FloatArray:
    with contextlib.suppress(TypeError, ValueError):
        values = np.asarray(parameters, float)
        if values.ndim == 1 and len(values) <= mode_count and (np.abs(values) <= 100).all():
            return np.pad(values, (0, mode_count - len(values)))
    raise InputError(f"parameters must be at most {mode_count} numbers from -100 to 100, got {parameters!r}")


def _normalize_shapes(examples: TrainingSet) -> tuple[list[SimilarityTransform], ComplexPoints, int]:
    """Return each example's eye-based transform, its landmarks in those coordinates, and a span that covers all."""
    transforms, shapes = [], []
    for name, points in zip(examples.names, examples.landmarks, strict=True):
        left, right = points[examples.corners].mean(axis=1).tolist()
        if abs(right - left) < 4:
            raise InputError(f"{name}: the eyes must be at least 4 pixels apart, got {abs(right - left):.1f}")
        transform = SimilarityTransform((left + right) / 2, right - left)
        shape = (points - transform.origin) / transform.axis
        if (distance := np.abs(to_xy_array(shape)).max()) > _MAX_SPAN / 2 - _MAX_EYE_SHIFT:
            limit = _MAX_SPAN / 2 - _MAX_EYE_SHIFT
            raise InputError(f"{name}: landmarks must be within {limit} eye distances of the eyes, got {distance:.1f}")
        transforms.append(transform)
        shapes.append(shape)
    span = math.ceil(2 * (np.abs(to_xy_array(np.array(shapes))).max() + _MAX_EYE_SHIFT))
    return transforms, np.array(shapes), max(span, _MIN_SPAN)


def _fit_intensity_modes(
    level: Level, patches: Sequence[FloatArray], gray_patches: Sequence[FloatArray], shapes: ComplexPoints
) -> FloatArray:
    """Regress gray values on the appearance parameters, since the fitted texture is contrast-normalized."""
    inputs = [np.r_[1, level.project(patch, shape)[1]] for patch, shape in zip(patches, shapes, strict=True)]
    targets = [
        sample_mesh(gray, level.span, level.sparse_mesh, shape)
        for gray, shape in zip(gray_patches, shapes, strict=True)
    ]
    return np.linalg.lstsq(np.array(inputs), np.array(targets))[0]


def _parse_level(arrays: dict[str, Any], index: int, resolution: int, span: int) -> Level:
    (point_count,) = arrays["mean_shape0"].shape
    mode_count, pixel_count = arrays[f"texture_modes{index}"].shape
    if not mode_count or not 0 < pixel_count <= MAX_TEXTURE_PIXELS:
        raise ValueError(f"level {index} has {mode_count} modes and {pixel_count} pixels")
    mean_shape = _parse_array(arrays, f"mean_shape{index}", (point_count,), np.complex128)
    if point_count < 3 or np.ptp(mean_shape.real) < 0.5 or np.abs(mean_shape).max() > span:
        raise ValueError(f"mean_shape{index} is out of range")
    shapes = {
        "mesh": (pixel_count, point_count),
        "mean_texture": (pixel_count,),
        "shape_modes": (mode_count, 2 * point_count),
        "texture_modes": (mode_count, pixel_count),
        "shape_projection": (mode_count, 2 * point_count),
        "texture_projection": (mode_count, pixel_count),
        "regression": (4 + mode_count, pixel_count),
    }
    fields = {name: _parse_array(arrays, f"{name}{index}", shape, np.float32) for name, shape in shapes.items()}
    return Level(resolution, span, mean_shape, **fields)


def _parse_array(arrays: dict[str, Any], name: str, shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
    array = arrays[name]
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    if not (np.abs(array) < _MAX_STORED_VALUE).all():
        raise ValueError(f"{name} is out of range")
    return array.astype(dtype, casting="same_kind")
