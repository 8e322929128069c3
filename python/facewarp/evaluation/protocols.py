"""Tasks read from data sets in their published layouts. Files are matched by name, at any depth."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from .._validation import validate_choice, validate_path
from ..datasets.eye_annotations import EYE_COLUMNS
from ..errors import InputError, MissingFileError
from ..imaging.geometry import to_xy
from ..io import discovery, images, tables
from ..io.pts import read_pts
from ..localization.face import validate_eyes
from . import published
from .tasks import CropMode, EyeAnnotation, PublishedRates, Sample, Task, parse_eyes

type _ImageIndex = dict[str, dict[int, Path]]  # by person and image number

_IMAGE_SUFFIX = r"\.(?:raw|bmp|png|jpe?g|p[gp]m|tiff?)"

_AR_STEM = r"([mwf])-0*(\d+)-0*(\d+)"
_AR_SESSION_SIZE = 13
_AR_PERSON_COUNT = 110
_AR_LANDMARK_COUNT = 22
_AR_SESSION_2_GROUPS = {
    14: "neutral",
    **dict.fromkeys((15, 16, 17), "expression"),
    **dict.fromkeys((18, 19, 20), "light"),
}

_PIE_NEUTRAL_STEM = r"(\d{5})/expression/n_w_(\d\d)"
_PIE_ANY_STEM = r"(\d{5})/(?:expression|illum|lights|talking)/.+"
_PIE_FRONTAL_CAMERA = 27
_PIE_PROBE_CAMERAS = 22, 2, 25, 37, 5, 7, 9, 29, 11, 14, 31, 34  # from one profile to the other
_PIE_PERSON_COUNT = 68

_IMM_LANDMARK_COUNT = 58
_IMM_EYE_CONTOURS = slice(13, 21), slice(21, 29)


def read_protocol(name: str, folder: discovery.PathLike, *, crops: bool = False, encoding: str | None = None) -> Task:
    """Read the task that a protocol defines on a data set.

    Parameters
    ----------
    name : str
        A key of `PROTOCOLS`, such as "ar-occlusion".
    folder : str or path
        The data set's directory. An ``eyes.csv`` in it supplies eye annotations.
    crops : bool
        Whether the images are face crops already, so that no detection is needed.
    encoding : str, optional
        The encoding of an ``eyes.csv`` that is not Unicode.

    Returns
    -------
    Task

    Raises
    ------
    InputError
        If `name` is unknown, or the directory doesn't have the protocol's layout.
    MissingFileError
        If the directory doesn't exist.
    """
    validate_choice("the protocol", name, PROTOCOLS)
    directory = validate_path("folder", folder).absolute()
    if not directory.is_dir():
        raise MissingFileError(f"{folder}: no such directory")
    task = PROTOCOLS[name](directory)
    unreadable = [path for path in discovery.walk_files(directory) if path.is_dir()]
    task = dataclasses.replace(task, name=name, notes=task.notes + _make_note("Unreadable directories", unreadable))
    if not crops:
        return _attach_eyes(task, directory / "eyes.csv", encoding) if task.framing == "eyes" else task
    if not task.gallery:
        raise InputError(f"the protocol {name} works on whole photos, not on crops")
    return _add_difference(dataclasses.replace(task, kind="crops", framing="whole"), "given crops")


def read_bioid_eyes(path: Path, image_path: Path) -> EyeAnnotation:
    """Read the pupils from an ``.eye`` file: a comment line, then x and y of each pupil."""
    match _read_numeric_lines(path):
        case [[x1, y1, x2, y2]]:
            return _order_eyes(path, complex(x1, y1), complex(x2, y2))
    raise InputError(f"{path}: an .eye file must hold one line of four numbers")


def read_imm_eyes(path: Path, image_path: Path) -> EyeAnnotation:
    """Read the centers of the eye contours from an ``.asf`` file, whose coordinates are fractions of the image size."""
    fractions = [row[2:4] for row in _read_numeric_lines(path) if len(row) >= 7]
    if len(fractions) != _IMM_LANDMARK_COUNT:
        raise InputError(f"{path}: an IMM .asf file must have {_IMM_LANDMARK_COUNT} points, got {len(fractions)}")
    height, width = images.read_image(image_path).shape[:2]
    points = np.dot(fractions, (width, 1j * height))
    return _order_eyes(path, *(points[contour].mean() for contour in _IMM_EYE_CONTOURS))


def read_ar_eyes(path: Path, image_path: Path) -> EyeAnnotation:
    """Read the pupils from a ``.pts`` file of FGnet's annotations of the AR database."""
    points = read_pts(path)
    if len(points) != _AR_LANDMARK_COUNT:
        raise InputError(f"{path}: an AR .pts file must have {_AR_LANDMARK_COUNT} points, got {len(points)}")
    return _order_eyes(path, points[0], points[1])


