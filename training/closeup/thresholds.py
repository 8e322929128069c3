"""The operating points from which the attribute thresholds are chosen, measured on held-out training faces."""

import logging
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from facewarp._typing import FloatArray
from facewarp.io.models import Network
from facewarp.localization.attributes import ATTRIBUTE_NAMES, FACE_CROP
from facewarp.localization.crops import FacePatch, make_color_batch
from facewarp.localization.eyes import make_eye_inputs
from facewarp.localization.face import estimate_face_transform

from .examples import read_photo
from .faces import Faces

_HELD_OUT_INTERVAL = 20
_FALSE_POSITIVE_RATES = (0.005, 0.01, 0.02, 0.04)
_LABEL_TOLERANCE = 0.1  # a label within this of 0 or 1 is taken as the truth


def is_held_out(faces: Faces) -> NDArray[np.bool_]:
    return (np.arange(len(faces.photos)) % _HELD_OUT_INTERVAL == 0) & ~faces.is_studio


def log_thresholds(name: str, faces: Faces, output_directory: Path) -> None:
    """Log each attribute's logit threshold and recall at several false positive rates."""
    network = Network((output_directory / f"{name}.onnx").read_bytes(), name)
    usable = np.isfinite(faces.parts[:, 0]) if name == "closeup" else faces.is_meshed
    rows = np.flatnonzero(is_held_out(faces) & usable)

    def compute_logits(row: int) -> FloatArray:
        photo, parts = read_photo(faces, row), faces.parts[row].tolist()
        transform = estimate_face_transform(*parts)
        if name == "closeup":
            return network.run(make_color_batch(FACE_CROP.crop(photo, transform)))[2][0]
        return network.run(make_eye_inputs(FacePatch(photo), parts[:2], transform.axis))[2].max(keepdims=True)

    states = ATTRIBUTE_NAMES if name == "closeup" else ["eyes_shut"]
    for state, values in zip(states, np.transpose([compute_logits(row) for row in rows.tolist()]), strict=True):
        labels = faces.states[state][rows]
        present, absent = values[labels > 1 - _LABEL_TOLERANCE], values[labels < _LABEL_TOLERANCE]
        for rate in _FALSE_POSITIVE_RATES:
            logit = np.quantile(absent, 1 - rate)
            recall = f"{np.mean(present > logit):.0%} of {len(present)}"
            logging.info("%s: above %.1f, %.1f%% false positives, and recall %s", state, logit, 100 * rate, recall)
