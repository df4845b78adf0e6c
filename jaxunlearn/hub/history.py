"""The file that keeps a model's guarantee beside its weights. Other libraries pass it by."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from jaxunlearn.core.errors import InputError, StorageError, require_choice
from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.core.history import FAILURES, History
from jaxunlearn.core.models.model import Model
from jaxunlearn.hub.folder import read_json

GUARANTEE = "jaxunlearn.json"


def read_history(folder: Path) -> History:
    if not os.path.lexists(path := folder / GUARANTEE):
        return History()
    try:
        entry = read_json(path)
        if (failure := entry.get("failure")) is not None:
            require_choice("failure", failure, FAILURES)
        guarantee = None if failure and entry["guarantee"] is None else Guarantee(**entry["guarantee"])
        return History(guarantee=guarantee, failure=failure)
    except (KeyError, TypeError, InputError) as error:
        raise StorageError(f"{path} holds no valid guarantee ({error}). Restore it, or upgrade jaxunlearn.") from error


def history_documents(model: Model) -> dict[str, Any]:
    """The file by name, unless there is nothing to keep."""
    guarantee, failure = model.guarantee, model.history.failure
    if guarantee is None and failure is None:
        return {}
    return {GUARANTEE: {"guarantee": guarantee and dataclasses.asdict(guarantee), "failure": failure}}
