"""Jobs that `test_devices` runs both in its own process and on several devices."""

import functools
import json
import os
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np
from keras import ops

import kzoo
from kzoo.core import backend, log_queue, parallel
from kzoo.core.model import portable
from kzoo.training import hardware
from kzoo.training.run_logger import RunLogger
from tests.test_contract import REDUCED_MODELS, SHORT_RUN
from tests.toys import Toy, ToyConfig, make_images, make_toy_recipe

# Adam would amplify the rounding errors of gradients that are exactly 0 to full-size updates.
SGD_OVERRIDES = {
    "optimizer.name": "sgd",
    "optimizer.learning_rate": 0.01,
    "optimizer.clip_norm": 0.1,
}
FAMILY_OVERRIDES = REDUCED_MODELS | {
    "digits_safe": {
        "model.hidden_sizes": [8],
        "model.dual_update_steps": 2,
        "model.sparsifier": "safe+",
    },
    "photo_inpaint": REDUCED_MODELS["photo_inpaint"] | {"model.evaluation_size": 16},
}


def train_toy(steps, directory):
    overrides = {
        "train.steps": int(steps),
        "optimizer.decay": "constant",
        "optimizer.clip_norm": 0.1,
    }
    overrides |= {
        "monitor.samples": 3,
        "monitor.fid_samples": 9,
        "monitor.fid_network": "tiny.keras",
    }
    return make_toy_recipe(overrides).fit(directory)


def count_collectives():
    """Writes how often a run of 40 steps, with 20 between fetches, calls `all_reduce_max`."""
    overrides = {"train.steps": 40, "train.checkpoint_every_steps": 40, "data.held_out_share": 0}
    counts, all_reduce_max = {}, mock.Mock(wraps=parallel.all_reduce_max)

    def record_count(name, *args):
        counts[name] = all_reduce_max.call_count

    hooks = {f"on_epoch_{x}": functools.partial(record_count, x) for x in ("begin", "end")}
    with (
        mock.patch.multiple(log_queue, FETCH_INTERVAL_SECONDS=1e9, MAX_PENDING_STEPS=20),
        mock.patch.object(parallel, "all_reduce_max", all_reduce_max),
    ):
        make_toy_recipe(overrides).fit("counted", [keras.callbacks.LambdaCallback(**hooks)])
    Path("collectives.json").write_text(json.dumps(counts["end"] - counts["begin"]))


def train_family(name, tag):
    overrides = {"train.steps": 3, "monitor.samples": 2, "data.held_out_share": 0.003}
    recipe = kzoo.recipes.get(name).override(
        SHORT_RUN | FAMILY_OVERRIDES[name] | SGD_OVERRIDES | overrides
    )
    run = recipe.fit(f"{name}-{tag}")
    with hardware.distributed_context():
        metrics = run.evaluate()
        if parallel.is_main_process():
            Path(f"{name}-{tag}.json").write_text(json.dumps(metrics))


class DropoutToy(Toy):
    """Logs each replica's dropout mask, encoded as the bits of a encoded_mask."""

    def create_layers(self, rng):
        super().create_layers(rng)
        self.dropout = keras.layers.Dropout(0.5, seed=1)
        self.dropout.build(None)

    def log_names(self):
        return ["loss", *map(str, range(4))]

    @portable
    def train_step(self, images):
        index, count = backend.get_replica_info()
        dropped = self.dropout(ops.ones((1, 16)), training=True)
        encoded_mask = ops.sum(dropped / 2 * ops.array(2.0 ** np.arange(16), "float32")) * count
        return {"loss": 0.0} | {
            str(i): encoded_mask * ops.cast(ops.equal(index, i), "float32") for i in range(4)
        }


