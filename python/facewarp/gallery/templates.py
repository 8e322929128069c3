"""Identification against templates that the caller stores, with the gallery's accept rule."""

import dataclasses
import reprlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from .._validation import validate_integer
from ..errors import InputError, InputTypeError
from ..io.images import ImageLike
from ..localization import Face
from ..localization.face import Eyes
from ..recognition.config import DEFAULT_FALSE_ACCEPT_RATE
from ..recognition.external import Embedder, EmbedderSpec, load_embedder
from ..recognition.features import References
from ..recognition.preprocessing import AlignedFace
from ..recognition.recognizer import Recognizer
from ..recognition.template import Template
from .detection import FaceSelector
from .enrollment import extract_reference
from .identification import Identifier, Probe
from .index import MemoryPhotos
from .results import Match
from .store import Photo
from .token import Token


def extract_template(
    photo: ImageLike,
    eyes: Eyes | None = None,
    *,
    face: Face | None = None,
    embedder: EmbedderSpec | Embedder | None = None,
    min_face_size: float | None = None,
    min_confidence: float | None = None,
) -> Template:
    """Extract one face's template, to store in your own database or to search it with.

    Parameters
    ----------
    photo, eyes, face
        As for `Gallery.identify`.
    embedder : str, path, callable or Embedder, optional
        External embedding model, as for `Gallery`. Pass the result of `load_embedder` to load it only once.
    min_face_size, min_confidence : float, optional
        Detection options, as for `locate_all`.

    Returns
    -------
    template : Template
        It serves as a probe and as a candidate of `match_templates`. Its `quality_failure` is not None if
        `Gallery.add` would refuse the face for its quality.

    Raises
    ------
    NoFaceError
        If no face is found.
    InputError
        If the photo cannot be read, or a parameter is invalid.
    """
    selector = FaceSelector(min_face_size=min_face_size, min_confidence=min_confidence)
    recognizer = Recognizer(load_embedder(embedder))
    image, face = selector.load_main_face(photo, eyes, face)
    aligned_face = AlignedFace.from_face(image, face)
    reference = extract_reference(recognizer, Token.from_face(image, face), face)
    return dataclasses.replace(
        recognizer.create_template(aligned_face), reference=reference, face=face, aligned_face=aligned_face
    )


def match_templates(
    template: Template,
    candidates: Mapping[Any, Template | Sequence[Template]],
    *,
    gallery_size: int | None = None,
    false_accept_rate: float = DEFAULT_FALSE_ACCEPT_RATE,
    top: int = 10,
) -> Match:
    """Identify a face among stored templates, as `Gallery.identify` would among their photos.

    Parameters
    ----------
    template : Template
        The probe.
    candidates : mapping of id to Template, or to a list of Template
        Everyone enrolled, or the people nearest to ``template.embedding`` by cosine, each with all of their
        templates. The decision needs the five most similar people, whom the nearest 50 almost always include. With
        fewer than five, it assumes strong runners-up, and is stricter.
    gallery_size : int, optional
        The number of enrolled people from whom `candidates` were selected. The default is ``len(candidates)``.
    false_accept_rate : float
        Target false positive identification rate (FPIR), between 0 and 1.
    top : int
        Maximum number of candidates in the result.

    Returns
    -------
    match : Match
        Its `person` is a key of `candidates`, or None.

    Raises
    ------
    InputError
        If `candidates` is empty, `gallery_size` is less than its length, or the templates were extracted with
        different embedders.
    """
    if not isinstance(template, Template) or template.face is None:
        raise _make_type_error("template", template)
    if not isinstance(candidates, Mapping):
        raise InputTypeError(f"candidates must be a mapping of id to Template, got {type(candidates).__name__}")
    if not candidates or None in candidates:
        raise InputError(f"candidates must have at least one id, and no id None, got {reprlib.repr(list(candidates))}")
    gallery_size = (
        len(candidates) if gallery_size is None else validate_integer("gallery_size", gallery_size, len(candidates))
    )
    photos: list[Photo] = []
    references = []
    labels = []
    for label, (person, value) in enumerate(candidates.items()):
        for number, reference in enumerate(_validate_candidate(person, value, template), 1):
            photos.append(Photo(len(photos) + 1, person, None, f"template {number} of {person}"))
            references.append(reference)
            labels.append(label)
    identifier = Identifier(
        photos=MemoryPhotos(photos, references),
        references=References.from_templates(references, labels),
        recognizer=Recognizer(),
        false_accept_rate=false_accept_rate,
        n_jobs=1,
        gallery_size=gallery_size,
    )
    return identifier.match_probe(Probe(template.face, template, template.aligned_face), top)


def _validate_candidate(person: Hashable, value: object, probe: Template) -> list[Template]:
    """Return one person's templates as references."""
    parameter = f"candidates[{person!r}]"
    references = []
    for template in value if isinstance(value, list | tuple) and value else [value]:
        if not isinstance(template, Template) or template.reference is None:
            raise _make_type_error(parameter, template)
        expected, actual = map(_describe_embedder, (probe, template))
        if actual != expected:
            raise InputError(
                f"{parameter} was extracted with {actual}, but template with {expected}: extract both with the same one"
            )
        references.append(dataclasses.replace(template.reference, aligned_face=template.aligned_face))
    return references


def _describe_embedder(template: Template) -> str:
    return f"the embedder of version {template.external.version}" if template.external else "no embedder"


def _make_type_error(parameter: str, value: object) -> InputTypeError:
    return InputTypeError(
        f"{parameter} must be a Template from extract_template or Template.from_bytes, got {reprlib.repr(value)}"
    )
