"""For each public data set, how the files of its archives become the benchmarks' images and task files."""

import math
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from facewarp.errors import InputError
from facewarp.evaluation.protocols import read_bioid_eyes
from facewarp.io import tables
from facewarp.io.images import read_image
from facewarp.io.pts import read_pts

type Files = Sequence[Path]
type Row = tuple[object, ...]

_TASK_COLUMNS = "file", "person", "role", "group"
_STUDIO_WIDTH = 675
# London's poses: the task's group, and the left edge of the crop in a photo that is 270 pixels wide.
_LONDON_POSES = {
    "01": ("profile", 48),
    "02": ("three-quarter", 66),
    "03": ("", 84),
    "04": ("three-quarter", 102),
    "05": ("profile", 120),
    "07": ("three-quarter-smile", 66),
    "08": ("smile", 84),
    "09": ("three-quarter-smile", 102),
}
_ORL_OCCLUSIONS = {"eyes": slice(36, 64), "mouth": slice(68, 112)}
_FAIRFACE_TRAINING, _FAIRFACE_TESTING = range(1, 40_001), range(2, 5001, 2)


def convert_london(files: Files, data: Path) -> None:
    photos = _match_files(files, r"(\d{3})_(\d\d)\.jpg")
    _convert_studio_photos(
        files, {f"{person}_{pose}": path for (person, pose), path in photos.items()}, data / "london"
    )
    people = sorted({person for person, _ in photos})
    crop_rows, photo_rows = [], []
    for person, pose in (key for key in photos if key[1] in _LONDON_POSES):
        (group, left), name = _LONDON_POSES[pose], f"{person}_{pose}"
        small = _open_image(data / f"london/{name}.jpg").convert("L").resize((270, 270), Image.Resampling.LANCZOS)
        _save_image(small.crop((left, 80, left + 102, 206)), data / f"london-crops/{name}.png")
        crop_rows.append(_make_task_row(f"london-crops/{name}.png", person, group))
        is_enrolled = people.index(person) % 2 == 0
        if pose in ("02", "04", "08") or (pose == "03" and is_enrolled):
            photo_rows.append(_make_task_row(f"london/{name}.jpg", person, group if is_enrolled else "stranger"))
    _write_table(data / "crops-london.csv", _TASK_COLUMNS, crop_rows)
    _write_table(data / "photos-london.csv", _TASK_COLUMNS, photo_rows)


def convert_canada(files: Files, data: Path) -> None:
    photos = _match_files(files, r"canada/(\d{3}[fm])\.jpg")
    _convert_studio_photos(files, {name: path for (name,), path in photos.items()}, data / "canada")


def _convert_studio_photos(files: Files, photos: dict[str, Path], directory: Path) -> None:
    """The photos, reduced. Each WebMorph `.tem` file of landmarks becomes a `.pts` file, which counts from 1."""
    templates = {path.stem: path for path in files if path.suffix == ".tem"}
    for name, path in photos.items():
        image = _open_image(path)
        scale = _STUDIO_WIDTH / image.width
        size = _STUDIO_WIDTH, round(scale * image.height)
        _save_image(image.resize(size, Image.Resampling.LANCZOS), directory / f"{name}.jpg")
        if name in templates:
            count, *lines = tables.read_text(templates[name]).splitlines()
            points = (np.loadtxt(lines[: int(count)]) + 0.5) * scale + 0.5
            header = f"version: 1\nn_points: {len(points)}\n{{"
            np.savetxt(directory / f"{name}.pts", points, "%.2f", header=header, footer="}", comments="")


