import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

import jaxunlearn as ju
from tests.networks import images

pytestmark = pytest.mark.usefixtures("quick_reports")


def failed(report):
    return {check.name for check in report.checks if check.failure}


def edited(model, edit):
    params = jax.tree.map(np.array, model.params)
    edit(params["last"])
    return model.replace(params=params)


def test_an_honest_retrain_passes_and_the_original_leaks(rows_case):
    honest, original = rows_case.audit(rows_case.honest), rows_case.audit(rows_case.original)
    assert (honest.verdict, original.verdict) == ("no_leak_detected", "leak")
    assert {"loss", "lira_offline", "rmia"} <= failed(original)
    assert [each.startswith("Train from fresh weights") for each in original.advice] == [True]
    assert (honest.method, honest.guarantee.kind, honest.status) == ("Retrain", "exact", "ok")
    assert honest.unlearn_seconds == rows_case.honest.seconds
    assert honest.retrain_seconds == rows_case.references.seconds
    assert original.attacks["lira_offline"].unlearned.auc.value > original.attacks["loss"].unlearned.auc.value


def test_the_figures_match_scikit_learn_and_scipy(rows_case):
    case, model = rows_case, rows_case.honest.model
    report, forget = case.audit(model), case.data[:120]
    losses = [ju.audit.per_sample_loss(model, rows) for rows in (forget, case.holdout)]
    auc = roc_auc_score(np.repeat([1, 0], [120, 1000]), -np.concatenate(losses))
    assert report.attacks["loss"].unlearned.auc.value == pytest.approx(auc)
    assert report.loss_attack_accuracy.unlearned == ju.audit.loss_attack(*losses).accuracy

    def probabilities(each):
        return jax.nn.softmax(np.asarray(each.logits(forget)))

    def odds(each):
        logits = np.asarray(each.logits(forget), np.float64)
        own = np.exp(logits[np.arange(120), forget.y])
        return np.log(own / np.exp(np.where(np.eye(4)[forget.y], -np.inf, logits)).sum(axis=1))

    def flat(each):
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(each.params)])

    oracles = {
        "kl_forget": lambda a, b: stats.entropy(probabilities(a), probabilities(b), axis=1).mean(),
        "wasserstein_forget": lambda a, b: stats.wasserstein_distance(odds(a), odds(b)),
        "agreement_holdout": lambda a, b: np.mean(a.predict(case.holdout) == b.predict(case.holdout)),
        "weights": lambda a, b: np.linalg.norm(flat(a) - flat(b)) / np.linalg.norm(flat(a)),
    }
    for name, oracle in oracles.items():
        figure, references = report.distances[name], case.references
        assert figure.unlearned == pytest.approx(np.mean([oracle(each, model) for each in references]), rel=1e-4)
        between = [oracle(a, b) for a in references for b in references if a is not b]
        assert figure.references == pytest.approx(np.mean(between), rel=1e-4)
    threes = case.holdout[case.holdout.y == 3]
    assert report.class_accuracy[3].unlearned == pytest.approx(np.mean(model.predict(threes) == 3))


def test_rows_that_were_pushed_too_far_are_over_forgotten(rows_case):
    # The retrain, except that it gets exactly the forget rows wrong: an AUC near 0 at no cost in utility.
    honest, forget = rows_case.honest.model, rows_case.data[:120]

    def spiteful(params, x):
        hit = jnp.abs(x.reshape(len(x), 1, -1) - forget.x.reshape(120, -1)).max(axis=-1) == 0
        return honest.apply(params, {}, x)[0] - 60 * hit @ np.eye(4)[forget.y]

    report = rows_case.audit(ju.Model.from_fn(spiteful, honest.params))
    assert report.attacks["loss"].unlearned.auc.value < 0.02
    assert report.verdict == "over_forgotten"


