"""Warp scores for a shortlist, with which `WarpClassifier` re-ranks face crops. Identification does not use them.

Only the probe's unoccluded cells count, so a shared occluder or background can't raise a score. The other cells get a
descriptor that is far from all real ones: it costs the occlusion threshold at every position, for every reference.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from .._typing import FloatArray, ImageArray
from ..imaging.geometry import ComplexPoints
from ..imaging.resample import resize
from ..io.images import read_gray
from ..localization import CloseUp
from ..warping.kernels import Descriptors, compute_mean_energies
from ..warping.params import WarpParams
from ..warping.sift import Sift
from .preprocessing import Mask

CROP_SIDE = 96
SIFT_GRID_SIDE = 32
OCCLUSION_THRESHOLD = 400
DEFAULT_WARP = WarpParams("ctsdp", OCCLUSION_THRESHOLD, 15, band=7)

_SIFT = Sift("face", step=CROP_SIDE // SIFT_GRID_SIDE)
_MIN_VISIBLE_FRACTION = 0.05
_MASKED_DESCRIPTOR_VALUE = np.uint8(0)


class WarpInput(NamedTuple):
    """A grayscale face crop of shape (96, 96), and which cells of its SIFT grid lie on unoccluded face."""

    crop: ImageArray
    mask: Mask

    @classmethod
    def from_crop(cls, crop: ImageArray, attributes: CloseUp, cell_centers: ComplexPoints) -> Self:
        """`cell_centers`, of shape (32, 32), are in the coordinates of `attributes`."""
        return cls(resize(read_gray(crop), (CROP_SIDE, CROP_SIDE)), attributes.visible(cell_centers) > 0.5)


def compute_warp_scores(
    probe: WarpInput, references: Sequence[WarpInput], params: WarpParams, n_jobs: int | None
) -> FloatArray:
    """Warp each reference to the probe and to its mirror image, and take the better one.

    Returns
    -------
    ndarray of shape (n_references,)
        The references' median energy per visible cell minus this reference's, in units of the occlusion threshold.
    """
    sources: list[Descriptors] = [
        np.where(probe.mask[:, ::step, None], _SIFT(probe.crop[None, :, ::step], 1)[0], _MASKED_DESCRIPTOR_VALUE)
        for step in (1, -1)
    ]
    targets = list(_SIFT(np.array([reference.crop for reference in references]), n_jobs))
    energies = compute_mean_energies(sources, targets, params, n_jobs).min(0)
    energies /= max(probe.mask.mean(), _MIN_VISIBLE_FRACTION)
    return (np.median(energies) - energies) / (params.threshold or OCCLUSION_THRESHOLD)
