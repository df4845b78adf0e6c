import contextlib
import errno
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.checkpoint import arrays, atomic
from jaxunlearn.checkpoint.manifest import serialised, sha256


def save(value, folder):
    ju.save(ju.Dataset(np.full((3, 2), value), np.full(3, value)), folder)


def load(folder):
    data = ju.load(folder)
    (value,) = {*data.x.ravel(), *data.y}
    return value


def subfolders(folder):
    return [path for path in folder.iterdir() if path.is_dir()]


@pytest.fixture
def folder(tmp_path):
    save(1, tmp_path / "checkpoint")
    return tmp_path / "checkpoint"


def test_a_save_erases_the_earlier_one_and_nothing_else(folder):
    (old,) = subfolders(folder)
    (folder / "arrays-of-mine").mkdir()
    (folder / "notes.txt").write_text("mine")
    save(2, folder)
    assert load(folder) == 2
    assert not old.exists()
    assert (folder / "arrays-of-mine").exists()
    assert (folder / "notes.txt").exists()


@pytest.mark.parametrize(("name", "text"), [("thesis.tex", ""), ("manifest.json", '{"a": 1}'), ("manifest.json", "{")])
def test_what_is_not_ours_is_left_untouched(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(ju.StorageError, match=f"not a jaxunlearn checkpoint, and holds '{name}'"):
        save(1, tmp_path)
    with pytest.raises(ju.StorageError, match="is a file"):
        save(1, tmp_path / name)
    with pytest.raises(ju.StorageError, match="Cannot save"):
        save(1, tmp_path / name / "below")
    for path in (tmp_path, tmp_path / name, tmp_path / "nowhere"):
        with pytest.raises(ju.StorageError, match=r"manifest\.json"):
            ju.load(path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, text)]


@pytest.mark.parametrize("damage", ["truncate", "flip", "delete"])
def test_damage_to_any_file_is_named(damage, folder):
    files = [folder / "manifest.json", *(path for path in folder.glob("*/**/*") if path.is_file())]
    assert len(files) > 2
    for path in files:
        whole = path.read_bytes()
        half = len(whole) // 2
        if damage == "delete":
            path.unlink()
        else:
            path.write_bytes(whole[:half] + (bytes([whole[half] ^ 1]) + whole[half + 1 :]) * (damage == "flip"))
        with pytest.raises(ju.StorageError, match=re.escape(str(path))):
            ju.load(folder)
        path.write_bytes(whole)
    assert load(folder) == 1


def test_an_edited_manifest_is_refused_and_a_damaged_one_can_be_saved_over(folder):
    path = folder / "manifest.json"
    path.write_text(path.read_text().replace('"partial": false', '"partial": true'))
    with pytest.raises(ju.StorageError, match="checksum"):
        ju.load(folder)
    path.write_text(path.read_text()[:40])
    save(2, folder)
    assert load(folder) == 2


def test_a_newer_format_is_neither_read_nor_overwritten(folder):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    for action in (load, lambda folder: save(2, folder)):
        with pytest.raises(ju.StorageError, match=r"format version 3, newer .* Upgrade"):
            action(folder)


def test_a_kind_is_never_imported_by_name(tmp_path):
    atomic.write(tmp_path, lambda subfolder: {"kind": "jaxunlearn.linear.model:LinearModel"})
    with pytest.raises(ju.StorageError, match="does not know"):
        ju.load(tmp_path)


@pytest.mark.parametrize(("sample", "kind"), [("store/format_1/logistic", "store"), ("sisa/format_1", "sisa")])
def test_a_store_or_an_ensemble_that_lost_its_manifest_is_not_saved_over(sample, kind, tmp_path):
    folder = shutil.copytree(
        Path(__file__).parents[1] / sample, tmp_path / "copy", ignore=lambda *_: [".gitattributes"]
    )
    (folder / "manifest.json").unlink()
    before = set(folder.rglob("*"))
    with pytest.raises(ju.StorageError, match=f"holds a saved '{kind}'"):
        save(1, folder)
    assert before <= set(folder.rglob("*"))


def test_a_users_own_folder_of_parts_is_left_untouched(folder, tmp_path):
    for place in (folder, tmp_path / "other"):
        (mine := place / "parts" / ("a" * 32)).mkdir(parents=True)
        (mine / "chunk.bin").write_text("mine")
        with contextlib.suppress(ju.StorageError):
            save(2, place)
        assert (mine / "chunk.bin").read_text() == "mine"
    assert load(folder) == 2


def test_nothing_is_written_if_no_name_for_the_folder_is_safe(tmp_path, monkeypatch):
    (place := tmp_path / "a\\b").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(place))
    with pytest.raises(ju.StorageError, match="Rename the folder"):
        save(1, place / "data")
    assert not list(tmp_path.rglob("*.zarray"))


def claim(folder, shape, *, in_header=()):
    """Give x another shape, under hashes that are right."""
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["checksum"]
    manifest["arrays"][0]["shape"] = shape if "chunks" not in in_header else [3, 2]
    header = folder / manifest["folder"] / "orbax/0/.zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | dict.fromkeys(in_header, shape)))
    manifest["files"]["orbax/0/.zarray"] = sha256(header)
    (folder / "manifest.json").write_bytes(serialised(manifest))


