"""The paper's networks on one image, with random weights for VGG19."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import kzoo
from kzoo.data.encoders import write_stored_image
from tests.benchmarks.measure import measure, measure_fit


def random_vgg(depths=(2, 2, 4, 1), widths=(64, 128, 256, 512)):
    rng, weights = np.random.default_rng(0), {}
    layers = [(b + 1, i + 1, widths[b]) for b, depth in enumerate(depths) for i in range(depth)]
    for (*_, inputs), (block, index, outputs) in itertools.pairwise([(3,), *layers]):
        kernel = rng.normal(0, np.sqrt(2 / (9 * inputs)), (3, 3, inputs, outputs))
        weights[f"block{block}_conv{index}/kernel"] = kernel.astype("float32")
        weights[f"block{block}_conv{index}/bias"] = np.zeros(outputs, "float32")
    return weights


def time_step(stage, patch=256):
    recipe = kzoo.recipes.div2k_inpaint()
    recipe = recipe.override({"model.stages": [stage], "model.patch_size": patch})
    model = recipe.build()
    model.perceptual = kzoo.losses.Perceptual(weights=random_vgg())
    return measure_fit(model, recipe.model.random_batch(1), repeats=5)


def time_inpainting(size=(256, 256), squares=((64, 64, 102),), repeats=5):
    """Reads a PNG and its mask, inpaints it and writes the result."""
    from kzoo.models.inpaint import files

    model = kzoo.recipes.div2k_inpaint().build(compile=False)
    coarse = np.random.default_rng(0).integers(0, 256, (size[0] // 4, size[1] // 4, 3), "uint8")
    mask = np.zeros(size, "uint8")
    for top, left, length in squares:
        mask[top : top + length, left : left + length] = 255
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{name}.png") for name in ("image", "mask", "out")]
        Image.fromarray(coarse).resize(size[::-1]).save(paths[0], compress_level=3)
        Image.fromarray(mask).save(paths[1])

        def inpaint_file():
            pair = files.FilePair("image.png", paths[0], paths[1])
            write_stored_image(paths[2], model.inpaint_stored(*pair.read()))

        return measure(inpaint_file, repeats)


WORKLOADS = {
    "inpaint-coarse-step": lambda: time_step("coarse"),
    "inpaint-sr-step": lambda: time_step("sr"),
    "inpaint-joint-step": lambda: time_step("joint", patch=128),
    "inpaint-image": time_inpainting,
    "inpaint-large-image": lambda: time_inpainting(
        (3000, 4000), ((99, 99, 40), (900, 2000, 700)), repeats=0
    ),
}
