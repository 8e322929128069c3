"""External embedding models: loading, self-test, and calibration for score fusion with the bundled network."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import platformdirs
from numpy.typing import ArrayLike

from .._typing import Float32Array, ImageArray
from ..errors import EmbedderError, FacewarpError, InputError
from ..imaging.geometry import SimilarityTransform
from ..imaging.resample import warp_similarity
from ..io.external_models import load_external_model
from ..io.images import read_rgb
from ..io.models import load_bundled_model, read_arrays, write_arrays
from .embedding import compute_cells, l2_normalize, load_recognizer_network
from .preprocessing import ALIGNED_SIDE
from .scoring import Cohort, dequantize_embeddings, quantize_embeddings
from .template import ExternalEmbedding

type EmbedderSpec = str | os.PathLike[str] | Callable[[ImageArray], ArrayLike]

_COHORT_TOP_K = 8

# The self-test identifies augmented copies of calibration faces among all of them.
_SELF_TEST_PROBE_COUNT = 16
_MIN_RANK1_ACCURACY = 0.8
_MIN_SEPARATION = 3.5  # mean mated cosine over the standard deviation of non-mated cosines
# The external model's weight, relative to the bundled network's, rises with its separation.
# A weak model would raise non-mated similarities more than mated ones.
_SEPARATION_RANGE = 4.5, 8.0
_RELATIVE_WEIGHT_RANGE = 0.3, 3.0
# The calibration set is synthetic, so its mean embedding differs from that of real faces. Subtracting it raises real
# non-mated cosines, by the inverse of this factor in two models. So it is subtracted only where it dominates.
_CENTERED_WEIGHT_FACTOR = 0.86
_MAX_UNCENTERED_MEAN_NORM = 0.45


@dataclass(frozen=True)
class EmbedderStats:
    """The statistics of an external model on the calibration set.

    Attributes
    ----------
    mean : ndarray of shape (D,)
    is_centered : bool
        Whether `mean` is subtracted from the embeddings that are compared.
    cohort : Cohort
        The centered embeddings.
    median_cohort_mean : float
    weights : (float, float)
        As in `ExternalEmbedding`.
    """

    mean: Float32Array
    is_centered: bool
    cohort: Cohort
    median_cohort_mean: float
    weights: tuple[float, float]


class Embedder:
    """A calibrated external embedding model.

    Parameters
    ----------
    function : callable
        Maps an ArcFace crop of shape (112, 112, 3), RGB uint8, to an embedding.
    name : str
        The specification that loads the model again.

    Attributes
    ----------
    version : str
        A digest of its embedding of a fixed face, since two models can have the same name.
    stats : EmbedderStats

    Raises
    ------
    EmbedderError
        If the model fails the self-test or returns invalid embeddings.
    """

    def __init__(self, function: Callable[[ImageArray], ArrayLike], name: str) -> None:
        self._function = function
        self.name = name
        self.version = hashlib.sha256(self(load_calibration_set()[0]).round(3).tobytes()).hexdigest()[:16]
        self.stats = self._calibrate()

    def __call__(self, aligned_crop: ImageArray) -> Float32Array:
        """Return the L2-normalized embedding of one crop."""
        try:
            output = self._function(aligned_crop.copy())
        except FacewarpError as error:
            raise EmbedderError(f"the embedder can't be used: {error}") from error
        try:
            embedding = np.asarray(output, np.float32).ravel()
        except (TypeError, ValueError) as error:
            raise EmbedderError(f"the embedder {self.name} must return a vector of numbers ({error})") from error
        if len(embedding) < 2 or not np.isfinite(embedding).all():
            raise EmbedderError(
                f"the embedder {self.name} must return at least 2 values, all finite, got {len(embedding)} of which "
                f"{np.isfinite(embedding).sum()} are finite"
            )
        return l2_normalize(embedding)

    def calibrate_embedding(self, embedding: Float32Array) -> ExternalEmbedding:
        """Return this model's part of a template, given its embedding of the crop."""
        stats = self.stats
        self._validate_lengths([stats.mean, embedding])
        centered = quantize_embeddings(l2_normalize(embedding - stats.mean))
        cohort_excess = max(stats.cohort.compute_mean(centered) / stats.median_cohort_mean - 1, 0)
        quantized = centered if stats.is_centered else quantize_embeddings(embedding)
        return ExternalEmbedding(dequantize_embeddings(quantized), cohort_excess, stats.weights, self.version)

    def _validate_lengths(self, embeddings: Sequence[Float32Array]) -> None:
        if len(lengths := set(map(len, embeddings))) > 1:
            raise EmbedderError(f"the embedder {self.name} must return vectors of one length, got {sorted(lengths)}")

    def _calibrate(self) -> EmbedderStats:
        """Fit the statistics. The embeddings are cached on disk, since a large model takes many seconds."""
        crops = load_calibration_set()
        key = hashlib.sha256(f"{self.version} {load_recognizer_network().digest}".encode() + crops.tobytes())
        cache_path = platformdirs.user_cache_path("facewarp") / f"embedder-{key.hexdigest()[:16]}.npz"
        with contextlib.suppress(FacewarpError, KeyError):
            cached = read_arrays(cache_path)
            return _fit_stats(self.name, cached["vectors"], cached["own"])
        light_angles = np.linspace(0, 2 * np.pi, _SELF_TEST_PROBE_COUNT)
        embeddings = [self(crop) for crop in (*crops, *map(_augment_crop, crops, light_angles, strict=False))]
        self._validate_lengths(embeddings)
        builtin = l2_normalize(np.array([compute_cells(crop).sum((0, 1)) for crop in crops]))
        stats = _fit_stats(self.name, np.array(embeddings), builtin)
        with contextlib.suppress(FacewarpError):
            write_arrays(cache_path, {"vectors": np.array(embeddings), "own": builtin}, overwrite=True)
        return stats


