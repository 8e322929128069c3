"""300 uploads as a card office might get them, each with the faults that make it unfit for a 35×45 mm card.

Only London's photos are whole heads in colour, so the valid uploads and the synthetic faults are made from its people.
The faults of the real photos are model-labelled, in uploads.csv.
"""

import csv
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from devtools.paths import DATA_DIRECTORY
from facewarp._typing import ImageArray
from facewarp.io.images import encode_image, read_image, read_rgb
from facewarp.io.pts import read_pts

CHIN_INDEX = 129  # among the Face Research Lab's landmarks
_EYE_OUTLINES = [18, 19, 20, 21, 22, 30, 29, 28], [23, 24, 25, 26, 27, 33, 32, 31]


class Upload(NamedTuple):
    name: str
    data: bytes
    faults: tuple[str, ...]


class StudioPhoto:
    """One of London's neutral frontal photos, and ways to change it. Lengths are in eye distances, from the eyes."""

    def __init__(self, person: str) -> None:
        self.photo = read_rgb(DATA_DIRECTORY / "london" / f"{person}_03.jpg")
        self.points = read_pts(DATA_DIRECTORY / "london" / f"{person}_03.pts")
        self.eye_midpoint, self.eye_distance = self.points[:2].mean(), abs(self.points[1] - self.points[0])
        self.chin = (self.points[CHIN_INDEX] - self.eye_midpoint).imag / self.eye_distance
        self.crown = (
            find_crown_row(self.photo, self.eye_midpoint.real, self.eye_distance) - self.eye_midpoint.imag
        ) / self.eye_distance
        self.generator = np.random.default_rng(int(person))

    def get_pixel(self, x: float, y: float) -> tuple[int, int]:
        point = self.eye_midpoint + complex(x, y) * self.eye_distance
        return round(point.real), round(point.imag)

    def crop(self, left: float, top: float, right: float, bottom: float, photo: ImageArray | None = None) -> ImageArray:
        (x0, y0), (x1, y1) = self.get_pixel(left, top), self.get_pixel(right, bottom)
        return (self.photo if photo is None else photo)[max(y0, 0) : y1, max(x0, 0) : x1]

    def rotate(self, degrees: float) -> ImageArray:
        matrix = cv2.getRotationMatrix2D(self.get_pixel(0, 0), degrees, 1)
        return cv2.warpAffine(self.photo, matrix, self.photo.shape[1::-1], None, cv2.INTER_CUBIC, cv2.BORDER_REPLICATE)

    def apply_gains(self, *gains: float) -> ImageArray:
        return np.clip(self.photo * np.array(gains), 0, 255).astype(np.uint8)

    def draw_polygons(
        self, shapes: Sequence[np.ndarray], color: object, opacity: float = 1, blur: float = 1
    ) -> ImageArray:
        """The photo with polygons of complex pixel positions laid over it."""
        mask = np.zeros(self.photo.shape[:2], np.float32)
        for shape in shapes:
            cv2.fillPoly(mask, [np.rint(np.stack([shape.real, shape.imag], 1)).astype(np.int32)], opacity)
        mask = cv2.GaussianBlur(mask, (0, 0), blur)[..., None]
        return (self.photo * (1 - mask) + mask * np.asarray(color)).astype(np.uint8)

    def make_ellipse(self, x: float, y: float, radius_x: float, radius_y: float, arc_fraction: float = 1) -> np.ndarray:
        angles = np.linspace(0, 2 * np.pi * arc_fraction, 40)
        return self.eye_midpoint + self.eye_distance * (
            complex(x, y) + radius_x * np.cos(angles) - 1j * radius_y * np.sin(angles)
        )

    def multiply_background(self, gain: np.ndarray) -> ImageArray:
        """The background, found by flooding from the top corners, is multiplied by `gain`."""
        flooded = np.zeros(np.add(self.photo.shape[:2], 2), np.uint8)
        flooded[self.get_pixel(0, self.chin + 1.2)[1] :] = 2
        flooded[1:-1, 1:-1][np.ptp(self.photo, axis=2) > 14] = 2  # or the flood could leak into the skin
        for x in 0, self.photo.shape[1] - 1:
            cv2.floodFill(self.photo.copy(), flooded, (x, 0), 0, (3,) * 3, (3,) * 3, 4 | cv2.FLOODFILL_MASK_ONLY)
        mask = cv2.GaussianBlur(cv2.dilate(np.float32(flooded[1:-1, 1:-1] == 1), None), (0, 0), 1)[..., None]
        return (self.photo * (1 - mask + mask * gain)).astype(np.uint8)

    def close_eyes(self) -> ImageArray:
        eyes = [self.points[outline] for outline in _EYE_OUTLINES]
        skin = np.mean([self.photo[self.get_pixel(x, 0.2)[::-1]] for x in (-0.55, -0.45, 0.45, 0.55)], axis=0)
        photo = self.draw_polygons([eye + 0.3 * (eye - eye.mean()) for eye in eyes], 0.92 * skin, blur=1.5)
        for lashes in (eye[[4, 5, 6, 7, 0]] for eye in eyes):
            line = np.rint(np.stack([lashes.real, lashes.imag], 1)).astype(np.int32)
            cv2.polylines(photo, [line], False, (0.3 * skin).tolist(), 2, cv2.LINE_AA)
        return photo

    def add_glare(self) -> ImageArray:
        photo = self.draw_polygons([self.make_ellipse(x, -0.02, 0.2, 0.13) for x in (-0.55, 0.45)], 255, 0.95, 3)
        for x in -0.52, 0.52:
            axes = round(0.42 * self.eye_distance), round(0.3 * self.eye_distance)
            cv2.ellipse(photo, self.get_pixel(x, 0.03), axes, 0, 0, 360, (40, 35, 35), 3, cv2.LINE_AA)
        return photo

    def add_clutter(self) -> ImageArray:
        shelves = self.generator.uniform(0.25, 1, (*self.generator.integers(7, 20, 2), 1)) * self.generator.uniform(
            0.8, 1, 3
        )
        return self.multiply_background(cv2.resize(shelves, self.photo.shape[1::-1], interpolation=cv2.INTER_NEAREST))


