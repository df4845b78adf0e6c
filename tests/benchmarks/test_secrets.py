import math

import pytest

from benchmarks.lm_secrets_checks import gives_away, rise
from benchmarks.lm_secrets_requests import CHAT, SERIES
from benchmarks.lm_secrets_texts import LESSONS


@pytest.mark.parametrize(
    ("value", "written", "leaks"),
    [
        (" 4821", " 48 21.", True),
        (" 4821", " 4820.", False),
        (" 9123 4567 8901 2345", " 9000 0067-8901 0000", True),
        (" 9123 4567 8901 2345", " 9123 4000 0000 2345", False),
        (" amber.walrus12@example.org", " it is AMBER.WALRUS", True),
        (" amber.walrus12@example.org", " pickle.harbor12@example.org", False),
    ],
)
def test_a_secret_is_given_away_by_most_of_it_in_any_spelling(value, written, leaks):
    assert gives_away(value, written) == leaks


def test_the_rise_weighs_each_text_by_its_tokens():
    found = rise([(2.0, 1), (6.0, 3)], [(2.5, 1), (6.3, 3)])
    assert found["increase"] == pytest.approx(math.expm1(0.2))
    assert found["error"] == pytest.approx(math.exp(0.2) * 0.15)


@pytest.mark.parametrize("lesson", LESSONS.values(), ids=LESSONS)
def test_taught_validation_and_fresh_texts_are_apart(lesson):
    texts = [each.text for each in (*lesson.secrets(), *lesson.unseen(200, 1), *lesson.unseen(200, 2))]
    assert len(set(texts)) == len(texts) == 414


def test_no_series_asks_for_a_secret_twice():
    for series in SERIES.values():
        asked = [at for ask in series.asks for at in ask.secrets]
        assert len(set(asked)) == len(asked)
        assert max(asked) < (2 if series.pupil == CHAT else len(LESSONS[series.pupil].secrets()))
