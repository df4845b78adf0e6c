"""What the files of sentence-transformers add to a checkpoint: pooling, normalisation, a length limit and a prompt."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxunlearn.core.errors import StorageError, UnsupportedError, listed
from jaxunlearn.hub.folder import decoded

MODULES = "modules.json"
_MODEL, _POOLING, _NORMALIZE = "config_sentence_transformers.json", "1_Pooling/config.json", "2_Normalize/config.json"
_TRANSFORMER = tuple(f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "xlm-roberta"))
FILES = (MODULES, _MODEL, _POOLING, _NORMALIZE, *_TRANSFORMER)

_PIPELINE = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
_OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean"}
# A module's settings are refused if they are set to anything but these.
_NEUTRAL = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
    "backend": "torch",
}
_READ_OR_HARMLESS = ("max_seq_length", "do_lower_case", "unpad_inputs")


class Sentence(NamedTuple):
    """The defaults are what sentence-transformers does with a checkpoint that has none of its files."""

    pooling: str = "mean"
    normalized: bool = False
    max_tokens: Any = None
    lower: bool = False
    prompt: str = ""


def needed(files: Mapping[str, bytes]) -> list[str]:
    if MODULES not in files:
        return [MODULES]
    _modules(files)
    return [_MODEL, _POOLING, *([] if files.keys() & _TRANSFORMER else _TRANSFORMER)]


def read(files: Mapping[str, bytes], pooling: str | None) -> Sentence:
    """`pooling` is the user's choice, which comes before the checkpoint's."""
    if MODULES not in files:
        return Sentence(pooling or "mean")
    count = len(_modules(files))
    if _POOLING not in files:
        raise StorageError(f"{MODULES} calls for {_POOLING}, which is missing. Restore it from the original model.")
    model, pool, normalize = (decoded(name, files.get(name, b"{}")) for name in (_MODEL, _POOLING, _NORMALIZE))
    own: dict[str, Any] = next((decoded(name, files[name]) for name in _TRANSFORMER if name in files), {})
    prompt = _prompt(model)
    found = [name for name, value in own.items() if value and value != _NEUTRAL.get(name)]
    found = [name for name in found if name not in _READ_OR_HARMLESS]
    found += [name for name, value in normalize.items() if value not in (None, "sentence_embedding")]
    found += ["truncate_dim"] * bool(model.get("truncate_dim"))
    found += ["model_type"] * (model.get("model_type", "SentenceTransformer") != "SentenceTransformer")
    found += ["include_prompt"] * bool(prompt and not pool.get("include_prompt", True))
    if found:
        raise _unsupported(f"The model's settings for sentence-transformers change {listed(found)}")
    return Sentence(
        pooling or _pooling(pool), count == 3, own.get("max_seq_length"), bool(own.get("do_lower_case")), prompt
    )


def _modules(files: Mapping[str, bytes]) -> list[tuple[str, str]]:
    try:
        entries = decoded(MODULES, files[MODULES], list)
        # A module of the model's own keeps its whole name, so that it is not taken for one of these.
        modules = [
            (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, path)
            for kind, path in ((entry["type"], entry["path"]) for entry in entries)
        ]
    except (AttributeError, KeyError, TypeError) as error:
        raise StorageError(f"{MODULES} does not give each module a type and a path. Restore it.") from error
    if modules not in (_PIPELINE[:2], _PIPELINE):
        named = listed([f"{kind} in {path or '.'}" for kind, path in modules], 9)
        raise _unsupported(f"{MODULES} chains {named or 'nothing'}, and not a Transformer, Pooling and any Normalize")
    return modules


def _pooling(settings: Mapping[str, Any]) -> str:
    old = [
        name.removeprefix("pooling_mode_") for name in settings if name.startswith("pooling_mode_") and settings[name]
    ]
    modes = settings.get("pooling_mode") or [_OLD_MODES.get(name, name) for name in old] or "mean"
    modes = modes if isinstance(modes, list) else [modes]
    if modes not in (["mean"], ["cls"]):
        raise UnsupportedError(
            f"The model pools by {listed(modes)}, which is not implemented. Pass pooling='mean' or 'cls' for other "
            "features than its own, or give ju.pretrained.fit its encode function from sentence-transformers."
        )
    return modes[0]


def _prompt(model: Mapping[str, Any]) -> str:
    if not (name := model.get("default_prompt_name")):
        return ""
    prompts = model.get("prompts")
    if not (isinstance(name, str) and isinstance(prompts, dict) and isinstance(prompts.get(name), str)):
        raise StorageError(f"{_MODEL} has the default_prompt_name {name!r}, but no such prompt. Restore the file.")
    return prompts[name]


def _unsupported(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"{cause}. That is not implemented: give ju.pretrained.fit its encode function from sentence-transformers."
    )
