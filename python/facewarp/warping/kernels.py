"""The Rust kernels on arrays of descriptors or costs, and the argument types that the binding reads."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _core
from .._validation import resolve_n_jobs, validate_choice, validate_integer
from ..errors import InputError, InputTypeError
from ..imaging.geometry import make_pixel_grid
from .params import TREE_AND_GRAPH_METHODS, Radius, Threshold, WarpParams, estimate_threshold

type Descriptors = NDArray[np.uint8]
type Energies = NDArray[np.float64]

MAX_DISCONTINUITY_PENALTY = 100_000_000
_MAX_DISPLACEMENT = 2**20
_MAX_COST = np.iinfo(np.uint16).max


class Runtime(NamedTuple):
    """The execution options of a call to the core."""

    thread_count: int
    instruction_set: str | None
    """None selects the fastest that the processor supports."""


class KnnQuery(NamedTuple):
    """A search for each probe's `k` nearest references."""

    views: Sequence[Descriptors]
    """`views[n][r]` is view n of reference r. A reference's energy is the minimum over its views."""
    k: int = 1
    reverse: bool = False
    """Whether the references are the sources, and the probe is the target."""
    prune: bool = True
    candidates: NDArray[np.uintp] | None = None
    """For each probe, the pairs to evaluate as `n · reference_count + r`, most likely first. None is every pair."""


class CenteredBand(NamedTuple):
    """A band around a given flow, in grid cells."""

    centers: NDArray[np.int32]
    """The (x, y) displacement at the center of each source cell's band, with the shape (H, W, 2)."""
    radius: tuple[int, int]
    discontinuity_penalty: int


class FlowParams(NamedTuple):
    """The parameters of coarse-to-fine warping. `max_displacement` is (x, y) in grid cells."""

    method: str
    threshold: int | None
    penalty: int
    discontinuity_penalty: int
    max_displacement: tuple[float, float]
    iterations: int


class Labeling(NamedTuple):
    """The result of `warp_costs`."""

    flow: NDArray[np.int32]
    """The (x, y) displacement of each pixel, with the shape (H, W, 2)."""
    energy: float
    """In the units of the costs. For "tsdp" and "ctsdp", it is the mean over the trees."""
    lower_bounds: tuple[float, ...]
    """A lower bound on the energy after each iteration of "trws" and "ctrws"."""


def create_runtime(n_jobs: int | None) -> Runtime:
    """Return the execution options for `n_jobs` and the environment variable ``FACEWARP_SIMD``."""
    return Runtime(resolve_n_jobs(n_jobs), os.environ.get("FACEWARP_SIMD") or None)


def validate_array(name: str, values: object) -> NDArray[Any]:
    """Return `values` as an array, or raise `InputError` if it is ragged."""
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} must all be of one size ({error})") from error


def validate_finite(name: str, values: object) -> NDArray[Any]:
    """Return `values` as a numeric array. Raises `InputTypeError` for another dtype, and `InputError` for NaN."""
    array = validate_array(name, values)
    if array.dtype.kind not in "biuf":
        raise InputTypeError(f"{name} must be an array of numbers, got dtype {array.dtype}")
    if not np.isfinite(array).all():
        raise InputError(f"{name} contains NaN or infinite values")
    return array


def validate_flow(flow: object, shape_hw: tuple[int, ...]) -> NDArray[np.float32]:
    """Return a flow field of the shape (H, W, 2), given one or a constant (x, y). Raises `InputError` otherwise."""
    array = validate_finite("flow", flow).astype(np.float64)
    shape = (*shape_hw[:2], 2)
    if array.shape not in (shape, (2,)):
        raise InputError(f"flow must have shape {shape} or (2,), got {array.shape}")
    if (largest := np.abs(array).max()) > _MAX_DISPLACEMENT:
        raise InputError(f"flow must be at most {_MAX_DISPLACEMENT} in magnitude, got {largest}")
    return np.broadcast_to(array, shape).astype(np.float32)


