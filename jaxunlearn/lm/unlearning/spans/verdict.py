"""The status of a request on a language model, and each text's figures."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.method import Outcome
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.budget import Allowance, recording
from jaxunlearn.lm.unlearning.spans.watch import Finding, Watch
from jaxunlearn.training.judge import Check, judge

# Nats: about four digits' luck.
_RECITED = 9.0


class Further(NamedTuple):
    """Whether a text is under a method's own thresholds, and its EL if that was measured."""

    passed: bool = True
    extraction: float | None = None


def require_untaught(watch: Watch, change: Change) -> None:
    """A reference that recites a text would set its target where the model already is."""
    if watch.reference is None:
        return
    texts, recited = [passage.text for passage in watch.passages], []
    for at, (text, scores) in enumerate(zip(texts, watch.reference.scores(texts), strict=True)):
        worth = watch.expectation.estimated(text).loss
        in_a_row = np.bincount(np.cumsum(~scores.correct), worth * scores.correct).max()
        # A form's wording is recited by any model of its kind, so a part counts only if it leaves nothing to remove.
        if in_a_row > _RECITED and (scores.correct[worth > 0].all() or not watch.known[at].any()):
            recited.append(at)
    if own := [change.forget.ids[at].item() for at in recited if at < len(change.forget)]:
        raise InputError(
            f"reference itself recites the texts with ids {listed(own)}, so it cannot show where they would be if "
            "unseen. Pass a model that never saw them, or leave out reference or those texts."
        )
    if whole := [at - len(change.forget) for at in recited if watch.reference.scores([texts[at]])[0].correct.all()]:
        raise InputError(f"reference itself recites the earlier texts at positions {listed(whole)}. Leave it out.")


def concluded(
    model: LanguageModel,
    watch: Watch,
    findings: Sequence[Finding],
    allowance: Allowance,
    change: Change,
    diagnostics: Mapping[str, Any],
    further: Sequence[Further] | None = None,
) -> Outcome:
    """`findings` are of `model`. The watched texts after the request's own are earlier ones, which were not known."""
    ids, further = change.forget.ids.tolist(), further or [Further()] * len(findings)
    doubts = [(watch.never_known(at) if at < len(ids) else None) or each.doubt for at, each in enumerate(findings)]
    passed = [bool(each.gone and own.passed) for each, own in zip(findings, further, strict=True)]
    is_unchanged = not diagnostics["steps"] or model is watch.original.model
    reading = allowance.read(None if is_unchanged else model)
    verdict = judge(list(map(Check.that, passed)), reading.checks, [_naming(doubts, ids), reading.doubt])
    rows = [
        _figures(watch, at, each)
        | {"extraction": further[at].extraction, "forgotten": None if passed[at] and doubts[at] else passed[at]}
        for at, each in enumerate(findings)
    ]
    found = {"rolled_back": False, "thresholds": None, **diagnostics, **reading.figures}
    found["texts"] = [{"id": name} | row for name, row in zip(ids, rows, strict=False)]
    found |= {"earlier": rows[len(ids) :]} if len(rows) > len(ids) else {}
    if left := [name for name, own in zip(ids, passed, strict=False) if not own]:
        found["missed_on"] = f"the texts with ids {listed(left)}"
    return Outcome(recording(model, reading), status=verdict.status, diagnostics=found | verdict.note)


def _naming(doubts: Sequence[str | None], ids: Sequence[Any]) -> str | None:
    """The first doubt, with the texts that it is about."""
    if (first := next(filter(None, doubts), None)) is None:
        return None
    own = [name for name, doubt in zip(ids, doubts, strict=False) if doubt == first]
    return f"{first} This is about {f'the texts with ids {listed(own)}' if own else 'an earlier text'}."


def _figures(watch: Watch, at: int, finding: Finding) -> dict[str, Any]:
    passage, known, before = watch.passages[at], watch.known[at], watch.before[at]
    return {
        "tokens": passage.text.targets,
        "span_tokens": int(known.sum()),
        "memorization_before": float(before.correct.mean()),
        "memorization": float(finding.scores.correct.mean()),
        "span_bits_before": passage.lead(before) / math.log(2),
        "span_bits": finding.lead / math.log(2),
        "span_loss_before": float(-before.log_likelihood[known].sum()),
        "span_loss": float(-finding.scores.log_likelihood[known].sum()),
        "expected_loss": float(passage.loss[known].sum()),
    }
