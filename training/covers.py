"""Things that hide a face, drawn onto a color photo: glasses, masks, scarves, hats, hair, hands and plain patches.

Each takes a `Canvas`, which knows where the face is and keeps track of what is hidden.
"""

from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from facewarp._typing import FloatArray
from facewarp.imaging.geometry import ComplexPoints, to_xy_array
from facewarp.localization.face import estimate_face_transform

_CIRCLE = np.exp(2j * np.pi * np.arange(32) / 32)
_SUBPIXEL_BITS = 4
_MASK_COLORS = ((150, 195, 225), (235, 235, 235), (25, 25, 28), (165, 210, 205), (215, 220, 230))


class Canvas:
    """Shapes are given in the face's own units: the origin is between the eyes, and the mouth is near 1.1j."""

    def __init__(self, rng: Generator, pixels: NDArray[Any], left: complex, right: complex, mouth: complex) -> None:
        self.rng, self.pixels = rng, pixels.astype(np.float32)
        self.hidden: FloatArray = np.zeros(pixels.shape[:2], np.float32)
        self.origin, self.axis = (left + right) / 2, estimate_face_transform(left, right, mouth).axis
        self.left, self.right, self.mouth = ((part - self.origin) / self.axis for part in (left, right, mouth))

    def paint(
        self,
        shape: ComplexPoints,
        fill: Any,
        opacity: float = 1,
        line: float = 0,
        blur: float = 0.015,
        hides: bool = True,
    ) -> None:
        """Fill the shape, or draw it as an open line of that width. `fill` is a color or a whole picture."""
        mask, unit = np.zeros(self.hidden.shape, np.uint8), abs(self.axis)
        polygon = [(to_xy_array(self.origin + self.axis * shape) * 2**_SUBPIXEL_BITS).astype(np.int32)]
        if line:
            cv2.polylines(mask, polygon, False, (255,), max(1, round(line * unit)), cv2.LINE_AA, _SUBPIXEL_BITS)
        else:
            cv2.fillPoly(mask, polygon, (255,), cv2.LINE_AA, _SUBPIXEL_BITS)
        weight = cv2.GaussianBlur(mask * np.float32(opacity / 255), (0, 0), blur * unit)
        left, top, width, height = cv2.boundingRect((weight > 0).view(np.uint8))
        box = np.s_[top : top + height, left : left + width]
        colors = np.broadcast_to(np.asarray(fill, np.float32), self.pixels.shape)
        self.pixels[box] += weight[box][..., None] * (colors[box] - self.pixels[box])
        if hides:
            np.maximum(self.hidden, weight, out=self.hidden)

    def noise(self, across: int, down: int, channels: int = 1) -> FloatArray:
        """A smooth random picture with about so many bumps each way."""
        bumps = self.rng.standard_normal((down, across, channels), np.float32)
        smooth = cv2.resize(bumps, self.hidden.shape[::-1], interpolation=cv2.INTER_CUBIC)
        return np.asarray(smooth, np.float32).reshape(*self.hidden.shape, channels)

    def cloth(self, color: Any = None) -> FloatArray:
        """Shaded and folded, and now and then patterned."""
        rng = self.rng
        plain = color is not None
        color = np.float32(color if plain else rng.uniform(0, 230) * rng.uniform(rng.random(), 1, 3))
        folds = self.noise(int(rng.integers(2, 7)), int(rng.integers(6, 30)))
        cloth = color * (1 + rng.uniform(0.03, 0.15) * self.noise(4, 4) + rng.uniform(0, 0.14) * folds)
        if not plain and rng.random() < 0.4:
            pattern = self.noise(*rng.integers(6, 50, 2).tolist()) > rng.uniform(0, 1)
            cloth = np.where(pattern, rng.uniform(0, 255, 3).astype(np.float32), cloth)
        return cloth

    def is_unoccluded(self, points: ComplexPoints) -> NDArray[np.bool_]:
        """Whether nothing hides these points of the picture."""
        x, y = np.clip(np.rint(to_xy_array(points)), 0, np.array(self.hidden.shape[::-1]) - 1).astype(int).T
        return self.hidden[y, x] < 0.5

    def skin(self) -> FloatArray:
        cheeks = self.origin + self.axis * (np.linspace(-0.5, 0.5, 7) + 0.45j)
        x, y = np.clip(to_xy_array(cheeks), 0, np.array(self.hidden.shape[::-1]) - 1).astype(int).T
        return np.median(self.pixels[y, x], axis=0)