def validate_descriptors(name: str, descriptors: object, axes: str) -> Descriptors:
    """Return `descriptors` as a uint8 array with one dimension for each letter of `axes`.

    Raises
    ------
    InputTypeError
        If the dtype is not uint8.
    InputError
        If the array is empty or ragged, or has another number of dimensions.
    """
    array = validate_array(name, descriptors)
    if array.size == 0:
        raise InputError(f"{name} must not be empty, got shape {array.shape}")
    if array.dtype != np.uint8:
        raise InputTypeError(f"{name} must have dtype uint8, got {array.dtype}: convert it with facewarp.quantize")
    if array.ndim != len(axes):
        raise InputError(f"{name} must have shape ({', '.join(axes)}), got {array.shape}")
    return array


def energies(
    probe: ArrayLike,
    references: ArrayLike,
    method: str = "ctsdp",
    *,
    threshold: Threshold = 178,
    penalty: int | None = None,
    warp_range: Radius | None = None,
    band: Radius | None = None,
    context: int = 1,
    iterations: int | None = None,
    n_jobs: int | None = 1,
) -> Energies:
    """Compute the energy of warping each reference to the probe.

    Parameters
    ----------
    probe : array-like of shape (H, W, C) or (n_probes, H, W, C), dtype uint8
        Descriptors, from `DenseSIFT` or `quantize`.
    references : array-like of shape (n_references, H2, W2, C), dtype uint8
        Descriptors of the references.
    method : {"none", "zow", "p2dw", "fose", "tsdp", "ctsdp", "trws", "ctrws"}, default "ctsdp"
        The warping algorithm.
    threshold : int, "auto" or None, default 178
        The value at which each local distance is truncated. None disables occlusion handling. The default suits
        the paper's SIFT, and "auto" is estimated from the references.
    penalty : int, optional
        The cost per unit of difference between neighboring displacements (default 10). For "zow", the cost per
        unit of displacement (default 0).
    warp_range : int or (int, int), optional
        The maximum displacement of "zow" and "tsdp" (default 10), for both axes or as (x, y). For "fose", one
        number: the maximum deviation from a strip's center (default 5).
    band : int or (int, int), optional
        The maximum displacement of "p2dw", "fose", "ctsdp", "trws" and "ctrws", in positions of the descriptor
        arrays, for both axes or as (x, y). The default is unlimited. Time and memory are proportional to its area.
    context : {1, 3, 5}, default 1
        The side of the square over which local distances are averaged.
    iterations : int, optional
        The maximum number of iterations of "trws" and "ctrws" (default 10).
    n_jobs : int or None, default 1
        The number of threads. -1 and None use every core.

    Returns
    -------
    energies : ndarray of shape (n_references,) or (n_probes, n_references), dtype float64
        In units of L1 distance between descriptors.

    Raises
    ------
    InputError
        If a shape or a value is invalid, or the method doesn't use a parameter that is given.
    InputTypeError
        If the descriptors are not uint8.
    LimitError
        If one pair needs more than 2 GB of working memory, or a cost overflows 32 bits.

    Examples
    --------
    >>> probe = np.arange(12, dtype=np.uint8).reshape(3, 4, 1)
    >>> energies(probe, [probe, probe + 20], "none")
    array([  0., 240.])
    """
    targets = validate_descriptors("references", references, "KHWC")
    params = WarpParams(method, estimate_threshold(threshold, targets), penalty, warp_range, context, iterations, band)
    sources = validate_array("probe", probe)
    if sources.ndim == 4:
        return compute_energy_matrix(validate_descriptors("probe", sources, "PHWC"), targets, params, n_jobs)
    return compute_energy_matrix(validate_descriptors("probe", sources, "HWC")[None], targets, params, n_jobs)[0]


