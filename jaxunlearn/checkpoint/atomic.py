"""A folder whose contents are replaced all at once, and checked when they are read.

The manifest names one subfolder and the hash of every file in it. A save fills a new subfolder and then swaps the
manifest, so that at every instant the manifest describes files that are whole. It may also list "parts": folders
under `parts/` that outlive a swap for as long as each new manifest lists them.
"""

import contextlib
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from filelock import FileLock, Timeout

from jaxunlearn.core.errors import InputError, StorageError, listed
from jaxunlearn.core.limits import parsed

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
PARTS = "parts"

Manifest: TypeAlias = dict[str, Any]
_T = TypeVar("_T")

_LIBRARY = "jaxunlearn"
LOCK = ".jaxunlearn.lock"
SUBFOLDER = re.compile(r"arrays-[0-9a-f]{16}")
_PART = re.compile(r"[0-9a-f]{32}")
_KIND = re.compile(rb'\n "kind": "(\w+)"')
_MOST_MANIFEST_BYTES = 2**28
_READ_ATTEMPTS = 20
_REMEDY = "Restore the folder from a backup, or save it again."


def folder_at(path: Any) -> Path:
    name = os.fsdecode(path) if isinstance(path, str | os.PathLike) else ""
    if not name or "://" in name:
        raise InputError(f"path must name a folder on a mounted file system, not {path!r}.")
    return Path(os.path.realpath(os.path.expanduser(name)))  # noqa: PTH111 (pathlib raises on an unknown ~name)


