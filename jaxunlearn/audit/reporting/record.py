"""The one sheet that a privacy officer files, and the sentences that an audit's and a store's share."""

import dataclasses
import os
import platform
from collections.abc import Sequence
from datetime import MAXYEAR, MINYEAR, date, datetime
from importlib import metadata
from typing import Any, Literal, TypeAlias

from jaxunlearn.audit.reporting import files, page, terminal
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.printing import printable, timestamp

Answer: TypeAlias = Literal["yes", "no_trace_found", "cannot_tell", "no", "nothing_to_erase"]

FORMAT_VERSION = 1
# Users' text is cut, so that the sheet stays on one page.
_MOST_NAMES, _LONGEST_NAME = 3, 40

EXACT = "the same as one trained from scratch on the remaining data alone"
TREAT_AS_KEPT = "Treat the data as not erased."
THIS_MODEL_ONLY = "That is true of this model only: see “What is not covered”."
EARLIER_MODELS = "Earlier models, backups, logs and exports. Whoever holds one may still learn the data from it."
LAW = "Whether this meets a legal duty to erase."


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Record:
    """What became of one request, in plain words. It comes from `Report.record` or `Store.record`.

    Attributes:
        answer: "yes", checked directly; "no_trace_found" by tests, which is no proof; "cannot_tell"; "no"; or
            "nothing_to_erase".
        question, headline, explanation: What that answers, the answer in words, and how to read it.
        asked: What the request was. It names nobody unless you ask.
        requested_at, carried_out_at, checked_at: In UTC, as in ISO 8601; None where unknown.
        models: The hashes "before" and "after", None where unknown; for a store's earlier request, also "checked".
        hashes: How to compute them again.
        done, guaranteed, not_covered, checked: The rest of the sheet.
        versions: Of the software that made the checks.
    """

    answer: Answer
    question: str
    headline: str
    explanation: list[str]
    request_id: str | None
    asked: str
    requested_at: str | None
    carried_out_at: str | None
    checked_at: str | None
    models: dict[str, str | None]
    hashes: str
    done: str
    guaranteed: str
    not_covered: list[str]
    checked: list[str]
    versions: dict[str, str]

    def to_dict(self) -> dict[str, Any]:
        """The contents of the JSON file."""
        return {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the sheet alone as ".html", which prints on one page, or the same facts as ".json"."""
        files.write(path, page=lambda: page.sheet(self), contents=self.to_dict)

    def __repr__(self) -> str:
        return terminal.sheet(self)

    def _repr_html_(self) -> str:
        return page.framed(page.sheet(self))


def versions() -> dict[str, str]:
    packages = {name: metadata.version(name) for name in ("jaxunlearn", "jax", "jaxlib", "numpy")}
    return packages | {"python": platform.python_version()}


def request_time(given: date | str | None) -> str | None:
    """A day stays a day, and a time needs its zone: neither is made up."""
    if given is None:
        return None
    value: Any = given
    if isinstance(given, str):
        for kind in (datetime, date):
            try:
                value = kind.fromisoformat(given)
            except ValueError:
                continue
    is_zoned = not isinstance(value, datetime) or value.tzinfo is not None
    # Another zone could take a time in the first or the last year out of the calendar.
    if not (isinstance(value, date) and is_zoned and MINYEAR < value.year < MAXYEAR):
        raise InputError(
            f"requested_at must be a day, or a time with its zone, not {given!r:.60}. Write it as 2026-03-14 or as "
            "2026-03-14T09:30+01:00."
        )
    return timestamp(value) if isinstance(value, datetime) else value.isoformat()


def quoted(values: Sequence[Any]) -> str:
    """The first few, each cut short."""
    texts = [printable(str(value)) for value in values[:_MOST_NAMES]]
    shown = ", ".join(f"“{text[:_LONGEST_NAME]}{'…' if text[_LONGEST_NAME:] else ''}”" for text in texts)
    return f"{shown} and {len(values) - _MOST_NAMES:,} more" if len(values) > _MOST_NAMES else shown
