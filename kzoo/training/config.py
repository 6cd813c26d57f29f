"""The `optimizer`, `train` and `monitor` sections of a recipe."""

from typing import Annotated, Any, Literal

from pydantic import Field

from kzoo.core.config import Config, Count, Fraction, NonNegative, Positive, PositiveCount
from kzoo.core.errors import ConfigError


class Optimizer(Config):
    """The optimizer, its learning-rate schedule, and the EMA of the weights."""

    name: Literal["adam", "adamax", "adamw", "sgd"] = "adam"
    """Keras' Adam or Adamax; or AdamW, or SGD with momentum, as PyTorch and optax define them."""
    learning_rate: NonNegative
    """The learning rate at the end of the warm-up."""
    beta_1: Fraction = 0.9
    """The decay of the gradient's first moment estimate. For `sgd`, the momentum."""
    beta_2: Fraction = 0.999
    """The decay of the gradient's second moment estimate."""
    epsilon: Positive = 1e-7
    """The constant that is added to the update's denominator for numerical stability."""
    weight_decay: NonNegative = 0.0
    """The weight decay of all weights: an L2 penalty for `sgd`, and decoupled for the others."""
    warmup_steps: Count = 0
    """The number of steps in which the learning rate rises linearly, from 0 at the first update."""
    warmup_share: Fraction = 0.0
    """The fraction of `train.steps` that is added to `warmup_steps`."""
    decay: Literal["constant", "cosine", "linear", "step"] = "constant"
    """The learning-rate decay. `step` has no warm-up, and divides by 10 at each of `drops`."""
    decay_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The fraction of `train.steps` at which a cosine or linear decay ends."""
    final_rate_share: Fraction = 0.0
    """The fraction of `learning_rate` at the end of a cosine or linear decay."""
    drops: tuple[Fraction, ...] = (0.25, 0.5, 0.75)
    """The milestones of the `step` decay, as fractions of `train.steps`."""
    clip_norm: Positive | None = None
    """The maximum global norm of the gradient. None disables clipping."""
    ema_decay: Fraction | None = None
    """The decay of the EMA of the weights, which sampling uses. None disables the EMA."""

    def schedule(self, steps: int) -> Any:
        """Builds the learning-rate schedule for a run of `steps` steps."""
        from kzoo.core.schedules import LearningRate

        stepwise = self.decay == "step"
        return LearningRate(
            self.learning_rate,
            self.decay,
            warmup_steps=0 if stepwise else self.warmup_steps + round(self.warmup_share * steps),
            end_step=round(self.decay_share * steps),
            final_share=self.final_rate_share,
            drop_steps=[int(fraction * steps) for fraction in self.drops] if stepwise else [],
        )

    def build(self, steps: int) -> Any:
        """Builds the Keras optimizer for a run of `steps` steps."""
        import keras

        from kzoo.core.optimizers import CorrectedAdam, HeavyBall

        schedule = self.schedule(steps)
        common = {"weight_decay": self.weight_decay or None, "global_clipnorm": self.clip_norm}
        if self.name == "sgd":
            return HeavyBall(schedule, self.beta_1, **common)
        classes = {"adam": keras.optimizers.Adam, "adamax": keras.optimizers.Adamax}
        optimizer_class = classes.get(self.name, CorrectedAdam)
        return optimizer_class(schedule, self.beta_1, self.beta_2, self.epsilon, **common)


class Train(Config):
    """The length, batch size, checkpoints and hardware use of a run."""

    steps: PositiveCount
    """The total number of updates. Increase it to extend a finished run."""
    batch_size: PositiveCount
    """The global batch size: the number of examples per step, over all devices."""
    seed: Count = 0
    """The seed of the initial weights, the order of the data and all noise."""
    checkpoint_every_steps: PositiveCount
    """The checkpoint interval, and the maximum number of steps that a killed process loses."""
    checkpoints_kept: Annotated[int, Field(ge=2)] = 3
    """The number of newest checkpoints to retain, in addition to the best."""
    best_checkpoint_by: str = "val_loss"
    """The log that selects the best checkpoint. A training log is averaged per checkpoint."""
    best_checkpoint_mode: Literal["auto", "min", "max"] = "auto"
    """Whether `best_checkpoint_by` is minimized or maximized. `auto` infers that from its name."""
    devices: PositiveCount | None = None
    """The number of devices. None for the largest available number that divides `batch_size`."""
    micro_batch_size: PositiveCount | None = None
    """The maximum examples per pass, with gradient accumulation. None fits a memory budget."""
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    """The compute dtype. Weights and sums are float32, and float16 uses loss scaling."""


class Monitor(Config):
    """The validation, previews and sample metrics of a run, which do not affect the weights."""

    every_steps: PositiveCount
    """The interval between validations, curve plots and previews."""
    samples: Count = 64
    """The number of images in a preview, always from the same noise. 0 disables previews."""
    fid_samples: Count = 0
    """The number of samples for FID and related metrics, from fixed noise. 0 disables them."""
    fid_every_steps: PositiveCount | None = None
    """The interval of sample metrics, which the last step also computes. None for `every_steps`."""
    fid_network: str = "inception"
    """The feature network: `inception`, `tv_in1k`, a weights file of either, or a `.keras` file."""

    def check(self) -> None:
        if self.fid_samples == 1:
            raise ConfigError(
                "`fid_samples` must be at least 2, or 0 for no sample metrics. "
                "Received: fid_samples=1."
            )
