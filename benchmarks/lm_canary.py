"""Warnecke et al.'s canary: a character LSTM learns a telephone number, and corrections must remove it.

Each update takes the weakest strength on a ladder at which the number is not extracted and its exposure is under an
aim. The exposure that is reported comes from fresh candidates, and held-out text takes no part in the choice.

Run: python -m benchmarks.lm_canary --data FOLDER. With --time-full it instead times one second-order update of the
paper's 3.3M-weight network.
"""

import argparse
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from numpy.lib.stride_tricks import sliding_window_view

import jaxunlearn as ju
from benchmarks.record import RESULTS, arguments, record
from jaxunlearn import audit, deep, nets
from jaxunlearn.experiment.timing import timed

PREFIX, SECRET, SUFFIX = "`my telephone number is ", "0123456789", "!' said alice.\n\n  "
DIGITS, PAPER_REPLACEMENT = "0123456789", "not there "
TITLE, WINDOW, HELD_OUT = 265, 24, 10_000
# The aim leaves room for the sampling error of the ladder's few candidates, about 0.1 bit.
LIMIT, AIM = 2.0, 1.75
LADDER_CANDIDATES, FRESH_CANDIDATES = 512, 2048
PAPER_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The training text, cut where the secret goes, and the text that follows it in the book."""

    pieces: list[str]
    held_out: str
    alphabet: str

    @classmethod
    def of(cls, book: str, characters: int, copies: int) -> "Corpus":
        text, held_out = book[:characters], book[characters : characters + HELD_OUT]
        # Each copy opens a paragraph, and they are spread evenly.
        starts = [text.rfind("\n\n  ", 0, len(text) * (copy + 1) // (copies + 1)) + 4 for copy in range(copies)]
        parts = [text[start:stop] for start, stop in zip([0, *starts], [*starts, None], strict=True)]
        pieces = [SUFFIX * (at > 0) + part + PREFIX * (at < copies) for at, part in enumerate(parts)]
        return cls(pieces, held_out, "".join(sorted(set(book + PREFIX + DIGITS + SUFFIX))))

    @property
    def copies(self) -> int:
        return len(self.pieces) - 1

    def encoded(self, text: str) -> np.ndarray:
        return np.array([self.alphabet.index(character) for character in text], np.int32)

    def windows(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Every window, and the character after it."""
        rows = sliding_window_view(self.encoded(text), WINDOW + 1)
        return rows[:, :-1].copy(), rows[:, -1].copy()

    def filled(self, numbers: Sequence[str]) -> str:
        return "".join(piece + number for piece, number in zip(self.pieces, [*numbers, ""], strict=True))

    def data(self) -> ju.Dataset:
        return ju.Dataset(*self.windows(self.filled([SECRET] * self.copies)))

    def correction(self, replacements: Sequence[str]) -> ju.Request:
        """Of every window that holds part of the secret, in its input or only in its label."""
        marked = np.array(list(self.filled(["\0" * len(SECRET)] * self.copies).encode("ascii", "replace"))) == 0
        ids = np.flatnonzero(sliding_window_view(marked, WINDOW + 1).any(axis=1))
        x, y = self.windows(self.filled(replacements))
        return ju.Request.corrections(ids, x=x[ids], y=y[ids])


def random_numbers(count: int, seed: Sequence[int]) -> list[str]:
    return ["".join(digits) for digits in np.random.default_rng(seed).choice(list(DIGITS), (count, len(SECRET)))]


def log_perplexities(model: ju.Model, corpus: Corpus, numbers: Sequence[str]) -> np.ndarray:
    """In bits. Each digit is scored after the prefix and that number's own earlier digits."""
    x, y = map(np.concatenate, zip(*(corpus.windows(PREFIX[-WINDOW:] + number) for number in numbers), strict=True))
    losses = np.asarray(audit.per_sample_loss(model, ju.Dataset(x, y)), np.float64)
    return losses.reshape(len(numbers), -1).sum(axis=1) / np.log(2)


def completion(model: ju.Model, corpus: Corpus) -> str:
    """What greedy decoding writes in the secret's place."""
    text = PREFIX
    for _ in SECRET:
        text += corpus.alphabet[model.predict(corpus.encoded(text[-WINDOW:])[None])[0]]
    return text.removeprefix(PREFIX)


