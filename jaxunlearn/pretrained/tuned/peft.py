"""A text classifier's adapter and head in PEFT's files."""

from pathlib import Path
from typing import Any

import jax
from flax import nnx

from jaxunlearn.core.errors import StorageError, UnsupportedError, listed, require_count, require_number
from jaxunlearn.core.limits import MOST_WIDTH
from jaxunlearn.core.models import frozen
from jaxunlearn.hub.adapter import BASE, MERGE_IT, ROOT, AdapterSettings, factor_name, read_settings, require_base
from jaxunlearn.hub.folder import ADAPTER, opened_weights, read_json
from jaxunlearn.hub.weights import WeightMap
from jaxunlearn.nets import lora
from jaxunlearn.pretrained.backbone import Backbone
from jaxunlearn.pretrained.tuned.heads import kind_of
from jaxunlearn.pretrained.tuned.model import Adapter, Classifier, Network
from jaxunlearn.training.digests import digest_of

_TASK = "SEQ_CLS"


def written(model: Classifier, adapter: Adapter) -> tuple[dict[str, Any], dict[str, Any]]:
    """The documents and the arrays of its folder."""
    backbone, network = model.reader.backbone, model.to_nnx()
    kind = kind_of(backbone.config)
    # PEFT wraps RoBERTa's two layers as the one module that holds them.
    whole = {name.removeprefix(kind.root).partition(".")[0] for name in kind.weight_map.names.values()}
    layers = dict.fromkeys(_layers(network, backbone), (adapter.rank, adapter.alpha / adapter.rank))
    settings = AdapterSettings(adapter.base, adapter.revision, layers, whole).document(_TASK)
    base = {"sha256": _digest(model), "tuned": adapter.tuned}
    return {ADAPTER: settings, BASE: base}, _weight_map(network, backbone).write(model.params)


def read_adapter(folder: Path) -> Adapter:
    if not (folder / BASE).exists():
        raise UnsupportedError(f"{folder} holds an adapter that ju.pretrained.save did not write. {MERGE_IT}")
    settings = read_settings(folder, _TASK, also=["modules_to_save"])
    if changed := [name for name in ("use_rslora", "rank_pattern", "alpha_pattern") if settings.get(name)]:
        raise UnsupportedError(f"{ADAPTER} sets {listed(changed)}, which is not implemented. {MERGE_IT}")
    try:
        values = (settings[name] for name in ("r", "lora_alpha", "base_model_name_or_path", "revision"))
        adapter = Adapter._make((*values, bool(read_json(folder / BASE)["tuned"])))
    except KeyError as error:
        raise StorageError(f"The adapter's settings in {folder} lack {error}. Restore them.") from error
    require_count("The adapter's r", adapter.rank, most=MOST_WIDTH)
    require_number("The adapter's lora_alpha", adapter.alpha)
    return adapter


def fill(network: Network, backbone: Backbone, folder: Path) -> None:
    params = lora.Adapted.of(network, ["head"])[1]
    with opened_weights(folder) as arrays:
        nnx.update(network, _weight_map(network, backbone).read(params, arrays))


def require_own_base(model: Classifier, folder: Path) -> None:
    remedy = f"Set base_model_name_or_path and revision in {ADAPTER} to the checkpoint as it was."
    require_base(folder, _digest(model), remedy)


def _layers(network: Network, backbone: Backbone) -> list[str]:
    return [backbone.weight_map.name(path) for path in lora.adapters(network.encoder)]


def _digest(model: Classifier) -> str:
    return digest_of(jax.tree.leaves(frozen.parts(model.state)))


def _weight_map(network: Network, backbone: Backbone) -> WeightMap:
    kind = kind_of(backbone.config)
    names = {f"head/{ours}": ROOT + theirs for ours, theirs in kind.weight_map.names.items()}
    for layer in {path.rpartition("/")[2] for path in lora.adapters(network.encoder)}:
        theirs = kind.root + backbone.weight_map.names[f"blocks/*/{layer}"]
        names |= {f"encoder/blocks/*/{layer}/{factor}": factor_name(theirs, factor) for factor in lora.FACTORS}
    return WeightMap(names)
