"""The in-memory feature index. It follows the file, and is rebuilt from the tokens when a model changes."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import parallel
from .._progress import ProgressCallback
from ..errors import EmbedderError, FacewarpError, GalleryError, NotEnrolledError
from ..recognition.features import FEATURE_SIZE, STATS_SIZE, FeatureMatrix, References, RowIndices
from ..recognition.preprocessing import AlignedFace
from ..recognition.recognizer import Recognizer
from ..recognition.template import Template
from .person import PersonId
from .schema import CacheKind, make_block_dtype
from .store import BLOCK_SIZE, CacheValues, Photo, RowIds, Store, StoreState
from .token import Token

type ReferenceFace = Token | AlignedFace | Template
"""What is kept of an enrolled face for explanations."""

REBUILD_BATCH_SIZE = 200
PACK_BATCH_SIZE = 32


@dataclass(frozen=True, eq=False)
class MemoryPhotos:
    """The photo and the face of each index row, in memory."""

    photos: Sequence[Photo]
    faces: Sequence[ReferenceFace]

    def __len__(self) -> int:
        return len(self.photos)

    def get_rows(self, rows: Sequence[int]) -> list[Photo]:
        """Return the photos at `rows`."""
        return [self.photos[row] for row in rows]

    def get_face(self, row: int) -> ReferenceFace:
        """Return the face at `row`."""
        return self.faces[row]

    def find_row(self, person_id: PersonId) -> int | None:
        """Return the row of one of a person's photos, or None."""
        return next((row for row, photo in enumerate(self.photos) if str(photo.person) == str(person_id)), None)


@dataclass(frozen=True, eq=False)
class StoredPhotos:
    """The photo of each index row, read from the store on demand.

    Attributes
    ----------
    photo_ids : ndarray of shape (n_rows,)
        In ascending order.
    owner_ids : ndarray of shape (n_rows,)
        Each photo's row id in ``people``.
    """

    store: Store
    photo_ids: RowIds
    owner_ids: RowIds

    def __len__(self) -> int:
        return len(self.photo_ids)

    def get_rows(self, rows: Sequence[int]) -> list[Photo]:
        """Return the photos at `rows`, or raise a `NotEnrolledError` if one has been removed or reassigned since."""
        photo_ids = self.photo_ids.take(rows).tolist()
        photos = self.store.get_photos(dict(zip(photo_ids, self.owner_ids.take(rows).tolist(), strict=True)))
        return [photos[photo_id] for photo_id in photo_ids]

    def get_face(self, row: int) -> ReferenceFace:
        """Return the token at `row`, or raise a `NotEnrolledError` if its photo has been removed since."""
        return self.store.get_token(int(self.photo_ids[row]))

    def find_row(self, person_id: PersonId) -> int | None:
        """Return the row of one of a person's photos, or None."""
        with suppress(NotEnrolledError):
            for photo in self.store.list_photos(person_id):
                row = int(np.searchsorted(self.photo_ids, photo.id))
                if row < len(self) and self.photo_ids[row] == photo.id:
                    return row
        return None


class IndexSnapshot(NamedTuple):
    """The index at one moment. Row n of `references` belongs to row n of `photos`."""

    photos: StoredPhotos
    references: References


