"""Opening a checkpoint's tokenizer, with either generation of the `tokenizers` package."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxunlearn.core.errors import StorageError, UnsupportedError
from jaxunlearn.core.extras import require_extra
from jaxunlearn.hub.tokenizer_files import content, resolved

SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


class Opened(NamedTuple):
    """
    Attributes:
        codec: The tokenizer, as the `tokenizers` package has it.
        prefix, suffix: The ids of the special tokens that go around a text.
        spec, settings: What `tokenizer.json` and `tokenizer_config.json` come to.
    """

    codec: Any
    prefix: tuple[int, ...]
    suffix: tuple[int, ...]
    spec: dict[str, Any]
    settings: dict[str, Any]


def opened(files: Mapping[str, bytes], config: Mapping[str, Any], *, lower: bool = False) -> Opened:
    """From the contents of the tokenizer's files. `config` is the model's, and `lower` puts texts in lower case."""
    library = require_extra("tokenizers", "pretrained")
    try:
        spec, settings = resolved(files, config)
        if lower:
            spec["normalizer"] = _lowering(spec.get("normalizer"))
        codec = library.Tokenizer.from_str(json.dumps(spec))
        codec = codec.compile() if hasattr(codec, "compile") else codec
        bare, marked = (list(codec.encode("a", add_special_tokens=flag).ids) for flag in (False, True))
    except UnsupportedError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        raise StorageError(f"The tokenizer's files cannot be read: {error}. Restore them.") from error
    if spec["post_processor"] is None:
        roles = ("bos_token", "eos_token")
        prefix, suffix = (special_ids(spec, settings, role) if settings.get(f"add_{role}") else [] for role in roles)
    else:
        # The last place, since "a" may be the unknown token, and that may also be the one that begins a text.
        at = max(at for at in range(len(marked) + 1) if marked[at : at + len(bare)] == bare)
        prefix, suffix = marked[:at], marked[at + len(bare) :]
    return Opened(codec, tuple(prefix), tuple(suffix), spec, settings)


def special_ids(spec: Mapping[str, Any], settings: Mapping[str, Any], role: str) -> list[int]:
    return [token["id"] for token in spec["added_tokens"] if token["content"] == content(settings.get(role))]


def _lowering(normalizer: Any) -> dict[str, Any]:
    steps, lower = normalizer.get("normalizers", [normalizer]) if normalizer else [], {"type": "Lowercase"}
    return {"type": "Sequence", "normalizers": steps if lower in steps else [lower, *steps]}
