"""Correspondences between two grids of descriptors. Positions and displacements here are in grid cells."""

from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._typing import Float32Array
from ..imaging.geometry import make_pixel_grid
from .kernels import CenteredBand, Descriptors, FlowParams, create_runtime
from .params import WarpParams

_MAX_ROUND_TRIP_ERROR = 1.0
_FLOW_INVERSION_ITERATIONS = 4


@dataclass(frozen=True, eq=False)
class GridMatch:
    """A solver's result for one pair of grids, with the inputs from which further results are computed on demand."""

    source: Descriptors
    target: Descriptors
    params: WarpParams
    energy: float
    mapping: NDArray[np.int32]
    """The target cell of each source cell as (x, y), with the shape (h, w, 2)."""
    lower_bounds: list[float]
    band: CenteredBand | None = None
    refined_flows: tuple[Float32Array, Float32Array] | None = None
    """The sub-pixel forward and backward flows of coarse-to-fine warping."""

    @cached_property
    def flow(self) -> Float32Array:
        """The displacement of each source cell, with the shape (h, w, 2)."""
        if self.refined_flows:
            return self.refined_flows[0]
        return (self.mapping - make_pixel_grid(self.mapping.shape)).astype(np.float32)

    def compute_local_distances(self) -> Float32Array:
        """Return each source cell's truncated distance to its target cell, with the shape (h, w)."""
        # The band is irrelevant to the distances, and need not be feasible for these sizes.
        params = replace(self.params, band=None)
        return _core.compute_local_distances(self.source, self.target, self.mapping, params).astype(np.float32)

    def compute_consistency_mask(self) -> NDArray[np.bool_]:
        """Return whether each source cell maps into the target, and the backward flow returns it to within one cell."""
        positions = self.flow + make_pixel_grid(self.flow.shape).astype(np.float32)
        errors = self.flow + _sample_field(self._compute_backward_flow(), positions)
        is_inside = ((positions >= -0.5) & (positions <= np.subtract(self.target.shape[1::-1], 0.5))).all(-1)
        return is_inside & (np.hypot(errors[..., 0], errors[..., 1]) <= _MAX_ROUND_TRIP_ERROR)

    def _compute_backward_flow(self) -> Float32Array:
        if self.refined_flows:
            return self.refined_flows[1]
        band = self.band and self.band._replace(centers=_invert_flow(self.flow, self.target.shape))
        return match_single_grid(self.target, self.source[None], self.params, band, n_jobs=1)[0].flow


def match_single_grid(
    source: Descriptors, targets: Descriptors, params: WarpParams, band: CenteredBand | None, n_jobs: int | None
) -> list[GridMatch]:
    """Solve for one source, (h, w, C), against each of `targets`, (N, h2, w2, C), optionally in a centered `band`."""
    results = _core.align_images(source, targets, params, band, create_runtime(n_jobs))
    return [GridMatch(source, target, params, *result, band) for target, result in zip(targets, results, strict=True)]


def match_coarse_to_fine(
    source: Descriptors, targets: Descriptors, params: FlowParams, n_jobs: int | None
) -> list[GridMatch]:
    """Solve coarse to fine for one source, (h, w, C), against each of `targets`, (N, h, w, C)."""
    results = _core.compute_flows(source, targets, params, create_runtime(n_jobs))
    warp_params = WarpParams(params.method, params.threshold, params.penalty)
    return [
        GridMatch(source, target, warp_params, *finest_level, refined_flows=(forward, backward))
        for target, (finest_level, forward, backward) in zip(targets, results, strict=True)
    ]


def _sample_field(field: Float32Array, positions: Float32Array) -> Float32Array:
    return np.asarray(
        cv2.remap(field, positions[..., 0], positions[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    )


def _invert_flow(flow: Float32Array, target_shape: tuple[int, ...]) -> NDArray[np.int32]:
    """Return the rounded inverse of `flow` on the target's grid, by fixed-point iteration."""
    positions = make_pixel_grid(target_shape).astype(np.float32)
    inverse = np.zeros_like(positions)
    for _ in range(_FLOW_INVERSION_ITERATIONS):
        inverse = -_sample_field(flow, positions + inverse)
    return np.rint(inverse).astype(np.int32)