def test_a_few_exposed_rows_are_caught_and_named(rows_case):
    honest, kept = rows_case.honest.model, rows_case.data[:24]

    def remembers(params, x):
        hit = jnp.abs(x.reshape(len(x), 1, -1) - kept.x.reshape(24, -1)).max(axis=-1) == 0
        return honest.apply(params, {}, x)[0] + 30 * hit @ np.eye(4)[kept.y]

    report = rows_case.audit(ju.Model.from_fn(remembers, honest.params), name_rows=True)
    assert report.verdict == "leak"
    assert "lira_offline_tail" in failed(report)
    assert len(report.exposed) == 10
    assert {row.id for row in report.exposed} <= set(range(24))


@pytest.mark.parametrize("wreck", [np.zeros_like, lambda leaf: leaf * np.nan, lambda leaf: np.flip(leaf, 0)])
def test_a_wrecked_model_has_lost_its_utility_with_or_without_references(rows_case, wreck):
    model = rows_case.original.replace(
        params=jax.tree.map(lambda leaf: wreck(np.array(leaf)), rows_case.original.params)
    )
    for references in (rows_case.references, None):
        report = rows_case.audit(model, references=references)
        assert report.verdict == "utility_lost"
        json.dumps(report.to_dict(), allow_nan=False)


def test_with_no_references_nothing_stands_in_for_them(rows_case):
    report = rows_case.audit(rows_case.original, references=None)
    assert report.verdict == "inconclusive"
    assert (report.distances, report.exposed, report.retrain_seconds) == ({}, [], None)
    assert report.utility["holdout_accuracy"].references is None
    assert {"distances", "lira_offline", "rmia", "forgetting"} <= set(report.not_computed)
    assert "references=" in report.advice[0]
    assert "that is a leak" in report.notes[0]


@pytest.mark.parametrize("count", [1, 2])
def test_a_plain_leak_needs_few_references(rows_case, count):
    assert rows_case.audit(rows_case.original, references=rows_case.references[:count]).verdict == "leak"
    assert not failed(rows_case.audit(rows_case.honest, references=rows_case.references[:count]))


def test_three_forget_rows_are_inconclusive(rows_case):
    case, request = rows_case, ju.Request.rows([0, 1, 2])
    references = ju.audit.references(case.recipe, case.data, request, count=8)
    report = ju.audit.evaluate(
        case.original, case.original, case.data, request, holdout=case.holdout, references=references
    )
    assert report.verdict == "inconclusive"
    assert "too few" in report.findings[0]
    assert not report.attacks


def test_a_blind_attack_is_inconclusive(rows_case):
    data, holdout = ju.Dataset(*images(600)), ju.Dataset(*images(600, seed=1))
    recipe, request = dataclasses.replace(rows_case.recipe, epochs=1), ju.Request.rows(range(60))
    original, references = ju.train(recipe, data), ju.audit.references(recipe, data, request, count=8)
    report = ju.audit.evaluate(original, original, data, request, holdout=holdout, references=references)
    assert report.verdict == "inconclusive"
    assert "even the original" in report.findings[0]


def test_for_a_class_the_retrain_passes_and_the_original_fails(class_case):
    honest, original = class_case.audit(class_case.honest, pictures=True), class_case.audit(class_case.original)
    assert (honest.verdict, original.verdict) == ("no_leak_detected", "leak")
    assert {"class_recognition", "relearn_steps"} <= failed(original)
    assert honest.utility["forgotten_class_accuracy"].unlearned == 0
    assert honest.utility["holdout_accuracy"].unlearned > 0.9
    assert [picture.model for picture in honest.pictures] == ["unlearned", "original", "reference"]
    assert not original.pictures
    assert "pictures" in original.not_computed["pictures"]


