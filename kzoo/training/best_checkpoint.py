"""Resolving `train.best_checkpoint_by` before the first step."""

import logging
from collections.abc import Sequence

from keras.callbacks import Callback

from kzoo.callbacks.examiner import Examiner
from kzoo.callbacks.monitors import adds_logs
from kzoo.core.config import make_unknown_name_error
from kzoo.core.errors import ConfigError
from kzoo.core.metric_modes import SAMPLE_METRIC_PREFIXES, infer_mode
from kzoo.data.membership import compute_split_fingerprint
from kzoo.io.checkpoints import Criterion
from kzoo.metrics.comparison import format_sample_count
from kzoo.training.recipe import Recipe

logger = logging.getLogger(__name__)


def resolve_criterion(
    recipe: Recipe, examiner: Examiner, callbacks: Sequence[Callback], previous: Criterion | None
) -> Criterion:
    """Returns the criterion that selects the best checkpoint of the run.

    The last stage's `examiner` validates once, to list its logs. `previous` is the criterion of a
    resumed run. An unknown metric or direction raises `ConfigError`.
    """
    monitor, mode = recipe.train.best_checkpoint_by, recipe.train.best_checkpoint_mode
    dataset, names = examiner.dataset, list(examiner.model.log_names())
    fingerprint = compute_split_fingerprint(dataset.held_out, dataset.classes)
    resolved_mode = infer_mode(monitor) if mode == "auto" else mode
    if resolved_mode is None and previous is not None and previous.monitor == monitor:
        resolved_mode = previous.mode

    criterion = Criterion(monitor, resolved_mode or "min", fingerprint)
    was_validated = bool(fingerprint) and previous == criterion
    if not (monitor in names or was_validated or _is_sample_metric(monitor, recipe)):
        validation_names = list(examiner.validate())
        if monitor.startswith("val_") and not validation_names and resolved_mode:
            name = monitor.removeprefix("val_")
            name, mode = (name, resolved_mode) if name in names else ("loss", "min")
            logger.info(f"Without validation, the best step is chosen by the training {name}.")
            return Criterion(name, mode, fingerprint)
        if monitor not in validation_names and not any(map(adds_logs, callbacks)):
            names += validation_names
            raise make_unknown_name_error("train.best_checkpoint_by", monitor, names)
    if resolved_mode is None:
        raise ConfigError(
            f"Cannot infer whether train.best_checkpoint_by={monitor!r} is minimized or maximized. "
            "Check its name, or set train.best_checkpoint_mode to 'min' or 'max'."
        )
    return criterion


def _is_sample_metric(name: str, recipe: Recipe) -> bool:
    count = recipe.monitor.fid_samples
    suffix = f"_{format_sample_count(count)}"
    return bool(count) and name.startswith(SAMPLE_METRIC_PREFIXES) and name.endswith(suffix)
