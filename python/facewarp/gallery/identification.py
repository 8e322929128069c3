"""The accept rule, and identification, verification and one-to-one comparison with it."""

import dataclasses
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from .. import parallel
from .._typing import ImageArray
from .._validation import resolve_n_jobs, validate_integer
from ..errors import InputError, InputTypeError, NotEnrolledError
from ..io.images import ImageLike, get_photo_path
from ..localization import Face
from ..localization.face import Eyes
from ..recognition.config import DEFAULT_FALSE_ACCEPT_RATE, MAX_SCORE
from ..recognition.external import Embedder, EmbedderSpec, load_embedder
from ..recognition.features import References
from ..recognition.preprocessing import PROFILE_FAILURE, AlignedFace
from ..recognition.recognizer import Recognizer
from ..recognition.scoring import compute_score_threshold
from ..recognition.template import Template
from .detection import FaceSelector
from .index import MemoryPhotos, StoredPhotos
from .person import PersonId, validate_person_id
from .results import Candidate, Match, Status
from .store import Photo

_PHOTO_LABELS = "the first photo", "the second photo"


class Probe(NamedTuple):
    """A face to identify. Extracting it is most of the work, and does not depend on the gallery."""

    face: Face
    template: Template
    aligned_face: AlignedFace | None

    @classmethod
    def from_aligned_face(cls, recognizer: Recognizer, face: Face, aligned_face: AlignedFace) -> Self:
        """Extract the template of `aligned_face`, which shows `face`."""
        return cls(face, recognizer.create_template(aligned_face), aligned_face)

    @property
    def quality_failure(self) -> str | None:
        """The reason for a failure to acquire, or None."""
        return self.template.quality_failure


@dataclass(frozen=True)
class ProbeExtractor:
    """Extracts probes from photos. It is small, so that it can be sent to worker processes."""

    recognizer: Recognizer
    selector: FaceSelector

    def extract_main(self, photo: ImageLike, eyes: Eyes | None, face: Face | None) -> Probe:
        """Return the probe of the given face, or else of the main one."""
        return self._extract(*self.selector.load_main_face(photo, eyes, face))

    def extract_all(self, photo: ImageLike) -> list[Probe]:
        """Return a probe for each face, the main one first."""
        image, faces = self.selector.load_all_faces(photo)
        return [self._extract(image, face) for face in faces]

    def _extract(self, image: ImageArray, face: Face) -> Probe:
        return Probe.from_aligned_face(self.recognizer, face, AlignedFace.from_face(image, face))


