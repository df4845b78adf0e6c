"""A small language model memorises generated texts and forgets some, beside training it again without them.

Run: python -m benchmarks.lm_generated
"""

from functools import partial
from typing import Any

import numpy as np

import jaxunlearn as ju
from benchmarks import generated
from benchmarks.duel import already, duels
from benchmarks.lm_random import random_model
from benchmarks.record import arguments, positive, record
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.unlearning.micro_batches import Weighted
from jaxunlearn.lm.unlearning.trainer import Trainer

VOCABULARY, SUCCESSORS = 128, 4
RATE = 2e-3
FORGET, VALIDATION, BATCH = 4, 16, 16


def chains(count: int, length: int) -> np.ndarray:
    """Each token has a few likely successors. So there is a language to keep, and choices that only memory gives."""
    rng = np.random.default_rng(0)
    successors = rng.integers(VOCABULARY, size=(VOCABULARY, SUCCESSORS))
    columns = [rng.integers(VOCABULARY, size=count)]
    while len(columns) < length:
        columns.append(successors[columns[-1], rng.integers(SUCCESSORS, size=count)])
    return np.stack(columns, axis=1)


def trained(start: Any, steps: int, data: ju.Dataset, seed: int) -> ju.Model:
    """Negative weights turn the ascent into ordinary training."""
    texts, rng = texts_of(start, data), np.random.default_rng(seed)
    trainer = Trainer(ju.lm.GradientAscent(learning_rate=RATE), start, texts, [], ju.Context())
    for _ in range(steps):
        batch = [texts[at] for at in rng.permutation(len(texts))[:BATCH]]
        trainer.step([Weighted(text, np.full(text.targets, -1 / (BATCH * text.targets))) for text in batch])
    return trainer.model


def main() -> None:
    parser = arguments(__doc__, "lm_generated", repeats=2)
    for name, default in {"width": 128, "layers": 2, "texts": 64, "length": 48, "steps": 300}.items():
        parser.add_argument(f"--{name}", type=positive, default=default)
    args = parser.parse_args()
    start = random_model(width=args.width, layers=args.layers, vocabulary=VOCABULARY, context=args.length)
    every = ju.lm.dataset(start, chains(args.texts + 2 * VALIDATION, args.length))
    validation, holdout, own = every[:VALIDATION], every[VALIDATION : 2 * VALIDATION], every[2 * VALIDATION :]
    # These are all that the model was trained on, which a retrain has to be told.
    data, train = ju.Dataset(own.x, ids=own.ids), partial(trained, start, args.steps)
    original, forget = train(data, 0), data[:FORGET]

    def quality(unlearned: Any, retrained: Any) -> dict[str, float]:
        models = {"": unlearned, "retrained_": retrained, "original_": original}
        return {
            f"{prefix}memorization_accuracy": float(ju.lm.memorization_accuracy(model, forget).mean())
            for prefix, model in models.items()
        } | {
            "perplexity": ju.lm.perplexity(unlearned, holdout),
            "retrained_perplexity": ju.lm.perplexity(retrained, holdout),
        }

    # No text has an n-gram this long, so the run stops on MA alone.
    method = ju.lm.GradDiff(learning_rate=RATE, n=args.length)
    options = {"validation": validation, "retrain": {"the same steps": train}, "repeats": args.repeats}
    (figures,) = duels(already(original), data, ju.Request.rows(forget.ids), method, metrics=quality, **options)
    setting = (
        f"A GPT-Neo of {generated.parameters(start):,} weights, {args.steps} steps on {args.texts} texts; "
        f"GradDiff forgets {FORGET}, and stops on MA alone"
    )
    record(args.out, {"setting": setting} | figures)


if __name__ == "__main__":
    main()
