"""`jaxunlearn demo` and `jaxunlearn run`."""

import argparse
import logging
import sys
from pathlib import Path
from typing import Any

from jaxunlearn.cli import streams

log = logging.getLogger(__name__)


def register(commands: Any) -> None:
    about = "forget rows of a data set that ships with scikit-learn, and compare with a retrain"
    demo = commands.add_parser("demo", help=about, description=about, allow_abbrev=False)
    demo.add_argument("--out", type=Path, metavar="DIR", help="also write report.html and results.json here")
    demo.set_defaults(command=_demo)

    about = "train, unlearn with each method of a config, retrain and audit; or run its [benchmark] or [tofu]"
    run = commands.add_parser("run", help=about, description=about, allow_abbrev=False)
    run.add_argument("config", type=Path, metavar="CONFIG", help="a TOML file; see docs/experiments.md")
    run.add_argument("--out", type=Path, metavar="DIR", required=True, help="for the report and the results")
    run.add_argument(
        "--data", type=Path, metavar="FOLDER", default=Path(), help="where the config's paths start (default: here)"
    )
    run.add_argument("--seed", type=int, metavar="N", help="in place of the config's seed")
    run.set_defaults(command=lambda arguments: _run(arguments.config, arguments.data, arguments.out, arguments.seed))


def _demo(arguments: argparse.Namespace) -> int:
    from importlib import resources

    with resources.as_file(resources.files("jaxunlearn.experiment") / "demo.toml") as config:
        return _run(config, Path(), arguments.out)


def _run(config: Path, data: Path, out: Path | None, seed: int | None = None) -> int:
    from jaxunlearn.checkpoint.atomic import folder_at
    from jaxunlearn.cli.cache import use_compilation_cache
    from jaxunlearn.core.history import FAILURES
    from jaxunlearn.experiment.config.file import is_tofu, read_config
    from jaxunlearn.experiment.results import output
    from jaxunlearn.experiment.results.summary import summary
    from jaxunlearn.experiment.run import Experiment

    use_compilation_cache()
    if out is not None and is_tofu(config):
        return _tofu(config, data, folder_at(out), seed)
    settings = read_config(config).seeded(seed)
    if settings.benchmark is not None and out is not None:
        return _sweep(settings, data, folder_at(out))
    experiment = Experiment.load(settings, data, progress=sys.stderr.isatty())
    if out is not None:
        output.clear(folder := folder_at(out))
    comparison = experiment.run(progress=sys.stderr.isatty())
    _show(summary(comparison.results), saved=out is not None)
    if out is not None:
        output.write(folder, comparison)
        log.info("Wrote %s and %s", out / output.PAGE, out / output.RESULTS)
    # A verdict is a result, not a failure: that of "no update" should be a leak.
    failed = [row for row in comparison.results["methods"] if row["status"] in FAILURES]
    for row in failed:
        log.error("%s ended with the status %r.", row["label"], row["status"])
    return 1 if failed else 0


def _sweep(config: Any, data: Path, out: Path) -> int:
    from jaxunlearn.core.history import FAILURES
    from jaxunlearn.experiment.benchmark.journal import NAME
    from jaxunlearn.experiment.configured_sweep import PLOT, sweep

    timings = sweep(config, config.benchmark, data, out, progress=sys.stderr.isatty())
    _show(str(timings), saved=True)
    timings.plot(out / PLOT)
    log.info("Wrote %s and %s", out / NAME, out / PLOT)
    failed = [each for each in timings.records if each["status"] in FAILURES or each["seconds"] is None]
    for each in failed:
        log.error("%s ended with the status %r on %s rows.", each["method"], each["status"], f"{each['rows']:,}")
    return 1 if failed else 0


def _tofu(config: Path, data: Path, out: Path, seed: int | None) -> int:
    from jaxunlearn.experiment.config.file import validated
    from jaxunlearn.experiment.tofu import report
    from jaxunlearn.experiment.tofu.config import TofuConfig
    from jaxunlearn.experiment.tofu.run import Run

    run = Run.load(validated(TofuConfig, config).seeded(seed), data, out, progress=sys.stderr.isatty())
    report.clear(out)
    report.write(out, results := run.results())
    _show(report.summary(results), saved=True)
    log.info("Wrote %s and %s", out / report.REPORT, out / report.RESULTS)
    for failure in (failures := report.failures(results)):
        log.error("%s", failure)
    return 1 if failures else 0


def _show(text: str, *, saved: bool) -> None:
    """Results that go to files must not be lost to a closed or full standard output."""
    try:
        print(text, flush=True)
    except OSError as error:
        if not saved:
            raise
        log.warning("The summary could not be printed: %s.", error.strerror)
        streams.drop_unwritten()
