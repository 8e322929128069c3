"""The labels of each training face: landmarks, pose and attributes. All are model-labelled."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from facewarp._typing import FloatArray
from facewarp.imaging.geometry import ComplexPoints
from facewarp.localization.face import estimate_face_transform

from ..labels import (
    ANNOTATION_INDICES,
    MESH_INDICES,
    load_fairface_meshes,
    load_studio_meshes,
    project_meshes,
    read_annotations,
    reduce_landmarks,
)
from ..people import list_fairface_photos, list_studio_photos
from ..teachers import detect_landmarks

_STATES_FILE = Path(__file__).with_name("states.json")
_MAX_MESH_YAW = 62  # the mesh takes a profile for a narrow three-quarter view
_SHUT_BELOW, _OPEN_ABOVE, _WINK = 0.04, 0.24, 0.35  # in eye widths
_CLOSED_TO_PARTED = 0.025, 0.075  # the gap between the lips, in face units
# The studio sets annotate a pupil 0.014 eye distances above the mesh's, and BioID 0.012 below it. BioID weighs more.
_PUPIL_SHIFT = 0.006j

# Points of the mesh, and of the studio sets' annotations.
_PUPILS, _CHIN, _INNER_LIPS = [468, 473], [152], [13, 14]
_ANNOTATED_PUPILS, _ANNOTATED_CHIN = [0, 1], [129]
_LIPS = [61, 39, 0, 269, 291, 405, 17, 181]
_BORDER = [10, 297, 284, 389, 454, 361, 397, 379, 400, 152, 176, 150, 172, 132, 234, 162, 54, 67, 1, 50, 280, 105, 334]
_SKIN = [50, 280, 101, 330, 5, 195, 197]
_DETECTED = [[33, 133], [362, 263], [1, 1], [61, 61], [291, 291]]  # the detector's points lie between these


@dataclass(frozen=True)
class Faces:
    """Arrays with a row for each photo: FairFace's in the order of their numbers, then the studios'."""

    photos: list[Path]
    is_studio: NDArray[np.bool_]
    is_meshed: NDArray[np.bool_]
    """The others, which are mostly profiles, have the mean mesh fitted to the detector's points."""
    parts: ComplexPoints
    """The eyes and the mouth: NaN if neither teacher found the face."""
    eyes: ComplexPoints
    """For each eye its pupil, then its lids."""
    chin_and_lips: ComplexPoints
    border: ComplexPoints
    """The face is their convex hull."""
    skin: ComplexPoints
    pose: FloatArray
    """Yaw and pitch in degrees."""
    states: dict[str, FloatArray]
    """From 0 for no to 1 for yes, or NaN where it is unsure."""


@np.errstate(invalid="ignore")  # NaN marks what no teacher found
def load_labeled_faces(data: Path, fairface: Path, teachers: Path, work_directory: Path) -> Faces:
    fairface_photos, studio = list_fairface_photos(fairface), list_studio_photos(data)
    studio_meshes = load_studio_meshes(data, work_directory)
    meshes = np.concatenate([load_fairface_meshes(fairface, teachers, work_directory), studio_meshes])
    annotated_rows = [row for row, photo in enumerate(studio) if photo.with_suffix(".pts").exists()]
    mean, is_meshed = _compute_mean_mesh(studio_meshes[annotated_rows]), np.isfinite(meshes[:, 0, 0])
    five_points = np.concatenate(
        [
            detect_landmarks(teachers, work_directory, n, p)
            for n, p in (("fairface", fairface_photos), ("studio", studio))
        ]
    )
    fitted = _fit_mean_mesh(mean, five_points.astype(complex))
    is_meshed &= ~(np.abs(_estimate_pose(mean, fitted)[:, 0]) > _MAX_MESH_YAW)
    meshes[~is_meshed] = fitted[~is_meshed]

    pose, axes = _estimate_pose(mean, meshes), _compute_face_axes(meshes)
    indices = MESH_INDICES + _PUPILS + _CHIN
    truth = np.array(
        [
            read_annotations(studio[row])[ANNOTATION_INDICES + _ANNOTATED_PUPILS + _ANNOTATED_CHIN]
            for row in annotated_rows
        ]
    )
    bias = (
        (truth - project_meshes(studio_meshes[annotated_rows][:, indices]))
        / _compute_face_axes(studio_meshes[annotated_rows])
    ).mean(axis=0)
    bias[18:20] = _PUPIL_SHIFT
    for first in 0, 8:  # the lids only follow the corners, or shut eyes would be opened
        bias[first + np.array([1, 2, 3, 5, 6, 7])] = (bias[first] + bias[first + 4]) / 2
    points = project_meshes(meshes[:, indices]) + axes * (bias.real * np.cos(np.radians(pose[:, :1])) + 1j * bias.imag)
    eyes = points[:, [[18, *range(8)], [19, *range(8, 16)]]]
    lip_gaps = (np.diff(project_meshes(meshes[:, _INNER_LIPS])) / axes).imag[:, 0]
    mouth_open = np.where(is_meshed, np.interp(lip_gaps, _CLOSED_TO_PARTED, [0, 1]), np.nan)
    return Faces(
        photos=fairface_photos + studio,
        is_studio=np.arange(len(meshes)) >= len(fairface_photos),
        is_meshed=is_meshed,
        parts=reduce_landmarks(points),
        eyes=eyes,
        chin_and_lips=np.hstack([points[:, -1:], project_meshes(meshes[:, _LIPS])]),
        border=project_meshes(meshes[:, _BORDER]),
        skin=project_meshes(meshes[:, _SKIN]),
        pose=pose,
        states=_load_attribute_labels(len(meshes))
        | {"eyes_shut": _label_closed_eyes(eyes[..., 1:]), "mouth_open": mouth_open},
    )


