"""The SQLite layer of every stored database: connection, pragmas, transactions, versioning and error translation."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from .errors import FileError

type Migration = Callable[[sqlite3.Connection], None]

# On macOS, fsync does not flush the drive's cache unless fullfsync is on. Other systems ignore that pragma.
_PRAGMAS = (
    "trusted_schema = OFF",
    "foreign_keys = ON",
    "secure_delete = ON",
    "synchronous = EXTRA",
    "fullfsync = ON",  # On macOS, fsync alone does not flush the drive's cache.
    "temp_store = MEMORY",  # Statement journals and sorts would otherwise spill rows to the temporary directory.
)
_temporary_directory_lock = threading.Lock()


class _ForkGuard:
    """Delays a fork until no transaction is open. The child would inherit it, and roll it back on the disk."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._held_locks = ExitStack()
        self._databases: weakref.WeakSet[Database] = weakref.WeakSet()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._acquire, after_in_parent=self._release, after_in_child=self._reset_child)

    def register(self, database: Database) -> None:
        with self._lock:
            self._databases.add(database)

    def _acquire(self) -> None:
        with ExitStack() as held_locks:
            held_locks.enter_context(self._lock)
            for database in list(self._databases):
                held_locks.enter_context(database._connection_lock)
            self._held_locks = held_locks.pop_all()

    def _release(self) -> None:
        self._held_locks.pop_all().close()

    def _reset_child(self) -> None:
        self._release()
        for database in self._databases:
            database._lock = threading.RLock()  # the thread that held it may not exist in the child


_fork_guard = _ForkGuard()


class Database:
    """One SQLite connection, serialized between threads and reopened after a fork.

    The connection is in autocommit mode outside `transaction`.

    Parameters
    ----------
    path : Path or None
        An existing, possibly empty file. None opens an in-memory database.
    name : str
        The prefix of error messages.
    error_type : type
        The exception that SQLite's errors are translated to.
    timeout_seconds : float
        How long to wait for another process's lock.
    pragmas : sequence of str
        Assignments such as ``"page_size = 8192"``, which run before the default ones.
    error_messages : mapping of str to str, optional
        Messages by primary result code name, such as ``"SQLITE_BUSY"``, which override the default ones.
    """

    def __init__(
        self,
        path: Path | None,
        name: str,
        *,
        error_type: type[FileError] = FileError,
        timeout_seconds: float = 60,
        pragmas: Sequence[str] = (),
        error_messages: Mapping[str, str] | None = None,
    ) -> None:
        self.path = None if path is None else path.absolute()
        self.name = name
        self._error_type = error_type
        self._timeout_seconds = timeout_seconds
        self._pragmas = (*pragmas, *_PRAGMAS)
        self._error_messages = {
            "SQLITE_FULL": "the disk is full",
            "SQLITE_IOERR": "the disk is full or failing, or the file has reached a limit on its size",
            "SQLITE_BUSY": f"another program has kept it locked for {timeout_seconds} seconds",
            **(error_messages or {}),
        }
        self._lock = threading.RLock()
        self._connection_lock = threading.RLock()  # held while SQLite works, never while a user's callback runs
        self._process_id = os.getpid()
        self._is_closed = False
        self._in_transaction = False
        _fork_guard.register(self)
        with self._connection_lock, self._translate_errors():
            self._connection = self._open_connection()

    def close(self) -> None:
        """Close the connection. An open transaction is rolled back."""
        with self._lock, self._connection_lock:
            self._is_closed = True
            self._connection.close()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude this process's other threads, and translate SQLite's errors, until the block ends."""
        with self._lock, self._translate_errors():
            if self._is_closed:
                raise self._error_type(f"{self.name} is closed")
            yield

    @contextmanager
    def connect(self) -> Iterator[sqlite3.Connection]:
        """Yield the connection under `lock`, without starting a transaction."""
        with self.lock(), self._connection_lock:
            if self.path and self._process_id != os.getpid():  # a file's connection must not cross a fork
                self._connection.close()
                self._raise_if_missing()
                self._connection = self._open_connection()
                self._process_id = os.getpid()
            yield self._connection

    @contextmanager
    def transaction(self, mode: str = "DEFERRED") -> Iterator[sqlite3.Connection]:
        """Yield the connection in a transaction that commits when the block ends, or rolls back if it raises.

        `mode` is "DEFERRED" to read, and "IMMEDIATE" or "EXCLUSIVE" to write. A nested block joins the outer one.
        """
        with self.connect() as connection:
            if self._in_transaction:
                self._raise_if_rolled_back()
                yield connection
                return
            with connection:
                connection.execute(f"BEGIN {mode}")
                self._in_transaction = True
                try:
                    yield connection
                finally:
                    self._in_transaction = False
                self._raise_if_rolled_back()

    def copy_to(self, path: Path) -> None:
        """Write a consistent snapshot, without deleted data, into the empty file at `path`."""
        with suppress(OSError):  # FAT and some network drives have no modes
            path.chmod(0o600)
        with self.connect() as connection:
            connection.execute("VACUUM INTO CAST(? AS TEXT)", (os.fsencode(path.absolute()),))

    def copy_from(self, source: Database) -> None:
        """Replace every page with those of `source`, in one transaction that also increments ``schema_version``."""

        def raise_on_timeout(status: int, remaining_pages: int, total_pages: int) -> None:
            if status == sqlite3.SQLITE_BUSY:  # `backup` would retry forever
                raise self._error_type(f"{self.name}: {self._error_messages['SQLITE_BUSY']}")

        with source.connect() as source_connection, self.connect() as connection:
            source_connection.backup(connection, progress=raise_on_timeout)
            self._truncate_write_ahead_log()

    def is_writable(self) -> bool:
        """Return whether this process may write the file and create its journal."""
        return self.path is None or (os.access(self.path, os.W_OK) and os.access(self.path.parent, os.W_OK))

    def compact(self) -> None:
        """Rewrite the file. Deleted rows are zeroed at once, but page splits may have left stale copies of them.

        SQLite's working copy is an unlinked file beside the database, never in the system's temporary directory.
        """
        with self.connect() as connection:
            with _use_temporary_directory(connection, self.path.parent) if self.path else nullcontext():
                connection.execute("VACUUM")
            self._truncate_write_ahead_log()

    def _truncate_write_ahead_log(self) -> None:
        """Another program may have enabled a write-ahead log, which keeps old pages."""
        if get_pragma(self._connection, "wal_checkpoint(TRUNCATE)"):
            raise self._error_type(f"{self.name}: another program is reading it")

    def _raise_if_missing(self) -> None:
        """SQLite would silently create a file that has been removed."""
        if self.path and not self.path.is_file():
            raise self._error_type(f"{self.name}: the file no longer exists")

    def _raise_if_rolled_back(self) -> None:
        """After some errors SQLite rolls the whole transaction back, even if a caller catches the error."""
        if not self._connection.in_transaction:
            raise self._error_type(f"{self.name}: a change was undone, as the disk is full or failing")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, UnicodeDecodeError) as error:
            message = self._error_messages.get(get_error_name(error), error)
            raise self._error_type(f"{self.name}: {message}") from error

    def _open_connection(self) -> sqlite3.Connection:
        # A path, not a URI: SQLite refuses the URI of a Windows network path.
        connection = sqlite3.connect(
            self.path or ":memory:", timeout=self._timeout_seconds, isolation_level=None, check_same_thread=False
        )
        try:
            for pragma in self._pragmas:
                connection.execute(f"PRAGMA {pragma}")
        except BaseException:
            connection.close()
            raise
        # Every change is committed by then, so a database that is garbage-collected needs no ResourceWarning.
        weakref.finalize(self, connection.close).atexit = False
        return connection


def get_error_name(error: BaseException | None) -> str:
    """Return the name of an SQLite error's primary result code, such as "SQLITE_IOERR", or "" for any other error."""
    return "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])


