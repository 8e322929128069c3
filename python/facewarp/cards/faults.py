"""The faults that an upload can have, and the advice for the person who sent it."""

import enum
from collections.abc import Iterable
from typing import Literal, NamedTuple

from ..errors import InputError, InputTypeError

type Status = Literal["ok", "review", "reject"]
STATUSES: tuple[Status, ...] = ("reject", "review", "ok")
"""Most severe first."""


class Fault(enum.StrEnum):
    """A failed check. The values appear in reports and in stored records, and compare equal to plain strings."""

    TWO_FACES = "two faces"
    TURNED = "turned"
    TILTED = "tilted"
    LOOKING_AWAY = "looking away"
    EYES_CLOSED = "eyes closed"
    MOUTH_OPEN = "mouth open"
    SUNGLASSES = "sunglasses"
    GLASSES = "glasses"
    GLARE = "glare"
    FACE_COVERED = "face covered"
    HEAD_COVERED = "head covered"
    CUT_OFF = "cut off"
    TIGHT_CROP = "tight crop"
    TOO_SMALL = "too small"
    BLURRED = "blurred"
    PIXELATED = "pixelated"
    TOO_DARK = "too dark"
    TOO_BRIGHT = "too bright"
    UNEVEN_LIGHT = "uneven light"
    NOT_IN_COLOR = "not in colour"
    COLOR_CAST = "colour cast"
    BUSY_BACKGROUND = "busy background"
    DARK_BACKGROUND = "dark background"
    UNCERTAIN_MATTE = "uncertain matte"
    HEAD_SIZE = "head size"
    UNCERTAIN_EYES = "unsure of the eyes"
    NO_PHOTO = "no photo"
    UNREADABLE = "unreadable"
    NO_FACE = "no face"
    NO_CARD = "no card"
    OUTDATED_SIZE = "another size"
    NOT_ON_ROSTER = "not on the roster"
    WRONG_PERSON = "wrong person"
    DUPLICATE_IDENTITY = "somebody else's too"
    IDENTITY_NOT_CHECKED = "identity not checked"
    NAME_CHANGED = "name changed"
    REFUSED = "refused"


CHECKS: dict[str, str] = {
    Fault.TWO_FACES: "Be alone in the photo.",
    Fault.TURNED: "Face the camera squarely, with it at the height of your eyes.",
    Fault.TILTED: "Hold your head and the camera upright.",
    Fault.LOOKING_AWAY: "Look straight into the lens.",
    Fault.EYES_CLOSED: "Keep both eyes open.",
    Fault.MOUTH_OPEN: "Keep your lips together.",
    Fault.SUNGLASSES: "Take off sunglasses and tinted glasses.",
    Fault.GLASSES: "Take off your glasses.",
    Fault.GLARE: "Avoid reflections near your eyes: take off your glasses, or move the light.",
    Fault.FACE_COVERED: "Take off any mask or scarf, and keep hands and hair off your face.",
    Fault.HEAD_COVERED: "Take off any hat or hood, unless you wear it for your religion or health.",
    Fault.CUT_OFF: "Show your whole head, with some room above your hair.",
    Fault.TIGHT_CROP: "Step back, so that there is room round your head and the top of your shoulders shows.",
    Fault.TOO_SMALL: "Come closer, or send the photo at its full size.",
    Fault.BLURRED: "Hold the camera still, and let it focus on your face.",
    Fault.PIXELATED: "Send the original photo, not a screenshot or a compressed copy.",
    Fault.TOO_DARK: "Take the photo in more light.",
    Fault.TOO_BRIGHT: "Move out of direct sun, or further from the flash.",
    Fault.UNEVEN_LIGHT: "Face the light, so that both cheeks are lit alike.",
    Fault.NOT_IN_COLOR: "Send a colour photo, with no filter.",
    Fault.COLOR_CAST: "Take the photo in daylight, with no filter.",
    Fault.BUSY_BACKGROUND: "Stand before a plain wall.",
    Fault.DARK_BACKGROUND: "Stand before a light wall.",
    Fault.UNCERTAIN_MATTE: "Stand before a plain wall that contrasts with your hair and clothes.",
    Fault.HEAD_SIZE: "The office needs to frame this photo again.",
    Fault.UNCERTAIN_EYES: "Make sure that nothing hides your eyes.",
}
"""The advice for each fault of the image itself. A format may disable any of these checks."""
ADVICE = CHECKS | {
    Fault.NO_PHOTO: "Send a photo of yourself.",
    Fault.UNREADABLE: "Send the photo again, as a JPEG or PNG file.",
    Fault.NO_FACE: "Send a photo that shows your face from the front.",
    Fault.NO_CARD: "The office could not make a card of this photo.",
    Fault.OUTDATED_SIZE: "Send your photo again.",
    Fault.NOT_ON_ROSTER: "Name the file by your id.",
    Fault.WRONG_PERSON: "Send a recent photo of yourself.",
    Fault.DUPLICATE_IDENTITY: "Send a photo of yourself.",
    Fault.IDENTITY_NOT_CHECKED: "The office needs to look at this photo.",
    Fault.NAME_CHANGED: "Send a photo of yourself.",
    Fault.REFUSED: "Send another photo.",
}
IDENTITY_FAULTS = frozenset(
    {Fault.WRONG_PERSON, Fault.DUPLICATE_IDENTITY, Fault.IDENTITY_NOT_CHECKED, Fault.NAME_CHANGED}
)
"""Suspicions about whom a photo shows."""
OFFICE_FAULTS = frozenset({Fault.HEAD_SIZE, Fault.NO_CARD, Fault.OUTDATED_SIZE, Fault.NOT_ON_ROSTER})
"""Faults that another photo does not correct."""
REFUSAL_FAULTS = tuple(Fault(fault) for fault in (*CHECKS, Fault.WRONG_PERSON) if fault not in OFFICE_FAULTS)
"""The faults that a reviewer can give as the reason for a refusal."""

