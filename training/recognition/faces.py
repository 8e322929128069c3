"""The real training faces, aligned as the recognizer aligns a photo."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from facewarp import parallel
from facewarp._typing import FloatArray, ImageArray
from facewarp.errors import FacewarpError
from facewarp.imaging.geometry import ComplexPoints, SimilarityTransform
from facewarp.imaging.resample import warp_similarity
from facewarp.io.images import read_rgb
from facewarp.localization import locate
from facewarp.localization.face import unrotate_landmarks
from facewarp.recognition.preprocessing import ALIGNED_SIDE, estimate_alignment

from ..command import load_or_compute

MARGIN = 8
TILE_SIDE = ALIGNED_SIDE + 2 * MARGIN


class Faces(NamedTuple):
    """Sorted by yaw, so that neighboring rows have similar poses."""

    tiles: ImageArray
    """Aligned crops with a margin for geometric jitter."""
    landmarks: ComplexPoints
    """The eyes and the mouth in each aligned crop."""
    yaws: FloatArray
    people: NDArray[np.str_]
    """London's number for the person, and empty in the sets that have one photo of each."""

    @property
    def crops(self) -> ImageArray:
        return self.tiles[:, MARGIN:-MARGIN, MARGIN:-MARGIN]


def load_aligned_faces(work_directory: Path, photos: Sequence[Path]) -> Faces:
    """Align the photos in which a face is detected, or load the cached result."""

    def align_photos() -> dict[str, Any]:
        aligned = [face for face in parallel.map_items(_align_photo, photos) if not isinstance(face, FacewarpError)]
        columns = zip(*sorted(aligned, key=lambda face: face[2]), strict=True)
        return dict(zip(Faces._fields, map(np.array, columns), strict=True))

    return Faces(**load_or_compute(work_directory, "recognizer-aligned-faces", align_photos))


def _align_photo(photo: Path) -> tuple[ImageArray, ComplexPoints, float, str]:
    image = read_rgb(photo)
    face = locate(image)
    landmarks = unrotate_landmarks(face, image.shape)
    transform = estimate_alignment(landmarks) @ SimilarityTransform(-complex(MARGIN, MARGIN), 1)
    tile = warp_similarity(image, transform, (TILE_SIDE, TILE_SIDE))
    person = photo.name.partition("_")[0] if photo.parent.name == "london" else ""
    return tile, transform.inverse.apply_complex(np.array(landmarks)) - complex(MARGIN, MARGIN), face.yaw, person
