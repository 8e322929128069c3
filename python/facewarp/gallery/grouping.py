"""Clustering faces that are not enrolled: those of any photos, and the unknown ones among identification results."""

import operator
import os
import reprlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from .. import parallel
from .._progress import ProgressCallback, track_silently
from .._validation import resolve_n_jobs, validate_callable, validate_list
from ..clustering.linkage import cluster_templates, compute_typicality
from ..errors import EmbedderError, FacewarpError, InputError, InputTypeError
from ..io import discovery
from ..io.images import ImageLike
from ..localization import Face
from ..recognition.config import DEFAULT_FALSE_ACCEPT_RATE
from ..recognition.external import EmbedderSpec, load_embedder
from ..recognition.recognizer import Recognizer
from ..recognition.scoring import compute_score_threshold
from ..recognition.template import Template
from .detection import FaceSelector
from .identification import ProbeExtractor
from .results import Match

type Source = str | os.PathLike[str] | int


@dataclass(frozen=True)
class ClusterMember:
    """A face in a `Cluster`.

    Attributes
    ----------
    source : str, path or int
        The photo's path as it was given, or its index in `photos` if it is not a path.
    face : Face
        The detection in that photo.
    quality_failure : str or None
        Why the face is too poor to compare. Such a face is alone in its cluster.
    """

    source: Source
    face: Face = field(repr=False)
    quality_failure: str | None = None


@dataclass(frozen=True)
class Cluster:
    """The faces of one person.

    Attributes
    ----------
    members : tuple of ClusterMember
        In order of descending mean similarity to the others, so a wrong face is likely to be last.
    """

    members: tuple[ClusterMember, ...]

    def __len__(self) -> int:
        return len(self.members)


def cluster_faces(
    photos: str | os.PathLike[str] | Iterable[ImageLike],
    embedder: EmbedderSpec | None = None,
    *,
    false_accept_rate: float = DEFAULT_FALSE_ACCEPT_RATE,
    min_face_size: float | None = None,
    min_confidence: float | None = None,
    n_jobs: int | None = None,
    progress: ProgressCallback = track_silently,
    warn: Callable[[str], None] = warnings.warn,
) -> list[Cluster]:
    """Group every face in some photos by person. The result does not depend on the order of `photos`.

    Nothing is stored. `Library` keeps its clusters between runs, and names them.

    Parameters
    ----------
    photos : path, or iterable of images
        A directory stands for the photos under it.
    embedder : str, path or callable, optional
        External embedding model, as for `Gallery`.
    false_accept_rate : float
        Target rate at which a face joins another person's cluster, between 0 and 1.
    min_face_size, min_confidence : float, optional
        Detection options, as for `locate_all`.
    n_jobs, progress
        As for `Gallery`.
    warn : callable
        Receives the error message of each photo that can't be read. Such a photo is skipped.

    Returns
    -------
    clusters : list of Cluster
        The largest first. Each detected face is in exactly one, so a person who appears once has a cluster of one.

    Raises
    ------
    InputError
        If a parameter is invalid.
    FacewarpError
        The first photo's error, if no photo can be read.
    """
    compute_score_threshold(false_accept_rate)
    resolve_n_jobs(n_jobs)
    validate_callable("progress", progress, allow_none=False)
    validate_callable("warn", warn, allow_none=False)
    recognizer = Recognizer(embedder=load_embedder(embedder))
    extractor = ProbeExtractor(recognizer, FaceSelector(min_face_size=min_face_size, min_confidence=min_confidence))
    members, templates = _extract_members(extractor, _expand_directories(photos), n_jobs, progress, warn)
    usable = [index for index, member in enumerate(members) if not member.quality_failure]
    groups = cluster_templates(recognizer, [templates[index] for index in usable], false_accept_rate, n_jobs=n_jobs)
    groups = [[usable[index] for index in group] for group in groups]
    groups += ([index] for index, member in enumerate(members) if member.quality_failure)

    def get_sort_key(index: int) -> tuple[bytes, str]:
        return templates[index].embedding.tobytes(), str(members[index].source)

    for group in groups:
        typicality = dict(zip(group, compute_typicality([templates[index] for index in group]), strict=True))
        group.sort(key=get_sort_key)
        group.sort(key=typicality.__getitem__, reverse=True)
    groups.sort(key=lambda group: (-len(group), get_sort_key(group[0])))
    return [Cluster(tuple(members[index] for index in group)) for group in groups]


