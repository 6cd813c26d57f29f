"""The selection of a run's best checkpoint."""

from pathlib import Path

import keras
import numpy as np
import pytest

import kzoo
from kzoo.cli import main
from kzoo.core.errors import ConfigError
from tests.test_contract import REDUCED_MODELS, SHORT_RUN
from tests.toys import make_images, make_toy_recipe

pytestmark = pytest.mark.usefixtures("no_curves")

VALIDATED = {"data.held_out_share": 0.3, "monitor.every_steps": 1}


def make_logging_callback(**series):
    def update_logs(epoch, logs):
        logs.update({name: float(values[epoch]) for name, values in series.items()})

    return keras.callbacks.LambdaCallback(on_epoch_end=update_logs)


@pytest.mark.once
def test_best_validation_step_is_saved_between_checkpoints(capsys):
    overrides = VALIDATED | {"optimizer.learning_rate": 0.3, "train.checkpoint_every_steps": 100}
    history = make_toy_recipe(overrides).fit("runs/toy").history
    best = kzoo.load_run("runs/toy", best=True)
    assert best.step == history["val_loss"].argmin() + 1 < 12
    assert best.evaluate({"data.source": make_images()})["loss"] == pytest.approx(
        history["val_loss"].min(), rel=1e-5
    )
    capsys.readouterr()
    assert main(["runs"]) == 0
    assert capsys.readouterr().out.split()[-2:] == [
        "12/12",
        f"val_loss={history[12]['val_loss']:.4g}",
    ]


@pytest.mark.once
@pytest.mark.parametrize("name", REDUCED_MODELS)
def test_every_family_selects_by_a_validation_metric(name):
    recipe = kzoo.recipes.get(name).override(SHORT_RUN | REDUCED_MODELS[name] | {"train.steps": 1})
    logs = recipe.fit("run").history[1]
    assert recipe.train.best_checkpoint_by.startswith("val_")
    assert {"val_loss", recipe.train.best_checkpoint_by} <= logs.keys()


@pytest.mark.once
def test_changed_metric_ranks_the_retained_checkpoints_again():
    callback = make_logging_callback(
        error=[0.1, 0.2, 0.3, 0.4, 0.5], accuracy=[0.2, 0.5, 0.9, 0.6, 0.7]
    )
    overrides = VALIDATED | {"train.checkpoint_every_steps": 1, "train.steps": 4}
    make_toy_recipe(overrides | {"train.best_checkpoint_by": "error"}).fit("run", [callback])
    assert kzoo.load_run("run", best=True).step == 1
    overrides |= {"train.best_checkpoint_by": "accuracy"}
    make_toy_recipe(overrides).fit("run", [callback])  # it is finished, so no step is taken
    assert kzoo.load_run("run", best=True).step == 3
    make_toy_recipe(overrides | {"train.steps": 5}).fit("run", [callback])
    assert kzoo.load_run("run", best=True).step == 3


@pytest.mark.once
def test_changed_held_out_split_starts_a_new_ranking():
    images = make_images(12)
    for steps, x_test in ((2, np.full_like(images[:2], 128)), (3, images[8:])):
        np.savez("data.npz", x_train=images[:8], x_test=x_test)
        overrides = {"data.source": "data.npz", "train.steps": steps}
        history = make_toy_recipe(overrides).fit("run").history
    assert history[2]["val_loss"] < history[3]["val_loss"]
    assert kzoo.load_run("run", best=True).step == 3


@pytest.mark.once
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("val_los", "Did you mean 'val_loss'"),
        ("val_accuracy", "Unknown"),
        ("fid_2k", "Unknown"),
        ("gradient_norm", "best_checkpoint_mode"),
    ],
)
def test_unknown_metric_is_rejected_before_training(name, cause):
    with pytest.raises(ConfigError, match=cause):
        make_toy_recipe({"train.best_checkpoint_by": name}).fit("run")
    assert not Path("run").exists()


@pytest.mark.once
def test_run_without_held_out_examples_selects_by_the_training_loss(capsys):
    make_toy_recipe({"data.held_out_share": 0}).fit("run")
    assert "chosen by the training loss" in capsys.readouterr().out
    means = kzoo.load_run("run").history["loss"].reshape(6, 2).mean(1)
    assert kzoo.load_run("run", best=True).step == 2 * means.argmin() + 2


@pytest.mark.once
def test_early_stopped_run_stays_stopped():
    def fit_with_patience(patience):
        stopper = keras.callbacks.EarlyStopping("accuracy", patience=patience)
        return (
            make_toy_recipe(VALIDATED)
            .fit("run", [make_logging_callback(accuracy=[1] * 12), stopper])
            .step
        )

    assert [fit_with_patience(patience) for patience in (2, 2, 4)] == [3, 3, 5]
