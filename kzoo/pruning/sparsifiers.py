"""The updates of SAFE and ADMM (Lee et al., 2025), GMP (Zhu and Gupta, 2017) and IHT.

SAFE's Algorithm 1 trains dense weights θ, with a sparse copy z and a scaled dual variable u:

    g = ∇f(θ + ρ·∇f(θ)/‖∇f(θ)‖)                     `perturb_weights`
    θ ← optimizer(θ, g + λ_t·(θ − z + u))           `add_penalty_gradients`
    z ← Π(θ + u), u ← θ + u − z, every K steps      `update_duals`

ADMM is the same with ρ = 0. GMP and IHT prune θ after each optimizer step: `apply_gmp_update`.
"""

from collections.abc import Sequence

from kzoo.core.backend import Tensor
from kzoo.core.schedules import compute_progress, compute_ramp
from kzoo.core.tensors import compute_global_norm
from kzoo.ops.multi_tensor import map_elementwise, merge_small
from kzoo.pruning.pruner import Pruner, Tensors

_EPSILON = 1e-12
_PAPER_PENALTY_TIMES_STEPS = 80.0
"""λ·T in the paper's CIFAR-10 runs, where λ_t rises from 0 to λ."""


def perturb_weights(theta: Tensors, gradients: Tensors, radius: float) -> list[Tensor]:
    """Returns θ + ρ·g/‖g‖, the ascent step of sharpness-aware minimization. ρ is `radius`."""
    scale = radius / (compute_global_norm(merge_small(gradients)) + _EPSILON)
    return map_elementwise(lambda w, g: w + scale * g, theta, gradients)


def compute_scheduled_penalty(
    step: Tensor, total_steps: int, schedule: str, penalty: float | None
) -> Tensor:
    """Returns λ_t = λ·schedule(t/T). λ is `penalty`, or is derived from T if that is None."""
    if penalty is None:
        penalty = min(_PAPER_PENALTY_TIMES_STEPS / total_steps, 0.5)
        if schedule == "constant":
            penalty /= 2  # so that Σ λ_t equals that of a ramp
    return penalty * compute_ramp(schedule, compute_progress(step, 0, total_steps))


def add_penalty_gradients(
    gradients: Tensors, theta: Tensors, z: Tensors, u: Tensors, penalty: Tensor
) -> list[Tensor]:
    """Returns g + λ·(θ − z + u), the gradient of f + λ/2·‖θ − z + u‖². λ is `penalty`."""
    return map_elementwise(lambda g, w, z, u: g + penalty * (w - z + u), gradients, theta, z, u)


def compute_relative_distance(theta: Tensors, z: Tensors) -> Tensor:
    """Returns ‖θ − z‖/‖θ‖."""
    theta = merge_small(theta)
    differences = [w - z_i for w, z_i in zip(theta, merge_small(z), strict=True)]
    return compute_global_norm(differences) / (compute_global_norm(theta) + _EPSILON)


def update_duals(
    pruner: Pruner, theta: Tensors, u: Tensors, importance: Tensors
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns z = Π(θ + u) and u = θ + u − z. Π is the identity after the kernels of `pruner`."""
    v, kernel_count = [w + u_i for w, u_i in zip(theta, u, strict=True)], len(pruner.kernels)
    z = pruner.project(v[:kernel_count], pruner.target_counts, importance)[0] + v[kernel_count:]
    return z, [v_i - z_i for v_i, z_i in zip(v, z, strict=True)]


def apply_gmp_update(
    pruner: Pruner, counts: Tensor, masks: Tensors, ema_variables: Sequence[Tensors], in_step: bool
) -> list[Tensor]:
    """Assigns θ ← m_t ⊙ θ, and returns m_t, the mask that prunes the `counts` lowest |θ|.

    GMP requires m_t ≤ `masks`. Without `masks` the update is IHT, in which a weight may regrow.
    `in_step` is whether the caller is a compiled step, rather than a callback.
    """
    projection = pruner.project_kernels(counts, (), masks, in_step)
    return pruner.assign_projection(projection, ema_variables, in_step)
