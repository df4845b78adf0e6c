"""A folder whose contents are replaced all at once, and checked when they are read.

The manifest names one subfolder and the hash of every file in it. A save fills a new subfolder and then swaps the
manifest, so that at every instant the manifest describes files that are whole. It may also list "parts", which
lie under `parts/` and outlive a swap for as long as each new manifest lists them. They are checkpoints of their own, in
a list of names; or sealed files, in a dict from name to hash, which a save first writes under its subfolder's `parts/`.
"""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from jaxunlearn.checkpoint.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    Manifest,
    damage,
    glance,
    manifest_bytes,
    parse,
    require_not_newer,
    require_small,
    serialised,
    sha256,
    verified,
)
from jaxunlearn.checkpoint.staging import make_folder, sync, sync_all
from jaxunlearn.core.errors import InputError, StorageError, listed

PARTS = "parts"

_T = TypeVar("_T")

_LIBRARY = "jaxunlearn"
LOCK = ".jaxunlearn.lock"
SUBFOLDER = re.compile(r"arrays-[0-9a-f]{16}")
_PART = re.compile(r"[0-9a-f]{32}")
SEALED = re.compile(r"sealed-[0-9a-f]{16}\.[a-z]+")
_KIND = re.compile(rb'\n "kind": "(\w+)"')
_READ_ATTEMPTS = 20


def folder_at(path: Any) -> Path:
    name = os.fsdecode(path) if isinstance(path, str | os.PathLike) else ""
    if not name or "://" in name:
        raise InputError(f"path must name a folder on a mounted file system, not {path!r}.")
    return Path(os.path.realpath(os.path.expanduser(name)))  # noqa: PTH111 (pathlib raises on an unknown ~name)


def sealed_name(ending: str) -> str:
    """For a new sealed file. It is random, so that it says nothing of the contents."""
    return f"sealed-{secrets.token_hex(8)}.{ending}"


def write(folder: Path, fill: Callable[[Path], Manifest], *, kind: str | None = None) -> None:
    """Replace the folder's checkpoint. `fill(subfolder)` writes the files and returns the manifest's own entries.

    Args:
        kind: Refuse to replace a checkpoint of any kind but this.
    """
    with locked(folder):
        if kind is not None:
            require_kind(folder, kind)
        subfolder = folder / f"arrays-{secrets.token_hex(8)}"
        moved: list[Path] = []
        try:
            _erase_others(folder, _commit(subfolder, fill, moved))
        except BaseException as error:
            if (manifest := glance(folder)).get("folder") != subfolder.name:
                with contextlib.suppress(OSError):
                    for path in reversed(moved):
                        path.rmdir() if path.is_dir() else path.unlink(missing_ok=True)
                    _erase(subfolder) if (subfolder / MANIFEST).exists() else subfolder.rmdir()
            elif isinstance(error, KeyboardInterrupt):
                # It came after the swap. The earlier files may hold forgotten rows, so they must still go.
                sync(folder)
                _erase_others(folder, manifest)
            raise


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer, making it if need be. A thread that holds the lock may take it again."""
    try:
        require_ours(folder)
        make_folder(folder)
        with _lock(folder):
            yield
    except OSError as error:
        raise StorageError(f"Cannot save to {folder}: {error}. Check its permissions and free space.") from error


def tidy(folder: Path) -> None:
    """Erase what a killed writer left behind. While another writer is at work, that one will."""
    sealed = {path.name for path in _sealed(folder)}
    if len(subfolders(folder)) < 2 and sealed.issubset(glance(folder).get("parts", ())):
        return
    try:
        with _lock(folder).acquire(blocking=False):
            manifest = parse(manifest_bytes(folder), folder / MANIFEST)
            # If the current files are damaged, the others may be all that is left.
            verified(folder, manifest, lambda name: True)
            for problem in damaged_parts(folder, manifest):
                raise StorageError(problem)
            _erase_others(folder, manifest)
    except Timeout:
        return
    except OSError as error:
        raise StorageError(f"{folder} holds files of an interrupted save, which cannot be erased: {error}.") from error


def damaged_parts(folder: Path, manifest: Manifest) -> Iterator[str]:
    """What is wrong with the manifest's sealed files. `read` leaves them to be checked as they are used."""
    if isinstance(parts := manifest.get("parts"), dict):
        yield from filter(None, (damage(folder / PARTS / name, expected) for name, expected in parts.items()))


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
            text = manifest_bytes(folder)
            manifest = parse(text, folder / MANIFEST)
            # Files are erased only after a swap. So an unchanged manifest means that nothing went while we read.
            try:
                value = restore(verified(folder, manifest, checked), manifest)
            except (StorageError, OSError):
                if manifest_bytes(folder) == text:
                    raise
            else:
                if manifest_bytes(folder) == text:
                    return value
    raise StorageError(f"{folder} was replaced {_READ_ATTEMPTS} times while it was being read. Pause the writer.")


