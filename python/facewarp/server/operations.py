"""The API's operations. Each calls one library function, and its docstring is published in the OpenAPI document.

An image reaches the library only as bytes, which it never interprets as a path.
"""

import contextlib
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Annotated

import fastapi

from .. import cards
from ..cards.faults import compose_advice
from ..errors import FacewarpError, LimitError, NotEnrolledError
from ..gallery import Entry, Gallery, Match, compare
from ..gallery.person import PersonId, decode_metadata
from ..io.html import encode_data_uri
from ..localization import Face, locate_all
from ..recognition.external import Embedder
from . import schemas

_MAX_CARD_SIDE = 4096
_MAX_SOURCE_LENGTH = 255


@dataclass(frozen=True)
class Operations:
    """The operations on `gallery`. `embedder` is its external embedding model, which `compare_photos` also uses."""

    gallery: Gallery
    embedder: Embedder | None

    def enroll_photo(self, form: Annotated[schemas.EnrollForm, fastapi.File()]) -> schemas.EnrollResult:
        """Enroll a photo. Repeating the request changes nothing."""
        person: PersonId = form.person
        with contextlib.suppress(NotEnrolledError):  # A form has only text, so "7" also denotes an enrolled integer 7.
            person = self.gallery.photos(person)[0].person
        entry = Entry(
            person,
            form.photo.file.read(),
            name=form.name,
            source=PureWindowsPath(form.photo.filename or "").name[:_MAX_SOURCE_LENGTH],
            metadata=decode_metadata(form.metadata),
        )
        (result,) = self.gallery.add_all(
            [entry], strict=form.strict, skip_doubtful=form.skip_doubtful, **form.detection_options
        )
        if isinstance(result, FacewarpError):
            raise result
        return {
            "person": result.photo.person,
            "photo_id": result.photo.id,
            "is_new": result.is_new,
            "doubt": result.doubt,
            "face": _format_face(result.face),
        }

    def identify_faces(self, form: Annotated[schemas.IdentifyForm, fastapi.File()]) -> schemas.IdentifyResult:
        """Identify every face in a photo (1:N, open set)."""
        matches = self.gallery.identify_all(form.photo.file.read(), top=form.top, **form.detection_options)
        return {"matches": [_format_match(match) for match in matches]}

    def verify_person(self, form: Annotated[schemas.VerifyForm, fastapi.File()]) -> schemas.VerificationResult:
        """Decide whether a photo's main face is the claimed person. The result reveals nobody else."""
        match = self.gallery.verify(form.person, form.photo.file.read(), **form.detection_options)
        return {"same": bool(match), **_format_decision(match)}

    def compare_photos(self, form: Annotated[schemas.CompareForm, fastapi.File()]) -> schemas.VerificationResult:
        """Decide whether two photos show one person. The result's face is in the second photo."""
        match = compare(
            form.first.file.read(),
            form.second.file.read(),
            self.embedder,
            false_accept_rate=self.gallery.false_accept_rate,
            **form.detection_options,
        )
        return {"same": bool(match), **_format_decision(match)}

    def locate_faces(self, form: Annotated[schemas.PhotoForm, fastapi.File()]) -> schemas.LocateResult:
        """Detect every face in a photo."""
        return {"faces": [_format_face(face) for face in locate_all(form.photo.file.read(), **form.detection_options)]}

    def check_card(self, form: Annotated[schemas.CardForm, fastapi.File()]) -> schemas.CardResult:
        """Check a photo for an ID card, and optionally return the card. Nothing is stored."""
        card_format = cards.card_format(form.format, ignore=form.ignore)
        if max(card_format.size) > _MAX_CARD_SIDE:
            raise LimitError(f"format must have at most {_MAX_CARD_SIDE} pixels a side, got {max(card_format.size)}")
        card = cards.make_card(form.photo.file.read(), card_format, background=form.background)
        return {
            "status": card.status,
            "reasons": [
                {"fault": reason.fault, "status": reason.status, "detail": reason.detail, "advice": reason.advice}
                for reason in card.reasons
            ],
            "advice": compose_advice(reason.fault for reason in card.reasons),
            "notice": card_format.notice,
            "card": encode_data_uri(card.encode()) if form.include_card else None,
            "face": _format_face(card.face),
        }

    def list_people(self) -> schemas.PeopleResult:
        """List the enrolled people."""
        return {"people": self.gallery.people}

    def remove_person(
        self, person: Annotated[str, fastapi.Path(description="The person's id, percent-encoded.")]
    ) -> schemas.RemoveResult:
        """Erase a person and their photos. Other requests wait while the gallery's file is rewritten."""
        self.gallery.remove(person)
        return {"removed": person}


def _format_face(face: Face) -> schemas.FaceResult:
    return {
        "bbox": [int(value) for value in face.bbox],
        "landmarks": face.landmarks.round(2).tolist(),
        "confidence": float(face.confidence),
        "yaw": float(face.yaw),
        "rotation": face.rotation,
    }


def _format_decision(match: Match) -> schemas.Decision:
    return {
        "status": match.status,
        "score": match.score,
        "threshold": match.threshold,
        "reason": match.reason,
        "face": _format_face(match.face),
    }


def _format_match(match: Match) -> schemas.MatchResult:
    return {
        "person": match.person,
        "name": match.name,
        "metadata": match.metadata,
        **_format_decision(match),
        "candidates": [
            {"person": candidate.person, "name": candidate.name, "score": candidate.score, "source": candidate.source}
            for candidate in match.candidates
        ],
    }
