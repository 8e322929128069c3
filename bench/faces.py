"""The templates of the benchmarks' images, extracted once and cached in a file."""

import argparse
import dataclasses
import functools
import hashlib
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import msgspec
import numpy as np

import facewarp as fw
from facewarp import parallel
from facewarp._typing import Float32Array, ImageArray
from facewarp.gallery.detection import FaceSelector
from facewarp.io.images import read_rgb
from facewarp.localization.face import unrotate_landmarks
from facewarp.recognition.external import load_embedder
from facewarp.recognition.preprocessing import ALIGNED_SIDE, GRID_SIDE, PROFILE_FAILURE, AlignedFace
from facewarp.recognition.template import Template, get_model_version
from training import covers

from .baseline import Baseline

OCCLUDERS = {
    "sunglasses": covers.draw_sunglasses,
    "mask": covers.draw_mask,
    "scarf": covers.draw_scarf,
    "glasses": covers.draw_glasses,
}

_BLUR_SIGMA = 0.04  # in eye distances
_UNRELATED_MODELS = "calibration.npz", "matte.onnx", "panel.jpg", "README.md"
_COMMIT_BATCH_SIZE = 200
# The accept rule only passes a probe's detection through.
_PLACEHOLDER_FACE = fw.Face.from_eyes((0, 0), (60, 0))


class ImageSpec(NamedTuple):
    """An image file, and a synthetic degradation to apply: an occluder's name, "blur" or nothing."""

    path: Path
    degradation: str = ""


def add_cache_options(parser: argparse.ArgumentParser, default_embedder: str | None = None) -> None:
    """Add the arguments of `FaceCache`."""
    parser.add_argument("--embedder", metavar="NAME", default=default_embedder, help="an external embedding model")
    parser.add_argument(
        "--cache",
        metavar="FILE",
        default="build/faces.sqlite",
        type=Path,
        help="keeps about 45 kB for each image. A changed model invalidates it; after a change to the code, delete it",
    )


def is_comparable(template: Template | None) -> bool:
    """Return whether the accept rule can accept this face."""
    return template is not None and template.quality_failure in (None, PROFILE_FAILURE)


