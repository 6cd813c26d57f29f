"""The implementation of `Recipe.fit`, which prepares a run and calls `Model.fit` for each stage."""

import contextlib
import logging
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import keras
import numpy as np
from keras.callbacks import Callback

from kzoo.callbacks import Checkpoint
from kzoo.callbacks.checkpoint_manager import CheckpointManager
from kzoo.callbacks.examiner import Examiner, build_examiner
from kzoo.callbacks.monitors import is_still_stopped
from kzoo.core import backend, parallel
from kzoo.core.errors import ConfigError, DataError, DivergedError, RunError, WeightsError
from kzoo.core.metric_modes import set_monitor_modes
from kzoo.data.loader import PrefetchIterator, generate_shuffled_indices
from kzoo.data.membership import Membership
from kzoo.io.checkpoints import CheckpointState, Criterion, lock_directory
from kzoo.training import hardware
from kzoo.training.best_checkpoint import resolve_criterion
from kzoo.training.history import History
from kzoo.training.recipe import Recipe
from kzoo.training.run import Run
from kzoo.training.run_callback import RunCallback
from kzoo.training.run_data import DataRecord, TrainingData, load_training_data
from kzoo.training.run_directory import RunDirectory
from kzoo.training.run_logger import RunLogger
from kzoo.training.sampling import SampleMetric, build_sample_metric
from kzoo.training.signals import DeferredSignalHandler
from kzoo.training.stages import Stage, load_initial_runs, plan_remaining_stages
from kzoo.visualization import make_grid, validate_grid_size

logger = logging.getLogger(__name__)

_REJECTED_CALLBACKS = {
    (keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler): (
        "its learning rate follows `optimizer.decay`. Set that, or call `recipe.build()`, compile "
        "the model with a custom optimizer, and use `model.fit`"
    ),
    (keras.callbacks.BackupAndRestore, Checkpoint): "it already saves and restores checkpoints",
}


class _ExistingRun(NamedTuple):
    """The run in a directory. `state` and `data` are None until it has a checkpoint."""

    criterion: Criterion
    state: CheckpointState | None
    data: DataRecord | None
    micro_batch_sizes: dict[str, int]


def fit(recipe: Recipe, path: Path, callbacks: Any) -> Run:
    """Trains `recipe` in the directory `path`, which is unchanged until all validation passes."""
    directory, train, callbacks = RunDirectory(path), recipe.train, _validate_callbacks(callbacks)
    with hardware.use_devices(train) as devices, contextlib.ExitStack() as stack:
        existing = parallel.run_on_main_process(lambda: _open_run(directory, recipe, stack))
        state = existing.state if existing else None
        stages = plan_remaining_stages(recipe, state)
        examiners, data = _prepare_stages(recipe, stages, existing, devices)
        sizes = existing.micro_batch_sizes if existing and state else {}
        for stage, examiner in zip(stages, examiners, strict=True):
            if size := devices.fix_micro_batch_size(examiner.model, sizes.pop(stage.name, None)):
                sizes[stage.name] = size
        if len(set(parallel.all_gather_object(data.record.fingerprint))) > 1:
            raise DataError(
                "`data.source` must contain the same data in every process. "
                f"Received: data.source={recipe.data.source}."
            )
        is_same_data = not data.has_changed
        parallel.run_on_main_process(lambda: directory.check_resumable(recipe, is_same_data))
        step = state["step"] if state else 0
        logger.info(f"run: {path}, resuming at step {step:,}" if step else f"run: {path}")
        logger.info(devices.format_summary(examiners[0].model))
        _log_data_summary(stages, examiners, data)
        sample_metric = _try_build_sample_metric(recipe, examiners[0])
        manager = CheckpointManager(directory.checkpoints.directory, train.checkpoints_kept)
        previous = existing.criterion if existing and state else None
        manager.criterion = resolve_criterion(recipe, examiners[-1], callbacks, previous)
        if existing is None:
            parallel.run_on_main_process(lambda: _create_directory(directory, recipe, stack))
        metadata = recipe, data.record, manager.criterion, backend.NAME, sizes
        parallel.run_on_main_process(lambda: directory.write_metadata(*metadata))
        del existing  # a large model's state takes gigabytes

        if state and step < train.steps and is_still_stopped(state, callbacks, train.steps):
            logger.info(f"A callback stopped this run at step {step:,}.")
            return Run(path, state, recipe, data.record)
        log_names = examiners[0].model.log_names()
        history = History(state["history"] if state else dict.fromkeys(log_names, np.empty(0)))
        with (
            contextlib.closing(RunLogger(recipe, directory, history)) as run_logger,
            DeferredSignalHandler() as signals,
        ):
            for stage in stages:
                examiner = examiners.pop(0)  # so that a finished stage is freed
                if state and len(history) == stage.start:  # a stage has its own optimizer and best
                    state = state | {"stage": [stage.index, stage.start]}
                    state.pop("optimizer", None)
                    state.pop("criterion", None)
                if stage.recipe.train.steps < train.steps:
                    run_logger.begin_stage(stage)
                callback = RunCallback(
                    stage, examiner, state, manager, run_logger, signals, callbacks, sample_metric
                )
                del state
                try:
                    _train_stage(callback)
                except DivergedError as error:
                    _raise_divergence(error, callback)
                state = callback.state
                if examiner.model.stop_training:
                    break
                if examiners and sample_metric:  # each stage has a new model to sample from
                    sample_metric = _try_build_sample_metric(recipe, examiners[0])
        logger.info(f"Finished at step {len(history):,}. Curves and previews are in {path}")
    assert state is not None
    return Run(path, state, recipe, data.record)


