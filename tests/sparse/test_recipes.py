"""The paper's networks, their data, and the inference model of a run."""

import csv
import json
import math
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import ops

import kzoo
from kzoo.cli import main
from kzoo.core.errors import ConfigError, DataError
from kzoo.core.noise import Noise, make_seed_key
from kzoo.data import sources
from kzoo.models.sparse.augmentation import Augmentation
from kzoo.models.sparse.examiner import SparseExaminer
from kzoo.models.sparse.labels import corrupt_labels
from kzoo.models.sparse.networks import build_network
from kzoo.pruning import sparsity_table

once = pytest.mark.once
pytestmark = pytest.mark.usefixtures("no_curves")
SHORT_RUN = {"train.steps": 150, "monitor.every_steps": 150, "model.eval_sparsities": []}
SHORT_RUN |= {"model.dual_update_steps": 8, "model.penalty": 0.1, "monitor.samples": 0}


def make_config(**overrides):
    return kzoo.recipes.cifar_safe().model.override(overrides)


@once
@pytest.mark.parametrize(
    ("recipe", "weight_count", "prunable_count"),
    [
        ("mnist_safe", 266_610, 266_200),
        ("cifar_safe", 1_084_586, 1_081_440),
        ("cifar100_safe", 1_872_132, 1_867_104),
        ("cifar_vgg_safe", 20_565_834, 20_548_288),
    ],
)
def test_parameter_counts_match_paper(recipe, weight_count, prunable_count):
    network = build_network(kzoo.recipes.get(recipe).model, 0, "float32")
    assert sum(math.prod(v.shape) for v in network.trainable_variables) == weight_count
    assert sparsity_table(network)[-1]["entries"] == prunable_count


@once
def test_vgg_without_batch_norm_applies_dropout_only_in_training():
    network = build_network(make_config(network="vgg11", width=2), 0, "float32")
    x = np.ones((2, 32, 32, 3))

    def is_deterministic(training):
        return np.array_equal(*(ops.convert_to_numpy(network(x, training=training)) for _ in "ab"))

    assert is_deterministic(False)
    assert not is_deterministic(True)


def test_crops_are_padded_with_mean_color_and_mix_up_mixes_labels():
    config = make_config(image_size=(4, 5), crop_padding=1)
    x = np.random.default_rng(0).integers(0, 256, (4, 5, 3)).astype("float32")
    noise = Noise.of(ops.array(make_seed_key(0)), ops.arange(200, dtype="int32"))
    images, targets = ops.array(np.stack([x] * 200)), ops.one_hot(np.arange(200) % 10, 10)
    actual = ops.convert_to_numpy(
        Augmentation(config, None).augment_batch(images, targets, noise)[0]
    )
    padded = np.tile(255 * np.array(config.pixel_mean), (6, 7, 1))
    padded[1:-1, 1:-1] = x
    crops = [
        padded[i : i + 4, j : j + 5][:, ::s] for i in range(3) for j in range(3) for s in (1, -1)
    ]
    errors = np.abs(actual[:, None] - np.array(crops)).max((2, 3, 4))
    assert errors.min(1).max() < 1e-4
    assert len(set(errors.argmin(1))) == 18

    mixing = Augmentation(config.override({"mix_up": 1.0}), np.random.default_rng(0))
    probabilities = ops.convert_to_numpy(mixing.augment_batch(images, targets, noise)[1])
    np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-5)
    assert (probabilities.max(1) < 0.99).mean() > 0.5


@once
def test_label_noise():
    labels = np.arange(20_000) % 10
    assert np.mean(corrupt_labels(labels, 0.25, "uniform", 0) != labels) == pytest.approx(
        0.25, abs=0.01
    )
    shifts = np.bincount((corrupt_labels(labels, 1, "uniform", 0) - labels) % 10, minlength=10)
    np.testing.assert_allclose(shifts, [0] + [20_000 / 9] * 9, rtol=0.1)
    assert corrupt_labels(labels, 1, "asymmetric", 0)[:10].tolist() == [
        0,
        1,
        0,
        5,
        7,
        3,
        6,
        7,
        8,
        1,
    ]

    recipe = kzoo.recipes.digits_safe().override({"model.label_noise": 0.5})
    clean = sources.load_dataset(recipe.data, recipe.model.image_shape)
    noisy = recipe.model.prepare_data(clean, 0)
    np.testing.assert_equal(noisy.held_out.labels, clean.held_out.labels)
    assert np.mean(noisy.train.labels != clean.train.labels) == pytest.approx(0.5, abs=0.05)
    assert "a row for each true class" in noisy.format_report()


@once
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (None, "no labels"),
        (np.arange(100) % 12, "Set it to 12"),
        (np.linspace(0, 1, 100), "'regression'"),
        (np.full(100, np.nan), "finite"),
    ],
)
def test_invalid_labels_are_rejected_before_directory_is_created(labels, message):
    images = np.full((100, 8, 8), 9, "uint8")
    source = images if labels is None else (images, labels)
    with pytest.raises(DataError, match=message):
        kzoo.recipes.digits_safe().override({"data.source": source}).fit("run")
    assert not Path("run").exists()


