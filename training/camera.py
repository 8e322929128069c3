"""What bad light and poor cameras do to a photo. Pictures are RGB floats from 0 to 255."""

import cv2
import numpy as np
from numpy.random import Generator

from facewarp._typing import FloatArray


def jitter_exposure(rng: Generator, pixels: FloatArray) -> FloatArray:
    """Another tone curve and white balance."""
    gains = np.exp(rng.normal(0, 0.12) + rng.normal(0, 0.04, 3)).astype(np.float32)
    return np.minimum(255 * gains * cv2.pow(np.maximum(pixels, 0) / 255, np.exp(rng.normal(0, 0.18))), 255)


def desaturate(pixels: FloatArray) -> FloatArray:
    return np.asarray(cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB))


def apply_blur(rng: Generator, pixels: FloatArray, max_strength: float) -> FloatArray:
    """Out of focus, shaken or of low resolution, by up to about `most` pixels."""
    amount, kind = rng.uniform(0.25, 1) * max_strength, rng.random()
    if kind < 0.4:
        return np.asarray(cv2.GaussianBlur(pixels, (0, 0), amount))
    if kind < 0.6:
        steps = np.arange(-int(2 * amount) - 1, int(2 * amount) + 2)
        across = (steps + 1j * steps[:, None]) * np.exp(1j * rng.uniform(0, np.pi))
        streak = np.exp(-2 * across.imag**2) * (np.abs(across.real) <= 2 * amount)
        return np.asarray(cv2.filter2D(pixels, -1, streak / streak.sum()))
    scale = 1 / (1 + 1.3 * amount)
    small = np.asarray(cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA), pixels.dtype)
    return np.asarray(cv2.resize(apply_jpeg(rng, small) if kind < 0.8 else small, pixels.shape[1::-1]))


def apply_jpeg(rng: Generator, pixels: FloatArray) -> FloatArray:
    settings = cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(25, 80))
    jpeg = cv2.imencode(".jpg", pixels.clip(0, 255).astype(np.uint8), settings)[1]
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR), np.float32)


def apply_side_light(rng: Generator, pixels: FloatArray, positions: FloatArray, spread: float = 0.55) -> FloatArray:
    """One lamp on a plain model of a head, with the shadows that its nose and brows cast.

    `places` gives each pixel as x + iy in the face's units: the eyes are at ±0.5, and the mouth at 1.1j.
    `spread` is how far the lamp strays above or below the side, in radians.
    """
    positions = positions[::2, ::2].astype(np.complex64)
    x, y = positions.real, positions.imag

    def bump(across: float, down: float, width: float, height: float) -> FloatArray:
        return np.exp(-(((np.abs(x) - across) / width) ** 2) - ((y - down) / height) ** 2)

    depth = np.sqrt(np.maximum(1.25 - x**2 - ((y - 0.3) / 1.8) ** 2, 0.01))
    depth += rng.uniform(0.2, 0.35) * bump(0, 0.55, 0.2, 0.24) + 0.12 * bump(0, 0.15, 0.13, 0.35)
    depth += 0.07 * bump(0, 1.1, 0.4, 0.2) - rng.uniform(0.08, 0.2) * bump(0.45, 0, 0.3, 0.2)
    depth /= abs(positions[0, 1] - positions[0, 0])
    bearing = rng.choice([0, np.pi]) + rng.normal(0, spread)
    slant = np.radians(rng.uniform(30, 100))
    dx, dy, dz = np.sin(slant) * np.cos(bearing), np.sin(slant) * np.sin(bearing), np.cos(slant)
    down, across = np.gradient(depth)
    light = np.asarray(np.maximum(dz - dx * across - dy * down, 0) / np.sqrt(1 + across**2 + down**2))
    blocked = np.zeros_like(depth)
    for distance in 1.5, 3, 5, 8:
        shift = np.array([[1, 0, -distance * dx], [0, 1, -distance * dy]])
        blocked = np.maximum(blocked, cv2.warpAffine(depth, shift, depth.shape[::-1]) - depth - distance * dz)
    light = light * np.exp(-2 * blocked) + np.exp(rng.uniform(-4, -1))
    light = (light / max(float(np.percentile(light, 90)), 0.3)) ** rng.uniform(0.5, 1)
    return pixels * cv2.resize(light.astype(np.float32), pixels.shape[1::-1])[..., None]


def add_noise(rng: Generator, pixels: FloatArray, max_strength: float) -> FloatArray:
    return pixels + np.float32(rng.uniform(0, max_strength)) * rng.standard_normal((*pixels.shape[:2], 1), np.float32)
