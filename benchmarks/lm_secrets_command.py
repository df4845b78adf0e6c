"""The whole of `jaxunlearn lm forget` on one sentence that distilgpt2 was taught, from start to exit.

The first command has an empty compilation cache. The second has what the first left there, and another sentence.

Run: python -m benchmarks.lm_secrets_command --data FOLDER --checkpoints FOLDER
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any

import jaxunlearn as ju
from benchmarks.lm_secrets import parser_of, pupil_of
from benchmarks.lm_secrets_texts import LESSONS, TINY, Prose
from benchmarks.record import alone, record
from jaxunlearn.cli.cache import use_compilation_cache

VALIDATION_TEXTS, _FRESH_TEXTS = 48, 32


def _teach(name: str, args: argparse.Namespace, folder: Path) -> None:
    use_compilation_cache()
    pupil_of(name, args, folder)


def _cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def timed_command(model: Path, sentence: str, out: Path) -> dict[str, Any]:
    """The validation file and the cache lie beside `out`."""
    (forget := out.with_suffix(".txt")).write_text(sentence, encoding="utf-8")
    files = ["--forget", forget, "--validation", out.parent / "validation.txt", "--out", out]
    words = [sys.executable, "-m", "jaxunlearn", "lm", "forget", model, *files]
    variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(out.parent / "compiled")}
    started, used = perf_counter(), _cpu_seconds()
    status = subprocess.run(list(map(str, words)), env=variables, check=False).returncode
    return {"exit_status": status, "seconds": perf_counter() - started, "cpu_seconds": _cpu_seconds() - used}


def main() -> None:
    parser = parser_of(__doc__, "lm_secrets_command")
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="that of benchmarks.lm_secrets")
    args = parser.parse_args()
    name = "tiny" if args.tiny else "distilgpt2"
    secrets = LESSONS.get(name, TINY).secrets()
    sentences = dict(zip(("cold", "warm"), (at for at, each in enumerate(secrets) if not each.frame), strict=False))
    prose = Prose.generated() if args.tiny else Prose.read(args.data)
    with tempfile.TemporaryDirectory() as temporary:
        folder, scratch = args.checkpoints or Path(temporary), Path(temporary)
        # This process keeps away from the accelerator until the commands have had it.
        if not (model := folder / name / "taught").exists():
            alone(_teach, name, args, folder)
        (scratch / "validation.txt").write_text("\n\n".join(prose.validation[:VALIDATION_TEXTS]), encoding="utf-8")
        runs = {cache: timed_command(model, secrets[at].text, scratch / cache) for cache, at in sentences.items()}
        print(runs, flush=True)
        use_compilation_cache()
        pupil = pupil_of(name, args, folder)
        pupil.require_known(list(sentences.values()))
        for cache, at in sentences.items():
            if (scratch / cache / "config.json").exists():
                saved = ju.lm.load(scratch / cache)
                runs[cache]["secret"] = pupil.probed(saved, [at])[0]
                runs[cache]["fresh"] = pupil.rise(saved, "WikiText", _FRESH_TEXTS)
    record(args.out, {"model": name, "validation_texts": VALIDATION_TEXTS, "runs": runs})


if __name__ == "__main__":
    main()
