"""The built-in commands. Those that need Keras import it lazily, so the others start quickly."""

import argparse
import dataclasses
import inspect
import itertools
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from kzoo.cli.fields import find_recipe, find_run_directory, parse_overrides
from kzoo.core.errors import ConfigError, RunError
from kzoo.core.startup import require_backend
from kzoo.data.dataset import describe_classes
from kzoo.io.checkpoints import CheckpointState
from kzoo.io.files import validate_output_path
from kzoo.registry import get_recipe_functions
from kzoo.training.config import Train
from kzoo.training.recipe_file import format_recipe
from kzoo.training.run import load_run
from kzoo.training.run_directory import RunDirectory
from kzoo.training.watch import watch_checkpoints
from kzoo.visualization import make_grid, save_image, validate_grid_size

if TYPE_CHECKING:
    from kzoo.metrics import Scores

Arguments = argparse.Namespace


def list_recipes(args: Arguments) -> None:
    """List the recipes."""
    docstrings = {name: inspect.getdoc(x) or "" for name, x in get_recipe_functions().items()}
    _print_table([[name, docstring.partition("\n")[0]] for name, docstring in docstrings.items()])


def show_recipe(args: Arguments) -> None:
    """Print a recipe, as a file that can be edited and trained."""
    print(format_recipe(find_recipe(args.recipe, args.flags)), end="")


def train_recipe(args: Arguments) -> None:
    """Train a recipe. Repeat the command, or pass a run directory, to resume."""
    is_run = RunDirectory(Path(args.recipe)).manifest_file.exists()
    if is_run and args.recipe in get_recipe_functions() and not args.out:
        raise ConfigError(
            f"{args.recipe!r} is ambiguous: it names a recipe and a run here. Write "
            f"./{args.recipe} to resume the run, or pass --out to train the recipe."
        )
    recipe = find_recipe(args.recipe, args.flags)
    _relaunch_per_device(recipe.train, args)
    recipe.fit(args.out or find_run_directory(args.recipe))


def _relaunch_per_device(train: Train, args: Arguments) -> None:
    """On torch, reruns the command in one process per device, and exits with their status."""
    require_backend()
    from kzoo.core import backend
    from kzoo.training.hardware import resolve_device_count

    available = 1 + backend.count_unused_devices()
    count = resolve_device_count(train, available)
    if count > available and not backend.is_cpu():
        return  # the run raises the error for too few devices
    status = backend.launch_processes(count, ["kzoo", *args.argv])
    if status is not None and status < 0:
        raise RunError(f"A process was killed by signal {-status}. Rerun the command to resume.")
    if status is not None:
        sys.exit(status)


def benchmark_recipe(args: Arguments) -> None:
    """Measure a recipe's step time, memory and FLOP/s here, and estimate the run's duration."""
    recipe = find_recipe(args.recipe, args.flags)
    _relaunch_per_device(recipe.train, args)
    from kzoo.core import backend
    from kzoo.training.bench import time_steps

    timing, steps = time_steps(recipe), recipe.train.steps
    run_seconds = timing.first_call_seconds + (steps - 1) * timing.seconds
    if backend.get_process_info()[0]:
        return
    if args.json:
        print(json.dumps(dataclasses.asdict(timing) | {"run_seconds": run_seconds}))
        return
    units = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
    unit, unit_seconds = next((x for x in units if run_seconds >= 2 * x[1]), units[-1])
    print(f"step: {timing.seconds:.3g} s")
    print(f"warm-up, with compilation: {timing.first_call_seconds:.3g} s")
    print(f"peak memory: {timing.peak_mb:,.0f} MB on the host")
    if timing.device_peak_mb:
        print(f"peak device memory: {timing.device_peak_mb:,.0f} MB")
    if timing.flops_per_second:
        print(f"matrix products and convolutions: {timing.flops_per_second / 1e9:,.1f} GFLOP/s")
    duration = f"{run_seconds / unit_seconds:,.1f} {unit}"
    print(f"full run: {duration} for {steps:,} steps, without previews")


def evaluate_run(args: Arguments) -> None:
    """Compute a run's held-out and sample metrics, and write preview images."""
    if args.watch and args.best:
        raise ConfigError("--watch follows the newest checkpoints, so --best must be omitted.")
    runs = watch_checkpoints(args.run, args.timeout) if args.watch else iter(())
    run = next(runs) if args.watch else load_run(args.run, args.best)
    overrides = parse_overrides(run.recipe, args.flags)
    train = run.recipe.override({"train.devices": None} | overrides).train
    _relaunch_per_device(train, args)
    from kzoo.core import parallel
    from kzoo.training.evaluation import Evaluator
    from kzoo.training.hardware import distributed_context

    with distributed_context(train.devices):
        evaluator = Evaluator(run.recipe, run.data, overrides, args.raw)
        directory = args.out or args.run / "evaluation"
        later_runs = iter(lambda: parallel.run_on_main_process(lambda: next(runs, None)), None)
        for checkpoint in itertools.chain(parallel.all_gather_object(run)[:1], later_runs):
            scores = evaluator.write_report(checkpoint.step, checkpoint.values, directory)
            _print_scores(scores, args.json)


