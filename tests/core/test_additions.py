"""Requests that add rows."""

import dataclasses
import pickle
import tracemalloc

import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge

import jaxunlearn as ju
from tests.core.forms import FORMS, Records, in_form, matrix, plain

X = np.arange(12.0).reshape(4, 3)
add = ju.Request.additions


def dataset(**changes):
    return ju.Dataset(**{"x": X, "y": ["yes", "no", "yes", "no"], "subjects": list("ABCD")} | changes)


def newcomer(**changes):
    return ju.Dataset(**{"x": np.ones((1, 3)), "y": ["no"], "ids": [9], "subjects": ["E"]} | changes)


@pytest.mark.parametrize("form", [*FORMS, "texts", "images", "streamed texts"])
def test_a_chain_of_requests_agrees_with_a_list_of_rows(form, tmp_path):
    rng, numeric = np.random.default_rng(len(form)), form in FORMS

    def row():
        x = rng.integers(0, 3, 3).astype(float)
        if not numeric:
            x = rng.integers(0, 9, rng.integers(1, 4, 2), np.uint8) if form == "images" else "w " * rng.integers(9)
        return {"x": x, "y": "c" * rng.integers(1, 4), "subject": f"S{rng.integers(30)}", "weight": 1.0}

    def inputs(rows, form):
        x = [each["x"] for each in rows]
        if numeric:
            return in_form(form, np.array(x), tmp_path)
        return Records(x) if form == "streamed texts" else list(map(Image.fromarray, x)) if form == "images" else x

    def built(rows, form):
        y, subjects, weights = ([each[name] for each in rows.values()] for name in ("y", "subject", "weight"))
        weights = None if set(weights) == {1} else weights
        return ju.Dataset(inputs(rows.values(), form), y, ids=list(rows), subjects=subjects, weights=weights)

    rows = {f"r{number}": row() for number in range(12)}
    data, in_memory = built(rows, form), {"memmap": "array", "streamed texts": "texts"}.get(form, form)
    revoked = []
    for step in range(60):
        held, requests = rng.permutation(list(rows)).tolist(), []
        unused = [name for number in rng.permutation(40) if (name := f"r{number}") not in rows]
        gone, changed = held[: rng.integers(3) * (len(held) > 5)], held[3 : 3 + rng.integers(3)]
        new = {name: row() | {"weight": rng.choice([1.0, 1.0, 2.5])} for name in unused[: rng.integers(3)]}
        requests += [ju.Request.rows(gone)] if gone else []
        requests += [add(built(new, in_memory), allow_new=True)] if new else []
        for name in changed:
            rows[name] = rows[name] | {key: row()[key] for key in ("x", "y")}
            x = inputs([rows[name]], in_memory if form in ("dict", "images", "csr_matrix") else "array")
            requests.append(ju.Request.corrections([name], x, [rows[name]["y"]], allow_new=True))
        if revokes := numeric and step == 30:
            requests.append(ju.Request.features(["c1" if form == "dict" else 1]))
            revoked = [1]
        if not requests:
            continue
        rows = {name: each for name, each in rows.items() if name not in gone} | new
        for each in rows.values() if revoked else ():
            each["x"][revoked] = 0

        change = ju.Request.combine(requests).resolve(data)
        data, fresh = change.after, built(rows, in_memory)
        assert change.added.tolist() == list(new)
        assert data.ids.tolist() == list(rows)
        assert {*change.retain.ids, *change.replacement.ids} == {*rows}
        if not revokes:
            assert {*change.forget.ids} == {*gone, *changed}
            assert {*change.replacement.ids} == {*changed, *new}
        assert plain(matrix(data) if numeric else data.read()) == plain(each["x"] for each in rows.values())
        assert (data.y.tolist(), data.subjects.tolist()) == (fresh.y.tolist(), fresh.subjects.tolist())
        assert data.fingerprint == fresh.fingerprint == data[::-1].fingerprint
        subject = data.subjects[-1]
        lookup = ju.Request.subjects([subject]).resolve(data)
        assert {*lookup.forget.ids} == {name for name, each in rows.items() if each["subject"] == subject}
        assert {*lookup.copies} == {*ju.Request.subjects([subject]).resolve(fresh).copies}
        if step == 20:  # a view in an order of its own
            data, rows = data[::-1], dict(reversed(rows.items()))
        if step == 45:
            data = pickle.loads(pickle.dumps(data))


