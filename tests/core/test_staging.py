import signal
import subprocess
import sys
import tempfile

from jaxunlearn.checkpoint import staging
from jaxunlearn.checkpoint.staging import staged

WRITER = """
import pathlib, sys
from jaxunlearn.checkpoint.staging import staged

with staged(pathlib.Path(sys.argv[1])) as folder:
    (folder / "draft").write_text("erased rows")
    print(folder, flush=True)
    sys.stdin.read()
"""


def test_a_writers_files_stay_while_it_lives_and_go_with_the_next_once_it_is_killed(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", WRITER, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as it:
        assert it.stdout.readline()
        with staged(tmp_path) as outer, staged(tmp_path) as inner:
            assert outer.is_dir()
            assert inner.is_dir()
        assert [path.read_text() for path in tmp_path.rglob("draft")] == ["erased rows"]
        it.send_signal(signal.SIGKILL)
    with staged(tmp_path):
        assert not list(tmp_path.rglob("draft"))
    assert not list(tmp_path.iterdir())


def test_what_only_has_the_name_is_left_alone(tmp_path):
    for folder in (tmp_path / ".jaxunlearn-staging-mine", tmp_path / "elsewhere" / "files"):
        folder.mkdir(parents=True)
        (folder / "notes").touch()
    (tmp_path / ".jaxunlearn-staging-link").symlink_to(tmp_path / "elsewhere")
    before = sorted(tmp_path.rglob("*"))
    with staged(tmp_path):
        pass
    assert sorted(tmp_path.rglob("*")) == before


def test_a_folder_that_is_erased_before_it_is_locked_still_serves(tmp_path, monkeypatch):
    def overtaken(make=tempfile.mkdtemp, **options):
        monkeypatch.undo()
        name = make(**options)
        staging.erase_abandoned(tmp_path)
        assert not list(tmp_path.iterdir())
        return name

    monkeypatch.setattr(tempfile, "mkdtemp", overtaken)
    with staged(tmp_path) as folder:
        staging.erase_abandoned(tmp_path)
        folder.rename(tmp_path / "published")
    assert [path.name for path in tmp_path.iterdir()] == ["published"]
