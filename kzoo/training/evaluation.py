"""Evaluating a run's checkpoints, on held-out examples and by sample metrics."""

import contextlib
import csv
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kzoo.callbacks.examiner import EvaluationResult, build_examiner
from kzoo.core import parallel
from kzoo.core.errors import DataError, DivergedError, WeightsError
from kzoo.core.state import restore_values
from kzoo.data.source_parser import validate_unambiguous
from kzoo.io.files import atomic_write, escape_csv_cell
from kzoo.metrics import Scores
from kzoo.training.events import open_event_writer
from kzoo.training.recipe import Recipe
from kzoo.training.run_data import DataRecord, load_evaluation_data
from kzoo.training.sampling import append_scores, build_sample_metric, make_previews
from kzoo.visualization import save_image, validate_grid_size

logger = logging.getLogger(__name__)


class Evaluator:
    """Evaluates checkpoints of one run, and loads the data, model and reference only once."""

    def __init__(
        self, trained: Recipe, data: DataRecord, overrides: Mapping[str, Any], use_raw_weights: bool
    ) -> None:
        validate_unambiguous(overrides.get("data.source"))
        self.recipe = recipe = trained.override(overrides).resolved()
        self._overrides = {field: recipe.flatten().get(field, x) for field, x in overrides.items()}
        validate_grid_size(recipe.monitor.samples, recipe.model.image_shape, "monitor.samples")
        self._training_model = recipe.build(compile=False)
        has_ema = self._training_model.average is not None
        self._uses_ema = has_ema and not use_raw_weights
        self.model = self._training_model.averaged()
        self.model.compile("sgd", micro_batch_size=recipe.train.micro_batch_size)

        dataset, split_name, is_training_source = load_evaluation_data(trained, recipe, data)
        for message in dataset.messages:
            logger.warning(f"{recipe.data.source}: {message}")
        dataset = recipe.model.prepare_data(dataset, recipe.train.seed)
        assert dataset.held_out is not None
        self._held_out = dataset.held_out
        self._examiner = build_examiner(self.model, dataset, recipe.train.batch_size)
        # A checkpoint's data-dependent state is that of the EMA weights, if there are any.
        self._examiner.has_training_data = is_training_source or (has_ema and use_raw_weights)
        source, count = str(recipe.data.source), len(self._held_out)
        self._data_summary = {"source": source, "split": split_name, "count": count}
        if dataset.classes and recipe.model.class_count:
            self._data_summary["classes"] = list(dataset.classes)
        try:
            self._sample_metric = build_sample_metric(recipe, dataset, self.model)
        except WeightsError as error:
            if any(field.startswith("monitor.fid") for field in overrides):
                raise
            self._sample_metric = None
            logger.warning(f"Sample metrics are disabled. {error}")
        if not (self._held_out or self._sample_metric):
            raise DataError(
                f"{recipe.data.source} contains no example that the run held out or has not seen. "
                "Set `data.source` to other examples."
            )

    def evaluate(self, step: int, values: list[np.ndarray]) -> tuple[Scores, EvaluationResult]:
        """Returns the held-out and sample metrics of a checkpoint, and the examiner's result."""
        restore_values(self._training_model.variables, values, "model")
        self.model.set_weights(self._training_model.plain_weights(self._uses_ema))
        result = self._examiner.examine() if self._held_out else EvaluationResult({})
        sample_metrics = Scores({})
        if self._sample_metric:
            with _tolerate_divergence(step, "sample metrics"):
                sample_metrics = self._sample_metric()
        record = {
            "step": step,
            "weights": "averaged" if self._uses_ema else "raw",
            "changes": self._overrides,
            "data": self._data_summary,
        }
        return Scores(result.scores | sample_metrics, record | sample_metrics.record), result

    def write_report(self, step: int, values: list[np.ndarray], directory: Path) -> Scores:
        """Returns a checkpoint's metrics, and writes them, previews and tables to `directory`."""
        metrics, result = self.evaluate(step, values)
        images, weights = result.pictures, metrics.record["weights"]
        if count := self.recipe.monitor.samples:
            examples = self._held_out.read_evenly_spaced(count) if self._held_out else None
            with _tolerate_divergence(step, "previews"):
                images |= make_previews(self.model, count, examples)
        if not parallel.is_main_process():
            return metrics
        append_scores(directory / "scores.jsonl", metrics)
        for name, image in images.items():
            save_image(directory / f"{name}-{weights}-{step:07d}.png", image)
        for name, rows in result.tables.items():
            _save_table(directory / f"{name}-{weights}-{step:07d}.csv", rows)
        if writer := open_event_writer(directory, step):
            with contextlib.closing(writer):
                scalars = {f"{weights}/{name}": value for name, value in metrics.items()}
                writer.write_scalars(step, scalars)
                for name, image in images.items():
                    writer.write_image(step, f"{weights}/{name}", image)
        return metrics


def _save_table(path: Path, rows: list[dict[str, Any]]) -> None:
    with atomic_write(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list({column: None for row in rows for column in row}))
        writer.writeheader()
        for row in rows:
            writer.writerow({column: _format_cell(value) for column, value in row.items()})


def _format_cell(value: Any) -> Any:
    value = " ".join(value) if isinstance(value, list) else value
    return escape_csv_cell(value) if isinstance(value, str) else value


@contextlib.contextmanager
def _tolerate_divergence(step: int, output_name: str) -> Iterator[None]:
    try:
        yield
    except DivergedError as error:
        logger.warning(f"No {output_name} at step {step}. {error}")
