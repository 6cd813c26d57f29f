"""Sample metrics of a model that is being trained."""

import contextlib
import inspect
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kzoo.core.keras_internals import get_global_seed_state
from kzoo.core.model import Model
from kzoo.core.state import read_value
from kzoo.metrics import Scores, Statistics, compare, feature_network, statistics_of
from kzoo.metrics.comparison import validate_same_protocol
from kzoo.metrics.image_source import Range, open_sampler
from kzoo.metrics.statistics import resolve_source


class SamplerComparison:
    """Compares `count` images from `sampler(count, seed)` with `reference`, on every call.

    The arguments are those of `kzoo.callbacks.FID`. The reference's statistics are computed once.
    """

    def __init__(
        self,
        sampler: Callable[[int, int], Any],
        count: int,
        reference: Any,
        network: Any,
        *,
        value_range: Range | None = None,
        seed: int = 0,
        assume_protocol: bool = False,
    ) -> None:
        self._reference = resolve_source(reference, value_range)
        self._network = feature_network(network)
        self._samples = open_sampler(sampler, count, seed, value_range)
        self._assume_protocol = assume_protocol
        validate_same_protocol([self._samples, self._reference], self._network, assume_protocol)

    def compute_metrics(self) -> Scores:
        """Samples with the same seeds as in every other call, and returns the metrics."""
        with preserve_global_random_state():
            if not isinstance(self._reference, Statistics):
                self._reference = statistics_of(self._reference, self._network, cache=True)
            return compare(
                self._samples, self._reference, self._network, assume_protocol=self._assume_protocol
            )


def generate_samples(model: Any, count: int, seed: int) -> Any:
    """Returns `model.sample(count, seed)`, without a kzoo model's progress bar."""
    if isinstance(model, Model) and accepts_arguments(model.sample, count, seed, progress=False):
        return model.sample(count, seed, progress=False)
    return model.sample(count, seed)


def accepts_arguments(function: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    """Returns whether the signature of `function` allows `args` and `kwargs`."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


@contextlib.contextmanager
def preserve_global_random_state() -> Iterator[None]:
    """Restores the Keras, Python and NumPy generators, which a data pipeline may also use."""
    variable = get_global_seed_state()
    keras_state, python_state = read_value(variable), random.getstate()
    numpy_state = np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        variable.assign(keras_state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
