"""Resuming in real processes: after signals, after a full disk, and on another backend."""

import os
import random
import signal
import sys
import time
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

import keras
import numpy as np
import pytest

import kzoo
from kzoo.core.errors import RunError
from kzoo.core.startup import BACKENDS
from tests.toys import load_final_state, make_toy_recipe, run_python
from tests.training.test_runs import read_logged_steps

OVERRIDES = {"train.steps": 60, "train.checkpoint_every_steps": 4}

FAILURE_SCRIPT = f"""
import os, resource, signal, sys, time
sys.modules["tensorflow"] = None  # its import takes seconds
import keras, numpy, kzoo.training.fit
from tests.toys import RunAtStep, make_toy_recipe

# Each input line starts one process, which is forked so that Keras is imported only once.
while request := sys.stdin.readline():
    if not (process_id := os.fork()):
        break
    print("\\nstatus", os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]), flush=True)
else:
    sys.exit()
failure, step = request.split()[0], int(request.split()[1])

def kill_while_writing(model):
    def write_partial_file(path, **arrays):
        path.write_bytes(b"PK half of a checkpoint")
        os.kill(os.getpid(), signal.SIGKILL)
    numpy.savez = write_partial_file

def fill_disk(model):  # no file may grow past 4 kB, which is less than a checkpoint
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

def print_ready(model):
    print("\\nready", os.getpid(), flush=True)

actions = {{"mid-write": kill_while_writing, "full": fill_disk, "signal": print_ready}}
delay = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: time.sleep(0.03))
make_toy_recipe({OVERRIDES}).fit("run", [RunAtStep(step, actions[failure]), delay])
"""


@pytest.fixture
def fork_server():
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", FAILURE_SCRIPT]
    with Popen(command, env=env, stdin=PIPE, stdout=PIPE, stderr=STDOUT, text=True) as server:
        yield server


@pytest.mark.once
@pytest.mark.skipif(keras.config.backend() != "torch", reason="the other frameworks cannot fork")
@pytest.mark.usefixtures("no_curves")
def test_resume_after_failure_matches_uninterrupted_run(fork_server):
    rng = random.Random(0)

    def run_with_failure(failure, signal_number=None):
        step, output = kzoo.load_run("run").step if Path("run").exists() else 4, ""
        print(failure, step + 2, file=fork_server.stdin, flush=True)
        for line in fork_server.stdout:
            output += line
            if line.startswith("status"):
                return int(line.split()[1]), output, step
            if line.startswith("ready"):
                with pytest.raises(RunError, match="in use"):
                    make_toy_recipe(OVERRIDES).fit("run")
                time.sleep(rng.uniform(0, 0.15))
                os.kill(int(line.split()[1]), signal_number)
        pytest.fail(output)

    assert run_with_failure("mid-write")[0] == -signal.SIGKILL
    assert kzoo.load_run("run").step == 4

    status, output, step = run_with_failure("full")
    assert status == 1
    assert "RunError: Could not write" in output
    assert kzoo.load_run("run").step == step

    for signal_number, expected_status in [(signal.SIGTERM, 143), (signal.SIGINT, -signal.SIGINT)]:
        status, output, step = run_with_failure("signal", signal_number)
        assert status == expected_status, output
        assert f"Saved at step {kzoo.load_run('run').step}." in output
        assert kzoo.load_run("run").step == read_logged_steps("run")[-1] >= step + 2

    assert run_with_failure("signal", signal.SIGKILL)[0] == -signal.SIGKILL

    make_toy_recipe(OVERRIDES).fit("run")
    make_toy_recipe(OVERRIDES).fit("uninterrupted")
    np.testing.assert_equal(load_final_state("run"), load_final_state("uninterrupted"))
    assert read_logged_steps("run") == list(range(1, 61))
    assert not list(Path("run").rglob(".unfinished*"))


RECIPE_SCRIPT = """
import kzoo
recipe = kzoo.recipes.digits_ebm().override({
    "model.width": 4, "model.width_multipliers": [1], "model.langevin_steps": 1,
    "model.activation": "swish", "model.final_activation": "swish", "optimizer.warmup_steps": 0,
    "optimizer.decay": "constant", "train.steps": 2, "train.batch_size": 4, "monitor.samples": 0,
    "data.held_out_share": 0,  # validation would compile a second step
})
"""

START_SCRIPT = (
    RECIPE_SCRIPT
    + """
import sys, keras, numpy
model = recipe.build()
model.fit(numpy.zeros((2, 8, 8, 1), "uint8"), verbose=0)
model.save(f"{sys.argv[1]}.keras")
numpy.save(f"{sys.argv[1]}.npy", model.sample(2))
recipe.fit(sys.argv[1])
"""
)

RESUME_SCRIPT = (
    RECIPE_SCRIPT
    + """
import shutil, sys, keras, numpy
for origin in sys.argv[2:]:
    model = keras.saving.load_model(f"{origin}.keras")  # after only `import kzoo`
    assert model.step == int(model.optimizer.iterations.numpy()) == 1
    assert model.jit_compile == (sys.argv[1] != "torch")
    numpy.testing.assert_allclose(model.sample(2), numpy.load(f"{origin}.npy"), atol=1)
    recipe.override({"train.steps": 4}).fit(shutil.copytree(origin, f"{origin}-{sys.argv[1]}"))
"""
)


@pytest.mark.once
@pytest.mark.slow  # `test_formats.py` also opens and resumes saved runs on every backend
def test_runs_and_keras_files_load_on_all_backends():
    for name in BACKENDS:
        run_python(START_SCRIPT, name, KERAS_BACKEND=name)
    for name in BACKENDS:
        run_python(RESUME_SCRIPT, name, *BACKENDS, KERAS_BACKEND=name)
    for origin in BACKENDS:
        expected = load_final_state(f"{origin}-{origin}")
        for name in BACKENDS:
            actual = load_final_state(f"{origin}-{name}")
            assert actual["step"] == 4
            np.testing.assert_allclose(actual["loss"], expected["loss"], atol=1e-5)
            for actual_weight, expected_weight in zip(
                actual["model"], expected["model"], strict=True
            ):
                np.testing.assert_allclose(actual_weight, expected_weight, atol=2e-4)