def make_oval(center: complex, width: float, height: float, squareness: float = 1) -> ComplexPoints:
    """With half-axes `width` and `height`. It is nearer a rectangle as `squareness` falls to 0."""
    x, y = (np.sign(c) * np.abs(c) ** squareness for c in (_CIRCLE.real, _CIRCLE.imag))
    return center + width * x + 1j * height * y


def _round_corners(shape: ComplexPoints) -> ComplexPoints:
    """With its corners cut off."""
    after = np.roll(shape, -1)
    return np.stack([0.75 * shape + 0.25 * after, 0.25 * shape + 0.75 * after], axis=1).ravel()


def draw_glasses(canvas: Canvas, dark: bool = False) -> None:
    rng, apart = canvas.rng, max(0.35, abs(canvas.right - canvas.left))
    width = apart * rng.uniform(0.38 if dark else 0.35, 0.48)
    height = rng.uniform(0.26, 0.44) if dark else rng.uniform(0.18, 0.38)
    squareness, droop, drop = rng.uniform(0.45, 1), rng.uniform(0, 0.3), rng.uniform(0, 0.4) * height
    rim = rng.uniform(0, 60) * rng.uniform(0.6, 1, 3) if rng.random() < 0.7 else rng.uniform(60, 240, 3)
    line, strength = rng.choice([0.02, 0.03, 0.05, 0.08]), 1 if dark else rng.uniform(0.5, 1)
    tint = rng.uniform(5, 45 if rng.random() < 0.8 else 170) * rng.uniform(0.5, 1, 3)
    glass = tint * (1 + 0.3 * canvas.noise(9, 9)) + rng.uniform(0, 90) * (canvas.noise(18, 18) - 1).clip(0)
    opacity = min(1, rng.uniform(0.8, 1.2)) if dark else rng.uniform(0, 0.15)
    for eye, side in (canvas.left, -1), (canvas.right, 1):
        lens = make_oval(0, width, height, squareness)
        lens = eye + 0.04 * side + 1j * drop + lens + 1j * droop * side * lens.real * (lens.imag.clip(0) / width)
        canvas.paint(lens, glass, opacity, hides=dark)
        canvas.paint(np.append(lens, lens[0]), rim, strength, line, hides=dark)
        hinge = eye + side * (width + 0.04) - 0.3j * height
        canvas.paint(np.array([hinge, hinge + 0.22 * side - 0.03j]), rim, strength, line, hides=dark)
    bridge = np.array([canvas.left + width - 0.04, -0.04j, canvas.right - width + 0.04]) - 0.2j * height
    canvas.paint(bridge, rim, strength, line, hides=dark)


def draw_sunglasses(canvas: Canvas) -> None:
    draw_glasses(canvas, dark=True)


def draw_mask(canvas: Canvas) -> None:
    rng, middle = canvas.rng, canvas.mouth.real
    top, cheek, chin = rng.uniform(0.12, 0.5), rng.uniform(0.1, 0.3), canvas.mouth.imag + rng.uniform(0.6, 0.85)
    half = np.array([0.15 + top * 1j, 0.55 + (top + cheek) * 1j, 0.98 + (top + cheek + 0.05) * 1j, 0.95 + 1.15j])
    half = np.append(half, [0.7 + (chin - 0.3) * 1j, 0.25 + chin * 1j])
    half = half.real * rng.uniform(0.88, 1.12) + 1j * half.imag
    color = np.array(_MASK_COLORS[rng.integers(len(_MASK_COLORS))]) * rng.uniform(0.65, 1.05)
    cloth = canvas.cloth(color if rng.random() < 0.75 else None)
    outline = np.concatenate([half, -half[::-1].conj()])
    if rng.random() < 0.6:  # it takes the light that the face had, and its shape shows a little
        light = cv2.GaussianBlur(canvas.pixels[..., 1], (0, 0), 0.22 * abs(canvas.axis))[..., None] + 10
        cloth = cloth * (light / (canvas.skin()[1] + 10)).clip(0.4, 1.3) ** rng.uniform(0.3, 1)
    if rng.random() < 0.5:
        outline = _round_corners(outline)
    canvas.paint(outline + middle * (1 - 2 * np.abs(outline.real)), cloth)
    for corner in half[2], -half[2].conjugate():
        canvas.paint(np.array([corner, corner * 1.2 - 0.5j]) - middle, color, 0.8, 0.03, hides=False)


