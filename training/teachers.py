"""Other people's models that label our training pictures. No part of them goes into what we train."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from facewarp._typing import ImageArray
from facewarp.io.images import read_rgb

from .command import load_or_compute

_SIDE, _BORDER = 128, 16
_MIN_SCORE = 0.6


def detect_landmarks(
    teacher_directory: Path, work_directory: Path, name: str, photos: Sequence[Path]
) -> NDArray[np.complex64]:
    """Return YuNet's five landmarks in photos that one face nearly fills, cached in `work_directory` under `name`.

    The result has shape (N, 5) and holds x + iy, or NaN for a photo without a face.
    """

    def detect_all() -> dict[str, NDArray[np.complex64]]:
        model = cv2.FaceDetectorYN.create(str(teacher_directory / "yunet.onnx"), "", (_SIDE, _SIDE), _MIN_SCORE)
        return {"points": np.array([_detect_largest_face(model, read_rgb(photo)) for photo in photos])}

    return load_or_compute(work_directory, f"{name}-points", detect_all)["points"]


def _detect_largest_face(model: cv2.FaceDetectorYN, image: ImageArray) -> NDArray[np.complex64]:
    scale = (_SIDE - 2 * _BORDER) / max(image.shape[:2])
    reduced = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)[..., ::-1]
    padded = np.zeros((_SIDE, _SIDE, 3), np.uint8)
    padded[_BORDER : _BORDER + reduced.shape[0], _BORDER : _BORDER + reduced.shape[1]] = reduced
    faces: Any = model.detect(padded)[1]
    if faces is None:
        return np.full(5, np.nan, np.complex64)
    largest = faces[np.argmax(faces[:, 2] * faces[:, 3])]
    return ((largest[4:14] - _BORDER + 0.5) / scale - 0.5).astype(np.float32).view(np.complex64)
