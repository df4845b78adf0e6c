"""Find wrong labels in Fashion-MNIST by influence, beside kronfluence and the loss alone, and then unlearn them.

Run: python -m benchmarks.influence_labels --data FOLDER_OF_FASHION_MNIST
"""

import dataclasses
import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jaxunlearn as ju
from benchmarks import needs
from benchmarks.record import arguments, record
from jaxunlearn.experiment.timing import timed

SIZES, CORRUPTED = [784, 128, 10], 0.2
# Rows, validation rows and epochs. The second model learns many of its wrong labels by heart.
CASES = ((55_000, 5_000, 10), (5_000, 1_000, 40))
# As many as ours samples for its curvature.
FACTOR_ROWS = 4096
# Its strategy and damping. None stands for its rule of thumb.
KRONFLUENCE = {
    "kronfluence, EK-FAC": ("ekfac", 1e-8),
    "kronfluence, EK-FAC with heuristic damping": ("ekfac", None),
    "kronfluence, K-FAC with heuristic damping": ("kfac", None),
}


def annealed(steps: int) -> optax.GradientTransformation:
    return optax.adam(optax.cosine_decay_schedule(3e-3, steps))


def flat_images(folder: Path, name: str) -> ju.Dataset:
    data = ju.datasets.read_idx(folder / f"{name}-images-idx3-ubyte.gz", folder / f"{name}-labels-idx1-ubyte.gz")
    return ju.Dataset(data.x.reshape(len(data), -1) / np.float32(255), data.y)


def by_kronfluence(
    model: ju.Model, data: ju.Dataset, validation: ju.Dataset, strategy: str, damping: float | None
) -> np.ndarray:
    """On the same weights, with the validation gradients summed first, which is its quickest route."""
    import kronfluence
    import torch

    from benchmarks import torch_peers

    class Task(kronfluence.Task):
        def compute_train_loss(self, batch: Any, model: Any, sample: bool = False) -> Any:
            logits = model(batch[0])
            labels = torch.multinomial(logits.detach().softmax(-1), 1)[:, 0] if sample else batch[1]
            return torch.nn.functional.cross_entropy(logits, labels, reduction="sum")

        def compute_measurement(self, batch: Any, model: Any) -> Any:
            return self.compute_train_loss(batch, model)

    torch.manual_seed(0)
    network = torch_peers.mlp(SIZES)
    weights = {leaf.T.shape: torch.tensor(np.asarray(leaf).T) for leaf in jax.tree.leaves(model.params)}
    network.load_state_dict({name: weights[tuple(old.shape)] for name, old in network.state_dict().items()})
    np.testing.assert_allclose(network(torch.tensor(data.x[:8])).detach(), model.logits(data.x[:8]), atol=1e-3)
    train, query = (
        torch.utils.data.TensorDataset(torch.tensor(each.x), torch.tensor(each.y).long()) for each in (data, validation)
    )
    factors = kronfluence.FactorArguments(
        strategy=strategy, covariance_max_examples=FACTOR_ROWS, lambda_max_examples=FACTOR_ROWS
    )
    scoring = kronfluence.ScoreArguments(damping_factor=damping, aggregate_query_gradients=True)
    with tempfile.TemporaryDirectory() as folder:
        task = Task()
        analyzer = kronfluence.Analyzer(
            "labels", kronfluence.prepare_model(network, task), task, cpu=True, disable_tqdm=True, output_dir=folder
        )
        analyzer.fit_all_factors("factors", train, 64, factor_args=factors)
        analyzer.compute_pairwise_scores("scores", "factors", query, train, 64, 1024, score_args=scoring)
        return -analyzer.load_pairwise_scores("scores")["all_modules"][0].numpy()


def case(images: ju.Dataset, test: ju.Dataset, rows: int, unseen: int, epochs: int) -> dict[str, Any]:
    rng, count = np.random.default_rng(0), int(CORRUPTED * rows)
    wrong = rng.permutation(rows) < count
    data = ju.Dataset(images.x[:rows], (images.y[:rows] + wrong * rng.integers(1, 10, rows)) % 10)
    validation = images[-unseen:]
    recipe = ju.Recipe(lambda key: ju.nets.mlp(SIZES, key=key), annealed, epochs=epochs, batch_size=128)
    model = ju.train(recipe, data)

    rankers: dict[str, Callable[[], Any]] = {
        "ju.influence": lambda: ju.influence(model, data, validation).scores,
        "The loss alone": partial(ju.audit.per_sample_loss, model, data),
    }
    rankers |= {name: partial(by_kronfluence, model, data, validation, *own) for name, own in KRONFLUENCE.items()}
    rankings, worst = [], {}
    for name, ranker in rankers.items():
        # PyTorch compiles nothing, so one call does for it.
        first = None if name in KRONFLUENCE else timed(ranker)[0]
        seconds, scores = timed(ranker)
        worst[name] = np.argsort(-np.asarray(scores))[:count]
        rankings.append({"name": name, "first": first, "seconds": seconds, "precision": wrong[worst[name]].mean()})

    def quality(model: ju.Model) -> dict[str, float]:
        loss = float(np.mean(ju.audit.per_sample_loss(model, test)))
        return {"accuracy": float(np.mean(model.predict(test) == test.y)), "loss": loss}

    def repair(name: str, ids: np.ndarray, method: ju.Method | None) -> dict[str, Any]:
        run = partial(ju.unlearn, model, data, ju.Request.rows(ids), method, validation=validation, throw=False)
        first, result = run().seconds, run()
        figures = {"name": name, "first": first, "seconds": result.seconds, "status": result.status}
        return figures | quality(result.model)

    def finetune(few: int) -> ju.Method:
        steps = few * math.ceil((rows - count) / recipe.batch_size)
        return ju.deep.Finetune(epochs=few, batch_size=recipe.batch_size, optimizer=annealed(steps))

    shares = (epochs * 2 // 10, epochs * 3 // 10)
    short = dataclasses.replace(recipe, epochs=shares[-1])
    repairs = [
        repair("`NegGradPlus`", worst["ju.influence"], ju.deep.NegGradPlus()),
        *(repair(f"`Finetune` for {few} epochs", worst["ju.influence"], finetune(few)) for few in shares),
        repair(f"A retrain of {short.epochs} epochs", worst["ju.influence"], ju.Retrain(short)),
        repair("A retrain", worst["ju.influence"], ju.Retrain(recipe)),
        repair("A retrain without the highest losses", worst["The loss alone"], ju.Retrain(recipe)),
        repair("A retrain without the truly wrong labels", np.flatnonzero(wrong), ju.Retrain(recipe)),
    ]
    figures = {"rows": rows, "validation": unseen, "epochs": epochs, "original": quality(model)}
    print(figures, *rankings, *repairs, sep="\n")
    return figures | {"rankings": rankings, "repairs": repairs}


def main() -> None:
    parser = arguments(__doc__, "influence_labels", data="the IDX files of Fashion-MNIST")
    args = parser.parse_args()
    needs.require(parser, needs.package("torch"), needs.package("kronfluence"))
    import kronfluence  # noqa: F401 - so that its import is not timed

    images, test = (flat_images(args.data, name) for name in ("train", "t10k"))
    record(args.out, {"cases": [case(images, test, *each) for each in CASES]}, "torch", "kronfluence")


if __name__ == "__main__":
    main()
