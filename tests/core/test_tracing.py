"""On torch, a replayed function must give exactly the results of eager calls."""

import itertools
import logging
import random

import keras
import numpy as np
import pytest

import kzoo
from kzoo.core import backend
from kzoo.core.state import snapshot_values
from tests.test_contract import REDUCED_MODELS, SHORT_RUN

pytestmark = [pytest.mark.once, pytest.mark.skipif(backend.NAME != "torch", reason="torch only")]

CALL_COUNT = 12


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def compare_with_eager(torch, make_function, call_count=CALL_COUNT):
    """Asserts equal results for every call, and returns the number of calls that ran in Python."""
    python_calls = []

    def collect_results(is_traced):
        torch.manual_seed(0)
        random.seed(0)
        function = make_function()

        def call(x):
            python_calls.append(is_traced)
            return function(x)

        target = backend.jit(call) if is_traced else torch.no_grad()(call)
        return [target(torch.arange(4.0) + index) for index in range(call_count)]

    expected, actual = collect_results(False), collect_results(True)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    return sum(python_calls)


def test_replay_updates_state_and_returns_new_tensors(torch):
    def make_function():
        total = torch.zeros(4)

        def accumulate(x):
            buffer = torch.zeros(4)
            buffer[1:] += x[1:] * torch.tensor([1.0, 2.0, 3.0]) + torch.rand(3)
            total.add_(buffer)
            return {"total": total.clone(), "constant": torch.ones(2), "none": None}

        return accumulate

    assert compare_with_eager(torch, make_function) == 3
    constant = backend.jit(lambda: torch.ones(2))
    assert [constant().add_(1).sum() for _ in range(6)] == [4] * 6


def test_each_branch_on_state_has_its_own_trace(torch):
    def make_function():
        step = torch.zeros((), dtype=torch.int32)

        def branch(x):
            y = x * 2 if step % 3 == 0 else x + int(step % 3)
            step.add_(1)
            return y

        return branch

    assert compare_with_eager(torch, make_function, 30) == 1 + 3 * 2


def test_replay_of_wrong_branch_is_undone(torch):
    def make_function():
        total, mean, variance = torch.zeros(4), torch.zeros(1), torch.ones(1)

        def branch(x):
            total.add_(x)
            torch.nn.functional.batch_norm(x[:, None], mean, variance, training=True)
            if total.sum() > 200:
                total.mul_(0.01)
            return total + mean

        return branch

    assert compare_with_eager(torch, make_function) < CALL_COUNT - 3


