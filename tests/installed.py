"""Install the project as a user does, and run the demo and the manual's example of each extra.

Run: python -m tests.installed SOURCE PYTHON [EXTRA ...]

SOURCE is the URL of a wheel or of a git repository. Each extra has a fresh environment with nothing else in it, and a
folder outside the checkout.
"""

import os
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

from uv import find_uv_bin

from tests import stand_ins
from tests.pages import ROOT, commands

BARE = "none"
# For each extra: the page, the language of its examples, and a word that the chosen ones have.
EXAMPLES = {
    BARE: [("README.md", "python", "")],
    "tables": [("docs/store.md", "sh", "loans"), ("docs/store.md", "python", "")],
    "pretrained": [("docs/encoders.md", "python", ""), ("docs/pretrained.md", "python", "")],
    "lm": [("docs/lm_command.md", "sh", "forget"), ("docs/tofu.md", "python", "")],
    "equinox": [("docs/models.md", "python", "")],
    "parquet": [("docs/datasets.md", "python", "read_parquet")],
    "tfds": [("docs/datasets.md", "python", "datasets.load")],
    "flower": [("docs/flower.md", "sh", "run")],
}
# `all` adds nothing, and the others need their hardware.
UNTRIED = {"all", "cuda", "tpu"}


def check(source, python, extra, scratch):
    venv = scratch / "venv"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    # Each environment takes the last one's place, so that what Python and JAX compiled serves again.
    environment |= {"PYTHONPYCACHEPREFIX": str(scratch / "python"), "JAX_COMPILATION_CACHE_DIR": str(scratch / "jax")}
    environment |= {"HF_HUB_OFFLINE": "1", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    def run(*words, folder=scratch):
        done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{done.stdout}{done.stderr}With the extra {extra}, {words} exited with {done.returncode}.")

    run(find_uv_bin(), "venv", "--clear", "--python", python, venv)
    name = "jaxunlearn" if extra == BARE else f"jaxunlearn[{extra}]"
    run(find_uv_bin(), "pip", "install", "--python", venv, f"{name} @ {source}")
    if extra == BARE:
        run(venv / "bin" / "jaxunlearn", "demo", "--out", "demo")
        assert (scratch / "demo" / "report.html").stat().st_size
    for name, language, word in EXAMPLES[extra]:
        page, folder = ROOT / name, Path(tempfile.mkdtemp(dir=scratch))
        stand_ins.prepare(page, folder, language)
        if language == "python":
            # -P keeps the script's folder, and so the checkout, off the path.
            run(venv / "bin" / "python", "-P", ROOT / "tests" / "pages.py", page, word, folder=folder)
        else:
            chosen = [arguments for arguments in commands(page) if word in arguments]
            assert chosen, f"{name} has no command with {word!r}"
            for arguments in chosen:
                run(venv / "bin" / "jaxunlearn", *arguments, folder=folder)


def main(source, python, *extras):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    assert declared.keys() - UNTRIED == EXAMPLES.keys() - {BARE}, "Give each extra an example."
    with tempfile.TemporaryDirectory() as scratch:
        for extra in extras or EXAMPLES:
            started = time.perf_counter()
            check(source, python, extra, Path(scratch))
            print(f"{source} with the extra {extra}: ran in {time.perf_counter() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