def group_unknown(matches: Iterable[Match], false_accept_rate: float = DEFAULT_FALSE_ACCEPT_RATE) -> list[int | None]:
    """Cluster the faces whose status is "unknown", as `cluster_faces` does.

    Parameters
    ----------
    matches : iterable of Match
        Results that were computed with the same embedder, or all without one.
    false_accept_rate : float
        Target rate at which a face joins another person's group, between 0 and 1.

    Returns
    -------
    groups : list of (int or None)
        For each match its group number, or None if its status is not "unknown". The groups are numbered from 1, in
        order of first appearance. Which faces share a group does not depend on the order of `matches`.

    Raises
    ------
    InputError
        If `matches` holds anything but `Match` objects, or mixes embedders.
    """
    compute_score_threshold(false_accept_rate)
    matches = validate_list("matches", matches, Match)
    indices = [index for index, match in enumerate(matches) if match.status == "unknown"]
    embedders = [matches[index].recognizer.embedder for index in indices]
    if len({embedder and embedder.version for embedder in embedders}) > 1:
        names = sorted({str(embedder and embedder.name) for embedder in embedders})
        raise InputError(f"matches must all come from one embedder, got {', '.join(names)}")
    group_numbers: list[int | None] = [None] * len(matches)
    if indices:
        templates = [matches[index].template for index in indices]
        groups = cluster_templates(matches[indices[0]].recognizer, templates, false_accept_rate)
        for group_number, group in enumerate(sorted(groups, key=min), 1):
            for index in group:
                group_numbers[indices[index]] = group_number
    return group_numbers


def _expand_directories(photos: Any) -> Iterable[tuple[Source, ImageLike]]:
    """Pair each photo with its source. Only a list is expanded at once, so that an iterator's images are not held."""
    if isinstance(photos, str | os.PathLike):
        photos = [photos]
    is_one_array = isinstance(photos, np.ndarray) and (photos.ndim < 3 or photos.shape[2:] in ((3,), (4,)))
    if is_one_array or isinstance(photos, bytes) or not isinstance(photos, Iterable):
        raise InputTypeError(f"photos must be a directory or a list of photos, got {reprlib.repr(photos)}")

    def iter_photos() -> Iterator[tuple[Source, ImageLike]]:
        for index, photo in enumerate(photos):
            if not isinstance(photo, str | os.PathLike):
                yield index, photo
            elif Path(photo).is_dir():
                yield from ((file.path, file.path) for file in discovery.find_photos(photo))
            else:
                yield photo, photo

    return list(iter_photos()) if isinstance(photos, list | tuple) else iter_photos()


def _extract_members(
    extractor: ProbeExtractor,
    items: Iterable[tuple[Source, ImageLike]],
    n_jobs: int | None,
    progress: ProgressCallback,
    warn: Callable[[str], None],
) -> tuple[list[ClusterMember], list[Template]]:
    sources: list[Source] = []

    def iter_photos() -> Iterator[ImageLike]:
        for source, photo in items:
            sources.append(source)
            yield photo

    photos = list(iter_photos()) if isinstance(items, list) else iter_photos()
    process_count = extractor.recognizer.choose_process_count(photos)
    results = parallel.map_items(
        ProbeExtractor.extract_all, photos, shared=extractor, n_jobs=n_jobs, processes=process_count
    )
    members: list[ClusterMember] = []
    templates: list[Template] = []
    errors = []
    for index, result in enumerate(progress(results, "Reading", operator.length_hint(photos))):
        if isinstance(result, EmbedderError | InputTypeError):
            raise result
        if isinstance(result, FacewarpError):
            errors.append(result)
            continue
        members += (ClusterMember(sources[index], probe.face, probe.quality_failure) for probe in result)
        templates += (probe.template for probe in result)
    if errors and len(errors) == len(sources):
        raise errors[0]
    for error in errors:
        warn(str(error))
    return members, templates
