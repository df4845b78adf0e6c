"""A report's charts and pictures, as data URIs. In an `img`, an SVG's styles and ids cannot reach the page.

They are made without pyplot, so they need no display and set no backend, and they hold none of a user's text.
"""

import base64
import contextlib
import io
import math
import re
from collections.abc import Iterator
from typing import cast

import matplotlib.image
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxunlearn.audit.reporting.figures import Attack, Histogram, Picture

# The style sheet's legends use the same colours.
_LINES = {"reference": ("#6b7280", (0, (3, 1.5))), "original": ("#c2701c", "-"), "unlearned": ("#1f5fa8", "-")}
_FORGET, _HOLDOUT, _MUTED = "#1f5fa8", "#cfd4db", "#5b6470"
_STYLE = {
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#aab1bb",
    "axes.labelcolor": _MUTED,
    "xtick.color": _MUTED,
    "ytick.color": _MUTED,
    "svg.fonttype": "none",  # text as text is a fraction of the size of its outlines
    "svg.hashsalt": "jaxunlearn",  # the same report gives the same bytes
}


def histogram(bins: Histogram, model: str) -> str:
    """One model's forget and holdout losses, each as a share of its rows, on the scale that all the models share."""
    shares = {
        name: {rows: np.divide(counts, max(sum(counts), 1)) for rows, counts in both.items()}
        for name, both in bins.counts.items()
    }
    tallest = max(values.max(initial=0.01) for both in shares.values() for values in both.values())
    edges = np.log10(bins.edges) if bins.logarithmic else np.asarray(bins.edges)
    with _axes(height=2.1) as axes:
        axes.stairs(shares[model]["holdout"], edges, fill=True, color=_HOLDOUT)
        axes.stairs(shares[model]["forget"], edges, color=_FORGET, linewidth=1.4)
        axes.set(xlabel="loss", ylabel="share of rows", ylim=(0, 1.05 * tallest))
        axes.locator_params(nbins=4)
        axes.yaxis.set_major_formatter(lambda share, _: _percent(share))
        if bins.logarithmic:
            axes.locator_params("x", nbins=5, integer=True)
            axes.xaxis.set_major_formatter(lambda power, _: f"{10**power:.2g}".replace("e-0", "e-"))
        return _svg(axes)


def roc(attack: Attack) -> str:
    """Log-log curves, which show the low false-positive rates where a leak matters (Carlini et al., 2022)."""
    # The axes reach only as low as the holdout rows can show.
    decades = round(-math.log10(min((rate for rate, found in attack.unlearned.tpr.items() if found), default=0.1)))
    with _axes(height=2.7) as axes:
        axes.plot([-decades, 0], [-decades, 0], color=_HOLDOUT, linewidth=1)
        for model, (colour, dashes) in _LINES.items():
            if separation := getattr(attack, model):
                # A rate of 0 is put just off the chart, so that a curve that starts late still shows its rise.
                points = np.log10(np.maximum(separation.roc, 10 ** (-decades - 0.1)))
                axes.plot(*points.T, color=colour, linestyle=dashes, linewidth=1.4)
        powers = range(-decades, 1)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks(powers, [_percent(10**power) for power in powers])
        limits = (-decades, 0.02 * decades)
        axes.set(xlabel="false-positive rate", ylabel="true-positive rate", xlim=limits, ylim=limits)
        return _svg(axes)


def picture(image: Picture) -> str:
    pixels, file = np.asarray(image.pixels, np.uint8), io.BytesIO()
    colours = np.broadcast_to(pixels, (*pixels.shape[:2], 3)).copy()
    matplotlib.image.imsave(file, colours, format="png", origin="upper")
    return _uri("image/png", file.getvalue())


@contextlib.contextmanager
def _axes(height: float) -> Iterator[Axes]:
    # From the defaults, whatever style the user has set. Fixed margins, because a layout engine draws twice.
    with matplotlib.style.context(["default", _STYLE]):
        yield Figure(figsize=(3, height)).add_axes((0.22, 0.48 / height, 0.72, 1 - 0.56 / height))


def _svg(axes: Axes) -> str:
    file = io.StringIO()
    cast(Figure, axes.figure).savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    text = file.getvalue()
    text = re.sub(r"'DejaVu Sans',[^;\"]*sans-serif", "Helvetica, Arial, sans-serif", text[text.index("<svg") :])
    # A hundredth of a point is finer than any screen or printer. Only tags are rounded, not the ticks' labels.
    text = re.sub(r"<[^>]+>", lambda tag: re.sub(r"(\.\d\d)\d+", r"\1", tag[0]), text)
    return _uri("image/svg+xml", " ".join(text.split()).encode())


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