def compare_images(args: Arguments) -> None:
    """Compare two sets of images by FID, KID, Inception Score, precision and recall."""
    from kzoo import metrics
    from kzoo.metrics.statistics import MAX_FEATURES, resolve_source

    if not (args.reference or args.out):
        raise ConfigError("Pass a second set to compare with, or --out to save the statistics.")
    if args.out:
        validate_output_path(args.out, args.overwrite, ".npz")
    sources = [resolve_source(x, args.range) for x in (args.samples, args.reference) if x]
    network, max_features = args.network, MAX_FEATURES if args.kept is None else args.kept
    if not all(isinstance(source, metrics.Statistics) for source in sources):
        network = metrics.feature_network(network, "--network")
    if args.out:
        sources[0] = statistics = metrics.statistics_of(sources[0], network, kept=max_features)
        statistics.save(args.out, args.overwrite)
        print(f"Wrote {args.out}", file=sys.stderr)
    if args.reference:
        scores = metrics.compare(
            sources[0], sources[1], network, kept=max_features, assume_protocol=args.assume_protocol
        )
        _print_scores(scores, args.json)


def sample_images(args: Arguments) -> None:
    """Generate images from a run, and save them as one grid."""
    validate_output_path(args.out, args.overwrite, ".png", ".jpg", ".jpeg", ".webp")
    run = load_run(args.run, args.best)
    validate_grid_size(args.n, run.recipe.model.image_shape, "-n", args.out.suffix)
    model = run.model
    for option, is_requested, method in [
        ("`sample`", True, "sample"),
        ("--levels", args.levels, "sample_levels"),
        ("--temperature", args.temperature is not None, "complete"),
    ]:
        if is_requested and not hasattr(model, method):
            raise ConfigError(f"{option} does not apply to a run of {run.recipe.name}.")
    if args.levels:
        grid = model.pictures(args.n, args.seed)["levels"]
    else:
        options = {} if args.temperature is None else {"temperature": args.temperature}
        grid = make_grid(model.sample(args.n, args.seed, **options))
    save_image(args.out, grid)
    print(f"Wrote {args.out}")


def export_model(args: Arguments) -> None:
    """Write a run's model as one .keras file."""
    run = load_run(args.run, args.best)
    run.export(args.out, args.overwrite)
    print(f"Wrote {args.out}")
    if run.class_names and run.recipe.model.class_count:
        print(describe_classes(run.class_names))


def list_runs(args: Arguments) -> None:
    """List the runs in a directory, with their steps and latest validation metrics."""
    rows = [["run", "recipe", "step", "metrics"]]
    for manifest in sorted(args.directory.glob("**/run.json")):
        run_directory = RunDirectory(manifest.parent)
        try:
            recipe = run_directory.read_manifest()["recipe"]
            state = run_directory.checkpoints.load_latest(arrays=False)
        except RunError as error:
            rows.append([str(run_directory.path), "?", "?", str(error)])
            continue
        step, metrics = (state["step"], _select_metrics(state)) if state else (0, {})
        summary = " ".join(f"{name}={value:.4g}" for name, value in metrics.items())
        rows.append([str(run_directory.path), recipe.name, f"{step}/{recipe.train.steps}", summary])
    _print_table(rows if rows[1:] else [[f"There are no runs in {args.directory}"]])


def _select_metrics(state: CheckpointState) -> dict[str, float]:
    """Returns two validation metrics, or training logs if there are none, and any FID."""
    logs = state["scores"] | state.get("latest", {})
    names = [name for name in logs if name.startswith("val_")] or list(logs)
    names.sort(key=lambda name: name != state.get("criterion", {}).get("monitor"))
    names = names[:2] + [name for name in logs if name.startswith(("fid_", "fd_"))]
    return {name: logs[name] for name in names}


def _print_scores(scores: "Scores", as_json: bool) -> None:
    if as_json:
        print(scores.to_json(), flush=True)
        return
    rows = [[name, f"{value:.6g}"] for name, value in scores.items()]
    for name, value in scores.record.items():
        if isinstance(value, dict):
            value = "; ".join(f"{key}: {x}" for key, x in value.items() if x is not None)
        if value:
            rows.append([f"({name})", str(value)])
    _print_table(rows)
    print(flush=True)


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())
