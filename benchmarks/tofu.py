"""TOFU from fine-tuning to the report, as `jaxunlearn run` does it.

Run: python -m benchmarks.tofu configs/tofu.toml --data FOLDER [--checkpoints DIR]
"""

import logging
import tempfile
from pathlib import Path

from benchmarks.record import RESULTS, arguments, record
from jaxunlearn.cli.cache import use_compilation_cache
from jaxunlearn.experiment.config.file import validated
from jaxunlearn.experiment.tofu.config import TofuConfig
from jaxunlearn.experiment.tofu.report import summary
from jaxunlearn.experiment.tofu.run import Run


def main() -> None:
    parser = arguments(__doc__, data="tofu/")
    parser.add_argument("config", type=Path)
    parser.add_argument("--checkpoints", type=Path, metavar="DIR", help="the --out of a run to finish, or to record")
    given = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("jaxunlearn").setLevel(logging.INFO)
    use_compilation_cache()
    with tempfile.TemporaryDirectory() as scratch:
        out = given.checkpoints or Path(scratch)
        results = Run.load(validated(TofuConfig, given.config), given.data, out).results()
    print(summary(results))
    record(given.out or RESULTS / f"{given.config.stem}.json", results, "rouge-score")


if __name__ == "__main__":
    main()
