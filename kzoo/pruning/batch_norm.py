"""Recalibrating batch norm, whose statistics are stale after pruning."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.layers import BatchNormalization

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.core.keras_internals import supports_jit
from kzoo.ops.keras_overrides import compile_network_pass, patch_attributes
from kzoo.pruning.calibration import take_examples
from kzoo.pruning.kernels import walk_layers


class BatchNormCalibrator:
    """Recomputes the moving statistics of a network's trainable batch norm layers.

    One forward pass from zeroed statistics leaves `weight * estimate` in them, where `weight` is
    `1 - momentum ** calls`. A variable per layer tracks `weight` through the same update rule, so
    a layer may be called any number of times.

    Attributes:
        statistics: Each layer's moving mean and variance.
        variables: `statistics`, and the variables that batch renormalization derives from them.
    """

    def __init__(self, network: keras.Layer) -> None:
        self._network = network
        norms = (x for _, x in walk_layers(network) if isinstance(x, BatchNormalization))
        self._layers = [x for x in norms if x.built and x.trainable and x.momentum < 1]
        self.statistics = [v for x in self._layers for v in (x.moving_mean, x.moving_variance)]
        self.variables = list(self.statistics)
        for layer in self._layers:
            if layer.renorm:
                self.variables += [layer.renorm_mean, layer.renorm_stddev, layer.moving_stddev]
        self._update_weights = [keras.Variable(0.0, trainable=False) for _ in self._layers]
        # TensorFlow cannot carry a stateless update out of traced control flow.
        is_eager = backend.NAME == "tensorflow" or _is_untraceable(network)
        self._compiled_measure = compile_network_pass(network, self._measure_batch, eager=is_eager)

    def _measure_batch(self, x: Any) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Returns each layer's `weight`, `weight * mean` and `weight * variance` for batch `x`."""
        for variable in self.statistics + self._update_weights:
            variable.assign(ops.zeros(variable.shape, variable.dtype))
        pairs = list(zip(self._layers, self._update_weights, strict=True))
        with contextlib.ExitStack() as stack:
            for layer, weight in pairs:
                call = functools.partial(_track_updates, layer, layer.call, weight)
                stack.enter_context(patch_attributes(layer, call=call, renorm=False))
            self._network(x, training=True)
        return [(w.value, x.moving_mean.value, x.moving_variance.value) for x, w in pairs]

    def calibrate(self, batches: Iterable[Any], example_count: int | None, rule: str) -> None:
        """Replaces the statistics of the layers that training updates. Nothing else changes.

        `example_count` and `rule` are `Sparsity.tuning_examples` and `Sparsity.tuning_rule`.
        """
        random_state = backend.get_random_state()
        totals, total_weights = [np.zeros(())] * len(self._layers), np.zeros(len(self._layers))
        for batch_size, x in take_examples(batches, example_count):
            for index, measured in enumerate(self._compiled_measure(x)):
                weight, *moments = (ops.convert_to_numpy(v).astype(float) for v in measured)
                if rule == "average":
                    totals[index] = totals[index] + batch_size * np.stack(moments)
                    total_weights[index] += batch_size * weight
                elif weight:
                    totals[index] = (1 - weight) * totals[index] + np.stack(moments)
                    total_weights[index] = 1
        backend.set_random_state(random_state)
        for layer, total, weight in zip(self._layers, totals, total_weights, strict=True):
            if weight:
                _assign_moments(layer, *(total / weight))


def _is_untraceable(network: keras.Layer) -> bool:
    is_compiled_eagerly = getattr(network, "compiled", False) and not network.jit_compile
    return backend.NAME == "jax" and (is_compiled_eagerly or not supports_jit(network))


def _track_updates(layer: Any, call: Any, weight: Any, *args: Any, **kwargs: Any) -> Tensor:
    previous_mean = layer.moving_mean.value
    outputs = call(*args, **kwargs)
    if layer.moving_mean.value is not previous_mean:
        weight.assign(layer.momentum * weight.value + (1 - layer.momentum))
    return outputs


def _assign_moments(layer: BatchNormalization, mean: np.ndarray, variance: np.ndarray) -> None:
    layer.moving_mean.assign(mean)
    layer.moving_variance.assign(variance)
    if layer.renorm:
        layer.renorm_mean.assign(mean)
        for variable in (layer.renorm_stddev, layer.moving_stddev):
            variable.assign(np.sqrt(variance + layer.epsilon))
