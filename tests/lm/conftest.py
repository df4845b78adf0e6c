import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxunlearn.lm.files import load, save
from tests.lm.training import LENGTH

END = "<|endoftext|>"
MERGES = ["Ġ t", "h e", "Ġt he", "Ġ a", "i n", "e r", "o n", "r e", "Ġ s", "a t", "Ġ w", "e n", "Ġ o", "i s", "n d"]
VOCABULARY = 256 + len(MERGES) + 1
WIDTH = 32


def write_tokenizer(folder):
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


def write_model(folder, layers, context):
    """A random GPT-Neo in Hugging Face's format, with these kinds of attention."""
    rng = np.random.default_rng(0)
    config = {
        "model_type": "gpt_neo",
        "architectures": ["GPTNeoForCausalLM"],
        "vocab_size": VOCABULARY,
        "max_position_embeddings": context,
        "hidden_size": WIDTH,
        "num_layers": len(layers),
        "num_heads": 4,
        "attention_types": [[layers, 1]],
        "window_size": 16,
        "bos_token_id": VOCABULARY - 1,
        "eos_token_id": VOCABULARY - 1,
    }
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (context, WIDTH)}
    norms = ["ln_f"]
    for block in (f"h.{number}" for number in range(len(layers))):
        norms += [f"{block}.ln_1", f"{block}.ln_2"]
        shapes |= {f"{block}.attn.attention.{name}_proj.weight": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
        shapes |= {f"{block}.mlp.c_fc.weight": (4 * WIDTH, WIDTH), f"{block}.mlp.c_proj.weight": (WIDTH, 4 * WIDTH)}
        shapes |= {f"{block}.{name}.bias": (WIDTH,) for name in ("attn.attention.out_proj", "mlp.c_proj")}
        shapes[f"{block}.mlp.c_fc.bias"] = (4 * WIDTH,)
    values = {name: rng.normal(0, 0.1, shape) for name, shape in shapes.items()}
    for norm in norms:
        values |= {f"{norm}.weight": rng.normal(1, 0.1, WIDTH), f"{norm}.bias": rng.normal(0, 0.1, WIDTH)}
    values = {f"transformer.{name}": value.astype(np.float32) for name, value in values.items()}
    save_file(values, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """Copy it before changing it."""
    return write_model(tmp_path_factory.mktemp("tiny"), ["global", "local"], context=64)


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("chat"), ["global"], context=64)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    return folder


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return load(tiny_folder)


@pytest.fixture(scope="session")
def shallow_folder(tmp_path_factory):
    """For the tests that train, since one layer compiles in half the time."""
    model = load(write_model(tmp_path_factory.mktemp("written"), ["global"], context=LENGTH))
    # With its settings as `save` writes them, it shares its programs with every model that is saved from it.
    save(model, folder := tmp_path_factory.mktemp("shallow"))
    return folder


@pytest.fixture(scope="session")
def shallow(shallow_folder):
    return load(shallow_folder)