UNTRACEABLE = {
    "counter": lambda torch, x, counter, state: x * next(counter),
    "random": lambda torch, x, counter, state: x * random.random(),
    "numpy": lambda torch, x, counter, state: torch.from_numpy(x.numpy() // 8),
    "tolist": lambda torch, x, counter, state: x * (x.tolist()[0] > 8),
    "list": lambda torch, x, counter, state: torch.tensor([x[0] // 8]),
    "item": lambda torch, x, counter, state: x * x[0].item(),
    "mask": lambda torch, x, counter, state: x * len(x[x > 8]),
    "equal": lambda torch, x, counter, state: x * torch.equal(x // 9, x * 0),
    "seeded": lambda torch, x, counter, state: keras.random.normal((4,), seed=state[1]),
    "rebinding": lambda torch, x, counter, state: state.__setitem__(0, state[0] + x) or state[0],
    "in_place": lambda torch, x, counter, state: x.add_(1),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_untraceable_function_runs_eagerly(torch, name):
    def make_function():
        counter, state = itertools.count(), [torch.zeros(4), keras.random.SeedGenerator(0)]
        return lambda x: UNTRACEABLE[name](torch, x, counter, state)

    assert compare_with_eager(torch, make_function) == CALL_COUNT


def test_loop_body_is_traced_once_and_reads_current_values(torch):
    iterations = []

    def make_function():
        def run_loop(x):
            scale = x / 100

            def update(index, carry):
                iterations.append(index)
                gradient = backend.input_grad(lambda y: (y * scale).sin(), carry["y"])
                return {"y": carry["y"] + gradient * index}

            return backend.fori_loop(0, torch.tensor(20), update, {"y": x})

        return run_loop

    assert compare_with_eager(torch, make_function) == 3
    assert len(iterations) == CALL_COUNT * 20 + 3 * 3


def test_loop_body_with_a_branch_is_not_frozen(torch):
    def make_function():
        def update(index, y):
            return y * 0.5 if y.sum() > 40 else y + index

        return lambda x: backend.fori_loop(0, 10, update, x)

    assert compare_with_eager(torch, make_function) == CALL_COUNT


def train_with_replay_count(model, batches, monkeypatch):
    """Returns each step's logs, the final state, and the number of steps that ran no Python."""
    step_logs, python_steps = [], []
    update_state = model.log_means.update_state
    monkeypatch.setattr(
        model.log_means, "update_state", lambda *args: python_steps.append(1) or update_state(*args)
    )
    recorder = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: step_logs.append(logs)
    )
    model.finishes_fit = False
    model.fit(
        iter(batches), steps_per_epoch=len(batches), shuffle=False, verbose=0, callbacks=[recorder]
    )
    return (
        step_logs,
        snapshot_values(model.variables + model.optimizer.variables),
        len(python_steps),
    )


def assert_traced_matches_eager(build_model, batches, monkeypatch):
    """Trains a model twice, and returns the traced run's logs and its number of Python steps."""
    results = []
    for run_eagerly in (True, False):
        keras.utils.set_random_seed(0)
        model = build_model()
        model.run_eagerly = run_eagerly
        results.append(train_with_replay_count(model, batches, monkeypatch))
    (expected_logs, expected_state, eager_steps), (logs, state, python_steps) = results
    assert eager_steps == len(batches)
    np.testing.assert_equal(logs, expected_logs)
    np.testing.assert_equal(state, expected_state)
    return logs, python_steps


def make_batches(config, count):
    size = 8
    batch = config.random_batch(count * size)
    return [keras.tree.map_structure(lambda x, i=i: x[i::count], batch) for i in range(count)]


SCHEDULE = {"model.steps": 14, "model.network": "mlp", "model.exclude": []}


@pytest.mark.parametrize(
    ("name", "overrides", "max_python_steps"),
    [
        ("digits_ebm", {"model.langevin_steps": 8}, 3),
        ("digits_axial", {"model.dropout": 0.1, "train.micro_batch_size": 1}, 3),
        ("cubes_gqn", {"model.min_views": 1}, 5),
        ("photo_inpaint", {}, 3),
        ("digits_safe", {"model.steps": 14, "model.dual_update_steps": 3}, 5),
        ("digits_safe", SCHEDULE | {"model.sparsifier": "gmp"}, 7),
        ("digits_safe", SCHEDULE | {"model.sparsifier": "iht"}, 3),
    ],
)
def test_traced_training_matches_eager(name, overrides, max_python_steps, monkeypatch):
    recipe = kzoo.recipes.get(name).override(SHORT_RUN | REDUCED_MODELS[name] | overrides)
    batches = make_batches(recipe.model, 14)
    _, python_steps = assert_traced_matches_eager(recipe.build, batches, monkeypatch)
    assert python_steps <= max_python_steps


def build_sparse_model(layers, optimizer):
    network = keras.Sequential([keras.Input((3, 4)), *layers, keras.layers.Dense(1)])
    model = kzoo.models.Sparse(network, sparsity=0.5, steps=16, dual_update_steps=8)
    model.compile(optimizer, loss="mse")
    return model


def make_regression_batches():
    rng = np.random.default_rng(0)
    return [(x, x[:, 0, :1].copy()) for x in rng.normal(size=(16, 4, 3, 4)).astype("float32")]


def test_loss_scale_skips_overflows_and_grows_as_in_eager_steps(monkeypatch):
    scales, batches = [], make_regression_batches()
    batches[5][0][:] *= 3e4  # the loss is finite, and the scaled gradient is not

    def build_model():
        layers = [keras.layers.Flatten(), keras.layers.Dense(4)]
        optimizer = keras.optimizers.LossScaleOptimizer(
            keras.optimizers.SGD(0.01), initial_scale=2.0**110, dynamic_growth_steps=7
        )
        scales.append(optimizer)
        return build_sparse_model(layers, optimizer)

    _, python_steps = assert_traced_matches_eager(build_model, batches, monkeypatch)
    assert int(scales[1].inner_optimizer.iterations.numpy()) == len(batches) - 1
    assert float(scales[1].dynamic_scale.numpy()) == 2.0**110  # halved once, and doubled once
    assert python_steps < len(batches)


@pytest.mark.parametrize("seed", [None, 1])
def test_user_network_matches_eager_and_reports_why_it_is_not_traced(seed, monkeypatch, caplog):
    def build_model():
        layers = [keras.layers.BatchNormalization(), keras.layers.LSTM(4)]
        noise = keras.layers.Dropout(0.5) if seed is None else keras.layers.GaussianNoise(1, seed)
        return build_sparse_model([*layers, noise], keras.optimizers.Adam())

    monkeypatch.setattr(logging.getLogger("kzoo"), "propagate", True)
    _, steps = assert_traced_matches_eager(build_model, make_regression_batches(), monkeypatch)
    assert (steps == 16) == ("seeded generator" in caplog.text) == (seed is not None)


def test_cuda_graph_segments_match_eager_on_simulated_graphs(torch, monkeypatch):
    from torch.utils._python_dispatch import TorchDispatchMode

    launches = []

    class SimulatedGraph(TorchDispatchMode):
        """Repeats the captured kernels on the same memory, as a CUDA graph does."""

        def __init__(self):
            super().__init__()
            self.calls = []

        def __torch_dispatch__(self, function, types, args, kwargs):
            assert function is not torch.ops.aten._local_scalar_dense.default
            self.calls.append((function, args, kwargs, function(*args, **kwargs)))
            return self.calls[-1][-1]

        def replay(self):
            launches.append(self)
            if launches.count(self) == 1:  # the capture has already executed these kernels
                return
            for function, args, kwargs, result in self.calls:
                outputs = keras.tree.flatten(function(*args, **kwargs))
                for buffer, value in zip(keras.tree.flatten(result), outputs, strict=True):
                    if buffer is not None and buffer.data_ptr() != value.data_ptr():
                        buffer.copy_(value)

    monkeypatch.setenv("KZOO_CUDA_GRAPHS", "1")
    monkeypatch.setattr("kzoo.pruning.selection._MAX_SORTED_ON_CPU", 0)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", SimulatedGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, pool, capture_error_mode: graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    recipe = kzoo.recipes.digits_safe().override(SCHEDULE | {"model.dual_update_steps": 2})
    assert_traced_matches_eager(recipe.build, make_batches(recipe.model, 14), monkeypatch)
    assert len(set(launches)) == 3  # the dual update's threshold search splits its step in two
