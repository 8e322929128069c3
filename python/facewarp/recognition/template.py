"""The biometric template: what the recognizer stores and compares of one face."""

import hashlib
import math
import reprlib
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import msgspec
import numpy as np

from .._typing import Float32Array
from ..errors import InputError, InputTypeError
from ..imaging.geometry import Point, to_complex
from ..io.models import load_bundled_network
from ..localization import Face
from .calibration import QualityFeatures, load_calibration
from .embedding import EMBEDDING_SIZE, compute_visible_cells, l2_normalize, load_recognizer_network
from .preprocessing import AlignedFace
from .scoring import dequantize_embeddings, load_bundled_cohort, quantize_embeddings

_MAGIC = b"FWT1"
_CHECKSUM_SIZE = 4
_EXTRACTION_VERSION = 4  # increment when a code change alters templates
_NORM_TOLERANCE = 0.05


class ExternalEmbedding(NamedTuple):
    """An external model's part of a template."""

    embedding: Float32Array
    """Of unit length."""
    cohort_excess: float
    """The fraction by which the face's cohort mean exceeds the calibration set's median, or 0."""
    weights: tuple[float, float]
    """For the built-in similarity and the external cosine. The sum has the built-in one's non-mated tail."""
    version: str
    """As `Embedder.version`."""


@dataclass(frozen=True, eq=False)
class Template:
    """The features of one face, from `extract_template`. Its bytes hold no image, but are still biometric data.

    Attributes
    ----------
    embedding : ndarray of shape (384,), dtype float32
        Of unit length, from the face's unoccluded regions. Index it by cosine to select candidates for
        `match_templates`.
    """

    embedding: Float32Array = field(repr=False)
    quality: QualityFeatures = field(repr=False)
    quality_failure: str | None = None
    external: ExternalEmbedding | None = field(default=None, repr=False)
    reference: Template | None = field(default=None, repr=False)
    """The same face as a gallery would enroll it."""
    face: Face | None = field(default=None, repr=False)
    """The detection. Only its geometry is serialized."""
    aligned_face: AlignedFace | None = field(default=None, repr=False)
    """For explanations. It is never serialized."""

    @classmethod
    def from_aligned_face(cls, face: AlignedFace, is_reference: bool = False) -> Self:
        """Extract a template with the built-in network. A reference is averaged with its mirror image."""
        embedding = compute_visible_cells(face, is_reference).sum((0, 1))
        quantized = quantize_embeddings(l2_normalize(embedding))
        quality = QualityFeatures(
            embedding_norm=float(np.linalg.norm(embedding)),
            cohort_mean=load_bundled_cohort().compute_mean(quantized),
            visible_fraction=face.visible_fraction,
            sharpness=face.sharpness,
            highlights=face.highlights,
            glasses=face.glasses,
            sunglasses=face.sunglasses,
            face_covered=face.face_covered,
            squared_yaw=face.yaw**2,
            aspect_ratio=face.aspect_ratio,
        )
        return cls(dequantize_embeddings(quantized), quality, face.find_quality_failure())

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> Template:
        """Parse the output of `to_bytes`.

        Parameters
        ----------
        data : bytes-like

        Returns
        -------
        template : Template

        Raises
        ------
        InputError
            If `data` is not a template, is damaged, or was extracted by other models than this release's.
        """
        if not isinstance(data, bytes | bytearray | memoryview):
            raise InputTypeError(f"data must be the bytes of a template, got {type(data).__name__}")
        content = bytes(data)
        if not content.startswith(_MAGIC):
            raise InputError(f"data must be a template, which starts with {_MAGIC!r}, got {reprlib.repr(content)}")
        body = content[:-_CHECKSUM_SIZE]
        if content != _append_checksum(body):
            raise InputError(f"data is a damaged or truncated template: the checksum of its {len(content)} bytes fails")
        try:
            version, encoded_record = msgspec.msgpack.decode(body[len(_MAGIC) :], type=tuple[str, msgspec.Raw])
            if version == get_model_version():
                return _decode_record(msgspec.msgpack.decode(encoded_record, type=_Record))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"data is a damaged template ({error})") from error
        raise InputError(
            f"data is a template from other models (version {reprlib.repr(version)}, but this release of facewarp has "
            f"{get_model_version()!r}), so its scores would be meaningless: extract it again from the photo"
        )

    def to_bytes(self) -> bytes:
        """Serialize the template, with a checksum and the version of the models that extracted it.

        Returns
        -------
        data : bytes
            About 2 kB, and 4 bytes for each dimension of an external model.
        """
        body = msgspec.msgpack.encode((get_model_version(), _encode_record(self)), enc_hook=np.generic.item)
        return _append_checksum(_MAGIC + body)

    @property
    def quality_score(self) -> float:
        """The face's utility as a reference, from 0 to 1. It is for choosing among one person's faces."""
        degradations = load_calibration().compute_degradations(np.array([self.quality]))[0, :-1]
        return math.tanh(self.quality.embedding_norm) * float(1 - degradations.mean())


