"""Background replacement: the check of the matte, and users' matting models."""

import sys
import types
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from cards.helpers import run_cli, write_upload
from PIL import Image

import facewarp as fw
from bench.uploads import StudioPhoto
from facewarp.cards import card_format, make_card, make_cards
from facewarp.cards.review import ReviewSession
from training.matte.calibrate import fit_threshold
from training.matte.scoring import measure_damage
from training.people import list_held_out_people

MAGENTA = 255, 0, 255
KEY_WEIGHTS = 50, -100, 50  # the alpha of a model with these weights is 0 on green, and 1 on the portrait


def write_model(path, weights=KEY_WEIGHTS, bias=80, shape="1, 3, 512, 512", activation="Sigmoid"):
    """Write a model that is one 1×1 convolution, with one output channel for each three weights."""
    channel_count = len(weights) // 3
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 17]>
        matte (float[{shape}] x) => (float[1, C, H, W] y)
        <float[{channel_count}, 3, 1, 1] w = {{{", ".join(map(str, weights))}}},
         float[{channel_count}] b = {{{", ".join([str(bias)] * channel_count)}}}>
        {{ logits = Conv(x, w, b)  y = {activation}(logits) }}
    """)
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def keyed_photo(photo):
    """The portrait, with a green patch on the forehead that only the chroma key takes for background."""
    return cv2.rectangle(photo.copy(), (340, 225), (390, 255), (0, 255, 0), -1)


def list_faults(card):
    return [reason.fault for reason in card.reasons]


def test_replaced_background_is_not_busy(photo):
    assert "busy background" in list_faults(make_card(photo, "uk"))
    assert "busy background" not in list_faults(make_card(photo, "uk", background="white"))


def test_certain_matte_is_ok(data):
    """The thresholds were fitted on the other held-out people."""
    photos = [data / "london" / f"{person}_03.jpg" for person in list_held_out_people(data)[36:]]
    assert [make_card(photo, "uk", background="white").status for photo in photos].count("ok") >= 3


def test_uncertain_matte_needs_review(data):
    subject = StudioPhoto(list_held_out_people(data)[0])
    # Texture that continues across the head's edge leaves no evidence of where that edge is.
    noise = cv2.resize(np.random.default_rng(0).uniform(0, 90, (60, 60)), subject.photo.shape[1::-1])
    x, y, width, height = fw.locate(subject.photo).box
    camouflaged = np.dstack([noise] * 3).astype(np.uint8)
    camouflaged[y : y + height, x : x + width] = subject.photo[y : y + height, x : x + width]
    card = make_card(camouflaged, "uk", background="white")
    assert ("uncertain matte", "review") in [(reason.fault, reason.status) for reason in card.reasons]
    assert "uncertain matte" not in list_faults(make_card(camouflaged, "uk"))
    format = card_format("uk", ignore="uncertain-matte")
    assert "uncertain matte" not in list_faults(make_card(camouflaged, format, background="white"))


def test_uncertain_matte_applies_to_matte_model(photo, tmp_path):
    model = write_model(tmp_path / "gray.onnx", (0, 0, 0), 0.5)
    assert "uncertain matte" in list_faults(make_card(photo, background="white", matte_model=model))


@pytest.mark.parametrize("quarter_turns", [0, 1])
@pytest.mark.parametrize("shape", ["1, 3, 512, 512", "1, 3, 384, 256", "N, 3, H, W"])
def test_matte_model_is_aligned_with_card(keyed_photo, tmp_path, shape, quarter_turns):
    model, image = write_model(tmp_path / "key.onnx", shape=shape), np.rot90(keyed_photo, quarter_turns)
    card = make_card(image, background=MAGENTA, matte_model=model)
    original = make_card(image, framing=card.framing).pixels
    is_green, is_replaced = (
        np.abs(pixels - np.array(color)).max(axis=2) < 128
        for pixels, color in ((original, (0, 255, 0)), (card.pixels, MAGENTA))
    )
    is_green &= original[..., 1] > 2.0 * original[..., 0] + 100
    is_replaced &= card.pixels[..., 1] + 100.0 < card.pixels[..., 2]
    assert is_green.sum() > 500
    assert np.argwhere(is_replaced).mean(axis=0) == pytest.approx(np.argwhere(is_green).mean(axis=0), abs=0.7)
    assert is_replaced.sum() == pytest.approx(is_green.sum(), rel=0.2)


def test_matte_model_takes_input_range(photo, tmp_path):
    model = write_model(tmp_path / "range.onnx", (100, 0, 0), -300)  # opaque only for inputs above 3
    default, shifted = (
        make_card(photo, background=MAGENTA, matte_model=f"{model}{suffix}") for suffix in ("", ":4..5")
    )
    assert (default.pixels == MAGENTA).all(axis=2).mean() == 1
    assert (shifted.pixels == MAGENTA).all(axis=2).mean() == 0


def test_matte_model_url_is_downloaded_by_huggingface_hub(photo, tmp_path, monkeypatch):
    requests, model = [], write_model(tmp_path / "clear.onnx", (0, 0, 0), -20)
    hub = types.SimpleNamespace(hf_hub_download=lambda **fields: requests.append(fields) or model)
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    card = make_card(photo, background=MAGENTA, matte_model="hf://owner/matte/onnx/model.onnx")
    assert requests == [{"repo_id": "owner/matte", "revision": None, "filename": "onnx/model.onnx"}]
    assert (card.pixels == MAGENTA).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": KEY_WEIGHTS * 2}, r"must return shape \(1, 1, h, w\), got \(1, 2, 512, 512\)"),
        ({"activation": "Identity"}, "must return alpha from 0 to 1, got 80"),
        ({"activation": "Sqrt", "bias": -80}, "must return alpha from 0 to 1, got nan"),
    ],
)
def test_make_cards_rejects_unusable_matte_model_before_writing(uploads, options, message):
    with pytest.raises(fw.InputError, match=message):
        make_cards(uploads, "out", background="white", matte_model=write_model("bad.onnx", **options))
    assert not Path("out").exists()


def test_make_cards_renders_again_when_matte_model_changes(tmp_path, monkeypatch, photo):
    def make_entry():
        return make_cards("up", "out", background=MAGENTA, matte_model="model.onnx").entries[0]

    monkeypatch.chdir(tmp_path)
    write_upload("up/ada.jpg", photo)
    write_model("model.onnx")
    assert [make_entry().reused, make_entry().reused] == [False, True]
    write_model("model.onnx", (0, 0, 0), -20)
    assert np.asarray(Image.open(make_entry().card))[..., 1].max() < 10


def test_review_renders_with_matte_model_of_run(tmp_path, monkeypatch, photo):
    monkeypatch.chdir(tmp_path)
    write_upload("up/ada.jpg", photo)
    write_model("clear.onnx", (0, 0, 0), -20)
    run_cli("normalize", "up", "-o", "out", "--background", "magenta", "--matte-model", "clear.onnx")
    monkeypatch.chdir("up")
    session = ReviewSession("../out")
    (item,), _ = session.list_items()
    session.set_framing(item.record.id, item.version, item.record.render.framing._replace(height=300))
    assert np.asarray(Image.open("../out/ada.jpg"))[..., 1].max() < 10


@pytest.mark.parametrize(("width", "difference", "expected"), [(9, 0.5, 0.09), (8, 0.5, 0), (30, 0.39, 0)])
def test_measure_damage_counts_wide_and_strong_differences(width, difference, expected):
    matte = np.zeros((100, 100), np.float32)
    matte[:, :width] = difference
    assert measure_damage(matte, np.zeros_like(matte)) == pytest.approx(expected)


def test_fit_threshold_recovers_true_probability():
    rng = np.random.default_rng(0)
    uncertainties = np.exp(rng.normal(-5, 1, 20_000))
    is_damaged = rng.random(20_000) < 1 / (1 + (0.02 / uncertainties) ** 2)
    assert fit_threshold(uncertainties, is_damaged, 0.1) == pytest.approx(0.02 / 3, rel=0.05)
