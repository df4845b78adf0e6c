"""What `verify` looks at."""

from collections.abc import Iterator

from jaxunlearn.checkpoint import atomic
from jaxunlearn.checkpoint.manifest import MANIFEST, damage, serialised
from jaxunlearn.core.errors import StorageError
from jaxunlearn.store import ledger
from jaxunlearn.store.difference import Difference
from jaxunlearn.store.version import Version


def problems(version: Version, *, replay: bool) -> list[str]:
    found = [*_of_files(version)]
    try:
        found += ledger.broken_links(version.receipts, version.manifest["receipts"], version.manifest["head"])
    except StorageError as error:
        found.append(str(error))
    if not found:
        found += unnamed(version)
    return found + ([difference.reason] if replay and not found and (difference := replayed(version)) else [])


def unnamed(version: Version) -> list[str]:
    """Where the manifest lists other files than the last receipt does. No sealed file is read for this."""
    last = version.last
    pairs = zip(("data", "model"), version.digests(), (last.data_after, last.model_after), strict=True)
    return [f"The {part} is not the one that receipt {last.number} names." for part, a, b in pairs if a != b]


def replayed(version: Version) -> Difference | None:
    """How the sums, the indexes, the preprocessing or the model differ from those of a new fit, if they do."""
    if (stale := version.stale()) is not None:
        return stale
    found = version.learner.difference(version.model, version.refitted())
    return found and found._replace(reason=f"The model is not that of the remaining rows: {found.reason}.")


def _of_files(version: Version) -> Iterator[str]:
    root, files = version.folder.parent, version.manifest["files"]
    # Its checksum is of the parsed entries, which white space does not change.
    if (root / MANIFEST).read_bytes() != serialised(version.manifest):
        yield f"{root / MANIFEST} has changed since it was saved."
    if (lock := root / atomic.LOCK).exists() and lock.stat().st_size:
        yield f"{lock} has changed: it should be empty."
    # A file manager's copy of a subfolder would keep every row that is erased later.
    for path in sorted(root.iterdir()):
        ours = not path.is_file() if path.name == atomic.PARTS else atomic.SUBFOLDER.fullmatch(path.name)
        if not (ours or path.name == MANIFEST or path.name.startswith(".")):
            yield f"{path} is not one of the store's files. Move it out."
    yield from filter(None, (damage(version.folder / name, expected) for name, expected in files.items()))
    yield from atomic.damaged_parts(root, version.manifest)
    # Sealed files that are not listed are a writer's, or were left by one and are erased once all else is found whole.
    for path in sorted((root / atomic.PARTS).glob("*")):
        if not atomic.SEALED.fullmatch(path.name) or path.is_dir():
            yield f"{path} is not one of the store's files. Move it out."
    for path in sorted(version.folder.rglob("*")):
        if path.is_file() and path.relative_to(version.folder).as_posix() not in files:
            yield f"{path} is not one of the store's files. Move it out."
