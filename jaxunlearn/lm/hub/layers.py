"""The parts of a decoder's shape that a `config.json` gives by a rule: its heads, and each layer's attention."""

from collections.abc import Callable

from jaxunlearn.core.errors import InputError, UnsupportedError, listed, require_count, require_number
from jaxunlearn.lm.hub import rope
from jaxunlearn.lm.hub.rope import Settings
from jaxunlearn.nets.rotary import Rotary
from jaxunlearn.nets.transformer import MOST_LAYERS, even_heads

FULL, SLIDING = "full_attention", "sliding_attention"
_MOST_HEAD_SIZE = 2**16


def even_head_size(settings: Settings) -> int:
    size = even_heads(settings["hidden_size"], settings["num_attention_heads"])["head_size"]
    require_count("The size of a head", size, most=_MOST_HEAD_SIZE)
    return size


def head_size(settings: Settings) -> int:
    size = settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]
    require_count("head_dim", size, most=_MOST_HEAD_SIZE)
    return size


def groups(settings: Settings) -> int:
    return settings["num_key_value_heads"] or settings["num_attention_heads"]


def inner(name: str) -> Callable[[Settings], int]:
    return lambda settings: settings[name] or 4 * settings["hidden_size"]


def gpt2_scales(settings: Settings) -> tuple[float, ...]:
    scale = even_head_size(settings) ** -0.5 if settings["scale_attn_weights"] else 1.0
    by_depth = settings["scale_attn_by_inverse_layer_idx"]
    return tuple(scale / (layer + 1) if by_depth else scale for layer in range(settings["num_hidden_layers"]))


def gemma_scale(settings: Settings) -> float:
    require_number("query_pre_attn_scalar", settings["query_pre_attn_scalar"])
    return settings["query_pre_attn_scalar"] ** -0.5


def gpt_neo_windows(settings: Settings) -> tuple[int | None, ...]:
    layers, runs = settings["num_hidden_layers"], settings["attention_types"]
    lengths = (len(pattern) * max(repeats, 0) for pattern, repeats in runs)
    require_count("The number of layers in attention_types", sum(lengths), most=MOST_LAYERS)
    kinds = [kind for pattern, repeats in runs for kind in pattern * repeats]
    if len(kinds) != layers or set(kinds) - {"global", "local"}:
        raise InputError(f"attention_types must give 'global' or 'local' for {layers} layers, not {listed(kinds)}.")
    return tuple(settings["window_size"] if kind == "local" else None for kind in kinds)


def mistral_windows(settings: Settings) -> tuple[int | None, ...]:
    return _windows(settings, settings["sliding_window"], lambda layer: settings["sliding_window"] is not None)


def qwen_windows(settings: Settings) -> tuple[int | None, ...]:
    window = settings["sliding_window"] if settings["use_sliding_window"] else None
    return _windows(settings, window, lambda layer: window is not None and layer >= settings["max_window_layers"])


def gemma2_windows(settings: Settings) -> tuple[int | None, ...]:
    return _windows(settings, settings["sliding_window"], lambda layer: layer % 2 == 0)


def gemma3_windows(settings: Settings) -> tuple[int | None, ...]:
    require_count("sliding_window_pattern", period := settings.get("sliding_window_pattern", 6))
    return _windows(settings, settings["sliding_window"], lambda layer: (layer + 1) % period != 0)


def _windows(settings: Settings, window: int | None, slides: Callable[[int], bool]) -> tuple[int | None, ...]:
    """`slides` is the family's rule, for a file that does not list its `layer_types`."""
    layers = settings["num_hidden_layers"]
    kinds = settings.get("layer_types") or [SLIDING if slides(layer) else FULL for layer in range(layers)]
    if len(kinds) != layers:
        raise InputError(f"layer_types has {len(kinds)} entries for {layers} layers.")
    if SLIDING in kinds and window is None:
        raise InputError(f"layer_types has {SLIDING!r}, but no sliding_window is in use.")
    return tuple(window if kind == SLIDING else None for kind in kinds)


def rotary(settings: Settings) -> Rotary:
    return rope.rotary(rope.parameters(settings), head_size(settings), settings["max_position_embeddings"])


def gpt_neox_rotary(settings: Settings) -> Rotary:
    own = rope.parameters(settings, "rotary_emb_base", "rotary_pct")
    return rope.rotary(own, even_head_size(settings), settings["max_position_embeddings"], partial=True)


def phi3_rotary(settings: Settings) -> Rotary:
    own = rope.parameters(settings)
    if own["rope_type"] in ("su", "yarn"):  # what its first checkpoints called LongRoPE
        own["rope_type"] = "longrope"
    return rope.rotary(own, head_size(settings), settings["max_position_embeddings"], partial=True)


def gemma3_rotaries(settings: Settings) -> tuple[Rotary, ...]:
    """Layers with a window have a base of their own, and `rope_scaling` is for the others."""
    given, scaling = settings.get("rope_parameters") or {}, settings.get("rope_scaling") or {}
    if given.keys() - {FULL, SLIDING} or (scaling and "rope_type" not in scaling):
        raise UnsupportedError(
            f"A Gemma 3 model needs its rope_parameters under {FULL!r} and {SLIDING!r}, and a rope_type in any "
            "rope_scaling. Releases of transformers differ on other forms, so write it in that one."
        )

    def of(kind: str, theta: str, scaling: Settings) -> Rotary:
        # transformers does not look for `truncate` in the parameters of one kind of layer.
        own = {**(given.get(kind) or {}), **scaling, "truncate": True}
        own = rope.parameters({"rope_theta": settings[theta], "rope_parameters": own})
        own["partial_rotary_factor"] = own["partial_rotary_factor"] or settings.get("partial_rotary_factor")
        return rope.rotary(own, head_size(settings), settings["max_position_embeddings"])

    full, sliding = of(FULL, "rope_theta", scaling), of(SLIDING, "rope_local_base_freq", {})
    return tuple(full if window is None else sliding for window in gemma3_windows(settings))