def _read_numeric_lines(path: Path) -> list[list[float]]:
    rows = []
    for line in tables.read_text(path).splitlines():
        try:
            rows.append([float(word) for word in line.split()])
        except ValueError:
            continue
    return [row for row in rows if row]


def _order_eyes(path: Path, first: complex, second: complex) -> EyeAnnotation:
    """Put the image-left eye first. Some data sets list the subject's left eye first, but all faces are upright."""
    left, right = sorted([to_xy(first), to_xy(second)])
    try:
        validate_eyes((left, right))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return left, right


def _add_difference(task: Task, difference: str) -> Task:
    return dataclasses.replace(task, differences=(*task.differences, difference))


def _attach_eyes(task: Task, table_path: Path, encoding: str | None) -> Task:
    if not table_path.is_file():
        return _add_difference(task, "located eyes")
    rows = tables.read_table(table_path, ["file", *EYE_COLUMNS], encoding=encoding)
    eyes = {row.get_path("file"): parse_eyes(row) for row in rows}
    gallery, probes = (
        tuple(dataclasses.replace(sample, eyes=eyes.get(sample.path)) for sample in samples)
        for samples in (task.gallery, task.probes)
    )
    image_count = len(gallery) + len(probes)
    annotated_count = sum(sample.eyes is not None for sample in gallery + probes)
    note = f"{table_path.name} gives the eyes of {annotated_count} of the {image_count} images."
    task = dataclasses.replace(task, gallery=gallery, probes=probes, notes=(*task.notes, note))
    return task if annotated_count == image_count else _add_difference(task, "some located eyes")


def _find_files(directory: Path, pattern: str) -> Iterator[tuple[tuple[str, ...], Path]]:
    """Yield the match groups and the path of each file whose lowercase path ends in `pattern`."""
    regex = re.compile(f"/{pattern}$")
    for path in discovery.walk_files(directory):
        if match := regex.search(path.as_posix().lower()):
            yield match.groups(), path


def _make_note(title: str, paths: list[Path]) -> tuple[str, ...]:
    return (f"{title}: {discovery.format_paths(paths)}.",) if paths else ()


def _describe_size_difference(actual: int, expected: int, unit: str) -> tuple[str, ...]:
    return () if actual == expected else (f"{actual} {unit}, not {expected}",)


def _build_closed_set_task(
    directory: Path,
    index: _ImageIndex,
    gallery_numbers: list[int],
    probe_groups: Mapping[int, str],
    *,
    example_name: str,
    paper_person_count: int,
    poses: Mapping[int, str] | None = None,
) -> Task:
    """As in the paper, only the people who have every image take part."""
    people = [person for person in sorted(index) if {*gallery_numbers, *probe_groups} <= index[person].keys()]
    if not people:
        raise InputError(
            f"{directory}: nobody has all the images of this protocol, which are named like {example_name}"
        )
    excluded_count = len(index) - len(people)
    return Task(
        "",
        "crops",
        probes=tuple(
            Sample(index[person][number], person, group, pose=poses[number] if poses else "")
            for person in people
            for number, group in probe_groups.items()
        ),
        gallery=tuple(Sample(index[person][number], person) for person in people for number in gallery_numbers),
        notes=(f"People excluded for a missing image: {excluded_count}.",) if excluded_count else (),
        differences=_describe_size_difference(len(people), paper_person_count, "people"),
    )


