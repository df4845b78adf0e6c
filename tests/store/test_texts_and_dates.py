import operator
import re
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge

import jaxunlearn as ju
from benchmarks.random_encoder import write_text_encoder
from jaxunlearn.cli import main
from jaxunlearn.pretrained.encoder import Encoder
from jaxunlearn.store import opening
from jaxunlearn.store.data import pinned
from jaxunlearn.tables import texts
from tests.pretrained.tiny_text import write_sentence_files
from tests.store.tables import files, found_in

RARE = "quixotically"
ROLES = {"target": "score", "id": "ticket", "subject": "customer", "model": "ridge"}


def tickets(count=60, seed=0):
    rng = np.random.default_rng(seed)
    notes = [" ".join(rng.choice(["the", "cat", "late", "Refund", "thanks", "a", "dog"], 6)) for _ in range(count)]
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 700, count), "D")
    frame = pd.DataFrame(
        {"ticket": [f"T{at}" for at in range(count)], "customer": [f"C{at // 2}" for at in range(count)]}
    )
    frame = frame.assign(note=notes, opened=days, score=rng.normal(size=count) + ["late" in each for each in notes])
    frame.loc[2, "note"] += f" {RARE}"
    frame.loc[9, ["note", "opened"]] = "", pd.NaT
    return frame


def reference(rows, later, features):
    """scikit-learn's answers, where `features` gives those of the notes."""
    seconds = (rows["opened"] - pd.Timestamp(0)).dt.total_seconds()

    def matrix(frame):
        scores = ((frame["opened"] - pd.Timestamp(0)).dt.total_seconds() - seconds.mean()) / seconds.std(ddof=0)
        return np.column_stack([features(frame["note"]), scores.fillna(0)])

    return Ridge().fit(matrix(rows), rows["score"]).predict(matrix(later))


def serve(store, rows):
    """An erasure, a correction and an addition, and the rows that they leave."""
    store.forget(subjects=["C1"])
    fixes = {"ticket": ["T7", "T8", "T9"], "note": ["a new dog", rows["note"][8], "the cat"]}
    store.correct(fixes | {"opened": ["3 Jan 2023", "", "2019-05-06"]}, blanks="erase")
    rows = rows.copy()
    rows.loc[7:9, "note"], rows.loc[7:9, "opened"] = fixes["note"], pd.to_datetime(["2023-01-03", None, "2019-05-06"])
    added = rows[:2].assign(ticket=["N1", "N2"], customer="New", note=["thanks Zürich", ""])
    store.add(added.assign(opened=added["opened"].dt.strftime("%B %d, %Y")))
    return pd.concat([rows[rows["customer"] != "C1"], added])


def test_terms_and_dates_after_requests_are_those_of_scikit_learn(tmp_path, monkeypatch):
    rows, later = tickets(), tickets(seed=1)
    store = ju.store.fit(rows, tmp_path / "store", text=["Note"], **ROLES)
    assert found_in(store.folder, [RARE]) == [RARE]
    with monkeypatch.context() as patch:
        seen, terms = [], texts.terms
        patch.setattr(texts, "terms", lambda text: seen.append(text) or terms(text))
        rows = serve(store, rows)
    assert sorted(seen) == ["a new dog", "thanks Zürich", "the cat"]
    assert not found_in(store.folder, [RARE])
    fitted = TfidfVectorizer().fit(rows["note"])
    expected = reference(rows, later, lambda notes: fitted.transform(notes).toarray())
    np.testing.assert_allclose(store.predict(later).predicted, expected, atol=1e-8)
    assert store.verify(replay=True) == []
    with monkeypatch.context() as patch:
        patch.setattr(texts, "terms", str.split)
        assert store.verify(replay=True) == ["The stored features of 'note' are not those of its texts."]
    store.forget(features=["note"])
    assert not found_in(store.folder, ["thanks", "refund", "Refund"])
    expected = reference(rows, later, lambda notes: np.zeros((len(notes), 0)))
    np.testing.assert_allclose(store.predict(later[["opened"]]).predicted, expected, atol=1e-8)