@dataclass
class Identifier:
    """A gallery's people at one moment, for searching only. Row n of `references` belongs to row n of `photos`.

    `gallery_size` is the number of enrolled people, if `photos` has only the nearest ones.
    """

    photos: MemoryPhotos | StoredPhotos
    references: References
    recognizer: Recognizer
    false_accept_rate: float
    n_jobs: int | None
    gallery_size: int | None = None

    def identify(
        self,
        photo: ImageLike,
        eyes: Eyes | None = None,
        *,
        face: Face | None = None,
        top: int = 10,
        min_face_size: float | None = None,
        min_confidence: float | None = None,
    ) -> Match:
        """Identify one face. See `Gallery.identify`."""
        selector = FaceSelector(min_face_size=min_face_size, min_confidence=min_confidence)
        extractor = ProbeExtractor(self.recognizer, selector)
        return self.match_probe(extractor.extract_main(photo, eyes, face), top)

    def identify_all(
        self,
        photo: ImageLike,
        *,
        top: int = 10,
        min_face_size: float | None = None,
        min_confidence: float | None = None,
    ) -> list[Match]:
        """Identify every face. See `Gallery.identify_all`."""
        selector = FaceSelector(min_face_size=min_face_size, min_confidence=min_confidence)
        extractor = ProbeExtractor(self.recognizer, selector)
        return self.match_probes(extractor.extract_all(photo), top)

    def verify(
        self,
        person: PersonId,
        photo: ImageLike,
        eyes: Eyes | None = None,
        *,
        face: Face | None = None,
        min_face_size: float | None = None,
        min_confidence: float | None = None,
    ) -> Match:
        """Verify a claimed identity. See `Gallery.verify`."""
        selector = FaceSelector(min_face_size=min_face_size, min_confidence=min_confidence)
        extractor = ProbeExtractor(self.recognizer, selector)
        claimed_label = self.get_label(validate_person_id(person))
        return self.match_probe(extractor.extract_main(photo, eyes, face), claimed_label=claimed_label)

    def get_label(self, person_id: PersonId) -> int:
        """Return a person's value in ``references.people``, or raise a `NotEnrolledError`."""
        if (row := self.photos.find_row(person_id)) is None:
            raise NotEnrolledError(f"{person_id} is not enrolled")
        return int(self.references.people[row])

    def match_probes(self, probes: list[Probe], top: int) -> list[Match]:
        """Return `match_probe` of each probe."""
        top = validate_integer("top", top, 1)
        return [self.match_probe(probe, top) for probe in probes]

    def match_probe(self, probe: Probe, top: int = 1, claimed_label: int | None = None) -> Match:
        """Rank the enrolled people, and apply the accept rule.

        Parameters
        ----------
        probe : Probe
        top : int
            Maximum number of candidates.
        claimed_label : int, optional
            From `get_label`. The decision is then about that person, and reveals nobody else.

        Returns
        -------
        match : Match

        Raises
        ------
        InputError
            If nobody is enrolled.
        """
        return self._match_frames([probe], top, claimed_label)

    def match_track(self, probes: Sequence[Probe], top: int = 1) -> Match:
        """Decide once for several frames of one person, by their mean similarity to each reference."""
        best = max(probes, key=lambda probe: (not probe.quality_failure, probe.template.quality_score))
        others = [probe for probe in probes if probe is not best and probe.quality_failure == best.quality_failure]
        return self._match_frames([best, *others], top, None)

    def _match_frames(self, probes: Sequence[Probe], top: int, claimed_label: int | None) -> Match:
        """Apply the accept rule. The result's face is that of the first of `probes`."""
        threshold = compute_score_threshold(self.false_accept_rate)
        top = validate_integer("top", top, 1)
        if not self.photos:
            raise InputError("the gallery is empty: enroll someone first")
        probe = probes[0]
        thread_count = self.n_jobs or parallel.get_thread_budget()
        templates = [probe.template for probe in probes]
        similarities = self.recognizer.compare_frames(templates, self.references, resolve_n_jobs(thread_count))
        ranking = self.recognizer.rank_people(
            similarities, self.references.people, top, claimed_label, self.gallery_size
        )
        is_claim = claimed_label is not None
        rank = self.references.people[ranking.rows].tolist().index(claimed_label) if is_claim else 0
        rows = ranking.rows[rank:].tolist()
        scores = ranking.scores[rank:].tolist()
        candidates = tuple(map(Candidate, scores[:top], self.photos.get_rows(rows[:top]), strict=True))
        first = candidates[0]
        status: Status
        if threshold > MAX_SCORE:
            status, reason = "unknown", f"scores are calibrated only down to a false accept rate of {10**-MAX_SCORE:g}"
        elif ranking.is_ambiguous and ranking.scores[0] >= threshold and rank < 2:
            runner_up = "somebody else" if is_claim else self.photos.get_rows(rows[1:2])[0].person
            status, reason = "ambiguous", f"too close to call between {first.person} and {runner_up}"
        elif first.score < threshold:
            status = "unknown"
            reason = "the faces are not alike enough" if is_claim else "nobody enrolled is alike enough"
        elif rank > 0:
            status, reason = "unknown", f"more like somebody else than like {first.person}"
        else:
            status, reason = "match", f"like {first.source}"
        # The calibration covers profile probes, so one may be accepted. Its rejection is no evidence, though.
        if probe.quality_failure and (status != "match" or probe.quality_failure != PROFILE_FAILURE):
            status, reason = "poor", probe.quality_failure
        return Match(
            person=first.person if status == "match" else None,
            status=status,
            score=first.score,
            reason=reason,
            threshold=threshold,
            candidates=candidates,
            face=probe.face,
            template=probe.template,
            aligned_face=probe.aligned_face,
            reference_face=self.photos.get_face(rows[0]),
            uncapped_score=float(ranking.uncapped_scores[rank]),
            recognizer=self.recognizer,
        )

    def detach(self) -> Self:
        """Return a copy with every photo and token in memory, which outlives the gallery."""
        rows = range(len(self.photos))
        photos = MemoryPhotos(self.photos.get_rows(rows), list(map(self.photos.get_face, rows)))
        return dataclasses.replace(self, photos=photos)


