"""The papers' system from end to end: the enrolled people, ranked by warping energy."""

from __future__ import annotations

import itertools
import reprlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .. import parallel
from .._progress import ProgressCallback
from .._typing import ImageArray
from .._validation import validate_integer
from ..errors import InputError, InputTypeError
from ..localization import Face, crop
from ..warping.alignment import Alignment, compute_alignment
from ..warping.descriptors import Descriptor, load_gray_stack
from ..warping.knn import KnnIndex
from ..warping.params import WarpParams
from .person import PersonId
from .results import PhotoAccessors
from .store import Photo, Store
from .token import Token

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

GRID_SIDE = 64
REFERENCE_BATCH_SIZE = 512
"""References whose descriptors are in memory at once, at about 120 kB each."""


@dataclass(frozen=True)
class WarpCandidate(PhotoAccessors):
    """An enrolled person in a `WarpRanking`.

    Attributes
    ----------
    energy : float
        Energy of warping `photo` to the probe, per grid pixel and in units of L1 distance. Lower is more similar.
    photo : Photo
        The person's photo of lowest energy.
    crop : ndarray of shape (162, 136) or (162, 136, 3), dtype uint8
        The face crop of `photo`.
    """

    energy: float
    photo: Photo
    crop: ImageArray = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Return ``person``, ``name``, ``energy`` and ``source`` as JSON-serializable values."""
        return {"person": self.person, "name": self.name, "energy": self.energy, "source": self.source}


@dataclass(frozen=True)
class WarpRanking(Sequence[WarpCandidate]):
    """The result of `Gallery.rank`: a sequence of candidates. It asserts no identity.

    Attributes
    ----------
    candidates : tuple of WarpCandidate
        In order of ascending energy.
    face : Face
        The probe's detection.
    crop : ndarray of shape (162, 136) or (162, 136, 3), dtype uint8
        The probe's face crop.
    """

    candidates: tuple[WarpCandidate, ...]
    face: Face = field(repr=False)
    crop: ImageArray = field(repr=False, compare=False)
    params: WarpParams = field(repr=False)
    descriptor: Descriptor = field(repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.candidates)

    def __getitem__(self, index: Any) -> Any:
        return self.candidates[index]

    def to_dict(self) -> dict[str, Any]:
        """Return ``method``, ``candidates`` and ``face`` as JSON-serializable values."""
        candidates = [candidate.to_dict() for candidate in self.candidates]
        return {"method": self.params.method, "candidates": candidates, "face": self.face.to_dict()}

    def align(self, candidate: WarpCandidate) -> Alignment:
        """Compute the warp behind a candidate's energy.

        Parameters
        ----------
        candidate : WarpCandidate

        Returns
        -------
        alignment : Alignment
            Between the two crops. Its `energy` is the total over the 64×64 grid.
        """
        if not isinstance(candidate, WarpCandidate):
            raise InputTypeError(f"candidate must be an item of the ranking, got {reprlib.repr(candidate)}")
        source, target = self.descriptor(load_gray_stack([self.crop, candidate.crop], GRID_SIDE))
        return compute_alignment(source, target, self.params, self.crop, candidate.crop)

    def plot(self, ax: Axes | None = None, *, top: int = 3) -> Figure:
        """Plot the warped reference, the deformation grid and the local similarity of the first candidates.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Axes to draw in. By default a new figure is created.
        top : int
            Maximum number of candidates, one in each row.

        Returns
        -------
        figure : matplotlib.figure.Figure
        """
        from ..warping.plotting import plot_alignments

        candidates = self.candidates[: validate_integer("top", top, 1)]
        labels = [
            f"{rank}. {candidate.label}\nenergy {candidate.energy:.1f}" for rank, candidate in enumerate(candidates, 1)
        ]
        return plot_alignments([self.align(candidate) for candidate in candidates], labels, ax)

    def _repr_png_(self) -> bytes:
        from ..io.plotting import render_png

        return render_png(self.plot())


@dataclass(frozen=True, kw_only=True)
class WarpRanker:
    """An exact search over a gallery's tokens. It needs neither the embedding network nor the cache."""

    store: Store
    params: WarpParams
    descriptor: Descriptor
    top: int
    progress: ProgressCallback
    n_jobs: int | None

    def rank_people(self, image: ImageArray, face: Face) -> WarpRanking:
        """Return the `top` people whose photos warp to `face` with the lowest energy."""
        photos = self.store.list_photos()
        if not photos:
            raise InputError("the gallery is empty: enroll someone first")
        probe_crop = crop(image, face=face)
        batches = list(itertools.batched(photos, REFERENCE_BATCH_SIZE, strict=False))
        best: list[WarpCandidate] = []
        for batch in self.progress(batches, "Warping", len(batches)):
            best_by_person: dict[PersonId, WarpCandidate] = {}
            candidates = [*best, *self._search_batch(probe_crop, batch)]
            for candidate in sorted(candidates, key=lambda candidate: (candidate.energy, candidate.photo.id)):
                best_by_person.setdefault(candidate.person, candidate)
            best = list(best_by_person.values())[: self.top]
        return WarpRanking(tuple(best), face, probe_crop, self.params, self.descriptor)

    def _search_batch(self, probe_crop: ImageArray, photos: Sequence[Photo]) -> Iterator[WarpCandidate]:
        tokens = [self.store.get_token(photo.id) for photo in photos]
        crops = list(parallel.raise_first_error(parallel.map_items(_crop_token, tokens, n_jobs=self.n_jobs)))
        # This many nearest photos include `top` people, even if the people with the most photos come first.
        photo_counts = Counter(photo.person for photo in photos).most_common(self.top - 1)
        neighbor_count = min(len(photos), 1 + sum(count for _, count in photo_counts))
        index = KnnIndex(self.descriptor, GRID_SIDE, self.params)
        index.fit(crops, False, self.n_jobs)
        (energies,), (rows,) = index.find_nearest([probe_crop], neighbor_count, self.n_jobs)
        for energy, row in zip(energies.tolist(), rows.tolist(), strict=True):
            yield WarpCandidate(energy, photos[row], crops[row])


def _crop_token(token: Token) -> ImageArray:
    image, face = token.decode()
    return crop(image, face=face)
