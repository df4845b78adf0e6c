"""What a sweep found, and its table."""

import dataclasses
import os
import textwrap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxunlearn.audit.reporting.wording import counted, duration
from jaxunlearn.core.printing import table
from jaxunlearn.experiment import equal_time
from jaxunlearn.experiment.benchmark.point import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.0f} MB"


def _epochs(short: equal_time.Baseline) -> str:
    return counted(short["epochs"], "epoch") + (f", {duration(short['seconds'])}" if short["seconds"] else "")


def _named(record: Record) -> str:
    mesh = f", mesh {record['mesh']}" if record["mesh"] else ""
    request = f", request {record['request']}" if record["request"] else ""
    return f"{record['method']} at {record['rows']:,} rows{mesh}{request}"


# heading: the record's key, and how to show it. A column that no record has a value for is left out.
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "rows": ("rows", "{:,}".format),
    "mesh": ("mesh", str),
    "request rows": ("request_rows", "{:,}".format),
    "method": ("method", str),
    "first": ("first_seconds", duration),
    "steady": ("seconds", duration),
    "spread": ("spread", lambda ends: " to ".join(map(duration, ends))),
    "speed-up": ("speedup", lambda ratio: f"{ratio:,.{1 if ratio >= 2 else 2}f}x"),
    "status": ("status", str),
    "verdict": ("verdict", str),
    "accuracy": ("accuracy", "{:.4f}".format),
    "on the class": ("forgotten_class_accuracy", "{:.4f}".format),
    "loss": ("loss", "{:.4g}".format),
    "short retrain": ("short_retrain", lambda short: f"{equal_time.quality(short)} in {_epochs(short)}"),
    "memory": ("peak_host_bytes", _megabytes),
    "on a device": ("peak_device_bytes", _megabytes),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Timings:
    """What `benchmark` returns. Print it for a table.

    Attributes:
        records: A dict for each point and method, ready for JSON or a DataFrame.
        notes: What else a reader of the table should know.
    """

    records: list[Record]
    notes: Sequence[str] = ()

    def plot(self, path: str | os.PathLike[str]) -> "Figure":
        """Draw times and speed-ups, in the format of the path's suffix, such as ".png", ".pdf" or ".svg"."""
        from jaxunlearn.experiment.benchmark import plot  # Matplotlib takes half a second to import.

        return plot.save(self.records, path)

    def __repr__(self) -> str:
        if not (records := self.records):
            return "No point has finished."
        cells = {}
        for heading, (key, show) in _COLUMNS.items():
            if any(each[key] is not None for each in records):
                cells[heading] = ["-" if each[key] is None else show(each[key]) for each in records]
        if "accuracy" in cells:
            cells.pop("loss", None)
        for name in dict.fromkeys(name for each in records for name in each["metrics"] or ()):
            values = [(each["metrics"] or {}).get(name) for each in records]
            cells[f"{name} (metric)" if name in cells else name] = ["-" if v is None else f"{v:.4g}" for v in values]
        notes = [*self.notes, *dict.fromkeys(f"{each['method']}: {each['note']}" for each in records if each["note"])]
        if "short retrain" in cells:
            notes.append("short retrain: the holdout accuracy, or else loss, of the recipe cut to the method's time.")
            notes += filter(None, [equal_time.wins({_named(each): each["short_retrain"] for each in records})])
        if "spread" not in cells:
            del cells["steady"]
            notes.append("Each method ran once, so the speed-ups include compilation.")
        if any(each["speedup"] is None for each in records):
            notes.append("A method that failed, or that the audit failed, has no speed-up.")
        if any(each["programs_from_disk_cache"] for each in records):
            notes.append("Some first calls were shortened by the compilation cache on disk.")
        lines = [textwrap.fill(note, 100, subsequent_indent="  ", break_on_hyphens=False) for note in notes]
        return "\n".join([table(cells, left=("mesh", "method", "status", "verdict")), *[""] * bool(lines), *lines])
