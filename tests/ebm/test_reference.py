"""Parity with the reference implementation's outputs, on the default compiled path."""

import keras
import numpy as np
import pytest
from keras import ops

from kzoo.core import backend
from kzoo.core.noise import Noise, make_seed_key
from kzoo.models import RecoveryEBM, RecoveryEBMConfig
from kzoo.training.config import Optimizer
from tests.parity import Case, list_cases

ACTIVATIONS = {"lrelu": "leaky_relu", "swish": "swish", "relu": "relu"}


class InstrumentedEBM(RecoveryEBM):
    def compute_intermediates(self, x):
        """Returns the intermediate values of a training step."""
        noise = self.noise(x.shape[0])
        t = noise.integers("t", self.config.num_noise_levels)
        vectors = self.network.compute_singular_vectors()
        frozen = self.network.prepare_energy(vectors, x.shape[0], constant_weights=True)
        x_pos, x_next = self.diffusion.sample_pair(x, t, noise)
        chain_args = self.config.langevin_noise_scale, self.config.langevin_steps
        return {
            "x_pos": x_pos,
            "x_next": x_next,
            "x_neg": self.diffusion.run_chain(frozen(t), x_next, t, noise, *chain_args),
            "energy": frozen(t)(x_pos, None),
            "energy_grad": backend.input_grad(lambda y: frozen(t)(y, None), x_pos),
        }

    def descend(self, gradients, part=None):
        for variable, gradient in zip(self.recorded_gradients.weights, gradients, strict=True):
            variable.assign(gradient)
        return super().descend(gradients, part)

    def create_layers(self, rng):
        super().create_layers(rng)
        self.recorded_gradients = keras.layers.Layer()
        for variable in self.trainable_variables:
            self.recorded_gradients.add_weight(variable.shape, "zeros", trainable=False)
        self.recorded_gradients.built = True


def build_model(options):
    config = RecoveryEBMConfig(
        image_size=options["image_size"],
        width=options["channels"],
        width_multipliers=options["channel_mult"],
        blocks_per_stage=options["num_res_blocks"],
        num_noise_levels=options["num_diffusion_timesteps"],
        langevin_steps=options["mcmc_num_steps"],
        langevin_step_scale=options["mcmc_step_size_b_square"],
        langevin_noise_scale=options["noise_scale"],
        activation=ACTIVATIONS[options["act"]],
        final_activation=ACTIVATIONS[options["final_act"]],
        normalization=(options["normalize"] or "none").removesuffix("_norm"),
        dropout=options["dropout"],
        attention=options["use_attention"]
        and 16 in [options["image_size"] >> i for i in range(len(options["channel_mult"]))],
        downsampling="convolution" if options["resamp_with_conv"] else "average",
        shortcut="convolution" if options["res_conv_shortcut"] else "dense",
        residual_scale=options["res_use_scale"],
        spectral_norm=options["spec_norm"],
        power_iterations=options["power_iterations"],
        random_flip=options["randflip"],
    )
    optimizer = Optimizer(
        name=options["opt"],
        learning_rate=options["lr"],
        beta_1=options["beta_1"],
        warmup_steps=options["warmup"],
        decay="cosine" if options["cosine_decay"] else "constant",
        clip_norm=1.0 if options["grad_clip"] else None,
    )
    model = InstrumentedEBM(config, seed=0, ema_decay=options["ma_decay"])
    model.compile(optimizer.build(options["n_iters"]))
    return model, optimizer.schedule(options["n_iters"])


