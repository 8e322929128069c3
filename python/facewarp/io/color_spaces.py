"""Conversion to sRGB, from an ICC profile or from the CICP codes of ITU-T H.273 (HEIF's and AVIF's `nclx`)."""

import functools
import io
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from .._typing import Float32Array, FloatArray, ImageArray

_D65 = 0.3127, 0.3290
_BT709 = (0.640, 0.330), (0.300, 0.600), (0.150, 0.060)
_SMPTE_C = (0.630, 0.340), (0.310, 0.595), (0.155, 0.070)
_P3 = (0.680, 0.320), (0.265, 0.690), (0.150, 0.060)
# The (x, y) chromaticities of red, green and blue. Any other code is read as sRGB's.
_PRIMARIES = {
    5: ((0.640, 0.330), (0.290, 0.600), (0.150, 0.060)),
    6: _SMPTE_C,
    7: _SMPTE_C,
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    11: _P3,
    12: _P3,
}
# Any other transfer code, such as BT.709's, is read as sRGB's curve.
_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}
_PQ, _HLG = 16, 18

_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408; it becomes sRGB's white
_PQ_PEAK_NITS, _HLG_PEAK_NITS = 10_000, 1000
_HLG_SYSTEM_GAMMA = 1.2
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TONE_CURVE_KNEE = 0.6  # linear light, as a fraction of white
_PEAK_QUANTILE = 0.999
_STRIP_PIXELS = 1 << 18
_LINEAR_LEVELS = 1 << 14


class Cicp(NamedTuple):
    """The code points of a color space."""

    primaries: int
    transfer: int

    @property
    def is_hdr(self) -> bool:
        """Whether the transfer function is PQ or HLG."""
        return self.transfer in (_PQ, _HLG)

    @property
    def is_srgb(self) -> bool:
        """Whether samples need no conversion."""
        return self.primaries not in _PRIMARIES and self.transfer not in _GAMMAS and not self.is_hdr


def apply_icc_profile(image: Image.Image) -> Image.Image:
    """Return an 8-bit image in sRGB, with the mode L, LA, RGB or RGBA."""
    profile = image.info.get("icc_profile")
    mode = "L" if Image.getmodebase(image.mode) == "L" and image.mode != "P" else "RGB"
    if image.has_transparency_data:
        mode += "A"
    source_mode = "CMYK" if image.mode == "CMYK" else mode
    if image.mode != source_mode:
        image = image.convert(source_mode)
    if profile and mode.startswith("RGB") and (transform := _build_icc_transform(profile, source_mode, mode)):
        return transform.apply(image)
    return image if image.mode == mode else image.convert(mode)


def convert_cicp_to_srgb(samples: NDArray[Any], max_value: int, cicp: Cicp) -> ImageArray:
    """Convert decoded samples to 8-bit sRGB.

    In HDR, 203 cd/m² becomes white. If the image has brighter highlights, the top of the range is compressed to keep
    them.

    Parameters
    ----------
    samples : ndarray of shape (H, W) or (H, W, C), unsigned integer dtype
        Gray or RGB, and alpha if C is 2 or 4.
    max_value : int
        The largest code value, such as 1023.
    cicp : Cicp
        The samples' color space.

    Returns
    -------
    image : ndarray of the same shape, dtype uint8
    """
    if cicp.is_srgb and samples.dtype == np.uint8:
        return samples
    channels = np.atleast_3d(samples)
    color_count = 3 if channels.shape[2] >= 3 else 1
    levels = np.linspace(0, 1, max_value + 1)
    image = np.round(255 * levels).astype(np.uint8).take(channels, mode="clip")
    if cicp.is_srgb:
        return image.reshape(samples.shape)

    transfer_table = _apply_inverse_transfer(levels, cicp.transfer).astype(np.float32)
    colors = channels[..., :color_count]
    peak = 1.0
    if cicp.is_hdr:
        stride = 1 + int((colors.size / _STRIP_PIXELS) ** 0.5)
        brightest = _linearize(colors[::stride, ::stride], transfer_table, cicp).max(axis=2)
        peak = float(np.quantile(brightest, _PEAK_QUANTILE))
    encoding_table = np.round(255 * _encode_srgb(np.linspace(0, 1, _LINEAR_LEVELS + 1))).astype(np.uint8)
    strip_height = 1 + _STRIP_PIXELS // channels.shape[1]
    for top in range(0, len(channels), strip_height):
        linear = _linearize(colors[top : top + strip_height], transfer_table, cicp)
        if peak > 1:
            linear = _compress_highlights(linear, peak)
        indices = (linear * _LINEAR_LEVELS + 0.5).astype(np.int32)
        image[top : top + strip_height, :, :color_count] = encoding_table.take(indices, mode="clip")
    return image.reshape(samples.shape)