def convert_orl(files: Files, data: Path) -> None:
    rng, rows = np.random.default_rng(0), []
    for (person, number), path in _match_files(files, r"(s\d+)/(\d+)\.pgm").items():
        _copy_file(path, data / (name := f"orl/{person}/{number}.pgm"))
        rows.append(_make_task_row(name, person, "" if number == "1" else "plain"))
        for part, band in _ORL_OCCLUSIONS.items() if int(number) % 2 == 0 else ():
            array = read_image(path).copy()
            height, width = array[band].shape
            texture = cv2.resize(rng.normal(0, 35, (height // 6, width // 6)), (width, height))
            array[band] = np.clip(rng.uniform(50, 190) + texture, 0, 255)
            _save_image(Image.fromarray(array), data / (name := f"orl-covered/{person}_{number}_{part}.png"))
            rows.append(_make_task_row(name, person, f"{part}-covered"))
    _write_table(data / "crops-orl.csv", _TASK_COLUMNS, rows)


def convert_yaleb(files: Files, data: Path) -> None:
    """Each person under frontal light, and under a third of the directions that are over 25° from it."""
    photos = _match_files(files, r"(yaleB\d\d)_P00A([+-]\d+)E([+-]\d+)\.pgm")
    people = sorted({key[0] for key in photos})
    rows = []
    for key, path in photos.items():
        person, light_direction = key[0], key[1:]
        angle = math.degrees(math.acos(math.prod(math.cos(math.radians(int(degrees))) for degrees in light_direction)))
        index = [other for other in photos if other[0] == person].index(key)
        if angle == 0 or (round(angle) > 25 and index % 3 == people.index(person) % 3):
            _save_image(_open_image(path).reduce(2), data / (name := f"yaleb/{person}/{path.stem}.png"))
            light = "25-51" if angle < 51 else "51-77" if angle < 77 else "over-77"
            rows.append(_make_task_row(name, person, f"light-{light}" if angle else ""))
    _write_table(data / "crops-yaleb.csv", _TASK_COLUMNS, rows)


def convert_lfw(files: Files, data: Path) -> None:
    photos: dict[str, list[Path]] = defaultdict(list)
    for (person,), path in _match_files(files, r"([^/]+)_0001\.jpg").items():
        photos[person] = [other for other in (path, path.with_name(f"{person}_0002.jpg")) if other.exists()]
    people = sorted(photos)[::2]
    enrolled = [person for person in people if len(photos[person]) > 1][::4][:200]
    others = [person for person in people if person not in enrolled]
    crop_rows, photo_rows = [], []
    for person in enrolled:
        for path, group in zip(photos[person], ("", "wild"), strict=True):
            _copy_file(path, data / "lfw" / path.name)
            _save_image(_open_image(path).convert("L").crop((75, 65, 175, 185)), data / f"lfw-crops/{path.stem}.png")
            photo_rows.append(_make_task_row(f"lfw/{path.name}", person, group))
            crop_rows.append(_make_task_row(f"lfw-crops/{path.stem}.png", person, group))
    for person in others:
        _copy_file(photos[person][0], data / f"lfw/{person}_0001.jpg")
    photo_rows += [_make_task_row(f"lfw/{person}_0001.jpg", person, "stranger") for person in others[::5]]
    _write_table(data / "crops-lfw.csv", _TASK_COLUMNS, crop_rows)
    _write_table(data / "photos-lfw.csv", _TASK_COLUMNS, photo_rows)


def convert_cfp(files: Files, data: Path) -> None:
    groups = {("frontal", "01"): "", ("frontal", "02"): "frontal", ("profile", "01"): "profile"}
    rows = []
    for (person, pose, number), path in _match_files(files, r"(\d\d[02468])/(frontal|profile)/(\d\d)\.jpg").items():
        if (pose, number) in groups:
            (image := _open_image(path)).thumbnail((200, 200), Image.Resampling.LANCZOS)
            _save_image(image, data / (name := f"cfp/{person}-{pose}-{number}.jpg"))
            rows.append(_make_task_row(name, person, groups[pose, number] if int(person) <= 300 else "stranger"))
    _write_table(data / "photos-cfp.csv", _TASK_COLUMNS, rows)


def convert_masks(files: Files, data: Path) -> None:
    photos: dict[tuple[str, bool], list[Path]] = defaultdict(list)
    for (kind, person, _), path in _match_files(files, r"AFDB_(masked_)?face_dataset/([^/]+)/([^/]+)\.jpg").items():
        photos[person, bool(kind)].append(path)
    people = sorted({person for person, _ in photos})
    people = [person for person in people if len(photos[person, False]) >= 3 and len(photos[person, True]) >= 2]
    rows = []
    for number, person in [*enumerate(people)][1::2][:121]:
        paths = photos[person, False][:3] + photos[person, True][:2]
        for index, (path, group) in enumerate(zip(paths, ("", "bare", "bare", "masked", "masked"), strict=True)):
            _save_image(_open_image(path).resize((160, 160)), data / (name := f"masks/{number:03}-{index}.jpg"))
            rows.append(_make_task_row(name, f"{number:03}", "stranger" if number % 3 == 1 else group))
    _write_table(data / "photos-masks.csv", _TASK_COLUMNS, rows)


def convert_bioid(files: Files, data: Path) -> None:
    pupils, corners = [], []
    eye_files, pts_files = _match_files(files, r"BioID_(\d{4})\.eye"), _match_files(files, r"BioID_(\d{4})\.pts")
    for key, path in _match_files(files, r"BioID_(\d{4})\.pgm").items():
        if key not in eye_files or key not in pts_files:
            raise InputError(f"{path.name} lacks its .eye or .pts file")
        _save_image(_open_image(path), data / (name := f"bioid/BioID_{key[0]}.png"))
        pupils.append((name, *np.ravel(read_bioid_eyes(eye_files[key], path)), "plain"))
        centers = read_pts(pts_files[key])[9:13].reshape(2, 2).mean(axis=1) + (1 + 1j)  # this markup counts from 0
        corners.append((name, *np.ravel([centers.real, centers.imag], "F").round(2), "plain"))
    for kind, rows in ("pupils", pupils), ("corners", corners):
        _write_table(data / f"eyes-bioid-{kind}.csv", ("file", "xl", "yl", "xr", "yr", "group"), rows)


def convert_fairface(files: Files, data: Path) -> None:
    for (part, number), path in _match_files(files, r"(train|val)/(\d+)\.jpg").items():
        if int(number) in (_FAIRFACE_TRAINING if part == "train" else _FAIRFACE_TESTING):
            _copy_file(path, data / ("fairface-train" if part == "train" else "fairface") / path.name)
    columns = "file", "age", "gender", "race"
    labels, *_ = _match_files(files, r"fairface_label_val\.csv").values()
    rows = [
        (f"fairface/{row.get_path('file').name}", *map(row.get_text, columns[1:]))
        for row in tables.read_table(labels, columns)
        if int(row.get_path("file").stem) in _FAIRFACE_TESTING
    ]
    _write_table(data / "faces-fairface.csv", columns, rows)


def convert_usps(files: Files, data: Path) -> None:
    arrays = {}
    for (part,), path in _match_files(files, r"zip\.(train|test)(?:\.gz)?").items():
        digits = np.loadtxt(path, np.float32)
        arrays |= {f"x_{part}": digits[:, 1:].reshape(-1, 16, 16), f"y_{part}": digits[:, 0].astype(int)}
    np.savez_compressed(data / "usps.npz", **arrays)


class DataSet(NamedTuple):
    convert: Callable[[Files, Path], None]
    source: str


SETS = {
    "london": DataSet(convert_london, "all the files of https://doi.org/10.6084/m9.figshare.5047666.v5"),
    "canada": DataSet(convert_canada, "the zip file of https://github.com/debruine/webmorphR.stim"),
    "orl": DataSet(
        convert_orl, "att_faces.zip from https://www.cl.cam.ac.uk/research/dtg/attarchive/facedatabase.html"
    ),
    "yaleb": DataSet(convert_yaleb, "http://vision.ucsd.edu/extyaleb/CroppedYaleBZip/CroppedYale.zip"),
    "lfw": DataSet(
        convert_lfw, "lfw.tgz from http://vis-www.cs.umass.edu/lfw/, or scikit-learn's copy with funneled=False"
    ),
    "cfp": DataSet(convert_cfp, "http://www.cfpw.io/cfp-dataset.zip"),
    "masks": DataSet(
        convert_masks, "the RMFRD archive from https://github.com/X-zhangyang/Real-World-Masked-Face-Dataset"
    ),
    "bioid": DataSet(convert_bioid, "the face database and its FGnet markup, from https://www.bioid.com/facedb/"),
    "fairface": DataSet(
        convert_fairface, "the images with padding 0.25 and the labels, from https://github.com/joojs/fairface"
    ),
    "usps": DataSet(
        convert_usps, "zip.train.gz and zip.test.gz from https://hastie.su.domains/ElemStatLearn/data.html"
    ),
}


def _match_files(files: Files, pattern: str) -> dict[tuple[str, ...], Path]:
    """The files whose path ends in that pattern, by its groups, in their order."""
    regex = re.compile(f"/{pattern}$", re.IGNORECASE)
    matches = {match.groups(""): path for path in files if (match := regex.search(path.as_posix()))}
    if not matches:
        raise InputError(f"no file is named like {pattern}")
    return dict(sorted(matches.items()))


def _make_task_row(file: str, person: str, group: str) -> Row:
    """A row of a task. With no group, it is the person's enrolled photo."""
    return file, person, "probe" if group else "gallery", group


def _open_image(path: Path) -> Image.Image:
    return Image.fromarray(read_image(path))


def _save_image(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=92)


def _copy_file(source: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, path)


def _write_table(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    path.write_text("".join(tables.iter_csv_lines(columns, rows)), encoding="utf-8", newline="")
