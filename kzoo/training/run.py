"""Loading a run from its directory."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kzoo.core.errors import RunError
from kzoo.core.paths import expand_path
from kzoo.core.startup import require_backend
from kzoo.io.checkpoints import CheckpointState
from kzoo.io.files import atomic_write, validate_output_path
from kzoo.training.history import History
from kzoo.training.recipe import Recipe
from kzoo.training.run_data import DataRecord
from kzoo.training.run_directory import RunDirectory

if TYPE_CHECKING:
    from kzoo.core.model import Model
    from kzoo.metrics import Scores


class Run:
    """A run at one checkpoint. `Recipe.fit` and `load_run` return one.

    Attributes:
        directory: The run directory.
        recipe: The recipe that the run was last trained with.
        step: The number of completed steps.
        history: The logs of each completed step.
        class_names: The name of each label index, or () if the labels have no names.
    """

    def __init__(self, directory: Path, state: CheckpointState, recipe: Recipe, data: DataRecord):
        self.directory, self.recipe, self.data = directory, recipe, data
        self.values = state.get("final_model") or state["model"]
        self.step = state["step"]
        self.history = History(state["history"])
        self.class_names: tuple[str, ...] = data.class_names or ()

    def __repr__(self) -> str:
        return f"<Run of {self.recipe.name} at step {self.step} in {self.directory}>"

    @functools.cached_property
    def model(self) -> Any:
        """The inference model: with any EMA weights, and pruned if the recipe prunes."""
        return self._restore_model().delivered()

    def _restore_model(self) -> "Model":
        require_backend()
        from kzoo.core.state import restore_values

        model = self.recipe.build(compile=False)
        restore_values(model.variables, self.values, "model")
        model.class_names = self.class_names
        return model

    def evaluate(self, changes: Mapping[str, Any] | None = None, raw: bool = False) -> "Scores":
        """Returns the model's logs on the held-out examples, and any sample metrics, by name.

        Each example counts once, for any batch size. Nothing is written to the run directory.

        Args:
            changes: Fields of the recipe to override, such as `{"monitor.fid_samples": 50_000}`.
                Examples that the run has trained on are never evaluated, with any overrides.
            raw: Whether to evaluate the trained weights instead of their EMA.
        """
        require_backend()
        from kzoo.training.evaluation import Evaluator

        evaluator = Evaluator(self.recipe, self.data, changes or {}, raw)
        return evaluator.evaluate(self.step, self.values)[0]

    def export(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Saves `model` as one `.keras` file, which loads on any backend after `import kzoo`."""
        path = expand_path(path)
        validate_output_path(path, overwrite, ".keras")
        with atomic_write(path) as temporary_path:
            self._restore_model().save_delivered(temporary_path)


def open_run(directory: RunDirectory, state: CheckpointState) -> Run:
    """Returns the run in `directory` at the checkpoint `state`."""
    manifest = directory.read_manifest()
    return Run(directory.path, state, manifest["recipe"], directory.read_data_record(manifest))


def load_run(directory: str | os.PathLike[str], best: bool = False) -> Run:
    """Opens a run at its newest valid checkpoint, even while it trains. No stored code is run.

    Args:
        directory: The run directory.
        best: Whether to load the best checkpoint, by `train.best_checkpoint_by`, instead.
    """
    path = expand_path(directory)
    run_directory = RunDirectory(path)
    criterion, store = run_directory.read_manifest()["criterion"], run_directory.checkpoints
    if (state := store.load_latest()) is None:
        raise RunError(f"{path} has no checkpoint yet.")
    if best:
        if not (selected := store.find_best(state, criterion)):
            raise RunError(
                f"{path} has no best checkpoint yet: nothing has logged {criterion.monitor!r}, or "
                "pruning has not reached its target."
            )
        if (state := store.try_load(selected["step"])) is None:
            raise RunError(f"The best checkpoint of {path} is corrupt or has been deleted.")
        state.pop("final_model", None)
    return open_run(run_directory, state)
