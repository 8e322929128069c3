"""The API's forms and results. Their docstrings and field descriptions are published in the OpenAPI document."""

from typing import Annotated, Any, Literal, TypedDict

from fastapi import UploadFile
from pydantic import BaseModel, Field

from ..cards.faults import Status
from ..localization.detector import MIN_FACE_SIZE_LIMIT

MAX_CANDIDATE_COUNT = 100

_Photo = Annotated[UploadFile, Field(description="An image file, such as JPEG, PNG, HEIC or WebP.")]
_PersonId = str | int
_Point = Annotated[list[float], Field(min_length=2, max_length=2)]


class _Form(BaseModel, extra="forbid"):
    pass


class _DetectionForm(_Form):
    min_face_size: float | None = Field(
        None, ge=MIN_FACE_SIZE_LIMIT, description="The height in pixels of the smallest face to detect."
    )
    min_confidence: float | None = Field(None, ge=0, le=1, description="The lowest detection confidence.")

    @property
    def detection_options(self) -> dict[str, Any]:
        return {"min_face_size": self.min_face_size, "min_confidence": self.min_confidence}


class PhotoForm(_DetectionForm):
    """One photo."""

    photo: _Photo


class IdentifyForm(PhotoForm):
    """A probe photo."""

    top: int = Field(1, ge=1, le=MAX_CANDIDATE_COUNT, description="The maximum number of candidates for each face.")


class VerifyForm(PhotoForm):
    """A probe photo and a claimed identity."""

    person: str = Field(description="The claimed id.")


class EnrollForm(PhotoForm):
    """A reference photo and its person."""

    person: str = Field(description="The person's id. If it is enrolled already, the photo is added to that person.")
    name: str | None = Field(None, description="A display name.")
    metadata: str | None = Field(None, description="A JSON object. Its keys are set, and the person's others stay.")
    strict: bool = Field(True, description="Whether to check the photo's quality and its consistency with the gallery.")
    skip_doubtful: bool = Field(
        True, description="Whether to refuse a face that matches another person, or is unlike this person's photos."
    )


class CompareForm(_DetectionForm):
    """Two photos."""

    first: _Photo
    second: _Photo


class CardForm(_Form):
    """A photo for an ID card."""

    photo: _Photo
    format: str = Field("token", description="An issuer such as uk, or a size such as 35x45mm.")
    ignore: str = Field("", description="The checks to disable, separated by commas.")
    background: str | None = Field(None, description="A color that replaces the background, such as white or #eeeeee.")
    include_card: bool = Field(False, description="Whether to return the card's image.")


class FaceResult(TypedDict):
    """A detection. Coordinates are pixels of the image as viewed, after its EXIF orientation."""

    bbox: Annotated[list[int], Field(min_length=4, max_length=4, description="Left, top, right and bottom.")]
    landmarks: Annotated[list[_Point], Field(description="The eyes, the nose tip and the mouth corners, as [x, y].")]
    confidence: float
    yaw: Annotated[float, Field(description="Degrees that the head is turned to the image's right.")]
    rotation: Annotated[int, Field(description="The counterclockwise turn in degrees that sets the face upright.")]


class LocateResult(TypedDict):
    """Every face in a photo."""

    faces: Annotated[list[FaceResult], Field(description="The main face is first. It is empty if there is no face.")]


class Decision(TypedDict):
    """The accept rule's result for one face."""

    status: Annotated[
        Literal["match", "unknown", "ambiguous", "poor"],
        Field(description="Only match is an acceptance. poor means that the quality is too low for a decision."),
    ]
    score: Annotated[float, Field(description="About one non-mated probe in 10^score scores as high.")]
    threshold: Annotated[float, Field(description="The score that acceptance requires.")]
    reason: Annotated[str, Field(description="The decision in words, for display.")]
    face: FaceResult


class CandidateResult(TypedDict):
    """An enrolled person who resembles the probe. A candidate is not an identification."""

    person: _PersonId
    name: str | None
    score: float
    source: Annotated[str, Field(description="The name of the most similar enrolled photo.")]


class MatchResult(Decision):
    """The identification of one face."""

    person: Annotated[
        _PersonId | None, Field(description="The accepted person's id. It is null unless status is match.")
    ]
    name: str | None
    metadata: dict[str, Any]
    candidates: Annotated[list[CandidateResult], Field(description="In order of descending score.")]


class IdentifyResult(TypedDict):
    """The identification of every face in a photo."""

    matches: Annotated[list[MatchResult], Field(description="The main face is first. It is empty if there is no face.")]


class VerificationResult(Decision):
    """A one-to-one decision."""

    same: Annotated[bool, Field(description="Whether status is match.")]


class EnrollResult(TypedDict):
    """An enrolled photo. It is on the disk."""

    person: _PersonId
    photo_id: int
    is_new: Annotated[bool, Field(description="False if the person had this photo already.")]
    doubt: Annotated[str | None, Field(description="A consistency warning, if skip_doubtful is false.")]
    face: FaceResult


class PeopleResult(TypedDict):
    """The enrolled people."""

    people: Annotated[list[_PersonId], Field(description="Every id, sorted.")]


class RemoveResult(TypedDict):
    """A removal. The person's data is erased from the gallery's file."""

    removed: str


class ReasonResult(TypedDict):
    """A failed check."""

    fault: Annotated[str, Field(description="The check's name, such as blurred.")]
    status: Status
    detail: Annotated[str, Field(description="A measurement or an explanation. It may be empty.")]
    advice: str


class CardResult(TypedDict):
    """The checks of one card."""

    status: Status
    reasons: Annotated[list[ReasonResult], Field(description="The most severe is first.")]
    advice: Annotated[str, Field(description="A text for the person in the photo. It is empty if status is ok.")]
    notice: Annotated[str | None, Field(description="The issuer's restriction on who may take the photo.")]
    card: Annotated[str | None, Field(description="With include_card, the JPEG file as a data: URI.")]
    face: FaceResult


class HealthResult(TypedDict):
    """The server is running."""

    status: Literal["ok"]
    version: str


class ErrorResult(TypedDict):
    """An error."""

    code: Annotated[str, Field(description="A stable identifier, such as no_face.")]
    error: Annotated[str, Field(description="The cause in words.")]
