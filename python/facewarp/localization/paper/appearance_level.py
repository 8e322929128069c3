"""One resolution of an Active Appearance Model: its training, fitting and rendering.

Shapes are complex points in eye distances, with the eyes at about -0.5 and 0.5. For appearance parameters a, the shape
is x = x̄ + Qₛa and the texture g = ḡ + Q_g a. A parameter's unit is its standard deviation in the training set. The
pose is a similarity transform. A regression, trained on perturbed examples, maps the residual to an update of both.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from ..._typing import FloatArray, ImageArray
from ...errors import InputError, LimitError
from ...imaging.color import normalize_local_contrast
from ...imaging.geometry import ComplexPoints, SimilarityTransform, to_complex, to_xy, to_xy_array
from ...imaging.resample import crop_gray_square

MAX_TEXTURE_PIXELS = 2**15 - 2  # cv2.remap addresses its output with int16

# Coarser levels keep fewer shape modes and learn larger perturbations. Other resolutions are interpolated.
_SCHEDULE_RESOLUTIONS = (11, 20, 36)
_SHAPE_VARIANCE_RATIOS = (0.8 / 0.95, 0.9 / 0.95, 1.0)  # relative to the texture's retained variance
_POSE_DEVIATIONS = (0.07, 0.04, 0.02)  # in eye distances
_MAX_PERTURBATIONS = 8000
_MAX_ITERATIONS = 8
_POSE_SIZE = 4  # x, y, scale and rotation


class SparseMesh(NamedTuple):
    """The three landmarks of each texture pixel and their barycentric weights, both of shape (3, P)."""

    vertices: NDArray[np.intp]
    weights: FloatArray

    @classmethod
    def from_dense(cls, mesh: FloatArray) -> Self:
        """Convert weights of shape (P, N)."""
        vertices = np.argpartition(mesh, -3, axis=1)[:, -3:]
        return cls(vertices.T.copy(), np.take_along_axis(mesh, vertices, axis=1).T.copy())


@dataclass
class Level:
    """The model at one resolution, with K modes, N landmarks and P texture pixels.

    Attributes
    ----------
    resolution : int
        The eye distance in pixels.
    span : int
        The side of the square patch around the eyes' midpoint, in eye distances.
    mean_shape : ndarray of shape (N,), complex
    mesh : ndarray of shape (P, N)
        The barycentric weights of each texture pixel.
    mean_texture : ndarray of shape (P,)
    shape_modes, shape_projection : ndarray of shape (K, 2N)
    texture_modes, texture_projection : ndarray of shape (K, P)
    regression : ndarray of shape (4 + K, P)
    """

    resolution: int
    span: int
    mean_shape: ComplexPoints
    mesh: FloatArray
    mean_texture: FloatArray
    shape_modes: FloatArray
    texture_modes: FloatArray
    shape_projection: FloatArray
    texture_projection: FloatArray
    regression: FloatArray

    @cached_property
    def sparse_mesh(self) -> SparseMesh:
        """`mesh` in the form that is sampled."""
        return SparseMesh.from_dense(self.mesh)

    def compute_shape(self, parameters: FloatArray) -> ComplexPoints:
        """Return the landmarks for appearance `parameters`."""
        return self.mean_shape + to_complex((parameters @ self.shape_modes).reshape(-1, 2))

    def compute_residual(self, patch: FloatArray, pose: SimilarityTransform, parameters: FloatArray) -> FloatArray:
        """Return the patch's texture under the posed shape, minus the model's texture."""
        texture = _sample_texture(
            patch, self.span, self.sparse_mesh, pose.apply_complex(self.compute_shape(parameters))
        )
        return texture - self.mean_texture - parameters.astype(np.float32) @ self.texture_modes

    def project(self, patch: FloatArray, shape: ComplexPoints) -> tuple[SimilarityTransform, FloatArray]:
        """Return the pose and the appearance parameters that best explain `shape` and the texture under it."""
        pose = _estimate_pose(self.mean_shape, shape)
        deformation = to_xy_array((shape - pose.origin) / pose.axis - self.mean_shape).ravel()
        texture = _sample_texture(patch, self.span, self.sparse_mesh, shape) - self.mean_texture
        return pose, self.shape_projection @ deformation + self.texture_projection @ texture

    def fit(self, patch: FloatArray, initial_shape: ComplexPoints) -> tuple[ComplexPoints, FloatArray, float]:
        """Return the shape and the parameters at the nearest minimum of the residual, and its mean square."""
        pose, parameters = self.project(patch, initial_shape)
        parameters = np.clip(parameters, -3, 3)
        residual = self.compute_residual(patch, pose, parameters)
        for iteration in range(_MAX_ITERATIONS):
            update = self.regression @ residual
            for gain in 1, 0.5, 0.25:
                trial = _perturb_pose(pose, -gain * update), np.clip(parameters - gain * update[_POSE_SIZE:], -3, 3)
                trial_residual = self.compute_residual(patch, *trial)
                if iteration < 2 or trial_residual @ trial_residual < residual @ residual:  # early steps may go uphill
                    (pose, parameters), residual = trial, trial_residual
                    break
            else:
                break
        return pose.apply_complex(self.compute_shape(parameters)), parameters, float(np.mean(residual**2))

    def render(self, shape: ComplexPoints, values: FloatArray, resolution: int) -> tuple[FloatArray, NDArray[np.bool_]]:
        """Warp one value per texture pixel onto `shape`, on the patch at `resolution`. Also return the mesh's mask."""
        source_side = self.span * self.resolution + 1
        positions = to_xy_array(self.mesh @ self.mean_shape * self.resolution) + source_side // 2
        columns, rows = np.rint(positions).astype(int).clip(0, source_side - 1).T
        source = np.zeros((source_side, source_side, 2), np.float32)  # value and weight, so edges don't blend with 0
        source[rows, columns] = np.stack([values, np.ones_like(values)], axis=1)

        side = self.span * resolution
        axis = (np.arange(side) - (side - 1) / 2) / resolution
        grid = (axis + 1j * axis[:, None]).ravel()
        vertices, weights, mask = _locate_in_triangles(grid, shape, _triangulate(self.mean_shape, self.resolution))
        lookup = (self.mean_shape[vertices] * weights).sum(axis=1) * self.resolution + source_side // 2 * (1 + 1j)
        lookup_xy = to_xy_array(lookup.reshape(side, side)).astype(np.float32)
        total, weight = cv2.split(cv2.remap(source, lookup_xy[..., 0], lookup_xy[..., 1], cv2.INTER_LINEAR))
        return total / np.maximum(weight, 1e-6), mask.reshape(side, side) & (weight > 1e-3)


