"""The callback that computes sample metrics during `fit`."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras

from kzoo.callbacks.ema import EMA
from kzoo.callbacks.fit_context import FitContext
from kzoo.callbacks.training_state import preserve_model_state
from kzoo.core.errors import ConfigError
from kzoo.metrics import Scores
from kzoo.metrics.image_source import Range
from kzoo.metrics.networks import STANDARD_NETWORK
from kzoo.metrics.sampling import SamplerComparison, generate_samples


class FID(keras.callbacks.Callback):
    """Adds FID, KID and related metrics to each epoch's logs, under names such as `fid_2k`.

    The samples use the EMA weights: those of a kzoo model, of an `EMA` callback in the same `fit`,
    or of an optimizer with `use_ema`. The callback does not affect training.

    Args:
        reference: The real images or their statistics, as for `kzoo.metrics.compare`.
        samples: The number of images to generate, at least 2.
        sampler: `sampler(count, seed)` returns images. Defaults to the model's `sample`.
        value_range: The minimum and maximum pixel value of images that are not uint8.
        network: An argument for `kzoo.metrics.feature_network`. The constructor loads its weights.
        every_epochs: The interval between evaluations. The last epoch is always evaluated.
        seed: Determines the sampler's seeds, which are the same in every evaluation.
        assume_protocol: As for `kzoo.metrics.compare`.

    Attributes:
        scores: The latest `Scores`, with their protocol.
    """

    def __init__(
        self,
        reference: Any,
        samples: int = 2000,
        *,
        sampler: Callable[[int, int], Any] | None = None,
        value_range: Range | None = None,
        network: Any = STANDARD_NETWORK,
        every_epochs: int = 1,
        seed: int = 0,
        assume_protocol: bool = False,
    ) -> None:
        super().__init__()
        for name, value, minimum in ("samples", samples, 2), ("every_epochs", every_epochs, 1):
            if value < minimum:
                raise ConfigError(f"`{name}` must be at least {minimum}. Received: {name}={value}.")
        self.every_epochs = every_epochs
        self.scores: Scores | None = None
        self._sampler = sampler
        self._ema: EMA | None = None
        self._comparison = SamplerComparison(
            self._sample_model if sampler is None else sampler,
            samples,
            reference,
            network,
            value_range=value_range,
            seed=seed,
            assume_protocol=assume_protocol,
        )

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        if self._sampler is None and not hasattr(model, "sample"):
            raise ConfigError(
                f"FID requires `sampler`, since {type(model).__name__} has no `sample` method. "
                "Received: sampler=None."
            )
        if fit := FitContext.find():
            self._ema = next((x for x in fit.sibling_callbacks if isinstance(x, EMA)), None)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        is_last = epoch + 1 == self.params.get("epochs") or self.model.stop_training
        if is_last or (epoch + 1) % self.every_epochs == 0:
            logs.update(self.score().get_means())

    def score(self) -> Scores:
        """Computes the sample metrics of the model's current weights."""
        with preserve_model_state(self.model), self._apply_ema_weights():
            self.scores = self._comparison.compute_metrics()
        return self.scores

    def _sample_model(self, count: int, seed: int) -> Any:
        return generate_samples(self.model, count, seed)

    def _apply_ema_weights(self) -> contextlib.AbstractContextManager[Any]:
        """Assigns the EMA weights. Only `preserve_model_state` reverts those of an optimizer."""
        if self._ema is not None:
            return self._ema.applied()
        optimizer: Any = getattr(self.model, "optimizer", None)
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        if getattr(optimizer, "use_ema", False) and optimizer.built:
            optimizer.finalize_variable_values(self.model.trainable_variables)
        return contextlib.nullcontext()
