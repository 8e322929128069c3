import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import facewarp as fw
from facewarp import _core
from facewarp.io.images import read_gray
from facewarp.warping.kernels import Runtime
from facewarp.warping.sift import Sift


def compute_naive_bins(image, cell, step, root):
    """Return the bins by their definition: each pixel votes for each bin of each descriptor."""
    padded = np.pad(image.astype(float), 1, mode="edge")
    dx, dy = padded[1:-1, 2:] - padded[1:-1, :-2], padded[2:, 1:-1] - padded[:-2, 1:-1]
    differences = (np.arctan2(dy, dx)[..., None] * 4 / np.pi - np.arange(8) + 4) % 8 - 4
    votes = np.hypot(dx, dy)[..., None] * np.maximum(0, 1 - np.abs(differences))

    def compute_weights(length):
        centers = np.arange(0, length, step)[:, None] + np.arange(4) * cell - 3 * cell // 2
        window = np.exp(-((np.arange(4) - 1.5) ** 2) / 8)[:, None]
        return window * np.maximum(0, 1 - np.abs(centers[..., None] - np.arange(length)) / cell)

    bins = np.einsum(
        "ary,bcx,yxt->abrct", compute_weights(len(image)), compute_weights(image.shape[1]), votes, optimize=True
    )
    bins = bins.reshape(*bins.shape[:2], 128)

    def normalize(values, order):
        return values / np.maximum(np.linalg.norm(values, order, axis=-1, keepdims=True), 1e-12)

    return np.sqrt(normalize(bins, 1)) if root else normalize(np.minimum(normalize(bins, 2), 0.2), 2)


@settings(max_examples=40)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 5), st.integers(1, 4), st.booleans(), st.integers(1, 40))
def test_sift_matches_definition(height, width, cell, step, root, dimensions):
    rng = np.random.default_rng(height * width)
    images = rng.uniform(0, 255, (2, height, width)).astype(np.float32)
    mean, matrix = rng.random(128, np.float32) / 10, rng.standard_normal((128, dimensions), np.float32)
    expected = np.array([compute_naive_bins(image, cell, step, root) for image in images])
    sift = Sift("root" if root else "paper", cell, step)
    for name in _core.INSTRUCTION_SETS:
        bins = _core.compute_sift_bins(images, sift, Runtime(1, name))
        np.testing.assert_allclose(bins ** (1 + root), expected ** (1 + root), atol=2e-4)
        projected = (bins - mean) @ matrix
        quantized = 128 + 255 * projected / np.abs(projected).sum(-1, keepdims=True)
        actual = _core.compute_sift_descriptors(images, sift, mean, matrix, Runtime(2, name))
        np.testing.assert_allclose(actual, quantized.clip(0, 255), atol=0.55)


@pytest.mark.parametrize(("cell", "step"), [(1, 1), (2, 2), (3, 5), (5, 3)])
def test_sift_bins_match_definition_across_strips(cell, step):
    images = np.random.default_rng(0).uniform(0, 255, (2, 131, 260)).astype(np.float32)
    bins = _core.compute_sift_bins(images, Sift("root", cell, step), Runtime(2, None))
    np.testing.assert_allclose(bins[1] ** 2, compute_naive_bins(images[1], cell, step, True) ** 2, atol=2e-4)


@pytest.mark.parametrize(("variant", "dimensions"), [("root", 32), ("paper", 30)])
def test_dense_sift_is_normalized_and_invariant_to_exposure(portrait, variant, dimensions):
    even = read_gray(portrait)[100:228:2, 180:308:2] & 0xFE
    bright, dim = fw.DenseSIFT(variant).transform([even, even // 2 + 7]).astype(int)
    assert bright.shape == (64, 64, dimensions)
    assert np.abs(np.abs(bright - 128).sum(-1) - 255).max() <= dimensions / 2
    assert np.abs(bright - dim).max() <= 1


def test_refit_whitens_training_descriptors(portrait):
    images = read_gray(portrait)[None, :256, 128:384]
    mean, matrix = Sift().refit(images).projection
    projected = (compute_naive_bins(images[0], 2, 1, True).reshape(-1, 128) - mean) @ matrix
    np.testing.assert_allclose(np.cov(projected.T), np.eye(32), atol=0.02)


def test_refit_accepts_uniform_images():
    flat = np.full((2, 20, 20), 9, np.uint8)
    descriptors = fw.DenseSIFT(refit=True).fit_transform(flat)
    assert fw.energies(descriptors[0], descriptors[1:]) == [0]