def _lock(folder: Path) -> FileLock:
    return FileLock(folder / LOCK, is_singleton=True)


def _commit(subfolder: Path, fill: Callable[[Path], Manifest], moved: list[Path]) -> Manifest:
    """`moved` gains what is put outside the subfolder."""
    folder = subfolder.parent
    subfolder.mkdir()
    # Until the swap moves it out, the draft of the manifest shows that this subfolder was never current.
    (draft := subfolder / MANIFEST).touch()
    entries = fill(subfolder)
    sealed = _sealed(subfolder)
    paths = sorted(set(subfolder.rglob("*")) - {draft, *sealed})
    files = {path.relative_to(subfolder).as_posix(): sha256(path) for path in paths if path.is_file()}
    manifest = {"format_version": FORMAT_VERSION, "library": _LIBRARY, **entries}
    manifest |= {"folder": subfolder.name, "files": files}
    require_small(draft.write_bytes(serialised(manifest)), folder / MANIFEST)
    sync_all(subfolder)
    sync(folder)
    if sealed:
        if not (parts := folder / PARTS).exists():
            moved.append(parts)
            parts.mkdir()
            sync(folder)
        for path in sealed:
            moved.append(parts / path.name)
            path.rename(moved[-1])
        sync(parts)
        (subfolder / PARTS).rmdir()
        sync(subfolder)
    draft.replace(folder / MANIFEST)
    sync(folder)
    return manifest


def _erase_others(folder: Path, manifest: Manifest) -> None:
    kept = {manifest["folder"], *manifest.get("parts", ())}
    for path in [*_sealed(folder), *subfolders(folder), *_parts(folder)]:
        if path.name not in kept:
            try:
                _erase(path) if path.is_dir() else path.unlink()
            except OSError as error:
                raise StorageError(
                    f"Saved, but cannot erase the earlier files in {path}: {error}. They may hold forgotten rows, "
                    "so delete them yourself."
                ) from error
    if "parts" not in manifest:
        with contextlib.suppress(OSError):
            (folder / PARTS).rmdir()
    for each in (folder / PARTS, folder):
        if each.is_dir():
            sync(each)


def _erase(subfolder: Path) -> None:
    """A draft stays known as one to the end."""
    for path in sorted(subfolder.iterdir(), key=lambda path: path.name == MANIFEST):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    subfolder.rmdir()


def subfolders(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if SUBFOLDER.fullmatch(path.name)]


def _sealed(folder: Path) -> list[Path]:
    inside = folder / PARTS
    return [path for path in inside.iterdir() if SEALED.fullmatch(path.name)] if inside.is_dir() else []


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
        require_not_newer(manifest, folder / MANIFEST)
        return
    # A killed first save leaves no manifest, and a damaged manifest says nothing: then the names must tell.
    ours = {name for name in names if name == LOCK or SUBFOLDER.fullmatch(name)}
    if (folder / PARTS).is_dir() and {*_parts(folder), *_sealed(folder)} == set((folder / PARTS).iterdir()):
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
        if named := _KIND.search(manifest_bytes(folder)):
            return named[1].decode()
    # Only an ensemble has checkpoints as parts, and only a store has sealed files, or a checkpoint inside its own.
    if _parts(folder):
        return "sisa"
    return "store" if _sealed(folder) or any(folder.glob(f"arrays-*/*/{MANIFEST}")) else None
