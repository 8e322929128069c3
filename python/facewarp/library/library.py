"""The `Library` class: the public interface to a photo library's stored clusters."""

import itertools
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from .._progress import ProgressCallback, track_silently
from .._validation import resolve_n_jobs, validate_callable, validate_integer, validate_path, validate_paths
from ..clustering.state import EnrollmentLink, FaceRecord, LibraryState, PixelBox, get_state_path
from ..errors import EnrolmentError, FacewarpError, InputError, InputTypeError, MissingFileError, NoFaceError
from ..gallery import Enrolment, Entry, Gallery
from ..gallery.detection import FaceSelector
from ..gallery.links import create_link, get_cluster_people, iter_linked_photos
from ..gallery.person import PersonId, validate_person_id
from ..gallery.regions import find_faces_in_boxes
from ..gallery.schema import open_database
from ..gallery.store import Store
from ..imaging.boxes import normalize_box
from ..io import atomic
from ..io.discovery import PathLike
from ..recognition.config import DEFAULT_FALSE_ACCEPT_RATE
from ..recognition.scoring import compute_score_threshold
from ..recognition.template import get_model_version
from .report import encode_report
from .scan import Scanner, ScanReport, list_sources, resolve_source, select_paths_under
from .selection import iter_diverse_faces
from .sidecars import SidecarReport, validate_file_is_unchanged, write_sidecars

_MAX_ID = 2**63 - 1


@dataclass(frozen=True, slots=True)
class LibraryFace:
    """A face in a `LibraryCluster`.

    Attributes
    ----------
    id : int
        Unique in its library, and not reused.
    paths : tuple of str
        The absolute path of each copy of its photo.
    bbox : (int, int, int, int)
        As `Face.bbox`.
    quality_failure : str or None
        Why the face is too poor to compare. A scan leaves such a face alone in its cluster.
    """

    id: int
    paths: tuple[str, ...]
    bbox: PixelBox
    quality_failure: str | None


@dataclass(frozen=True, slots=True)
class LibraryCluster:
    """A cluster of a `Library`.

    Attributes
    ----------
    id : int
        Unique in its library, and not reused.
    person : str, int or None
        The id in the gallery of the person that it is named as.
    faces : tuple of LibraryFace
        In order of id.
    """

    id: int
    person: PersonId | None
    faces: tuple[LibraryFace, ...]


