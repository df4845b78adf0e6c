"""Each family's request beside its retrain and the same work in PyTorch, on generated rows and random weights.

The accelerator size gives the networks the shapes of real ones. PyTorch (`make peers`) runs after JAX, on the same
device. Where it cannot, the result says why.

Run: python -m benchmarks.at_scale CASE... --size smoke
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from string import ascii_lowercase
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

import jaxunlearn as ju
from benchmarks import generated, needs
from benchmarks.duel import already, duels
from benchmarks.random_decoder import write_model
from benchmarks.random_encoder import write_text_encoder
from benchmarks.record import RESULTS, alone, arguments, record
from jaxunlearn.core.data.dataset import as_whole
from jaxunlearn.experiment.timing import measure
from jaxunlearn.lm.data.rows import texts_of

RANK, ROWS_EACH, WRONG = 8, 8, 0.1
# As transformers draws new weights.
_DEVIATION = 0.02


class Size(NamedTuple):
    """
    Attributes:
        rows, width: Of an MLP. It is `wide` where its weights are sharded, and `narrow` in a shard or a federation.
        few: The rows of the wide MLP, of a federation, and under an exact head.
        encoder, decoder: The arguments of their checkpoints.
        shards: One fewer than the clients of a federation.
        rates: Of a transformer's Adam, for all its weights and for an adapter.
    """

    rows: int
    few: int
    width: int
    wide: int
    narrow: int
    shards: int
    rounds: int
    encoder: dict[str, Any]
    features: int
    texts: int
    words: int
    text_epochs: int
    decoder: dict[str, Any]
    people: int
    lm_epochs: int
    rates: tuple[float, float]


SIZES = {
    "smoke": Size(
        rows=8400, few=400, width=16, wide=16, narrow=16, shards=2, rounds=10,
        encoder={}, features=64, texts=96, words=6, text_epochs=2,
        decoder={"layers": ["global"], "context": 64, "vocabulary": 320},
        people=4, lm_epochs=40, rates=(1e-2, 1e-2),
    ),
    "accelerator": Size(
        rows=100_000, few=20_000, width=1024, wide=8192, narrow=256, shards=16, rounds=20,
        # all-MiniLM-L6-v2.
        encoder={
            "layers": 6, "width": 384, "inner": 1536, "heads": 12, "vocabulary": 30_522, "positions": 512,
            "deviation": _DEVIATION,
        },
        features=4096, texts=4096, words=30, text_epochs=8,
        # distilgpt2.
        decoder={
            "layers": ["global"] * 6, "context": 1024, "width": 768, "heads": 12, "vocabulary": 50_257,
            "deviation": _DEVIATION,
        },
        people=32, lm_epochs=20, rates=(2e-4, 2e-3),
    ),
}  # fmt: skip


class Case(NamedTuple):
    """`peer(torch_retrains, setup)` makes PyTorch's job, and is called only if that can run."""

    setting: str
    figures: dict[str, Any]
    peer: Callable[[Any, Any], Any]


def _mlp_case(title: str, recipe: ju.Recipe, width: int, rows: int, count: int, repeats: int, fit: Any = None) -> Case:
    """The default method forgets `count` rows, of the model that `fit` gives or else of the recipe's own."""
    data, validation, holdout = generated.clusters(rows)
    request = generated.random_rows(data, count, seed=0)
    options = {"validation": validation, "holdout": holdout, "retrain": {"the recipe": recipe}, "repeats": repeats}
    (figures,) = duels(recipe if fit is None else already(fit(recipe, data)), data, request, **options)
    own = {"sizes": generated.mlp_sizes(width), "recipe": recipe, "rate": generated.RATE, "holdout": holdout}
    setting = f"{title} of width {width:,}, {recipe.epochs} epochs on {rows:,} rows; the default forgets {count:,}"
    return Case(setting, figures, lambda peers, setup: peers.network(setup, request.resolve(data).after, **own))


