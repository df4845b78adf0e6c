"""From every model's scores to a verdict, without the figures that only a reader needs."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxunlearn.audit.reporting.figures import Check, Share
from jaxunlearn.audit.scoring.rows import FEWEST_ROWS, Roles
from jaxunlearn.audit.scoring.scores import Scores
from jaxunlearn.audit.settings import Settings
from jaxunlearn.audit.verdict.checks import REFERENCES, UNLEARNED, Evidence
from jaxunlearn.audit.verdict.classes import class_checks
from jaxunlearn.audit.verdict.decision import Words, decide, signal_left
from jaxunlearn.audit.verdict.distances import distance_evidence
from jaxunlearn.audit.verdict.internals import Inside
from jaxunlearn.audit.verdict.membership import Attacked
from jaxunlearn.audit.verdict.people import ALPHA_SHARE, Tested
from jaxunlearn.audit.verdict.shares import judged_with_shares
from jaxunlearn.audit.verdict.utility import utility_evidence


class Judgement(NamedTuple):
    words: Words
    checks: list[Check]
    signal_left: Share | str


def judge(
    models: Sequence[Scores],
    roles: Roles,
    settings: Settings,
    attacked: dict[str, Attacked],
    inside: Inside,
    people: Tested | None = None,
) -> Judgement:
    references = len(models[REFERENCES])
    evidence, rules = utility_evidence(models, roles, settings) + inside.evidence, list(inside.rules)
    if references:
        tests, masks = class_checks(models, roles)
        evidence, rules = evidence + (_attack_evidence(attacked, roles) if attacked else []) + tests, rules + masks
    if references > 1:
        evidence += distance_evidence(models, roles)
    if people:
        rules, settings = rules + people.rules, dataclasses.replace(settings, alpha=(1 - ALPHA_SHARE) * settings.alpha)
    checks = judged_with_shares(evidence, settings.alpha) + rules
    words = decide(checks, evidence, roles, references, settings, people, tied=_is_tied(models[UNLEARNED], roles))
    return Judgement(words, checks, signal_left(checks, roles))


def _attack_evidence(attacked: dict[str, Attacked], roles: Roles) -> list[Evidence]:
    tails = [attacked[name].tail(name) for name in ("lira_offline", "u_lira") if name in attacked]
    # Only the strongest attacks on each subset, since every further test takes power from the rest.
    strongest = [name for name in attacked if name in ("lira_offline", "rmia")] or ["loss"]
    subsets = [each for each in roles.subsets if each.part == "rows" and each.rows.sum() >= FEWEST_ROWS]
    within = [attacked[name].within(name, each, roles) for each in subsets for name in strongest]
    return [attack.auc(name) for name, attack in attacked.items()] + tails + within


def _is_tied(unlearned: Scores, roles: Roles) -> bool:
    """Whether the attacks have only losses to go by, and most of those are exactly zero."""
    sides = unlearned.groups.forget.losses[roles.attacked], unlearned.groups.holdout.losses
    return roles.labels is None and all(2 * np.sum(side == 0) > len(side) for side in sides)
