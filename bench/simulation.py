"""Large benchmark galleries: a real one, extended with simulated people who have features but no token image."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from facewarp._typing import Float32Array
from facewarp.gallery.index import FeatureCache
from facewarp.gallery.schema import CacheKind, open_database
from facewarp.gallery.store import BLOCK_SIZE, RowIds, Store
from facewarp.recognition.embedding import l2_normalize
from facewarp.recognition.features import FEATURE_SIZE, STATS_SIZE, FeatureMatrix
from facewarp.recognition.recognizer import Recognizer
from facewarp.recognition.scoring import QUANTIZATION_SCALE

type Block = tuple[RowIds, Float32Array]
"""Consecutive photo ids within one cache block, and their features."""

_ID_RANGE = "WITH ids(n) AS (SELECT :first UNION ALL SELECT n + 1 FROM ids WHERE n < :last)"


def read_features(path: Path) -> Float32Array:
    """Return the cached features of a gallery's photos, in order of id."""
    with closing(sqlite3.connect(path)) as connection:
        rows = connection.execute("SELECT value FROM cache WHERE kind = ? ORDER BY photo", [CacheKind.FEATURES])
        return np.array([np.frombuffer(value, np.float32) for (value,) in rows])


class FeatureSimulator:
    """Samples unit embeddings with the mean and covariance of real ones, and the calibration stats of real faces."""

    def __init__(self, real_features: Float32Array) -> None:
        embeddings = real_features[:, :-STATS_SIZE]
        variances, axes = np.linalg.eigh(np.cov(embeddings.T))
        self._stats = real_features[:, -STATS_SIZE:]
        # Uniform samples are faster to draw than normal ones, and their sums are nearly normal.
        self._mixing = (axes * np.sqrt(12 * variances.clip(0))).T.astype(np.float32)
        self._offset = embeddings.mean(0) - self._mixing.sum(0) / 2

    def sample_features(self, count: int, seed: int) -> Float32Array:
        """Return `count` rows of features."""
        rng = np.random.default_rng(seed)
        embeddings = l2_normalize(rng.random((count, len(self._mixing)), np.float32) @ self._mixing + self._offset)
        quantized = np.round(embeddings * QUANTIZATION_SCALE) / QUANTIZATION_SCALE
        return np.hstack([quantized, rng.choice(self._stats, count)])

    def iter_blocks(self, first_id: int, last_id: int) -> Iterator[Block]:
        """Yield simulated photos with the ids from `first_id` to `last_id`."""
        for number in range(first_id // BLOCK_SIZE, last_id // BLOCK_SIZE + 1):
            photo_ids = np.arange(max(first_id, number * BLOCK_SIZE), min(last_id + 1, (number + 1) * BLOCK_SIZE))
            yield photo_ids, self.sample_features(len(photo_ids), number)


def add_simulated_people(path: Path, blocks: Iterable[Block]) -> None:
    """Add a person for each photo. As after enrollment, full blocks are packed and the last one is in rows."""
    with closing(Store(open_database(path))) as store, store.begin_write() as connection:
        cache = FeatureCache(store, CacheKind.FEATURES, Recognizer().version, FEATURE_SIZE)
        last_real_id = store.get_state().last_photo_id
        for photo_ids, features in blocks:
            first_id, last_id = int(photo_ids[0]), int(photo_ids[-1])
            bounds = {"first": first_id, "last": last_id}
            connection.execute(
                f"{_ID_RANGE} INSERT INTO people SELECT n, printf('simulated %07d', n), NULL FROM ids", bounds
            )
            connection.execute(
                f"{_ID_RANGE} INSERT INTO photos SELECT n, n, n || '.jpg', CAST(printf('%032d', n) AS BLOB), "
                "(SELECT landmarks FROM photos WHERE id = 1) FROM ids",
                bounds,
            )
            if len(photo_ids) == BLOCK_SIZE:
                cache.write_block(first_id // BLOCK_SIZE, photo_ids, FeatureMatrix.from_features(features))
                continue
            rows = zip(photo_ids.tolist(), features, strict=True)
            values = {photo_id: {cache.kind: row.tobytes()} for photo_id, row in rows}
            store.write_cache(values, {cache.kind: cache.version})
            if first_id == last_real_id + 1 and (last_id + 1) % BLOCK_SIZE == 0:
                cache.pack_block(first_id // BLOCK_SIZE)


def copy_real_tokens(path: Path, photo_ids: Iterable[int], real_photo_count: int) -> None:
    """Give simulated photos the token of a real one, which a search reads for its first candidate."""
    with closing(sqlite3.connect(path)) as connection, connection:
        pairs = [(photo_id, 1 + photo_id % real_photo_count) for photo_id in photo_ids]
        connection.executemany("INSERT OR IGNORE INTO tokens SELECT ?, jpeg FROM tokens WHERE photo = ?", pairs)
