"""Top-k masks in `keras.ops`.

Non-negative floats are ordered as their bit patterns are, so magnitudes become int32 keys. The
threshold is then found by a search over integers, in which each iteration costs one count.
On torch, which would wait for the device in each iteration, a pool that is not too large is sorted.
"""

import math
from collections.abc import Sequence

from keras import ops

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.ops.cpu.reductions import count_below

PRUNED_KEY = -1
"""The key of a weight that is already pruned, which is below the key of any magnitude."""

_INTERPOLATION_ITERATIONS = 16  # after these, bisection ends the search within 31 more
_ROW_LENGTH = 1024
_MAX_SORTED_ON_CPU = 2**17
_MAX_SORTED_ON_ACCELERATOR = 2**26  # a sort allocates about 30 bytes per key


def compute_keys(x: Tensor) -> Tensor:
    """Returns int32 keys that are ordered as the absolute values of `x` are."""
    return ops.view(ops.cast(x, "float32"), "int32") & (2**31 - 1)


def compute_top_k_masks(keys: Sequence[Tensor], pruned_count: Tensor) -> list[Tensor]:
    """Returns masks that are False at exactly the `pruned_count` lowest of all `keys`.

    Among equal keys, those with the highest flat index are pruned first.
    """
    sizes = [math.prod(x.shape) for x in keys]
    # The padding is below every key, so it is pruned in addition to `pruned_count`.
    padding = ops.full((-sum(sizes) % _ROW_LENGTH,), PRUNED_KEY - 1, "int32")
    pool = ops.concatenate([*(ops.ravel(x) for x in keys), padding])
    pool = ops.reshape(pool, (-1, _ROW_LENGTH))
    find_cut = _find_cut_by_sorting if _suits_sorting(sum(sizes)) else _find_cut_by_counting
    threshold, ties_end = find_cut(pool, pruned_count + padding.shape[0])
    masks, start = [], 0
    for x, size in zip(keys, sizes, strict=True):
        indices = ops.reshape(ops.arange(start, start + size, dtype="int32"), x.shape)
        masks.append(x >= threshold - ops.cast(indices < ties_end, "int32"))
        start += size
    return masks


def compute_group_mask(keys: Tensor, axis: int, group_size: int, pruned_count: Tensor) -> Tensor:
    """Returns a mask that prunes the `pruned_count` lowest of every `group_size` along `axis`."""
    trailing_size = math.prod(keys.shape[axis + 1 :])
    groups = ops.reshape(keys, (-1, group_size, trailing_size))
    indices = ops.arange(group_size, dtype="int32")[:, None]
    ranks = sum(  # from 1, for the lowest key
        ops.cast(groups - ops.cast(indices > other, "int32") >= groups[:, other, None], "int32")
        for other in range(group_size)
    )
    return ops.reshape(ranks > pruned_count, keys.shape)


def _suits_sorting(key_count: int) -> bool:
    """Returns whether a sort is faster than the search, whose loop torch runs on the host."""
    max_count = _MAX_SORTED_ON_CPU if backend.is_cpu() else _MAX_SORTED_ON_ACCELERATOR
    return backend.NAME == "torch" and key_count <= max_count


def _find_cut_by_sorting(pool: Tensor, target_count: Tensor) -> tuple[Tensor, Tensor]:
    """Returns what `_find_cut_by_counting` does, by a fixed sequence of operations."""
    last_pruned = ops.take(ops.sort(ops.ravel(pool)), ops.maximum(target_count - 1, 0))
    threshold = ops.minimum(last_pruned, 2**31 - 2) + 1
    excess = count_below(pool, threshold) - target_count
    return threshold, ops.where(excess > 0, _find_prefix_end(pool == threshold - 1, excess), 0)


@backend.with_dynamic_control_flow
def _find_cut_by_counting(pool: Tensor, target_count: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a threshold, and the flat index before which keys just below it are not pruned."""
    threshold, excess = _find_threshold(pool, target_count)
    return threshold, ops.cond(
        excess > 0, lambda: _find_prefix_end(pool == threshold - 1, excess), lambda: excess
    )


def _find_threshold(pool: Tensor, target_count: Tensor) -> tuple[Tensor, Tensor]:
    """Finds a key with `target_count` keys below it or, at a tie, the lowest key with more.

    The search is the Illinois variant of regula falsi, on the floats that the keys represent.

    Returns:
        The threshold, and the number of keys below it minus `target_count`.
    """

    def to_float(key: Tensor) -> Tensor:
        return ops.view(ops.maximum(key, 0), "float32")

    def should_continue(low: Tensor, high: Tensor, excess: Tensor, *state: Tensor) -> Tensor:
        return (excess > 0) & (low + 1 < high)

    def narrow_bracket(*state: Tensor) -> tuple[Tensor, ...]:
        low, high, excess, errors, was_above, iteration = state
        fraction = errors[0] / (errors[0] + errors[1])
        guess = compute_keys(to_float(low) + fraction * (to_float(high) - to_float(low)))
        guess = ops.where(iteration < _INTERPOLATION_ITERATIONS, guess, low // 2 + high // 2)
        guess = ops.where(iteration == 0, 1, guess)  # many weights may be exactly 0
        guess = ops.clip(guess, low + 1, high - 1)
        residual = count_below(pool, guess) - target_count
        is_above, error = residual >= 0, ops.abs(ops.cast(residual, "float32"))
        errors = errors * ops.where(was_above == ops.cast(is_above, "int32"), 0.5, 1.0)
        return (
            ops.where(is_above, low, guess),
            ops.where(is_above, guess, high),
            ops.where(is_above, residual, excess),
            ops.where(is_above, ops.stack([errors[0], error]), ops.stack([error, errors[1]])),
            ops.cast(is_above, "int32"),
            iteration + 1,
        )

    low, was_above, iteration = (ops.array(x, "int32") for x in (PRUNED_KEY - 2, -1, 0))
    high = ops.minimum(ops.max(pool), 2**31 - 2) + 1
    excess = math.prod(pool.shape) - target_count
    errors = ops.cast(ops.stack([target_count, excess]), "float32")  # at `low` and at `high`
    state = low, high, excess, errors, was_above, iteration
    _, high, excess, *_ = ops.while_loop(should_continue, narrow_bracket, state)
    return high, excess


def _find_prefix_end(flags: Tensor, count: Tensor) -> Tensor:
    """Returns the flat index that follows the first `count` True elements of the matrix `flags`."""
    row_counts = ops.sum(ops.cast(flags, "int32"), axis=1)
    is_earlier_row = ops.cast(ops.cumsum(row_counts) < count, "int32")
    row, remaining = ops.sum(is_earlier_row), count - ops.sum(is_earlier_row * row_counts)
    is_earlier_column = ops.cumsum(ops.cast(ops.take(flags, row, axis=0), "int32")) < remaining
    return row * _ROW_LENGTH + ops.sum(ops.cast(is_earlier_column, "int32")) + 1
