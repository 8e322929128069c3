"""The token image and landmarks that a gallery stores for each face."""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np

from .._typing import ImageArray
from ..imaging.geometry import to_xy
from ..io.images import encode_image, read_image
from ..localization import Face, align, token_layout
from ..localization.face import validate_eyes
from ..recognition.preprocessing import AlignedFace
from .schema import Landmarks

_JPEG_OPTIONS = {"quality": 95, "subsampling": 0}
_MAX_DIGEST_ROWS = 1024


@dataclass(frozen=True)
class Token:
    """A stored face, from which every cached value can be recomputed.

    Attributes
    ----------
    jpeg : bytes
        The 240×320 token image.
    landmarks : Landmarks
    digest : bytes
        SHA-256 of the source photo's pixels, which identifies the photo in any lossless format.
    """

    jpeg: bytes
    landmarks: Landmarks
    digest: bytes

    @classmethod
    def from_face(cls, image: ImageArray, face: Face) -> Self:
        """Align `face`, a detection in `image`, to the token's geometry."""
        size_wh, eye_positions = token_layout()
        source_left, source_right = complex(*face.left_eye), complex(*face.right_eye)
        source_eyes = to_xy(source_left), to_xy(source_right)
        if face.eye_distance <= face.size / 2:  # A profile's eyes are too close together to define the scale.
            midpoint = (source_left + source_right) / 2
            source_left, source_right = midpoint - face.transform.axis / 2, midpoint + face.transform.axis / 2
        target_left, target_right = validate_eyes(eye_positions)
        left_eye, right_eye, mouth = (
            to_xy(
                target_left
                + (complex(*point) - source_left) * (target_right - target_left) / (source_right - source_left)
            )
            for point in (face.left_eye, face.right_eye, face.mouth)
        )
        token_image = align(image, face, size_wh, (left_eye, right_eye), fill=None).pixels
        sampled_rows = np.ascontiguousarray(image[:: 1 + len(image) // _MAX_DIGEST_ROWS])
        return cls(
            jpeg=encode_image(token_image, "JPEG", **_JPEG_OPTIONS),
            landmarks=Landmarks(left_eye, right_eye, mouth, *source_eyes),
            digest=hashlib.sha256(repr(image.shape).encode() + sampled_rows.tobytes()).digest(),
        )

    def decode(self) -> tuple[ImageArray, Face]:
        """Return the token image, and the face in its coordinates."""
        image = read_image(self.jpeg)
        height, width = image.shape[:2]
        landmarks = self.landmarks
        return image, Face(landmarks.left_eye, landmarks.right_eye, landmarks.mouth, (0, 0, width, height))

    def align(self) -> AlignedFace:
        """Return the recognizer's input for this token."""
        return AlignedFace.from_face(*self.decode())
