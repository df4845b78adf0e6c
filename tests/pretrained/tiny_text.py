"""Tiny random text encoders in Hugging Face's format, written without PyTorch."""

import json
import string

import numpy as np
from safetensors.numpy import save_file

from tests.lm.conftest import write_tokenizer

WIDTH, INNER, VOCABULARY, POSITIONS = 16, 24, 300, 26
WORDS = ["the", "my", "card", "is", "not", "good", "bad", "film", "lost", "中", "文", "и", "##и"]
CHARACTERS = string.ascii_lowercase + string.digits


def write(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def edit(path, **changes):
    write(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)


def write_word_pieces(folder):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *CHARACTERS, *".,!?'", *WORDS]
    pieces += [f"##{character}" for character in CHARACTERS]
    (folder / "vocab.txt").write_text("\n".join(pieces) + "\n", encoding="utf-8")
    write(folder / "tokenizer_config.json", {"do_lower_case": True})


def write_byte_pairs(folder):
    write_tokenizer(folder)
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *model["vocab"], "<mask>"]
    (folder / "tokenizer.json").unlink()
    write(folder / "vocab.json", {piece: number for number, piece in enumerate(pieces)})
    merges = "".join(" ".join(pair) + "\n" for pair in model["merges"])
    (folder / "merges.txt").write_text(f"#version: 0.2\n{merges}", encoding="utf-8")
    write(folder / "tokenizer_config.json", {})


def write_unigrams(folder):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *CHARACTERS, *(f"▁{word}" for word in WORDS), "<mask>"]
    model = {"type": "Unigram", "unk_id": 3, "vocab": [[piece, -1 - at / 99] for at, piece in enumerate(pieces)]}
    write(folder / "tokenizer.json", {"version": "1.0", "added_tokens": [], "model": model})
    write(folder / "tokenizer_config.json", {})


def write_text_encoder(folder, family="bert", layers=1):
    """A bare network, with the oldest files that its tokenizer may have."""
    folder.mkdir(parents=True, exist_ok=True)
    tables = {"word": VOCABULARY, "position": POSITIONS}
    config = {"model_type": family, "vocab_size": VOCABULARY, "max_position_embeddings": POSITIONS}
    if family == "distilbert":
        config |= {"dim": WIDTH, "hidden_dim": INNER, "n_heads": 2, "n_layers": layers}
        block, norms, mlp = "transformer", ["sa_layer_norm", "output_layer_norm"], ["ffn.lin1", "ffn.lin2"]
        attention = [f"attention.{name}_lin" for name in ("q", "k", "v", "out")]
    else:
        config |= {"hidden_size": WIDTH, "intermediate_size": INNER, "num_attention_heads": 2}
        config |= {"num_hidden_layers": layers, "layer_norm_eps": 1e-3}
        tables["token_type"] = 2
        block, norms = "encoder", ["attention.output.LayerNorm", "output.LayerNorm"]
        mlp = ["intermediate.dense", "output.dense"]
        attention = [f"attention.{name}" for name in ("self.query", "self.key", "self.value", "output.dense")]
    own = dict.fromkeys(attention, (WIDTH, WIDTH)) | dict.fromkeys(norms, (WIDTH,))
    own |= {mlp[0]: (INNER, WIDTH), mlp[1]: (WIDTH, INNER)}
    modules = {f"{block}.layer.{layer}.{name}": shape for layer in range(layers) for name, shape in own.items()}
    modules |= {"embeddings.LayerNorm": (WIDTH,)} | ({"pooler.dense": (WIDTH, WIDTH)} if family == "bert" else {})
    rng = np.random.default_rng(0)
    values = {f"embeddings.{name}_embeddings.weight": rng.normal(0, 0.3, (tables[name], WIDTH)) for name in tables}
    for name, shape in modules.items():
        values[f"{name}.weight"] = rng.normal(len(shape) == 1, 0.3, shape)
        values[f"{name}.bias"] = rng.normal(0, 0.1, shape[0])
    values = {name: value.astype(np.float32) for name, value in values.items()}
    save_file(values, folder / "model.safetensors", metadata={"format": "pt"})
    write(folder / "config.json", config)
    {"roberta": write_byte_pairs, "xlm-roberta": write_unigrams}.get(family, write_word_pieces)(folder)
    return folder


def write_sentence_files(folder, modules=("Transformer", "Pooling", "Normalize")):
    """As the early releases of sentence-transformers wrote them."""
    kinds = [f"sentence_transformers.models.{name}" for name in modules]
    paths = [f"{at}_{name}" if at else "" for at, name in enumerate(modules)]
    entries = [{"idx": at, "name": str(at), "path": paths[at], "type": kinds[at]} for at in range(len(modules))]
    write(folder / "modules.json", entries)
    write(folder / "1_Pooling" / "config.json", {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": True})
    write(folder / "sentence_bert_config.json", {"max_seq_length": 24, "do_lower_case": False})
    return folder
