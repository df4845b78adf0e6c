"""Warnecke's figure: each method's change in holdout loss against the retrain's."""

import math
from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from jaxunlearn.experiment.config.methods import NO_UPDATE


def loss_change_figure(losses: Mapping[str, np.ndarray]) -> Figure:
    """A panel a method, a point a row. The retrain comes last. Without pyplot it needs no display and no backend."""
    *titles, retrain = losses
    down = math.ceil(len(titles) / 3)
    across = math.ceil(len(titles) / down)
    figure = Figure(figsize=(max(3.6 * across, 7.2), 3.3 * down + 0.8), layout="constrained")
    with np.errstate(invalid="ignore"):
        changes = {title: values - losses[NO_UPDATE] for title, values in losses.items()}
    for number, title in enumerate(titles, 1):
        axes = figure.add_subplot(down, across, number)
        finite = np.isfinite(changes[retrain]) & np.isfinite(changes[title])
        x, y = changes[retrain][finite], changes[title][finite]
        axes.scatter(x, y, s=9, alpha=0.6, linewidths=0)
        # The same range on both axes keeps the diagonal at 45 degrees, and clips no point.
        axes.update_datalim(np.column_stack([y, x]))
        axes.axline((0, 0), slope=1, color="0.6", linewidth=0.8, zorder=0)
        axes.set_box_aspect(1)
        axes.locator_params(nbins=5)
        note = "" if finite.all() else f"\n{np.sum(~finite):,} rows with infinite loss left out"
        axes.set_title(title + note, fontsize=10, parse_math=False)
    figure.suptitle("Change in each holdout row's loss. On the diagonal, a method matches the retrain.", fontsize=11)
    figure.supxlabel("change after retraining", fontsize=10)
    figure.supylabel("change after the method", fontsize=10)
    return figure
