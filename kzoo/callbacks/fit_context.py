"""The state that Keras' `fit` hides from a callback: the callback list and the data."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from kzoo.core import keras_internals
from kzoo.data.dataset import MEMORY_BYTES


@dataclasses.dataclass
class FitContext:
    """The `fit` that is calling a callback's `set_model`."""

    callbacks: keras.callbacks.CallbackList  # the list of `fit`
    callback_list: keras.callbacks.CallbackList  # the caller's list, which in a recipe is nested
    epochs: Any  # the epoch iterator
    validates: bool  # whether `fit` has validation data

    @property
    def sibling_callbacks(self) -> list[keras.callbacks.Callback]:
        return list(self.callback_list.callbacks)

    @classmethod
    def find(cls) -> FitContext | None:
        """Returns None if the caller is not inside `fit`."""
        fields = keras_internals.find_fit_locals()
        return None if fields is None else cls(*fields)

    def build(self, model: keras.Model) -> None:
        """Creates the weights now, which on tensorflow would wait for the first step."""
        if not all(layer.built for layer in keras_internals.flatten_layers(model)):
            keras_internals.build_symbolically(model, iterator=self.epochs)
            self.epochs.reset()
        if model.optimizer is not None and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)

    def build_metrics(self, model: keras.Model) -> None:
        """Creates the metrics of `compile` now, so that their names and directions are known."""
        if keras_internals.needs_metrics_build(model):
            build_from_batch(model, next(keras_internals.make_batch_reader(self.epochs)()))

    def open_inputs(self, example_count: int | None) -> Callable[[], Iterator[Any]]:
        """Returns a function that yields the inputs of the first training batches on every call.

        Training still gets all its batches, in the same order. Of a generator, `example_count`
        examples are cached, or up to 1 GiB for None.
        """
        read_first = functools.partial(_copy_first_batches, example_count=example_count)
        cached = keras_internals.peek_generator(self.epochs, read_first)
        read = keras_internals.make_batch_reader(self.epochs) if cached is None else cached.copy
        return lambda: (keras.utils.unpack_x_y_sample_weight(batch)[0] for batch in read())

    def run_last(self, callback: keras.callbacks.Callback) -> list[keras.callbacks.Callback]:
        """Moves `callback` to the end of the list, and returns the other callbacks."""
        others = [other for other in self.callbacks.callbacks if other is not callback]
        self.callbacks.callbacks = [*others, callback]
        return others

    def skip_epochs(self, model: keras.Model, count: int) -> None:
        """Starts at epoch `count`, with the shuffling that it would have had."""
        keras_internals.set_initial_epoch(model, count)
        keras_internals.skip_data_epochs(self.epochs, count)


def build_from_batch(model: keras.Model, batch: Any) -> None:
    """Creates the variables of a compiled model's layers, loss and metrics."""
    strategy = getattr(model, "distribute_strategy", None)  # only tensorflow has one
    with strategy.scope() if strategy else contextlib.nullcontext():
        keras_internals.build_symbolically(model, batch=batch)


def _copy_first_batches(batches: Iterator[Any], example_count: int | None) -> list[Any]:
    cached, size, byte_count = [], 0, 0
    for batch in batches:
        batch = keras.tree.map_structure(_copy_to_numpy, batch, none_is_leaf=False)
        arrays = [array for array in keras.tree.flatten(batch) if array is not None]
        size, byte_count = size + len(arrays[0]), byte_count + sum(x.nbytes for x in arrays)
        cached.append(batch)
        if size >= (example_count or np.inf) or byte_count > MEMORY_BYTES:
            break
    return cached


def _copy_to_numpy(x: Any) -> np.ndarray:
    """Returns a copy of `x`, since a generator may overwrite a buffer that it has yielded."""
    return np.array(x if isinstance(x, np.ndarray) else keras.ops.convert_to_numpy(x))
