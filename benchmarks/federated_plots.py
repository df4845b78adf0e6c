"""The tables and the figure of docs/results/federated.md, from the results of `benchmarks.federated`.

Run: python -m benchmarks.federated_plots
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.record import RESULTS

RUNS = {
    "ResNet-18": "federated_cifar10_resnet",
    "VGG-11": "federated_cifar10_vgg",
    "Two-layer CNN": "federated_fashion",
}
REQUESTS = {"one class": [9], "two classes": [0, 9]}
PICTURE = Path(__file__).parents[1] / "docs" / "results" / "federated.png"
HEADINGS = (
    "Method",
    "Class",
    "Others",
    "Largest gap",
    "Rounds",
    "Fewer",
    "Seconds",
    "MB",
    "Attack",
    "Relearn",
    "Status",
)


def line(title: str, row: dict[str, Any], retrained: dict[str, Any], classes: list[int]) -> list[str]:
    gap = np.delete(np.subtract(row["by_class"], retrained["by_class"]), classes)
    rounds, needed = row.get("rounds"), retrained["rounds_to_within_2"]
    return [
        title + (" †" if row.get("edits_output_layer") else ""),
        f"{100 * row['class_accuracy']:.1f}",
        f"{100 * row['accuracy']:.1f}",
        f"{100 * np.abs(gap).max():.1f}" if gap.any() else "",
        f"{rounds} ({needed})" if row is retrained else str(rounds or ""),
        f"{needed / rounds:.1f}×" if rounds and row is not retrained else "",
        f"{row['seconds']:.0f}" if "seconds" in row else "",
        f"{row['bytes'] / 1e6:,.0f}" if "bytes" in row else "",
        f"{row['attack_accuracy']:.2f}" if "attack_accuracy" in row else "",
        f"{'' if row['relearned'] else '> '}{row['relearn_steps']}" if "relearned" in row else "",
        row.get("status", ""),
    ]


def table(parts: dict[str, Any]) -> str:
    lines = [list(HEADINGS), ["---"] * len(HEADINGS)]
    for request, classes in REQUESTS.items():
        rows = parts[request]
        lines.append([f"**{request.capitalize()}**", *[""] * (len(HEADINGS) - 1)])
        lines += [line(title, row, rows["retraining"], classes) for title, row in rows.items()]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def plot(runs: dict[str, dict[str, Any]]) -> None:
    figure = Figure(figsize=(14, 6.5), layout="constrained")
    grid = figure.subplots(2, len(runs) + 1, sharey=False)
    colours = {title: f"C{at}" for at, title in enumerate(next(iter(runs.values()))["one class"])}
    biased = {float(name.split()[1]): rows for name, rows in runs["VGG-11"].items() if name.startswith("bias")}
    # The run itself is the middle point.
    biased = dict(sorted((biased | {0.5: runs["VGG-11"]["one class"]}).items()))
    for axes, (key, label) in zip(
        grid, {"accuracy": "Other classes", "class_accuracy": "Forgotten class"}.items(), strict=True
    ):
        for ax, (network, parts) in zip(axes, runs.items(), strict=False):
            for title, row in parts["one class"].items():
                # A method with no rounds is one point.
                history = row.get("history") or [{"round": 0, key: row[key]}]
                points = [each["round"] for each in history], [100 * each[key] for each in history]
                ax.plot(*points, marker="o", markersize=3 if len(history) > 2 else 7, color=colours[title], label=title)
            ax.set(xscale="symlog", xlabel="Rounds", title=network, xlim=(-0.2, None))
        for title in next(iter(biased.values())):
            axes[-1].plot(
                list(biased), [100 * rows[title][key] for rows in biased.values()], "o-", color=colours[title]
            )
        axes[-1].set(xlabel="Client bias", title="VGG-11, at the end")
        axes[0].set_ylabel(f"{label}: accuracy (%)")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=len(colours))
    figure.savefig(PICTURE, dpi=90)


def main() -> None:
    runs = {name: json.loads((RESULTS / f"{stem}.json").read_text())["parts"] for name, stem in RUNS.items()}
    plot(runs)
    for name, parts in runs.items():
        print(f"### {name}\n\n{table(parts)}\n")


if __name__ == "__main__":
    main()
