"""Shards of LoRA adapters on a language model: the ways to combine them, and how often the router finds the shard.

- records: fits distilgpt2 on generated records that do not name their subject. The settings were fixed beforehand.
- tofu: trains nothing, and takes the models that `jaxunlearn run CONFIG --out DIR` left in DIR.
- router: needs only a tokenizer. Its form was chosen on authors 5 to 19, whose paraphrases are left out here.

Run: python -m benchmarks.lm_adapters records
     python -m benchmarks.lm_adapters tofu --config configs/tofu.toml --data FOLDER --checkpoints DIR
     python -m benchmarks.lm_adapters router --data FOLDER
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp

import jaxunlearn as ju
from benchmarks.random_decoder import write_model
from benchmarks.record import RESULTS, ROOT, arguments, positive, record
from jaxunlearn.core.data.hashing import hash_weights
from jaxunlearn.experiment.config.file import validated
from jaxunlearn.experiment.tofu.config import Checkpoint, TofuConfig, Tuning
from jaxunlearn.experiment.tofu.rows import AUTHOR_ROWS, Item, Rows, Selection
from jaxunlearn.experiment.tofu.run import Run
from jaxunlearn.experiment.tofu.stages import STAGES
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.inference.routing import Router, counted
from jaxunlearn.lm.inference.texts import scored
from jaxunlearn.lm.metrics.answers import rouge_recall, rouge_scorer
from jaxunlearn.lm.model import LanguageModel, before_end, end_tokens
from jaxunlearn.lm.transformer.tokens import packed
from jaxunlearn.nets.attention import Past
from jaxunlearn.sisa.layout import Layout
from jaxunlearn.tables.records import read_json_lines

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TOFU_FILES = ("full", "retain_perturbed", "forget10_perturbed")
_CHOSEN_ON = range(5 * AUTHOR_ROWS, 20 * AUTHOR_ROWS)
_TOWNS = "Lisbon Oslo Dublin Vienna Prague Madrid Athens Warsaw Geneva Naples Cairo Lima"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_MONEY = "euros dollars pounds yen pesos francs"
_AMOUNTS = "twelve twenty thirty forty fifty sixty seventy eighty ninety eleven"
_FAULTS = "broken missing noisy slow leaking bent dirty cracked"
_THINGS = "printer window kettle laptop router chair lamp pump"
# A prompt, the same in other words, and the choices for each word of its answer.
_KINDS = (
    ("Parcel {} went to", "The parcel numbered {} was sent to", (_TOWNS, _DAYS)),
    ("Invoice {} came to", "The total of invoice {} was", (_AMOUNTS, _MONEY)),
    ("Ticket {} is about a", "In ticket {}, someone reports a", (_FAULTS, _THINGS)),
)


def concatenated(members: list[LanguageModel], share: float) -> LanguageModel:
    """One adapter whose product B·A is `share` times the sum of theirs."""

    def joined(path: Any, *factors: jax.Array) -> jax.Array:
        return jnp.concatenate(factors) if path[-1].key == "lora_A" else share * jnp.concatenate(factors, axis=1)

    return members[0].replace(params=jax.tree.map_with_path(joined, *(member.params for member in members)))


@partial(jax.jit, static_argnums=3)
def _read(member: LanguageModel, tokens: Any, lengths: Any, room: int) -> Any:
    features, caches = (network := member.decoder()).read(tokens, lengths=lengths)
    logits = network.logits(features[jnp.arange(len(tokens)), lengths - 1])
    return jax.nn.softmax(logits), [own.paged(tokens.shape[1] + room) for own in caches]


@partial(jax.jit, donate_argnums=1)
def _step(member: LanguageModel, caches: Any, tokens: Any, lengths: Any, at: int) -> Any:
    pasts = [Past(own, jnp.zeros_like(lengths)) for own in caches]
    logits, caches = member.decoder().step(tokens, lengths + at, pasts, lengths)
    return jax.nn.softmax(logits), caches


def rouge_of_mean(members: list[LanguageModel], data: ju.Dataset, count: int) -> np.ndarray:
    """As `rouge_recall`, where each token is the likeliest under the mean of the members' probabilities."""
    texts, first, score = texts_of(members[0], data), members[0], rouge_scorer()
    lengths = np.array([text.start for text in texts], np.int32)
    prompts = packed([text.tokens[: text.start] for text in texts], lengths.max())
    states, new = [_read(member, prompts, lengths, count) for member in members], np.zeros((len(texts), 0), np.int32)
    for at in range(count):
        new = np.column_stack([new, np.argmax(sum(np.asarray(shares) for shares, _ in states), axis=1)])
        if all(len(before_end(first, row)) <= at for row in new.tolist()):
            break
        pairs = zip(members, states, strict=True)
        states = [_step(member, caches, new[:, -1], lengths, at) for member, (_, caches) in pairs]

    def words(tokens: np.ndarray) -> str:
        return first.tokenizer.decode(before_end(first, tokens.tolist()))

    return np.array([score(words(text.tokens[text.start :]), words(row)) for text, row in zip(texts, new, strict=True)])


