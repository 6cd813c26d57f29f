"""Sample metrics during a run, `run.evaluate()`, and `kzoo evaluate` during training."""

import dataclasses
import json
import os
import signal
import socket
from pathlib import Path

import numpy as np
import pytest

import kzoo
from kzoo.cli import main
from kzoo.core.errors import RunError, WeightsError
from kzoo.io.checkpoints import CheckpointStore, lock_directory
from kzoo.metrics import networks
from kzoo.training.watch import watch_checkpoints
from tests.toys import (
    InjectedError,
    RunAtStep,
    Toy,
    build_feature_model,
    load_final_state,
    make_images,
    make_toy_recipe,
    raise_injected_error,
    read_directory,
    start_python,
)

pytestmark = pytest.mark.usefixtures("no_curves")

SAMPLE_METRICS = {"monitor.fid_samples": 10, "monitor.fid_network": "tiny.keras"}


@pytest.fixture(autouse=True)
def _save_input_files(_use_temporary_directory):
    build_feature_model((4, 4, 1)).save("tiny.keras")
    np.save("images.npy", make_images(42))


@pytest.fixture
def refused_url():
    """A URL whose port is bound but not listening, so that connections are refused."""
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{server.getsockname()[1]}/w"


def make_recipe(overrides=None):
    return make_toy_recipe(
        {"data.source": "images.npy", "data.held_out_share": 0.5} | (overrides or {})
    )


@pytest.mark.once
def test_sample_metrics_describe_the_model_of_the_current_stage(monkeypatch):
    recipe = make_recipe(SAMPLE_METRICS | {"optimizer.decay": "constant"})
    expected = recipe.override({"train.steps": 6}).fit("one-stage").history[6]["fd_tiny_10"]
    stages = {"first": (1, {}), "second": (1, {})}
    monkeypatch.setattr(type(recipe.model), "stage_changes", lambda *args: stages)
    history = recipe.override({"monitor.fid_every_steps": 6}).fit("two-stages").history
    assert history[6]["fd_tiny_10"] == pytest.approx(expected, rel=1e-5)
    assert history[12]["fd_tiny_10"] != pytest.approx(expected, rel=1e-3)


