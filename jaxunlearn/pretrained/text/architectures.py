"""How each architecture spells its sizes in `config.json`, and its weights in a checkpoint."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxunlearn.core.errors import InputError, StorageError, UnsupportedError, listed
from jaxunlearn.hub.weights import WeightMap, within
from jaxunlearn.nets.transformer import even_heads
from jaxunlearn.pretrained.text.network import Config

_EMBEDDINGS = {
    "embedding": "word_embeddings.weight",
    "positions": "position_embeddings.weight",
    "segments": "token_type_embeddings.weight",
    "norm": "LayerNorm",
}
_BERT_BLOCK = {
    **{name: f"attention.self.{name}" for name in ("query", "key", "value")},
    "output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_DISTILBERT_BLOCK = {
    **{name: f"attention.{name[0]}_lin" for name in ("query", "key", "value")},
    "output": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "up": "ffn.lin1",
    "down": "ffn.lin2",
    "mlp_norm": "output_layer_norm",
}
_BERT = WeightMap(within("", "embeddings.", _EMBEDDINGS) | within("blocks/*/", "encoder.layer.*.", _BERT_BLOCK))
_DISTILBERT = WeightMap(
    within("", "embeddings.", _EMBEDDINGS) | within("blocks/*/", "transformer.layer.*.", _DISTILBERT_BLOCK)
)
# Anything else is a head's. Older releases of transformers also stored two tables of ids.
_OWN = re.compile(r"(embeddings|encoder|transformer)\.(?!position_ids$|token_type_ids$)")
_OLD_LEAVES = {"gamma": "weight", "beta": "bias"}
_DISTILBERT_SIZES = {"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"}
# Each changes the maths and is not implemented, but for this value.
_NEUTRAL = {"position_embedding_type": "absolute"} | dict.fromkeys(
    ("is_decoder", "is_causal", "add_cross_attention", "pruned_heads", "auto_map", "transformers_weights")
)


class Architecture(NamedTuple):
    """
    Attributes:
        root: What the names in `weight_map` begin with, in a checkpoint that has a head.
    """

    root: str
    weight_map: WeightMap

    def own(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        found = {}
        for name, array in arrays.items():
            module, _, leaf = name.removeprefix(self.root).rpartition(".")
            if _OWN.match(bare := f"{module}.{_OLD_LEAVES.get(leaf, leaf)}"):
                if bare in found:
                    raise StorageError(f"The checkpoint holds {bare!r} twice, once as {name!r}. Save it again.")
                found[bare] = array
        return found


ARCHITECTURES = {
    "bert": Architecture("bert.", _BERT),
    "distilbert": Architecture("distilbert.", _DISTILBERT),
    "roberta": Architecture("roberta.", _BERT),
    "xlm-roberta": Architecture("roberta.", _BERT),
}


def read(settings: Mapping[str, Any]) -> Config:
    family = settings["model_type"]
    if found := [name for name, value in _NEUTRAL.items() if settings.get(name) and settings[name] != value]:
        raise UnsupportedError(
            f"config.json sets {listed(found)}, which is not implemented for a {family!r} model. "
            "Use a model without it."
        )
    try:
        if family == "distilbert":
            sizes = {name: settings.get(name) or settings[own] for name, own in _DISTILBERT_SIZES.items()}
            sizes |= {"intermediate_size": settings["hidden_dim"], "hidden_act": settings.get("activation", "gelu")}
            settings = {**settings, **sizes, "type_vocab_size": 0, "layer_norm_eps": 1e-12}
        return Config(
            **even_heads(settings["hidden_size"], settings["num_attention_heads"]),
            inner=settings["intermediate_size"],
            activation=settings.get("hidden_act", "gelu"),
            epsilon=settings.get("layer_norm_eps", 1e-12),
            causal=False,
            norm_first=False,
            vocabulary=settings["vocab_size"],
            layers=settings["num_hidden_layers"],
            positions=settings.get("max_position_embeddings", 512),
            segments=settings.get("type_vocab_size", 2),
            skipped=int(settings.get("pad_token_id", 1)) if family.endswith("roberta") else None,
        )
    except KeyError as error:
        raise InputError(f"config.json lacks {error}, which a {family!r} model needs. Restore the file.") from error
    except (OverflowError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"config.json does not describe a {family!r} model ({error}). Restore the file.") from error
