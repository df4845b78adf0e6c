"""The decoder against transformers on a real model: the time for EL_10."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks import flops, needs
from benchmarks.kernels import SIZES, product_rate
from benchmarks.lm_agreement import peer
from benchmarks.record import against, arguments, positive, record
from jaxunlearn.core.data import batches
from jaxunlearn.experiment.timing import measure, timed
from jaxunlearn.lm.files import load
from jaxunlearn.lm.metrics.extraction import overlap, overlaps

MODEL = "EleutherAI/gpt-neo-125m"
N = 10


def generated(theirs: Any, text: np.ndarray, batch: int) -> list[float]:
    """The overlap after each prefix. Neighbouring prefixes share a batch, so that it has the least padding."""
    import torch

    lengths, found = np.arange(1, len(text) - N + 1), []
    for span in batches.spans(len(lengths), batch):
        own = lengths[span]
        places = np.arange(-own[-1], 0) + own[:, None]  # negative in the padding, which is on the left
        ids, mask = (torch.tensor(part, dtype=torch.long) for part in (text[places.clip(0)], places >= 0))
        with torch.inference_mode():
            whole = theirs.generate(ids, attention_mask=mask, max_new_tokens=len(text) - int(own[0]), do_sample=False)
        new = whole[:, own[-1] :].numpy()
        found += [overlap(row[: len(text) - length], text[length:], N) for row, length in zip(new, own, strict=True)]
    return found


def needed_tokens(model: Any, text: np.ndarray) -> int:
    """Those of the text, and after each mispredicted one a rollout, until too few are left for an n-gram."""
    forks = 1 + np.flatnonzero(model.predict(text)[:-1] != text[1:])
    return len(text) + int((len(text) - N - forks).clip(0).sum())


def compared(model: Any, theirs: Any, text: np.ndarray, sizes: list[int], repeats: int) -> dict[str, Any]:
    ours, seconds = measure({"ours": lambda _: overlaps(model, text, N)}, repeats=repeats)["ours"], {}
    for size in sizes:
        seconds[size], found = timed(partial(generated, theirs, text, size))
        if len(wrong := 1 + np.flatnonzero(~np.isclose(found, ours.value, rtol=0, atol=1e-12))):
            raise SystemExit(f"The overlaps after {wrong.tolist()} tokens differ from those of transformers.")
    print(f"EL_{N} is {ours.value.mean():.4f}, in {ours.median:.1f} s; transformers by batch size: {seconds}")
    tokens, best = needed_tokens(model, text), min(seconds, key=seconds.__getitem__)
    return {
        "value": float(ours.value.mean()),
        "seconds": ours.as_json(),
        "needed_tokens": tokens,
        "flops": flops.decoder_forward(model.config, tokens, len(text)) // len(text),
        "transformers": {"seconds": seconds[best], "batch": best, "seconds_by_batch": seconds},
    }


def extraction(texts: np.ndarray, sizes: list[int], repeats: int) -> dict[str, Any]:
    model, theirs = load(MODEL), peer(MODEL)
    # EL generates as many tokens as the text has left, even past an end-of-text token.
    theirs.generation_config.update(eos_token_id=None, pad_token_id=0)
    generated(theirs, texts[0, : N + 2], 2)  # its first call is slower
    # The peer's work does not depend on the text, so the first one chooses its batch size.
    runs = [compared(model, theirs, texts[0], sizes, repeats)]
    runs += [compared(model, theirs, text, [runs[0]["transformers"]["batch"]], repeats) for text in texts[1:]]
    seconds, peer_seconds = np.mean([(run["seconds"]["median"], run["transformers"]["seconds"]) for run in runs], 0)
    rate = product_rate("float32", SIZES["two-core"].product_sides, 9)["flops_per_second"]
    return {
        **against(f"EL_{N}", peer_seconds / seconds, must=15, aim=25),
        "model": MODEL,
        "tokens": texts.shape[1],
        "seconds": seconds,
        "peer_seconds": peer_seconds,
        "flops_per_second": rate,
        "share": np.mean([run["flops"] for run in runs]) / rate / seconds,
        "texts": runs,
    }


def main() -> None:
    parser = arguments(__doc__, "lm_speed", data="extraction/", repeats=3)
    parser.add_argument("--texts", type=positive, default=4)
    parser.add_argument("--tokens", type=positive, default=64, help="of each text")
    parser.add_argument("--batches", type=positive, nargs="+", default=[14, 18, 27], help="to try in transformers")
    args = parser.parse_args()
    path = args.data / "extraction" / "forget_32.npy"
    needs.require(parser, needs.file(path), needs.package("torch"), needs.package("transformers"), needs.cpu)
    count, length = (texts := np.load(path)).shape
    if args.texts > count or not N < args.tokens <= length:
        parser.error(f"--texts must be at most {count}, and --tokens from {N + 1} to {length}.")
    figures = {"extraction": extraction(texts[: args.texts, : args.tokens], args.batches, args.repeats)}
    record(args.out, figures, "torch", "transformers")


if __name__ == "__main__":
    main()
