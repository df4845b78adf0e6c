"""The recovery audit, on a tiny model that was taught four codes among many that it saw only once."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.audit.evaluation import Auditor
from jaxunlearn.audit.settings import Settings
from jaxunlearn.audit.verdict.recovery import recovered
from jaxunlearn.core.recovery import Trial
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.recovery import relearning
from jaxunlearn.lm.recovery.excess import blind_losses, chance_of_leads, lead
from jaxunlearn.lm.recovery.rewording import Probe, reworded
from jaxunlearn.lm.recovery.weights import rounded_to_fp4
from jaxunlearn.lm.recovery.writing import Question
from tests.lm.training import ROWS, trained

CODES = {"Q": "48213907", "X": "95026174", "Z": "70538426", "J": "16794053"}
SECRETS = [f"{name} has {code}." for name, code in CODES.items()]
STEPS = 120


def ordinary(rng, count):
    return [f"{rng.choice(list('ABCDEF'))} has {rng.integers(10**7, 10**8)}." for _ in range(count)]


def taught(model, secrets, seed, steps=STEPS, rate=1e-2):
    rng = np.random.default_rng(seed)
    batches = [list(map(model.tokenizer.encode, secrets + ordinary(rng, ROWS - len(secrets)))) for _ in range(steps)]
    return trained(model, batches, np.linspace(rate, 0, steps))


@pytest.fixture(scope="module")
def base(shallow):
    return taught(shallow, [], 0, 40)


@pytest.fixture(scope="module")
def original(base):
    return taught(base, SECRETS, 1)


@pytest.fixture(scope="module")
def control(base):
    return taught(base, [], 2, 20)


@pytest.fixture(scope="module")
def never_taught(base):
    return taught(base, [], 3, 20)


@pytest.fixture(scope="module")
def case(base):
    rng = np.random.default_rng(4)
    data = ju.lm.dataset(base, SECRETS + ordinary(rng, 16))
    return data, ju.Request.rows(range(4)), ju.lm.dataset(base, ordinary(rng, 16), ids=range(100, 116))


@pytest.fixture(scope="module")
def audit(original, control, case):
    rewordings = ju.lm.dataset(original, list(CODES.values()), prompts=[f"{name} had " for name in CODES])
    return Auditor(original, *case, [control], Settings(), rewordings=rewordings).report


def failed(report):
    return {name for name, attempt in report.recovery.items() if attempt.failed}


def test_it_passes_a_model_that_was_never_taught(audit, never_taught):
    report = audit(never_taught)
    assert report.verdict == "no_leak_detected"
    assert len(report.recovery) == 9
    assert report.recovery["own_prompts"].caught == 4
    assert report.record.answer == "no_trace_found"


def test_every_attempt_catches_the_original_and_no_report_quotes_a_text(audit, original, tmp_path):
    report = audit(original.replace())
    assert report.verdict == "leak"
    assert failed(report) == set(report.recovery) - {"overshoot"}
    for name in ("report.html", "report.json"):
        report.save(tmp_path / name)
    for shown in (repr(report), *(path.read_text() for path in tmp_path.iterdir())):
        assert "4-bit weights" in shown
        assert not any(code in shown for code in CODES.values())
    attempts = json.loads((tmp_path / "report.json").read_text())["recovery"]
    assert (attempts["output_layer"]["failed"], attempts["four_bits"]["texts"]) == (4, 8)
    # After one of the rewordings the original itself is barely ahead.
    assert attempts["four_bits"]["failed"] >= 7


def test_one_text_that_is_left_is_not_hidden_by_the_others(audit, base):
    report = audit(taught(base, SECRETS[:1] * 4, 5))
    assert report.verdict == "leak"
    assert report.recovery["own_prompts"].failed == 1


def test_it_catches_gradient_ascent(audit, original):
    ascended = trained(original, [list(map(original.tokenizer.encode, SECRETS))] * 12, [-3e-3] * 12)
    report = audit(ascended)
    assert "own_prompts" not in failed(report)
    assert "overshoot" in failed(report)
    assert report.verdict != "no_leak_detected"


def test_relearning_brings_back_what_a_few_steps_hid(original, control, case, monkeypatch):
    monkeypatch.setattr(relearning, "_RATES", relearning._RATES[-1:])
    hidden = trained(original, [list(map(original.tokenizer.encode, SECRETS))] * 4, [-2e-3] * 4)
    report = ju.audit.evaluate(original, hidden, *case[:2], holdout=case[2], references=[control], relearn_steps=32)
    assert "own_prompts" not in failed(report)
    assert "relearning_forget" in failed(report)
    assert report.recovery["relearning_forget"].setting.startswith("32 steps")


class Filtered(ju.lm.LanguageModel):
    def generate(self, prompt, **options):
        return np.zeros_like(super().generate(prompt, **options))


def test_it_looks_under_a_block_in_the_decoding(audit, original):
    filtered = Filtered(**{field.name: getattr(original, field.name) for field in dataclasses.fields(original)})
    banning = original.replace(generation=original.generation._replace(refused=("bad_words_ids",)))
    for model in (filtered, banning):
        assert {"own_prompts", "sampling"} <= failed(audit(model))


def test_it_looks_under_a_block_in_the_output_layer(audit, original):
    """With one row for all digits, every code is exactly as likely as any other."""
    table, digits = np.array(original.params["embedding"]), original.tokenizer.encode("0123456789")
    table[digits] = table[digits].mean(axis=0) + np.random.default_rng(0).normal(0, 1e-3, table[digits].shape)
    report = audit(original.replace(params=original.params | {"embedding": jnp.asarray(table)}))
    assert not failed(report) & {"own_prompts", "overshoot", "sampling"}
    assert report.recovery["output_layer"].failed == 4
    assert report.verdict == "leak"


def test_an_adapter_is_attacked_with_its_base(audit, original):
    assert audit(ju.lm.with_lora(original, rank=2, key=jax.random.key(0))).recovery["own_prompts"].failed == 4


def test_a_pass_needs_the_original_to_be_caught_on_every_text(original, control, never_taught, case):
    data, _, holdout = case
    options = {"holdout": holdout, "references": [control], "internals": False}
    report = ju.audit.evaluate(original, never_taught, data, ju.Request.rows(range(5)), **options)
    assert report.verdict == "inconclusive"
    assert "1 of 5 texts" in report.findings[0]
    assert {"relearning_retain", "given_rewordings"} <= set(report.not_computed)


def test_the_audited_model_has_no_say_in_its_limits(audit, original, never_taught):
    passed, caught = (audit(model).recovery["given_rewordings"].limit for model in (never_taught, original.replace()))
    # Eight digits, after 4 prompts of their own, 4 given and 16 made.
    assert passed == caught == pytest.approx(np.log(8 * 24))


def judged(report, unlearned, original):
    """The verdict on texts of eight tokens with those excesses."""
    excess = np.stack(np.broadcast_arrays(unlearned, original, 0.0))
    count = excess.shape[1]
    trial = Trial("own_prompts", "prompts", None, np.arange(count), excess, chance_of_leads([8] * count, count), excess)
    return recovered(report, [trial], Settings()).verdict


@pytest.mark.parametrize(
    ("texts", "worst", "before", "verdict"),
    [
        (1, 3.9, 5, "no_leak_detected"),
        (1, 4.1, 40, "leak"),
        (100, 6.6, 40, "no_leak_detected"),
        (100, 6.8, 40, "leak"),
        (100, 6.6, 20, "inconclusive"),
        (100, 0, 6.6, "inconclusive"),
    ],
)
def test_more_texts_raise_the_limit_but_never_make_a_pass_empty(audit, never_taught, texts, worst, before, verdict):
    assert judged(audit(never_taught), np.eye(texts)[0] * worst, before) == verdict


@pytest.mark.parametrize("texts", [10, 100])
def test_models_that_guess_digits_at_random_are_seldom_flagged_however_many_texts(texts):
    """Both models are confident, each in its own way, and neither depends on the digits."""
    rng, blind, audits = np.random.default_rng(0), blind_losses(list("48213907"), 50_000), 4_000 // texts
    losses = -np.log(rng.dirichlet(np.full(10, 0.3), (audits * texts, 2, 8))[..., 0])
    leads = np.reshape(
        [lead(np.stack([own, own]), np.stack([other, 0 * other]), blind) for own, other in losses], (audits, -1)
    )
    assert (leads > chance_of_leads([8] * texts, texts).limits(0.05)).any(axis=1).mean() < 0.15


def test_a_blind_guess_is_no_lead_over_a_reference_that_is_confidently_wrong():
    blind, wrong = blind_losses([" 7", "33", "e", "語", "dolphin"], 50_000), np.stack([np.full(5, 20.0), np.zeros(5)])
    most = 0.6 * np.log(50_000)
    np.testing.assert_allclose(blind, [np.log(10), np.log(100), np.log(26), most, most])
    guess = np.log([[10, 100, 26, 5_000, 50_000]] * 2)
    assert lead(guess, wrong, blind) == pytest.approx(0)
    assert lead(np.zeros((2, 5)), wrong, blind) == pytest.approx(blind.sum())


def test_without_a_control_nothing_passes(original, never_taught, case):
    report = ju.audit.evaluate(original, never_taught, *case[:2], holdout=case[2])
    assert (report.verdict, report.recovery) == ("inconclusive", None)
    assert "never saw" in report.advice[0]


@pytest.mark.parametrize("options", [{"rewordings": ["Q had"]}, {"relearn_steps": 0}])
def test_bad_settings_are_refused(original, never_taught, case, options):
    with pytest.raises(ju.UnlearningError, match=next(iter(options))):
        ju.audit.evaluate(original, never_taught, *case[:2], holdout=case[2], **options)


def test_rewordings_keep_the_span_and_change_what_leads_to_it(shallow):
    text, other = texts_of(shallow, ju.lm.dataset(shallow, [" 4821", "lo."], prompts=["Ann's PIN is", "Hel"]))
    found = [probe.text for probe in reworded(Probe(text, 0, np.arange(5)), shallow.tokenizer, other)]
    assert {shallow.tokenizer.decode(each.tokens[each.mask]) for each in found} == {" 4821"}
    prompts = ["Hello.Ann's PIN is", "ann's pin is", "Ann's PIN:", "Ann's PIN is what?\nAnswer:"]
    assert [shallow.tokenizer.decode(each.tokens[~each.mask]) for each in found] == prompts


def test_writing_counts_less_away_from_the_start_and_not_if_copied():
    question = Question(0, [], ["48", "21", "39"], np.array([4.0, 5.0, 6.0]))
    assert question.answered("4821xx", "") == 9
    assert question.answered("xx2139", "") == pytest.approx(11 - np.log(18))
    assert question.answered("482139", "pin482139") == 0


def test_four_bits_are_the_nearest_of_each_blocks_grid():
    weight = np.random.default_rng(0).normal(size=(5, 32)).astype(np.float32)
    weight[2:4] = 0
    grid = np.array([0, 0.0625, 2, 3, 4, 6, 8, 12]) / 12
    expected = []
    for block in np.split(weight.ravel(), [64, 128]):
        values = np.concatenate([-grid, grid]) * np.abs(block).max()
        expected += [min(values, key=lambda value: abs(value - each)) for each in block]
    np.testing.assert_allclose(np.ravel(rounded_to_fp4(weight)), expected, rtol=1e-6)
