"""Enrollment entries from the named face regions in photos' XMP metadata."""

import functools
from collections.abc import Sequence
from pathlib import Path

from .. import parallel
from .._progress import ProgressCallback, track_silently
from ..errors import FacewarpError, InputError, NoFaceError
from ..imaging.boxes import BoundingBox, match_boxes, normalize_box
from ..io import discovery, xmp
from ..localization import Face
from .detection import FaceSelector
from .enrollment import Entry
from .entries import EntryListing


def list_region_entries(
    sources: Sequence[Path],
    *,
    min_face_size: float | None = None,
    min_confidence: float | None = None,
    n_jobs: int | None = None,
    progress: ProgressCallback = track_silently,
) -> EntryListing:
    """List an entry for each named MWG face region of the photos under `sources`.

    A region only selects among the detected faces, so one that is misplaced gives an error, and not a bad template.

    Parameters
    ----------
    sources : sequence of Path
        Files and directories.
    min_face_size, min_confidence : float, optional
        Detection options, as for `locate_all`.
    n_jobs, progress
        As for `Gallery`.

    Returns
    -------
    listing : EntryListing
        Its `unmatched_photos` have no named region.

    Raises
    ------
    InputError
        If there is no photo, or no photo has a named region.
    """
    selector = FaceSelector(min_face_size=min_face_size, min_confidence=min_confidence)
    photos, skipped_files = discovery.require_photos(sources)
    paths = [photo.path for photo in photos]
    items = zip(paths, xmp.find_sidecars(paths), strict=True)
    results = parallel.map_items(functools.partial(_find_named_faces, selector), items, n_jobs=n_jobs)
    listing = EntryListing([], [], skipped_files, [])
    for photo, result in zip(photos, progress(results, "Reading regions", len(photos)), strict=True):
        if isinstance(result, FacewarpError):
            listing.errors.append((None, InputError(str(result))))
        elif not result:
            listing.unmatched_photos.append(photo)
        else:
            for name, face in result:
                if face:
                    listing.entries.append(Entry(name, photo.path, face, source=photo.relative.as_posix()))
                else:
                    listing.errors.append(
                        (name, NoFaceError(f"{photo.path}: no face was found in the region of {name}"))
                    )
    if not listing.entries and not listing.errors:
        raise InputError(f"no photo in {discovery.format_paths(sources)} has a named MWG face region")
    return listing


def find_faces_in_boxes(selector: FaceSelector, path: Path, boxes: Sequence[BoundingBox]) -> list[Face | None]:
    """Return the detection in each of `boxes`, which are fractions of the photo as viewed, or None if it has none."""
    image, faces = selector.load_all_faces(path)
    matches = match_boxes(boxes, [normalize_box(face.bbox, image.shape[1::-1]) for face in faces])
    return [faces[matches[index]] if index in matches else None for index in range(len(boxes))]


def _find_named_faces(selector: FaceSelector, paths: tuple[Path, Path]) -> list[tuple[str, Face | None]]:
    photo_path, sidecar_path = paths
    if not (regions := xmp.read_regions(photo_path, sidecar_path)):
        return []
    faces = find_faces_in_boxes(selector, photo_path, [region.box for region in regions])
    return [(region.name, face) for region, face in zip(regions, faces, strict=True)]
