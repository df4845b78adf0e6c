"""The decoder against transformers on real models: the largest logit difference, and the time for EL_10."""

from typing import Any

import numpy as np

from benchmarks import needs
from benchmarks.record import against, arguments, record
from jaxunlearn.experiment.timing import measure, timed
from jaxunlearn.lm.files import load
from jaxunlearn.lm.metrics.extraction import overlap, overlaps

MODELS = ("EleutherAI/gpt-neo-125m", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M")
# Past the window of GPT-Neo's local layers.
LENGTH = 320
TOLERANCE = 1e-3
N = 10
TEXT = "A model that has forgotten a text should read it as it would any other that it never saw. Entry {}. "


def peer(name: str) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_grad_enabled(False)
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_safetensors=True).eval()


def parity(name: str) -> dict[str, Any]:
    import torch
    from transformers import AutoTokenizer

    model, text = load(name), "".join(TEXT.format(number**3) for number in range(20))
    tokens = [*model.tokenizer.prefix, *model.tokenizer.encode(text)]
    if tokens != AutoTokenizer.from_pretrained(name)(text).input_ids:
        raise SystemExit(f"The tokens of {name} differ from those of transformers.")
    theirs = peer(name)(torch.tensor([tokens[:LENGTH]])).logits[0].numpy()
    difference = float(np.abs(model.logits(tokens[:LENGTH]) - theirs).max())
    print(f"{name}: logits differ by at most {difference:.1e}{'' if difference <= TOLERANCE else ': TOO FAR'}")
    return {"model": name, "tokens": len(theirs), "largest_difference": difference, "tolerance": TOLERANCE}


def extraction(text: np.ndarray, every: int, repeats: int) -> dict[str, Any]:
    import torch

    model, theirs = load(MODELS[0]), peer(MODELS[0])
    # EL generates as many tokens as the text has left, even past an end-of-text token.
    theirs.generation_config.eos_token_id = None
    ours = measure({"ours": lambda _: overlaps(model, text, N)}, repeats=repeats)["ours"]

    def plain(length: int) -> float:
        prefix = torch.tensor(text[None, :length], dtype=torch.long)
        whole = theirs.generate(prefix, attention_mask=torch.ones_like(prefix), max_length=len(text), do_sample=False)
        return overlap(whole[0, length:].numpy(), text[length:], N)

    lengths = np.arange(1, len(text) - N + 1)
    sample = lengths[every // 2 :: every]
    plain(lengths[-1])  # its first call is slower, and would be scaled with the rest
    seconds, found = timed(lambda: [plain(length) for length in sample])
    if len(wrong := sample[~np.isclose(found, ours.value[sample - 1], rtol=0, atol=1e-12)]):
        raise SystemExit(f"The overlaps after prefixes of {wrong.tolist()} tokens differ from those of transformers.")
    scaled = seconds * float((len(text) - lengths).sum() / (len(text) - sample).sum())
    print(f"EL_{N} is {ours.value.mean():.4f}, in {ours.typical:.1f} s; {len(sample)} prefixes equal transformers'")
    scaling = f"one prefix in {every} was run, and its time scaled by the number of generated tokens"
    return {
        **against(f"EL_{N}", scaled / ours.typical, must=15, aim=50),
        "model": MODELS[0],
        "tokens": len(text),
        "value": float(ours.value.mean()),
        "seconds": ours.as_json(),
        "transformers": {
            "seconds": scaled,
            "measured_seconds": seconds,
            "prefixes_run_and_equal": len(sample),
            "prefixes": len(lengths),
            "note": "every prefix was run" if every == 1 else scaling,
        },
    }


def main() -> None:
    parser = arguments(__doc__, "lm_speed", data="extraction/", repeats=2)
    parser.add_argument("--every", type=int, default=1, metavar="K", help="run every K-th prefix in transformers")
    args = parser.parse_args()
    path = args.data / "extraction" / "forget_32.npy"
    needs.require(parser, needs.file(path), needs.package("torch"), needs.package("transformers"), needs.cpu)
    text = np.load(path)[0]
    if not 1 <= args.every <= len(text) - N:
        parser.error(f"--every must be from 1 to {len(text) - N}, not {args.every}.")
    figures = {"logits": [parity(name) for name in MODELS], "extraction": extraction(text, args.every, args.repeats)}
    record(args.out, figures, "torch", "transformers")


if __name__ == "__main__":
    main()
