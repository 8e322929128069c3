"""The geometry of the network's input. It equals `segmentation.PERSON_CROP`, which training does not import."""

import numpy as np
from numpy.typing import NDArray

CROP_SHAPE_HW = 224, 192
PIXELS_PER_UNIT = 24
Y_OFFSET = 0.5
"""The crop's center below the face's origin, in face units."""
POSITION_STRIDE = 16


def compute_face_coordinates(
    shape_hw: tuple[int, int], offset_xy: tuple[float, float], stride: int = 1
) -> NDArray[np.float32]:
    """Return the (x, y) in face units of each cell of a window at `offset_xy` in the crop, with shape (h, w, 2)."""
    x, y = (
        (np.arange(0, side, stride, dtype=np.float32) + offset + (stride - crop_side) / 2) / PIXELS_PER_UNIT
        for side, crop_side, offset in zip(shape_hw[::-1], CROP_SHAPE_HW[::-1], offset_xy, strict=True)
    )
    return np.dstack(np.meshgrid(x, y + Y_OFFSET)).astype(np.float32, copy=False)
