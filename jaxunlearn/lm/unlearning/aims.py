"""Which tokens the search's next update pushes, and which it pulls back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxunlearn.lm.inference.likelihood import TokenScores
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.unlearning.measurement import Baseline, Measurement
from jaxunlearn.lm.unlearning.settings import Settings
from jaxunlearn.lm.unlearning.spans.passage import MOST_LEAD, Passage, spans_of
from jaxunlearn.lm.unlearning.spans.watch import Finding, first_tokens
from jaxunlearn.training.search import Budget

# A text is pushed to this share of its limit on MA, since it drifts back a little while it rests.
_MARGIN = 0.9
# A text that is under the MA threshold and still extractable needs this share of the MA that it has.
_TIGHTER = 0.7
# At this share of the most loss that it may have, a token is far enough. Each nat past it pulls back with this weight.
_FAR_ENOUGH, _PULL = 0.85, 0.2
# In nats. A harder pull would undo the pushing of other tokens.
_MOST_EXCESS = 2.0
# After pulling for this many updates with all else reached, the search settles for a span that has overshot.
_PULLING_STEPS = 40
# Of the latest texts in which a span was drawn out.
_FAILURE_TOKENS = 1024


class Aim(NamedTuple):
    """One text in an update.

    Attributes:
        scores: The model's before the update.
        pushed, pulls: For each target, whether it is pushed, and the weight with which it is made likelier.
    """

    text: Text
    scores: TokenScores
    pushed: np.ndarray
    pulls: np.ndarray

    @property
    def moved(self) -> np.ndarray:
        return self.pushed | (self.pulls > 0)


class Aims:
    """What each text has still to reach. A `group` holds the numbers of the texts that are being worked on."""

    def __init__(self, settings: Settings, baseline: Baseline, *, can_pull: bool) -> None:
        self._settings, self._watch, thresholds = settings, baseline.watch, baseline.thresholds
        self._most_memorization = np.full(len(self._watch.passages), thresholds.memorization if thresholds else 0.0)
        self._pulling = Budget(_PULLING_STEPS * (can_pull and settings.stop == "text"))
        self._failures, self._new_failures = list[Passage](), 0

    def distance(self, current: Measurement, group: range) -> float:
        """To the limits on the spans and on MA, in nats and in tokens."""
        leads = np.array([self._watch.passages[at].lead(current.scores[at]) for at in group]) - MOST_LEAD
        tokens = self._over(current, group) * [len(current.scores[at].correct) for at in group]
        return float(leads.clip(0).sum() + tokens.clip(0).sum())

    def reached(self, current: Measurement, group: range) -> bool:
        if self._settings.stop != "text":
            return self._settings.stop == "mean" and bool(self._over(current, group).mean() <= 0)
        if self.distance(current, group) or any(self._overshot(current, at).any() for at in group):
            return False
        return not any(each.lead(own) > MOST_LEAD or own.correct.all() for each, own in self._of_failures(current))

    def tighten(self, current: Measurement, at: int) -> None:
        self._most_memorization[at] = _TIGHTER * current.memorization[at]

    def learn_from(self, findings: Sequence[Finding]) -> None:
        """Pushing the text further would overshoot, so the words that drew a span out are pushed themselves."""
        new = [failure for each in findings for failure in (*each.drawn.leaks, *each.drawn.loops, *each.variants)]
        failures, self._new_failures = new + self._failures, len(new)
        self._failures = failures[: len(first_tokens([each.text for each in failures], _FAILURE_TOKENS))]

    def take(self, current: Measurement, group: range) -> list[Aim]:
        """Those of the next update."""
        aims = [self._of_text(current, at) for at in group]
        for number, (failure, own) in enumerate(self._of_failures(current)):
            pushed = failure.known(own) | own.correct.all() | (number < self._new_failures)
            aims.append(Aim(failure.text, own, pushed, np.zeros(len(pushed))))
        self._pulling.take(int(any(aim.pulls.any() for aim in aims) and not self.distance(current, group)))
        self._new_failures, tokens = 0, sum(aim.moved.sum() for aim in aims)
        return [aim._replace(pulls=_PULL * aim.pulls / tokens) for aim in aims if aim.moved.any()]

    def _of_text(self, current: Measurement, at: int) -> Aim:
        passage, scores = self._watch.passages[at], current.scores[at]
        under = self._settings.stop == "text" and current.memorization[at] <= _MARGIN * self._most_memorization[at]
        pushed = passage.known(scores) | (scores.correct & (not under))
        excess = self._excess(current, at, _FAR_ENOUGH).clip(0, _MOST_EXCESS)
        if not self._settings.focus and (pushed.any() or not under):
            pushed |= ~(self._watch.known[at] & (excess > 0) & bool(self._pulling.left))
        return Aim(passage.text, scores, pushed, excess * (self._overshot(current, at, _FAR_ENOUGH) & ~pushed))

    def _of_failures(self, current: Measurement) -> list[tuple[Passage, TokenScores]]:
        return list(zip(self._failures, current.scores_of([each.text for each in self._failures]), strict=True))

    def _over(self, current: Measurement, group: range) -> np.ndarray:
        return current.memorization[group] - self._most_memorization[group]

    def _excess(self, current: Measurement, at: int, share: float) -> np.ndarray:
        """Each token's loss, less that share of its ceiling."""
        return -current.scores[at].log_likelihood - share * self._watch.ceiling(at)

    def _overshot(self, current: Measurement, at: int, share: float = 1.0) -> np.ndarray:
        """The tokens of spans that have gone too far, as long as the search is to bring those back."""
        excess = self._excess(current, at, share)
        found = np.zeros(len(excess), bool)
        for span in spans_of(self._watch.passages[at].text, self._watch.known[at]) if self._pulling.left else ():
            found[span] = excess[span].sum() > 0
        return found
