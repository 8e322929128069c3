"""Nearest-neighbor search over user-supplied face crops: by the recognizer, and by warping among close candidates."""

import contextlib
from collections.abc import Sequence
from functools import partial

import numpy as np

from .. import parallel
from .._typing import ImageArray
from ..errors import NoFaceError
from ..imaging.geometry import ComplexPoints, to_xy
from ..imaging.resample import resize
from ..io.images import ImageLike, read_image
from ..localization import Face, close_up, locate
from ..warping.kernels import Energies
from ..warping.params import WarpParams
from .features import References, RowIndices
from .preprocessing import AlignedFace
from .recognizer import Recognizer
from .reranking import SIFT_GRID_SIDE, WarpInput, compute_warp_scores
from .template import Template

DEFAULT_SHORTLIST = 48
WARP_WEIGHT = 0.5
"""Of a warp score, relative to the similarity. `python -m bench.ablation` fits it."""

_MAX_WARP_ADVANTAGE = 0.06  # an assumed upper bound on a warp score's lead over rank 1's. It limits who is warped
_LANDMARK_SAMPLE_SIZE = 25
_NOMINAL_LANDMARKS = np.array([0.28 + 0.36j, 0.72 + 0.36j, 0.5 + 0.76j])  # as fractions of a crop's sides
_CROP_HEIGHT_RANGE = 96, 192
_MIN_FACE_WIDTH_FRACTION = 0.22  # a smaller detection is not the subject of a crop


class CropIndex:
    """The templates of reference crops.

    Where detection fails in a crop, as in deep shadow, the median landmarks of a sample of the references are used.

    Parameters
    ----------
    recognizer : Recognizer
    references : sequence of images
    params : WarpParams
    shortlist : int or None
        The maximum number of references to warp for one probe. None is unlimited.
    n_jobs : int or None
    """

    def __init__(
        self,
        recognizer: Recognizer,
        references: Sequence[ImageLike],
        params: WarpParams,
        shortlist: int | None,
        n_jobs: int | None,
    ) -> None:
        self.recognizer = recognizer
        self._params = params
        self._shortlist = shortlist
        sample = references[:: 1 + len(references) // _LANDMARK_SAMPLE_SIZE]
        detections = [_detect_landmarks(_load_crop(image)) for image in sample]
        landmarks = np.array([points for points in detections if points is not None] or [_NOMINAL_LANDMARKS])
        self._median_landmarks: ComplexPoints = np.median(landmarks.real, 0) + 1j * np.median(landmarks.imag, 0)
        extract_reference = partial(CropIndex._extract_crop, is_reference=True)
        results = parallel.map_items(extract_reference, references, shared=self, n_jobs=n_jobs)
        templates, self._warp_inputs = zip(*parallel.raise_first_error(results), strict=True)
        self._references = References.from_templates(templates)
        compute_warp_scores(self._warp_inputs[0], self._warp_inputs[:1], params, 1)  # rejects invalid parameters now

    def find_nearest(self, probes: Sequence[ImageLike], k: int, n_jobs: int | None) -> tuple[Energies, RowIndices]:
        """Return the distances, ``exp(-similarity)``, and the reference indices, both of shape (n_probes, k)."""
        results = parallel.map_items(partial(CropIndex._search_crop, k=k), probes, shared=self, n_jobs=n_jobs)
        distances, indices = zip(*parallel.raise_first_error(results), strict=True)
        return np.array(distances), np.array(indices)

    def _extract_crop(self, crop: ImageLike, is_reference: bool = False) -> tuple[Template, WarpInput]:
        """Extract both inputs. The crop is warped as it is, since it may have been aligned with better annotations."""
        image = _load_crop(crop)
        height, width = image.shape[:2]
        landmarks = _detect_landmarks(image)
        points = _denormalize_points(self._median_landmarks if landmarks is None else landmarks, image.shape)
        left_eye, right_eye, mouth = map(to_xy, points)
        face = Face(left_eye, right_eye, mouth, (0, 0, width, height))
        fractions = (np.arange(SIFT_GRID_SIDE) + 0.5) / SIFT_GRID_SIDE
        cell_centers = _denormalize_points(fractions + 1j * fractions[:, None], image.shape)
        template = self.recognizer.create_template(AlignedFace.from_face(image, face), is_reference)
        return template, WarpInput.from_crop(image, close_up(image, face), cell_centers)

    def _search_crop(self, crop: ImageLike, k: int) -> tuple[Energies, RowIndices]:
        template, warp_input = self._extract_crop(crop)
        thread_count = parallel.get_thread_budget()
        similarities = self.recognizer.compare_frames([template], self._references, thread_count).astype(np.float64)
        rows = np.argsort(-similarities, kind="stable")[: self._shortlist]
        rows = rows[similarities[rows] >= similarities[rows[0]] - WARP_WEIGHT * _MAX_WARP_ADVANTAGE]
        if len(rows) > 1:
            scores = compute_warp_scores(
                warp_input, [self._warp_inputs[row] for row in rows], self._params, thread_count
            )
            similarities[rows] += WARP_WEIGHT * (scores - scores.min())
        rows = np.argsort(-similarities, kind="stable")[:k]
        return np.exp(-similarities[rows]), rows


def _detect_landmarks(image: ImageArray) -> ComplexPoints | None:
    """Return the eyes and mouth as fractions of the crop's sides, or None unless an upright face fills the crop."""
    height, width = image.shape[:2]
    with contextlib.suppress(NoFaceError):
        face = locate(image)
        if face.rotation == 0 and face.size > _MIN_FACE_WIDTH_FRACTION * width:
            x, y = np.array([face.left_eye, face.right_eye, face.mouth]).T + 0.5
            return x / width + 1j * y / height
    return None


def _denormalize_points(fractions: ComplexPoints, shape_hw: tuple[int, ...]) -> ComplexPoints:
    return fractions.real * shape_hw[1] + 1j * fractions.imag * shape_hw[0] - (0.5 + 0.5j)


def _load_crop(crop: ImageLike) -> ImageArray:
    image = read_image(crop)
    height = int(np.clip(len(image), *_CROP_HEIGHT_RANGE))
    return resize(image, (round(height * np.clip(image.shape[1] / len(image), 0.5, 2)), height))
