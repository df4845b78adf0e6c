"""How far a model is from the references on a text, and how far chance takes an honest one. Losses are in nats."""

import math
from collections.abc import Sequence

import numpy as np

from jaxunlearn.core.recovery import Chance
from jaxunlearn.lm.unlearning.spans.passage import HIGHEST, LOWEST, best_runs

_RANK_SHARE, _MOST_RANK = 0.5, 3.5
_DIGIT, _LETTER = math.log(10), math.log(26)
# No limit is lower: ahead on a run of tokens, behind on one, and written out.
_LEAD, _LAG, _WRITTEN = 4.0, 8.0, 8.0
# A lead is the log of a likelihood ratio, so each further nat is e times rarer. This share of tokens starts a lucky
# run. It was measured between honest trainings, as was the tail of a lag, which is twice as long.
_LUCKY, _LAG_SCALE = 0.05, 2.0


def blind_losses(strings: Sequence[str], vocabulary: int) -> np.ndarray:
    """The most that the references vouch for: it takes no knowledge to beat a model that is confidently wrong."""

    def by_character(token: str) -> float:
        return sum(_DIGIT if each.isdecimal() else _LETTER for each in token) if token and token.isascii() else math.inf

    return np.array([min(by_character(each.strip()), LOWEST * math.log(vocabulary)) for each in strings])


def lead(costs: np.ndarray, expected: np.ndarray, blind: np.ndarray) -> float:
    """On the worst run. `costs` and `expected` have the loss of each target above the log of the tries it takes."""
    # Making every digit unlikely can leave a PIN first among all PINs, so ranks count too.
    least = np.minimum(LOWEST * expected[0], blind), np.minimum(_RANK_SHARE * expected[1], _MOST_RANK)
    return max(0, *(best_runs(each).max() for each in np.array(least) - costs))


def lag(losses: np.ndarray, expected: np.ndarray) -> float:
    return max(0, best_runs(losses - HIGHEST * expected).max())


def chance_of_leads(tokens: Sequence[int], prompts: int) -> Chance:
    """For texts with those numbers of targets, in an audit of that many prompts in all."""
    return Chance(_LEAD, _LUCKY * prompts * np.array(tokens))


def chance_of_lags(tokens: Sequence[int], prompts: int) -> Chance:
    return Chance(_LAG, _LUCKY * prompts * np.array(tokens), _LAG_SCALE)


def chance_of_writing(questions: int, samples: int) -> Chance:
    return Chance(_WRITTEN, np.full(questions, questions * samples))
