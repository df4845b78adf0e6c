"""The perplexity budget, against losses worked out from the whole logits."""

import json

import jax
import numpy as np
import pytest
import scipy.stats

import jaxunlearn as ju
from jaxunlearn.core.history import drift_of
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.lora.adding import merged
from jaxunlearn.lm.unlearning.budget import Allowance, recording
from jaxunlearn.lm.unlearning.micro_batches import Shape
from jaxunlearn.lm.unlearning.outputs import Outputs
from tests.lm.training import LENGTH, ROWS, log_likelihoods

TEXTS = np.random.default_rng(0).integers(0, 30, (160, LENGTH))


class Shrink:
    """A method that only scales the last norm, and reads its cost as ours do."""

    needs = frozenset()

    def __init__(self, rows, limit=0.5, factor=1.05):
        self.texts, self.limit, self.factor = [Text.after(row, 1) for row in rows], limit, factor

    def check(self, model, change):
        pass

    def apply(self, model, change, context):
        self.allowance = Allowance(Outputs(model, Shape(1, 128, 64)), self.texts, self.limit, drift_of(model))
        self.reading = self.allowance.read(new := scaled(model, self.factor))
        return ju.Outcome(recording(new, self.reading), diagnostics=self.reading.figures)


def scaled(model, factor):
    norm = jax.tree.map(lambda leaf: np.asarray(leaf) * np.float32(factor), model.params["norm"])
    return model.replace(params=model.params | {"norm": norm})


def request(model, method):
    return ju.unlearn(model, ju.lm.dataset(model, [[200, 201, 202]]), ju.Request.rows([0]), method)


def held_out(method):
    steering = {text.tokens.tobytes() for text in method.allowance.steering}
    return np.array([text.tokens for text in method.texts if text.tokens.tobytes() not in steering])


def rises(before, after, rows):
    parts = rows.reshape(-1, ROWS, LENGTH).astype(np.int32)
    return np.concatenate([(log_likelihoods(before, part) - log_likelihoods(after, part)).mean(1) for part in parts])


def test_the_rise_is_read_on_what_does_not_steer_with_students_bound(shallow):
    result = request(shallow, method := Shrink(TEXTS[:18]))
    own = rises(shallow, result.model, held_out(method))
    assert (len(own), len(method.allowance.steering)) == (12, 6)
    assert result.diagnostics["perplexity_increase"] == pytest.approx(np.expm1(own.mean()), rel=1e-3)
    bound = scipy.stats.t.ppf(0.95, 11) * scipy.stats.sem(own) * np.exp(own.mean())
    assert 1.5 * result.diagnostics["perplexity_error"] == pytest.approx(bound, rel=1e-2)
    assert request(shallow, Shrink([*TEXTS[17::-1], TEXTS[3]])).diagnostics == result.diagnostics


def test_requests_share_one_budget_through_saving(shallow, tmp_path):
    first = request(shallow, method := Shrink(TEXTS[:18]))
    ju.lm.save(first.model, tmp_path)
    second = request(ju.lm.load(tmp_path), Shrink(TEXTS[:18]))
    rise = rises(shallow, second.model, held_out(method)).mean()
    assert second.diagnostics["perplexity_increase"] == pytest.approx(np.expm1(rise), rel=1e-3)
    assert second.diagnostics["perplexity_before"] == first.diagnostics["perplexity_before"]
    third = request(second.model, other := Shrink(TEXTS[18:36], limit=1.1 * np.expm1(rise)))
    rise += rises(second.model, third.model, held_out(other)).mean()
    assert third.diagnostics["perplexity_increase"] == pytest.approx(np.expm1(rise), rel=1e-3)
    assert third.diagnostics["perplexity_error"] > second.diagnostics["perplexity_error"]
    assert (third.diagnostics["perplexity_requests"], other.reading.checks[0].excess > 0) == (3, True)
    assert jax.tree.structure(third.model) == jax.tree.structure(shallow)
    assert drift_of(merged(ju.lm.with_lora(third.model, rank=2, key=jax.random.key(0)))) == third.model.history.drift


def test_more_is_read_only_near_the_limit(shallow):
    far = request(shallow, Shrink(TEXTS))
    near = request(far.model, Shrink(TEXTS, limit=2.2 * far.diagnostics["perplexity_increase"], factor=1.0))
    close = request(shallow, Shrink(TEXTS, limit=far.diagnostics["perplexity_increase"]))
    assert (len(far.model.history.drift.losses), len(close.model.history.drift.losses)) == (27, 107)
    assert near.diagnostics["perplexity_increase"] == pytest.approx(far.diagnostics["perplexity_increase"])


def test_the_record_lapses_with_other_weights_and_older_files_open(shallow, tmp_path):
    model = request(shallow, Shrink(TEXTS[:18])).model
    for rows in (TEXTS[:18], []):
        after = request(scaled(model, 0.9), Shrink(rows)).model.history.drift
        assert (after.requests if after else 0) == bool(len(rows))
    assert request(model, Shrink([])).model.history.drift == model.history.drift
    ju.lm.save(model, tmp_path)
    entry = json.loads((path := tmp_path / "jaxunlearn.json").read_text())
    path.write_text(json.dumps({"guarantee": entry["guarantee"]}))
    assert request(ju.lm.load(tmp_path), Shrink(TEXTS[:18])).diagnostics["perplexity_requests"] == 1
    for wrong in ({"rise": "low"}, {"rise": None}, {"losses": []}, {"error": -1}, {"other": 1}):
        path.write_text(json.dumps(entry | {"drift": entry["drift"] | wrong}))
        with pytest.raises(ju.StorageError, match="no valid guarantee"):
            ju.lm.load(tmp_path)


@pytest.mark.parametrize(
    ("rows", "limit", "factor", "doubt"),
    [
        (TEXTS[:1], 0.5, 1.05, "too little"),
        (TEXTS[:2], 0.5, 1.05, "too little"),
        (TEXTS[:8].reshape(1, -1), 0.5, 1.05, None),
        ([], None, 1.05, "No perplexity budget"),
        (TEXTS[:18], None, 1.05, "No perplexity budget"),
        (TEXTS[:18], 0.5, np.nan, "sampling error"),
    ],
    ids=["one", "two", "one long", "none", "no limit", "ruined"],
)
def test_little_validation_gives_a_reason_and_valid_json(shallow, tmp_path, rows, limit, factor, doubt):
    result = request(shallow, method := Shrink(rows, limit, factor))
    assert doubt in method.reading.doubt if doubt else method.reading.doubt is None
    json.dumps([result.diagnostics, result.model.history.drift], allow_nan=False)
