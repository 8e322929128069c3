"""Scoring the cards of real portraits against MODNet's matte. It needs no PyTorch."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from facewarp._typing import Float32Array, ImageArray
from facewarp.cards import Card, card_format, make_card
from facewarp.cards.background import Background
from facewarp.cards.checks import is_plain
from facewarp.errors import InputError
from facewarp.imaging.geometry import is_inside, make_pixel_grid, to_complex
from facewarp.io.atomic import compute_digest
from facewarp.io.discovery import find_photos
from facewarp.io.external_models import ExternalModel
from facewarp.io.images import read_image, read_rgb
from facewarp.io.models import read_arrays, write_arrays
from facewarp.localization import Face, align, outline
from facewarp.localization.external_matte import compute_portrait_region, predict_alpha

FORMAT = card_format("35x45", ignore=["mouth open", "head covered"])
MAX_DAMAGE = 0.005
"""The fraction of a card's area above which its matte counts as damaged."""

_MIN_DIFFERENCE = 0.4
_WIDTH_KERNEL = np.ones((9, 9), np.uint8)


class ScoredCard(NamedTuple):
    """A card on a white background, with its matte's errors as fractions of its area."""

    path: Path
    card: Card
    damage: float
    mean_error: float
    uncertainty: float
    is_plain: bool
    """Whether the old background is plain."""


def measure_damage(matte: Float32Array, reference: Float32Array) -> float:
    """Return the fraction of pixels in patches that are at least 9 pixels wide and differ by more than 0.4."""
    is_different = (np.abs(matte - reference) > _MIN_DIFFERENCE).view(np.uint8)
    opened = cv2.morphologyEx(is_different, cv2.MORPH_OPEN, _WIDTH_KERNEL, borderValue=(0,))
    return float(opened.mean())


def score_cards(directory: Path, teacher: ExternalModel, cache_directory: Path) -> Iterator[ScoredCard]:
    """Score every photo under `directory` that has a face. The teacher's mattes are kept in `cache_directory`.

    The card's matte is recovered from its renders over white and over black. Padding is not scored.
    """
    for path in (photo.path for photo in find_photos([directory])):
        try:
            image = read_image(path)
            card = make_card(image, FORMAT, background="white")
        except InputError:
            continue
        on_black = make_card(image, FORMAT, face=card.face, framing=card.framing, background="black")
        matte = 1 - cv2.subtract(card.pixels, on_black.pixels)[..., 1] / np.float32(255)
        points = card.framing.to_transform(FORMAT.size).apply_complex(to_complex(make_pixel_grid(matte.shape)))
        cache_path = cache_directory / f"{compute_digest(path)}-{teacher.network.digest}-{card.face.rotation}.npz"
        alpha, (left, top, right, bottom) = load_reference(image, card.face, teacher, cache_path)
        x = (points.real - left + 0.5) * alpha.shape[1] / (right - left) - 0.5
        y = (points.imag - top + 0.5) * alpha.shape[0] / (bottom - top) - 0.5
        maps = np.dstack([x, y]).astype(np.float32)
        reference = cv2.remap(alpha, maps, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        reference = np.where(is_inside(points, card.upright_size_wh[::-1]), reference / np.float32(255), matte)
        original = read_rgb(
            align(image, card.face, FORMAT.size, card.framing.project_eyes(card.face, FORMAT.size), None).pixels
        )
        background = Background(original, card.framing, outline(image, card.face), card.upright_size_wh[::-1])
        damage = measure_damage(np.asarray(matte, np.float32), np.asarray(reference, np.float32))
        mean_error = float(np.abs(matte - reference).mean())
        yield ScoredCard(path, card, damage, mean_error, background.matte_uncertainty, is_plain(background))


def load_reference(
    image: ImageArray, face: Face, teacher: ExternalModel, cache_path: Path
) -> tuple[ImageArray, list[int]]:
    """Return the teacher's uint8 alpha of the head and shoulders, and their box in the upright image."""
    if not cache_path.exists():
        upright = np.rot90(image, face.rotation // 90)
        left, top, right, bottom = box = compute_portrait_region(face.transform, upright.shape)
        alpha = cv2.convertScaleAbs(predict_alpha(teacher, upright[top:bottom, left:right]), alpha=255)
        write_arrays(cache_path, {"alpha": alpha, "box": box})
    arrays = read_arrays(cache_path)
    return arrays["alpha"], arrays["box"].tolist()
