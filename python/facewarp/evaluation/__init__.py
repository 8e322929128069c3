"""Evaluation of identification, verification and eye localization on task files and published data sets."""

from .api import Evaluation, evaluate
from .metrics import Rate
from .protocols import PROTOCOLS, read_protocol
from .results import MethodRun, Trial
from .tasks import Sample, Task, read_task

__all__ = [
    "PROTOCOLS",
    "Evaluation",
    "MethodRun",
    "Rate",
    "Sample",
    "Task",
    "Trial",
    "evaluate",
    "read_protocol",
    "read_task",
]
