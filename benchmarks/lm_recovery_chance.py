"""How often luck takes one honest training over the recovery audit's limits, with another as its reference."""

from collections.abc import Sequence
from itertools import permutations
from typing import Any

import numpy as np

from benchmarks.lm_secrets_checks import dataset
from benchmarks.lm_secrets_texts import KINDS, invented
from jaxunlearn.audit.settings import Settings
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.recovery.excess import blind_losses, chance_of_lags, chance_of_leads, lag, lead
from jaxunlearn.lm.recovery.rewording import Probe, reworded
from jaxunlearn.lm.unlearning.micro_batches import Shape
from jaxunlearn.lm.unlearning.outputs import Outputs
from jaxunlearn.lm.unlearning.spans.passage import search_cost
from jaxunlearn.lm.unlearning.spans.spelling import Spelling

_SIZES, _SEED = (4, 20, 120), (2, 99)


def false_alarms(models: Sequence[Any], other: str) -> list[dict[str, int]]:
    """On secrets that no model saw, after their own prompts and all rewordings, of which one opens with `other`."""
    first, secrets = models[0], invented(list(KINDS) * (max(_SIZES) // len(KINDS)), _SEED)
    (opening,), texts, owners = texts_of(first, dataset(first, [("", other)])), list[Text](), list[int]()
    for at, secret in enumerate(secrets):
        own = texts_of(first, dataset(first, [(each, secret.value) for each in (secret.prompt, *secret.rewordings)]))
        own = [*own, *(each.text for each in reworded(Probe(own[0], at, own[0].places), first.tokenizer, opening))]
        texts, owners = texts + own, owners + [at] * len(own)
    spelling, tokens = Spelling(first.tokenizer), np.array([text.targets for text in texts])
    blind = [blind_losses(spelling.strings(text.tokens[text.mask]), first.config.vocabulary) for text in texts]
    scores = (Outputs(model, Shape(1, 128, 64)).scores(texts) for model in models)
    costs = [[np.stack([-each.log_likelihood, search_cost(each)]) for each in own] for own in scores]
    is_own, pairs = np.diff(owners, prepend=-1) > 0, list(permutations(costs, 2))
    leads = np.array([list(map(lead, *pair, blind)) for pair in pairs])
    lags = np.array([[lag(own[0], expected[0]) for own, expected in zip(*pair, strict=True)] for pair in pairs])

    def alarms(chosen: np.ndarray) -> list[int]:
        kinds = (leads, chosen, chance_of_leads), (lags, chosen & is_own, chance_of_lags)
        found = [(excess[:, at], chance(tokens[at], chosen.sum())) for excess, at, chance in kinds]
        over_floor = np.any([(excess > chance.floor).any(axis=1) for excess, chance in found], axis=0)
        leak, overshoot = ((excess > chance.limits(Settings().alpha)).any(axis=1) for excess, chance in found)
        return [len(pairs), over_floor.sum(), leak.sum(), (overshoot & ~leak).sum()]

    names, rows = ("audits", "over_floor", "leak", "over_forgotten"), []
    for size in _SIZES:
        counts = np.sum([alarms(np.array(owners) // size == at) for at in range(len(secrets) // size)], axis=0)
        rows.append({"secrets": size, **dict(zip(names, counts.tolist(), strict=True))})
    return rows
