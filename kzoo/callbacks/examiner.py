"""The evaluation hooks of a run: validation, evaluation and checkpoint preparation."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from kzoo.core.micro_batches import find_largest_divisor
from kzoo.core.model import Model
from kzoo.core.stepping import get_portable_step
from kzoo.data.dataset import Dataset, ImageSplit
from kzoo.data.loader import Batch, PrefetchIterator, make_ordered_indices

VALIDATION_EXAMPLES = 256
"""The maximum number of held-out examples that `Examiner.validate` uses."""


@dataclasses.dataclass
class EvaluationResult:
    """Metrics, images and tables by name. `kzoo evaluate` saves images as PNG and tables as CSV."""

    scores: dict[str, float]
    pictures: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    tables: dict[str, list[dict[str, Any]]] = dataclasses.field(default_factory=dict)


class Examiner:
    """Evaluation hooks for a model and its run's data. A model's `examiner_class` is a subclass.

    Attributes:
        has_training_data: Whether `dataset.train` is the data that the weights were trained on.
    """

    has_training_data = True

    def __init__(self, model: Model, dataset: Dataset, batch_size: int) -> None:
        self._model, self.dataset, self.batch_size = model, dataset, batch_size

    @property
    def model(self) -> Any:
        """The model with its current weights, even during `fit` on jax."""
        return sync_model(self._model)

    def validate(self) -> dict[str, float]:
        """Returns logs for the history, every `monitor.every_steps`, without affecting training.

        The default is the logs of a `@portable` `test_step` on the EMA weights, prefixed `val_`.
        """
        model, held_out = self.model, self.dataset.held_out
        if not held_out or get_portable_step(type(model).test_step) is None:
            return {}
        # Batches of one size compile once.
        count, max_size = min(len(held_out), VALIDATION_EXAMPLES), model.piece_size(self.batch_size)
        if count > max_size and (count < len(held_out) or model.couples_examples()):
            count -= count % max_size
        examples = held_out.subset(held_out.select_indices(count))
        batches = self.iterate_batches(examples, find_largest_divisor(count, max_size))
        logs = model.mean_logs(batches, averaged=True)
        return {f"val_{name}": x for name, x in logs.items() if not re.search(r"_\d+$", name)}

    def view_inference_model(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which the model has the weights that `validate` evaluates."""
        return contextlib.nullcontext()

    def prepare_checkpoint(self) -> None:
        """Computes the inference model's data-dependent state, since a checkpoint has no data."""

    def examine(self) -> EvaluationResult:
        """Evaluates the model on the held-out split, which must not be empty."""
        held_out = self.dataset.held_out
        assert held_out is not None
        return EvaluationResult(self.model.mean_logs(self.iterate_batches(held_out)))

    def iterate_batches(self, split: ImageSplit, batch_size: int | None = None) -> Iterator[Batch]:
        """Yields each example of `split` once, in order, by default in micro-batches."""
        batch_size = batch_size or self.model.piece_size(self.batch_size)
        indices = make_ordered_indices(len(split), batch_size)
        progress_bar = tqdm(indices, desc="evaluating", unit="batch", leave=False, delay=1)
        with progress_bar, PrefetchIterator(split, progress_bar) as batches:
            yield from batches


def build_examiner(model: Model, dataset: Dataset, batch_size: int) -> Examiner:
    """Returns an instance of the model's `examiner_class`."""
    return getattr(model, "examiner_class", Examiner)(model, dataset, batch_size)


def sync_model(model: Model) -> Model:
    """Returns `model` with its current weights, which jax's `fit` stores outside the variables."""
    if hasattr(model, "state_sync"):
        model.state_sync()
    return model