def warp_costs(
    costs: ArrayLike,
    method: str = "ctsdp",
    *,
    flow: ArrayLike = (0, 0),
    threshold: int | None = None,
    penalty: int | None = None,
    discontinuity_penalty: int | None = None,
    iterations: int | None = None,
) -> Labeling:
    """Minimize the warping energy with a cost volume as the data term.

    Parameters
    ----------
    costs : array-like of shape (H, W, 2·ry + 1, 2·rx + 1)
        Integers from 0 to 65,535. ``costs[y, x, v, u]`` is the cost of displacing pixel (x, y) by
        ``flow[y, x] + (u - rx, v - ry)``.
    method : {"tsdp", "ctsdp", "trws", "ctrws"}, default "ctsdp"
        The warping algorithm.
    flow : array-like of shape (H, W, 2) or (2,), default (0, 0)
        The (x, y) displacement at the center of each pixel's costs. It is rounded to integers.
    threshold : int, optional
        The value at which each cost is truncated.
    penalty, iterations : int, optional
        As for `energies`.
    discontinuity_penalty : int, optional
        The value at which the smoothness term is truncated, and the cost of violating a constraint. The default is
        the maximum, 100,000,000.

    Returns
    -------
    labeling : Labeling
        A named tuple of the integer `flow`, the `energy` and the `lower_bounds`.

    Raises
    ------
    InputError
        If a shape or a value is invalid, or the method doesn't use a parameter that is given.
    LimitError
        If it needs more than 2 GB of working memory.

    Examples
    --------
    >>> costs = np.tile([9, 9, 0], (2, 4, 1, 1))  # displacements of -1, 0 and 1 along x
    >>> costs[0, 1, 0, 2] = 12  # an outlier
    >>> warp_costs(costs).flow[..., 0]
    array([[1, 1, 1, 1],
           [1, 1, 1, 1]], dtype=int32)
    """
    volume = validate_finite("costs", costs)
    if volume.ndim != 4 or volume.size == 0 or volume.shape[2] % 2 == 0 or volume.shape[3] % 2 == 0:
        raise InputError(f"costs must have shape (H, W, 2·ry + 1, 2·rx + 1), got {volume.shape}")
    if volume.min() < 0 or volume.max() > _MAX_COST or (volume.dtype.kind == "f" and (volume % 1).any()):
        raise InputError(
            f"costs must be integers from 0 to {_MAX_COST}, got {volume.dtype} values from {volume.min()} to "
            f"{volume.max()}: scale and round them"
        )
    params = WarpParams(
        validate_choice("method", method, TREE_AND_GRAPH_METHODS), threshold, penalty, iterations=iterations
    )
    band = CenteredBand(
        np.rint(validate_flow(flow, volume.shape)).astype(np.int32),
        (volume.shape[3] // 2, volume.shape[2] // 2),
        resolve_discontinuity_penalty(discontinuity_penalty, MAX_DISCONTINUITY_PENALTY),
    )
    energy, mapping, bounds = _core.align_cost_volume(np.asarray(volume, np.uint16), params, band, create_runtime(1))
    return Labeling((mapping - make_pixel_grid(mapping.shape)).astype(np.int32), energy, tuple(bounds))


def resolve_discontinuity_penalty(value: int | None, default: int) -> int:
    """Return `value`, or `default` for None. Raises as `validate_integer` does."""
    if value is None:
        return default
    return validate_integer("discontinuity_penalty", value, 0, MAX_DISCONTINUITY_PENALTY)


def compute_energy_matrix(
    sources: Descriptors, targets: Descriptors, params: WarpParams, n_jobs: int | None = 1
) -> Energies:
    """Return the energy of each source (rows) against each target (columns). Both have the shape (N, H, W, C)."""
    return _core.compute_energies(sources, targets, params, create_runtime(n_jobs))


def compute_mean_energies(sources: ArrayLike, targets: ArrayLike, params: WarpParams, n_jobs: int | None) -> Energies:
    """Return `compute_energy_matrix` divided by the number of pixels in a source."""
    stack = np.asarray(sources)
    return compute_energy_matrix(stack, np.asarray(targets), params, n_jobs) / stack[0, ..., 0].size


def find_nearest(
    probes: Descriptors, query: KnnQuery, params: WarpParams, n_jobs: int | None = 1
) -> tuple[Energies, NDArray[np.intp]]:
    """Return each probe's k lowest energies per source pixel and their reference indices, each of shape (N, k)."""
    return _core.find_neighbors(probes, query, params, create_runtime(n_jobs))
