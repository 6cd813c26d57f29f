"""The encoder and the recurrent decoder (Eslami et al., 2018). Pixels are in [-0.5, 0.5)."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from kzoo.core.backend import Tensor
from kzoo.layers.kernel import Kernel
from kzoo.models.gqn.config import GQNConfig
from kzoo.ops.cpu.unfused import add
from kzoo.ops.image import depth_to_space, space_to_depth

POSE_WIDTH = 7
CELL_SIZE = 4
"""The height and width of a grid cell, in pixels."""


class Encoder(keras.Layer):
    """Encodes one view of each scene as one term of the scene representation."""

    def __init__(self, config: GQNConfig, rng: np.random.Generator, dtype: str) -> None:
        super().__init__(name="encoder")
        self.config, self.activation_dtype = config, dtype
        r, half = config.scene_width, config.scene_width // 2
        shapes = {
            "stem": (2, 3, r),
            "skip1": (2, r, r),
            "conv1a": (3, r, half),
            "conv1b": (2, half, r),
            "view": (config.grid_size, POSE_WIDTH, POSE_WIDTH),
            "skip2": (3, r + POSE_WIDTH, r),
            "conv2a": (3, r + POSE_WIDTH, half),
            "conv2b": (3, half, r),
            "out": (1, r, r),
        }
        self.parts = {name: Kernel(name, shape, rng, dtype) for name, shape in shapes.items()}
        self.built = True

    def prepare_forward(
        self, batch_size: int, requires_grad: bool
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Returns a function from `(batch, S, S, 3)` and `(batch, 7)` to float32 terms of r."""
        layers, relu, size = self.parts, ops.relu, self.config.grid_size
        stem_shape = batch_size, 2 * size, 2 * size
        conv1a = layers["conv1a"].prepare_convolution(stem_shape, requires_grad)
        skip2, conv2a, conv2b = (
            layers[name].prepare_convolution((batch_size, size, size), requires_grad)
            for name in ("skip2", "conv2a", "conv2b")
        )

        def encode_view(x: Tensor, v: Tensor) -> Tensor:
            x, v = ops.cast(x, self.activation_dtype), ops.cast(v, self.activation_dtype)
            x = relu(layers["stem"].convolve_blocks(x))
            residual = relu(layers["conv1b"].convolve_blocks(relu(conv1a(x))))
            x = residual + relu(layers["skip1"].convolve_blocks(x))
            x = ops.concatenate([x, layers["view"].project_to_grid(v)], axis=3)
            x = relu(conv2b(relu(conv2a(x)))) + relu(skip2(x))
            r = ops.cast(layers["out"].convolve_blocks(x), "float32")
            return ops.mean(r, axis=(1, 2), keepdims=True) if self.config.pooled else r

        return encode_view


class Canvas:
    """The decoder's canvas u = Σ up(h), which is never materialized at full resolution.

    It stores the terms of the sum. Each read is linear, so it folds into the `up` kernels.
    """

    def __init__(self) -> None:
        self._terms: dict[int, tuple[Tensor, Tensor]] = {}
        self._folded: dict[tuple[int, str], Tensor] = {}
        self._bias: Tensor = None

    def write(self, up: Kernel, h: Tensor) -> None:
        """Adds up(h). All steps of a shared core accumulate into one term."""
        if id(up) in self._terms:
            kernel, total = self._terms[id(up)]
            self._terms[id(up)] = kernel, add(total, h)
        else:
            kernel = ops.reshape(up.get_kernel(), (CELL_SIZE**2, *up.kernel.shape[2:]))
            self._terms[id(up)] = ops.transpose(kernel, (1, 0, 2)), h
        bias = ops.cast(up.bias, up.activation_dtype)
        self._bias = bias if self._bias is None else self._bias + bias

    def read(self, name: str, project: Callable[[Tensor], Tensor]) -> Tensor:
        """Applies a linear map to the pixels of each grid cell.

        Args:
            name: The cache key of `project`, so that it is folded into each kernel only once.
            project: A linear map from `(count, 16, U)` to `(count, features)`.
        """
        if not self._terms:
            return 0.0
        for key, (kernel, _) in self._terms.items():
            if (key, name) not in self._folded:
                self._folded[key, name] = project(kernel)
        states = ops.concatenate([h for _, h in self._terms.values()], axis=3)
        folded = ops.concatenate([self._folded[key, name] for key in self._terms])
        output = ops.matmul(states, folded)
        return output + project(ops.tile(self._bias[None, None], (1, CELL_SIZE**2, 1)))[0]


