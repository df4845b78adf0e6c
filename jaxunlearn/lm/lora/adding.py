"""Giving a language model an adapter, and adding an adapter into its base."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxunlearn.core.errors import InputError, UnsupportedError, listed, require_count, require_number
from jaxunlearn.core.history import is_edited, stamped
from jaxunlearn.core.models.frozen import Frozen
from jaxunlearn.core.models.model import PyTree
from jaxunlearn.hub.weights import Deferred
from jaxunlearn.lm.inference.routing import router_of
from jaxunlearn.lm.lora.forward import AdaptedDecoder, Path, projections
from jaxunlearn.lm.model import LanguageModel, require_language_model
from jaxunlearn.lm.transformer.config import Config
from jaxunlearn.lm.transformer.decoder import abstract
from jaxunlearn.nets import lora

_merged = jax.jit(lora.merged)


def with_lora(
    model: LanguageModel,
    *,
    rank: int,
    key: jax.Array,
    alpha: float | None = None,
    targets: Sequence[str] | None = None,
) -> LanguageModel:
    """The model with a new LoRA adapter (Hu et al., 2022), which starts at zero and is all that trains from now on.

    The base is shared with `model`, and never copied. The result computes the same, so it keeps any guarantee.

    Args:
        alpha: The adapter's product is multiplied by `alpha / rank`, which by default is 2.
        targets: The projections that get a pair of factors, by the ends of their names in the checkpoint, as in
            `["q_proj", "v_proj"]`. By default every linear layer but the output layer does.
    """
    require_language_model(model)
    if router_of(model) is not None:
        raise UnsupportedError("An ensemble of adapters cannot be the base of another adapter. Pass its own base.")
    if has_adapter(model):
        raise UnsupportedError(
            "The model already has an adapter, which ju.train and ju.unlearn go on training. For a new one on top of "
            "it, write it with ju.lm.save(model, folder, merge=True) and load that folder."
        )
    require_count("rank", rank, most=model.config.width)
    require_number("alpha", alpha := 2 * rank if alpha is None else alpha)
    lora.require_key(key)
    base, factors = flatten_dict(model.params), {}
    for number, path in enumerate(_targeted(model.config, targets)):
        a, b = lora.initial(base[*path, "weight"].shape, rank, jax.random.fold_in(key, number))
        factors[path] = a, b, float(alpha / rank)
    return _succeeding(model, attached(model, factors))


def attached(base: LanguageModel, factors: Mapping[Path, tuple[Any, Any, float]]) -> LanguageModel:
    """With A, B and a scale on each of those layers."""
    graph = abstract(base.config)[0].evaluating
    forward = AdaptedDecoder(graph, graph, (), (), tuple((path, factors[path][2]) for path in sorted(factors)))
    params = unflatten_dict({path: dict(zip(lora.FACTORS, each[:2], strict=True)) for path, each in factors.items()})
    return base.replace(params=params, state={"base": Frozen(base.params)}, forward=forward, credit=None)


def suppressing(model: LanguageModel) -> LanguageModel:
    """Marked, if it has an adapter, as one that is not to be saved alone by default."""
    return (
        model.replace(origin=model.origin._replace(suppressed=True)) if has_adapter(model) and model.origin else model
    )


def has_adapter(model: LanguageModel) -> bool:
    return bool(model.state)


def base_weights(model: LanguageModel) -> PyTree:
    return model.state["base"].value if has_adapter(model) else model.params


def factors_of(model: LanguageModel) -> dict[Path, tuple[Any, Any, float]]:
    """What `attached` takes; empty if the model has no adapter."""
    return cast(AdaptedDecoder, model.forward).factors(model.params) if has_adapter(model) else {}


def merged_weights(model: LanguageModel) -> PyTree:
    """Those of a plain model that computes the same. The ones with an adapter are float32, and `Deferred`."""
    weights = flatten_dict(base_weights(model))
    for path, factors in factors_of(model).items():
        weight = weights[*path, "weight"]
        weights[*path, "weight"] = Deferred(weight.shape, np.dtype("float32"), partial(_merged, weight, *factors))
    return unflatten_dict(weights)


def merged(model: LanguageModel) -> LanguageModel:
    """That plain model."""
    if not has_adapter(model):
        return model
    params = jax.tree.map(lambda leaf: leaf.compute() if isinstance(leaf, Deferred) else leaf, merged_weights(model))
    return _succeeding(model, plain(model, params))


def plain(model: LanguageModel, weights: PyTree) -> LanguageModel:
    """With these weights, and no adapter."""
    return model.replace(params=weights, state={}, forward=abstract(model.config)[0], credit=None)


def _succeeding(old: LanguageModel, new: LanguageModel) -> LanguageModel:
    """`new` computes what `old` does, so a guarantee passes to it unless it has lapsed."""
    return new if is_edited(old) else stamped(new)


def _targeted(config: Config, targets: Any) -> list[Path]:
    known = projections(config)
    if targets is None:
        return list(known)
    kinds = listed(sorted({name.rpartition(".")[2] for name in known.values()}), 12)
    if not isinstance(targets, list | tuple | set | frozenset) or not targets:
        raise InputError(f"targets must be a list of names such as {kinds}, not {targets!r}.")
    if unknown := [end for end in targets if not any(f".{name}".endswith(f".{end}") for name in known.values())]:
        raise InputError(f"No projection of this model that takes an adapter is called {listed(unknown)}. Use {kinds}.")
    return [path for path, name in known.items() if any(f".{name}".endswith(f".{end}") for end in targets)]