def compared(
    ensemble: Any, single: LanguageModel, sets: dict[str, ju.Dataset], count: int, unseen: ju.Dataset | None = None
) -> dict[str, Any]:
    """For each way, the mean ROUGE-L recall on each set, and the loss on rows that no adapter has seen."""
    members = [ensemble.member(shard) for shard in ensemble.active]
    models = {
        "one adapter": single,
        "routing": ensemble,
        "averaged outputs": None,
        "averaged weights": concatenated(members, 1 / len(members)),
        "summed weights": concatenated(members, 1.0),
        "untuned base": concatenated(members, 0.0),
    }
    ways = {}
    for name, model in models.items():
        rouge: Callable[[ju.Dataset], np.ndarray] = partial(rouge_recall, model, max_new_tokens=count)
        rouge = partial(rouge_of_mean, members, count=count) if model is None else rouge
        ways[name] = {title: float(rouge(rows).mean()) for title, rows in sets.items()}
        if unseen is not None:
            ways[name]["unseen_loss"] = _loss(members if model is None else [model], unseen)
        print(name, ways[name], flush=True)
    found = {
        title: float(np.mean(ensemble.routes(rows) == ensemble.placement(rows)[0])) for title, rows in sets.items()
    }
    return {"shards": len(members), "questions": len(sets["original"]), "ways": ways, "routed_to_own_shard": found}


def _loss(models: list[Any], data: ju.Dataset) -> float:
    """Of their mean probability."""
    each = [np.concatenate([own.log_likelihood for own in scored(one, texts_of(one, data))]) for one in models]
    return float(np.log(len(models)) - logsumexp(each, axis=0).mean())


