"""From a model's name on the Hugging Face Hub to a folder that holds all of it."""

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxunlearn.checkpoint.atomic import folder_at
from jaxunlearn.core.errors import InputError, StorageError
from jaxunlearn.core.extras import require_extra
from jaxunlearn.hub.folder import ADAPTER, CONFIG, INDEX, weight_files

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_QUIET_SECONDS = 2


def located(name_or_folder: Any, revision: Any, small: Sequence[str], needed: Callable[[Path], Sequence[str]]) -> Path:
    """The folder itself, or that in the cache to which the named model is downloaded.

    Args:
        small: The files to fetch first, with `config.json`. They need not exist.
        needed: Given a folder with those, it refuses a model that it cannot serve. It returns the files besides the
            weights that must be there if the model has them.
    """
    if revision is not None and not (isinstance(revision, str) and revision):
        raise InputError(f"revision must be the name of a branch, a tag or a commit, not {revision!r}.")
    folder = folder_at(name_or_folder)
    if folder.is_dir():
        if revision is not None:
            raise InputError(f"{folder} is a folder, which has no revision {revision!r}. Leave the revision out.")
        return folder
    if folder.exists() or not isinstance(name_or_folder, str) or not _HUB_NAME.fullmatch(name_or_folder):
        raise StorageError(
            f"{folder} is not a folder. Pass the one that holds {CONFIG}, or a name on the Hub such as 'owner/model'."
        )
    # The settings come first, so that an unsupported model is refused before its gigabytes are fetched.
    small = [CONFIG, INDEX, ADAPTER, *small]
    folder = _downloaded(name_or_folder, revision, small)
    if not (folder / ADAPTER).exists():
        _require_cached(name_or_folder, revision, folder, [CONFIG])
    rest = [*weight_files(folder), *needed(folder)]
    folder = _downloaded(name_or_folder, revision, list(dict.fromkeys([*small, *rest])))
    _require_cached(name_or_folder, revision, folder, rest)
    return folder


def _downloaded(name: str, revision: str | None, files: list[str]) -> Path:
    hub = require_extra("huggingface_hub", "pretrained")
    options = {"tqdm_class": _late_bar()} | ({"revision": revision} if revision else {})
    try:
        return Path(hub.snapshot_download(name, allow_patterns=files, **options))
    except Exception as error:  # the classes differ between releases of the client and of its HTTP library
        if partial := getattr(error, "snapshot_path", None):
            raise _partly_cached(name, f"some files in {partial}") from error
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise StorageError(
            f"{name!r} is not a folder, and downloading it from the Hugging Face Hub failed ({type(error).__name__}: "
            f"{cause}). Check the name, revision and connection, log in if the model is gated, or pass a folder."
        ) from error


def _late_bar() -> Any:
    """The client draws its bars even if every file is cached. This kind shows only on a terminal, and after a wait."""

    class LateBar(require_extra("huggingface_hub.utils", "pretrained").tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options |= {"disable": options.get("disable") or None, "delay": _QUIET_SECONDS, "leave": False}
            super().__init__(*arguments, **options)

        def refresh(self, *arguments: Any, **options: Any) -> None:
            # The client calls this itself, and tqdm then heeds no delay.
            if not self.disable and self.format_dict["elapsed"] >= self.delay:
                super().refresh(*arguments, **options)

    return LateBar


def _require_cached(name: str, revision: str | None, folder: Path, files: list[str]) -> None:
    """Out of the Hub's reach, its client may return whatever is cached. So a file is absent only if the Hub said so."""
    hub, errors = require_extra("huggingface_hub", "pretrained"), require_extra("huggingface_hub.errors", "pretrained")
    # Newer clients keep the list of the model's files.
    with contextlib.suppress(AttributeError, getattr(errors, "CachedRepoTreeNotFoundError", AttributeError)):
        held = {entry.path for entry in hub.get_cached_repo_tree(name, revision=revision)}
        files = [file for file in files if file in held]
    for file in files:
        if (
            "*" in file
            or (folder / file).exists()
            or hub.try_to_load_from_cache(name, file, revision=revision) is not None
        ):
            continue
        try:
            hub.hf_hub_download(name, file, revision=revision)
        except Exception as error:
            # A mirror may answer with a bare 404, which the client reports as if it had no connection.
            answers = (getattr(each, "response", None) for each in (error, error.__cause__))
            if all(getattr(answer, "status_code", None) != 404 for answer in answers):
                raise _partly_cached(name, file) from error


def _partly_cached(name: str, missing: str) -> StorageError:
    return StorageError(
        f"{name!r} is only partly in the Hugging Face cache, which lacks {missing}, and the Hub cannot be reached. "
        "Load it once with a connection and without HF_HUB_OFFLINE, or pass a folder that holds all of it."
    )
