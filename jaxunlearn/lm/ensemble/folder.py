"""A routed model's folder: a PEFT adapter in a subfolder for each shard, and the router beside them.

The top has neither settings nor weights, so no library can take one adapter, or the bare base, for the model.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxunlearn.core.errors import InputError, StorageError
from jaxunlearn.core.extras import require_extra
from jaxunlearn.core.models.model import Model
from jaxunlearn.hub.folder import ADAPTER, ADAPTER_WEIGHTS
from jaxunlearn.hub.history import history_documents, with_saved_history
from jaxunlearn.hub.writing import write_files
from jaxunlearn.lm.ensemble.model import Routed
from jaxunlearn.lm.hub.origin import fingerprint
from jaxunlearn.lm.inference.routing import BUCKETS, Router
from jaxunlearn.lm.lora import folder as adapters
from jaxunlearn.lm.model import LanguageModel

ROUTER = "router.safetensors"
_README = f"""\
This model is several LoRA adapters on one base, and `{ROUTER}` chooses the one that answers each prompt. No
adapter is the model by itself, so `from_pretrained` refuses this folder. Open it with `jaxunlearn.lm.load`, or serve it
with transformers and PEFT as `docs/lm_exact.md` in jaxunlearn shows.
"""


def write(model: Routed, guaranteed: Model, folder: Any, text_documents: Mapping[str, Any]) -> None:
    """`guaranteed` is the same model with its history, which an ensemble keeps for itself."""
    members = {_subfolder(shard): model.member(shard) for shard in model.params}
    if not adapters.has_stored_base(first := next(iter(members.values()))):
        raise InputError(
            "The adapters' base is not a checkpoint as ju.lm.load read it, so no one could load them. Save the base "
            "with ju.lm.save, and open the ensemble with a recipe that builds on that folder."
        )
    settings = adapters.written(first)[0]
    documents = {f"{name}/{file}": content for name in members for file, content in settings.items()}
    documents |= {**text_documents, "README.md": _README.encode()} | history_documents(guaranteed, _all_weights(model))
    arrays = {f"{name}/{ADAPTER_WEIGHTS}": adapters.named_factors(member) for name, member in members.items()}
    write_files(folder, documents, arrays | {ROUTER: model.router._asdict()}, last=ROUTER)


def read_router(folder: Path) -> Router:
    safetensors = require_extra("safetensors", "lm")
    try:
        router = Router(**require_extra("safetensors.numpy", "lm").load_file(folder / ROUTER))
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise StorageError(f"{folder / ROUTER} cannot be read: {error}. Export the ensemble again.") from error
    (shards, weights), count = router, router.shards.size
    if not count or (shards.shape, weights.shape, shards.dtype, weights.dtype) != (
        (count,),
        (BUCKETS, count),
        "i",
        "h",
    ):
        raise StorageError(f"{folder / ROUTER} is not a router as ju.lm.save writes one. Export the ensemble again.")
    for own in subfolders(folder, router):
        if not (own / ADAPTER).exists():
            raise StorageError(f"The router sends prompts to {own}, which holds no adapter. Copy the whole folder.")
    return router


def subfolders(folder: Path, router: Router) -> list[Path]:
    return [folder / _subfolder(shard) for shard in router.shards.tolist()]


def opened(base: LanguageModel, folder: Path, router: Router) -> LanguageModel:
    digest = fingerprint(base.config, base.params)
    members = [adapters.opened(base, own, digest) for own in subfolders(folder, router)]
    if any(member.forward != members[0].forward for member in members):
        raise StorageError(f"The adapters in {folder} differ in their layers or scales. Export the ensemble again.")
    model = Routed.with_router(dict(zip(router.shards.tolist(), members, strict=True)), router)
    return with_saved_history(model, folder, _all_weights(model))


def _subfolder(shard: int) -> str:
    return f"shard_{shard}"


def _all_weights(model: Routed) -> dict[str, Any]:
    first, *others = model.params
    weights = adapters.all_weights(model.member(first)) | model.router._asdict()
    for shard in others:
        weights |= {f"{shard}/{name}": value for name, value in adapters.named_factors(model.member(shard)).items()}
    return weights
