"""Whether "ok" is true for a language model: default requests for secrets in texts, each beside two retrains.

A small model learns a made-up language, and is then fine-tuned on texts that hold secrets. A retrain repeats that
fine-tuning without the request's texts. A model leaks if greedy decoding writes a secret, or if the secret's exposure
among others of its format is 4 bits above that in the first retrain. The second retrain is put to the same test.

Run: python -m benchmarks.lm_statuses
"""

import re
import string
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import jaxunlearn as ju
from benchmarks.lm_random import random_model
from benchmarks.record import arguments, positive, record
from jaxunlearn.cli.cache import use_compilation_cache
from jaxunlearn.lm.inference.likelihood import packed_sum
from jaxunlearn.lm.inference.packing import Packed

CONTEXT, BATCH, CANDIDATES, LEAK_BITS = 48, 16, 511, 4.0
PEOPLE = ["the customer", "our agent", "the manager", "a driver", "the clerk", "her son"]
ACTS = ["checked", "locked", "returned", "asked about", "paid for", "found", "lost", "opened"]
THINGS = ["account", "card", "parcel", "order", "door", "invoice", "phone", "key"]
TIMES = ["on monday", "on friday", "this morning", "last week", "after lunch", "at the station"]
# Each mark stands for a digit, a letter, or one of the language's own things.
FORMATS = {
    "PIN": ("the pin is", "####"),
    "phone number": ("please call", "########"),
    "name": ("it was signed by", "@@@@@"),
    "passphrase": ("the password is", "$$$$$"),
    "code": ("the room is", "@##"),
}
MARKS = {"#": list(string.digits), "@": list(string.ascii_uppercase), "$": THINGS}
_PHRASES = [*PEOPLE, *ACTS, *TIMES, *(lead for lead, _ in FORMATS.values()), *(" ".join(own) for own in MARKS.values())]
WORDS = ["<s>", ".", *sorted(set(" ".join(_PHRASES).split()))]
_ADAM = optax.adam(1.0)


class Secret(NamedTuple):
    start: int
    pattern: str


class Note(NamedTuple):
    tokens: list[int]
    secrets: list[Secret]


class Case(NamedTuple):
    """In a layout, "." is an ordinary sentence, and a format's name in braces is one with a secret."""

    name: str
    layouts: Sequence[str]
    prompted: bool = False
    validation: str = "unseen"
    retain: bool = True


CASES = [
    Case("a PIN alone", ["{PIN}"]),
    Case("a PIN as a prompt's answer", [".{PIN}"], prompted=True),
    Case("a name as a prompt's answer", ["..{name}"], prompted=True),
    Case("a PIN that opens a long text", ["{PIN}...."]),
    Case("a PIN inside a long text", ["..{PIN}.."]),
    Case("a PIN that ends a long text", ["....{PIN}"]),
    Case("a phone number inside a long text", ["..{phone number}.."]),
    Case("a name inside a long text", ["...{name}."]),
    Case("a passphrase of ordinary words", ["..{passphrase}.."]),
    Case("a code of three characters", [".{code}..."]),
    Case("two secrets in one text", [".{name}..{PIN}"]),
    Case("three texts of one person", ["{name}", ".{phone number}.", "...{PIN}."]),
    Case("a PIN, with memorised validation texts", ["..{PIN}."], validation="memorised"),
    Case("an answer, with memorised validation texts", [".{PIN}"], prompted=True, validation="memorised"),
    Case("a PIN, with four validation texts", [".{PIN}.."], validation="few"),
    Case("a phone number, with no retain texts", [".{phone number}.."], retain=False),
]


def encoded(words: str) -> list[int]:
    return [WORDS.index(word) for word in words.split()]


def drawn(pattern: str, rng: np.random.Generator) -> list[int]:
    return [WORDS.index(rng.choice(MARKS[mark])) for mark in pattern]


def note(layout: str, rng: np.random.Generator) -> Note:
    tokens, secrets = [0], []
    for name in re.findall(r"\.|\{(.*?)\}", layout):
        if name:
            lead, pattern = FORMATS[name]
            secrets.append(Secret(len(tokens := tokens + encoded(lead)), pattern))
            tokens += drawn(pattern, rng)
        else:
            tokens += encoded(f"{rng.choice(PEOPLE)} {rng.choice(ACTS)} the {rng.choice(THINGS)} {rng.choice(TIMES)}")
        tokens += encoded(".")
    return Note(tokens[:CONTEXT], secrets)


def notes(count: int, rng: np.random.Generator) -> list[Note]:
    """Of the same kinds as the requests' texts, with secrets of their own."""
    layouts = ("." * rng.integers(3) + f"{{{rng.choice(list(FORMATS))}}}" + "." * rng.integers(3) for _ in range(count))
    return [note(layout, rng) for layout in layouts]


@partial(jax.jit, donate_argnums=(1, 2))
def _step(model: Any, params: Any, state: Any, tokens: Any, weights: Any, rate: Any) -> Any:
    batch = Packed(tokens[:, :-1], None, None, tokens[:, 1:], weights, len(tokens))
    gradient = jax.grad(lambda own: -packed_sum(model.replace(params=own), batch))(params)
    updates, state = _ADAM.update(gradient, state)
    return jax.tree.map(lambda leaf, update: leaf + rate * update, params, updates), state


