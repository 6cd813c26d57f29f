"""Tiny models that exercise the core. They compile much faster than a real family."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import ops

import kzoo
from kzoo.core.config import ModelConfig
from kzoo.core.divergence import StopOnDivergence
from kzoo.core.model import Model, portable
from kzoo.core.pixels import to_signed_unit, to_uint8
from kzoo.data import Data
from kzoo.training.config import Monitor, Optimizer, Train
from kzoo.visualization import make_grid

SLOW_IF_COMPILED = [] if keras.config.backend() == "torch" else [pytest.mark.slow]


class ToyConfig(ModelConfig):
    width: int = 8

    @property
    def image_shape(self):
        return 4, 4, 1

    def build(self, **kwargs):
        return Toy(self, **kwargs)


@keras.saving.register_keras_serializable("tests")
class Toy(Model):
    """A denoising autoencoder, written as a user would write a new family."""

    config_class = ToyConfig

    def create_layers(self, rng):
        layers = [keras.layers.Dense(self.config.width, "tanh"), keras.layers.Dense(16)]
        self.network = keras.Sequential([keras.Input((16,)), *layers])

    def error(self, images, training):
        x = ops.reshape(to_signed_unit(images, (4, 4, 1)), (-1, 16))
        noisy = x + 0.3 * self.noise(x.shape[0], training).normal("input", (16,))
        return ops.mean(ops.square(self.network(noisy) - x))

    @portable
    def train_step(self, images):
        return self.minimize(lambda: (self.error(images, True), {}))

    @portable
    def test_step(self, images):
        return {"loss": self.error(images, False)}

    def denoise(self, x):
        return self.network(x)

    def sample(self, count, seed=0, progress=True):
        noise = np.random.default_rng(seed).standard_normal((count, 16), "float32")
        x = self.compiled_method("denoise", averaged=True)(ops.array(noise))
        return to_uint8(ops.convert_to_numpy(x)).reshape(count, 4, 4, 1)

    def pictures(self, count, seed=0, examples=None):
        return {"samples": make_grid(self.sample(count, seed))}

    def divergence_stop(self):
        return StopOnDivergence(limit=1e6)


def build_feature_model(shape, width=6, activation="tanh"):
    """Returns a fixed random projection, as a substitute for Inception."""
    dense = keras.layers.Dense(
        width, activation, kernel_initializer=keras.initializers.RandomNormal(0, 1e-3, seed=0)
    )
    return keras.Sequential([keras.Input(shape), keras.layers.Flatten(), dense], name="tiny")


def make_images(count=22):
    return np.random.default_rng(0).integers(0, 256, (count, 4, 4, 1), "uint8")


def make_toy_recipe(changes=None):
    """Returns a recipe with a cosine schedule, noise, and batches that straddle epochs."""
    recipe = kzoo.Recipe(
        name="toy",
        model=ToyConfig(),
        data=Data(source=make_images()),
        optimizer=Optimizer(learning_rate=0.01, warmup_steps=2, decay="cosine", ema_decay=0.9),
        train=Train(steps=12, batch_size=4, checkpoint_every_steps=2),
        monitor=Monitor(every_steps=100, samples=0),
    )
    return recipe.override(changes or {})


class RunAtStep(keras.callbacks.Callback):
    """Calls `action(model)` once, just before the given step."""

    def __init__(self, step, action):
        super().__init__()
        self.step, self.action = step, action

    def on_train_batch_begin(self, batch, logs=None):
        if self.model.step + 1 == self.step:
            self.action(self.model)


class InjectedError(Exception):
    pass


def raise_injected_error(model):
    raise InjectedError


def load_final_state(directory):
    """Returns the weights, optimizer state, training logs and divergence state of a run."""
    from kzoo.training.run_directory import RunDirectory

    state = RunDirectory(Path(directory)).checkpoints.load_latest()
    divergence_state = state["callbacks"]["StopOnDivergence/0"]
    logs = {name: x for name, x in state["history"].items() if not name.startswith("val_")}
    return {key: state[key] for key in ("step", "model", "optimizer")} | logs | divergence_state


def read_directory(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def start_python(code, *args, hide_tensorflow=True, **env):
    """Starts a Python process that can import this module."""
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | env
    if hide_tensorflow and env["KERAS_BACKEND"] in ("jax", "torch"):  # its import takes seconds
        code = f"import sys; sys.modules['tensorflow'] = None\n{code}"
    command = [sys.executable, "-c", code, *map(str, args)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=env, stdout=pipe, stderr=subprocess.STDOUT, text=True)


def run_python(code, *args, **env):
    process = start_python(code, *args, **env)
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    return output
