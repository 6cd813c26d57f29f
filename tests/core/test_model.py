"""The base model, through Keras' `fit`."""

import keras
import numpy as np
import pytest
from keras import ops

from kzoo.core import backend
from kzoo.core.errors import ConfigError, DataError, DivergedError
from kzoo.core.logs import MaskedMean
from kzoo.core.model import UPDATE_LOGS, Model, portable
from kzoo.core.optimizers import OptimizerGroup
from kzoo.core.state import snapshot_values
from tests.toys import Toy, ToyConfig, make_images

SGD = keras.optimizers.SGD


class ScalarModel(Model):
    config_class = ToyConfig

    def create_layers(self, rng):
        self.a = self.add_weight((), keras.initializers.Constant(2.0), name="a")
        self.b = self.add_weight((), keras.initializers.Constant(3.0), name="b")

    def log_names(self):
        return ("loss", "extra", *UPDATE_LOGS)


def fit_and_record_logs(model, x, **kwargs):
    recorded_logs = []
    recorder = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: recorded_logs.append(logs)
    )
    model.fit(x, shuffle=False, verbose=0, callbacks=[recorder], **kwargs)
    return recorded_logs


def fit_model(model_class, optimizer, x=None, **kwargs):
    model = model_class(ToyConfig(), **kwargs)
    model.compile(optimizer)
    return model, fit_and_record_logs(model, np.full((1, 1), 2.0) if x is None else x, batch_size=1)


def test_input_gradients_work_inside_a_loop():
    class InputGradientModel(ScalarModel):
        @portable
        def train_step(self, x):
            def update_input(_, x):
                return x - 0.1 * backend.input_grad(lambda x: x * x / 2, x)

            return {
                "loss": ops.sum(ops.fori_loop(0, 1, update_input, x)),
                "extra": ops.sum(ops.fori_loop(0, 3, update_input, x)),
            }

    _, (logs,) = fit_model(InputGradientModel, "sgd")
    assert logs == pytest.approx({"loss": 1.8, "extra": 2 * 0.9**3})


def test_input_gradient_is_differentiable():
    class GradientPenaltyModel(ScalarModel):
        @portable
        def train_step(self, x):
            return self.minimize(
                lambda: (ops.sum(backend.input_grad(lambda x: self.a * x * x, x)), {})
            )

    model, _ = fit_model(GradientPenaltyModel, SGD(0.1))
    assert snapshot_values([model.a, model.b]) == pytest.approx([2 - 0.1 * 4, 3])


def test_gradients_at_perturbed_weights_do_not_commit_state():
    class SharpnessAwareModel(ScalarModel):
        def create_layers(self, rng):
            super().create_layers(rng)
            self.norm = keras.layers.BatchNormalization(momentum=0.5, center=False, scale=False)
            self.norm.build((None, 1))

        @portable
        def train_step(self, x):
            def loss():
                return self.a**3 + 0 * ops.sum(self.norm(x, training=True)), {}

            gradients, logs = self.gradients(loss)
            perturbed = [
                v + 0.1 * g for v, g in zip(self.trainable_variables, gradients, strict=True)
            ]
            return logs | self.descend(self.gradients(loss, at=perturbed, commit=False)[0])

    model, (logs,) = fit_model(SharpnessAwareModel, SGD(0.01))
    assert logs["loss"] == pytest.approx(8)
    assert float(model.a.numpy()) == pytest.approx(2 - 0.01 * 3 * 3.2**2)
    assert model.norm.moving_mean.numpy() == pytest.approx([1.0])


@keras.saving.register_keras_serializable("tests")
class AdversarialModel(ScalarModel):
    def parts(self):
        return {"critic": [self.a], "generator": [self.b]}

    @portable
    def train_step(self, x):
        logs = self.minimize(lambda: (self.a * self.b, {}), "critic")
        b_before_update = self.b + 0
        self.minimize(lambda: (-self.a * self.b, {}), "generator")
        return logs | {"extra": b_before_update}


def test_optimizer_group_updates_each_variable_group_and_serializes():
    group = OptimizerGroup(generator=SGD(0.5, momentum=0.5), critic=SGD(0.1))
    model, (logs,) = fit_model(AdversarialModel, group)
    assert logs["extra"] == 3
    assert snapshot_values([model.a, model.b]) == pytest.approx([1.7, 3.85])

    model.save("adversarial.keras")
    loaded = keras.saving.load_model("adversarial.keras")
    for candidate in (model, loaded):
        fit_and_record_logs(candidate, np.ones((1, 1)))
        assert snapshot_values([candidate.a, candidate.b]) == pytest.approx(
            [1.315, 3.85 + 0.425 + 0.6575]
        )


