"""The accept rule's policies. Everything that is fitted to data is in `calibration`."""

DEFAULT_FALSE_ACCEPT_RATE = 0.002

MAX_SCORE = 6.0
"""Scores are capped at this value, since no false accept rate below 1e-6 has been measured."""
AMBIGUITY_MARGIN = 0.12
"""The fraction of the rank-1 similarity by which it must exceed the rank-2 similarity."""

# Failure-to-acquire limits. The measurements are those of `Quality`.
MIN_FACE_SIZE = 14
"""In pixels, as `Face.size`."""
MAX_YAW = 70
MIN_HIGHLIGHTS = 0.04
MIN_SHARPNESS = 0.2
MIN_VISIBLE_FRACTION = 0.25
