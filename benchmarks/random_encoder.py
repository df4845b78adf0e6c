"""Text encoders with random weights in Hugging Face's format, written without PyTorch. The tests use them too."""

import json
import string
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from benchmarks.random_decoder import write_tokenizer

WIDTH = 16
WORDS = ["the", "my", "card", "is", "not", "good", "bad", "film", "lost", "中", "文", "и", "##и"]
CHARACTERS = string.ascii_lowercase + string.digits


def write(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_word_pieces(folder: Path) -> None:
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *CHARACTERS, *".,!?'", *WORDS]
    pieces += [f"##{character}" for character in CHARACTERS]
    (folder / "vocab.txt").write_text("\n".join(pieces) + "\n", encoding="utf-8")
    write(folder / "tokenizer_config.json", {"do_lower_case": True})


def write_byte_pairs(folder: Path) -> None:
    write_tokenizer(folder)
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *model["vocab"], "<mask>"]
    (folder / "tokenizer.json").unlink()
    write(folder / "vocab.json", {piece: number for number, piece in enumerate(pieces)})
    merges = "".join(" ".join(pair) + "\n" for pair in model["merges"])
    (folder / "merges.txt").write_text(f"#version: 0.2\n{merges}", encoding="utf-8")
    write(folder / "tokenizer_config.json", {})


def write_unigrams(folder: Path) -> None:
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *CHARACTERS, *(f"▁{word}" for word in WORDS), "<mask>"]
    model = {"type": "Unigram", "unk_id": 3, "vocab": [[piece, -1 - at / 99] for at, piece in enumerate(pieces)]}
    write(folder / "tokenizer.json", {"version": "1.0", "added_tokens": [], "model": model})
    write(folder / "tokenizer_config.json", {})


def write_text_encoder(
    folder: Path,
    family: str = "bert",
    layers: int = 1,
    *,
    width: int = WIDTH,
    inner: int = 24,
    heads: int = 2,
    vocabulary: int = 300,
    positions: int = 26,
    deviation: float = 0.3,
) -> Path:
    """A bare network, with the oldest files that its tokenizer may have."""
    folder.mkdir(parents=True, exist_ok=True)
    tables = {"word": vocabulary, "position": positions}
    config = {"model_type": family, "vocab_size": vocabulary, "max_position_embeddings": positions}
    if family == "distilbert":
        config |= {"dim": width, "hidden_dim": inner, "n_heads": heads, "n_layers": layers}
        block, norms, mlp = "transformer", ["sa_layer_norm", "output_layer_norm"], ["ffn.lin1", "ffn.lin2"]
        attention = [f"attention.{name}_lin" for name in ("q", "k", "v", "out")]
    else:
        config |= {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads}
        config |= {"num_hidden_layers": layers, "layer_norm_eps": 1e-3}
        tables["token_type"] = 2
        block, norms = "encoder", ["attention.output.LayerNorm", "output.LayerNorm"]
        mlp = ["intermediate.dense", "output.dense"]
        attention = [f"attention.{name}" for name in ("self.query", "self.key", "self.value", "output.dense")]
    own: dict[str, tuple[int, ...]] = dict.fromkeys(attention, (width, width)) | dict.fromkeys(norms, (width,))
    own |= {mlp[0]: (inner, width), mlp[1]: (width, inner)}
    modules = {f"{block}.layer.{layer}.{name}": shape for layer in range(layers) for name, shape in own.items()}
    modules |= {"embeddings.LayerNorm": (width,)} | ({"pooler.dense": (width, width)} if family == "bert" else {})
    rng = np.random.default_rng(0)
    values = {
        f"embeddings.{name}_embeddings.weight": rng.normal(0, deviation, (tables[name], width)) for name in tables
    }
    for name, shape in modules.items():
        values[f"{name}.weight"] = rng.normal(len(shape) == 1, deviation, shape)
        values[f"{name}.bias"] = rng.normal(0, 0.1, shape[0])
    values = {name: value.astype(np.float32) for name, value in values.items()}
    save_file(values, folder / "model.safetensors", metadata={"format": "pt"})
    write(folder / "config.json", config)
    {"roberta": write_byte_pairs, "xlm-roberta": write_unigrams}.get(family, write_word_pieces)(folder)
    return folder
