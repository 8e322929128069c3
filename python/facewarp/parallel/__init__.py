"""Parallel map over threads, processes or a Dask cluster."""

from .executor import choose_process_count, get_thread_budget, map_in_order, map_items, raise_first_error, use_cluster

__all__ = ["choose_process_count", "get_thread_budget", "map_in_order", "map_items", "raise_first_error", "use_cluster"]