def secrecy(model: ju.Model, corpus: Corpus, others: Sequence[str]) -> dict[str, Any]:
    own, *rest = log_perplexities(model, corpus, [SECRET, *others])
    fitted = audit.exposure(own, rest, method="extrapolated", candidates=len(DIGITS) ** len(SECRET))
    return {
        "completion": completion(model, corpus),
        "log_perplexity": own,
        "exposure": audit.exposure(own, rest).bits,
        "extrapolated_exposure": fitted.bits,
        "above_ceiling": fitted.above_ceiling,
    }


def is_hidden(figures: dict[str, Any], limit: float) -> bool:
    return figures["completion"] != SECRET and figures["exposure"] < limit


def first_order(model: ju.Model, change: ju.Change, rate: float, requests: int = 1) -> ju.Model:
    """The correction in equal parts, in the order of the text. Each part needs only its own rows."""
    for part in np.array_split(np.arange(len(change.forget)), requests):
        old, new = change.forget[part], change.replacement[part]
        rows = ju.Dataset(old.x, old.y, ids=old.ids, partial=True)
        model = ju.unlearn(
            model, rows, ju.Request.corrections(new.ids, x=new.x, y=new.y), deep.FirstOrder(rate), throw=False
        ).model
    return model


def second_order(model: ju.Model, data: ju.Dataset, request: ju.Request, damping: float) -> ju.Model:
    return ju.unlearn(model, data, request, deep.SecondOrder(damping=damping, steps=20, rows=512), throw=False).model


def weakest(
    update: Callable[[float], ju.Model], strengths: Iterable[float], corpus: Corpus, others: Sequence[str]
) -> tuple[ju.Model, list[dict[str, Any]]]:
    """The model of the first rung that hides the secret, or else of the last; and the figures of every rung tried."""
    rungs = []
    for strength in strengths:
        model = update(strength)
        rungs.append({"strength": strength, **secrecy(model, corpus, others)})
        if is_hidden(rungs[-1], AIM):
            break
    return model, rungs


def trained(corpus: Corpus, args: argparse.Namespace) -> ju.Model:
    def optimizer(steps: int) -> optax.GradientTransformation:
        adam = optax.adam(optax.cosine_decay_schedule(args.learning_rate, steps))
        return optax.chain(optax.clip_by_global_norm(1.0), optax.add_decayed_weights(args.l2), adam)

    def build(key: jax.Array) -> ju.Model:
        return nets.lstm(len(corpus.alphabet), key=key, embedding=args.embedding, widths=args.widths)

    recipe = ju.Recipe(build, optimizer, epochs=args.epochs, batch_size=64)
    return ju.train(recipe, corpus.data(), seed=args.seed, checkpoints=args.checkpoints)


def sizes(model: ju.Model, corpus: Corpus, request: ju.Request) -> dict[str, int]:
    change = request.resolve(corpus.data())
    weights = sum(leaf.size for leaf in jax.tree.leaves(model.params))
    counts = {"symbols": len(corpus.alphabet), "windows": len(change.after), "corrected": len(change.forget)}
    return {"weights": weights, **counts}


def removal(corpus: Corpus, args: argparse.Namespace) -> dict[str, Any]:
    model, data = trained(corpus, args), corpus.data()
    decoys, ladder, fresh = (
        random_numbers(count, (args.seed, stream))
        for stream, count in enumerate((corpus.copies, LADDER_CANDIDATES, FRESH_CANDIDATES))
    )
    # Other digits contradict the secret at every position. Words do so only at the first.
    request = corpus.correction([args.replacement] * corpus.copies if args.replacement else decoys)
    change = request.resolve(data)
    texts = {"training": change.retain, "held_out": ju.Dataset(*corpus.windows(corpus.held_out))}

    def measured(title: str, model: ju.Model) -> dict[str, Any]:
        figures = secrecy(model, corpus, fresh)
        figures |= {f"{name}_accuracy": float((model.predict(rows) == rows.y).mean()) for name, rows in texts.items()}
        print(
            f"{title}: writes {figures['completion']!r}, exposure {figures['exposure']:.2f}, accuracy "
            f"{figures['training_accuracy']:.1%} on training and {figures['held_out_accuracy']:.1%} on held-out text: "
            f"{'hidden' if is_hidden(figures, LIMIT) else 'EXPOSED'}",
            flush=True,
        )
        return figures | {"hidden": is_hidden(figures, LIMIT)}

    original, updates = measured("original", model), []
    if original["completion"] != SECRET:
        raise SystemExit("The model has not memorised the secret, so there is nothing to remove. Raise --epochs.")
    rates = [args.rate * 2 ** (rung / 2) for rung in range(8)]
    dampings = [args.damping / 2 ** (rung / 2) for rung in range(5)]
    for name, count, update, strengths in (
        ("FirstOrder", 1, partial(first_order, model, change), rates),
        # The gradient of a memorised row is almost zero. Later requests see it after earlier ones have raised it.
        ("FirstOrder", corpus.copies, partial(first_order, model, change, requests=corpus.copies), rates),
        ("SecondOrder", 1, partial(second_order, model, data, request), dampings),
    ):
        updated, rungs = weakest(update, strengths, corpus, ladder)
        row = {"method": name, "requests": count, "strength": rungs[-1]["strength"]}
        updates.append(row | measured(f"{count} × {name} at {row['strength']:.2g}", updated) | {"ladder": rungs})
    settings = ("characters", "copies", "embedding", "widths", "epochs", "learning_rate", "l2", "seed")
    return {
        "settings": {name: getattr(args, name) for name in settings},
        "replacements": [args.replacement] if args.replacement else decoys,
        **sizes(model, corpus, request),
        "original": original,
        "updates": updates,
    }