def draw_scarf(canvas: Canvas) -> None:
    rng, x = canvas.rng, np.linspace(-1.5, 1.5, 13)
    top = rng.uniform(0.35, 0.9) + rng.normal(0, 0.08) * x + rng.normal(0, 0.1) * x**2 + rng.normal(0, 0.02, len(x))
    canvas.paint(np.append(x + 1j * top, [1.7 + 3.5j, -1.7 + 3.5j]), canvas.cloth())


def draw_hat(canvas: Canvas) -> None:
    rng, height = canvas.rng, canvas.rng.uniform(0.8, 1.1)
    brim = rng.uniform(0.25, 0.85)
    crown = make_oval(
        complex(rng.normal(0, 0.1), -brim - height), rng.uniform(1.15, 1.6), height, rng.uniform(0.4, 0.8)
    )
    canvas.paint(crown + 0.2j, (0, 0, 0), rng.uniform(0, 0.6), blur=0.12, hides=False)
    canvas.paint(crown, canvas.cloth())


def draw_headscarf(canvas: Canvas) -> None:
    """Or a hood: it leaves the face free."""
    rng = canvas.rng
    top, chin = rng.uniform(0.5, 0.95), canvas.mouth.imag + rng.uniform(0.65, 0.9)
    opening = make_oval(0.5j * (chin - top), rng.uniform(0.95, 1.15), (chin + top) / 2, rng.uniform(0.8, 1.1))
    head = make_oval(0.3j, rng.uniform(1.3, 1.7), rng.uniform(1.9, 2.3), 0.85)
    head += head.real * 0.5 * (head.imag - 1).clip(0) + 0.6j * (head.imag - 1).clip(0)
    canvas.paint(np.concatenate([head, head[:1], opening[:1], opening[::-1]]), canvas.cloth())


def sample_hair_colors(canvas: Canvas, curly: bool = False) -> FloatArray:
    """Black, brown, fair or grey, in strands or curls."""
    rng, height, width = canvas.rng, len(canvas.hidden), canvas.hidden.shape[1]
    level = rng.uniform(10, 50) if rng.random() < 0.6 else rng.uniform(50, 210)
    color = level * (1 - rng.uniform(0, 0.55) * np.array([0, 0.55, 1], np.float32))
    strands = canvas.noise(int(width * rng.uniform(0.3, 0.8)), int(height * rng.uniform(0.3, 0.8)) if curly else 5)
    return color * (1 + rng.uniform(0.08, 0.25) * strands + 0.15 * canvas.noise(5, 5))


def draw_bangs(canvas: Canvas) -> None:
    """Hair over the forehead, and now and then over an eye."""
    rng, x = canvas.rng, np.linspace(-1.15, 1.15, 25)
    ends = rng.uniform(-0.55, -0.15) + rng.normal(0, 0.25) * x + 0.3 * x**4 + rng.normal(0, 0.05, len(x))
    canvas.paint(
        np.append(x + 1j * ends, [1.2 - 0.8j, 0.7 - 1.5j, -0.7 - 1.5j, -1.2 - 0.8j]),
        sample_hair_colors(canvas),
        blur=0.03,
    )


