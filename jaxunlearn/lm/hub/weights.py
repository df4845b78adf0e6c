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
from jaxunlearn.lm.hub.families import FAMILIES
from jaxunlearn.lm.transformer.config import Config
from jaxunlearn.lm.transformer.decoder import abstract
from jaxunlearn.lm.transformer.sharding import shardings

# Masks and rotary tables, which older releases of transformers stored although they are not weights.
_BUFFER = re.compile(r".*\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)")


def layout(config: Config) -> WeightMap:
    family = FAMILIES[config.family]
    names = within("", family.root, {**family.outer, **within("blocks/*/", f"{family.blocks}.*.", family.block)})
    return WeightMap(names | {"head": family.head}, family.transposed)


def from_checkpoint(config: Config, arrays: Mapping[str, Any], dtype: Any, mesh: Mesh | None) -> PyTree:
    require_layers(config.layers, arrays)
    root, head, names = FAMILIES[config.family].root, FAMILIES[config.family].head, layout(config)

    def in_full(name: str) -> str:
        # transformers also takes the usual name for a head that the family calls something else.
        if name == head or (name == "lm_head.weight" and head not in arrays):
            return head
        return name if name.startswith(root) else root + name

    spelled = {in_full(name): array for name, array in arrays.items() if not _BUFFER.fullmatch(name)}
    if config.tied and head in spelled:
        stored, embedding = spelled.pop(head), names.names["embedding"]
        if not np.array_equal(np.asarray(spelled.setdefault(embedding, stored)), np.asarray(stored)):
            raise StorageError(
                f"{head} differs from {embedding}, but config.json ties them. Set tie_word_embeddings to false there."
            )

    def put(part: np.ndarray) -> jax.Array:
        return jax.device_put(part.astype(dtype, copy=False), None if mesh is None else shardings(part, mesh))

    return names.read(abstract(config)[1], spelled, put)