def test_an_addition_copies_no_old_inputs_and_seldom_those_added_before():
    data, peaks = ju.Dataset(np.ones((100, 10_000))), []
    _ = data.fingerprint
    tracemalloc.start()
    for number in range(100, 200):
        rows = ju.Dataset(np.ones((1, 10_000)), ids=[number])
        tracemalloc.reset_peak()
        held = tracemalloc.get_traced_memory()[0]
        data = add(rows).resolve(data).after
        peaks.append(tracemalloc.get_traced_memory()[1] - held)
    tracemalloc.stop()
    assert np.median(peaks) < 10 * 80_000


def test_added_rows_are_saved_beside_their_source(tmp_path):
    request = ju.Request.combine([ju.Request.rows([0, 1]), add(newcomer())])
    after = request.resolve(dataset(x=Records(X))).after
    ju.save(after, tmp_path)
    for source in (X, X[2:]):
        loaded = ju.load(tmp_path, source=Records(source))
        again = add(newcomer(ids=[0], x=X[:1])).resolve(loaded).after
        assert_array_equal(again.read(), [X[2], X[3], np.ones(3), X[0]])
        ju.save(again, tmp_path.parent / "again")
        assert_array_equal(ju.load(tmp_path.parent / "again", source=Records(source)).read(), again.read())


def test_columns_go_by_name_and_images_take_the_datas_form():
    frame = pd.DataFrame(X, columns=list("abc"))
    after = add(ju.Dataset(frame[list("cab")][:1], ids=[9])).resolve(ju.Dataset(frame)).after
    assert_array_equal(after.x[-1], X[0])
    model = ju.linear.fit(ju.Dataset(frame, [0, 1, 0, 1]))
    with pytest.raises(ju.RequestError, match="model's order"):
        ju.unlearn(model, ju.Dataset(X, [0, 1, 0, 1]), add(ju.Dataset(frame[list("cab")][:1], [0], ids=[9])))
    with pytest.raises(ju.RequestError, match="could mean either"):
        ju.unlearn(model, ju.Dataset(frame[list("cab")], [0, 1, 0, 1]), add(ju.Dataset(X[:1], [0], ids=[9])))

    pixels = np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3)
    pictures = list(map(Image.fromarray, pixels))
    for old, new in ((pixels, pictures), (pictures, pixels)):
        after = add(ju.Dataset(new, ids=[2, 3])).resolve(ju.Dataset(old)).after
        assert after.fingerprint == ju.Dataset([*old, *old]).fingerprint


IMAGES = np.ones((4, 2, 2), np.uint8)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ({}, {"ids": [3]}, "in the data already: 3. Give"),
        ({}, {"ids": None}, "without ids numbers its rows from 0"),
        ({}, {"ids": ["9"]}, "has numbers for ids, but the added rows have text"),
        ({"ids": [5, 6, 7, 8]}, {"ids": None, "x": pd.DataFrame(X[:1], index=[9])}, r"ids=frame\.index"),
        ({}, {"x": np.ones((1, 4))}, r"must have shape \(3,\)"),
        ({}, {"x": {"a": np.ones(1)}}, "must have shape"),
        ({}, {"x": ["text"]}, "holds numbers, but the added rows are texts"),
        ({"x": X.astype(int)}, {"x": np.full((1, 3), 0.5)}, "not on the scale"),
        ({"x": IMAGES}, {"x": np.ones((1, 2, 2))}, "another scale"),
        ({"x": IMAGES / 255}, {"x": IMAGES[:1]}, "another scale"),
        ({"x": IMAGES}, {"x": [Image.new("L", (3, 3))]}, "images of any size"),
        ({"x": pd.DataFrame(X, columns=list("abc"))}, {"x": pd.DataFrame(X[:1], columns=list("abd"))}, "lacks"),
        ({}, {"y": None}, "data has y, but"),
        ({}, {"y": [1]}, "has text for y"),
        ({}, {"y": ["yse"]}, "added label 'yse' is new, but is like 'yes'"),
        ({}, {"subjects": None}, "data has subjects, but"),
        ({"subjects": None}, {}, "added rows have subjects, but"),
        ({}, {"subjects": [1]}, "has text for subjects"),
        ({"clients": [0, 0, 1, 1]}, {}, "data has clients, but"),
        ({}, {"clients": [0]}, "added rows have clients, but"),
    ],
)
def test_rows_that_do_not_fit_are_refused(old, new, message):
    with pytest.raises(ju.InputError, match=message):
        add(newcomer(**new)).resolve(dataset(**old))


