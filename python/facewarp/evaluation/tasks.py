"""Evaluation tasks, and the reader of task files."""

import collections
import dataclasses
import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from .._validation import validate_integer, validate_path
from ..datasets.eye_annotations import EYE_COLUMNS
from ..datasets.roster import COLUMN_ALIASES, NAME_COLUMNS, parse_full_name
from ..errors import ImageError, InputError
from ..imaging.geometry import Point
from ..io import discovery, images, tables
from ..localization.face import Face

type TaskKind = Literal["crops", "photos", "eyes", "pairs"]
type CropMode = Literal["whole", "eyes", "box"]
type EyeAnnotation = tuple[Point, Point]
type PublishedRates = Mapping[str, Mapping[str, Mapping[str, float]]]
"""Percentages by method, measure and group."""

NON_MATED_GROUP = "stranger"
POOLED_GROUP = "all"

# An id takes precedence over a name, which two people may share. A bare "ID" or "Number" may be only a row number.
_COLUMN_ALIASES = COLUMN_ALIASES | {
    "file": ("path", "file name", "image", *COLUMN_ALIASES["file"]),
    "person": (*(alias for alias in COLUMN_ALIASES["id"] if alias != "number"), "subject id"),
    "name": (*COLUMN_ALIASES["name"], "subject", "identity", "label"),
}
_AR_RAW_SHAPE = (3, 576, 768)


@dataclass(frozen=True)
class Sample:
    """One image and its ground truth.

    Attributes
    ----------
    path : Path
    person : str
    group : str
        Rates are reported for each group. The group "stranger" holds the non-mated probes.
    eyes : ((float, float), (float, float)) or None
        Annotated eyes as (x, y) in pixels, image-left eye first.
    partner : Sample or None
        The other image of a verification pair.
    fold : int
        A pair's cross-validation fold.
    pose : str
        The label of the viewpoint, in a task that reports a rate for each pose.
    """

    path: Path
    person: str = ""
    group: str = ""
    eyes: EyeAnnotation | None = None
    partner: Sample | None = None
    fold: int = 0
    pose: str = ""

    @property
    def is_non_mated(self) -> bool:
        """Whether this is a non-mated probe or an impostor pair."""
        return self.group == NON_MATED_GROUP if self.partner is None else self.partner.person != self.person

    def get_image(self) -> images.ImageLike:
        """Return the path or, for a headerless ``.raw`` file of the AR database, the decoded array."""
        if self.path.suffix.lower() != ".raw":
            return self.path
        byte_count = math.prod(_AR_RAW_SHAPE)
        data = discovery.read_bytes(self.path, byte_count)
        if len(data) < byte_count:
            raise ImageError(f"{self.path}: an AR raw image must have {byte_count:,} bytes, got {len(data):,}")
        return np.frombuffer(data, np.uint8).reshape(_AR_RAW_SHAPE).transpose(1, 2, 0)


@dataclass(frozen=True)
class Task:
    """Probes to identify against a gallery, pairs to verify, or faces whose eyes are to be located.

    Attributes
    ----------
    name : str
    kind : {"crops", "photos", "eyes", "pairs"}
    probes, gallery : tuple of Sample
    framing : {"whole", "eyes", "box"}
        How a classifier's crop is made: the whole image, aligned by the eyes, or the Viola–Jones box.
    pose : bool
        Whether the paper's methods use its configuration for pose variation.
    published : mapping
        The paper's percentages by method, measure and group.
    notes : tuple of str
    differences : tuple of str
        How the task differs from the one behind `published`.
    published_without_threshold : mapping
        The paper's percentages without occlusion handling.
    """

    name: str
    kind: TaskKind
    probes: tuple[Sample, ...] = field(repr=False)
    gallery: tuple[Sample, ...] = field(default=(), repr=False)
    framing: CropMode = "whole"
    pose: bool = False
    published: PublishedRates = field(default_factory=dict, repr=False)
    notes: tuple[str, ...] = ()
    differences: tuple[str, ...] = ()
    published_without_threshold: PublishedRates = field(default_factory=dict, repr=False)

    def subsample(self, every: int) -> Task:
        """Return the task with the first and then every `every`-th probe of each group and pose."""
        step = validate_integer("every", every, 1)
        counts: collections.Counter[tuple[str, str]] = collections.Counter()
        probes = []
        for probe in self.probes:
            if counts[probe.group, probe.pose] % step == 0:
                probes.append(probe)
            counts[probe.group, probe.pose] += 1
        differences = self.differences + ((f"1 probe in {step}",) if step > 1 else ())
        return dataclasses.replace(self, probes=tuple(probes), differences=differences)

    def list_paths(self) -> list[Path]:
        """Return the path of every image that the task reads."""
        partners = [probe.partner for probe in self.probes if probe.partner]
        return [sample.path for sample in (*self.gallery, *self.probes, *partners)]