def load_embedder(embedder: EmbedderSpec | Embedder | None) -> Embedder | None:
    """Load and calibrate an external embedding model.

    Parameters
    ----------
    embedder : str, path, callable, Embedder or None
        An ONNX file or its Hugging Face URL, optionally followed by ``:bgr`` and an input range such as ``:0..255``;
        or a function as in `Embedder`. An `Embedder` or None is returned unchanged.

    Returns
    -------
    Embedder or None

    Raises
    ------
    EmbedderError
        If the model can't be fetched or fails the self-test.
    InputError
        If `embedder` is none of the above.
    """
    if embedder is None or isinstance(embedder, Embedder):
        return embedder
    if isinstance(embedder, str | os.PathLike):
        return _load_onnx_embedder(os.fspath(embedder))
    if callable(embedder):
        return Embedder(embedder, f"function:{getattr(embedder, '__qualname__', type(embedder).__qualname__)}")
    raise InputError(f"embedder must be an .onnx file, its Hugging Face URL or a function, got {embedder!r}")


def load_calibration_set() -> ImageArray:
    """Return synthetic aligned crops of shape (N, 112, 112, 3): blends of all ages and groups, some degraded."""
    return load_bundled_model("panel.jpg", _parse_calibration_set)


def _parse_calibration_set(content: bytes, name: str) -> ImageArray:
    return read_rgb(content).reshape(-1, ALIGNED_SIDE, ALIGNED_SIDE, 3)


def _fit_stats(name: str, embeddings: Float32Array, builtin: Float32Array) -> EmbedderStats:
    """`embeddings` has a row for each calibration face, followed by those of the self-test's probes."""
    face_count = len(builtin)
    mean = embeddings[:face_count].mean(0)
    faces, probes = np.split(l2_normalize(embeddings - mean), [face_count])
    is_non_mated = ~np.eye(face_count, dtype=bool)
    cosines = probes @ faces.T
    accuracy = np.mean(cosines.argmax(1) == np.arange(len(probes)))
    separation = cosines.diagonal().mean() / max((faces @ faces.T)[is_non_mated].std(), 1e-9)
    if accuracy < _MIN_RANK1_ACCURACY or separation <= _MIN_SEPARATION:
        raise EmbedderError(
            f"the embedder {name} fails its self-test on relit faces: rank-1 accuracy {accuracy:.0%} (minimum "
            f"{_MIN_RANK1_ACCURACY:.0%}), separation {separation:.1f} (minimum {_MIN_SEPARATION}). "
            "Check its channel order and input range, as in model.onnx:bgr:0..255"
        )

    quantized = quantize_embeddings(faces)
    cohort_means = [
        Cohort(quantized[is_other], _COHORT_TOP_K).compute_mean(face)
        for face, is_other in zip(quantized, is_non_mated, strict=True)
    ]
    is_centered = bool(np.linalg.norm(mean) > _MAX_UNCENTERED_MEAN_NORM)
    builtin_cosines, external_cosines = ((unit @ unit.T)[is_non_mated] for unit in (builtin, faces))
    builtin_weight, external_weight = _compute_weights(builtin_cosines, external_cosines, separation)
    weights = builtin_weight, external_weight * (_CENTERED_WEIGHT_FACTOR if is_centered else 1)
    cohort = Cohort(quantized, _COHORT_TOP_K)
    return EmbedderStats(mean, is_centered, cohort, float(np.median(cohort_means)), weights)


def _compute_weights(builtin: Float32Array, external: Float32Array, separation: float) -> tuple[float, float]:
    """Weight two models' non-mated cosines so that their sum has the upper tail of `builtin`.

    That tail has two sources, whose variances add. Chance alignment shows in the cosines' variance, and averages out
    between models. Real resemblance does not, and for the built-in network it is about as large.
    """
    ratio = np.interp(separation, _SEPARATION_RANGE, _RELATIVE_WEIGHT_RANGE) * builtin.std() / external.std()
    fraction = float(ratio / (1 + ratio))
    fused_variance = ((1 - fraction) * builtin + fraction * external).var()
    scale = float(np.sqrt(2 * builtin.var() / (builtin.var() + fused_variance)))
    return scale * (1 - fraction), scale * fraction


def _augment_crop(aligned_crop: ImageArray, light_angle: float) -> ImageArray:
    """Mirror a crop, light it from `light_angle` radians, and shift it by 3 pixels."""
    y, x = np.indices((ALIGNED_SIDE, ALIGNED_SIDE, 1))[:2] / ALIGNED_SIDE - 0.5
    relit = aligned_crop[:, ::-1] * np.exp(1.2 * (x * np.cos(light_angle) + y * np.sin(light_angle)) - 0.2)
    shift = SimilarityTransform(-3 * complex(np.sin(light_angle), np.cos(light_angle)), 1)
    return warp_similarity(relit, shift, (ALIGNED_SIDE, ALIGNED_SIDE), antialias=None).clip(0, 255).astype(np.uint8)


def _load_onnx_embedder(spec: str) -> Embedder:
    model = load_external_model("embedder", spec, EmbedderError)
    return Embedder(model, model.name)
