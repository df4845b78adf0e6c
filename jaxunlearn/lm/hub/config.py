"""Reading a decoder's shape from a Hugging Face `config.json`. What would change the maths is applied or refused."""

from typing import Any

from jaxunlearn.core.errors import InputError, UnsupportedError, listed, require_count
from jaxunlearn.lm.hub.families import FAMILIES, Family
from jaxunlearn.lm.hub.layers import FULL, SLIDING
from jaxunlearn.lm.hub.rope import Settings
from jaxunlearn.lm.transformer.config import Config
from jaxunlearn.nets.transformer import MOST_LAYERS

_BY_LAYER = ("windows", "scales", "rotaries")
# transformers heeds these in any family, in its attention or in its choice of files.
_REFUSED = ("add_cross_attention", "per_layer_config", "transformers_weights")


def read(settings: Settings) -> Config:
    name = settings.get("model_type")
    if name == "gemma3":
        raise UnsupportedError(
            "The architecture 'gemma3' also reads images, which is not implemented. Save its language model alone, "
            "as a 'gemma3_text' model: docs/lm_models.md shows how."
        )
    if not isinstance(name, str) or name not in FAMILIES:
        raise UnsupportedError(
            f"The architecture {name!r} is not implemented. "
            f"Use a model whose model_type is {listed(FAMILIES, len(FAMILIES))}."
        )
    if settings.get("quantization_config"):
        raise UnsupportedError("The model is quantised, so it cannot be trained. Use its floating-point original.")
    family = FAMILIES[name]
    try:
        config = Config(family=name, **_shape(family, _completed(family, settings)))
        unserved = _unserved(family, settings, config)
    except KeyError as error:
        raise InputError(f"config.json lacks {error}, which a {name!r} model needs. Restore the file.") from error
    except (AttributeError, OverflowError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"config.json does not describe a {name!r} model ({error}). Restore the file.") from error
    if unserved:
        raise UnsupportedError(
            f"config.json sets {listed(unserved)}, which is not implemented for a {name!r} model. "
            "Use a model without it."
        )
    return config


def _completed(family: Family, settings: Settings) -> dict[str, Any]:
    """With the family's defaults, and under the usual names."""
    for name in settings.keys() & {"n_layer", "num_layers", "num_hidden_layers"}:
        require_count(name, settings[name], most=MOST_LAYERS)
    for name, default in family.defaults.items():
        # The text "false" would count as true.
        if isinstance(default, bool) and settings.get(name) not in (True, False, None):
            raise InputError(f"{name} must be true or false, not {settings[name]!r}.")
    own = {usual: settings[name] for name, usual in family.aliases.items() if name in settings}
    return {**family.defaults, **settings, **own}


def _shape(family: Family, settings: Settings) -> dict[str, Any]:
    shape = {
        field: settings[source] if isinstance(source, str) else source(settings) if callable(source) else source
        for field, source in family.shape.items()
    }
    layers = settings["num_hidden_layers"]
    return shape | {field: (shape[field],) * layers for field in _BY_LAYER if not isinstance(shape[field], tuple)}


def _unserved(family: Family, settings: Settings, config: Config) -> list[str]:
    found = [name for name in (*_REFUSED, *family.refused) if settings.get(name)]
    found += ["is_causal"] * (not settings.get("is_causal", True))
    # The cache of transformers heeds these, even in a family whose attention does not.
    has_window = "sliding_window" in family.defaults
    windows = ["attention_chunk_size", *([] if has_window else ["sliding_window"])]
    found += [name for name in windows if (settings.get(name) or config.context) < config.context]
    kinds = [SLIDING if has_window and window else FULL for window in config.windows]
    found += ["layer_types"] * ((settings.get("layer_types") or kinds) != kinds)
    # Of two names for a size, transformers takes the usual one in some places and the family's own in others.
    both = [(name, usual) for name, usual in family.aliases.items() if name in settings and usual in settings]
    return found + [usual for name, usual in both if settings[name] != settings[usual]]
