"""Metrics over pairs of features. They are computed in blocks, so memory grows linearly."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from kzoo.core.errors import DataError

_BLOCK_SIZE = 512


def kernel_distance(
    a: ArrayLike, b: ArrayLike, subsets: int = 100, subset_size: int = 1000, seed: int = 0
) -> tuple[float, float]:
    """Returns the mean and std of KID over random subsets (Bińkowski et al., 2018).

    KID is the unbiased squared MMD under the kernel (x·y/d + 1)³. It may be negative.

    Args:
        a: `(count, d)` features.
        b: `(count, d)` features.
        subsets: The number of subsets.
        subset_size: The size of each subset, limited to the size of the smaller set.
        seed: The seed for sampling the subsets.
    """
    x, y = _validate_features(a, b, min_count=2)
    size, rng = min(subset_size, len(x), len(y)), np.random.RandomState(seed)
    in_x, in_y = np.zeros((len(x), subsets)), np.zeros((len(y), subsets))
    for subset in range(subsets):
        for membership in (in_x, in_y):
            membership[rng.choice(len(membership), size, replace=False), subset] = 1

    # The subsets overlap, so each pair's kernel is computed once for all of them.
    def compute_mean_kernel(
        p: np.ndarray, in_p: np.ndarray, q: np.ndarray, in_q: np.ndarray
    ) -> np.ndarray:
        is_same_set, total = in_p is in_q, np.zeros(subsets)
        for rows in _iterate_blocks(len(p)):
            kernel = p[rows] @ q.T / p.shape[1] + 1
            kernel *= kernel * kernel
            if is_same_set:
                np.fill_diagonal(kernel[:, rows], 0)
            total += np.sum(in_p[rows] * (kernel @ in_q), axis=0)
        return total / (size * (size - 1 if is_same_set else size))

    within_sets = compute_mean_kernel(x, in_x, x, in_x) + compute_mean_kernel(y, in_y, y, in_y)
    estimates = within_sets - 2 * compute_mean_kernel(x, in_x, y, in_y)
    return float(estimates.mean()), float(estimates.std())


def precision_recall(generated: ArrayLike, real: ArrayLike, k: int = 3) -> tuple[float, float]:
    """Returns the precision and recall of `(count, d)` features (Kynkäänniemi et al., 2019).

    Each point has a ball whose radius is the distance to its `k`-th neighbor in the same set.
    Precision is the fraction of generated points inside a real point's ball. Recall is the reverse.
    """
    x, y = _validate_features(generated, real, min_count=k + 1)
    x, y = x - y.mean(0), y - y.mean(0)
    # Without a tolerance, rounding would determine whether a point on a ball's boundary is inside.
    tolerance = 1e-12 * max(np.vdot(z, z) / len(z) for z in (x, y))
    radii_x, radii_y = (_compute_squared_radii(z, k) + tolerance for z in (x, y))
    is_precise, is_recalled = np.zeros(len(x), bool), np.zeros(len(y), bool)
    for rows, distances in _iterate_squared_distances(x, y):
        is_precise[rows] = (distances <= radii_y).any(axis=1)
        is_recalled |= (distances <= radii_x[rows, None]).any(axis=0)
    return float(is_precise.mean()), float(is_recalled.mean())


def _compute_squared_radii(x: np.ndarray, k: int) -> np.ndarray:
    blocks = _iterate_squared_distances(x, x)
    return np.concatenate([np.partition(block, k)[:, k] for _, block in blocks])


def _iterate_squared_distances(x: np.ndarray, y: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    norms_x, norms_y = np.vecdot(x, x), np.vecdot(y, y)
    for rows in _iterate_blocks(len(x)):
        yield rows, norms_x[rows, None] + norms_y - 2 * (x[rows] @ y.T)


def _iterate_blocks(count: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK_SIZE) for start in range(0, count, _BLOCK_SIZE))


def _validate_features(a: ArrayLike, b: ArrayLike, min_count: int) -> tuple[np.ndarray, np.ndarray]:
    x, y = np.asarray(a, "float64"), np.asarray(b, "float64")
    if x.ndim != 2 or x.shape[1:] != y.shape[1:] or min(len(x), len(y)) < min_count:
        raise DataError(
            "Both feature arrays must have shape (count, d), with the same d and a count of "
            f"at least {min_count}. Received: {x.shape} and {y.shape}."
        )
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        raise DataError("The features must be finite. Received: NaN or infinity.")
    return x, y
