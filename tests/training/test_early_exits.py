"""A run saves its state on an early exit, and continues after a failed report."""

import os
import signal
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest
from PIL import Image

import kzoo
from kzoo.callbacks import EMA
from kzoo.cli import main
from kzoo.core.errors import DataError
from kzoo.data import dataset
from kzoo.io.files import atomic_write
from tests.toys import (
    InjectedError,
    RunAtStep,
    load_final_state,
    make_images,
    make_toy_recipe,
    start_python,
)
from tests.training.test_runs import read_logged_steps

pytestmark = pytest.mark.usefixtures("no_curves")

RARE_CHECKPOINTS = {"train.checkpoint_every_steps": 1000, "monitor.every_steps": 5}


@pytest.mark.parametrize(
    ("hook", "index", "expected_step"),
    [
        ("on_train_batch_end", 6, 7),
        pytest.param("on_epoch_end", 1, 10, marks=pytest.mark.once),
        pytest.param("on_epoch_begin", 1, 5, marks=pytest.mark.once),
    ],
)
def test_exception_in_a_callback_saves_an_exact_state(hook, index, expected_step):
    def raise_at_index(current_index, logs):
        if current_index == index:
            raise InjectedError

    def fit_with_ema(directory, *callbacks):
        ema = EMA(0.5)
        make_toy_recipe(RARE_CHECKPOINTS).fit(directory, [*callbacks, ema])
        return load_final_state(directory), ema.get_state()

    with pytest.raises(InjectedError):
        fit_with_ema("run", keras.callbacks.LambdaCallback(**{hook: raise_at_index}))
    assert kzoo.load_run("run").step == read_logged_steps("run")[-1] == expected_step
    np.testing.assert_equal(fit_with_ema("run"), fit_with_ema("uninterrupted"))


def test_deleted_source_file_saves_the_run(monkeypatch):
    monkeypatch.setattr(dataset, "MEMORY_BYTES", 0)  # so that the files are streamed
    Path("data").mkdir()
    for index, image in enumerate(make_images(8)):
        Image.fromarray(image[..., 0]).save(f"data/{index}.png")
    recipe = make_toy_recipe(RARE_CHECKPOINTS | {"data.source": "data", "train.steps": 120})
    delete = RunAtStep(3, lambda model: Path("data/3.png").rename("3.png"))
    with pytest.raises(DataError, match=r"3\.png"):
        recipe.fit("run", [delete])
    assert kzoo.load_run("run").step >= 3
    Path("3.png").rename("data/3.png")
    recipe.fit("run")
    recipe.fit("uninterrupted")
    np.testing.assert_equal(load_final_state("run"), load_final_state("uninterrupted"))


@pytest.mark.once
def test_rewritten_npy_file_does_not_affect_a_small_source():
    np.save("data.npy", make_images())
    rewrite = RunAtStep(3, lambda model: np.save("data.npy", np.zeros(1)))
    make_toy_recipe({"data.source": "data.npy"}).fit("run", [rewrite])
    make_toy_recipe().fit("expected")
    np.testing.assert_equal(load_final_state("run"), load_final_state("expected"))


@pytest.mark.once
def test_hangup_saves_unless_it_is_ignored():
    hang_up = RunAtStep(4, lambda model: os.kill(os.getpid(), signal.SIGHUP))
    handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match="129"):
            make_toy_recipe(RARE_CHECKPOINTS).fit("run", [hang_up])
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as `nohup` does
        assert make_toy_recipe(RARE_CHECKPOINTS).fit("ignored", [hang_up]).step == 12
    finally:
        signal.signal(signal.SIGHUP, handler)
    assert kzoo.load_run("run").step == 3


@pytest.mark.once
def test_locked_metrics_file_is_rewritten_after_unlock(monkeypatch, capsys):
    open_path = Path.open

    def open_unless_locked(path, *args, **kwargs):
        if path.name == "metrics.csv":
            raise PermissionError(13, "Permission denied")
        return open_path(path, *args, **kwargs)

    def save_from_spreadsheet(model):
        monkeypatch.setattr(Path, "open", open_path)
        Path("run/metrics.csv").write_text("step;loss\n1;0,5\n")

    lock = RunAtStep(3, lambda model: monkeypatch.setattr(Path, "open", open_unless_locked))
    make_toy_recipe().fit("run", [lock, RunAtStep(9, save_from_spreadsheet)])
    assert capsys.readouterr().out.count("Could not write run/metrics.csv") == 1
    assert read_logged_steps("run") == list(range(1, 13))


@pytest.mark.once
def test_concurrent_writes_use_separate_temporary_files():
    path = Path("x" * 249 + ".keras")
    with atomic_write(path) as first:
        first.write_text("first")
        with atomic_write(path) as second:
            second.write_text("second")
        assert path.read_text() == "second"
    assert [path.read_text(), *Path().iterdir()] == ["first", path]


@pytest.mark.once
def test_train_resumes_a_run_directory():
    np.save("data.npy", make_images())
    make_toy_recipe({"data.source": "data.npy", "train.steps": 2}).fit("custom")
    assert main(["train", "custom", "--train.steps", "3"]) == 0
    Path("custom/recipe.yaml").unlink()
    assert main(["train", "custom/", "--train.steps", "4"]) == 0
    assert (kzoo.load_run("custom").step, Path("runs").exists()) == (4, False)


@pytest.mark.once
def test_workers_save_and_exit_when_their_launcher_is_killed():
    flags = "--train.devices 2 --train.steps 1000000 --train.checkpoint_every_steps 1000000"
    command = f"train digits_safe --out run --monitor.samples 0 {flags}"
    code = "import sys, kzoo.cli; sys.exit(kzoo.cli.main())"
    launcher = start_python(code, *command.split(), KERAS_BACKEND="torch")
    workers = []
    try:
        assert any("training" in line for line in launcher.stdout)
        workers = psutil.Process(launcher.pid).children()
        launcher.kill()
        output = launcher.communicate(timeout=60)[0]  # it ends once no worker holds the pipe
    finally:
        for process in [launcher, *psutil.wait_procs(workers, timeout=0)[1]]:
            process.kill()
    assert len(workers) == 2
    assert f"Saved at step {kzoo.load_run('run').step}." in output
