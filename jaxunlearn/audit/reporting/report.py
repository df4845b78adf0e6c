"""What an audit found."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

from jaxunlearn.audit.reporting import files, page, terminal
from jaxunlearn.audit.reporting.figures import Contents
from jaxunlearn.audit.reporting.plain import record_of
from jaxunlearn.audit.reporting.record import Record
from jaxunlearn.core.errors import InputError

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Report(Contents):
    """The verdict of an audit, with its evidence. Print it, show it in a notebook, or `save` it.

    Attributes:
        verdict: The first that applies of "leak", "utility_lost", "over_forgotten", "inconclusive" and
            "no_leak_detected". More may be added.
        summary: The verdict in a sentence.
        findings: The evidence behind it, a sentence each.
        covers: What was tested, and what was not.
        advice: What would make an inconclusive verdict conclusive, or a conclusive one stronger.
        notes: Anything else that a reader should know.
        request: "deleted_rows", "changed_rows", "classes", "columns", "remaining_copies" and any "added_rows".
        counts: How many "forget", "holdout" and "retain" rows were scored, and how many "references" and "shadows".
        method, status, guarantee: From the `Result` or the model, where they are known.
        verified: True or False once an exact guarantee was checked directly; otherwise None.
        verification: What that check compared and found, or why there was none, in a sentence.
        unlearn_seconds, retrain_seconds: The time of the unlearning call, and that of one retraining.
        signal_left: The share of the original's signal that remains, as `value`, `low`, `high` and `attack`. It is
            that of the sharpest check that catches the original, unless another finds more. None if none catches it.
        checks: The tests that decide the verdict.
        utility: "forget_accuracy", "retain_accuracy", "holdout_accuracy" (on the classes that remain) and
            "forgotten_class_accuracy"; or "forget_loss", "retain_loss" and "holdout_loss". A multi-label model has
            both, and its accuracy counts the rows with every label right.
        class_accuracy: The holdout accuracy for each label.
        attacks: Of "loss", "confidence", "entropy", "lira_offline", "lira_two_sided", "rmia", "lira_online" and
            "u_lira", those that could be run.
        loss_attack_accuracy: The starting kit's figure, with the first reference alone; see `loss_attack`.
        exposed: The most exposed forget rows, worst first; from `evaluate` only with `name_rows`.
        people, each_row: With shadows, how many subjects, and how many rows, are `still_exposed`, `no_longer_exposed`,
            `never_exposed` or `undecided`, with the test's `false_alarm_rate` and `power`. `named` lists them, but only
            with `name_rows`. In data without subjects, each row counts as a person.
        epsilon: With shadows, a `lower_bound` on the method's ε, the `original`'s, and any `certified` ε.
        relearning: For "rows" and for "classes", whether they come back when a network trains on retain rows only.
        recovery: For a language model, what each attempt to get the texts back found.
        distances: To the references: "kl_forget", "kl_holdout", "wasserstein_forget", "wasserstein_holdout",
            "agreement_forget", "agreement_holdout", "largest_class_gap" and "weights". In each, `references` is the
            same distance between honest retrains.
        internals: For forgotten classes: "relearn_steps", "anamnesis_index", "probe_accuracy", "feature_change" and
            "inversion_similarity". Of several classes, the one that is worst beside the references is shown.
        forgetting: The NeurIPS 2023 "quality", "score", "ceiling" and "models".
        histogram: The counts of rows by loss.
        pictures: What inversion recovers of forgotten classes, if it was asked for.
        not_computed: For each attribute or entry that is absent, the reason.
        provenance: The request's id, the times, the models' hashes and the versions, which `record` shows.
        stand_ins: For each class label, what the sentences, the page and the JSON call it, such as "#2". It is not
            saved, and is empty with `name_rows` or if the labels only count the classes.
    """

    @property
    def record(self) -> Record:
        """The sheet in plain words with which the page opens. Save it to file it without the rest."""
        return record_of(self)

    def to_dict(self) -> dict[str, Any]:
        """The contents of the JSON file."""
        contents = {"format_version": FORMAT_VERSION, **dataclasses.asdict(_shown(self))}
        contents["record"] = self.record.to_dict()
        del contents["stand_ins"]
        return json.loads(json.dumps(contents, allow_nan=False))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained ".html" file, or the same as ".json". If that fails, an earlier file stays whole."""
        files.write(path, page=lambda: page.single(_shown(self), self.record), contents=self.to_dict)

    def __repr__(self) -> str:
        return terminal.account(_shown(self))

    def _repr_html_(self) -> str:
        return page.framed(page.single(_shown(self), self.record))


def _shown(report: Report) -> Report:
    """As it may be written. Its sentences have the stand-ins already, but programs look its figures up by label."""
    if not (names := report.stand_ins):
        return report
    return dataclasses.replace(
        report,
        request=report.request | {"classes": [names[label] for label in report.request["classes"]]},
        class_accuracy={names[label]: figure for label, figure in report.class_accuracy.items()},
        pictures=[dataclasses.replace(each, label=names[each.label]) for each in report.pictures],
        stand_ins={name: name for name in names.values()},
    )


def save_comparison(reports: Mapping[str, Report], path: str | os.PathLike[str], *, note: str | None = None) -> None:
    """Write several methods' reports as one ".html" page, with an overview first, or as one ".json" file.

    Args:
        reports: Each under the name to show for it.
        note: A remark to put under the title, such as what the data is.
    """
    if not isinstance(reports, Mapping) or not reports:
        given = "an empty one" if isinstance(reports, Mapping) else f"a {type(reports).__name__}"
        raise InputError(f'reports must be a dict such as {{"Newton": report}}, not {given}.')
    for name, report in reports.items():
        if not isinstance(name, str) or not isinstance(report, Report):
            raise InputError(
                f"reports must map names to Reports, but it maps {name!r:.60} to a {type(report).__name__}. "
                "Use text for each name, and ju.audit.evaluate for each report."
            )

    without_labels = {name: _shown(report) for name, report in reports.items()}

    def contents() -> dict[str, Any]:
        each = {name: report.to_dict() for name, report in reports.items()}
        return {"format_version": FORMAT_VERSION, "note": note, "reports": each}

    files.write(path, page=lambda: page.comparison(without_labels, note), contents=contents)
