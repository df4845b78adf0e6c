import json
import shutil
import unicodedata

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, strategies as st

import jaxunlearn as ju
from jaxunlearn.checkpoint.manifest import glance
from jaxunlearn.core.data.keys import key_form
from jaxunlearn.store.data import index, segment
from jaxunlearn.store.data.segments import Segments
from tests.store.tables import ODD, assert_alike, customers, files, fit, found_in, parts, resign, stored, without

ROWS = customers(250)
ROLES = ("index", "names", "inputs", "sums")


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """Eight segments for those rows, with or without a few."""
    monkeypatch.setattr("jaxunlearn.store.data.segments.LEAST_ROWS", 30)


@pytest.fixture
def store(tmp_path):
    return fit(tmp_path / "store", ROWS)


def contents(store):
    return [[path.read_bytes() for path in parts(store, role)] for role in ROLES]


def home(store, subject):
    """The number of the segment that has this person."""
    return next(at for at, path in enumerate(parts(store, "names")) if subject in subjects_in(path))


def subjects_in(path):
    return pa.parquet.read_table(path)["subject"].to_pylist()


def flip(path):
    path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))


def test_an_erasure_rewrites_one_segment_and_leaves_the_bytes_of_a_store_that_never_had_the_person(store, tmp_path):
    before = {role: parts(store, role) for role in ROLES}
    store.forget(subjects=ODD["customer"])
    assert [(len(paths), len(set(paths) - set(parts(store, role)))) for role, paths in before.items()] == [(8, 1)] * 4
    assert contents(store) == contents(fit(tmp_path / "fresh", without(ROWS, ODD["customer"])))
    assert not found_in(store.folder, ODD.values())


def test_a_value_that_a_correction_erased_is_not_under_its_null(store, tmp_path):
    store.correct({"loan": ["odd-loan-1"], "income": [""], "city": [""]}, blanks="erase")
    rows = [row | {"income": "", "city": ""} if row["loan"] == "odd-loan-1" else row for row in ROWS]
    assert contents(store) == contents(fit(tmp_path / "fresh", rows))


@pytest.mark.parametrize("seed", range(3))
def test_any_history_leaves_the_rows_that_a_list_would_have(seed, tmp_path):
    rng, rows = np.random.default_rng(seed), [row | {"note": ""} for row in ROWS]
    store, tails = fit(tmp_path / "store", rows), []
    for turn in range(14):
        some = [rows[at] for at in rng.choice(len(rows), rng.integers(1, 4), replace=False)]
        ids = [row["loan"] for row in some]
        if turn % 3 == 0:
            store.forget(ids=ids[1:], subjects=some[0]["customer"])
            rows = [row for row in without(rows, some[0]["customer"]) if row["loan"] not in ids]
        else:
            new = {"customer": f"N-{turn}", "age": "99"} if turn != 7 else {"note": "late"}
            store.correct({"loan": ids} | {name: [value] * len(ids) for name, value in new.items()})
            rows = [row | new if row["loan"] in ids else row for row in rows]
        found = [(row["id"], row["subject"], row["feature:age"], row["feature:note"]) for row in stored(store)]
        assert sorted(found) == sorted((r["loan"], r["customer"], int(r["age"]), r["note"] or None) for r in rows)
        tails.append([each["rows"] for each in glance(store.folder)["segments"] if each["tail"]])
    # A tail came and grew, and at some time its rows were dealt out with all others.
    assert max(tails) <= [6]
    assert [] in tails[tails.index(max(tails)) :]
    store.forget(features=["city"])
    assert store.verify(replay=True) == []
    assert_alike(store, fit(tmp_path / "fresh", rows, drop=["amount", "city"]), rows)


def test_a_row_that_changes_hands_leaves_the_segment_of_its_old_subject(store):
    old = home(store, ODD["customer"])
    store.correct({"loan": ["odd-loan-1"], "customer": ["Newcomer"]})
    assert home(store, "Newcomer") == 8 != old


def test_one_subject_with_most_rows_makes_no_large_segment(tmp_path):
    store = fit(tmp_path / "store", [row | {"customer": "guest"} if at % 5 else row for at, row in enumerate(ROWS)])
    assert max(each["rows"] for each in glance(store.folder)["segments"]) < 2 * len(ROWS) / 8
    assert store.forget(subjects="guest").rows == 200


@given(st.lists(st.text("aAbß07.-–  \t\u200b\u0301é\uff21\x1f", max_size=6), min_size=1, max_size=20))
def test_a_hash_is_of_the_form_that_names_alike_share(names):
    def hashes(texts):
        return index.hashes(pa.array(["padding", *texts]).slice(1)).tolist()

    def by_hand(name):
        text = key_form(name).strip("0.").encode()
        value = sum(byte * 0x01000193 ** (place + 1) for place, byte in enumerate(text)) % 2**32
        for shift in (16, 13):
            value = (value ^ value >> shift) * 0x85EBCA6B % 2**32
        return value ^ value >> 16

    assert hashes(names) == list(map(by_hand, names)) == hashes(unicodedata.normalize("NFD", each) for each in names)


def test_the_hashes_of_numbered_names_spread():
    hashes = index.hashes(pa.array([f"P{number}x" for number in range(64_000)]))
    assert len(set(hashes.tolist())) > 63_990
    assert np.bincount(hashes % 64).min() > 850


