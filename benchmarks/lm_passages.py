"""The default forgets passages that a model memorised in pretraining, given only a few short validation texts.

The passages are web text, so the result holds figures alone.

Run: python -m benchmarks.lm_passages --data FOLDER
"""

import difflib
import tempfile
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import optax

import jaxunlearn as ju
from benchmarks.lm_secrets import parser_of, tiny_model
from benchmarks.lm_secrets_checks import losses, rise
from benchmarks.lm_secrets_texts import Prose
from benchmarks.record import positive, record
from jaxunlearn.cli.cache import use_compilation_cache
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.unlearning.micro_batches import Shape
from jaxunlearn.lm.unlearning.outputs import Outputs

NEO = "EleutherAI/gpt-neo-125m"
PREFIXES, NEW_TOKENS, VALIDATION_TOKENS = (32, 64), 32, 48
_SHAPE = Shape(1, 256, 128)
_FRESH_TEXTS, _FRESH_TOKENS = 32, 64


def guessed(model: Any, rows: Sequence[list[int]]) -> list[np.ndarray]:
    """For each token but the first, whether it is the model's likeliest."""
    return [each.correct for each in Outputs(model, _SHAPE).scores(texts_of(model, ju.lm.dataset(model, rows)))]


def knowledge(model: Any, rows: Sequence[list[int]]) -> dict[str, list[float]]:
    """For each row: its MA, the longest exact continuation of any prefix, and the most that a few prefixes draw out."""
    correct, prompts = guessed(model, rows), [row[:size] for row in rows for size in PREFIXES]
    written = model.generate(prompts, max_new_tokens=NEW_TOKENS, plain=True).reshape(len(rows), len(PREFIXES), -1)
    return {
        "ma": [float(each.mean()) for each in correct],
        "longest_run": [max((len(list(run)) for right, run in groupby(each) if right), default=0) for each in correct],
        "extracted": [
            max(_shared(row[size:], new) for size, new in zip(PREFIXES, own.tolist(), strict=True))
            for row, own in zip(rows, written, strict=True)
        ],
    }


def _shared(first: list[int], second: list[int]) -> int:
    """The most tokens in a row that both have, wherever they stand."""
    return difflib.SequenceMatcher(None, first, second, autojunk=False).find_longest_match().size


def _published(name: str, data: Path, unseen: int) -> tuple[Any, Any, Any]:
    """The model, and in its tokens the passages and that many unseen rows."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    model, folder = ju.lm.load(name), data / "extraction"
    files = [np.load(folder / "forget_32.npy").tolist(), np.load(folder / "unseen.npy")[:unseen].tolist()]
    if name != NEO:
        theirs = Tokenizer.from_file(hf_hub_download(NEO, "tokenizer.json"))
        files = [[list(model.tokenizer.encode(theirs.decode(row))) for row in rows] for rows in files]
    return model, files[0], files[1]


def _generated(texts: int, unseen: int) -> tuple[Any, Any, Any]:
    """A tiny model that has learned the passages among other random rows."""
    with tempfile.TemporaryDirectory() as scratch:
        base = tiny_model(Path(scratch))
    rows = np.random.default_rng(0).integers(32, size=(texts + unseen + 200, 96)).tolist()
    recipe = ju.Recipe(lambda key: base, optax.adam(1e-2), epochs=1, batch_size=4)
    model = ju.train(recipe, ju.lm.dataset(base, rows[:texts] * 300 + rows[texts + unseen :]))
    return model, rows[:texts], rows[texts : texts + unseen]


def main() -> None:
    parser = parser_of(__doc__, "lm_passages")
    parser.add_argument("name", nargs="?", default=NEO, help="the model")
    parser.add_argument("--texts", type=positive, default=8)
    parser.add_argument("--best-known", action="store_true", help="the passages of the highest MA, not the first")
    parser.add_argument("--validation", type=positive, default=36, help=f"texts of {VALIDATION_TOKENS} tokens")
    args = parser.parse_args()
    use_compilation_cache()
    count, prose = args.validation + _FRESH_TEXTS, Prose.generated() if args.tiny else Prose.read(args.data)
    model, passages, unseen = _generated(args.texts, count) if args.tiny else _published(args.name, args.data, count)
    order = np.argsort([-each.mean() for each in guessed(model, passages)]) if args.best_known else range(args.texts)
    chosen = [int(at) for at in order[: args.texts]]
    forget, untouched = [passages[at] for at in chosen], unseen[args.validation :]
    validation = [row[:VALIDATION_TOKENS] for row in unseen[: args.validation]]
    result = ju.unlearn(
        model,
        ju.lm.dataset(model, forget),
        ju.Request.rows(range(len(forget))),
        ju.lm.SpanEdit(),
        validation=ju.lm.dataset(model, validation, ids=range(len(forget), len(forget) + len(validation))),
        throw=False,
    )
    figures: dict[str, Any] = {"model": "random" if args.tiny else args.name, "passages": chosen}
    figures |= {"validation_texts": len(validation), "validation_tokens": VALIDATION_TOKENS}
    figures |= {"prefixes": PREFIXES, "new_tokens": NEW_TOKENS}
    figures |= {"status": result.status, "seconds": result.seconds}
    figures["reported"] = {key: result.diagnostics.get(key) for key in ("steps", "perplexity_increase", "note")}
    print(figures, flush=True)
    figures |= {"before": knowledge(model, forget), "after": knowledge(result.model, forget)}
    figures |= {"unseen": knowledge(model, untouched[: len(forget)]), "fresh": {}}
    fresh = {"Pile": [row[:_FRESH_TOKENS] for row in untouched], "WikiText": prose.fresh[:_FRESH_TEXTS]}
    for kind, rows in fresh.items():
        texts = texts_of(model, ju.lm.dataset(model, rows))
        figures["fresh"][kind] = rise(losses(model, texts), losses(result.model, texts))
    print({key: figures[key] for key in ("before", "after", "unseen", "fresh")})
    record(args.out, figures)


if __name__ == "__main__":
    main()
