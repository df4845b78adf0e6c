"""A GPT-Neo with random weights in Hugging Face's format, written without PyTorch. The tests use it too."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

END = "<|endoftext|>"
MERGES = ["Ġ t", "h e", "Ġt he", "Ġ a", "i n", "e r", "o n", "r e", "Ġ s", "a t", "Ġ w", "e n", "Ġ o", "i s", "n d"]
VOCABULARY = 256 + len(MERGES) + 1


def write_tokenizer(folder: Path) -> None:
    """Byte-level BPE: the 256 bytes, a few merges, and the end-of-text token last."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    pieces = [chr(byte if byte in printable else next(others)) for byte in range(256)]
    pieces += [merge.replace(" ", "") for merge in MERGES] + [END]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": VOCABULARY - 1, "content": END, **flags}],
        "normalizer": None,
        "pre_tokenizer": level,
        "post_processor": None,
        "decoder": level,
        "model": {
            "type": "BPE",
            "vocab": {piece: number for number, piece in enumerate(pieces)},
            "merges": [merge.split() for merge in MERGES],
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    settings = {"tokenizer_class": "GPT2Tokenizer", "bos_token": END, "eos_token": END, "unk_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_model(
    folder: Path,
    layers: list[str],
    context: int,
    *,
    width: int = 32,
    heads: int = 4,
    vocabulary: int = VOCABULARY,
    deviation: float = 0.1,
) -> Path:
    """`layers` are the kinds of attention. The tokenizer has no use for what a larger vocabulary adds."""
    rng = np.random.default_rng(0)
    config = {
        "model_type": "gpt_neo",
        "architectures": ["GPTNeoForCausalLM"],
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "hidden_size": width,
        "num_layers": len(layers),
        "num_heads": heads,
        "attention_types": [[layers, 1]],
        "window_size": 16,
        "bos_token_id": VOCABULARY - 1,
        "eos_token_id": VOCABULARY - 1,
    }
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (vocabulary, width), "wpe.weight": (context, width)}
    norms = ["ln_f"]
    for block in (f"h.{number}" for number in range(len(layers))):
        norms += [f"{block}.ln_1", f"{block}.ln_2"]
        shapes |= {f"{block}.attn.attention.{name}_proj.weight": (width, width) for name in ("q", "k", "v", "out")}
        shapes |= {f"{block}.mlp.c_fc.weight": (4 * width, width), f"{block}.mlp.c_proj.weight": (width, 4 * width)}
        shapes |= {f"{block}.{name}.bias": (width,) for name in ("attn.attention.out_proj", "mlp.c_proj")}
        shapes[f"{block}.mlp.c_fc.bias"] = (4 * width,)
    values = {name: rng.normal(0, deviation, shape) for name, shape in shapes.items()}
    for norm in norms:
        values |= {f"{norm}.weight": rng.normal(1, 0.1, width), f"{norm}.bias": rng.normal(0, 0.1, width)}
    values = {f"transformer.{name}": value.astype(np.float32) for name, value in values.items()}
    save_file(values, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder
