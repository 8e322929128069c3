"""Structured pruning. A wide block trains more reliably, and ends with many redundant units."""

import torch
from torch import Tensor

from .student import Block

_RIDGE = 1e-5


@torch.no_grad()
def prune_block(block: Block, narrow: Block, inputs: Tensor) -> None:
    """Fill `narrow` with the least redundant hidden units of `block`.

    This is Optimal Brain Surgeon (Hassibi and Stork 1993), applied to the output layer.
    """
    units = torch.cat([block.compute_hidden(batch).movedim(1, -1).flatten(0, 2) for batch in inputs.split(8)]).double()
    covariance, original_weights = units.T.cov(), block.out.weight.flatten(1).double()
    inverse = torch.linalg.inv(covariance + _RIDGE * covariance.diagonal().mean() * torch.eye(len(covariance)))
    weights, is_kept = original_weights.clone(), torch.ones(len(inverse), dtype=torch.bool)
    while is_kept.sum() > narrow.out.in_channels:
        unit = torch.where(is_kept, weights.square().sum(0) / inverse.diagonal(), torch.inf).argmin()
        compensation = inverse[unit] / inverse[unit, unit]
        weights -= weights[:, unit, None] * compensation
        inverse -= inverse[:, unit, None] * compensation
        is_kept[unit] = False
    narrow.stem.load_state_dict(block.stem.state_dict())
    narrow.units.load_state_dict({name: value[is_kept] for name, value in block.units.state_dict().items()})
    bias = block.out.get_parameter("bias") + (original_weights - weights) @ units.mean(0)
    narrow.out.load_state_dict({"weight": weights[:, is_kept, None, None], "bias": bias})
