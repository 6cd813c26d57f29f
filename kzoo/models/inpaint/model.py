"""The Zoom-to-Inpaint model: its training step and inference methods."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.core.backend.interface import Function
from kzoo.core.errors import ConfigError
from kzoo.core.inference import predict_in_batches
from kzoo.core.logs import Logs
from kzoo.core.micro_batches import accumulate_gradients, find_largest_divisor
from kzoo.core.model import Model, portable
from kzoo.core.noise import make_seed_key
from kzoo.core.optimizers import OptimizerGroup
from kzoo.core.pixels import reject_binary_images
from kzoo.core.state import add_replicated_weight, read_value, restore_values, snapshot_values
from kzoo.data.stored_image import StoredImage
from kzoo.losses import Perceptual
from kzoo.models.inpaint import forward, inference, losses, validation
from kzoo.models.inpaint.config import JOINT_STAGES, STAGES, Stage, ZoomToInpaintConfig
from kzoo.models.inpaint.examiner import InpaintExaminer
from kzoo.models.inpaint.forward import Tensors, make_examples, run_stage
from kzoo.models.inpaint.masks import binarize_mask, validate_planes
from kzoo.models.inpaint.networks import Discriminator, Inpainter, SuperResolver
from kzoo.models.inpaint.region import fits_region

Arrays = dict[str, np.ndarray]

_LOGS = ("psnr", "loss", "l1", "vgg")
_JOINT_LOGS = ("edges", "coarse_l1", "coarse_vgg", "sr_l1")
_ADVERSARIAL_LOGS = ("gan", "discriminator_loss")
_UPDATE_LOGS = ("learning_rate", "gradient_norm")
_MAX_PREVIEW_COUNT = 8
_bind = functools.cache(functools.partial)  # `compiled_functions` caches by function identity


@keras.saving.register_keras_serializable("kzoo")
class ZoomToInpaint(Model):
    """Inpaints coarsely, upsamples, refines and downsamples again (Kim et al., 2022).

    `fit` and `evaluate` take unmasked `(batch, height, width, 3)` images, as uint8 or as floats
    from 0 to 1. They sample a mask for each image, unless `y` provides masks of that size.
    `compile` selects the stage. Inference uses the EMA weights, if the model has an EMA.

    Attributes:
        stage: The stage that `fit` and `evaluate` run.
        stage_steps: The number of training steps completed in each of the five stages.
        perceptual: The VGG loss. None until a stage requires it.
    """

    config: ZoomToInpaintConfig
    config_class = ZoomToInpaintConfig
    examiner_class = InpaintExaminer

    def create_layers(self, rng: np.random.Generator) -> None:
        config, dtype = self.config, self.compute_dtype
        self.coarse = Inpainter("coarse", config, rng, dtype)
        self.sr = SuperResolver(config, rng, dtype)
        self.refine = Inpainter("refine", config, rng, dtype)
        self.discriminator = Discriminator(config, rng, dtype)
        self.stage: Stage = config.main_stage
        self.perceptual: Perceptual | None = None
        step_counts = np.zeros(len(STAGES), "int32")
        self.stage_steps = add_replicated_weight(self, "stage_steps", step_counts)

    def load_pretrained(self) -> None:
        config = self.config
        if self.perceptual is None and any(config.vgg_weights(self.stage)):
            settings = config.vgg, config.vgg_layer, config.vgg_size, config.vgg_file
            self.perceptual = Perceptual(*settings, self.compute_dtype, "model.vgg_file")

    def get_networks(self, stage: Stage) -> list[keras.Layer]:
        """Returns the generator networks that `stage` trains."""
        if stage in JOINT_STAGES:
            return [self.coarse, self.sr, self.refine]
        return [getattr(self, stage)]

    @property
    def is_adversarial(self) -> bool:
        return self.stage in JOINT_STAGES and self.config.gan_weight > 0

    def parts(self) -> dict[str, list[keras.Variable]]:
        networks = self.get_networks(self.stage)
        groups = {"generator": [v for network in networks for v in network.trainable_variables]}
        if self.is_adversarial:
            groups["discriminator"] = self.discriminator.trainable_variables
        return groups

    # Training.

    def compile(
        self, optimizer: Any = "adam", *, stage: Stage | None = None, **kwargs: Any
    ) -> None:
        """Like `keras.Model.compile`, without a loss. The discriminator gets a copy of `optimizer`.

        Args:
            optimizer: A new optimizer for each stage, or an `OptimizerGroup` of `generator` and
                `discriminator`.
            stage: The stage to train. None selects `joint` if `config.stages` contains it, and
                otherwise the last of `config.stages`.
        """
        if stage is not None and stage not in STAGES:
            raise ConfigError(f"`stage` must be one of {STAGES}. Received: stage={stage!r}.")
        self.stage = stage or self.config.main_stage
        optimizer = keras.optimizers.get(optimizer)
        if not isinstance(optimizer, OptimizerGroup):
            members = {"generator": optimizer}
            if self.is_adversarial:
                members["discriminator"] = optimizer.from_config(optimizer.get_config())
            optimizer = OptimizerGroup(**members)
        super().compile(optimizer, **kwargs)

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        return config | {"stage": self.stage} if config else config

    def compute_stage_loss(
        self, target: Tensor, mask: Tensor, training: bool
    ) -> tuple[Tensor, Tensors]:
        """Returns the generator loss of the current stage, and its images and weighted terms."""
        outputs = run_stage(self.stage, self, target, mask, training)
        terms = losses.compute_loss_terms(outputs, self.stage, self.config, self.perceptual)
        if self.is_adversarial:
            outputs["fake"] = self.discriminator.apply(outputs["result"], outputs["mask"])
            terms["gan"] = self.config.gan_weight * losses.compute_generator_hinge(outputs["fake"])
        loss = sum(terms.values())
        return loss, outputs | terms | {"psnr": losses.compute_mean_psnr(outputs["result"], target)}

    def compute_stage_gradients(
        self, target: Tensor, mask: Tensor, divisors: list[Tensor]
    ) -> tuple[dict[str, list[Tensor]], Tensors]:
        """Returns each group's gradients and the outputs, for the `divisors` of `project_twice`."""
        gradients = {}
        gradients["generator"], outputs = self.gradients(
            lambda: self.compute_stage_loss(target, mask, training=True), "generator"
        )

        def compute_discriminator_loss() -> tuple[Tensor, Tensors]:
            real = self.discriminator.apply(target, outputs["mask"], divisors)
            fake = self.discriminator.apply(outputs["result"], outputs["mask"])
            return losses.compute_discriminator_hinge(real, fake), {"real": real}

        if self.is_adversarial:
            gradients["discriminator"], logs = self.gradients(
                compute_discriminator_loss, "discriminator", commit=False
            )
            outputs |= {"discriminator_loss": logs["loss"], "real": logs["real"]}
        return gradients, outputs

    @portable
    def train_step(self, x: Tensor, y: Tensor) -> Logs:
        """Updates the stage's networks and any discriminator from one forward pass."""
        target, mask = make_examples(self.stage, self.config, x, y, self.noise(x.shape[0]))
        divisors = self.discriminator.project_twice() if self.is_adversarial else []
        names = self._get_stage_log_names()

        def compute_gradients(target: Tensor, mask: Tensor) -> tuple[Any, Tensors]:
            gradients, outputs = self.compute_stage_gradients(target, mask, divisors)
            return gradients, {name: outputs[name] for name in names}

        gradients, logs = accumulate_gradients(
            compute_gradients,
            [target, mask],
            self.piece_size(x.shape[0]),
            self.parts(),
            dict.fromkeys(names, ()),
            state=[v for x in self.get_networks(self.stage) for v in x.non_trainable_variables],
            uses_collectives=True,
        )
        update = self.descend(gradients["generator"], "generator")
        if self.is_adversarial:
            self._update_discriminator(gradients["discriminator"])
        index = STAGES.index(self.stage)
        self.stage_steps.assign(self.stage_steps + ops.array(np.eye(len(STAGES))[index], "int32"))
        logs |= {name: update[name] for name in _UPDATE_LOGS}
        return logs | {"stage": ops.array(index + 1.0)}

    def _update_discriminator(self, gradients: list[Tensor]) -> None:
        """Scales the optimizer's update, which scales the learning rate under any schedule."""
        ratio = self.config.discriminator_rate_share
        variables = self.discriminator.trainable_variables if ratio != 1 else []
        old_values = [read_value(variable) for variable in variables]
        self.descend(gradients, "discriminator")
        for variable, old_value in zip(variables, old_values, strict=True):
            variable.assign(old_value + ratio * (variable.value - old_value))

    @portable
    def test_step(self, x: Tensor, y: Tensor) -> Logs:
        """Computes the stage's loss with the moving statistics, on fixed masks."""
        noise = self.noise(x.shape[0], training=False)
        target, mask = make_examples(self.stage, self.config, x, y, noise)
        loss, outputs = self.compute_stage_loss(target, mask, training=False)
        logs = {name: outputs[name] for name in self._get_stage_log_names() if name in outputs}
        return logs | {"loss": loss}

    def _get_stage_log_names(self) -> tuple[str, ...]:
        names = _LOGS + _JOINT_LOGS if self.stage in JOINT_STAGES else _LOGS
        return names + _ADVERSARIAL_LOGS if self.is_adversarial else names

    def log_names(self) -> Sequence[str]:
        return *_LOGS, *_JOINT_LOGS, *_ADVERSARIAL_LOGS, *_UPDATE_LOGS, "stage"

    # Inference.

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        """Inpaints `(images, masks)` with all three networks, and returns floats from 0 to 1."""
        if all(isinstance(x, np.ndarray) for x in keras.tree.flatten(inputs)):
            self.check_call_inputs(inputs)  # only NumPy inputs, since a tensor may be symbolic
        images, masks = map(ops.convert_to_tensor, inputs)
        masks = ops.minimum(ops.cast(masks, "float32"), 1.0)
        masks = masks[..., None] if len(masks.shape) == 3 else masks
        return forward.inpaint_batch("joint", False, self, images, masks)

    def inpaint(self, image: Any, mask: Any, invert: bool = False) -> np.ndarray:
        """Inpaints the masked pixels of an image. All other values are unchanged.

        Args:
            image: `(height, width)`, or with 1 to 4 channels last, of any size: booleans, integers
                of up to 16 bits, or floats from 0 to 1. The depth of integers is inferred from
                the values outside the mask.
            mask: An array of the same size that is nonzero in the region to inpaint. It may have
                labels, soft edges or colors, or be defined by an alpha channel.
            invert: Whether to inpaint the complement of `mask` instead.

        Returns:
            An array with the shape, dtype and scale of `image`. Any alpha is opaque in the mask.

        Raises:
            DataError: The image is invalid, or the mask has another size or is ambiguous.
        """
        image = validate_planes(validation.to_numpy(image), "`image`")
        mask = binarize_mask(validation.to_numpy(mask), image.shape[:2], invert)
        result = self.inpaint_stored(inference.wrap_array(image, mask), mask)
        return result.samples.reshape(image.shape)

    def inpaint_stored(self, image: StoredImage, mask: np.ndarray) -> StoredImage:
        """Like `inpaint`, for the image and the boolean mask that `FilePair.read` returns."""
        if (stage := self.get_inference_stage()) is None:
            raise ConfigError("Inpainting requires `coarse` or `refine`, but only `sr` is trained.")
        compile_function = self.compiled_functions(averaged=True)

        def predict(window: np.ndarray, window_mask: np.ndarray) -> Tensor:
            crop = fits_region(window_mask, self.config.depth)
            inputs = ops.array(window[None]), ops.array(window_mask[None, :, :, None], "float32")
            return compile_function(_bind(forward.inpaint_batch, stage, crop))(*inputs)

        return inference.inpaint_image(image, mask, predict, self.config)

    def get_inference_stage(self) -> Stage | None:
        """Returns the stage whose pass `inpaint` runs: one network's, before joint training."""
        trained = self._get_trained_stages()
        if not trained or trained[-1] in JOINT_STAGES:
            return "joint"
        return None if trained[0] == "sr" else trained[0]

    def get_trained_network_names(self) -> list[str]:
        """Returns which of `coarse`, `sr` and `refine` have been trained for at least one step."""
        stages = self._get_trained_stages()
        return list(dict.fromkeys(x.name for stage in stages for x in self.get_networks(stage)))

    def _get_trained_stages(self) -> list[Stage]:
        step_counts = zip(STAGES, self.stage_steps.numpy(), strict=True)
        return [stage for stage, step_count in step_counts if step_count]

    def random_mask(self, size: tuple[int, int], large: bool = False, seed: int = 0) -> np.ndarray:
        """Samples a boolean mask of the paper's distribution, scaled to `(height, width)`."""
        function = _bind(forward.sample_mask, tuple(size), large)
        masks = self.compiled_functions(averaged=False)(function)(ops.array(make_seed_key(seed)))
        return ops.convert_to_numpy(masks)[0, :, :, 0] > 0

    def preview(self, crops: np.ndarray, seed: int = 0, stage: Stage | None = None) -> Arrays:
        """Returns the images of `stage`, by default the last one trained, on seeded masks."""
        stage = stage or (self._get_trained_stages() or [self.stage])[-1]
        return self.map_crops(forward.compute_preview, stage, crops, seed)

    def map_crops(self, function: Function, stage: Stage, crops: np.ndarray, seed: int) -> Arrays:
        """Runs `function(stage, model, crops, key, indices)` in batches, on the EMA weights."""
        crops = validation.validate_images(crops, self.config.get_size_multiple(stage))
        limit = min(_MAX_PREVIEW_COUNT, self.examples_that_fit(self.bytes_per_example() // 4))
        batch_size, key = find_largest_divisor(len(crops), limit), make_seed_key(seed)
        compiled = self.compiled_functions(averaged=True)(_bind(function, stage))
        return predict_in_batches(
            lambda i: compiled(*map(ops.array, (crops[i], key, i))), len(crops), batch_size
        )

    def pictures(self, count: int, seed: int = 0, examples: Any = None) -> Arrays:
        """Returns a preview grid of masked `examples`, each network's output and the targets."""
        if examples is None:
            return {}
        outputs = self.preview(examples[: min(count, _MAX_PREVIEW_COUNT)], seed)
        return {"results": inference.make_preview_grid(outputs, self.config.sr_scale)}

    # Hooks of a training run.

    def start_from(self, models: Sequence[keras.Model], config: Any = None) -> None:
        """Copies each network's weights from the last of `models` that has trained that network.

        Raises:
            ConfigError: A joint stage of `config` would start with an untrained network.
        """
        step_counts = self.stage_steps.numpy()
        for model in models:
            validation.validate_initial_model(model, self.config)
            names = model.get_trained_network_names()
            if set(model._get_trained_stages()) & set(JOINT_STAGES):
                names.append("discriminator")
            for name in names:
                values = snapshot_values(getattr(model, name).weights)
                restore_values(getattr(self, name).weights, values, "model")
            step_counts = np.maximum(step_counts, model.stage_steps.numpy())
        self.stage_steps.assign(step_counts)
        stages = (config or self.config).stages
        missing = {"coarse", "sr", "refine"} - {*self.get_trained_network_names(), *stages}
        if missing and stages[-1] in JOINT_STAGES:
            raise ConfigError(
                "A joint stage requires three trained networks, but no model in "
                f"`model.start_from` has trained {sorted(missing)}."
            )

    def check_inputs(self, x: Any) -> None:
        size_multiple = self.config.get_size_multiple(self.stage)
        reject_binary_images(validation.validate_images(x, size_multiple))

    def check_call_inputs(self, x: Any) -> None:
        validation.validate_call_inputs(x, self.config.multiple)

    def check_labels(self, y: Any, x: Any) -> None:
        if y is not None:
            validation.validate_masks(y, tuple(x.shape[:3]), "y", allow_soft=False)

    def suits_xla(self) -> bool:
        return not backend.is_cpu()  # TensorFlow's native CPU convolutions start minutes sooner

    def couples_examples(self) -> bool:
        return self.stage != "sr"  # the only network without batch norm

    def bytes_per_example(self) -> int:
        return forward.estimate_activation_bytes(self.stage, self.config)
