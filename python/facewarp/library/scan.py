"""Bringing a library up to date with the files on the disk."""

import functools
import hashlib
import itertools
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from .. import parallel
from .._progress import ProgressCallback
from .._typing import ImageArray
from ..clustering.linkage import cluster_templates
from ..clustering.state import ExtractedFace, ExtractedPhoto, ExtractionKey, FileRecord, LibraryState
from ..errors import FacewarpError, FileError, ImageError, InputError, LimitError, translate_os_errors
from ..gallery.detection import FaceSelector
from ..gallery.identification import Probe, ProbeExtractor
from ..gallery.person import escape_surrogates
from ..imaging.geometry import SimilarityTransform
from ..imaging.resample import crop_square
from ..io import atomic, discovery
from ..io.images import encode_image, read_image
from ..localization.face import unrotate_point
from ..recognition.recognizer import Recognizer
from ..recognition.template import get_model_version

_COMMIT_BATCH_SIZE = 32
_MAX_DIGEST_ROWS = 1024
_CROP_SIDE = 96
_CROP_SPAN = 3.2  # in face units, which includes the hair and the chin
_CROP_JPEG_QUALITY = 75


@dataclass
class ScanReport:
    """The result of `Library.scan`. Each photo file under the sources is unchanged, copied, read or failed.

    Attributes
    ----------
    unchanged_count : int
        Files whose content is as in the last scan.
    copied_count : int
        Files whose content was known under another path, so they were moved, renamed or copied.
    read_count : int
        Files in which faces were detected anew.
    removed_count : int
        Paths that no longer exist.
    errors : list of FacewarpError
        One for each file or source that could not be read in this scan.
    failed_earlier : list of Path
        Unchanged files that an earlier scan could not decode.
    skipped_files : list of Path
        Files that are not photos.
    """

    unchanged_count: int = 0
    copied_count: int = 0
    read_count: int = 0
    removed_count: int = 0
    errors: list[FacewarpError] = field(default_factory=list)
    failed_earlier: list[Path] = field(default_factory=list)
    skipped_files: list[Path] = field(default_factory=list)


