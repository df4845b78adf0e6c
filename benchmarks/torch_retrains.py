"""The work of `at_scale`, as a user of PyTorch, transformers and PEFT would do it, in eager mode.

The rows are tokenised and on the device before the clock starts, and the networks have no dropout, as ours have none.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.func import functional_call, grad, jvp, vjp

import jaxunlearn as ju
from benchmarks.peers import mend_torchvision
from benchmarks.torch_peers import Peer, Setup, mlp, train_in_place

# What `cross_entropy` leaves out.
_UNSCORED = -100


class Job(NamedTuple):
    """`run` returns when the device has finished, and `quality` judges its value."""

    title: str
    run: Callable[[], Any]
    quality: Callable[[Any], dict[str, float]]


class _Logits(nn.Module):
    """Of a model of transformers, with the classes on the axis where `cross_entropy` wants them."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        for part in model.modules():
            if isinstance(part, nn.Dropout):
                part.p = 0.0

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens).logits.movedim(-1, 1)


def _peer(network: nn.Module, x: Any, y: np.ndarray, batch: int, rate: float, setup: Setup) -> Peer:
    optimizer = partial(torch.optim.Adam, lr=rate, fused=True)
    return Peer(network, optimizer, torch.tensor(x), np.array(y), batch, setup, torch.get_num_threads())


def _accuracy(peer: Peer, x: Any, y: np.ndarray) -> dict[str, float]:
    with torch.no_grad():
        found = [peer.network(part).argmax(1) for part in torch.tensor(x, device=peer.setup.device).split(peer.batch)]
    return {"accuracy": float(np.mean(torch.cat(found).cpu().numpy() == y))}


def _mlp(sizes: Sequence[int], data: ju.Dataset, recipe: ju.Recipe, rate: float, setup: Setup) -> Peer:
    torch.manual_seed(0)
    return _peer(mlp(sizes), data.x, data.y, recipe.batch_size, rate, setup)


def network(
    setup: Setup, data: ju.Dataset, *, sizes: Sequence[int], recipe: ju.Recipe, rate: float, holdout: ju.Dataset
) -> Job:
    peer = _mlp(sizes, data, recipe, rate, setup)
    return Job("retrain", partial(peer.train, recipe.epochs), lambda _: _accuracy(peer, holdout.x, holdout.y))


def federation(
    setup: Setup,
    data: ju.Dataset,
    *,
    sizes: Sequence[int],
    recipe: ju.Recipe,
    rate: float,
    rounds: int,
    holdout: ju.Dataset,
) -> Job:
    """FedAvg, with one client after another."""
    peer = _mlp(sizes, data, recipe, rate, setup)
    owns = [torch.tensor(np.flatnonzero(data.clients == name)) for name in np.unique(data.clients)]
    clients, local = [(peer.x[own], peer.y[own]) for own in owns], copy.deepcopy(peer.network)

    def run() -> None:
        weights = peer.initial
        for _ in range(rounds):
            mean = {name: torch.zeros_like(value) for name, value in weights.items()}
            for x, y in clients:
                local.load_state_dict(weights)
                train_in_place(local, peer.optimizer(local.parameters()), x, y, peer.batch, recipe.epochs, setup)
                for name, value in local.state_dict().items():
                    mean[name].add_(value, alpha=len(x) / len(data))
            weights = mean
        peer.network.load_state_dict(weights)
        setup.wait()

    return Job("federated retrain", run, lambda _: _accuracy(peer, holdout.x, holdout.y))