@pytest.mark.parametrize(
    ("other", "new", "message"),
    [
        (add(newcomer()), {}, "added twice"),
        (ju.Request.rows([3]), {"ids": [3]}, "in the data already"),
        (ju.Request.rows([9]), {}, "not in the data"),
        (ju.Request.subjects(["A"]), {"subjects": ["a"]}, "deletes the subjects 'a', and also adds"),
        (ju.Request.classes(["no"]), {}, "deletes the classes 'no', and also adds"),
    ],
)
def test_a_request_that_contradicts_itself_is_refused(other, new, message):
    with pytest.raises(ju.RequestError, match=message):
        ju.Request.combine([other, add(newcomer(**new))]).resolve(dataset())


def test_added_rows_count_in_later_checks():
    first = ju.Request.subjects(["B"]).resolve(dataset()).after
    after = add(newcomer(subjects=["a "])).resolve(first).after
    with pytest.raises(ju.RequestError, match="also has the subjects 'a '"):
        ju.Request.subjects(["A"]).resolve(after)
    twin = add(newcomer(x=X[1:2]))
    assert ju.Request.combine([ju.Request.rows([1]), twin]).resolve(dataset()).copies.tolist() == [9]
    with pytest.raises(ju.RequestError, match="it is empty"):
        add(newcomer()[:0]).resolve(dataset())
    with pytest.raises(ju.InputError, match="rows must be a Dataset"):
        add(X)


@pytest.mark.parametrize(("loss", "form"), [("logistic", np.asarray), ("squared", sparse.csr_array)])
def test_newton_agrees_with_scikit_learn(loss, form):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(1100, 4)), np.where(np.arange(1100) < 300, 1, rng.uniform(0.5, 2, 1100))
    y = x[:, :3].argmax(axis=1) if loss == "logistic" else x.sum(axis=1) + rng.normal(size=1100)
    y[302:304] = 3  # a new class, which leaves again
    everything, data = ju.Dataset(form(x), y, weights=weights), ju.Dataset(form(x[:300]), y[:300])
    model = ju.linear.fit(data, loss=loss, l2=2.0)
    steps = [(300, 302, []), (302, 310, [0, 301]), (310, 580, [302, 303]), (580, 590, []), (590, 1100, [*range(9, 99)])]
    for start, stop, gone in steps:
        request = ju.Request.combine([add(everything[start:stop])] + [ju.Request.rows(gone)] * bool(gone))
        result = ju.unlearn(model, data, request)
        model, data = result.model, result.data
        peer = LogisticRegression(C=0.5, tol=1e-12, solver="newton-cg") if loss == "logistic" else Ridge(2.0)
        peer.fit(x[data.ids], y[data.ids], sample_weight=weights[data.ids])
        assert (result.status, result.guarantee.kind) == ("ok", "exact")
        assert_allclose(model.coef, peer.coef_, atol=1e-6)
    with pytest.raises(ju.InputError, match="not trained on this data"):
        ju.unlearn(model, data[:-1], ju.Request.rows([1]))
    with pytest.raises(ju.InputError, match="holds the added rows with ids 0"):
        ju.unlearn(model, data, add(everything[:1]), validation=everything[:1])


@dataclasses.dataclass
class Trusting:
    needs = frozenset()

    def check(self, model, change):
        pass

    def apply(self, model, change, context):
        return ju.Outcome(model, status="ok")


