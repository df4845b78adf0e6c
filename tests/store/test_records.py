import dataclasses
import json
import shutil
from pathlib import Path

import jax
import pytest

import jaxunlearn as ju
from jaxunlearn.store.format_1 import sisa
from jaxunlearn.store.models import linear
from jaxunlearn.store.requests import erasures
from tests.store.tables import files
from tests.store.test_ledger import edit


def old(model, tmp_path):
    return ju.store.Store(shutil.copytree(Path(__file__).parent / "format_1" / model, tmp_path / "old"))


def test_each_receipt_has_a_record_that_says_which_model_was_checked(store):
    before, (fit, first, second) = files(store.folder), store.log()
    earlier, last = store.record("first"), store.record(second)
    assert (store.record(0).answer, earlier.answer, last.answer) == ("nothing_to_erase", "yes", "yes")
    assert earlier.models == {"before": fit.model_after, "after": first.model_after, "checked": second.model_after}
    assert last.models == {"before": first.model_after, "after": second.model_after}
    assert ["not of the one that this request left" in each.explanation[-1] for each in (earlier, last)] == [
        True,
        False,
    ]
    assert (earlier.request_id, earlier.requested_at, earlier.carried_out_at) == ("first", None, first.time)
    assert "2 rows" in earlier.asked
    # A keyed hash could be matched with a name by whoever has the key.
    assert not [each for each in ("C-1", *first.erased) if each in json.dumps(earlier.to_dict())]
    assert files(store.folder) == before


def test_a_person_is_named_only_on_the_receipt_that_erased_them(store):
    found = store.record(1, subject="C-1")
    assert ("the person" in found.question, "“C-1”" in found.asked) == (True, True)
    for receipt, subject, remedy in ((2, "C-1", "Receipt 1 did"), (1, "C-2", "None did")):
        with pytest.raises(ju.RequestError, match=remedy):
            store.record(receipt, subject=subject)


def test_corrections_columns_and_requests_that_match_nothing(store):
    corrected = store.correct({"loan": ["020"], "age": [30]})
    column, nobody = store.forget(features=["city"]), store.forget(subjects=["Nobody"], skip_unknown=True)
    assert "values could not be checked" in " ".join(store.record(corrected).checked)
    assert (store.record(column).asked, store.record(column).answer) == ("Erase 1 column (“city”).", "yes")
    assert store.record(nobody).answer == "nothing_to_erase"


def test_a_receipt_is_never_guessed(store):
    receipt = store.forget(ids=["020"], request_id="1")
    with pytest.raises(ju.RequestError, match=receipt.hash[:16]):
        store.record("1")
    assert [store.record(each).request_id for each in (1, "2", receipt.hash[:16])] == ["first", "second", "1"]
    for unknown in ("third", 4, -1, "", receipt.hash[:4], dataclasses.replace(receipt, rows=9)):
        with pytest.raises(ju.RequestError, match="has no receipt"):
            store.record(unknown)
    with pytest.raises(ju.InputError, match="receipt must be"):
        store.record(True)


def test_a_model_that_did_not_forget_gets_a_no(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(linear, "train", lambda settings, segments, coding, earlier: dict(earlier[0]))
        receipt = store.forget(subjects=["C-20"])
    found = store.record(receipt)
    assert (found.answer, found.headline) == ("no", "No. The model failed a direct check.")
    assert found.guaranteed.startswith("Nothing")


@pytest.mark.parametrize("asked", [{"subjects": ["C-20"]}, {"features": ["city"]}])
def test_data_that_stayed_gets_a_no_although_the_store_verifies(store, monkeypatch, asked):
    def step(self, honest=erasures.Erasure.step):
        now = self.version
        return honest(self)._replace(segments=now.segments, coding=now.coding, settings=now.settings)

    monkeypatch.setattr(erasures.Erasure, "step", step)
    receipt = store.forget(**asked)
    assert store.verify(replay=True) == []
    assert store.record(receipt).headline == "No. The store still holds some of the data."


def test_a_changed_file_gets_a_no_and_a_changed_receipt_no_record(store):
    next(store.folder.rglob("*.parquet")).write_bytes(b"")
    found = store.record("first")
    assert (found.answer, str(store.folder) in repr(found.to_dict())) == ("no", False)
    edit(store, "UPDATE receipts SET time = '2020-01-01T00:00:00Z' WHERE number = 1")
    with pytest.raises(ju.StorageError, match="was edited"):
        store.record("first")


def test_a_store_of_format_1_gives_records_and_is_not_changed(tmp_path):
    before = files((store := old("logistic", tmp_path)).folder)
    assert store.record("first", subject="C-1").answer == "yes"
    assert files(store.folder) == before


@pytest.mark.parametrize(("setup", "answer"), [(None, "no"), ("another machine", "cannot_tell")])
def test_other_bits_are_a_no_only_on_the_setup_that_trained_them(tmp_path, monkeypatch, setup, answer):
    def refit(settings, rows, coding):
        model = sisa.load(settings, coding, next(tmp_path.rglob("model")))
        made_with = {**model.lineage.made_with, **({"setup": setup} if setup else {})}
        other = jax.tree.map(lambda leaf: leaf + 1, model)
        return other.replace(lineage=dataclasses.replace(model.lineage, made_with=made_with))

    monkeypatch.setattr(sisa, "fit", refit)
    assert old("sisa", tmp_path).record("first").answer == answer
