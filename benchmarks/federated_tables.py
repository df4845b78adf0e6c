"""The tables of docs/results/federated.md. Each follows a comment that names it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from benchmarks.markdown import with_table
from benchmarks.record import ROOT

PAGE = ROOT / "docs" / "results" / "federated.md"
_TITLES = {
    "retrain": "Retrain",
    "second retrain": "Retrain, another seed",
    "default": "**The default**",
    "short retrain": "Short retrain",
    "short retrain, shrunk": "Short retrain, shrunk weights",
    "pruning": "Pruning (the paper)",
    "random channels": "Random channels",
    "fine-tuning": "Fine-tuning alone",
    "output reset": "Output reset alone",
}
_RETRAINS = "retrain", "second retrain"
_Table = Iterator[Sequence[str]]


def page(results: Mapping[str, Any]) -> str:
    cifar, fashion = (results[f"federated_{task}"]["parts"] for task in ("cifar10", "fashion"))
    probes = {
        "ResNet-18, trained layers": cifar["pruning alone"],
        "ResNet-18, every layer": cifar.get("pruning alone, every layer"),
        "Two-layer CNN": fashion["pruning alone"],
    }
    text = PAGE.read_text(encoding="utf-8")
    for name, rows in {
        "CIFAR-10": _methods(cifar),
        "Fashion-MNIST": _methods(fashion),
        "channels": _cut(probes),
    }.items():
        text = with_table(text, name, rows)
    return text


def forgotten(parts: Mapping[str, Any]) -> list[int]:
    """The classes whose last part has finished, in the order in which they began."""
    begun = [int(name.split(":")[0]) for name in parts if name.endswith(": retrain")]
    return [label for label in begun if f"{label}: audit of pruning" in parts]


def points_lost(parts: Mapping[str, Any], label: int, name: str) -> float:
    """On the remaining classes, beside the mean of the two retrains."""
    ours, *theirs = (np.delete(parts[f"{label}: {each}"]["by_class"], label).mean() for each in (name, *_RETRAINS))
    return float(100 * (np.mean(theirs) - ours))


def _methods(parts: Mapping[str, Any]) -> _Table:
    """A cell has a figure for each forgotten class."""
    yield (
        "Method",
        "Rounds",
        "Fewer",
        "Fewer, early stop",
        "Class",
        "Others",
        "Largest gap",
        "Relearn",
        "Status",
        "Audit",
    )
    for name, title in _TITLES.items():
        yield title, *map(_joined, zip(*(_cells(parts, label, name) for label in forgotten(parts)), strict=True))


def _cells(parts: Mapping[str, Any], label: int, name: str) -> Sequence[str]:
    row, retrain = parts[f"{label}: {name}"], parts[f"{label}: retrain"]
    rounds, near, others = row["rounds"], row.get("rounds_to_within_2"), np.delete(row["by_class"], label)
    gap = np.abs(others - np.delete(retrain["by_class"], label)).max()
    soonest = min(parts[f"{label}: {each}"]["rounds_to_within_2"] for each in _RETRAINS)
    return (
        f"{rounds} ({near})" if near else str(rounds),
        *(f"{theirs / rounds:.1f}×" if rounds and not near else "" for theirs in (retrain["rounds"], soonest)),
        f"{100 * row['by_class'][label]:.1f}",
        f"{100 * others.mean():.1f}",
        "" if row is retrain else f"{100 * gap:.1f}",
        f"{'' if row['relearned'] else '> '}{row['relearn_steps']}",
        *(f"`{word}`" if word else "" for word in (row.get("status"), _verdict(parts, label, name))),
    )


def _verdict(parts: Mapping[str, Any], label: int, name: str) -> str | None:
    return parts.get(f"{label}: audit of {name}", {}).get("verdict")


def _cut(probes: Mapping[str, Any]) -> _Table:
    yield "Network", "Pruned", "Class, TF-IDF", "Class, random", "Others, TF-IDF", "Others, random"
    for title, probe in filter(all, probes.items()):
        labels = list(probe["ratios"][0]["tf_idf"])
        unpruned: Any = {"ratio": 0, "tf_idf": dict.fromkeys(labels, probe["unpruned"]), "random": [probe["unpruned"]]}
        for row in (unpruned, *probe["ratios"]):
            sides = [(int(label), (row["tf_idf"][label], np.mean(row["random"], axis=0))) for label in labels]
            figures = (
                [*(each[label] for each in both), *(np.delete(each, label).mean() for each in both)]
                for label, both in sides
            )
            cells = (" / ".join(f"{100 * each:.0f}" for each in column) for column in zip(*figures, strict=True))
            yield "" if row["ratio"] else title, f"{100 * row['ratio']:g} %", *cells


def _joined(cells: Iterable[str]) -> str:
    each = list(cells)
    return each[0] if len(set(each)) == 1 else " / ".join(each)