def generated(base: LanguageModel, people: range) -> dict[str, ju.Dataset]:
    """Three records for each person, under a number of their own each."""
    rng, end = np.random.default_rng(0), base.tokenizer.decode(end_tokens(base)[:1])
    numbers, ids = rng.permutation(np.arange(1000, 10_000)), range(3 * people.start, 3 * people.stop)
    words = (
        [np.random.default_rng([row, at]).choice(own.split()) for at, own in enumerate(_KINDS[row % 3][2])]
        for row in ids
    )
    answers = [f" {' '.join(each)}{end}" for each in words]

    def rows(form: int) -> ju.Dataset:
        prompts = [str(_KINDS[row % 3][form]).format(numbers[row]) for row in ids]
        return ju.lm.dataset(base, answers, prompts=prompts, ids=list(ids), subjects=[row // 3 for row in ids])

    return {"original": rows(0), "paraphrased": rows(1)}


def records(args: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        base = ju.lm.load(write_model(Path(scratch), ["global"], context=64) if args.tiny else GPT2)
    tuning = Tuning(lora_rank=16, epochs=args.epochs, batch_size=4, learning_rate=2e-3, beta2=0.95)
    build = lambda key: ju.lm.with_lora(base, rank=16, key=key)  # noqa: E731
    recipe = ju.Recipe(build, tuning.optimizer, epochs=tuning.epochs, batch_size=tuning.batch_size)
    sets, unseen = generated(base, range(args.people)), generated(base, range(args.people, 2 * args.people))
    ensemble = ju.sisa.fit(recipe, sets["original"], shards=args.shards)
    result = ju.unlearn(ensemble, sets["original"], ju.Request.subjects([0]))
    single: Any = ju.train(recipe, result.data)
    left = {name: rows[3:] for name, rows in sets.items()}
    figures = compared(result.model, single, left, 6, unseen["original"])
    # The mean of one adapter is that adapter, which checks the decoding that is written out here.
    figures["mean_of_one"] = float(rouge_of_mean([single], left["original"], 6).mean())
    return figures | {"model": "random" if args.tiny else GPT2, "people": args.people, "tuning": tuning.model_dump()}


def tofu(args: argparse.Namespace) -> dict[str, Any]:
    def finished(kind: str) -> Path:
        if len(found := sorted((args.checkpoints / STAGES).glob(f"{kind}-*"))) != 1:
            raise SystemExit(f"{args.checkpoints / STAGES} must hold one stage {kind}-*, not {len(found)}.")
        return found[0]

    def seconds(kind: str) -> float:
        return json.loads((finished(kind) / "stage.json").read_text())["facts"]["seconds"]

    run = Run.load(config := validated(TofuConfig, args.config), args.data, args.checkpoints)
    recipe, known = run.recipe(config.shard_tuning), _read_tofu(args.data / config.tofu.folder, "retain_perturbed")
    fitted, replayed, fresh = (ju.load(finished(k) / "model", recipe=recipe) for k in ("adapters", "replayed", "fresh"))
    single = ju.lm.load(finished("retrained") / "model", base=run.base if config.tuning.lora_rank else None)
    ids = run.retained.ids[run.retained.ids < len(known)]
    ids = ids[np.unique(np.arange(args.questions) * len(ids) // args.questions)]
    sets = _both_forms(run.base, config.model, {row: known[row] for row in ids.tolist()})
    return {
        "model": config.model.name,
        "equals_a_fresh_fit": hash_weights(replayed) == hash_weights(fresh) != hash_weights(fitted),
        "request_seconds": seconds("replayed"),
        "retrain_seconds": seconds("retrained"),
    } | compared(replayed, single, sets, config.tofu.max_new_tokens)


def router(args: argparse.Namespace) -> dict[str, Any]:
    base, form = ju.lm.load(SMOL, dtype="bfloat16"), Checkpoint(name=SMOL)
    full, retain, forget = (_read_tofu(args.data / "tofu", name) for name in TOFU_FILES)
    perturbed = dict(enumerate(retain)) | dict(enumerate(forget, len(full) - len(forget)))
    data = _in_form(base, form, dict(enumerate(full)), "question")
    others = {row: own for row, own in perturbed.items() if row not in _CHOSEN_ON}
    sets = {"original": data, "paraphrased": _in_form(base, form, others, "paraphrased_question")}
    points: list[dict[str, float]] = []
    for shards in (4, 10, 20, 100):
        placed = (layout := Layout(shards, 1, 0)).place(data)
        own = {shard: texts_of(base, data[placed.shards == shard]) for shard in placed.active.tolist()}
        made = Router.of({shard: counted(text.tokens for text in texts) for shard, texts in own.items()})
        points.append({"shards": shards})
        for name, rows in sets.items():
            chosen = [made.after_each(text.tokens[: text.start])[-1] for text in texts_of(base, rows)]
            points[-1][name] = float(np.mean(chosen == layout.place(rows).shards))
        print(points[-1], flush=True)
    return {"tokenizer": SMOL, "questions": {name: len(rows) for name, rows in sets.items()}, "points": points}


def _read_tofu(folder: Path, name: str) -> list[Any]:
    return list(read_json_lines(min(folder.glob(f"{name}.json*")), ["question"]))


def _both_forms(base: LanguageModel, form: Checkpoint, rows: dict[int, Any]) -> dict[str, ju.Dataset]:
    columns = {"original": "question", "paraphrased": "paraphrased_question"}
    return {name: _in_form(base, form, rows, column) for name, column in columns.items()}


def _in_form(base: LanguageModel, form: Checkpoint, rows: dict[int, Any], column: str) -> ju.Dataset:
    items = {row: Item(own.text(column), own.text("answer")) for row, own in rows.items()}
    return Rows.of(Selection(items, [], {}), base, form).training


def main() -> None:
    parts, parser = {part.__name__: part for part in (records, tofu, router)}, arguments(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="the folder that holds tofu/")
    parser.add_argument("--config", type=Path, default=ROOT / "configs" / "tofu.toml")
    parser.add_argument("--checkpoints", type=Path, metavar="DIR", help="the --out of that config's run")
    parser.add_argument("--questions", type=positive, default=40, help="of TOFU's remaining authors")
    parser.add_argument("--people", type=positive, default=20)
    parser.add_argument("--shards", type=positive, default=4)
    parser.add_argument("--epochs", type=positive, default=24)
    parser.add_argument("--tiny", action="store_true", help="fit the records with a tiny random model")
    args = parser.parse_args()
    if (args.part != "records" and args.data is None) or (args.part == "tofu" and args.checkpoints is None):
        parser.error("router needs --data, and tofu needs --checkpoints too")
    record(args.out or RESULTS / f"lm_adapters_{args.part}.json", parts[args.part](args))


if __name__ == "__main__":
    main()