def extract_patch(image: ImageArray, transform: SimilarityTransform, resolution: int, span: int) -> FloatArray:
    """Crop the contrast-normalized patch that a level is fitted to. Without normalization, fits follow shadows."""
    patch = crop_gray_square(image, transform, span * resolution, span).astype(np.float32)
    return normalize_local_contrast(cv2.GaussianBlur(patch, (0, 0), 0.6))


def sample_mesh(patch: FloatArray, span: int, mesh: SparseMesh, shape: ComplexPoints) -> FloatArray:
    """Warp the part of `patch` under `shape` piecewise affinely onto the mean shape, and return its P values."""
    landmarks = (to_xy_array(shape).T * len(patch) / span + (len(patch) - 1) / 2).astype(np.float32)
    x, y = (landmarks.take(mesh.vertices, axis=1) * mesh.weights).sum(axis=1, keepdims=True)
    return cv2.remap(patch, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)[0]


def train_level(
    patches: list[FloatArray],
    shapes: ComplexPoints,
    corners: NDArray[np.intp],
    *,
    resolution: int,
    span: int,
    max_modes: int,
    retained_variance: float,
    rng: np.random.Generator,
) -> Level:
    """Train one level from each example's patch and shape. `corners` indexes the two corners of each eye."""
    mean_shape, poses = _align_procrustes(shapes, corners)
    mesh = _build_mesh(mean_shape, resolution, span)
    sparse_mesh = SparseMesh.from_dense(mesh)
    aligned_shapes = [(shape - pose.origin) / pose.axis for shape, pose in zip(shapes, poses, strict=True)]
    deformations = to_xy_array(np.array(aligned_shapes) - mean_shape).reshape(len(shapes), -1)
    textures = np.array(
        [_sample_texture(patch, span, sparse_mesh, shape) for patch, shape in zip(patches, shapes, strict=True)]
    )
    mean_texture = textures.mean(axis=0)
    textures -= mean_texture

    shape_variance = retained_variance * float(np.interp(resolution, _SCHEDULE_RESOLUTIONS, _SHAPE_VARIANCE_RATIOS))
    shape_axes, shape_deviations = _fit_pca(deformations, shape_variance, max_modes)
    texture_axes, texture_deviations = _fit_pca(textures, retained_variance, max_modes)
    if shape_deviations[0] < 1e-4 or texture_deviations[0] < 1e-2:
        raise InputError("the examples are all alike in shape or texture, so there is no variation to learn")
    shape_weight = np.linalg.norm(texture_deviations) / np.linalg.norm(shape_deviations)
    combined = np.hstack([shape_weight * deformations @ shape_axes.T, textures @ texture_axes.T])
    axes, deviations = _fit_pca(combined, retained_variance, max_modes)
    shape_basis = axes[:, : len(shape_axes)] @ shape_axes
    texture_basis = axes[:, len(shape_axes) :] @ texture_axes
    scales = deviations[:, None]
    level = Level(
        resolution,
        span,
        mean_shape,
        mesh,
        mean_texture,
        shape_modes=scales * shape_basis / shape_weight,
        texture_modes=(scales * texture_basis).astype(np.float32),
        shape_projection=shape_basis * shape_weight / scales,
        texture_projection=texture_basis / scales,
        regression=np.empty(0),
    )

    true_parameters = combined @ axes.T / deviations
    count = min(_MAX_PERTURBATIONS, 100 * len(shapes))
    pose_deviation = np.interp(resolution, _SCHEDULE_RESOLUTIONS, _POSE_DEVIATIONS)
    spreads = np.r_[np.full(_POSE_SIZE, pose_deviation), np.full(len(axes), 0.5)]
    perturbations = rng.standard_normal((count, len(spreads))) * spreads * rng.uniform(0.2, 1.4, (count, 1))
    residuals = np.empty((count, len(mesh)), np.float32)
    for row, (index, change) in enumerate(zip(itertools.cycle(range(len(shapes))), perturbations)):
        pose = _perturb_pose(poses[index], change)
        residuals[row] = level.compute_residual(patches[index], pose, true_parameters[index] + change[_POSE_SIZE:])
    level.regression = _solve_ridge(residuals, perturbations).T
    return level


