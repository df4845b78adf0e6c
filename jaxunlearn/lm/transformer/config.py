"""The shape of a decoder, read from a Hugging Face `config.json`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from jaxunlearn.core.errors import InputError, UnsupportedError, listed, require_count
from jaxunlearn.core.limits import MOST_WIDTH
from jaxunlearn.nets.transformer import MOST_LAYERS, BlockConfig, even_heads

Settings: TypeAlias = Mapping[str, Any]

_MOST_HEAD_SIZE = 2**16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(BlockConfig):
    """Everything in which the architectures differ.

    Attributes:
        family: The `model_type` of the checkpoint.
        context: The most tokens that the model reads at once.
        embedding: The width of the token embeddings, which are projected if it is not `width`.
        windows: For each layer, how many tokens it attends to, the current one included; None is all.
        scales: For each layer, the factor on its attention scores.
        position_offset: The row of the learned table that holds position 0.
        tied: Whether the output layer is the embedding table.
    """

    family: str
    vocabulary: int
    context: int
    embedding: int
    windows: tuple[int | None, ...]
    scales: tuple[float, ...]
    tied: bool
    position_offset: int = 0
    final_norm: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("vocabulary", "context", "embedding", "layers"):
            require_count(name, getattr(self, name), most=MOST_WIDTH)
        for window in self.windows:
            require_count("window_size", 1 if window is None else window, most=MOST_WIDTH)

    @property
    def layers(self) -> int:
        return len(self.windows)


def read(settings: Settings) -> Config:
    family = settings.get("model_type")
    if not isinstance(family, str) or family not in _READERS:
        raise UnsupportedError(
            f"The architecture {family!r} is not implemented. Use a model whose model_type is {listed(_READERS)}."
        )
    if settings.get("quantization_config"):
        raise UnsupportedError("The model is quantised, so it cannot be trained. Use its floating-point original.")
    try:
        for name in settings.keys() & {"n_layer", "num_layers", "num_hidden_layers"}:
            require_count(name, settings[name], most=MOST_LAYERS)
        config = _READERS[family](settings)
        _require_served(settings, config)
        return config
    except KeyError as error:
        raise InputError(f"config.json lacks {error}, which a {family!r} model needs. Restore the file.") from error
    except (AttributeError, OverflowError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"config.json does not describe a {family!r} model ({error}). Restore the file.") from error


def _require_served(settings: Settings, config: Config) -> None:
    """transformers heeds these in any family, in its attention or its cache, or in its choice of files."""
    windows = ("sliding_window", "attention_chunk_size")
    found = [name for name in windows if (settings.get(name) or config.context) < config.context]
    found += ["is_causal"] * (not settings.get("is_causal", True))
    found += ["layer_types"] * bool(set(settings.get("layer_types") or ()) - {"full_attention"})
    found += [name for name in ("add_cross_attention", "transformers_weights") if settings.get(name)]
    # A second name for a size overrides the first.
    sizes = {"num_attention_heads": config.heads, "max_position_embeddings": config.context}
    found += [name for name, size in sizes.items() if settings.get(name, size) != size]
    if found:
        raise UnsupportedError(
            f"config.json sets {listed(found)}, which is not implemented for a {config.family!r} model. "
            "Use a model without it."
        )


def _plain(family: str, settings: Settings, width: int, heads: int) -> dict[str, Any]:
    """What the families with learned positions and a key for each head have in common."""
    return {
        **even_heads(width, heads),
        "family": family,
        "vocabulary": settings["vocab_size"],
        "epsilon": 1e-5 if family == "opt" else settings.get("layer_norm_epsilon", 1e-5),
        "tied": settings.get("tie_word_embeddings", True),
    }


def _gpt2(settings: Settings) -> Config:
    width, heads, layers = settings["n_embd"], settings["n_head"], settings["n_layer"]
    scale = (width // heads) ** -0.5 if settings.get("scale_attn_weights", True) else 1.0
    by_depth = settings.get("scale_attn_by_inverse_layer_idx", False)
    return Config(
        **_plain("gpt2", settings, width, heads),
        context=settings["n_positions"],
        embedding=width,
        inner=settings.get("n_inner") or 4 * width,
        windows=(None,) * layers,
        scales=tuple(scale / (layer + 1) if by_depth else scale for layer in range(layers)),
        activation=settings.get("activation_function", "gelu_new"),
    )


def _gpt_neo(settings: Settings) -> Config:
    width, layers = settings["hidden_size"], settings["num_layers"]
    lengths = (len(pattern) * max(repeats, 0) for pattern, repeats in settings["attention_types"])
    require_count("The number of layers in attention_types", sum(lengths), most=MOST_LAYERS)
    kinds = [kind for pattern, repeats in settings["attention_types"] for kind in pattern * repeats]
    if len(kinds) != layers or set(kinds) - {"global", "local"}:
        raise InputError(f"attention_types must give 'global' or 'local' for {layers} layers, not {listed(kinds)}.")
    return Config(
        **_plain("gpt_neo", settings, width, settings["num_heads"]),
        context=settings["max_position_embeddings"],
        embedding=width,
        inner=settings.get("intermediate_size") or 4 * width,
        windows=tuple(settings.get("window_size", 256) if kind == "local" else None for kind in kinds),
        scales=(1.0,) * layers,  # it was trained without the usual 1/√d
        activation=settings.get("activation_function", "gelu_new"),
        query_bias=False,
    )


def _opt(settings: Settings) -> Config:
    width, heads, layers = settings["hidden_size"], settings["num_attention_heads"], settings["num_hidden_layers"]
    norm_first, bias = settings.get("do_layer_norm_before", True), settings.get("enable_bias", True)
    return Config(
        **_plain("opt", settings, width, heads),
        context=settings["max_position_embeddings"],
        embedding=settings.get("word_embed_proj_dim") or width,
        inner=settings["ffn_dim"],
        windows=(None,) * layers,
        scales=((width // heads) ** -0.5,) * layers,
        activation=settings.get("activation_function", "relu"),
        position_offset=2,
        norm_first=norm_first,
        final_norm=norm_first and not settings.get("_remove_final_layer_norm", False),
        affine_norm=settings.get("layer_norm_elementwise_affine", True),
        query_bias=bias,
        output_bias=bias,
        mlp_bias=bias,
    )


def _llama(settings: Settings) -> Config:
    width, heads, layers = settings["hidden_size"], settings["num_attention_heads"], settings["num_hidden_layers"]
    head_size = settings.get("head_dim") or width // heads
    require_count("head_dim", head_size, most=_MOST_HEAD_SIZE)
    return Config(
        family="llama",
        vocabulary=settings["vocab_size"],
        context=settings["max_position_embeddings"],
        width=width,
        embedding=width,
        inner=settings["intermediate_size"],
        heads=heads,
        groups=settings.get("num_key_value_heads") or heads,
        head_size=head_size,
        windows=(None,) * layers,
        scales=(head_size**-0.5,) * layers,
        activation=settings.get("hidden_act", "silu"),
        epsilon=settings.get("rms_norm_eps", 1e-6),
        tied=settings.get("tie_word_embeddings", False),
        frequencies=_frequencies(settings, head_size),
        gated=True,
        rms_norm=True,
        query_bias=settings.get("attention_bias", False),
        output_bias=settings.get("attention_bias", False),
        mlp_bias=settings.get("mlp_bias", False),
    )


def _frequencies(settings: Settings, head_size: int) -> tuple[float, ...]:
    # transformers 4 wrote rope_theta beside rope_scaling; transformers 5 puts both in rope_parameters.
    rope = {**settings, **(settings.get("rope_scaling") or settings.get("rope_parameters") or {})}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        raise UnsupportedError(
            f"The rope scaling {kind!r} is not implemented. Use a model with none, or with 'linear' or 'llama3'."
        )
    if (share := rope.get("partial_rotary_factor")) not in (None, 1):
        raise UnsupportedError(f"A partial_rotary_factor of {share} is not implemented. Use a model without one.")

    def scaled(frequency: float) -> float:
        if kind != "llama3":
            return frequency / rope["factor"] if kind == "linear" else frequency
        # Waves that turned often within the first context keep their length, and slow ones are stretched in full.
        turns = rope["original_max_position_embeddings"] * frequency / (2 * math.pi)
        kept = min(max((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0), 1)
        return frequency * (kept + (1 - kept) / rope["factor"])

    return tuple(scaled(rope.get("rope_theta", 10_000.0) ** (-at / head_size)) for at in range(0, head_size, 2))


_READERS = {"gpt2": _gpt2, "gpt_neo": _gpt_neo, "opt": _opt, "llama": _llama}
