"""Finding the photos in directories, reading files within a size limit, and naming files."""

import itertools
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .._validation import validate_path, validate_paths
from ..errors import InputError, LimitError, translate_os_errors

type PathLike = str | os.PathLike[str]

# In case-folded form: the metadata of file managers, and the recycle bins and snapshots of drives and NAS shares.
_SYSTEM_NAMES = {
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "icon\r", "@eadir", "@__thumb", "@transcode", "@tmp"),
    *("$recycle.bin", "#recycle", "@recycle", "@sharebin", "recycler", "recycled", "recycle bin", "trashbox"),
    *("network trash folder", "temporary items", "system volume information", "lost+found"),
    *("#snapshot", "~snapshot", "@recently-snapshot", "@sharesnap"),
}
_SIDECAR_SUFFIXES = ".xmp", ".aae"
_IMAGE_SUFFIXES = {
    *("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "gif", "bmp", "tif", "tiff", "webp", "heic", "heif", "hif", "avif"),
    *("jxl", "jp2", "j2k", "pbm", "pgm", "ppm", "pnm", "pdf"),
}
# These may contain a photo. Reading one fails, which tells the user that a photo is missing.
UNSUPPORTED_SUFFIXES = {
    *("psd", "xcf", "dng", "cr2", "cr3", "nef", "arw", "orf", "raf", "rw2", "ras", "rgb", "xbm", "xpm"),
    *("doc", "docx", "odt", "rtf", "pages", "ppt", "pptx", "odp", "eml", "msg", "zip", "rar", "7z"),
}
_MAX_LISTED_PATHS = 20
_MAX_NAME_BYTES = 200  # file systems allow 255, and a number and an extension are appended


@dataclass(frozen=True)
class PhotoFile:
    """A file to read."""

    path: Path
    relative: Path
    """Its path under the source directory, or its name if the file itself was the source."""


class InputListing(NamedTuple):
    """Every input file."""

    photos: list[PhotoFile]
    skipped: list[PhotoFile]
    """The files that contain no photo, such as notes and tables. Name them to the user."""


def list_inputs(sources: PathLike | Iterable[PathLike], skip: Iterable[PathLike] = ()) -> InputListing:
    """List every file under `sources` once, in the order given and then by name.

    Hidden files, sidecars, file managers' metadata and recycle bins are ignored.

    Parameters
    ----------
    sources : path or iterable of paths
        Files and directories.
    skip : iterable of paths
        Directories not to enter.

    Returns
    -------
    listing : InputListing
        Its `photos` has everything that may be a photo, so that reading it either works or reports the cause: a file
        that is itself a source, even a missing one; an image, by extension or content; a PDF, document or archive; a
        broken link; a directory that can't be listed.

    Raises
    ------
    InputError
        If an argument is not a valid path.
    """
    visited = {os.path.realpath(directory) for directory in validate_paths("skip", skip)}
    photos: dict[str, PhotoFile] = {}
    skipped: dict[str, PhotoFile] = {}
    for source in validate_paths("sources", sources):
        for path in walk_files(source, visited) if source.is_dir() else [source]:
            file = PhotoFile(path, Path(path.name) if path == source else Path(*path.parts[len(source.parts) :]))
            files = photos if path == source or _may_contain_photo(path) else skipped
            files.setdefault(os.path.abspath(path), file)  # noqa: PTH100 (two links to one file are two inputs)
    return InputListing(list(photos.values()), [file for key, file in skipped.items() if key not in photos])


def find_photos(sources: PathLike | Iterable[PathLike], skip: Iterable[PathLike] = ()) -> list[PhotoFile]:
    """Return the `photos` of `list_inputs`."""
    return list_inputs(sources, skip).photos


def require_photos(sources: PathLike | Iterable[PathLike], skip: Iterable[PathLike] = ()) -> InputListing:
    """Return `list_inputs`'s listing, or raise `InputError` if it has no photo."""
    paths = validate_paths("sources", sources)
    listing = list_inputs(paths, skip)
    if not listing.photos:
        raise InputError(f"no photos were found in {format_paths(paths) or 'an empty list'}")
    return listing


def walk_files(directory: Path, visited: set[str] | None = None) -> Iterator[Path]:
    """Iterate over the files under `directory` by name, except hidden and system files.

    Parameters
    ----------
    directory : Path
        The root. A directory that can't be listed is yielded instead of its files.
    visited : set of str, optional
        The real paths of directories to skip. Each directory that is entered is added.
    """
    return _walk_directory(directory, Path(os.path.realpath(directory)), set() if visited is None else visited)


def read_bytes(path: PathLike, max_size: int) -> bytes:
    """Return a file's content.

    Raises
    ------
    LimitError
        If it has more than `max_size` bytes.
    FileError
        If it can't be read.
    """
    with translate_os_errors(path), validate_path("path", path).open("rb") as file:
        # In chunks, because one read allocates all that it asks for.
        data = bytearray()
        while len(data) <= max_size and (chunk := file.read(1 << 20)):
            data += chunk
    if len(data) > max_size:
        raise LimitError(f"{path}: the file exceeds the limit of {max_size:,} bytes")
    return bytes(data)


def format_paths(paths: Sequence[PathLike]) -> str:
    """Join paths for a message: all of a few, or the first of many and a count."""
    remainder = f" and {len(paths) - _MAX_LISTED_PATHS:,} more" if len(paths) > _MAX_LISTED_PATHS else ""
    return ", ".join(map(str, paths[:_MAX_LISTED_PATHS])) + remainder


def iter_numbered_names(name: Path) -> Iterator[Path]:
    """Yield a.jpg, a (2).jpg, a (3).jpg and so on."""
    yield name
    for number in itertools.count(2):
        yield name.with_name(f"{name.stem} ({number}){name.suffix}")


def sanitize_name(text: str) -> str:
    """Return the visible file name, valid on every system, that is closest to `text`. Two texts may give one name."""
    from pathvalidate import sanitize_filename

    printable = "".join(char if char.isprintable() else "_" for char in unicodedata.normalize("NFC", text))
    name = printable.encode()[:_MAX_NAME_BYTES].decode(errors="ignore").strip(". ") or "_"
    return sanitize_filename(name, replacement_text="_", platform="universal", fs_encoding="utf-8")


def _walk_directory(directory: Path, root: Path, visited: set[str]) -> Iterator[Path]:
    visited.add(os.path.realpath(directory))
    try:
        with os.scandir(directory) as listing:
            entries = sorted(listing, key=lambda entry: (entry.name.casefold(), entry.name))
    except OSError:
        yield directory
        return
    for entry in entries:
        path = directory / entry.name
        if _is_ignored(entry.name):
            continue
        if path.is_dir():
            real_path = Path(os.path.realpath(path))
            is_duplicate = entry.is_symlink() and (_is_reachable(real_path, root) or root.is_relative_to(real_path))
            if not is_duplicate and str(real_path) not in visited:
                yield from _walk_directory(path, root, visited)
        elif path.is_file() or not path.exists():  # a broken link, but no pipe or device
            yield path


def _is_ignored(name: str) -> bool:
    folded_name = name.casefold()
    return name.startswith((".", "~$")) or folded_name in _SYSTEM_NAMES or folded_name.endswith(_SIDECAR_SUFFIXES)


def _is_reachable(directory: Path, root: Path) -> bool:
    """Return whether a walk from `root` enters `directory` under its own name."""
    return directory.is_relative_to(root) and not any(map(_is_ignored, directory.relative_to(root).parts))


def _may_contain_photo(path: Path) -> bool:
    from .decoding import is_image_file

    suffix = path.suffix[1:].lower()
    return suffix in _IMAGE_SUFFIXES or suffix in UNSUPPORTED_SUFFIXES or not path.is_file() or is_image_file(path)
