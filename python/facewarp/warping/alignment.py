"""Warping images: the choice between coarse-to-fine and single-grid warping, and the conversion of its options."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import ArrayLike

from .. import _core
from .._typing import ImageArray
from ..errors import InputError
from ..io.images import ImageLike, read_image
from .correspondence import Alignment, compute_identity_flow
from .descriptors import (
    Descriptor,
    DescriptorSpec,
    Size,
    is_descriptor_array,
    resize_to_gray_stack,
    resolve_descriptor,
    resolve_threshold,
    validate_image_sequence,
    validate_shape_hw,
)
from .grid import match_coarse_to_fine, match_single_grid
from .kernels import (
    CenteredBand,
    Descriptors,
    FlowParams,
    resolve_discontinuity_penalty,
    validate_descriptors,
    validate_flow,
)
from .params import (
    TREE_AND_GRAPH_METHODS,
    Radius,
    Threshold,
    WarpParams,
    estimate_mean_distance,
    estimate_threshold,
    is_auto,
)
from .sift import MEAN_DISTANCE, Sift

# The longer side of the default single grid, and of the largest image that the pyramid describes at every pixel.
_DEFAULT_GRID_SIDE = 64
_DEFAULT_CENTERED_RADIUS = 3, 3  # grid cells
_DISCONTINUITY_TO_PENALTY_RATIO = 10
_MIN_PARALLEL_PIXELS = 2**16  # over all the images; less work is not worth starting threads


def warp(
    probe: ImageLike,
    reference: ImageLike,
    method: str = "ctsdp",
    *,
    descriptor: DescriptorSpec = "sift",
    size: Size = None,
    threshold: Threshold = "auto",
    penalty: int | None = None,
    warp_range: Radius | None = None,
    band: Radius | None = None,
    context: int = 1,
    iterations: int | None = None,
    flow: ArrayLike | None = None,
    discontinuity_penalty: int | None = None,
    n_jobs: int | None = None,
) -> Alignment:
    """Compute the dense correspondence from `probe` to `reference`.

    The tree and graph methods run coarse to fine, with sub-pixel refinement, in time and memory linear in the number
    of pixels. With `size`, `flow`, a `context` above 1, raw descriptors or another method, the result is the method's
    optimum on a single grid, with integer labels.

    Parameters
    ----------
    probe, reference : path, bytes, PIL image or ndarray
        The images, of any sizes. The reference is resized to the probe's size for matching. Arrays with more than
        four channels are uint8 descriptors, and are compared at their own sizes.
    method : str, default "ctsdp"
        As for `energies`.
    descriptor : str, DenseSIFT or callable, default "sift"
        "sift", "paper" (the paper's SIFT), "face", "grey" or "sobel"; "raw" if the inputs are descriptors; a
        `DenseSIFT`; or a function from grayscale images, (N, H, W), to uint8 descriptors, (N, h, w, C). Coarse to
        fine, the named SIFT descriptors have a step of 2 pixels on images of more than 64 pixels a side.
    size : int or (int, int), optional
        The side, or (height, width), to which both images are resized for a single grid. Where a single grid has
        neither `size` nor `flow`, it is the probe's size, reduced to at most 64 pixels a side.
    threshold : int, "auto" or None, default "auto"
        As for `energies`. "auto" suits the descriptor, or is estimated from the descriptors.
    penalty, iterations : int, optional
        As for `energies`. Coarse to fine, the defaults are a tenth of the mean distance between unrelated
        descriptors, and 3 iterations on each level.
    warp_range, band : int or (int, int), optional
        As for `energies`, in pixels of the probe, or of the resized images if `size` is given. ``band=(64, 0)``
        suits rectified stereo. Coarse to fine, the default is unlimited. With `flow`, it is the maximum offset from
        that flow, by default 3 grid cells.
    context : {1, 3, 5}, default 1
        As for `energies`.
    flow : array-like of shape (H, W, 2) or (2,), optional
        An (x, y) displacement for each probe pixel, on which that pixel's band is centered. It needs a tree or graph
        method, and a `context` of 1.
    discontinuity_penalty : int, optional
        Coarse to fine or with `flow`: the value at which the smoothness term is truncated, and the cost of violating
        a constraint. The default is 10 times `penalty`.
    n_jobs : int, optional
        The number of threads, by default every core. The result doesn't depend on it.

    Returns
    -------
    alignment : Alignment

    Raises
    ------
    InputError
        If an image can't be read, a value is invalid, or a parameter is given that would have no effect.
    LimitError
        If a single grid needs more than 2 GB of working memory.

    Examples
    --------
    >>> image = np.random.default_rng(0).integers(0, 256, (32, 32), dtype=np.uint8)
    >>> warp(image, np.roll(image, 3, axis=1)).transfer([[10, 16]]).round()
    array([[13., 16.]])
    """
    return warp_batch(
        probe,
        [reference],
        method,
        descriptor=descriptor,
        size=size,
        threshold=threshold,
        penalty=penalty,
        warp_range=warp_range,
        band=band,
        context=context,
        iterations=iterations,
        flow=flow,
        discontinuity_penalty=discontinuity_penalty,
        n_jobs=n_jobs,
    )[0]


def warp_batch(
    probe: ImageLike,
    references: Iterable[ImageLike],
    method: str = "ctsdp",
    *,
    descriptor: DescriptorSpec = "sift",
    size: Size = None,
    threshold: Threshold = "auto",
    penalty: int | None = None,
    warp_range: Radius | None = None,
    band: Radius | None = None,
    context: int = 1,
    iterations: int | None = None,
    flow: ArrayLike | None = None,
    discontinuity_penalty: int | None = None,
    n_jobs: int | None = None,
) -> list[Alignment]:
    """Compute the dense correspondence from `probe` to each of `references`.

    The probe is described once, the solver's buffers are reused, and the pairs run in parallel. A threshold or a
    penalty that is estimated from the descriptors is estimated once, from all the references.

    Parameters
    ----------
    probe : path, bytes, PIL image or ndarray
        As for `warp`.
    references : sequence of images, or ndarray of shape (N, H, W, ...)
        With `flow`, or if they are descriptors, they must be of one size.
    method, descriptor, size, threshold, penalty, warp_range, band, context, iterations, flow, discontinuity_penalty, \
n_jobs
        As for `warp`.

    Returns
    -------
    alignments : list of Alignment
        One for each reference.

    Raises
    ------
    InputError, LimitError
        As for `warp`.
    """
    references = validate_image_sequence("references", references)
    params = WarpParams(method, None, penalty, warp_range, context, iterations, band)
    shape_hw = validate_shape_hw(size)
    extractor = resolve_descriptor(descriptor)
    is_raw = extractor is None or is_descriptor_array(probe) or is_descriptor_array(references[0])
    supports_centering = params.method in TREE_AND_GRAPH_METHODS and params.context == 1
    is_coarse_to_fine = supports_centering and not is_raw and shape_hw is None and flow is None
    if flow is not None and not supports_centering:
        raise InputError(
            f"flow needs one of the methods {', '.join(TREE_AND_GRAPH_METHODS)} and a context of 1, "
            f"got {method!r} and {context}"
        )
    if discontinuity_penalty is not None and flow is None and not is_coarse_to_fine:
        raise InputError(f"discontinuity_penalty needs coarse-to-fine warping or a flow, got {discontinuity_penalty!r}")

    if extractor is None or is_raw:
        if size is not None:
            raise InputError(f"size must be None for descriptors, which are compared at their own sizes, got {size!r}")
        grids = _Grids.from_descriptors(probe, references)
    else:
        images = [read_image(image).copy() for image in (probe, *references)]
        longer_side = max(images[0].shape[:2])
        if is_coarse_to_fine and longer_side > _DEFAULT_GRID_SIDE and isinstance(descriptor, str):
            extractor = replace(extractor, step=2) if isinstance(extractor, Sift) else extractor
        scale = 1 if is_coarse_to_fine or flow is not None else min(1, _DEFAULT_GRID_SIDE / longer_side)
        grids = _Grids.from_images(images, extractor, shape_hw, scale, n_jobs)

    if is_coarse_to_fine:
        flow_params = _build_flow_params(grids, params, threshold, discontinuity_penalty)
        matches = match_coarse_to_fine(grids.source, grids.targets, flow_params, n_jobs)
    else:
        params = replace(
            _convert_radii(params, grids.cells_per_pixel),
            threshold=resolve_threshold(threshold, grids.descriptor, grids.targets),
        )
        centered_band = None if flow is None else _build_centered_band(grids, params, flow, discontinuity_penalty)
        matches = match_single_grid(grids.source, grids.targets, params, centered_band, n_jobs)
    return [
        Alignment(match, grids.probe, reference, grids.coverage_xy)
        for match, reference in zip(matches, grids.references, strict=True)
    ]


def compute_alignment(
    source: Descriptors, target: Descriptors, params: WarpParams, probe: ImageArray, reference: ImageArray
) -> Alignment:
    """Return the single-grid alignment of two images, given descriptors of the shape (h, w, C) that cover each."""
    return Alignment(match_single_grid(source, target[None], params, None, n_jobs=1)[0], probe, reference)


@dataclass(frozen=True)
class _Grids:
    """A probe and its references, with their descriptors."""

    probe: ImageArray
    references: Sequence[ImageArray]
    source: Descriptors
    targets: Descriptors
    descriptor: Descriptor | None = None
    cells_per_pixel: tuple[float, float] = (1, 1)
    """Along x and y, for the pixels in which `band` and `warp_range` are given."""
    coverage_xy: tuple[float, float] = (1, 1)

    @classmethod
    def from_descriptors(cls, probe: object, references: object) -> Self:
        source = validate_descriptors("probe", probe, "HWC").copy()
        targets = validate_descriptors("references", references, "NHWC")  # stacking a list makes a copy
        return cls(source, list(targets), source, targets)

    @classmethod
    def from_images(
        cls,
        images: Sequence[ImageArray],
        descriptor: Descriptor,
        shape_hw: tuple[int, int] | None,
        scale: float,
        n_jobs: int | None,
    ) -> Self:
        """Describe the probe, which is first, and the references, at `shape_hw`, or `scale` times the probe's size."""
        stack = resize_to_gray_stack(
            images, shape_hw or tuple(max(1, round(side * scale)) for side in images[0].shape[:2])
        )
        descriptors = descriptor(stack, n_jobs if stack.size >= _MIN_PARALLEL_PIXELS else 1)
        grid_wh, stack_wh = np.array(descriptors.shape[2:0:-1]), stack.shape[:0:-1]
        coverage = grid_wh * descriptor.step / stack_wh if isinstance(descriptor, Sift) else np.ones(2)
        density = grid_wh / coverage / (shape_hw or images[0].shape[:2])[::-1]
        return cls(
            images[0],
            images[1:],
            descriptors[0],
            descriptors[1:],
            descriptor,
            (density[0], density[1]),
            (coverage[0], coverage[1]),
        )


def _build_flow_params(
    grids: _Grids, params: WarpParams, threshold: Threshold, discontinuity_penalty: int | None
) -> FlowParams:
    is_sift = isinstance(grids.descriptor, Sift)
    mean_distance = MEAN_DISTANCE if is_sift else round(estimate_mean_distance(grids.targets) or 1)
    default_threshold, default_penalty, default_iterations = _core.get_flow_defaults(mean_distance)
    penalty = default_penalty if params.penalty is None else params.penalty
    radius = getattr(params, params.radius_name)
    limit_x, limit_y = np.multiply(math.inf if radius is None else radius, grids.cells_per_pixel)
    return FlowParams(
        params.method,
        default_threshold if is_auto(threshold) else estimate_threshold(threshold, grids.targets),
        penalty,
        resolve_discontinuity_penalty(discontinuity_penalty, _DISCONTINUITY_TO_PENALTY_RATIO * penalty),
        (limit_x, limit_y),
        default_iterations if params.iterations is None else params.iterations,
    )


def _convert_radii(params: WarpParams, cells_per_pixel: tuple[float, float]) -> WarpParams:
    """Convert `band` and `warp_range` from pixels to whole grid cells, rounding down."""
    changes: dict[str, Any] = {}
    for name in "band", "warp_range":
        if (radius := getattr(params, name)) is not None:
            x, y = (math.floor(cells + 1e-9) for cells in np.multiply(radius, cells_per_pixel))
            changes[name] = x if (name, params.method) == ("warp_range", "fose") else (x, y)
    return replace(params, **changes)


def _build_centered_band(
    grids: _Grids, params: WarpParams, flow: ArrayLike, discontinuity_penalty: int | None
) -> CenteredBand:
    """Convert a flow in pixels to band centers on the grid. It is the inverse of `Alignment.flow`."""
    reference_shapes = {reference.shape[:2] for reference in grids.references}
    if len(reference_shapes) > 1:
        raise InputError(f"references must be of one size if flow is given, got {sorted(reference_shapes)}")
    reference_shape, target_shape = reference_shapes.pop(), grids.targets.shape[1:]
    offsets = validate_flow(flow, grids.probe.shape) - compute_identity_flow(grids.probe.shape, reference_shape)
    cell_size = np.multiply(reference_shape[::-1], grids.coverage_xy) / target_shape[1::-1]
    centers = cv2.resize(offsets, grids.source.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT) / cell_size
    centers = centers + compute_identity_flow(grids.source.shape, target_shape)
    penalty = _core.DEFAULT_PENALTY if params.penalty is None else params.penalty
    return CenteredBand(
        np.rint(centers).astype(np.int32),
        getattr(params, params.radius_name) or _DEFAULT_CENTERED_RADIUS,
        resolve_discontinuity_penalty(discontinuity_penalty, _DISCONTINUITY_TO_PENALTY_RATIO * penalty),
    )