def _solve_ridge(inputs: FloatArray, targets: FloatArray) -> FloatArray:
    """Solve a ridge regression, in its dual form if there are fewer samples than features."""
    sample_count, feature_count = inputs.shape
    is_dual = sample_count < feature_count
    gram = (inputs @ inputs.T if is_dual else inputs.T @ inputs).astype(float)
    gram[np.diag_indices_from(gram)] += 0.5 * gram.trace() / feature_count
    return inputs.T @ np.linalg.solve(gram, targets) if is_dual else np.linalg.solve(gram, inputs.T @ targets)


def _sample_texture(patch: FloatArray, span: int, mesh: SparseMesh, shape: ComplexPoints) -> FloatArray:
    """Return `sample_mesh` with mean 0 and variance 1."""
    texture = sample_mesh(patch, span, mesh, shape)
    texture -= texture.mean()
    return texture / (texture.std() + np.float32(1e-3))


def _estimate_pose(source: ComplexPoints, target: ComplexPoints) -> SimilarityTransform:
    """Fit the least-squares similarity transform from `source` to `target`."""
    centered = source - source.mean()
    axis = np.vdot(centered, target) / np.vdot(centered, centered)
    return SimilarityTransform(complex(target.mean() - axis * source.mean()), complex(axis))


def _perturb_pose(pose: SimilarityTransform, change: FloatArray) -> SimilarityTransform:
    dx, dy, scale_change, rotation = np.clip(change[:_POSE_SIZE], -0.5, 0.5).tolist()
    return pose @ SimilarityTransform(complex(dx, dy), complex(1 + scale_change, rotation))


