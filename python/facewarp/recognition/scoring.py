"""Cosines in fixed point, the impostor cohort, and the score that a false accept rate requires.

Non-mated cosines are higher in dense regions of the embedding space: infants, blurred or masked faces. A face's mean
cosine to its nearest members of a synthetic impostor cohort measures that density.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._typing import Float32Array
from ..errors import InputError
from ..io.models import load_bundled_model, read_arrays
from ..warping.kernels import create_runtime
from .config import DEFAULT_FALSE_ACCEPT_RATE
from .embedding import l2_normalize

type QuantizedEmbeddings = NDArray[np.int16]
"""Unit vectors times `QUANTIZATION_SCALE`, rounded."""

QUANTIZATION_SCALE = 2**11  # dot products are then exact in 32 bits, so they don't depend on the gallery's row order

_COHORT_TOP_K = 20


@dataclass(frozen=True)
class Cohort:
    """An impostor cohort."""

    embeddings: QuantizedEmbeddings
    top_k: int

    def compute_mean(self, embedding: QuantizedEmbeddings) -> float:
        """Return the mean cosine of `embedding`, of shape (D,), to its `top_k` nearest members."""
        cosines = compute_cosines(embedding[None], self.embeddings)[0]
        return float(np.partition(cosines, -self.top_k)[-self.top_k :].mean(dtype=np.float64))


def load_bundled_cohort() -> Cohort:
    """Return the cached synthetic cohort, sampled from the embedding statistics of all ages, groups and conditions."""
    return load_bundled_model("strangers.npz", _parse_cohort)


def _parse_cohort(content: bytes, name: str) -> Cohort:
    embeddings = read_arrays(content, name)["vectors"].astype(np.float32)
    return Cohort(quantize_embeddings(l2_normalize(embeddings)), _COHORT_TOP_K)


def quantize_embeddings(unit_embeddings: Float32Array) -> QuantizedEmbeddings:
    """Convert unit vectors to fixed point."""
    return np.rint(unit_embeddings * QUANTIZATION_SCALE).astype(np.int16)


def dequantize_embeddings(embeddings: QuantizedEmbeddings) -> Float32Array:
    """Convert fixed-point vectors to floats, exactly."""
    return np.divide(embeddings, QUANTIZATION_SCALE, dtype=np.float32)


def compute_cosines(probes: QuantizedEmbeddings, references: QuantizedEmbeddings) -> Float32Array:
    """Return the cosine matrix, of shape (n_probes, n_references)."""
    # Not BLAS, whose idle threads spin and take cores from the other images of a batch.
    return np.multiply(_core.products(probes, references, create_runtime(1)), QUANTIZATION_SCALE**-2, dtype=np.float32)


def compute_score_threshold(false_accept_rate: Any = DEFAULT_FALSE_ACCEPT_RATE) -> float:
    """Return the lowest accepted score, ``-log10(false_accept_rate)``.

    Raises
    ------
    InputError
        If `false_accept_rate` is not a number strictly between 0 and 1.
    """
    if not (isinstance(false_accept_rate, int | float | np.floating) and 0 < false_accept_rate < 1):
        raise InputError(f"false_accept_rate must be between 0 and 1, such as 0.002, got {false_accept_rate!r}")
    return -math.log10(false_accept_rate)
