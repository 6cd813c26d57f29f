"""`kzoo inpaint`: inpainting an image, or a directory of images."""

import argparse
import collections
import contextlib
from pathlib import Path

from tqdm.auto import tqdm

from kzoo.cli.arguments import add_flag, add_output_arguments, add_run_arguments
from kzoo.core.errors import ConfigError, DataError, RunError
from kzoo.core.paths import expand_path
from kzoo.data import encoders
from kzoo.data.images import read_stored_image
from kzoo.data.listing import find_images
from kzoo.io.files import validate_output_path
from kzoo.models import ZoomToInpaintConfig
from kzoo.registry import Command
from kzoo.training.run import load_run


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("image", type=expand_path, help="an image, or a directory of images")
    parser.add_argument(
        "mask", type=expand_path, help="nonzero where to inpaint; or a directory, paired by name"
    )
    add_output_arguments(parser, "inpainted", "a .png or .tif file, or a directory (%(default)s)")
    add_flag(parser, "--invert", "inpaint the pixels that the mask does not mark")


def inpaint_images(args: argparse.Namespace) -> None:
    """Inpaint the masked regions of images. All other pixels are preserved."""
    from kzoo.models.inpaint import files

    root, names = find_images(args.image)
    is_output_file = args.image.is_file() and bool(args.out.suffix) and not args.out.is_dir()
    output_directory = None if is_output_file else args.out
    pairs = files.pair_files(root, names, args.mask, output_directory=output_directory)
    image_names = [pair.name for pair in pairs]
    outputs = [args.out] if is_output_file else _name_outputs(root, image_names, args.out)
    input_paths = [path for pair in pairs for path in (pair.image_path, pair.mask_path)]
    input_ids = set(map(files.get_file_id, input_paths))
    for output in outputs:
        if output.suffix.lower() not in encoders.LOSSLESS_SUFFIXES:
            raise RunError(f"Cannot write {output}: only .png and .tif preserve the other pixels.")
        if files.get_file_id(output) in input_ids:
            raise RunError(f"{output} is one of the inputs, which are not replaced. Change --out.")
        validate_output_path(output, args.overwrite, output.suffix)
    run = load_run(args.run, args.best)
    if not isinstance(run.recipe.model, ZoomToInpaintConfig):
        raise ConfigError(f"`inpaint` needs an inpainting run. Received: a {run.recipe.name} run.")

    errors = []
    jobs = list(zip(pairs, outputs, strict=True))
    for pair, output in tqdm(jobs, unit="image", leave=False, delay=10):
        try:
            image, mask = pair.read(args.invert)
        except DataError as error:
            errors.append(str(error))
            continue
        encoders.validate_output_format(output, image)
        encoders.write_stored_image(output, run.model.inpaint_stored(image, mask))
        tqdm.write(f"Wrote {output}: {mask.sum():,} pixels filled")
    if errors:
        summary = [f"{len(errors):,} of {len(jobs):,} images were skipped."]
        raise DataError("\n  ".join(summary + errors if len(jobs) > 1 else errors))


def _name_outputs(root: Path, names: list[str], output_directory: Path) -> list[Path]:
    """Returns a distinct path for each image, in a format that can store its samples."""
    if output_directory.is_file():
        raise RunError(f"--out must be a directory. Received the file {output_directory}.")
    outputs = []
    for name in names:
        suffix = ".png"
        with contextlib.suppress(DataError):  # reported when the pair is read
            suffix = encoders.choose_suffix(read_stored_image(root / name))
        outputs.append((output_directory / name).with_suffix(suffix))
    counts = collections.Counter(str(path).casefold() for path in outputs)
    return [
        path if counts[str(path).casefold()] == 1 else output_directory / f"{name}{path.suffix}"
        for path, name in zip(outputs, names, strict=True)
    ]


INPAINT_COMMAND = Command(name="inpaint", action=inpaint_images, add_arguments=_add_arguments)