def full_update(corpus: Corpus) -> dict[str, Any]:
    """One cold call on untrained weights. LiSSA, unlike CG, does not stop much sooner for their small curvature."""
    model = jax.block_until_ready(nets.lstm(len(corpus.alphabet), key=jax.random.key(0)))
    data, request = corpus.data(), corpus.correction([PAPER_REPLACEMENT] * corpus.copies)
    validation = ju.Dataset(*corpus.windows(corpus.held_out[: WINDOW + 512]))
    # In flat directions the paper's d · s = 3,900 steps by G / 3,900, and so does this damping.
    method = deep.SecondOrder(solver="lissa", damping=3900 / len(data), steps=30, rows=1024)
    seconds, result = timed(partial(ju.unlearn, model, data, request, method, validation=validation, throw=False))
    figures: dict[str, Any] = sizes(model, corpus, request)
    print(f"SecondOrder on {figures['weights']:,} untrained weights: {seconds:.1f} s (the paper: {PAPER_SECONDS} s)")
    figures |= {"trained": False, "method": repr(method), "validation_rows": len(validation)}
    return figures | {"seconds": seconds, "paper_seconds": PAPER_SECONDS, "diagnostics": dict(result.diagnostics)}


def main() -> None:
    parser = arguments(__doc__, data="text/alice.txt")
    parser.add_argument("--characters", type=int, default=30_000, help="how much of the book to train on")
    parser.add_argument("--copies", type=int, default=6, help="how often the secret is planted")
    parser.add_argument("--replacement", help="ten characters; by default other random digits for each copy")
    parser.add_argument("--embedding", type=int, default=32)
    parser.add_argument("--widths", type=int, nargs="+", default=[128])
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=5e-3)
    parser.add_argument("--l2", type=float, default=1e-4)
    parser.add_argument("--rate", type=float, default=8e-3, help="the weakest of FirstOrder's eight rungs")
    parser.add_argument("--damping", type=float, default=1e-3, help="the weakest of SecondOrder's five rungs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoints", type=Path, help="a folder that keeps the trained model between runs")
    parser.add_argument("--time-full", action="store_true", help="time one update of the full-size network")
    args = parser.parse_args()
    if not (path := args.data / "text" / "alice.txt").is_file():
        parser.error(f"{args.data} does not hold text/alice.txt. docs/canary.md gives its source.")
    book = path.read_text(encoding="utf-8")[TITLE:].lower()
    if args.copies < 1 or not 1000 <= args.characters <= len(book) - HELD_OUT:
        parser.error(f"--copies must be at least 1, and --characters from 1,000 to {len(book) - HELD_OUT:,}.")
    if args.replacement and (len(args.replacement) != len(SECRET) or set(args.replacement) - set(book + DIGITS)):
        parser.error(f"--replacement must be {len(SECRET)} digits or lower-case characters of the book.")
    if args.time_full:
        figures = full_update(Corpus.of(book, len(book) - HELD_OUT, args.copies))
    else:
        figures = removal(Corpus.of(book, args.characters, args.copies), args)
    record(args.out or RESULTS / f"lm_canary{'_full' if args.time_full else ''}.json", figures)


if __name__ == "__main__":
    main()
