"""Whether a metric is minimized or maximized."""

import re
from collections.abc import Iterable
from typing import Any, Literal

Mode = Literal["min", "max"]

SAMPLE_METRIC_PREFIXES = ("fid_", "fd_", "kid_", "is_", "precision_", "recall_")
"""The name prefixes of FID and the other sample metrics."""

_WORDS: dict[Mode, set[str]] = {
    "min": {
        *("loss", "error", "mse", "mae", "rmse", "l1", "crossentropy", "perplexity", "nll", "kl"),
        *("bits", "distance", "vgg", "edges", "fid", "fd", "kid"),
    },
    "max": {"accuracy", "acc", "auc", "precision", "recall", "f1", "iou", "psnr", "ssim", "is"},
}
_KERAS_DIRECTIONS: dict[str | None, Mode] = {"up": "max", "down": "min"}


def infer_mode(name: str, model: Any = None) -> Mode | None:
    """Returns the direction that `model`'s Keras metric declares, or that `name` implies.

    Returns:
        None if the direction is unknown.
    """
    for metric in _flatten_metrics(getattr(model, "metrics", ())):
        from kzoo.core.keras_internals import get_metric_direction  # `kzoo runs` needs no Keras

        direction = get_metric_direction(metric)
        if metric.name == name.removeprefix("val_") and direction in _KERAS_DIRECTIONS:
            return _KERAS_DIRECTIONS[direction]
    if name.startswith(("fd_", "kid_")):  # a user's network name follows
        return "min"
    words = set(re.findall(r"[a-z\d]+", name.lower()))
    modes = [mode for mode, known_words in _WORDS.items() if words & known_words]
    return modes[0] if len(modes) == 1 else None


def set_monitor_modes(callbacks: Iterable[Any], model: Any) -> None:
    """Resolves `mode="auto"` in Keras' callbacks, which know only the metrics of `compile`."""
    for callback in callbacks:
        if getattr(callback, "mode", None) == "auto" and hasattr(callback, "monitor_op"):
            callback.mode = infer_mode(callback.monitor, model) or "auto"


def _flatten_metrics(metrics: Iterable[Any]) -> list[Any]:
    return [inner for metric in metrics for inner in getattr(metric, "metrics", [metric])]