def _validate_callbacks(callbacks: Any) -> list[Callback]:
    """Returns `callbacks` as a flat list, with each `mode="auto"` resolved."""
    callbacks = keras.tree.flatten(callbacks or [])
    set_monitor_modes(callbacks, None)
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise ConfigError(f"`callbacks` must be Keras callbacks. Received: {callback!r}.")
        for classes, reason in _REJECTED_CALLBACKS.items():
            if isinstance(callback, classes):
                raise ConfigError(f"A recipe cannot use {type(callback).__name__}: {reason}.")
        if getattr(callback, "mode", None) == "auto" and hasattr(callback, "monitor_op"):
            raise ConfigError(
                f"Cannot infer whether {type(callback).__name__}'s monitor={callback.monitor!r} is "
                "minimized or maximized. Pass mode='min' or mode='max'."
            )
    return list(callbacks)


def _open_run(
    directory: RunDirectory, recipe: Recipe, stack: contextlib.ExitStack
) -> _ExistingRun | None:
    """Locks and reads the run in `directory`. Returns None if there is none."""
    if not (manifest := directory.check_resumable(recipe)):
        return None
    stack.callback(lock_directory(directory.path).release)
    state = directory.checkpoints.load_latest()
    if state and state["step"] > recipe.train.steps:
        raise RunError(
            f"{directory.path} is already at step {state['step']}, so `train.steps` must be at "
            f"least that. Received: train.steps={recipe.train.steps}. Increase it, or choose "
            "another directory."
        )
    data = directory.read_data_record(manifest) if state else None
    return _ExistingRun(manifest["criterion"], state, data, manifest.get("micro_batch_sizes", {}))


def _create_directory(directory: RunDirectory, recipe: Recipe, stack: contextlib.ExitStack) -> None:
    """Creates and locks the directory of a new run."""
    stack.callback(lock_directory(directory.path).release)
    if directory.check_resumable(recipe, is_same_data=True):
        raise RunError(f"{directory.path} is in use: another process has just trained into it.")


