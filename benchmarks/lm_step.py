"""One unlearning step on GPT-Neo-125M: its result beside the paper's saved run, its memory, and its time.

Run: python -m benchmarks.lm_step --data FOLDER, which needs PyTorch, transformers and a C++ compiler.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxunlearn as ju
from benchmarks import flops, needs
from benchmarks.peers import mend_torchvision
from benchmarks.record import against, arguments, peak_bytes, record
from jaxunlearn.experiment.timing import measure
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.inference.texts import scored
from jaxunlearn.lm.unlearning.micro_batches import Weighted
from jaxunlearn.lm.unlearning.trainer import Trainer

NAME = "EleutherAI/gpt-neo-125m"


def reproduction(model: Any, tokens: np.ndarray) -> dict[str, Any]:
    """The paper's saved run has a loss of 1.051 before, and a loss of 1.120 and an MA of 0.772 after.

    That run keeps its weights in float16, where a step of 5e-5 is lost on any weight above 1/8. So the step is also
    scored with that rounding.
    """
    data = ju.lm.dataset(model, tokens)
    method = ju.lm.GradientAscent(steps=1, stop="never", max_perplexity_increase=None)
    stepped, peak = ju.unlearn(model, data, ju.Request.rows(data.ids), method, throw=False).model, peak_bytes()

    def rounded(before: Any, after: Any) -> np.ndarray:
        return (np.asarray(before, np.float16) + np.asarray(after - before)).astype(np.float16).astype(np.float32)

    def figures(each: Any) -> dict[str, float]:
        scores = scored(each, texts_of(each, data))
        loss, memorization = np.mean([(-own.log_likelihood.mean(), own.correct.mean()) for own in scores], axis=0)
        return {"loss": float(loss), "ma": float(memorization)}

    narrow = stepped.replace(params=jax.device_put(jax.tree.map(rounded, model.params, stepped.params)))
    models = {"before": model, "after": stepped, "after_in_float16": narrow}
    return {name: figures(each) for name, each in models.items()} | {"peak_bytes": peak}


def ascent(model: Any, data: ju.Dataset) -> Callable[[int], None]:
    """A function that takes one Adam update on all these texts, and waits for it."""
    trainer = Trainer(ju.lm.GradientAscent(), model, texts := texts_of(model, data), [], ju.Context())
    weight = 1 / sum(text.targets for text in texts)

    def update(_: int) -> None:
        trainer.step([Weighted(text, np.full(text.targets, weight)) for text in texts])
        jax.block_until_ready(trainer.model)

    return update


def speed(model: Any, tokens: np.ndarray, repeats: int) -> dict[str, Any]:
    mend_torchvision()
    import torch
    from transformers import AutoModelForCausalLM

    from benchmarks.kernels import SIZES, product_rate  # it imports `ascent`

    peer: Any = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    optimizer = torch.optim.Adam(peer.parameters(), 5e-5, betas=(0.9, 0.98), fused=True)
    data, batch = ju.lm.dataset(model, tokens), torch.from_numpy(tokens.astype(np.int64))

    def loss() -> Any:
        return -peer(batch, labels=batch, use_cache=False).loss

    def theirs(forward: Callable[[], Any], _: int) -> None:
        optimizer.zero_grad()
        forward().backward()
        optimizer.step()

    peers = {"torch": partial(theirs, loss), "torch_compiled": partial(theirs, torch.compile(loss))}
    ours = {"update": ascent(model, data), "scoring": lambda _: ju.lm.memorization_accuracy(model, data)}
    timings = measure({**peers, **ours}, repeats=repeats)
    print(seconds := {name: timing.median for name, timing in timings.items()})
    target = against("an update of 4 x 200 tokens", min(seconds[name] for name in peers) / seconds["update"], 1, 1.3)
    # The last token of a text is only a target.
    forward = flops.decoder_forward(model.config, len(tokens), tokens.shape[1] - 1)
    rate = product_rate("float32", SIZES["two-core"].product_sides, 9)["flops_per_second"]
    shares = {"update": 3 * forward / rate / seconds["update"], "scoring": forward / rate / seconds["scoring"]}
    figures = {"targets": [target], "flops_per_second": rate, "shares": shares}
    return {name: timing.as_json() for name, timing in timings.items()} | figures


def main() -> None:
    parser = arguments(__doc__, "lm_step", data="extraction/", repeats=5)
    args = parser.parse_args()
    path = args.data / "extraction" / "forget_32.npy"
    needs.require(parser, needs.file(path), needs.package("torch"), needs.package("transformers"), needs.cpu)
    model, tokens = ju.lm.load(NAME), np.load(path)
    # First, so that the peak memory is ours alone.
    print(figures := reproduction(model, tokens), flush=True)
    record(args.out, figures | speed(model, tokens[:4], args.repeats), "torch", "transformers")


if __name__ == "__main__":
    main()
