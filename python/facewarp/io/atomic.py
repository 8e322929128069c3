"""Atomic, durable writes of output files.

- A file appears complete or not at all, and it and its directory are synced to the disk.
- An existing file is replaced only if nothing is lost: it is empty, has the same bytes, or has a valid checksum
  trailer. Anything else needs `overwrite`.
- A file is no more readable than the `sources` whose content it shows, nor than the file that it replaces.
- A temporary file's name identifies its writer. If that is killed, the next write to the directory removes the file.

The checksum trailer is a last line with the SHA-256 of the rest, which shows that facewarp wrote the file and that it
is unchanged. HTML and SVG parse that line as a comment, and readers of PNG, JPEG and PDF stop before it.
"""

import contextlib
import filecmp
import hashlib
import os
import re
import secrets
import stat
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from types import TracebackType
from typing import NamedTuple, Self

from .._process import is_process_alive
from .._validation import validate_path
from ..errors import ExistingFileError, FileLockedError, InputError, translate_os_errors
from .discovery import PathLike

type Content = bytes | Iterable[bytes] | Callable[[Path], None]
"""Bytes, chunks of bytes, or a function that fills the empty file at the path that it is given, as SQLite does."""

# Release 0.2.0's names have no writer. SQLite appends "-journal" to the name of a database that it fills.
_TEMPORARY_NAME = re.compile(
    r"\.facewarp-(?P<writer>(?P<pid>\d{1,10})-(?P<time>\d{1,12})-[0-9a-f]+)?-?[0-9a-f]{16}\.tmp(-journal)?"
)
_TRAILER = b"\n<!-- facewarp %s -->\n"
_TRAILER_SIZE = len(_TRAILER % hashlib.sha256().hexdigest().encode())
_CHUNK_SIZE = 1 << 20
_RETRY_DELAYS_SECONDS = (0.01, 0.05, 0.2, 0.75)  # virus scanners and indexers hold a file briefly
_IS_WINDOWS = sys.platform == "win32"

_open_batches: set[str] = set()
_clean_directory_mtimes: dict[Path, int] = {}


def write_file(
    path: PathLike,
    data: Content,
    *,
    overwrite: bool = False,
    sources: Iterable[PathLike] = (),
    checksum: bool = False,
) -> None:
    """Write one file atomically, and create its parent directories.

    Parameters
    ----------
    path : path
        The file to write.
    data : bytes, iterable of bytes or callable
        See `Content`.
    overwrite : bool
        Replace any existing file.
    sources : iterable of paths
        The photos or the gallery that the file shows. They limit its permissions.
    checksum : bool
        Append the checksum trailer, so that a later run may replace the file. Use it for plots and HTML pages.

    Raises
    ------
    ExistingFileError
        If replacing the existing file would lose data, and `overwrite` is false.
    FileLockedError
        If another program has the existing file open, on Windows.
    FileError
        If the file can't be written.
    """
    with WriteBatch() as batch:
        batch.write(path, data, overwrite=overwrite, sources=sources, checksum=checksum)


class _PendingWrite(NamedTuple):
    temporary_path: Path
    path: Path
    overwrite: bool


