"""The fitted calibration, which maps cosines to similarities and similarities to scores.

`python -m bench.calibrate` fits it, and docs/recognition.md gives its formulas.
"""

import dataclasses
import functools
import hashlib
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._typing import Float32Array, FloatArray
from ..errors import InputError
from ..io.models import load_bundled_model, read_arrays
from .config import DEFAULT_FALSE_ACCEPT_RATE

RUNNER_UP_RANKS = slice(2, 5)
"""Zero-based. Rank 2 is excluded, since it may be a duplicate enrollment of rank 1."""
MAX_LOG_GAIN = 0.1
"""It bounds the extrapolation to faces with several degradations at once, of which the fit has few."""


class QualityFeatures(NamedTuple):
    """The measurements of one face that the calibration reads. The undocumented fields are those of `AlignedFace`."""

    embedding_norm: float
    """About 1.1 for a clean image. It falls with image quality."""
    cohort_mean: float
    """The mean cosine to the nearest members of the impostor cohort."""
    visible_fraction: float
    sharpness: float
    highlights: float
    glasses: float
    sunglasses: float
    face_covered: float
    squared_yaw: float
    aspect_ratio: float


@dataclass(frozen=True, eq=False)
class Calibration:
    """The arrays of calibration.npz. F is the number of `QualityFeatures`.

    Attributes
    ----------
    quality_ranges : ndarray of shape (2, F)
        The values of each quality feature that map to a degradation of 0 and of 1.
    gain_coefficients, bias_coefficients : ndarray of shape (F + 1,)
        From `compute_degradations` to the logarithm of a face's gain, and to its bias.
    external_coefficients : ndarray of shape (2, F + 2)
        From the degradations and an external model's cohort excess to the logit of that model's trust, and to the
        logarithm of its gain.
    size_coefficients : ndarray of shape (2,)
        The absolute threshold's intercept, and its slope in log10 of the gallery size.
    margin_coefficients : ndarray of shape (2,)
        The relative threshold's intercept, and its slope in the runners-up's mean similarity.
    runner_up_coefficients : ndarray of shape (2,)
        Where the runners-up are unknown: their mean's intercept, and its slope in log10 of the gallery size.
    similarity_per_decade : ndarray of shape ()
        The increase in similarity that divides the false positive rate by ten.
    """

    quality_ranges: FloatArray
    gain_coefficients: FloatArray
    bias_coefficients: FloatArray
    external_coefficients: FloatArray
    size_coefficients: FloatArray
    margin_coefficients: FloatArray
    runner_up_coefficients: FloatArray
    similarity_per_decade: FloatArray

    @functools.cached_property
    def digest(self) -> str:
        """A digest of the arrays that a face's statistics depend on."""
        arrays = self.quality_ranges, self.gain_coefficients, self.bias_coefficients, self.external_coefficients
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]

    def compute_degradations(self, qualities: FloatArray) -> FloatArray:
        """Map quality features of shape (N, F) to the range from 0 to 1, and append a column of ones."""
        clean, degraded = self.quality_ranges
        return np.column_stack([((qualities - clean) / (degraded - clean)).clip(0, 1), np.ones(len(qualities))])

    def compute_stats(self, qualities: FloatArray) -> Float32Array:
        """Return each face's gain and bias, of shape (N, 2), from quality features of shape (N, F)."""
        log_gains, biases = _project(
            self.compute_degradations(qualities), self.gain_coefficients, self.bias_coefficients
        )
        return np.column_stack([np.exp(np.minimum(log_gains, MAX_LOG_GAIN)), biases]).astype(np.float32)

    def compute_external_stats(
        self, qualities: FloatArray, cohort_excesses: FloatArray, weights: FloatArray
    ) -> Float32Array:
        """Return each face's trust and gain for `fuse_similarities`, of shape (N, 2).

        Parameters
        ----------
        qualities : ndarray of shape (N, F)
        cohort_excesses : ndarray of shape (N,)
        weights : ndarray of shape (N, 2)
            As in `ExternalEmbedding`.
        """
        inputs = np.column_stack([self.compute_degradations(qualities), cohort_excesses])
        trust_logits, log_gains = _project(inputs, *self.external_coefficients)
        external_fractions = 1 - weights[:, 0]
        trusts = np.sqrt(external_fractions) / (1 + np.exp(-trust_logits))
        gains = np.sqrt(weights[:, 1] / external_fractions) * np.exp(log_gains)
        return np.column_stack([trusts, gains]).astype(np.float32)

    def compute_threshold(self, gallery_size: Any, runner_up_mean: Any) -> Any:
        """Return the lowest similarity that is accepted at the default false accept rate.

        The false positive rate is modeled as the sum of two exponential tails. The absolute one protects small
        galleries, and a person who alone shares the probe's image condition. The one relative to the runners-up
        protects large or homogeneous galleries.

        Parameters
        ----------
        gallery_size : int or ndarray
            The number of enrolled people.
        runner_up_mean : float or ndarray
            From `compute_runner_up_mean`.
        """
        absolute = self.size_coefficients[0] + self.size_coefficients[1] * np.log10(gallery_size)
        relative = self.margin_coefficients[0] + self.margin_coefficients[1] * runner_up_mean
        scale = self.similarity_per_decade / math.log(10)
        return scale * np.logaddexp(absolute / scale, relative / scale)

    def compute_runner_up_mean(self, sorted_similarities: NDArray[Any], gallery_size: int) -> Any:
        """Return the mean similarity of `RUNNER_UP_RANKS`, or -inf if the gallery is too small to have any.

        `sorted_similarities`, of shape (..., n_ranks), has each of the nearest people's similarity, in descending
        order. If it lacks runners-up that the gallery has, the result is a high estimate from `gallery_size`.
        """
        if gallery_size <= RUNNER_UP_RANKS.start:
            return -np.inf
        if sorted_similarities.shape[-1] < min(gallery_size, RUNNER_UP_RANKS.stop):
            return self.runner_up_coefficients[0] + self.runner_up_coefficients[1] * math.log10(gallery_size)
        return sorted_similarities[..., RUNNER_UP_RANKS].mean(-1)

    def compute_scores(self, similarities: Any, threshold: Any) -> Any:
        """Map similarities to uncapped scores, which estimate -log10 of the false positive rate."""
        return -math.log10(DEFAULT_FALSE_ACCEPT_RATE) + (similarities - threshold) / self.similarity_per_decade


