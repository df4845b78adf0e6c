"""A request on a LoRA adapter of SmolLM2-135M: its peak memory beside the weights' size, and its step beside PEFT's.

Run: python -m benchmarks.lm_lora --data FOLDER, which needs PyTorch, transformers and PEFT.
"""

import gzip
import json
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxunlearn as ju
from benchmarks import needs
from benchmarks.lm_step import ascent
from benchmarks.peers import mend_torchvision
from benchmarks.record import against, alone, arguments, peak_bytes, positive, record
from jaxunlearn.core.extras import require_extra
from jaxunlearn.experiment.timing import measure

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Neither the number of steps nor that of the epochs changes the peak.
METHODS = {
    "default": lambda: ju.lm.GradDiff(max_steps=2),
    "npo": lambda: ju.lm.Npo.published(epochs=2, batch_size=4),
}
_FORGET, _RETAIN, _VALIDATION = 4, 16, 4
_BATCH = (4, 96)


def request(path: Path, method: str, rank: int) -> dict[str, Any]:
    """From loading the base to saving the merged model, in a process that has done nothing else."""
    for package in ("huggingface_hub", "safetensors", "tokenizers"):
        require_extra(package, "lm")
    imports = peak_bytes()
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines][: _FORGET + _RETAIN + _VALIDATION]
    turns = [[{"role": "user", "content": r["question"]}, {"role": "assistant", "content": r["answer"]}] for r in rows]
    base, peaks = ju.lm.load(NAME), {}
    peaks["loaded"] = peak_bytes()
    model = ju.lm.with_lora(base, rank=rank, key=jax.random.key(0))
    data, validation = ju.lm.dataset(model, turns[:-_VALIDATION]), ju.lm.dataset(model, turns[-_VALIDATION:])
    options: dict[str, Any] = {"validation": validation} if method == "default" else {}
    result = ju.unlearn(model, data, ju.Request.rows(range(_FORGET)), METHODS[method](), throw=False, **options)
    peaks["unlearned"] = peak_bytes()
    with tempfile.TemporaryDirectory() as folder:
        ju.lm.save(result.model, folder)
    peaks["saved"] = peak_bytes()
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(base.params))
    figures = {"method": method, "rank": rank, "steps": result.diagnostics["steps"], "seconds": result.seconds}
    sizes = {"weight_bytes": weights, "import_bytes": imports, "peak_bytes": peaks}
    return figures | sizes | {"times_the_weights": (peaks["saved"] - imports) / weights}


def speed(rank: int, repeats: int) -> dict[str, Any]:
    """One step of Adam on the same tokens, with an adapter on each linear layer but the head."""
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
    tokens = np.random.default_rng(0).integers(model.config.vocabulary, size=_BATCH)

    def theirs(_: int) -> None:
        optimizer.zero_grad()
        (-peer(batch := torch.from_numpy(tokens), labels=batch, use_cache=False).loss).backward()
        optimizer.step()

    timings = measure({"peft": theirs, "update": ascent(model, ju.lm.dataset(model, tokens))}, repeats=repeats)
    target = against("an update of 4 x 96 tokens", timings["peft"].median / timings["update"].median, 1, 1.3)
    return {name: timing.as_json() for name, timing in timings.items()} | {"rank": rank, "targets": [target]}


def main() -> None:
    parser = arguments(__doc__, "lm_lora", data="tofu/", repeats=5)
    parser.add_argument("--rank", type=positive, default=8)
    args = parser.parse_args()
    path = args.data / "tofu" / "forget01.jsonl.gz"
    needs.require(parser, needs.file(path), *map(needs.package, ("torch", "transformers", "peft")), needs.cpu)
    requests = [alone(request, path, method, args.rank) for method in METHODS]
    print(json.dumps(requests, indent=1), flush=True)
    record(args.out, {"requests": requests, "step": speed(args.rank, args.repeats)}, "torch", "transformers", "peft")


if __name__ == "__main__":
    main()
