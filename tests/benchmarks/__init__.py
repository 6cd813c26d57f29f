"""Timings, run by hand: `python -m tests.benchmarks NAME --json`. No test depends on them."""