def test_an_encoder_embeds_each_text_once_and_is_pinned(tmp_path, monkeypatch):
    (folder := tmp_path / "encoder").mkdir()
    encoder, rows, later = (
        ju.pretrained.load(write_sentence_files(write_text_encoder(folder))),
        tickets(),
        tickets(12, 1),
    )
    store = ju.store.fit(rows, tmp_path / "store", text="note", encoder=folder, **ROLES)
    with monkeypatch.context() as patch:
        seen, embed = [], Encoder.embed
        patch.setattr(Encoder, "embed", lambda self, given, progress: seen.extend(given) or embed(self, given))
        rows = serve(store, rows)
    assert sorted(seen) == ["a new dog", "thanks Zürich", "the cat"]
    expected = reference(rows, later, lambda notes: encoder.embed(notes.tolist()) * (notes != "").to_numpy()[:, None])
    np.testing.assert_allclose(store.predict(later).predicted, expected, atol=1e-8)
    assert store.verify(replay=True) == []

    weights = load_file(folder / "model.safetensors")
    weights[name] = weights[name := next(each for each in weights if "word_embeddings" in each)] * np.float32(1.001)
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(ju.StorageError, match="has changed since"):
        store.predict(later)
    assert "has changed since" in store.verify(replay=True)[0]
    shutil.rmtree(folder)
    with pytest.raises(ju.StorageError, match="needs its encoder"):
        store.correct({"ticket": ["T7"], "note": ["the dog"]})
    monkeypatch.setattr(pinned, "embedded", pytest.fail)
    assert store.forget(subjects=["C5"]).rows == 2
    traces = [encoder.embed(["a new dog"]).tobytes()[:16], np.datetime64("2023-01-03", "us").tobytes()]
    assert all(each in b"".join(files(store.folder).values()) for each in traces)
    store.correct({"ticket": ["T7"], "note": [""], "opened": [""]}, blanks="erase")
    assert not any(each in b"".join(files(store.folder).values()) for each in traces)


def test_later_tables_keep_the_order_after_the_row_that_showed_it_has_gone(tmp_path):
    rows = tickets(12).drop(columns="note")
    rows["opened"] = pd.to_datetime([f"2021-{month}-{13 if month == 3 else month % 5 + 1}" for month in range(1, 13)])
    store = ju.store.fit(rows.assign(opened=rows["opened"].dt.strftime("%d/%m/%Y")), tmp_path / "store", **ROLES)
    store.forget(subjects=["C1"])
    store.correct({"ticket": ["T0"], "opened": ["01/02/2022"]})
    rows.loc[0, "opened"] = pd.Timestamp("2022-02-01")
    fresh = ju.store.fit(rows[rows["customer"] != "C1"], tmp_path / "fresh", **ROLES)
    expected = fresh.predict({"opened": ["2021-04-03"]}).predicted
    np.testing.assert_allclose(store.predict({"opened": ["03/04/2021"]}).predicted, expected, atol=1e-9)
    np.testing.assert_allclose(
        store.predict({"opened": ["04/03/2021"]}, date_order="mdy").predicted, expected, atol=1e-9
    )
    with pytest.raises(ju.InputError, match="--date-order"):
        fresh.predict({"opened": ["03/04/2021"]})
    with pytest.raises(ju.InputError, match="not a date"):
        store.predict({"opened": [44197]})


@pytest.mark.parametrize("action", ["add", "correct"])
@pytest.mark.parametrize(("shown", "doubtful"), ["ab", "ba"])
def test_the_fitted_order_is_not_assumed_against_other_evidence(shown, doubtful, action, tmp_path):
    first = {"id": [1, 2], "a": ["13/01/2020", "14/02/2020"], "b": ["15/01/2021", "20/05/2021"], "y": [1.0, 2.0]}
    store = ju.store.fit(first, tmp_path / "store", target="y", id="id", model="ridge")
    later = {"id": [3 if action == "add" else 2], shown: ["12/31/2020"], doubtful: ["03/04/2021"], "y": [0.5]}
    for read in (store.predict, getattr(store, action)):
        with pytest.raises(ju.InputError, match=f"'{doubtful}'.*ambiguous.*'{shown}' has the other"):
            read(later)
    getattr(store, action)(later | {doubtful: ["2021-03-04"]})
    store.predict(later | {shown: ["2020-12-31"]})
    with pytest.raises(ju.InputError, match=f"'{shown}'.*ambiguous"):
        store.predict(later | {shown: ["05/06/2020"]})


