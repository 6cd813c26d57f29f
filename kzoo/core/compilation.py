"""Compiling functions of tensors, with the same options on every backend."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import keras

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.core.runtime import runtime_settings
from kzoo.core.state import substitute_variables

_tracing_lock = threading.RLock()  # a function may patch layers that other devices' threads use


def compile_function(
    function: Callable[..., Any],
    *,
    variables: Sequence[keras.Variable] | None = None,
    use_xla: bool = True,
    fuse_reductions: bool = False,
) -> Callable[..., Any]:
    """Compiles `function(*tensors)`. On torch it runs eagerly, without gradient tracking.

    Args:
        variables: The variables that `function` reads. If provided, the compiled function takes a
            list of their values as its first argument, and assignments do not change any variable.
        use_xla: Whether tensorflow compiles with XLA. jax always does.
        fuse_reductions: Whether jax uses YNNPACK's reductions on a CPU. They make normalization and
            softmax layers about 10% faster, and convolutions about 30% slower.
    """

    def call_stateless(values: list[Tensor], *args: Tensor) -> Any:
        with _tracing_lock, substitute_variables(variables or (), values):
            return function(*args)

    target = function if variables is None else call_stateless
    return runtime_settings()(backend.jit(target, use_xla, fuse_reductions))


def share_layer_trace(layer: keras.Layer, function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `apply(other, *tensors)`, which is `function(*tensors)` with the weights of `other`.

    `function` reads the weights of `layer` and assigns none. `other` has the same structure as
    `layer`. All calls of `apply` share one trace of `function`, and one of its gradient.
    """

    def call_stateless(values: list[Tensor], *args: Tensor) -> Any:
        with substitute_variables(layer.weights, values):
            return function(*args)

    traced = backend.share_trace(call_stateless)
    return lambda other, *args: traced([variable.value for variable in other.weights], *args)
