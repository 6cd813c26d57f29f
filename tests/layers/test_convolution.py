"""Every convolution algorithm and its gradients, compared with SciPy."""

import numpy as np
import pytest
from keras import ops
from scipy import signal

from kzoo.core import backend
from kzoo.core.compilation import compile_function
from kzoo.layers.convolution import prepare_convolution
from kzoo.ops.cpu import convolution as cpu_convolution
from kzoo.ops.image import average_pool
from tests.parity import relative_error


def correlate(x, kernel, stride=1, pool=False, dilation=1, upsample=False):
    if upsample:
        x = x.repeat(2, 1).repeat(2, 2)
    size = dilation * (kernel.shape[0] - 1) + 1
    dilated = np.zeros((size, size, *kernel.shape[2:]))
    dilated[::dilation, ::dilation] = kernel
    planes = [
        signal.correlate(x.astype("float64"), dilated[None, ..., channel], "full", "direct")
        for channel in range(kernel.shape[3])
    ]
    radius = size // 2
    y = np.stack(planes, -1)[:, radius:-radius, radius:-radius, x.shape[3] - 1]
    y = y[:, (x.shape[1] - 1) % stride :: stride, (x.shape[2] - 1) % stride :: stride]
    if pool:
        y = (y[:, ::2, ::2] + y[:, 1::2, ::2] + y[:, ::2, 1::2] + y[:, 1::2, 1::2]) / 4
    return y


@pytest.mark.parametrize(
    ("tile_size", "size", "image_size", "options"),
    [
        (4, 3, (8, 12), {}),
        (4, 3, (7, 5), {"constant": True}),
        (4, 3, (6, 8), {"pool": True}),
        (4, 3, (10, 2), {"pool": True, "constant": True}),
        (4, 5, (9, 8), {}),
        (4, 5, (6, 8), {"pool": True, "constant": True}),
        (2, 3, (1, 3), {}),
        (2, 3, (4, 6), {"pool": True}),
        (2, 5, (4, 6), {"pool": True}),
        (None, 3, (5, 4), {}),
        (None, 3, (1, 1), {}),
        (None, 5, (4, 6), {"pool": True}),
        (None, 3, (6, 5), {"stride": 2}),
        (4, 3, (7, 9), {"dilation": 4}),
        (4, 3, (3, 5), {"upsample": True}),
        (None, 3, (2, 3), {"upsample": True}),
        (4, 3, (5, 6), {"memory_bound": True}),
    ],
)
def test_values_and_gradients(monkeypatch, tile_size, size, image_size, options):
    monkeypatch.setattr(cpu_convolution, "select_winograd_tile", lambda *args: tile_size)
    is_memory_bound = options.pop("memory_bound", False)
    monkeypatch.setattr(cpu_convolution, "_is_memory_bound", lambda *args: is_memory_bound)
    rng = np.random.default_rng(0)
    x, dx = rng.standard_normal((2, 2, *image_size, 3), "float32")
    kernel, dkernel = rng.standard_normal((2, size, size, 3, 4), "float32")
    geometry = {key: value for key, value in options.items() if key != "constant"}
    expected = correlate(x, kernel, **geometry)
    weights = rng.standard_normal(expected.shape, "float32")

    def compute_weighted_sum(pair):
        y = prepare_convolution(pair[1], (2, *image_size), **options)(pair[0])
        return ops.sum(y * ops.array(weights)), y

    differentiate = compile_function(
        lambda *pair: backend.value_and_grad(compute_weighted_sum, list(pair))
    )
    y, (x_gradient, kernel_gradient) = differentiate(ops.array(x), ops.array(kernel))
    assert relative_error(y, expected) < 1e-5
    # The map is linear in each argument, so a correct gradient predicts any change exactly.
    changes = [
        (x_gradient, dx, correlate(dx, kernel, **geometry)),
        (kernel_gradient, dkernel, correlate(x, dkernel, **geometry)),
    ]
    if options.get("constant"):
        changes.pop()
    for gradient, direction, change in changes:
        predicted = np.vdot(ops.convert_to_numpy(gradient), direction)
        assert predicted == pytest.approx(
            np.vdot(change, weights), abs=1e-4 * np.linalg.norm(change)
        )