def test_empty_columns_may_be_filled_later(tmp_path):
    rows = tickets(12).assign(age=np.arange(12.0))
    store = ju.store.fit(rows.assign(note="", opened=None), tmp_path / "store", text=["note"], **ROLES)
    store.correct(rows[["ticket", "note", "opened"]], blanks="keep")
    fresh = ju.store.fit(rows, tmp_path / "fresh", text=["note"], **ROLES)
    np.testing.assert_allclose(store.predict(rows).predicted, fresh.predict(rows).predicted, atol=1e-9)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "is free text.*--text"),
        (["--encoder", "anything"], "--text"),
        (["--text", "note", "--categorical", "note"], "cannot be text and also"),
        (["--text", "notes"], "Did you mean 'note'"),
        (["--text", "note", "--date-order", "mdy"], "date_order is mdy"),
    ],
)
def test_the_command_says_what_is_amiss(flags, message, tmp_path, capsys):
    tickets().to_csv(tmp_path / "t.csv", index=False, date_format="%d.%m.%Y")
    roles = [each for name, value in ROLES.items() for each in (f"--{name}", value)]
    assert main(["fit", str(tmp_path / "t.csv"), "--store", str(tmp_path / "store"), *roles, *flags]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not (tmp_path / "store").exists()


def large_and_close(count, seed):
    """Each of four causes, on its own, makes a row urgent."""
    rng = np.random.default_rng(seed)
    cause, small = rng.integers(0, 8, count), rng.integers(0, 15, (3, count))
    small += 15 * (cause == np.arange(3)[:, None])
    columns = {"year": 1995 + small[0], "serial": 1e9 + small[1] / 8}
    columns["seen"] = pd.Timestamp("2024-05-01") + pd.to_timedelta(small[2], "s")
    columns["note"] = [f"{'退款' if each == 3 else '谢谢'} order{rng.integers(9)}" for each in cause]
    return pd.DataFrame(columns | {"customer": [f"C{at}" for at in range(count)], "urgent": cause < 4})


def test_sisa_learns_from_large_close_numbers_and_words_and_keeps_its_shards_apart(tmp_path):
    rows, later = large_and_close(900, 0), large_and_close(400, 1)
    rows.loc[7, ["serial", "note"]] = 987654321.125, RARE
    options = {"target": "urgent", "subject": "customer", "text": ["note"], "model": "sisa", "shards": 3, "epochs": 40}
    store = ju.store.fit(rows, tmp_path / "store", **options)
    assert np.mean((store.predict(later).predicted == "true") == later["urgent"]) > 0.95

    def shards():
        trained = opening.read(store.folder, lambda now: now.model)
        return [
            [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(each)] for each in zip(*trained[:2], strict=True)
        ]

    before, traces = shards(), [RARE, "987654321.125"]
    assert found_in(store.folder, traces) == traces
    store.forget(subjects=["C7"])
    assert sum(map(operator.ne, before, shards())) == 1
    assert not found_in(store.folder, traces)
    fresh = ju.store.fit(rows.drop(7)[::-1], tmp_path / "fresh", **options)
    np.testing.assert_array_equal(store.predict(later).probabilities, fresh.predict(later).probabilities)
    assert store.verify(replay=True) == []


def test_a_store_that_numbers_its_rows_revokes_texts_and_dates(tmp_path):
    rows = tickets(12)[["note", "opened", "score"]].assign(age=np.arange(12.0) / 3)
    rows["opened"] = rows["opened"].dt.strftime("%d/%m/%Y")
    store = ju.store.fit(rows, tmp_path / "store", target="score", model="ridge", text=["note"])
    assert found_in(store.folder, ["dmy"])
    store.forget(features=["note", "opened"])
    assert not found_in(store.folder, ["dmy", RARE])
    assert store.verify(replay=True) == []
