"""The baseline: the YuNet detector and the MobileFaceNet embedder, configured as their authors recommend."""

import cv2
import numpy as np
from numpy.typing import NDArray

from devtools.paths import BASELINE_DIRECTORY
from facewarp._typing import FloatArray, ImageArray
from facewarp.imaging.geometry import SimilarityTransform
from facewarp.io.images import ImageLike, read_image
from facewarp.io.models import Network

EMBEDDER = BASELINE_DIRECTORY / "mobilefacenet.onnx"

_ARCFACE_LANDMARKS = np.array(
    [38.2946 + 51.6963j, 73.5318 + 51.5014j, 56.0252 + 71.7366j, 41.5493 + 92.3655j, 70.7299 + 92.2041j]
)


class YuNet:
    """YuNet at a score threshold of `min_score`."""

    def __init__(self, min_score: float = 0.6) -> None:
        self._model = cv2.FaceDetectorYN.create(str(BASELINE_DIRECTORY / "yunet.onnx"), "", (32, 32), min_score)

    def faces(self, bgr: ImageArray) -> FloatArray | None:
        self._model.setInputSize(bgr.shape[1::-1])
        return self._model.detect(bgr)[1]

    def found(self, image: ImageArray) -> tuple[ImageArray, FloatArray] | None:
        """Return the BGR image and its detections. After a miss, retry with padding, as it may be a tight crop."""
        bgr = to_bgr(image)
        for border in 0, max(image.shape[:2]) // 3:
            padded = cv2.copyMakeBorder(bgr, border, border, border, border, cv2.BORDER_CONSTANT) if border else bgr
            if (faces := self.faces(padded)) is not None:
                return padded, faces
        return None


def to_bgr(image: ImageArray) -> ImageArray:
    return cv2.cvtColor(image, cv2.COLOR_RGB2BGR if image.ndim == 3 else cv2.COLOR_GRAY2BGR)


class Baseline:
    def __init__(self) -> None:
        self._detector = YuNet()
        self._embedder = Network(EMBEDDER.read_bytes(), EMBEDDER.name)

    def __call__(self, photo: ImageLike) -> NDArray[np.float32]:
        """Return the unit embedding of the largest central face, or zeros if there is none."""
        if not (found := self._detector.found(read_image(photo))):
            return np.zeros(512, np.float32)
        padded, faces = found
        center_distances = np.linalg.norm(faces[:, :2] + faces[:, 2:4] / 2 - np.array(padded.shape[1::-1]) / 2, axis=1)
        return self.embed_face(padded, faces[np.argmax(faces[:, 2] - center_distances)])

    def embed_face(self, bgr: ImageArray, detection: FloatArray) -> NDArray[np.float32]:
        """Return the unit embedding of one of YuNet's detections."""
        points = detection[4:14].copy().view(np.complex64)
        centered = points - points.mean()
        step = np.vdot(centered, centered) / np.vdot(centered, _ARCFACE_LANDMARKS)
        matrix = SimilarityTransform(points.mean() - step * _ARCFACE_LANDMARKS.mean(), step).matrix
        face = cv2.warpAffine(bgr, matrix, (112, 112), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
        embedding = self._embedder(face.transpose(2, 0, 1)[None, ::-1] / np.float32(127.5) - 1)[0]
        return embedding / np.linalg.norm(embedding)