def test_clipping_and_the_update_logs():
    class Linear(ScalarModel):
        @portable
        def train_step(self, x):
            return self.minimize(lambda: (3 * self.a - 4 * self.b, {}))

    model, (logs,) = fit_model(Linear, SGD(0.5, global_clipnorm=1))
    assert [logs[name] for name in UPDATE_LOGS] == pytest.approx([0.5, 5, 0.7, 0.8])
    assert snapshot_values([model.a, model.b]) == pytest.approx([1.7, 3.4])


def test_loss_scaling_changes_neither_the_update_nor_the_logs():
    unscaled, unscaled_logs = fit_model(Toy, SGD(0.1), make_images(2), seed=0)
    scaler = keras.optimizers.LossScaleOptimizer(SGD(0.1))
    scaled, scaled_logs = fit_model(Toy, scaler, make_images(2), seed=0)
    assert scaled_logs[1] == pytest.approx(unscaled_logs[1], rel=1e-5)
    np.testing.assert_allclose(scaled.get_weights()[-1], unscaled.get_weights()[-1], atol=1e-6)


def test_ema_starts_at_initial_weights_and_tracks_updates():
    class ConstantGradientModel(ScalarModel):
        @portable
        def train_step(self, x):
            return self.minimize(lambda: (self.a + 0, {}))

    model, _ = fit_model(ConstantGradientModel, SGD(1.0), np.ones((2, 1)), ema_decay=0.75)
    assert snapshot_values(model.average.weights) == [0.75 * (0.75 * 2 + 0.25 * 1), 3]
    averaged = model.averaged()
    assert snapshot_values([averaged.a, model.a]) == [1.3125, 0]
    assert averaged.step == 2


def test_noise_changes_with_the_step_and_repeats_with_the_seed():
    identical_images = make_images(1).repeat(3, axis=0)
    first, repeated, other = (
        [logs["loss"] for logs in fit_model(Toy, SGD(0.0), identical_images, seed=seed)[1]]
        for seed in (1, 1, 2)
    )
    assert first == repeated
    assert len({*first, *other}) == 6


def test_epoch_means_count_each_example_once():
    class MaskedMeanModel(ScalarModel):
        @portable
        def train_step(self, x):
            large = ops.cast(x > 3, "float32")
            return {"loss": ops.mean(x), "extra": MaskedMean(ops.mean(x * large), ops.mean(large))}

    model = MaskedMeanModel(ToyConfig())
    model.compile()
    logs = fit_and_record_logs(model, np.arange(1.0, 6).reshape(5, 1), batch_size=3)
    assert logs == [{"loss": 2, "extra": 0}, {"loss": 4.5, "extra": 4.5}]
    assert model.history.history == {"loss": [3], "extra": [4.5]}


def test_evaluation_does_not_depend_on_the_batch_size():
    model = Toy(ToyConfig(), seed=0)
    model.compile()
    losses = [model.evaluate(make_images(21), batch_size=size, verbose=0) for size in (8, 21)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_nan_loss_raises_and_leaves_ema_finite():
    class SquareRootModel(ScalarModel):
        @portable
        def train_step(self, x):
            return self.minimize(lambda: (self.a * ops.sum(ops.sqrt(x)), {}))

    model = SquareRootModel(ToyConfig(), ema_decay=0.5)
    model.compile(SGD(1.0))
    with pytest.raises(DivergedError, match="step 2: the loss is NaN"):
        fit_and_record_logs(model, np.array([[1.0], [-1], [1]]), batch_size=1)
    assert snapshot_values(model.average.weights) == [1.5, 3]


def test_rejects_loss_and_sample_weight():
    model = Toy(ToyConfig())
    with pytest.raises(ConfigError, match="its own loss"):
        model.compile("adam", loss="mse")
    model.compile()
    with pytest.raises(DataError, match="sample weights"):
        model.fit(make_images(2), np.zeros(2), sample_weight=np.ones(2), verbose=0)


def test_labels_parameter_may_have_any_name():
    class LabeledModel(ScalarModel):
        @portable
        def train_step(self, images, targets):
            return {"loss": ops.mean(targets - images)}

        @portable
        def test_step(self, images, scale=2.0, labels=None, sample_weight=None):
            return {"loss": scale * ops.mean(labels * sample_weight)}

    model, x, y = LabeledModel(ToyConfig()), np.ones((2, 1)), np.full((2, 1), 5.0)
    model.compile()
    assert fit_and_record_logs(model, x, y=y) == [{"loss": 4}]
    assert model.evaluate(x, y, sample_weight=np.full(2, 3.0), verbose=0) == 30
