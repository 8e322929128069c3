"""The recognizer: template extraction, and an exhaustive search whose candidates have calibrated scores."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import parallel
from .._typing import Float32Array, FloatArray
from .calibration import RUNNER_UP_RANKS, Calibration, load_calibration
from .config import AMBIGUITY_MARGIN, MAX_SCORE
from .external import Embedder
from .features import References, RowIndices
from .preprocessing import AlignedFace
from .template import Template, get_model_version

_SIMILARITY_BATCH_SIZE = 2**21


@dataclass(frozen=True)
class Ranking:
    """A candidate list, best first, with one entry per person.

    Attributes
    ----------
    rows : ndarray of shape (n_candidates,)
        The reference row of each person's most similar photo.
    similarities : ndarray of shape (n_candidates,)
    uncapped_scores : ndarray of shape (n_candidates,)
        For ordering. They may exceed `MAX_SCORE`.
    """

    rows: RowIndices
    similarities: FloatArray
    uncapped_scores: FloatArray

    @property
    def scores(self) -> FloatArray:
        """The values of `Match.score`."""
        return np.minimum(self.uncapped_scores, MAX_SCORE)

    @property
    def is_ambiguous(self) -> bool:
        """Whether rank 2 is within `AMBIGUITY_MARGIN` of rank 1."""
        first, *others = self.similarities[:2].tolist()
        return bool(others) and others[0] > (1 - AMBIGUITY_MARGIN) * first


@dataclass(frozen=True)
class Recognizer:
    """Extracts templates and ranks references, optionally fused with an external embedding model."""

    embedder: Embedder | None = None
    calibration: Calibration = field(default_factory=load_calibration)

    @property
    def version(self) -> str:
        """A digest of everything that a gallery's stored features depend on."""
        return f"{get_model_version()}-{self.calibration.digest}"

    def choose_process_count(self, photos: Iterable[Any]) -> int:
        """Return the number of worker processes for a batch, or 0 for threads.

        The bundled networks are fast enough for threads to contend for the GIL. An external model is slow and large.
        """
        if self.embedder is None and isinstance(photos, list | tuple):
            return parallel.choose_process_count(photos)
        return 0

    def create_template(self, face: AlignedFace, is_reference: bool = False) -> Template:
        """Extract a template. A reference's built-in embedding is averaged with that of its mirror image."""
        template = Template.from_aligned_face(face, is_reference)
        if self.embedder is None:
            return template
        return dataclasses.replace(
            template, external=self.embedder.calibrate_embedding(self.embedder(face.aligned_crop))
        )

    def compute_similarities(self, probes: References, references: References, threads: int = 1) -> Float32Array:
        """Return the similarities, of shape (n_probes, n_references)."""
        return probes.compute_similarities(references, threads)

    def iter_pairwise_similarities(self, faces: References) -> Iterator[Float32Array]:
        """Yield the rows of the similarity matrix of `faces` with themselves, in bounded memory."""
        batch_size = 1 + _SIMILARITY_BATCH_SIZE // len(faces.people)
        for start in range(0, len(faces.people), batch_size):
            yield from self.compute_similarities(faces.select_rows(slice(start, start + batch_size)), faces)

    def score_pairs(self, similarities: Float32Array, gallery_size: int = 1) -> FloatArray:
        """Map similarities of any shape to scores in a gallery of `gallery_size` people, without runners-up."""
        runner_up_mean = self.calibration.compute_runner_up_mean(np.zeros(0), gallery_size)
        threshold = self.calibration.compute_threshold(gallery_size, runner_up_mean)
        return np.minimum(self.calibration.compute_scores(similarities, threshold), MAX_SCORE)

    def rank_people(
        self,
        similarities: Float32Array,
        people: RowIndices,
        count: int = 1,
        include_person: int | None = None,
        gallery_size: int | None = None,
    ) -> Ranking:
        """Rank people by their most similar photo, whose false positive rate is multiplied by their photo count.

        Parameters
        ----------
        similarities : ndarray of shape (n_references,)
            One probe's similarity to each reference.
        people : ndarray of shape (n_references,)
            Person labels, as in `References`.
        count : int
            The minimum length of the ranking, if there are that many people.
        include_person : int, optional
            The label of a person to include whatever their rank.
        gallery_size : int, optional
            The number of enrolled people, if `people` are only the nearest ones.

        Returns
        -------
        Ranking
        """
        photo_counts = np.bincount(people)
        person_count = int(np.count_nonzero(photo_counts))
        count = max(count, RUNNER_UP_RANKS.stop)
        calibration = self.calibration
        if person_count < len(people):
            penalties = float(calibration.similarity_per_decade) * np.log10(
                np.maximum(photo_counts, 1), dtype=np.float32
            )
            similarities = similarities - penalties[people]
        rows = _select_top_rows(similarities, people, min(count, person_count))
        rows = np.sort(rows) if include_person is None else np.union1d(rows, np.flatnonzero(people == include_person))
        rows = rows[np.argsort(-similarities[rows], kind="stable")]
        rows = rows[np.sort(np.unique(people[rows], return_index=True)[1])]
        rows = rows[(np.arange(len(rows)) < count) | (people[rows] == include_person)]
        ranked = similarities[rows].astype(np.float64)
        gallery_size = gallery_size or person_count
        threshold = calibration.compute_threshold(
            gallery_size, calibration.compute_runner_up_mean(ranked, gallery_size)
        )
        return Ranking(rows, ranked, calibration.compute_scores(ranked, threshold))

    def compare_frames(self, frames: Sequence[Template], references: References, threads: int = 1) -> Float32Array:
        """Return the mean similarity of one person's `frames` to each reference, of shape (n_references,).

        The mean's non-mated tail is no heavier than one frame's, so one threshold serves a photo and a track.
        """
        similarities = References.from_templates(frames, None, self.calibration).compute_similarities(
            references, threads
        )
        return similarities.mean(0) if len(frames) > 1 else similarities[0]


def _select_top_rows(similarities: Float32Array, people: RowIndices, person_count: int) -> RowIndices:
    """Return the rows with the highest similarities, unordered, and enough of them to cover `person_count` people."""
    row_count = 2 * person_count
    while row_count < len(people):
        rows = np.argpartition(similarities, -row_count)[-row_count:]
        if len(set(people[rows].tolist())) >= person_count:
            return rows
        row_count *= 8
    return np.arange(len(people))