def run_keras_loops(tag):
    """Runs `fit`, `evaluate` and `predict` without a recipe, on 21 examples in batches of 8."""
    images = make_images(21)
    with hardware.use_devices(make_toy_recipe().train) as devices:
        process_index, process_count = backend.get_process_info()  # valid only inside the context
        with devices.scope():
            model, dropout_model = (cls(ToyConfig(), seed=0) for cls in (Toy, DropoutToy))
            network = keras.Sequential(
                [keras.Input((16,)), keras.layers.Dense(2, kernel_initializer="zeros")]
            )
            network.set_weights([np.linspace(-1, 1, 32).reshape(16, 2), np.zeros(2)])
            sparse = kzoo.models.Sparse(network, 0.5, sparsifier="gmp", steps=3)
            model.compile(keras.optimizers.SGD(0.1))
            dropout_model.compile(keras.optimizers.SGD(0.1))
            sparse.compile("sgd", "mse", metrics=["mae"])
        results = {"mean_logs": model.mean_logs((batch,) for batch in np.split(images, [8, 16]))}

    def iterate_shards(*arrays):
        for batch_indices in np.split(np.arange(21), [8, 16]):
            shard_indices = np.array_split(batch_indices, process_count)[process_index]
            yield tuple(x[shard_indices] for x in arrays)

    options = {"verbose": 0, "shuffle": False}
    x = images.reshape(21, 16) / np.float32(255)
    if process_count == 1 or backend.NAME == "torch":  # jax's processes require equal shards
        results["evaluated"] = model.evaluate(iterate_shards(images), steps=3, verbose=0)
        results["history"] = model.fit(iterate_shards(images), steps_per_epoch=3, **options).history
        sparse_batches = iterate_shards(x, x[:, :2])
        results["sparse"] = sparse.fit(sparse_batches, steps_per_epoch=3, **options).history
        weights = model.network.get_weights() + network.get_weights()
        results["weights"] = [weight.tolist() for weight in weights]
    if process_count == 1:
        results["predicted"] = sparse.predict(x, batch_size=8, verbose=0).tolist()
    logs = dropout_model.fit(images[:4], **options).history
    results["dropout"] = [logs[str(i)] for i in range(devices.count)]
    Path(f"loops-{tag}-{process_index}.json").write_text(json.dumps(results))


def run_batch_norm_step(tag):
    """Trains a batch norm network for a step: on two devices, or on one in two micro-batches."""
    x = np.random.default_rng(0).normal(size=(8, 2, 2, 3)).astype("float32") ** 2
    with hardware.use_devices(make_toy_recipe().train) as devices, devices.scope():
        process_index, process_count = backend.get_process_info()
        initializer = keras.initializers.Constant(np.linspace(-1, 1, 6).reshape(1, 1, 3, 2))
        conv = keras.layers.Conv2D(2, 1, kernel_initializer=initializer)
        norm = keras.layers.BatchNormalization(momentum=0)
        network = keras.Sequential([keras.Input((2, 2, 3)), conv, norm])
        model = kzoo.models.Sparse(network, 0.5, sparsifier="safe", steps=1)
        model.compile(keras.optimizers.SGD(0.1), "mse", micro_batch_size=4)
    model.finishes_fit = False
    shard = np.split(x, process_count)[process_index]
    if devices.count == 1:  # a micro-batch takes every other example
        shard = x[np.arange(8).reshape(2, 4).T.ravel()]
    halves = np.split(x @ ops.convert_to_numpy(conv.kernel)[0, 0], 2)
    model.fit(shard, shard[..., 1:], batch_size=len(shard), shuffle=False, verbose=0)
    results = {
        "weights": [v.numpy().tolist() for v in network.trainable_weights],
        "variance": norm.moving_variance.numpy().tolist(),
        "mean_of_variances": np.mean([half.var((0, 1, 2)) for half in halves], 0).tolist(),
    }
    Path(f"batch-norm-{tag}-{process_index}.json").write_text(json.dumps(results))


def main():
    RunLogger.save_curves = lambda self: None
    if backend.NAME == "tensorflow":
        import tensorflow as tf

        (cpu,) = tf.config.list_physical_devices("CPU")
        device_count = int(os.environ["JAX_NUM_CPU_DEVICES"])
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * device_count
        )
    elif backend.NAME == "jax":  # by default, gloo listens on the host's external address
        from jax._src.lib import _jax

        _jax.make_gloo_tcp_collectives = functools.partial(
            _jax.make_gloo_tcp_collectives, interface="lo"
        )
    for job in sys.argv[1:]:
        name, *arguments = job.split(":")
        globals()[name](*arguments)
