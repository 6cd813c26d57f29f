"""The Fréchet distance between Gaussians (Heusel et al., 2017), always in float64."""

import functools

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from kzoo.core.errors import DataError


class Gaussian:
    """A mean `(d,)` and a covariance `(d, d)`, which may be singular."""

    def __init__(self, mean: ArrayLike, covariance: ArrayLike) -> None:
        self.mean = np.atleast_1d(np.asarray(mean, "float64"))
        self.covariance = np.atleast_2d(np.asarray(covariance, "float64"))
        if self.mean.ndim != 1 or self.covariance.shape != self.mean.shape * 2:
            raise DataError(
                "`mean` and `covariance` must have shapes (d,) and (d, d). "
                f"Received: {self.mean.shape} and {self.covariance.shape}."
            )
        if not (np.isfinite(self.mean).all() and np.isfinite(self.covariance).all()):
            raise DataError("`mean` and `covariance` must be finite. Received: NaN or infinity.")
        probe = np.cos(np.arange(len(self.mean)))  # 20 times faster than reading the transpose
        asymmetry = np.abs(self.covariance @ probe - probe @ self.covariance).max()
        if asymmetry > 1e-5 * abs(self.covariance.trace()):
            raise DataError(f"`covariance` must be symmetric. Received: asymmetry={asymmetry:g}.")

    @functools.cached_property
    def _cholesky(self) -> tuple[np.ndarray, np.ndarray, int]:
        """L, a permutation of the features and the rank. The permuted covariance is L Lᵀ."""
        lower, permutation, rank = _factorize_covariance(self.covariance)
        if np.isclose(np.sum(lower * lower), self.covariance.trace(), rtol=1e-9, atol=0):
            return lower, permutation, rank
        # The factorization is inaccurate if rounding to float32 caused negative eigenvalues.
        values, vectors = linalg.eigh(self.covariance)
        return _factorize_covariance(vectors * _zero_rounding_errors(values) @ vectors.T)

    def distance(self, other: Gaussian) -> float:
        """Returns |m₁ - m₂|² + tr S₁ + tr S₂ - 2 tr √(Lᵀ S₂ L). L, with S₁ = L Lᵀ, is cached."""
        if self.mean.shape != other.mean.shape:
            raise DataError(
                "Both Gaussians must have the same dimension. "
                f"Received: {len(self.mean)} and {len(other.mean)} features."
            )
        lower, permutation, rank = self._cholesky
        permuted = other.covariance.take(permutation, 0).take(permutation, 1).T
        inner, _ = linalg.lapack.dsygst(permuted, lower, itype=2, lower=True, overwrite_a=True)
        squares = linalg.eigvalsh(inner[:rank, :rank], overwrite_a=True, check_finite=False)
        traces = self.covariance.trace(), other.covariance.trace()
        root_trace = np.sqrt(_zero_rounding_errors(squares, traces[0] * traces[1])).sum()
        mean_term = np.sum(np.square(self.mean - other.mean))
        return max(float(mean_term + sum(traces) - 2 * root_trace), 0.0)


def _factorize_covariance(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    packed, pivots, rank, _ = linalg.lapack.dpstrf(covariance.T, lower=True)
    packed[:, rank:] = 0
    return np.triu(packed.T).T, pivots - 1, rank


def _zero_rounding_errors(values: np.ndarray, scale: float | None = None) -> np.ndarray:
    """Zeroes the eigenvalues that are rounding errors, since the square root amplifies them.

    A singular matrix has such errors of both signs, so the minimum estimates their magnitude.
    """
    minimum = values.min(initial=0)
    if minimum < -1e-4 * abs(values.sum() if scale is None else scale):
        raise DataError(f"A covariance must have no negative eigenvalues. Received: {minimum:g}.")
    return np.where(values > -2 * minimum, values, 0)


def frechet_distance(
    mean_a: ArrayLike, cov_a: ArrayLike, mean_b: ArrayLike, cov_b: ArrayLike
) -> float:
    """Returns the squared Fréchet distance of two Gaussians, which is real and never negative."""
    return Gaussian(mean_a, cov_a).distance(Gaussian(mean_b, cov_b))


class Moments:
    """Accumulates the mean and covariance of batches of features, in constant memory."""

    def __init__(self) -> None:
        self.count = 0

    def update(self, features: np.ndarray) -> None:
        """Adds `(batch, d)` features."""
        x = np.asarray(features, "float64")
        if not np.isfinite(x).all():
            raise DataError("`features` must be finite. Received: NaN or infinity.")
        if not self.count:  # centering near the mean avoids catastrophic cancellation
            self._origin, self._sum = x.mean(0), np.zeros(x.shape[1])
            self._products = np.zeros((x.shape[1],) * 2, order="F")
        x = x - self._origin
        self.count += len(x)
        self._sum += x.sum(0)
        self._products = linalg.blas.dsyrk(1, x.T, 1, self._products, lower=True, overwrite_c=True)

    def compute_gaussian(self) -> Gaussian:
        """Returns the mean, and the covariance with the divisor n - 1."""
        if self.count < 2:
            raise DataError(f"A covariance needs at least 2 images. Received: {self.count}.")
        shift = self._sum / self.count
        products = self._products + np.tril(self._products, -1).T
        covariance = (products - self.count * np.outer(shift, shift)) / (self.count - 1)
        return Gaussian(self._origin + shift, covariance)