def _read_ar(
    gallery_numbers: list[int],
    probe_groups: Mapping[int, str],
    framing: CropMode,
    rates: PublishedRates,
    directory: Path,
    rates_without_threshold: PublishedRates | None = None,
) -> Task:
    index: _ImageIndex = {}
    for (sex, person, number), path in _find_files(directory, _AR_STEM + _IMAGE_SUFFIX):
        index.setdefault(f"{sex}-{person:0>3}", {}).setdefault(int(number), path)
    task = _build_closed_set_task(
        directory,
        index,
        gallery_numbers,
        probe_groups,
        example_name="m-001-1.raw or W-012-14.bmp",
        paper_person_count=_AR_PERSON_COUNT,
    )
    return dataclasses.replace(
        task, framing=framing, published=rates, published_without_threshold=rates_without_threshold or {}
    )


def _expand_ar_sessions(**session_1_numbers: int) -> dict[int, str]:
    return {
        number + _AR_SESSION_SIZE * session: f"{group}-{1 + session}"
        for session in (0, 1)
        for group, number in session_1_numbers.items()
    }


def _read_pie(directory: Path) -> Task:
    index: _ImageIndex = {person: {} for (person,), _ in _find_files(directory, _PIE_ANY_STEM + _IMAGE_SUFFIX)}
    for (person, camera), path in _find_files(directory, _PIE_NEUTRAL_STEM + _IMAGE_SUFFIX):
        index[person].setdefault(int(camera), path)
    near_frontal, near_profile = published.POSE_GROUPS
    task = _build_closed_set_task(
        directory,
        index,
        [_PIE_FRONTAL_CAMERA],
        {camera: near_frontal if camera in _PIE_PROBE_CAMERAS[3:-3] else near_profile for camera in _PIE_PROBE_CAMERAS},
        example_name="04000/expression/N_W_27.ppm",
        paper_person_count=_PIE_PERSON_COUNT,
        poses={camera: f"c{camera:02}" for camera in _PIE_PROBE_CAMERAS},
    )
    return dataclasses.replace(task, framing="eyes", published=published.PIE_POSE, pose=True)


def _read_eye_task(
    stem_pattern: str,
    suffix: str,
    read_eyes: Callable[[Path, Path], EyeAnnotation],
    rates: PublishedRates,
    paper_image_count: int,
    directory: Path,
) -> Task:
    image_paths = dict(_find_files(directory, stem_pattern + _IMAGE_SUFFIX))
    annotation_paths = dict(_find_files(directory, stem_pattern + re.escape(suffix)))
    probes = tuple(
        Sample(image_paths[key], eyes=read_eyes(path, image_paths[key]))
        for key, path in annotation_paths.items()
        if key in image_paths
    )
    if not probes:
        counts = f"{len(image_paths)} images and {len(annotation_paths)} {suffix} files"
        raise InputError(f"{directory}: no image has its {suffix} file ({counts} are named as in this data set)")
    differences = _describe_size_difference(len(probes), paper_image_count, "images")
    return Task("", "eyes", probes, published=rates, differences=differences)


