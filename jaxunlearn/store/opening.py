"""From a folder to one whole version of its store, in whichever format that is."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from jaxunlearn.checkpoint import atomic
from jaxunlearn.checkpoint.manifest import MANIFEST, Manifest
from jaxunlearn.core.errors import StorageError
from jaxunlearn.store import ledger
from jaxunlearn.store.format_1.version import FirstFormat
from jaxunlearn.store.version import LEDGER, STORE_FORMAT, Version

_T = TypeVar("_T")


def read(folder: Path, use: Callable[[Version], _T], *, checked: Callable[[str], bool] = lambda name: True) -> _T:
    """`use` on one whole version, whatever a writer is doing.

    Args:
        checked: Whether to check the subfolder's file of that name first. Sealed files are checked as they are read.
    """

    def opened(subfolder: Path, manifest: Manifest) -> _T:
        if manifest["kind"] != "store":
            raise StorageError(f"{folder} holds a saved {manifest['kind']}, not a store. Open it with ju.load.")
        if manifest["store_format"] > STORE_FORMAT:
            raise StorageError(
                f"{folder} is a store of format {manifest['store_format']}, newer than the {STORE_FORMAT} that this "
                "release knows. Upgrade jaxunlearn."
            )
        require_none_ahead(folder, manifest["receipts"], subfolder)
        kind = FirstFormat if manifest["store_format"] == 1 else Version
        return use(kind(subfolder, manifest, trusting=not checked(LEDGER)))

    return atomic.read(folder, opened, checked=checked)


def require_none_ahead(folder: Path, receipts: int, current: Path | None = None) -> None:
    """A manifest that was lost, or restored on its own, must not get the only record of later requests erased."""
    for other in atomic.subfolders(folder):
        if other == current or (other / MANIFEST).exists():
            continue
        try:
            count = ledger.count(other / LEDGER)
        except StorageError:
            continue  # it is being erased, or was never a store's
        # A writer may have begun this one since we looked.
        if count > receipts and not (other / MANIFEST).exists():
            raise StorageError(
                f"{other / LEDGER} records requests that {folder / MANIFEST} does not. If you restored a backup over "
                "the store, keep a copy of the whole folder, move that subfolder away, and send its later requests "
                "again."
            )