class WriteBatch:
    """Changes to several files, which take effect when the `with` block ends, or not at all if it raises.

    Each file is written at once to a temporary file in its directory, so a batch holds no content in memory. The end of
    the block renames them, in the order given, and then does the removals.
    """

    def __init__(self) -> None:
        self._writer_id = f"{os.getpid()}-{int(time.time())}-{secrets.token_hex(4)}"
        self._writes: list[_PendingWrite] = []
        self._removals: set[Path] = set()
        self._changed_directories: set[Path] = set()
        self._cleaned_directories: set[Path] = set()

    def write(
        self,
        path: PathLike,
        data: Content,
        *,
        overwrite: bool = False,
        sources: Iterable[PathLike] = (),
        checksum: bool = False,
    ) -> None:
        """Add a file to the batch, as in `write_file`. If this raises, the batch is unchanged."""
        path = validate_path("path", path)
        temporary_path = path.parent / f".facewarp-{self._writer_id}-{secrets.token_hex(8)}.tmp"
        _open_batches.add(self._writer_id)
        with translate_os_errors(path):
            _validate_file_type(path)
            new_directories = [directory for directory in path.parents if not directory.exists()]
            path.parent.mkdir(parents=True, exist_ok=True)
            self._clean_directory(path.parent)
            try:
                _write_temporary_file(temporary_path, data, path, sources, checksum)
                if not overwrite:
                    _validate_no_data_loss(path, temporary_path)
            except BaseException:
                temporary_path.unlink(missing_ok=True)
                raise
        self._writes.append(_PendingWrite(temporary_path, path, overwrite))
        self._removals.discard(path)
        self._changed_directories.update(changed.parent for changed in (path, *new_directories))

    def remove(self, path: PathLike) -> None:
        """Add the removal of a file that the caller knows facewarp wrote."""
        self._removals.add(Path(path))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is None:
                self._commit()
        finally:
            _open_batches.discard(self._writer_id)
            for write in self._writes:
                write.temporary_path.unlink(missing_ok=True)

    def _clean_directory(self, directory: Path) -> None:
        """Remove abandoned temporary files. A directory that is as this process last left it is not listed again."""
        if directory not in self._cleaned_directories:
            self._cleaned_directories.add(directory)
            if _clean_directory_mtimes.get(directory) != directory.stat().st_mtime_ns:
                with contextlib.suppress(OSError):  # another user's files must not stop this write
                    remove_temporary_files(directory, recursive=False)

    def _commit(self) -> None:
        for temporary_path, path, overwrite in self._writes:
            if not overwrite:  # again, as a file may have appeared during a long run
                with translate_os_errors(path):
                    _validate_no_data_loss(path, temporary_path)
        for path in *(write.path for write in self._writes), *self._removals:
            _wait_until_unlocked(path)
        if self._writes:
            _sync_device(self._writes[-1].temporary_path)
        for temporary_path, path, _ in self._writes:
            with translate_os_errors(path):
                _retry_while_locked(temporary_path.replace, path)
        for path in self._removals:
            with translate_os_errors(path), contextlib.suppress(FileNotFoundError):
                _retry_while_locked(Path.unlink, path)
        directories = self._changed_directories | {path.parent for path in self._removals}
        for directory in directories:
            sync_directory(directory)
        if directories:
            _sync_device(directories.pop())
        for directory in self._cleaned_directories:
            with contextlib.suppress(OSError):
                _clean_directory_mtimes[directory] = directory.stat().st_mtime_ns


def remove_temporary_files(directory: PathLike, *, recursive: bool = True) -> None:
    """Remove the temporary files that killed writers left in `directory`, which need not exist.

    Those of a writer that is running on this machine are kept.

    Raises
    ------
    FileError
        If a file can't be removed.
    """
    for parent, _, names in os.walk(directory):
        for match in filter(None, map(_TEMPORARY_NAME.fullmatch, names)):
            if not _is_writer_alive(match):
                with translate_os_errors(path := Path(parent, match[0])):
                    path.unlink(missing_ok=True)
        if not recursive:
            break


def sync_directory(directory: Path) -> None:
    """Sync a directory's entries to the disk, where the file system can."""
    _sync_path(directory, os.fsync)


def is_locked(path: PathLike) -> bool:
    """Return whether Windows denies writing to an existing file, as it does while Excel has it open."""
    if _IS_WINDOWS:
        try:
            os.close(os.open(path, os.O_RDWR))
        except OSError as error:
            return isinstance(error, PermissionError)
    return False


def validate_output_path(path: PathLike, overwrite: bool = False) -> None:
    """Check, before long work, that `write_file` could replace whatever is at `path`. Raises as that does."""
    path = validate_path("path", path)
    with translate_os_errors(path):
        _validate_file_type(path)
        if not overwrite:
            _validate_no_data_loss(path)
    _wait_until_unlocked(path)


def has_valid_checksum(path: PathLike) -> bool:
    """Return whether a file was written with `checksum`, and is unchanged."""
    digest = hashlib.sha256()
    try:
        with Path(path).open("rb") as file:
            remaining_size = file.seek(-_TRAILER_SIZE, os.SEEK_END)
            trailer = file.read()
            if not trailer.startswith(_TRAILER.partition(b"%")[0]):
                return False
            file.seek(0)
            while chunk := file.read(min(remaining_size, _CHUNK_SIZE)):
                digest.update(chunk)
                remaining_size -= len(chunk)
    except OSError:
        return False
    return trailer == _TRAILER % digest.hexdigest().encode()


def validate_outputs_are_not_inputs(inputs: Iterable[PathLike], outputs: Iterable[PathLike]) -> None:
    """Raise `InputError` if an output is one of the inputs under any name, such as a link or another letter case."""
    existing_outputs = {identity: output for output in outputs if (identity := get_file_identity(output))}
    for source in inputs if existing_outputs else ():
        if (identity := get_file_identity(source)) and identity in existing_outputs:
            raise InputError(f"{existing_outputs[identity]}: writing there would overwrite the input {source}")


