"""What a report's figures are called and how they are written, for the page and the terminal alike."""

from collections.abc import Mapping
from typing import Any

from jaxunlearn.audit.reporting.figures import Contents, People, Share
from jaxunlearn.core.errors import listed

ABSENT = "not computed"
UNRECORDED = "not recorded"

_TITLES = {
    "forget_accuracy": "Accuracy on forget rows",
    "retain_accuracy": "Accuracy on retain rows",
    "holdout_accuracy": "Accuracy on holdout rows",
    "forgotten_class_accuracy": "Holdout accuracy on forgotten classes",
    "forget_loss": "Loss on forget rows",
    "retain_loss": "Loss on retain rows",
    "holdout_loss": "Loss on holdout rows",
    "class_accuracy": "Accuracy by class",
    "over_forgotten": "Over-forgotten",
    "attacks": "Membership attacks",
    "loss": "Loss threshold",
    "lira_offline": "Offline LiRA",
    "lira_two_sided": "Two-sided LiRA",
    "lira_online": "Online LiRA",
    "u_lira": "U-LiRA",
    "rmia": "RMIA",
    "loss_attack_accuracy": "Accuracy of the starting kit's loss attack",
    "exposed": "Most exposed rows",
    "verified": "Direct check",
    "signal_left": "Signal left",
    "people": "Each person",
    "each_row": "Each row",
    "epsilon": "Lower bound on epsilon",
    "relearning": "Relearning on retain rows",
    "recovery": "Attempts to recover the texts",
    "given_rewordings": "Your own rewordings",
    "relearning_retain": "Relearning on other text",
    "relearning_forget": "Relearning on other forgotten texts",
    "distances": "Distances from the references",
    "kl_forget": "KL divergence on forget rows",
    "kl_holdout": "KL divergence on holdout rows",
    "wasserstein_forget": "Wasserstein distance of forget signals",
    "wasserstein_holdout": "Wasserstein distance of holdout signals",
    "agreement_forget": "Same prediction on forget rows",
    "agreement_holdout": "Same prediction on holdout rows",
    "largest_class_gap": "Largest gap in a class's accuracy",
    "weights": "Distance between the weights",
    "internals": "Under the output layer",
    "spread": "Spread between retrains",
    "relearn_steps": "Steps to relearn the classes",
    "relearn_time": "The full time to relearn the classes",
    "probe_accuracy": "Accuracy of a linear probe",
    "feature_change": "Change in the features",
    "inversion_similarity": "Similarity of the inversion to the class",
    "pictures": "Inversion pictures",
    "forgetting": "NeurIPS 2023 score",
    "unlearn_seconds": "Unlearning time",
    "retrain_seconds": "Retraining time",
}


def title(key: str) -> str:
    """The words for a verdict, an attribute or an entry. Most keys read well as they are."""
    return _TITLES.get(key) or key.replace("_", " ").capitalize()


def number(value: float | None, key: str = "", digits: int = 3) -> str:
    """A value to a few digits, or as a percentage if `key` names a share of rows."""
    if value is None:
        return ABSENT
    if key.endswith(("accuracy", "class_gap", "recognition", "_tail")) or key.startswith("agreement"):
        return f"{value:.1%}"
    size = abs(value)
    if size < 1e7 and (size >= 10 ** (digits - 1) or float(value).is_integer()):
        return f"{value:z,.0f}"
    return f"{value:#.{digits}g}".rstrip(".") if 1e-3 <= size < 1e7 else f"{value:.1e}"


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:,.2f} s"


def speedup(report: Contents) -> float | None:
    if not report.unlearn_seconds or report.retrain_seconds is None:
        return None
    return report.retrain_seconds / report.unlearn_seconds


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def request_text(request: Mapping[str, Any]) -> str:
    parts = {
        f"delete {counted(request['deleted_rows'], 'row')}": request["deleted_rows"],
        f"drop the class{'es' if request['classes'][1:] else ''} {listed(request['classes'])}": request["classes"],
        f"revoke {counted(len(request['columns']), 'column')}": request["columns"],
        f"change {counted(request['changed_rows'], 'row')}": request["changed_rows"],
        f"add {counted(request.get('added_rows', 0), 'row')}": request.get("added_rows"),
    }
    text = f"Request: {', '.join(part for part, present in parts.items() if present)}."
    copies = request["remaining_copies"]
    return f"{text} Exact copies of forgotten rows that stay in the data: {copies:,}." if copies else text


def guarantee_standing(report: Contents) -> str | None:
    """Whether a proof is more than the method's word."""
    if report.guarantee is None or report.guarantee.kind == "empirical":
        return None
    return {True: "verified", False: "refuted", None: "claimed"}[report.verified]


def share_range(share: Share) -> str:
    return f"{share.low:z.0%} to {share.high:z.0%}"


def tested_alone(report: Contents) -> dict[str, People]:
    """By heading. Without subjects, the people are the rows."""
    found = [each for each in (report.people, report.each_row) if each is not None]
    return {f"{each.unit.capitalize()}s": each for each in found}


def standings(people: People) -> dict[str, int]:
    keys = ("still_exposed", "no_longer_exposed", "never_exposed", "undecided")
    return {title(key): getattr(people, key) for key in keys}


def sheet_lines(record: Any) -> dict[str, str | list[str] | None]:
    """What a `Record` shows under its answer, by heading."""
    times = {"Received": record.requested_at, "Carried out": record.carried_out_at, "Checked": record.checked_at}
    return {
        "Request id": record.request_id,
        "What was asked": record.asked,
        **{name: time and time.replace("T", " at ").replace("Z", " UTC") for name, time in times.items()},
        "What was done": record.done,
        "What was checked": record.checked,
        "What is guaranteed": record.guaranteed,
        "What is not covered": record.not_covered,
        **{f"Model {name}": value for name, value in record.models.items()},
        "These fingerprints": record.hashes,
        "Checked with": ", ".join(f"{name} {version}" for name, version in record.versions.items()) or None,
    }


def strongest_first(report: Contents) -> list[str]:
    """The attacks by distance from chance, either way: an AUC near 0 gives rows away as well as one near 1."""
    return sorted(report.attacks, key=lambda name: -abs(report.attacks[name].unlearned.auc.value - 0.5))


def absences(report: Contents) -> dict[str, list[str]]:
    """For each reason, the titles of what it kept from being computed."""
    grouped: dict[str, list[str]] = {}
    for key, reason in report.not_computed.items():
        grouped.setdefault(reason, []).append(title(key))
    return grouped
