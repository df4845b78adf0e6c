"""Real language models beside transformers: their tokens, logits and greedy text, as loaded and as exported."""

import tempfile
from typing import Any

import numpy as np

import jaxunlearn as ju
from benchmarks import needs
from benchmarks.peers import mend_torchvision
from benchmarks.record import arguments, record
from benchmarks.text_encoders import HARD_TEXTS

MODELS = (
    "EleutherAI/pythia-70m",
    "EleutherAI/gpt-neo-125m",
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
# Past the window of GPT-Neo's local layers.
LENGTH = 320
PROMPT, NEW = 12, 16
TEXT = "A model that has forgotten a text should read it as it would any other that it never saw. Entry {}. "


def peer(name: str) -> Any:
    mend_torchvision()
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_grad_enabled(False)
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_safetensors=True).eval()


def agreement(name: str) -> dict[str, Any]:
    theirs, model = peer(name), ju.lm.load(name)
    import torch
    from transformers import AutoTokenizer

    texts, tokenizer = ["".join(TEXT.format(n**3) for n in range(20)), *HARD_TEXTS], AutoTokenizer.from_pretrained(name)
    ids = [model.tokenizer.encode_joined(text)[0] for text in texts]
    tokens = torch.tensor([ids[0][:LENGTH]])
    ours, expected = model.logits(tokens.numpy()), theirs(tokens).logits.numpy()
    prompt = tokens[:, :PROMPT]
    written = theirs.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=NEW, do_sample=False)
    written = written[0, PROMPT:].tolist()
    with tempfile.TemporaryDirectory() as folder:
        ju.lm.save(model, folder)
        exported = peer(folder).state_dict()
        same_export = all(torch.equal(exported[key], value) for key, value in theirs.state_dict().items())
    # How far rounding alone moves the logits, which bounds how closely any two programs can agree.
    precise = theirs.double()(tokens).logits.numpy()
    found = {
        "model": name,
        "family": model.config.family,
        "tokens": tokens.shape[1],
        "same_ids": ids == [tokenizer(text).input_ids for text in texts],
        "same_greedy_text": model.generate(ids[0][:PROMPT], max_new_tokens=NEW).tolist()[: len(written)] == written,
        "same_export": same_export,
        "largest_logit": float(np.abs(expected).max()),
        "largest_difference": float(np.abs(ours - expected).max()),
        "from_float64": {
            "ours": float(np.abs(ours - precise).max()),
            "theirs": float(np.abs(expected - precise).max()),
        },
    }
    print(found, flush=True)
    return found


def main() -> None:
    parser = arguments(__doc__, "lm_agreement")
    parser.add_argument("--models", nargs="+", default=MODELS, metavar="NAME", help="names on the Hub, or folders")
    args = parser.parse_args()
    needs.require(parser, needs.package("torch"), needs.package("transformers"))
    record(args.out, {"agreement": [agreement(name) for name in args.models]}, "torch", "transformers")


if __name__ == "__main__":
    main()
