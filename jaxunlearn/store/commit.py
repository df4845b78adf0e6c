"""Writing a store's next version: the sealed files that are new, and a receipt that names all that it has."""

import json
import secrets
import shutil
import time
from pathlib import Path
from typing import Any

import jaxunlearn
from jaxunlearn.checkpoint import atomic
from jaxunlearn.checkpoint.manifest import LINKED_VERSION, Manifest
from jaxunlearn.core.printing import timestamp
from jaxunlearn.store import ledger
from jaxunlearn.store.data.parts import Files, Part
from jaxunlearn.store.ledger import Receipt
from jaxunlearn.store.requests import retries
from jaxunlearn.store.version import (
    KEY,
    LEDGER,
    RETRIES,
    SALT,
    SETTINGS,
    STORE_FORMAT,
    Fingerprints,
    Step,
    Version,
    Volume,
    digests,
    learner_for,
)

# Past this, the receipts so far become a volume, which later requests need not copy.
VOLUME_BYTES = 2**17


def commit(folder: Path, earlier: Version | None, step: Step, request_id: str | None, start: float) -> Receipt:
    """Train, and swap in the next version. Its receipt is in its own ledger, so both appear at once or neither does."""
    learner, last, written = learner_for(step.settings), earlier and earlier.last, []
    known = Files({}) if earlier is None else earlier.files
    trained = (known, earlier.coding) if earlier is not None and known else None
    model = known.replaced(learner.train(step.settings, step.segments.fetched("inputs"), step.coding, trained))

    def fill(draft: Path) -> Manifest:
        if earlier is None:
            (draft / KEY).write_bytes(secrets.token_bytes(32))
        else:
            for name in (KEY, LEDGER):
                shutil.copyfile(earlier.folder / name, draft / name)
        (draft / SALT).write_bytes(secrets.token_bytes(32))
        _write_json(draft / SETTINGS, step.settings.to_json() | {"coding": step.coding.to_json()})
        parts = [*(part for each in step.segments for part in each.parts.values()), *model.parts.values()]
        contents: Manifest = {
            "segments": [each.to_json() for each in step.segments],
            "model": {name: part.name for name, part in model.parts.items()},
            "parts": _placed(draft, parts),
        }
        data_after, model_after = digests(draft, contents)
        receipt = Receipt(
            number=last.number + 1 if last else 0,
            request_id=request_id or f"{step.action}-{secrets.token_hex(6)}",
            time=timestamp(),
            action=step.action,
            method=learner.METHOD if last else step.settings.model,
            guarantee=str(learner.GUARANTEE),
            rows=len(step.hit),
            rows_left=step.segments.count,
            features=step.features,
            erased=step.erased,
            alike=step.alike,
            returned=step.returned,
            milliseconds=round(1000 * (time.perf_counter() - start)),
            data_before=last.data_after if last else None,
            data_after=data_after,
            model_before=last.model_after if last else None,
            model_after=model_after,
            previous=last.hash if last else None,
        )
        written.append(receipt := ledger.sealed(receipt))
        volumes = [*(earlier.volumes if earlier else ()), *_recorded(draft, receipt, step.retries or {})]
        contents["parts"] |= _placed(draft, [part for each in volumes for part in each])
        return {
            # A release that knows only the first version of a manifest will then not even save over the folder.
            "format_version": LINKED_VERSION,
            "kind": "store",
            "store_format": STORE_FORMAT,
            "release": jaxunlearn.__version__,
            "receipts": receipt.number + 1,
            "head": receipt.hash,
            "volumes": [{"receipts": each.receipts.name, "retries": each.retries.name} for each in volumes],
            **contents,
        }

    atomic.write(folder, fill)
    return written[0]


def _recorded(draft: Path, receipt: Receipt, fingerprints: Fingerprints) -> list[Volume]:
    """Write the receipt and the fingerprints, and return the volume that they have filled, if any."""
    ledger.append(path := draft / LEDGER, receipt)
    filled = []
    if path.stat().st_size > VOLUME_BYTES:
        lasting, fingerprints = retries.split(fingerprints)
        filled.append(Volume(Part.new(path.read_bytes(), "sqlite"), Part.new(json.dumps(lasting).encode(), "json")))
        path.unlink()
        ledger.begin(path, receipt.number + 1)
    if fingerprints:
        _write_json(draft / RETRIES, fingerprints)
    return filled


def _placed(draft: Path, parts: list[Part]) -> dict[str, str]:
    """Write those that are new, and return the hash of each."""
    (draft / atomic.PARTS).mkdir(exist_ok=True)
    for part in parts:
        if part.folder is None:
            (draft / atomic.PARTS / part.name).write_bytes(part.read())
    return {part.name: part.digest for part in parts}


def _write_json(path: Path, entries: Any) -> None:
    # With an indent, json encodes in Python, which is slow for a vocabulary.
    path.write_text(json.dumps(entries) + "\n", encoding="utf-8")