def test_names_alike_are_found_in_other_segments(tmp_path):
    twins = {0: "K-1", 100: "k–1", 200: "0042"}
    store = fit(tmp_path / "store", [row | {"loan": twins.get(at, f"L{at}")} for at, row in enumerate(ROWS)])
    assert home(store, "C-0") != home(store, "C-50")
    with pytest.raises(ju.RequestError, match="spelt like"):
        store.forget(ids="K-1")
    with pytest.raises(ju.RequestError, match="may stand for '0042'"):
        store.forget(ids="42.0", skip_unknown=True)


def test_an_index_that_followed_other_unicode_tables_is_not_trusted(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(index, "UNICODE", "1.0")
        patch.setattr(index, "key_forms", lambda names: names)
        store = fit(tmp_path / "store", [row | {"customer": "ZOË"} if at < 3 else row for at, row in enumerate(ROWS)])
    assert store.forget(subjects="ZOË").rows == 3


@pytest.mark.parametrize("role", ROLES)
def test_damage_elsewhere_is_refused_if_it_would_be_built_on_and_is_never_vouched_for(role, store):
    elsewhere = next(at for at in range(8) if at != home(store, ODD["customer"]))
    flip(path := parts(store, role)[elsewhere])
    if role == "names":
        store.forget(subjects=ODD["customer"])
    before = files(store.folder)
    with pytest.raises(ju.StorageError, match=path.name):
        store.forget(features="age") if role == "names" else store.forget(subjects=ODD["customer"])
    assert [str(path) in problem for problem in store.verify()] == [True]
    assert files(store.folder) == before
    resign(store)
    with pytest.raises(ju.StorageError, match="data is not the one that receipt"):
        store.forget(subjects="C-9")


def test_a_replay_finds_a_revoked_column_that_one_segment_kept(store, monkeypatch):
    def assembled(self, kept, later, revoked, honest=Segments._assembled):
        return Segments((*honest(self, kept, later, revoked).each[:-1], self.each[-1]), self.settings)

    monkeypatch.setattr(Segments, "_assembled", assembled)
    store.forget(features="age")
    assert "has other columns" in store.verify(replay=True)[0]


@pytest.mark.parametrize("role", ["index", "sums", "inputs"])
def test_a_replay_finds_a_file_that_kept_a_trace(role, store, monkeypatch):
    def of(rows, settings, *, honest=segment.Segment.of, **options):
        made = honest(rows, settings, **options)
        content = made.parts[role].read()
        trace = {
            "index": content[4:] + content[:4],
            "sums": old,
            "inputs": content.replace(np.float64("nan").tobytes(), np.float64(ODD["income"]).tobytes()),
        }
        made.parts[role] = segment.Part.new(trace[role], "bytes")
        return made

    old = parts(store, "sums")[at := home(store, ODD["customer"])].read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(segment.Segment, "of", of)
        patch.setattr("jaxunlearn.store.models.linear.train", lambda *given: dict(given[3][0]))
        store.forget(subjects=ODD["customer"])
    assert store.verify() == []
    assert store.verify(replay=True) == [f"{parts(store, role)[at]} does not follow from the rows of its segment."]


def test_earlier_segments_that_came_back_go_at_the_next_command(store, tmp_path):
    backup = shutil.copytree(store.folder / "parts", tmp_path / "backup")
    store.forget(subjects=ODD["customer"])
    shutil.copytree(backup, store.folder / "parts", dirs_exist_ok=True)
    assert store.erased(subject=ODD["customer"])
    assert not found_in(store.folder, ODD.values())
    (store.folder / "parts" / "copy.parquet").touch()
    assert "copy.parquet is not one of the store's" in store.verify()[0]


def test_full_volumes_of_the_ledger_are_kept_and_still_answer(store, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxunlearn.store.commit.VOLUME_BYTES", 3 * 4096)
    backup, fix = shutil.copytree(store.folder, tmp_path / "backup"), {"loan": ["200"], "age": [77]}
    receipts = [store.forget(subjects=f"C-{at}", request_id=f"R{at}") for at in range(3, 12)]
    monkeypatch.setattr("jaxunlearn.store.commit.VOLUME_BYTES", 0)
    receipts.append(store.correct(fix, request_id="fix"))
    volumes = files(store.folder / "parts").items() & {(p, p.read_bytes()) for p in store.folder.glob("parts/*.sqlite")}
    assert len(volumes) == 2
    with pytest.raises(ju.RequestError, match="another request"):
        store.correct(fix | {"age": [78]}, request_id="fix")
    (values,) = json.loads(next(store.folder.rglob("retries.json")).read_bytes())["fix"].values()

    receipts.append(store.forget(ids="200"))
    assert volumes < files(store.folder).items()
    assert not found_in(store.folder, [values])
    assert store.log()[1:] == receipts
    assert store.forget(subjects="C-3", request_id="R3") == store.erased(subject="C-3") == receipts[0]
    with pytest.raises(ju.RequestError, match="another request"):
        store.forget(subjects="C-4", request_id="R3")
    assert store.verify() == []

    restored = ju.store.Store(shutil.copytree(store.folder, tmp_path / "restored"))
    shutil.copytree(backup, restored.folder, dirs_exist_ok=True)
    assert "records requests that" in restored.verify()[0]
    flip(path := min(volumes)[0])
    assert str(path) in store.verify()[0]
    with pytest.raises(ju.StorageError, match=path.name):
        store.log()
