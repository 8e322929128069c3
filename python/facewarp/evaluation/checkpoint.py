"""The checkpoint of a long evaluation: an SQLite file of finished trials.

A trial's key is a digest of everything that it depends on: the release, the model files, the method's settings, and the
path, size, modification time and annotations of the gallery's images and of the probe. So a stale trial is never read.
"""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path

import msgspec

from .. import _sqlite
from .._core import __version__
from ..errors import ExistingFileError, translate_os_errors
from .results import Trial
from .tasks import EyeAnnotation, Sample

_APPLICATION_ID = int.from_bytes(b"FWEV", "big")
_MIGRATIONS = ("CREATE TABLE trials (key BLOB PRIMARY KEY, trial TEXT NOT NULL)",)
_SQLITE_HEADER = b"SQLite format 3\0"
_FLUSH_SECONDS = 2


class _StoredTrial(msgspec.Struct):
    """The JSON fields of a row: those of `Trial` after `sample`, in order."""

    has_face: bool
    nearest: str | None
    rank: int | float
    score: float
    named: bool
    eyes: EyeAnnotation | None
    eye_error: float


class Checkpoint:
    """Finished trials by key. The file is created if needed, readable only by its owner.

    Raises
    ------
    ExistingFileError
        If `path` is some other file.
    """

    def __init__(self, path: Path) -> None:
        error = ExistingFileError(f"{path}: not an evaluation checkpoint of this release; give a new file name")
        with translate_os_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                path.touch(0o600, exist_ok=False)
            if not path.is_file():
                raise error
            with path.open("rb") as file:
                if file.read(len(_SQLITE_HEADER)) not in (b"", _SQLITE_HEADER):
                    raise error
        self._pending: list[tuple[bytes, str]] = []
        self._flush_time = time.monotonic()
        with contextlib.ExitStack() as cleanup:
            self._database = cleanup.enter_context(contextlib.closing(_sqlite.Database(path, os.fspath(path))))
            with self._database.transaction("IMMEDIATE") as connection:
                if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                    connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                (application_id,) = connection.execute("PRAGMA application_id").fetchone()
                if application_id != _APPLICATION_ID or _sqlite.get_user_version(connection) > len(_MIGRATIONS):
                    raise error
                _sqlite.apply_migrations(connection, _MIGRATIONS)
            cleanup.pop_all()

    def load(self, key: bytes, sample: Sample) -> Trial | None:
        """Return the stored trial of `sample`, or None if it is absent or damaged."""
        with self._database.connect() as connection:
            row = connection.execute("SELECT trial FROM trials WHERE key = ?", [key]).fetchone()
        try:
            return row and Trial(sample, *msgspec.structs.astuple(msgspec.convert(json.loads(row[0]), _StoredTrial)))
        except TypeError, ValueError:
            return None

    def save(self, key: bytes, trial: Trial) -> None:
        """Queue a trial. The queue is committed at most every few seconds, and by `close`."""
        stored = _StoredTrial(
            trial.has_face, trial.nearest, trial.rank, trial.score, trial.named, trial.eyes, trial.eye_error
        )
        # Unlike msgspec's encoder, json keeps infinities and the surrogates of undecodable directory names.
        self._pending.append((key, json.dumps(msgspec.structs.asdict(stored))))
        if time.monotonic() - self._flush_time >= _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Commit the queued trials."""
        with self._database.transaction("IMMEDIATE") as connection:
            connection.executemany("INSERT OR REPLACE INTO trials VALUES (?, ?)", self._pending)
        self._pending.clear()
        self._flush_time = time.monotonic()

    def close(self) -> None:
        """Commit the queued trials and close the file."""
        with contextlib.closing(self._database):
            self.flush()


def compute_trial_keys(settings: object, gallery: Iterable[Sample], probes: Sequence[Sample]) -> list[bytes]:
    """Return each probe's key. The `repr` of `settings` must determine the method."""
    model_directories = [str(resources.files("facewarp") / "models"), os.environ.get("FACEWARP_MODELS")]
    model_paths = [path for directory in filter(None, model_directories) for path in sorted(Path(directory).glob("*"))]
    run_state = __version__, list(map(_describe_file, model_paths)), settings, list(map(_describe_sample, gallery))
    run_digest = hashlib.sha256(ascii(run_state).encode()).digest()
    return [hashlib.sha256(run_digest + ascii(_describe_sample(probe)).encode()).digest() for probe in probes]


def _describe_sample(sample: Sample) -> tuple[object, ...]:
    partner = sample.partner and _describe_sample(sample.partner)
    return _describe_file(sample.path), sample.person, sample.is_non_mated, sample.eyes, partner


def _describe_file(path: Path) -> tuple[object, ...]:
    try:
        status = path.stat()
    except OSError:
        return (os.fspath(path),)
    return os.fspath(path.absolute()), status.st_size, status.st_mtime_ns
