"""Π, the projection onto sparse kernels, and its application to a network."""

import functools
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kzoo.core.backend import Tensor
from kzoo.core.compilation import compile_function
from kzoo.core.ema import ExponentialMovingAverage
from kzoo.core.errors import ConfigError, DataError
from kzoo.core.keras_internals import list_optimizer_emas, make_shuffled_batch_reader
from kzoo.core.optimizers import list_inner_optimizers
from kzoo.core.state import assign_values, get_values, snapshot_values
from kzoo.pruning.batch_norm import BatchNormCalibrator
from kzoo.pruning.config import Sparsity
from kzoo.pruning.kernels import Kernel, find_prunable_kernels
from kzoo.pruning.schedule import build_schedule, count_pruned
from kzoo.pruning.selection import PRUNED_KEY, compute_group_mask, compute_keys, compute_top_k_masks

type Tensors = Sequence[Tensor]
type EMAs = Sequence[ExponentialMovingAverage]
type Projection = tuple[list[Tensor], list[Tensor]]
type InputReader = Callable[[], Iterable[Any]]
"""A function that returns a new iterable over the inputs of training batches on every call."""

_MAX_GLOBAL_WEIGHT_COUNT = 2**31 - 2**12


class Pruner:
    """Prunes the kernels of `network` that `config` selects.

    A pool is a set of weights that are ranked together: all kernels, one kernel or one N:M group,
    according to `config.scope`. A mask is True where a weight is retained.

    Attributes:
        kernels: The kernels to prune. Lists of values and masks follow this order.
        target_counts: The number of weights that the target sparsity prunes in each pool.
        get_schedule: Returns the `PruningSchedule` for a total number of training steps.
    """

    def __init__(self, network: keras.Layer, config: Sparsity) -> None:
        self.config, self.kernels = config, _select_kernels(network, config)
        self.variables = [kernel.variable for kernel in self.kernels]
        self.weight_count = sum(kernel.size for kernel in self.kernels)
        if config.scope == "global" and self.weight_count > _MAX_GLOBAL_WEIGHT_COUNT:
            raise ConfigError(
                "scope='global' supports fewer than 2³¹ weights. Use scope='layerwise'. "
                f"Received: {self.weight_count:,} weights."
            )
        self.calibrator = BatchNormCalibrator(network)
        self.target_counts = self.compute_pruned_counts(None)
        tabulate = functools.partial(build_schedule, config, self._get_pools(None))
        self.get_schedule = functools.cache(tabulate)  # torch calls it on every step
        self._compiled_project = compile_function(self.project)
        self._compiled_apply_masks = compile_function(apply_masks)

    def compute_pruned_counts(self, sparsity: float | None) -> np.ndarray:
        """Returns the number of weights to prune in each pool at `sparsity`, or at the target."""
        return count_pruned(*self._get_pools(sparsity))

    def _get_pools(self, sparsity: float | None) -> np.ndarray:
        """Returns a `(2, pool_count)` array of pool sizes and sparsities."""
        config, (retained_count, group_size) = self.config, self.config.n_m
        if config.scope == "n_m" and sparsity is None:
            return np.array([[group_size - retained_count], [1.0]])
        sizes = {
            "global": [self.weight_count],
            "layerwise": [kernel.size for kernel in self.kernels],
            "n_m": [group_size],
        }[config.scope]
        sparsities = config.sparsity if sparsity is None else sparsity
        return np.array(np.broadcast_arrays(sizes, sparsities), float)

    def project(
        self, values: Tensors, counts: Tensor, importance: Tensors = (), old_masks: Tensors = ()
    ) -> Projection:
        """Returns Π(`values`) and its masks. It can be called inside a compiled step.

        Args:
            counts: The number of weights to prune in each pool.
            importance: √P, which multiplies the magnitude of each weight. Defaults to 1.
            old_masks: Masks whose pruned weights stay pruned, even in excess of `counts`.
        """
        saliencies = map(operator.mul, values, importance, strict=True) if importance else values
        keys = [compute_keys(x) for x in saliencies]
        if old_masks:
            keys = [ops.where(m, x, PRUNED_KEY) for x, m in zip(keys, old_masks, strict=True)]
        masks = self._compute_masks(keys, ops.convert_to_tensor(counts))
        if old_masks:
            masks = [new & old for new, old in zip(masks, old_masks, strict=True)]
        return apply_masks(values, masks), masks

    def _compute_masks(self, keys: Tensors, counts: Tensor) -> list[Tensor]:
        if self.config.scope == "global":
            return compute_top_k_masks(keys, counts[0])
        if self.config.scope == "layerwise":
            return [compute_top_k_masks([x], counts[index])[0] for index, x in enumerate(keys)]
        return [
            compute_group_mask(x, kernel.input_axis, self.config.n_m[1], counts[0])
            for x, kernel in zip(keys, self.kernels, strict=True)
        ]

    def project_kernels(
        self, counts: Tensor, importance: Tensors = (), masks: Tensors = (), in_step: bool = False
    ) -> Projection:
        """Calls `project` on the kernels' values. Unless `in_step`, the call is compiled here."""
        project = self.project if in_step else self._compiled_project
        values, *others = map(get_values, (self.variables, importance, masks))
        return project(values, ops.convert_to_tensor(counts), *others)

    def assign_projection(
        self, projection: Projection, ema_variables: Sequence[Tensors] = (), in_step: bool = False
    ) -> list[Tensor]:
        """Assigns `projection` to the kernels, masks `ema_variables`, and returns the masks."""
        values, masks = projection
        assign_values(self.variables, values)
        mask_values = apply_masks if in_step else self._compiled_apply_masks
        for variables in ema_variables:
            assign_values(variables, mask_values(get_values(variables), masks))
        return masks

    def measure_distance(self, values: Sequence[np.ndarray]) -> float:
        """Returns the L2 distance of the kernels from `values`."""
        pairs = zip(values, snapshot_values(self.variables), strict=True)
        return float(np.sqrt(sum(np.sum(np.square(a - b), dtype=float) for a, b in pairs)))

    def prune_to_target(
        self,
        read_inputs: InputReader | None,
        importance: Tensors = (),
        old_masks: Tensors = (),
        emas: EMAs = (),
        optimizer: keras.Optimizer | None = None,
    ) -> list[Tensor]:
        """Prunes the network and its EMAs to the target sparsity, and returns the masks.

        The batch norm statistics of each are recalibrated on `read_inputs`, unless it is None.
        """
        projection = self.project_kernels(self.target_counts, importance, old_masks)
        masks = self.assign_projection(projection, self.find_ema_variables(emas, optimizer))
        if read_inputs is None or not self.calibrator.statistics:
            return masks
        self.recalibrate_batch_norm(read_inputs)
        for ema in emas:
            sources, raw_values = ema.sources(), snapshot_values(ema.sources())
            try:
                assign_values(sources, snapshot_values(ema.weights))
                self.recalibrate_batch_norm(read_inputs)
                statistics = self.calibrator.variables
                assign_values(ema.of(statistics), snapshot_values(statistics))
            finally:
                assign_values(sources, raw_values)
        return masks

    def recalibrate_batch_norm(self, read_inputs: InputReader) -> None:
        """Recomputes the network's batch norm statistics."""
        config = self.config
        self.calibrator.calibrate(read_inputs(), config.tuning_examples, config.tuning_rule)

    def infer_masks(self) -> list[np.ndarray]:
        """Returns the masks of a network that may have been pruned before, up to the target.

        An all-zero kernel is treated as newly initialized, unless another kernel is sparse.
        """
        nonzero = [value != 0 for value in snapshot_values(self.variables)]
        if not any(0 < mask.mean() < 0.99 for mask in nonzero):
            return [np.ones_like(mask) for mask in nonzero]
        retained = map(ops.convert_to_numpy, self.project_kernels(self.target_counts)[1])
        return [a | b for a, b in zip(nonzero, retained, strict=True)]

    def is_at_target(self, masks: Tensors) -> bool:
        """Returns whether `masks` prune at least as many weights as the target sparsity does."""
        retained_count = sum(np.count_nonzero(ops.convert_to_numpy(mask)) for mask in masks)
        target_count = int(self.target_counts.sum())
        if self.config.scope == "n_m":  # one count applies to every group
            target_count *= self.weight_count // self.config.n_m[1]
        return bool(self.weight_count - retained_count >= target_count)

    def find_ema_variables(self, emas: EMAs, optimizer: Any) -> list[list[keras.Variable]]:
        """Lists the kernels' EMA variables in each of `emas`, and in `optimizer` with `use_ema`."""
        groups = [ema.of(self.variables) for ema in emas]
        optimizer_emas = {
            id(variable): ema_variable
            for inner in list_inner_optimizers(optimizer)
            if inner.use_ema
            for variable, ema_variable in list_optimizer_emas(inner)
        }
        if optimizer_emas:
            groups.append([optimizer_emas.get(id(v), v) for v in self.variables])
        return groups