@dataclass(frozen=True)
class FeatureCache:
    """The stored feature vectors of one kind and model version. Damaged values count as missing.

    Reading a row for each photo would dominate a large gallery's start-up. So each full run of `BLOCK_SIZE` photo ids
    is also stored as one block. The store deletes a block with any of its photos, and the next search repacks it.
    """

    store: Store
    kind: CacheKind
    version: str
    feature_size: int

    def read_block(self, block_number: int) -> tuple[RowIds, FeatureMatrix]:
        """Return the photo ids and features in a block."""
        value = self.store.read_block(self.kind, self.version, block_number)
        dtype = self._make_dtype()
        records = np.frombuffer(value if isinstance(value, bytes) and not len(value) % dtype.itemsize else b"", dtype)
        if not np.isfinite(records["stats"]).all():
            records = records[:0]
        return records["photo_id"], FeatureMatrix(records["embedding"], records["stats"])

    def read_rows(self, first_id: int, last_id: int) -> tuple[RowIds, FeatureMatrix]:
        """Return the photo ids and features in the cache's rows from `first_id` to `last_id`."""
        return self.parse_rows(self.store.read_cache(self.kind, self.version, first_id, last_id))

    def parse_rows(self, rows: Iterable[tuple[int, object]]) -> tuple[RowIds, FeatureMatrix]:
        """Return the photo ids and features of the valid ones among (photo id, value) pairs."""
        byte_count = self.feature_size * np.dtype(np.float32).itemsize
        values = {photo_id: value for photo_id, value in rows if isinstance(value, bytes) and len(value) == byte_count}
        features = np.frombuffer(b"".join(values.values()), np.float32).reshape(-1, self.feature_size)
        is_valid = (np.abs(features[:, :-STATS_SIZE]) <= 1).all(1) & np.isfinite(features[:, -STATS_SIZE:]).all(1)
        return np.array(list(values), np.int64)[is_valid], FeatureMatrix.from_features(features[is_valid])

    def pack_block(self, block_number: int) -> None:
        """Write a block from its rows. One transaction does both, so the block cannot revive a removed photo."""
        first_id = block_number * BLOCK_SIZE
        with self.store.begin_write():
            self.write_block(block_number, *self.read_rows(first_id, first_id + BLOCK_SIZE - 1))

    def write_block(self, block_number: int, photo_ids: RowIds, features: FeatureMatrix) -> None:
        """Store `features` as a block."""
        records = np.empty(len(photo_ids), self._make_dtype())
        records["photo_id"] = photo_ids
        records["embedding"] = features.embeddings
        records["stats"] = features.stats
        self.store.write_block(self.kind, self.version, block_number, records.tobytes())

    def _make_dtype(self) -> np.dtype[np.void]:
        return make_block_dtype(self.feature_size - STATS_SIZE, STATS_SIZE)


