"""Configuration of the Generative Query Network."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from kzoo.core.config import ModelConfig, Positive, PositiveBlockCount, PositiveCount
from kzoo.core.errors import ConfigError


class GQNConfig(ModelConfig):
    """Configuration of `GQN`. Sizes are required."""

    image_size: PositiveCount
    """S, the image height and width. A multiple of 4, since the decoder's grid size is S/4."""
    decoder_steps: PositiveBlockCount
    """L, the number of recurrent steps in which the decoder writes to the canvas."""
    state_width: PositiveCount
    """H, the channels of each LSTM."""
    latent_width: PositiveCount
    """Z, the channels of each step's latent."""
    canvas_width: PositiveCount
    """U, the channels of the canvas. At 3, the canvas is the output image."""
    scene_width: Annotated[int, Field(ge=2)]
    """R, the channels of the scene representation."""
    encoder: Literal["tower", "pool"] = "tower"
    """Whether the representation is a grid or its spatial mean. With `pool`, share the cores."""
    share_generator: bool = False
    """Whether all decoder steps share the weights of one generator core."""
    share_inference: bool = False
    """Whether all decoder steps share the weights of one inference core."""
    min_views: PositiveCount = 1
    """The minimum number of context views in a training step."""
    max_views: Annotated[int, Field(ge=1, le=1000)] = 15
    """The maximum number of context views in a training step, limited by the views per scene."""
    evaluation_views: PositiveCount = 3
    """The number of context views for `prior_mse`, limited to all but one view of a scene."""
    initial_sigma: Positive = 2.0
    """The likelihood's initial standard deviation, for a pixel range of 1."""
    final_sigma: Positive = 0.7
    """The likelihood's standard deviation after linear annealing from `initial_sigma`."""
    sigma_steps: PositiveCount | None = None
    """The steps over which σ anneals. None uses `sigma_share` in a recipe, and else 160,000."""
    sigma_share: Annotated[float, Field(gt=0, le=1)] = 0.1
    """The fraction of `train.steps` over which σ anneals, if `sigma_steps` is None."""
    posterior_state: Literal["updated", "previous"] = "updated"
    """The state that the posterior reads. chainer-gqn's `previous` hides the target at step 1."""
    kl_reading: Literal["log_var", "log_std"] = "log_var"
    """How the KL interprets the sampler's log-variance. chainer-gqn uses `log_std`."""
    pool_window: Literal["full", "one"] = "full"
    """The window of the `pool` encoder. chainer-gqn's `one` makes `pool` equal to `tower`."""

    def check(self) -> None:
        if self.image_size % 4:
            raise ConfigError(
                f"`image_size` must be a multiple of 4. Received: image_size={self.image_size}."
            )
        if self.min_views > self.max_views:
            raise ConfigError(
                "`min_views` must not exceed `max_views`. "
                f"Received: min_views={self.min_views}, max_views={self.max_views}."
            )

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return self.image_size, self.image_size, 3

    @property
    def grid_size(self) -> int:
        return self.image_size // 4

    @property
    def pooled(self) -> bool:
        return self.encoder == "pool" and self.pool_window == "full"

    @property
    def representation_shape(self) -> tuple[int, int, int]:
        size = 1 if self.pooled else self.grid_size
        return size, size, self.scene_width

    @property
    def noise_shape(self) -> tuple[int, int, int, int]:
        """The shape of one image's ε: `(steps, rows, columns, latent channels)`."""
        return self.decoder_steps, self.grid_size, self.grid_size, self.latent_width

    def get_resume_mutable_fields(self) -> tuple[str, ...]:
        return ("evaluation_views",)

    def for_steps(self, steps: int) -> Self:
        sigma_steps = self.sigma_steps or max(round(self.sigma_share * steps), 1)
        return self.override({"sigma_steps": sigma_steps})

    def estimate_parameter_count(self) -> int:
        h, r, u, z = self.state_width, self.scene_width, self.canvas_width, self.latent_width
        scene_kernel = r * r if self.pooled else 0
        per_core = 25 * (r + 7) * 4 * h + self.grid_size**2 * (49 + scene_kernel)
        generator = per_core + 25 * (h + z) * 4 * h + 16 * h * u
        inference = per_core + 25 * (2 * h + 3 + u) * 4 * h + 16 * (3 + u) ** 2
        generator *= 1 if self.share_generator else self.decoder_steps
        inference *= 1 if self.share_inference else self.decoder_steps
        return 30 * r * r + generator + inference + 100 * h * z

    def read_data(self, data: Any) -> Any:
        from kzoo.models.gqn.scenes import read_scenes

        return read_scenes(data, self.image_size, self.max_views)

    def random_batch(self, size: int) -> tuple[Any, ...]:
        rng, views = np.random.default_rng(0), self.max_views
        images = rng.integers(0, 256, (size, views, *self.image_shape), "uint8")
        return images, rng.uniform(-1, 1, (size, views, 7)).astype("float32")
