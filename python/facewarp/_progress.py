"""The progress callback of batch operations."""

from collections.abc import Callable, Iterable
from typing import Any

type ProgressCallback = Callable[[Iterable[Any], str, int], Iterable[Any]]
"""Called as ``progress(items, description, total)``, and yields the items. `tqdm.tqdm` is one."""


def track_silently(items: Iterable[Any], description: str, total: int) -> Iterable[Any]:
    """Return `items` unchanged. This is the default `ProgressCallback`."""
    return items
