"""The errors that a user can cause. Each is a `FacewarpError`, and also the built-in type that callers expect.

Running out of memory raises the built-in `MemoryError`, whichever library failed to allocate. It is not a
`FacewarpError`, so code that skips a bad photo never takes it for one.
"""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

# ONNX Runtime, OpenCV and Pillow report a failed allocation only in the text of their own error types.
_ALLOCATION_FAILURE = re.compile(r"bad_alloc|bad allocation|Failed to allocate|Insufficient memory|out of memory")


class FacewarpError(Exception):
    """The base class of every error that bad input or a bad setup raises."""


class InputError(FacewarpError, ValueError):
    """A value, shape or file content is invalid."""


class InputTypeError(InputError, TypeError):
    """An argument or array has the wrong type."""


class LimitError(InputError):
    """An input exceeds a documented size limit."""


class ImageError(InputError, OSError):
    """A file or buffer can't be decoded as an image."""


class VideoError(InputError, OSError):
    """A file can't be decoded as a video, or a part of it is damaged."""


class NoFaceError(InputError):
    """Detection found no face in a photo."""


class EnrolmentError(InputError):
    """A photo is not enrolled: it has several faces, fails a quality check, or may show another person."""


class EmbedderError(InputError):
    """An external embedding model fails, whatever the photo."""


class NotEnrolledError(InputError, KeyError):
    """The gallery has no such person or photo."""

    __str__ = InputError.__str__  # KeyError's would put the message in quotes


class FileError(FacewarpError, OSError):
    """A file can't be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or directory does not exist."""


class ExistingFileError(FileError, InputError, FileExistsError):
    """Writing would destroy an existing file."""


class FileLockedError(FileError, PermissionError):
    """A file can't be replaced or removed, because another program has it open on Windows."""


class GalleryError(FileError, ValueError):
    """A gallery can't be used: it is another kind of file, has a newer format, or is damaged, locked or closed."""


class MissingDependencyError(FacewarpError, ImportError):
    """A package that a feature needs is not installed. The message names it."""


class WorkerError(FacewarpError, RuntimeError):
    """A worker process of a batch died, or its cluster was lost. No input is known to be at fault."""


def raise_if_out_of_memory(error: Exception) -> None:
    """Raise `MemoryError` if `error` is a library's report of a failed allocation."""
    if isinstance(error, MemoryError):
        raise error
    is_enomem = isinstance(error, OSError) and error.errno == errno.ENOMEM
    if is_enomem or (not isinstance(error, FacewarpError) and _ALLOCATION_FAILURE.search(str(error))):
        raise MemoryError(str(error)) from error


@contextmanager
def translate_library_errors(message: str, error_type: type[FacewarpError] = InputError) -> Iterator[None]:
    """Raise the exceptions of a parser or decoder, which share no base class, as `error_type`.

    Parameters
    ----------
    message : str
        The start of the new error's message. The library's own follows in parentheses.
    error_type : type
        The type to raise. `FacewarpError`, `ImportError` and `MemoryError` pass unchanged.
    """
    try:
        yield
    except FacewarpError, ImportError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        raise error_type(f"{message} ({error})") from error


@contextmanager
def translate_os_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Raise an `OSError` as a `FileError` whose message starts with `path`.

    Raises
    ------
    InputError
        If `path` contains a NUL character.
    """
    if "\0" in str(path):
        raise InputError(f"a path can't contain a NUL character, got {str(path)!r}")
    try:
        yield
    except FacewarpError:
        raise
    except FileNotFoundError as error:
        raise MissingFileError(f"{path}: no such file or directory") from error
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError(error.strerror) from error
        raise FileError(f"{path}: {error.strerror or error}") from error
