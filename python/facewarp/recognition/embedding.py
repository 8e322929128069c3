"""The bundled embedding network. Its embedding is a sum of one vector for each cell of a grid over the face."""

import numpy as np

from .._typing import Float32Array, ImageArray
from ..io.images import ImageLike
from ..io.models import Network, load_bundled_network
from ..localization import Face
from ..localization.api import load_image_and_face
from ..localization.face import Eyes, validate_eyes_in_bounds
from .preprocessing import AlignedFace, align_face, make_network_input

EMBEDDING_SIZE = 384  # the teacher's 512 dimensions are slightly more accurate, but a million would exceed 1 GB


def embed(photo: ImageLike, eyes: Eyes | None = None, face: Face | None = None) -> Float32Array:
    """Compute the L2-normalized embedding of one face.

    No fixed threshold on the cosine is safe for every image condition. `Gallery` and `match_templates` leave
    occluded regions out, and calibrate it.

    Parameters
    ----------
    photo : path, file object, bytes, PIL image or ndarray of shape (H, W) or (H, W, 3)
        Input image. Color arrays are RGB.
    eyes : array-like of shape (2, 2), optional
        Eye centers as (x, y) in pixels, image-left eye first.
    face : Face, optional
        A detection in `photo`. If `eyes` and `face` are None, the highest-ranked detection is used.

    Returns
    -------
    ndarray of shape (384,), dtype float32
        Compare embeddings by dot product, and only within one facewarp release.

    Raises
    ------
    NoFaceError
        If detection finds no face.
    InputError
        If both `eyes` and `face` are given, or an eye lies outside the image.
    """
    image, face = load_image_and_face(photo, eyes, face)
    validate_eyes_in_bounds(face, image.shape)
    return l2_normalize(compute_cells(align_face(image, face)).sum((0, 1)))


def load_recognizer_network() -> Network:
    """Return the cached embedding network."""
    return load_bundled_network("recognizer")


def compute_cells(aligned_crop: ImageArray) -> Float32Array:
    """Run the embedding network on one crop of shape (112, 112, 3).

    Returns
    -------
    ndarray of shape (7, 7, 384), dtype float32
        Each cell's deviation from the mean face. Their sum estimates the teacher's embedding of a clean image, and
        its norm falls with image quality.
    """
    return load_recognizer_network().run(make_network_input(aligned_crop[None]))[1][0]


def compute_visible_cells(face: AlignedFace, is_reference: bool = False) -> Float32Array:
    """Return `compute_cells` with zeros for the hidden cells. A reference is averaged with its mirror image."""
    cells = compute_cells(face.aligned_crop)
    if is_reference:
        cells = (cells + compute_cells(face.aligned_crop[:, ::-1])[:, ::-1]) / 2
    return cells * ~face.hidden_cells[..., None]


def l2_normalize(vectors: Float32Array) -> Float32Array:
    """Scale vectors to unit length along the last axis. A zero vector stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), np.float32(1e-30))