def get_pragma(connection: sqlite3.Connection, name: str) -> Any:
    """Return the first value that ``PRAGMA name`` yields, or None if it yields no row."""
    row = connection.execute(f"PRAGMA {name}").fetchone()
    return row and row[0]


def get_user_version(connection: sqlite3.Connection) -> int:
    """Return the format version in the file's header, which is 0 for a new file."""
    return int(get_pragma(connection, "user_version"))


def apply_migrations(connection: sqlite3.Connection, migrations: Sequence[str | Migration]) -> None:
    """Upgrade a database to version ``len(migrations)``, inside the caller's write transaction.

    ``migrations[n]`` converts version n to n + 1. It is a function, or SQL statements separated by semicolons.
    """
    for migration in (pending := migrations[get_user_version(connection) :]):
        if isinstance(migration, str):
            for statement in migration.split(";"):  # executescript would commit the transaction
                connection.execute(statement)
        else:
            migration(connection)
    if pending:
        connection.execute(f"PRAGMA user_version = {len(migrations)}")


@contextmanager
def _use_temporary_directory(connection: sqlite3.Connection, directory: Path) -> Iterator[None]:
    """Put SQLite's temporary files in `directory`. Where SQLite cannot be given that name, they stay in memory.

    The setting is global to the process. ``VACUUM INTO`` needs none, but copying its result back would lose the
    writes that other processes make in between.
    """

    def set_directory(name: str) -> None:
        connection.execute("PRAGMA temp_store_directory = '{}'".format(name.replace("'", "''")))

    for path in directory.glob("etilqs_*"):  # SQLite's temporary file, if a kill came before it was unlinked.
        with suppress(OSError):
            if path.stat().st_size == 0:
                path.unlink()
    with _temporary_directory_lock:
        previous_directory = get_pragma(connection, "temp_store_directory") or ""
        try:
            with suppress(UnicodeEncodeError):
                set_directory(str(directory))
            if get_pragma(connection, "temp_store_directory") == str(directory):
                connection.execute("PRAGMA temp_store = FILE")
            yield
        finally:
            connection.execute("PRAGMA temp_store = MEMORY")
            set_directory(previous_directory)
