"""A face's line of mirror symmetry, by Hough votes from random pairs of gradient points (the paper's §3.3)."""

from typing import NamedTuple

import cv2
import numpy as np

from ..._typing import ImageArray

MAX_ROLL = 25  # degrees

_PAIR_COUNT = 60_000
_EDGE_FRACTION = 0.3


class SymmetryLine(NamedTuple):
    """An axis of mirror symmetry in a square patch."""

    roll: float
    """Degrees clockwise from the vertical."""
    offset: float
    """From the patch's center to the line, rightwards along its normal, in patch widths."""
    confidence: float
    """The line's fraction of all votes."""


def detect_symmetry_line(patch: ImageArray) -> SymmetryLine:
    """Find the symmetry line of a square grayscale patch. The pairs are drawn with a fixed seed."""
    side = len(patch)
    blurred = cv2.GaussianBlur(patch.astype(np.float32), (0, 0), 1)
    gradients = (cv2.Sobel(blurred, cv2.CV_32F, 1, 0) + 1j * cv2.Sobel(blurred, cv2.CV_32F, 0, 1)).ravel()
    axis = np.arange(side) - (side - 1) / 2
    positions = (axis + 1j * axis[:, None]).ravel()
    magnitudes = np.abs(gradients) * (np.abs(positions) < 0.45 * side)  # the corners show the background
    edges = np.flatnonzero(magnitudes > np.quantile(magnitudes, 1 - _EDGE_FRACTION))
    if not len(edges):
        return SymmetryLine(0, 0, 0)
    a, b = np.asarray(edges.take(np.random.default_rng(0).integers(len(edges), size=(2, _PAIR_COUNT))))
    a, b = np.where(positions[a].real < positions[b].real, (a, b), (b, a))
    chords = positions[b] - positions[a]
    is_usable = (np.abs(np.angle(chords, deg=True)) <= MAX_ROLL) & (np.abs(chords) > side / 6)
    a, b, normals = a[is_usable], b[is_usable], chords[is_usable] / np.abs(chords[is_usable])
    # A pair votes by the similarity of its gradients, after one is reflected in the pair's line.
    mirrored = -(normals**2) * gradients[a].conj()
    similarities = np.maximum(1 - 2 * np.abs(mirrored - gradients[b]) / (magnitudes[a] + magnitudes[b]), 0)
    roll_bins = np.rint(np.angle(normals, deg=True)).astype(int) + MAX_ROLL
    offset_bins = np.rint(((positions[a] + positions[b]) / 2 * normals.conj()).real).astype(int) + side // 2
    votes = np.zeros((2 * MAX_ROLL + 1, side + 1))
    np.add.at(votes, (roll_bins, offset_bins), similarities)
    if not votes.any():
        return SymmetryLine(0, 0, 0)
    roll, offset = divmod(int(cv2.GaussianBlur(votes, (0, 0), sigmaX=0.8, sigmaY=2).argmax()), side + 1)
    peak_votes = votes[max(roll - 2, 0) : roll + 3, max(offset - 1, 0) : offset + 2]
    return SymmetryLine(roll - MAX_ROLL, (offset - side // 2) / side, float(peak_votes.sum() / votes.sum()))