def apply_masks(values: Tensors, masks: Tensors) -> list[Tensor]:
    """Returns `values` with 0 where `masks` are False."""
    # Multiplication would produce -0.0, which compresses worse.
    return [ops.where(m, x, ops.zeros((), x.dtype)) for x, m in zip(values, masks, strict=True)]


def _select_kernels(network: keras.Layer, config: Sparsity) -> list[Kernel]:
    """Lists the prunable kernels that `config` supports, and warns about the others."""
    kernels, indivisible, group_size = list[Kernel](), list[str](), config.n_m[1]
    for kernel in find_prunable_kernels(network, config.exclude):
        if config.scope == "n_m" and kernel.variable.shape[kernel.input_axis] % group_size:
            indivisible.append(kernel.name)
        else:
            kernels.append(kernel)
    if indivisible:
        reason = f"the input size is not a multiple of M={group_size}"
        warnings.warn(f"Left dense, because {reason}: {', '.join(indivisible)}", stacklevel=1)
    if not kernels:
        raise ConfigError(
            f"The network {network.name!r} has no kernel to prune. Build it first, with "
            "`keras.Input` or a call, and leave at least one layer neither frozen nor excluded."
        )
    if isinstance(config.sparsity, tuple) and len(config.sparsity) != len(kernels):
        raise ConfigError(
            f"`sparsity` must have one value per kernel. Received: {len(config.sparsity)} values, "
            f"for {len(kernels)} kernels: {', '.join(kernel.name for kernel in kernels)}."
        )
    return kernels


def prune(
    network: keras.Model,
    sparsity: float | Sequence[float] | None = None,
    x: Any = None,
    batch_size: int = 128,
    **options: Any,
) -> None:
    """Applies one-shot magnitude pruning to a trained network, in place.

    Args:
        network: Any built Keras model.
        sparsity: The fraction of kernel weights to set to 0.
        x: Training inputs for batch norm recalibration, in any format that `fit` takes. Required
            if `network` has batch norm.
        batch_size: The batch size for `x`, if it consists of arrays.
        **options: Other fields of `Sparsity`.
    """
    pruner = Pruner(network, Sparsity.of(sparsity, options))
    if x is None and pruner.calibrator.statistics:
        raise DataError(
            f"`x` must contain training inputs, to recalibrate the batch norm of {network.name!r}. "
            "Received: x=None."
        )
    read_batches = tuple if x is None else make_shuffled_batch_reader(x, batch_size)
    pruner.prune_to_target(
        lambda: (keras.utils.unpack_x_y_sample_weight(batch)[0] for batch in read_batches())
    )
