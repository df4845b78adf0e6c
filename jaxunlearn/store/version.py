"""The files of a store between two requests. They are never changed: a request writes the next version beside them."""

import dataclasses
import hashlib
import json
import secrets
import shutil
import time
from collections.abc import Callable
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from jaxunlearn.checkpoint import atomic
from jaxunlearn.checkpoint.manifest import MANIFEST, Manifest, sha256
from jaxunlearn.core.errors import StorageError
from jaxunlearn.core.printing import timestamp
from jaxunlearn.store import ledger
from jaxunlearn.store.ledger import Receipt
from jaxunlearn.store.settings import Settings

if TYPE_CHECKING:
    from jaxunlearn.store.coding import Coding
    from jaxunlearn.store.rows import Rows

STORE_FORMAT = 1
LEDGER, KEY, SALT, ROWS, SETTINGS, MODEL = "ledger.sqlite", "key", "salt", "rows.parquet", "settings.json", "model"
RETRIES = "retries.json"

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Version:
    """Each part is read on first use, so that reading the ledger imports neither JAX nor Arrow."""

    folder: Path
    manifest: Manifest

    @cached_property
    def receipts(self) -> list[Receipt]:
        return ledger.receipts(self.folder / LEDGER)

    @cached_property
    def key(self) -> bytes:
        return (self.folder / KEY).read_bytes()

    @cached_property
    def settings(self) -> Settings:
        return Settings.from_json(self._entries)

    @cached_property
    def coding(self) -> "Coding":
        from jaxunlearn.store.coding import Coding

        return Coding.from_json(self._entries["coding"])

    @cached_property
    def rows(self) -> "Rows":
        from jaxunlearn.store.rows import Rows

        return Rows.read(self.folder / ROWS)

    @cached_property
    def model(self) -> Any:
        return learner_for(self.settings).load(self.settings, self.coding, self.folder / MODEL)

    @cached_property
    def retries(self) -> dict[str, dict[str, str]]:
        """The fingerprint of each request that was given an id, unless an earlier release served it."""
        return json.loads((self.folder / RETRIES).read_bytes()) if RETRIES in self.manifest["files"] else {}

    @cached_property
    def _entries(self) -> dict[str, Any]:
        return json.loads((self.folder / SETTINGS).read_bytes())

    def receipt(self, request_id: str | None) -> Receipt | None:
        return next((each for each in self.receipts if each.request_id == request_id), None)

    def erasures(self, kind: Any, names: list[str]) -> list[Receipt | None]:
        by_hash = {digest: each for each in self.receipts for digest in each.erased}
        return [by_hash.get(digest) for digest in ledger.keyed_hashes(self.key, kind, names)]


class Step(NamedTuple):
    """What a request does to a store.

    Attributes:
        rows: Those that remain, as they will be.
        hit: The ids of the rows that it touches.
        retries: The fingerprints to keep.
    """

    action: Any
    settings: Settings
    rows: "Rows"
    coding: "Coding"
    hit: Any
    features: tuple[str, ...] = ()
    erased: tuple[str, ...] = ()
    retries: dict[str, dict[str, str]] | None = None


def learner_for(settings: Settings) -> Any:
    """The module that trains this kind of model. It imports JAX, which reading the ledger should not wait for."""
    if settings.model == "sisa":
        from jaxunlearn.store import sisa

        return sisa
    from jaxunlearn.store import linear

    return linear


def read(folder: Path, use: Callable[[Version], _T], *, checked: Callable[[str], bool] = lambda name: True) -> _T:
    """`use` on one whole version, whatever a writer is doing."""

    def opened(subfolder: Path, manifest: Manifest) -> _T:
        if manifest["kind"] != "store":
            raise StorageError(f"{folder} holds a saved {manifest['kind']}, not a store. Open it with ju.load.")
        if manifest["store_format"] > STORE_FORMAT:
            raise StorageError(
                f"{folder} is a store of format {manifest['store_format']}, newer than the {STORE_FORMAT} that this "
                "release knows. Upgrade jaxunlearn."
            )
        require_none_ahead(folder, manifest["receipts"], subfolder)
        return use(Version(subfolder, manifest))

    return atomic.read(folder, opened, checked=checked)


def require_none_ahead(folder: Path, receipts: int, current: Path | None = None) -> None:
    """A manifest that was lost, or restored on its own, must not get the only record of later requests erased."""
    for other in atomic.subfolders(folder):
        if other == current or (other / MANIFEST).exists():
            continue
        try:
            count = len(ledger.receipts(other / LEDGER))
        except StorageError:
            continue  # it is being erased, or was never a store's
        # A writer may have begun this one since we looked.
        if count > receipts and not (other / MANIFEST).exists():
            raise StorageError(
                f"{other / LEDGER} records requests that {folder / MANIFEST} does not. If you restored a "
                "backup over the store, move that subfolder away, and send its later requests again."
            )


def commit(folder: Path, earlier: Version | None, step: Step, request_id: str | None, start: float) -> Receipt:
    """Train, and swap in the next version. Its receipt is in its own ledger, so both appear at once or neither does."""
    learner, last, written = learner_for(step.settings), earlier and earlier.receipts[-1], []

    def fill(draft: Path) -> Manifest:
        if earlier is None:
            (draft / KEY).write_bytes(secrets.token_bytes(32))
        else:
            for name in (KEY, LEDGER):
                shutil.copyfile(earlier.folder / name, draft / name)
        (draft / SALT).write_bytes(secrets.token_bytes(32))
        step.rows.write(draft / ROWS)
        entries = step.settings.to_json() | {"coding": step.coding.to_json()}
        (draft / SETTINGS).write_text(json.dumps(entries, indent=1) + "\n", encoding="utf-8")
        if step.retries:
            (draft / RETRIES).write_text(json.dumps(step.retries, indent=1) + "\n", encoding="utf-8")
        trained = earlier and (earlier.folder / MODEL, earlier.coding)
        learner.train(step.settings, step.rows, step.coding, draft / MODEL, trained)
        data, model = digests(draft)
        receipt = Receipt(
            number=last.number + 1 if last else 0,
            request_id=request_id or f"{step.action}-{secrets.token_hex(6)}",
            time=timestamp(),
            action=step.action,
            method=learner.METHOD if last else step.settings.model,
            guarantee=str(learner.GUARANTEE),
            rows=len(step.hit),
            rows_left=len(step.rows),
            features=step.features,
            erased=step.erased,
            milliseconds=round(1000 * (time.perf_counter() - start)),
            data_before=last.data_after if last else None,
            data_after=data,
            model_before=last.model_after if last else None,
            model_after=model,
            previous=last.hash if last else None,
        )
        ledger.append(draft / LEDGER, receipt := ledger.sealed(receipt))
        written.append(receipt)
        chain = {"receipts": receipt.number + 1, "head": receipt.hash}
        return {"kind": "store", "store_format": STORE_FORMAT, "release": metadata.version("jaxunlearn"), **chain}

    atomic.write(folder, fill)
    return written[0]


def digests(folder: Path) -> tuple[str, str]:
    """Of the data and of the model. Without a salt that goes with them, they could confirm a guess at an erased row."""

    def digest(*names: str) -> str:
        return hashlib.sha256("".join(sha256(folder / name) for name in (SALT, *names)).encode()).hexdigest()

    # The model's manifest holds the hash of each of its files.
    return digest(ROWS), digest(SETTINGS, f"{MODEL}/{MANIFEST}")
