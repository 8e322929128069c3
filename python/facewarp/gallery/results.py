"""The result of identifying or verifying one face."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from ..errors import InputError
from ..localization import Face
from ..recognition.explanation import Explanation
from ..recognition.preprocessing import AlignedFace
from ..recognition.recognizer import Recognizer
from ..recognition.template import Template
from .index import ReferenceFace
from .person import PersonId
from .store import Photo
from .token import Token

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from ..recognition.plotting import PlotRow

type Status = Literal["match", "unknown", "ambiguous", "poor"]

_STATUS_LABELS = {"unknown": "not shown to be", "ambiguous": "too close to call:", "poor": "too poor to judge:"}
_MAX_LABEL_LENGTH = 20


class PhotoAccessors:
    """The fields of a candidate's `photo`, as its own properties."""

    photo: Photo

    @property
    def person(self) -> PersonId:
        """The person's id."""
        return self.photo.person

    @property
    def name(self) -> str | None:
        """The person's display name."""
        return self.photo.name

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of the person's metadata."""
        return self.photo.metadata

    @property
    def source(self) -> str:
        """The name of the enrolled photo."""
        return self.photo.source

    @property
    def label(self) -> str:
        """The name, or else the id, shortened for a plot."""
        return (self.name or str(self.person))[:_MAX_LABEL_LENGTH]


@dataclass(frozen=True)
class Candidate(PhotoAccessors):
    """An enrolled person in a candidate list.

    Attributes
    ----------
    score : float
        On the scale of `Match.score`.
    photo : Photo
        The person's photo that is most similar to the probe.
    """

    score: float
    photo: Photo

    def to_dict(self) -> dict[str, Any]:
        """Return ``person``, ``name``, ``score`` and ``source`` as JSON-serializable values."""
        return {"person": self.person, "name": self.name, "score": self.score, "source": self.source}


@dataclass(frozen=True)
class Match:
    """The decision for one probe face. It is truthy only if the probe was accepted.

    Attributes
    ----------
    person : str, int or None
        The accepted person's id, or None.
    status : {"match", "unknown", "ambiguous", "poor"}
        "ambiguous" means that the margin between the first two candidates is too small. "poor" is a failure to
        acquire: the face's quality is too low for a decision.
    score : float
        The first candidate's score. At most about one non-mated probe in ``10 ** score`` scores as high, in a
        gallery of this size. It is capped at 6.
    reason : str
        The decision in words, for display.
    threshold : float
        The score that acceptance requires: ``-log10(false_accept_rate)``.
    candidates : tuple of Candidate
        In order of descending score, whatever the status.
    face : Face
        The probe's detection.
    """

    person: PersonId | None
    status: Status
    score: float
    reason: str
    threshold: float = field(repr=False)
    candidates: tuple[Candidate, ...] = field(repr=False)
    face: Face = field(repr=False)
    template: Template = field(repr=False, compare=False)
    aligned_face: AlignedFace | None = field(repr=False, compare=False)
    reference_face: ReferenceFace = field(repr=False, compare=False)
    uncapped_score: float = field(repr=False, compare=False)
    recognizer: Recognizer = field(repr=False, compare=False)

    def __bool__(self) -> bool:
        return self.person is not None

    @property
    def name(self) -> str | None:
        """The accepted person's display name, or None."""
        return self.candidates[0].name if self else None

    @property
    def metadata(self) -> dict[str, Any]:
        """The accepted person's metadata, or an empty dict."""
        return self.candidates[0].metadata if self else {}

    @property
    def source(self) -> str | None:
        """The name of the enrolled photo that matched, or None."""
        return self.candidates[0].source if self else None

    def to_dict(self) -> dict[str, Any]:
        """Return the decision, the candidates and the face as JSON-serializable values."""
        names = "person", "name", "metadata", "status", "score", "threshold", "reason", "source"
        return {name: getattr(self, name) for name in names} | {
            "candidates": [candidate.to_dict() for candidate in self.candidates],
            "face": self.face.to_dict(),
        }

    def explain(self) -> Explanation:
        """Split the cosine between the probe and the first candidate's photo over the regions of each face.

        Returns
        -------
        explanation : Explanation

        Raises
        ------
        InputError
            If the probe is a template from bytes, which has no image.
        """
        if self.aligned_face is None:
            raise InputError("the probe is a template from bytes, which has no image: pass one from extract_template")
        reference = self.reference_face
        if isinstance(reference, Token):
            reference = reference.align()
        source = (reference.aligned_face or reference.embedding) if isinstance(reference, Template) else reference
        return Explanation.from_faces(self.aligned_face, source, is_partial=self.template.external is not None)

    def plot(self, ax: Axes | None = None) -> Figure:
        """Plot `explain` on both faces, with the hidden regions and the score against its threshold.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Axes to draw in. By default a new figure is created.

        Returns
        -------
        figure : matplotlib.figure.Figure
        """
        from ..recognition.plotting import plot_explanations

        return plot_explanations([self.build_plot_row()], ax)

    def build_plot_row(self) -> PlotRow:
        """Return the data that `plot` draws."""
        from ..recognition.plotting import PlotRow

        label = self.candidates[0].label
        caption = label if self else f"{_STATUS_LABELS[self.status]}\n{label}"
        return PlotRow(self.explain(), caption, self.score, self.threshold)

    def _repr_png_(self) -> bytes | None:
        from ..io.plotting import render_png

        return None if self.aligned_face is None else render_png(self.plot())
