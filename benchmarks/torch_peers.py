"""The networks of `training_step` and `audit_references`, written and trained in PyTorch in the usual way."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn


def conv_norm(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.residual = nn.Sequential(
            conv_norm(inputs, outputs, 3, stride), nn.ReLU(inplace=True), conv_norm(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Identity() if inputs == outputs else conv_norm(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.residual(x).add_(self.shortcut(x)).relu_()


def resnet18(classes: int) -> nn.Module:
    return nn.Sequential(
        conv_norm(3, 64, 7, 2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        *(Block(*pair) for pair in pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, classes),
    )


def resnet_steps(images: np.ndarray, labels: np.ndarray, batch: int, *, channels_last: bool) -> Callable[[int], None]:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    network: Any = resnet18(10)
    network = network.to(memory_format=layout)
    optimizer = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9, fused=True)
    x = (torch.from_numpy(images).permute(0, 3, 1, 2) / 127.5 - 1).contiguous(memory_format=layout)
    return _steps(network, optimizer, x, labels, batch)


def mlp(sizes: Sequence[int]) -> nn.Module:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def mlp_steps(
    sizes: Sequence[int], x: np.ndarray, labels: np.ndarray, batch: int, *, fused: bool
) -> Callable[[int], None]:
    network = mlp(sizes)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=fused)
    run = _steps(network, optimizer, torch.from_numpy(x), labels, batch)

    def on_one_thread(epochs: int) -> None:
        # Products this small gain little from more threads, whose waiting is ruinous on a busy machine.
        with _threads(1):
            run(epochs)

    return on_one_thread


def trained_mlps(
    sizes: Sequence[int],
    x: np.ndarray,
    labels: np.ndarray,
    batch: int,
    *,
    epochs: int,
    seeds: Sequence[int],
    fused: bool,
    threads: int,
) -> list[nn.Module]:
    """A network for each seed, built and trained one after another."""
    networks = []
    with _threads(threads):
        for seed in seeds:
            torch.manual_seed(seed)
            networks.append(network := mlp(sizes))
            optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=fused)
            _steps(network, optimizer, torch.from_numpy(x), labels, batch)(epochs)
    return networks


def predictions(network: nn.Module, x: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        return network(torch.from_numpy(x)).argmax(dim=1).numpy()


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _steps(
    network: nn.Module, optimizer: Any, x: torch.Tensor, labels: np.ndarray, batch: int
) -> Callable[[int], None]:
    """A function that trains for some epochs. It indexes tensors in memory, which is quicker than a DataLoader."""
    y = torch.from_numpy(labels).long()

    def run(epochs: int) -> None:
        for _ in range(epochs):
            for rows in torch.randperm(len(x)).split(batch):
                optimizer.zero_grad()
                nn.functional.cross_entropy(network(x[rows]), y[rows]).backward()
                optimizer.step()

    return run
