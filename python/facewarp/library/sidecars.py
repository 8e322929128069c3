"""Reconciling the photos' XMP sidecars with a library's named clusters."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .._progress import ProgressCallback
from ..clustering.state import FileRecord, LibraryState
from ..errors import FacewarpError, InputError
from ..imaging.boxes import normalize_box
from ..io import atomic, xmp
from .scan import get_stat_signature


@dataclass
class SidecarReport:
    """The result of `Library.write_sidecars`.

    Attributes
    ----------
    written : list of Path
        The sidecars that were created or changed.
    unchanged_count : int
        Photos with a named face whose sidecar needed no change.
    conflicts : list of (Path, str, str)
        A sidecar, a name that was not written, and the name that another program has given that face.
    errors : list of FacewarpError
        One for each photo whose sidecar could not be updated. Such a sidecar is left as it is.
    """

    written: list[Path] = field(default_factory=list)
    unchanged_count: int = 0
    conflicts: list[tuple[Path, str, str]] = field(default_factory=list)
    errors: list[FacewarpError] = field(default_factory=list)


def write_sidecars(state: LibraryState, names: Mapping[int, str], progress: ProgressCallback) -> SidecarReport:
    """Give each file's sidecar a region for each face whose cluster is in `names`, and no other of facewarp's."""
    regions_by_photo = defaultdict(list)
    with state.begin_read():
        records = {Path(path): record for path, record in state.list_files().items() if record.photo_id}
        photos = state.list_photos()
        for face in state.list_faces():
            if face.cluster_id and face.cluster_id in names:
                box = normalize_box(face.bbox, photos[face.photo_id].size_wh)
                regions_by_photo[face.photo_id].append(xmp.Region(names[face.cluster_id], box))
    report = SidecarReport()
    items = zip(records.items(), xmp.find_sidecars(list(records)), strict=True)
    for (path, record), sidecar_path in progress(items, "Writing sidecars", len(records)):
        try:
            if regions := regions_by_photo.get(record.photo_id or 0, []):
                validate_file_is_unchanged(path, record)
            is_changed, conflicts = xmp.write_regions(path, sidecar_path, regions)
        except FacewarpError as error:
            report.errors.append(error)
            continue
        report.conflicts += ((sidecar_path, *conflict) for conflict in conflicts)
        if is_changed:
            report.written.append(sidecar_path)
        elif regions:
            report.unchanged_count += 1
    return report


def validate_file_is_unchanged(path: Path, record: FileRecord) -> None:
    """Raise a `FacewarpError` unless a file has the content that was scanned, in which its faces' boxes are valid."""
    if get_stat_signature(path) != record.stat_signature and atomic.compute_digest(path) != record.digest:
        raise InputError(f"{path}: the file has changed since the last scan; scan it again")
