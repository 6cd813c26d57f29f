"""`kzoo bits`: the likelihood of image files under an Axial Transformer."""

import argparse
import csv
import sys

import numpy as np
from tqdm.auto import tqdm

from kzoo.cli.arguments import add_flag, add_run_arguments
from kzoo.core.errors import ConfigError
from kzoo.core.paths import expand_path
from kzoo.data import read_image
from kzoo.data.dataset import validate_grayscale_or_rgb
from kzoo.data.directory import reject_corrupt_files
from kzoo.data.listing import find_images
from kzoo.io.files import escape_csv_cell, validate_output_path
from kzoo.registry import Command
from kzoo.training.run import load_run
from kzoo.visualization import make_grid, save_image

_BATCH_SIZE = 64


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("images", type=expand_path, help="an image, or a directory of images")
    parser.add_argument(
        "--maps", type=expand_path, metavar="DIR", help="a directory for per-pixel maps of bits"
    )
    add_flag(parser, "--overwrite", "replace existing maps")


def print_bits(args: argparse.Namespace) -> None:
    """Print the bits per dimension of each image as CSV, and optionally save per-pixel maps."""
    root, names = find_images(args.images)
    map_paths = [args.maps / f"{name}.png" for name in names] if args.maps else []
    for path in map_paths:
        validate_output_path(path, args.overwrite, ".png")
    bit_depth = reject_corrupt_files(root, names)
    model = load_run(args.run, args.best).model
    if not hasattr(model, "bits_map"):
        raise ConfigError(f"This run's {type(model).__name__} gives no likelihoods.")
    shape = model.config.image_shape
    validate_grayscale_or_rgb(shape)

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["file", "bits_per_dim"])
    for start in tqdm(range(0, len(names), _BATCH_SIZE), unit="batch", leave=False, delay=3):
        batch = names[start : start + _BATCH_SIZE]
        images = np.stack([read_image(root / name, shape, bit_depth) for name in batch])
        levels = model.config.quantize(images) if model.config.is_8_bit(images) else images
        for index, bits in enumerate(model.bits_map(levels)):
            writer.writerow([escape_csv_cell(batch[index]), f"{bits.mean():.6g}"])
            if map_paths:
                image = np.broadcast_to(images[index], (*shape[:2], 3))
                grid = make_grid(np.stack([image, model.bits_picture(bits)]))
                save_image(map_paths[start + index], grid)


BITS_COMMAND = Command(name="bits", action=print_bits, add_arguments=_add_arguments)
