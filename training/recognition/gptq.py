"""GPTQ (Frantar et al. 2023): weight rounding that minimizes the change in a convolution's output."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..quantizing import WEIGHT_STEPS

_DAMPING = 0.003


@torch.no_grad()
def round_weights(convolution: nn.Conv2d, inputs: Tensor) -> None:
    """Round to the steps that `quantize` uses. The unrounded weights compensate for each rounding error."""
    assert convolution.bias is not None and not isinstance(convolution.padding, str)
    patches = functional.unfold(inputs, convolution.kernel_size, 1, convolution.padding, convolution.stride)
    patches = patches.transpose(0, 1).flatten(1)
    covariance = patches.cov().double()
    order = covariance.diagonal().argsort(descending=True)
    covariance = covariance[order][:, order] + _DAMPING * covariance.diagonal().mean() * torch.eye(len(order))
    error_propagation = torch.linalg.cholesky(covariance.inverse(), upper=True).float()

    exact = convolution.weight.flatten(1)[:, order]
    max_weights, max_columns = exact.abs().max(1)
    weights, step = exact.clone(), max_weights / WEIGHT_STEPS
    for column in range(len(order)):
        # A row's largest weight sets its step, so it stays as it is.
        target = torch.where(
            max_columns == column, exact[:, column], weights[:, column].clamp(-max_weights, max_weights)
        )
        error = weights[:, column] - step * (target / step).round()
        weights[:, column:] -= error[:, None] * error_propagation[column, column:] / error_propagation[column, column]
    convolution.bias += (exact - weights) @ patches.mean(1)[order]
    convolution.weight.copy_(weights[:, order.argsort()].reshape(convolution.weight.shape))
