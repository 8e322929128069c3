"""Model-labelled points of the training photos, by MediaPipe. No part of it goes into what we train.

Points are x + iy in a photo's own pixels, and NaN where no face was found. MediaPipe is needed only until they are
cached in the work directory.
"""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from facewarp._typing import FloatArray
from facewarp.imaging.geometry import ComplexPoints
from facewarp.io.pts import read_pts

from .command import load_or_compute
from .people import list_fairface_photos, list_studio_photos
from .teachers import detect_landmarks

# The landmarks are eight points clockwise round each eye from its left corner, then the corners of the mouth.
MESH_INDICES = [33, 160, 159, 158, 133, 153, 145, 144, 362, 385, 386, 387, 263, 373, 374, 380, 61, 291]
ANNOTATION_INDICES = [18, 19, 20, 21, 22, 30, 29, 28, 23, 24, 25, 26, 27, 33, 32, 31, 87, 93]
MIRRORED = [12, 11, 10, 9, 8, 15, 14, 13, 4, 3, 2, 1, 0, 7, 6, 5, 17, 16]

_MAX_DISAGREEMENT = 0.25  # between the mesh and the detector, over the distance from the eyes to the mouth
# The studio sets put the eye's corners nearer the nose than other markups do: by 0.025 eye distances against BioID's,
# and 0.011 against dlib's. We take a middle course, outwards and slightly down.
_CORNER_SHIFT = 0.016 + 0.005j


def reduce_landmarks(landmarks: ComplexPoints) -> ComplexPoints:
    """The left eye, right eye and mouth: each the midpoint of its corners."""
    return (landmarks[..., [0, 8, 16]] + landmarks[..., [4, 12, 17]]) / 2


def project_meshes(meshes: FloatArray) -> ComplexPoints:
    """A mesh's points as they lie in the picture."""
    return meshes[..., 0] + 1j * meshes[..., 1]


def read_annotations(photo: Path) -> ComplexPoints:
    """All the points of the `.pts` file that comes with a neutral frontal studio photo."""
    points = read_pts(photo.with_suffix(".pts"))
    left, right, _ = reduce_landmarks(points[ANNOTATION_INDICES])
    points[[18, 22]] -= (right - left) * _CORNER_SHIFT.conjugate()
    points[[23, 27]] += (right - left) * _CORNER_SHIFT
    return points


def load_studio_meshes(data: Path, work: Path) -> FloatArray:
    """For each of `list_studio_photos`, the mesh: (478, 3), as x, y and depth away from the camera."""
    return load_or_compute(work, "studio-meshes", lambda: {"meshes": predict_meshes(list_studio_photos(data))})[
        "meshes"
    ]


def load_fairface_meshes(directory: Path, teachers: Path, work: Path) -> FloatArray:
    """For each of `list_fairface_photos`, the mesh, where the detector agrees with it."""
    photos = list_fairface_photos(directory)
    meshes = load_or_compute(work, "fairface-meshes", lambda: {"meshes": predict_meshes(photos)})["meshes"]
    detected_landmarks = detect_landmarks(teachers, work, "fairface", photos)
    detected = np.stack(
        [detected_landmarks[:, 0], detected_landmarks[:, 1], detected_landmarks[:, 3:].mean(axis=1)], axis=1
    )
    errors = np.abs(reduce_landmarks(project_meshes(meshes[:, MESH_INDICES])) - detected).mean(axis=1)
    meshes[~(errors < _MAX_DISAGREEMENT * np.abs(detected[:, 2] - detected[:, :2].mean(axis=1)))] = np.nan
    return meshes


def predict_meshes(paths: Sequence[Path]) -> FloatArray:
    """Return face meshes of shape (N, 478, 3), with NaN for an image without a face."""
    if not (interpreter := os.environ.get("FACEWARP_MEDIAPIPE_PYTHON")):
        raise SystemExit("set FACEWARP_MEDIAPIPE_PYTHON to a Python 3.12 that has training/requirements.txt")
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "labels.npz")
        command = [interpreter, "-I", str(Path(__file__).with_name("mediapipe_labeler.py")), str(output_path)]
        subprocess.run(command, input="\n".join(map(str, paths)), text=True, check=True)
        with np.load(output_path) as arrays:
            return np.array(list(arrays.values()))
