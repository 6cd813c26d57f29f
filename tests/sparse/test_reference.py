"""Parity with safe-jax and safe-torch, on fixed weights and batches."""

import functools
import itertools

import keras
import numpy as np
import pytest
from keras import ops

import kzoo
from kzoo.core import backend
from kzoo.core.state import capture_updates
from kzoo.models.sparse.objective import compute_example_metrics, encode_targets
from kzoo.models.sparse.robustness import take_pgd_step
from kzoo.ops.keras_overrides import compile_network_pass
from kzoo.training.config import Optimizer
from tests.parity import Case, list_cases

pytestmark = pytest.mark.reference

DEFAULTS = {
    "sparsifier": "safe", "optimizer": "sgd", "lr": 0.1, "lr_schedule": "cosine", "wd": 1e-4,
    "warmup_epochs": 5, "momentum": 0.9, "beta2": 0.999, "lr_early_end": False, "sp": 0.95,
    "sp_scope": "global", "sp_schedule": "cubic", "lambda": 1e-4, "lambda_schedule": "cosine",
    "dual_update_interval": 32, "rho": 0.1, "zero_bias": False, "saliency": "magnitude",
    "n_m": [2, 4], "num_epochs": 200, "steps_per_epoch": 1, "bnt_sample_size": 10_000,
}  # fmt: skip
NORM_NAMES = {"gamma": "scale", "beta": "bias", "moving_mean": "mean", "moving_variance": "var"}
RAW_INPUTS = {"pixel_std": [1 / 255]}  # undoes the network's rescaling


def get_sparse_fields(settings):
    is_admm = settings["sparsifier"] == "admm"
    is_safe_plus = settings["saliency"] == "activation"
    target = (
        {"n_m": settings["n_m"]} if settings["sp_scope"] == "n_m" else {"sparsity": settings["sp"]}
    )
    return target | {
        "sparsifier": "safe+" if is_safe_plus else settings["sparsifier"],
        "scope": settings["sp_scope"],
        "sparsity_schedule": settings["sp_schedule"],
        "penalty": settings["lambda"],
        "penalty_schedule": "constant" if is_admm else settings["lambda_schedule"],
        "dual_update_steps": settings["dual_update_interval"],
        "radius": 0 if is_admm else settings["rho"],
        "zero_bias": settings["zero_bias"] and settings["sparsifier"] in ("safe", "admm"),
        "steps": settings["num_epochs"] * settings["steps_per_epoch"],
        "tuning_examples": settings["bnt_sample_size"],
        "tuning_rule": "moving",
    }


def make_optimizer_config(settings):
    warmup = settings["warmup_epochs"] if settings["lr_schedule"] in ("cosine", "linear") else 0
    ends_early = settings["lr_early_end"] and settings["lr_schedule"] == "cosine"
    return Optimizer(
        name={"sgd": "sgd", "adam": "adamw"}[settings["optimizer"]],
        learning_rate=settings["lr"],
        beta_1=settings["momentum"],
        beta_2=settings["beta2"],
        epsilon=1e-8,
        weight_decay=settings["wd"],
        warmup_steps=warmup * settings["steps_per_epoch"],
        decay=settings["lr_schedule"],
        decay_share=1 - warmup / settings["num_epochs"] if ends_early else 1,
    )


def get_named_variables(network):
    """Returns the variables of `network`, keyed by their names in the reference cases."""
    return {
        f"{layer.name.replace('_', '/').replace('skip/bn', 'skip_bn')}/"
        + NORM_NAMES.get(variable.name, variable.name): variable
        for layer in network.layers
        for variable in layer.weights
    }


def build_model(case, options, **architecture):
    settings = DEFAULTS | case.config | options
    model = kzoo.models.SparseClassifierConfig(
        **get_sparse_fields(settings), **architecture, **RAW_INPUTS
    ).build()
    variables, weights = get_named_variables(model.network), case.weights()
    assert variables.keys() == weights.keys()
    for name, variable in variables.items():
        variable.assign(weights[name])
    model.compile(make_optimizer_config(settings).build(model.config.steps))
    return model


def train_on_batches(model, x, y, calibration=None):
    model.initialize_sparsifier(lambda: [calibration])
    model.initialize_sparsifier = lambda read_inputs: None
    model.check_inputs = lambda x: None  # the cases feed normalized values, not pixels
    return [model.train_on_batch(*batch, return_dict=True) for batch in zip(x, y, strict=True)]


