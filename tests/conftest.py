import gc
import os

# Set before any framework loads; child processes inherit them.
os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault(
    "JAX_ENABLE_COMPILATION_CACHE", str("JAX_COMPILATION_CACHE_DIR" in os.environ)
)
os.environ |= {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "XLA_FLAGS": "--xla_gpu_deterministic_ops=true",
    # On a GPU: full float32 precision, and memory that several processes can share.
    "NVIDIA_TF32_OVERRIDE": "0",
    "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "NO_GCE_CHECK": "true",  # no look-up of a cloud metadata server
    "NO_PROXY": "127.0.0.1",
    "TPU_SKIP_MDS_QUERY": "1",
}
# Tests mostly compile, and without optimizations the same graphs compile in a third of the time.
if os.environ.setdefault("KZOO_TEST_OPTIMIZED", "0") == "0":
    os.environ["XLA_FLAGS"] += (
        " --xla_backend_optimization_level=0"
        " --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
    )

import hypothesis
import pytest

gc.set_threshold(100_000, 20, 100)  # tracing makes millions of objects, few of them garbage
if os.environ["KERAS_BACKEND"] == "tensorflow" and os.environ["KZOO_TEST_OPTIMIZED"] == "0":
    import tensorflow as tf

    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
elif os.environ["KERAS_BACKEND"] == "torch":
    import torch

    torch.backends.cudnn.deterministic = True

hypothesis.settings.register_profile(
    "kzoo", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("kzoo")


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KZOO_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def _free_large_models(request):
    yield
    if request.node.get_closest_marker("reference"):
        gc.collect()  # a model and its compiled functions refer to each other


@pytest.fixture
def no_curves(monkeypatch):
    """Skips plotting the curves, which takes a second each time. `tests/training` covers it."""
    monkeypatch.setattr("kzoo.training.run_logger.RunLogger.save_curves", lambda self: None)