def influence(
    setup: Setup,
    data: ju.Dataset,
    *,
    sizes: Sequence[int],
    recipe: ju.Recipe,
    rate: float,
    validation: ju.Dataset,
    quality: Callable[[np.ndarray], dict[str, float]],
) -> Job:
    """On a network of its own, by one damped Gauss-Newton solve with the settings of `ju.influence`."""
    peer = _mlp(sizes, data, recipe, rate, setup)
    peer.train(recipe.epochs)
    named = dict(peer.network.named_parameters())
    weights = nn.utils.parameters_to_vector(named.values()).detach()
    x, y = (torch.tensor(each, device=setup.device) for each in (validation.x, validation.y))

    def outputs(flat: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        parts = flat.split([each.numel() for each in named.values()])
        own = {name: part.view_as(named[name]) for name, part in zip(named, parts, strict=True)}
        return functional_call(peer.network, own, x)

    def losses(flat: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(outputs(flat, x), y.long(), reduction="none")

    def run() -> np.ndarray:
        sampled = partial(outputs, x=peer.x[:4096])
        logits, back, *_ = vjp(sampled, weights)
        chances = logits.softmax(1)

        def times(vector: torch.Tensor) -> torch.Tensor:
            moved = chances * jvp(sampled, (weights,), (vector,))[1]
            return back((moved - chances * moved.sum(1, keepdim=True)) / len(chances))[0]

        top = gradient = grad(lambda flat: losses(flat, x, y).mean())(weights)
        for _ in range(8):
            top = times(top / top.norm())
        direction = _solved(lambda vector: times(vector) + 0.03 * top.norm() * vector, gradient, rtol=0.02, steps=100)
        chunks = zip(peer.x.split(4096), peer.y.split(4096), strict=True)
        slopes = [jvp(partial(losses, x=x, y=y), (weights,), (direction,))[1] for x, y in chunks]
        return -torch.cat(slopes).cpu().numpy() / len(data)

    return Job("solve with torch.func", run, quality)


def _solved(times: Callable[[Any], Any], target: torch.Tensor, *, rtol: float, steps: int) -> torch.Tensor:
    """By conjugate gradients."""
    found, residual, direction = torch.zeros_like(target), target, target
    for _ in range(steps):
        if (size := residual @ residual) <= rtol**2 * (target @ target):
            break
        length = size / (direction @ (product := times(direction)))
        found, residual = found + length * direction, residual - length * product
        direction = residual + residual @ residual / size * direction
    return found


def _transformers() -> Any:
    mend_torchvision()
    import transformers

    torch.manual_seed(0)
    return transformers


def _tokens(folder: Path, rows: ju.Dataset) -> np.ndarray:
    """The generated texts are equally long, so they need no mask."""
    return np.array(_transformers().AutoTokenizer.from_pretrained(folder)(list(rows.x))["input_ids"])


def _adapted(model: Any, rank: int | None, task: str) -> Any:
    if rank is None:
        return model
    import peft

    settings = peft.LoraConfig(task_type=task, r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    return peft.get_peft_model(model, settings)


def head(setup: Setup, data: ju.Dataset, *, folder: Path, features: int, holdout: ju.Dataset) -> Job:
    """A ridge on random features, solved in float64 on the device. The embeddings are kept from the first fit."""
    encoder = _transformers().AutoModel.from_pretrained(folder).to(setup.device).eval().requires_grad_(False)

    def embedded(rows: ju.Dataset) -> torch.Tensor:
        parts = torch.tensor(_tokens(folder, rows), device=setup.device).split(256)
        return torch.cat([encoder(part).last_hidden_state.mean(1) for part in parts]).double()

    x, y = embedded(data), nn.functional.one_hot(torch.tensor(data.y, device=setup.device).long()).double()
    directions, phases = x.new_empty(x.shape[1], features).normal_(), x.new_empty(features).uniform_(0, 2 * np.pi)

    def run() -> Callable[[torch.Tensor], torch.Tensor]:
        scaled = directions / (1.4 * x.var(0).sum().sqrt())

        def lifted(rows: torch.Tensor) -> torch.Tensor:
            return (rows @ scaled + phases).cos_() * (2 / features) ** 0.5

        gram = (own := lifted(x)).T @ own
        gram.diagonal().add_(0.25)
        weights = torch.cholesky_solve(own.T @ y, torch.linalg.cholesky(gram))
        setup.wait()
        return lambda rows: lifted(rows) @ weights

    def quality(scores: Any) -> dict[str, float]:
        return {"accuracy": float(np.mean(scores(embedded(holdout)).argmax(1).cpu().numpy() == holdout.y))}

    return Job("refit on cached embeddings", run, quality)


def classifier(
    setup: Setup,
    data: ju.Dataset,
    *,
    folder: Path,
    rank: int | None,
    recipe: ju.Recipe,
    rate: float,
    holdout: ju.Dataset,
) -> Job:
    model = _transformers().AutoModelForSequenceClassification.from_pretrained(folder, num_labels=int(data.y.max()) + 1)
    peer = _peer(
        _Logits(_adapted(model, rank, "SEQ_CLS")), _tokens(folder, data), data.y, recipe.batch_size, rate, setup
    )
    quality = partial(_accuracy, peer, _tokens(folder, holdout), holdout.y)
    return Job("retrain", partial(peer.train, recipe.epochs), lambda _: quality())


def language_model(
    setup: Setup,
    texts: Sequence[np.ndarray],
    *,
    folder: Path,
    rank: int | None,
    recipe: ju.Recipe,
    rate: float,
    holdout: Sequence[np.ndarray],
) -> Job:
    def shifted(rows: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Padding follows a text, where causal attention does not reach, so it needs no mask."""
        tokens = np.full((len(rows), max(map(len, rows))), _UNSCORED)
        for row, own in zip(tokens, rows, strict=True):
            row[: len(own)] = own
        return tokens[:, :-1].clip(0), tokens[:, 1:]

    model = _transformers().AutoModelForCausalLM.from_pretrained(folder, use_cache=False)
    peer = _peer(_Logits(_adapted(model, rank, "CAUSAL_LM")), *shifted(texts), recipe.batch_size, rate, setup)

    def quality(_: None) -> dict[str, float]:
        x, y = (torch.tensor(each, device=setup.device) for each in shifted(holdout))
        with torch.no_grad():
            return {"perplexity": float(nn.functional.cross_entropy(peer.network(x), y).exp())}

    return Job("retrain", partial(peer.train, recipe.epochs), quality)
