"""A run's directory, and its state after failures, in one process."""

import csv
import json
import pickle
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import kzoo
from kzoo.callbacks.examiner import Examiner
from kzoo.cli import main
from kzoo.core.errors import ConfigError, DataError, DivergedError, RunError
from kzoo.io.checkpoints import lock_directory
from kzoo.training import run_logger
from kzoo.visualization import make_grid
from tests.toys import (
    InjectedError,
    RunAtStep,
    Toy,
    load_final_state,
    make_images,
    make_toy_recipe,
    raise_injected_error,
    read_directory,
)

pytestmark = pytest.mark.usefixtures("no_curves")

SAVE_CURVES = run_logger.RunLogger.save_curves


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return make_toy_recipe().fit(tmp_path_factory.mktemp("uninterrupted")).directory


@pytest.fixture
def run(uninterrupted):
    return Path(shutil.copytree(uninterrupted, "run"))


def read_logged_steps(directory):
    with Path(directory, "metrics.csv").open() as file:
        return [int(row["step"]) for row in csv.DictReader(file)]


def list_saved_steps(directory):
    return sorted(int(path.stem[5:]) for path in Path(directory).glob("checkpoints/step-*.npz"))


def test_resume_within_epoch_matches_uninterrupted_run(uninterrupted, capsys):
    with pytest.raises(InjectedError):
        make_toy_recipe().fit("run", [RunAtStep(8, raise_injected_error)])
    assert kzoo.load_run("run").step == 7
    resumed = make_toy_recipe().fit("run")
    np.testing.assert_equal(load_final_state("run"), load_final_state(uninterrupted))
    assert read_logged_steps("run") == list(resumed.history) == list(range(1, 13))
    assert resumed.history[12]["loss"] == resumed.history["loss"][-1]
    output = capsys.readouterr().out
    for expected in (
        keras.config.backend(),
        "1 device",
        "280 parameters",
        "21 images",
        "resuming at step 7",
    ):
        assert expected in output


