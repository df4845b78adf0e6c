"""From a report to its record: the evidence in words that need no statistics, and that never go beyond it."""

import math
from collections.abc import Iterator

from jaxunlearn.audit.reporting.figures import Contents, People
from jaxunlearn.audit.reporting.record import (
    EARLIER_MODELS,
    EXACT,
    LAW,
    THIS_MODEL_ONLY,
    TREAT_AS_KEPT,
    Answer,
    Record,
    quoted,
)
from jaxunlearn.audit.reporting.wording import counted

_STATUSES = {
    "ok": "It reported success.",
    "unchecked": "It could not tell whether it had succeeded.",
    "target_not_reached": "It reported that this request, or an earlier one, missed its target.",
    "utility_lost": "It reported that this request, or an earlier one, damaged the model.",
}
_AIMS = {
    "exact": "It is meant to rebuild the model from the remaining data alone.",
    "certified": "It is meant to adjust the model, with random noise to mask what is left.",
    "empirical": "It is meant to remove the data’s influence on the model.",
}
_PROMISES: dict[str | None, str] = {
    "exact": f"{EXACT}, apart from rounding",
    "certified": "hard to tell from one trained without this data, within a stated limit",
}
_TRAINER = "the operator’s own training code, and the model it starts from, hold nothing of this data"


def record_of(report: Contents) -> Record:
    known, (answer, headline, meaning) = report.provenance, _answer(report)
    hashed = "ju.audit.model_hash gives the same fingerprint (SHA-256) from a saved model."
    return Record(
        answer=answer,
        question=_question(report),
        headline=headline,
        explanation=[meaning, *_reservations(report, answer)],
        request_id=known.request_id,
        asked=_asked(report),
        requested_at=known.requested_at,
        carried_out_at=known.carried_out_at,
        checked_at=known.audited_at,
        models={"before": known.model_before, "after": known.model_after},
        hashes=hashed if known.model_after else "The audit saw only the models’ outputs, so it cannot identify them.",
        done=_done(report),
        guaranteed=_guaranteed(report),
        not_covered=list(_not_covered(report)),
        checked=list(_checked(report)),
        versions=known.versions,
    )


def _question(report: Contents) -> str:
    if _only_adds(report):
        return "Was anything erased from the model?"
    if report.provenance.only_people:
        who = "Was the person" if report.provenance.people == 1 else f"Were the {report.provenance.people:,} people"
        return f"{who} erased from the model?"
    return f"{'Was the data' if report.request['deleted_rows'] else 'Were the old values'} erased from the model?"


def _answer(report: Contents) -> tuple[Answer, str, str]:
    """Bad news comes first, so that no good sign can outweigh it."""
    if report.verified is False:
        meaning = f"It is claimed to be {EXACT}, and it is not."
        return "no", "No. The model failed a direct check.", f"{meaning} {TREAT_AS_KEPT}"
    if report.verdict == "leak":
        meaning = "They can tell the new model apart from models that never saw the data."
        return "no", "No. Tests still find traces of the data.", f"{meaning} {TREAT_AS_KEPT}"
    if report.verdict == "over_forgotten":
        meaning = "The model now does so oddly on this data that one can tell that it was once there."
        return "no", "No. The change itself gives the data away.", f"{meaning} {TREAT_AS_KEPT}"
    if _only_adds(report):
        return "nothing_to_erase", "Nothing was to be erased.", "The request only added data."
    if report.verified:
        but = ", but copies of the data remain" if report.request["remaining_copies"] else ""
        return "yes", f"Yes, checked directly{but}.", f"The new model is {EXACT}. {THIS_MODEL_ONLY}"
    if report.verdict == "no_leak_detected":
        meaning = "The tests find this data in the old model, but not clearly in the new one. A stronger test might."
        return "no_trace_found", "No clear trace was found, but that is not proof.", meaning
    return "cannot_tell", "Cannot tell.", f"{_why_unknown(report)} Do not report the data as erased."


def _only_adds(report: Contents) -> bool:
    return "added_rows" in report.request and not any(
        map(report.request.get, ("deleted_rows", "changed_rows", "columns"))
    )


def _why_unknown(report: Contents) -> str:
    if report.verdict == "utility_lost":
        return "The new model works worse than it should, and such damage can hide what it still knows."
    if not report.counts["references"]:
        return "There was no direct check, and no model trained without this data to compare with."
    if all(check.part == "utility" for check in report.checks):
        return "There was no direct check, and there was too little data for the tests."
    if not any(check.detects_original for check in report.checks):
        return "The tests cannot find this data even in the old model, so finding none in the new one shows nothing."
    return "The tests found no clear trace, but they were too weak to rule one out."


def _reservations(report: Contents, answer: Answer) -> Iterator[str]:
    """What a reader who stops at the answer must still learn."""
    if copies := report.request["remaining_copies"]:
        yield f"The model still learns from {_copies(copies)} of the data, which the request did not name."
    if answer == "yes" and report.guarantee and report.guarantee.rests_on:
        yield f"This holds only if {_TRAINER}."
    if answer == "no_trace_found" and report.status in ("target_not_reached", "utility_lost"):
        yield "The method itself reported a failure."
    if answer == "no_trace_found" and report.signal_left and report.signal_left.low >= 0.01:
        yield "One test suggests that a small part of the trace remains."
    if answer == "no_trace_found" and (people := report.people) and (left := people.still_exposed + people.undecided):
        yield f"That is for the data as a whole: tested one by one, {_units(left, people)} could not be cleared."


