"""A receipt's record. A store keeps no earlier model or row, so what it can check is the store as it is now."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxunlearn.audit.reporting import record as sheet
from jaxunlearn.audit.reporting.record import EXACT, THIS_MODEL_ONLY, TREAT_AS_KEPT, Answer, Record, quoted
from jaxunlearn.audit.reporting.wording import counted
from jaxunlearn.core.errors import RequestError, SolverError, StorageError
from jaxunlearn.core.printing import timestamp
from jaxunlearn.store import checks, ledger
from jaxunlearn.store.ledger import Receipt
from jaxunlearn.store.requests import returns
from jaxunlearn.store.version import Version

_DONE = {
    "newton": "The model, and the averages and categories that it uses, were worked out again from the remaining rows.",
    "replay": "Every part of the model that had seen these rows was trained again from the remaining rows.",
}
_NOT_COVERED = [
    sheet.EARLIER_MODELS,
    "Your source table, anything worked out from it before it entered the store, and what the disk itself retains.",
    "Rows that the request did not match: copies under other names, or a person whose name it misspelt.",
    "Someone who rewrote the whole store, or set its clock wrong.",
    sheet.LAW,
]


class _Found(NamedTuple):
    answer: Answer
    headline: str
    meaning: str
    checked: list[str]


def record(version: Version, asked: Receipt | int | str, named: dict[str, str], requested_at: str | None) -> Record:
    """`named` has the "subject" or the "id" that the record is to show."""
    receipt, last = _receipt(version, asked), version.receipts[-1]
    problems = checks.problems(version, replay=False)
    if named and not problems:
        _require_erased_by(version, receipt, named)
    found = _damaged(len(problems)) if problems else _examined(version, receipt, named)
    later = last.number - receipt.number
    since = (
        f"The store has served {counted(later, 'request')} since, and keeps no earlier model. So the checks are of its "
        "present model, and not of the one that this request left."
    )
    names = [f"It erased the {kind} {quoted([name])}." for kind, name in named.items() if not problems]
    return Record(
        answer=found.answer,
        question=_question(receipt, named),
        headline=found.headline,
        explanation=[found.meaning, *([since] if later and not problems else [])],
        request_id=receipt.request_id,
        asked=" ".join([_asked(receipt), *names]),
        requested_at=requested_at,
        carried_out_at=receipt.time,
        checked_at=timestamp(),
        models={"before": receipt.model_before, "after": receipt.model_after}
        | ({"checked": last.model_after} if later else {}),
        hashes=(
            f"They are from receipt {receipt.number}, whose hash is {receipt.hash}. “jaxunlearn verify” computes the "
            "present model’s again. An earlier one cannot be computed again, so that it gives no erased row away."
        ),
        done=_done(receipt),
        guaranteed=_guaranteed(receipt, found.answer),
        not_covered=list(_NOT_COVERED),
        checked=found.checked,
        versions=sheet.versions(),
    )


def _receipt(version: Version, asked: Receipt | int | str) -> Receipt:
    """With a broken chain even the facts of the request are in doubt, so there is no record to give."""
    if broken := list(ledger.broken_links(version.receipts, version.manifest["receipts"], version.manifest["head"])):
        raise StorageError(f"{broken[0]} No record can be made from this ledger. Restore the store from a backup.")
    typed = asked if isinstance(asked, str) else None
    found = [each for each in version.receipts if asked in (each, each.number) or typed == each.request_id]
    # Digits may be either, and a record of the wrong request would look just as good.
    found += [each for each in version.receipts if typed == str(each.number) and each not in found]
    if len(found) > 1:
        raise RequestError(
            f"{asked!r} is the request id of receipt {found[0].number}, and also a receipt's number. Name the one that "
            f"you mean by its hash: {' or '.join(each.hash[: ledger.SHORT_HASH] for each in found)}, in that order."
        )
    if not found and typed and len(typed) >= ledger.SHORT_HASH:
        found = [each for each in version.receipts if each.hash.startswith(typed)]
    if not found:
        raise RequestError(
            f"The ledger has no receipt {getattr(asked, 'hash', asked)!r:.80}. Give a request id, a number from 0 to "
            f"{version.receipts[-1].number} or a hash, as the store's log shows them."
        )
    return found[0]


def _require_erased_by(version: Version, receipt: Receipt, named: dict[Any, str]) -> None:
    for kind, name in named.items():
        (by,) = version.erasures(kind, [name])
        if ledger.keyed_hashes(version.key, kind, [name])[0] not in receipt.erased:
            remedy = f"Receipt {by.number} did." if by else "None did: check the spelling, or send that request."
            raise RequestError(f"Receipt {receipt.number} did not erase the {kind} {name!r}. {remedy}")


def _damaged(faults: int) -> _Found:
    # The faults are not quoted, since a path may hold someone's name.
    meaning = f"Its files are not as it wrote them, so nothing about its model can be confirmed. {TREAT_AS_KEPT}"
    checked = [
        f"The store’s files were checked, and have {counted(faults, 'fault')}. “jaxunlearn verify” gives the details.",
        "The rows and the model were therefore not checked.",
    ]
    return _Found("no", "No. The store fails its own checks.", meaning, checked)


def _examined(version: Version, receipt: Receipt, named: dict[Any, str]) -> _Found:
    checked = ["Every file of the store, and every receipt in its ledger, is intact."]
    additions = version.undoing(receipt)
    undone = [returns.undoing(version, receipt, kind, name) for kind, name in named.items()] if named else additions
    if back := next(filter(None, undone), None):
        checked.append(f"The ledger shows that receipt {back.number} added again some of what this request erased.")
        meaning = (
            f"It was erased, but receipt {back.number} brought {'it' if named else 'some of it'} back. If that has "
            "been erased since, ask for the record of that later request. Otherwise, treat the data as not erased."
        )
        return _Found("no", "No. Erased data was added again.", meaning, checked)
    if _still_held(version, receipt, {each for addition in additions for each in addition.returned}):
        checked.append("The store’s rows were searched for what this request erased, and some of it is there.")
        return _Found("no", "No. The store still holds some of the data.", TREAT_AS_KEPT, checked)
    checked += _searched(receipt, bool(additions))
    try:
        difference = checks.replayed(version)
    except SolverError:
        checked.append("A new model could not be trained from the store’s rows, so there was none to compare with.")
        return _Found(
            "cannot_tell", "Cannot tell.", "The model could not be checked. Do not report it as done.", checked
        )
    trained = "A new model was trained from the store’s present rows, and the store’s model"
    if difference is not None:
        checked.append(f"{trained} differs from it.")
        if difference.conclusive:
            meaning = f"It should be {EXACT}, and it is not. {TREAT_AS_KEPT}"
            return _Found("no", "No. The model failed a direct check.", meaning, checked)
        meaning = (
            "The model differs from a newly trained one, but it was trained with other software or hardware, which "
            "alone can cause that. Make this record again where it was trained."
        )
        return _Found("cannot_tell", "Cannot tell.", meaning, checked)
    checked.append(f"{trained} matches it.")
    if receipt.action == "fit":
        meaning = "This receipt is for the first training of the model, and not for a request to erase."
        return _Found("nothing_to_erase", "Nothing was to be erased.", meaning, checked)
    if not (receipt.rows or receipt.features):
        meaning = "The store held nothing under the names given. It may hold the same people under other names."
        return _Found("nothing_to_erase", "Nothing was erased: the request matched no data.", meaning, checked)
    gone = "The data is gone from the store, and its" if receipt.action == "forget" else "The store’s"
    meaning = f"{gone} model is {EXACT}. {THIS_MODEL_ONLY}"
    return _Found("yes", "Yes, checked directly.", meaning, checked)


def _still_held(version: Version, receipt: Receipt, returned: set[str]) -> bool:
    segments, erased = version.segments, set(receipt.erased) - returned
    if set(receipt.features) & set(segments.none.features.column_names):
        return True
    kinds: list[ledger.Kind] = ["id", "subject"] if version.settings.subject else ["id"]
    held = (ledger.keyed_hashes(version.key, kind, segments.column(kind).unique().to_pylist()) for kind in kinds)
    return bool(erased) and not all(map(erased.isdisjoint, held))


def _searched(receipt: Receipt, others_returned: bool) -> Iterator[str]:
    if others_returned:
        yield (
            "Other ids or subjects that this request erased were added again later. The store’s rows were searched for "
            "all the rest, including the one that is named here, and none of that is there."
        )
    elif receipt.erased or receipt.features:
        yield "The store’s rows were searched for what this request erased, and none of it is there."
    if receipt.action == "correct":
        yield "The corrected values could not be checked: a receipt keeps none, and a later request may change them."


def _question(receipt: Receipt, named: dict[str, str]) -> str:
    if receipt.action in ("correct", "add"):
        return "Does the model hold only the data as it now stands?"
    what = "anything" if receipt.action == "fit" else "the person" if "subject" in named else "the data"
    return f"Was {what} erased from the store and its model?"


def _asked(receipt: Receipt) -> str:
    rows = counted(receipt.rows, "row")
    if receipt.features:
        # Its count is of the rows that had a value in those columns too, so it is not that of the erased rows.
        also = ", and some whole rows" if receipt.erased else ""
        return f"Erase {counted(len(receipt.features), 'column')} ({quoted(receipt.features)}){also}."
    asked = {"fit": f"Train a model on {rows}.", "correct": f"Replace values in {rows}."}
    asked["add"] = f"Add {rows}{', among them some of ids or people who had been erased' * bool(receipt.returned)}."
    return asked.get(receipt.action, f"Erase the data of certain people or ids. That came to {rows}.")


def _done(receipt: Receipt) -> str:
    left = f"The store then held {counted(receipt.rows_left, 'row')}."
    if receipt.action == "fit":
        return f"The table was copied into the store, and a model was trained on it. {left}"
    how = _DONE.get(receipt.method, f"The method {quoted([receipt.method])} was applied to the model.")
    if receipt.action == "add":
        how = "The rows were copied into the store, and the model was brought up to date with them."
    return f"According to the receipt: {how[0].lower()}{how[1:]} {left}"


def _guaranteed(receipt: Receipt, answer: Answer) -> str:
    promise = f"is {EXACT}{'' if 'bitwise' in receipt.guarantee else ', to about one part in a million'}"
    if answer in ("yes", "nothing_to_erase"):
        return f"Confirmed: the present model {promise}."
    return (
        f"Nothing that this record can vouch for. The receipt claims that the model {promise}. That was not confirmed."
    )