class FaceCache:
    """Extracts each image's main face once. A reference comes from the image itself, and not from its token."""

    def __init__(self, path: Path, embedder: str | None = None) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._connection = sqlite3.connect(path, timeout=60)
        self._connection.execute("CREATE TABLE IF NOT EXISTS cache (key TEXT PRIMARY KEY, value BLOB)")
        self._embedder = load_embedder(embedder)
        self._templates: dict[ImageSpec, Template | None] = {}
        models = sorted(Path(fw.__file__).with_name("models").iterdir())
        contents = [model.read_bytes() for model in models if model.name not in _UNRELATED_MODELS]
        self._version = hashlib.sha256(b"".join(contents) + get_model_version().encode()).hexdigest()[:16]

    def extract(self, specs: Sequence[ImageSpec]) -> list[Template | None]:
        """Return each image's template, with its `reference`, or None where detection fails."""
        missing = [spec for spec in dict.fromkeys(specs) if spec not in self._templates]
        for start in range(0, len(missing), _COMMIT_BATCH_SIZE):
            self._load_templates(missing[start : start + _COMMIT_BATCH_SIZE])
        return [self._templates[spec] for spec in specs]

    def load_aligned_faces(self, specs: Sequence[ImageSpec]) -> list[AlignedFace | None]:
        """Return each image's aligned face, or None where detection fails."""
        values = self._compute_cached(f"aligned {self._version}", specs, _align_image, lambda missing: missing)
        return [_decode_face(value) if value else None for value in values]

    def embed_by_baseline(self, specs: Sequence[ImageSpec]) -> Float32Array:
        """Return the baseline's embeddings, of shape (N, 512). Its detector is not thread-safe."""

        def embed_images(missing: list[ImageSpec]) -> list[Float32Array]:
            return [self._baseline(load_image(spec)) for spec in missing]

        values = self._compute_cached("baseline", specs, np.ndarray.tobytes, embed_images)
        return np.array([np.frombuffer(value, np.float32) for value in values])

    @functools.cached_property
    def _baseline(self) -> Baseline:
        return Baseline()

    def _load_templates(self, specs: list[ImageSpec]) -> None:
        values = self._compute_cached(f"template {self._version}", specs, _extract_template, self.load_aligned_faces)
        templates = {spec: Template.from_bytes(value) for spec, value in zip(specs, values, strict=True) if value}
        if embedder := self._embedder:
            embeddings = self._compute_cached(
                f"external {self._version} {embedder.version}",
                list(templates),
                lambda face: embedder(face.aligned_crop).tobytes() if face else b"",
                self.load_aligned_faces,
            )
            for (spec, template), embedding in zip(templates.items(), embeddings, strict=True):
                external = embedder.calibrate_embedding(np.frombuffer(embedding, np.float32))
                reference = dataclasses.replace(template.reference or template, external=external)
                templates[spec] = dataclasses.replace(template, external=external, reference=reference)
        self._templates |= {spec: templates.get(spec) for spec in specs}

    def _compute_cached[Input](
        self,
        kind: str,
        specs: Sequence[ImageSpec],
        compute: Callable[[Input], bytes],
        load_inputs: Callable[[list[ImageSpec]], Sequence[Input]],
    ) -> list[bytes]:
        keys = {spec: f"{kind} {spec.path.parent.name}/{spec.path.name} {spec.degradation}" for spec in specs}
        query = "SELECT value FROM cache WHERE key = ?"
        values = {spec: row[0] for spec, key in keys.items() for row in self._connection.execute(query, [key])}
        if missing := [spec for spec in keys if spec not in values]:
            results = parallel.raise_first_error(parallel.map_items(compute, load_inputs(missing)))
            values |= dict(zip(missing, results, strict=True))
            with self._connection:
                rows = [(keys[spec], values[spec]) for spec in missing]
                self._connection.executemany("REPLACE INTO cache VALUES (?, ?)", rows)
        return [values[spec] for spec in specs]


def load_image(spec: ImageSpec) -> ImageArray:
    """Read and degrade an image. The seed is fixed, so every face gets an identical occluder."""
    image = read_rgb(spec.path)
    if not spec.degradation:
        return image
    image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA) if len(image) > 500 else image
    face = fw.locate(image)
    if spec.degradation == "blur":
        return cv2.GaussianBlur(image, (0, 0), _BLUR_SIGMA * face.size)
    canvas = covers.Canvas(np.random.default_rng(5), image, *unrotate_landmarks(face, image.shape))
    OCCLUDERS[spec.degradation](canvas)
    return canvas.pixels.clip(0, 255).astype(np.uint8)


def _align_image(spec: ImageSpec) -> bytes:
    try:
        return _encode_face(AlignedFace.from_face(*FaceSelector().load_main_face(load_image(spec), None, None)))
    except fw.NoFaceError:
        return b""


def _encode_face(face: AlignedFace) -> bytes:
    crop, hidden_cells, *measurements = vars(face).values()
    return msgspec.msgpack.encode([crop.tobytes(), hidden_cells.tobytes(), *map(float, measurements)])


def _decode_face(value: bytes) -> AlignedFace:
    crop, hidden_cells, *measurements = msgspec.msgpack.decode(value)
    return AlignedFace(
        np.frombuffer(crop, np.uint8).reshape(ALIGNED_SIDE, ALIGNED_SIDE, 3),
        np.frombuffer(hidden_cells, bool).reshape(GRID_SIDE, GRID_SIDE),
        *measurements,
    )


def _extract_template(face: AlignedFace | None) -> bytes:
    if face is None:
        return b""
    probe, reference = Template.from_aligned_face(face), Template.from_aligned_face(face, is_reference=True)
    return dataclasses.replace(probe, reference=reference, face=_PLACEHOLDER_FACE).to_bytes()
