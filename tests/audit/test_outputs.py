"""Networks other than those with a logit for each class, and rows that come as frames."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import jaxunlearn as ju

RNG = np.random.default_rng(0)
X = RNG.normal(size=(900, 30)).astype(np.float32)
NOISY = X[:, :3] + 0.7 * RNG.normal(size=(900, 3))
BITS = (NOISY > 0).astype(int)
ONE_HOT = np.eye(3)[NOISY.argmax(1)]
ROWS = ju.Request.rows(range(150))

pytestmark = pytest.mark.usefixtures("quick_reports")


def sigmoids(outputs, y):
    return optax.sigmoid_binary_cross_entropy(outputs, y).mean(axis=1)


def squares(outputs, y):
    return ((outputs - y) ** 2).mean(axis=1)


def look_up(outputs, x):
    return outputs[x]


@pytest.mark.parametrize(
    ("loss", "y", "truth", "right"),
    [
        (None, BITS[:, 0], 2 * BITS[:, :1] - 1, lambda z, y: (z[:, 0] > 0) == y),
        (sigmoids, BITS[:, :1], 2 * BITS[:, :1] - 1, lambda z, y: (z > 0) == y),
        (sigmoids, BITS, 2 * BITS - 1, lambda z, y: ((z > 0) == y).all(axis=1)),
        (optax.softmax_cross_entropy, ONE_HOT, ONE_HOT, lambda z, y: z.argmax(1) == y.argmax(1)),
        (squares, NOISY, NOISY, None),
    ],
    ids=["one logit", "a column of labels", "multi-label", "one-hot", "regression"],
)
def test_the_retrain_passes_and_the_original_leaks(loss, y, truth, right):
    def memorise(rows, seed):
        """A table of outputs, which are near the truth for the rows that it has seen."""
        errors = X[:, -truth.shape[1] :] + 0.1 * np.random.default_rng(seed).normal(size=truth.shape)
        errors[rows.x] *= 0.1
        return ju.Model.from_fn(look_up, np.float32(truth + errors), loss=loss)

    data, holdout = ju.Dataset(np.arange(400), y[:400]), ju.Dataset(np.arange(400, 900), y[400:])
    original = memorise(data, 0)
    honest, *references = ju.audit.references(memorise, data, ROWS, count=9)
    reports = [
        ju.audit.evaluate(original, each, data, ROWS, holdout=holdout, references=references)
        for each in (honest, original)
    ]
    assert [report.verdict for report in reports] == ["no_leak_detected", "leak"]
    if right is None:
        assert "holdout_accuracy" not in reports[0].utility
    else:
        accuracy = right(np.asarray(honest.logits(holdout)), holdout.y).mean()
        assert reports[0].utility["holdout_accuracy"].unlearned == pytest.approx(accuracy)


def confident(margin, seed):
    """Logits for 200 forget rows at that margin, and 400 holdout rows at 24."""
    margins = np.repeat([margin, 24], [200, 400]) + 2 * np.random.default_rng(seed).normal(size=600)
    return np.stack([margins, 0 * margins], axis=1).astype(np.float32)


def test_a_confident_model_does_not_blind_the_attacks():
    rows = ju.Dataset(np.arange(700)[:, None] % 600, np.zeros(700, int))
    data, holdout = rows[np.r_[:200, 600:700]], rows[200:600]
    original, *references = (
        ju.Model.from_fn(lambda logits, x: logits[x[:, 0]], confident(28 if seed == 0 else 24, seed))
        for seed in range(4)
    )
    report = ju.audit.evaluate(
        original, original, data, ju.Request.rows(range(200)), holdout=holdout, references=references
    )
    auc = roc_auc_score(np.arange(600) < 200, original.params[:, 0])
    assert auc > 0.9
    for name in ("loss", "confidence", "entropy"):
        assert report.attacks[name].unlearned.auc.value == pytest.approx(auc, abs=1e-4)


def test_losses_from_elsewhere_are_read_in_full_and_never_pass_if_they_were_rounded():
    def losses(logits):
        return np.split(np.logaddexp(0, -logits[:, 0].astype(float)), [200])

    original, references = losses(confident(28, 0)), [losses(confident(24, seed)) for seed in range(1, 9)]
    assert (
        ju.audit.evaluate_scores(original, original, references=references).attacks["lira_offline"].unlearned.auc.value
        > 0.85
    )

    def rounded(logits):
        return np.split(-np.asarray(jax.nn.log_softmax(logits))[:, 0], [200])

    report = ju.audit.evaluate_scores(
        rounded(confident(28, 0) - [12, 0]), rounded(confident(28, 9)), references=[rounded(confident(24, 1))]
    )
    assert report.verdict == "inconclusive"
    assert any("exactly zero" in finding for finding in report.findings)


NAMES = [f"c{column}" for column in range(30)]
FRAME, LABELS = pd.DataFrame(X, columns=NAMES), NOISY.argmax(axis=1)


def two_layers(params, x):
    return jax.nn.relu(x @ params[0]) @ params[1]


def fit(data, seed=0):
    """Least squares on random features, which needs no compiled training."""
    first = np.random.default_rng(seed).normal(size=(30, 48)) / 5
    last = np.linalg.lstsq(np.maximum(data.x @ first, 0), 4 * np.eye(3)[data.y])[0]
    return ju.Model.from_fn(two_layers, [np.float32(first), np.float32(last)]).trained_on(data)


def framed(rows, order=NAMES):
    return ju.Dataset(FRAME[order].iloc[rows], LABELS[rows], ids=rows)


@pytest.mark.parametrize(
    "asked", [ROWS, ju.Request.classes([1]), ju.Request.features(["c0"])], ids=["rows", "class", "column"]
)
def test_columns_go_by_name(asked):
    own, unseen = np.arange(400), np.arange(400, 900)
    original, references = fit(framed(own)), ju.audit.references(fit, framed(own), asked, count=1)
    result = ju.unlearn(original, framed(own), asked, ju.Retrain(fit))

    def report(data, holdout):
        options = {"holdout": framed(unseen, holdout), "references": references}
        found = ju.audit.evaluate(original, result, framed(own, data), asked, **options).to_dict()
        del found["provenance"]["audited_at"], found["record"]["checked_at"]
        return found

    expected = report(NAMES, NAMES)
    assert report(NAMES, NAMES[::-1]) == report(NAMES[::-1], NAMES) == expected


def test_references_and_shadows_that_met_the_columns_in_another_order_are_refused():
    own, unseen, turned = np.arange(400), np.arange(400, 900), NAMES[::-1]
    original, data, holdout = fit(framed(own)), framed(own, turned), framed(unseen, turned)
    for given in (
        {"shadows": ju.audit.shadows(fit, data, ROWS, holdout=holdout, count=4)},
        {"references": ju.audit.references(fit, data, ROWS, count=3)},
        {"references": ju.audit.references(fit, data, ROWS, count=3, scores_on=holdout)},
    ):
        with pytest.raises(ju.InputError, match="columns in the original's order"):
            ju.audit.evaluate(original, original, data, ROWS, holdout=holdout, **given)


def test_a_position_in_reordered_columns_is_refused():
    original, holdout = fit(framed(np.arange(400))), framed(np.arange(400, 900))
    with pytest.raises(ju.RequestError, match="another order"):
        ju.audit.evaluate(
            original, original, framed(np.arange(400), NAMES[::-1]), ju.Request.features([0]), holdout=holdout
        )


def test_inversion_goes_by_name():
    model = fit(framed(np.arange(400)))
    first, second = (ju.audit.invert(model, framed(np.arange(400), order), 1) for order in (NAMES, NAMES[::-1]))
    assert second.similarity == first.similarity > 0.3