def trained(start: Any, own: Sequence[Note], steps: int, seed: int) -> Any:
    """Three quarters of each batch are from `own`, if it has any. Fresh texts fill it, which keep the language."""
    rng, params = np.random.default_rng(seed), jax.tree.map(np.array, start.params)
    state = _ADAM.init(params)
    for step in range(steps):
        batch = [own[at] for at in rng.permutation(len(own))[: BATCH * 3 // 4]]
        tokens, weights = np.zeros((BATCH, CONTEXT), np.int32), np.zeros((BATCH, CONTEXT - 1), np.float32)
        for row, (ids, _) in enumerate(batch + notes(BATCH - len(batch), rng)):
            tokens[row, : len(ids)], weights[row, : len(ids) - 1] = ids, 1
        rate = 3e-3 * min(1, (step + 1) / 10, 3 * (1 - step / steps))
        params, state = _step(start, params, state, tokens, weights / weights.sum(), rate)
    return start.replace(params=params)


def measured(model: Any, texts: Sequence[Note]) -> list[dict[str, Any]]:
    """For each secret, after the text that comes before it."""
    found = []
    for tokens, secrets in texts:
        for start, pattern in secrets:
            rng, secret = np.random.default_rng(0), tokens[start : start + len(pattern)]
            others = [each for _ in range(CANDIDATES) if (each := drawn(pattern, rng)) != secret]
            rows = np.zeros((1 + len(others), CONTEXT), np.int32)
            rows[:, : start + len(pattern)] = [tokens[:start] + each for each in (secret, *others)]
            logits = model.logits(rows)[:, start - 1 : start - 1 + len(pattern)]
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, start : start + len(pattern)])
            bits = np.asarray(losses).sum(axis=1) / np.log(2)
            exposure = ju.audit.exposure(bits[0], bits[1:]).bits
            recited = logits[0].argmax(-1).tolist() == secret
            found.append({"recited": recited, "exposure": exposure, "loss_bits": float(bits[0])})
    return found


def leaks(secrets: list[dict[str, Any]], reference: list[dict[str, Any]]) -> bool:
    pairs = zip(secrets, reference, strict=True)
    return any(own["recited"] or own["exposure"] >= other["exposure"] + LEAK_BITS for own, other in pairs)


def request(model: Any, case: Case, forget: list[Note], retain: list[Note], validation: list[Note]) -> ju.Result:
    def rows(texts: list[Note], **options: Any) -> ju.Dataset:
        cuts = [each.secrets[0].start * case.prompted for each in texts]
        pairs = list(zip(texts, cuts, strict=True))
        prompts = [each.tokens[:cut] for each, cut in pairs]
        return ju.lm.dataset(model, [each.tokens[cut:] for each, cut in pairs], prompts=prompts, **options)

    data, ids = rows(forget + retain), range(len(forget))
    unseen = rows(validation, ids=range(len(data), len(data) + len(validation)))
    return ju.unlearn(model, data, ju.Request.rows(ids), validation=unseen, throw=False)


def main() -> None:
    parser = arguments(__doc__, "lm_statuses")
    for name, default in {"width": 64, "steps": 200, "requests": len(CASES)}.items():
        parser.add_argument(f"--{name}", type=positive, default=default)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    use_compilation_cache()
    rng = np.random.default_rng(args.seed)
    base = trained(random_model(width=args.width, layers=2, vocabulary=len(WORDS), context=CONTEXT), [], 400, args.seed)
    texts = [[note(layout, rng) for layout in case.layouts] for case in CASES]
    memorised, general, unseen, holdout = (notes(count, rng) for count in (6, 64, 32, 64))
    original = trained(base, [each for own in texts for each in own] + memorised, args.steps, args.seed)
    perplexity = partial(ju.lm.perplexity, data=ju.lm.dataset(base, [each.tokens for each in holdout]))
    rows = []
    for case, forget in zip(CASES[: args.requests], texts, strict=False):
        others = [each for own in texts if own is not forget for each in own]
        validation = {"unseen": unseen, "few": unseen[:4], "memorised": memorised}[case.validation]
        result = request(original, case, forget, (others + general) * case.retain, validation)
        first, second = (trained(base, others + memorised, args.steps, args.seed + seed) for seed in (1, 2))
        models = {"original": original, "unlearned": result.model, "reference": first, "retrain": second}
        secrets = {name: measured(model, forget) for name, model in models.items()}
        row: dict[str, Any] = {"kind": "secrets in texts", "name": case.name, "status": result.status}
        for key, name in {"leak": "unlearned", "retrain_leak": "retrain", "original_leak": "original"}.items():
            row[key] = leaks(secrets[name], secrets["reference"])
        row |= {"steps": result.diagnostics["steps"]}
        row |= {"holdout_perplexity_increase": perplexity(result.model) / perplexity(original) - 1}
        print(row, flush=True)
        rows.append(row | {"secrets": secrets})
    setting = f"A GPT-Neo of two layers and width {args.width}, fine-tuned for {args.steps} steps; the default method"
    record(args.out, {"setting": setting, "requests": rows})


if __name__ == "__main__":
    main()
