"""The links from a library's clusters to a gallery's people, and the erasure of a person from the library.

A link identifies an enrolled photo by its pixels and its face's position. So the library stores no name, and it follows
every rename, merge and restore of the gallery.
"""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from ..clustering.state import EnrollmentLink, FaceRecord, LibraryState, get_state_path
from ..errors import GalleryError
from ..recognition.features import References
from ..recognition.recognizer import Recognizer
from ..recognition.scoring import compute_score_threshold
from ..recognition.template import get_model_version
from .person import PersonId
from .schema import Landmarks
from .store import Photo, Store
from .token import Token

_COMPARISON_BATCH_SIZE = 2048


def create_link(store: Store, photo: Photo, cluster_id: int, face_id: int, *, is_added: bool) -> EnrollmentLink:
    """Return the link from a face of a cluster to its enrolled `photo`."""
    token = store.get_token(photo.id)
    return EnrollmentLink(cluster_id, face_id, token.digest, msgspec.json.encode(token.landmarks).decode(), is_added)


def iter_linked_photos(state: LibraryState, store: Store) -> Iterator[tuple[EnrollmentLink, Photo]]:
    """Yield each link whose photo is enrolled, oldest first, with that photo."""
    for link in state.list_links():
        try:
            landmarks = msgspec.json.decode(link.token_landmarks, type=Landmarks)
        except (msgspec.DecodeError, TypeError) as error:
            raise GalleryError(f"{state.path}: the enrollment of face {link.face_id} is damaged ({error})") from error
        if photo := store.find_duplicate(Token(b"", landmarks, link.token_digest)):
            yield link, photo


def get_cluster_people(state: LibraryState, store: Store) -> dict[int, Photo]:
    """Return the oldest linked photo of each named cluster. That photo's person is the cluster's."""
    with store.database.transaction():
        return {link.cluster_id: photo for link, photo in reversed(list(iter_linked_photos(state, store)))}


def erase_from_library(store: Store, person_ids: Sequence[PersonId]) -> None:
    """Erase people's faces from the gallery's library, if it has one. Call it while they are still enrolled.

    It erases their clusters, and the faces that match them among those that are not named as somebody else.

    Raises
    ------
    NotEnrolledError
        If one of them is not enrolled. Nothing is erased then.
    GalleryError
        If the library can't be read or written.
    """
    if not (path := _find_state_path(store)):
        return
    photos_by_person = [store.list_photos(person_id) for person_id in person_ids]
    stored_ids = {photos[0].person for photos in photos_by_person if photos}
    with LibraryState(path) as state, state.begin_erasure():
        people = get_cluster_people(state, store)
        faces = state.list_faces()
        face_ids = [
            face.id for face in faces if face.cluster_id in people and people[face.cluster_id].person in stored_ids
        ]
        unnamed_faces = [face for face in faces if face.cluster_id not in people]
        tokens = [store.get_token(photo.id) for photos in photos_by_person for photo in photos]
        for link, photo in iter_linked_photos(state, store):
            if photo.person in stored_ids:
                state.delete_link(link)
        state.erase_faces(face_ids + _find_matching_faces(state, unnamed_faces, tokens))


def erase_last_photo_from_library(store: Store, photo_id: int) -> None:
    """Call `erase_from_library` for a photo's person, if removing that photo will remove them."""
    if _find_state_path(store):
        person_ids = [photo.person for photo in store.list_photos() if photo.id == photo_id]
        if person_ids and len(store.list_photos(*person_ids)) == 1:
            erase_from_library(store, person_ids)


def _find_state_path(store: Store) -> Path | None:
    path = store.database.path and get_state_path(store.database.path)
    return path if path and os.path.lexists(path) else None


def _find_matching_faces(state: LibraryState, faces: list[FaceRecord], tokens: list[Token]) -> list[int]:
    """Return the ids of the faces that match a token, and of the others of a cluster in which most faces do."""
    recognizer = Recognizer()
    model_version = get_model_version()
    comparable_faces = [face for face in faces if face.model_version == model_version]
    if not comparable_faces or not tokens:
        return []
    references = References.from_templates([recognizer.create_template(token.align()) for token in tokens])
    similarities = [
        recognizer.compute_similarities(References.from_templates(state.read_templates(batch)), references).max(1)
        for batch in itertools.batched(comparable_faces, _COMPARISON_BATCH_SIZE, strict=False)
    ]
    cluster_count = len({face.subcluster_id or -face.id for face in comparable_faces})
    scores = recognizer.score_pairs(np.concatenate(similarities), cluster_count * len(tokens))
    matching_ids = set()
    votes: defaultdict[int | None, int] = defaultdict(int)
    for face, is_match in zip(comparable_faces, (scores >= compute_score_threshold()).tolist(), strict=True):
        votes[face.subcluster_id] += 1 if is_match else -1
        if is_match:
            matching_ids.add(face.id)
    return [
        face.id for face in faces if face.id in matching_ids or (face.subcluster_id and votes[face.subcluster_id] > 0)
    ]
