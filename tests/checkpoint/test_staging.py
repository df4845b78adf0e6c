import os
import signal
import subprocess
import sys
import tempfile

import pytest

from jaxunlearn.checkpoint import staging
from jaxunlearn.checkpoint.staging import publish_files, publish_folder, replace_file, staged

WRITER = """
import pathlib, sys
from jaxunlearn.checkpoint.staging import staged

with staged(pathlib.Path(sys.argv[1])) as folder:
    (folder / "draft").write_text("erased rows")
    print("jax" in sys.modules, flush=True)
    sys.stdin.read()
"""


def test_a_writers_files_stay_while_it_lives_and_go_with_the_next_once_it_is_killed(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", WRITER, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as it:
        assert it.stdout.readline().strip() == b"False"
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


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_replaced_file_keeps_its_link_and_its_permissions(tmp_path):
    replace_file(real := tmp_path / "real", b"old")
    real.chmod(0o600)
    (link := tmp_path / "link").symlink_to(real)
    replace_file(link, b"new")
    assert (real.read_bytes(), real.stat().st_mode & 0o777, link.is_symlink()) == (b"new", 0o600, True)
    assert names(tmp_path) == ["link", "real"]


def test_what_cannot_reach_the_disk_is_not_published(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left")

    (tmp_path / "a").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        replace_file(tmp_path / "a", b"new")
    for publishing in (publish_files(tmp_path), publish_folder(tmp_path / "new")):
        with pytest.raises(OSError, match="No space"), publishing as draft:
            (draft / "a").write_text("new")
    assert (names(tmp_path), (tmp_path / "a").read_text()) == (["a"], "old")


@pytest.mark.parametrize("publish", [publish_files, publish_folder])
def test_files_appear_in_the_order_asked_for(publish, tmp_path, monkeypatch):
    moved = []
    monkeypatch.setattr(os, "replace", lambda old, new: moved.append(new.name) or os.rename(old, new))  # noqa: PTH104
    with publish(tmp_path, last=("b", "a")) as draft:
        for name in "abc":
            (draft / name).touch()
    assert (moved, names(tmp_path)) == (["c", "b", "a"], ["a", "b", "c"])


def test_a_new_folder_appears_whole_and_never_over_other_files(tmp_path):
    folder = tmp_path / "parent" / "new"
    with publish_folder(folder) as draft:
        (draft / "a").write_text("first")
        assert not folder.exists()
    with pytest.raises(FileExistsError), publish_folder(folder) as draft:
        (draft / "a").write_text("second")
    assert (names(folder.parent), names(folder), (folder / "a").read_text()) == (["new"], ["a"], "first")
