import json

import numpy as np
import pytest
import scipy.sparse
from sklearn import linear_model, metrics

import jaxunlearn as ju
from jaxunlearn.experiment.config.file import Config
from jaxunlearn.experiment.results.plot import loss_change_figure
from jaxunlearn.experiment.results.summary import introduction, summary
from jaxunlearn.experiment.run import Experiment

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 4))
Y = (X[:, 0] + RNG.normal(size=200) > 0.5).astype(int)
ARRAYS = {"kind": "arrays", "x": "x.npy", "y": "y.npy"}
TABLE = {"kind": "table", "path": "t.csv", "target": "y", "id": "id", "subject": "who"}

pytestmark = pytest.mark.usefixtures("quick_reports")


@pytest.fixture
def load(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    np.save(tmp_path / "columns.npy", [1, 2, 3])
    scipy.sparse.save_npz(tmp_path / "x.npz", scipy.sparse.csr_array(X))
    lines = [f"r{row},p{row // 4},{X[row, 0]},{'abc'[row % 3]},{Y[row]}" for row in range(200)]
    (tmp_path / "t.csv").write_text("\n".join(["id,who,size,group,y", *lines]))

    def load(data, *requests, seed=0, audit=(), **model):
        if data["kind"] == "table":
            pytest.importorskip("pyarrow")
        parts = {"data": data, "model": {"kind": "linear", **model}, "requests": list(requests)}
        parts |= {"methods": [{"name": "linear.Newton"}], "audit": {"references": 0, **dict(audit)}}
        config = Config(seed=seed, repeats=1, **parts)
        return Experiment.load(config, tmp_path)

    return load


def test_the_figures_are_those_of_scikit_learn_fits(load):
    experiment = load(ARRAYS, {"kind": "rows", "count": 30}, l2=2.0)
    results, losses, _ = experiment.run()
    held, gone = experiment.split.holdout.ids, experiment.change.forget.ids
    kept = np.setdiff1d(np.arange(200), [*held, *gone])
    assert (len(held), len(gone), len(kept)) == (40, 30, 130)
    before, after = (
        linear_model.LogisticRegression(C=0.5, solver="newton-cholesky", tol=1e-12).fit(X[rows], Y[rows])
        for rows in ([*kept, *gone], kept)
    )
    old, new = (np.append(each.coef_, each.intercept_) for each in (before, after))

    original, newton, retrain = results["methods"]
    assert original["distance"] == pytest.approx(np.linalg.norm(old - new) / np.linalg.norm(new), rel=1e-4)
    errors = before.predict_proba(X[kept])[:, 1] - Y[kept]
    gradient = np.append(errors @ X[kept] + 2 * before.coef_[0], errors.sum())
    assert original["residual"] == pytest.approx(np.linalg.norm(gradient), rel=1e-4)
    assert newton["distance"] < 1e-6
    assert (newton["status"], newton["guarantee"]["kind"]) == ("ok", "exact")
    assert newton["speedup"] == retrain["seconds"]["median"] / newton["seconds"]["median"]
    for row, fitted in ((original, before), (newton, after), (retrain, after)):
        loss = -fitted.predict_log_proba(X)[np.arange(200), Y]
        np.testing.assert_allclose(losses[row["label"]], loss[held], rtol=1e-5)
        assert row["accuracy"] == pytest.approx(fitted.score(X[held], Y[held]))
        assert row["macro_f1"] == pytest.approx(metrics.f1_score(Y[held], fitted.predict(X[held]), average="macro"))
        auc = metrics.roc_auc_score([1] * 30 + [0] * 40, -loss[[*gone, *held]])
        assert row["attack"]["auc"] == pytest.approx(auc)


@pytest.mark.parametrize(
    ("data", "entry", "model", "absent"),
    [
        (ARRAYS, {"kind": "features", "columns": [1]}, {}, {"attack", "rmse", "retain_accuracy"}),
        (ARRAYS, {"kind": "corrections", "count": 20, "y": 0}, {}, {"attack", "rmse"}),
        (ARRAYS, {"kind": "rows", "count": 3}, {}, {"attack", "rmse"}),
        (TABLE, {"kind": "subjects", "count": 5}, {"loss": "squared"}, {"accuracy", "macro_f1"}),
        ({"kind": "sklearn", "name": "iris"}, {"kind": "classes", "labels": [1]}, {}, {"rmse"}),
    ],
)
def test_every_kind_of_request_runs_and_meaningless_figures_are_left_out(load, tmp_path, data, entry, model, absent):
    results, losses, _ = comparison = load(data, entry, **model).run()
    original, newton, _ = results["methods"]
    assert {key for key, value in newton.items() if value is None} == set(newton["not_computed"]) == absent
    assert newton["distance"] < 1e-6
    assert original["distance"] is None if entry["kind"] == "classes" else original["distance"] > 1e-3
    assert ("not computed" in summary(results)) == ("attack" in absent or entry["kind"] == "classes")
    assert len(loss_change_figure(losses).axes) == 2
    json.dumps(results, allow_nan=False)
    assert (newton["audit"]["verdict"], "distances" in newton["audit"]["not_computed"]) == ("no_leak_detected", True)
    assert [row["audit"]["verified"] for row in results["methods"]] == [None, True, True]
    assert [line.split()[-2:] for line in summary(results).splitlines()].count(["yes", "no_leak_detected"]) == 2
    ju.audit.save_comparison(comparison.reports, tmp_path / "report.html", note=introduction(results))
    assert "There are no references." in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_only_models_that_are_unlearned_from_pay_for_the_inverse_hessian(load, monkeypatch):
    fit, cached = ju.linear.fit, []
    monkeypatch.setattr(ju.linear, "fit", lambda data, **rest: cached.append(rest["cache"]) or fit(data, **rest))
    load(ARRAYS, {"kind": "rows", "count": 3}, audit={"references": 2, "shadows": 4}).run()
    assert cached == [True] + [False] * (2 + 2) + [True] * 4


def test_a_certified_model_shares_its_noise_with_the_retrain_and_not_with_the_references(load):
    certify = {"epsilon": 1.0, "delta": 0.01, "budget": 0.5}
    experiment = load(ARRAYS, {"kind": "rows", "count": 3}, intercept=False, certify=certify, audit={"references": 2})
    _, newton, retrain = experiment.run().results["methods"]
    assert newton["distance"] < 1e-6
    weights = retrain["audit"]["distances"]["weights"]
    assert min(weights["unlearned"], weights["references"]) > 1e-2
    assert retrain["audit"]["counts"]["references"] == 2


def test_the_audit_fails_no_update_and_passes_newton_on_corrected_labels(load):
    results, _, reports = load(ARRAYS, {"kind": "corrections", "count": 20, "y": 1}, audit={"references": 2}).run()
    verdicts = {row["label"]: row["audit"]["verdict"] for row in results["methods"]}
    assert verdicts == {"no update": "leak", "linear.Newton": "no_leak_detected", "retrain": "no_leak_detected"}
    lines = [line.split() for line in summary(results).splitlines() if line.startswith("no update")]
    assert [line[-1] for line in lines] == ["leak"]
    report = reports["linear.Newton"]
    assert report.retrain_seconds / report.unlearn_seconds == results["methods"][1]["speedup"]
    assert (report.method, reports["no update"].unlearn_seconds) == ("linear.Newton", None)


def test_shadows_are_refused_before_training_unless_the_request_deletes_rows(load):
    with pytest.raises(ju.InputError, match=r"audit\.shadows is 4"):
        load(ARRAYS, {"kind": "features", "columns": [1]}, audit={"references": 2, "shadows": 4})


def test_a_table_is_scaled_on_its_training_rows_and_corrected_in_its_own_units(load):
    entry = {"kind": "corrections", "ids": ["r9", "r100"], "x": {"group": "c"}}
    experiment = load(TABLE | {"unit_rows": True}, entry, {"kind": "corrections", "ids": ["r5"], "y": 1})
    training, holdout = experiment.split.training, experiment.split.holdout
    assert not set(training.subjects) & set(holdout.subjects)
    sizes = X[[int(name[1:]) for name in training.ids], 0]

    def encoded(row, group):
        x = np.array([(X[row, 0] - sizes.mean()) / sizes.std(), *np.eye(3)[group]])
        return x / np.linalg.norm(x)

    row = int(holdout.ids[0][1:])
    np.testing.assert_allclose(holdout.x[0], encoded(row, row % 3))
    np.testing.assert_allclose(experiment.change.replacement.x, [encoded(5, 2), encoded(9, 2), encoded(100, 2)])


def test_revoking_a_text_column_takes_all_its_categories(load):
    assert load(TABLE, {"kind": "features", "columns": ["group"]}).change.columns == (1, 2, 3)


def test_a_sparse_row_is_corrected_by_column_number(load):
    change = load(ARRAYS | {"x": "x.npz"}, {"kind": "corrections", "ids": [7], "x": {"2": 9}}).change
    np.testing.assert_array_equal(change.replacement.x.toarray(), [[X[7, 0], X[7, 1], 9, X[7, 3]]])


def test_named_rows_are_never_held_out(load):
    assert load(ARRAYS, {"kind": "rows", "ids": list(range(160))}).split.holdout.ids.tolist() == list(range(160, 200))


@pytest.mark.parametrize("data", [ARRAYS, TABLE])
def test_validation_rows_come_out_of_training_and_leave_the_holdout_alone(load, data):
    plain, split = (load(data | extra, {"kind": "rows", "count": 3}).split for extra in ({}, {"validation": 0.1}))
    assert (len(split.validation), plain.validation) == (20, None)
    assert split.holdout.ids.tolist() == plain.holdout.ids.tolist()
    assert sorted([*split.training.ids, *split.validation.ids]) == sorted(plain.training.ids)
    if data is TABLE:
        assert not set(split.training.subjects) & set(split.validation.subjects)
        assert split.training.x[:, 0].mean() == pytest.approx(0, abs=1e-9)


def test_a_count_draws_from_the_list_by_seed(load):
    entry = {"kind": "features", "columns": "columns.npy", "count": 2}
    draws = [[load(ARRAYS, entry, seed=seed).change.columns for seed in range(12)] for _ in range(2)]
    assert draws[0] == draws[1]
    assert set(draws[0]) == {(1, 2), (1, 3), (2, 3)}


@pytest.mark.parametrize(
    ("data", "entry", "message"),
    [
        (ARRAYS, {"kind": "rows", "count": 161}, "only 160 ids"),
        (ARRAYS, {"kind": "corrections", "ids": [1, 999], "x": {"0": 1}}, "not in the data: 999"),
        (ARRAYS, {"kind": "features", "columns": [-1]}, "numbered 0 to 3"),
        (ARRAYS, {"kind": "corrections", "count": 1, "y": -1}, "-1 is not a class"),
        (ARRAYS | {"validation": 0.8}, {"kind": "rows", "count": 1}, "data.validation = 0.8 asks for 160"),
        (ARRAYS, {"kind": "restore_labels"}, "Set data.poison"),
        (ARRAYS, {"kind": "subjects", "count": 1}, "no subjects"),
        (ARRAYS | {"holdout": {"x": "x.npy", "y": "y.npy"}}, {"kind": "rows", "count": 1}, "the training file"),
        (TABLE, {"kind": "features", "columns": ["Sise"]}, "Did you mean 'size'"),
        (TABLE | {"drop": ["gruop"]}, {"kind": "rows", "count": 1}, "Did you mean 'group'"),
    ],
)
def test_a_request_that_does_not_fit_the_data_is_refused_on_loading(load, data, entry, message):
    with pytest.raises(ju.InputError, match=message):
        load(data, entry)


def test_the_plot_has_the_retrain_across_and_the_method_up():
    losses = {"no update": [1.0, 1, 1], "ours": [2.0, 4, np.inf], "retrain": [3.0, 0, np.inf]}
    panel = loss_change_figure({title: np.array(values) for title, values in losses.items()}).axes[1]
    assert panel.collections[0].get_offsets().tolist() == [[2, 1], [-1, 3]]
    assert "infinite loss" in panel.get_title()