def _load_attribute_labels(count: int) -> dict[str, FloatArray]:
    """The file lists FairFace's image numbers. No studio photo has any of these attributes."""
    states: dict[str, FloatArray] = {}
    for name, lists in json.loads(_STATES_FILE.read_text()).items():
        states[name] = np.zeros(count, np.float32)
        for answer, value in ("yes", 1), ("unsure", np.nan):
            states[name][np.array(lists[answer].split(), int) - 1] = value
    return states


def _label_closed_eyes(lids: ComplexPoints) -> FloatArray:
    """The mesh never quite shuts an eye. But a shut eye's upper lid hangs down, while a narrow eye's arches.

    The label falls evenly from 1 to 0 between shut and open, so that narrow eyes are learnt too.
    """
    shape = (lids - lids[..., :1]) / (lids[..., 4:5] - lids[..., :1])
    upper, lower = shape[..., 1:4].imag.mean(axis=-1), shape[..., 5:].imag.mean(axis=-1)
    openness = np.abs(lower - upper) - upper
    shut = np.interp(openness.mean(axis=1), [_SHUT_BELOW, _OPEN_ABOVE], [1, 0])
    return np.where((np.ptp(openness, axis=1) > _WINK) & (openness.min(axis=1) < _OPEN_ABOVE), np.nan, shut)


def _compute_face_axes(meshes: FloatArray) -> ComplexPoints:
    return np.array(
        [
            [estimate_face_transform(*three_points).axis]
            for three_points in reduce_landmarks(project_meshes(meshes[:, MESH_INDICES])).tolist()
        ]
    )


def _compute_mean_mesh(frontal: FloatArray) -> FloatArray:
    centered, axes = frontal - frontal.mean(axis=1, keepdims=True), _compute_face_axes(frontal)
    upright = (project_meshes(centered) / axes).mean(axis=0)
    return np.stack([upright.real, upright.imag, (centered[..., 2] / np.abs(axes)).mean(axis=0)], axis=1)


def _estimate_pose(mean: FloatArray, meshes: FloatArray) -> FloatArray:
    """Return yaw and pitch in degrees, from the rotation that aligns the mean mesh with each mesh."""
    u, _, vt = np.linalg.svd(np.nan_to_num(meshes.transpose(0, 2, 1) @ mean.astype(np.float32)))
    forwards, axes = -(u @ vt)[..., 2], _compute_face_axes(meshes)[:, 0]
    upright = project_meshes(forwards) * np.exp(-1j * np.angle(axes))
    return np.degrees(
        np.stack([np.arctan2(upright.real, -forwards[:, 2]), np.arcsin(-upright.imag.clip(-1, 1))], axis=1)
    )


def _fit_mean_mesh(mean: FloatArray, five_points: ComplexPoints) -> FloatArray:
    """Return the mean mesh at the pose, position and scale that best fit each set of five points."""
    from scipy.spatial.transform import Rotation

    angles = [(pitch, yaw) for pitch in range(-20, 21, 10) for yaw in range(-85, 86, 5)]
    rotated = (mean @ Rotation.from_euler("xy", angles, degrees=True).as_matrix().transpose(0, 2, 1)).astype(np.float32)
    rotated[..., :2] -= rotated[:, _DETECTED, :2].mean(axis=(1, 2))[:, None]
    models, centroids = project_meshes(rotated[:, _DETECTED].mean(axis=2)), five_points.mean(axis=1, keepdims=True)
    lengths = np.linalg.norm(models, axis=1)
    agreement = (five_points - centroids) @ models.conj().T / lengths
    best = np.abs(agreement).argmax(axis=1)
    scales = (agreement[np.arange(len(five_points)), best] / lengths[best])[:, None]
    positions = centroids + scales * project_meshes(rotated[best])
    return np.stack([positions.real, positions.imag, np.abs(scales) * rotated[best, :, 2]], axis=-1)
