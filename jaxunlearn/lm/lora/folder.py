"""A language model's adapter in a folder that PEFT loads."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.errors import InputError, StorageError, UnsupportedError, listed
from jaxunlearn.core.history import History
from jaxunlearn.hub import adapter as peft
from jaxunlearn.hub.folder import ADAPTER, opened_weights, read_json
from jaxunlearn.hub.history import history_documents, with_saved_history
from jaxunlearn.lm.hub.origin import fingerprint, named_weights
from jaxunlearn.lm.hub.weights import layout
from jaxunlearn.lm.lora.adding import attached, base_weights, factors_of, suppressing
from jaxunlearn.lm.lora.forward import projections
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.nets.lora import FACTORS

TASK = "CAUSAL_LM"
_HEADS = (f"{peft.ROOT}lm_head.", f"{peft.ROOT}embed_out.")
_RIGHT_BASE = "Pass base= the model that it was trained on."


def has_stored_base(model: LanguageModel) -> bool:
    """Whether the base is still the checkpoint that was loaded, so that an adapter can name it."""
    return model.origin is not None and model.origin.fingerprint == fingerprint(model.config, base_weights(model))


def written(model: LanguageModel) -> tuple[dict[str, Any], dict[str, Any]]:
    """The documents and the arrays of the adapter. The tokenizer's files are not among them."""
    if model.origin is None or not has_stored_base(model):
        raise InputError(
            "The adapter's base is not a checkpoint as ju.lm.load read it, so no one could load the adapter alone. "
            "Save it merged; or save and load the base before you call with_lora."
        )
    names, (base, revision, digest, suppressed) = projections(model.config), model.origin
    layers = {names[path]: (len(a), scale) for path, (a, _, scale) in factors_of(model).items()}
    settings = peft.AdapterSettings(base, revision, layers)
    documents = {
        ADAPTER: settings.document(TASK, list(names.values()), layout(model.config).transposed),
        peft.BASE: {"sha256": digest, "suppressed": suppressed},
    }
    return documents | history_documents(model, all_weights(model)), named_factors(model)


def opened(base: LanguageModel, folder: Path, digest: str | None = None) -> LanguageModel:
    """The adapter in the folder, on a base that has none. The history is the adapter's own.

    Args:
        digest: The base's `fingerprint`, if it is known.
    """
    names = projections(base.config)
    layers = peft.adapted_layers(peft.read_settings(folder, TASK), list(names.values()))
    if (folder / peft.BASE).exists():
        peft.require_base(folder, digest or fingerprint(base.config, base.params), _RIGHT_BASE)
    sizes, factors = named_weights(base.config, base.params), {}
    with opened_weights(folder) as arrays:
        _require_factors(folder, arrays, layers)
        for path, name in names.items():
            if name in layers:
                (rank, scale), (outputs, inputs) = layers[name], sizes[f"{name}.weight"].shape
                shapes = zip(FACTORS, ((rank, inputs), (outputs, rank)), strict=True)
                a, b = (_factor(arrays, peft.factor_name(name, factor), shape) for factor, shape in shapes)
                factors[path] = a, b, scale
    model = attached(base, factors).replace(history=History(earlier=base.history.tunings))
    if (folder / peft.BASE).exists() and read_json(folder / peft.BASE).get("suppressed"):
        model = suppressing(model)
    return with_saved_history(model, folder, all_weights(model))


def named_factors(model: LanguageModel) -> dict[str, Any]:
    names = projections(model.config)
    return {
        peft.factor_name(names[path], factor): value
        for path, (*pair, _) in factors_of(model).items()
        for factor, value in zip(FACTORS, pair, strict=True)
    }


def all_weights(model: LanguageModel) -> dict[str, Any]:
    """Another lora_alpha in the settings makes another model, too."""
    names = projections(model.config)
    scales = {f"{names[path]}.scale": np.array([scale]) for path, (*_, scale) in factors_of(model).items()}
    return named_weights(model.config, base_weights(model)) | named_factors(model) | scales


def _require_factors(folder: Path, arrays: Any, layers: Any) -> None:
    wanted = {peft.factor_name(name, factor) for name in layers for factor in FACTORS}
    endings = tuple(f".{factor}.weight" for factor in FACTORS)
    if others := [name for name in arrays if not name.endswith(endings) or name.startswith(_HEADS)]:
        raise UnsupportedError(
            f"The adapter in {folder} holds {listed(sorted(others))}. Adapters on the embeddings or on lm_head, and "
            f"weights that replace the base's, are not implemented. {peft.MERGE_IT}"
        )
    faults = [f"has {listed(extra)} for no layer"] if (extra := sorted({*arrays} - wanted)) else []
    faults += [f"lacks {listed(missing)}"] if (missing := sorted(wanted - {*arrays})) else []
    if faults or not wanted:
        raise StorageError(
            f"The adapter in {folder} {' and '.join(faults) or 'has no weights'}, so it is for another base, or for "
            f"other target_modules than {ADAPTER} names. {_RIGHT_BASE}"
        )


def _factor(arrays: Any, name: str, shape: tuple[int, int]) -> jax.Array:
    value = np.asarray(arrays[name])
    if value.shape != shape or not jnp.issubdtype(value.dtype, jnp.floating):
        raise StorageError(
            f"The adapter's {name} is {value.dtype} of shape {value.shape}, not real numbers of shape {shape}. So it "
            f"is for another base, or of another rank than {ADAPTER} says. {_RIGHT_BASE}"
        )
    return jax.device_put(value.astype(np.float32, copy=False))
