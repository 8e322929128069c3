"""Which of a photo's faces the gallery's operations use."""

from dataclasses import dataclass

from .._typing import ImageArray
from .._validation import validate_choice
from ..io.images import ImageLike, read_image
from ..localization import SECOND_FACE_SIZE_RATIO, Face, Pipeline, locate_all
from ..localization.api import raise_no_face, resolve_face
from ..localization.detector import DetectorConfig
from ..localization.face import Eyes, validate_face


@dataclass(frozen=True, kw_only=True)
class FaceSelector:
    """Detection with one set of options. The attributes are the parameters of `locate_all`."""

    min_face_size: float | None = None
    min_confidence: float | None = None
    pipeline: Pipeline = "default"

    def __post_init__(self) -> None:
        # Validated here, so that a batch does not report an invalid option as an error of each photo.
        DetectorConfig(min_face_size=self.min_face_size, min_confidence=self.min_confidence)
        validate_choice("pipeline", self.pipeline, ("default", "paper"))

    def load_main_face(self, photo: ImageLike, eyes: Eyes | None, face: Face | None) -> tuple[ImageArray, Face]:
        """Return the image with the face that `eyes` or `face` gives, or else the first of `load_subject_faces`."""
        image, faces = self._load_faces(photo, resolve_face(eyes, face), min_relative_size=1)
        # The paper's pipeline has too many large false positives for size to overrule its vote.
        return image, faces[0] if self.pipeline == "paper" else _drop_small_faces(faces)[0]

    def load_all_faces(self, photo: ImageLike) -> tuple[ImageArray, list[Face]]:
        """Return the image with every face, the main one first. There may be none."""
        image = read_image(photo)
        return image, locate_all(image, **vars(self))

    def load_subject_faces(
        self, photo: ImageLike, face: Face | None, *, all_faces: bool = False, label: str = ""
    ) -> tuple[ImageArray, list[Face]]:
        """Return the image with `face`, or else with the faces that may be its subject, the main one first.

        If there is no face, a `NoFaceError` names the photo by its path or by `label`.
        """
        image, faces = self._load_faces(photo, face, 0 if all_faces else SECOND_FACE_SIZE_RATIO, label)
        return image, faces if all_faces else _drop_small_faces(faces)

    def _load_faces(
        self, photo: ImageLike, face: Face | None, min_relative_size: float, label: str = ""
    ) -> tuple[ImageArray, list[Face]]:
        image = read_image(photo)
        if face is not None:
            return image, [validate_face(face)]
        return image, locate_all(image, min_relative_size=min_relative_size, **vars(self)) or raise_no_face(
            photo, label
        )


def _drop_small_faces(faces: list[Face]) -> list[Face]:
    """Drop the faces that are much smaller than the largest: bystanders, posters and the portraits on ID cards.

    The detector may rank such a face first, if the person who holds the card is occluded or turned.
    """
    if len(faces) == 1:
        return faces
    min_size = SECOND_FACE_SIZE_RATIO * max(face.size for face in faces)
    return [face for face in faces if face.size >= min_size]