def draw_object(canvas: Canvas, photo: NDArray[Any] | None = None) -> None:
    """A blot of any shape, which shows cloth or a corner of another photo."""
    rng = canvas.rng
    if photo is None:
        fill = canvas.cloth()
    else:
        side = int(len(photo) * rng.uniform(0.15, 0.4))
        corner = np.rot90(photo, int(rng.integers(4)))[:side, :side]
        fill = cv2.resize(np.ascontiguousarray(corner), canvas.hidden.shape[::-1]).astype(np.float32)
    corners = np.exp(2j * np.pi * (np.arange(6) / 6 + rng.random())) * rng.uniform(0.5, 1, 6) * rng.uniform(0.5, 1.3)
    center = complex(rng.uniform(-1.1, 1.1), rng.uniform(-0.3, 1.9))
    canvas.paint(center + _round_corners(_round_corners(corners)), fill, blur=rng.uniform(0.015, 0.04))


def draw_hand(canvas: Canvas) -> None:
    rng = canvas.rng
    tips = (canvas.mouth, canvas.mouth, canvas.left, canvas.right)[rng.integers(4)] + complex(*rng.normal(0, 0.15, 2))
    wrist = np.exp(1j * (rng.uniform(0, np.pi) if tips.imag > 0.5 else np.pi / 2 - np.sign(tips.real) * rng.random()))
    skin = canvas.skin() * rng.uniform(0.8, 1.15) * (1 + 0.08 * canvas.noise(10, 10))
    canvas.paint(tips + wrist * make_oval(1.4, 0.9, 0.55, 0.7), skin)
    for offset in -0.39, -0.13, 0.13, 0.39:
        finger = tips + wrist * make_oval(complex(0.3 + abs(offset) / 2, offset), 0.75, 0.14, 0.6)
        canvas.paint(finger + 0.04j, 0.4 * skin, 0.7, blur=0.03, hides=False)
        canvas.paint(finger, skin)


def draw_patch(canvas: Canvas) -> None:
    """A rectangle or an oval: over one eye, over both, over the mouth, or anywhere."""
    rng, kind = canvas.rng, canvas.rng.random()
    if kind < 0.33:
        draw_eye_patch(canvas, int(rng.integers(2)))
    elif kind < 0.6:
        _draw_patch_at(canvas, 0j, *rng.uniform((0.8, 0.18), (2, 0.52)))
    elif kind < 0.87:
        _draw_patch_at(canvas, canvas.mouth + 0.1j, *rng.uniform((0.4, 0.25), (1.7, 0.75)))
    else:
        _draw_patch_at(canvas, complex(rng.uniform(-0.9, 0.9), rng.uniform(-0.5, 1.5)), *rng.uniform(0.2, 0.8, 2))


def draw_eye_patch(canvas: Canvas, side: int) -> None:
    _draw_patch_at(canvas, (canvas.left, canvas.right)[side], *canvas.rng.uniform((0.22, 0.17), (0.55, 0.45)))


def _draw_patch_at(canvas: Canvas, center: complex, width: float, height: float) -> None:
    rng = canvas.rng
    # It is off center and tilted, so that its own outline doesn't give away the offset of what it hides.
    center += complex(0.2 * min(width, 0.6) * rng.normal(), 0.3 * height * rng.normal())
    tilt = np.exp(1j * rng.normal(0, 0.08))
    shape = center + tilt * make_oval(0, width, height, 0.05 if rng.random() < 0.75 else 1)
    canvas.paint(shape, _sample_patch_fill(canvas), blur=rng.uniform(0.005, 0.025))


def _sample_patch_fill(canvas: Canvas) -> Any:
    """Cloth, grain of any coarseness, or one flat tone."""
    rng, kind = canvas.rng, canvas.rng.random()
    if kind < 0.15:
        return canvas.cloth()
    if kind < 0.55:
        bumps = int(len(canvas.hidden) * np.exp(rng.uniform(-2.3, 0)))
        return (rng.uniform(10, 235) + rng.uniform(8, 65) * canvas.noise(bumps, bumps)).clip(0, 255)
    return (rng.uniform(0, 255), rng.uniform(0, 255, 3), rng.uniform(0, 15), rng.uniform(240, 255))[rng.integers(4)]
