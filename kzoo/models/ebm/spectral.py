"""Kernels with spectral normalization (Miyato et al., 2018).

Keras' built-in layer overwrites the kernel instead of dividing it in the graph, so no gradient
flows through the norm, and `fit` on jax discards the assignment.
"""

import math
from types import ModuleType

import keras
import numpy as np
from keras import ops

from kzoo.core.backend import Tensor
from kzoo.core.state import add_replicated_weight, add_weight

CONVERGENCE_ITERATIONS = 100
"""Power iterations that estimate a random kernel's norm to 0.01%, from a random vector."""

SingularVectors = dict[int, tuple[Tensor, Tensor]]
"""The leading singular vectors (u, v) of each normalized kernel, by the `id` of its layer."""


def run_power_iteration(
    kernels: Tensor, u: Tensor, count: int, xp: ModuleType = ops
) -> tuple[Tensor, Tensor]:
    """Returns (u, v) after `count` iterations of v = unit(W u), u = unit(Wᵀ v).

    All iterations but the last only multiply u by WᵀW, so repeated squaring of that small matrix
    replaces them. `kernels` and `u` are stacked on axis 0, and `xp` is `keras.ops` or NumPy.
    """

    def normalize(z: Tensor) -> Tensor:
        return z / xp.sqrt(xp.maximum(xp.sum(z * z, axis=(1, 2), keepdims=True), 1e-12))

    layer_count, output_width = u.shape
    w, u = xp.reshape(kernels, (layer_count, -1, output_width)), u[:, :, None]
    power, exponent = None, count - 1
    while exponent:
        power = normalize(xp.swapaxes(w, 1, 2) @ w if power is None else power @ power)
        if exponent % 2:
            u = normalize(power @ u)
        exponent //= 2
    v = xp.swapaxes(normalize(w @ u), 1, 2)
    return normalize(v @ w)[:, 0], v[:, 0]


class Linear(keras.layers.Layer):
    """The weights of a dense layer or a convolution.

    Args:
        shape: The kernel shape, ending in input and output channels.
        spectral_norm: Whether the kernel is divided by its spectral norm.
        capped: Whether the kernel is divided only while its spectral norm exceeds 1.
        variance: The factor on the variance of the Glorot-uniform initial kernel.
        gain: Whether a learned `scale` for each output multiplies kernel and bias.
    """

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        rng: np.random.Generator,
        spectral_norm: bool = False,
        *,
        capped: bool = False,
        variance: float = 1.0,
        gain: bool = False,
    ) -> None:
        super().__init__(name=name)
        self.spectral_norm, self.capped = spectral_norm, capped
        width = shape[-1]
        limit = math.sqrt(6 * variance / (math.prod(shape[:-2]) * sum(shape[-2:])))
        kernel = (2 * rng.random(shape, "float32") - 1) * limit
        self.kernel = add_weight(self, "kernel", kernel)
        self.bias = add_weight(self, "bias", np.zeros(width, "float32"))
        self.scale = add_weight(self, "scale", np.ones(width, "float32")) if gain else None
        if spectral_norm:
            initial_u = rng.standard_normal((1, width), "float32")
            u, _ = run_power_iteration(kernel / limit, initial_u, CONVERGENCE_ITERATIONS, np)
            self.u = add_replicated_weight(self, "u", u[0])
        self.built = True

    def compute_weights(self, singular_vectors: SingularVectors) -> tuple[Tensor, Tensor]:
        """Returns the effective kernel and bias. The norm has a gradient; u and v do not."""
        kernel, bias = ops.convert_to_tensor(self.kernel), ops.convert_to_tensor(self.bias)
        factor = 1.0
        if self.spectral_norm:
            u, v = singular_vectors[id(self)]
            norm = (v[None] @ ops.reshape(kernel, (-1, kernel.shape[-1])) @ u[:, None])[0, 0]
            factor = 1 / (ops.maximum(1.0, norm + 1e-6) if self.capped else norm)
        if self.scale is not None:
            factor, bias = factor * self.scale.value, bias * self.scale.value
        return kernel * factor, bias
