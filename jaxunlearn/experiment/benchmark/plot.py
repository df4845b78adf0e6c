"""Times and speed-ups on logarithmic axes, at the width of a paper's page."""

import io
import os
from collections import defaultdict
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib import ticker
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxunlearn.checkpoint.staging import replace_file
from jaxunlearn.core.errors import InputError
from jaxunlearn.experiment.benchmark.point import Record

# The first of these that varies is the x axis. Each combination of the others has a row of panels.
_AXES = {"rows": "Training rows", "request": "Rows in the request", "mesh": "Mesh"}
# Okabe and Ito's, which colour-blind readers can tell apart. The markers serve in black and white.
_COLOURS, _MARKERS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"), "o^Dv<>p"
# Publishers refuse the Type 3 fonts of the default, and a label is the user's text.
_STYLE: Any = {"font.size": 9, "pdf.fonttype": 42, "ps.fonttype": 42, "text.parse_math": False, "savefig.dpi": 300}


def save(records: list[Record], path: str | os.PathLike[str]) -> Figure:
    if not records:
        raise InputError("No point has finished, so there is nothing to plot.")
    suffix = Path(path).suffix.lower() if isinstance(path, str | os.PathLike) else None
    if suffix not in (".png", ".pdf", ".svg", ".eps"):
        raise InputError(f'path must be a file name that ends in ".png", ".pdf", ".svg" or ".eps", not {path!r}.')
    with mpl.rc_context(_STYLE):
        figure = _figure(records)
        figure.savefig(content := io.BytesIO(), format=suffix[1:])
    try:
        replace_file(Path(path).expanduser(), content.getvalue())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose a file in a folder that exists.") from error
    return figure


def _figure(records: list[Record]) -> Figure:
    axis, *others = [key for key in _AXES if len({each[key] for each in records}) > 1] or ["rows"]
    groups = defaultdict(list)
    for each in records:
        groups[tuple(each[key] for key in others)].append(each)
    baselines = {each["method"] for each in records if each["baseline"]}
    looks = zip(cycle(_COLOURS), cycle(_MARKERS))
    styles: dict[str, Any] = {}
    for label in dict.fromkeys(each["method"] for each in records):
        colour, marker = ("0.15", "s") if {label} == baselines else next(looks)
        styles[label] = {"color": colour, "marker": marker, "markersize": 4.5, "linewidth": 1.3}
    figure = Figure(figsize=(7, 2.6 * len(groups) + 0.5), layout="constrained")
    panels = figure.subplots(len(groups), 2, sharey="col", squeeze=False)
    for (times, ratios), own in zip(panels, groups.values(), strict=True):
        _draw(times, ratios, own, axis, styles)
        times.set_title("; ".join(_title(key, own) for key in others), loc="left", fontsize=9)
    figure.legend(handles=_legend(records, styles), loc="outside upper center", ncols=4, frameon=False)
    return figure


def _draw(times: Any, ratios: Any, records: list[Record], axis: str, styles: dict[str, Any]) -> None:
    places = _places(records, axis)
    for label, style in styles.items():
        own = sorted((each for each in records if each["method"] == label), key=lambda each: places[each[axis]][0])
        x, colour = [places[each[axis]][0] for each in own], style["color"]
        # A point that failed is a gap in its line.
        times.plot(x, [each["speedup"] and each["seconds"] for each in own], label=label, **style)
        if not all(each["baseline"] for each in own):
            ratios.plot(x, [each["speedup"] for each in own], label=label, **style)
        for at, each in zip(x, own, strict=True):
            if each["spread"]:
                times.plot([at, at], each["spread"], color=colour, marker="_", linewidth=0.8, markersize=7)
                times.plot(at, each["first_seconds"], **style | {"fillstyle": "none", "markeredgewidth": 0.7})
            if each["seconds"] and not each["speedup"]:
                times.plot(at, each["seconds"], "x", color=colour, markersize=7, label="failed")
    ratios.axhline(1, color="0.15", linewidth=0.8, linestyle="--")
    ratios.update_datalim([(1, 0.8), (1, 1.25)], updatex=False)
    numeric = all(text is None for _, text in places.values())
    for panel, label, unit in ((times, "Time (s)", ""), (ratios, "Speed-up over retraining", "×")):
        panel.set(xlabel=_AXES[axis], ylabel=label, xscale="log" if numeric else "linear", yscale="log")
        panel.set_xticks([at for at, _ in places.values()], [text or _short(at) for at, text in places.values()])
        panel.set_xticks([], minor=True)
        low, high = min(at for at, _ in places.values()), max(at for at, _ in places.values())
        panel.set_xlim((low / 1.4, high * 1.4) if numeric else (low - 0.4, high + 0.4))
        bottom, top = panel.get_ylim()
        steps = (1,) if top > 300 * bottom else (1, 2, 5) if top > 15 * bottom else (1, 1.5, 2, 3, 5, 7)
        panel.yaxis.set_major_locator(ticker.LogLocator(subs=steps))
        panel.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}" + unit))
        panel.yaxis.set_minor_formatter(ticker.NullFormatter())
        panel.grid(color="0.9", linewidth=0.6)
        panel.spines[["top", "right"]].set_visible(False)


def _places(records: list[Record], axis: str) -> dict[Any, tuple[int, str | None]]:
    """For each value of the axis, where it stands; and its name, unless it stands at its own number."""
    if axis == "mesh":
        names = dict.fromkeys(each["mesh"] for each in records)
        return {name: (at, (name or "none").replace(", ", "\n")) for at, name in enumerate(names)}
    sizes = {each[axis]: each["rows" if axis == "rows" else "request_rows"] for each in records}
    if len(set(sizes.values())) < len(sizes):
        return {number: (number, f"{size:,}\n(request {number})") for number, size in sizes.items()}
    return {value: (size, None) for value, size in sizes.items()}


def _short(count: int) -> str:
    return f"{count / 1e6:.3g}M" if count >= 999_500 else f"{count / 1e3:.3g}k" if count >= 1000 else str(count)


def _title(key: str, records: list[Record]) -> str:
    if key == "mesh":
        return f"Mesh: {records[0]['mesh'] or 'none'}"
    sizes = sorted(each["request_rows"] for each in records)
    return f"Request {records[0]['request']}: {' to '.join(dict.fromkeys([f'{sizes[0]:,}', f'{sizes[-1]:,}']))} rows"


def _legend(records: list[Record], styles: dict[str, Any]) -> list[Line2D]:
    handles = []
    for label, style in styles.items():
        statuses = {each["status"] for each in records if each["method"] == label}
        caveats = ", ".join(sorted(statuses & {"unchecked", "unsupported", "error"}))
        handles.append(Line2D([], [], label=f"{label} ({caveats})" if caveats else label, **style))
    key: Any = {"color": "0.4", "linestyle": "none"}
    if any(each["spread"] for each in records):
        handles.append(Line2D([], [], marker="o", markersize=4.5, fillstyle="none", label="first call", **key))
    if any(each["seconds"] and not each["speedup"] for each in records):
        handles.append(Line2D([], [], marker="x", label="failed", **key))
    return handles
