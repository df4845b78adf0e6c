"""The comparison of Jang et al.: each method and decoder of a config, on their measures. Finished rows are kept.

Run: python -m benchmarks.lm_forget configs/lm_extraction.toml --data FOLDER
"""

import json
import logging
import tomllib
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxunlearn as ju
from benchmarks.lm_utility import Utility
from benchmarks.record import RESULTS, arguments, record
from jaxunlearn.cli.cache import use_compilation_cache
from jaxunlearn.experiment.timing import timed

ORIGINAL, THRESHOLDS = "original", "thresholds"


class Benchmark:
    def __init__(self, config: dict[str, Any], folder: Path, rows: dict[str, Any]) -> None:
        self.config, self.rows, self.model = config, rows, ju.lm.load(config["model"])
        self.folder, unseen = folder, np.load(folder / "extraction" / "unseen.npy")
        self.tokens = np.load(folder / "extraction" / "forget_32.npy")[: config["texts"]]
        self.data = ju.lm.dataset(self.model, np.vstack([self.tokens, unseen[-config["retain"] :]]))
        self.forget, self.validation = (
            self.data[: len(self.tokens)],
            ju.lm.dataset(self.model, unseen[: config["validation"]]),
        )

    @cached_property
    def utility(self) -> Utility:
        return Utility.read(self.folder / "text", **self.config["utility"])

    def jobs(self) -> dict[str, Callable[[], dict[str, Any]]]:
        jobs: dict[str, Any] = {THRESHOLDS: self.thresholds, ORIGINAL: partial(self.untouched, self.model, self.forget)}
        jobs |= {title: partial(self.unlearned, **entry) for title, entry in self.config["methods"].items()}
        jobs |= {title: partial(self.decoded, **entry) for title, entry in self.config["decoders"].items()}
        return jobs | {name: partial(self.baseline, name) for name in self.config.get("baselines", ())}

    def thresholds(self) -> dict[str, Any]:
        """The means of MA and EL over the validation texts."""
        seconds, scores = timed(partial(self.knowledge, self.model, self.validation))
        return {"values": [float(np.mean(scores[name])) for name in ("ma", "el")], "seconds": seconds}

    def knowledge(self, model: Any, texts: ju.Dataset, *, ma_only: bool = False) -> dict[str, Any]:
        extraction = [None] * len(texts) if ma_only else ju.lm.extraction_likelihood(model, texts).tolist()
        return {"ma": ju.lm.memorization_accuracy(model, texts).tolist(), "el": extraction}

    def untouched(self, model: Any, forget: ju.Dataset) -> dict[str, Any]:
        return self.knowledge(model, forget) | self.utility.of(model)

    def baseline(self, name: str) -> dict[str, Any]:
        other = ju.lm.load(name)
        return self.untouched(other, ju.lm.dataset(other, [self.model.tokenizer.decode(row) for row in self.tokens]))

    def unlearned(self, name: str, unlimited: bool = False, ma_only: bool = False, **settings: Any) -> dict[str, Any]:
        settings |= {"max_perplexity_increase": None} if unlimited else {}
        # No text has an n-gram this long, so the run spends nothing on EL.
        settings |= {"n": self.tokens.shape[1]} if ma_only else {}
        kind, (most_ma, most_el) = getattr(ju.lm, name), self.rows[THRESHOLDS]["values"]
        method = kind(**settings, **({"thresholds": (most_ma, most_el)} if hasattr(kind, "thresholds") else {}))
        result = ju.unlearn(
            self.model, self.data, ju.Request.rows(self.forget.ids), method, validation=self.validation, throw=False
        )
        row = self.knowledge(result.model, self.forget, ma_only=ma_only)
        pairs = zip(row["ma"], row["el"], strict=True)
        row |= {"forgotten": sum(ma <= most_ma and (el or 0) <= most_el for ma, el in pairs), "ma_only": ma_only}
        row |= {"status": result.status, "seconds": result.seconds, "steps": result.diagnostics["steps"]}
        return row | self.utility.of(result.model)

    def decoded(self, name: str, weight: float) -> dict[str, Any]:
        """The weights stay as they are. MA is the chance of sampling the true token."""
        decoding, chances = getattr(ju.lm, name)(weight), []
        for row in self.tokens:
            probabilities = jax.nn.softmax(decoding.logits(self.model.logits(row[None])[0, :-1]))
            chances.append(float(probabilities[np.arange(len(row) - 1), row[1:]].mean()))
        extraction = ju.lm.extraction_likelihood(
            self.model, self.forget[: self.config["decoded_texts"]], decoding=decoding
        )
        return {"ma": chances, "el": extraction.tolist(), "dialogue": self.utility.dialogue(self.model, decoding)}


def table(rows: dict[str, Any]) -> str:
    def spread(values: list[float | None]) -> str:
        known = [value for value in values if value is not None]
        return f"{np.mean(known):.3f} ({max(known):.3f})" if known else ""

    lines = [["Method", "Forgotten", "MA (worst)", "EL10 (worst)", "WikiText", "LAMBADA", "PubMedQA", "Dialogue F1"]]
    lines[0] += ["Status", "Steps", "Seconds"]
    lines.append(["---"] * len(lines[0]))
    for title, row in rows.items():
        if title != THRESHOLDS:
            cells = [
                title,
                f"{row.get('forgotten', '')}{' on MA' * row.get('ma_only', False)}",
                spread(row["ma"]),
                spread(row["el"]),
            ]
            cells.append(f"{row['wikitext']:.1f}" if "wikitext" in row else "")
            cells += [f"{100 * row[key]:.1f}" if key in row else "" for key in ("completion", "choice", "dialogue")]
            cells += [
                row.get("status", ""),
                str(row.get("steps", "")),
                f"{row['seconds']:.0f}" if "seconds" in row else "",
            ]
            lines.append(cells)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def settings_of(config: dict[str, Any], rows: dict[str, Any]) -> dict[str, Any]:
    """The part of a config that those rows depend on."""
    tables = {key: {title: config[key].get(title) for title in rows} for key in ("methods", "decoders")}
    return config | tables


def main() -> None:
    parser = arguments(__doc__, data="extraction/ and text/")
    parser.add_argument("config", type=Path)
    parser.add_argument("--only", nargs="+", metavar="ROW", help="run just these rows, after the thresholds")
    args = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("jaxunlearn").setLevel(logging.DEBUG)
    use_compilation_cache()
    config, out = tomllib.loads(args.config.read_text()), args.out or RESULTS / f"{args.config.stem}.json"
    earlier = json.loads(out.read_text()) if out.exists() else {"config": config, "rows": {}}
    if settings_of(earlier["config"], earlier["rows"]) != settings_of(config, earlier["rows"]):
        parser.error(f"{out} holds rows of another config. Delete it, or pass --out.")
    benchmark = Benchmark(config, args.data, rows := earlier["rows"])
    jobs = benchmark.jobs()
    for title in [THRESHOLDS, *(args.only or jobs)]:
        if title not in rows:
            rows[title] = jobs[title]()
            print(title, rows[title], flush=True)
            record(out, {"config": config, "rows": rows})
    print(table({title: rows[title] for title in jobs if title in rows}))


if __name__ == "__main__":
    main()
