"""Running a batch on a Dask cluster. Importing this module needs the `dask` extra."""

import collections
import functools
import itertools
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any, cast

import distributed
import joblib

from ..errors import InputError, WorkerError

_PENDING_PER_THREAD = 16
_CONNECT_TIMEOUT_SECONDS = 10
_WORKER_TIMEOUT_SECONDS = 60


@contextmanager
def connect_to_scheduler(address: str) -> Iterator[None]:
    """Make the scheduler at `address` joblib's backend.

    Raises
    ------
    InputError
        If the scheduler can't be reached, or has no worker within a minute.
    """
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"can't reach a Dask scheduler at {address}: {error}") from error
    with client:
        try:
            client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
        except distributed.TimeoutError as error:
            raise InputError(f"the Dask scheduler at {address} has no workers") from error
        with joblib.parallel_config(backend="dask", client=client):
            yield


def run_tasks(
    client: distributed.Client,
    call: Callable[[Any, Any], Any],
    shared: Any,
    items: Iterator[Any],
    submit_options: Mapping[str, Any],
) -> Iterator[Any]:
    """Yield ``call(shared, item)`` for each item, in order.

    The tasks go to `client` itself, since joblib's backend never reports one that Dask has stopped retrying.

    Raises
    ------
    WorkerError
        If every worker that ran an item died, or the cluster is lost.
    """
    plugin_name = f"facewarp-{uuid.uuid4().hex}"
    pending: collections.deque[distributed.Future] = collections.deque()
    try:
        client.register_plugin(_SharedCall(call, shared), name=plugin_name)
        while True:
            if len(pending) % _PENDING_PER_THREAD == 0:  # workers may have joined
                capacity = _PENDING_PER_THREAD * (1 + sum(client.nthreads().values())) - len(pending)
                batch = itertools.islice(items, max(0, capacity))
                # Wrapped, or Dask would look for tasks and keys inside the item.
                tasks = (functools.partial(_call_on_worker, plugin_name, item) for item in batch)
                pending.extend(client.submit(task, **{**submit_options, "pure": False}) for task in tasks)
            if not pending:
                return
            yield pending.popleft().result()
    except distributed.KilledWorker as error:
        raise WorkerError("every Dask worker that ran one item died; they may be short of memory") from error
    except (CancelledError, distributed.comm.CommClosedError) as error:
        raise WorkerError("the Dask cluster cancelled the work, or the connection to it was lost") from error
    finally:
        pending.clear()
        if client.status == "running":
            with suppress(OSError, ValueError):
                client.unregister_worker_plugin(plugin_name)


class _SharedCall(distributed.WorkerPlugin):
    """Sends the function and its shared object to every worker.

    Dask also gives a plugin to a worker that joins or restarts. Scattered data could be lost with a worker.
    """

    def __init__(self, call: Callable[[Any, Any], Any], shared: Any) -> None:
        self.call = functools.partial(call, shared)


def _call_on_worker(plugin_name: str, item: Any) -> Any:
    return cast(_SharedCall, distributed.get_worker().plugins[plugin_name]).call(item)