def read_task(
    path: discovery.PathLike,
    *,
    crops: bool = False,
    headings: Mapping[str, str | None] | None = None,
    encoding: str | None = None,
) -> Task:
    """Read a task file.

    Parameters
    ----------
    path : str or path
        A CSV, .xlsx or .ods table. Its columns are ``file,person,role,group`` for identification, or
        ``file,xl,yl,xr,yr,group`` for eye localization. Image paths are relative to it.
    crops : bool
        Whether the images are face crops already, so that no detection is needed.
    headings : mapping of str to str, optional
        The table's own name for a column, such as ``{"file": "Bild"}``.
    encoding : str, optional
        The encoding of a CSV file that is not Unicode.

    Returns
    -------
    Task

    Raises
    ------
    InputError
        If the table is malformed, names a missing image, or has a mated probe with no gallery row.
    FileError
        If the table can't be read.
    """
    path = validate_path("path", path)
    if path.is_dir():
        raise InputError(f"{path}: a task is a table; a directory needs a protocol, such as 'folders'")
    optional_columns = ["person", *NAME_COLUMNS, "role", "group", *EYE_COLUMNS]
    rows = tables.read_table(path, ["file"], optional_columns, _COLUMN_ALIASES, headings=headings, encoding=encoding)
    if not rows:
        raise InputError(f"{path}: there are no rows under the header")
    if any(row.has_value("role") for row in rows):
        return _parse_identification_task(path, rows, crops)
    if not any(row.has_value(column) for row in rows for column in EYE_COLUMNS):
        raise InputError(f"{path}: a task has the columns file, person and role, or file, xl, yl, xr and yr")
    if crops:
        raise InputError(f"{path}: this task annotates eyes; a task of crops has the columns file, person and role")
    probes = tuple(Sample(_parse_image_path(row), "", _parse_group(row), parse_eyes(row)) for row in rows)
    return Task(path.name, "eyes", probes)


def parse_eyes(row: tables.Row) -> EyeAnnotation:
    """Return the validated eyes in a row's columns xl, yl, xr and yr."""
    xl, yl, xr, yr = map(row.get_number, EYE_COLUMNS)
    try:
        Face.from_eyes((xl, yl), (xr, yr))
    except InputError as error:
        raise row.make_error(str(error)) from error
    return (xl, yl), (xr, yr)


def _parse_identification_task(path: Path, rows: list[tables.Row], crops: bool) -> Task:
    by_role: dict[str, list[tuple[tables.Row, Sample]]] = {"gallery": [], "probe": []}
    for row in rows:
        role = row.get_text("role").casefold()
        if role not in by_role:
            raise row.make_error(f"role must be 'gallery' or 'probe', got {row.get_text('role')!r}")
        group = _parse_group(row)
        # Pasted names can contain other kinds of whitespace.
        person = " ".join((row.get_text("person", "") if "person" in row.cells else parse_full_name(row)).split())
        if not person and (role, group) != ("probe", NON_MATED_GROUP):
            raise row.make_error("the person column is empty")
        eyes = parse_eyes(row) if any(map(row.has_value, EYE_COLUMNS)) else None
        by_role[role].append((row, Sample(_parse_image_path(row), person, group, eyes)))
    for role, members in by_role.items():
        if not members:
            raise InputError(f"{path}: no row has the role {role!r}")
    enrolled = {sample.person for _, sample in by_role["gallery"]}
    for row, probe in by_role["probe"]:
        if probe.is_non_mated and probe.person in enrolled:
            raise row.make_error(f"{probe.person!r} is in the gallery, so the group can't be {NON_MATED_GROUP!r}")
        if not probe.is_non_mated and probe.person not in enrolled:
            suggestions = difflib.get_close_matches(probe.person, enrolled, 1)
            hint = f"did you mean {suggestions[0]!r}? Or" if suggestions else "add one, or"
            raise row.make_error(f"{probe.person!r} has no gallery row: {hint} make the group {NON_MATED_GROUP!r}")
    gallery, probes = (tuple(sample for _, sample in members) for members in by_role.values())
    return Task(path.name, "crops" if crops else "photos", probes, gallery, "whole" if crops else "eyes")


def _parse_image_path(row: tables.Row) -> Path:
    path = row.get_path("file")
    if not path.is_file():
        raise row.make_error(f"there is no file {path}")
    return path.absolute()


def _parse_group(row: tables.Row) -> str:
    group = row.get_text("group", "")
    return NON_MATED_GROUP if group.casefold() == NON_MATED_GROUP else group
