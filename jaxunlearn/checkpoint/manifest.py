"""A checkpoint's manifest: JSON with a format version, a checksum of its own, and the hash of every file."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from jaxunlearn.core.errors import StorageError
from jaxunlearn.core.limits import parsed

# A checkpoint has the oldest version that can hold it, so that as many releases as possible can read it.
FORMAT_VERSION, LINKED_VERSION = 1, 2
_NEWEST_VERSION = LINKED_VERSION
MANIFEST = "manifest.json"

Manifest: TypeAlias = dict[str, Any]

_MOST_MANIFEST_BYTES = 2**28
_REMEDY = "Restore the folder from a backup, or save it again."


def glance(folder: Path) -> Manifest:
    """The manifest, unchecked; empty if it cannot be read."""
    try:
        manifest = parsed(manifest_bytes(folder))
    except (StorageError, ValueError):
        return {}
    return manifest if isinstance(manifest, dict) else {}


def manifest_bytes(folder: Path) -> bytes:
    path = folder / MANIFEST
    try:
        require_small(path.stat().st_size, path)
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError) as error:
        raise StorageError(f"No checkpoint: {path} is missing. Check the path, or restore it from a backup.") from error
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error}. Check its permissions.") from error


def require_small(size: int, path: Path) -> None:
    if size > _MOST_MANIFEST_BYTES:
        raise StorageError(
            f"{path} comes to {size:,} bytes, over the limit of {_MOST_MANIFEST_BYTES:,} for a manifest."
        )


def parse(text: bytes, path: Path) -> Manifest:
    try:
        manifest = parsed(text)
    except ValueError as error:
        raise StorageError(f"{path} is truncated or damaged: {error}. {_REMEDY}") from error
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format_version"), int):
        raise StorageError(f"{path} is not a jaxunlearn manifest. Pass a folder that ju.save wrote.")
    # The version comes first, because a newer format may compute its checksum in another way.
    require_not_newer(manifest, path)
    if manifest.pop("checksum", None) != _checksum(manifest):
        raise StorageError(f"{path} has changed since it was saved: its checksum is wrong. {_REMEDY}")
    return manifest


def require_not_newer(manifest: Manifest, path: Path) -> None:
    version = manifest.get("format_version")
    if isinstance(version, int) and version > _NEWEST_VERSION:
        raise StorageError(
            f"{path} has format version {version}, newer than the {_NEWEST_VERSION} that this release knows. "
            "Upgrade jaxunlearn."
        )


def verified(folder: Path, manifest: Manifest, checked: Callable[[str], bool]) -> Path:
    subfolder: Path = folder / manifest["folder"]
    for name, expected in manifest["files"].items():
        if checked(name) and (problem := damage(subfolder / name, expected)):
            raise StorageError(problem)
    return subfolder


def damage(path: Path, expected: str) -> str | None:
    """What is wrong with a file that should have this hash."""
    try:
        return None if sha256(path) == expected else _fault(path, None)
    except OSError as error:
        return _fault(path, error)


def checked_bytes(path: Path, expected: str) -> bytes:
    """The file's contents. They are read once, so the bytes that are used are those that had this hash."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise StorageError(_fault(path, error)) from error
    if hashlib.sha256(content).hexdigest() != expected:
        raise StorageError(_fault(path, None))
    return content


def _fault(path: Path, error: OSError | None) -> str:
    if error is None:
        return f"{path} was truncated or changed since it was saved: its SHA-256 is wrong. {_REMEDY}"
    if isinstance(error, FileNotFoundError):
        return f"{path} is missing. {_REMEDY}"
    return f"Cannot read {path}: {error}. Check its permissions."


def serialised(manifest: Manifest) -> bytes:
    return (json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=1) + "\n").encode()


def _checksum(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
