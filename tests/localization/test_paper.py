import cmath
import math

import cv2
import numpy as np
import pytest

from facewarp.imaging.geometry import SimilarityTransform
from facewarp.localization.paper.cascade import FaceBox
from facewarp.localization.paper.symmetry import SymmetryLine, detect_symmetry_line
from facewarp.localization.paper.voting import choose_parts, load_part_models, score_candidate

MEANS = np.array([-0.2 - 0.1j, 0.2 - 0.1j, 0.3j])
COVARIANCES = np.array([np.eye(2) * 0.05**2] * 3)


@pytest.mark.parametrize(("roll", "shift"), [(0, 0), (-20, 3), (12, -5)])
def test_symmetry_line_matches_mirrored_pattern(roll, shift):
    half = cv2.resize(np.random.default_rng(0).integers(0, 256, (16, 8), np.uint8), (64, 128))
    matrix = cv2.getRotationMatrix2D((63.5 - shift, 63.5), -roll, 1)
    matrix[0, 2] += shift
    line = detect_symmetry_line(cv2.warpAffine(np.hstack([half, half[:, ::-1]]), matrix, (128, 128))[32:96, 32:96])
    assert line.roll == pytest.approx(roll, abs=2)
    assert 64 * line.offset == pytest.approx(shift, abs=1)


def test_priors_reject_outlier_and_infer_missing_part():
    detections = [[(-0.2 - 0.3j, 0.99), (-0.15 - 0.1j, 0.5)], [], [(0.3j, 0.8)]]
    positions, posteriors, is_detected = choose_parts(detections, SymmetryLine(0, 0, 1), MEANS, COVARIANCES)
    assert positions == [-0.15 - 0.1j, MEANS[1], 0.3j]
    assert posteriors == pytest.approx([0.5 * math.exp(-0.5), 0.1, 0.8])
    assert is_detected == [True, False, True]


def test_symmetry_line_rotates_priors():
    rotated = MEANS * cmath.rect(1, math.radians(20))
    detections = [[(upright, 0.9), (rolled, 0.9)] for upright, rolled in zip(MEANS, rotated, strict=True)]
    assert choose_parts(detections, SymmetryLine(20, 0, 1), MEANS, COVARIANCES)[0] == list(rotated)


def test_candidate_without_parts_is_rejected():
    assert score_candidate(np.full((100, 100), 128, np.uint8), FaceBox(SimilarityTransform(50 + 50j, 80), 0.99)) is None


def test_detector_sum_matches_reference_loop(photo):
    detector, window = load_part_models().eye, photo[165:221:4, 183:263:4, 1].astype(float)
    expected = sum(
        alpha if np.sum(kernel * window) / (window.std() + 2) > threshold else -alpha
        for kernel, threshold, alpha in zip(detector.kernels, detector.thresholds, detector.votes, strict=True)
    )
    assert detector.sums(window)[0] == pytest.approx(expected, abs=1e-3)
