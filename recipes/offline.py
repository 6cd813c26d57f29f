"""Trains each family's offline recipe at a precision, and prints a log at its start and end.

Usage: `python recipes/offline.py [PRECISION] [RECIPE ...]`. The results are in docs/devices.md.
"""

import sys
import time

import numpy as np

import kzoo

LOGS = {
    "digits_ebm": "recovery_error",
    "digits_axial": "loss",
    "cubes_gqn": "mse",
    "photo_inpaint": "psnr",
    "digits_safe": "accuracy",
}

precision, *names = sys.argv[1:] or ["float32"]
for name in names or LOGS:
    start = time.perf_counter()
    log = kzoo.recipes.get(name).override({"train.precision": precision}).fit().history[LOGS[name]]
    log, seconds = log[np.isfinite(log)], time.perf_counter() - start
    first, *_, last = map(np.mean, np.array_split(log, min(len(log), 100)))
    print(f"| `{name}` | `{LOGS[name]}` | {first:.3g} | {last:.3g} | {seconds:.0f} s |")
