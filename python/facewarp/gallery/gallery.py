"""The `Gallery` class: the public interface to one gallery file."""

import os
import reprlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from .. import parallel
from .._progress import ProgressCallback, track_silently
from .._typing import ImageArray
from .._validation import resolve_n_jobs, validate_integer, validate_path
from ..errors import FacewarpError, InputError, InputTypeError
from ..io.frames import FrameLike
from ..io.images import ImageLike, read_image
from ..localization import Face, Pipeline
from ..localization.api import resolve_face
from ..localization.face import Eyes
from ..recognition.config import DEFAULT_FALSE_ACCEPT_RATE
from ..recognition.external import Embedder, EmbedderSpec, load_embedder
from ..recognition.recognizer import Recognizer
from ..recognition.scoring import compute_score_threshold
from ..warping.params import get_paper_params
from ..warping.sift import Sift
from .audit import Audit, find_label_errors
from .detection import FaceSelector
from .enrollment import Enroller, Enrolment, Entry
from .export import export_people
from .identification import Identifier, Probe, ProbeExtractor
from .import_ import Imported, Importer
from .index import Index
from .links import erase_from_library, erase_last_photo_from_library
from .person import Metadata, PersonId, encode_metadata, validate_name, validate_person_id
from .ranking import WarpRanker, WarpRanking
from .results import Match
from .schema import Setting, open_database
from .store import Photo, Store
from .video import DEFAULT_FRAME_RATE, DEFAULT_SAMPLE_RATE, Track, VideoIdentifier, VideoTracks


