"""One entry for each family of decoders: what its `config.json` means, and what its checkpoints call each weight."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxunlearn.lm.hub import layers


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """
    Attributes:
        shape: For each field of `Config`, the name of the setting that holds it, a function of the settings, or a
            constant. One value of `windows`, `scales` or `rotaries` stands for every layer.
        defaults: What transformers takes for a setting that the file leaves out.
        aliases: The family's own names for the usual settings.
        refused: Settings that would change its maths, and are not implemented.
        root: How every weight's name but the head's begins. A checkpoint of the bare network leaves it out.
        outer, block: Their names for our modules, outside the blocks and within one.
        blocks: Their name for the list of blocks.
        transposed: Whether linear layers are stored as [inputs, outputs].
    """

    shape: Mapping[str, Any]
    defaults: Mapping[str, Any]
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    refused: tuple[str, ...] = ()
    root: str
    outer: Mapping[str, str]
    blocks: str
    block: Mapping[str, str]
    head: str = "lm_head.weight"
    transposed: bool = False

    def but(self, **changes: Any) -> "Family":
        """A relative. Entries of a mapping are added to this family's."""
        merged = {name: getattr(self, name) | new if isinstance(new, dict) else new for name, new in changes.items()}
        return dataclasses.replace(self, **merged)


def _sizes(vocabulary: int, context: int, width: int, depth: int, heads: int, **others: Any) -> dict[str, Any]:
    usual = {"vocab_size": vocabulary, "max_position_embeddings": context, "hidden_size": width}
    return usual | {"num_hidden_layers": depth, "num_attention_heads": heads} | others


_SHAPE = {
    "vocabulary": "vocab_size",
    "context": "max_position_embeddings",
    "width": "hidden_size",
    "embedding": "hidden_size",
    "inner": "intermediate_size",
    "heads": "num_attention_heads",
    "groups": "num_attention_heads",
    "head_size": layers.even_head_size,
    "tied": "tie_word_embeddings",
    "windows": None,
    "scales": None,
    "rotaries": None,
}
_ATTENTION_BIAS = {"query_bias": "attention_bias", "output_bias": "attention_bias"}
_SELF_ATTENTION = {"query": "self_attn.q_proj", "key": "self_attn.k_proj", "value": "self_attn.v_proj"}
_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
_HEAD_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}

