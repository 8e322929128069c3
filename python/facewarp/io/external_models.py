"""Users' ONNX image models, specified by a file or a Hugging Face URL, with their input conventions."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .._typing import Float32Array, ImageArray
from ..errors import InputError, MissingDependencyError, translate_library_errors
from .discovery import read_bytes
from .models import Network

_MAX_MODEL_BYTES = 2**30
_NUMBER = r"-?\d+(?:\.\d+)?"
_OPTION = re.compile(rf":(?:(rgb|bgr)|({_NUMBER})\.\.({_NUMBER}))$", re.IGNORECASE)
_HUB_URL_PATTERNS = (
    re.compile(r"hf://(?P<repo_id>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<filename>.+)"),
    re.compile(
        r"https://huggingface\.co/(?P<repo_id>[^/]+/[^/]+)/(?:resolve|blob)/(?P<revision>[^/]+)/(?P<filename>[^?]+).*"
    ),
)


@dataclass(frozen=True)
class ExternalModel:
    """An ONNX model that takes a batch of shape (1, 3, H, W).

    Attributes
    ----------
    network : Network
    name : str
        The specification that loads the model again, from any working directory.
    is_bgr : bool
    input_range : (float, float)
        The inputs for the intensities 0 and 255.
    """

    network: Network
    name: str
    is_bgr: bool
    input_range: tuple[float, float]

    def __call__(self, image: ImageArray) -> Float32Array:
        """Return the first output for an RGB uint8 image of shape (H, W, 3)."""
        low, high = self.input_range
        batch = image.transpose(2, 0, 1)[None, :: -1 if self.is_bgr else 1]
        return self.network(low + batch * np.float32((high - low) / 255))


def load_external_model(parameter: str, spec: str, error_type: type[InputError] = InputError) -> ExternalModel:
    """Load a user's model. Only a URL causes network access.

    Parameters
    ----------
    parameter : str
        The name of `spec` in error messages.
    spec : str
        An ONNX file or its Hugging Face URL, optionally followed by ``:bgr`` and an input range such as ``:0..255``.
        The defaults are RGB and ``-1..1``.
    error_type : type
        The error for a failed download.

    Returns
    -------
    ExternalModel

    Raises
    ------
    InputError
        If `spec` is neither a file nor a URL, or the file is no ONNX model.
    FileError
        If the file can't be read.
    MissingDependencyError
        If `spec` is a URL and huggingface_hub is not installed.
    """
    location = spec
    is_bgr = False
    input_range = -1.0, 1.0
    while option := _OPTION.search(location):
        location = location[: option.start()]
        if option[1]:
            is_bgr = option[1].lower() == "bgr"
        else:
            input_range = float(option[2]), float(option[3])
    if url := next(filter(None, (pattern.fullmatch(location) for pattern in _HUB_URL_PATTERNS)), None):
        with translate_library_errors(f"{location}: the {parameter} can't be fetched", error_type):
            path = _download_model(url.groupdict())
        name = spec
    elif location.lower().endswith(".onnx") or Path(location).is_file():
        path = Path(location).absolute()
        name = f"{path}{spec[len(location) :]}"
    else:
        raise InputError(f"{parameter} must be an .onnx file or its Hugging Face URL, got {spec!r}")
    return ExternalModel(Network(read_bytes(path, _MAX_MODEL_BYTES), path), name, is_bgr, input_range)


def _download_model(url_fields: dict[str, Any]) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise MissingDependencyError("a Hugging Face address needs: pip install huggingface_hub") from error
    return Path(hf_hub_download(**url_fields))
