"""A recipe's overhead per step, and the start-up time of the command line."""

import functools
import os
import subprocess
import sys
import tempfile
import time

import kzoo
from tests.benchmarks.measure import measure_seconds, summarize_timings


def time_overhead(name):
    """Times one monitoring period, with its checkpoints and previews, beside its bare steps.

    Both come from the same run, since a shared machine's speed changes from minute to minute.
    """
    import keras

    recipe = kzoo.recipes.get(name)
    period, starts, ends = recipe.monitor.every_steps, [], []

    class StepTimer(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            step = self.model.train_function

            def run_timed_step(*args):
                starts.append(time.perf_counter())
                return step(*args), ends.append(time.perf_counter())

            self.model.train_function = lambda *args: run_timed_step(*args)[0]

    with tempfile.TemporaryDirectory() as directory:
        recipe.override({"train.steps": 2 * period + 1}).fit(directory, [StepTimer()])
    return summarize_timings(0, (starts[-1] - starts[period]) / period) | {
        "bare_seconds": (sum(ends[period:-1]) - sum(starts[period:-1])) / period,
        "period_end_seconds": starts[-1] - ends[-2],
    }


def time_startup(name):
    """Times `kzoo train` for one step in a new process: with an empty cache, and then resuming."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "kzoo", "train", name, "--out", f"{directory}/run"]
        command += ["--monitor.samples", "0", "--optimizer.decay", "constant", "--train.steps"]
        env = os.environ | {"KZOO_CACHE": f"{directory}/cache"}
        run = functools.partial(subprocess.run, env=env, check=True, capture_output=True)
        return summarize_timings(
            *(measure_seconds(functools.partial(run, [*command, n])) for n in "12")
        )


WORKLOADS = {
    f"{prefix}-{name}": functools.partial(workload, name)
    for prefix, workload in (("overhead", time_overhead), ("start", time_startup))
    for name in ("digits_ebm", "digits_axial", "cubes_gqn", "digits_safe")
}
