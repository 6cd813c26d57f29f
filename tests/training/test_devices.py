"""Virtual CPU devices and loopback processes, compared with one device."""

import json
import signal
import socket
import time
from pathlib import Path

import keras
import numpy as np
import pytest

import kzoo
from tests import on_devices
from tests.toys import SLOW_IF_COMPILED, build_feature_model, load_final_state, start_python

pytestmark = pytest.mark.usefixtures("no_curves")

BACKEND = keras.config.backend()
CHILD_SCRIPT = "from tests.on_devices import main; main()"


@pytest.fixture(autouse=True)
def _save_feature_network(_use_temporary_directory):
    build_feature_model((4, 4, 3)).save("tiny.keras")


def start_jobs(count, multiprocess, *jobs):
    """Starts `jobs` on `count` processes, or on `count` virtual devices of one process."""
    env = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    if not multiprocess:
        return [start_python(CHILD_SCRIPT, *jobs, JAX_NUM_CPU_DEVICES=str(count), **env)]
    with socket.create_server(("127.0.0.1", 0)) as server:
        env["KERAS_DISTRIBUTION_JOB_ADDRESSES"] = f"127.0.0.1:{server.getsockname()[1]}"
    env |= dict.fromkeys(("KERAS_DISTRIBUTION_NUM_PROCESSES", "WORLD_SIZE"), str(count))
    ranks = (dict.fromkeys(("KERAS_DISTRIBUTION_PROCESS_ID", "RANK"), str(i)) for i in range(count))
    return [start_python(CHILD_SCRIPT, *jobs, **env, **rank) for rank in ranks]


def wait_for_success(processes):
    outputs = [process.communicate(timeout=900)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), "".join(outputs)
    return outputs


def read_json(path):
    return json.loads(Path(path).read_text())


def assert_trees_close(actual, expected):
    for a, b in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        np.testing.assert_allclose(np.array(a, float), np.array(b, float), atol=1e-5, rtol=1e-5)


def load_comparable_state(directory):
    """Omits Keras' running means for the epoch, which are local to each process."""
    state = load_final_state(directory)
    state["model"] = kzoo.load_run(directory).model.get_weights()
    # The Fréchet distance is computed whenever a run ends, so compare only the last value.
    return state | {key: values[-1] for key, values in state.items() if "_tiny_" in key}


def assert_runs_close(actual_directory, expected_directory):
    assert_trees_close(*map(load_comparable_state, (actual_directory, expected_directory)))


MULTIPROCESS_MODES = {"jax": [False, True], "tensorflow": [False], "torch": [True]}[BACKEND]


@pytest.mark.parametrize("multiprocess", MULTIPROCESS_MODES)
def test_two_devices_match_one_and_resume_across_device_counts(multiprocess):
    on_devices.train_toy(3, "one_then_two")
    jobs = ["train_toy:6:two", "train_toy:6:one_then_two", "train_toy:3:two_then_one"]
    jobs += ["run_keras_loops:2", "run_batch_norm_step:2"]
    jobs += ["count_collectives"] if multiprocess else []
    outputs = wait_for_success(start_jobs(2, multiprocess, *jobs))
    assert "2 devices" in outputs[0]
    assert not any("Finished" in output for output in outputs[1:])
    if multiprocess:  # after steps 1, 21 and 40: the next interval, and any signal
        assert read_json("collectives.json") == 3 * 2
    on_devices.train_toy(6, "one")
    on_devices.train_toy(6, "two_then_one")
    for directory in ("two", "one_then_two", "two_then_one"):
        assert_runs_close(directory, "one")
    assert kzoo.load_run("two").history[6]["fd_tiny_9"] > 0

    on_devices.run_keras_loops("1")
    expected, paths = read_json("loops-1-0.json"), list(Path().glob("loops-2*.json"))
    assert len(paths) == len(outputs)
    for path in paths:
        actual = read_json(path)
        assert len(set(map(tuple, actual.pop("dropout")))) == 2
        assert_trees_close(actual, {name: expected[name] for name in actual})

    on_devices.run_batch_norm_step("1")
    actual, expected = read_json("batch-norm-2-0.json"), read_json("batch-norm-1-0.json")
    assert_trees_close(actual["weights"], expected["weights"])
    assert_trees_close(actual["variance"], expected["mean_of_variances"])


@pytest.mark.slow
def test_four_devices_match_one_on_uneven_batches():
    wait_for_success(start_jobs(4, BACKEND == "torch", "run_keras_loops:4"))
    on_devices.run_keras_loops("1")
    actual, expected = read_json("loops-4-0.json"), read_json("loops-1-0.json")
    assert len(set(map(tuple, actual.pop("dropout")))) == 4
    assert_trees_close(actual, {name: expected[name] for name in actual})


@pytest.mark.parametrize(
    "multiprocess", [pytest.param(mode, marks=SLOW_IF_COMPILED) for mode in MULTIPROCESS_MODES]
)
def test_every_family_matches_one_device(multiprocess):
    jobs = [f"train_family:{name}:two" for name in on_devices.FAMILY_OVERRIDES]
    wait_for_success(start_jobs(2, multiprocess, *jobs))
    for name in on_devices.FAMILY_OVERRIDES:
        on_devices.train_family(name, "one")
        assert_runs_close(f"{name}-two", f"{name}-one")
        assert_trees_close(read_json(f"{name}-two.json"), read_json(f"{name}-one.json"))


@pytest.mark.skipif(BACKEND == "tensorflow", reason="its workers listen on every address")
@pytest.mark.parametrize(
    "signal_number",
    [pytest.param(x, marks=SLOW_IF_COMPILED) for x in (signal.SIGKILL, signal.SIGTERM)],
)
def test_terminating_one_process_terminates_the_others(signal_number):
    main_process, peer = start_jobs(2, True, "train_toy:100000:run")
    while not list(Path("run/checkpoints").glob("step-*")) and main_process.poll() is None:
        time.sleep(0.1)
    peer.send_signal(signal_number)
    output = main_process.communicate(timeout=300)[0]
    peer.communicate(timeout=300)
    assert main_process.returncode != 0
    assert ("Saved at step" if signal_number == signal.SIGTERM else "Another process") in output
    step = kzoo.load_run("run").step
    assert on_devices.train_toy(step + 1, "run").step == step + 1


@pytest.mark.once
def test_train_command_launches_torch_processes():
    flags = "train digits_safe --train.steps 2 --train.devices 2 --monitor.samples 0 --out run"
    code = f"import sys, kzoo.cli; sys.exit(kzoo.cli.main({flags.split()}))"
    process = start_python(code, KERAS_BACKEND="torch", CUDA_VISIBLE_DEVICES="")
    (output,) = wait_for_success([process])
    assert output.count("2 devices (cpu) in 2 processes") == output.count("Finished at step 2") == 1