_GPT = Family(
    shape=_SHAPE | {"activation": "activation_function", "epsilon": "layer_norm_epsilon"},
    defaults={"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
    root="transformer.",
    outer={"embedding": "wte.weight", "positions": "wpe.weight", "norm": "ln_f"},
    blocks="h",
    block={"attention_norm": "ln_1", "mlp_norm": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj"},
)
_GPT2 = _GPT.but(
    shape={"inner": layers.inner("n_inner"), "scales": layers.gpt2_scales, "fused_attention": True},
    defaults=_sizes(50257, 1024, 768, 12, 12, n_inner=None)
    | {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    aliases={
        "n_positions": "max_position_embeddings",
        "n_embd": "hidden_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
    },
    block={"query_key_value": "attn.c_attn", "output": "attn.c_proj"},
    transposed=True,
)
_GPT_NEO = _GPT.but(
    # It was trained without the usual 1/√d on its scores.
    shape={"inner": layers.inner("intermediate_size"), "windows": layers.gpt_neo_windows, "scales": 1.0}
    | {"query_bias": False},
    defaults=_sizes(50257, 2048, 2048, 24, 16, intermediate_size=None, window_size=256)
    | {"attention_types": [[["global", "local"], 12]]},
    aliases={"num_layers": "num_hidden_layers", "num_heads": "num_attention_heads"},
    block={name: f"attn.attention.{name[0]}_proj" for name in _SELF_ATTENTION} | {"output": "attn.attention.out_proj"},
)
_GPT_NEOX = Family(
    shape=_SHAPE
    | _ATTENTION_BIAS
    | {"activation": "hidden_act", "epsilon": "layer_norm_eps", "rotaries": layers.gpt_neox_rotary}
    | {"parallel": "use_parallel_residual", "fused_attention": True, "fused_by_head": True},
    defaults=_sizes(50432, 2048, 6144, 44, 64, intermediate_size=24576, hidden_act="gelu", layer_norm_eps=1e-5)
    | {"tie_word_embeddings": False, "use_parallel_residual": True, "attention_bias": True, "rotary_pct": 0.25},
    refused=("head_dim",),
    root="gpt_neox.",
    outer={"embedding": "embed_in.weight", "norm": "final_layer_norm"},
    blocks="layers",
    block=_NORMS
    | {"query_key_value": "attention.query_key_value", "output": "attention.dense"}
    | {"up": "mlp.dense_h_to_4h", "down": "mlp.dense_4h_to_h"},
    head="embed_out.weight",
)
_OPT = Family(
    shape={
        **_SHAPE,
        **dict.fromkeys(("query_bias", "output_bias", "mlp_bias"), "enable_bias"),
        "embedding": lambda settings: settings.get("word_embed_proj_dim") or settings["hidden_size"],
        "inner": "ffn_dim",
        "activation": "activation_function",
        "epsilon": 1e-5,
        "position_offset": 2,
        "norm_first": "do_layer_norm_before",
        "final_norm": lambda settings: settings["do_layer_norm_before"] and not settings["_remove_final_layer_norm"],
        "affine_norm": "layer_norm_elementwise_affine",
    },
    defaults=_sizes(50272, 2048, 768, 12, 12, ffn_dim=3072, activation_function="relu", _remove_final_layer_norm=False)
    | dict.fromkeys(("tie_word_embeddings", "enable_bias", "do_layer_norm_before"), True)
    | {"layer_norm_elementwise_affine": True},
    root="model.",
    outer={
        "embedding": "decoder.embed_tokens.weight",
        "positions": "decoder.embed_positions.weight",
        "project_in": "decoder.project_in",
        "project_out": "decoder.project_out",
        "norm": "decoder.final_layer_norm",
    },
    blocks="decoder.layers",
    block=_SELF_ATTENTION
    | {"output": "self_attn.out_proj", "up": "fc1", "down": "fc2"}
    | {"attention_norm": "self_attn_layer_norm", "mlp_norm": "final_layer_norm"},
)

# What Llama and its descendants share.
_GATED = Family(
    shape=_SHAPE
    | {"groups": layers.groups, "head_size": layers.head_size, "rotaries": layers.rotary}
    | {"activation": "hidden_act", "epsilon": "rms_norm_eps", "gated": True, "rms_norm": True}
    | {"query_bias": False, "output_bias": False, "mlp_bias": False},
    defaults={"num_key_value_heads": None, "hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False},
    root="model.",
    outer={"embedding": "embed_tokens.weight", "norm": "norm"},
    blocks="layers",
    block=_SELF_ATTENTION
    | _NORMS
    | {"output": "self_attn.o_proj", "gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj"},
)
_LLAMA = _GATED.but(
    shape=_ATTENTION_BIAS | {"mlp_bias": "mlp_bias"},
    defaults=_sizes(32000, 2048, 4096, 32, 32, intermediate_size=11008, attention_bias=False, mlp_bias=False),
)
_MISTRAL = _GATED.but(
    shape={"windows": layers.mistral_windows},
    defaults=_sizes(32000, 131072, 4096, 32, 32, intermediate_size=14336, num_key_value_heads=8, sliding_window=4096),
)
_PHI3 = _GATED.but(
    shape={"windows": "sliding_window", "rotaries": layers.phi3_rotary, "fused_attention": True, "fused_gate": True},
    defaults=_sizes(32064, 4096, 3072, 32, 32, intermediate_size=8192, rms_norm_eps=1e-5, sliding_window=None)
    | {"original_max_position_embeddings": 4096},
    block={"query_key_value": "self_attn.qkv_proj", "gate_up": "mlp.gate_up_proj"},
)
_QWEN2 = _GATED.but(
    shape={"windows": layers.qwen_windows, "query_bias": True},
    defaults=_sizes(151936, 32768, 4096, 32, 32, intermediate_size=22016, num_key_value_heads=32)
    | {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28},
)
_QWEN3 = _QWEN2.but(
    shape=_ATTENTION_BIAS | {"head_norms": True},
    defaults={"head_dim": 128, "attention_bias": False},
    block=_HEAD_NORMS,
)
_GEMMA2 = _GATED.but(
    shape={
        **_ATTENTION_BIAS,
        **dict.fromkeys(("scaled_embedding", "norm_from_one", "output_norms"), True),
        "activation": "hidden_activation",
        "windows": layers.gemma2_windows,
        "scales": layers.gemma_scale,
        "score_cap": "attn_logit_softcapping",
        "logit_cap": "final_logit_softcapping",
    },
    defaults=_sizes(256000, 8192, 2304, 26, 8, intermediate_size=9216, num_key_value_heads=4, head_dim=256)
    | {"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True, "attention_bias": False}
    | {"query_pre_attn_scalar": 256, "sliding_window": 4096}
    | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    refused=("use_bidirectional_attention",),
    block={
        "attention_output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    },
)
_GEMMA3 = _GEMMA2.but(
    shape={"windows": layers.gemma3_windows, "rotaries": layers.gemma3_rotaries, "head_norms": True},
    defaults={"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
    | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    # transformers reads this family's cap on attention scores, and then does not apply it.
    refused=("use_bidirectional_attention", "attn_logit_softcapping"),
    block=_HEAD_NORMS,
)

# By `model_type`.
FAMILIES = {
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "gpt2": _GPT2,
    "gpt_neo": _GPT_NEO,
    "gpt_neox": _GPT_NEOX,
    "llama": _LLAMA,
    "ministral": _MISTRAL,
    "mistral": _MISTRAL,
    "opt": _OPT,
    "phi3": _PHI3,
    "qwen2": _QWEN2,
    "qwen3": _QWEN3,
}
