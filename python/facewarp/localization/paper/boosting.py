"""The boosted eye and mouth detectors (the paper's §2.1 and §3.2): weighted votes of thresholded Haar features."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..._typing import FloatArray, ImageArray
from .cascade import compute_boosting_confidence

BOX_PIXELS = 60  # the detectors are trained at the scale of a face box this wide

_DEVIATION_OFFSET = 2.0
_PEAK_WINDOW = np.ones((5, 5), np.uint8)


@dataclass(frozen=True)
class Detector:
    """Weak classifier m votes `+votes[m]` where its feature passes `thresholds[m]`, else `-votes[m]`."""

    kernels: FloatArray
    """(M, height, width): each Haar feature, written out as weights that sum to 0."""
    thresholds: FloatArray
    votes: FloatArray

    @cached_property
    def max_vote(self) -> float:
        """The largest absolute vote of a weak classifier."""
        return float(np.abs(self.votes).max())

    def sums(self, windows: ImageArray | FloatArray) -> FloatArray:
        """Return the sum of the votes for each window, of shape (n_windows,)."""
        passed = compute_haar_features(windows, self.kernels) > self.thresholds
        return 2 * (passed @ self.votes) - self.votes.sum()

    def detect(self, gray: ImageArray) -> list[tuple[complex, float]]:
        """Return the center and confidence of each accepted window that is a local maximum."""
        height, width = self.kernels.shape[1:]
        windows = sliding_window_view(gray, (height, width))
        sums = self.sums(windows).reshape(windows.shape[:2]).astype(np.float32)
        corners = np.arange(windows.shape[1]) + 1j * np.arange(len(windows))[:, None]
        detections = []
        for y, x in zip(*np.nonzero((sums > 0) & (sums >= cv2.dilate(sums, _PEAK_WINDOW))), strict=True):
            neighborhood = np.s_[max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2]
            corner = complex(np.average(corners[neighborhood], weights=np.maximum(sums[neighborhood], 0)))
            detections.append(
                (corner + complex(width - 1, height - 1) / 2, compute_boosting_confidence(sums[y, x], self.max_vote))
            )
        return detections


def compute_haar_features(windows: ImageArray | FloatArray, kernels: FloatArray) -> FloatArray:
    """Return the features, of shape (n_windows, n_kernels), in units of each window's standard deviation."""
    flat = windows.astype(np.float32).reshape(-1, kernels[0].size)
    return flat @ kernels.reshape(len(kernels), -1).T / (flat.std(axis=1, keepdims=True) + _DEVIATION_OFFSET)
