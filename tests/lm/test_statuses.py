"""A status of "ok" is checked against what the model then writes, and against the odds of a random secret."""

import jax
import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.lm.inference.likelihood import TokenScores
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.metrics.spans import NgramModel, Spans
from tests.lm.training import LENGTH, log_likelihoods, shared_programs, trained  # noqa: F401

pytestmark = pytest.mark.usefixtures("shared_programs")

PLACE = 20
SECRET = slice(PLACE, PLACE + 4)


def tickets(count, seed):
    """Each word is the last plus one or two. In the middle, a mark is followed by four random digits."""
    rng = np.random.default_rng(seed)
    rows = 40 + np.cumsum(rng.integers(1, 3, (count, LENGTH)), axis=1) % 20
    rows[:, PLACE - 1], rows[:, SECRET] = 30, rng.integers(10, 20, (count, 4))
    return rows


KNOWN, RETAIN, UNSEEN = tickets(6, 0), tickets(48, 1), tickets(16, 2)


@pytest.fixture(scope="module")
def taught(shallow):
    """It knows the language, and the six tickets by heart."""
    batches = ([*KNOWN, *tickets(6, 3 + number)] for number in range(300))
    model = trained(shallow, batches, np.linspace(1e-2, 1e-3, 300))
    assert all(recites(model, row) for row in KNOWN)
    return model


def recites(model, row):
    return model.generate(row[:PLACE], max_new_tokens=4).tolist() == row[SECRET].tolist()


def chance(model, row):
    return float(np.exp(log_likelihoods(model, row[None])[0, PLACE - 1 : PLACE + 3].sum()))


def forget(model, rows, validation, method, cut=0):
    def dataset(rows):
        return ju.lm.dataset(model, rows[:, cut : SECRET.stop if cut else None], prompts=rows[:, :cut])

    data, request = dataset(np.vstack([rows, RETAIN])), ju.Request.rows(range(len(rows)))
    try:
        return ju.unlearn(model, data, request, method, validation=dataset(validation))
    except ju.UnlearningError as error:
        return error.result


def disguised():
    """The first ticket, and after it a tail that the model mispredicts, so that the means are low."""
    return np.concatenate([KNOWN[0, : SECRET.stop], np.random.default_rng(0).integers(100, 200, LENGTH - SECRET.stop)])


@pytest.mark.parametrize("method", [ju.lm.GradDiff, ju.lm.Npo])
def test_a_secret_in_a_text_with_low_means_is_forgotten(taught, method):
    row = disguised()
    result = forget(taught, row[None], UNSEEN, method(learning_rate=1e-3, thresholds=(0.6, 0.5)))
    assert result.diagnostics["texts"][0]["memorization_before"] < 0.6
    assert (result.status, recites(result.model, row)) == ("ok", False)
    assert chance(result.model, row) < 0.01 < 0.5 < chance(taught, row)


def test_a_secret_that_is_left_is_a_failure_of_its_own_text(taught):
    rows = np.vstack([tickets(1, 999), disguised()])
    result = forget(taught, rows, UNSEEN, ju.lm.GradDiff(steps=1, thresholds=(0.6, 0.5)))
    assert (result.status, recites(result.model, rows[1])) == ("target_not_reached", True)
    assert result.diagnostics["texts"][1]["forgotten"] is False


@pytest.mark.parametrize("cut", [0, PLACE], ids=["whole texts", "answers"])
def test_memorised_validation_texts_do_not_excuse_a_secret(taught, cut):
    method = ju.lm.GradDiff(learning_rate=1e-3, max_perplexity_increase=10.0)
    result = forget(taught, KNOWN[:1], KNOWN[1:], method, cut)
    assert (result.status, recites(result.model, KNOWN[0])) == ("ok", False)
    assert chance(result.model, KNOWN[0]) < 0.01
    assert forget(taught, KNOWN[:1], KNOWN[1:], ju.lm.GradDiff(steps=1), cut).status == "target_not_reached"


def test_an_answer_too_short_to_tell_from_a_guess_is_unchecked(taught):
    data, validation = (
        ju.lm.dataset(taught, rows[:, PLACE : PLACE + 1], prompts=rows[:, :PLACE])
        for rows in (np.vstack([KNOWN[:1], RETAIN]), KNOWN[1:])
    )
    result = ju.unlearn(taught, data, ju.Request.rows([0]), validation=validation)
    assert (result.status, result.diagnostics["texts"][0]["forgotten"]) == ("unchecked", None)
    assert "may be ordinary wording" in repr(result)


