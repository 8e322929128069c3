"""The all-pairs search for label errors in a gallery."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from .._progress import ProgressCallback
from .._typing import Float32Array
from ..recognition.config import MAX_SCORE
from .identification import Identifier
from .store import Photo

_MAX_NON_MATED_PAIRS_PER_PHOTO = 3
_MIN_REPORTED_NON_MATED_SCORE = 1
_MAX_REPORTED_MATED_SCORE = 2.7
# Mated scores are modeled as a logistic distribution.
_NOMINAL_MATED_SCORE = 3.0
_MATED_SCORE_SCALE = 1.2
_MIN_MATED_PAIRS_FOR_MEDIAN = 20
# The evidence for a mixed identity is always weak. This factor ranks duplicate identities lower, to leave room for it.
_DUPLICATE_IDENTITY_PENALTY = 10


@dataclass(frozen=True)
class Finding:
    """A suspected label error.

    Attributes
    ----------
    kind : {"one-face-two-names", "two-faces-one-name"}
        A duplicate identity, or a mixed identity.
    first, second : Photo
    score : float
        The pair's score, on the scale of `Match.score`.
    false_alarms : float
        Expected number of findings of this kind and strength in a gallery of this size without label errors.
    """

    kind: Literal["one-face-two-names", "two-faces-one-name"]
    first: Photo
    second: Photo
    score: float
    false_alarms: float


@dataclass(frozen=True)
class Audit:
    """The result of `Gallery.audit`. It can be indexed and iterated like `findings`.

    Attributes
    ----------
    findings : tuple of Finding
        The strongest first.
    photos : int
        Number of photos that were audited.
    """

    findings: tuple[Finding, ...]
    photos: int

    def __len__(self) -> int:
        return len(self.findings)

    def __getitem__(self, index: int) -> Finding:
        return self.findings[index]

    @property
    def false_alarms(self) -> float:
        """Expected number of these findings in a gallery of this size without label errors."""
        weakest_by_kind = {finding.kind: finding.false_alarms for finding in self.findings}
        return min(sum(weakest_by_kind.values()), len(self.findings))


class _Pair(NamedTuple):
    first_row: int
    second_row: int
    score: float
    is_mated: bool


def find_label_errors(identifier: Identifier, limit: int, progress: ProgressCallback) -> Audit:
    """Return the `limit` strongest findings among the photos of `identifier`."""
    photo_count = len(identifier.photos)
    if photo_count < 2:
        return Audit((), photo_count)
    rows = progress(identifier.recognizer.iter_pairwise_similarities(identifier.references), "Auditing", photo_count)
    pairs = [pair for row, similarities in enumerate(rows) for pair in _iter_pairs(identifier, row, similarities)]
    mated_scores = [pair.score for pair in pairs if pair.is_mated]
    # Mated scores vary between galleries, and label errors are too few to move their median.
    location = _NOMINAL_MATED_SCORE
    if len(mated_scores) >= _MIN_MATED_PAIRS_FOR_MEDIAN:
        location = min(location, float(np.median(mated_scores)))

    def estimate_false_alarms(pair: _Pair) -> float:
        if pair.is_mated:
            return len(mated_scores) * (1 + math.tanh((pair.score - location) / (2 * _MATED_SCORE_SCALE))) / 2
        return float(photo_count * 10**-pair.score)

    pairs.sort(key=lambda pair: estimate_false_alarms(pair) * (1 if pair.is_mated else _DUPLICATE_IDENTITY_PENALTY))
    unique_pairs: dict[frozenset[int], _Pair] = {}
    for pair in pairs:
        if not pair.is_mated or pair.score < _MAX_REPORTED_MATED_SCORE:
            unique_pairs.setdefault(frozenset(pair[:2]), pair)
    findings = []
    for pair in itertools.islice(unique_pairs.values(), limit):
        first, second = identifier.photos.get_rows(pair[:2])
        findings.append(
            Finding(
                kind="two-faces-one-name" if pair.is_mated else "one-face-two-names",
                first=first,
                second=second,
                score=min(pair.score, MAX_SCORE),
                false_alarms=estimate_false_alarms(pair._replace(score=min(pair.score, MAX_SCORE))),
            )
        )
    return Audit(tuple(findings), photo_count)


def _iter_pairs(identifier: Identifier, row: int, similarities: Float32Array) -> Iterator[_Pair]:
    """Pair one photo with its nearest mated photo, and with the non-mated photos that score high."""
    labels = identifier.references.people
    ranking = identifier.recognizer.rank_people(
        np.delete(similarities, row), np.delete(labels, row), include_person=labels[row]
    )
    other_rows = ranking.rows + (ranking.rows >= row)
    for rank, (other_row, score) in enumerate(zip(other_rows.tolist(), ranking.uncapped_scores.tolist(), strict=True)):
        is_mated = bool(labels[other_row] == labels[row])
        if is_mated or (rank < _MAX_NON_MATED_PAIRS_PER_PHOTO and score > _MIN_REPORTED_NON_MATED_SCORE):
            yield _Pair(row, other_row, score, is_mated)
