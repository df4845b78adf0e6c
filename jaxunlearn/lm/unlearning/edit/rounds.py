"""Edit, try to draw the spans out, and edit again wherever that worked."""

import logging
import math
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.transformer.tokens import cache_length
from jaxunlearn.lm.unlearning.edit.basis import Bases
from jaxunlearn.lm.unlearning.edit.goal import Goal, freed
from jaxunlearn.lm.unlearning.edit.layers import Edited
from jaxunlearn.lm.unlearning.edit.shortlist import Shortlist
from jaxunlearn.lm.unlearning.edit.solver import solved
from jaxunlearn.lm.unlearning.outputs import Outputs
from jaxunlearn.lm.unlearning.progress import Progress
from jaxunlearn.lm.unlearning.spans.passage import HIGHEST, MOST_LEAD, Passage, search_cost
from jaxunlearn.lm.unlearning.spans.watch import Finding, Watch, first_tokens
from jaxunlearn.training.search import Budget

log = logging.getLogger(__name__)

_ROUNDS, _ROUND_STEPS = 6, 20
_LEAST_RANK, _MOST_RANK = 96, 1024
# A token that has its loss and still ranks too high is given this much more.
_FURTHER = 0.7
# The weight of a token in the texts themselves, or in what drew a span out, beside one in a variant.
_EMPHASIS = 3.0
# So many tokens of the neighbours are held in place at each step. The others only shape the basis.
_HELD_TOKENS = 128
# A round's tokens of new variants, and of the latest that drew a span out, however large the request is.
_VARIANT_TOKENS, _FAILURE_TOKENS = 512, 1024
_FEW_FAILURES = 4


class Rounds:
    def __init__(self, watch: Watch, steps: Budget, remat: bool, bar: Progress) -> None:
        self._watch, self._steps, self._remat, self._bar = watch, steps, remat, bar
        self._goals = [passage.loss.copy() for passage in watch.passages]
        self._end, self._rank, self._failures = 0, 0, list[Passage]()
        self._held, self._missed, self._stuck = list[Text](), list(range(len(self._goals))), set[int]()

    def run(self, edited: Edited, bases: Bases) -> tuple[LanguageModel, list[Finding]]:
        """`bases` has read the watch's general texts."""
        watch, model = self._watch, self._watch.original.model
        if not any(map(np.any, watch.known)):
            return model, watch.examine(model)
        log.info("Reading other text, which the edit is to leave alone")
        lookalikes, unsettled, failed = watch.lookalikes(), list(range(len(self._goals))), math.inf
        bases.avoid([*watch.neighbours, *lookalikes])
        self._held = first_tokens(watch.neighbours, _HELD_TOKENS)
        for _ in range(_ROUNDS):
            self._bar.begin_round()
            edited = self._round(edited, model, bases, unsettled)
            findings = watch.examine(model := edited.model)
            unsettled = [at for at, each in enumerate(findings) if not each.gone or each.doubt]
            self._missed = [at for at in unsettled if not findings[at].gone or findings[at].overshot]
            before, failed = failed, sum(len(each.variants) for each in findings)
            # New variants of long passages always hold a few phrases that any model completes.
            is_endless = not self._missed and failed > max(_FEW_FAILURES, before / 2)
            if not unsettled or is_endless or not self._steps.left:
                break
            for at in unsettled:
                self._learn_from(at, findings[at])
        return model, findings

    def _learn_from(self, at: int, finding: Finding) -> None:
        self._failures[:0] = self._no_likelier([*finding.drawn.leaks, *finding.drawn.loops, *finding.variants])
        scores, goals, passage = finding.scores, self._goals[at], self._watch.passages[at]
        missing = passage.search - search_cost(scores)
        if finding.lead <= MOST_LEAD:
            goals += _FURTHER * ((-scores.log_likelihood > goals - _FURTHER) & (missing > _FURTHER))
        else:
            # A round ends on its mean loss, so a small rise would hardly move a few tokens among many.
            stuck = (-scores.log_likelihood > passage.loss - _FURTHER) & (missing > _FURTHER / 2)
            goals[:] = np.maximum(goals, np.minimum(goals + stuck * (missing + _FURTHER), HIGHEST * passage.loss))
            left = passage.known(scores)
            self._failures[:0] = passage._replace(loss=goals.copy()).pieces(left, self._watch.size)
            self._stuck.update(passage.text.tokens[passage.text.places[left]].tolist())

    def _no_likelier(self, variants: Sequence[Passage]) -> list[Passage]:
        """A token that was already unlikely after those words stays where it was, unless a reference says otherwise."""
        if self._watch.reference:
            return list(variants)
        before = self._watch.original.likelihoods([variant.text for variant in variants])
        return [each._replace(loss=np.maximum(each.loss, -own)) for each, own in zip(variants, before, strict=True)]

    def _round(self, edited: Edited, model: LanguageModel, bases: Bases, unsettled: Sequence[int]) -> Edited:
        watch, lessons, held = self._watch, _first(self._failures, _FAILURE_TOKENS), list(self._held)
        is_small = sum(len(watch.passages[at].text.tokens) for at in unsettled) <= _VARIANT_TOKENS
        for at in unsettled if is_small else self._missed:
            for own in watch.passages[at]._replace(loss=self._goals[at]).pieces(watch.known[at], watch.size):
                lessons.append(own)
                rest = np.append(False, ~own.text.mask[1:])
                held += [Text(own.text.tokens, rest).cut(len(rest))] if rest.any() else []
        emphasis = [_EMPHASIS] * (own_count := len(lessons))
        turns = zip_longest(*map(watch.variants, unsettled))
        lessons += self._no_likelier(_first([each for turn in turns for each in turn if each], _VARIANT_TOKENS))
        # Forgetting comes before someone else's secret.
        lessons += [
            each for each in watch.rivals() if self._stuck.isdisjoint(each.text.tokens[each.text.mask].tolist())
        ]
        emphasis += [1.0] * (len(lessons) - len(emphasis))
        pushed = [lesson.text for lesson in lessons]
        count = sum(text.targets for text in pushed)
        # A basis of the same rank shares the last round's program.
        if count > 1.5 * self._rank:
            self._rank = min(cache_length(max(count, _LEAST_RANK)), _MOST_RANK)
        log.info("Editing at %d tokens", count)
        working, trainable = edited.working(bases.spanning(model, pushed, self._rank))
        teacher = watch.reference or watch.original
        # An earlier round may have raised tokens that its shortlist lacked.
        now = [] if model is watch.original.model else [(Outputs(model, watch.shape), pushed[:own_count])]
        shortlist = Shortlist.of([(teacher, pushed), (watch.original, held), *now], watch.rng)
        goal = Goal.of(shortlist.head(model), shortlist, teacher, lessons, flatten=watch.reference is None)
        self._end = self._steps.spent + _ROUND_STEPS
        terms = list(zip(pushed, emphasis, strict=True)), list(zip(held, freed(held, lessons, shortlist), strict=True))
        return edited.after(solved(working, trainable, goal, *terms, watch.original, self._remat, self._go_on))

    def _go_on(self, loss: float) -> bool:
        self._bar.update(self._steps.take(1))
        log.debug("Step %d: loss %.3f", self._steps.spent, loss)
        return bool(self._steps.left) and self._steps.spent < self._end


def _first(passages: Sequence[Passage], tokens: int) -> list[Passage]:
    return list(passages[: len(first_tokens([each.text for each in passages], tokens))])
