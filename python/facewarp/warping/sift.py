"""Dense SIFT: reduced by PCA, L1-normalized and quantized to bytes."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import cv2
import numpy as np

from .. import _core
from .._typing import Float32Array, ImageArray
from .._validation import validate_choice, validate_integer
from ..io.models import load_bundled_arrays
from .kernels import Descriptors, create_runtime

type Projection = tuple[Float32Array, Float32Array]

MEAN_DISTANCE = 320
"""The typical L1 distance between unrelated descriptors, which follows from their normalization."""

_PCA_SAMPLE_COUNT = 100_000
_MAX_SPACING = 32


class Variant(NamedTuple):
    """The normalization and the projection of a kind of SIFT, and the occlusion threshold that suits it."""

    root: bool
    whiten: bool
    dimensions: int
    threshold: int
    high_pass_sigma: float = 0
    """If nonzero, the input is the log image minus its Gaussian blur of this many pixels, which suppresses shadows."""


VARIANTS = {
    "root": Variant(root=True, whiten=True, dimensions=32, threshold=255),
    "paper": Variant(root=False, whiten=False, dimensions=30, threshold=178),
    "face": Variant(root=True, whiten=True, dimensions=32, threshold=400, high_pass_sigma=2),
}


@dataclass(frozen=True, eq=False)
class Sift:
    """A dense SIFT descriptor. `cell` and `step` are in pixels, as for `facewarp.DenseSIFT`."""

    variant: str = "root"
    cell: int = 2
    step: int = 1
    projection: Projection | None = None
    """The mean and the matrix of a PCA. None selects the bundled one."""

    def __post_init__(self) -> None:
        validate_choice("variant", self.variant, VARIANTS)
        for name in "cell", "step":
            object.__setattr__(self, name, validate_integer(name, getattr(self, name), 1, _MAX_SPACING))

    @property
    def threshold(self) -> int:
        """The occlusion threshold that suits this variant."""
        return VARIANTS[self.variant].threshold

    @property
    def root(self) -> bool:
        """Whether this is RootSIFT."""
        return VARIANTS[self.variant].root

    def __call__(self, images: ImageArray, n_jobs: int | None = 1) -> Descriptors:
        """Return descriptors of the shape (N, ⌈H / step⌉, ⌈W / step⌉, C) for grayscale `images`, (N, H, W)."""
        mean, matrix = self.projection or _load_bundled_projection(self.variant)
        return _core.compute_sift_descriptors(self._preprocess(images), self, mean, matrix, create_runtime(n_jobs))

    def refit(self, images: ImageArray) -> Self:
        """Return a copy whose PCA is fitted to a regular sample of the descriptors of `images`, (N, H, W)."""
        variant = VARIANTS[self.variant]
        step = min(_MAX_SPACING, max(1, round((images.size / _PCA_SAMPLE_COUNT) ** 0.5)))
        sample = images[:: max(1, images.size // (step * step * _PCA_SAMPLE_COUNT))]
        bins = _core.compute_sift_bins(self._preprocess(sample), replace(self, step=step), create_runtime(1))
        bins = bins.reshape(-1, bins.shape[-1])
        variances, axes = np.linalg.eigh(np.cov(bins.T, bias=True))
        variances, axes = variances[::-1][: variant.dimensions], axes[:, ::-1][:, : variant.dimensions]
        if variant.whiten:
            axes = axes / np.sqrt(np.maximum(variances, 1e-6))
        return replace(self, projection=(bins.mean(0), axes.astype(np.float32)))

    def _preprocess(self, images: ImageArray) -> Float32Array:
        planes = images.astype(np.float32)
        if sigma := VARIANTS[self.variant].high_pass_sigma:
            for plane in np.log(planes + 4, out=planes):
                plane -= cv2.GaussianBlur(plane, (0, 0), sigma)
        return planes


def _load_bundled_projection(variant: str) -> Projection:
    arrays = load_bundled_arrays("sift")
    return arrays[f"{variant}_mean"], arrays[f"{variant}_matrix"]
