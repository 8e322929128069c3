import cv2
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from facewarp.errors import InputError, LimitError
from facewarp.localization import Face, align, locate, normalize, quality

TOKEN_EYES = np.array([(90, 144), (149, 144)])


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("apart", [20, 59, 150, 700])
def test_normalize_maps_eyes_to_token_positions(apart, turns):
    eyes = apart * np.array([(1.03, 1.21), (1.99, 1.49)])
    y, x = np.mgrid[: 3 * apart, : 3 * apart + 7]
    marks = sum(250 * np.exp(-((x - ex) ** 2 + (y - ey) ** 2) / (0.1 * apart) ** 2) for ex, ey in eyes)
    face = Face.from_eyes(*eyes, rotation=90 * turns)
    token = normalize(np.rot90(marks.astype(np.uint8), -turns), face=face, fill=0)
    assert token.shape == (320, 240)
    for start, place in zip((0, 120), TOKEN_EYES, strict=True):
        mass = cv2.moments(token[:, start : start + 120])
        assert (start + mass["m10"] / mass["m00"], mass["m01"] / mass["m00"]) == pytest.approx(place, abs=0.1)


@pytest.mark.parametrize("reduction", [2.3, 3.4, 5.1, 9.7])
def test_normalize_filters_fine_stripes(reduction):
    stripes = np.tile(
        (127.5 + 127 * np.sin(np.arange(3000) * 2 * np.pi / (1.15 * reduction))).astype(np.uint8), (3400, 1)
    )
    assert normalize(stripes, eyes=((1200, 1600), (1200 + 59 * reduction, 1600))).std() < 6


@pytest.mark.filterwarnings("error")
@example(0, 0, 28, 5e-310)
@given(st.floats(0, 25), st.floats(0, 39), st.floats(28, 49), st.floats(0, 39))
def test_align_fills_exactly_outside_region(xl, yl, xr, yr):
    face = Face.from_eyes((xl, yl), (xr, yr))
    pixels, padded = align(np.full((40, 50), 200, np.uint8), face, (30, 36), ((10, 12), (20, 12)), fill=7)
    source = complex(xl, yl) + complex(xr - xl, yr - yl) / 10 * (
        np.arange(30) - 10 + 1j * (np.arange(36)[:, None] - 12)
    )
    beyond = np.maximum(abs(source.real - 24.5) - 25, abs(source.imag - 19.5) - 20)
    assert (pixels[beyond > 1e-6] == 7).all()
    assert (pixels[beyond < -1e-6] == 200).all()
    assert padded == pytest.approx(np.mean(pixels == 7))


@pytest.mark.parametrize(("fill", "corner"), [("white", 255), (9, 9), (None, 50), ("#ff0080", [255, 0, 128])])
def test_normalize_applies_fill(fill, corner):
    assert normalize(np.full((60, 60), 50, np.uint8), eyes=((10, 20), (50, 20)), fill=fill)[0, 0].tolist() == corner


@pytest.mark.parametrize("width", [240, 480])
def test_token_has_eyes_at_standard_positions(photo, width):
    face = locate(normalize(photo, width))
    assert np.abs([face.left_eye, face.right_eye] - TOKEN_EYES * width / 240).max() < width / 120


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"width": 0}, InputError),
        ({"width": 240.5}, InputError),
        ({"width": 10**6}, LimitError),
        ({"fill": "no colour"}, InputError),
        ({"fill": 256}, InputError),
        ({"fill": (1, 2)}, InputError),
        ({"eyes": ((10, 10), (900, 10))}, InputError),
        ({"eyes": (1, 2, 3, 4)}, InputError),
        ({"face": (1, 2)}, TypeError),
        ({"eyes": ((10, 10), (90, 10)), "face": Face.from_eyes((10, 10), (90, 10))}, InputError),
    ],
)
def test_normalize_rejects_invalid_argument(photo, options, kind):
    with pytest.raises(kind):
        normalize(photo, **options)


def test_quality_metric_responds_to_its_defect(photo, face):
    clean = quality(photo, face)
    assert (clean.second_face, clean.too_dark < 0.05, clean.uneven_light < 0.2) == (False, True, True)
    assert quality(cv2.GaussianBlur(photo, (0, 0), 3), face).sharpness < 0.6 * clean.sharpness
    dark = quality(photo // 4, face)
    assert (dark.exposure, dark.highlights) == pytest.approx((clean.exposure / 4, clean.highlights / 4), abs=0.01)
    assert dark.sharpness == pytest.approx(clean.sharpness, rel=0.05)
    assert quality(cv2.convertScaleAbs(photo, alpha=3), face).too_bright > 0.4
    assert quality(np.hstack([photo[:, :265] // 4, photo[:, 265:]]), face).uneven_light > 0.45
    assert quality(photo[:330], face).padded > clean.padded + 0.2
    pair = np.hstack([photo, photo])
    assert quality(pair, face).second_face
    assert not quality(pair, face, others=[face]).second_face


def test_quality_is_scale_and_rotation_invariant(photo):
    small, large = quality(photo), quality(np.rot90(cv2.resize(photo, None, fx=4, fy=4, interpolation=cv2.INTER_CUBIC)))
    assert large.eye_distance == pytest.approx(4 * small.eye_distance, rel=0.02)
    assert (large.sharpness, large.exposure) == pytest.approx((small.sharpness, small.exposure), rel=0.1)
