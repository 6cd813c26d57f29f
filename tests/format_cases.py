"""The inputs and the training script that the fixtures in `tests/formats` were saved from."""

import keras
import numpy as np

import kzoo

X = np.random.RandomState(0).uniform(size=(8, 2, 2, 3)).astype("float32")
Y = X[..., ::-1].copy()
VGG_WEIGHTS = {
    "block1_conv1/kernel": np.random.RandomState(1).normal(size=(3, 3, 3, 2)).astype("float32"),
    "block1_conv1/bias": np.zeros(2, "float32"),
}


def build_network():
    layers = [keras.layers.Dense(4, "tanh"), keras.layers.BatchNormalization(momentum=0.5)]
    network = keras.Sequential([keras.Input((2, 2, 3)), *layers, keras.layers.Dense(3)])
    rng = np.random.RandomState(2)
    for variable in network.trainable_variables:
        variable.assign(rng.normal(size=variable.shape))
    return network


def fit_with_checkpoint(directory, epochs):
    """Returns the weights and their EMA after a `fit` with every type of stateful callback."""
    network, ema = build_network(), kzoo.callbacks.EMA(0.5)
    network.compile(keras.optimizers.SGD(0.05, 0.5), "mse")
    callbacks = [
        kzoo.callbacks.Pruning(0.5, steps=8),
        ema,
        keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=1e9),
        kzoo.callbacks.Checkpoint(directory, keep=2),
    ]
    options = {"batch_size": 4, "shuffle": False, "verbose": 0}
    network.fit(X, Y, epochs=epochs, callbacks=callbacks, **options)
    with ema.applied():
        ema_weights = network.get_weights()
    return np.concatenate([weight.ravel() for weight in network.get_weights() + ema_weights])


def train_one_batch(model):
    """Returns the loss of one more update of a compiled fixture."""
    if isinstance(model, kzoo.models.Sparse) or not hasattr(model, "config"):
        batch = X, Y
    else:
        batch = model.config.random_batch(2)
    return float(model.train_on_batch(*batch, return_dict=True)["loss"])


def summarize_variables(model):
    """Returns a sum for each weight and optimizer variable, which depends on its element order."""
    values = map(keras.ops.convert_to_numpy, model.weights + model.optimizer.variables)
    return [float(value.ravel() @ np.cos(np.arange(value.size))) for value in values]
