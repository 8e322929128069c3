"""Whether another process is still running, on every platform."""

import contextlib
import time

_POLL_INTERVAL_SECONDS = 1
_START_TIME_TOLERANCE_SECONDS = 2  # Linux derives a start time from the boot time, which it rounds to seconds


def is_process_alive(pid: int, alive_at: float) -> bool:
    """Return whether the process that had `pid` at the Unix time `alive_at` is still running.

    A zombie is not running, and neither is the original if a later process has reused its id.
    """
    import psutil

    try:
        process = psutil.Process(pid)
        is_original = process.create_time() <= alive_at + _START_TIME_TOLERANCE_SECONDS
        return is_original and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


def wait_for_process_exit(pid: int) -> None:
    """Block until the process `pid` ends. It need not be a child, and a change of the system clock has no effect."""
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_INTERVAL_SECONDS)