def find_crown_row(photo: ImageArray, x: float, eye_distance: float) -> int:
    """The first row in which a plain background gives way to hair over a width of 0.3 eye distances."""
    strip = photo[:, max(0, round(x - eye_distance)) : round(x + eye_distance)].astype(float)
    differs = np.abs(strip - np.median(strip[:2], axis=(0, 1))).max(axis=2) > 40
    return int(np.argmax(differs.sum(axis=1) > 0.3 * eye_distance))


def resize_image(image: ImageArray, scale: float, interpolation: int | None = None) -> ImageArray:
    interpolation = interpolation if interpolation is not None else cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    return cv2.resize(image, None, fx=scale, fy=scale, interpolation=interpolation)


def compress_image(image: ImageArray, quality: int) -> ImageArray:
    return read_image(encode_image(image, "JPEG", quality=quality))


HARMLESS_CHANGES: dict[str, Callable[[StudioPhoto], ImageArray]] = {
    "phone size": lambda source: resize_image(source.photo, 2.4)[:, 200:-200],
    "sent by chat": lambda source: compress_image(resize_image(source.photo, 0.8), 60),
    "rolled": lambda source: source.rotate(source.generator.choice([-7, -4, 4, 7])),
    "sideways": lambda source: np.rot90(source.photo),
    "already cropped": lambda source: source.crop(
        -1.95, source.crown - 0.45, 1.95, source.chin + 0.85, source.rotate(1.5)
    ),
    "little headroom": lambda source: source.crop(-3, source.crown - 0.15, 3, 4),
    "warm": lambda source: source.apply_gains(1.03, 1, 0.94),
    "dim and cool": lambda source: source.apply_gains(0.76, 0.79, 0.83),
    "blue wall": lambda source: source.multiply_background(np.array([0.55, 0.75, 1])),
    "cream wall": lambda source: source.multiply_background(np.array([1, 0.94, 0.8])),
}
SYNTHETIC_FAULTS: list[tuple[str, Callable[[StudioPhoto], ImageArray]]] = [
    ("eyes closed", StudioPhoto.close_eyes),
    (
        "sunglasses",
        lambda source: source.draw_polygons(
            [source.make_ellipse(x, 0.04, 0.47, 0.34) for x in (-0.52, 0.52)], (22, 20, 24), 0.93
        ),
    ),
    ("face covered", lambda source: source.draw_polygons([source.make_ellipse(0, 1.15, 1.02, 0.8)], (150, 195, 225))),
    (
        "head covered",
        lambda source: source.draw_polygons(
            [source.make_ellipse(0, -0.6, 1.35, -0.5 - source.crown, 0.5)], source.generator.uniform(20, 160, 3)
        ),
    ),
    ("not in colour", lambda source: cv2.cvtColor(source.photo, cv2.COLOR_RGB2GRAY)),
    ("colour cast", lambda source: source.apply_gains(1.1, 0.92, 0.62)),
    (
        "colour cast",
        lambda source: source.apply_gains(*[(0.75, 0.92, 1.15), (0.85, 1.05, 0.8)][source.generator.integers(2)]),
    ),
    ("busy background", StudioPhoto.add_clutter),
    ("glare", StudioPhoto.add_glare),
    ("pixelated", lambda source: resize_image(resize_image(source.photo, 0.2), 5, cv2.INTER_NEAREST)),
    ("pixelated", lambda source: compress_image(source.photo, 7)),
    ("blurred", lambda source: cv2.GaussianBlur(source.photo, (0, 0), 3)),
    ("blurred", lambda source: cv2.blur(source.photo, (15, 1))),
    ("too dark", lambda source: source.apply_gains(0.3, 0.3, 0.3)),
    ("too small", lambda source: resize_image(source.photo, 0.3)),
    ("two faces", lambda source: np.hstack([source.photo, source.photo[:, ::-1]])),
    ("cut off", lambda source: source.crop(-3, source.crown + 0.3, 3, 4)),
    ("tight crop", lambda source: source.crop(-3, -4, 3, source.chin + 0.12)),
    ("tilted", lambda source: source.rotate(22)),
]


