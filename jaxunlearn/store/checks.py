"""What `verify` looks at."""

from collections.abc import Iterator

from jaxunlearn.checkpoint import atomic
from jaxunlearn.checkpoint.manifest import MANIFEST, damage, serialised
from jaxunlearn.core.errors import StorageError
from jaxunlearn.store import ledger
from jaxunlearn.store.difference import Difference
from jaxunlearn.store.version import Version, digests, learner_for


def problems(version: Version, *, replay: bool) -> list[str]:
    found = [*_of_files(version)]
    whole = not found
    try:
        found += ledger.broken_links(version.receipts, version.manifest["receipts"], version.manifest["head"])
    except StorageError as error:
        found.append(str(error))
    if whole and not found:
        last = version.receipts[-1]
        pairs = zip(("data", "model"), digests(version.folder), (last.data_after, last.model_after), strict=True)
        found += [f"The {part} is not the one that receipt {last.number} names." for part, a, b in pairs if a != b]
    return found + ([difference.reason] if replay and whole and (difference := replayed(version)) else [])


def replayed(version: Version) -> Difference | None:
    """How the preprocessing or the model differs from that of a new fit, if it does."""
    from jaxunlearn.store.coding import Coding

    settings, rows, learner = version.settings, version.rows, learner_for(version.settings)
    if difference := rows.difference(settings):
        return difference
    if not (coding := Coding.fit(rows, settings)).is_near(version.coding):
        return Difference("The stored preprocessing is not that of the remaining rows.")
    found = learner.difference(version.model, learner.train(settings, rows, coding, None, None))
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
        if not (path.name == MANIFEST or atomic.SUBFOLDER.fullmatch(path.name) or path.name.startswith(".")):
            yield f"{path} is not one of the store's files. Move it out."
    yield from filter(None, (damage(version.folder / name, expected) for name, expected in files.items()))
    for path in sorted(version.folder.rglob("*")):
        if path.is_file() and path.relative_to(version.folder).as_posix() not in files:
            yield f"{path} is not one of the store's files. Move it out."
