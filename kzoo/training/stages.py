"""Assigning a recipe's steps to its stages. Most recipes have one stage."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import keras

from kzoo.core.errors import RunError
from kzoo.data.membership import Membership
from kzoo.io.checkpoints import CheckpointState
from kzoo.training.recipe import Recipe
from kzoo.training.run import load_run

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Stage:
    """The steps after `start` up to `end`, with a separate model, optimizer and data."""

    name: str
    index: int
    start: int
    end: int
    recipe: Recipe  # that of a run that consists of only this stage


def plan_remaining_stages(recipe: Recipe, state: CheckpointState | None = None) -> list[Stage]:
    """Returns the stages that remain after `state`, or the last stage if the run is finished.

    The checkpoint's stage and those after it divide the steps from its start, so that a change of
    `train.steps` never returns a run to an earlier stage.
    """
    plan = recipe.model.stage_changes(recipe.data.source, recipe.optimizer.learning_rate)
    step = state["step"] if state else 0
    steps, stages = recipe.train.steps, []
    first_index, start = state.get("stage", (0, 0)) if state else (0, 0)
    fractions = [fraction for fraction, _ in plan.values()]
    for index, (name, (fraction, overrides)) in enumerate(plan.items()):
        if index < first_index:
            continue
        length = round((steps - start) * fraction / sum(fractions[index:]))
        end = steps if index == len(plan) - 1 else max(min(start + length, steps - 1), step)
        if end > max(start, step) or end == steps:
            stage_recipe = recipe.override(overrides | {"train.steps": end - start})
            stages.append(Stage(name, index, start, end, stage_recipe))
        if end == steps:
            break
        start = end
    return stages


def load_initial_runs(recipe: Recipe) -> tuple[list[Any], Membership]:
    """Loads the models that a new run starts from, and the examples that they trained on."""
    models, membership = [], Membership()
    for path in map(Path, recipe.model.list_initial_runs()):
        if not path.exists():
            raise RunError(f"This run starts from {path}, which does not exist. Train that first.")
        if path.is_file():
            try:
                models.append(keras.saving.load_model(path, compile=False, safe_mode=True))
            except Exception as error:  # Keras raises many exception types for an invalid file
                raise RunError(f"Cannot start from {path}: {error}") from None
            continue
        run = load_run(path)
        logger.info(f"starting from {path}, at step {run.step:,} of {run.recipe.train.steps:,}")
        models.append(run.model)
        membership = membership.inherit(run.data.membership or Membership())
    return models, membership
