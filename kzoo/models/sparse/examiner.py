"""Evaluating a sparse run. Pruning applies to a copy of the network, so training is unaffected."""

import collections
import contextlib
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from kzoo.callbacks.examiner import EvaluationResult, Examiner
from kzoo.callbacks.pruning_lifecycle import preview_change
from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.core.errors import DataError
from kzoo.core.inference import iterate_predictions
from kzoo.core.state import assign_values, snapshot_values
from kzoo.data.dataset import Dataset, ImageSplit
from kzoo.data.loader import PrefetchIterator, generate_shuffled_indices
from kzoo.models.sparse.figures import plot_sparsity_curves
from kzoo.models.sparse.objective import compute_example_metrics, encode_targets
from kzoo.models.sparse.robustness import ATTACK_BOUNDS, load_corrupted_splits, take_pgd_step
from kzoo.ops.keras_overrides import compile_network_pass
from kzoo.pruning.table import sparsity_table

logger = logging.getLogger(__name__)

type Metrics = dict[str, float]


class SparseExaminer(Examiner):
    """Evaluates a `SparseClassifier` in `network`, a pruned and recalibrated copy of its network.

    Metrics with the prefix `dense_` are measured before pruning, and those with `untuned_` before
    recalibration.
    """

    def __init__(self, model: Any, dataset: Dataset, batch_size: int) -> None:
        super().__init__(model, dataset, batch_size)
        self.config = model.config
        self.network, self.pruner = model.build_evaluation_network()
        self.main_metric = "accuracy" if self.config.task == "classification" else "loss"
        self._compiled_metrics = compile_network_pass(self.network, self._compute_metrics)
        self._attack_steps = {
            norm: compile_network_pass(self.network, partial(self._take_attack_step, norm))
            for norm in ATTACK_BOUNDS
        }
        self._statistics = self.pruner.calibrator.statistics
        self._needs_recalibration = bool(self._statistics) and self.config.sparsifier != "none"
        self._recalibration_step: int | None = None

    def validate(self) -> Metrics:
        if not self.dataset.held_out:
            return {}
        metrics, main = self._evaluate_at_target(), self.main_metric
        if "accuracy" in metrics:
            metrics["error"] = 1 - metrics["accuracy"]
        names = "loss", "accuracy", "error", f"dense_{main}", f"untuned_{main}"
        return {f"val_{name}": metrics[name] for name in names if name in metrics}

    def prepare_checkpoint(self) -> None:
        step = self.model.step
        if self._needs_recalibration and self._recalibration_step != step:
            self._load_pruned_weights()
            try:
                self._recalibrate_and_store()
            except DataError as error:  # the weights must still be saved
                _copy_values(self._statistics, self.model.tuned)
                logger.info(f"Batch norm is not recalibrated at step {step}. {error}")

    def view_inference_model(self) -> contextlib.AbstractContextManager[None]:
        if self.config.sparsifier == "none":
            return contextlib.nullcontext()
        self.prepare_checkpoint()
        weights = self.model.network.weights

        def assign_inference_weights() -> None:
            self._load_pruned_weights()
            _copy_values(self.model.tuned, self._statistics)
            _copy_values(self.network.weights, weights)

        return preview_change(weights, assign_inference_weights)

    def examine(self) -> EvaluationResult:
        corrupted = load_corrupted_splits(self.config)
        metrics = self._evaluate_at_target()
        table = sparsity_table(self.network)
        total = table[-1]
        metrics |= {"sparsity": total["sparsity"], "kernel_entries": total["entries"]}
        metrics["model_sparsity"] = total["model_sparsity"]
        metrics |= self._evaluate_corruptions(corrupted) | self._evaluate_attacks()
        if corrupted and self._needs_recalibration:
            self._load_pruned_weights()
            metrics |= _add_prefix("untuned_", self._evaluate_corruptions(corrupted))

        dense = {self.main_metric: metrics[f"dense_{self.main_metric}"]}
        metrics_by_sparsity = {0.0: dense, round(total["sparsity"], 4): metrics}
        for sparsity in self.config.eval_sparsities:
            metrics_by_sparsity[sparsity] = results = self._evaluate_at(sparsity, corrupted)
            metrics |= {f"{name}@{sparsity}": value for name, value in results.items()}
        plot = self._plot_curves(metrics_by_sparsity)
        return EvaluationResult(metrics, {"curve": plot}, {"layers": table})

    def _evaluate_at_target(self) -> Metrics:
        """Returns held-out metrics, and leaves the inference weights in `network`."""
        self._load_pruned_weights(0.0)
        dense = self._evaluate_split()
        metrics = _add_prefix("dense_", dense) | {"distance": self._load_pruned_weights()}
        pruned = self._evaluate_split() if metrics["distance"] else dense
        if not self._needs_recalibration:
            return pruned | metrics
        if self.has_training_data:
            self._recalibrate_and_store()
        else:  # statistics from the evaluation images would describe a different network
            _copy_values(self.model.tuned, self._statistics)
        return self._evaluate_split() | _add_prefix("untuned_", pruned) | metrics

    def _evaluate_at(self, sparsity: float, corrupted: dict[str, ImageSplit]) -> Metrics:
        """Returns all metrics of the trained weights after one-shot pruning to `sparsity`."""
        metrics = {"distance": self._load_pruned_weights(sparsity)}
        if self._statistics:
            uncalibrated = self._evaluate_split() | self._evaluate_corruptions(corrupted)
            metrics |= _add_prefix("untuned_", uncalibrated)
            self._recalibrate()
        metrics |= self._evaluate_split() | self._evaluate_corruptions(corrupted)
        return metrics | self._evaluate_attacks()

    def _plot_curves(self, metrics_by_sparsity: dict[float, Metrics]) -> np.ndarray:
        main, items = self.main_metric, metrics_by_sparsity.items()
        points = {sparsity: metrics[main] for sparsity, metrics in items}
        if not self._statistics:
            return plot_sparsity_curves(main, {"pruned": points})
        uncalibrated = {s: metrics.get(f"untuned_{main}", metrics[main]) for s, metrics in items}
        curves = {"batch norm recalibrated": points, "pruned": uncalibrated}
        return plot_sparsity_curves(main, curves)

    def _load_pruned_weights(self, sparsity: float | None = None) -> float:
        """Assigns Π(θ) to `network`, and returns ‖θ − Π(θ)‖. `sparsity` defaults to the target."""
        model, pruner = self.model, self.pruner
        _copy_values(model.get_dense_weights(), self.network.weights)
        if sparsity == 0 or (sparsity is None and self.config.sparsifier == "none"):
            return 0.0
        dense = snapshot_values(pruner.variables)
        counts = pruner.compute_pruned_counts(sparsity)
        pruner.assign_projection(pruner.project_kernels(counts, model.importance))
        return pruner.measure_distance(dense)

    def _recalibrate(self) -> None:
        def read_inputs() -> Iterator[np.ndarray]:
            train = self.dataset.train
            batch_size = min(self.batch_size, len(train))
            batch_count = math.ceil((self.config.tuning_examples or len(train)) / batch_size)
            indices = generate_shuffled_indices(train, batch_size, self.model.seed, 0)
            with PrefetchIterator(train, itertools.islice(indices, batch_count)) as batches:
                yield from (batch[0] for batch in batches)

        self.pruner.recalibrate_batch_norm(self.model.augment_inputs(read_inputs))

    def _recalibrate_and_store(self) -> None:
        self._recalibrate()
        _copy_values(self._statistics, self.model.tuned)
        self._recalibration_step = self.model.step

    def _evaluate_split(self, split: Any = None, attack_norm: str | None = None) -> Metrics:
        """Returns the metrics on `split`, by default the held-out one, under an optional attack."""
        split = self.dataset.held_out if split is None else split
        totals = collections.defaultdict[str, float](float)
        batch_size = min(self.model.piece_size(self.batch_size), len(split))

        def compute_metrics(batch: Any) -> dict[str, Tensor]:
            images, labels = batch
            x = images.astype("float32")
            if attack_norm:
                x = self.attack_images(attack_norm, x, labels)
            return self._compiled_metrics(x, labels)

        batches = self.iterate_batches(split)
        for metrics in iterate_predictions(compute_metrics, batches, batch_size):
            for name, values in metrics.items():
                totals[name] += values.sum(dtype=float)
        return {name: float(totals[name] / len(split)) for name in sorted(totals)}

    def _compute_metrics(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        targets = encode_targets(y, self.config)
        return compute_example_metrics(self.network(x), targets, self.config.task)

    def _evaluate_corruptions(self, splits: dict[str, ImageSplit]) -> Metrics:
        if not splits:
            return {}
        main = self.main_metric
        metrics = {f"{main}/{name}": self._evaluate_split(x)[main] for name, x in splits.items()}
        return {f"corrupted_{main}": float(np.mean(list(metrics.values()))), **metrics}

    def _evaluate_attacks(self) -> Metrics:
        metrics: Metrics = {}
        for norm in self.config.attacks:
            metrics |= _add_prefix(f"{norm}_", self._evaluate_split(attack_norm=norm))
        return metrics

    def attack_images(self, norm: str, x: np.ndarray, y: np.ndarray) -> Tensor:
        """Returns PGD adversarial examples against `network`, for float pixels from 0 to 255."""
        adversarial = x
        for _ in range(self.config.attack_steps):
            adversarial = self._attack_steps[norm](x, adversarial, y)
        return adversarial

    def _take_attack_step(self, norm: str, x: Tensor, adversarial: Tensor, y: Tensor) -> Tensor:
        config = self.config
        bound = 255 * (ATTACK_BOUNDS[norm] if config.attack_bound is None else config.attack_bound)
        gradient = backend.input_grad(lambda x: self._compute_metrics(x, y)["loss"], adversarial)
        step_size = config.attack_step_share * bound
        delta = take_pgd_step(adversarial - x, gradient, norm, bound, step_size)
        return ops.clip(x + delta, 0, 255)


def _copy_values(sources: Sequence[keras.Variable], targets: Sequence[keras.Variable]) -> None:
    assign_values(targets, snapshot_values(sources))


def _add_prefix(prefix: str, metrics: Metrics) -> Metrics:
    return {prefix + name: value for name, value in metrics.items()}
