"""The paper's loss terms, and their weights in each stage. Each term is a mean over the batch."""

import math

from keras import ops

from kzoo.core.backend import Tensor
from kzoo.core.tensors import absolute
from kzoo.losses import Perceptual
from kzoo.models.inpaint.config import JOINT_STAGES, Stage, ZoomToInpaintConfig
from kzoo.models.inpaint.forward import Tensors


def compute_loss_terms(
    outputs: Tensors, stage: Stage, config: ZoomToInpaintConfig, perceptual: Perceptual | None
) -> Tensors:
    """Returns the weighted non-adversarial terms for the `outputs` of `run_stage`, by log name."""
    first_weight, refined_weight = config.vgg_weights(stage)

    def compute_vgg_term(weight: float, prediction: Tensor, target: Tensor) -> Tensor:
        if not weight:
            return ops.zeros(())
        assert perceptual is not None
        return weight * ops.mean(perceptual.call(target, prediction))

    result, target = outputs["result"], outputs["target"]
    l1_term = config.l1_weight * compute_l1_loss(result, target)
    if stage not in JOINT_STAGES:
        return {"l1": l1_term, "vgg": compute_vgg_term(first_weight, result, target)}
    return {
        "l1": l1_term,
        "vgg": compute_vgg_term(refined_weight, result, target),
        "edges": config.l1_weight * compute_gradient_loss(result, target),
        "coarse_l1": config.l1_weight * compute_l1_loss(outputs["coarse"], outputs["small"]),
        "coarse_vgg": compute_vgg_term(first_weight, outputs["coarse"], outputs["small"]),
        "sr_l1": config.l1_weight * compute_l1_loss(outputs["zoomed"], target),
    }


def compute_l1_loss(prediction: Tensor, target: Tensor) -> Tensor:
    return ops.mean(absolute(prediction - target))


def compute_gradient_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Returns the squared error of forward differences, which are 0 in the last row and column."""
    error = prediction - target
    dy, dx = error[:, 1:] - error[:, :-1], error[:, :, 1:] - error[:, :, :-1]
    return (ops.sum(dy * dy) + ops.sum(dx * dx)) / math.prod(error.shape)


def compute_generator_hinge(fake_logits: Tensor) -> Tensor:
    return -ops.mean(fake_logits)


def compute_discriminator_hinge(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    return ops.mean(ops.relu(1 - real_logits)) + ops.mean(ops.relu(1 + fake_logits))


def compute_mean_psnr(prediction: Tensor, target: Tensor) -> Tensor:
    errors = ops.mean(ops.square(ops.stop_gradient(prediction - target)), axis=(1, 2, 3))
    return -10 * ops.mean(ops.log10(ops.maximum(errors, 1e-10)))