def test_monitoring_does_not_affect_training(uninterrupted, monkeypatch):
    monkeypatch.setattr(run_logger.RunLogger, "save_curves", SAVE_CURVES)

    class LogMetric(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.model.averaged().save("ema.keras")
            logs["=epoch"] = epoch

    overrides = {"monitor.every_steps": 5, "monitor.samples": 2, "train.checkpoint_every_steps": 1}
    history = make_toy_recipe(overrides).fit("run", [LogMetric()]).history
    for key in ("model", "optimizer"):
        np.testing.assert_equal(load_final_state("run")[key], load_final_state(uninterrupted)[key])
    assert [step for step in history if "=epoch" in history[step]] == [5, 10, 12]
    assert Path("run/metrics.csv").read_text().splitlines()[0].endswith(",'=epoch")
    assert read_logged_steps("run") == list(range(1, 13))
    preview_names = sorted(path.name for path in Path("run/pictures").iterdir())
    assert preview_names == ["data.png", *(f"samples-{step:07}.png" for step in (5, 10, 12))]
    assert Path("run/curves.png").exists()


def test_family_with_sample_gets_previews(uninterrupted, monkeypatch):
    def sample(self, count, seed):  # no `progress` parameter, and a side effect
        self.network.layers[-1].bias.assign(np.ones(16, "float32"))
        return make_images(count)

    monkeypatch.delattr(Toy, "pictures")
    monkeypatch.setattr(Toy, "sample", sample)
    np.save("images.npy", make_images())
    overrides = {"data.source": "images.npy", "monitor.every_steps": 5, "monitor.samples": 3}
    make_toy_recipe(overrides).fit("run")
    assert main(["evaluate", "run"]) == 0
    for name in ("pictures/samples-0000005.png", "evaluation/samples-averaged-0000012.png"):
        with Image.open(Path("run", name)) as actual:
            np.testing.assert_equal(np.asarray(actual), make_grid(make_images(3)))
    actual_weights = load_final_state("run")["model"]
    np.testing.assert_equal(actual_weights, load_final_state(uninterrupted)["model"])


@pytest.mark.once
@pytest.mark.parametrize(
    "sample", [lambda self, labels: None, lambda self, count, seed: np.zeros((count, 16))]
)
def test_incompatible_sample_method_trains_without_previews(sample, monkeypatch):
    monkeypatch.delattr(Toy, "pictures")
    monkeypatch.setattr(Toy, "sample", sample)
    assert make_toy_recipe({"train.steps": 1, "monitor.samples": 3}).fit("run").step == 1
    assert [path.name for path in Path("run/pictures").iterdir()] == ["data.png"]


def test_examiner_subclass_reads_current_weights(monkeypatch):
    class StepExaminer(Examiner):
        def validate(self):
            return {"val_loss": float(self.model.step)}

    monkeypatch.setattr(Toy, "examiner_class", StepExaminer, raising=False)
    history = make_toy_recipe({"train.steps": 3, "monitor.every_steps": 1}).fit("run").history
    assert history["val_loss"].tolist() == [1, 2, 3]


@pytest.mark.once
def test_keras_callback_state_is_restored_on_resume():
    class LogMetric(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["error"] = [1.0, 2.0, 3.0][epoch]

    def fit_with_callbacks(*extra_callbacks):
        best = keras.callbacks.ModelCheckpoint(
            "best{epoch}.keras", "error", save_best_only=True, mode="min"
        )
        stop = keras.callbacks.EarlyStopping("error", patience=2, mode="min")
        return make_toy_recipe({"monitor.every_steps": 2}).fit(
            "run", [LogMetric(), best, stop, *extra_callbacks]
        )

    with pytest.raises(InjectedError):
        fit_with_callbacks(RunAtStep(5, raise_injected_error))
    assert fit_with_callbacks().step == 6
    assert [path.name for path in Path().glob("best*")] == ["best1.keras"]


@pytest.mark.once
def test_newest_and_best_checkpoints_are_retained():
    class LogMetric(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            logs["error"] = abs(batch - 2.5)

    recipe = make_toy_recipe(
        {"train.best_checkpoint_by": "error", "train.best_checkpoint_mode": "min"}
    )
    with pytest.raises(InjectedError):
        recipe.fit("run", [LogMetric(), RunAtStep(8, raise_injected_error)])
    recipe.fit("run", [LogMetric()])
    assert list_saved_steps("run") == [4, 8, 10, 12]
    assert kzoo.load_run("run", best=True).step == 4


@pytest.mark.parametrize("corrupt", [lambda b: b[:-300], lambda b: b[:300] + b"????" + b[304:]])
@pytest.mark.once
def test_corrupt_checkpoint_falls_back_to_the_previous(run, uninterrupted, corrupt, capsys):
    newest = run / "checkpoints/step-000000012.npz"
    newest.write_bytes(corrupt(newest.read_bytes()))
    (run / "metrics.csv").write_text("step;loss\n1;0,5")
    assert kzoo.load_run(run).step == 10
    assert "step-000000012.npz is corrupt; falling back to step 10" in capsys.readouterr().err
    make_toy_recipe().fit(run)
    np.testing.assert_equal(load_final_state(run), load_final_state(uninterrupted))
    assert (run / "metrics.csv").read_text() == (uninterrupted / "metrics.csv").read_text()


@pytest.mark.parametrize(
    ("factor", "reason", "expected_step"),
    [(np.nan, "contains NaN", 4), (1e9, "diverged to", 4)],
)
def test_divergence_retains_the_last_valid_checkpoint(factor, reason, expected_step):
    class ScaleBias(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            if batch + 1 == 5:
                bias = self.model.network.layers[-1].bias
                bias.assign((bias.numpy() + 1) * factor)

    with pytest.raises(DivergedError, match=f"{reason}.*of step {expected_step}"):
        make_toy_recipe({"train.checkpoint_every_steps": 1}).fit("run", [ScaleBias()])
    run = kzoo.load_run("run")
    assert run.step == expected_step
    assert max(np.abs(w).max() for w in run.model.network.get_weights()) < 2


def test_inference_model_has_ema_weights_and_exports(run):
    loaded, saved = kzoo.load_run(run), load_final_state(run)
    raw_weights, ema_weights = saved["model"][-8:-4], saved["model"][-4:]
    assert 0 < np.abs(raw_weights[0] - ema_weights[0]).max() < 0.1
    np.testing.assert_equal(loaded.model.network.get_weights(), ema_weights)
    loaded.export("model.keras")
    np.testing.assert_equal(
        keras.saving.load_model("model.keras").get_weights(), loaded.model.get_weights()
    )
    with pytest.raises(RunError, match="already exists"):
        loaded.export("model.keras")


def test_evaluation_uses_all_held_out_examples():
    np.savez("a.npz", x_train=255 - make_images(8), x_test=make_images(11))
    run = make_toy_recipe({"data.source": "a.npz", "train.steps": 1}).fit("run")
    metrics = run.evaluate()
    run.model.compile()
    assert metrics == {"loss": pytest.approx(run.model.evaluate(make_images(11), verbose=0))}


@pytest.mark.once
def test_finished_run_resumes_with_more_steps_and_moved_data(run):
    np.save("same.npy", make_images())
    edited = (run / "recipe.yaml").read_text() + "# a comment\n"
    (run / "recipe.yaml").write_text(edited)
    overrides = {
        "train.steps": 13,
        "data.source": "same.npy",
        "monitor.samples": 1,
        "train.devices": 1,
    }
    assert make_toy_recipe(overrides).fit(run).step == 13
    assert kzoo.load_run(run).recipe.train.steps == 13
    assert (run / "recipe.yaml").read_text() == edited


@pytest.mark.once
class TestRejectedRuns:
    def assert_rejected(self, directory, match, overrides=None, error=RunError):
        before = read_directory(directory)
        with pytest.raises(error, match=match):
            make_toy_recipe(overrides).fit(directory)
        assert read_directory(directory) == before

    def test_rejects_different_recipe(self, run):
        self.assert_rejected(
            run,
            r"optimizer\.learning_rate: saved 0\.01, requested 0\.02",
            {"optimizer.learning_rate": 0.02},
        )
        self.assert_rejected(run, r"data\.source", {"data.source": make_images(30)})
        self.assert_rejected(run, "already at step 12", {"train.steps": 5})

    @pytest.mark.parametrize("name", ["thesis.tex", "run.json", "checkpoints/other.pt"])
    def test_rejects_nonempty_directory(self, name):
        Path("other", name).parent.mkdir(parents=True)
        Path("other", name).write_text("{}")
        self.assert_rejected("other", "not a run|not kzoo's")

    def test_rejects_locked_directory(self, run):
        lock = lock_directory(run)
        self.assert_rejected(run, "in use", {"train.steps": 20})
        assert kzoo.load_run(run).step == 12
        lock.release()

    def test_rejects_newer_format(self, run):
        manifest = json.loads((run / "run.json").read_text())
        (run / "run.json").write_text(json.dumps(manifest | {"format": 99, "recipe": "new"}))
        self.assert_rejected(run, "format 99, from a newer kzoo")
        with pytest.raises(RunError, match="format 99"):
            kzoo.load_run(run)

    def test_rejects_corrupt_checkpoints_without_unpickling(self, run):
        class TouchOnUnpickle:
            def __reduce__(self):
                return Path.touch, (Path("unpickled"),)

        for index, path in enumerate(run.glob("checkpoints/*")):
            if index == 0:
                path.write_bytes(pickle.dumps(TouchOnUnpickle()))
            else:
                np.savez(path, state=np.array([TouchOnUnpickle()]))
        self.assert_rejected(run, "Every checkpoint")
        assert not Path("unpickled").exists()

    def test_invalid_data_or_hardware_creates_no_directory(self, monkeypatch):
        self.assert_rejected("run", "too few", {"train.batch_size": 64}, DataError)
        self.assert_rejected("run", r"train\.devices=64", {"train.devices": 64}, ConfigError)
        monkeypatch.setattr(Toy, "bytes_per_example", lambda self: 2**50)
        monkeypatch.setattr(
            "kzoo.core.backend.is_cpu", lambda: True
        )  # only a CPU's memory is checked
        self.assert_rejected(
            "run", r"train\.micro_batch_size", {"train.micro_batch_size": 4}, ConfigError
        )
        assert not Path("run").exists()


@pytest.mark.once
def test_run_longer_than_a_day_suggests_the_smaller_recipe(monkeypatch, capsys):
    monkeypatch.setattr(run_logger, "_DAY_SECONDS", 1e-9)
    make_toy_recipe({"smaller": "tiny_recipe"}).fit("run")
    assert "tiny_recipe is smaller" in capsys.readouterr().out


@pytest.mark.once
def test_tensorboard_shows_each_step_once():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    recipe = make_toy_recipe(
        {"train.steps": 50, "train.checkpoint_every_steps": 30, "monitor.samples": 1}
    )
    with pytest.raises(InjectedError):
        recipe.fit("run", [RunAtStep(45, raise_injected_error)])
    history = recipe.fit("run").history
    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in events.Scalars("loss")] == [20, 40, 50]
    assert events.Scalars("loss")[0].value == pytest.approx(history["loss"][:20].mean())
    assert set(events.Tags()["images"]) == {"data", "samples"}
