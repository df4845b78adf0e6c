"""Telling a retry from another request under the same id, by keyed hashes of what each asked for.

A fingerprint has up to three parts: "names", of the rows and columns; "values", of a table's cells; and "files",
of the wording of a request that came in files, which may well be deleted once it has been served.
"""

import hmac
import json
from pathlib import Path
from typing import Any, Protocol

from jaxunlearn.core.errors import RequestError
from jaxunlearn.store.ledger import Receipt
from jaxunlearn.store.version import Fingerprints, Step, Version


class Request(Protocol):
    @property
    def files(self) -> list[Path]: ...

    @property
    def erases(self) -> bool: ...

    def step(self) -> Step:
        """What it would do to the store, unless it is refused."""

    def wording(self) -> Any:
        """All that was asked besides the files' contents."""

    def contents(self) -> dict[str, Any]:
        """Its "names" and any "values", whatever their order and the format of its files."""

    def was_done_by(self, receipt: Receipt) -> bool:
        """Whether the receipt and the rows show that, for a request with no whole fingerprint."""


def after(now: Version, request_id: str | None, request: Request) -> Fingerprints:
    """The fingerprints to keep. A hash of values could confirm a guess at them, so none outlasts an erasure."""
    kept = split(now.retries)[0] if request.erases else now.retries
    if request_id is None:
        return kept
    parts = request.contents() | ({"files": _wording(request)} if request.files else {})
    return kept | {request_id: {part: _hashed(now, each) for part, each in parts.items()}}


def split(fingerprints: Fingerprints) -> tuple[Fingerprints, Fingerprints]:
    """The parts that may last, and those that must go at the next erasure."""
    lasting: Fingerprints = {}
    passing: Fingerprints = {}
    for name, parts in fingerprints.items():
        for part, digest in parts.items():
            (lasting if part in ("names", "files") else passing).setdefault(name, {})[part] = digest
    return lasting, passing


def require_same(now: Version, served: Receipt, request: Request) -> None:
    if additions := now.undoing(served):
        raise RequestError(
            f"The request id {served.request_id!r} was served at {served.time}, but receipt {additions[-1].number} has "
            "since brought back some of what it erased. Nothing was changed. To erase that again, use a new request id."
        )
    recorded = now.fingerprint(served.request_id)
    gone = request.files and not any(path.exists() for path in request.files)
    if gone and recorded.get("files") == _hashed(now, _wording(request)):
        return
    parts = {part: _hashed(now, each) for part, each in request.contents().items()}
    if any(recorded.get(part, each) != each for part, each in parts.items()):
        problem = "and was another request. Nothing was changed. Give this one an id of its own."
    elif parts.keys() <= recorded.keys() or request.was_done_by(served):
        return
    else:
        problem = (
            "but the store is not as this request would have left it. Nothing was changed. If it is another request, "
            "give it an id of its own."
        )
    raise RequestError(f"The request id {served.request_id!r} was served at {served.time}, {problem}")


def _wording(request: Request) -> Any:
    return [sorted(str(path.absolute()) for path in request.files), request.wording()]


def _hashed(now: Version, value: Any) -> str:
    return hmac.digest(now.key, f"request:{json.dumps(value, sort_keys=True)}".encode(), "sha256")[:16].hex()