def test_a_report_holds_no_erased_id_unless_asked(rows_case, tmp_path):
    case, ids = rows_case, [f"person-{row}" for row in range(600)]
    data, request = ju.Dataset(case.data.x, case.data.y, ids=ids), ju.Request.rows(ids[:120])
    original, *references = (
        ju.Model.from_fn(each.forward.fn, each.params) for each in (case.original, *case.references)
    )
    for asked in ({}, {"name_rows": True}):
        report = ju.audit.evaluate(
            original, original, data, request, holdout=case.holdout, references=references, **asked
        )
        for name in ("report.json", "report.html"):
            report.save(tmp_path / name)
            assert ("person-" in (tmp_path / name).read_text()) == bool(asked)


@pytest.mark.parametrize("how", ["bias", "weights", "function"])
def test_a_class_that_is_only_masked_leaks(class_case, how):
    original = class_case.original
    if how == "function":
        model = ju.Model.from_fn(lambda p, x: original.apply(p, {}, x)[0].at[:, 2].set(-jnp.inf), original.params)
    else:
        model = edited(original, lambda last: last["b"].__setitem__(2, -1e9))
        model = edited(model, lambda last: last["w"][:, 2].fill(0)) if how == "weights" else model
    report = class_case.audit(model)
    assert report.utility["forgotten_class_accuracy"].unlearned == 0
    assert report.verdict == "leak"
    assert {"output_change", "feature_change"} <= failed(report)
    assert any("masked" in finding for finding in report.findings)
    assert class_case.audit(model, internals=False).verdict == "leak"


def test_scores_stand_in_for_models(rows_case):
    case = rows_case
    scores = ju.audit.references(case.recipe, case.data, case.request, count=8, scores_on=case.holdout)
    assert not any(isinstance(each, ju.Model) for each in scores)
    light, full = case.audit(case.honest, references=scores), case.audit(case.honest, internals=False)
    assert (light.checks, light.distances["kl_forget"]) == (full.checks, full.distances["kl_forget"])
    assert "weights" in light.not_computed
    with pytest.raises(ju.InputError, match="scored on other rows"):
        case.audit(case.honest, references=scores, holdout=case.holdout[::-1])


def test_a_copy_among_the_references_is_left_out(rows_case):
    report = rows_case.audit(rows_case.references[3].replace())
    assert report.counts["references"] == 7
    assert "Reference 3" in report.notes[0]


def test_shadows_give_online_lira_and_u_lira(rows_case):
    case = rows_case

    class Nothing:
        needs = frozenset()

        def check(self, model, change):
            pass

        def apply(self, model, change, context):
            return ju.Outcome(model)

    shadows = ju.audit.shadows(case.recipe, case.data, case.request, holdout=case.holdout, count=8, method=Nothing())
    assert (shadows.members.sum(axis=0) == 4).all()
    assert (shadows.members.sum(axis=1) == 120).all()
    assert {"lira_online", "u_lira"} <= failed(report := case.audit(case.original, shadows=shadows))
    assert report.attacks["lira_online"].unlearned.auc.value > report.attacks["loss"].unlearned.auc.value
    assert case.audit(case.honest, shadows=shadows).verdict == "no_leak_detected"
    with pytest.raises(ju.InputError, match="shadows must"):
        case.audit(case.honest, shadows=shadows, holdout=case.holdout[1:])


def test_a_method_with_no_randomness_scores_zero_beside_the_ceiling(rows_case):
    forgetting = rows_case.audit(rows_case.original, reruns=[rows_case.original] * 3).forgetting
    assert (forgetting["quality"], forgetting["models"]) == (0, 4)
    assert forgetting["ceiling"] > 0.1


