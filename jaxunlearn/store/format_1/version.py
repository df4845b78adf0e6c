"""A version that has all its rows in one Parquet file, and its model as `ju.save` writes it."""

import hashlib
import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jaxunlearn.checkpoint.manifest import MANIFEST, checked_bytes, sha256
from jaxunlearn.store.data.parts import Files
from jaxunlearn.store.difference import Difference
from jaxunlearn.store.version import OTHER_CODING, SALT, SETTINGS, Step, Version, Volume

if TYPE_CHECKING:
    from jaxunlearn.store.data.rows import Rows
    from jaxunlearn.store.data.segments import Segments

ROWS = "rows.parquet"

_MODEL = "model"
# Its means and deviations were summed in floating point, where today's are rounded once.
_ROUNDING = 1e-12


class FirstFormat(Version):
    """It offers segments and a model's files that exist only in memory, so a request migrates it by saving them."""

    @cached_property
    def volumes(self) -> list[Volume]:
        return []

    @cached_property
    def segments(self) -> "Segments":
        from jaxunlearn.store.data.segments import Segments

        return Segments.of(self._rows, self.settings)

    @cached_property
    def files(self) -> Files:
        """SISA has none: its network was another, so every shard is trained again."""
        if self._is_sisa:
            return Files({})
        from jaxunlearn.checkpoint import storage
        from jaxunlearn.linear.model import theta_of
        from jaxunlearn.store.models.linear import files_of

        return Files({}).replaced(files_of(theta_of(storage.load(self.folder / _MODEL))))

    @property
    def learner(self) -> Any:
        if not self._is_sisa:
            return super().learner
        from jaxunlearn.store.format_1 import sisa

        return sisa

    @cached_property
    def model(self) -> Any:
        source = self.folder / _MODEL if self._is_sisa else self.files
        return self.learner.load(self.settings, self.coding, source)

    def digests(self) -> tuple[str, str]:
        def digest(*names: str) -> str:
            return hashlib.sha256("".join(sha256(self.folder / name) for name in (SALT, *names)).encode()).hexdigest()

        # The model's manifest holds the hash of each of its files.
        return digest(ROWS), digest(SETTINGS, f"{_MODEL}/{MANIFEST}")

    def share_retrained(self, step: Step) -> float | None:
        return 1.0 if self._is_sisa else None

    def stale(self) -> Difference | None:
        from jaxunlearn.store.models.coding import Coding

        ours, new = self.coding, Coding.of(self.segments.sums, self.settings)
        forms = [(each.classes, each.encoder.positions, each.encoder.categories) for each in (ours, new)]
        if forms[0] != forms[1]:
            return OTHER_CODING
        for name, (mean, deviation) in new.encoder.scales.items():
            for stored, exact in zip(ours.encoder.scales[name], (mean, deviation), strict=True):
                if not math.isclose(stored, exact, rel_tol=0, abs_tol=_ROUNDING * deviation + 4 * math.ulp(mean)):
                    return OTHER_CODING
        return None

    def refitted(self) -> Any:
        return self.learner.fit(self.settings, self._rows, self.coding) if self._is_sisa else super().refitted()

    @property
    def _is_sisa(self) -> bool:
        return self.settings.model == "sisa"

    @cached_property
    def _rows(self) -> "Rows":
        from jaxunlearn.store.data.rows import Rows
        from jaxunlearn.tables.arrow import pa, pq

        content = checked_bytes(self.folder / ROWS, self.manifest["files"][ROWS])
        return Rows(pq.ParquetFile(pa.BufferReader(content)).read().combine_chunks())
