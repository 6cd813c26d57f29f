"""The files of a run directory, and the conditions for resuming it."""

import dataclasses
import json
import platform
from importlib import metadata
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from kzoo.core.config import serialize_config
from kzoo.core.errors import ConfigError, RunError
from kzoo.core.metric_modes import infer_mode
from kzoo.data.membership import Membership
from kzoo.io.checkpoints import (
    FORMAT_VERSION,
    LOCK_FILE_NAME,
    CheckpointStore,
    Criterion,
    validate_format,
)
from kzoo.io.files import TEMPORARY_PREFIX, atomic_write, remove_temporary_files
from kzoo.training.recipe import Recipe
from kzoo.training.recipe_file import deserialize_recipe, format_recipe
from kzoo.training.run_data import DataRecord

_IGNORED_FILE_NAMES = {LOCK_FILE_NAME, ".DS_Store", "Thumbs.db", "desktop.ini"}


class Manifest(TypedDict):
    """The content of `run.json`, with `criterion` and `recipe` deserialized."""

    format: int
    versions: dict[str, str]
    backend: str
    data: str  # the fingerprint
    class_names: NotRequired[list[str]]  # this and `bit_depth` are absent in format 1
    bit_depth: NotRequired[int | None]
    micro_batch_sizes: NotRequired[dict[str, int]]  # by stage name, where memory set the size
    criterion: Criterion
    recipe: Recipe


class RunDirectory:
    """The files of one run. `run.json` is authoritative; `recipe.yaml` is an editable copy."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_file = path / "run.json"
        self.split_file = path / "split.npz"
        self.recipe_file = path / "recipe.yaml"
        self.metrics_file = path / "metrics.csv"
        self.scores_file = path / "scores.jsonl"
        self.curves_file = path / "curves.png"
        self.checkpoints = CheckpointStore(path / "checkpoints")

    def get_preview_path(self, name: str, step: int | None = None) -> Path:
        stem = name if step is None else f"{name}-{step:07d}"
        return self.path / "pictures" / f"{stem}.png"

    def has_previews(self, step: int) -> bool:
        return any(self.path.glob(f"pictures/*-{step:07d}.png"))

    def read_manifest(self) -> Manifest:
        """Reads `run.json`. Raises `RunError` if it is missing, corrupt or of a newer format."""
        try:
            stored = json.loads(self.manifest_file.read_bytes())
            validate_format(stored["format"], self.path)
            recipe = deserialize_recipe(stored["recipe"])
            return stored | {"recipe": recipe, "criterion": _read_criterion(stored, recipe)}
        except FileNotFoundError, NotADirectoryError:
            cause = "is not a run: it has no run.json" if self.path.exists() else "does not exist"
            raise RunError(f"{self.path} {cause}. `kzoo runs` lists the runs here.") from None
        except ConfigError as error:
            raise RunError(f"Cannot use the recipe in {self.manifest_file}: {error}") from None
        except OSError as error:
            raise RunError(f"Cannot read {self.manifest_file}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise RunError(f"{self.manifest_file} is corrupt, or not kzoo's: {error!r}") from None

    def check_resumable(self, recipe: Recipe, is_same_data: bool | None = None) -> Manifest | None:
        """Returns the run's manifest, if any. Raises `RunError` unless `recipe` may write here.

        `data.source` may differ if `is_same_data`, which is None until the data has been read.
        """
        if not self.manifest_file.exists():
            if self.path.is_file():
                raise RunError(f"{self.path} is a file. A run needs a directory.")
            names = {x.name for x in self.path.glob("*") if not x.name.startswith(TEMPORARY_PREFIX)}
            if other_names := sorted(names - _IGNORED_FILE_NAMES):
                raise RunError(
                    f"{self.path} is not empty, and not a run: it contains {other_names[0]!r}. "
                    "Choose a new or empty directory."
                )
            return None
        manifest = self.read_manifest()
        differences = manifest["recipe"].differences(recipe)
        for field in ("name", "train.steps"):
            differences.pop(field, None)
        if is_same_data or (is_same_data is None and len(differences) == 1):
            differences.pop("data.source", None)
        if differences:
            lines = [
                f"\n  {field}: saved {saved}, requested {requested}"
                for field, (saved, requested) in differences.items()
            ]
            raise RunError(
                f"{self.path} contains a run of a different recipe. Choose another directory, or "
                f"revert these differences:{''.join(lines)}"
            )
        return manifest

    def read_data_record(self, manifest: Manifest) -> DataRecord:
        """Returns the description of the data in `manifest` and `split.npz`."""
        if manifest["format"] == 1:
            return DataRecord(manifest["data"])
        membership = Membership.load(self.split_file) if self.split_file.exists() else None
        class_names = tuple(manifest["class_names"])
        return DataRecord(manifest["data"], class_names, manifest["bit_depth"], membership)

    def write_metadata(
        self,
        recipe: Recipe,
        data: DataRecord,
        criterion: Criterion,
        backend: str,
        micro_batch_sizes: dict[str, int],
    ) -> None:
        """Writes `run.json`, `split.npz`, and `recipe.yaml` unless the user has edited it."""
        assert data.membership is not None
        is_new = not self.manifest_file.exists()
        previous_text = "" if is_new else format_recipe(self.read_manifest()["recipe"])
        packages = ("kzoo", "keras", backend, "numpy", "pillow")
        versions = {package: _get_version(package) for package in packages}
        manifest = {
            "format": FORMAT_VERSION,
            "versions": {"python": platform.python_version()} | versions,
            "backend": backend,
            "data": data.fingerprint,
            "class_names": data.class_names,
            "bit_depth": data.bit_depth,
            "micro_batch_sizes": micro_batch_sizes,
            "criterion": dataclasses.asdict(criterion),
            "recipe": serialize_config(recipe),
        }
        for directory in (self.path, self.path / "pictures"):
            remove_temporary_files(directory)
        # An updated manifest requires its split, but a directory without a manifest must be empty.
        if not is_new:
            data.membership.save(self.split_file)
        with atomic_write(self.manifest_file) as temporary_path:
            temporary_path.write_text(json.dumps(manifest, indent=2) + "\n")
        if is_new:
            data.membership.save(self.split_file)
        if not self.recipe_file.exists() or _is_unedited(self.recipe_file, previous_text):
            with atomic_write(self.recipe_file) as temporary_path:
                temporary_path.write_bytes(format_recipe(recipe).encode())


def _read_criterion(stored: dict[str, Any], recipe: Recipe) -> Criterion:
    if stored["format"] > 1:
        return Criterion(**stored["criterion"])
    monitor = recipe.train.best_checkpoint_by
    return Criterion(monitor, infer_mode(monitor) or "min")


def _is_unedited(path: Path, current_text: str) -> bool:
    """Returns whether `path` contains `current_text`, apart from fields added after format 1."""
    lines = path.read_text("utf-8", errors="replace").splitlines()
    expected = current_text.splitlines()
    added = tuple(f"  {name}:" for name in ("bit_depth", "best_checkpoint_mode"))
    return lines in (expected, [line for line in expected if not line.startswith(added)])


def _get_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # installed under another name, such as tensorflow-cpu
        return "unknown"