RECIPE = ju.Recipe(lambda key: ju.nets.mlp([3, 2], key=key), optax.sgd(0.1), epochs=1, batch_size=8)
ROWS = ju.Dataset(np.random.default_rng(0).normal(size=(24, 3)).astype(np.float32), np.arange(24) % 2)


def test_only_methods_that_say_so_are_given_additions():
    data, request = ROWS[:20], add(ROWS[20:])
    model = ju.linear.fit(data)
    classes = [
        getattr(family, name) for family in (ju.linear, ju.deep, ju.sisa, ju.federated, ju.lm) for name in dir(family)
    ]
    methods = {each for each in classes if isinstance(each, type) and hasattr(each, "check") and hasattr(each, "apply")}
    serving = {ju.linear.Newton, ju.federated.Restart, ju.federated.Retrain, ju.sisa.Replay}
    assert len(methods) > 20
    for method in {*methods, Trusting} - serving:
        with pytest.raises(ju.UnsupportedError, match=f"{method.__name__} cannot add rows"):
            ju.unlearn(model, data, request, with_no_settings(method))
    willing = Trusting()
    willing.serves_additions = True
    assert len(ju.unlearn(model, data, request, willing).data) == 24
    with pytest.raises(ju.UnsupportedError, match="cannot judge a request that adds rows"):
        ju.audit.references(RECIPE, data, request, count=1)


def with_no_settings(method):
    instance = object.__new__(method)
    vars(instance)["method"] = ju.linear.Newton()  # for those that wrap another
    return instance


def test_a_retrain_takes_the_added_rows():
    data, request = ROWS[:20], add(ROWS[20:])
    model = ju.train(RECIPE, data)
    result = ju.unlearn(model, data, request, ju.Retrain(RECIPE))
    assert_array_equal(result.model.logits(ROWS), ju.train(RECIPE, ROWS).logits(ROWS))
    with pytest.raises(ju.InputError, match="without the added rows"):
        ju.unlearn(model, data, request, ju.Retrain(lambda rows, seed: ju.train(RECIPE, data, seed=seed + 1)))


def test_an_ensemble_is_retrained_or_replayed_with_added_rows():
    def fit(rows, seed):
        return ju.sisa.fit(RECIPE, rows, shards=2, seed=seed)

    data, request = ju.Dataset(ROWS.x[:20], ROWS.y[:20]), add(ROWS[20:])
    ensemble = fit(data, 0)
    for method in (ju.Retrain(fit), None):
        assert_array_equal(ju.unlearn(ensemble, data, request, method).model.logits(ROWS), fit(ROWS, 0).logits(ROWS))


def test_rows_are_added_to_data_from_before_a_committed_request(tmp_path):
    def fit(rows, seed):
        return ju.sisa.fit(RECIPE, rows, shards=2, seed=seed)

    ju.save(ensemble := fit(ROWS[:20], 0), tmp_path)
    ju.unlearn(ensemble, ROWS[:20], ju.Request.rows([0]))
    result = ju.unlearn(ju.load(tmp_path, recipe=RECIPE), ROWS[:20], add(ROWS[20:]), ju.Retrain(fit))
    assert (result.data.ids.tolist(), result.diagnostics["erased_earlier"]) == ([*range(1, 24)], [0])


def test_a_federation_is_retrained_with_a_new_client():
    rows = ju.Dataset(ROWS.x, ROWS.y, clients=np.arange(24) // 8)
    model, whole = (ju.federated.train(RECIPE, each, rounds=1) for each in (rows[:16], rows))
    result = ju.unlearn(model, rows[:16], add(rows[16:]), ju.federated.Retrain())
    assert_array_equal(result.model.logits(ROWS), whole.logits(ROWS))


def test_a_benchmark_times_the_methods_that_add():
    methods = [ju.linear.Newton(), ju.linear.SecondOrder()]
    timings = ju.benchmark(lambda rows, seed: ju.linear.fit(rows), ROWS[:20], add(ROWS[20:]), methods, repeats=0)
    assert [(each["status"], each["request_rows"]) for each in timings.records] == [
        ("ok", 4),
        ("unsupported", 4),
        ("ok", 4),
    ]
