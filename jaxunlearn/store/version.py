"""The files of a store between two requests. They are never changed: a request writes the next version beside them."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxunlearn.checkpoint import atomic
from jaxunlearn.checkpoint.manifest import Manifest
from jaxunlearn.store import ledger
from jaxunlearn.store.data.parts import Files, Part
from jaxunlearn.store.difference import Difference
from jaxunlearn.store.ledger import Ledger, Receipt
from jaxunlearn.store.settings import Settings

if TYPE_CHECKING:
    from jaxunlearn.store.data.segments import Segments
    from jaxunlearn.store.models.coding import Coding

STORE_FORMAT = 2
LEDGER, KEY, SALT, SETTINGS, RETRIES = "ledger.sqlite", "key", "salt", "settings.json", "retries.json"
OTHER_CODING = Difference("The stored preprocessing is not that of the remaining rows.")

Fingerprints = dict[str, dict[str, str]]


class Volume(NamedTuple):
    """Earlier receipts that are no longer copied, and the fingerprints of their requests."""

    receipts: Part
    retries: Part


class Step(NamedTuple):
    """What a request does to a store.

    Attributes:
        segments: The rows that remain, as they will be.
        hit: The ids of the rows that it touches.
        retries: The fingerprints to keep, apart from those in volumes.
    """

    action: Any
    settings: Settings
    segments: "Segments"
    coding: "Coding"
    hit: Any
    features: tuple[str, ...] = ()
    erased: tuple[str, ...] = ()
    alike: tuple[str, ...] = ()
    returned: tuple[str, ...] = ()
    retries: Fingerprints | None = None


@dataclasses.dataclass(frozen=True)
class Version:
    """Each part is read on first use, so that reading the ledger imports neither JAX nor Arrow.

    Attributes:
        trusting: Read the volumes of the ledger without checking their hashes, in order to say what is wrong in them.
    """

    folder: Path
    manifest: Manifest
    trusting: bool = False

    @cached_property
    def volumes(self) -> list[Volume]:
        return [Volume(*map(self._part, (each["receipts"], each["retries"]))) for each in self.manifest["volumes"]]

    @cached_property
    def ledger(self) -> Ledger:
        for volume in () if self.trusting else self.volumes:
            volume.receipts.read()
        return Ledger([*(each.receipts.path for each in self.volumes), self.folder / LEDGER])

    @cached_property
    def receipts(self) -> list[Receipt]:
        return self.ledger.receipts()

    @cached_property
    def first(self) -> Receipt:
        return self.ledger.numbered(0)

    @cached_property
    def last(self) -> Receipt:
        return self.ledger.numbered(self.manifest["receipts"] - 1)

    @cached_property
    def key(self) -> bytes:
        return (self.folder / KEY).read_bytes()

    @cached_property
    def settings(self) -> Settings:
        return Settings.from_json(self._entries)

    @cached_property
    def coding(self) -> "Coding":
        from jaxunlearn.store.models.coding import Coding

        return Coding.from_json(self._entries["coding"])

    @cached_property
    def segments(self) -> "Segments":
        from jaxunlearn.store.data.segment import Segment
        from jaxunlearn.store.data.segments import Segments

        return Segments(tuple(Segment.from_json(each, self._part) for each in self.manifest["segments"]), self.settings)

    @cached_property
    def files(self) -> Files:
        """Of the model, as far as a request can start from them."""
        return Files({name: self._part(part) for name, part in self.manifest["model"].items()})

    @property
    def learner(self) -> Any:
        """The module that `model` belongs to."""
        return learner_for(self.settings)

    @cached_property
    def model(self) -> Any:
        return self.learner.load(self.settings, self.coding, self.files)

    @cached_property
    def retries(self) -> Fingerprints:
        """Those that are not in volumes."""
        return json.loads((self.folder / RETRIES).read_bytes()) if RETRIES in self.manifest["files"] else {}

    def fingerprint(self, request_id: str) -> dict[str, str]:
        """Empty if an earlier release served the request."""
        sources = [*(json.loads(each.retries.read()) for each in self.volumes), self.retries]
        return {part: digest for each in sources for part, digest in each.get(request_id, {}).items()}

    def receipt(self, request_id: str | None) -> Receipt | None:
        return None if request_id is None else self.ledger.under(request_id)

    def erasures(self, kind: Any, names: list[str]) -> list[Receipt | None]:
        """For each name, the latest receipt that erased it, even if it has been added again since."""
        hashes = ledger.keyed_hashes(self.key, kind, names)
        return list(map(self.ledger.latest("erased", hashes).get, hashes))

    def undoing(self, receipt: Receipt) -> list[Receipt]:
        """The additions that brought back some of what that receipt erased."""
        if not (receipt.erased and self.ledger.has_any("returned")):
            return []
        own = {*receipt.erased, *receipt.alike}
        return [each for each in self.receipts[receipt.number :] if not own.isdisjoint(each.returned)]

    def digests(self) -> tuple[str, str]:
        return digests(self.folder, self.manifest)

    def share_retrained(self, step: Step) -> float | None:
        before, after = (self.segments, self.coding), (step.segments, step.coding)
        return self.learner.share_retrained(self.settings, before, after)

    def stale(self) -> Difference | None:
        """What is stored beside the rows and does not follow from them, if anything."""
        from jaxunlearn.store.models.coding import Coding

        for segment in self.segments:
            if segment.none.table.schema != self.segments.schema:
                return Difference(f"{segment.parts['inputs'].path} has other columns than the first segment.")
            if (found := segment.stale(self.settings)) is not None:
                return found
        if self.segments.count != self.last.rows_left:
            return Difference(f"The store has {self.segments.count:,} rows, and not as many as its last receipt says.")
        return None if Coding.of(self.segments.sums, self.settings) == self.coding else OTHER_CODING

    def refitted(self) -> Any:
        """The model of a new fit on the same rows."""
        files = self.learner.train(self.settings, self.segments, self.coding, None)
        return self.learner.load(self.settings, self.coding, files)

    @cached_property
    def _entries(self) -> dict[str, Any]:
        return json.loads((self.folder / SETTINGS).read_bytes())

    def _part(self, name: str) -> Part:
        return Part(name, self.manifest["parts"][name], self._parts_folder)

    @cached_property
    def _parts_folder(self) -> Path:
        return self.folder.parent / atomic.PARTS


def learner_for(settings: Settings) -> Any:
    """The module that trains this kind of model. Reading the ledger should not wait for its imports."""
    if settings.model == "sisa":
        from jaxunlearn.store.models import sisa

        return sisa
    from jaxunlearn.store.models import linear

    return linear


def digests(folder: Path, manifest: Mapping[str, Any]) -> tuple[str, str]:
    """Of the data and of the model, from the hashes that the manifest has of their files.

    They could confirm a guess at an erased row, but for the salt. It is drawn anew for each version and erased with it,
    so it also hides the segments that later versions keep.
    """
    salt, hashes = (folder / SALT).read_bytes(), manifest["parts"]
    data = [
        each | {"files": {role: hashes[name] for role, name in each["files"].items()}} for each in manifest["segments"]
    ]
    model = {name: hashes[part] for name, part in manifest["model"].items()}
    settings = hashlib.sha256((folder / SETTINGS).read_bytes()).hexdigest()

    def digest(value: Any) -> str:
        return hashlib.sha256(salt + json.dumps(value, sort_keys=True).encode()).hexdigest()

    return digest(data), digest([settings, model])