def _prepare_stages(
    recipe: Recipe, stages: list[Stage], existing: _ExistingRun | None, devices: hardware.Devices
) -> tuple[list[Examiner], TrainingData]:
    """Builds the model and loads the data of every remaining stage, so that errors occur early."""
    state, record = (existing.state, existing.data) if existing else (None, None)
    models = [devices.build_model(stage.recipe) for stage in stages]
    for stage in stages:
        shape = stage.recipe.model.image_shape
        validate_grid_size(recipe.monitor.samples, shape, "monitor.samples")

    initial_models, inherited = ([], Membership()) if state else load_initial_runs(recipe)
    data = load_training_data(recipe, [stage.recipe.data for stage in stages], record, inherited)
    examiners = []
    for stage, model in zip(stages, models, strict=True):
        config, dataset = stage.recipe.model, data.datasets[stage.recipe.data]
        prepared_data = config.prepare_data(dataset, recipe.train.seed)
        labels = dataset.train.labels
        if config.class_count and labels is not None and (labels == labels[0]).all():
            raise DataError(
                "`data.source` must have at least two classes for a classifier. "
                f"Received: data.source={recipe.data.source}, with one class."
            )
        model.load_pretrained()
        examiners.append(build_examiner(model, prepared_data, recipe.train.batch_size))
    if initial_models:
        models[0].start_from(initial_models, recipe.model)
    return examiners, data


def _log_data_summary(stages: list[Stage], examiners: list[Examiner], data: TrainingData) -> None:
    datasets = {stage.recipe.data: x.dataset for stage, x in zip(stages, examiners, strict=True)}
    for config, dataset in datasets.items():
        logger.info(f"data: {config.source}: {dataset.format_report()}")
    if data.has_changed:
        logger.info("The data has changed. Earlier training examples are never held out.")


def _try_build_sample_metric(recipe: Recipe, examiner: Examiner) -> SampleMetric | None:
    try:
        return build_sample_metric(recipe, examiner.dataset, examiner.model)
    except WeightsError as error:
        logger.info(f"Sample metrics are disabled. {error}")
        return None


def _train_stage(callback: RunCallback) -> None:
    train, run_logger = callback.recipe.train, callback.run_logger
    model, dataset = callback.examiner.model, callback.examiner.dataset
    if count := callback.recipe.monitor.samples:
        run_logger.save_preview("data", make_grid(dataset.train.read_preview(count)))
        run_logger.examples = (dataset.held_out or dataset.train).read_evenly_spaced(count)
    if callback.step == train.steps:
        # The run may have stopped between its last checkpoint and its last previews.
        has_previews = run_logger.directory.has_previews(callback.step)
        if count and not parallel.all_gather_object(has_previews)[0]:
            callback.set_model(model)
            callback.on_train_begin()
            with callback.signals.allow_interrupts():
                run_logger.save_curves_and_previews(model)
        return
    indices = generate_shuffled_indices(dataset.train, train.batch_size, train.seed, callback.step)
    local_slice = parallel.get_local_batch_slice(train.batch_size)
    batches = PrefetchIterator(dataset.train, indices, local_slice)
    step_count = callback.stage.end - callback.step
    callbacks = [callback.divergence_stop, callback, callback.log_queue]
    try:
        with batches:
            model.fit(
                batches, steps_per_epoch=step_count, shuffle=False, verbose=0, callbacks=callbacks
            )
    except Exception as error:
        # A batch is read before its step begins, so the state is that of the last completed step.
        if error is batches.error and parallel.get_process_info()[1] == 1:
            callback.save_before_exit()
        raise


def _raise_divergence(error: DivergedError, callback: RunCallback) -> NoReturn:
    """Quarantines a diverged checkpoint, writes the reports, and names the last valid step."""
    store = callback.run_logger.directory.checkpoints

    def list_valid_steps() -> list[int]:
        steps = store.steps()
        if error.is_caused_by_weights and len(steps) > 1 and steps[-1] == callback.step:
            store.quarantine(steps.pop(), "diverged")
        callback.run_logger.write_events()
        callback.run_logger.write_metrics()
        callback.run_logger.save_curves()
        return steps

    advice = "No checkpoint had been saved."
    if steps := parallel.run_on_main_process(list_valid_steps):
        advice = f"The last valid checkpoint, of step {steps[-1]}, is in {store.directory}."
    raise DivergedError(f"{error} {advice}") from None
