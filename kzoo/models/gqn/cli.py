"""`kzoo render`: novel views of a scene, rendered by a GQN."""

import argparse

from PIL import Image

from kzoo.cli.arguments import add_output_arguments, add_run_arguments, add_seed_argument
from kzoo.cli.fields import parse_overrides
from kzoo.core.errors import ConfigError
from kzoo.core.paths import expand_path
from kzoo.io.files import atomic_write, validate_output_path
from kzoo.models import GQNConfig
from kzoo.registry import Command
from kzoo.training.run import load_run
from kzoo.training.run_data import load_evaluation_data
from kzoo.visualization import save_image

_CAMERA_SCENE_COUNT = 32  # the camera model is fitted to the viewpoints of this many scenes


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add_output_arguments(parser, "orbit.gif", "the animation, as .gif or .webp (%(default)s)")
    parser.add_argument(
        "--grid", type=expand_path, help="the pose grid's file (NAME-grid.png, next to --out)"
    )
    parser.add_argument(
        "--scene", type=int, default=0, help="the index of the held-out scene (%(default)s)"
    )
    add_seed_argument(parser)


def render_scene(args: argparse.Namespace) -> None:
    """Render a GQN's orbit around a held-out scene, and a grid of poses."""
    from kzoo.models.gqn.cameras import CameraModel
    from kzoo.models.gqn.demos import render_orbit, render_pose_grid

    grid_file = args.grid or args.out.with_name(f"{args.out.stem}-grid.png")
    validate_output_path(args.out, args.overwrite, ".gif", ".webp")
    validate_output_path(grid_file, args.overwrite, ".png")
    run = load_run(args.run, args.best)
    if not isinstance(run.recipe.model, GQNConfig):
        raise ConfigError(f"`render` needs a GQN run. Received: a run of {run.recipe.name}.")
    recipe = run.recipe.override(parse_overrides(run.recipe, args.flags)).resolved()
    dataset = load_evaluation_data(run.recipe, recipe, run.data).dataset
    scenes = dataset.held_out or dataset.train
    if not 0 <= args.scene < len(scenes):
        raise ConfigError(f"--scene must be from 0 to {len(scenes) - 1}. Received: {args.scene}.")
    if args.seed < 0:
        raise ConfigError(f"--seed must be non-negative. Received: {args.seed}.")

    images, viewpoints = scenes.read(slice(args.scene, args.scene + _CAMERA_SCENE_COUNT))
    camera_model = CameraModel.from_viewpoints(viewpoints)
    arguments = run.model, images[0], viewpoints[0], camera_model, args.seed
    first_frame, *later_frames = map(Image.fromarray, render_orbit(*arguments))
    with atomic_write(args.out) as temporary_path:
        first_frame.save(
            temporary_path, save_all=True, append_images=later_frames, duration=1000 / 30, loop=0
        )
    save_image(grid_file, render_pose_grid(*arguments))
    print(f"Wrote {args.out} and {grid_file}")


RENDER_COMMAND = Command(
    name="render",
    action=render_scene,
    add_arguments=_add_arguments,
    field_examples="--data.source other_scenes/",
)