class Gallery:
    """A set of enrolled people in one SQLite file, for open-set identification. Threads and processes may share it.

    It is a context manager and a collection of person ids. Pickling it stores a `snapshot`.

    Parameters
    ----------
    path : str or path, optional
        The gallery's file. By default the gallery is in memory.
    embedder : str, path, callable or False, optional
        External embedding model, fused with the built-in one: an ONNX file's path or Hugging Face address, or a
        function from a uint8 RGB array of shape (112, 112, 3) to a vector. The file records its name, but it is used
        only when it is passed. False clears that record.
    remember : bool
        Whether to record `embedder` in the file.
    false_accept_rate : float
        Target false positive identification rate (FPIR) at any gallery size. Nobody is accepted below 1e-6.
    n_jobs : int, optional
        Number of workers. None and -1 mean every core.
    progress : callable
        Wraps long loops, as in ``lambda items, description, total: tqdm(items, description, total)``.
    warn : callable
        Receives the text of each warning.
    create : bool
        Whether to create a missing file.
    preload : bool
        Whether to call `load` now, instead of at the first search.

    Raises
    ------
    MissingFileError
        If the file does not exist and `create` is false.
    GalleryError
        If the file is not a gallery, is damaged or has a newer format. Every method raises it for a gallery that is
        closed, stays locked for 60 s, or cannot be written.
    EmbedderError
        If `embedder` cannot be loaded or fails its self-test.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        embedder: EmbedderSpec | Embedder | Literal[False] | None = None,
        *,
        remember: bool = True,
        false_accept_rate: float = DEFAULT_FALSE_ACCEPT_RATE,
        n_jobs: int | None = None,
        progress: ProgressCallback = track_silently,
        warn: Callable[[str], None] = warnings.warn,
        create: bool = True,
        preload: bool = True,
    ) -> None:
        compute_score_threshold(false_accept_rate)
        resolve_n_jobs(n_jobs)
        for parameter, callback in ("progress", progress), ("warn", warn):
            if not callable(callback):
                raise InputTypeError(f"{parameter} must be callable, got {reprlib.repr(callback)}")
        file_path = None if path is None else validate_path("path", path)
        self.false_accept_rate = false_accept_rate
        self.n_jobs = n_jobs
        self._progress = progress
        self._warn = warn
        self._embedder = None if embedder is False else load_embedder(embedder)
        self._is_embedder_given = embedder is not None
        self._index: Index | None = None
        self._store = Store(open_database(file_path, create=create))
        try:
            self._store.resume_removal()
            if remember and self._store.database.is_writable():
                self.remember_embedder()
            if preload:
                self._try_load()
        except BaseException:
            self.close()
            raise

    def load(self) -> None:
        """Read every photo's features into memory, and recompute those that another model version stored."""
        self._get_index().refresh()

    def remember_embedder(self) -> None:
        """Record the constructor's `embedder` in the file, unless that was None."""
        name = self._embedder.name if self._embedder else None
        if self._is_embedder_given and self._store.get_setting(Setting.EMBEDDER) != name:
            self._store.set_setting(Setting.EMBEDDER, name)

    def close(self) -> None:
        """Close the file. Every change is on the disk already."""
        self._store.close()
        self._index = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self._store.count_people()

    def __iter__(self) -> Iterator[PersonId]:
        return iter(self.people)

    def __contains__(self, person: object) -> bool:
        try:
            return self._store.find_person(validate_person_id(person)) is not None
        except InputError:
            return False

    def __repr__(self) -> str:
        return f"Gallery({self._store.name!r})" if self.path else "Gallery()"

    def __reduce__(self) -> tuple[Any, ...]:
        return Identifier, tuple(vars(self.snapshot()).values())

    @property
    def path(self) -> Path | None:
        """The absolute path of the file, or None for a gallery in memory."""
        return self._store.database.path

    @property
    def people(self) -> list[PersonId]:
        """Every person's id, sorted, with integers first."""
        return self._store.list_people()

    @property
    def embedder(self) -> str | None:
        """The name of the external embedding model in use, or None."""
        return self._embedder.name if self._embedder else None

    def photos(self, person: PersonId | None = None) -> list[Photo]:
        """List enrolled photos.

        Parameters
        ----------
        person : str or int, optional
            By default, everyone.

        Returns
        -------
        photos : list of Photo
            In order of enrollment.

        Raises
        ------
        NotEnrolledError
            If `person` is not enrolled.
        """
        return self._store.list_photos(None if person is None else validate_person_id(person))

    def metadata(self, person: PersonId) -> dict[str, Any]:
        """Read a person's metadata.

        Parameters
        ----------
        person : str or int

        Returns
        -------
        metadata : dict
            A copy, which is empty if there is none.

        Raises
        ------
        NotEnrolledError
            If `person` is not enrolled.
        """
        return self._store.get_person(validate_person_id(person)).metadata

    def token(self, photo: Photo | int) -> ImageArray:
        """Read the token image that is stored for a photo.

        Parameters
        ----------
        photo : Photo or int
            An enrolled photo, or its id.

        Returns
        -------
        image : ndarray of shape (320, 240) or (320, 240, 3), dtype uint8

        Raises
        ------
        NotEnrolledError
            If there is no such photo.
        """
        return read_image(self._store.get_token(_get_photo_id(photo)).jpeg)

    def add(
        self,
        person: PersonId,
        photo: ImageLike,
        eyes: Eyes | None = None,
        *,
        face: Face | None = None,
        name: str | None = None,
        metadata: Metadata | None = None,
        source: str | None = None,
        strict: bool = True,
        min_face_size: float | None = None,
        min_confidence: float | None = None,
    ) -> Enrolment:
        """Enroll a photo. It is on the disk when this returns.

        Parameters
        ----------
        person : str or int
            The person's id, which results return with the same type.
        photo : path, file object, bytes, PIL image or ndarray of shape (H, W) or (H, W, 3)
        eyes : array-like of shape (2, 2), optional
            Eye centers as (x, y) in pixels, image-left eye first. They select the face, and correct the landmarks of
            a photo that the person has already.
        face : Face, optional
            A detection in `photo`, in place of `eyes`.
        name : str, optional
            Display name.
        metadata : dict, optional
            JSON values. These keys are set, and the person's other keys stay.
        source : str, optional
            Name of the photo. By default, its file's name.
        strict : bool
            Whether to check the photo. A face that matches another person, or is clearly unlike this person's
            photos, is then enrolled with a warning, which is also the result's `doubt`.
        min_face_size, min_confidence : float, optional
            Detection options, as for `locate_all`.

        Returns
        -------
        enrolment : Enrolment

        Raises
        ------
        NoFaceError
            If no face is found.
        EnrolmentError
            If `person` has another name. With `strict`, also if the photo has several faces of similar size, has too
            low a quality, or is enrolled as another person's.
        """
        entry = Entry(person, photo, resolve_face(eyes, face), name, source, metadata=metadata)
        selector = FaceSelector(min_face_size=min_face_size, min_confidence=min_confidence)
        enroller = self._create_enroller(selector, strict, progress=track_silently)
        (result,) = enroller.enroll_all([entry])
        if isinstance(result, FacewarpError):
            raise result
        if result.doubt:
            self._warn(f"{result.photo.source}: {result.doubt}")
        return result

    def add_all(
        self,
        entries: Iterable[Entry],
        *,
        strict: bool = True,
        skip_doubtful: bool = False,
        same_people: bool = False,
        min_face_size: float | None = None,
        min_confidence: float | None = None,
    ) -> list[Enrolment | FacewarpError]:
        """Enroll many photos in parallel.

        Parameters
        ----------
        entries : iterable of Entry
        strict : bool
            As for `add`.
        skip_doubtful : bool
            Whether to refuse the photos that would have a `doubt`.
        same_people : bool
            Whether an enrolled id always denotes that person, whatever an entry's `scope` and `must_match` are.
        min_face_size, min_confidence : float, optional
            Detection options, as for `locate_all`.

        Returns
        -------
        results : list of (Enrolment or FacewarpError)
            For each entry, in order, its result or the error that `add` would raise.

        Raises
        ------
        WorkerError
            If a worker process dies. The photos that were committed until then stay enrolled.
        """
        if isinstance(entries, str | bytes) or not isinstance(entries, Iterable):
            raise InputTypeError(f"entries must be a list of entries, got {reprlib.repr(entries)}")
        selector = FaceSelector(min_face_size=min_face_size, min_confidence=min_confidence)
        enroller = self._create_enroller(selector, strict, self._progress, skip_doubtful, same_people)
        return enroller.enroll_all(entries)

    def identify(
        self,
        photo: ImageLike,
        eyes: Eyes | None = None,
        *,
        face: Face | None = None,
        top: int = 10,
        min_face_size: float | None = None,
        min_confidence: float | None = None,
    ) -> Match:
        """Identify one face (1:N, open set).

        Parameters
        ----------
        photo : path, file object, bytes, PIL image or ndarray of shape (H, W) or (H, W, 3)
        eyes : array-like of shape (2, 2), optional
            Eye centers as (x, y) in pixels, image-left eye first.
        face : Face, optional
            A detection in `photo`. If `eyes` and `face` are None, the main face is used, unless another is more
            than twice its size: a held ID card's portrait must not stand in for its holder.
        top : int
            Maximum number of candidates.
        min_face_size, min_confidence : float, optional
            Detection options, as for `locate_all`.

        Returns
        -------
        match : Match

        Raises
        ------
        NoFaceError
            If no face is found.
        InputError
            If the gallery is empty, or the photo cannot be read.
        """
        selector = FaceSelector(min_face_size=min_face_size, min_confidence=min_confidence)
        probe = self._create_extractor(selector).extract_main(photo, eyes, face)
        return self._match_probes([probe], top)[0]

    def identify_all(
        self,
        photo: ImageLike,
        *,
        top: int = 10,
        min_face_size: float | None = None,
        min_confidence: float | None = None,
    ) -> list[Match]:
        """Identify every face in a photo.

        Parameters
        ----------
        photo : path, file object, bytes, PIL image or ndarray of shape (H, W) or (H, W, 3)
        top : int
            Maximum number of candidates for each face.
        min_face_size, min_confidence : float, optional
            Detection options, as for `locate_all`.

        Returns
        -------
        matches : list of Match
            In the order of `locate_all`. It is empty if no face is found.

        Raises
        ------
        InputError
            If the gallery is empty, or the photo cannot be read.
        """
        selector = FaceSelector(min_face_size=min_face_size, min_confidence=min_confidence)
        return self._match_probes(self._create_extractor(selector).extract_all(photo), top)

    def identify_each(
        self,
        photos: Iterable[ImageLike],
        *,
        top: int = 10,
        min_face_size: float | None = None,
        min_confidence: float | None = None,
    ) -> Iterator[list[Match] | FacewarpError]:
        """Identify every face in many photos, lazily and in parallel.

        Parameters
        ----------
        photos : iterable of images
            A long list of paths is processed by worker processes, and anything else by threads.
        top : int
            Maximum number of candidates for each face.
        min_face_size, min_confidence : float, optional
            Detection options, as for `locate_all`.

        Returns
        -------
        results : iterator of (list of Match, or FacewarpError)
            For each photo, in order, the result of `identify_all` or the photo's error.

        Raises
        ------
        WorkerError
            From the iterator, if a worker process dies.
        """
        is_one_array = isinstance(photos, np.ndarray) and (photos.ndim < 3 or photos.shape[2:] in ((3,), (4,)))
        if is_one_array or isinstance(photos, str | bytes) or not isinstance(photos, Iterable):
            raise InputTypeError(f"photos must be a list of photos, got one {type(photos).__name__}")
        top = validate_integer("top", top, 1)
        selector = FaceSelector(min_face_size=min_face_size, min_confidence=min_confidence)
        extractor = self._create_extractor(selector)
        results = parallel.map_items(
            ProbeExtractor.extract_all,
            photos,
            shared=extractor,
            n_jobs=self.n_jobs,
            processes=extractor.recognizer.choose_process_count(photos),
        )
        return (result if isinstance(result, FacewarpError) else self._match_probes(result, top) for result in results)

    def identify_video(
        self,
        video: str | os.PathLike[str] | Iterable[FrameLike],
        *,
        sample_rate: float = DEFAULT_SAMPLE_RATE,
        frame_rate: float = DEFAULT_FRAME_RATE,
        top: int = 10,
        min_face_size: float | None = None,
        min_confidence: float | None = None,
    ) -> VideoTracks:
        """Track the faces in a video, and decide once for each track. `false_accept_rate` applies to a track.

        Parameters
        ----------
        video : path, or iterable of (image or (seconds, image))
            A local file, or a finite sequence of frames. Color arrays are RGB.
        sample_rate : float
            Frames per second in which faces are detected.
        frame_rate : float
            Frames per second of an iterable. It times the frames that have no timestamp, and is unused for a file.
        top : int
            Maximum number of candidates for each track.
        min_face_size : float, optional
            In pixels. The default is 45, or 1/24 of the frame's shorter side if that is more.
        min_confidence : float, optional
            As for `locate_all`.

        Returns
        -------
        tracks : VideoTracks
            A list of `Track`. For a damaged file it holds what could be read, and its `error` is also a warning.

        Raises
        ------
        VideoError
            If the file has no frame that can be decoded.
        InputError
            If the gallery is empty, or a parameter or a frame is invalid.
        """
        selector = FaceSelector(min_face_size=min_face_size, min_confidence=min_confidence)
        identifier = self._create_video_identifier(selector, top, sample_rate, frame_rate)
        tracks = identifier.identify_video(video, resolve_n_jobs(self.n_jobs), self._progress)
        if tracks.error:
            self._warn(str(tracks.error))
        return tracks

    def identify_stream(
        self,
        frames: Iterable[FrameLike],
        *,
        max_track_seconds: float = 3,
        sample_rate: float = DEFAULT_SAMPLE_RATE,
        frame_rate: float = DEFAULT_FRAME_RATE,
        top: int = 10,
        min_face_size: float | None = None,
        min_confidence: float | None = None,
    ) -> Iterator[Track]:
        """Identify the faces in an endless sequence of frames, such as a camera's, lazily and in constant memory.

        Parameters
        ----------
        frames : iterable of (image or (seconds, image))
        max_track_seconds : float
            A track ends within a second of reaching this length, so a person who stays is reported repeatedly. Each
            report is a new decision, with its own chance of a false accept.
        sample_rate, frame_rate, top, min_face_size, min_confidence
            As for `identify_video`.

        Returns
        -------
        tracks : iterator of Track
            Each one at most about two seconds after its end.

        Raises
        ------
        InputError
            If the gallery is empty, or a parameter is invalid. From the iterator, if a frame is invalid.
        """
        selector = FaceSelector(min_face_size=min_face_size, min_confidence=min_confidence)
        identifier = self._create_video_identifier(selector, top, sample_rate, frame_rate)
        return identifier.identify_stream(frames, max_track_seconds)

    def verify(
        self,
        person: PersonId,
        photo: ImageLike,
        eyes: Eyes | None = None,
        *,
        face: Face | None = None,
        min_face_size: float | None = None,
        min_confidence: float | None = None,
    ) -> Match:
        """Verify a claimed identity. The claim is accepted only if `identify` would accept that person.

        Parameters
        ----------
        person : str or int
            The claimed id.
        photo, eyes, face
            As for `identify`.
        min_face_size, min_confidence : float, optional
            Detection options, as for `locate_all`.

        Returns
        -------
        match : Match
            Its only candidate is the claimed person, so it reveals nobody else.

        Raises
        ------
        NotEnrolledError
            If `person` is not enrolled.
        NoFaceError
            If no face is found.
        """
        person_id = self._store.get_person(validate_person_id(person)).id
        selector = FaceSelector(min_face_size=min_face_size, min_confidence=min_confidence)
        probe = self._create_extractor(selector).extract_main(photo, eyes, face)
        return self._search(
            lambda identifier: identifier.match_probe(probe, claimed_label=identifier.get_label(person_id))
        )

    def rank(
        self,
        photo: ImageLike,
        method: str = "ctsdp",
        top: int = 10,
        *,
        eyes: Eyes | None = None,
        face: Face | None = None,
        pipeline: Pipeline = "default",
        min_face_size: float | None = None,
        min_confidence: float | None = None,
    ) -> WarpRanking:
        """Rank the enrolled people by the energy of warping their photos to a probe, as Pishchulin et al. do.

        The search is exact, prunes as the paper does, and runs in parallel over the references. Somebody always ranks
        first, even for a non-mated probe: only `identify` decides.

        Parameters
        ----------
        photo, eyes, face
            As for `identify`.
        method : {"none", "zow", "p2dw", "fose", "tsdp", "ctsdp", "trws", "ctrws"}
            Warping method. It runs with the paper's parameters, on PCA-SIFT descriptors of 64×64 crops.
        top : int
            Maximum number of people. Fewer allow more pruning.
        pipeline : {"default", "paper"}
            Localization of the probe. References keep the landmarks that they were enrolled with.
        min_face_size, min_confidence : float, optional
            Detection options, as for `locate_all`.

        Returns
        -------
        ranking : WarpRanking
            A sequence of `WarpCandidate`, in order of ascending energy.

        Raises
        ------
        NoFaceError
            If no face is found.
        InputError
            If the gallery is empty, the photo cannot be read, or a parameter is invalid.
        """
        ranker = WarpRanker(
            store=self._store,
            params=get_paper_params(method),
            descriptor=Sift("paper"),
            top=validate_integer("top", top, 1),
            progress=self._progress,
            n_jobs=self.n_jobs,
        )
        selector = FaceSelector(min_face_size=min_face_size, min_confidence=min_confidence, pipeline=pipeline)
        image, face = selector.load_main_face(photo, eyes, face)
        return self._store.retry_on_change(lambda: ranker.rank_people(image, face))

    def remove(self, person: PersonId, *others: PersonId) -> None:
        """Erase people and their photos from the file. That rewrites it, so remove many in one call.

        Their faces are also erased from the gallery's `Library`, if it has one.

        Parameters
        ----------
        person, *others : str or int

        Raises
        ------
        NotEnrolledError
            If one of them is not enrolled. Nobody is removed then.
        """
        person_ids = [validate_person_id(person_id) for person_id in (person, *others)]
        erase_from_library(self._store, person_ids)
        self._store.remove_people(person_ids)
        self._clear_index()

    def remove_photo(self, photo: Photo | int) -> None:
        """Erase one photo from the file, and its person if it was their last.

        Parameters
        ----------
        photo : Photo or int
            An enrolled photo, or its id.

        Raises
        ------
        NotEnrolledError
            If there is no such photo.
        """
        photo_id = _get_photo_id(photo)
        erase_last_photo_from_library(self._store, photo_id)
        self._store.remove_photo(photo_id)
        self._clear_index()

    def rename(self, person: PersonId, new: PersonId) -> None:
        """Change a person's id.

        Parameters
        ----------
        person, new : str or int

        Raises
        ------
        NotEnrolledError
            If `person` is not enrolled.
        InputError
            If another person has the id `new`.
        """
        self._store.rename_person(validate_person_id(person), validate_person_id(new, "new"))

    def set_name(self, person: PersonId, name: str) -> None:
        """Change a person's display name.

        Parameters
        ----------
        person : str or int
        name : str

        Raises
        ------
        NotEnrolledError
            If `person` is not enrolled.
        """
        self._store.set_name(validate_person_id(person), validate_name(name))

    def set_metadata(self, person: PersonId, metadata: Metadata | None) -> None:
        """Replace all of a person's metadata.

        Parameters
        ----------
        person : str or int
        metadata : dict or None
            JSON values with string keys, of at most 1,000,000 characters as JSON.

        Raises
        ------
        NotEnrolledError
            If `person` is not enrolled.
        InputError
            If JSON cannot represent `metadata` exactly.
        """
        self._store.set_metadata(validate_person_id(person), encode_metadata(metadata))

    def merge(self, person: PersonId, into: PersonId) -> None:
        """Move one person's photos and metadata to another, and their name if the other has none.

        Parameters
        ----------
        person, into : str or int
            The id that disappears, and the one that stays.

        Raises
        ------
        NotEnrolledError
            If either is not enrolled.
        InputError
            If their metadata give one key different values.
        """
        self._store.merge_people(validate_person_id(person), validate_person_id(into, "into"))

    def export(
        self, target: str | os.PathLike[str], people: Iterable[PersonId] | None = None, *, overwrite: bool = False
    ) -> None:
        """Copy people with their photos, names and metadata, as of one moment. The gallery may be in use.

        Parameters
        ----------
        target : str or path
            A name that ends in ``.facewarp`` becomes a gallery, which is a backup for `restore_gallery`. Any other
            becomes a directory of images with a JSON manifest.
        people : iterable of (str or int), optional
            By default, everyone.
        overwrite : bool
            Whether to replace an earlier export.

        Raises
        ------
        ExistingFileError
            If an earlier export differs and `overwrite` is false.
        NotEnrolledError
            If one of `people` is not enrolled.
        """
        export_people(self._store, validate_path("target", target), _validate_people(people), overwrite, self._progress)

    def import_from(
        self,
        source: str | os.PathLike[str],
        people: Iterable[PersonId] | None = None,
        *,
        same_people: bool = False,
        min_face_size: float | None = None,
        min_confidence: float | None = None,
    ) -> Imported:
        """Add people from another gallery, an export directory or a directory of photos. Nothing here is replaced.

        Parameters
        ----------
        source : str or path
        people : iterable of (str or int), optional
            By default, everyone.
        same_people : bool
            Whether an id that is enrolled here always denotes that person. By default the name or one of the photos
            must be the same too.
        min_face_size, min_confidence : float, optional
            Detection options, as for `locate_all`.

        Returns
        -------
        imported : Imported
            Photos that were refused are in its `errors`.

        Raises
        ------
        MissingFileError
            If `source` does not exist.
        NotEnrolledError
            If one of `people` is not in `source`.
        InputError
            If the manifest is invalid, or its export did not finish.
        """
        source_path = validate_path("source", source)
        selector = FaceSelector(min_face_size=min_face_size, min_confidence=min_confidence)
        importer = Importer(
            store=self._store,
            index=self._get_index(),
            selector=selector,
            same_people=same_people,
            progress=self._progress,
            n_jobs=self.n_jobs,
        )
        imported = importer.import_people(source_path, _validate_people(people))
        if imported.errors:
            self._warn(f"{source_path}: photos that were not imported: {len(imported.errors)}")
        return imported

    def audit(self, limit: int = 100) -> Audit:
        """Search all pairs of photos for label errors: one face under two ids, and two faces under one id.

        Parameters
        ----------
        limit : int
            Maximum number of findings.

        Returns
        -------
        audit : Audit
        """
        limit = validate_integer("limit", limit, 1)
        return self._store.retry_on_change(lambda: find_label_errors(self._create_identifier(), limit, self._progress))

    def snapshot(self) -> Identifier:
        """Copy the enrolled people into memory.

        Returns
        -------
        snapshot : Identifier
            It has `identify`, `identify_all` and `verify`, outlives the gallery, and can be pickled.
        """
        return self._search(Identifier.detach)

    def _search[T](self, query: Callable[[Identifier], T]) -> T:
        """Run `query` again if a photo was removed, reassigned or restored meanwhile, so its result is never stale."""
        return self._store.retry_on_change(lambda: query(self._create_identifier()), on_any_change=True)

    def _match_probes(self, probes: list[Probe], top: int) -> list[Match]:
        return self._search(lambda identifier: identifier.match_probes(probes, top))

    def _create_identifier(self) -> Identifier:
        index = self._get_index()
        return Identifier(*index.refresh(), index.recognizer, self.false_accept_rate, self.n_jobs)

    def _create_extractor(self, selector: FaceSelector) -> ProbeExtractor:
        return ProbeExtractor(self._get_index().recognizer, selector)

    def _create_video_identifier(
        self, selector: FaceSelector, top: int, sample_rate: float, frame_rate: float
    ) -> VideoIdentifier:
        top = validate_integer("top", top, 1)
        if not len(self):
            raise InputError("the gallery is empty: enroll someone first")
        return VideoIdentifier(
            extractor=self._create_extractor(selector),
            match_track=lambda probes: self._search(lambda identifier: identifier.match_track(probes, top)),
            false_accept_rate=self.false_accept_rate,
            sample_rate=sample_rate,
            frame_rate=frame_rate,
        )

    def _create_enroller(
        self,
        selector: FaceSelector,
        strict: bool,
        progress: ProgressCallback,
        skip_doubtful: bool = False,
        same_people: bool = False,
    ) -> Enroller:
        return Enroller(
            store=self._store,
            index=self._get_index(),
            selector=selector,
            strict=strict,
            skip_doubtful=skip_doubtful,
            same_people=same_people,
            progress=progress,
            n_jobs=self.n_jobs,
        )

    def _get_index(self) -> Index:
        with self._store.database.lock():
            if self._index is None:
                # The file may come from anyone, so a model's path that is stored in it is never opened.
                if not self._is_embedder_given and (name := self._store.get_setting(Setting.EMBEDDER)):
                    self._warn(
                        f"{self._store.name} remembers the embedder {name!r}, which was not passed and is unused"
                    )
                self._index = Index(self._store, Recognizer(embedder=self._embedder), self._progress, self.n_jobs)
            return self._index

    def _clear_index(self) -> None:
        if self._index:
            self._index.clear()

    def _try_load(self) -> None:
        try:
            self.load()
        except FacewarpError:  # The first search reports it. Until then, people can be listed and removed.
            self._index = None


def _validate_people(people: Iterable[PersonId] | None) -> list[PersonId] | None:
    if isinstance(people, str | bytes) or not isinstance(people, Iterable | None):
        raise InputTypeError(f"people must be a list of ids, such as [{people!r}], got {people!r}")
    return None if people is None else [validate_person_id(person, "each of people") for person in people]


def _get_photo_id(photo: Photo | int) -> int:
    return photo.id if isinstance(photo, Photo) else validate_integer("photo", photo)
