"""The status of a request on a language model, and each text's figures."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.method import Outcome
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.budget import Allowance
from jaxunlearn.lm.unlearning.spans.watch import Finding, Watch
from jaxunlearn.training.judge import Check, judge


def concluded(
    model: LanguageModel,
    watch: Watch,
    findings: Sequence[Finding],
    allowance: Allowance,
    change: Change,
    diagnostics: Mapping[str, Any],
) -> Outcome:
    """`findings` are of `model`. The watched texts after the request's own are earlier ones, which were not known."""
    ids = change.forget.ids.tolist()
    doubts = [(watch.never_known(at) if at < len(ids) else None) or each.doubt for at, each in enumerate(findings)]
    budget = allowance.check(model)
    verdict = judge([Check.that(each.gone) for each in findings], [budget], doubts)
    rows = [
        _figures(watch, at, each) | {"forgotten": None if each.gone and doubt else each.gone}
        for at, (each, doubt) in enumerate(zip(findings, doubts, strict=True))
    ]
    found = {
        "perplexity_increase": budget.value,
        "perplexity_error": budget.error,
        "texts": [{"id": name} | row for name, row in zip(ids, rows, strict=False)],
    }
    found |= {"earlier": rows[len(ids) :]} if len(rows) > len(ids) else {}
    return Outcome(model, status=verdict.status, diagnostics={**diagnostics, **found, **verdict.note})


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