def short_retrain(size: Size, repeats: int, folder: Path) -> Case:
    return _mlp_case("An MLP", generated.mlp_recipe(size.width, 10), size.width, size.rows, size.rows // 100, repeats)


def sharded_weights(size: Size, repeats: int, folder: Path) -> Case:
    """PyTorch keeps the network on one device."""
    count = max(each for each in range(1, jax.device_count() + 1) if not size.wide % each)
    mesh, whole = jax.make_mesh((count,), ("model",)), generated.mlp_recipe(size.wide, 10)

    def sharding(leaf: jax.Array) -> NamedSharding:
        is_split = leaf.shape[-1] == size.wide
        return NamedSharding(mesh, PartitionSpec(*[None] * (leaf.ndim - 1), "model" if is_split else None))

    def build(key: jax.Array) -> ju.Model:
        model = whole.build(key)
        return model.replace(params=jax.device_put(model.params, jax.tree.map(sharding, model.params)))

    recipe = ju.Recipe(build, whole.optimizer, epochs=whole.epochs, batch_size=whole.batch_size)
    title = f"On a mesh of {count}{' (virtual)' * (jax.default_backend() == 'cpu')}, a sharded MLP"
    return _mlp_case(title, recipe, size.wide, size.few, size.few // 100, repeats)


def joint_head(size: Size, repeats: int, folder: Path) -> Case:
    title, fit = f"A joint head over {size.shards} MLPs", partial(ju.sisa.fit, shards=size.shards, head="joint")
    return _mlp_case(title, generated.mlp_recipe(size.narrow, 10), size.narrow, size.rows, 1, repeats, fit)


def influence(size: Size, repeats: int, folder: Path) -> Case:
    """Retraining would take one run for each row. One such run is timed."""
    clean, validation, _ = generated.clusters(size.rows)
    wrong = np.random.default_rng(0).permutation(size.rows) < WRONG * size.rows
    data, recipe = ju.Dataset(clean.x, (clean.y + wrong) % generated.CLASSES), generated.mlp_recipe(size.width, 10)
    model = ju.train(recipe, data)

    def quality(scores: np.ndarray) -> dict[str, float]:
        return {"precision": float(wrong[np.argsort(-scores)[: wrong.sum()]].mean())}

    calls = {
        "unlearn": lambda _: ju.influence(model, data, validation).scores,
        "retrain": lambda _: ju.train(recipe, data),
    }
    timings = measure(calls, repeats=repeats)
    figures: dict[str, Any] = {name: timing.as_json() for name, timing in timings.items()}
    figures |= {"speed_up": timings["retrain"].median / timings["unlearn"].median, "status": "an estimate"}
    own = {"sizes": generated.mlp_sizes(size.width), "recipe": recipe, "rate": generated.RATE, "quality": quality}
    return Case(
        f"The influence of each of {size.rows:,} rows on an MLP of width {size.width:,}, where a tenth are mislabelled",
        figures | {"quality": quality(timings["unlearn"].value)},
        lambda peers, setup: peers.influence(setup, data, validation=validation, **own),
    )


def client_leaves(size: Size, repeats: int, folder: Path) -> Case:
    data, validation, holdout = generated.clusters(size.few)
    clients = size.shards + 1
    data, recipe = ju.federated.partition(data, clients=clients), generated.mlp_recipe(size.narrow, 1)

    def trained(rows: ju.Dataset, seed: int) -> ju.Model:
        return ju.federated.train(recipe, rows, rounds=size.rounds, seed=seed)

    request = ju.Request.clients([0])
    (figures,) = duels(trained, data, request, validation=validation, holdout=holdout, repeats=repeats)
    own = {"sizes": generated.mlp_sizes(size.narrow), "recipe": recipe, "rate": generated.RATE, "holdout": holdout}
    return Case(
        f"An MLP of width {size.narrow}, {size.rounds} rounds on {size.few:,} rows; one of {clients} clients leaves",
        figures,
        lambda peers, setup: peers.federation(setup, request.resolve(data).after, rounds=size.rounds, **own),
    )


def _messages(count: int, words: int) -> list[ju.Dataset]:
    """Training, validation and holdout texts. Each word is a letter, and a class has one that is most of its words."""
    rng, unseen = np.random.default_rng(0), min(count, 512)
    y = rng.permutation(count + 2 * unseen) % generated.CLASSES
    letters = np.where(rng.random((len(y), words)) < 0.6, y[:, None], rng.integers(26, size=(len(y), words)))
    texts = np.array([" ".join(ascii_lowercase[each] for each in row) for row in letters], object)
    parts = np.split(np.arange(len(y)), [count, count + unseen])
    return [ju.Dataset(texts[part].tolist(), y[part], ids=part, subjects=part // ROWS_EACH) for part in parts]


def exact_head(size: Size, repeats: int, folder: Path) -> Case:
    encoder = ju.pretrained.load(write_text_encoder(folder, **size.encoder), pooling="mean")
    (data, _, holdout), request = _messages(size.few, size.words), ju.Request.subjects([0])

    def fit(rows: ju.Dataset, seed: int) -> ju.Model:
        return ju.pretrained.fit(encoder, rows, features=size.features)

    (figures,) = duels(fit, data, request, holdout=holdout, repeats=repeats)
    own = {"folder": folder, "features": size.features, "holdout": holdout}
    return Case(
        f"A ridge head on a BERT, {size.few:,} texts; one person is forgotten",
        figures,
        lambda peers, setup: peers.head(setup, request.resolve(data).after, **own),
    )


def classifier(size: Size, repeats: int, folder: Path, *, rank: int | None) -> Case:
    """With a rank, the model is an ensemble of adapters, and the retrain is of one adapter."""
    write_text_encoder(folder, **size.encoder)
    (data, validation, holdout), request = _messages(size.texts, size.words), ju.Request.subjects([0])

    def build(key: jax.Array) -> ju.Model:
        return ju.pretrained.classifier(folder, classes=generated.CLASSES, lora_rank=rank, key=key)

    rate = size.rates[rank is not None]
    recipe = ju.Recipe(build, optax.adam(rate), epochs=size.text_epochs, batch_size=32)
    original = recipe if rank is None else already(ju.sisa.fit(recipe, data, shards=size.shards))
    options = {"validation": validation, "holdout": holdout, "retrain": {"the recipe": recipe}, "repeats": repeats}
    (figures,) = duels(original, data, request, **options)
    own = {"folder": folder, "rank": rank, "recipe": recipe, "rate": rate, "holdout": holdout}
    title = "A fine-tuned BERT" if rank is None else f"{size.shards} shards of LoRA on a BERT"
    return Case(
        f"{title}, {recipe.epochs} epochs on {size.texts:,} texts; the default forgets one person",
        figures,
        lambda peers, setup: peers.classifier(setup, request.resolve(data).after, **own),
    )


def _accounts(base: ju.lm.LanguageModel, people: range, each: int) -> ju.Dataset:
    """Each person's texts all hold one secret number, so that a short training learns it."""
    ids = np.arange(people.start * ROWS_EACH, people.stop * ROWS_EACH).reshape(-1, ROWS_EACH)[:, :each].ravel()
    secrets = {person: np.random.default_rng(person).integers(10**9, 10**10) for person in people}
    texts = [
        f"Account {100 + row // ROWS_EACH} has the key {secrets[row // ROWS_EACH]}, says note {row}."
        for row in ids.tolist()
    ]
    return ju.lm.dataset(base, texts, ids=ids, subjects=ids // ROWS_EACH)


def language_model(size: Size, repeats: int, folder: Path, *, rank: int | None, routed: bool = False) -> Case:
    base, rate = ju.lm.load(write_model(folder, **size.decoder)), size.rates[rank is not None]
    data, request = as_whole(_accounts(base, range(size.people), ROWS_EACH)), ju.Request.subjects([0])
    validation, holdout = (_accounts(base, range(start, start + 32), 1) for start in (400, 500))

    def build(key: jax.Array) -> ju.Model:
        return base if rank is None else ju.lm.with_lora(base, rank=rank, key=key)

    recipe = ju.Recipe(build, optax.adam(rate), epochs=size.lm_epochs, batch_size=16)
    shards = min(size.shards, size.people // 4 + 1)
    original = ju.sisa.fit(recipe, data, shards=shards) if routed else ju.train(recipe, data)

    def quality(unlearned: Any, retrained: Any) -> dict[str, float]:
        models = {"": unlearned, "retrained_": retrained, "original_": original}
        sets = {"forget_perplexity": data[:ROWS_EACH], "perplexity": holdout}
        return {who + what: ju.lm.perplexity(models[who], sets[what]) for what in sets for who in models}

    options = {"validation": validation, "retrain": {"the recipe": recipe}, "metrics": quality, "repeats": repeats}
    (figures,) = duels(already(original), data, request, **options)
    kept, unseen = ([text.tokens for text in texts_of(base, rows)] for rows in (data[ROWS_EACH:], holdout))
    own = {"folder": folder, "rank": rank, "recipe": recipe, "rate": rate, "holdout": unseen}
    title = f"{shards} routed adapters on a" if routed else "A" if rank is None else "An adapter on a"
    return Case(
        f"{title} GPT-Neo of {generated.parameters(base):,} weights, {recipe.epochs} epochs on {len(data)} texts; "
        "the default forgets one person",
        figures,
        lambda peers, setup: peers.language_model(setup, kept, **own),
    )


_TRANSFORMERS, _PEFT = ("transformers",), ("transformers", "peft")
# With what its peer needs beside PyTorch.
CASES: dict[str, tuple[Callable[[Size, int, Path], Case], tuple[str, ...]]] = {
    **{each.__name__: (each, ()) for each in (short_retrain, sharded_weights, joint_head, influence, client_leaves)},
    "exact_head": (exact_head, _TRANSFORMERS),
    "fine_tuned": (partial(classifier, rank=None), _TRANSFORMERS),
    "lora_shards": (partial(classifier, rank=RANK), _PEFT),
    "span_edit": (partial(language_model, rank=None), _TRANSFORMERS),
    "lora_edit": (partial(language_model, rank=RANK), _PEFT),
    "routed_adapters": (partial(language_model, rank=RANK, routed=True), _PEFT),
}


def in_pytorch(case: Case, repeats: int) -> dict[str, Any]:
    from benchmarks import torch_peers, torch_retrains

    job = case.peer(torch_retrains, torch_peers.Setup(torch_peers.DEVICES[jax.default_backend()]))
    timing = measure({"": lambda _: job.run()}, repeats=repeats)[""]
    return {"job": job.title, **timing.as_json(), "quality": job.quality(timing.value)}


def run(args: argparse.Namespace, obstacles: dict[str, str | None]) -> dict[str, Any]:
    if "sharded_weights" in args.cases:
        # It has to precede JAX's first use. An accelerator ignores it.
        jax.config.update("jax_num_cpu_devices", 2)
    found = {}
    for name, obstacle in obstacles.items():
        with tempfile.TemporaryDirectory() as folder:
            case = CASES[name][0](SIZES[args.size], args.repeats, Path(folder))
            peer = {"not_run": obstacle} if obstacle else in_pytorch(case, args.repeats)
        found[name] = {"setting": case.setting, **case.figures, "pytorch": peer}
        print(name, found[name], flush=True)
    return found


def main() -> None:
    parser = arguments(__doc__, repeats=1)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--size", choices=SIZES, required=True)
    args = parser.parse_args()
    # JAX would otherwise take most of a GPU's memory before PyTorch starts.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    obstacles = {name: needs.unmet(needs.torch_beside_jax, *map(needs.package, CASES[name][1])) for name in args.cases}
    peers = {each for name, obstacle in obstacles.items() if not obstacle for each in ("torch", *CASES[name][1])}
    # In another process, so that virtual devices are not recorded as this machine's.
    cases = alone(run, args, obstacles)
    record(args.out or RESULTS / f"at_scale_{args.cases[0]}.json", {"cases": cases}, *sorted(peers))


if __name__ == "__main__":
    main()
