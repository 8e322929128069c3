"""The optimisation that every network goes through, and its export."""

import json
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from .soap import Soap

_log = logging.getLogger(__name__)
_WARMUP_STEPS = 100
_DECAY_FRACTION = 0.8  # the fraction of the schedule over which the learning rate falls to 0
_CHECKPOINT_INTERVAL = 30  # seconds


def fit_network(
    net: nn.Module,
    losses: Callable[[int], Mapping[str, Tensor]],
    steps: int,
    checkpoint: Path,
    rate: float = 8e-3,
    timeout: float = math.inf,
    **optimizer_options: Any,
) -> None:
    """Lower the sum of `losses(step)`, which are those of a fresh batch.

    It resumes from the checkpoint. That holds the weights alone, as the optimizer's state is back in a few steps; so
    a finished run can be carried on by asking for more steps. If the steps would take more than `timeout`
    seconds, the schedule follows the clock instead.
    """
    first_step = restore_checkpoint(net, checkpoint)
    net.to(memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimizer, save_time = Soap(net.parameters(), rate, **optimizer_options), time.monotonic()
    recent: dict[str, list[Tensor]] = defaultdict(list)
    start = save_time
    for step in range(first_step, steps):
        elapsed_fraction = min((time.monotonic() - start) / timeout, 1)
        progress = max(step, first_step + elapsed_fraction * (steps - first_step)) / steps
        is_last = step + 1 == steps or elapsed_fraction == 1
        warmup_factor = (step - first_step + 1) / min(_WARMUP_STEPS, 0.1 * steps)
        for group in optimizer.param_groups:
            group["lr"] = rate * min(1, warmup_factor) * min(1, (1 - progress) / _DECAY_FRACTION)
        optimizer.zero_grad()
        terms = losses(step)
        torch.stack(list(terms.values())).sum().backward()
        optimizer.step()
        for name, term in terms.items():
            recent[name].append(term.detach())
        if is_last or time.monotonic() > save_time + _CHECKPOINT_INTERVAL:
            means = {name: round(torch.stack(values).mean().item(), 4) for name, values in recent.items()}
            if not np.isfinite(list(means.values())).all():
                raise FloatingPointError(f"the training diverged: {means}")
            _log.info("%s: step %d of %d: %s", checkpoint.stem, step + 1, steps, json.dumps(means))
            _save_checkpoint(net, steps if is_last else step + 1, checkpoint)
            recent.clear()
            save_time = time.monotonic()
        if is_last:
            break
    net.eval()


def get_completed_steps(checkpoint: Path) -> int:
    if not checkpoint.exists():
        return 0
    with safe_open(checkpoint, "pt") as file:
        return int(file.metadata()["steps"])


def restore_checkpoint(net: nn.Module, checkpoint: Path) -> int:
    """Load the checkpoint's weights, if there is one, and return the steps that it has done."""
    if checkpoint.exists():
        with safe_open(checkpoint, "pt") as file:
            net.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118 (it is no dict)
    return get_completed_steps(checkpoint)


def _save_checkpoint(net: nn.Module, steps: int, checkpoint: Path) -> None:
    temporary_path = checkpoint.with_suffix(".tmp")
    save_file(
        {name: value.contiguous().cpu() for name, value in net.state_dict().items()},
        temporary_path,
        {"steps": str(steps)},
    )
    temporary_path.replace(checkpoint)


def export_onnx(
    net: nn.Module,
    shape: Sequence[int],
    path: Path,
    outputs: Sequence[str] = ("y",),
    dynamic_axes: Mapping[int, str] | None = None,
) -> None:
    """Write the network as ONNX, for batches of inputs of that shape, (C, H, W)."""
    input_axes = {0: "batch", **(dynamic_axes or {})}
    net.to(memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    settings: dict[str, Any] = {"input_names": ["x"], "output_names": [*outputs], "dynamic_axes": {"x": input_axes}}
    torch.onnx.export(net, (torch.zeros(1, *shape),), path, opset_version=17, dynamo=False, **settings)
