"""The feature records of many faces in compact form, and the exhaustive comparison of probes with them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._typing import Float32Array
from .calibration import Calibration, QualityFeatures, fuse_similarities, load_calibration, normalize_cosines
from .embedding import EMBEDDING_SIZE
from .scoring import QuantizedEmbeddings, compute_cosines, dequantize_embeddings, quantize_embeddings
from .template import Template

type RowIndices = NDArray[np.intp]

STATS_SIZE = 2
FEATURE_SIZE = EMBEDDING_SIZE + STATS_SIZE

_ROWS_PER_TASK = 2**15


@dataclass(frozen=True)
class FeatureMatrix:
    """Feature records, one row per face, with the embeddings in int16.

    Attributes
    ----------
    embeddings : ndarray of shape (N, D), dtype int16
    stats : ndarray of shape (N, 2), dtype float32
        From `Calibration.compute_stats`, or `Calibration.compute_external_stats`.
    """

    embeddings: QuantizedEmbeddings
    stats: Float32Array

    @classmethod
    def from_features(cls, features: Float32Array) -> Self:
        """Quantize feature records of shape (N, D + 2)."""
        return cls(quantize_embeddings(features[:, :-STATS_SIZE]), features[:, -STATS_SIZE:].copy())

    @classmethod
    def empty(cls, row_count: int, feature_size: int) -> Self:
        """Allocate uninitialized rows for records of `feature_size` values."""
        embeddings = np.empty((row_count, feature_size - STATS_SIZE), np.int16)
        return cls(embeddings, np.empty((row_count, STATS_SIZE), np.float32))

    def to_features(self) -> Float32Array:
        """Return the feature records, of shape (N, D + 2): each embedding followed by its statistics."""
        return np.hstack([dequantize_embeddings(self.embeddings), self.stats])

    def __len__(self) -> int:
        return len(self.embeddings)

    def __getitem__(self, rows: slice | RowIndices) -> FeatureMatrix:
        return FeatureMatrix(self.embeddings[rows], self.stats[rows])

    def __setitem__(self, rows: slice | RowIndices, values: FeatureMatrix) -> None:
        self.embeddings[rows] = values.embeddings
        self.stats[rows] = values.stats


@dataclass(frozen=True)
class References:
    """The faces that a search runs over, one row per face.

    Attributes
    ----------
    features : FeatureMatrix
    external_features : FeatureMatrix or None
        The records of the external embedding model, if there is one.
    people : ndarray of shape (N,)
        A non-negative integer label, equal for the rows of one person.
    """

    features: FeatureMatrix
    external_features: FeatureMatrix | None
    people: RowIndices

    @classmethod
    def from_templates(
        cls, templates: Sequence[Template], people: ArrayLike | None = None, calibration: Calibration | None = None
    ) -> Self:
        """Collect templates. By default each is a different person, and the calibration is the bundled one."""
        calibration = calibration or load_calibration()
        embeddings = np.array([template.embedding for template in templates], np.float32).reshape(-1, EMBEDDING_SIZE)
        qualities = np.array([template.quality for template in templates]).reshape(-1, len(QualityFeatures._fields))
        external_features = None
        if externals := [template.external for template in templates if template.external]:
            external_embeddings, cohort_excesses, weights, _ = map(np.array, zip(*externals, strict=True))
            external_stats = calibration.compute_external_stats(qualities, cohort_excesses, weights)
            external_features = FeatureMatrix(quantize_embeddings(external_embeddings), external_stats)
        return cls(
            FeatureMatrix(quantize_embeddings(embeddings), calibration.compute_stats(qualities)),
            external_features,
            np.arange(len(templates)) if people is None else np.asarray(people, np.intp),
        )

    def select_rows(self, rows: slice | RowIndices) -> References:
        """Return some of the faces."""
        external_features = None if self.external_features is None else self.external_features[rows]
        return References(self.features[rows], external_features, self.people[rows])

    def compute_similarities(self, references: References, threads: int = 1) -> Float32Array:
        """Return the similarities of these faces to `references`, of shape (n_faces, n_references)."""
        similarities = np.empty((len(self.people), len(references.people)), np.float32)

        def fill_block(start: int) -> None:
            rows = slice(start, start + _ROWS_PER_TASK)
            similarities[:, rows] = self._compare_block(references.select_rows(rows))

        starts = range(0, len(references.people), _ROWS_PER_TASK)
        if min(threads, len(starts)) > 1:
            with ThreadPoolExecutor(threads, "facewarp") as pool:  # `parallel.map_items` might go to a cluster
                list(pool.map(fill_block, starts))
        else:
            for start in starts:
                fill_block(start)
        return similarities

    def _compare_block(self, references: References) -> Float32Array:
        cosines = compute_cosines(self.features.embeddings, references.features.embeddings)
        similarities = normalize_cosines(cosines, self.features.stats, references.features.stats)
        if self.external_features is None or references.external_features is None:
            return similarities
        cosines = compute_cosines(self.external_features.embeddings, references.external_features.embeddings)
        return fuse_similarities(
            similarities, cosines, self.external_features.stats, references.external_features.stats
        )
