"""Adobe RGB (1998), built from its primaries, with no color library."""

import struct
from collections.abc import Iterable

import numpy as np

from facewarp._typing import ImageArray

GAMMA = 563 / 256
# Columns are the primaries in XYZ, adapted to D50.
ADOBE = np.array([[0.60974, 0.20528, 0.14919], [0.31111, 0.62567, 0.06322], [0.01947, 0.06087, 0.74457]])
SRGB = np.array([[0.43607, 0.38515, 0.14307], [0.22249, 0.71687, 0.06061], [0.01392, 0.09708, 0.71410]])


def encode_adobe_rgb(image: ImageArray) -> tuple[ImageArray, bytes]:
    """Convert an sRGB image to Adobe RGB, and return it with the matching ICC profile."""
    encoded = image / 255
    linear = np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
    converted = np.clip(linear @ np.linalg.solve(ADOBE, SRGB).T, 0, 1) ** (1 / GAMMA)
    return np.rint(255 * converted).astype(np.uint8), _build_profile()


def _pack_s15_fixed16(values: Iterable[float]) -> bytes:
    return struct.pack(">3i", *(round(65536 * value) for value in values))


def _build_profile() -> bytes:
    white, name = _pack_s15_fixed16(ADOBE.sum(axis=1)), b"Wide gamut\0\0"
    tags = {b"desc": b"desc" + struct.pack(">II", 0, len(name)) + name + bytes(80), b"wtpt": b"XYZ \0\0\0\0" + white}
    for letter, primary in zip((b"r", b"g", b"b"), ADOBE.T, strict=True):
        tags[letter + b"XYZ"] = b"XYZ \0\0\0\0" + _pack_s15_fixed16(primary)
        tags[letter + b"TRC"] = b"curv" + struct.pack(">IIHH", 0, 1, round(256 * GAMMA), 0)
    table, end = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for tag, body in tags.items():
        table += tag + struct.pack(">II", end, len(body))
        end += len(body)
    header = struct.pack(">I4xI12s12x4s28x12s48x", end, 0x02100000, b"mntrRGB XYZ ", b"acsp", white)
    return header + table + b"".join(tags.values())
