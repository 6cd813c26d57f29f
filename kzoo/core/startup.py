"""Backend selection and lazy imports. kzoo imports Keras only when it is needed."""

import importlib
import json
import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import lazy_loader
import wrapt

from kzoo.core.errors import BackendError

BACKENDS = ("jax", "tensorflow", "torch")


def choose_backend() -> None:
    """Sets an unset `KERAS_BACKEND` to Keras' configured backend if installed, else to jax."""
    if os.environ.get("KERAS_BACKEND") or "keras" in sys.modules:
        return
    config_file = Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser() / "keras.json"
    try:
        name = json.loads(config_file.read_bytes()).get("backend", "tensorflow")
    except OSError, ValueError:
        name = "tensorflow"  # Keras' default
    os.environ["KERAS_BACKEND"] = name if name in BACKENDS and find_spec(name) else "jax"


def require_backend() -> None:
    """Raises `BackendError` if `KERAS_BACKEND` is unknown or not installed."""
    if "keras" in sys.modules:
        return
    choose_backend()
    name = os.environ["KERAS_BACKEND"]
    if name not in BACKENDS:
        raise BackendError(
            f"`KERAS_BACKEND` must be one of {', '.join(BACKENDS)}. Received: {name!r}."
        )
    if not find_spec(name):
        packages = 'tensorflow "numpy<2.6"' if name == "tensorflow" else name  # as in its extra
        raise BackendError(
            f"KERAS_BACKEND is {name!r}, which is not installed. Run: pip install {packages}"
        )


def make_lazy_getattr(package: str, attributes: dict[str, list[str]]) -> Callable[[str], Any]:
    """Returns a module `__getattr__` for `attributes`, listed by submodule, that need Keras."""
    get_attribute, _, lazy_names = lazy_loader.attach(package, submod_attrs=attributes)

    def get_with_backend(name: str) -> Any:
        if name in lazy_names:
            require_backend()
        return get_attribute(name)

    return get_with_backend


class _LazyClass:
    """A placeholder in Keras' registry that imports its class on deserialization."""

    def __init__(self, module: str, name: str) -> None:
        self.module, self.name = module, name

    def from_config(self, config: dict[str, Any]) -> Any:
        return getattr(importlib.import_module(self.module), self.name).from_config(config)


def register_with_keras(modules: dict[str, str]) -> None:
    """Registers classes with Keras lazily. `modules` maps each class name to its module."""

    def register_classes(keras: Any) -> None:
        for name, module in modules.items():
            registry = keras.saving.get_custom_objects()
            registry.setdefault(f"kzoo>{name}", _LazyClass(module, name))

    wrapt.register_post_import_hook(register_classes, "keras")
