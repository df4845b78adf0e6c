import contextlib
import hashlib
import json
import shutil
import sqlite3
from itertools import pairwise

import numpy as np
import pyarrow.parquet as pq
import pytest

import jaxunlearn as ju
from jaxunlearn.store.models import linear
from tests.store.tables import customers, files, fit, resign


def edit(store, statement):
    with contextlib.closing(sqlite3.connect(next(store.folder.rglob("ledger.sqlite")))) as database:
        database.execute(statement)
        database.commit()


def test_an_exported_chain_can_be_checked_without_the_library(served):
    chain = [json.loads(receipt.to_json()) for receipt in served.log()]
    for receipt in chain:
        text = json.dumps({**{k: v for k, v in receipt.items() if k != "hash"}}, sort_keys=True, separators=(",", ":"))
        assert hashlib.sha256(text.encode()).hexdigest() == receipt["hash"]
    for earlier, later in pairwise(chain):
        assert later["previous"] == earlier["hash"]
        for part in ("data", "model"):
            assert later[f"{part}_after"] != later[f"{part}_before"] == earlier[f"{part}_after"]
    assert [(each["action"], each["rows"]) for each in chain] == [("fit", 240), ("forget", 2), ("forget", 1)]
    assert "C-1" not in json.dumps(chain)


def test_one_changed_byte_in_any_file_is_named(store):
    rng = np.random.default_rng(0)
    for path, content in files(store.folder).items():
        places = (
            {0, len(content) - 1, *rng.integers(len(content), size=30 if path.parent == store.folder else 4)}
            if content
            else ()
        )
        changes = [content[:at] + bytes([content[at] ^ 1 << rng.integers(8)]) + content[at + 1 :] for at in places]
        for changed in [*changes, content + b"\n", content.replace(b" ", b"\t", 1)]:
            if changed != content:
                path.write_bytes(changed)
                assert any(str(path) in problem for problem in store.verify()), path
        path.write_bytes(content)
    assert store.verify() == []


def test_a_changed_byte_in_the_ledgers_schema_is_named(store):
    content = (path := next(store.folder.rglob("ledger.sqlite"))).read_bytes()
    start = content.index(b"CREATE TABLE")
    changes = [content[:at] + b"Z" + content[at + 1 :] for at in [*range(16, 120, 3), *range(start - 30, start + 110)]]
    for changed in {*changes, content.replace(b"PRIMARY", b"PZIMARY"), b""} - {content}:
        path.write_bytes(changed)
        assert any(str(path) in problem for problem in store.verify())


def test_a_store_works_under_a_long_path(tmp_path):
    (folder := tmp_path.joinpath(*["x" * 140] * 4)).mkdir(parents=True)
    store = fit(folder / "store", customers(60))
    assert store.forget(subjects="C-1") == store.log()[1]
    assert store.verify() == []


def test_the_stored_rows_have_page_checksums(store):
    content = (path := next(store.folder.rglob("*.parquet"))).read_bytes()
    at = pq.read_metadata(path).row_group(0).column(1).data_page_offset - 1
    path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
    with pytest.raises(OSError, match="checksum"):
        pq.read_table(path, page_checksum_verification=True)


def test_a_copy_beside_the_current_files_is_named(store):
    copy = shutil.copytree(next(store.folder.glob("arrays-*")), store.folder / "arrays copy")
    assert store.verify() == [f"{copy} is not one of the store's files. Move it out."]


def test_a_removed_or_an_added_file_is_named(store):
    rows = next(store.folder.rglob("*.parquet"))
    rows.rename(rows.with_name("copy"))
    assert [str(rows) in missing or missing.startswith(str(rows.with_name("copy"))) for missing in store.verify()] == [
        True,
        True,
    ]
    with pytest.raises(ju.StorageError, match=r"\.parquet is missing"):
        store.forget(ids=["020"])


@pytest.mark.parametrize("resigned", [False, True])
@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("UPDATE receipts SET rows = 9 WHERE number = 1", "Receipt 1 (request 'first') was edited"),
        ("UPDATE receipts SET erased = '[' WHERE number = 2", "Receipt 2 (request 'second')"),
        ("UPDATE receipts SET time = x'00' WHERE number = 2", "Receipt 2 (request 'second')"),
        ("DELETE FROM receipts WHERE number = 1", "Receipt 1 is missing"),
        ("DELETE FROM receipts WHERE number = 2", "Receipt 2 is missing, after request 'first'"),
        ("DROP TABLE receipts", "no such table"),
    ],
)
def test_an_edited_or_removed_receipt_is_named(statement, message, resigned, store):
    edit(store, statement)
    if resigned:
        resign(store)
    assert any(message in problem for problem in store.verify())


def test_a_ledger_cut_short_no_longer_names_the_files(store):
    head = store.log()[1].hash
    edit(store, "DELETE FROM receipts WHERE number = 2")
    resign(store, receipts=2, head=head)
    assert "The data is not the one that receipt 1 names." in store.verify()


def test_only_a_replay_finds_a_model_that_did_not_forget(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(linear, "train", lambda settings, segments, coding, earlier: dict(earlier[0]))
        store.forget(subjects=["C-20"])
    assert store.verify() == []
    assert "The model is not that of the remaining rows" in store.verify(replay=True)[0]


def test_a_newer_format_is_neither_read_nor_changed(store):
    resign(store, store_format=3)
    before = files(store.folder)
    with pytest.raises(ju.StorageError, match="Upgrade jaxunlearn"):
        store.forget(ids=["020"])
    assert files(store.folder) == before
