"""Changes to the files of a random text encoder."""

import json

from benchmarks.random_encoder import WIDTH, write


def edit(path, **changes):
    write(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)


def write_sentence_files(folder, modules=("Transformer", "Pooling", "Normalize")):
    """As the early releases of sentence-transformers wrote them."""
    kinds = [f"sentence_transformers.models.{name}" for name in modules]
    paths = [f"{at}_{name}" if at else "" for at, name in enumerate(modules)]
    entries = [{"idx": at, "name": str(at), "path": paths[at], "type": kinds[at]} for at in range(len(modules))]
    write(folder / "modules.json", entries)
    write(folder / "1_Pooling" / "config.json", {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": True})
    write(folder / "sentence_bert_config.json", {"max_seq_length": 24, "do_lower_case": False})
    return folder
