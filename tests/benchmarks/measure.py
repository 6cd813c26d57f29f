import statistics
import time

import numpy as np

import kzoo  # noqa: F401 (chooses the backend before Keras is imported)


def measure_seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure(function, repeats):
    """Times the first call, and the median of those after it."""
    return summarize_timings(*(measure_seconds(function) for _ in range(repeats + 1)))


def measure_fit(model, batch, repeats):
    """Times the first step of one `fit`, and the median of those after it."""
    from kzoo.training.bench import measure_step_times

    return summarize_timings(*measure_step_times(model, batch, repeats, budget_seconds=0))


def summarize_timings(first, *later):
    from kzoo.training.bench import get_peak_memory_mb

    result = {
        "seconds": statistics.median(later or [first]),
        "first_call_seconds": first,
        "peak_mb": get_peak_memory_mb(),
    }
    square = np.ones(
        (4096, 4096), "float32"
    )  # the machine's throughput, to compare across machines
    return result | {
        "matmul_gflops": 2
        * 4096**3
        / 1e9
        / min(measure_seconds(lambda: square @ square) for _ in range(3))
    }
