"""The HTML page of a library's clusters."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..clustering.linkage import compute_typicality
from ..clustering.state import FaceRecord, LibraryState
from ..io import html

_MAX_TYPICAL_FACES = 12
_MAX_ATYPICAL_FACES = 12
_MAX_SINGLETONS = 500
_MAX_ERRORS = 200


def encode_report(
    state: LibraryState,
    faces_by_cluster: Mapping[int, Sequence[FaceRecord]],
    names: Mapping[int, str],
    model_version: str,
    *,
    is_overview: bool,
) -> Iterator[bytes]:
    """Return the page's chunks. An overview abridges large clusters, and shows the unnamed singletons together."""
    paths_by_photo = state.list_paths_by_photo()
    errors = [(path, record.error) for path, record in state.list_files().items() if record.error and is_overview]
    singletons = {
        cluster_id: faces[0]
        for cluster_id, faces in faces_by_cluster.items()
        if is_overview and len(faces) == 1 and cluster_id not in names
    }

    def describe_face(face: FaceRecord) -> dict[str, Any]:
        paths = paths_by_photo[face.photo_id]
        return {"record": face, "paths": paths, "file_name": Path(paths[0]).name, "crop": state.read_crop(face.id)}

    def describe_cluster(cluster_id: int) -> dict[str, Any]:
        faces = _sort_by_typicality(state, faces_by_cluster[cluster_id], model_version)
        omitted_count = max(0, len(faces) - _MAX_TYPICAL_FACES - _MAX_ATYPICAL_FACES) if is_overview else 0
        return {
            "id": cluster_id,
            "name": names.get(cluster_id),
            "face_count": len(faces),
            "omitted_count": omitted_count,
            "first_faces": map(describe_face, faces[:_MAX_TYPICAL_FACES]),
            "last_faces": map(describe_face, faces[_MAX_TYPICAL_FACES + omitted_count :]),
        }

    return html.encode_page(
        "clusters.html",
        gallery=state.path.name.removesuffix("-library"),
        face_count=sum(map(len, faces_by_cluster.values())),
        cluster_count=len(faces_by_cluster),
        named_count=len(names.keys() & faces_by_cluster.keys()),
        clusters=(describe_cluster(cluster_id) for cluster_id in faces_by_cluster if cluster_id not in singletons),
        singleton_count=len(singletons),
        singletons=[describe_face(face) for face in sorted(singletons.values(), key=_get_prominence)[:_MAX_SINGLETONS]],
        error_count=len(errors),
        errors=errors[:_MAX_ERRORS],
    )


def _get_prominence(face: FaceRecord) -> tuple[bool, int]:
    _, top, _, bottom = face.bbox
    return bool(face.quality_failure), top - bottom


def _sort_by_typicality(state: LibraryState, faces: Sequence[FaceRecord], model_version: str) -> list[FaceRecord]:
    current_faces = [face for face in faces if face.model_version == model_version]
    if len(current_faces) > 1:
        order = np.argsort(-compute_typicality(state.read_templates(current_faces)), kind="stable")
        current_faces = [current_faces[index] for index in order]
    return current_faces + [face for face in faces if face.model_version != model_version]