@pytest.mark.parametrize(
    ("shape", "in_header", "message"),
    [
        ([10**9, 2], (), "gives another size"),
        ([10**13, 2], ("chunks",), "gives another size"),
        ([10**13, 2], ("shape",), "160,000,000,000,0.. bytes, over the limit"),
        ([10**30, 0], (), "does not hold x"),
        ([-3, -2], (), "negative"),
    ],
)
def test_a_shape_is_not_taken_on_trust(shape, in_header, message, folder):
    claim(folder, shape, in_header=in_header)
    with pytest.raises(ju.StorageError, match=message):
        ju.load(folder)


@pytest.mark.parametrize("depth", [101, 100_000])
def test_a_deeply_nested_manifest_is_damaged(depth, folder):
    (folder / "manifest.json").write_text("[" * depth + "]" * depth)
    with pytest.raises(ju.StorageError, match="limit of 100 levels"):
        ju.load(folder)


def test_a_huge_manifest_is_not_read(folder):
    os.truncate(folder / "manifest.json", 2**28 + 1)
    with pytest.raises(ju.StorageError, match="over the limit of 268,435,456"):
        ju.load(folder)


def test_a_read_only_folder_loads_and_is_not_written_to(folder):
    (folder / ".jaxunlearn.lock").unlink(missing_ok=True)
    before = {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}
    for path in before:
        path.chmod(0o555)
    try:
        assert load(folder) == 1
        # Permissions do not bind the superuser, so look for writes as well.
        assert {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))} == before
    finally:
        for path in before:
            path.chmod(0o755)


def test_a_full_disk_leaves_the_earlier_checkpoint_and_no_litter(folder, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ju.StorageError, match="No space left"):
        save(2, folder)
    assert (load(folder), len(subfolders(folder))) == (1, 1)


def test_an_interrupt_just_after_the_swap_keeps_the_new_files_and_erases_the_old(folder, monkeypatch):
    def interrupted(source, target, replace=os.replace):
        replace(source, target)
        if str(target).endswith("manifest.json"):
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save(2, folder)
    assert (load(folder), len(subfolders(folder))) == (2, 1)


def test_earlier_files_that_cannot_be_erased_are_reported(folder, monkeypatch):
    (old,) = subfolders(folder)

    def refuse(path, *arguments, remove=shutil.rmtree, **options):
        if path.is_relative_to(old):
            raise PermissionError("denied")
        remove(path, *arguments, **options)

    monkeypatch.setattr(shutil, "rmtree", refuse)
    with pytest.raises(ju.StorageError, match=f"Saved, but cannot erase .*{old.name}"):
        save(2, folder)
    assert load(folder) == 2


KILLED_SAVES = """
import os, signal, sys
import numpy as np
import orbax.checkpoint
from jaxunlearn import Dataset, save

def kill(name, arguments):
    if name == event and any(str(argument).endswith(ending) for argument in arguments[:2]):
        os.kill(os.getpid(), signal.SIGKILL)

# A child for each, so that the imports are paid for once.
for folder, event, ending in zip(*[iter(sys.argv[1:])] * 3):
    if not os.fork():
        sys.addaudithook(kill)
        save(Dataset(np.full((3, 2), 2), np.full(3, 2)), folder)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL, folder
"""


@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
def test_a_killed_save_leaves_a_whole_checkpoint_and_can_be_repeated(tmp_path):
    kills = {
        "inside Orbax": ("os.rename", "orbax"),
        "before the swap": ("os.rename", "manifest.json"),
        "while erasing": ("os.rmdir", ""),
        "the first save": ("os.rename", "orbax"),
    }
    survivors = {"inside Orbax": 1, "before the swap": 1, "while erasing": 2}
    for name in survivors:
        save(1, tmp_path / name)
    arguments = [each for name, at in kills.items() for each in (tmp_path / name, *at)]
    done = subprocess.run([sys.executable, "-c", KILLED_SAVES, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name, survivor in survivors.items():
        assert (load(tmp_path / name), len(subfolders(tmp_path / name))) == (survivor, 2), name
    with pytest.raises(ju.StorageError, match="No checkpoint"):
        ju.load(tmp_path / "the first save")
    for name in kills:
        save(3, tmp_path / name)
        assert (load(tmp_path / name), len(subfolders(tmp_path / name))) == (3, 1), name


@pytest.mark.parametrize(("module", "step"), [(atomic, "verified"), (arrays, "read")])
def test_a_reader_that_a_writer_overtakes_gets_the_new_checkpoint(module, step, folder, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.undo()
        save(2, folder)
        return getattr(module, step)(*arguments)

    monkeypatch.setattr(module, step, overtaken)
    assert load(folder) == 2


def test_writers_and_readers_at_once(folder):
    with ThreadPoolExecutor(4) as pool:
        jobs = [(pool.submit(save, value, folder), pool.submit(load, folder)) for value in range(2, 8)]
    assert all(writer.result() is None and reader.result() in range(1, 8) for writer, reader in jobs)
    assert load(folder) in range(2, 8)
    assert len(subfolders(folder)) == 1
