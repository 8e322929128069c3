"""`facewarp identify --sort-into`: copying photos into a directory for each person."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import FacewarpError, translate_os_errors
from ..gallery.person import make_directory_names
from ..io import atomic, discovery

UNKNOWN_DIRECTORY = "_unknown"

_MAX_UNTRUNCATED_LENGTH = 50  # A name of this many characters always fits in a file name.
_NON_ALPHANUMERIC_PATTERN = re.compile(r"[\W_]+")


class LabeledPhoto(NamedTuple):
    """One face's photo, with its person if it was identified, or else its group of unknown faces, if any."""

    path: Path
    person: str | None
    group: int | None


def sort_photos(output_directory: Path, photos: Sequence[LabeledPhoto], people: Iterable[str]) -> list[FacewarpError]:
    """Copy each photo to its label's directory, unless it is there already, and return the errors.

    `people` holds every enrolled id, so that a directory's name does not depend on who is in the photos.
    """
    identified = {photo.person for photo in photos if photo.person}
    directory_names = make_directory_names(identified | find_name_collisions(identified, people), (UNKNOWN_DIRECTORY,))
    paths_by_group = defaultdict(list)
    for photo in photos:
        if photo.group:
            paths_by_group[photo.group].append(photo.path)
    copier = _Copier()
    group_directories = {
        group: _choose_group_directory(output_directory, group, paths, copier)
        for group, paths in paths_by_group.items()
    }
    errors = []
    for path, person, group in photos:
        directory = output_directory / (directory_names[person] if person else UNKNOWN_DIRECTORY)
        try:
            copier.copy_file(path, group_directories[group] if group else directory)
        except FacewarpError as error:
            errors.append(error)
    return errors


def find_name_collisions(identified: set[str], people: Iterable[str]) -> set[str]:
    """Return those of `people` whose directory may equal an identified person's. Sanitizing every name is slower."""

    def fold_name(name: str) -> str:
        return _NON_ALPHANUMERIC_PATTERN.sub("", name.casefold())

    used_names = {fold_name(discovery.sanitize_name(person)) for person in identified}
    return {person for person in people if len(person) > _MAX_UNTRUNCATED_LENGTH or fold_name(person) in used_names}


class _Copier:
    """Copies files under numbered names. Each target is read once, however many sources share a name."""

    def __init__(self) -> None:
        self._free_paths: dict[Path, tuple[Path, Iterator[Path]]] = {}
        self._digests: defaultdict[Path, set[str]] = defaultdict(set)

    def has_copy(self, source: Path, directory: Path) -> bool:
        self._find_free_path(directory / source.name)
        with suppress(OSError):
            return atomic.compute_digest(source) in self._digests[directory / source.name]
        return False

    def copy_file(self, source: Path, directory: Path) -> None:
        if not self.has_copy(source, directory):
            with translate_os_errors(source):
                content = source.read_bytes()
            atomic.write_file(self._find_free_path(directory / source.name), content, sources=[source])

    def _find_free_path(self, preferred_path: Path) -> Path:
        """Return the first unused numbered name, and record the digests of the files before it."""
        if preferred_path not in self._free_paths:
            candidates = discovery.iter_numbered_names(preferred_path)
            self._free_paths[preferred_path] = next(candidates), candidates
        path, candidates = self._free_paths[preferred_path]
        while os.path.lexists(path):
            with suppress(OSError):
                if path.is_file():
                    self._digests[preferred_path].add(atomic.compute_digest(path))
            path = next(candidates)
        self._free_paths[preferred_path] = path, candidates
        return path


def _choose_group_directory(output_directory: Path, group: int, paths: list[Path], copier: _Copier) -> Path:
    """Each run numbers its groups anew, so a directory of that number may hold another person."""
    return next(
        directory
        for directory in discovery.iter_numbered_names(output_directory / f"{UNKNOWN_DIRECTORY} {group}")
        if not os.path.lexists(directory) or any(copier.has_copy(path, directory) for path in paths)
    )