class Core(keras.Layer):
    """A convolutional LSTM. Its gate kernel is split, so that the term of r is computed once.

    Attributes:
        gates: The gate kernel for `[*inputs, view(v)]`.
        scene_gates: The gate kernel for r.
        link: A generator core's `up` kernel, or an inference core's `down` kernel.
    """

    def __init__(
        self, name: str, config: GQNConfig, rng: np.random.Generator, dtype: str, inference: bool
    ) -> None:
        super().__init__(name=name)
        h, r, u = config.state_width, config.scene_width, config.canvas_width
        size = config.grid_size
        input_width = POSE_WIDTH + (2 * h + 3 + u if inference else h + config.latent_width)
        make_kernel = functools.partial(Kernel, rng=rng, dtype=dtype)
        variance = 2 / (25 * (input_width + r + 4 * h))
        self.view = make_kernel("view", (size, POSE_WIDTH, POSE_WIDTH), bias=False)
        self.scene = make_kernel("scene", (size, r, r), bias=False) if config.pooled else None
        self.gates = make_kernel("gates", (5, input_width, 4 * h), bias=False, variance=variance)
        self.scene_gates = make_kernel("scene_gates", (5, r, 4 * h), variance=variance)
        if inference:
            self.link = make_kernel("down", (CELL_SIZE, 3 + u, 3 + u))
        else:
            self.link = make_kernel("up", (CELL_SIZE, h, u))
        self.built = True

    def prepare_cell(
        self, r: Tensor, v: Tensor, requires_grad: bool
    ) -> Callable[[list[Tensor], Tensor], tuple[Tensor, Tensor]]:
        """Returns `update_state(inputs, c) -> (h, c)`. `v` has equally many poses per scene."""
        poses_per_scene = v.shape[0] // r.shape[0]
        r = r if self.scene is None else self.scene.project_to_grid(r[:, 0, 0])
        scene_term = self.scene_gates.convolve(r, requires_grad)
        if poses_per_scene > 1:
            scene_term = ops.repeat(scene_term, poses_per_scene, axis=0)
        view = self.view.project_to_grid(v)
        convolve = self.gates.prepare_convolution(tuple(view.shape[:3]), requires_grad)

        def update_state(inputs: list[Tensor], c: Tensor) -> tuple[Tensor, Tensor]:
            gates = convolve(ops.concatenate([*inputs, view], axis=3)) + scene_term
            f, i, g, o = ops.split(gates, 4, axis=3)
            c = add(ops.sigmoid(f) * c, ops.sigmoid(i) * ops.tanh(g))
            return ops.sigmoid(o) * ops.tanh(c), c

        return update_state

    def prepare_downsampling(self, x: Tensor) -> Callable[[Canvas], Tensor]:
        """Returns the function from the canvas u to down([x, u])."""
        kernel = self.link.get_kernel()
        x_kernel, u_kernel = (
            ops.reshape(k, (-1, k.shape[3])) for k in (kernel[:, :, :3], kernel[:, :, 3:])
        )
        x_term = self.link.add_bias(ops.matmul(space_to_depth(x, CELL_SIZE), x_kernel))

        def project(cells: Tensor) -> Tensor:
            return ops.matmul(ops.reshape(cells, (cells.shape[0], -1)), u_kernel)

        return lambda canvas: x_term + canvas.read(self.name, project)


class DecoderOutput(NamedTuple):
    """The decoder's float32 outputs.

    Attributes:
        mean: The image m or, with `read_step`, its result after each step on axis 1.
        prior: The mean μ and log-variance λ along the channels, `(batch, L, G, G, 2Z)`.
        posterior: The posterior's (μ, λ) in the layout of `prior`, or None without a target.
    """

    mean: Tensor
    prior: Tensor
    posterior: Tensor


