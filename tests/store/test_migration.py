"""Stores of format 1, as the release wrote them, and the samples of format 2."""

import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import jaxunlearn as ju
from jaxunlearn.checkpoint.manifest import glance
from tests.store.samples import ASKED
from tests.store.tables import answers, assert_alike, files, found_in, stored

HERE = Path(__file__).parent


def sample(model, tmp_path, version=1):
    return ju.store.Store(shutil.copytree(HERE / f"format_{version}" / model, tmp_path / "store"))


def assert_predicts_as_it_did(store, model, version=1):
    with (HERE / f"format_{version}" / f"{model}.csv").open(encoding="utf-8") as file:
        expected = [float(row["probability_yes"]) for row in csv.DictReader(file)]
    np.testing.assert_allclose(answers(store, ASKED)[:, 1], expected, atol=1e-5)


@pytest.mark.parametrize("model", ["logistic", "sisa"])
def test_a_store_of_format_1_is_read_as_it_is_until_a_request_is_served(model, tmp_path):
    before = files((store := sample(model, tmp_path)).folder)
    assert store.verify() == []
    assert store.erased(subject="C-1") == store.forget(subjects="C-1", request_id="first") == store.log()[1]
    assert_predicts_as_it_did(store, model)
    assert store.preview(subjects="C-2").share_retrained == (1 if model == "sisa" else None)
    with pytest.raises(ju.RequestError, match="not in the store"):
        store.forget(subjects="nobody")
    assert files(store.folder) == before

    rows, receipts = pq.read_table(next(store.folder.rglob("rows.parquet"))).to_pylist(), store.log()
    receipt = store.forget(subjects="C-2")
    assert (glance(store.folder)["store_format"], list(store.folder.rglob("rows.parquet"))) == (2, [])
    assert stored(store) == [row for row in rows if row["subject"] != "C-2"]
    assert store.log() == [*receipts, receipt]
    assert (receipt.previous, receipt.data_before) == (receipts[-1].hash, receipts[-1].data_after)
    assert store.erased(subject="C-1") == store.forget(subjects="C-1", request_id="first") == receipts[1]
    assert store.verify(replay=True) == []


@pytest.mark.parametrize("model", ["logistic", "sisa"])
def test_a_store_of_format_2_opens_and_takes_requests(model, tmp_path):
    store = sample(model, tmp_path, 2)
    assert store.verify(replay=model == "logistic") == []
    assert_predicts_as_it_did(store, model, 2)
    assert store.erased(subject="C-1") == store.forget(subjects="C-1", request_id="first") == store.log()[1]
    with pytest.raises(ju.RequestError, match="spelt like"):
        store.forget(subjects="zoë")
    assert store.forget(subjects=["Zoë", "C-2"], ids="040").rows == 3
    assert store.verify(replay=True) == []


def test_a_damaged_store_of_format_1_is_not_migrated(tmp_path):
    store = sample("sisa", tmp_path)
    next(store.folder.rglob(".zarray")).write_bytes(b"")
    before = files(store.folder)
    with pytest.raises(ju.StorageError, match="zarray"):
        store.forget(subjects="C-2")
    assert files(store.folder) == before


CHANGES = ("mkdir", "rename", "replace", "fsync", "unlink", "rmdir")


def before_each_change(patch, act):
    """Call `act` wherever the folder is about to change, apart from the changes that `act` makes itself."""
    acting = []

    def watched(call):
        def change(*arguments, **options):
            if not acting:
                acting.append(True)
                try:
                    act()
                finally:
                    acting.clear()
            return call(*arguments, **options)

        return change

    for name in CHANGES:
        patch.setattr(os, name, watched(getattr(os, name)))


def test_a_kill_at_any_step_of_the_migration_leaves_the_store_as_before_or_as_after(tmp_path, monkeypatch):
    store, copies = sample("logistic", tmp_path), []
    before, name = files(store.folder), "C-29"
    with monkeypatch.context() as patch:
        before_each_change(patch, lambda: copies.append(shutil.copytree(store.folder, tmp_path / str(len(copies)))))
        store.forget(subjects=name)
    served = []
    for copy in map(ju.store.Store, copies):
        assert copy.verify() == []
        served.append(copy.erased(subject=name) is not None)
        left = {store.folder / path.relative_to(copy.folder): each for path, each in files(copy.folder).items()}
        assert (copy.folder / "parts").exists() == served[-1]
        assert left == (files(store.folder) if served[-1] else before)
    assert served == sorted(served)
    assert min(served.count(True), served.count(False)) > 10
    assert not found_in(store.folder, [name])
    (late := ju.store.Store(copies[served.index(True) - 1])).forget(subjects=name)
    assert_alike(late, store, ASKED)


def test_a_write_that_fails_before_the_swap_leaves_no_file_or_folder(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    before = sorted((store := sample("logistic", tmp_path)).folder.rglob("*"))
    monkeypatch.setattr(os, "replace", full)
    with pytest.raises(ju.StorageError, match="No space"):
        store.forget(subjects="C-2")
    assert sorted(store.folder.rglob("*")) == before
