"""Plots of a sparse network."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from keras import ops
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

from kzoo.pruning.kernels import Kernel
from kzoo.visualization import render_figure

_BLUE, _ORANGE = "#1f6f8b", "#d98e32"
_BIN_COUNT = 201
_PANEL_WIDTH = 2 * _BIN_COUNT
_MARGIN, _ROW_HEIGHT = 60, 16  # in pixels


def plot_kernels(kernels: Sequence[Kernel], masks: Iterable[np.ndarray]) -> np.ndarray:
    """Plots histograms of the retained and the pruned weights, and the density of each kernel.

    It draws with Pillow, since one Matplotlib figure takes as long as 200 steps of a small network.
    """
    pairs = [(ops.convert_to_numpy(k.variable), m) for k, m in zip(kernels, masks, strict=True)]
    height = max(260, _ROW_HEIGHT * len(kernels))
    panels = _draw_histograms(pairs, height), _draw_densities(kernels, pairs, height)
    return np.hstack([np.asarray(panel) for panel in panels])


def _draw_histograms(pairs: list[tuple[np.ndarray, np.ndarray]], height: int) -> Image.Image:
    limit = max(float(np.abs(np.nan_to_num(x, posinf=0, neginf=0)).max()) for x, _ in pairs) or 1.0
    ticks = [f"{x:.2g}" for x in np.linspace(-limit, limit, 5)]
    image, draw = _make_panel(_MARGIN, height, "histogram of the weights before pruning", ticks)
    decades = len(str(sum(x.size for x, _ in pairs)))

    def get_y(count: float) -> float:  # the axis starts at half a weight
        return height * (1 - math.log10(2 * count) / (decades + math.log10(2)))

    for decade in range(decades):
        draw.text((_MARGIN - 4, get_y(10**decade)), f"{10**decade:,}", "black", anchor="rm")
    for row, (label, color) in enumerate([("retained", _BLUE), ("pruned", _ORANGE)]):
        values = (x[mask == (label == "retained")] for x, mask in pairs)
        counts = np.sum([np.histogram(x, _BIN_COUNT, (-limit, limit))[0] for x in values], axis=0)
        for index in np.flatnonzero(counts).tolist():
            left = _MARGIN + 2 * index
            draw.rectangle((left, get_y(counts[index]), left + 1, height), f"{color}b0")
        draw.text((_MARGIN + 8, 6 + row * _ROW_HEIGHT), label, color)
    return image


def _draw_densities(
    kernels: Sequence[Kernel], pairs: list[tuple[np.ndarray, np.ndarray]], height: int
) -> Image.Image:
    names = ["/".join(kernel.path) for kernel in kernels]
    left, row_height = 7 * max(map(len, names)) + 12, height / len(kernels)
    image, draw = _make_panel(left, height, "weights retained (%)", ["0", "25", "50", "75", "100"])
    for row, (name, (_, mask)) in enumerate(zip(names, pairs, strict=True)):
        top, bottom = (row + 0.1) * row_height, (row + 0.9) * row_height
        draw.rectangle((left, top, left + _PANEL_WIDTH * mask.mean(), bottom), _BLUE)
        draw.text((left - 4, (top + bottom) / 2), name, "black", anchor="rm")
    return image


def _make_panel(
    left: int, height: int, label: str, ticks: list[str]
) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    """Returns an image with a frame that starts at `left`, and an evenly divided x axis."""
    image = Image.new("RGB", (left + _PANEL_WIDTH + 20, height + 42), "white")
    draw = ImageDraw.Draw(image, "RGBA")
    draw.font = ImageFont.load_default(12)
    draw.rectangle((left, 0, left + _PANEL_WIDTH, height), outline="black")
    for x, tick in zip(np.linspace(left, left + _PANEL_WIDTH, len(ticks)), ticks, strict=True):
        draw.line((x, height, x, height + 3), "black")
        draw.text((x, height + 5), tick, "black", anchor="ma")
    draw.text((left + _PANEL_WIDTH / 2, height + 22), label, "black", anchor="ma")
    return image, draw


def plot_sparsity_curves(
    metric_name: str, curves: Mapping[str, Mapping[float, float]]
) -> np.ndarray:
    """Plots a metric against −log₂(1 − sparsity). `curves` maps labels to values by sparsity."""
    figure = Figure(figsize=(6.4, 4), dpi=100, layout="constrained")
    axes = figure.subplots()
    for (label, points), color in zip(curves.items(), (_BLUE, _ORANGE), strict=False):
        sparsities = np.array(sorted(points))
        ticks = -np.log2(1 - sparsities)
        axes.plot(ticks, [points[x] for x in sparsities], "o-", color=color, label=label)
        axes.set_xticks(ticks, [f"{100 * x:.4g}" for x in sparsities])
    axes.set(xlabel="sparsity (%)", ylabel=metric_name)
    axes.grid(alpha=0.3)
    axes.legend()
    return render_figure(figure)
