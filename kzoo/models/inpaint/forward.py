"""The inputs and the forward pass of each stage. Images are float32 from 0 to 1.

`model` is a `ZoomToInpaint`.
"""

from typing import Any

import keras
from keras import ops

from kzoo.core.backend import Tensor
from kzoo.core.noise import Noise
from kzoo.models.inpaint.config import JOINT_STAGES, Stage, ZoomToInpaintConfig
from kzoo.models.inpaint.strokes import sample_masks
from kzoo.ops.image import downsample_nearest, upsample_nearest

Tensors = dict[str, Tensor]

_DISCRIMINATOR_MAPS = 4


def make_examples(
    stage: Stage, config: ZoomToInpaintConfig, images: Tensor, masks: Tensor, noise: Noise
) -> tuple[Tensor, Tensor]:
    """Returns the targets of `stage`, and masks at the resolution of its first network's input.

    `masks` has the size of `images`. If it is None, the masks are sampled from `noise`.
    """
    scale = config.sr_scale if stage in JOINT_STAGES else 1
    if stage == "sr":
        masks = None
    elif masks is None:
        size = images.shape[1] // scale, images.shape[2] // scale
        masks = sample_masks(noise, size, stage == "large", config.stroke_scale)
    else:
        masks = ops.reshape(ops.cast(masks, "float32"), (*images.shape[:3], 1))
        masks = downsample_nearest(ops.cast(masks > 0, "float32"), scale)
    return _to_unit_range(images), masks


def run_stage(stage: Stage, model: Any, target: Tensor, mask: Tensor, training: bool) -> Tensors:
    """Returns the `result` and `target` of `stage`, and its intermediate images."""
    sr = model.sr
    if stage == "sr":
        small = sr.downsample(target)
        outputs = {"bicubic": sr.upsample_bicubic(small), "result": sr.apply(small, training)}
    elif stage in JOINT_STAGES:
        small = sr.downsample(target)
        outputs = _zoom_and_refine(model, small, mask, training) | {"small": small}
        refined, large_mask = outputs.pop("refined"), outputs["mask"]
        outputs["result"] = refined * large_mask + target * (1 - large_mask)
    else:
        network = getattr(model, stage)
        outputs = {"mask": mask, "result": network.apply(target * (1 - mask), mask, training)}
    return outputs | {"target": target}


def sample_mask(size: tuple[int, int], large: bool, _: Any, key: Tensor) -> Tensor:
    return sample_masks(Noise.of(key, ops.zeros((1,), "int32")), size, large, None)


def compute_preview(stage: Stage, model: Any, x: Tensor, key: Tensor, indices: Tensor) -> Tensors:
    """Runs `stage` in inference mode, on masks that are seeded by `key` and `indices`."""
    target, mask = make_examples(stage, model.config, x, None, Noise.of(key, indices))
    return run_stage(stage, model, target, mask, training=False)


def compute_validation(stage: Stage, model: Any, x: Tensor, key: Tensor, ids: Tensor) -> Tensors:
    """Returns the main images of `compute_preview`, and for each crop the `loss` of its batch."""
    target, mask = make_examples(stage, model.config, x, None, Noise.of(key, ids))
    loss, outputs = model.compute_stage_loss(target, mask, training=False)
    images = {name: outputs[name] for name in ("result", "target", "mask") if name in outputs}
    return images | {"loss": ops.broadcast_to(loss, ids.shape)}


def inpaint_batch(stage: Stage, crop: bool, model: Any, images: Tensor, masks: Tensor) -> Tensor:
    """Inpaints `images` at their resolution with the networks of `stage`, in inference mode.

    `crop` skips the decoders' work far from the masks. It requires that `fits_region` is true.
    """
    images, masks = _to_unit_range(images), ops.cast(masks, "float32")
    if stage == "joint":
        refined = _zoom_and_refine(model, images, masks, training=False, crop=crop)["refined"]
        result = model.sr.downsample(refined)
    else:
        result = getattr(model, stage).apply(images * (1 - masks), masks, training=False, crop=crop)
    return ops.clip(result * masks + images * (1 - masks), 0.0, 1.0)


def _zoom_and_refine(
    model: Any, image: Tensor, mask: Tensor, training: bool, crop: bool = False
) -> Tensors:
    """Runs all three networks. `refined` is `sr_scale` times as large, and is not blended."""
    coarse = model.coarse.apply(image * (1 - mask), mask, training, crop)
    zoomed = model.sr.apply(coarse, training)
    large_mask = upsample_nearest(mask, model.sr.scale)
    refined = model.refine.apply(zoomed, large_mask, training, crop)
    return {"coarse": coarse, "zoomed": zoomed, "refined": refined, "mask": large_mask}


def _to_unit_range(images: Tensor) -> Tensor:
    return ops.cast(images, "float32") / (255 if keras.backend.is_int_dtype(images.dtype) else 1)


def estimate_activation_bytes(stage: Stage, config: ZoomToInpaintConfig) -> int:
    """Bounds the memory that one example requires in a float32 training step of `stage`."""
    size, zoom_area = config.get_crop_size(stage), config.sr_scale**2
    # Each network's stored feature maps, in units of `width` channels at the size of its output.
    inpainter_maps, sr_maps = 10 * config.depth + 8, 4 * (config.sr_blocks + 1) / zoom_area + 4
    map_count = sr_maps if stage == "sr" else inpainter_maps
    if stage in JOINT_STAGES:
        map_count += inpainter_maps / zoom_area + sr_maps + _DISCRIMINATOR_MAPS
    float_count = round(size**2 * config.width * map_count)
    if stage not in ("coarse", "sr"):  # attention scores
        float_count += 6 * (size // config.multiple) ** 4
    vgg_pass_count = sum(weight != 0 for weight in config.vgg_weights(stage))
    return 4 * (float_count + vgg_pass_count * 800 * (config.vgg_size or size) ** 2)