def load_calibration() -> Calibration:
    """Return the cached bundled calibration."""
    return load_bundled_model("calibration.npz", _parse_calibration)


def normalize_cosines(cosines: Float32Array, probe_stats: Float32Array, reference_stats: Float32Array) -> Float32Array:
    """Return the similarities, ``(cosine - bias_p * bias_r) * gain_p * gain_r``, of shape (n_probes, n_references).

    The product of the biases offsets the similarity that two poor images have because both are poor. The statistics
    are those of `Calibration.compute_stats`.
    """
    probe_gains, probe_biases = probe_stats.T[..., None]
    return (cosines - probe_biases * reference_stats[:, 1]) * (probe_gains * reference_stats[:, 0])


def fuse_similarities(
    similarities: Float32Array, cosines: Float32Array, probe_stats: Float32Array, reference_stats: Float32Array
) -> Float32Array:
    """Interpolate from the built-in `similarities` to an external model's scaled `cosines`, by the pair's trust.

    Both have the shape (n_probes, n_references). The statistics are those of `Calibration.compute_external_stats`.
    """
    probe_trusts, probe_gains = probe_stats.T[..., None]
    external = cosines * (probe_gains * reference_stats[:, 1])
    return similarities + (probe_trusts * reference_stats[:, 0]) * (external - similarities)


def _project(inputs: FloatArray, *coefficients: FloatArray) -> list[FloatArray]:
    """Not BLAS, whose rounding depends on the number of rows: a face's statistics must not depend on its batch."""
    return [(inputs * row).sum(1) for row in coefficients]


def _parse_calibration(content: bytes, name: str) -> Calibration:
    arrays = read_arrays(content, name)
    if set(arrays) != (expected := {field.name for field in dataclasses.fields(Calibration)}):
        raise InputError(f"{name}: a calibration must have the arrays {sorted(expected)}, got {sorted(arrays)}")
    return Calibration(**arrays)
