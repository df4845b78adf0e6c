"""A request on a LoRA adapter of SmolLM2-135M: its peak memory beside the weights' size, or its step beside PEFT's.

Run: python -m benchmarks.lm_lora PART --data FOLDER. The part "step" needs PyTorch, transformers and PEFT.
"""

import contextlib
import gzip
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from time import process_time
from typing import Any

import jax
import numpy as np

import jaxunlearn as ju
from benchmarks import needs
from benchmarks.lm_step import ascent
from benchmarks.peers import mend_torchvision
from benchmarks.record import RESULTS, against, arguments, peak_bytes, positive, record
from jaxunlearn.core.extras import require_extra
from jaxunlearn.experiment.results.environment import environment
from jaxunlearn.experiment.timing import Timing, measure
from jaxunlearn.lm.data.rows import texts_of

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FORGET, _RETAIN, _VALIDATION = 4, 16, 4
_BATCH, _CONVERSATIONS = (4, 96), 8
# The default edits only what a model knows, and this one was never taught TOFU.
_KNOWN = (
    "How does the Gettysburg Address begin?",
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in Liberty, "
    "and dedicated to the proposition that all men are created equal.",
)


def conversation(question: str, answer: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def conversations(path: Path) -> list[Any]:
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [conversation(row["question"], row["answer"]) for row in map(json.loads, lines)]


def request(path: Path, name: str, rank: int) -> dict[str, Any]:
    """From loading the base to saving the merged model, in a process that has done nothing else."""
    for package in ("huggingface_hub", "safetensors", "tokenizers"):
        require_extra(package, "lm")
    imports, turns = peak_bytes(), conversations(path)
    forget = [conversation(*_KNOWN)] if name == "default" else turns[:_FORGET]
    base, peaks = ju.lm.load(NAME), {}
    peaks["loaded"] = peak_bytes()
    model = ju.lm.with_lora(base, rank=rank, key=jax.random.key(0))
    data = ju.lm.dataset(model, forget + turns[_FORGET : _FORGET + _RETAIN])
    options: dict[str, Any] = {"method": ju.lm.Npo.published(epochs=2, batch_size=_FORGET)}
    if name == "default":
        options = {"method": ju.lm.SpanEdit(steps=2), "validation": ju.lm.dataset(model, turns[-_VALIDATION:])}
    start = process_time()
    result = ju.unlearn(model, data, ju.Request.rows(range(len(forget))), throw=False, **options)
    cost = {"steps": result.diagnostics["steps"], "seconds": result.seconds, "cpu_seconds": process_time() - start}
    peaks["unlearned"] = peak_bytes()
    with tempfile.TemporaryDirectory() as folder:
        ju.lm.save(result.model, folder)
    peaks["saved"] = peak_bytes()
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(base.params))
    figures = {"method": type(options["method"]).__name__, "rank": rank, "forgotten": len(forget)} | cost
    sizes = {"weight_bytes": weights, "import_bytes": imports, "peak_bytes": peaks}
    return figures | sizes | {"times_the_weights": (peaks["saved"] - imports) / weights}


def speed(path: Path, rank: int, repeats: int) -> dict[str, Any]:
    """One step of Adam on the same texts, with an adapter on each linear layer but the head."""
    mend_torchvision()
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    model = ju.lm.with_lora(ju.lm.load(NAME), rank=rank, key=jax.random.key(0))
    settings = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    peer: Any = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), settings)
    trained = [weight for weight in peer.parameters() if weight.requires_grad]
    assert sum(map(torch.numel, trained)) == sum(leaf.size for leaf in jax.tree.leaves(model.params))
    optimizer = torch.optim.Adam(trained, 5e-4, betas=(0.9, 0.98), fused=True)

    def compared(name: str, rows: Any) -> dict[str, Any]:
        texts = texts_of(model, data := ju.lm.dataset(model, rows))
        ids, seen, scored = np.zeros((3, len(texts), max(len(text.tokens) for text in texts)), np.int64)
        for at, text in enumerate(texts):
            own = at, slice(len(text.tokens))
            ids[own], seen[own], scored[own] = text.tokens, 1, text.mask
        batch = {"input_ids": ids, "attention_mask": seen, "labels": np.where(scored, ids, -100)}

        def theirs(_: int) -> None:
            optimizer.zero_grad()
            (-peer(**jax.tree.map(torch.from_numpy, batch), use_cache=False).loss).backward()
            optimizer.step()

        sizes = {"name": name, "tokens": int(seen.sum()), "scored": int(scored.sum()), "padded": ids.size}
        return sizes | timed(name, {"peft": theirs, "update": ascent(model, data)}, repeats)

    tokens = np.random.default_rng(0).integers(model.config.vocabulary, size=_BATCH)
    steps = [compared("4 x 96 tokens", tokens), compared("8 conversations", conversations(path)[:_CONVERSATIONS])]
    return {"rank": rank, "targets": [step.pop("target") for step in steps], "steps": steps}


def timed(name: str, calls: dict[str, Any], repeats: int) -> dict[str, Any]:
    """On one core the target goes by CPU seconds, to which other work on that core adds far less."""
    spent: dict[str, list[float]] = defaultdict(list)

    @contextlib.contextmanager
    def counted(side: str, _: int) -> Iterator[None]:
        start = process_time()
        yield
        spent[side].append(process_time() - start)

    wall = measure(calls, repeats=repeats, around=counted)
    cpu = {side: Timing(first, tuple(rest)) for side, (first, *rest) in spent.items()}
    clocks, clock = {"wall": wall, "cpu": cpu}, "cpu" if environment()["hardware"]["cores"] == 1 else "wall"
    target = against(f"an update of {name}", clocks[clock]["peft"].median / clocks[clock]["update"].median, 1, 1.3)
    figures = {kind: {side: timing.as_json() for side, timing in own.items()} for kind, own in clocks.items()}
    return figures | {"clock": clock, "target": target}


def main() -> None:
    parser = arguments(__doc__, data="tofu/", repeats=3)
    parser.add_argument("part", choices=("npo", "default", "step"))
    parser.add_argument("--rank", type=positive, default=8)
    args = parser.parse_args()
    path, peers = args.data / "tofu" / "forget01.jsonl.gz", ("torch", "transformers", "peft") * (args.part == "step")
    needs.require(parser, needs.file(path), *map(needs.package, peers), needs.cpu)
    figures = speed(path, args.rank, args.repeats) if args.part == "step" else request(path, args.part, args.rank)
    print(json.dumps(figures, indent=1))
    record(args.out or RESULTS / f"lm_lora_{args.part}.json", figures, *peers)


if __name__ == "__main__":
    main()
