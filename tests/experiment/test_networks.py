import json
import logging
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from matplotlib.figure import Figure
from sklearn import metrics

import jaxunlearn as ju
from jaxunlearn.audit.reference_models import training as retraining
from jaxunlearn.audit.verdict.internals import Inspector
from jaxunlearn.experiment.config.file import Config
from jaxunlearn.experiment.config.optimizers import Adam, Sgd
from jaxunlearn.experiment.results import output, records, scores
from jaxunlearn.experiment.results.summary import summary
from jaxunlearn.experiment.run import Experiment

RNG = np.random.default_rng(0)
Y = np.arange(400) % 3
X = np.clip(RNG.integers(60, 200, (3, 4, 4, 1))[Y] + RNG.normal(0, 50, (400, 4, 4, 1)), 0, 255).astype(np.uint8)
TRAIN, TEST = ({"kind": "npz", "path": f"{name}.npz"} for name in ("train", "test"))
CLASS, RESTORE = {"kind": "classes", "labels": [1]}, {"kind": "restore_labels"}

pytestmark = pytest.mark.usefixtures("quick_reports")


def forward(params, x):
    return (x.reshape(len(x), -1) / 255 - 0.5) @ params["w"]


def softmax_net(classes, *, key, spread=0.0):
    return ju.Model.from_fn(forward, {"w": spread * jax.random.uniform(key, (16, classes))})


@pytest.fixture
def load(tmp_path, monkeypatch):
    np.savez(tmp_path / "train.npz", x=X[:300], y=Y[:300])
    np.savez(tmp_path / "test.npz", x=X[300:], y=Y[300:])
    np.savez(tmp_path / "wide.npz", x=X[300:].repeat(2, axis=2), y=Y[300:])
    monkeypatch.setitem(sys.modules, "my_nets", types.SimpleNamespace(softmax_net=softmax_net))

    def load(entry, *, data=(), model=(), methods=("deep.Finetune",), seed=None, audit=()):
        network = {"kind": "network", "name": "my_nets:softmax_net", "epochs": 4, "batch_size": 32}
        config = Config(
            note="Made-up images.",
            repeats=0,
            data={"kind": "images", "train": TRAIN, "test": TEST, **dict(data)},
            model=model if "kind" in model else network | dict(model),
            requests=[entry],
            methods=[{"name": name} for name in methods],
            audit={"references": 0, "internals": False, **dict(audit)},
        )
        return Experiment.load(config, tmp_path, seed=seed)

    return load


@pytest.fixture
def calls(monkeypatch):
    """Makes Finetune reverse the classes, and keeps what it was given."""
    seen = []

    def apply(self, model, change, context):
        seen.append((np.asarray(model.params["w"]), context))
        return ju.Outcome(model.replace(params={"w": model.params["w"][:, ::-1]}), diagnostics={"rate": np.float32(2)})

    monkeypatch.setattr(ju.deep.Finetune, "apply", apply)
    return seen


def test_class_figures_match_numpy_and_the_method_runs_once_on_validation_rows(load, calls, caplog):
    experiment = load({"kind": "classes", "labels": [0]}, seed=7)
    with caplog.at_level(logging.INFO, "jaxunlearn"):
        results, losses, _ = experiment.run()
    ((weights, context),) = calls
    held = 300 + experiment.split.holdout.ids
    assert sorted([*held, *(300 + context.validation.ids)]) == list(range(300, 400))
    assert (len(held), context.seed, results["config"]["seed"]) == (50, 7, 7)

    original, ours, retrain = json.loads(json.dumps(results, allow_nan=False))["methods"]
    gone, kept = np.flatnonzero(Y[:300] == 0), np.flatnonzero(Y[:300] != 0)
    like, unlike = held[Y[held] == 0], held[Y[held] != 0]
    sets = {"retain_": kept, "forget_": gone, "": held, "forgotten_class_": like, "other_class_": unlike}
    for row, w in ((original, weights), (ours, weights[:, ::-1])):
        logits = forward({"w": w}, X)
        for name, rows in sets.items():
            assert row[f"{name}accuracy"] == pytest.approx(np.mean(logits[rows].argmax(axis=1) == Y[rows]))
        loss = -scipy.special.log_softmax(logits, axis=1)[np.arange(400), Y]
        np.testing.assert_allclose(losses[row["label"]], loss[held], atol=1e-5)
        auc = metrics.roc_auc_score([1] * len(gone) + [0] * len(like), -loss[[*gone, *like]])
        assert row["attack"]["auc"] == pytest.approx(auc)
    assert original["accuracy"] > 0.9
    assert ours["other_class_drop"] == original["other_class_accuracy"] - ours["other_class_accuracy"] > 0.2
    assert (ours["diagnostics"], ours["distance"]) == ({"rate": 2}, None)
    assert ours["speedup"] == retrain["seconds"]["first"] / ours["seconds"]["first"]
    assert "deep.Finetune: unchecked in" in caplog.text
    text = " ".join(summary(results).split())
    assert all(part in text for part in ("each method ran once", "Made-up images.", "others", "images of 4 x 4 x 1"))


