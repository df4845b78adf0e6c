"""Where each of the decoder's weights lies in a Hugging Face checkpoint."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxunlearn.core.errors import StorageError, listed
from jaxunlearn.core.models.model import PyTree
from jaxunlearn.core.models.paths import paths
from jaxunlearn.lm.transformer.config import Config
from jaxunlearn.lm.transformer.decoder import abstract
from jaxunlearn.lm.transformer.sharding import shardings


class Layout(NamedTuple):
    """
    Attributes:
        root: What every name but the head's begins with. A checkpoint of the bare network leaves it out.
        outer, block: Their name for each of our modules. Modules that share a name lie side by side in it.
        transposed: Whether linear layers are stored as [inputs, outputs].
    """

    root: str
    blocks: str
    outer: Mapping[str, str]
    block: Mapping[str, str]
    transposed: bool = False


_GPT_OUTER = {"embedding": "wte", "positions": "wpe", "norm": "ln_f"}
_GPT_BLOCK = {"attention_norm": "ln_1", "mlp_norm": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj"}
_SELF_ATTENTION = {"query": "self_attn.q_proj", "key": "self_attn.k_proj", "value": "self_attn.v_proj"}
_LAYOUTS = {
    "gpt2": Layout(
        "transformer.",
        "h",
        _GPT_OUTER,
        _GPT_BLOCK | {"query": "attn.c_attn", "key": "attn.c_attn", "value": "attn.c_attn", "output": "attn.c_proj"},
        transposed=True,
    ),
    "gpt_neo": Layout(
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
    "opt": Layout(
        "model.",
        "decoder.layers",
        {
            "embedding": "decoder.embed_tokens",
            "positions": "decoder.embed_positions",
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
    "llama": Layout(
        "model.",
        "layers",
        {"embedding": "embed_tokens", "norm": "norm"},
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
_HEAD = "lm_head.weight"
# Masks and rotary tables, which older releases of transformers stored although they are not weights.
_BUFFER = re.compile(r".*\.(attn(\.attention)?\.(masked_)?bias|rotary_emb\.inv_freq)")
_SIDE_BY_SIDE = {"key": 1, "value": 2}


def stored(config: Config) -> dict[str, tuple[list[int], bool]]:
    """For each array of the checkpoint: the positions of our leaves in it, in order, and whether it is transposed."""
    layout, found = _LAYOUTS[config.family], defaultdict(list)
    for number, path in enumerate(paths(abstract(config)[1])):
        module, *rest = path.split("/")
        if module == "blocks":
            layer, module, *rest = rest
            name = f"{layout.root}{layout.blocks}.{layer}.{layout.block[module]}"
        else:
            name = "lm_head" if module == "head" else layout.root + layout.outer[module]
        key = f"{name}.{'bias' if rest == ['bias'] else 'weight'}", layout.transposed and rest == ["weight"]
        found[key].append((_SIDE_BY_SIDE.get(module, 0), number))
    return {name: ([leaf for _, leaf in sorted(parts)], flip) for (name, flip), parts in found.items()}


def from_checkpoint(
    config: Config, names: Collection[str], read: Callable[[str], np.ndarray], dtype: Any, mesh: Mesh | None
) -> PyTree:
    """The decoder's weights. They are read one at a time, so that the host never holds a second copy of all."""
    if config.layers > len(names):  # known before the layers are built, which takes long for many
        raise StorageError(
            f"config.json calls for {config.layers:,} layers, but the checkpoint has only {len(names):,} arrays. "
            "Use the config.json that was saved with these weights."
        )
    layout, wanted = _LAYOUTS[config.family], stored(config)
    spelled = {
        name if name == _HEAD or name.startswith(layout.root) else layout.root + name: name
        for name in names
        if not _BUFFER.fullmatch(name)
    }
    if config.tied and _HEAD in spelled:
        del spelled[_HEAD]
        embedding = spelled.setdefault(f"{layout.root}{layout.outer['embedding']}.weight", _HEAD)
        if not np.array_equal(read(embedding), read(_HEAD)):
            raise StorageError(
                f"{_HEAD} differs from {embedding}, but config.json ties them. Set tie_word_embeddings to false there."
            )
    _require_same(wanted, spelled)
    leaves, structure = jax.tree.flatten(abstract(config)[1])
    for name, (numbers, transposed) in wanted.items():
        value, (rows, *columns) = read(spelled[name]), leaves[numbers[0]].shape
        shape = (rows * len(numbers), *columns)[:: -1 if transposed else 1]
        if value.shape != shape or not jnp.issubdtype(value.dtype, jnp.floating):
            raise StorageError(
                f"{name} is {value.dtype} of shape {value.shape}, but config.json calls for real numbers of shape "
                f"{shape}. Use the config.json that was saved with these weights."
            )
        for number, part in zip(numbers, np.split(value.T if transposed else value, len(numbers)), strict=True):
            leaves[number] = jax.device_put(
                part.astype(dtype, copy=False), None if mesh is None else shardings(part, mesh)
            )
    return jax.tree.unflatten(structure, leaves)


def to_checkpoint(config: Config, params: PyTree) -> dict[str, np.ndarray]:
    leaves, values = jax.tree.leaves(params), {}
    for name, (numbers, transposed) in stored(config).items():
        parts = [np.asarray(leaves[number]) for number in numbers]
        value = parts[0] if len(parts) == 1 else np.concatenate(parts)
        # safetensors would write a transposed view's memory as it lies.
        values[name] = np.ascontiguousarray(value.T if transposed else value)
    return values


def _require_same(wanted: Collection[str], found: Collection[str]) -> None:
    missing, unexpected = sorted({*wanted} - {*found}), sorted({*found} - {*wanted})
    faults = [f"lacks the weights {listed(missing)}"] if missing else []
    faults += [f"has the unexpected weights {listed(unexpected)}"] if unexpected else []
    if faults:
        raise StorageError(
            f"The checkpoint {' and '.join(faults)}, so it is not the language model that its config.json describes. "
            "Use a whole checkpoint of a causal language model, with any adapters merged."
        )