@pytest.mark.parametrize(
    "options", [{}, {"stride": 2}, {"pool": True}, {"dilation": 2}, {"upsample": True}]
)
def test_accelerator_dispatch(monkeypatch, options):
    monkeypatch.setattr(backend, "is_cpu", lambda: False)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 4, 6, 3), "float32")
    kernel = rng.standard_normal((3, 3, 3, 4), "float32")
    actual = prepare_convolution(ops.array(kernel), x.shape[:3], **options)(ops.array(x))
    assert relative_error(actual, correlate(x, kernel, **options)) < 1e-5


def test_winograd_input_gradient_is_differentiable(monkeypatch):
    rng = np.random.default_rng(0)
    x, kernel = (
        ops.array(rng.standard_normal(shape, "float32")) for shape in [(1, 4, 4, 2), (3, 3, 2, 2)]
    )

    def compute_penalty_gradient(prepare):
        def compute_penalty(kernels):
            convolve = prepare(kernels[0])
            input_gradient = backend.input_grad(lambda x: ops.tanh(convolve(x)), x)
            return ops.sum(input_gradient * input_gradient), {}

        return compile_function(lambda k: backend.value_and_grad(compute_penalty, [k])[1][0])(
            kernel
        )

    monkeypatch.setattr(cpu_convolution, "select_winograd_tile", lambda *args: 4)
    actual = compute_penalty_gradient(lambda kernel: prepare_convolution(kernel, (1, 4, 4)))
    expected = compute_penalty_gradient(
        lambda kernel: lambda x: ops.conv(x, kernel, padding="same")
    )
    assert relative_error(actual, expected) < 1e-4


def test_winograd_is_selected_only_for_wide_float32_layers():
    def select_tile(width, dtype):
        selected = []
        kernel = ops.zeros((3, 3, width, width), dtype)
        arguments = kernel.shape, kernel.dtype, (8, 16, 16)
        compile_function(
            lambda: selected.append(cpu_convolution.select_winograd_tile(*arguments))
        )()
        return selected[0]

    assert select_tile(256, "float32") == (4 if backend.is_cpu() else None)
    assert select_tile(256, "bfloat16") is select_tile(3, "float32") is None


def test_average_pool_includes_last_row_of_odd_height():
    x = ops.array(np.arange(6, dtype="float32").reshape(1, 3, 2, 1))
    pooled = compile_function(average_pool)(x)
    assert ops.convert_to_numpy(pooled).ravel().tolist() == [1.5, 4.5]


@pytest.mark.parametrize(
    ("image_size", "kernel_size", "options", "algorithm_name"),
    [
        ((17, 6), (7, 1), {}, "Fourier"),
        ((3, 14), (1, 7), {}, "Fourier"),
        ((9, 12), (3, 3), {"padding": "valid"}, "Winograd"),
        ((9, 12), (3, 3), {"padding": "valid", "stride": 2}, "Direct"),
        ((2, 3), (1, 1), {}, "Direct"),
    ],
)
def test_inference_algorithms(monkeypatch, image_size, kernel_size, options, algorithm_name):
    monkeypatch.setattr(
        cpu_convolution, "select_winograd_tile", lambda shape, *args: 4 * (shape[0] == 3)
    )
    monkeypatch.setattr(backend, "is_cpu", lambda: True)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, *image_size, 40), "float32")
    kernel = rng.standard_normal((*kernel_size, 40, 32), "float32")
    algorithm = cpu_convolution.select_inference_algorithm(
        kernel.shape, (2, *image_size), **options
    )
    assert type(algorithm).__name__ == algorithm_name
    actual = algorithm.apply(ops.array(x), algorithm.prepare(ops.array(kernel)))

    padding = [(0, 0) if options else (n // 2,) * 2 for n in (1, *kernel_size, 1)]
    padded, stride = np.pad(x, padding).astype("float64"), options.get("stride", 1)
    planes = [signal.correlate(padded, kernel[None, ..., o], "valid") for o in range(32)]
    assert relative_error(actual, np.concatenate(planes, -1)[:, ::stride, ::stride]) < 1e-5
