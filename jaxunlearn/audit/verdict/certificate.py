"""The bound on ε that the shadows and the references give, set against any certificate.

A certificate says that a model which unlearned some rows is like one that never had them. So each shadow that unlearned
forget rows is a trial of one side, and each reference a trial of the other. Reruns share one original, so they are not.
"""

from collections.abc import Sequence

import numpy as np

from jaxunlearn.audit.attacks.epsilon import bound_from_errors
from jaxunlearn.audit.reference_models.shadows import Shadows
from jaxunlearn.audit.reporting.figures import Check, Epsilon, Figure
from jaxunlearn.audit.scoring.scores import Scores, stacked
from jaxunlearn.audit.settings import Settings
from jaxunlearn.audit.verdict.checks import REFERENCES
from jaxunlearn.core.guarantee import Guarantee

# One in this many pairs of shadows chooses the attack, and is then not counted.
_CHOOSING = 4


def epsilon(models: Sequence[Scores], shadows: Shadows, guarantee: Guarantee | None, settings: Settings) -> Epsilon:
    certified, delta = (guarantee.epsilon, guarantee.delta or 0.0) if guarantee else (None, 0.0)
    references, confidence = stacked(models[REFERENCES], "forget", "signal"), 1 - settings.alpha
    rows, first = references.shape[1], 2 * max(len(shadows.members) // 2 // _CHOOSING, 1)
    chosen, members = np.split(shadows.members[:, :rows], [first])
    counted = members.any(axis=1)
    # Each reference is asked about the rows of a random shadow, so that both sides get the same questions.
    asked = np.random.default_rng(settings.seed).choice(members[counted], len(references))

    def proved(missed: int, alarms: int) -> float:
        return float(bound_from_errors(missed, counted.sum(), alarms, len(references), delta, confidence))

    def bound(signals: np.ndarray) -> float:
        """By whether the rows' signals are nearer to the means of the shadows that had them, or of the others."""
        known, trials = np.split(signals[:, :rows], [first])
        ins, outs = (np.mean(known, axis=0, where=side) for side in (chosen, ~chosen))
        shadow_votes, reference_votes = (
            np.sum((each - (ins + outs) / 2) * (ins - outs), axis=1, where=mask) > 0
            for each, mask in ((trials[counted], members[counted]), (references, asked))
        )
        return proved(np.sum(~shadow_votes), np.sum(reference_votes))

    lower = None if shadows.unlearned is None else bound(shadows.unlearned)
    return Epsilon(lower, bound(shadows.trained), certified, delta, confidence, proved(0, 0))


def certificate_rules(found: Epsilon) -> list[Check]:
    if found.certified is None or found.lower_bound is None:
        return []
    title = f"the lower bound on ε (certified as {found.certified:g})"
    figure, failed = Figure(found.lower_bound, found.original), found.lower_bound > found.certified
    return [Check("epsilon", title, "rows", figure, "leak" if failed else None, subset="the certificate")]