class Index:
    """The features of every enrolled photo.

    Attributes
    ----------
    recognizer : Recognizer
    versions : dict
        For each `CacheKind`, the version of the models that compute it.
    """

    _state: StoreState
    _snapshot: IndexSnapshot

    def __init__(self, store: Store, recognizer: Recognizer, progress: ProgressCallback, n_jobs: int | None) -> None:
        self.recognizer = recognizer
        self.versions = {CacheKind.FEATURES: recognizer.version}
        self._store = store
        self._progress = progress
        self._n_jobs = n_jobs
        feature_sizes = {CacheKind.FEATURES: FEATURE_SIZE}
        if embedder := recognizer.embedder:
            self.versions[CacheKind.EXTERNAL_FEATURES] = f"{self.versions[CacheKind.FEATURES]}-{embedder.version}"
            feature_sizes[CacheKind.EXTERNAL_FEATURES] = len(embedder.stats.mean) + STATS_SIZE
        self._caches = [FeatureCache(store, kind, self.versions[kind], size) for kind, size in feature_sizes.items()]
        self._unsaved_values: dict[int, CacheValues] = {}  # Rebuilt for a file that cannot be written.
        self._reset()

    def refresh(self) -> IndexSnapshot:
        """Load every change that any process has committed, and return the result."""
        database = self._store.database
        with database.lock():
            rebuilt_ids: set[int] = set()
            while self._store.get_state() != self._state:
                with database.transaction():
                    state = self._store.get_state()
                    if state.revision != self._state.revision or state.last_photo_id < self._state.last_photo_id:
                        self._reset(state.revision)
                        rebuilt_ids.clear()
                    photo_ids, owner_ids = self._store.list_photo_ids(after_id=self._state.last_photo_id)
                    stale_ids, unpacked_blocks = self._load_features(photo_ids, state.last_photo_id)
                if rebuilt_ids.intersection(stale_ids):
                    raise GalleryError(f"{self._store.name}: its cache is damaged")
                if stale_ids:
                    for _ in self._progress(self._rebuild_cache(stale_ids), "Updating the gallery", len(stale_ids)):
                        pass
                    rebuilt_ids.update(stale_ids)
                else:
                    self._append_rows(photo_ids, owner_ids)
                    self._state = state
                    self._try_pack_blocks(unpacked_blocks)
            return self._snapshot

    @contextmanager
    def begin_insert(self) -> Iterator[None]:
        """Begin a transaction that adds photos. If it fails, the index drops the rows that it read within it."""
        with self._store.database.lock():
            try:
                with self._store.begin_write():
                    first_block = _count_full_blocks(self._store.get_state().last_photo_id)
                    yield
                    for block_number in range(first_block, _count_full_blocks(self._store.get_state().last_photo_id)):
                        for cache in self._caches:
                            cache.pack_block(block_number)
            except BaseException:
                self._reset()
                raise

    def clear(self) -> None:
        """Drop everything from memory, so that nothing of a removed person stays there."""
        with self._store.database.lock():
            self._reset()

    def _reset(self, revision: tuple[object, int] | None = None) -> None:
        self._state = StoreState(revision, 0)
        self._features = {cache.kind: FeatureMatrix.empty(0, cache.feature_size) for cache in self._caches}
        self._unsaved_values = {}
        no_ids = np.zeros(0, np.int64)
        self._snapshot = IndexSnapshot(StoredPhotos(self._store, no_ids, no_ids), References.from_templates([]))

    def _load_features(self, photo_ids: RowIds, last_photo_id: int) -> tuple[list[int], list[tuple[FeatureCache, int]]]:
        """Read features into the rows after the last used one.

        Returns the ids of the photos that lack features, and the full blocks that had to be read row by row.
        """
        stale_ids: set[int] = set()
        unpacked_blocks = []
        block_numbers, starts = np.unique(photo_ids // BLOCK_SIZE, return_index=True)
        bounds = list(itertools.pairwise([*starts, len(photo_ids)]))
        for cache in self._caches:
            rows = self._reserve_rows(cache, len(photo_ids))
            for block_number, (start, end) in zip(block_numbers.tolist(), bounds, strict=True):
                ids, target = photo_ids[start:end], rows[start:end]
                is_missing = ~_copy_features(*cache.read_block(block_number), ids, target)
                if not is_missing.any():
                    continue
                is_missing &= ~_copy_features(*cache.read_rows(*ids[is_missing][[0, -1]].tolist()), ids, target)
                if block_number < _count_full_blocks(last_photo_id) and not is_missing.any():
                    unpacked_blocks.append((cache, block_number))
                unsaved_rows = (
                    (photo_id, self._unsaved_values[photo_id][cache.kind])
                    for photo_id in ids[is_missing].tolist()
                    if photo_id in self._unsaved_values
                )
                is_missing &= ~_copy_features(*cache.parse_rows(unsaved_rows), ids, target)
                stale_ids.update(ids[is_missing].tolist())
        return sorted(stale_ids), unpacked_blocks

    def _reserve_rows(self, cache: FeatureCache, row_count: int) -> FeatureMatrix:
        """Return rows after the used ones, which never change, because another thread may be searching them."""
        used_count = len(self._snapshot.photos)
        features = self._features[cache.kind]
        if used_count + row_count > len(features):
            self._features[cache.kind] = FeatureMatrix.empty((used_count + row_count) * 5 // 4, cache.feature_size)
            self._features[cache.kind][:used_count] = features[:used_count]
        return self._features[cache.kind][used_count : used_count + row_count]

    def _append_rows(self, photo_ids: RowIds, owner_ids: RowIds) -> None:
        previous = self._snapshot.photos
        photos = StoredPhotos(
            self._store, np.append(previous.photo_ids, photo_ids), np.append(previous.owner_ids, owner_ids)
        )
        features = {kind: matrix[: len(photos)] for kind, matrix in self._features.items()}
        references = References(
            features[CacheKind.FEATURES],
            features.get(CacheKind.EXTERNAL_FEATURES),
            _compact_labels(photos.owner_ids),
        )
        self._snapshot = IndexSnapshot(photos, references)

    def _try_pack_blocks(self, blocks: list[tuple[FeatureCache, int]]) -> None:
        with suppress(GalleryError):  # A file that cannot be written only opens more slowly.
            for batch in itertools.batched(blocks, PACK_BATCH_SIZE, strict=False):
                with self._store.begin_write():
                    for cache, block_number in batch:
                        cache.pack_block(block_number)

    def _rebuild_cache(self, photo_ids: list[int]) -> Iterator[None]:
        """Yield after each photo. Each batch is saved at once, so an interrupted rebuild resumes."""
        compute_values = functools.partial(compute_cache_values, self.recognizer)
        for batch in itertools.batched(photo_ids, REBUILD_BATCH_SIZE, strict=False):
            tokens = self._read_tokens(batch)
            values_by_photo = {}
            results = parallel.map_items(compute_values, tokens.values(), n_jobs=self._n_jobs)
            for photo_id, result in zip(tokens, results, strict=True):
                if isinstance(result, EmbedderError):
                    raise result
                if isinstance(result, FacewarpError):
                    raise GalleryError(f"{self._store.name}: photo {photo_id} can't be used ({result}); remove it")
                values_by_photo[photo_id] = result
                yield
            try:
                with self._store.begin_write():
                    # A concurrent restore may have given these ids to other photos.
                    current_tokens = self._read_tokens(tokens)
                    valid_ids = [photo_id for photo_id, token in current_tokens.items() if token == tokens[photo_id]]
                    self._store.write_cache({key: values_by_photo[key] for key in valid_ids}, self.versions)
            except GalleryError:
                self._unsaved_values |= values_by_photo

    def _read_tokens(self, photo_ids: Iterable[int]) -> dict[int, Token]:
        tokens = {}
        for photo_id in photo_ids:
            with suppress(NotEnrolledError):
                tokens[photo_id] = self._store.get_token(photo_id)
        return tokens


def serialize_template(template: Template) -> CacheValues:
    """Return the values that the cache stores for `template`."""
    record = References.from_templates([template])
    matrices = {CacheKind.FEATURES: record.features, CacheKind.EXTERNAL_FEATURES: record.external_features}
    return {kind: matrix.to_features().tobytes() for kind, matrix in matrices.items() if matrix is not None}


def compute_cache_values(recognizer: Recognizer, token: Token) -> CacheValues:
    """Return the values that the cache stores for `token`."""
    return serialize_template(recognizer.create_template(token.align(), is_reference=True))


def _count_full_blocks(last_photo_id: int) -> int:
    return (last_photo_id + 1) // BLOCK_SIZE


def _copy_features(
    source_ids: RowIds, source: FeatureMatrix, target_ids: RowIds, target: FeatureMatrix
) -> NDArray[np.bool_]:
    """Copy rows with equal ids from `source` to `target`, and return the mask of the target rows that were filled."""
    if np.array_equal(source_ids, target_ids):
        target[:] = source
        return np.ones(len(target_ids), bool)
    _, source_rows, target_rows = np.intersect1d(source_ids, target_ids, return_indices=True)
    target[target_rows] = source[source_rows]
    return np.bincount(target_rows, minlength=len(target_ids)) > 0


def _compact_labels(owner_ids: RowIds) -> RowIndices:
    """Return labels that are equal where `owner_ids` are, and small enough to index an array."""
    if owner_ids.min(initial=0) >= 0 and owner_ids.max(initial=0) <= 2 * len(owner_ids):
        return owner_ids.astype(np.intp, copy=False)
    return np.unique(owner_ids, return_inverse=True)[1]
