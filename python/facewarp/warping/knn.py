"""The paper's classifier: nearest neighbors by warping energy, among all references or among a shortlist."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from ..io.images import ImageLike
from .descriptors import Descriptor, Size, load_gray_stack
from .kernels import Descriptors, Energies, KnnQuery, compute_mean_energies, find_nearest, validate_descriptors
from .params import WarpParams

_PROBE_BATCH_SIZE = 256
_COARSE_SIDE = 16


@dataclass
class KnnIndex:
    """References as descriptors, for search by warping energy. The options are those of `facewarp.WarpClassifier`."""

    descriptor: Descriptor | None
    """None if the inputs are descriptors."""
    size: Size
    params: WarpParams
    reverse: bool = False
    prune: bool = True
    shortlist: int | None = None
    """The number of references that are warped for each probe. None is all."""
    views: list[Descriptors] = field(default_factory=list)
    _coarse_views: dict[int, list[Descriptors]] = field(default_factory=dict, repr=False)

    def fit(self, references: Sequence[ImageLike], halves: bool, n_jobs: int | None) -> None:
        """Store the references' descriptors. With `halves`, their left and right halves are views too (§5.3).

        Raises
        ------
        InputError
            If `halves` is set without `reverse`, or for references that are one pixel wide.
        """
        full = self._compute_descriptors(references, n_jobs).copy()
        half_width = full.shape[2] // 2
        if halves and not (self.reverse and half_width):
            raise InputError(
                f"halves needs `reverse=True` and a width of at least 2, got {self.reverse!r} and {full.shape[2]}"
            )
        self.views = [full, full[:, :, :half_width].copy(), full[:, :, -half_width:].copy()] if halves else [full]
        self._coarse_views = {}

    def find_nearest(
        self, probes: Sequence[ImageLike], k: int, n_jobs: int | None
    ) -> tuple[Energies, NDArray[np.intp]]:
        """Return the energies per pixel and the indices of each probe's `k` nearest references, each (n_probes, k).

        References beyond the shortlist follow in the order of their coarse energies, with an infinite energy.
        """
        batches = (probes[start : start + _PROBE_BATCH_SIZE] for start in range(0, len(probes), _PROBE_BATCH_SIZE))
        results = [self._search_batch(self._compute_descriptors(batch, n_jobs), k, n_jobs) for batch in batches]
        energies, indices = zip(*results, strict=True)
        return np.concatenate(energies), np.concatenate(indices)

    def _search_batch(self, probes: Descriptors, k: int, n_jobs: int | None) -> tuple[Energies, NDArray[np.intp]]:
        reference_count = len(self.views[0])
        shortlist_size = min(self.shortlist or reference_count, reference_count)
        query = KnnQuery(self.views, min(k, shortlist_size), self.reverse, self.prune)
        if shortlist_size == reference_count and (k == reference_count or not self._benefits_from_ordering()):
            return find_nearest(probes, query, self.params, n_jobs)
        estimates = self._estimate_energies(probes, n_jobs)
        ranking = np.argsort(estimates.min(1), kind="stable")
        np.put_along_axis(estimates, ranking[:, None, shortlist_size:], np.inf, 2)
        order = np.argsort(estimates.reshape(len(probes), -1), kind="stable")
        candidates = order[:, : shortlist_size * len(self.views)].astype(np.uintp)
        energies, indices = find_nearest(probes, query._replace(candidates=candidates), self.params, n_jobs)
        excluded = ranking[:, shortlist_size:k]
        return np.hstack([energies, np.full(excluded.shape, np.inf)]), np.hstack([indices, excluded])

    def _benefits_from_ordering(self) -> bool:
        """Return whether pruning saves more time than it takes to sort the references by their coarse energies."""
        method = self.params.method
        is_slow = method in ("trws", "ctrws") or (method not in ("none", "zow") and self.params.band is None)
        return self.prune and is_slow

    def _estimate_energies(self, probes: Descriptors, n_jobs: int | None) -> Energies:
        """Return CTSDP's energies on a coarse grid, with the shape (n_probes, n_views, n_references)."""
        step = max(2, math.ceil(max(probes.shape[1:3]) / _COARSE_SIDE))
        if step not in self._coarse_views:
            self._coarse_views[step] = [_average_pool(view, step) for view in self.views]
        probes, views = _average_pool(probes, step), self._coarse_views[step]
        params = WarpParams("ctsdp", self.params.threshold, self.params.penalty)
        if self.reverse:
            return np.stack([compute_mean_energies(view, probes, params, n_jobs).T for view in views], 1)
        return np.stack([compute_mean_energies(probes, view, params, n_jobs) for view in views], 1)

    def _compute_descriptors(self, images: Sequence[ImageLike], n_jobs: int | None) -> Descriptors:
        if self.descriptor is None:
            return validate_descriptors("X", images, "NHWC")
        stack = load_gray_stack(images, self.size)
        self.size = stack.shape[1], stack.shape[2]
        return self.descriptor(stack, n_jobs)


def _average_pool(stack: Descriptors, step: int) -> Descriptors:
    """Return the mean descriptor of each `step` × `step` block. Incomplete blocks at the far edges are dropped."""
    count, height, width, channel_count = stack.shape
    block_height, block_width = min(step, height), min(step, width)
    row_count, column_count = height // block_height, width // block_width
    blocks = stack[:, : row_count * block_height, : column_count * block_width]
    blocks = blocks.reshape(count, row_count, block_height, column_count, block_width, channel_count)
    area = block_height * block_width
    return ((blocks.sum((2, 4), np.uint32) + area // 2) // area).astype(np.uint8)