# If faults from both sets are present, their advice is contradictory, and one sentence replaces it.
_CONFLICTS = (
    (
        {Fault.TOO_SMALL},
        {Fault.TIGHT_CROP, Fault.CUT_OFF},
        "Send an uncropped photo at its full size, showing your whole head and the top of your shoulders.",
    ),
    (
        {Fault.TOO_DARK, Fault.UNEVEN_LIGHT},
        {Fault.TOO_BRIGHT, Fault.GLARE},
        "Take the photo in soft, even daylight with no flash, and take off any glasses that reflect it.",
    ),
)


class Reason(NamedTuple):
    """One fault of an upload.

    Attributes
    ----------
    fault : Fault
    detail : str
        A measurement or an explanation. It may be empty, and may name other people.
    status : {"review", "reject"}
        The status that this fault alone gives.
    """

    fault: Fault
    detail: str = ""
    status: Status = "review"

    @property
    def advice(self) -> str:
        """A sentence for the person in the photo."""
        return ADVICE[self.fault]

    def __str__(self) -> str:
        return f"{self.fault} ({self.detail})" if self.detail else str(self.fault)


def compute_status(reasons: Iterable[Reason]) -> Status:
    """Return the most severe status among `reasons`, or "ok" if there are none."""
    return min((reason.status for reason in reasons), key=STATUSES.index, default="ok")


def sort_reasons(reasons: Iterable[Reason]) -> tuple[Reason, ...]:
    """Return `reasons` in a stable order, most severe first."""
    return tuple(sorted(reasons, key=lambda reason: STATUSES.index(reason.status)))


def compose_advice(faults: Iterable[Fault]) -> str:
    """Return the advice for all of `faults` as one text, without repetitions or contradictions."""
    sentences = {fault: ADVICE[fault] for fault in faults}
    for first_faults, second_faults, replacement in _CONFLICTS:
        if first_faults & sentences.keys() and second_faults & sentences.keys():
            sentences |= dict.fromkeys((first_faults | second_faults) & sentences.keys(), replacement)
    return " ".join(dict.fromkeys(sentences.values()))


def parse_check_names(names: str | Iterable[str]) -> set[Fault]:
    """Parse the names of checks as users type them, such as "Mouth-open, glare".

    Raises
    ------
    InputError
        If a name is not in `CHECKS`.
    """
    if not isinstance(names, Iterable):
        raise InputTypeError(f"ignore must be a string or an iterable of strings, got {names!r}")
    text = ",".join([names] if isinstance(names, str) else map(str, names)).lower().replace("color", "colour")
    checks = {" ".join(name.replace("-", " ").replace("_", " ").split()) for name in text.split(",")} - {""}
    if unknown := sorted(checks - CHECKS.keys()):
        raise InputError(f"ignore must name checks among {', '.join(CHECKS)}, got {unknown[0]!r}")
    return set(map(Fault, checks))