def compare(
    first: ImageLike,
    second: ImageLike,
    embedder: EmbedderSpec | Embedder | None = None,
    *,
    face: Face | tuple[Face | None, Face | None] | None = None,
    all_faces: bool = False,
    false_accept_rate: float = DEFAULT_FALSE_ACCEPT_RATE,
    min_face_size: float | None = None,
    min_confidence: float | None = None,
) -> Match:
    """Decide whether two photos show the same person (1:1 verification without a gallery).

    In each photo, the largest face and those of at least half its size compete. So the small portrait on an ID card
    does not stand in for the person who holds the card.

    Parameters
    ----------
    first, second : path, file object, bytes, PIL image or ndarray of shape (H, W) or (H, W, 3)
        The reference and the probe.
    embedder : str, path or callable, optional
        External embedding model, as for `Gallery`.
    face : Face or pair of (Face or None), optional
        The face to use in `second`, or one for each photo.
    all_faces : bool
        Whether faces of any size compete, to search a group photo for a person. Unsafe for identity checks.
    false_accept_rate : float
        Target false match rate of the whole comparison, between 0 and 1.
    min_face_size, min_confidence : float, optional
        Detection options, as for `locate_all`.

    Returns
    -------
    match : Match
        For the highest-scoring pair. ``match.face`` is in `second`.

    Raises
    ------
    NoFaceError
        If a photo has no face.
    InputError
        If a photo cannot be read, or a parameter is invalid.
    """
    compute_score_threshold(false_accept_rate)
    chosen_faces = face if isinstance(face, tuple | list) else (None, face)
    if len(chosen_faces) != 2:
        raise InputTypeError(f"face must be a Face, or a pair with one for each photo, got {reprlib.repr(face)}")
    selector = FaceSelector(min_face_size=min_face_size, min_confidence=min_confidence)
    recognizer = Recognizer(embedder=load_embedder(embedder))
    reference_faces, probe_faces = (
        _align_usable_faces(*selector.load_subject_faces(photo, chosen, all_faces=all_faces, label=label))
        for photo, chosen, label in zip((first, second), chosen_faces, _PHOTO_LABELS, strict=True)
    )
    name = Path(get_photo_path(first)).name or _PHOTO_LABELS[0]
    aligned_faces = [aligned_face for _, aligned_face in reference_faces]
    templates = [recognizer.create_template(aligned_face, is_reference=True) for aligned_face in aligned_faces]
    identifier = Identifier(
        photos=MemoryPhotos([Photo(row + 1, name, None, name) for row in range(len(templates))], aligned_faces),
        references=References.from_templates(templates, [0] * len(templates)),
        recognizer=recognizer,
        false_accept_rate=false_accept_rate / len(probe_faces),  # Bonferroni correction
        n_jobs=1,
    )
    probes = (Probe.from_aligned_face(recognizer, *pair) for pair in probe_faces)
    matches = (identifier.match_probe(probe, claimed_label=0) for probe in probes)
    match = max(matches, key=lambda match: match.uncapped_score)
    if failure := templates[0].quality_failure:
        return dataclasses.replace(match, person=None, status="poor", reason=f"in {name}, {failure}")
    return match


def _align_usable_faces(image: ImageArray, faces: list[Face]) -> list[tuple[Face, AlignedFace]]:
    """Return the faces of sufficient quality or, if there are none, the first face."""
    pairs = [(face, AlignedFace.from_face(image, face)) for face in faces]
    return [pair for pair in pairs if not pair[1].find_quality_failure()] or pairs[:1]
