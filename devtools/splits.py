"""The split of the benchmarks' people: the recognizer's parameters are fitted on "validation" and checked on "test"."""

import dataclasses
import zlib
from typing import Literal

from facewarp.evaluation import Task, read_task
from training.people import list_held_out_people

from .paths import DATA_DIRECTORY

type Split = Literal["validation", "test", "all"]


def is_in_split(split: Split, person: str) -> bool:
    """Assign a person to a split by a hash of their name."""
    return split == "all" or zlib.crc32(person.encode()) // 7 % 2 == (split == "validation")


def load_task(name: str, split: Split = "all") -> Task:
    """Return a task with the probes of `split`, except people in a model's training set, and the whole gallery."""
    task = read_task(DATA_DIRECTORY / f"{name}.csv", crops=name.startswith("crops"))
    held_out = list_held_out_people(DATA_DIRECTORY)
    probes = [p for p in task.probes if is_in_split(split, p.person) and ("london" not in name or p.person in held_out)]
    return dataclasses.replace(task, probes=tuple(probes))
