"""Validation and evaluation of an inpainting run on held-out images."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from kzoo.callbacks.examiner import EvaluationResult, Examiner
from kzoo.core import parallel
from kzoo.core.errors import DataError
from kzoo.data.images import decode_image, infer_bit_depth, render_stored
from kzoo.data.random_crop import RandomCropSplit
from kzoo.data.stored_image import StoredImage
from kzoo.metrics import fidelity
from kzoo.models.inpaint.files import FilePair, list_image_names, pair_files
from kzoo.models.inpaint.forward import compute_validation

_Row = dict[str, Any]
_MAX_VALIDATION_IMAGES = 96  # an evaluation uses all held-out images


class InpaintExaminer(Examiner):
    def validate(self) -> dict[str, float]:
        if not self.dataset.held_out:
            return {}
        crops = self.dataset.held_out.read_evenly_spaced(_MAX_VALIDATION_IMAGES)
        self.model.load_pretrained()
        outputs = self.model.map_crops(compute_validation, self.model.stage, crops, seed=0)
        pairs = list(zip(outputs["result"].clip(0, 1), outputs["target"], strict=True))
        logs = {
            "val_loss": outputs["loss"].mean(),
            "val_psnr": np.mean([fidelity.psnr(*pair) for pair in pairs]),
            "val_l1": np.mean([np.abs(a - b).mean() for a, b in pairs]),
        }
        if "mask" in outputs:
            masks = outputs["mask"][..., 0] > 0
            logs["val_hole_psnr"] = np.mean(
                [fidelity.psnr(a[mask], b[mask]) for (a, b), mask in zip(pairs, masks, strict=True)]
            )
        return {name: float(value) for name, value in logs.items()}

    def examine(self) -> EvaluationResult:
        """Inpaints each image as `kzoo inpaint` does, and compares the result with it at 8 bits."""
        split = self.dataset.held_out
        assert isinstance(split, RandomCropSplit)
        if self.model.config.evaluation_masks in ("small", "large"):
            rows = self._evaluate_random_masks(split)
        else:
            rows = self._evaluate_mask_files(split)
        columns = dict.fromkeys(column for row in rows for column in row)
        means = {
            column: float(np.mean([row[column] for row in rows if column in row]))
            for column in list(columns)[1:]
        }
        if incomplete := [column for column in means if not all(column in row for row in rows)]:
            message = f"{incomplete} omit the images that are too small or have an empty mask."
            warnings.warn(message, stacklevel=1)
        return EvaluationResult(means, tables={"photos": [columns | row for row in rows]})

    def _evaluate_random_masks(self, split: RandomCropSplit) -> list[_Row]:
        config = self.model.config
        is_large = config.evaluation_masks == "large"
        if not len(split):  # `prepare_data` has removed the masks
            raise DataError("All held-out files are masks. data.source must contain images.")

        def evaluate_image(index: int) -> _Row:
            image = crop_center(split.read_full_image(index), config.evaluation_size)
            mask = self.model.random_mask(image.shape[:2], is_large, index)
            image_id = split.ids[index]
            row: _Row = {"photo": split.names[image_id] if split.names else str(image_id)}
            if self.model.get_inference_stage() and mask.any():
                result = self.model.inpaint_stored(StoredImage(samples=image, max_value=255), mask)
                row |= _compute_metrics(result.samples, image, mask)
            return row | self._evaluate_super_resolution(image)

        return _map_with_progress(evaluate_image, range(len(split)))

    def _evaluate_mask_files(self, split: RandomCropSplit) -> list[_Row]:
        if split.root is None:
            raise DataError("Mask files need a directory of images as data.source.")
        mask_source = Path(self.model.config.evaluation_masks)
        selected = {split.names[index] for index in split.ids}
        pairs = pair_files(split.root, split.names, mask_source, selected)
        bit_depth = _infer_bit_depth([pair.image_path for pair in pairs])
        if bit_depth and len(selected) < len(split.names):  # the other split may be brighter
            names = list_image_names(split.root, split.names, mask_source)
            bit_depth = _infer_bit_depth([split.root / name for name in names])

        def evaluate_image(pair: FilePair) -> _Row:
            image, mask = pair.read()
            if not (self.model.get_inference_stage() and mask.any()):
                return {"photo": pair.name}
            result = render_stored(self.model.inpaint_stored(image, mask), bit_depth=bit_depth)
            target = render_stored(image, bit_depth=bit_depth)
            return {"photo": pair.name} | _compute_metrics(result, target, mask)

        return _map_with_progress(evaluate_image, pairs)

    def _evaluate_super_resolution(self, image: np.ndarray) -> dict[str, float]:
        scale = self.model.config.sr_scale
        height, width = (size - size % scale for size in image.shape[:2])
        if "sr" not in self.model.get_trained_network_names() or min(height, width) == 0:
            return {}
        outputs = self.model.preview(image[None, :height, :width], stage="sr")
        return {
            f"{name}_psnr": fidelity.psnr(outputs[key][0].clip(0, 1), outputs["target"][0])
            for name, key in (("sr", "result"), ("bicubic", "bicubic"))
        }


def _map_with_progress(evaluate_image: Callable[[Any], _Row], items: Sequence[Any]) -> list[_Row]:
    progress = tqdm(items, "evaluating", unit="image", leave=False, delay=1)
    return list(parallel.spread(evaluate_image, progress))


def _infer_bit_depth(paths: list[Path]) -> int | None:
    """Returns one depth for all 16-bit files among `paths`, or None if there are none."""
    max_samples = []
    for path in paths:
        with contextlib.suppress(DataError):  # the loader has reported or skipped the file
            if (max_sample := decode_image(path, (8, 8, 3))[1]) is not None:
                max_samples.append(max_sample)
    return infer_bit_depth(max(max_samples)) if max_samples else None


def _compute_metrics(result: np.ndarray, target: np.ndarray, mask: np.ndarray) -> dict[str, float]:
    """Compares two uint8 images, as floats: an almost black region is not a binary image."""
    result, target = result / np.float32(255), target / np.float32(255)
    mean_color = target[~mask].mean(axis=0, dtype=float) if not mask.all() else np.full(3, 0.5)
    metrics = {
        "psnr": fidelity.psnr(result, target),
        "hole_psnr": fidelity.psnr(result[mask], target[mask]),
        "mean_colour_hole_psnr": fidelity.psnr(np.tile(mean_color, (mask.sum(), 1)), target[mask]),
        "mae": np.abs(result[mask] - target[mask]).sum(dtype=float) / target.size,
    }
    if min(mask.shape) >= fidelity.SSIM_MIN_SIZE:
        metrics["ssim"] = fidelity.ssim(result, target)
    if min(mask.shape) >= fidelity.MS_SSIM_MIN_SIZE:
        metrics["ms_ssim"] = fidelity.ms_ssim(result, target)
    return metrics


def crop_center(image: np.ndarray, size: int) -> np.ndarray:
    top, left = (max(length - size, 0) // 2 for length in image.shape[:2])
    return image[top : top + size, left : left + size]
