"""The label of one face, as a record of a NumPy array."""

import numpy as np
from numpy.typing import NDArray

type Labels = NDArray[np.void]

LABEL_DTYPE = np.dtype(
    [
        ("points", np.float32, (6, 2)),  # (x, y) of the box center, the eyes, the nose tip and the mouth corners
        ("size_wh", np.float32, 2),  # of the box, along the face's own axes
        ("score", np.float32),  # the teacher's mean score
        ("landmark_weight", np.float32),  # higher for a more precise source of the landmarks
        ("yaw", np.float32),  # degrees; NaN if unknown
        ("visibility", np.float32, 3),  # 0 or 1 for the left eye, the right eye and the mouth; NaN if unknown
    ]
)
MIRRORED_POINTS = [0, 2, 1, 3, 5, 4]
MIN_POSITIVE_SCORE = 0.66
MAX_NEGATIVE_SCORE = 0.25
"""A label with a lower score is a hard negative. The loss ignores the region of one between the two scores."""
IGNORED_SCORE = (MIN_POSITIVE_SCORE + MAX_NEGATIVE_SCORE) / 2


def transform_labels(labels: Labels, matrix: NDArray[np.floating]) -> Labels:
    """Map labels through a (2, 3) affine matrix. A reflection swaps left and right."""
    result, linear = labels.copy(), matrix[:, :2]
    result["points"] = labels["points"] @ linear.T + matrix[:, 2]
    result["size_wh"] *= np.linalg.norm(linear, axis=0)
    if linear[0, 0] * linear[1, 1] < linear[0, 1] * linear[1, 0]:
        result["points"] = result["points"][:, MIRRORED_POINTS]
        result["visibility"] = labels["visibility"][:, [1, 0, 2]]
        result["yaw"] *= -1
    return result
