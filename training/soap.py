"""SOAP (Vyas et al. 2024): Adam in the eigenbasis of each weight's gradient covariances.

Imitating a teacher is a regression with little noise, where this needs several times fewer steps than Adam.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_BASIS_UPDATE_INTERVAL = 20


class Soap(torch.optim.Optimizer):
    def __init__(
        self, weights: Iterable[Tensor], lr: float, weight_decay: float = 0.01, max_axis_length: int = 768
    ) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay, "betas": (0.95, 0.99)})
        self._max_axis_length = max_axis_length  # a longer axis keeps the identity as its basis

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, self.state[weight], group)

    def _update(self, weight: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        assert weight.grad is not None
        first, second = group["betas"]
        # A convolution's weights have three axes: outputs, inputs and taps.
        gradient = weight.grad.reshape([*weight.shape[:2], -1]).squeeze((1, 2)) if weight.ndim > 2 else weight.grad
        if not state:
            axes = [axis for axis, n in enumerate(gradient.shape) if gradient.ndim > 1 and n <= self._max_axis_length]
            state.update(steps=0, mean=torch.zeros_like(gradient), variance=torch.zeros_like(gradient), bases={})
            state["covariances"] = {axis: gradient.new_zeros((gradient.shape[axis],) * 2) for axis in axes}
        steps = state["steps"]
        state["steps"] += 1
        if steps % 2 == 0:  # they change slowly
            for axis, covariance in state["covariances"].items():
                rows = gradient.movedim(axis, 0).flatten(1)
                covariance.addmm_(rows, rows.T, beta=second**2, alpha=1 - second**2)
        if steps % _BASIS_UPDATE_INTERVAL == 0:
            _update_bases(state)
        if steps == 0:  # a gradient in its own eigenbasis says nothing of the others' sizes
            return
        rotated = _rotate_tensor(gradient, state["bases"])
        state["mean"].lerp_(rotated, 1 - first)
        state["variance"].lerp_(rotated.square(), 1 - second)
        direction = state["mean"] / state["variance"].sqrt().add_(1e-12)
        rate = group["lr"] * (1 - second**steps) ** 0.5 / (1 - first**steps)
        if weight.ndim > 1:
            weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(_rotate_tensor(direction, state["bases"], back=True).reshape(weight.shape), alpha=rate)


def _rotate_tensor(tensor: Tensor, bases: dict[int, Tensor], back: bool = False) -> Tensor:
    for axis, basis in bases.items():
        tensor = (tensor.movedim(axis, -1).contiguous() @ (basis.T if back else basis)).movedim(-1, axis)
    return tensor


def _update_bases(state: dict[str, Any]) -> None:
    """One step of power iteration, which keeps each direction near the one whose variance it inherits."""
    bases = state["bases"]
    mean = _rotate_tensor(state["mean"], bases, back=True)
    for axis, covariance in state["covariances"].items():
        regularized = covariance / (covariance.trace() + 1e-30) + 1e-8 * torch.eye(len(covariance), device=mean.device)
        if axis not in bases:
            bases[axis] = torch.linalg.eigh(regularized).eigenvectors.flip(1)
            continue
        product = regularized @ bases[axis]
        order = (product * bases[axis]).sum(0).argsort(descending=True)
        state["variance"] = state["variance"].index_select(axis, order)
        bases[axis] = torch.linalg.qr(product[:, order]).Q
    state["mean"] = _rotate_tensor(mean, bases)
