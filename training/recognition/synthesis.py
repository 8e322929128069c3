"""Synthetic identities, since there are too few real faces to distill from."""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from facewarp._typing import ImageArray
from facewarp.imaging.geometry import ComplexPoints
from facewarp.recognition.preprocessing import ALIGNED_SIDE

from .batch_ops import (
    CENTER,
    blur_batch,
    normal,
    sample_bicubic,
    sample_jittered_grid,
    sample_nearby_rows,
    sample_rows,
    sample_smooth_noise,
    to_tensor,
    uniform,
)
from .faces import MARGIN, Faces

_BLEND_FRACTION, _DEFORM_FRACTION, _YAW_FRACTION, _RETOUCH_FRACTION = 0.5, 0.7, 0.12, 0.5
_YAW_NEIGHBORHOOD = 0.02  # of all the faces, on either side in yaw order
_HEAD_RADIUS = 48.0


class FaceSynthesizer:
    """Samples clean crops. Each is a real face that is deformed, and possibly blended with others."""

    def __init__(self, rng: Generator, faces: Faces) -> None:
        self.rng, self._tiles, self._landmarks = rng, to_tensor(faces.tiles), faces.landmarks
        # Profiles, and the studio's sharp photos, are rare, so they are oversampled.
        weights = np.interp(np.abs(faces.yaws), (25, 60), (1, 1.5)) * np.where(faces.people == "", 1, 2)
        self._probabilities = weights / weights.sum()

    def sample(self, count: int) -> tuple[ImageArray, ComplexPoints]:
        """Return crops of shape (count, 112, 112, 3), and their approximate landmarks of shape (count, 3)."""
        rows = self.rng.choice(len(self._landmarks), count, p=self._probabilities)
        crops = _synthesize_crops(self._tiles, torch.from_numpy(rows)).round().byte().permute(0, 2, 3, 1).numpy()
        landmarks, mirrored = self._landmarks[rows], self.rng.random(count) < 0.5
        crops[mirrored], landmarks[mirrored] = (
            crops[mirrored, :, ::-1],
            ALIGNED_SIDE - 1 - landmarks[mirrored][:, [1, 0, 2]].conj(),
        )
        return crops, landmarks


def _synthesize_crops(tiles: Tensor, rows: Tensor) -> Tensor:
    """Synthesize one crop from the face in each of `rows`."""
    count = len(rows)
    positions = _deform_grid(sample_jittered_grid(count, uniform(count) ** 3 * 2 + 0.7)) + complex(MARGIN, MARGIN)
    crops = sample_bicubic(tiles[rows].float(), positions)
    for fraction in _BLEND_FRACTION, _BLEND_FRACTION / 3:
        if len(selected := sample_rows(count, fraction)):
            others = sample_bicubic(
                tiles[sample_nearby_rows(rows[selected], len(tiles), _YAW_NEIGHBORHOOD)].float(), positions[selected]
            )
            crops[selected] = _blend_faces(crops[selected], others)
    selected = sample_rows(count, _RETOUCH_FRACTION)
    crops[selected] = _retouch_faces(crops[selected])
    return crops.clamp(0, 255)


def _deform_grid(positions: Tensor) -> Tensor:
    """Apply random stretching, smooth local deformation and simulated yaw to sampling positions."""
    selected = sample_rows(len(positions), _DEFORM_FRACTION)
    count, centered = len(selected), positions[selected] - CENTER
    shifts = uniform(count, 0, 1.8) * sample_smooth_noise(count, 4, 2) + uniform(count, 0, 0.7) * sample_smooth_noise(
        count, 9, 2
    )
    positions[selected] += normal(count, 0.025) * centered.conj() + torch.complex(shifts[:, :1], shifts[:, 1:])

    # The face is a texture on a rotating cylinder, with its center fixed.
    selected = sample_rows(len(positions), _YAW_FRACTION)
    angles, centered = uniform(len(selected), -0.45, 0.45), positions[selected] - CENTER
    x = centered.real / _HEAD_RADIUS + angles.sin()
    on_head = x.clamp(-0.95, 0.95)
    rotated_x = _HEAD_RADIUS * ((on_head.asin() - angles).sin() + x - on_head)
    positions[selected] = CENTER + torch.complex(rotated_x, centered.imag)
    return positions


def _blend_faces(first: Tensor, second: Tensor) -> Tensor:
    """Blend with a smooth random mask, keeping the colors of `first` and restoring the contrast of details."""
    count = len(first)
    (deviation, mean), (other_deviation, other_mean) = (
        torch.std_mean(crops[..., 40:100, 32:80], (2, 3), keepdim=True) for crops in (first, second)
    )
    second = mean + (second - other_mean) * ((deviation + 5) / (other_deviation + 5)).mean(1, keepdim=True)
    fraction = (uniform(count, 0.25, 0.55) + uniform(count, 0, 0.9) * sample_smooth_noise(count, 5)).clamp(0, 1)
    blend = first.lerp(second, fraction)
    # Two faces' details average out, so they are amplified.
    detail_gain = (fraction**2 + (1 - fraction) ** 2).sqrt()
    shading = blur_batch(blend, 3)
    return shading + (blend - shading) / detail_gain**0.8


def _retouch_faces(crops: Tensor) -> Tensor:
    """Sharpen, since most source photos are soft, and vary the local contrast and shading."""
    count = len(crops)
    crops = crops + uniform(count, 0, 1.2) * (crops - blur_batch(crops, 0.9))
    crops = crops + (uniform(count, 0, 0.3) * sample_smooth_noise(count, 6)) * (crops - blur_batch(crops, 5))
    return crops * (uniform(count, 0, 0.15) * sample_smooth_noise(count, 5)).exp()
