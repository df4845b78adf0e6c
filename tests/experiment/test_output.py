import signal
import subprocess
import sys

from jaxunlearn.experiment.results import output

CONFIG = """
repeats = 0
data = { kind = "sklearn", name = "wine" }
model = { kind = "linear" }
audit = { references = 0 }
requests = [{ kind = "rows", count = 5 }]
methods = [{ name = "linear.Newton" }]
"""
KILLED_RUN = """
import os, runpy, signal
from jaxunlearn.experiment.results import output

def killed(*arguments, save=output.save_comparison, **options):
    save(*arguments, **options)
    os.kill(os.getpid(), signal.SIGKILL)

output.save_comparison = killed
runpy.run_module("jaxunlearn", run_name="__main__")
"""


def test_the_next_run_removes_a_killed_runs_report(tmp_path):
    (config := tmp_path / "run.toml").write_text(CONFIG)
    out = tmp_path / "out"
    done = subprocess.run([sys.executable, "-c", KILLED_RUN, "run", config, "--out", out], capture_output=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert list(out.rglob("report.json"))
    output.clear(out)
    assert not list(out.iterdir())


def test_what_the_first_release_left_goes_too_but_not_a_users_own_folder(tmp_path):
    for name in (".staging-k2x9_a1b/report.json", ".staging-k2x9_a1b/.report-0123456789abcdef", ".staging-site/a.html"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    output.clear(tmp_path)
    assert sorted(path.name for path in tmp_path.rglob("*")) == [".staging-site", "a.html"]
