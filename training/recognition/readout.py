"""The linear head from the student's last feature map to the embedding."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from facewarp.recognition.embedding import EMBEDDING_SIZE
from facewarp.recognition.preprocessing import make_network_input

from .student import Student
from .teacher import CHANNELS

_RIDGE = 0.02  # of the features' mean variance, for each thousand of them per example
_WHITENING = 0.2  # 0.5 would give all directions of the embedding the same variance


class Readout(nn.Module):
    """The exported network."""

    def __init__(self, student: Student) -> None:
        super().__init__()
        self.student = student
        self.vector = nn.Conv2d(CHANNELS["last"], EMBEDDING_SIZE, 7)

    def forward(self, x: Tensor) -> Tensor:
        return self.vector(self.student(x)["last"]).flatten(1)


@torch.no_grad()
def fit_readout(student: Student, teacher_outputs: dict[str, Any]) -> Readout:
    """Regress the teacher's embedding on the last feature map, and keep its principal dimensions."""
    net = Readout(student)
    batches = np.array_split(teacher_outputs["crops"], 1 + len(teacher_outputs["crops"]) // 4)
    last = torch.cat([student(torch.from_numpy(make_network_input(batch)))["last"] for batch in batches]).flatten(1)
    teacher_embeddings = torch.from_numpy(teacher_outputs["vectors"]).float()
    mean = last.mean(0)
    gram = (last - mean).T @ (last - mean)
    ridge = _RIDGE * len(gram) / len(last) * gram.diagonal().mean() * torch.eye(len(gram))
    to_teacher = torch.linalg.solve(gram + ridge, (last - mean).T @ teacher_embeddings)
    variances, axes = torch.linalg.eigh(teacher_embeddings.T.cov())
    matrix = to_teacher @ (axes[:, -EMBEDDING_SIZE:] / variances[-EMBEDDING_SIZE:] ** _WHITENING)
    # In 8 bits, all dimensions share one scale, so a random rotation equalizes their variances.
    matrix = matrix @ torch.linalg.qr(torch.randn(EMBEDDING_SIZE, EMBEDDING_SIZE)).Q
    matrix /= ((last - mean) @ matrix).norm(dim=1).quantile(0.6)
    net.vector.weight.copy_(matrix.T.reshape(net.vector.weight.shape))
    net.vector.get_parameter("bias").copy_(-mean @ matrix)
    return net
