"""Tiny random models of every family, made by transformers."""

import copy
import shutil

import numpy as np

SHARED = {"vocab_size": 272, "max_position_embeddings": 320, "hidden_size": 32, "num_attention_heads": 4}
SHARED |= {"num_hidden_layers": 2, "bos_token_id": 271, "eos_token_id": 271}
LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 80}
QWEN = {**LLAMA, "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
GEMMA = {**LLAMA, "head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 20}
SWITCH = 40
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}
PHI = {**LLAMA, "pad_token_id": 0, "original_max_position_embeddings": SWITCH}
VARIANTS = {
    "gpt2": ("gpt2", {}),
    "gpt2 scaled by depth": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}),
    "gpt-neo": ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 256}),
    "opt": ("opt", {"ffn_dim": 48}),
    "opt projected, norm last": ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 16, "do_layer_norm_before": False}),
    "smollm2": ("llama", {**LLAMA, "tie_word_embeddings": True, "rope_parameters": {"rope_theta": 1e5}}),
    "llama linear": ("llama", {**LLAMA, "mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "llama3": (
        "llama",
        {**LLAMA, "head_dim": 16, "rope_parameters": {**LLAMA3, "original_max_position_embeddings": 64}},
    ),
    "qwen2": ("qwen2", {**QWEN, "rope_parameters": YARN}),
    "qwen3": ("qwen3", {**QWEN, "head_dim": 16, "attention_bias": True, "tie_word_embeddings": True}),
    "mistral": ("mistral", {**LLAMA, "head_dim": 16, "sliding_window": 20}),
    "ministral": (
        "ministral",
        {**LLAMA, "head_dim": 8, "sliding_window": 20, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        {**GEMMA, "sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "phi3": ("phi3", {**PHI, "sliding_window": 30, "partial_rotary_factor": 0.75, "rope_parameters": LONGROPE}),
    "gpt-neox": ("gpt_neox", {"intermediate_size": 48, "rotary_pct": 0.5}),
    "gpt-neox in series": (
        "gpt_neox",
        {"intermediate_size": 48, "use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True},
    ),
}
TOKENS = np.random.default_rng(0).integers(2, 272, (2, 300))


def their_logits(peer, tokens=TOKENS):
    import torch

    with torch.no_grad():
        return peer.eval()(torch.tensor(tokens)).logits.numpy()


def written(transformers, variant, folder, tiny_folder):
    import torch

    family, settings = copy.deepcopy(VARIANTS[variant])
    torch.manual_seed(0)
    peer = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SHARED, **settings)
    )
    # The initial biases are zero and the scores flat, which would hide most mistakes.
    for weight in peer.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    peer.save_pretrained(folder, max_shard_size="40KB")
    for path in tiny_folder.glob("tokenizer*"):
        shutil.copy(path, folder)
    return peer.eval()
