"""The stored state of a cards directory: the schema of state database format 3.

Every struct field declares its stored name, and named tuples are stored by position, so renaming an attribute changes
no file. Changing a stored name, or the order of a named tuple, needs a migration.
"""

import copy
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Self

from msgspec import Struct, field, structs

from ...imaging.geometry import Point
from ...localization import Face, Pipeline
from ..faults import Fault, Reason, Status
from ..formats import Format, Range
from ..framing import Framing

type Color = tuple[int, ...]
type CardSize = tuple[int, int, float | None]
"""Width and height in pixels, and resolution in dpi."""
type Measurement = bool | int | float | tuple[float, ...]
type OutputKind = Literal["card", "sheet", "combined sheet", "report", "retouched", "withdrawn"]


class EyePositions(NamedTuple):
    """Eye centers in pixels, in the image after a counterclockwise rotation by `rotation` degrees."""

    left_x: float
    left_y: float
    right_x: float
    right_y: float
    rotation: int

    @classmethod
    def from_face(cls, face: Face) -> Self:
        """Return the eye centers and rotation of `face`."""
        return cls(*face.left_eye, *face.right_eye, face.rotation)

    @property
    def points(self) -> tuple[Point, Point]:
        """The left and the right eye as (x, y)."""
        return (self.left_x, self.left_y), (self.right_x, self.right_y)

    def to_face(self) -> Face:
        """Return a `Face` with these eyes."""
        return Face.from_eyes(*self.points, rotation=self.rotation)


def is_same_face(first: EyePositions | None, second: EyePositions | None) -> bool:
    """Return whether two eye pairs in one image have the same rotation and lie within one eye distance."""
    if not (first and second and first.rotation == second.rotation):
        return False
    return math.dist(first.points[0], second.points[0]) < math.dist(*first.points)


class Person(NamedTuple):
    """A row of the roster."""

    id: str
    name: str = ""
    email: str = ""


class SheetSpec(NamedTuple):
    """The paper name and the file suffix of the per-card sheets."""

    paper: str
    suffix: str


class StoredFormat(Struct, frozen=True):
    """The stored form of a `Format`, with the same attributes."""

    size: tuple[int, int] = field(name="size")
    dpi: float | None = field(name="dpi")
    eye_line: float = field(name="eye_line")
    head: float | None = field(name="head")
    head_range: Range = field(name="head_range")
    eye_range: Range = field(name="eye_range")
    crown_range: Range = field(name="crown_range")
    checks: tuple[str, ...] = field(name="checks")
    face_width: float | None = field(name="face_width", default=None)
    kb_range: Range | None = field(name="kb_range", default=None)

    @classmethod
    def from_format(cls, format: Format) -> Self:
        """Return the stored form of `format`."""
        values: dict[str, Any] = {name: getattr(format, name) for name in cls.__struct_fields__}
        values["checks"] = tuple(sorted(map(str, format.checks)))
        return cls(**values)

    def to_format(self) -> Format:
        """Return the `Format`."""
        values: dict[str, Any] = {name: getattr(self, name) for name in self.__struct_fields__}
        values["checks"] = frozenset(self.checks)
        return Format(**values)


class RenderOptions(Struct, frozen=True):
    """The options of a run. They are stored so that a review renders a card exactly as the run did."""

    format: StoredFormat = field(name="format")
    fill: str | Color | None = field(name="fill")
    background: Color | None = field(name="background")
    max_kb: float | None = field(name="max_kb")
    pipeline: Pipeline = field(name="pipeline")
    appearance_path: str | None = field(name="appearance")
    sheet: SheetSpec | None = field(name="sheet", default=None)
    combined_sheet_paper: str | None = field(name="combined_sheet", default=None)
    matte_model: str | None = field(name="matte_model", default=None)
    """An absolute path or a URL, with its options."""

    @property
    def card_size(self) -> CardSize:
        """The size of every card."""
        return *self.format.size, self.format.dpi

    @property
    def proportions(self) -> str:
        """A key that is equal for the formats between which a manual framing carries over."""
        return f"{self.format.size[0] / self.format.size[1]:.2f} {self.format.head}"


class UploadInfo(Struct, frozen=True):
    """An upload's file."""

    source: str = field(name="source")
    """The POSIX path relative to the cards directory."""
    relative_path: str = field(name="relative_path")
    """The POSIX path relative to the input directory that contains it."""
    digest: str = field(name="digest", default="")
    """Empty if the file has never been read."""
    modified_time: float = field(name="modified_time", default=0.0)
    """In seconds since the epoch."""
    is_in_last_run: bool = field(name="in_last_run", default=True)


