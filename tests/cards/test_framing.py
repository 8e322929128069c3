"""The frame's geometry, with heads of known size and no network."""

import cmath
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import facewarp as fw
from facewarp.cards import card_format
from facewarp.cards.formats import load_issuer_rules
from facewarp.cards.framing import Head, compute_framing


def measure_framing(name, midpoint, shape_hw, roll=0, above=210, below=180):
    """The frame's corners in the photo, and the heights of the crown, eyes and chin in the issuer's unit."""
    format, direction = card_format(name), cmath.rect(1, math.radians(roll))
    face = fw.Face.from_eyes(*((eye.real, eye.imag) for eye in (midpoint - 50 * direction, midpoint + 50 * direction)))
    origin, step = compute_framing(format, face, Head(midpoint, above, below), shape_hw).to_transform(format.size)
    width, height = format.size
    corners = origin + step * np.array([0, width - 1, 1j * (height - 1), complex(width - 1, height - 1)])
    points = midpoint + 1j * direction * np.array([-above, 0, below])
    return corners, (((points - origin) / step).imag + 0.5) * load_issuer_rules()[name]["size"][1] / height


@given(
    st.sampled_from(sorted(load_issuer_rules())),
    st.tuples(st.floats(120, 560), st.floats(150, 560)),
    st.floats(-12, 12),
    st.floats(170, 260),
)
def test_compute_framing_meets_issuer_rules(name, midpoint, roll, above):
    rule = load_issuer_rules()[name]
    _, (crown, eyes, chin) = measure_framing(name, complex(*midpoint), (675, 675), roll, above)
    height = rule["size"][1]
    assert rule["head"][0] <= chin - crown <= rule["head"][1]
    assert rule.get("above", [1])[0] <= crown <= rule.get("above", [0, height])[1]
    assert chin < height - 1
    if above < 220:  # taller hair may push the eyes lower
        assert rule.get("eyes", [0])[0] <= height - eyes <= rule.get("eyes", [0, height])[1]


@pytest.mark.parametrize("roll", [0, 2, -2.5])
def test_compute_framing_does_not_pad_cropped_photo(roll):
    corners, _ = measure_framing("uk", 208 + 255j, (540, 420), roll)
    assert -1 <= corners.real.min() < corners.real.max() <= 420
    assert -1 <= corners.imag.min() < corners.imag.max() <= 540


def test_compute_framing_pads_above_head_first():
    corners, _ = measure_framing("canada", 340 + 310j, (675, 675))
    assert corners.imag.min() < 0
    assert corners.imag.max() <= 675


@pytest.mark.parametrize(
    "spellings",
    [
        ("2x2", "51x51mm", "5x5cm", "600x600px", "1200x1200px", "us"),
        ("35x45", "3.5x4.5cm", "413x531px", "630x810px", "1.38x1.77in"),
        ("canada", "50x70mm", "2x2.75in"),
        ("china", "33x48mm"),
        ("avatar", "512x512px"),
    ],
)
def test_card_format_frames_every_spelling_alike(spellings):
    assert len({(format.head, format.eye_line, format.head_range) for format in map(card_format, spellings)}) == 1


def test_issuer_rules_have_sources():
    assert all(rule["sources"] for rule in load_issuer_rules().values())
