"""Logs stay on the device between bulk fetches, and nothing that a run records depends on that."""

import math
import os
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import ops
from keras.callbacks import LambdaCallback

import kzoo
from kzoo.callbacks import Checkpoint
from kzoo.core import backend, log_queue
from kzoo.core.errors import DataError, DivergedError
from kzoo.core.model import portable
from kzoo.data.loader import PrefetchIterator
from tests.toys import Toy, ToyConfig, load_final_state, make_images, make_toy_recipe
from tests.training.test_runs import list_saved_steps, read_logged_steps

pytestmark = pytest.mark.usefixtures("no_curves")

OVERRIDES = {"train.steps": 25, "train.checkpoint_every_steps": 10, "data.held_out_share": 0}
LOG_COUNT = len(Toy.log_names(None))


@pytest.fixture(autouse=True)
def fetched_steps(monkeypatch):
    """The number of steps in each fetch. After the first step, a fetch is due every 4 steps."""
    counts, fetch_scalars = [], backend.fetch_scalars

    def count_and_fetch(tensors):
        counts.append(len(tensors) // LOG_COUNT)
        return fetch_scalars(tensors)

    monkeypatch.setattr(backend, "fetch_scalars", count_and_fetch)
    monkeypatch.setattr(log_queue, "FETCH_INTERVAL_SECONDS", math.inf)
    monkeypatch.setattr(log_queue, "MAX_PENDING_STEPS", 4)
    return counts


class LogRecorder(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.rows = []

    @log_queue.allow_delay
    def on_train_batch_end(self, batch, logs=None):
        self.rows.append((batch, logs))


def diverge_at(step, monkeypatch):
    """Makes only the loss of `step` exceed the limit, so that no later step reveals it."""

    @portable
    def train_step(self, images):
        logs = self.minimize(lambda: (self.error(images, True), {}))
        return logs | {"loss": ops.where(self.steps_done.value + 1 == step, 1e9, logs["loss"])}

    monkeypatch.setattr(Toy, "train_step", train_step)


def test_run_in_bulk_equals_a_run_that_fetches_each_step(fetched_steps):
    seen = []
    callback = LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(logs["loss"]))
    make_toy_recipe(OVERRIDES).fit("each", [callback])
    assert fetched_steps == [1] * 25
    fetched_steps.clear()
    run = make_toy_recipe(OVERRIDES).fit("bulk")
    assert fetched_steps == [1, 4, 4, 1, 4, 4, 2, 4, 1]  # also at each checkpoint
    assert run.history["loss"].tolist() == seen
    np.testing.assert_equal(load_final_state("bulk"), load_final_state("each"))
    assert Path("bulk/metrics.csv").read_text() == Path("each/metrics.csv").read_text()


def test_fit_reports_divergence_at_its_step_before_any_checkpoint(fetched_steps, monkeypatch):
    diverge_at(13, monkeypatch)
    model, recorder = Toy(ToyConfig(), seed=0), LogRecorder()
    model.compile("sgd")
    callbacks = [Checkpoint("c/checkpoints"), keras.callbacks.ModelCheckpoint("{epoch}.keras")]
    batches = ((x,) for x in np.split(make_images(28), 14))
    with pytest.raises(DivergedError, match="at step 13:"):
        model.fit(batches, epochs=2, steps_per_epoch=7, callbacks=[*callbacks, recorder], verbose=1)
    assert fetched_steps == [1, 4, 2, 4, 3]
    assert [batch for batch, _ in recorder.rows] == [*range(7), *range(5)]
    assert (list_saved_steps("c"), list(Path().glob("*.keras"))) == ([7], [Path("1.keras")])


@pytest.mark.once
def test_run_reports_divergence_at_its_step_before_any_checkpoint(monkeypatch):
    diverge_at(19, monkeypatch)
    with pytest.raises(DivergedError, match=r"at step 19:.*of step 10"):
        make_toy_recipe(OVERRIDES).fit("run")
    assert (list_saved_steps("run"), read_logged_steps("run")) == ([10], list(range(1, 19)))


@pytest.mark.once
@pytest.mark.skipif(backend.NAME == "tensorflow", reason="`tf.data` reads batches ahead")
@pytest.mark.parametrize("error", [KeyboardInterrupt, DataError])
def test_interruption_between_fetches_saves_an_exact_state(error, monkeypatch):
    read_next, reads = PrefetchIterator.__next__, []

    def read_or_interrupt(batches):
        reads.append(None)
        if len(reads) == 8 and error is DataError:
            batches.error = DataError("deleted")
            raise batches.error
        if len(reads) == 8:
            os.kill(os.getpid(), signal.SIGINT)
        return read_next(batches)

    monkeypatch.setattr(PrefetchIterator, "__next__", read_or_interrupt)
    with pytest.raises(error):
        make_toy_recipe(OVERRIDES).fit("run")
    step = kzoo.load_run("run").step
    assert step == read_logged_steps("run")[-1] == (7 if error is DataError else 8)
    for directory in ("run", "uninterrupted"):
        make_toy_recipe(OVERRIDES).fit(directory)
    np.testing.assert_equal(load_final_state("run"), load_final_state("uninterrupted"))


def test_delayed_metrics_of_a_wrapped_network_are_those_of_their_step():
    class ExampleCount(keras.metrics.Sum):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(ops.ones_like(y_pred[:, 0]))

    network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, "softmax")])
    model, recorder = kzoo.models.Sparse(network, sparsifier="none"), LogRecorder()
    model.compile("sgd", "mse", metrics=[ExampleCount(name="count"), keras.metrics.F1Score()])
    x = np.eye(6, 3, dtype="float32")
    model.fit(x, x[:, :2], batch_size=1, callbacks=[recorder], verbose=0)
    assert [logs["count"] for _, logs in recorder.rows] == [1, 2, 3, 4, 5, 6]
    assert tuple(recorder.rows[-1][1]["f1_score"].shape) == (2,)