class RenderResult(Struct, frozen=True):
    """An upload's card and measurements. The image digests are keys of the state database's images, or empty."""

    settings_digest: str = field(name="settings", default="")
    """A digest of every input other than the upload."""
    card_digest: str = field(name="card", default="")
    card_preview_digest: str = field(name="card_preview", default="")
    photo_preview_digest: str = field(name="photo_preview", default="")
    card_size: CardSize | None = field(name="card_size", default=None)
    reasons: tuple[Reason, ...] = field(name="reasons", default=())
    image_size_wh: tuple[int, int] | None = field(name="image_size", default=None)
    """After the rotation in `eyes`."""
    eyes: EyePositions | None = field(name="eyes", default=None)
    mouth: Point | None = field(name="mouth", default=None)
    framing: Framing | None = field(name="framing", default=None)
    head_mm: float | None = field(name="head_mm", default=None)
    measurements: dict[str, Measurement] = field(name="measurements", default_factory=dict)
    """The fields of `Quality`, which are also columns of the report."""

    @property
    def image_digests(self) -> tuple[str, str, str]:
        """The digests of the card and of both previews."""
        return self.card_digest, self.card_preview_digest, self.photo_preview_digest


class Ownership(Struct, frozen=True):
    """Whose photo an upload is."""

    person_ids: tuple[str, ...] = field(name="ids", default=())
    """The ids that it belongs to under the current roster."""
    last_person_ids: tuple[str, ...] = field(name="last_ids", default=())
    """The last non-empty `person_ids`, which outlast a run with another roster."""
    person_name: str = field(name="name", default="")
    """The first name that a roster had for its id since the upload got that id."""
    assigned_id: str = field(name="assigned_id", default="")
    """The id that a reviewer chose."""


class IdentityCheck(Struct, frozen=True):
    """The comparison of one face of an upload with the gallery and the other uploads. It holds for that id and face."""

    person_id: str = field(name="id")
    eyes: EyePositions | None = field(name="eyes")
    reasons: tuple[Reason, ...] = field(name="reasons", default=())
    duplicate_face_ids: tuple[str, ...] = field(name="duplicate_face_ids", default=())


class ReviewDecision(Struct, frozen=True):
    """A reviewer's status, with the circumstances that limit an approval."""

    status: Status = field(name="verdict")
    person_id: str = field(name="id", default="")
    person_name: str = field(name="name", default="")
    eyes: EyePositions | None = field(name="eyes", default=None)
    accepted_faults: tuple[Fault, ...] = field(name="accepted_faults", default=())
    """The identity faults that the reviewer was shown."""
    refusal_faults: tuple[Fault, ...] = field(name="refusal_faults", default=())
    refusal_note: str = field(name="refusal_note", default="")


class Adjustments(Struct, frozen=True):
    """A user's corrections of the geometry."""

    typed_eyes: EyePositions | None = field(name="typed_eyes", default=None)
    """From a table."""
    placed_eyes: EyePositions | None = field(name="placed_eyes", default=None)
    """From the review page."""
    framing: Framing | None = field(name="framing", default=None)
    framing_proportions: str = field(name="framing_proportions", default="")

    @property
    def eyes(self) -> EyePositions | None:
        """The eyes that replace the detected ones."""
        return self.placed_eyes or self.typed_eyes

    def get_framing(self, options: RenderOptions) -> Framing | None:
        """Return the manual framing, if it was made for a format with the proportions of `options`."""
        return self.framing if self.framing_proportions == options.proportions else None


class ReportRow(Struct, frozen=True):
    """The editable cells of an upload's row in an edited report, as they were last read."""

    written: str = field(name="written")
    status: Status | None = field(name="verdict")
    eyes: EyePositions | None = field(name="eyes")


