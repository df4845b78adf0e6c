"""The files of a run. Nothing else in the folder is touched."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxunlearn.audit.report import save_comparison
from jaxunlearn.core.errors import InputError
from jaxunlearn.experiment.plot import loss_change_figure
from jaxunlearn.experiment.run import Comparison
from jaxunlearn.experiment.summary import introduction

# In the order of publication: results.json is there only when the run is complete.
PLOT, REPORTS, PAGE, RESULTS = FILES = ("loss_change.png", "report.json", "report.html", "results.json")


def clear(folder: Path) -> None:
    """Remove an earlier run's files before training, so that a run that fails cannot leave them as its own."""
    with _staging(folder):
        for name in reversed(FILES):
            (folder / name).unlink(missing_ok=True)


def write(folder: Path, comparison: Comparison) -> None:
    with _staging(folder) as staging:
        loss_change_figure(comparison.losses).savefig(staging / PLOT, dpi=130)
        for name in (REPORTS, PAGE):
            save_comparison(comparison.reports, staging / name, note=introduction(comparison.results))
        (staging / RESULTS).write_text(json.dumps(comparison.results, indent=2, allow_nan=False) + "\n")
        for name in FILES:
            (staging / name).replace(folder / name)


@contextlib.contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".staging-") as staging:
            yield Path(staging)
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder}: {error.strerror}. Choose another --out.") from error
