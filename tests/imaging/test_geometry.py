import cv2
import numpy as np
import pytest

from facewarp.imaging.geometry import SimilarityTransform
from facewarp.imaging.resample import resize, warp_similarity

POINTS = np.array([[0, 0], [1, 0], [-3.5, 8]])


def test_similarity_transform_matches_opencv_rotation():
    expected = cv2.getRotationMatrix2D((0, 0), -30, 2) + np.array([[0, 0, 5], [0, 0, 7]])
    transform = SimilarityTransform(5 + 7j, 3**0.5 + 1j)
    np.testing.assert_allclose(transform.matrix, expected)
    np.testing.assert_allclose(transform.apply(POINTS), POINTS @ expected[:, :2].T + expected[:, 2])
    np.testing.assert_allclose(transform.inverse.matrix, cv2.invertAffineTransform(expected))
    assert (transform.scale, transform.rotation_degrees) == pytest.approx((2, 30))


def test_similarity_transform_composition_applies_right_operand_first():
    shift, doubling = SimilarityTransform(1, 1), SimilarityTransform(0, 2)
    assert (doubling @ shift).apply([[3, 4]]).tolist() == [[8, 8]]


@pytest.mark.parametrize("antialias", ["gaussian", "supersample", None])
@pytest.mark.parametrize("scale", [0.5, 3, 6])
def test_warp_similarity_samples_ramp_at_transformed_coordinates(antialias, scale):
    y, x = np.indices((300, 300), np.float32)
    transform = SimilarityTransform(100 + 90j, scale * (0.8 + 0.6j))
    actual = warp_similarity(np.dstack([x, y]), transform, (8, 5), antialias)
    expected = transform.apply(np.dstack(np.meshgrid(np.arange(8), np.arange(5))))
    np.testing.assert_allclose(actual, expected, atol=0.1)


def test_resize_takes_width_then_height():
    assert resize(np.zeros((10, 10), np.uint8), (4, 20)).shape == (20, 4)