class Library:
    """The faces of a photo collection, in clusters that keep their ids from one scan to the next.

    Its state is the file ``GALLERY-library``, beside the gallery in which its clusters are named. The gallery need not
    exist until then. No file stays open between calls, and threads and processes may share a library.

    Parameters
    ----------
    gallery : str or path
        The gallery's file.
    n_jobs, progress, warn
        As for `Gallery`.

    Attributes
    ----------
    path : Path
        The absolute path of the library's file.

    Raises
    ------
    MissingFileError
        From every method but `scan`, if there has been no scan.
    GalleryError
        From every method, if the library or the gallery is damaged, has a newer format or stays locked for 60 s.
    """

    def __init__(
        self,
        gallery: PathLike,
        *,
        n_jobs: int | None = None,
        progress: ProgressCallback = track_silently,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        resolve_n_jobs(n_jobs)
        validate_callable("progress", progress, allow_none=False)
        validate_callable("warn", warn, allow_none=False)
        self._gallery_path = validate_path("gallery", gallery).absolute()
        self.path = get_state_path(self._gallery_path)
        self._n_jobs = n_jobs
        self._progress = progress
        self._warn = warn

    def __repr__(self) -> str:
        return f"Library({str(self._gallery_path)!r})"

    def scan(
        self,
        sources: PathLike | Iterable[PathLike],
        *,
        false_accept_rate: float = DEFAULT_FALSE_ACCEPT_RATE,
        min_face_size: float | None = None,
        min_confidence: float | None = None,
    ) -> ScanReport:
        """Read the new and changed photos under `sources`, cluster their faces, and drop the photos that are gone.

        A face never changes its cluster in a scan. Photos outside `sources` stay. An interrupted scan resumes.

        Parameters
        ----------
        sources : path or iterable of paths
            Files and directories.
        false_accept_rate : float
            Target rate at which a new face joins another person's cluster, between 0 and 1.
        min_face_size, min_confidence : float, optional
            Detection options, as for `locate_all`. The library remembers them for later scans, and a change
            makes it read every photo again.

        Returns
        -------
        report : ScanReport

        Raises
        ------
        InputError
            If no source has a photo. Nothing is changed then.
        MissingFileError
            If a source does not exist. Nothing is changed then.
        """
        compute_score_threshold(false_accept_rate)
        selector = FaceSelector(min_face_size=min_face_size, min_confidence=min_confidence)
        source_paths = validate_paths("sources", sources)
        if missing_path := next((path for path in source_paths if not os.path.lexists(path)), None):
            raise MissingFileError(f"{missing_path}: no such file or directory")
        report = ScanReport()
        if not (paths_by_root := list_sources(source_paths, report)):
            raise report.errors[0] if report.errors else InputError("sources must not be empty")
        database_paths = self.path, resolve_source(self._gallery_path)
        report.skipped_files = [path for path in report.skipped_files if path not in database_paths]
        with self._open(create=True) as (state, _):
            Scanner(state, selector, report, self._progress, self._n_jobs).scan(paths_by_root, false_accept_rate)
        return report

    def list_clusters(self, clusters: Iterable[int] | None = None) -> list[LibraryCluster]:
        """List clusters with their faces.

        Parameters
        ----------
        clusters : iterable of int, optional
            Cluster ids. By default, all. Here and elsewhere, a merged cluster's id denotes the one that it went into.

        Returns
        -------
        clusters : list of LibraryCluster
            The largest first.

        Raises
        ------
        InputError
            If there is no such cluster.
        """
        with self._open() as (state, store), state.begin_read():
            people = get_cluster_people(state, store)
            paths = state.list_paths_by_photo()
            if state.has_unclustered_faces():
                self._warn(f"{self.path}: a scan is running or was interrupted, so some faces are in no cluster yet")
            return [
                LibraryCluster(
                    cluster_id,
                    people[cluster_id].person if cluster_id in people else None,
                    tuple(
                        LibraryFace(face.id, tuple(paths[face.photo_id]), face.bbox, face.quality_failure)
                        for face in faces
                    ),
                )
                for cluster_id, faces in _group_faces(state, clusters).items()
            ]

    def name_cluster(
        self, cluster: int, person: PersonId, *, max_photos: int = 5, skip_doubtful: bool = True
    ) -> list[Enrolment]:
        """Enroll a cluster's best and most varied faces, and create the gallery if it doesn't exist.

        Parameters
        ----------
        cluster : int
        person : str or int
            The person's id. If it is enrolled, the faces are added to that person.
        max_photos : int
            Maximum number of faces to enroll.
        skip_doubtful : bool
            Whether to skip a face that matches another enrolled person, or is clearly unlike this person's photos.

        Returns
        -------
        enrolments : list of Enrolment

        Raises
        ------
        InputError
            If there is no such cluster, or it is named as somebody else.
        EnrolmentError
            If none of its faces can be enrolled. The message has the first cause.
        """
        person = validate_person_id(person)
        max_photos = validate_integer("max_photos", max_photos, 1)
        with self._open() as (state, store):
            ((cluster_id, faces),) = _group_faces(state, [cluster]).items()
            named = get_cluster_people(state, store).get(cluster_id)
            if named and str(named.person) != str(person):
                raise InputError(
                    f"cluster {cluster_id} is named {named.person}: rename that person, or unname the cluster first"
                )
            if enrolled := store.find_person(person):
                person = enrolled.id
        errors: list[FacewarpError] = []
        enrollments: list[Enrolment] = []
        gallery = Gallery(
            self._gallery_path, n_jobs=self._n_jobs, progress=self._progress, warn=self._warn, preload=False
        )
        with gallery, self._open() as (state, store):
            linked_ids = {link.face_id for link, _ in iter_linked_photos(state, store)}
            # Twice as many, because a face may be refused.
            for face, entry in itertools.islice(_iter_entries(state, faces, person, errors), 2 * max_photos):
                (result,) = gallery.add_all([entry], skip_doubtful=skip_doubtful)
                if isinstance(result, FacewarpError):
                    errors.append(result)
                    continue
                if result.is_new or face.id not in linked_ids:
                    state.put_link(create_link(store, result.photo, cluster_id, face.id, is_added=result.is_new))
                enrollments.append(result)
                if len(enrollments) == max_photos:
                    break
        if not enrollments:
            raise EnrolmentError(f"no face of cluster {cluster_id} can be enrolled: {errors[0]}")
        for message in *map(str, errors), *(f"{item.photo.source}: {item.doubt}" for item in enrollments if item.doubt):
            self._warn(message)
        return enrollments

    def unname_cluster(self, cluster: int) -> None:
        """Undo `name_cluster`: remove the photos that it added from the gallery, and keep the cluster.

        Parameters
        ----------
        cluster : int

        Raises
        ------
        InputError
            If there is no such cluster.
        """
        with self._open() as (state, store):
            cluster_id = _resolve_cluster_id(state, cluster)
            _remove_links(state, store, lambda link: link.cluster_id == cluster_id)

    def merge_clusters(self, clusters: Iterable[int], into: int) -> int:
        """Join clusters of one person.

        Parameters
        ----------
        clusters : iterable of int
            The clusters that disappear.
        into : int
            The cluster that stays.

        Returns
        -------
        cluster : int
            The id of the merged cluster.

        Raises
        ------
        InputError
            If there is no such cluster, or two are named as different people. Nothing is merged then.
        """
        with self._open() as (state, store), state.begin_write():
            target_id = _resolve_cluster_id(state, into, "into")
            cluster_ids = set(_resolve_cluster_ids(state, clusters))
            people = get_cluster_people(state, store)
            if len(names := {str(people[key].person) for key in people.keys() & {target_id, *cluster_ids}}) > 1:
                raise InputError(
                    f"the clusters are named as different people, {' and '.join(sorted(names))}: "
                    "merge those people in the gallery, or unname a cluster first"
                )
            for cluster_id in cluster_ids - {target_id}:
                state.merge_cluster(cluster_id, target_id)
        return target_id

    def detach_faces(self, faces: Iterable[int]) -> list[int]:
        """Move each face to a new cluster of its own. If naming enrolled it, it is removed from the gallery.

        Parameters
        ----------
        faces : iterable of int
            Face ids.

        Returns
        -------
        clusters : list of int
            Each face's cluster. A face that was alone already keeps its own.

        Raises
        ------
        InputError
            If there is no such face. Nothing is changed then.
        """
        face_ids = _validate_ids("faces", faces)
        with self._open() as (state, store), state.begin_write():
            clusters = _group_faces(state, None)
            cluster_ids = {face.id: cluster_id for cluster_id, members in clusters.items() for face in members}
            if unknown_ids := set(face_ids) - cluster_ids.keys():
                raise InputError(f"{self.path} has no face {min(unknown_ids)}")
            detached_ids = set()
            sizes = {cluster_id: len(members) for cluster_id, members in clusters.items()}
            for face_id in dict.fromkeys(face_ids):
                if sizes[cluster_ids[face_id]] > 1:
                    sizes[cluster_ids[face_id]] -= 1
                    cluster_ids[face_id] = state.assign_faces([face_id])
                    detached_ids.add(face_id)
            people = get_cluster_people(state, store)
            _remove_links(state, store, lambda link: link.face_id in detached_ids)
            unnamed_ids = people.keys() - get_cluster_people(state, store).keys()
        for cluster_id in sorted(unnamed_ids):
            self._warn(f"cluster {cluster_id} has no enrolled face left: name it again as {people[cluster_id].person}")
        return [cluster_ids[face_id] for face_id in face_ids]

    def erase_clusters(self, clusters: Iterable[int]) -> None:
        """Erase the templates and crops of unnamed clusters. No later scan adds those faces again.

        Parameters
        ----------
        clusters : iterable of int

        Raises
        ------
        InputError
            If there is no such cluster, or one is named: `Gallery.remove` erases those. Nothing is erased then.
        """
        with self._open() as (state, store), state.begin_erasure():
            faces_by_cluster = _group_faces(state, _resolve_cluster_ids(state, clusters))
            for cluster_id, photo in get_cluster_people(state, store).items():
                if cluster_id in faces_by_cluster:
                    raise InputError(
                        f"cluster {cluster_id} is named {photo.person}: remove that person from the gallery"
                    )
            state.erase_faces([face.id for faces in faces_by_cluster.values() for face in faces])

    def forget_paths(self, paths: PathLike | Iterable[PathLike]) -> int:
        """Erase all that the library has of some files. The files and the gallery are not changed.

        Parameters
        ----------
        paths : path or iterable of paths
            Files and directories, which need not exist.

        Returns
        -------
        file_count : int

        Raises
        ------
        InputError
            If the library has no file under one of `paths`. Nothing is erased then.
        """
        roots = list(map(resolve_source, validate_paths("paths", paths)))
        with self._open() as (state, _), state.begin_erasure():
            known_paths = state.list_files()
            for root in roots:
                if not select_paths_under(known_paths, [root]):
                    raise InputError(f"{self.path} has no file under {root}")
            state.delete_files(forgotten_paths := select_paths_under(known_paths, roots))
        return len(forgotten_paths)

    def write_report(self, path: PathLike, clusters: Iterable[int] | None = None, *, overwrite: bool = False) -> None:
        """Write a self-contained HTML page of face crops, which is no more readable than the library.

        Parameters
        ----------
        path : str or path
        clusters : iterable of int, optional
            Show every face of these clusters. By default the page shows up to 24 faces of each cluster.
        overwrite : bool
            Whether to replace a file that is not an unedited report.

        Raises
        ------
        ExistingFileError
            If another file is at `path`, and `overwrite` is false.
        InputError
            If there is no such cluster.
        """
        path = validate_path("path", path)
        with self._open() as (state, store), state.begin_read():
            atomic.validate_outputs_are_not_inputs([self.path, self._gallery_path, *state.list_files()], [path])
            names = _get_display_names(state, store)
            page = encode_report(
                state, _group_faces(state, clusters), names, get_model_version(), is_overview=clusters is None
            )
            atomic.write_file(path, page, overwrite=overwrite, sources=[self.path], checksum=True)

    def write_sidecars(self) -> SidecarReport:
        """Write the faces of the named clusters as MWG regions to the photos' XMP sidecars.

        Regions that an earlier call wrote are updated or deleted to match. Everything else in a sidecar is kept, and
        no photo is changed.

        Returns
        -------
        report : SidecarReport
        """
        with self._open() as (state, store):
            if store.database.path is None and state.list_links():  # every name would be deleted from the sidecars
                raise MissingFileError(f"{self._gallery_path}: no such gallery, and it holds the clusters' names")
            return write_sidecars(state, _get_display_names(state, store), self._progress)

    @contextmanager
    def _open(self, *, create: bool = False) -> Iterator[tuple[LibraryState, Store]]:
        """Yield the state, and the gallery's store, which is an empty one in memory if there is no gallery yet."""
        gallery_path = self._gallery_path if os.path.lexists(self._gallery_path) else None
        with closing(Store(open_database(gallery_path))) as store, LibraryState(self.path, create=create) as state:
            yield state, store


def _validate_ids(name: str, ids: object) -> list[int]:
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise InputTypeError(f"{name} must be a list of ids, got {ids!r}")
    return [validate_integer(f"each of {name}", value, 1, _MAX_ID) for value in ids]


def _resolve_cluster_id(state: LibraryState, cluster: int, name: str = "cluster") -> int:
    if (cluster_id := state.resolve_cluster_id(validate_integer(name, cluster, 1, _MAX_ID))) is None:
        raise InputError(f"{state.path} has no cluster {cluster}")
    return cluster_id


def _resolve_cluster_ids(state: LibraryState, clusters: Iterable[int]) -> list[int]:
    return [_resolve_cluster_id(state, cluster) for cluster in _validate_ids("clusters", clusters)]


def _group_faces(state: LibraryState, clusters: Iterable[int] | None) -> dict[int, list[FaceRecord]]:
    """Return the faces of some clusters, or of all, the largest first."""
    with state.begin_read():
        selected_ids = None if clusters is None else set(_resolve_cluster_ids(state, clusters))
        groups = defaultdict(list)
        for face in state.list_faces(has_file=True):
            if face.cluster_id and (selected_ids is None or face.cluster_id in selected_ids):
                groups[face.cluster_id].append(face)
    if empty_ids := (selected_ids or set()) - groups.keys():
        raise InputError(f"cluster {min(empty_ids)} has no face until the interrupted scan is run again")
    return dict(sorted(groups.items(), key=lambda item: (-len(item[1]), item[0])))


def _get_display_names(state: LibraryState, store: Store) -> dict[int, str]:
    return {
        cluster_id: photo.name or str(photo.person) for cluster_id, photo in get_cluster_people(state, store).items()
    }


def _remove_links(state: LibraryState, store: Store, is_selected: Callable[[EnrollmentLink], bool]) -> None:
    """Remove the photos first. After an interruption, a rerun then still finds the links of those that remain."""
    for link, photo in list(iter_linked_photos(state, store)):
        if link.is_added and is_selected(link):
            store.remove_photo(photo.id)
    for link in filter(is_selected, state.list_links()):
        state.delete_link(link)


def _iter_entries(
    state: LibraryState, faces: Sequence[FaceRecord], person: PersonId, errors: list[FacewarpError]
) -> Iterator[tuple[FaceRecord, Entry]]:
    """Yield the faces to enroll, best first, each detected again in its photo. Failures are appended to `errors`."""
    model_version = get_model_version()
    with state.begin_read():
        records = state.list_files()
        paths_by_photo = state.list_paths_by_photo()
        photos = state.list_photos()
        candidates = [face for face in faces if face.model_version == model_version and not face.quality_failure]
        templates = state.read_templates(candidates)
    if not candidates:
        errors.append(InputError(faces[0].quality_failure or "other models computed them; scan the photos again"))
    for face in iter_diverse_faces(candidates, templates):
        photo = photos[face.photo_id]
        selector = FaceSelector(**state.decode_options(photo.key.detection_options))
        for path in map(Path, paths_by_photo[face.photo_id]):
            try:
                validate_file_is_unchanged(path, records[str(path)])
                (detection,) = find_faces_in_boxes(selector, path, [normalize_box(face.bbox, photo.size_wh)])
                if detection is None:
                    raise NoFaceError(f"{path}: face {face.id} is no longer detected")
            except FacewarpError as error:
                errors.append(error)
            else:
                yield face, Entry(person, path, detection)
                break
