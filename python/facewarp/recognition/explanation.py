"""The exact split of a pair's cosine over the regions of each face."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from .._typing import Float32Array, FloatArray, ImageArray
from .embedding import compute_visible_cells, l2_normalize
from .preprocessing import AlignedFace, Mask


@dataclass(frozen=True, eq=False)
class Explanation:
    """How much each region of two faces adds to the cosine of their embeddings.

    The embedding is a sum over a 7×7 grid on the aligned face, so the split is exact. A cell's features also depend on
    its surroundings.

    Attributes
    ----------
    similarity : float
        The cosine of the built-in network's embeddings, before the calibration.
    contributions : ndarray of shape (7, 7)
        The part of `similarity` that each cell of `image` gives. They sum to it.
    hidden : ndarray of shape (7, 7), dtype bool
        The probe's occluded cells, which contribute 0.
    image : ndarray of shape (112, 112, 3), dtype uint8
        The aligned probe. A cell covers 16×16 of its pixels.
    reference_contributions, reference_hidden, reference_image : ndarray or None
        The same for the first candidate's photo. None if only its template's bytes were kept.
    is_partial : bool
        Whether an external model also took part in the decision. The arrays cover only the built-in network.
    """

    similarity: float
    contributions: FloatArray = field(repr=False)
    hidden: Mask = field(repr=False)
    image: ImageArray = field(repr=False)
    reference_contributions: FloatArray | None = field(repr=False)
    reference_hidden: Mask | None = field(repr=False)
    reference_image: ImageArray | None = field(repr=False)
    is_partial: bool

    @classmethod
    def from_faces(cls, probe: AlignedFace, reference: AlignedFace | Float32Array, is_partial: bool) -> Self:
        """Explain the cosine of `probe` to a reference, or to a reference's embedding."""
        probe_cells = _normalize_cells(compute_visible_cells(probe))
        reference_arrays: tuple[FloatArray | None, Mask | None, ImageArray | None] = None, None, None
        if isinstance(reference, AlignedFace):
            cells = _normalize_cells(compute_visible_cells(reference, is_reference=True))
            reference_arrays = cells @ probe_cells.sum((0, 1)), reference.hidden_cells, reference.aligned_crop
            contributions = probe_cells @ cells.sum((0, 1))
        else:
            contributions = probe_cells @ l2_normalize(reference)
        similarity = float(contributions.sum())
        return cls(similarity, contributions, probe.hidden_cells, probe.aligned_crop, *reference_arrays, is_partial)


def _normalize_cells(cells: Float32Array) -> FloatArray:
    """Scale cells so that their sum has unit length."""
    values = cells.astype(np.float64)
    return values / max(np.linalg.norm(values.sum((0, 1))), np.finfo(np.float32).tiny)