def get_model_version() -> str:
    """Return a digest of everything that a template depends on. The calibration is applied later, and is no part."""
    digests = load_recognizer_network().digest, load_bundled_network("closeup").digest
    digest = hashlib.sha256(repr(digests).encode() + load_bundled_cohort().embeddings[::1024].tobytes())
    return f"{_EXTRACTION_VERSION}-{digest.hexdigest()[:16]}"


class _FaceRecord(msgspec.Struct, array_like=True):
    """The serialized geometry of a `Face`, in this order."""

    eyes_and_mouth: tuple[Point, Point, Point]
    box: tuple[int, int, int, int]
    confidence: float
    rotation: int
    yaw: float
    bbox: tuple[int, int, int, int]
    landmarks: list[tuple[float, float]]

    @classmethod
    def from_face(cls, face: Face) -> Self:
        points = face.left_eye, face.right_eye, face.mouth
        return cls(points, face.box, face.confidence, face.rotation, face.yaw, face.bbox, face.landmarks.tolist())

    def to_face(self) -> Face:
        geometry = self.bbox, to_complex(np.array(self.landmarks)).tolist()
        return Face(
            *self.eyes_and_mouth,
            self.box,
            self.confidence,
            rotation=self.rotation,
            yaw=self.yaw,
            viewed_geometry=geometry,
        )


class _Record(msgspec.Struct, array_like=True):
    """The serialized template, in this order. Embeddings are little-endian int16."""

    embedding: bytes
    quality: list[float]
    quality_failure: str | None
    external: tuple[bytes, float, tuple[float, float], str] | None
    reference: _Record | None
    face: _FaceRecord | None


def _encode_record(template: Template) -> _Record:
    external = template.external
    return _Record(
        embedding=_encode_embedding(template.embedding),
        quality=list(template.quality),
        quality_failure=template.quality_failure,
        external=(_encode_embedding(external.embedding), *external[1:]) if external else None,
        reference=_encode_record(template.reference) if template.reference else None,
        face=_FaceRecord.from_face(template.face) if template.face else None,
    )


def _decode_record(record: _Record) -> Template:
    embedding = _decode_embedding(record.embedding)
    if len(embedding) != EMBEDDING_SIZE or not np.isfinite(record.quality).all():
        raise ValueError(f"expected {EMBEDDING_SIZE} dimensions and finite measurements, got {len(embedding)}")
    external = record.external
    return Template(
        embedding=embedding,
        quality=QualityFeatures(*record.quality),
        quality_failure=record.quality_failure,
        external=ExternalEmbedding(_decode_embedding(external[0]), *external[1:]) if external else None,
        reference=_decode_record(record.reference) if record.reference else None,
        face=record.face.to_face() if record.face else None,
    )


def _encode_embedding(embedding: Float32Array) -> bytes:
    return quantize_embeddings(embedding).astype("<i2").tobytes()


def _decode_embedding(data: bytes) -> Float32Array:
    embedding = dequantize_embeddings(np.frombuffer(data, "<i2"))
    if (norm := np.linalg.norm(embedding)) > 1 + _NORM_TOLERANCE:
        raise ValueError(f"expected an embedding of unit length, got {norm:.3g}")
    return embedding


def _append_checksum(body: bytes) -> bytes:
    return body + zlib.crc32(body).to_bytes(_CHECKSUM_SIZE, "little")
