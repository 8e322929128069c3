"""Restoring a gallery from a backup."""

import os
from contextlib import closing
from pathlib import Path

from .._sqlite import Database, get_pragma
from .._validation import validate_path
from ..errors import ExistingFileError, GalleryError, InputError, translate_os_errors
from ..io import atomic
from .schema import UnreadableFileError, connect_file, is_empty, open_database


def restore_gallery(
    gallery: str | os.PathLike[str], backup: str | os.PathLike[str], *, overwrite: bool = False
) -> None:
    """Replace a gallery's content with a backup's, in one transaction.

    Unlike copying the file, this is safe after a crash, when SQLite would apply the old gallery's journal to the copy,
    and while other processes have the gallery open. They see the restored people at their next call.

    Parameters
    ----------
    gallery : str or path
        The file to restore. It is created if it does not exist.
    backup : str or path
        A gallery file, as `Gallery.export` writes it. It is checked first, and is not changed.
    overwrite : bool
        Whether to replace an existing file, even a damaged one. Changes made since the backup are lost, and people
        who were removed since then come back.

    Raises
    ------
    ExistingFileError
        If `gallery` holds data and `overwrite` is false.
    MissingFileError
        If `backup` does not exist.
    GalleryError
        If `backup` is damaged or not a gallery, or if `gallery` is locked or cannot be written.
    InputError
        If `backup` is a directory, or is the same file as `gallery`.
    """
    gallery_path = validate_path("gallery", gallery)
    backup_path = validate_path("backup", backup)
    if backup_path.is_dir():
        raise InputError(f"{backup_path}: backup must be a gallery file; import an export directory instead")
    atomic.validate_outputs_are_not_inputs([backup_path], [gallery_path])
    with closing(open_database(backup_path, read_only=True)) as source:
        with source.transaction() as connection:
            if (problem := get_pragma(connection, "integrity_check(1)")) != "ok":
                raise GalleryError(f"{backup_path}: the backup is damaged ({' '.join(problem.split())})")
        try:
            _copy_pages(source, gallery_path, overwrite)
        except UnreadableFileError as error:
            if not overwrite:
                raise _make_existing_file_error(gallery_path) from error
            with translate_os_errors(gallery_path):
                os.truncate(gallery_path, 0)  # SQLite discards the journal of an empty file.
            _copy_pages(source, gallery_path, overwrite)


def _copy_pages(source: Database, path: Path, overwrite: bool) -> None:
    # Opening the file rolls back its journal, so an interrupted restore to a new file leaves an empty one.
    with closing(connect_file(path, create=True)) as target:
        if not overwrite and not is_empty(target):
            raise _make_existing_file_error(path)
        target.copy_from(source)


def _make_existing_file_error(path: Path) -> ExistingFileError:
    return ExistingFileError(f"{path}: the file exists; to replace it with the backup, pass `overwrite=True`")
