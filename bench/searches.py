"""Many open-set searches as arrays, so that a calibration or a scoring rule can be evaluated on all of them at once."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from facewarp._typing import Float32Array, FloatArray
from facewarp.recognition.calibration import RUNNER_UP_RANKS, Calibration
from facewarp.recognition.features import References, RowIndices
from facewarp.recognition.template import Template

from .faces import FaceCache, ImageSpec, is_comparable
from .scenarios import Pool, Scenario

RANK_COUNT = RUNNER_UP_RANKS.stop
NON_MATED = ""
"""The person of a probe who is not enrolled."""

type LabeledImages = list[tuple[str, ImageSpec]]


class Searches(NamedTuple):
    """One row per search. Images are indices into `Experiment.templates`, and -1 pads a small gallery's ranks."""

    probes: RowIndices
    nearest: RowIndices
    """Of shape (n_searches, RANK_COUNT): each of the nearest people's most similar reference."""
    similarities: FloatArray
    """Of the same shape, less the penalty for a person's photo count."""
    gallery_sizes: RowIndices
    is_mated: NDArray[np.bool_]
    is_correct: NDArray[np.bool_]
    """Whether rank 1 is the probe's person."""

    @classmethod
    def concatenate(cls, parts: Iterable[Searches]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def compute_runner_up_weights(self) -> FloatArray:
        """Return the weights of the ranks in the runners-up's mean, of shape (n_searches, RANK_COUNT)."""
        is_runner_up = (self.nearest >= 0) & (np.arange(RANK_COUNT) >= RUNNER_UP_RANKS.start)
        return is_runner_up / np.maximum(is_runner_up.sum(1, keepdims=True), 1)

    def compute_runner_up_means(self) -> FloatArray:
        """As `Calibration.compute_runner_up_mean`."""
        weights = self.compute_runner_up_weights()
        return np.where(weights.any(1), (np.where(weights > 0, self.similarities, 0) * weights).sum(1), -np.inf)

    def compute_scores(self, calibration: Calibration) -> FloatArray:
        """Return rank 1's uncapped score. It ignores the ambiguity rule, which only rejects."""
        thresholds = calibration.compute_threshold(self.gallery_sizes, self.compute_runner_up_means())
        return calibration.compute_scores(self.similarities[:, 0], thresholds)


class _Gallery(NamedTuple):
    references: RowIndices
    """Grouped by person."""
    reference_people: NDArray[np.str_]
    probes: RowIndices
    probe_people: NDArray[np.str_]
    """A probe's own person is left out of the gallery for its non-mated search."""
    is_mated: NDArray[np.bool_]


@dataclass
class Experiment:
    """Galleries and their probes, over one list of templates.

    Attributes
    ----------
    name : str
    templates : list of Template
    mated_count, non_mated_count : int
        The numbers of probes, including the failures to acquire, which have no search.
    """

    name: str
    templates: list[Template]
    mated_count: int
    non_mated_count: int
    _galleries: list[_Gallery]

    @classmethod
    def from_scenario(cls, scenario: Scenario, faces: FaceCache) -> Self:
        """Use the scenario's random galleries."""
        samples = scenario.sample_galleries(np.random.default_rng(0))
        galleries = [(s.references, [(NON_MATED, spec) for spec in s.non_mated], s.mated) for s in samples]
        return cls._from_galleries(scenario.name, galleries, faces)

    @classmethod
    def from_pool(
        cls, name: str, pool: Pool, gallery_size: int, faces: FaceCache, distractors: Pool | None = None
    ) -> Self:
        """Split `pool` into galleries of `gallery_size` people, and search each with every image of `pool`.

        Each search leaves the probe's own person out, so it is non-mated. The mated searches are those of the images
        that are not enrolled. If `pool` is too small for one gallery, `distractors` fill it.
        """
        people = np.random.default_rng(0).permutation(list(pool)).tolist()
        fillers = [(person, specs[0]) for person, specs in (distractors or {}).items()]
        images = [(person, spec) for person, specs in pool.items() for spec in specs]
        galleries = []
        for members in itertools.batched(people, gallery_size, strict=False):
            if len(members) == gallery_size or not galleries:
                references = [(person, pool[person][0]) for person in members] + fillers[: gallery_size - len(members)]
                mated = [(person, spec) for person in members for spec in pool[person][1:]]
                offset = len(galleries) % (step := 1 + len(people) // gallery_size // 16)
                galleries.append((references, images[offset::step], mated))
        return cls._from_galleries(name, galleries, faces)

    @classmethod
    def _from_galleries(
        cls, name: str, galleries: list[tuple[LabeledImages, LabeledImages, LabeledImages]], faces: FaceCache
    ) -> Self:
        specs = list(dict.fromkeys(spec for gallery in galleries for images in gallery for _, spec in images))
        extracted = zip(specs, faces.extract(specs), strict=True)
        templates = {spec: template for spec, template in extracted if template and is_comparable(template)}
        indices = {spec: index for index, spec in enumerate(templates)}

        def index_images(images: LabeledImages) -> tuple[RowIndices, NDArray[np.str_]]:
            usable = [(indices[spec], person) for person, spec in images if spec in indices]
            return np.array([index for index, _ in usable], np.intp), np.array([person for _, person in usable], str)

        indexed = []
        for references, non_mated, mated in galleries:
            probes, probe_people = index_images(non_mated + mated)
            is_mated = np.arange(len(probes)) >= sum(spec in indices for _, spec in non_mated)
            indexed.append(_Gallery(*index_images(references), probes, probe_people, is_mated))
        non_mated_count, mated_count = (sum(len(gallery[part]) for gallery in galleries) for part in (1, 2))
        usable_galleries = [gallery for gallery in indexed if len(gallery.references) and len(gallery.probes)]
        return cls(name, list(templates.values()), mated_count, non_mated_count, usable_galleries)

    def search(self, calibration: Calibration) -> Searches:
        """Run every search, with the product's similarity."""
        probes = References.from_templates(self.templates, None, calibration)
        references = References.from_templates([face.reference or face for face in self.templates], None, calibration)
        return self.search_matrix(probes.compute_similarities(references), float(calibration.similarity_per_decade))

    def search_matrix(self, similarities: Float32Array, penalty_per_decade: float = 0) -> Searches:
        """Run every search, given the similarity of each of `templates` as a probe to each as a reference."""
        return Searches.concatenate(self._iter_searches(similarities, penalty_per_decade))

    def measure_rates(self, searches: Searches, is_accepted: NDArray[np.bool_]) -> tuple[float, float]:
        """Return the FPIR and the FNIR."""
        true_positive_count = (is_accepted & searches.is_correct).sum()
        fpir = (is_accepted & ~searches.is_mated).sum() / self.non_mated_count
        return float(fpir), float(1 - true_positive_count / self.mated_count) if self.mated_count else np.nan

    def _iter_searches(self, matrix: Float32Array, penalty_per_decade: float) -> Iterator[Searches]:
        for gallery in self._galleries:
            similarities = matrix[gallery.probes[:, None], gallery.references]
            people, labels, photo_counts = np.unique(gallery.reference_people, return_inverse=True, return_counts=True)
            for label in np.flatnonzero(photo_counts > 1):
                own = similarities[:, labels == label]
                penalty = penalty_per_decade * np.log10(photo_counts[label])
                similarities[:, labels == label] = np.where(own == own.max(1, keepdims=True), own - penalty, -np.inf)
            probe_labels = np.searchsorted(people, gallery.probe_people).clip(max=len(people) - 1)
            is_enrolled = people[probe_labels] == gallery.probe_people
            is_left_out = is_enrolled & ~gallery.is_mated
            similarities[is_left_out[:, None] & (probe_labels[:, None] == labels)] = -np.inf
            similarities = np.pad(similarities, ((0, 0), (0, RANK_COUNT)), constant_values=-np.inf)
            columns = np.argpartition(-similarities, RANK_COUNT)[:, :RANK_COUNT]
            columns = np.take_along_axis(columns, np.argsort(-np.take_along_axis(similarities, columns, 1)), 1)
            ranked = np.take_along_axis(similarities, columns, 1).astype(np.float64)
            nearest = np.where(ranked > -np.inf, gallery.references.take(columns, mode="clip"), -1)
            is_correct = gallery.is_mated & is_enrolled & (labels.take(columns[:, 0], mode="clip") == probe_labels)
            sizes = np.maximum(len(people) - is_left_out, 1)
            yield Searches(gallery.probes, nearest, ranked, sizes, gallery.is_mated, is_correct)
