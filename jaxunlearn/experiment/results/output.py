"""The files of a run. Nothing else in the folder is touched."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from jaxunlearn.audit.reporting.files import earlier_contents, is_report
from jaxunlearn.audit.reporting.report import save_comparison
from jaxunlearn.checkpoint.staging import publish_files
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.experiment.config.methods import NO_UPDATE
from jaxunlearn.experiment.results.plot import loss_change_figure
from jaxunlearn.experiment.results.records import Comparison
from jaxunlearn.experiment.results.summary import introduction

# In the order of publication: results.json is there only when the run is complete.
REPORTS, PLOT, PAGE, RESULTS = FILES = ("report.json", "loss_change.png", "report.html", "results.json")
_DRAFT = re.compile(r"\.report-[0-9a-f]{16}")


def clear(folder: Path) -> None:
    """Remove an earlier run's files before training, so that a run that fails cannot leave them as its own."""
    with _staging(folder):
        require_replaceable(folder)
        for name in reversed(FILES):
            (folder / name).unlink(missing_ok=True)
        for each in filter(_is_old_staging, folder.glob(".staging-*")):
            shutil.rmtree(each)


def write(folder: Path, comparison: Comparison) -> None:
    with _staging(folder) as staging:
        loss_change_figure(comparison.losses).savefig(staging / PLOT, dpi=130)
        for name in (REPORTS, PAGE):
            save_comparison(comparison.reports, staging / name, note=introduction(comparison.results))
        (staging / RESULTS).write_text(json.dumps(comparison.results, indent=2, allow_nan=False) + "\n")
        require_replaceable(folder)


def require_replaceable(folder: Path) -> None:
    """A name proves nothing, so each file that would go must look like a run's."""
    present = [name for name in FILES if os.path.lexists(folder / name)]
    found = {name: earlier_contents(folder / name) for name in present if (folder / name).is_file()}
    ours = {name for name in (REPORTS, PAGE) if is_report(text := found.get(name, b"")) and NO_UPDATE.encode() in text}
    if all(f'\n  "{key}": '.encode() in found.get(RESULTS, b"") for key in ("format_version", "speedup_from")):
        ours.add(RESULTS)
    # The plot does not say who drew it, but is never without a report.
    if ours and b"Software\0Matplotlib" in found.get(PLOT, b""):
        ours.add(PLOT)
    if foreign := [name for name in present if name not in ours]:
        raise InputError(
            f"{folder} holds {listed(foreign)}, which no earlier run wrote and this one would replace. "
            "Choose another --out, or move them."
        )


def _is_old_staging(path: Path) -> bool:
    """What a killed run of release 0.1.0 left."""
    if path.is_symlink() or not path.is_dir():
        return False
    return all(each.is_file() and (each.name in FILES or _DRAFT.fullmatch(each.name)) for each in path.iterdir())


@contextlib.contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    try:
        with publish_files(folder, last=FILES) as staging:
            yield staging
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder}: {error.strerror}. Choose another --out.") from error