def test_sample_metrics_use_ema_weights_and_do_not_affect_training():
    baseline = make_recipe().fit("baseline")
    run = make_recipe(SAMPLE_METRICS | {"monitor.fid_every_steps": 5}).fit("monitored")
    for key in ("model", "optimizer"):
        np.testing.assert_equal(
            load_final_state("monitored")[key], load_final_state("baseline")[key]
        )
    assert [step for step in run.history if "fd_tiny_10" in run.history[step]] == [5, 10, 12]
    last = json.loads(Path("monitored/scores.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["samples"]["count"], last["reference"]["count"]) == (12, 10, 21)

    ema_metrics, raw_metrics = (baseline.evaluate(SAMPLE_METRICS, raw=raw) for raw in (False, True))
    assert ema_metrics["fd_tiny_10"] == pytest.approx(run.history[12]["fd_tiny_10"], rel=1e-4)
    assert raw_metrics["fd_tiny_10"] != pytest.approx(ema_metrics["fd_tiny_10"], rel=1e-3)
    assert (ema_metrics.record["weights"], raw_metrics.record["weights"]) == ("averaged", "raw")


@pytest.mark.once
def test_evaluation_is_independent_of_batch_size_and_writes_nothing():
    baseline = make_recipe().fit("baseline")
    before, ema_metrics = read_directory("baseline"), baseline.evaluate(SAMPLE_METRICS)
    for size in (1, 8, 64):
        metrics = baseline.evaluate({"train.batch_size": size})
        assert metrics == {"loss": pytest.approx(ema_metrics["loss"], rel=1e-5)}
        assert metrics.record["data"]["count"] == 21
    assert read_directory("baseline") == before


@pytest.mark.once
class TestEvaluation:
    def test_missing_weights_disable_sample_metrics(self, refused_url, monkeypatch, capsys):
        unreachable = dataclasses.replace(networks.WEIGHTS["inception"], urls=(refused_url,))
        monkeypatch.setitem(networks.WEIGHTS, "inception", unreachable)
        run = make_recipe({"monitor.fid_samples": 10}).fit("run")
        assert (
            f"Sample metrics are disabled. Could not get {refused_url}" in capsys.readouterr().out
        )
        assert list(run.evaluate()) == ["loss"]
        assert "Sample metrics are disabled" in capsys.readouterr().err
        with pytest.raises(WeightsError, match=r"monitor\.fid_network"):
            run.evaluate({"monitor.fid_samples": 20})

    def test_sigint_during_sample_metrics_saves_a_checkpoint(self, monkeypatch):
        monkeypatch.setattr(
            Toy, "sample", lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGINT)
        )
        with pytest.raises(KeyboardInterrupt):
            make_recipe(SAMPLE_METRICS | {"monitor.fid_every_steps": 5}).fit("run")
        assert kzoo.load_run("run").step == 5

    def test_new_source_is_fully_evaluated_and_moved_source_keeps_its_split(self):
        run = make_recipe().fit("run")
        expected = run.evaluate()
        np.save("other.npy", 255 - make_images(7))
        Path("images.npy").rename("moved.npy")
        assert run.evaluate({"data.source": "moved.npy"}) == expected
        assert run.evaluate({"data.source": "other.npy"}).record["data"]["count"] == 7

    def test_evaluate_command_writes_metrics_and_previews(self, capsys):
        run = make_recipe().fit("run")
        capsys.readouterr()
        flags = ["--monitor.samples", "2", "--monitor.fid_samples", "10"]
        assert (
            main(["evaluate", "run", "--json", *flags, "--monitor.fid_network", "tiny.keras"]) == 0
        )
        line = capsys.readouterr().out
        assert json.loads(line)["scores"] == run.evaluate(SAMPLE_METRICS)
        assert Path("run/evaluation/samples-averaged-0000012.png").exists()

        assert main(["evaluate", "run", "--raw", "--watch"]) == 0  # the run is finished
        assert "raw" in capsys.readouterr().out
        first, second = Path("run/evaluation/scores.jsonl").read_text().splitlines(keepends=True)
        assert (first, json.loads(second)["weights"]) == (line, "raw")
        assert make_recipe({"train.steps": 13}).fit("run").step == 13

    def test_watch_skips_corrupt_and_deleted_checkpoints(self, capsys):
        with pytest.raises(InjectedError):
            make_recipe({"train.checkpoints_kept": 9}).fit(
                "run", [RunAtStep(11, raise_injected_error)]
            )
        store, lock = CheckpointStore(Path("run/checkpoints")), lock_directory(Path("run"))
        hidden = {step: store.path(step).rename(f"{step}.npz") for step in (4, 6, 8, 10)}
        runs = watch_checkpoints(Path("run"), timeout=60, poll_interval=0.01)
        assert next(runs).step == 2

        store.path(4).write_bytes(hidden[4].read_bytes()[:500])
        Path("run/checkpoints/.unfinished-step-000000006.npz").write_bytes(b"PK half")
        hidden[8].rename(store.path(8))
        store.path(2).unlink()
        assert next(runs).step == 8
        hidden[10].rename(store.path(10))
        lock.release()
        assert [run.step for run in runs] == [10]
        assert "step-000000004.npz is corrupt" in capsys.readouterr().err

        assert [
            run.step for run in watch_checkpoints(Path("run"), timeout=0.05, poll_interval=0.01)
        ] == [10]
        with pytest.raises(RunError, match=r"no checkpoint to evaluate.* for 0\.05 seconds"):
            next(watch_checkpoints(Path("mistyped"), timeout=0.05, poll_interval=0.01))
        assert not Path("mistyped").exists()

    def test_watch_evaluates_every_checkpoint_of_another_process(self):
        code = "import sys, tests.toys, kzoo.cli; sys.exit(kzoo.cli.main())"
        watcher = start_python(code, "evaluate", "run", "--watch", "--json", "--timeout", "120")
        assert any("waiting" in line for line in watcher.stdout)
        results = []

        def wait_for_result(model):
            results.append(json.loads(next(line for line in watcher.stdout if line[0] == "{")))

        run = make_recipe().fit("run", [RunAtStep(step, wait_for_result) for step in (3, 5, 7, 9)])
        results += [json.loads(line) for line in watcher.stdout if line[0] == "{"]
        assert watcher.wait() == 0
        assert [result["step"] for result in results] == [2, 4, 6, 8, 10, 12]
        assert results[-1]["scores"] == pytest.approx(run.evaluate())