def test_poison_flips_a_share_to_the_opposite_class_and_the_request_undoes_it(load):
    experiment = load(RESTORE, data={"poison": 0.2, "rows": 200})
    training = experiment.split.training
    true, flipped = Y[training.ids], training.y != Y[training.ids]
    assert (len(training), flipped.sum()) == (200, 40)
    np.testing.assert_array_equal(training.x, X[training.ids])
    np.testing.assert_array_equal(training.y[flipped], 2 - true[flipped])
    np.testing.assert_array_equal(experiment.change.after.y, true)
    np.testing.assert_array_equal(experiment.change.forget.ids, training.ids[flipped])
    deletion = load({"kind": "delete_poisoned"}, data={"poison": 0.2, "rows": 200}).change
    np.testing.assert_array_equal(deletion.after.ids, training.ids[~flipped])


def test_the_default_repairs_poisoning_and_is_named(load):
    experiment = load(RESTORE, data={"poison": 0.4}, methods=["default"])
    results = experiment.run().results
    original, ours, retrain = results["methods"]
    expected = softmax_net(3, key=jax.random.key(0)).default_method(experiment.change)
    assert ours["method"] == f"deep.{type(expected).__name__}"
    assert f"default: ran {ours['method']}" in summary(results)
    assert (original["recovered"], retrain["recovered"]) == (0, 1)
    lost = retrain["accuracy"] - original["accuracy"]
    assert original["accuracy"] + ours["recovered"] * lost == pytest.approx(ours["accuracy"])
    assert isinstance(ours["diagnostics"]["edits_output_layer"], bool)


def test_the_recovered_share_is_that_of_warneckes_saved_run():
    assert scores.recovered_share(0.7382, 0.7830, 0.8786) == pytest.approx(0.319088, abs=1e-6)
    assert isinstance(scores.recovered_share(0.8, 0.7, 0.75), scores.NotComputed)


def test_shadows_are_trained_once_and_each_method_unlearns_from_them_and_reruns(load, calls, monkeypatch):
    train, seeds = retraining.train_groups, []
    monkeypatch.setattr(
        retraining, "train_groups", lambda *given, **rest: seeds.extend(given[2]) or train(*given, **rest)
    )
    monkeypatch.setattr(retraining.storage, "save", lambda *_: pytest.fail("A shadow was saved with no cache."))
    audit = {"references": 6, "shadows": 4, "reruns": 2}
    results, _, reports = load({"kind": "rows", "count": 30}, audit=audit).run()
    assert len(seeds) == len(set(seeds) - {0}) == 6 + 4
    assert len(calls) == len({context.seed for _, context in calls}) == 1 + 4 + 2
    assert all(context.validation is not None for _, context in calls)
    for title, report in reports.items():
        assert "lira_online" in report.attacks
        assert report.people.unit == "row"
        assert ("u_lira" in report.attacks) == (report.forgetting is not None) == (title == "deep.Finetune")
    assert results["methods"][1]["audit"]["forgetting"]["models"] == 3


def test_a_second_run_takes_its_references_from_the_cache_and_another_seed_does_not(load, calls, tmp_path):
    def run(seed):
        reports = load({"kind": "rows", "count": 5}, audit={"references": 1, "cache": "kept"}, seed=seed).run().reports
        return reports["retrain"].distances, {path: path.stat().st_mtime_ns for path in tmp_path.glob("kept/*/*.json")}

    first, again, other = run(0), run(0), run(1)
    assert first == again
    assert (len(first[1]), len(other[1])) == (1, 2)


def test_a_model_of_nans_is_scored_as_wrong(load, monkeypatch):
    def wreck(self, model, change, context):
        return ju.Outcome(model.replace(params={"w": model.params["w"] * jnp.nan}))

    monkeypatch.setattr(ju.deep.Finetune, "apply", wreck)
    ours = load(CLASS).run().results["methods"][1]
    assert (ours["accuracy"], ours["retain_accuracy"], ours["audit"]["verdict"]) == (0, 0, "utility_lost")
    assert ours["attack"] is None


def test_a_subset_follows_the_seed_and_keeps_named_rows(load):
    entry = {"kind": "rows", "ids": [5, 299]}
    first, again, other = (set(load(entry, data={"rows": 30}, seed=seed).split.training.ids) for seed in (1, 1, 2))
    assert first == again != other
    assert {5, 299} <= first & other