@functools.lru_cache(maxsize=16)
def _build_icc_transform(profile: bytes, source_mode: str, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if the profile is sRGB already, or unusable: viewers then show the samples unconverted."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(source).startswith(("sRGB IEC61966", "sRGB built-in")):
            return None
        # Without lcms's one-pixel cache, threads can share the transform.
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), source_mode, mode, flags=ImageCms.Flags.NOCACHE
        )
    except OSError, ImageCms.PyCMSError:
        return None


def _apply_inverse_transfer(signal: FloatArray, transfer: int) -> FloatArray:
    """Map a signal in [0, 1] to linear light: scene light for HLG, else display light with white at 1."""
    if transfer == _PQ:  # ITU-R BT.2100, table 4
        power = signal ** (4096 / (2523 * 128))
        ratio = np.maximum(power - 3424 / 4096, 0) / (2413 / 128 - 2392 / 128 * power)
        return ratio ** (16384 / 2610) * _PQ_PEAK_NITS / _REFERENCE_WHITE_NITS
    if transfer == _HLG:  # table 5
        return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    if transfer in _GAMMAS:
        return signal ** _GAMMAS[transfer]
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _encode_srgb(linear: FloatArray) -> FloatArray:
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def _linearize(colors: NDArray[Any], transfer_table: Float32Array, cicp: Cicp) -> Float32Array:
    """Map (H, W, 1) or (H, W, 3) code values to display light in sRGB's primaries, with white at 1."""
    linear = transfer_table.take(colors, mode="clip")
    is_rgb = colors.shape[2] == 3
    if cicp.transfer == _HLG:
        luminance = (linear @ _BT2020_LUMINANCE)[..., np.newaxis] if is_rgb else linear
        linear = linear * luminance ** (_HLG_SYSTEM_GAMMA - 1) * (_HLG_PEAK_NITS / _REFERENCE_WHITE_NITS)
    if is_rgb and cicp.primaries in _PRIMARIES:
        matrix = np.linalg.solve(_compute_xyz_matrix(_BT709), _compute_xyz_matrix(_PRIMARIES[cicp.primaries]))
        linear = (linear.reshape(-1, 3) @ matrix.T.astype(np.float32)).reshape(linear.shape)
    return linear


def _compute_xyz_matrix(primaries: tuple[tuple[float, float], ...]) -> FloatArray:
    """Return the matrix from linear RGB to CIE XYZ that maps (1, 1, 1) to D65."""
    x, y = np.transpose([*primaries, _D65])
    xyz = np.stack([x, y, 1 - x - y]) / y
    return xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3])


def _compress_highlights(linear: Float32Array, peak: float) -> Float32Array:
    """Apply Reinhard's extended curve above the knee, so that `peak` becomes 1. Hues are kept."""
    brightest = np.maximum(linear.max(axis=2, keepdims=True), _TONE_CURVE_KNEE)
    excess = (brightest - _TONE_CURVE_KNEE) / (1 - _TONE_CURVE_KNEE)
    peak_excess = (peak - _TONE_CURVE_KNEE) / (1 - _TONE_CURVE_KNEE)
    compressed = _TONE_CURVE_KNEE + (1 - _TONE_CURVE_KNEE) * excess * (1 + excess / peak_excess**2) / (1 + excess)
    return linear * (compressed / brightest)
