"""Where each of the decoder's weights lies in a Hugging Face checkpoint."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxunlearn.core.errors import StorageError
from jaxunlearn.core.models.model import PyTree
from jaxunlearn.hub.weights import WeightMap, require_layers, within
from jaxunlearn.lm.transformer.config import Config
from jaxunlearn.lm.transformer.decoder import abstract
from jaxunlearn.lm.transformer.sharding import shardings

_HEAD = "lm_head.weight"


def _layout(
    root: str, blocks: str, outer: Mapping[str, str], block: Mapping[str, str], transposed: bool = False
) -> tuple[str, WeightMap]:
    """`root` begins every name but the head's. A checkpoint of the bare network leaves it out."""
    names = within("", root, {**outer, **within("blocks/*/", f"{blocks}.*.", block)})
    return root, WeightMap(names | {"head": _HEAD}, transposed)


_GPT_OUTER = {"embedding": "wte.weight", "positions": "wpe.weight", "norm": "ln_f"}
_GPT_BLOCK = {"attention_norm": "ln_1", "mlp_norm": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj"}
_SELF_ATTENTION = {"query": "self_attn.q_proj", "key": "self_attn.k_proj", "value": "self_attn.v_proj"}
_LAYOUTS = {
    "gpt2": _layout(
        "transformer.",
        "h",
        _GPT_OUTER,
        _GPT_BLOCK | {"query": "attn.c_attn", "key": "attn.c_attn", "value": "attn.c_attn", "output": "attn.c_proj"},
        transposed=True,
    ),
    "gpt_neo": _layout(
        "transformer.",
        "h",
        _GPT_OUTER,
        {
            **_GPT_BLOCK,
            "query": "attn.attention.q_proj",
            "key": "attn.attention.k_proj",
            "value": "attn.attention.v_proj",
            "output": "attn.attention.out_proj",
        },
    ),
    "opt": _layout(
        "model.",
        "decoder.layers",
        {
            "embedding": "decoder.embed_tokens.weight",
            "positions": "decoder.embed_positions.weight",
            "project_in": "decoder.project_in",
            "project_out": "decoder.project_out",
            "norm": "decoder.final_layer_norm",
        },
        {
            **_SELF_ATTENTION,
            "output": "self_attn.out_proj",
            "attention_norm": "self_attn_layer_norm",
            "mlp_norm": "final_layer_norm",
            "up": "fc1",
            "down": "fc2",
        },
    ),
    "llama": _layout(
        "model.",
        "layers",
        {"embedding": "embed_tokens.weight", "norm": "norm"},
        {
            **_SELF_ATTENTION,
            "output": "self_attn.o_proj",
            "attention_norm": "input_layernorm",
            "mlp_norm": "post_attention_layernorm",
            "gate": "mlp.gate_proj",
            "up": "mlp.up_proj",
            "down": "mlp.down_proj",
        },
    ),
}
# Masks and rotary tables, which older releases of transformers stored although they are not weights.
_BUFFER = re.compile(r".*\.(attn(\.attention)?\.(masked_)?bias|rotary_emb\.inv_freq)")


def from_checkpoint(config: Config, arrays: Mapping[str, Any], dtype: Any, mesh: Mesh | None) -> PyTree:
    require_layers(config.layers, arrays)
    root, names = _LAYOUTS[config.family]
    spelled = {
        name if name == _HEAD or name.startswith(root) else root + name: array
        for name, array in arrays.items()
        if not _BUFFER.fullmatch(name)
    }
    if config.tied and _HEAD in spelled:
        head, embedding = spelled.pop(_HEAD), names.names["embedding"]
        if not np.array_equal(np.asarray(spelled.setdefault(embedding, head)), np.asarray(head)):
            raise StorageError(
                f"{_HEAD} differs from {embedding}, but config.json ties them. Set tie_word_embeddings to false there."
            )

    def put(part: np.ndarray) -> jax.Array:
        return jax.device_put(part.astype(dtype, copy=False), None if mesh is None else shardings(part, mesh))

    return names.read(abstract(config)[1], spelled, put)


def layout(config: Config) -> WeightMap:
    return _LAYOUTS[config.family][1]


def to_checkpoint(config: Config, params: PyTree) -> dict[str, np.ndarray]:
    return layout(config).write(params)