def patch_noise(monkeypatch, inputs):
    """Makes `Noise` return the case's arrays. A key becomes (example, outer label, label)."""

    def fold(self, label):
        if isinstance(label, str):
            return self
        label = ops.broadcast_to(ops.convert_to_tensor(label, "int32"), self.keys.shape[:1])
        return Noise(ops.stack([self.keys[:, 0], self.keys[:, 2], label], axis=1))

    def look_up_noise(self, name, _):
        example, outer, label = ops.unstack(self.keys, axis=1)
        if name != "chain":
            names = {"level": "noise_level", "next level": "noise_next", "start": "sample_start"}
            return ops.take(ops.array(inputs[names.get(name, name)]), example, axis=0)
        table = inputs["chain"]  # (levels or 1, K, batch, ...)
        levels, steps, batch = table.shape[:3]
        rows = ops.array(table.reshape(-1, *table.shape[3:]))
        return ops.take(rows, (outer % levels * steps + label) * batch + example, axis=0)

    monkeypatch.setattr(Noise, "of", lambda key, examples: Noise(ops.stack([examples] * 3, axis=1)))
    monkeypatch.setattr(Noise, "fold", fold)
    monkeypatch.setattr(Noise, "normal", look_up_noise)
    monkeypatch.setattr(Noise, "integers", lambda *args: ops.cast(look_up_noise(*args), "int32"))


@pytest.mark.reference
@pytest.mark.parametrize("path", list_cases("ebm"))
def test_matches_reference_implementation(path, monkeypatch):
    case = Case(path)
    inputs, weights = case.inputs, case.weights()
    model, schedule = build_model(case.config)
    variables = {v.path: v for v in model.network.weights}
    assert variables.keys() == weights.keys()
    sources = model.average.sources()
    ema_variables = {v.path: ema for v, ema in zip(sources, model.average.weights, strict=True)}
    for name, value in weights.items():
        variables[name].assign(value)
        ema_variables[name].assign(value)
    patch_noise(monkeypatch, inputs)
    levels = range(model.config.num_noise_levels)

    actual = {
        "alpha": model.diffusion.alpha,
        "sigma": model.diffusion.sigma,
        "alpha_cum": model.diffusion.alpha_total,
        "sigma_cum": model.diffusion.sigma_total,
        "learning_rate": np.array([float(schedule(n)) for n in inputs.get("lr_steps", [])]),
    }

    if case.has_outputs("samples"):
        inputs["chain"] = inputs["sample_noise"]
        key = ops.array(make_seed_key(0))
        indices = ops.arange(len(inputs["sample_start"]), dtype="int32")
        scale = ops.array(model.config.langevin_noise_scale, "float32")
        steps = ops.array(model.config.langevin_steps, "int32")
        states = [model.compiled_method("sample_initial_noise")(key, indices)]
        denoise_level = model.compiled_method("denoise_level")
        for level in reversed(levels):
            states.insert(
                0, denoise_level(states[0], ops.array(level, "int32"), key, indices, scale, steps)
            )
        actual["samples"] = ops.stack(states)

    if "images" in inputs:
        images = inputs["images"]
        steps = model.config.langevin_steps
        inputs["chain"] = inputs.get("noise_langevin", np.zeros((steps, *images.shape), "f"))[None]
        actual |= model.compiled_method("compute_intermediates")(
            ops.array(images / 127.5 - 1, "float32")
        )

        def run_step():
            return model.fit(images, batch_size=len(images), shuffle=False, verbose=0).history

        logs = run_step()
        actual["loss"] = np.array(logs["loss"][0])
        by_level = {
            "displacement": "displacement",
            "loss_by_level": "level_loss",
            "energy_by_level": "energy",
        }
        actual |= {
            output: np.array([logs[f"{log}_{t}"][0] for t in levels])
            for output, log in by_level.items()
        }
        for variable, gradient in zip(
            model.trainable_variables, model.recorded_gradients.weights, strict=True
        ):
            actual[f"grad/{variable.path}"] = gradient.numpy().copy()
        actual |= {
            f"u_next/{n[:-2]}": v.numpy().copy() for n, v in variables.items() if n.endswith("/u")
        }

        later_losses = [run_step()["loss"][0] for _ in case.outputs.get("step_loss", [0])[1:]]
        actual["step_loss"] = np.array(logs["loss"] + later_losses)
        if case.has_outputs("change/", "ema_change/"):
            for name in weights:
                actual[f"change/{name}"] = variables[name].numpy() - weights[name]
                actual[f"ema_change/{name}"] = ema_variables[name].numpy() - weights[name]

    case.check(actual)