@pytest.mark.parametrize(
    ("name", "settings", "kernel"), [("cnn", {"widths": [5]}, (3, 3, 1, 5)), ("mlp", {"sizes": [16, 7, 3]}, (16, 7))]
)
def test_a_ready_made_network_fits_the_images(load, name, settings, kernel):
    experiment = load(CLASS, model={"name": name, "settings": settings, "augment": {"padding": 1}})
    recipe = experiment.config.model.recipe(experiment.split)
    model = recipe.build(jax.random.key(0))
    assert kernel in [leaf.shape for leaf in jax.tree.leaves(model.params)]
    assert model.logits(X[:2]).shape == (2, 3)
    assert (recipe.epochs, recipe.batch_size, recipe.augment) == (4, 32, ju.training.CropAndFlip(padding=1))


def test_the_optimizers_take_the_steps_worked_by_hand():
    def updates(optimizer, steps):
        step, state, found = jax.jit(optimizer.update), optimizer.init(2.0), []
        for _ in range(steps):
            update, state = step(1.0, state, 2.0)
            found.append(-float(update))
        return found

    sgd = Sgd(kind="sgd", learning_rate=1.0, momentum=0.5, weight_decay=0.5, warmup=0.5)
    np.testing.assert_allclose(updates(sgd.build(4), 4), np.multiply([0, 0.5, 1, 0.5], [2, 3, 3.5, 3.75]), atol=1e-6)
    assert updates(Sgd(kind="sgd", weight_decay=0.0).build(1), 1) == [pytest.approx(0.1)]
    assert updates(Adam(kind="adam", learning_rate=0.1, weight_decay=0.5).build(9), 1) == [pytest.approx(0.2, 1e-4)]


def test_only_json_scalars_are_recorded():
    values = {"a": jnp.array(True), "b": "text", "c": np.int64(3), "d": np.nan, "e": [1], "f": np.ones(1), "g": None}
    assert json.dumps(records.scalars(values)) == '{"a": true, "b": "text", "c": 3}'


@pytest.mark.parametrize(
    ("entry", "options", "message"),
    [
        (CLASS, {"data": {"rows": 301}}, "data.rows is 301"),
        (CLASS, {"data": {"test": TRAIN}}, "test names the training images"),
        (CLASS, {"data": {"test": {"kind": "npz", "path": "wide.npz"}}}, r"shape \(4, 8, 1\)"),
        (RESTORE, {"data": {"poison": 0.9}}, "1 to 200 can be flipped"),
        ({"kind": "features", "columns": [1]}, {}, "Images have no columns"),
        (CLASS, {"model": {"kind": "linear"}, "methods": ["default"]}, "flat rows"),
        (CLASS, {"audit": {"cache": "train.npz"}}, "audit.cache must be a folder"),
        (CLASS, {"seed": -1}, "seed must be"),
    ],
)
def test_mistakes_are_refused_before_training(load, entry, options, message):
    with pytest.raises(ValueError, match=message):
        load(entry, **options)


@pytest.mark.parametrize("asked", [False, True])
def test_the_files_hold_erased_ids_and_pictures_only_if_asked(load, calls, tmp_path, monkeypatch, asked):
    monkeypatch.setattr(Inspector, "_relearn", lambda *_: None)
    monkeypatch.setattr(output, "loss_change_figure", lambda _: Figure(figsize=(1, 1)))
    audit = {"references": 2, "internals": True} | ({"name_rows": True, "pictures": True} if asked else {})
    rows, drawn = (
        load(entry, methods=["deep.Finetune"], audit=audit, model={"settings": {"spread": 1.0}}).run()
        for entry in ({"kind": "rows", "ids": list(range(100, 120))}, CLASS)
    )
    for name, comparison in {"rows": rows, "class": drawn}.items():
        output.write(tmp_path / name, comparison)
    reports = json.loads((tmp_path / "rows" / "report.json").read_text())["reports"]
    results = json.loads((tmp_path / "rows" / "results.json").read_text())
    assert {bool(each["exposed"]) for each in (*reports.values(), *(row["audit"] for row in results["methods"]))} == {
        asked
    }
    listed = {"ids": list(range(100, 120))} if asked else {"ids_withheld": 20}
    assert results["config"]["requests"] == [{"kind": "rows", **listed}]
    assert ("Row id" in (tmp_path / "rows" / "report.html").read_text()) == asked
    assert ("pixels" in (tmp_path / "class" / "report.json").read_text()) == asked
    assert ("as recovered from" in (tmp_path / "class" / "report.html").read_text()) == asked