def write(folder: Path, fill: Callable[[Path], Manifest], *, kind: str | None = None) -> None:
    """Replace the folder's checkpoint. `fill(subfolder)` writes the files and returns the manifest's own entries.

    Args:
        kind: Refuse to replace a checkpoint of any kind but this.
    """
    with locked(folder):
        if kind is not None:
            require_kind(folder, kind)
        subfolder = folder / f"arrays-{secrets.token_hex(8)}"
        try:
            _erase_others(folder, _commit(subfolder, fill))
        except BaseException as error:
            if (manifest := glance(folder)).get("folder") != subfolder.name:
                with contextlib.suppress(OSError):
                    _erase(subfolder) if (subfolder / MANIFEST).exists() else subfolder.rmdir()
            elif isinstance(error, KeyboardInterrupt):
                # It came after the swap. The earlier files may hold forgotten rows, so they must still go.
                _sync(folder)
                _erase_others(folder, manifest)
            raise


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer, making it if need be. A thread that holds the lock may take it again."""
    try:
        require_ours(folder)
        created = [each for each in (folder, *folder.parents) if not each.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        for each in created:
            _sync(each.parent)
        with _lock(folder):
            yield
    except OSError as error:
        raise StorageError(f"Cannot save to {folder}: {error}. Check its permissions and free space.") from error


def tidy(folder: Path) -> None:
    """Erase what a killed writer left behind. While another writer is at work, that one will."""
    if len(subfolders(folder)) < 2:
        return
    try:
        with _lock(folder).acquire(blocking=False):
            manifest = _parse(_manifest_bytes(folder), folder / MANIFEST)
            # If the current files are damaged, the others may be all that is left.
            _verified(folder, manifest, lambda name: True)
            _erase_others(folder, manifest)
    except Timeout:
        return
    except OSError as error:
        raise StorageError(f"{folder} holds files of an interrupted save, which cannot be erased: {error}.") from error


def read(
    folder: Path, restore: Callable[[Path, Manifest], _T], *, checked: Callable[[str], bool] = lambda name: True
) -> _T:
    """`restore(subfolder, manifest)` on a checkpoint that is whole and unchanged. Needs no right to write.

    Args:
        checked: Whether to check the file of that name. A reader of one small file need not hash the rest.
    """
    for attempt in range(_READ_ATTEMPTS):
        with contextlib.ExitStack() as stack:
            if attempt:
                # A writer overtook us, so hold it off. Without the right to lock, we can only try again.
                with contextlib.suppress(OSError):
                    stack.enter_context(_lock(folder))
            text = _manifest_bytes(folder)
            manifest = _parse(text, folder / MANIFEST)
            # Files are erased only after a swap. So an unchanged manifest means that nothing went while we read.
            try:
                value = restore(_verified(folder, manifest, checked), manifest)
            except (StorageError, OSError):
                if _manifest_bytes(folder) == text:
                    raise
            else:
                if _manifest_bytes(folder) == text:
                    return value
    raise StorageError(f"{folder} was replaced {_READ_ATTEMPTS} times while it was being read. Pause the writer.")


def _lock(folder: Path) -> FileLock:
    return FileLock(folder / LOCK, is_singleton=True)


def _commit(subfolder: Path, fill: Callable[[Path], Manifest]) -> Manifest:
    folder = subfolder.parent
    subfolder.mkdir()
    # Until the swap moves it out, the draft of the manifest shows that this subfolder was never current.
    (draft := subfolder / MANIFEST).touch()
    entries = fill(subfolder)
    paths = sorted(set(subfolder.rglob("*")) - {draft})
    files = {path.relative_to(subfolder).as_posix(): sha256(path) for path in paths if path.is_file()}
    manifest = {"format_version": FORMAT_VERSION, "library": _LIBRARY, **entries}
    manifest |= {"folder": subfolder.name, "files": files}
    _require_small(draft.write_bytes(serialised(manifest)), folder / MANIFEST)
    for path in (*paths, draft, subfolder, folder):
        _sync(path)
    draft.replace(folder / MANIFEST)
    _sync(folder)
    return manifest


def _erase_others(folder: Path, manifest: Manifest) -> None:
    kept = {manifest["folder"], *manifest.get("parts", ())}
    for path in [*subfolders(folder), *_parts(folder)]:
        if path.name not in kept:
            try:
                _erase(path)
            except OSError as error:
                raise StorageError(
                    f"Saved, but cannot erase the earlier files in {path}: {error}. They may hold forgotten rows, "
                    "so delete them yourself."
                ) from error
    for each in (folder / PARTS, folder):
        if each.is_dir():
            _sync(each)


def _erase(subfolder: Path) -> None:
    """A draft stays known as one to the end."""
    for path in sorted(subfolder.iterdir(), key=lambda path: path.name == MANIFEST):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    subfolder.rmdir()


def subfolders(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if SUBFOLDER.fullmatch(path.name)]


def _parts(folder: Path) -> list[Path]:
    def is_part(path: Path) -> bool:
        """Other programs also name folders by a hash."""
        if not (_PART.fullmatch(path.name) and path.is_dir()):
            return False
        names = [each.name for each in path.iterdir()]
        return not names or any(name in (LOCK, MANIFEST) or SUBFOLDER.fullmatch(name) for name in names)

    inside = folder / PARTS
    return list(filter(is_part, inside.iterdir())) if inside.is_dir() else []


def require_ours(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise StorageError(f"{folder} is a file, and a checkpoint is a folder. Choose another path.")
    names = {path.name for path in folder.iterdir()}
    manifest = glance(folder)
    if manifest.get("library") == _LIBRARY:
        # We would not know which files of a newer format to erase.
        _require_not_newer(manifest, folder / MANIFEST)
        return
    # A killed first save leaves no manifest, and a damaged manifest says nothing: then the names must tell.
    ours = {name for name in names if name == LOCK or SUBFOLDER.fullmatch(name)}
    if (folder / PARTS).is_dir() and len(_parts(folder)) == len(list((folder / PARTS).iterdir())):
        ours.add(PARTS)
    if foreign := names - ours - ({MANIFEST} if ours and not manifest else set()):
        raise StorageError(
            f"{folder} is not a jaxunlearn checkpoint, and holds {listed(sorted(foreign))}. "
            "Save to a new or empty folder."
        )


def require_kind(folder: Path, kind: str) -> None:
    """Refuse a folder that holds a checkpoint of another kind, even one that is damaged or unfinished."""
    require_ours(folder)
    if (found := glance(folder).get("kind") or _kind_of_remains(folder)) not in (None, kind):
        raise StorageError(
            f"{folder} holds a saved {found!r}, which saving a {kind!r} there would destroy. "
            "Choose another folder, or delete this one first."
        )


def _kind_of_remains(folder: Path) -> str | None:
    """What a folder with no readable manifest was. Its files may be the only copy, and a backup may have the rest."""
    with contextlib.suppress(StorageError):
        if named := _KIND.search(_manifest_bytes(folder)):
            return named[1].decode()
    # Only an ensemble has parts, and only a store keeps a checkpoint inside its own.
    if _parts(folder):
        return "sisa"
    return "store" if any(folder.glob(f"arrays-*/*/{MANIFEST}")) else None


def glance(folder: Path) -> Manifest:
    """The manifest, unchecked; empty if it cannot be read."""
    try:
        manifest = parsed(_manifest_bytes(folder))
    except (StorageError, ValueError):
        return {}
    return manifest if isinstance(manifest, dict) else {}


def _manifest_bytes(folder: Path) -> bytes:
    path = folder / MANIFEST
    try:
        _require_small(path.stat().st_size, path)
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError) as error:
        raise StorageError(f"No checkpoint: {path} is missing. Check the path, or restore it from a backup.") from error
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error}. Check its permissions.") from error


def _require_small(size: int, path: Path) -> None:
    if size > _MOST_MANIFEST_BYTES:
        raise StorageError(
            f"{path} comes to {size:,} bytes, over the limit of {_MOST_MANIFEST_BYTES:,} for a manifest."
        )


def _parse(text: bytes, path: Path) -> Manifest:
    try:
        manifest = parsed(text)
    except ValueError as error:
        raise StorageError(f"{path} is truncated or damaged: {error}. {_REMEDY}") from error
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format_version"), int):
        raise StorageError(f"{path} is not a jaxunlearn manifest. Pass a folder that ju.save wrote.")
    # The version comes first, because a newer format may compute its checksum in another way.
    _require_not_newer(manifest, path)
    if manifest.pop("checksum", None) != _checksum(manifest):
        raise StorageError(f"{path} has changed since it was saved: its checksum is wrong. {_REMEDY}")
    return manifest


def _require_not_newer(manifest: Manifest, path: Path) -> None:
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise StorageError(
            f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this release knows. "
            "Upgrade jaxunlearn."
        )


def _verified(folder: Path, manifest: Manifest, checked: Callable[[str], bool]) -> Path:
    subfolder: Path = folder / manifest["folder"]
    for name, expected in manifest["files"].items():
        if checked(name) and (problem := damage(subfolder / name, expected)):
            raise StorageError(problem)
    return subfolder


def damage(path: Path, expected: str) -> str | None:
    """What is wrong with a file that should have this hash."""
    try:
        if sha256(path) != expected:
            return f"{path} was truncated or changed since it was saved: its SHA-256 is wrong. {_REMEDY}"
    except FileNotFoundError:
        return f"{path} is missing. {_REMEDY}"
    except OSError as error:
        return f"Cannot read {path}: {error}. Check its permissions."
    return None


def serialised(manifest: Manifest) -> bytes:
    return (json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=1) + "\n").encode()


def _checksum(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