class UploadRecord(Struct):
    """Everything that is stored about one upload. Its parts are immutable, so a shallow copy is a snapshot."""

    id: int = field(name="id")
    """Stable when the file is moved or replaced."""
    upload: UploadInfo = field(name="upload")
    render: RenderResult = field(name="render", default_factory=RenderResult)
    failure: Reason | None = field(name="failure", default=None)
    """Why the last run rendered no card. `render` may then be an earlier run's."""
    ownership: Ownership = field(name="ownership", default=Ownership())
    identity: IdentityCheck | None = field(name="identity", default=None)
    duplicates_erased_person: bool = field(name="duplicates_erased", default=False)
    """Whether a person who has been erased had the same file."""
    decision: ReviewDecision | None = field(name="decision", default=None)
    adjustments: Adjustments = field(name="adjustments", default=Adjustments())
    edit_count: int = field(name="edit_count", default=0)
    """The number of changes to the decision or the eyes. It tells a newer report's row from an older one's."""
    report_rows: dict[str, ReportRow] = field(name="report_rows", default_factory=dict)
    """By the name of the report. The dictionary is replaced, never modified."""
    card_name: str = field(name="card_name", default="")
    """The path of its card in a directory without a roster."""
    conflicting_name: str = field(name="conflicting_name", default="")
    """The path of a file that facewarp did not write, and that occupies the path of its card or sheet."""
    plot_paths: tuple[str, ...] = field(name="plots", default=())
    """Relative to the cards directory."""

    @property
    def owner_id(self) -> str:
        """The id that it belongs to, or an empty string unless there is exactly one."""
        return self.ownership.person_ids[0] if len(self.ownership.person_ids) == 1 else ""

    def set_typed_eyes(self, eyes: EyePositions | None) -> None:
        """Store eyes from a table. New ones supersede the eyes and the framing from the review page."""
        previous = self.adjustments
        self.edit_count += eyes != previous.typed_eyes
        if eyes and eyes not in (previous.typed_eyes, previous.placed_eyes):
            self.adjustments = Adjustments(typed_eyes=eyes)
        else:
            self.adjustments = copy.replace(previous, typed_eyes=eyes)

    def set_owners(self, person_ids: tuple[str, ...], roster: dict[str, Person]) -> None:
        """Give the upload to `person_ids`, which are keys of `roster`."""
        previous = self.ownership
        self.ownership = copy.replace(previous, person_ids=person_ids)
        if not person_ids:
            return
        name = roster[self.owner_id].name if self.owner_id else ""
        if not (previous.person_name and person_ids == previous.last_person_ids):
            self.ownership = copy.replace(self.ownership, last_person_ids=person_ids, person_name=name)
        if self.decision and not self.decision.person_id:  # a decision from before the upload had an id
            self.decision = copy.replace(self.decision, person_id=self.owner_id, person_name=name)

    def discard_images(self) -> None:
        """Drop the card and the previews, but keep the user's decision and adjustments."""
        self.render = copy.replace(
            self.render, settings_digest="", card_digest="", card_preview_digest="", photo_preview_digest=""
        )


class OutputFile(Struct, frozen=True):
    """A file in the directory that facewarp wrote, or is about to write."""

    kind: OutputKind = field(name="kind")
    record_id: int | None = field(name="record", default=None)
    content_key: str = field(name="content", default="")
    """A digest of what the file shows. Empty until the write is known to be complete."""
    file_digests: tuple[str, ...] = field(name="digests", default=())
    """A file with any other digest has been modified by the user."""


class PendingErasure(Struct, frozen=True):
    """What remains to be removed from the files after people's records were deleted."""

    names: tuple[str, ...] = field(name="names")
    """The arguments of `erase`."""
    person_ids: tuple[str, ...] = field(name="ids")
    uploads: dict[int, UploadInfo] = field(name="uploads")
    """By record id."""
    plot_paths: tuple[str, ...] = field(name="plots")
    encoding: str | None = field(name="encoding")


class DirectoryInfo(Struct, frozen=True):
    """The settings of the last completed run, and unfinished work."""

    options: RenderOptions | None = field(name="options", default=None)
    roster: tuple[Person, ...] | None = field(name="roster", default=None)
    roster_path: str | None = field(name="roster_path", default=None)
    gallery_path: str | None = field(name="gallery_path", default=None)
    checks_identity: bool = field(name="checks_identity", default=False)
    """Whether any run had a gallery."""
    has_incomplete_run: bool = field(name="incomplete_run", default=False)
    """Set by the migration of a format 2 state database, whose records an interrupted run left half updated."""
    pending_erasure: PendingErasure | None = field(name="pending_erasure", default=None)


@dataclasses.dataclass
class DirectoryState:
    """The content of a state database, apart from the images."""

    info: DirectoryInfo = dataclasses.field(default_factory=DirectoryInfo)
    records: dict[int, UploadRecord] = dataclasses.field(default_factory=dict)
    """By record id."""
    outputs: dict[str, OutputFile] = dataclasses.field(default_factory=dict)
    """By POSIX path relative to the directory."""
    staged_records: dict[str, UploadRecord] = dataclasses.field(default_factory=dict)
    """The renders of a run that has not completed, by `make_render_key`. They are a cache, and affect no status."""

    def copy(self) -> DirectoryState:
        """Return a copy that is independent of later changes."""
        records = {record_id: structs.replace(record) for record_id, record in self.records.items()}
        return DirectoryState(self.info, records, dict(self.outputs), dict(self.staged_records))

    def index_roster(self) -> dict[str, Person]:
        """Return the roster's rows by id."""
        return {person.id: person for person in self.info.roster or ()}

    def iter_all_records(self) -> Iterator[UploadRecord]:
        """Yield the records, and then the staged ones."""
        yield from self.records.values()
        yield from self.staged_records.values()


def make_render_key(upload_digest: str, settings_digest: str) -> str:
    """Return a key that is equal for renders with the same result."""
    return f"{upload_digest} {settings_digest}"