def _read_lfw(directory: Path) -> Task:
    pairs_path = next(
        (path for parent in (directory, directory.parent) if (path := parent / "pairs.txt").is_file()), None
    )
    if pairs_path is None:
        raise MissingFileError(f"{directory}: pairs.txt is neither in this directory nor beside it")
    image_paths: dict[tuple[str, ...], Path] = {}
    for key, path in _find_files(directory, r"([^/]+)_0*(\d+)" + _IMAGE_SUFFIX):
        image_paths.setdefault(key, path)
    text = tables.read_text(pairs_path)
    lines = [(number, words) for number, line in enumerate(text.splitlines(), 1) if (words := line.split())]
    counts = lines[0][1] if lines else []
    if len(counts) not in (1, 2) or not all(re.fullmatch(r"[1-9]\d{0,8}", count) for count in counts) or not lines[1:]:
        raise InputError(f"{pairs_path}: the first line must give the number of folds and of pairs, and pairs follow")

    def get_sample(line: int, person: str, number: str) -> Sample:
        if not (path := image_paths.get((person.lower(), number.lstrip("0")))):
            raise InputError(
                f"{pairs_path}, line {line}: there is no image {person}_{number:0>4}.jpg under {directory}"
            )
        return Sample(path, person)

    probes = []
    for index, (line, words) in enumerate(lines[1:]):
        if len(words) not in (3, 4):
            raise InputError(f"{pairs_path}, line {line}: a pair must be 'name n1 n2' or 'name1 n1 name2 n2'")
        is_mated = len(words) == 3
        first = get_sample(line, *words[:2])
        second = get_sample(line, words[0] if is_mated else words[2], words[-1])
        fold = index // (2 * int(counts[-1]))
        probes.append(dataclasses.replace(second, group="same" if is_mated else "different", partner=first, fold=fold))
    return Task("", "pairs", tuple(probes))


def _read_person_directories(directory: Path) -> Task:
    gallery: dict[str, Sample] = {}
    probes = []
    photos, skipped = discovery.list_inputs(directory)
    for photo in photos:
        person, *subpath = photo.relative.parts
        if not subpath:
            continue
        # A file that is known to be unreadable becomes a probe, whose failure doesn't end the run.
        is_unsupported = photo.path.suffix[1:].lower() in discovery.UNSUPPORTED_SUFFIXES
        if person in gallery or is_unsupported or not photo.path.is_file():
            probes.append(Sample(photo.path, person))
        else:
            gallery[person] = Sample(photo.path, person)
    if not (probes and gallery):
        raise InputError(f"{directory}: expected a directory for each person, and at least one with two photos")
    unlabeled = [photo.relative for photo in photos if len(photo.relative.parts) == 1 and photo.path.is_file()]
    notes = _make_note("Excluded, as they are in no person's directory", unlabeled)
    notes += _make_note("Skipped, as they are not photos", [f.relative for f in skipped if f.path.name != "eyes.csv"])
    return Task("", "photos", tuple(probes), tuple(gallery.values()), "eyes", notes=notes)


PROTOCOLS: Mapping[str, Callable[[Path], Task]] = {
    "ar-occlusion": partial(
        _read_ar,
        [1],
        _expand_ar_sessions(sunglasses=8, scarf=11),
        "eyes",
        published.AR_OCCLUSION,
        rates_without_threshold=published.AR_OCCLUSION_WITHOUT_THRESHOLD,
    ),
    "ar-expression": partial(
        _read_ar, [1], _expand_ar_sessions(smile=2, anger=3, scream=4), "eyes", published.AR_EXPRESSION
    ),
    "ar-detected": partial(_read_ar, [*range(1, 8)], _AR_SESSION_2_GROUPS, "box", published.AR_DETECTED),
    "pie-pose": _read_pie,
    "bioid-eyes": partial(_read_eye_task, r"bioid_(\d+)", ".eye", read_bioid_eyes, published.BIOID_EYES, 1521),
    "imm-eyes": partial(_read_eye_task, r"(\d\d-\d[mf])", ".asf", read_imm_eyes, published.IMM_EYES, 240),
    "ar-eyes": partial(_read_eye_task, _AR_STEM, ".pts", read_ar_eyes, published.AR_EYES, 509),
    "lfw-pairs": _read_lfw,
    "folders": _read_person_directories,
}
