"""A user's MODNet-style matting model."""

import os

import numpy as np

from .._typing import Float32Array, ImageArray
from ..errors import InputError, InputTypeError
from ..imaging.geometry import SimilarityTransform
from ..imaging.resample import resize
from ..io.external_models import ExternalModel, load_external_model
from ..io.images import read_rgb
from .face import Box, clip_bbox

type MatteModel = str | os.PathLike[str] | ExternalModel | None

_DEFAULT_INPUT_SIDE = 512
_REGION_SIZE_WH = 7.2, 8.6  # in face units; MODNet is less reliable on a wider view
_REGION_CENTER = 0.5j
_ALPHA_TOLERANCE = 0.1  # a bicubic resize at a model's end overshoots


def load_matte_model(matte_model: MatteModel) -> ExternalModel | None:
    """Load a matting model, so that many calls can share it.

    Parameters
    ----------
    matte_model : str, path, ExternalModel or None
        An ONNX file or its Hugging Face URL, optionally followed by ``:bgr`` and an input range such as ``:0..1``. The
        model maps a batch of shape (1, 3, H, W) to alpha of shape (1, 1, h, w). A loaded model or None is returned
        unchanged.

    Returns
    -------
    ExternalModel or None

    Raises
    ------
    InputError
        If the model can't be fetched or parsed.
    FileError
        If its file can't be read.
    """
    if matte_model is None or isinstance(matte_model, ExternalModel):
        return matte_model
    return load_external_model("matte_model", validate_matte_spec(matte_model))


def validate_matte_spec(matte_model: object) -> str:
    """Return a path or a URL as a string. Raises `InputTypeError` for any other type."""
    if not (isinstance(matte_model, str | os.PathLike) and isinstance(spec := os.fspath(matte_model), str)):
        raise InputTypeError(f"matte_model must be an .onnx file or its Hugging Face URL, got {matte_model!r}")
    return spec


def compute_portrait_region(transform: SimilarityTransform, shape_hw: tuple[int, ...]) -> Box:
    """Return (left, top, right, bottom) of the head and shoulders of the face at `transform`, within the image."""
    width, height = (side * transform.scale for side in _REGION_SIZE_WH)
    return clip_bbox(transform.apply_complex(_REGION_CENTER), (width, height), shape_hw)


def predict_alpha(model: ExternalModel, image: ImageArray) -> Float32Array:
    """Run a matting model on an image, stretched to its input size.

    Parameters
    ----------
    model : ExternalModel
    image : ndarray of shape (H, W) or (H, W, 3), dtype uint8

    Returns
    -------
    ndarray of shape (h, w)
        Alpha from 0 to 1, at the model's output size.

    Raises
    ------
    InputError
        If the model takes no image, or returns no alpha matte.
    """
    input_shape = model.network.input_shape
    if len(input_shape) != 4 or input_shape[1] not in (3, None):
        raise InputError(f"matte_model must take shape (1, 3, H, W), got {input_shape} in {model.name}")
    height, width = (side or _DEFAULT_INPUT_SIDE for side in input_shape[2:])
    output = model(read_rgb(resize(image, (width, height))))
    alpha = np.squeeze(output)
    if alpha.ndim != 2:
        raise InputError(f"matte_model must return shape (1, 1, h, w), got {np.shape(output)} from {model.name}")
    if not (alpha.min() >= -_ALPHA_TOLERANCE and alpha.max() <= 1 + _ALPHA_TOLERANCE):
        raise InputError(
            f"matte_model must return alpha from 0 to 1, got {alpha.min():.3g} to {alpha.max():.3g} from {model.name}"
        )
    return alpha.clip(0, 1).astype(np.float32)
