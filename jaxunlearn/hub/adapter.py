"""A LoRA adapter in PEFT's files, with the record of its base that PEFT does not keep."""

import dataclasses
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from jaxunlearn.core.errors import InputError, StorageError, UnsupportedError, require_count, require_number
from jaxunlearn.core.limits import MOST_WIDTH
from jaxunlearn.hub.folder import ADAPTER, read_json
from jaxunlearn.hub.patterns import Patterns

BASE = "jaxunlearn_base.json"
# It begins the name of every array.
ROOT = "base_model.model."
MERGE_IT = "Merge it with PEFT's merge_and_unload, and save that model to a new folder."

_READ = """
    alpha_pattern base_model_name_or_path exclude_modules layers_pattern layers_to_transform lora_alpha r rank_pattern
    revision target_modules use_rslora
"""
# These act only in PEFT's own training, or together with an option that is refused. PEFT corrects `fan_in_fan_out`.
_INERT = """
    auto_mapping ensure_weight_tying eva_config fan_in_fan_out inference_mode lora_dropout megatron_core peft_version
    qalora_group_size runtime_config
"""
_DEFAULTS: dict[str, Any] = {"r": 8, "lora_alpha": 8, "base_model_name_or_path": None, "revision": None}
_UNSET: tuple[Any, ...] = (None, False, [], {})
# Other ways to start an adapter also change its base, or how it is applied.
_SERVED = {"bias": (None, "none"), "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal")}


@dataclasses.dataclass(frozen=True)
class AdapterSettings:
    """
    Attributes:
        layers: The rank and the scale of each layer with an adapter, by its name in the checkpoint.
        whole: The modules that are stored whole, in place of the base's.
    """

    base: str | None
    revision: str | None
    layers: Mapping[str, tuple[int, float]]
    whole: Collection[str] = ()

    def document(self, task: str, known: Collection[str] = (), transposed: bool = False) -> dict[str, Any]:
        """If the layers are all those of their kinds among the `known`, it names just the kinds, as servers expect."""
        kinds = {name.rpartition(".")[2] for name in self.layers}
        by_kind = {name for name in known if name.rpartition(".")[2] in kinds} == set(self.layers)
        ranks = {name: rank for name, (rank, _) in self.layers.items()}
        alphas = {name: _plain_number(rank * scale) for name, (rank, scale) in self.layers.items()}
        rank, alpha = (Counter(each.values()).most_common(1)[0][0] for each in (ranks, alphas))
        return {
            "peft_type": "LORA",
            "task_type": task,
            "base_model_name_or_path": self.base,
            "revision": self.revision,
            "r": rank,
            "lora_alpha": alpha,
            "rank_pattern": {name: own for name, own in ranks.items() if own != rank},
            "alpha_pattern": {name: own for name, own in alphas.items() if own != alpha},
            "fan_in_fan_out": transposed,
            "target_modules": sorted(kinds) if by_kind else list(self.layers),
            "modules_to_save": sorted(self.whole) or None,
        }


def read_settings(folder: Path, task: str, also: Collection[str] = ()) -> dict[str, Any]:
    """With PEFT's defaults. An option that is set, known to us or not, is refused unless it is served or in `also`."""
    settings = _DEFAULTS | read_json(folder / ADAPTER)
    served = _SERVED | {"peft_type": ("LORA",), "task_type": (task, None)}
    passed = {*_READ.split(), *_INERT.split(), *also}
    found = {name: value for name, value in ({"peft_type": None} | settings).items() if name not in passed}
    if refused := [name for name, value in found.items() if value not in served.get(name, _UNSET)]:
        named = ", ".join(f"{name!r:.60} to {found[name]!r:.80}" for name in refused[:5])
        raise UnsupportedError(f"{folder / ADAPTER} sets {named}, which is not implemented. {MERGE_IT}")
    return settings


def adapted_layers(settings: Mapping[str, Any], known: Collection[str]) -> dict[str, tuple[int, float]]:
    """Those of the `known` to which PEFT would give an adapter, with its rank and its scale."""
    try:
        layers, patterns = {}, Patterns()
        for name in (name for name in known if _is_target(patterns, settings, name)):
            rank = _by_pattern(patterns, settings.get("rank_pattern"), name, settings["r"])
            alpha = _by_pattern(patterns, settings.get("alpha_pattern"), name, settings["lora_alpha"])
            require_count("r", rank, most=MOST_WIDTH)
            require_number("lora_alpha", alpha, zero=True)
            layers[name] = rank, alpha / (rank**0.5 if settings.get("use_rslora") else rank)
    except (AttributeError, InputError, OverflowError, RecursionError, TimeoutError, TypeError, re.error) as error:
        raise StorageError(f"{ADAPTER} does not describe a LoRA adapter ({error}). Restore the file.") from error
    return layers


def factor_name(layer: str, factor: str) -> str:
    return f"{ROOT}{layer}.{factor}.weight"


def require_base(folder: Path, digest: str, remedy: str) -> None:
    """Only an adapter that we wrote can tell."""
    if (folder / BASE).exists() and read_json(folder / BASE).get("sha256") != digest:
        raise StorageError(
            f"The adapter in {folder} is for another base: this one has other weights than it was trained on. {remedy}"
        )


def _is_target(patterns: Patterns, settings: Mapping[str, Any], name: str) -> bool:
    targets, numbers = settings.get("target_modules"), settings.get("layers_to_transform")
    if _is_named(patterns, settings.get("exclude_modules") or [], name):
        return False
    if targets is None:
        raise InputError("it has no target_modules")
    if isinstance(targets, str):
        return targets.lower() == "all-linear" or _is_named(patterns, targets, name)
    if name in targets or numbers in (None, []):
        return _is_named(patterns, targets, name)
    lists = settings.get("layers_pattern") or [r"[^.]+\.[^.]*"]
    matches = (patterns.match(rf"(?:^|.*?\.){each}\.(?P<at>\d+)\.", name) for each in _as_list(lists))
    found = next(filter(None, matches), None)
    return _is_named(patterns, targets, name) and found is not None and int(found["at"]) in _as_list(numbers)


def _is_named(patterns: Patterns, names: str | list[str], name: str) -> bool:
    """One string is a regular expression, and a list holds the ends of names."""
    if isinstance(names, str):
        return patterns.match(names, name, whole=True) is not None
    return any(f".{name}".endswith(f".{end}") for end in names)


def _by_pattern(patterns: Patterns, values: Mapping[str, Any] | None, name: str, default: Any) -> Any:
    found = (value for end, value in (values or {}).items() if patterns.match(rf"(.*\.)?({end})$", name))
    return next(found, default)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _plain_number(value: float) -> float:
    """Without the rounding of alpha / rank · rank."""
    return round(value) if abs(value - round(value)) < 1e-12 * value else value
