"""Metrics of feature arrays, against known values and direct formulas."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, special, stats
from scipy.spatial.distance import cdist

from kzoo.core.errors import DataError
from kzoo.metrics import frechet_distance, inception_score, kernel_distance, precision_recall
from kzoo.metrics.frechet import Moments
from kzoo.metrics.statistics import InceptionScore

pytestmark = pytest.mark.once

seeds = st.integers(0, 2**31)


def compute_moments(x):
    return x.mean(0), np.cov(x.T)


def compute_frechet_by_svd(x, y):
    """Computes the Fréchet distance from the features, with no covariance or matrix root."""
    a, b = ((z - z.mean(0)) / np.sqrt(len(z) - 1) for z in (x, y))
    shift = np.sum((x.mean(0) - y.mean(0)) ** 2)
    return shift + np.sum(a * a) + np.sum(b * b) - 2 * linalg.svdvals(a @ b.T).sum()


@pytest.mark.parametrize(
    ("gaussians", "expected"),
    [
        (([0, 0], np.diag([1, 4]), [3, 4], np.diag([4, 9])), 27),
        (([0, 0], [[2, 1], [1, 2]], [0, 0], np.diag([1, 4])), 0.77122044765434),
        (([1, 1], np.diag([1, 0]), [1, 1], np.diag([0, 1])), 2),
        (([0, 0], np.zeros((2, 2)), [0, 1], np.eye(2)), 3),
        ((0, 4, 1, 9), 2),
    ],
)
def test_known_frechet_distances(gaussians, expected):
    actual = frechet_distance(*gaussians)
    assert type(actual) is float
    assert actual == pytest.approx(expected, abs=1e-12)


@given(seeds, st.integers(2, 90), st.integers(2, 90), st.integers(2, 60), st.booleans())
def test_frechet_distance_of_any_rank(seed, x_count, y_count, width, has_constant_feature):
    rng = np.random.default_rng(seed)
    x, y = (
        rng.normal(size=(n, width)) @ rng.normal(size=(width, width)) for n in (x_count, y_count)
    )
    x[:, 0] *= not has_constant_feature
    expected = compute_frechet_by_svd(x, y)
    assert frechet_distance(*compute_moments(x), *compute_moments(y)) == pytest.approx(
        expected, rel=1e-7
    )
    assert frechet_distance(*compute_moments(y), *compute_moments(x)) == pytest.approx(
        expected, rel=1e-7
    )


@pytest.mark.parametrize("counts", [(128, 2000), (2000, 128), (100, 128)])
@pytest.mark.parametrize(("dtype", "error"), [("float64", 1e-11), ("float32", 1e-6)])
def test_few_samples_lose_no_accuracy(counts, dtype, error):
    rng = np.random.default_rng(0)
    x, y = (rng.exponential(size=(count, 512)) for count in counts)
    stored = [part.astype(dtype) for part in (*compute_moments(x), *compute_moments(y))]
    assert frechet_distance(*stored) == pytest.approx(compute_frechet_by_svd(x, y), rel=error)


def test_singular_gaussian_has_zero_distance_to_itself():
    gaussian = compute_moments(np.random.default_rng(0).exponential(size=(10, 2048)))
    assert 0 <= frechet_distance(*gaussian, *gaussian) < 1e-3


@pytest.mark.parametrize("batch", [1, 7, 64])
def test_streamed_moments_far_from_zero(batch):
    x = (1000 + np.random.default_rng(0).normal(size=(200, 16))).astype("float32")
    streamed = Moments()
    for start in range(0, len(x), batch):
        streamed.update(x[start : start + batch])
    mean, covariance = compute_moments(x.astype("float64"))
    np.testing.assert_allclose(streamed.compute_gaussian().mean, mean, rtol=0, atol=1e-8)
    np.testing.assert_allclose(
        streamed.compute_gaussian().covariance, covariance, rtol=0, atol=1e-8
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: frechet_distance([0], [[np.nan]], [0], [[1]]), "NaN"),
        (lambda: frechet_distance([0, 0], np.eye(2), [0], [[1]]), "2 and 1 features"),
        (lambda: frechet_distance([0, 0], np.eye(3), [0], [[1]]), r"\(d,\) and \(d, d\)"),
        (lambda: frechet_distance([0, 0], [[1, 1], [0, 1]], [0, 0], np.eye(2)), "symmetric"),
        (lambda: frechet_distance([0, 0], [[1, 2], [2, 1]], [0, 0], np.eye(2)), "negative"),
        (lambda: frechet_distance([0, 0], np.eye(2), [0, 0], [[1, 2], [2, 1]]), "negative"),
        (lambda: Moments().update(np.full((2, 2), np.inf)), "infinity"),
        (lambda: Moments().compute_gaussian(), "at least 2"),
        (lambda: kernel_distance([[0]], [[1], [2]]), "at least 2"),
        (lambda: precision_recall(np.eye(3), np.eye(3)), "at least 4"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(DataError, match=message):
        call()


def compute_reference_kid(x, y):
    xx, yy, xy = ((p @ q.T / x.shape[1] + 1) ** 3 for p, q in ((x, x), (y, y), (x, y)))
    within = sum((k.sum() - k.trace()) / (len(k) * (len(k) - 1)) for k in (xx, yy))
    return within - 2 * xy.mean()


def test_kid():
    assert kernel_distance([[0], [1]], [[1], [2]], subsets=1) == (9.5, 0)
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 600, 5)) + np.array([0, 0.5])[:, None, None]
    assert kernel_distance(x, y) == pytest.approx((compute_reference_kid(x, y), 0), abs=1e-9)
    # Subsets estimate the full sets' value without bias.
    mean, std = kernel_distance(x, y, subsets=400, subset_size=50)
    assert 0 < abs(mean - compute_reference_kid(x, y)) < 4 * std / 20


def test_known_precision_and_recall():
    generated, real = [[0.4], [0.5], [0.6], [0.7]], [[0], [1], [2], [3]]
    assert precision_recall(generated, real, k=1) == (1, 0)


@given(seeds, st.integers(4, 700), st.integers(4, 700), st.booleans())
def test_precision_and_recall_by_brute_force(seed, x_count, y_count, ties):
    rng = np.random.default_rng(seed)
    x, y = 1000 + 3 * rng.normal(size=(x_count, 3)), 1002 + 3 * rng.normal(size=(y_count, 3))
    x, y = (x.round(), y.round()) if ties else (x, y)

    def compute_coverage(points, centers):
        radii = np.sort(cdist(centers, centers), axis=1)[:, 3]
        return (cdist(points, centers) <= radii).any(axis=1).mean()

    assert precision_recall(x, y) == (compute_coverage(x, y), compute_coverage(y, x))


def test_inception_score():
    logits = 3 * np.random.default_rng(0).normal(size=(50, 7))
    p = special.softmax(logits, axis=1)
    expected = np.exp(stats.entropy(p, p.mean(0), axis=1).mean())
    assert inception_score(logits, splits=1) == pytest.approx((expected, 0))
    assert inception_score(np.tile(logits[0], (50, 1))) == pytest.approx((1, 0))

    streamed = InceptionScore(50)
    for batch in np.array_split(logits, 7):
        streamed.update(batch)
    assert streamed.result() == pytest.approx(inception_score(logits))


def test_inception_score_of_images_sorted_by_class():
    assert inception_score(100 * np.eye(10).repeat(300, axis=0))[0] > 9.7
