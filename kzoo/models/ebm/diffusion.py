"""The noise schedule, and the Langevin chain that samples one level from the next noisier one."""

import functools
from collections.abc import Callable

import numpy as np
from keras import ops

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.core.noise import Noise
from kzoo.models.ebm.config import RecoveryEBMConfig

Energy = Callable[[Tensor, Noise | None], Tensor]
"""f(y, t) at fixed levels t: `(batch, height, width, channels)` and dropout noise to `(batch,)`."""


class Diffusion:
    """Float64 coefficients by level. Level 0 is nearly clean and level T is nearly pure noise.

    Attributes:
        alpha: α, `(T + 1,)`, in x_t = α_t x_{t-1} + σ_t ε.
        sigma: σ, `(T + 1,)`, in the same equation.
        alpha_total: A, `(T + 1,)`, in x_t = A_t x + Σ_t ε for a clean image x.
        sigma_total: Σ, `(T + 1,)`, in the same equation.
        input_scale: a, `(T,)`, in the network input y = a_t x_t.
        step_size: s, `(T,)`, the Langevin step size.
        proximal_coefficient: p = s²/2σ², `(T,)`, the weight of the chain's quadratic term.
        loss_weight: w, `(T,)`, the weight of each level's loss term.
    """

    def __init__(self, config: RecoveryEBMConfig) -> None:
        level_count = config.num_noise_levels
        timesteps = np.append(np.arange(level_count) * (1000 // (2 * (level_count - 1))), 999)
        self.alpha_total = np.cumprod(np.sqrt(1 - np.linspace(1e-4, 0.02, 1000)))[timesteps]
        self.sigma_total = np.sqrt(1 - self.alpha_total**2)
        self.alpha = self.alpha_total / np.append(1, self.alpha_total[:-1])
        self.sigma = np.sqrt(1 - self.alpha**2)

        # The last level is a marginal model, without a quadratic term: its chain starts from noise.
        is_conditional = np.arange(level_count) < level_count - 1
        step_scale = config.langevin_step_scale * self.sigma_total[:-1] / self.sigma_total[0]
        self.input_scale = np.where(is_conditional, self.alpha[1:], 1)
        self.step_size = np.sqrt(step_scale) * self.sigma[1:]
        self.proximal_coefficient = np.where(is_conditional, step_scale / 2, 0)
        self.loss_weight = self.sigma[1] / self.sigma[1:]

    def sample_pair(self, x: Tensor, t: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        """Returns (x_t, x_{t+1}) from the forward diffusion of clean images `x` to levels `t`."""
        epsilon = noise.normal("level", x.shape[1:])
        epsilon_next = noise.normal("next level", x.shape[1:])
        gather = functools.partial(gather_coefficients, t=t)
        x_t = gather(self.alpha_total) * x + gather(self.sigma_total) * epsilon
        return x_t, gather(self.alpha[1:]) * x_t + gather(self.sigma[1:]) * epsilon_next

    def run_chain(
        self,
        energy: Energy,
        x_next: Tensor,
        t: Tensor,
        noise: Noise,
        noise_scale: float | Tensor,
        steps: int | Tensor,
        training: bool = False,
    ) -> Tensor:
        """Samples x_t conditioned on `x_next` at levels `t + 1`. The result has no gradient.

        The chain is Langevin dynamics on f/s² - ‖y - x_next‖²/2σ², in which s² cancels before ∇f.
        """
        p = gather_coefficients(self.proximal_coefficient, t)
        s = noise_scale * gather_coefficients(self.step_size, t)

        def update_sample(k: Tensor, y: Tensor) -> Tensor:
            step_noise = noise.fold(k)
            gradient = backend.input_grad(lambda y: energy(y, step_noise if training else None), y)
            xi = step_noise.normal("chain", x_next.shape[1:])
            return ops.stop_gradient(y + 0.5 * gradient - p * (y - x_next) + s * xi)

        is_empty = isinstance(steps, int) and steps == 0
        y = x_next if is_empty else backend.fori_loop(0, steps, update_sample, x_next)
        return y / gather_coefficients(self.input_scale, t)


def gather_coefficients(table: np.ndarray, t: Tensor) -> Tensor:
    """Returns `table[t]` as `(batch, 1, 1, 1)` float32, which broadcasts against images."""
    return ops.reshape(ops.take(ops.convert_to_tensor(table, "float32"), t), (-1, 1, 1, 1))
