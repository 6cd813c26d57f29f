"""Parity with chainer-gqn, on fixed weights and noise."""

import numpy as np
import pytest
from keras import ops

import kzoo
from kzoo.data.cubes import make_viewpoints
from kzoo.models.gqn.cameras import CameraModel
from kzoo.models.gqn.episodes import Episode, normalize_pixels
from kzoo.models.gqn.network import compute_kl
from kzoo.training.config import Optimizer
from tests.parity import Case, list_cases

pytestmark = pytest.mark.reference

FIELDS = {
    "image_size": "image_size",
    "decoder_steps": "generation_steps",
    "state_width": "h_channels",
    "latent_width": "z_channels",
    "canvas_width": "u_channels",
    "scene_width": "r_channels",
    "encoder": "representation_architecture",
    "share_generator": "generator_share_core",
    "share_inference": "inference_share_core",
    "initial_sigma": "initial_pixel_sigma",
    "final_sigma": "final_pixel_sigma",
    "sigma_steps": "pixel_sigma_annealing_steps",
    "posterior_state": "posterior_state",
    "kl_reading": "kl_reading",
    "pool_window": "pool_window",
}


def get_variables_by_name(model):
    """Maps each reference weight name to its variables. A gate kernel has two."""
    decoder, layers = model.decoder, {f"encoder/{k}": x for k, x in model.encoder.parts.items()}
    layers |= {"prior": decoder.prior, "posterior": decoder.posterior, "to_rgb": decoder.to_rgb}
    names = {}
    for core in decoder.generators + decoder.inferences:
        prefix = core.name.replace("_", "/")
        layers |= {f"{prefix}/{x.name}": x for x in (core.view, core.scene, core.link) if x}
        names[f"{prefix}/gates/kernel"] = [core.gates.kernel, core.scene_gates.kernel]
        names[f"{prefix}/gates/bias"] = [core.scene_gates.bias]
    return names | {f"{k}/{v.name}": [v] for k, x in layers.items() if x for v in x.weights}


def get_gate_channel_order(name, config, input_width):
    """Returns the reference index of each of kzoo's input channels, `[*inputs, view, r]`."""
    h, r, indices = config.state_width, config.scene_width, np.arange(input_width)
    if name.startswith("inference"):
        return indices
    return np.r_[indices[:h], indices[h + 7 + r :], indices[h : h + 7 + r]]


def build_model(case):
    config = kzoo.models.GQNConfig(**{field: case.config[name] for field, name in FIELDS.items()})
    model, weights = config.build(), case.weights()
    variables = get_variables_by_name(model)
    assert variables.keys() == weights.keys()
    for name, parts in variables.items():
        values = [weights.pop(name)]
        if len(parts) == 2:
            order = get_gate_channel_order(name, config, values[0].shape[2])
            values = [values[0].take(x, 2) for x in np.split(order, [parts[0].shape[2]])]
        for variable, value in zip(parts, values, strict=True):
            variable.assign(value)
    model.steps_done.assign(int(case.inputs["step"]))
    return model


def compute_outputs(model, prior_noise, *tensors):
    episode, decoder = Episode(*tensors), model.decoder
    r, v = model.encode_context(episode), episode.query_viewpoint
    result = decoder.apply(r, v, episode.noise, normalize_pixels(episode.query_image))
    actual = {
        "representation": r,
        "representation_mean": ops.mean(r, axis=(1, 2)),
        "reconstruction": result.mean,
        "kl_per_step": ops.mean(compute_kl(result, model.config.kl_reading), axis=0),
        "sample": decoder.apply(r, v, prior_noise).mean,
    }
    for name, parameters in {"prior": result.prior, "posterior": result.posterior}.items():
        actual[f"{name}_mean"], actual[f"{name}_log_var"] = ops.split(
            ops.moveaxis(parameters, 1, 0), 2, 4
        )
    return actual