def _align_procrustes(
    shapes: ComplexPoints, corners: NDArray[np.intp]
) -> tuple[ComplexPoints, list[SimilarityTransform]]:
    """Return the mean shape, with its eyes at -0.5 and 0.5, and its pose in each example."""
    mean = shapes.mean(axis=0)
    for _ in range(5):
        poses = [_estimate_pose(mean, shape) for shape in shapes]
        mean = np.mean([(shape - pose.origin) / pose.axis for shape, pose in zip(shapes, poses, strict=True)], axis=0)
        left, right = mean[corners].mean(axis=1)
        mean = (mean - (left + right) / 2) / (right - left)
    return mean, [_estimate_pose(mean, shape) for shape in shapes]


def _triangulate(shape: ComplexPoints, resolution: int) -> NDArray[np.intp]:
    """Return the landmark indices of the Delaunay triangles, of shape (T, 3)."""
    points = shape * resolution
    radius = 50 * math.ceil(max(1.5 * resolution, float(np.abs(to_xy_array(points)).max())))
    subdivision = cv2.Subdiv2D((-radius, -radius, 2 * radius, 2 * radius))
    subdivision.insert([to_xy(point) for point in points])
    triangles = to_complex(np.reshape(subdivision.getTriangleList(), (-1, 3, 2)))
    return np.abs(triangles[..., None] - points).argmin(axis=2)


def _locate_in_triangles(
    points: ComplexPoints, shape: ComplexPoints, triangles: NDArray[np.intp]
) -> tuple[NDArray[np.intp], FloatArray, NDArray[np.bool_]]:
    """Return each point's first enclosing triangle, its barycentric weights, and whether it has such a triangle."""
    vertices = np.zeros((len(points), 3), np.intp)
    weights = np.zeros((len(points), 3))
    is_covered = np.zeros(len(points), bool)
    for triangle in triangles:
        corners = shape[triangle]
        in_columns = (points.real >= corners.real.min()) & (points.real <= corners.real.max())
        in_rows = (points.imag >= corners.imag.min()) & (points.imag <= corners.imag.max())
        candidates = np.flatnonzero(in_columns & in_rows & ~is_covered)
        a, b, c = (corners - points[candidates, None]).T
        areas = np.stack([b.conj() * c, c.conj() * a, a.conj() * b], axis=1).imag
        is_inside = ((areas >= 0).all(axis=1) | (areas <= 0).all(axis=1)) & areas.any(axis=1)
        inside = candidates[is_inside]
        vertices[inside] = triangle
        weights[inside] = areas[is_inside] / areas[is_inside].sum(axis=1, keepdims=True)
        is_covered[inside] = True
    return vertices, weights, is_covered


def _build_mesh(shape: ComplexPoints, resolution: int, span: int) -> FloatArray:
    """Return the barycentric weights, of shape (P, N), of the pixels inside the shape's convex hull."""
    radius = math.ceil(span / 2 * resolution)
    axis = np.arange(-radius, radius + 1)
    grid = (axis + 1j * axis[:, None]).ravel()
    vertices, weights, is_covered = _locate_in_triangles(grid, shape * resolution, _triangulate(shape, resolution))
    pixel_count = int(is_covered.sum())
    if pixel_count < 8:
        raise InputError(f"the landmarks enclose too small a region: {pixel_count} pixels at resolution {resolution}")
    if pixel_count > MAX_TEXTURE_PIXELS:
        raise LimitError(
            f"resolutions must give at most {MAX_TEXTURE_PIXELS:,} texture pixels, got {pixel_count:,} at {resolution}"
        )
    mesh = np.zeros((pixel_count, len(shape)), np.float32)
    np.put_along_axis(mesh, vertices[is_covered], weights[is_covered], axis=1)
    return mesh


def _fit_pca(centered: FloatArray, retained_variance: float, max_modes: int) -> tuple[FloatArray, FloatArray]:
    """Return the leading principal axes that hold `retained_variance`, and the standard deviation along each."""
    _, singular_values, axes = np.linalg.svd(centered, full_matrices=False)
    variances = singular_values**2
    count = min(int(np.searchsorted(np.cumsum(variances), retained_variance * variances.sum())) + 1, max_modes)
    return axes[:count], singular_values[:count] / math.sqrt(len(centered))
