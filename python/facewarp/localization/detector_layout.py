"""Input and output layouts of the detector and the refinement network, shared with their training.

Both networks take uint8 RGB batches of shape (N, H, W, 3).

The detector has one output of shape (1, H / stride, W / stride, 11) for each of `STRIDES`, which the `CELL_*`
constants index. Quarter turn k is a face whose left-to-right direction is i**k, for points x + iy.

The refinement network sees an upright crop of one candidate, and has one output of shape (N, 19), which the `*_COLUMN`
constants index. Its points and sizes are in half sides of the crop, relative to the crop's center.
"""

import numpy as np

STRIDES = (8, 16, 32)
SIZE_RANGES = ((13, 44), (34, 88), (68, 200))
"""For each stride, the face sizes in input pixels that it predicts. A face's size is the longer side of its box."""
ANCHOR_SIZE = 3.0
"""In strides. A cell predicts `REGRESSION_GAIN * log(size / ANCHOR_SIZE)`."""
REGRESSION_GAIN = 6.0
"""Gives the log size and the rolls a range like the logits', with which they share one 8-bit scale."""
CELL_LOGITS = slice(0, 4)
"""A face logit for each quarter turn."""
CELL_ROLLS = slice(4, 8)
"""For each quarter turn, the face's roll from it, in radians times `REGRESSION_GAIN`."""
CELL_LOG_SIZE = 8
CELL_OFFSET = slice(9, 11)
"""The (x, y) offset from the cell's center to the face's, in strides."""
TONE_CURVE = np.rint(255 * np.linspace(0, 1, 256) ** 0.6).astype(np.uint8)
"""Applied to the detector's input, so that shadows and dark skin keep their contrast in 8-bit activations."""

CROP_SIDE = 64
CROP_SPAN = 1.6
"""The crop's side in face sizes."""

LOGIT_COLUMN = 0
POINT_COLUMNS = slice(1, 13)
LOG_SIZE_COLUMNS = slice(13, 15)
"""The box's width and height."""
YAW_COLUMN = 15
"""In right angles."""
VISIBILITY_COLUMNS = slice(16, 19)
"""Logits for the left eye, the right eye and the mouth."""
MIRRORED_COLUMNS = np.array([0, 1, 2, 5, 6, 3, 4, 7, 8, 11, 12, 9, 10, 13, 14, 15, 17, 16, 18])
MIRRORED_SIGNS = np.array([1, *[-1, 1] * 6, 1, 1, -1, 1, 1, 1], np.float32)
"""`MIRRORED_SIGNS * row[MIRRORED_COLUMNS]` is the row for the crop's mirror image."""

DOWN_WEIGHTS = np.array([0, -0.5 - 0.5j, -0.5 + 0.5j, 0, 0.5, 0.5])
"""The dot product with the six points as x + iy gives the direction from the eyes to the mouth. It uses the eye line
too, which alone would be unstable in profile."""