class Decoder(keras.Layer):
    """Generates an image in L steps. With a target, it samples the latents from the posterior."""

    def __init__(self, config: GQNConfig, rng: np.random.Generator, dtype: str) -> None:
        super().__init__(name="decoder")
        self.config, self.activation_dtype = config, dtype

        def create_cores(name: str, shared: bool) -> list[Core]:
            steps = range(1 if shared else config.decoder_steps)
            return [Core(f"{name}_{t}", config, rng, dtype, name == "inference") for t in steps]

        self.generators = create_cores("generator", config.share_generator)
        self.inferences = create_cores("inference", config.share_inference)
        head_shape = 5, config.state_width, 2 * config.latent_width
        variance = 1 / (25 * config.state_width)
        self.prior = Kernel("prior", head_shape, rng, dtype, variance=variance)
        self.posterior = Kernel("posterior", head_shape, rng, dtype, variance=variance)
        u = config.canvas_width
        self.to_rgb = None if u == 3 else Kernel("to_rgb", (1, u, 3), rng, dtype)
        self.built = True

    def apply(
        self,
        r: Tensor,
        v: Tensor,
        noise: Tensor | None,
        x: Tensor | None = None,
        *,
        requires_grad: bool = False,
        read_step: Callable[[Canvas], Tensor] | None = None,
    ) -> DecoderOutput:
        """Decodes poses `v`, which are grouped by scene with equally many for each row of `r`.

        (h, c) is the generator's LSTM state, and (e, n) is the inference core's.

        Args:
            noise: ε, `(batch, L, G, G, Z)`. None sets every latent to 0.
            x: The target images, for the posterior.
            requires_grad: Whether the result is differentiated.
            read_step: Reads the canvas after each step. Its results replace the final image.
        """
        config, canvas, dtype = self.config, Canvas(), self.activation_dtype
        r, v = ops.cast(r, dtype), ops.cast(v, dtype)
        grid_shape = v.shape[0], config.grid_size, config.grid_size
        prior = self.prior.prepare_convolution(grid_shape, requires_grad)
        if x is not None:
            posterior = self.posterior.prepare_convolution(grid_shape, requires_grad)
        uses_updated_state = config.posterior_state == "updated"
        h = c = e = n = ops.zeros((*grid_shape, config.state_width), dtype)
        priors, posteriors, step_outputs = [], [], []
        for t in range(config.decoder_steps):
            priors.append(ops.cast(prior(h), "float32"))
            if x is not None:
                previous_e = e
                if uses_updated_state or t < config.decoder_steps - 1:
                    if t < len(self.inferences):  # a shared core is prepared only at step 0
                        infer = self.inferences[t].prepare_cell(r, v, requires_grad)
                        down = self.inferences[t].prepare_downsampling(ops.cast(x, dtype))
                    e, n = infer([e, h, down(canvas)], n)
                state = e if uses_updated_state else previous_e
                posteriors.append(ops.cast(posterior(state), "float32"))

            mean, log_variance = ops.split((posteriors or priors)[-1], 2, axis=3)
            z = 0 * mean if noise is None else mean + ops.exp(log_variance / 2) * noise[:, t]
            if t < len(self.generators):
                generate = self.generators[t].prepare_cell(r, v, requires_grad)
                up = self.generators[t].link
            h, c = generate([h, ops.cast(z, dtype)], c)
            canvas.write(up, h)
            if read_step:
                step_outputs.append(read_step(canvas))
        return DecoderOutput(
            ops.stack(step_outputs, 1) if read_step else self.read_image(canvas),
            ops.stack(priors, 1),
            ops.stack(posteriors, 1) if posteriors else None,
        )

    def read_image(self, canvas: Canvas) -> Tensor:
        """Returns to_rgb(u), `(batch, S, S, 3)`."""

        def project(cells: Tensor) -> Tensor:
            if self.to_rgb is not None:
                cells = ops.matmul(cells, self.to_rgb.get_kernel()[0, 0])
            return ops.reshape(cells, (-1, CELL_SIZE**2 * 3))

        image = depth_to_space(canvas.read("image", project), CELL_SIZE)
        return ops.cast(image if self.to_rgb is None else self.to_rgb.add_bias(image), "float32")


def compute_kl(output: DecoderOutput, kl_reading: str) -> Tensor:
    """Returns each step's KL(posterior ‖ prior) in nats, `(batch, L)`."""
    kappa = 1 if kl_reading == "log_var" else 2
    mu_p, lambda_p = ops.split(output.prior, 2, 4)
    mu_q, lambda_q = ops.split(output.posterior, 2, 4)
    log_ratio = kappa * (lambda_q - lambda_p)
    terms = ops.expm1(log_ratio) - log_ratio + ops.square(mu_q - mu_p) * ops.exp(-kappa * lambda_p)
    return ops.sum(terms, axis=(2, 3, 4)) / 2
