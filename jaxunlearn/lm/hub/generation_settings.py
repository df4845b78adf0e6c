"""What a checkpoint's `generation_config.json`, or else its `config.json`, says about generating."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxunlearn.core.errors import InputError, require_count, require_number

# Each setting that changes what transformers writes and is not implemented, with the value at which it does nothing.
_ALWAYS: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale"), 1),
    "encoder_repetition_penalty": 1,
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("penalty_alpha", "token_healing", "force_bos_token_to_be_generated"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints", "dola_layers")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "max_time")),
}
_SAMPLING: dict[str, Any] = {"min_p": 0, "top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
# The arguments of `generate` take the place of these.
_GIVEN = ("do_sample", "temperature", "max_length", "max_new_tokens")
_APPLIED = ("bos_token_id", "eos_token_id", "top_k", "top_p", "repetition_penalty")
NAMES = (*_APPLIED, "pad_token_id", *_ALWAYS, *_SAMPLING, *_GIVEN)


class GenerationSettings(NamedTuple):
    """
    Attributes:
        bos_id: What an empty prompt stands for.
        ends: The ids that end a text.
        refused, refused_in_sampling: The settings that are in force and not implemented.
    """

    bos_id: int | None = None
    ends: tuple[int, ...] = ()
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    refused: tuple[str, ...] = ()
    refused_in_sampling: tuple[str, ...] = ()


def read(settings: Mapping[str, Any]) -> GenerationSettings:
    first, last, top_k, top_p, penalty = map(settings.get, _APPLIED)
    ends = tuple(last) if isinstance(last, list) else () if last is None else (last,)
    try:
        # Some checkpoints write -1 for a token that they do not have.
        for name, value in (("bos_token_id", first), *(("eos_token_id", end) for end in ends)):
            require_count(name, -1 if value is None and name == "bos_token_id" else value, least=-1)
        require_count("top_k", top_k or 0, least=0)
        require_number("top_p", top_p or 0, zero=True)
        require_number("repetition_penalty", 1 if penalty is None else penalty)
    except InputError as error:
        raise InputError(f"The model's generation settings are not valid: {error} Restore its files.") from error

    def in_force(neutral: Mapping[str, Any]) -> tuple[str, ...]:
        return tuple(name for name in neutral if settings.get(name) not in (None, [], neutral[name]))

    return GenerationSettings(
        None if first == -1 else first,
        tuple(end for end in ends if end >= 0),
        top_k or None,
        top_p if top_p is not None and top_p < 1 else None,
        None if penalty == 1 else penalty,
        in_force(_ALWAYS),
        in_force(_SAMPLING),
    )
