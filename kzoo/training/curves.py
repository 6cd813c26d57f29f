"""Plotting a run's logs."""

import math
import re
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from kzoo.training.history import History

_MAX_POINTS = 200
_MAX_LINES = 8
_COLUMNS = 3


def plot_curves(history: History, path: Path) -> None:
    """Saves a panel of window means for each log. Numbered logs such as `name_0` share a panel."""
    panels: dict[str, list[str]] = {}
    for name in history.names:
        if not np.isnan(history[name]).all():
            stem = re.sub(r"_\d+$", "", name)
            panels.setdefault(stem if f"{stem}_0" in history.names else name, []).append(name)
    rows = math.ceil(len(panels) / _COLUMNS)
    figure = Figure(figsize=(12, 2.6 * rows))
    figure.subplots_adjust(0.06, 0.2 / rows, 0.98, 1 - 0.12 / rows, 0.24, 0.4)
    for index, (title, names) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, _COLUMNS, index)
        names = names[:: math.ceil(len(names) / _MAX_LINES)]
        colors = matplotlib.colormaps["viridis"](np.linspace(0.1, 0.9, len(names)))
        for name, color in zip(names, colors, strict=True):
            # A numbered log is 0 when the batch has no example with that number.
            steps, means = _compute_window_means(history[name], skip_zeros=name != title)
            marker, label = "." if len(steps) < 30 else None, name[len(title) + 1 :]
            axes.plot(steps, means, color=color, linewidth=1, marker=marker, label=label)
        axes.set_title(title, fontsize=10, parse_math=False)
        axes.set_xlabel("step" if index > len(panels) - _COLUMNS else "")
        axes.tick_params(labelsize=8)
        axes.grid(alpha=0.3)
        if len(names) > 1:
            axes.legend(fontsize=7, ncols=2)
    figure.savefig(path, dpi=90)


def _compute_window_means(values: np.ndarray, skip_zeros: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean step and the mean value of each window that has finite `values`."""
    steps = np.arange(1, len(values) + 1)
    starts = np.arange(0, len(values), math.ceil(len(values) / _MAX_POINTS))
    is_valid = np.isfinite(values) & (values != 0) if skip_zeros else np.isfinite(values)
    counts, step_sums, value_sums = (
        np.add.reduceat(np.where(is_valid, x, 0), starts) for x in (1, steps, values)
    )
    nonempty = counts > 0
    return step_sums[nonempty] / counts[nonempty], value_sums[nonempty] / counts[nonempty]