def compute_optional_outputs(model, prior_noise, *tensors):
    def read_canvas_mean(canvas):
        return ops.mean(canvas.read("mean", lambda cells: ops.mean(cells, axis=1)), axis=(1, 2))

    episode, decode = Episode(*tensors), model.decoder.apply
    r, v = model.encode_context(episode), episode.query_viewpoint
    return {
        "sample_zero_z": decode(r, v, None).mean,
        "canvas_mean": ops.moveaxis(
            decode(r, v, prior_noise, read_step=read_canvas_mean).mean, 1, 0
        ),
    }


@pytest.mark.parametrize("path", list_cases("gqn"))
def test_matches_reference_implementation(path):
    case = Case(path)
    model, options, inputs = build_model(case), case.config, case.inputs
    batch_size, view_count = inputs["context_images"].shape[:2]
    arrays = (
        inputs["context_images"],
        inputs["context_viewpoints"],
        np.full(batch_size, view_count, "int32"),
        inputs["query_images"],
        inputs["query_viewpoints"],
        inputs["posterior_noise"].swapaxes(0, 1).copy(),
    )
    episode = Episode(*map(ops.array, arrays))
    prior_noise = ops.array(inputs["prior_noise"].swapaxes(0, 1).copy())
    compiled = model.compiled_functions(averaged=False)
    actual = compiled(compute_outputs)(prior_noise, *episode)
    if case.has_outputs("sample_zero_z", "canvas_mean"):
        actual |= compiled(compute_optional_outputs)(prior_noise, *episode)

    requested = {
        name: parts
        for name, parts in get_variables_by_name(model).items()
        if f"grad/{name}" in case.outputs
    }

    def compute_gradients(model, *tensors):
        gradients, logs = model.compute_elbo_gradients(*tensors)
        by_id = dict(zip(map(id, model.trainable_variables), gradients, strict=True))
        return {name: [by_id[id(v)] for v in parts] for name, parts in requested.items()}, logs

    gradients, logs = compiled(compute_gradients)(*episode)
    actual |= logs | {"elbo": -logs["loss"], "bits_per_pixel": logs["bits_per_dim"]}
    for name, parts in gradients.items():
        gradient = actual[f"grad/{name}"] = ops.convert_to_numpy(parts[0])
        if len(parts) == 2:
            gradient = np.concatenate([gradient, ops.convert_to_numpy(parts[1])], axis=2)
            actual[f"grad/{name}"] = gradient.take(
                np.argsort(get_gate_channel_order(name, model.config, gradient.shape[2])), 2
            )

    optimizer = Optimizer(
        learning_rate=options["initial_lr"],
        beta_2=options["beta_2"],
        epsilon=1e-8,
        decay="linear",
        final_rate_share=options["final_lr"] / options["initial_lr"],
    )
    if "schedule_steps" in inputs:
        steps = ops.array(inputs["schedule_steps"].astype("int32"))
        actual["sigma"] = model.compute_sigma(steps)
        actual["learning_rate"] = optimizer.schedule(options["lr_annealing_steps"])(steps)
    if "orbit_frames" in inputs:
        positions = np.random.default_rng(0).standard_normal((200, 3))
        positions *= inputs["orbit_distance"] / np.linalg.norm(positions, axis=1, keepdims=True)
        actual["orbit_viewpoints"] = CameraModel.from_viewpoints(
            make_viewpoints(positions)
        ).make_orbit(inputs["orbit_frames"])
    if case.has_outputs("train_"):
        model.steps_done.assign(0)
        model.sample_training_episode = lambda x, y: Episode(*map(ops.array, arrays))
        model.compile(optimizer.build(options["lr_annealing_steps"]))
        logs = model.fit(*arrays[:2], batch_size=batch_size, epochs=4, verbose=0).history
        actual |= {f"train_{name}": np.array(logs[name]) for name in ("nll", "kl", "mse")}
    case.check(actual)
