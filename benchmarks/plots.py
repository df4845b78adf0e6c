"""The plots of the scaling curves and of the kernels."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks import units

AXES = {
    "rows": "Rows",
    "features": "Features",
    "parameters": "Parameters",
    "request": "Rows in the request",
    "shards": "Shards",
    "devices": "Devices",
}
_BLUE, _ORANGE, _RED = "#0072b2", "#e69f00", "#c1272d"


def draw(results: Mapping[str, Any], folder: Path) -> None:
    """Each plot that these results allow. One that they do not is removed, as it would show other results."""
    for name, plot in (("scaling", scaling), ("kernels", kernels)):
        if any(each.partition("_")[0] == name for each in results):
            plot(results).savefig(folder / f"{name}.png", dpi=110, metadata={"Software": None})
        else:
            (folder / f"{name}.png").unlink(missing_ok=True)


def crossing(curve: Mapping[str, Any]) -> str:
    """Where retraining's median is the lower one, and whether the samples leave that in doubt."""
    if not (lost := _lost(curve["points"])):
        return "Retraining never wins in this range"

    def place(point: Any) -> str:
        if point["speed_up"] is None:
            return f"{point['value']:,} (the method failed)"
        clear = point["retrain"]["spread"][1] < point["unlearn"]["spread"][0]
        return f"{point['value']:,}" + ("" if clear else " (spreads overlap)")

    return f"Retraining wins at {', '.join(map(place, lost))}"


def _lost(points: list[Any]) -> list[Any]:
    return [point for point in points if point["speed_up"] is None or point["speed_up"] < 1]


def scaling(results: Mapping[str, Any]) -> Figure:
    figure = Figure(figsize=(13, 8.5), layout="constrained")
    for panel, (axis, label) in zip(figure.subplots(2, 3).flat, AXES.items(), strict=True):
        if (curve := results.get(f"scaling_{axis}")) is None:
            panel.set(xticks=[], yticks=[], title="Not run", xlabel=label)
        else:
            _curve(panel, curve, label)
    figure.suptitle("Warm calls: the median, and a band from the quickest to the slowest. Crosses are first calls.")
    return figure


def _curve(panel: Any, curve: Mapping[str, Any], label: str) -> None:
    points = curve["points"]
    values = [point["value"] for point in points]
    for side, colour in (("unlearn", _BLUE), ("retrain", _ORANGE)):
        timings = [point[side] for point in points]
        panel.plot(values, [each["median"] for each in timings], "o-", color=colour, label=side)
        panel.plot(values, [each["first"] for each in timings], "x", color=colour, alpha=0.6)
        panel.fill_between(values, *np.transpose([each["spread"] for each in timings]), color=colour, alpha=0.2)
    if lost := [(point["value"], point["unlearn"]["median"]) for point in _lost(points)]:
        panel.plot(*np.transpose(lost), "o", markersize=15, fillstyle="none", color=_RED, label="retraining wins")
    panel.set(xscale="log", yscale="log", ylabel="Seconds")
    panel.set_xticks(values, [f"{value:,}" for value in values], fontsize=8)
    panel.set_xticks([], minor=True)
    panel.set_xlabel("\n".join([label, *textwrap.wrap(curve["setting"], 54)]), fontsize=8.5)
    panel.set_title(textwrap.fill(crossing(curve), 48), fontsize=10, color=_RED if lost else "black")
    panel.legend(fontsize=8)


def kernels(results: Mapping[str, Any]) -> Figure:
    rows, figure = results["kernels"]["kernels"][::-1], Figure(figsize=(9, 3.6), layout="constrained")
    panel = figure.subplots()
    colours = [_ORANGE if row["bound_by"] == "memory" else _BLUE for row in rows]
    bars = panel.barh([row["name"] for row in rows], [100 * row["share"] for row in rows], color=colours)
    panel.bar_label(bars, [units.percent(row["share"]) for row in rows], padding=3)
    panel.set_xlim(0, max(100, *(112 * row["share"] for row in rows)))
    panel.set_xlabel("Share of the measured matrix-product rate, %. Orange is bound by memory.")
    return figure
