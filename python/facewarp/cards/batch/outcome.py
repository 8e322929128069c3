"""What a run reports about one upload."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ...imaging.geometry import Point, rot90_point, to_xy
from ...localization import Quality
from ..card import Card
from ..faults import Reason, Status
from .assessment import Assessment
from .reports import MEASUREMENT_COLUMNS
from .state import UploadRecord


@dataclass(frozen=True, slots=True)
class Outcome:
    """The result for one upload.

    Attributes
    ----------
    file : Path
        The upload.
    status : {"ok", "review", "reject"}
    reasons : tuple of Reason
        Most severe first.
    card : Path or None
        The card's file. None if there is no card, or it is held back.
    error : str or None
        Why this run made no card.
    person : str or None
        The id that the upload belongs to.
    decided : bool
        Whether `status` is a reviewer's decision.
    eyes : pair of (x, y), or None
        The eye centers in pixels, after the image is rotated by `rotation`, as in the report's columns.
    rotation : {0, 90, 180, 270}
        The counterclockwise rotation in degrees that makes the face upright.
    head_mm : float or None
        The distance from chin to crown on paper.
    quality : Quality or None
    corrected : bool
        Whether the user placed the eyes.
    reused : bool
        Whether an earlier run rendered the card.
    upright_size_wh : (int, int) or None
        The image's width and height after the rotation.
    """

    file: Path
    status: Status
    reasons: tuple[Reason, ...]
    card: Path | None = None
    error: str | None = None
    person: str | None = None
    decided: bool = False
    eyes: tuple[Point, Point] | None = None
    rotation: int = 0
    head_mm: float | None = None
    quality: Quality | None = None
    corrected: bool = False
    reused: bool = False
    upright_size_wh: tuple[int, int] | None = None

    @classmethod
    def from_record(
        cls, record: UploadRecord, assessment: Assessment, file: Path, card: Path | None, reused: bool
    ) -> Self:
        """Return the outcome of a stored record, whose upload is at `file` and whose card is at `card`."""
        render = record.render
        measurements: dict[str, Any] = render.measurements
        error = None if render.eyes else "no face was found"
        if assessment.failure:
            error = assessment.failure.detail + ("; the earlier card stays" if card else "")
        return cls(
            file,
            assessment.status,
            assessment.reasons,
            card=card,
            error=error and f"{file}: {error}",
            person=", ".join(record.ownership.person_ids) or None,
            decided=assessment.is_decided,
            eyes=render.eyes and render.eyes.points,
            rotation=render.eyes.rotation if render.eyes else 0,
            head_mm=render.head_mm,
            quality=Quality(**measurements) if measurements.keys() == {*MEASUREMENT_COLUMNS} else None,
            corrected=record.adjustments.eyes is not None,
            reused=reused,
            upright_size_wh=render.image_size_wh,
        )

    @classmethod
    def from_card(cls, card: Card, file: Path, card_path: Path, corrected: bool) -> Self:
        """Return the outcome of a single card, which was made from `file` and saved at `card_path`."""
        return cls(
            file,
            card.status,
            card.reasons,
            card=card_path,
            eyes=(card.face.left_eye, card.face.right_eye),
            rotation=card.face.rotation,
            head_mm=card.head_mm,
            quality=card.quality,
            corrected=corrected,
            upright_size_wh=card.upright_size_wh,
        )

    def as_dict(self) -> dict[str, Any]:
        """Return the object that ``facewarp normalize --json`` prints. Its eyes are in the image as viewed."""
        left_eye = right_eye = None
        if self.eyes and self.upright_size_wh:
            shape_hw = self.upright_size_wh[::-1]
            left_eye, right_eye = (
                to_xy(rot90_point(complex(*eye), shape_hw, -self.rotation // 90)) for eye in self.eyes
            )
        return {
            "file": str(self.file),
            "id": self.person,
            "card": self.card and str(self.card),
            "status": self.status,
            "decided": self.decided,
            "reasons": list(map(str, self.reasons)),
            "advice": [reason.advice for reason in self.reasons],
            "error": self.error,
            "left_eye": left_eye,
            "right_eye": right_eye,
            "rotation": self.rotation,
            "head_mm": self.head_mm,
            "corrected": self.corrected,
            "reused": self.reused,
            "quality": self.quality and self.quality.to_dict(),
        }
