"""Which of a cluster's faces to enroll."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..clustering.linkage import compute_typicality
from ..clustering.state import FaceRecord
from ..recognition.template import Template

_OUTLIER_FRACTION = 0.25
_DUPLICATE_COSINE = 0.95  # a resized copy, or the next frame of a burst


def iter_diverse_faces(faces: Sequence[FaceRecord], templates: Sequence[Template]) -> Iterator[FaceRecord]:
    """Yield the best face, and then each time the candidate that is least like those already yielded.

    That order would favor wrong and poor faces. So each subcluster's least typical faces are excluded, and of the rest
    the worse half by quality is used only when the better half is exhausted.
    """
    indices_by_subcluster = defaultdict(list)
    for index, face in enumerate(faces):
        indices_by_subcluster[face.subcluster_id].append(index)

    def sort_by_quality(indices: Iterable[int]) -> list[int]:
        return sorted(indices, key=lambda index: -templates[index].quality_score)

    better_half, worse_half = [], []
    for indices in indices_by_subcluster.values():
        order = np.argsort(compute_typicality([templates[index] for index in indices]), kind="stable")
        typical = sort_by_quality(indices[position] for position in order[int(_OUTLIER_FRACTION * len(indices)) :])
        better_half += typical[: (len(typical) + 1) // 2]
        worse_half += typical[(len(typical) + 1) // 2 :]
    candidates = sort_by_quality(better_half) + worse_half
    embeddings = np.array([templates[index].embedding for index in candidates])
    max_cosines = np.full(len(candidates), -1.0)
    for count in len(better_half), len(candidates):
        while count and max_cosines[:count].min() < _DUPLICATE_COSINE:
            position = int(max_cosines[:count].argmin())
            yield faces[candidates[position]]
            max_cosines = np.maximum(max_cosines, embeddings @ embeddings[position])
