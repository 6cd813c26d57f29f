"""A run's reports: the progress bar, CSV, curves, previews and TensorBoard events."""

import contextlib
import logging
import time
from collections.abc import Iterator

import numpy as np
from tqdm.auto import tqdm

from kzoo.core import backend, parallel
from kzoo.core.errors import DivergedError, RunError
from kzoo.core.model import Model
from kzoo.io.files import atomic_write
from kzoo.metrics import Scores
from kzoo.training.curves import plot_curves
from kzoo.training.events import EventWriter, open_event_writer
from kzoo.training.history import History, MetricsFile
from kzoo.training.recipe import Recipe
from kzoo.training.run_directory import RunDirectory
from kzoo.training.sampling import append_scores, make_previews
from kzoo.training.stages import Stage
from kzoo.visualization import save_image

logger = logging.getLogger(__name__)

_DAY_SECONDS = 24 * 3600
_STEPS_PER_EVENT = 20
_RETRY_SECONDS = 30
_PLOT_INTERVAL_SECONDS = 30  # plotting takes as long as hundreds of a small model's steps


class RunLogger:
    """Reports on a run that has completed `len(history)` steps. Close it when the run ends."""

    def __init__(self, recipe: Recipe, directory: RunDirectory, history: History) -> None:
        self.recipe, self.directory, self.history = recipe, directory, history
        self.examples: np.ndarray | None = None  # the real images that previews use
        self._is_main_process = parallel.is_main_process()
        self._metrics_file = MetricsFile(directory.metrics_file, history)
        self._event_writer: EventWriter | None = None
        self._reported_errors: set[str] = set()
        self._last_flush_time = 0.0
        self.write_metrics()
        if self._is_main_process:
            with self._tolerate_write_errors():
                self._event_writer = open_event_writer(directory.path, len(history))
                if self._event_writer:
                    self._event_writer.purge_after(len(history))
        self._last_event_step = len(history)
        self._report_count = 0  # calls of `log_steps` in this stage
        self._last_plot_time = self._last_report_time = time.monotonic()
        self._progress_bar = tqdm(
            desc="compiling",
            total=recipe.train.steps,
            initial=len(history),
            unit="step",
            smoothing=0.05,
            mininterval=0.5,
        )

    def begin_stage(self, stage: Stage) -> None:
        logger.info(f"stage {stage.name}, to step {stage.end:,}")
        self._report_count = 0
        self._progress_bar.set_description("compiling")

    def log_steps(self) -> None:
        """Reports the steps that the history has gained since the last call."""
        step, now, bar = len(self.history), time.monotonic(), self._progress_bar
        self._report_count += 1
        if self._report_count == 1:  # exclude compilation from the throughput estimate
            bar.n = bar.last_print_n = bar.initial = step
            bar.last_print_t = bar.start_t = time.time()
            bar.set_description("training")
        elif self._report_count == backend.WARMUP_STEPS + 1:
            self._warn_about_duration((now - self._last_report_time) / (step - bar.n))
        self._last_report_time = time.monotonic()
        bar.update(step - bar.n)
        if now - self._last_flush_time > 1:
            self._last_flush_time = now
            self.write_metrics()
            means = list(self.history.compute_means(max(step - 50, 0)).items())[:2]
            bar.set_postfix_str(" ".join(f"{name}={x:.4g}" for name, x in means), refresh=False)
        self.write_events()

    def write_events(self) -> None:
        """Writes to TensorBoard the means of each complete interval of `_STEPS_PER_EVENT` steps."""
        if self._event_writer is None:
            return
        for step in range(self._last_event_step + 1, len(self.history) + 1):
            if step % _STEPS_PER_EVENT == 0 or step == self.recipe.train.steps:
                means = self.history.compute_means(self._last_event_step, step)
                with self._tolerate_write_errors():
                    self._event_writer.write_scalars(step, means)
                self._last_event_step = step

    def _warn_about_duration(self, step_seconds: float) -> None:
        days = (self.recipe.train.steps - len(self.history)) * step_seconds / _DAY_SECONDS
        if days > 1:
            advice = f" The recipe {self.recipe.smaller} is smaller." if self.recipe.smaller else ""
            logger.info(f"The estimated remaining time is {days:,.1f} days.{advice}")

    def write_metrics(self) -> None:
        """Updates `metrics.csv`."""
        if self._is_main_process:
            with self._tolerate_write_errors():
                self._metrics_file.update()

    @contextlib.contextmanager
    def _tolerate_write_errors(self) -> Iterator[None]:
        """Logs each distinct write error once, so that a locked report does not stop training."""
        try:
            yield
        except RunError as error:
            self._last_flush_time = time.monotonic() + _RETRY_SECONDS
            if str(error) not in self._reported_errors:
                self._reported_errors.add(str(error))
                logger.info(f"{error} Training continues, and the checkpoints contain all logs.")

    def log_sample_metrics(self, metrics: Scores) -> None:
        """Adds the current step's sample metrics to the history, `scores.jsonl` and the log."""
        metrics.record["step"] = step = len(self.history)
        means = metrics.get_means()
        self.history.record_logs(step, means)
        if self._is_main_process:
            with self._tolerate_write_errors():
                append_scores(self.directory.scores_file, metrics)
        summary = " ".join(f"{name}={x:.4g}" for name, x in means.items())
        logger.info(f"step {step:,}: {summary}")

    def save_curves(self) -> None:
        """Writes `curves.png`."""
        if self._is_main_process and len(self.history):
            with self._tolerate_write_errors(), atomic_write(self.directory.curves_file) as path:
                plot_curves(self.history, path)
        self._last_plot_time = time.monotonic()

    def save_curves_and_previews(self, model: Model) -> None:
        """Saves the previews of `model`, and the curves unless they were plotted recently."""
        step, count = len(self.history), self.recipe.monitor.samples
        is_last = step == self.recipe.train.steps or model.stop_training
        if is_last or time.monotonic() - self._last_plot_time > _PLOT_INTERVAL_SECONDS:
            self.save_curves()
        try:
            previews = make_previews(model, count, self.examples) if count else {}
        except DivergedError as error:  # a sampler that diverges must not stop training
            previews = {}
            logger.info(f"No previews at step {step}. {error}")
        for name, image in previews.items():
            self.save_preview(name, image, step)

    def save_preview(self, name: str, image: np.ndarray, step: int | None = None) -> None:
        """Writes `image` to `pictures/` and to TensorBoard."""
        with self._tolerate_write_errors():
            if self._is_main_process:
                save_image(self.directory.get_preview_path(name, step), image)
            if self._event_writer:
                self._event_writer.write_image(step or 0, name, image)

    def close(self) -> None:
        self._progress_bar.close()
        if self._event_writer:
            with self._tolerate_write_errors():
                self._event_writer.close()
