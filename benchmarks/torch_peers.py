"""The networks of `training_step` and `audit_references`, written and trained in PyTorch in the usual way."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

# By the name of JAX's backend.
DEVICES = {"cpu": "cpu", "gpu": "cuda"}


@dataclasses.dataclass(frozen=True)
class Setup:
    """Where and how PyTorch runs. In bfloat16 it keeps float32 weights for the optimiser, as `ju.train` does."""

    device: str = "cpu"
    dtype: str = "float32"
    compiled: bool = False

    def precision(self) -> Any:
        return torch.autocast(self.device, torch.bfloat16, enabled=self.dtype == "bfloat16")

    def wait(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()


class Peer:
    """A network that each call trains from the same initial weights. Its rows stay on the device."""

    def __init__(
        self, network: nn.Module, optimizer: Any, x: torch.Tensor, y: np.ndarray, batch: int, setup: Setup, threads: int
    ) -> None:
        # JAX's float32 products use TF32 on a GPU that has it, and so may PyTorch's.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
        self.network, self.x, self.y = (
            network.to(setup.device),
            x.to(setup.device),
            torch.from_numpy(y).long().to(setup.device),
        )
        self.optimizer, self.batch, self.setup, self.threads = optimizer, batch, setup, threads
        self.initial = copy.deepcopy(self.network.state_dict())
        self.forward: Any = torch.compile(self.network) if setup.compiled else self.network

    def train(self, epochs: int) -> None:
        self.network.train().load_state_dict(self.initial)
        with _threads(self.threads):
            train_in_place(
                self.forward, self.optimizer(self.network.parameters()), self.x, self.y, self.batch, epochs, self.setup
            )

    def accuracy(self, _: None) -> float:
        self.network.eval()
        with torch.no_grad(), self.setup.precision():
            found = torch.cat([self.network(x).argmax(dim=1) for x in self.x.split(self.batch)])
        return float((found == self.y).float().mean())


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


def resnet_steps(images: np.ndarray, labels: np.ndarray, batch: int, setup: Setup, *, channels_last: bool) -> Peer:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    torch.manual_seed(0)
    network: Any = resnet18(10)
    optimizer = partial(torch.optim.SGD, lr=0.01, momentum=0.9, fused=True)
    x = (torch.from_numpy(images).permute(0, 3, 1, 2) / 127.5 - 1).contiguous(memory_format=layout)
    return Peer(network.to(memory_format=layout), optimizer, x, labels, batch, setup, torch.get_num_threads())


def mlp(sizes: Sequence[int]) -> nn.Module:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def mlp_steps(
    sizes: Sequence[int], x: np.ndarray, labels: np.ndarray, batch: int, setup: Setup, *, fused: bool
) -> Peer:
    torch.manual_seed(0)
    optimizer = partial(torch.optim.Adam, lr=1e-3, fused=fused)
    # Products this small gain little from more threads, whose waiting is ruinous on a busy machine.
    return Peer(mlp(sizes), optimizer, torch.from_numpy(x), labels, batch, setup, threads=1)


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
            train_in_place(
                network, optimizer, torch.from_numpy(x), torch.from_numpy(labels).long(), batch, epochs, Setup()
            )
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


def train_in_place(
    network: Any, optimizer: Any, x: torch.Tensor, y: torch.Tensor, batch: int, epochs: int, setup: Setup
) -> None:
    """It indexes tensors in memory, which is quicker than a DataLoader, and returns when the device has finished."""
    # Even a disabled autocast would cost a small network a share of its step.
    precision = nullcontext if setup.dtype == "float32" else setup.precision
    for _ in range(epochs):
        for rows in torch.randperm(len(x), device=setup.device).split(batch):
            optimizer.zero_grad()
            with precision():
                loss = nn.functional.cross_entropy(network(x[rows]), y[rows])
            loss.backward()
            optimizer.step()
    setup.wait()
