"""Parity with google/zoom-to-inpaint, compiled and with the algorithms that training uses."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
from keras import ops

from kzoo import metrics
from kzoo.core import backend
from kzoo.core.compilation import compile_function
from kzoo.core.keras_internals import list_child_layers
from kzoo.core.tensors import absolute
from kzoo.losses import Perceptual
from kzoo.models import ZoomToInpaintConfig
from kzoo.models.inpaint import losses
from kzoo.models.inpaint.attention import apply_attention, compute_attention_weights
from kzoo.models.inpaint.forward import run_stage
from kzoo.ops.image import resize
from tests.parity import Case, list_cases, relative_error

pytestmark = pytest.mark.reference

CONFIG_FIELD_NAMES = {
    "lambda_l1": "l1_weight",
    "lambda_vgg": "vgg_weight",
    "lambda_vgg_ref": "joint_vgg_weight",
    "lambda_gan": "gan_weight",
}


def build_config(case):
    saved = {CONFIG_FIELD_NAMES.get(name, name): value for name, value in case.config.items()}
    names = {field.name for field in dataclasses.fields(ZoomToInpaintConfig)} - {"patch_size"}
    defaults = {"width": 2, "patch_size": 4 * saved.get("attention_rate", 2), "sr_patch_size": 8}
    defaults["sr_vgg_weight"] = saved.get("vgg_weight", 0)
    return ZoomToInpaintConfig(**defaults | {name: saved[name] for name in names & saved.keys()})


def build_perceptual_loss(case):
    weights = {name[4:]: x for name, x in case.weights().items() if name.startswith("vgg/")}
    return Perceptual("vgg19", case.config["vgg_layer"], weights=weights)


def get_weights_by_name(model):
    networks = model.coarse, model.sr, model.refine, model.discriminator
    return {
        f"{network.name}/{layer.name}/{variable.name}": variable
        for network in networks
        for layer in list_child_layers(network)
        for variable in layer.weights
    }


def load_model(case):
    model = build_config(case).build(seed=0)
    variables, model.perceptual = get_weights_by_name(model), build_perceptual_loss(case)
    for name, value in case.weights().items():
        if not name.startswith("vgg/"):
            variables[name].assign(value)
    return model


def to_unit_range(x):
    return ops.array(x / np.float32(255))


def run_step(case, model, stage, target, mask):
    """Returns the outputs of one step, with the gradients and updated state that `case` lists."""
    model.compile("sgd", stage=stage)
    names = {id(variable): name for name, variable in get_weights_by_name(model).items()}

    def compute_step(model, target, offset):
        divisors = model.discriminator.project_twice() if model.is_adversarial else []
        with mock.patch.object(losses, "absolute", lambda x: absolute(x + offset)):
            gradients, outputs = model.compute_stage_gradients(target, mask, divisors)
        for group, variables in model.parts().items():
            for v, gradient in zip(variables, gradients[group], strict=True):
                outputs |= {f"grad/{names[id(v)]}": gradient, f"after/{names[id(v)]}": v.value}
        state = [v for v in model.non_trainable_variables if id(v) in names]
        stage_state = [v for v in state if stage == "joint" or names[id(v)].startswith(stage)]
        outputs |= {f"after/{names[id(v)]}": v.value for v in stage_state}
        return {k: x for k, x in outputs.items() if "/" not in k or k in case.outputs}

    # Where an error is 0 to within rounding, the sign of the reference's L1 gradient is arbitrary.
    compiled, tolerance = model.compiled_functions(False)(compute_step), case.spec["tolerance"]
    for offset in (0, 1e-5, -1e-5):
        outputs = compiled(target, ops.array(offset, "float32"))
        if all(
            relative_error(outputs[k], case.outputs[k]) <= tolerance for k in outputs if "/" in k
        ):
            break
    return outputs


def run_pretrain_case(case):
    model, actual, mask = load_model(case), {}, ops.array(case.inputs["mask"], "float32")
    config = model.config
    for stage in ("coarse", "refine", "sr"):
        target = to_unit_range(case.inputs["sr_target" if stage == "sr" else "image"])

        def compute_output(model, target, stage=stage):
            return run_stage(stage, model, target, mask, training=False)["result"]

        actual[f"{stage}/output"] = model.compiled_functions(False)(compute_output)(target)
        outputs = run_step(case, model, stage, target, mask)
        actual |= outputs
        weights = {"l1": config.l1_weight, "vgg": config.vgg_weight, "loss": 1, "psnr": 1}
        actual |= {f"{stage}/{name}": outputs[name] / weight for name, weight in weights.items()}
    return actual


def run_joint_case(case):
    model, mask = load_model(case), ops.array(case.inputs["mask"], "float32")
    config = model.config
    inpainted = model.compiled_method("call")([to_unit_range(case.inputs["image"]), mask])
    outputs = run_step(case, model, "joint", to_unit_range(case.inputs["target"]), mask)
    return outputs | {
        "inpainted": inpainted,
        "blended": outputs["result"],
        "d_real": outputs["real"],
        "d_fake": outputs["fake"],
        "l1_coarse": outputs["coarse_l1"] / config.l1_weight,
        "l1_sr": outputs["sr_l1"] / config.l1_weight,
        "l1_refine": outputs["l1"] / config.l1_weight,
        "vgg_coarse": outputs["coarse_vgg"] / config.vgg_weight,
        "vgg_refine": outputs["vgg"] / config.joint_vgg_weight,
        "gradient_refine": outputs["edges"] / config.l1_weight,
        "hinge_g": outputs["gan"] / config.gan_weight,
        "hinge_d": outputs["discriminator_loss"],
    }


def run_attention_case(case):
    config = build_config(case)
    original = config.override({"attention_mode": "original"})

    def compute_outputs(f, mask, cotangent):
        def compute_output(f):
            return apply_attention(f, mask, config)

        gain = case.config["saturation_gain"]
        return {
            "attention": ops.divide(*compute_attention_weights(f, mask, config)),
            "attention_saturated": ops.divide(*compute_attention_weights(gain * f, mask, original)),
            "output": compute_output(f),
            "grad/features": backend.input_grad(lambda f: compute_output(f) * cotangent, f),
        }

    inputs = (ops.array(case.inputs[k], "float32") for k in ("features", "mask", "cotangent"))
    return compile_function(compute_outputs)(*inputs)


def run_losses_case(case):
    vgg, inputs = build_perceptual_loss(case), case.inputs
    terms = {
        "l1": losses.compute_l1_loss,
        "gradient": losses.compute_gradient_loss,
        "vgg": lambda a, b: vgg(b, a),
    }

    def compute_outputs(prediction, target, real, fake, a, b):
        actual = {
            "hinge_d": losses.compute_discriminator_hinge(real, fake),
            "hinge_g": losses.compute_generator_hinge(fake),
            "vgg_large": vgg(*(ops.tile(x, (1, 2, 2, 1)) for x in (a, b))),
            "mae": losses.compute_l1_loss(a, b),
            "resized": resize(a, tuple(case.config["resize_to"])),
        }
        for name, term in terms.items():
            actual[name], (actual[f"grad/{name}"],) = backend.value_and_grad(
                lambda xs, term=term: (term(xs[0], target),) * 2, [prediction]
            )
        return actual

    floats = (ops.array(inputs[k]) for k in ("prediction", "target", "d_real", "d_fake"))
    actual = compile_function(compute_outputs)(
        *floats, to_unit_range(inputs["image_a"]), to_unit_range(inputs["image_b"])
    )
    pairs = list(zip(inputs["image_a"], inputs["image_b"], strict=True))
    functions = metrics.psnr, metrics.ssim, metrics.ms_ssim
    return actual | {
        metric.__name__: np.array([metric(*pair) for pair in pairs]) for metric in functions
    }


@pytest.mark.parametrize("path", list_cases("inpaint"))
def test_reference(path):
    case = Case(path)
    runners = {
        "pretrain": run_pretrain_case,
        "joint": run_joint_case,
        "attention": run_attention_case,
        "losses": run_losses_case,
    }
    case.check(runners[case.config["kind"]](case))