def compute_mlp_outputs(case):
    settings, actual = case.config, {}
    architecture = {
        "network": "mlp",
        "image_size": 1,
        "image_channels": settings["inputs"],
        "hidden_sizes": settings["hidden"],
        "outputs": settings["outputs"],
        "task": settings["task"],
    }
    x, y = case.inputs["x"], case.inputs["y"]
    for run, options in settings["runs"].items():
        model = build_model(case, options, **architecture)
        logs = train_on_batches(model, x, y, case.inputs.get("calibration"))
        actual[f"{run}/loss"] = np.array([step_logs["loss"] for step_logs in logs])
        actual |= {
            f"{run}/weights/{name}": v.numpy()
            for name, v in get_named_variables(model.network).items()
        }
        pruner, config = model.pruner, model.config
        if config.zero_bias:
            assert not any(v.numpy().any() for v in model.network.weights if v.name == "bias")
        if config.has_dual:
            masks = pruner.project_kernels(pruner.target_counts, model.importance)[1]
        else:
            masks = model.alive or [v.numpy() != 0 for v in pruner.variables]
        for index, mask in enumerate(masks):
            actual[f"{run}/mask/dense{index}/kernel"] = mask
        for name, variables in (("z", model.z), ("u", model.u)):
            actual |= {f"{run}/{name}/dense{i}/kernel": v for i, v in enumerate(variables)}
        actual |= {f"{run}/importance/dense{i}": v[:, 0] for i, v in enumerate(model.importance)}

    model = build_model(case, {}, **architecture)
    images, targets = ops.array(x[0]), encode_targets(ops.array(y[0]), model.config)

    def compute_loss(x):
        return model.compute_objective(model._to_float_images(x), targets, None, False)[0]

    compute_input_gradient = compile_network_pass(
        model.network, functools.partial(backend.input_grad, compute_loss)
    )
    for name, attack in settings.get("pgd", {}).items():
        # The reference steps by the gradient's sign in both norms, and may share one `l2` ball.
        shape = (len(images) if attack["per_example"] else 1, -1)
        delta = ops.reshape(ops.zeros_like(images), shape)
        for _ in range(attack["steps"]):
            gradient = compute_input_gradient(images + ops.reshape(delta, images.shape))
            signs, step_size = ops.reshape(ops.sign(gradient), shape), attack["step_size"]
            if attack["norm"] == "l2":
                step_size = step_size * ops.norm(signs, axis=1, keepdims=True)
            delta = take_pgd_step(delta, signs, attack["norm"], attack["bound"], step_size)
        actual[f"pgd/{name}"] = ops.reshape(delta, images.shape)
    for name, options in settings.get("schedules", {}).items():
        actual[f"schedule/{name}"] = compute_schedule(
            options, case.inputs["schedule_steps"].astype("int32")
        )
    return actual


def compute_schedule(options, steps):
    settings = DEFAULTS | options
    fields = get_sparse_fields(settings)
    if "lr_schedule" in options:
        return make_optimizer_config(settings).schedule(fields["steps"])(
            ops.array(steps)
        ) * ops.ones(len(steps))
    size = options.get("weight_count", 1)
    dense = keras.layers.Dense(1, kernel_initializer="zeros")
    model = kzoo.models.Sparse(keras.Sequential([keras.Input((size,)), dense]), **fields)
    if "lambda_schedule" in options:
        return model.compute_penalty(ops.array(steps))
    schedule = model.pruner.get_schedule(fields["steps"])
    return np.array([schedule.get_counts(step, np)[0] for step in steps])


def compute_network_outputs(case):
    settings, x, y = case.config, case.inputs["x"], case.inputs["y"]
    name, doubled, _ = settings["model"].lower().replace("-", "_").partition("x2")
    architecture = {
        "network": name,
        "width": settings.get("width", 32 if doubled else None),
        "outputs": settings["classes"],
        "image_size": x.shape[2:4],
        "image_channels": x.shape[4],
    }
    model = build_model(case, {}, **architecture)
    network, variables = model.network, get_named_variables(model.network)
    statistics = [
        f"{layer}/{moment}" for layer in settings["statistics"] for moment in ("mean", "var")
    ]
    compute_logits = compile_network_pass(network, network.__call__)

    def run_training_pass(x, y):
        def compute_loss():
            logits = network(x, training=True)
            metrics = compute_example_metrics(
                logits, encode_targets(y, model.config), "classification"
            )
            return ops.mean(metrics["loss"]), {"logits": logits}

        return capture_updates(
            [variables[name] for name in statistics], lambda: model.gradients(compute_loss)
        )

    (gradients, logs), updated = compile_network_pass(network, run_training_pass)(x[0], y[0])
    gradients = dict(zip(map(id, model.trainable_variables), gradients, strict=True))
    actual = {
        "logits_eval": compute_logits(x[0]),
        "logits_train": logs["logits"],
        "loss": logs["loss"],
    }
    actual |= {f"grad/{name}": gradients[id(variables[name])] for name in settings["gradients"]}
    actual |= {f"stats/{name}": updated[str(index)] for index, name in enumerate(statistics)}

    model.pruner.prune_to_target(lambda: itertools.cycle(x))
    kernels = [name for name in case.weights() if name.endswith("kernel")]
    actual["kept"] = np.array([np.count_nonzero(variables[name].numpy()) for name in kernels])
    actual |= {f"bnt/stats/{name}": variables[name].numpy() for name in statistics}
    actual["bnt/logits"] = compute_logits(x[0])

    if options := settings.get("train"):
        model, steps = build_model(case, options, **architecture), options["steps"]
        variables, before = get_named_variables(model.network), case.weights()
        logs = train_on_batches(model, x[:steps], y[:steps])
        actual["train/loss"] = np.array([step_logs["loss"] for step_logs in logs])
        actual |= {
            f"train/change/{name}": v.numpy() - before[name] for name, v in variables.items()
        }
        actual |= {f"train/stats/{name}": variables[name] for name in statistics}
    return actual


@pytest.mark.parametrize("path", list_cases("sparsity"))
def test_matches_reference_implementation(path):
    case = Case(path)
    case.check(
        compute_network_outputs(case)
        if case.config["kind"] == "network"
        else compute_mlp_outputs(case)
    )
