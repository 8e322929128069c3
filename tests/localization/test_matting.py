import numpy as np
import pytest

from facewarp.localization.matting import composite_over_color, refine_matte

COLUMNS = np.arange(300, dtype=np.float32)


def composite_stripe(alpha, foreground, background):
    row = alpha[:, None] * foreground + (1 - alpha[:, None]) * background
    return np.tile(row.round().astype(np.uint8), (100, 1, 1))


@pytest.mark.parametrize("foreground", [(40, 30, 20), (200, 170, 110)])
def test_refine_matte_snaps_to_image_edge(foreground):
    expected = (COLUMNS < 155).astype(np.float32)
    coarse = np.tile(1 / (1 + np.exp((COLUMNS - 150) / 4)), (100, 1))
    matte = refine_matte(coarse, composite_stripe(expected, foreground, (170, 190, 220)), 100)
    assert np.abs(matte - expected).max() < 0.25


def test_refine_matte_keeps_coarse_edge_without_contrast():
    coarse = np.tile(np.interp(COLUMNS, [145, 155], [1, 0]).astype(np.float32), (100, 1))
    assert refine_matte(coarse, np.full((100, 300), 240, np.uint8), 100) == pytest.approx(coarse, abs=0.01)


@pytest.mark.parametrize("new_color", [(255, 255, 255), (0, 0, 0)])
def test_composite_over_color_leaves_no_fringe_of_old_background(new_color):
    """The old background is blue in one half and red in the other, so no single color can be subtracted."""
    alpha, hair = np.interp(COLUMNS, [140, 165], [1, 0]).astype(np.float32), (70, 50, 30)
    image = np.vstack([composite_stripe(alpha, hair, color) for color in ((0, 60, 255), (230, 0, 0))])
    result = composite_over_color(image, np.tile(alpha, (200, 1)), new_color, 100)
    errors = np.abs(result[[30, 170]] - composite_stripe(alpha, hair, new_color)[:2].astype(int))
    assert errors.max() < 10  # it is 64 without the removal
    assert np.array_equal(result[:, :140], image[:, :140])


@pytest.mark.parametrize(("alpha", "expected"), [(0, 9), (1, 200)])
def test_composite_over_color_accepts_matte_without_edge(alpha, expected):
    result = composite_over_color(np.full((8, 8, 3), 200, np.uint8), np.full((8, 8), alpha, np.float32), (9, 9, 9), 2)
    assert (result == expected).all()