@once
def test_invalid_field_is_named_in_error():
    for overrides in (
        {"network": "resnet18"},
        {"network": "vgg11", "image_size": 8},
        {"n_m": (4, 2)},
    ):
        with pytest.raises(ConfigError, match=list(overrides)[-1]):
            make_config(**overrides)


@once
@pytest.mark.parametrize("sparsifier", ["safe", "safe+", "admm", "gmp", "iht"])
def test_sparsifier_learns_and_reaches_exact_sparsity(sparsifier):
    overrides = {"model.sparsifier": sparsifier, "model.sparsity": 0.8, "optimizer.ema_decay": 0.8}
    run = kzoo.recipes.digits_safe().override(SHORT_RUN | overrides).fit()
    total = sparsity_table(run.model)[-1]
    assert total["zeros"] == int(0.8 * total["entries"])
    assert run.evaluate()["accuracy"] == pytest.approx(run.history[150]["val_accuracy"])
    assert run.history[150]["val_accuracy"] > 0.9


@once
def test_regression():
    images = np.random.default_rng(0).integers(0, 256, (2000, 8, 8), "uint8")
    targets = np.stack([images[:, 0, 0], images[:, 7, 7]], 1) / 255
    overrides = {"data.source": (images, targets), "model.task": "regression", "model.outputs": 2}
    overrides |= {"model.sparsifier": "gmp", "model.sparsity": 0.5, "optimizer.learning_rate": 0.02}
    overrides |= {"model.hidden_sizes": []}
    metrics = kzoo.recipes.digits_safe().override(SHORT_RUN | overrides).fit().evaluate()
    assert metrics["loss"] < targets.var() / 2
    assert "accuracy" not in metrics


@once
def test_evaluation_matches_exported_network(capsys):
    overrides = {"model.network": "resnet8", "model.width": 8, "model.sparsity": 0.5}
    overrides |= {"train.steps": 20, "train.batch_size": 72, "model.tuning_examples": 72}
    overrides |= {"model.sparsifier": "admm", "monitor.samples": 1}
    recipe = kzoo.recipes.digits_safe().override(
        SHORT_RUN | overrides | {"data.held_out_share": 0.04}
    )
    run = recipe.fit("run")
    dataset = sources.load_dataset(recipe.data, (8, 8, 1))
    x, y = dataset.held_out.read(slice(None)), dataset.held_out.labels
    Path("C").mkdir()
    np.save("C/labels.npy", np.tile(y, 5))
    np.save("C/none.npy", np.concatenate([0 * x, 0 * x, x, 0 * x, 0 * x]))
    np.save("C/negative.npy", np.concatenate([255 - x] * 5))
    capsys.readouterr()
    flags = "--model.corruptions C --model.attacks linf l2 --model.eval_sparsities 0.99 0.995"
    assert main(f"evaluate run --json --model.attack_bound 0.1 {flags}".split()) == 0
    actual = json.loads(capsys.readouterr().out)["scores"]
    assert main(["export", "run"]) == 0
    exported = keras.saving.load_model("model.keras")

    def compute_accuracy(images):
        return np.mean(exported.predict_on_batch(images).argmax(1) == y)

    assert actual["accuracy"] == actual["accuracy/none"] == pytest.approx(compute_accuracy(x))
    assert actual["corrupted_accuracy"] == pytest.approx(
        (compute_accuracy(x) + compute_accuracy(255 - x)) / 2
    )
    assert actual["linf_loss"] > actual["l2_loss"] > actual["loss"] != actual["untuned_loss"]
    assert actual["distance"] < actual["distance@0.99"] < actual["distance@0.995"]
    assert {"untuned_corrupted_accuracy@0.99", "linf_accuracy@0.995"} <= actual.keys()
    with next(Path("run/evaluation").glob("layers-*.csv")).open() as file:
        assert float(list(csv.DictReader(file))[-1]["sparsity"]) == actual["sparsity"] == 0.5
    assert len(list(Path("run/evaluation").glob("*.png"))) == 2

    pixels = x.astype("float32")
    for norm, order, bound in [("linf", np.inf, 0.1), ("l2", 2, 0.5), ("l2", 2, 0.0)]:
        model = recipe.override({"model.attack_bound": bound}).build()
        examiner = SparseExaminer(model, dataset, 32)
        examiner.network.set_weights(run.model.get_weights())
        adversarial = ops.convert_to_numpy(examiner.attack_images(norm, pixels, y))
        norms = np.linalg.norm((adversarial - pixels).reshape(len(x), -1) / 255, order, axis=1)
        assert 0.9 * bound <= norms.min() <= norms.max() <= bound * 1.0001
        assert 0 <= adversarial.min() <= adversarial.max() <= 255
