"""Runs the tests on every backend: `python -m tests [--slow] [PYTEST ARGUMENTS]`.

Keras fixes its backend at import, so each backend gets a process. The processes run in parallel,
because most of their time is single-threaded compilation.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

NO_TEST_SELECTED = 5


class Job(NamedTuple):
    backend: str
    markers: str
    is_optimized: bool = False  # whether the compilers have their default settings


# Slowest first. Tests that need to run only once go to torch, which compiles nothing.
JOBS = [
    Job("tensorflow", "not once and not slow and not optimized"),
    Job("jax", "not once and not slow and not optimized"),
    Job("torch", "once and not slow"),
    Job("torch", "not once and not slow"),
    Job("tensorflow", "optimized", is_optimized=True),
    Job("jax", "optimized", is_optimized=True),
]
SLOW_JOBS = [
    Job("tensorflow", "not once and (reference or contract)", is_optimized=True),
    Job("jax", "not once and (reference or contract)", is_optimized=True),
    Job("tensorflow", "not once and slow and not (reference or contract)"),
    Job("jax", "not once and slow and not (reference or contract)"),
    Job("torch", "slow"),
]


def run_job(job):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", job.markers]
    environment = os.environ | {
        "KERAS_BACKEND": job.backend,
        "KZOO_TEST_OPTIMIZED": str(int(job.is_optimized)),
        "OMP_NUM_THREADS": "1",  # idle threads spin
        "JAX_COMPILATION_CACHE_DIR": cache_directory,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
    }
    result = subprocess.run(
        [*command, *pytest_arguments], env=environment, capture_output=True, text=True
    )
    print(f"== {job.backend}: {job.markers}\n{result.stdout}{result.stderr}", flush=True)
    return result.returncode


parser = argparse.ArgumentParser(prog="python -m tests", allow_abbrev=False)
parser.add_argument("--slow", action="store_true", help="run only the slow jobs")
parser.add_argument("--backend", choices={job.backend for job in JOBS}, help="run only one backend")
args, pytest_arguments = parser.parse_known_args()
jobs = [job for job in (SLOW_JOBS if args.slow else JOBS) if args.backend in (None, job.backend)]
with tempfile.TemporaryDirectory() as cache_directory, ThreadPoolExecutor(os.cpu_count()) as pool:
    statuses = set(pool.map(run_job, jobs))
sys.exit(statuses - {NO_TEST_SELECTED} != {0})