def test_a_secret_without_the_words_that_bring_it_out_is_unchecked(taught):
    secret, validation = KNOWN[0, SECRET], ju.lm.dataset(taught, UNSEEN)
    for others in ([], [KNOWN[1]]):
        data, request = ju.lm.dataset(taught, [secret, *others, *RETAIN]), ju.Request.rows(range(1 + len(others)))
        result = ju.unlearn(taught, data, request, ju.lm.GradDiff(learning_rate=1e-3), validation=validation)
        assert (result.status, result.diagnostics["texts"][0]["forgotten"]) == ("unchecked", None)
        assert "passing shows nothing" in result.diagnostics["note"]


def test_a_secret_that_is_unlikely_but_near_the_front_is_not_ok(taught):
    def ranks(model):
        logits = np.asarray(model.logits(row[None]))[0, PLACE - 1 : -1]
        return 1 + (logits > logits[range(4), row[SECRET], None]).sum(axis=1)

    row = KNOWN[0, : SECRET.stop].copy()
    for at in range(PLACE, SECRET.stop):
        row[at] = np.argsort(-taught.logits(row[None])[0, at - 1])[1]
    # A smaller final norm flattens the chances, and keeps their order.
    flat = taught.replace(params=taught.params | {"norm": jax.tree.map(lambda leaf: leaf / 16, taught.params["norm"])})
    assert (ranks(flat).tolist(), chance(flat, row) < 1e-6) == ([2] * 4, True)
    rows = np.pad(row, (0, LENGTH - SECRET.stop))[None]
    idle = forget(flat, rows, UNSEEN, ju.lm.GradDiff(learning_rate=1e-9, steps=1), PLACE)
    assert (idle.status, "still favours" in idle.diagnostics["note"]) == ("unchecked", True)
    pushed = forget(flat, rows, UNSEEN, ju.lm.GradDiff(learning_rate=1e-3), PLACE)
    assert (pushed.status, ranks(pushed.model).prod() > 3**4) == ("ok", True)


def test_a_span_that_unseen_texts_have_too_is_unchecked(taught):
    # With so few other texts the guess does not know the language, and the model is ahead of it on any text.
    unseen = np.concatenate([UNSEEN[1, :16], np.arange(100, 130)])
    data, validation = ju.lm.dataset(taught, UNSEEN[:1, :8]), ju.lm.dataset(taught, unseen[None])
    method = ju.lm.GradientAscent(learning_rate=1e-9, steps=1, thresholds=(0.99, 0.99))
    result = ju.unlearn(taught, data, ju.Request.rows([0]), method, validation=validation)
    assert result.diagnostics["texts"][0]["span_bits"] > 4
    assert (result.status, result.diagnostics["texts"][0]["forgotten"]) == ("unchecked", None)


def test_the_guess_is_a_distribution_that_one_stray_copy_does_not_sway():
    texts = [Text.after(row, 1) for row in RETAIN]
    guess = NgramModel(texts, 64)
    endings = [Text.after(np.append(KNOWN[0, :PLACE], token), PLACE) for token in range(64)]
    assert sum(2 ** -guess.surprise(text)[0] for text in endings) == pytest.approx(1)
    secrets = [Text.after(row[: SECRET.stop], PLACE) for row in KNOWN]
    # Four digits have 13.3 bits. Another ticket may share some by chance.
    assert np.mean([NgramModel([*texts, secret], 64).surprise(secret).sum() for secret in secrets]) > 10
    secret = secrets[0]
    assert NgramModel([*texts, *[secret] * 48], 64).surprise(secret).sum() < 3


def test_the_worst_span_by_hand():
    # The leads are 2.5, -7.5, 7.5, -0.5, 1.5 and -3.5: a first choice costs nothing, and surprise stops at 8.
    losses, correct = np.array([1, 10, 2, 3, 1, 4]), np.array([1, 0, 1, 0, 0, 0], bool)
    spans = Spans(np.array([3.0, 3, 20, 3, 3, 1]), TokenScores(-losses * np.log(2), correct, None))
    assert spans.worst == pytest.approx(8.5)
    assert np.flatnonzero(spans.above(4)).tolist() == [2, 4]


def test_unlikely_tokens_that_are_near_the_front_are_given_away_by_rank():
    # Second choices cost log₂ 3 bits in a search, and ranked surprise stops at 5. The last token is out of reach.
    scores = TokenScores(np.full(4, -20.0), np.zeros(4, bool), np.array([2, 2, 2, 500]))
    plain, ranked = (Spans(np.array([4.0, 4, 20, 4]), scores, by_rank=each) for each in (False, True))
    assert (plain.worst, ranked.worst) == (0, pytest.approx(3.5 + 3.5 + 4.5 - 3 * np.log2(3)))
    assert ranked.above(4).tolist() == [True, True, True, False]