def _asked(report: Contents) -> str:
    request, known = report.request, report.provenance
    classes, parts = len(request["classes"]), []
    if request["deleted_rows"]:
        whose = [_people(known.people)] * bool(known.people)
        whose += [f"{classes:,} {'category' if classes == 1 else 'categories'}"] * bool(classes)
        among = f"{': all' if known.only_people else ', with all'} those of {' and '.join(whose)}" if whose else ""
        parts.append(f"Erase {counted(request['deleted_rows'], 'row')} of training data{among}.")
    if request["columns"]:
        parts.append(f"Erase {counted(len(request['columns']), 'column')} from every row.")
    if known.corrected_rows:
        parts.append(f"Replace values in {counted(known.corrected_rows, 'row')}.")
    if added := request.get("added_rows"):
        parts.append(f"Add {counted(added, 'row')}.")
    return " ".join([*parts, f"It names {quoted(known.names)}."] if known.names else parts)


def _done(report: Contents) -> str:
    known = report.provenance
    same = "The model did not change." if known.model_after and known.model_after == known.model_before else None
    if report.method is None:
        return same or "Not recorded: the audit was not told how the new model was made."
    aim = _AIMS.get(report.guarantee.kind if report.guarantee else "")
    parts = f"The method {quoted([report.method])} was applied to the model.", aim, _STATUSES.get(report.status or "")
    return " ".join(filter(None, (*parts, same)))


def _guaranteed(report: Contents) -> str:
    # A result may claim more than its model does, and only a claim to be exact is checked.
    kind = "exact" if report.verified is not None else report.guarantee.kind if report.guarantee else None
    if kind not in _PROMISES:
        return "Nothing. There is no proof that the data is gone from this model, so tests are the only evidence."
    condition = f", provided that {_TRAINER}" if report.guarantee and report.guarantee.rests_on else ""
    promise = f"the new model is {_PROMISES[kind]}{condition}"
    if report.verified:
        return f"Confirmed: {promise}."
    outcome = "The direct check refuted that claim" if report.verified is False else "That claim was not confirmed"
    return f"Nothing that this record can vouch for. The method claims that {promise}. {outcome}."


def _not_covered(report: Contents) -> Iterator[str]:
    yield EARLIER_MODELS
    yield "What a ready-made (pretrained) model had learned before it was built into this one."
    yield "Your source data, and anything worked out from it outside the model, such as averages or word lists."
    if copies := report.request["remaining_copies"]:
        yield f"{_copies(copies)} of the data in the remaining rows, and any near copies."
    elif report.provenance.copies_sought:
        yield "Similar data under other names. The remaining rows hold no exact copy."
    else:
        yield "Copies of the data under other names. They could not be looked for."
    yield LAW


def _checked(report: Contents) -> Iterator[str]:
    if report.verified is None:
        yield "There was no direct check, which alone could prove that the data is gone."
    else:
        outcome = "passed" if report.verified else "failed"
        yield f"The new model was checked directly against the remaining data, and {outcome}."
    references = report.counts["references"]
    tests = [check for check in report.checks if check.part != "utility"]
    if references and tests:
        failed = sum(check.failure is not None for check in tests)
        found = f"{failed:,} found a clear difference" if failed else "none found a clear difference"
        alarm = " Now and then, a test raises a false alarm." if failed else ""
        models = f"{counted(references, 'model')} trained without the data"
        yield f"{counted(len(tests), 'test')} compared the new model with {models}, and {found}.{alarm}"
    elif not report.verified:
        yield "No test could look for traces of the data."
    if (share := report.signal_left) and not report.verified:
        low, high = max(math.floor(100 * share.low), 0), max(math.ceil(100 * share.high), 1)
        span = f"between {low}% and {high}%" if high < 100 else f"{low}% or more, and perhaps all,"
        span = "all" if low >= 100 else span if low else f"at most {high}%" if high < 100 else "anything up to all"
        yield f"The old model shows a trace of the data. The tests estimate that {span} of that trace is left."
    if report.people and not report.verified:
        yield _one_by_one(report.people)
    if (bound := report.epsilon) and bound.certified is not None and (bound.lower_bound or 0) > bound.certified:
        yield "A test shows that the limit which the method claims does not hold."
    if report.verdict == "utility_lost":
        yield "On data that it has never seen, the new model works worse than it should."


def _one_by_one(people: People) -> str:
    counts = {
        "still detectable": people.still_exposed,
        "no longer detectable": people.no_longer_exposed,
        "not detectable even before": people.never_exposed,
        "undecided": people.undecided,
    }
    found = ", ".join(f"{count:,} {standing}" for standing, count in counts.items() if count)
    alarms = f" This test flags up to {100 * people.false_alarm_rate:.2g} in 100 by mistake." * bool(
        people.still_exposed
    )
    if sum(counts.values()) == 1:
        return f"Tested alone, the {'person' if people.unit == 'subject' else 'row'} is {found[2:]}.{alarms}"
    return f"Of {_units(sum(counts.values()), people)} tested one by one: {found}.{alarms}"


def _units(count: int, people: People) -> str:
    return _people(count) if people.unit == "subject" else counted(count, "row")


def _people(count: int) -> str:
    return "1 person" if count == 1 else f"{count:,} people"


def _copies(count: int) -> str:
    return f"{count:,} exact {'copy' if count == 1 else 'copies'}"