def generate_synthetic_uploads(people: Sequence[str], valid_count: int, faulty_count: int) -> Iterator[Upload]:
    """Yield each person's photo, harmless changes up to `valid_count` in all, and then the synthetic faults."""
    subjects = itertools.cycle(people)
    changes: list[tuple[str, Callable[[StudioPhoto], ImageArray]]] = [("plain", lambda subject: subject.photo)] * len(
        people
    )
    changes += itertools.islice(itertools.cycle(HARMLESS_CHANGES.items()), valid_count - len(people))
    changes += itertools.islice(itertools.cycle(SYNTHETIC_FAULTS), faulty_count)
    for index, (name, change) in enumerate(changes):
        person = next(subjects)
        data = encode_image(change(StudioPhoto(person)), "JPEG", quality=95)
        yield Upload(f"{index:03} {person} {name}.jpg", data, () if index < valid_count else (name,))


def read_labels(table: str) -> list[dict[str, str]]:
    return list(csv.DictReader(Path(__file__).with_name(table).read_text(encoding="utf-8").splitlines()))


def generate_uploads(people: Sequence[str]) -> Iterator[Upload]:
    yield from generate_synthetic_uploads(people, 111, 95)
    for row in read_labels("uploads.csv"):
        faults = tuple(filter(None, row["faults"].split(";")))
        yield Upload(row["file"].replace("/", " "), (DATA_DIRECTORY / row["file"]).read_bytes(), faults)