def compute_permitted_mode(path: PathLike, sources: Iterable[PathLike]) -> int:
    """Return the widest mode for a file at `path` that lets nobody read it who can't read `sources`.

    The directory of `path` must exist. A source in a private directory is private, unless `path` is in that directory
    too. A missing source sets no limit.
    """
    if _IS_WINDOWS:  # a new file inherits its directory's access list
        return 0o666
    directory = Path(os.path.realpath(Path(path).parent))
    inherits_group = directory.stat().st_mode & stat.S_ISGID or sys.platform == "darwin"
    group_id = directory.stat().st_gid if inherits_group else os.getegid()
    files = {Path(os.path.realpath(source)) for source in sources}
    ancestors = {ancestor for file in files for ancestor in file.parents} - {directory, *directory.parents}
    mode = 0o666
    for paths, group_bit, other_bit in (files, stat.S_IRGRP, stat.S_IROTH), (ancestors, stat.S_IXGRP, stat.S_IXOTH):
        for source_path in paths:
            with contextlib.suppress(OSError):
                status = source_path.stat()
                if not status.st_mode & other_bit:
                    mode &= 0o660
                if not status.st_mode & (group_bit if status.st_gid == group_id else other_bit):
                    mode &= 0o600
    return mode


def get_file_identity(path: PathLike) -> tuple[int, int] | str | None:
    """Return a key that is equal for every name of one file, or None if there is no such file."""
    try:
        status = (real_path := Path(os.path.realpath(path))).stat()
    except OSError, ValueError:
        return None
    # Some network drives give every file the inode number 0.
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.normcase(real_path)


def compute_digest(content: PathLike | bytes) -> str:
    """Return a short SHA-256 of bytes or of a file. It starts with "x", so that no spreadsheet parses it as a number.

    Raises
    ------
    FileError
        If the file can't be read.
    """
    if isinstance(content, bytes):
        digest = hashlib.sha256(content)
    else:
        with translate_os_errors(content), Path(content).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    return "x" + digest.hexdigest()[:16]


def _is_writer_alive(name: re.Match[str]) -> bool:
    if not name["writer"]:
        return False
    if int(name["pid"]) == os.getpid():
        return name["writer"] in _open_batches
    return is_process_alive(int(name["pid"]), int(name["time"]))


def _write_temporary_file(
    temporary_path: Path, data: Content, path: Path, sources: Iterable[PathLike], checksum: bool
) -> None:
    is_replacement = path.is_file()
    mode = compute_permitted_mode(path, [*sources, path])
    digest = hashlib.sha256()
    with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        if is_replacement:
            with contextlib.suppress(OSError):  # FAT and some network drives have no modes
                temporary_path.chmod(path.stat().st_mode & mode)
        if callable(data):
            data(temporary_path)
            data = b""
        for chunk in [data] if isinstance(data, bytes) else data:
            file.write(chunk)
            if checksum:
                digest.update(chunk)
        if checksum:
            file.write(_TRAILER % digest.hexdigest().encode())
        file.flush()
        os.fsync(file.fileno())


def _validate_file_type(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: this is a directory or a device; give the name of a file")


def _validate_no_data_loss(path: Path, temporary_path: Path | None = None) -> None:
    if not os.path.lexists(path):
        return
    if not path.is_symlink() and (
        path.stat().st_size == 0
        or has_valid_checksum(path)
        or (temporary_path and filecmp.cmp(path, temporary_path, shallow=False))
    ):
        return
    raise ExistingFileError(f"{path}: another file exists there; give a new name, or replace it with `overwrite=True`")


def _wait_until_unlocked(path: Path) -> None:
    def validate_unlocked(path: Path) -> None:
        if is_locked(path):
            raise PermissionError

    _retry_while_locked(validate_unlocked, path)


def _retry_while_locked(operation: Callable[[Path], object], path: Path) -> None:
    """Call ``operation(path)``. Windows refuses to replace or remove a file that any program has open."""
    for delay_seconds in *_RETRY_DELAYS_SECONDS, 0:
        try:
            operation(path)
        except PermissionError:
            if not _IS_WINDOWS:
                raise
            time.sleep(delay_seconds)
        else:
            return
    raise FileLockedError(f"{path}: the file is read-only or open in another program; close it, and run again")


def _sync_device(path: Path) -> None:
    """Flush the cache of the drive that holds `path`, which macOS's `fsync` leaves unflushed."""
    if sys.platform == "darwin":
        import fcntl

        _sync_path(path, lambda descriptor: fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC))


def _sync_path(path: Path, sync: Callable[[int], object]) -> None:
    with contextlib.suppress(OSError):  # Windows and some network drives can't sync a directory
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)
