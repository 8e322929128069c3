"""Data echoing (Choi et al. 2019): each example is used several times, as making one costs more than a step on it."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

Example = dict[str, Any]
"""A network's `input`, and its targets. NaN marks an unknown target."""

_BUFFER_SIZE = 3000


def iter_echoed_batches(
    rng: Generator,
    examples: Iterator[Example],
    batch_size: int,
    echo_factor: int,
    mirror: Callable[[Example], Example] | None = None,
) -> Iterator[dict[str, Tensor]]:
    """Yield batches of new and recent examples. `mirror` is applied to every second one."""
    recent = deque((next(examples) for _ in range(batch_size)), _BUFFER_SIZE)
    while True:
        rows = [next(examples) for _ in range(batch_size // echo_factor)]
        repeated = [recent[index] for index in rng.choice(len(recent), batch_size - len(rows), replace=False)]
        recent.extend(rows)
        rows = [mirror(row) if mirror and index % 2 else row for index, row in enumerate(rows + repeated)]
        batch = {key: torch.from_numpy(np.array([row[key] for row in rows], np.float32)) for key in rows[0]}
        yield batch | {"input": batch["input"].permute(0, 3, 1, 2)}  # which leaves the channels last in memory