def test_mistakes_are_refused(rows_case, class_case):
    case = rows_case
    mistakes = {
        "itself one of the references": lambda: case.audit(case.references[0]),
        "its own training": lambda: case.audit(case.honest, references=[case.references[0]] * 2),
        "not trained on the data after": lambda: case.audit(case.honest, references=class_case.references),
        "result of another request": lambda: case.audit(class_case.honest),
        "must be unseen": lambda: case.audit(case.honest, holdout=case.data[200:]),
        "holdout has no rows": lambda: case.audit(case.honest, holdout=case.holdout[:0]),
        "reruns must": lambda: case.audit(case.honest, reruns=case.honest),
        "internals must": lambda: case.audit(case.honest, internals="no"),
        "references must be a list": lambda: ju.audit.evaluate_scores(([1], [1]), ([2], [2]), references=8),
        "alpha must": lambda: case.audit(case.honest, alpha=5),
        "from before the request": lambda: ju.audit.evaluate(
            case.original, case.honest, case.honest.data, case.request, holdout=case.holdout
        ),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ju.InputError, match=message):
            mistake()


def linear_case(request, loss="logistic", offset=0):
    x, y = images(500, noise=3.0)
    x = x.reshape(500, -1)
    y = x[:, :6].sum(axis=1) + y + offset if loss == "squared" else np.array(["a", "b", "<script>", "d"])[y]
    data, holdout = ju.Dataset(x[:200], y[:200]), ju.Dataset(x[200:], y[200:])
    original = ju.linear.fit(data, loss=loss)
    retrained = ju.linear.fit(request.resolve(data).after, loss=loss, cache=False)
    references = [retrained, retrained.replace()]  # as a second fit would be
    exact = ju.unlearn(original, data, request)
    return [
        ju.audit.evaluate(original, each, data, request, holdout=holdout, references=references, verify=False)
        for each in (exact, original)
    ]


@pytest.mark.parametrize(
    ("asked", "loss"),
    [
        (ju.Request.rows(range(40)), "logistic"),
        (ju.Request.rows(range(40)), "squared"),
        (ju.Request.rows(range(40)), "squared_hinge"),
        (ju.Request.classes(["<script>"]), "logistic"),
        (ju.Request.features([0, 1, 2]), "logistic"),
        (ju.Request.corrections(range(20), y=["a"] * 20), "logistic"),
    ],
    ids=repr,
)
def test_exact_linear_unlearning_passes_and_doing_nothing_leaks(asked, loss):
    assert [report.verdict for report in linear_case(asked, loss)] == ["no_leak_detected", "leak"]


def test_each_part_of_a_request_needs_its_own_control():
    exact, original = linear_case(ju.Request.combine([ju.Request.rows([0, 1]), ju.Request.features([0, 1, 2])]))
    assert (exact.verdict, original.verdict) == ("inconclusive", "leak")
    assert "too few of the deleted rows" in exact.findings[0]


def test_a_blank_model_never_passes_by_its_lower_loss(rows_case):
    def losses(model):
        return tuple(ju.audit.per_sample_loss(model, rows) for rows in (rows_case.data[:120], rows_case.holdout))

    blank = (np.full(120, np.log(4)), np.full(1000, np.log(4)))
    references = list(map(losses, rows_case.references))
    assert references[0][1].mean() > np.log(4)
    assert ju.audit.evaluate_scores(losses(rows_case.original), blank, references=references).verdict == "utility_lost"
    assert (
        ju.audit.evaluate_scores(losses(rows_case.original), blank, references=references[:1]).verdict == "inconclusive"
    )


@pytest.mark.parametrize(
    ("weight", "bias", "verdicts"), [(0, -8, {"leak", "inconclusive", "over_forgotten"}), (1, -30, {"leak"})]
)
def test_a_little_noise_does_not_hide_a_mask(class_case, weight, bias, verdicts):
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda a: np.array(a * rng.normal(1, 0.01, a.shape), np.float32), class_case.original.params)
    params["last"]["w"][:, 2] *= weight
    params["last"]["b"][2] = bias
    assert class_case.audit(class_case.original.replace(params=params)).verdict in verdicts


def test_a_large_offset_in_the_targets_hides_nothing():
    reports = linear_case(ju.Request.features([0]), "squared", offset=1e6)
    assert [report.verdict for report in reports] == ["no_leak_detected", "leak"]
