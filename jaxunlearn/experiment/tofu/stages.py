"""The steps of a long run, each kept in a folder whose name follows from all that decides its outcome."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxunlearn.checkpoint.staging import publish_folder
from jaxunlearn.core.errors import StorageError
from jaxunlearn.experiment.results.environment import environment

log = logging.getLogger(__name__)

STAGES = "tofu_stages"
_RECORD = "stage.json"


@dataclasses.dataclass(frozen=True)
class Stage:
    """`facts` are what its work returned, with the hardware and the versions that it ran on."""

    folder: Path
    facts: dict[str, Any]

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def model(self) -> Path:
        return self.folder / "model"


def stage(parent: Path, kind: str, settings: dict[str, Any], work: Callable[[Path], dict[str, Any]]) -> Stage:
    """The finished stage with these settings. If there is none, `work(folder_for_a_model)` makes it, whole or not."""
    key = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]
    if not (folder := parent / f"{kind}-{key}").exists():
        log.info("Running %s", folder.name)
        with publish_folder(folder) as draft:
            facts = work(Stage(draft, {}).model) | environment()
            (draft / _RECORD).write_text(json.dumps({"settings": settings, "facts": facts}, allow_nan=False) + "\n")
        log.info("%s took %.0f s", folder.name, facts["seconds"])
    try:
        return Stage(folder, json.loads((folder / _RECORD).read_text())["facts"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StorageError(f"{folder} is not a whole stage. Remove it, and it is run again.") from error
