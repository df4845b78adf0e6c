"""A text classifier's adapter and head in PEFT's files."""

from pathlib import Path
from typing import Any

import jax
from flax import nnx

from jaxunlearn.core.errors import StorageError, UnsupportedError, listed, require_count, require_number
from jaxunlearn.core.limits import MOST_WIDTH
from jaxunlearn.core.models import frozen
from jaxunlearn.hub.folder import ADAPTER, opened_weights, read_json
from jaxunlearn.hub.weights import WeightMap
from jaxunlearn.nets import lora
from jaxunlearn.pretrained.backbone import Backbone
from jaxunlearn.pretrained.tuned.heads import kind_of
from jaxunlearn.pretrained.tuned.model import Adapter, Classifier, Network
from jaxunlearn.training.digests import digest_of

WEIGHTS = "adapter_model.safetensors"
# What PEFT does not record of the base.
_BASE = "jaxunlearn_base.json"
_ROOT = "base_model.model."


def written(model: Classifier, adapter: Adapter) -> tuple[dict[str, Any], dict[str, Any]]:
    """The documents and the arrays of its folder."""
    backbone, network = model.reader.backbone, model.to_nnx()
    kind = kind_of(backbone.config)
    layers = [
        backbone.weight_map.name(f"{path}/weight").removesuffix(".weight") for path in lora.adapters(network.encoder)
    ]
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS",
        "base_model_name_or_path": adapter.base,
        "revision": adapter.revision,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "target_modules": layers,
        # PEFT wraps RoBERTa's two layers as the one module that holds them.
        "modules_to_save": sorted(
            {name.removeprefix(kind.root).partition(".")[0] for name in kind.weight_map.names.values()}
        ),
    }
    base = {"sha256": _digest(model), "tuned": adapter.tuned}
    return {ADAPTER: settings, _BASE: base}, _weight_map(network, backbone).write(model.params)


def read_settings(folder: Path) -> tuple[Adapter, str]:
    """With the hash of the base."""
    if not (folder / _BASE).exists():
        raise UnsupportedError(
            f"{folder} holds an adapter that ju.pretrained.save did not write. Merge it with PEFT's merge_and_unload, "
            "and save that model to a new folder."
        )
    settings, base = read_json(folder / ADAPTER), read_json(folder / _BASE)
    if changed := [name for name in ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern") if settings.get(name)]:
        raise UnsupportedError(
            f"{ADAPTER} sets {listed(changed)}, which is not implemented. Merge the adapter in PEFT."
        )
    try:
        values = (settings[name] for name in ("r", "lora_alpha", "base_model_name_or_path", "revision"))
        adapter, digest = Adapter._make((*values, bool(base["tuned"]))), base["sha256"]
    except KeyError as error:
        raise StorageError(f"The adapter's settings in {folder} lack {error}. Restore them.") from error
    require_count("The adapter's r", adapter.rank, most=MOST_WIDTH)
    require_number("The adapter's lora_alpha", adapter.alpha)
    return adapter, digest


def fill(network: Network, backbone: Backbone, folder: Path) -> None:
    params = lora.Adapted.of(network, ["head"])[1]
    with opened_weights(folder, WEIGHTS) as arrays:
        nnx.update(network, _weight_map(network, backbone).read(params, arrays))


def require_base(model: Classifier, digest: str, folder: Path) -> None:
    if _digest(model) != digest:
        raise StorageError(
            f"The base that {folder / ADAPTER} names has other weights than the adapter was trained on. Set "
            "base_model_name_or_path and revision there to the checkpoint as it was."
        )


def _digest(model: Classifier) -> str:
    return digest_of(jax.tree.leaves(frozen.parts(model.state)))


def _weight_map(network: Network, backbone: Backbone) -> WeightMap:
    kind = kind_of(backbone.config)
    names = {f"head/{ours}": _ROOT + theirs for ours, theirs in kind.weight_map.names.items()}
    for layer in {path.rpartition("/")[2] for path in lora.adapters(network.encoder)}:
        theirs = _ROOT + kind.root + backbone.weight_map.names[f"blocks/*/{layer}"]
        names |= {f"encoder/blocks/*/{layer}/{factor}": f"{theirs}.{factor}.weight" for factor in lora.FACTORS}
    return WeightMap(names)
