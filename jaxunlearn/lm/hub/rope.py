"""The rotary positions that a `config.json` describes, in the spelling of transformers 4 or 5."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from jaxunlearn.core.errors import InputError, UnsupportedError, listed, require_count, require_number
from jaxunlearn.nets.rotary import Rotary

Settings: TypeAlias = Mapping[str, Any]

_FIRST_CONTEXT = "original_max_position_embeddings"
_POSITIVE = ("rope_theta", "partial_rotary_factor", "factor", "attention_factor", "low_freq_factor", "high_freq_factor")


def parameters(settings: Settings, theta: str = "rope_theta", share: str = "partial_rotary_factor") -> dict[str, Any]:
    """As transformers 5 has them in `rope_parameters`. Version 4 wrote `theta` and `share` beside `rope_scaling`."""
    rope = {"rope_theta": settings.get(theta, 10_000.0), "partial_rotary_factor": settings.get(share)}
    rope |= settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    rope.setdefault("rope_type", rope.get("type", "default"))
    # Unlike the others, this entry overrides the one inside.
    return rope | ({_FIRST_CONTEXT: settings[_FIRST_CONTEXT]} if _FIRST_CONTEXT in settings else {})


def rotary(rope: Settings, head_size: int, context: int, *, partial: bool = False) -> Rotary:
    """From `parameters`. `partial` says whether the family can turn only a part of each head."""
    rope = {_FIRST_CONTEXT: context} | {name: value for name, value in rope.items() if value is not None}
    kind, share = rope.get("rope_type"), rope.get("partial_rotary_factor", 1)
    if kind not in _SCALINGS:
        raise UnsupportedError(
            f"The rope scaling {kind!r} is not implemented. Use a model with {listed(_SCALINGS, 9)}."
        )
    if nested := [name for name, value in rope.items() if isinstance(value, Mapping)]:
        raise UnsupportedError(
            f"rope_parameters has entries for {listed(nested)}, which is not implemented for this family. "
            "Use a model with the same rope in every layer."
        )
    for name in rope.keys() & _POSITIVE:
        require_number(name, rope[name])
    require_count(_FIRST_CONTEXT, rope[_FIRST_CONTEXT])
    if share != 1 and not partial:
        raise UnsupportedError(
            f"A partial_rotary_factor of {share} is not implemented for this family. Use a model without one."
        )
    if (size := int(head_size * share)) % 2 or not 0 < size <= head_size:
        raise InputError(f"Rotary positions turn pairs of entries, so they cannot cover {size} of {head_size}.")
    return _SCALINGS[kind](rope, tuple(rope["rope_theta"] ** (-at / size) for at in range(0, size, 2)), context)


def _unscaled(rope: Settings, frequencies: tuple[float, ...], context: int) -> Rotary:
    return Rotary(frequencies)


def _linear(rope: Settings, frequencies: tuple[float, ...], context: int) -> Rotary:
    return Rotary(tuple(each / rope["factor"] for each in frequencies))


def _llama3(rope: Settings, frequencies: tuple[float, ...], context: int) -> Rotary:
    """Waves that turned often within the first context keep their length, and slow ones are stretched in full."""
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    turns = (rope[_FIRST_CONTEXT] * each / (2 * math.pi) for each in frequencies)
    return Rotary(_blended(frequencies, [(each - low) / (high - low) for each in turns], rope["factor"]))


def _yarn(rope: Settings, frequencies: tuple[float, ...], context: int) -> Rotary:
    """Peng et al. (2023). As `_llama3`, but the blend is linear in the pair's number, and attention is sharpened."""
    factor, pairs = rope.get("factor", context / rope[_FIRST_CONTEXT]), len(frequencies)
    fast, slow = (
        pairs * math.log(rope[_FIRST_CONTEXT] / (2 * math.pi * turns), rope["rope_theta"])
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    kept = [1 - (pair - fast) / (slow - fast or 1e-3) for pair in range(pairs)]
    above, below = weights if all(weights := (rope.get("mscale", 0), rope.get("mscale_all_dim", 0))) else (1, 0)
    growth = 0.1 * math.log(max(factor, 1))
    gain = rope.get("attention_factor", (1 + above * growth) / (1 + below * growth))
    return Rotary(_blended(frequencies, kept, factor), gain)


def _longrope(rope: Settings, frequencies: tuple[float, ...], context: int) -> Rotary:
    """Ding et al. (2024). Each wave has a stretch for short sequences, and another for those past the first context."""

    def stretched(name: str) -> tuple[float, ...]:
        if len(rope[name]) != len(frequencies):
            raise InputError(f"{name} needs {len(frequencies)} numbers, not {len(rope[name])}.")
        for factor in rope[name]:
            require_number(name, factor)
        return tuple(each / factor for each, factor in zip(frequencies, rope[name], strict=True))

    first = rope[_FIRST_CONTEXT]
    gain = math.sqrt(1 + math.log(max(rope.get("factor", context / first), 1), first))
    return Rotary(stretched("short_factor"), rope.get("attention_factor", gain), first, stretched("long_factor"))


def _blended(frequencies: tuple[float, ...], kept: list[float], factor: float) -> tuple[float, ...]:
    """Each frequency as it is where `kept` is 1 or more, divided by `factor` where it is 0 or less, or in between."""
    shares = (min(max(share, 0), 1) for share in kept)
    return tuple(each * (share + (1 - share) / factor) for each, share in zip(frequencies, shares, strict=True))


_SCALINGS: dict[Any, Callable[[Settings, tuple[float, ...], int], Rotary]] = {
    "default": _unscaled,
    "dynamic": _unscaled,  # it scales only sequences that are longer than the context, and those are refused
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "yarn": _yarn,
}
