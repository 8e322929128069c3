"""Interleaved timing, which tolerates a machine whose speed varies."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping


def call_for_each[Item](call: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Call a function on every item, and keep no result."""
    for item in items:
        call(item)


def measure_min_times(candidates: Mapping[str, Callable[[], object]], rounds: int = 9) -> dict[str, float]:
    """Run the candidates in turn, `rounds` times, and return each one's minimum time in seconds."""
    min_seconds = dict.fromkeys(candidates, float("inf"))
    for _ in range(rounds):
        for name, call in candidates.items():
            start = time.perf_counter()
            call()
            min_seconds[name] = min(min_seconds[name], time.perf_counter() - start)
    return min_seconds


def measure_subprocess(code: str, *arguments: object) -> tuple[float, float, str]:
    """Run Python code in a new process, and return its seconds, peak megabytes and output."""
    # Linux's own figure for the peak, as a child's `ru_maxrss` starts at its parent's.
    report = "import atexit; atexit.register(lambda: print('\\0' + open('/proc/self/status').read()))\n"
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-c", report + code, *map(str, arguments)], capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    if process.returncode not in (0, 1, 3) or "Traceback" in process.stderr:
        raise SystemExit(process.stderr)
    output, status = process.stdout.split("\0")
    return seconds, int(status.split("VmHWM:")[1].split()[0]) / 1024, output


def measure_command(*arguments: object) -> tuple[float, float, str]:
    """Return `measure_subprocess` of a facewarp command."""
    return measure_subprocess("import facewarp.cli; facewarp.cli.main()", *arguments)