def get_stat_signature(path: str | Path) -> str:
    """Return a file's size, mtime and ctime as text. Metadata editors often restore the mtime, but can't the ctime."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a `Path` for each file would double a rescan's time)
    except OSError:
        with translate_os_errors(path):
            raise
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def resolve_source(source: Path) -> Path:
    """Return the absolute path that a library stores. It resolves links to directories, but not to a file."""
    return Path(os.path.realpath(source)) if source.is_dir() else Path(os.path.realpath(source.parent), source.name)


def select_paths_under(paths: Iterable[str], roots: Iterable[str | Path]) -> set[str]:
    """Return those of the absolute `paths` that equal one of `roots` or lie under one."""
    root_names = set(map(str, roots))
    prefixes = tuple(root.removesuffix(os.sep) + os.sep for root in root_names if not os.path.isfile(root))  # noqa: PTH113
    return {path for path in paths if path in root_names or path.startswith(prefixes)}


def list_sources(sources: Sequence[Path], report: ScanReport) -> dict[Path, list[str]]:
    """Return the photo files of each source that has any, and add the rest to `report`.

    An empty source may be a drive that is not mounted, so it is an error, and its files stay in the library.
    """
    paths_by_root = {}
    for source in sources:
        photos, skipped_files = discovery.list_inputs(root := resolve_source(source))
        report.skipped_files += (file.path for file in skipped_files)
        if photos:
            paths_by_root[root] = [str(photo.path) for photo in photos]
        else:
            report.errors.append(InputError(f"no photos were found in {source}"))
    return paths_by_root


class Scanner:
    """One scan. It commits as it reads, and deletes nothing until its last transaction, so it can be interrupted."""

    def __init__(
        self,
        state: LibraryState,
        selector: FaceSelector,
        report: ScanReport,
        progress: ProgressCallback,
        n_jobs: int | None,
    ) -> None:
        self._state = state
        self._report = report
        self._progress = progress
        self._n_jobs = n_jobs
        options = state.update_options(min_face_size=selector.min_face_size, min_confidence=selector.min_confidence)
        self._extractor = ProbeExtractor(Recognizer(), FaceSelector(**state.decode_options(options)))
        self._key = ExtractionKey(get_model_version(), options)
        self._records = state.list_files()
        current_ids = {photo_id for photo_id, photo in state.list_photos().items() if photo.key == self._key}
        self._records_by_digest = {
            record.digest: record for record in self._records.values() if record.error or record.photo_id in current_ids
        }
        self._pending_writes: list[tuple[str, FileRecord, ExtractedPhoto | None]] = []
        self._inaccessible_paths: list[str] = []

    def scan(self, paths_by_root: dict[Path, list[str]], false_accept_rate: float) -> None:
        """Read the new and changed files, cluster their faces, and delete the files that are gone."""
        paths = set(itertools.chain.from_iterable(paths_by_root.values()))
        try:
            self._read_files([path for path in sorted(paths) if not self._check_unchanged(path)])
        finally:
            self._commit()
        with self._state.begin_write():
            # First, so that an edited photo's face joins the cluster of the face that it replaces.
            self._cluster_new_faces(false_accept_rate)
            removed_paths = self._find_removed_paths(paths, list(paths_by_root))
            self._state.delete_files(removed_paths)
        self._report.removed_count = len(removed_paths)

    def _check_unchanged(self, path: str) -> bool:
        """Return whether a file needs no reading, and count it if so."""
        record = self._records.get(path)
        try:
            if not record or record.digest not in self._records_by_digest:
                return False
            if record.stat_signature != get_stat_signature(path):
                return False
        except FileError:  # reading it reports the cause
            return False
        self._count_unchanged(path, record)
        return True

    def _count_unchanged(self, path: str, record: FileRecord) -> None:
        if record.error:
            self._report.failed_earlier.append(Path(path))
        else:
            self._report.unchanged_count += 1

    def _read_files(self, paths: list[str]) -> None:
        submitted: deque[tuple[str, FileRecord]] = deque()

        def iter_unknown_paths() -> Iterator[str]:
            for path in self._progress(paths, "Scanning", len(paths)):
                if record := self._hash_file(path):
                    submitted.append((path, record))
                    yield path

        results = parallel.map_items(
            _extract_photo,
            iter_unknown_paths(),
            shared=self._extractor,
            n_jobs=self._n_jobs,
            processes=self._extractor.recognizer.choose_process_count(paths),
        )
        for result in results:
            path, record = submitted.popleft()
            if isinstance(result, ExtractedPhoto):
                self._report.read_count += 1
                self._add_write(path, record, result)
            elif isinstance(result, ImageError | LimitError):
                self._report.errors.append(result)
                self._add_write(path, record._replace(error=escape_surrogates(str(result).removeprefix(f"{path}: "))))
            else:
                self._add_inaccessible(path, result)

    def _hash_file(self, path: str) -> FileRecord | None:
        """Return a new record if the file has to be decoded. Otherwise account for the file."""
        try:
            record = FileRecord(get_stat_signature(path), atomic.compute_digest(path), None, None)
        except FileError as error:
            self._add_inaccessible(path, error)
            return None
        if not (known := self._records_by_digest.get(record.digest)):
            return record
        if path in self._records and self._records[path].digest == record.digest:
            self._count_unchanged(path, known)
        elif known.error:
            self._report.errors.append(ImageError(f"{path}: {known.error}"))
        else:
            self._report.copied_count += 1
        self._add_write(path, known._replace(stat_signature=record.stat_signature))
        return None

    def _add_inaccessible(self, path: str, error: FacewarpError) -> None:
        self._report.errors.append(error)
        self._inaccessible_paths.append(path)

    def _add_write(self, path: str, record: FileRecord, photo: ExtractedPhoto | None = None) -> None:
        self._pending_writes.append((path, record, photo))
        if len(self._pending_writes) >= _COMMIT_BATCH_SIZE:
            self._commit()

    def _commit(self) -> None:
        writes, self._pending_writes = self._pending_writes, []
        with self._state.begin_write():
            for path, record, photo in writes:
                if photo:
                    record = record._replace(photo_id=self._state.put_photo(photo, self._key))
                self._state.put_file(path, record)
                self._records_by_digest[record.digest] = record

    def _cluster_new_faces(self, false_accept_rate: float) -> None:
        if not self._state.has_unclustered_faces():
            return
        faces = [face for face in self._state.list_faces() if face.model_version == self._key.model_version]
        usable_faces = [face for face in faces if not face.quality_failure]
        fixed_clusters = defaultdict(list)
        for index, face in enumerate(usable_faces):
            if face.subcluster_id:
                fixed_clusters[face.subcluster_id].append(index)
        clusters = cluster_templates(
            self._extractor.recognizer,
            self._state.read_templates(usable_faces),
            false_accept_rate,
            fixed_clusters=list(fixed_clusters.values()),
            n_jobs=self._n_jobs,
        )
        clusters.sort(key=lambda indices: (-len(indices), min(indices)))  # the largest get the lowest ids
        groups = [[usable_faces[index] for index in indices] for indices in clusters]
        groups += ([face] for face in faces if face.quality_failure)
        for group in groups:
            if new_ids := [face.id for face in group if not face.subcluster_id]:
                self._state.assign_faces(new_ids, next(filter(None, (face.subcluster_id for face in group)), None))

    def _find_removed_paths(self, listed_paths: set[str], roots: list[Path]) -> set[str]:
        """Return the unlisted paths under `roots`, and the old paths of what was moved there from elsewhere."""
        records = self._state.list_files()
        unlisted_paths = records.keys() - listed_paths
        removed_paths = select_paths_under(unlisted_paths, roots)
        listed_digests = {records[path].digest for path in listed_paths & records.keys()}
        for paths in _group_by_missing_ancestor(unlisted_paths - removed_paths):
            moved_paths = [path for path in paths if records[path].digest in listed_digests]
            # If most of a directory has turned up, it was moved, and the rest deleted. Else it may be unmounted.
            removed_paths.update(paths if 2 * len(moved_paths) > len(paths) else moved_paths)
        return removed_paths - select_paths_under(removed_paths, self._inaccessible_paths)


def _group_by_missing_ancestor(paths: Iterable[str]) -> Iterable[list[str]]:
    """Group the paths that do not exist by their outermost component that does not."""
    exists = functools.cache(os.path.lexists)
    groups = defaultdict(list)
    for path in paths:
        missing_path = path
        while (parent := os.path.dirname(missing_path)) != missing_path and not exists(parent):  # noqa: PTH120
            missing_path = parent
        if not exists(missing_path):
            groups[missing_path].append(path)
    return groups.values()


def _extract_photo(extractor: ProbeExtractor, path: str) -> ExtractedPhoto:
    image = read_image(path)
    sampled_rows = np.ascontiguousarray(image[:: 1 + len(image) // _MAX_DIGEST_ROWS])
    return ExtractedPhoto(
        pixel_digest=hashlib.sha256(repr(image.shape).encode() + sampled_rows.tobytes()).hexdigest(),
        size_wh=(image.shape[1], image.shape[0]),
        faces=[
            ExtractedFace(probe.face.bbox, probe.quality_failure, probe.template.to_bytes(), _encode_crop(image, probe))
            for probe in extractor.extract_all(image)
        ],
    )


def _encode_crop(image: ImageArray, probe: Probe) -> bytes:
    face = probe.face
    origin, axis = face.transform
    center, tip = (unrotate_point((point.real, point.imag), face, image.shape) for point in (origin, origin + axis))
    crop = crop_square(image, SimilarityTransform(center, tip - center), _CROP_SIDE, _CROP_SPAN)
    return encode_image(crop, "JPEG", quality=_CROP_JPEG_QUALITY, optimize=True)
