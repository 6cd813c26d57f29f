"""Process-wide settings apply while kzoo computes, not when it is imported."""

import logging
import threading
import warnings

import keras
import pytest
from keras import ops

from kzoo.core import backend
from kzoo.core.compilation import compile_function
from kzoo.core.paths import get_cache_directory
from kzoo.core.runtime import runtime_settings
from kzoo.training.hardware import distributed_context
from tests.toys import Toy, ToyConfig, make_images, run_python


def get_settings():
    settings = {
        "warning_filters": [f for f in warnings.filters if "Tensor" in str(f[1])],
        "log_filters": list(logging.getLogger("tensorflow").filters),
    }
    if backend.NAME == "jax":
        import jax

        settings["cache_directory"] = jax.config.jax_compilation_cache_dir
        settings["cache_size"] = jax.config.jax_compilation_cache_max_size
    return settings


@pytest.fixture(autouse=True)
def _unset_user_cache():
    """Removes a `JAX_COMPILATION_CACHE_DIR` of the environment, which takes precedence."""
    if backend.NAME != "jax":
        yield
        return
    import jax

    previous = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    yield
    jax.config.update("jax_compilation_cache_dir", previous)


IMPORT_SCRIPT = """
import ctypes, logging, os, platform, warnings
for name in list(os.environ):
    if name.startswith(("MALLOC_", "GLIBC_TUNABLES", "JAX_COMPILATION_CACHE")):
        del os.environ[name]
import keras

mallopt_calls = []

class RecordingLibrary(ctypes.CDLL):
    def mallopt(self, *arguments):
        mallopt_calls.append(arguments)

ctypes.CDLL = RecordingLibrary
log_filters = list(logging.getLogger("tensorflow").filters)

import kzoo.losses, kzoo.training.hardware
from kzoo.core import backend, runtime

assert not mallopt_calls
assert logging.getLogger("tensorflow").filters == log_filters
assert not any("Tensor" in str(f[1]) for f in warnings.filters)
if backend.NAME == "jax":
    import jax
    assert jax.config.jax_compilation_cache_dir is None

with runtime.runtime_settings():
    tunes_allocator = platform.libc_ver()[0] == "glibc" and backend.NAME != "tensorflow"
    assert bool(mallopt_calls) == tunes_allocator
"""


def test_import_applies_no_settings():
    run_python(IMPORT_SCRIPT)


def test_outermost_context_restores_settings_after_error():
    original = get_settings()
    with pytest.raises(KeyError), runtime_settings():  # noqa: PT012
        applied = get_settings()
        assert applied != original
        with runtime_settings(retain_memory=True):
            assert get_settings() == applied
        assert get_settings() == applied
        raise KeyError
    assert get_settings() == original


def test_settings_apply_until_last_thread_exits():
    original = get_settings()
    entered, released = threading.Event(), threading.Event()

    def wait_in_context():
        with runtime_settings():
            entered.set()
            released.wait(timeout=60)

    thread = threading.Thread(target=wait_in_context)
    with runtime_settings():
        thread.start()
        assert entered.wait(timeout=60)
    settings_while_waiting = get_settings()
    released.set()
    thread.join()
    assert settings_while_waiting != original
    assert get_settings() == original


def test_compiled_function_applies_settings_without_retracing():
    original, observed = get_settings(), []

    def double(x):
        observed.append(get_settings())
        return 2 * x

    compiled = compile_function(double)
    for _ in range(2):
        compiled(ops.ones(2))
        assert get_settings() == original
    assert observed[0] != original
    assert len(observed) == (2 if backend.NAME == "torch" else 1)


def test_fit_and_distributed_context_apply_settings():
    original, observed = get_settings(), []
    record = keras.callbacks.LambdaCallback(on_train_end=lambda _: observed.append(get_settings()))
    model = Toy(ToyConfig(), seed=0)
    model.compile("sgd")
    model.fit(make_images(4), callbacks=[record], verbose=0)
    with distributed_context():
        assert observed == [get_settings()] != [original]
    assert get_settings() == original


@pytest.mark.skipif(backend.NAME != "jax", reason="only jax has a compilation cache")
def test_user_compilation_cache_takes_precedence(tmp_path):
    import jax

    with runtime_settings():
        assert jax.config.jax_compilation_cache_dir == str(get_cache_directory() / "jax")
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    with runtime_settings():
        assert jax.config.jax_compilation_cache_dir == str(tmp_path)
