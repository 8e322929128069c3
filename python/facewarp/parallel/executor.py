"""A parallel map over threads, processes or the active joblib backend."""

import functools
import itertools
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from .._process import wait_for_process_exit
from .._validation import resolve_n_jobs
from ..errors import FacewarpError, MissingDependencyError, WorkerError, raise_if_out_of_memory

_PENDING_PER_WORKER = 8  # bounds the results in memory while the caller is slow
_PHOTOS_PER_PROCESS = 150  # fewer would not amortize its startup
_SAFE_PATH_VARIABLE = "PYTHONSAFEPATH"
_WORKER_ENVIRONMENT = dict.fromkeys(
    ("OPENCV_FOR_THREADS_NUM", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", _SAFE_PATH_VARIABLE), "1"
)

_current_item = threading.local()  # inside a batch, its `thread_budget` is set
_environment_lock = threading.Lock()


def map_items[Result](
    function: Callable[..., Result],
    items: Iterable[Any],
    *,
    shared: Any = None,
    n_jobs: int | None = None,
    processes: int = 0,
) -> Iterator[Result | FacewarpError]:
    """Lazily apply `function` to each item in parallel.

    Parameters
    ----------
    function : callable
        Called as ``function(item)``, or as ``function(shared, item)`` if `shared` is given.
    items : iterable
        Workers on other machines read files themselves, so paths should be absolute.
    shared : object, optional
        A Dask worker receives it only once.
    n_jobs : int, optional
        The thread count; see `resolve_n_jobs`.
    processes : int
        Above 1, up to so many processes replace the threads. They suit a long batch that contends for the GIL.

    Returns
    -------
    results : iterator
        In order, each item's result, or the `FacewarpError` that `function` raised for it.

    Raises
    ------
    WorkerError
        From the iterator, if a worker process dies.
    MemoryError
        From the iterator, if an allocation fails.
    """
    outer_budget = getattr(_current_item, "thread_budget", None)
    thread_count = min(resolve_n_jobs(n_jobs), outer_budget or sys.maxsize)
    items = iter(items)
    first_items = list(itertools.islice(items, max(2, thread_count)))
    items = itertools.chain(first_items, items)
    is_sequential = len(first_items) < 2 or outer_budget is not None  # one item, or a nested batch
    if not is_sequential and (backend := _get_joblib_backend()):
        return _map_on_backend(backend, function, items, shared, thread_count)
    if is_sequential or thread_count == 1:
        return (_call_function(function, shared, item, thread_count) for item in items)
    if processes > 1 and _can_start_processes():
        call = functools.partial(_call_function, function, shared, thread_budget=1)
        return _map_on_processes(call, items, min(processes, thread_count))
    budget = max(1, thread_count // len(first_items))  # a short batch leaves several cores to each item
    return _map_on_threads(
        functools.partial(_call_function, function, shared, thread_budget=budget), items, thread_count
    )


def choose_process_count(photos: Collection[Any]) -> int:
    """Return `map_items`'s `processes` for `photos`: 0 unless all are paths, as images would have to be copied."""
    return len(photos) // _PHOTOS_PER_PROCESS if all(isinstance(photo, str | os.PathLike) for photo in photos) else 0


def raise_first_error[Result](results: Iterable[Result | FacewarpError]) -> Iterator[Result]:
    """Yield the results of `map_items`, and raise the first error among them."""
    for result in results:
        if isinstance(result, FacewarpError):
            raise result
        yield result


def get_thread_budget() -> int:
    """Return how many threads the caller may use: its item's part of the cores inside a batch, else all of them."""
    return getattr(_current_item, "thread_budget", None) or resolve_n_jobs(None)


def use_cluster(address: str | None) -> AbstractContextManager[None]:
    """Return a context in which batches run on the Dask scheduler at `address`, or locally if that is None.

    Raises
    ------
    MissingDependencyError
        If Dask is not installed.
    InputError
        On entry, if the scheduler can't be reached or has no workers.
    """
    if address is None:
        return nullcontext()
    try:
        from . import dask_backend
    except ImportError as error:
        raise MissingDependencyError("a cluster needs Dask: pip install 'dask[distributed]'") from error
    return dask_backend.connect_to_scheduler(address)


def map_in_order[Result](
    pool: Executor, call: Callable[[Any], Result], items: Iterable[Any], worker_count: int
) -> Iterator[Result]:
    """Return ``call(item)`` for each item. The items are consumed on the caller's thread, and only a few ahead."""
    return Executor.map(pool, call, items, buffersize=_PENDING_PER_WORKER * worker_count)  # loky's has no buffersize


def _call_function[Result](
    function: Callable[..., Result], shared: Any, item: Any, thread_budget: int
) -> Result | FacewarpError:
    outer_budget = getattr(_current_item, "thread_budget", None)
    _current_item.thread_budget = thread_budget
    try:
        return function(item) if shared is None else function(shared, item)
    except FacewarpError as error:
        # A traceback or a cause would keep the item's image alive for as long as the error.
        error.__cause__ = error.__context__ = None
        return error.with_traceback(None)
    except Exception as error:
        raise_if_out_of_memory(error)
        raise
    finally:
        _current_item.thread_budget = outer_budget


def _map_on_threads[Result](call: Callable[[Any], Result], items: Iterator[Any], thread_count: int) -> Iterator[Result]:
    pool = ThreadPoolExecutor(thread_count, "facewarp")
    try:
        yield from map_in_order(pool, call, items, thread_count)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _map_on_processes[Result](
    call: Callable[[Any], Result], items: Iterator[Any], worker_count: int
) -> Iterator[Result]:
    with _translate_worker_death(), _start_process_pool(worker_count) as pool:
        yield from map_in_order(pool, call, items, worker_count)


def _start_process_pool(worker_count: int) -> Executor:
    """Start loky's processes, which, unlike the standard library's, neither fork nor run the caller's script again."""
    from joblib.externals.loky import ProcessPoolExecutor

    # Python starts the workers and two resource trackers with the current directory on their import path. The
    # trackers take no `env`, so they must inherit the variable that prevents it.
    with _environment_lock:
        previous = os.environ.get(_SAFE_PATH_VARIABLE)
        os.environ[_SAFE_PATH_VARIABLE] = "1"
        try:
            pool = ProcessPoolExecutor(
                worker_count, env=_WORKER_ENVIRONMENT, initializer=_initialize_worker, initargs=(os.getpid(),)
            )
            pool.submit(int)  # the first task starts the processes
        finally:
            if previous is None:
                del os.environ[_SAFE_PATH_VARIABLE]
            else:
                os.environ[_SAFE_PATH_VARIABLE] = previous
    return pool


def _can_start_processes() -> bool:
    """Return False in a daemon, which may have no children, and in a frozen program, which has no interpreter."""
    import multiprocessing

    return not multiprocessing.current_process().daemon and not getattr(sys, "frozen", False)


def _initialize_worker(parent_pid: int) -> None:
    """Leave Ctrl-C to the parent, and exit if it is killed. On Windows `os.getppid` would never show that."""

    def exit_with_parent() -> None:
        wait_for_process_exit(parent_pid)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


@contextmanager
def _translate_worker_death() -> Iterator[None]:
    try:
        yield
    except BrokenExecutor as error:
        raise WorkerError("a worker process died; if the system is short of memory, pass `n_jobs=1`") from error


def _get_joblib_backend() -> Any:
    """Return the joblib backend that the caller activated, or None if it is plain threads."""
    if "joblib" not in sys.modules:  # then none can be active, and the import is saved
        return None
    from joblib import parallel

    backend, _ = parallel.get_active_backend(prefer="threads")
    return None if isinstance(backend, parallel.ThreadingBackend) else backend


def _map_on_backend[Result](
    backend: Any, function: Callable[..., Result], items: Iterator[Any], shared: Any, worker_count: int
) -> Iterator[Result | FacewarpError]:
    import joblib

    call = functools.partial(_call_function, function, thread_budget=1)  # the backend has a worker for each core
    if client := getattr(backend, "client", None):
        from . import dask_backend

        yield from dask_backend.run_tasks(client, call, shared, items, getattr(backend, "submit_kwargs", {}))
        return
    tasks = (joblib.delayed(call)(shared, item) for item in items)
    with _translate_worker_death():
        yield from joblib.Parallel(worker_count, backend=backend, return_as="generator")(tasks)
