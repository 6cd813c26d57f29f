"""Training the five stages in sequence and separately, their data, and the VGG weights."""

import dataclasses
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import safetensors.numpy
from keras import ops
from PIL import Image

import kzoo
from kzoo.core.errors import ConfigError, RunError, WeightsError
from kzoo.core.state import snapshot_values
from kzoo.data import Data, sources
from kzoo.data.loader import generate_shuffled_indices
from kzoo.io.downloads import PretrainedWeights, compute_file_hash
from kzoo.losses import vgg
from kzoo.training.stages import plan_remaining_stages
from tests.test_contract import REDUCED_MODELS
from tests.toys import InjectedError, RunAtStep, load_final_state, raise_injected_error

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("no_curves")]

ALL_STAGES = kzoo.recipes.photo_inpaint().override(
    REDUCED_MODELS["photo_inpaint"]
    | {
        "model.stages": ["coarse", "refine", "sr", "joint", "large"],
        "model.stage_shares": [1] * 5,
        "model.stage_rates": [1, 1, 1, 1, 0.01],
        "optimizer": kzoo.recipes.div2k_inpaint().optimizer.override({"drops": [0.7]}),
        "train.steps": 15,
        "train.batch_size": 3,
        "train.checkpoint_every_steps": 1,
        "monitor.samples": 0,
    }
)


def test_stages_resume_exactly_and_reset_optimizer():
    run = ALL_STAGES.fit("uninterrupted")
    assert run.history["stage"].tolist() == np.repeat([1, 2, 3, 4, 5], 3).tolist()
    learning_rates = [1e-3, 1e-3, 1e-4] * 4 + [1e-5, 1e-5, 1e-6]
    np.testing.assert_allclose(run.history["learning_rate"], learning_rates, rtol=1e-6)
    assert np.isfinite(run.history["discriminator_loss"]).tolist() == [False] * 9 + [True] * 6
    for step in (2, 4, 9, 11, 13):
        with pytest.raises(InjectedError):
            ALL_STAGES.fit("resumed", [RunAtStep(step, raise_injected_error)])
    ALL_STAGES.fit("resumed")
    np.testing.assert_equal(load_final_state("resumed"), load_final_state("uninterrupted"))
    longer = ALL_STAGES.override({"train.steps": 30}).fit("uninterrupted")
    assert set(longer.history["stage"][12:]) == {5}
    metrics = longer.evaluate({"model.evaluation_size": 16})
    assert {"hole_psnr", "ssim", "sr_psnr"} <= metrics.keys()


def test_paper_recipe_matches_its_five_stage_recipes():
    names = [
        "places_inpaint_coarse",
        "places_inpaint_refine",
        "div2k_inpaint_sr",
        "div2k_inpaint_joint",
        "div2k_inpaint_large",
    ]
    for stage, name in zip(plan_remaining_stages(kzoo.recipes.div2k_inpaint()), names, strict=True):
        (expected,) = plan_remaining_stages(kzoo.recipes.get(name))
        differences = stage.recipe.differences(expected.recipe).keys()
        assert differences <= {"name", "model.start_from", "model.pretraining_source"}
    custom = kzoo.recipes.div2k_inpaint().override({"data.source": "images", "train.steps": 1})
    assert [(x.name, x.recipe.data.source) for x in plan_remaining_stages(custom)] == [
        ("large", "images")
    ]
    assert kzoo.recipes.div2k_inpaint_joint().default_directory() == Path(
        "runs/div2k_inpaint_joint"
    )


def test_start_from_copies_networks_and_reports_missing_ones():
    def make_stage_recipe(stage, *initial_runs):
        return ALL_STAGES.override(
            {"model.stages": [stage], "model.start_from": initial_runs, "train.steps": 1}
        )

    runs = {stage: make_stage_recipe(stage).fit(stage) for stage in ("coarse", "refine", "sr")}
    runs["sr"].export("sr.keras")
    with pytest.raises(ConfigError, match="only `sr` is trained"):
        runs["sr"].model.inpaint(np.zeros((8, 8), "uint8"), np.eye(8))
    with pytest.raises(ConfigError, match=r"has trained \['sr'\]"):
        make_stage_recipe("joint", "coarse", "refine").fit("joint")
    with pytest.raises(RunError, match="does not exist"):
        make_stage_recipe("joint", "missing").fit("joint")
    assert not Path("joint").exists()

    def assert_initial_weights(model):
        for name, run in runs.items():
            np.testing.assert_equal(
                *(snapshot_values(getattr(x, name).weights) for x in (model, run.model))
            )
        raise InjectedError

    with pytest.raises(InjectedError):
        make_stage_recipe("joint", "coarse", "refine", "sr.keras").fit(
            "joint", [RunAtStep(1, assert_initial_weights)]
        )


def test_random_crops_cover_images_of_any_size():
    Path("images").mkdir()
    for name, size in [("a", (40, 9)), ("b", (8, 50))]:
        Image.fromarray(np.dstack([*np.indices(size), np.zeros(size)]).astype("uint8")).save(
            f"images/{name}.png"
        )
    split = dataclasses.replace(
        sources.read_source(Data(source="images/"), None).train, crop_size=8
    )
    indices = next(generate_shuffled_indices(split, 1000, 0, 0))
    (crops,) = split.read_batch_shard(indices, slice(None))
    assert (crops - crops[:, :1, :1] == crops[0] - crops[0, 0, 0]).all()
    assert [len(set(crops[:, 0, 0, axis])) for axis in (0, 1)] == [33, 43]
    np.testing.assert_equal(split.read_batch_shard(indices, slice(5, 9))[0], crops[5:9])
    with pytest.warns(UserWarning, match="upsampled"):
        assert dataclasses.replace(split, crop_size=16).read_evenly_spaced(2).shape == (
            2,
            16,
            16,
            3,
        )


def register_weights(monkeypatch, network, path):
    weights = PretrainedWeights(path.name, compute_file_hash(path), ("http://127.0.0.1:9/weights",))
    monkeypatch.setitem(
        vgg.NETWORKS, network, dataclasses.replace(vgg.NETWORKS[network], file=weights)
    )


def test_vgg16_matches_torch(monkeypatch, tmp_path):
    import torch

    layers, input_channels = [], 3
    for width, depth in zip((4, 5, 6, 7, 8), (2, 2, 3, 3, 3), strict=True):
        for _ in range(depth):
            layers += [torch.nn.Conv2d(input_channels, width, 3, padding=1), torch.nn.ReLU()]
            input_channels = width
        layers.append(torch.nn.MaxPool2d(2))
    torch_model, path = torch.nn.Sequential(*layers), tmp_path / "vgg16.safetensors"
    safetensors.numpy.save_file(
        {f"features.{k}": x.numpy() for k, x in torch_model.state_dict().items()}, path
    )
    register_weights(monkeypatch, "vgg16", path)
    x = np.random.default_rng(0).random((2, 21, 18, 3), "float32")
    normalized = torch.tensor((x - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float()
    expected = torch_model[:19](normalized.movedim(3, 1)).movedim(1, 3).detach()
    loss = kzoo.losses.Perceptual("vgg16", size=None, weights=path)
    loss = keras.losses.deserialize(keras.losses.serialize(loss))
    np.testing.assert_allclose(ops.convert_to_numpy(loss.features(x)), expected, atol=1e-6)


def test_vgg19_matches_keras_and_missing_weights_raise(monkeypatch, tmp_path):
    keras_model, path = keras.applications.VGG19(False, None), tmp_path / "vgg19.h5"
    with h5py.File(path, "w") as file:
        file.attrs["layer_names"] = [layer.name for layer in keras_model.layers]
        for layer in keras_model.layers:
            group, names = file.create_group(layer.name), [f"{v.name}:0" for v in layer.weights]
            group.attrs["weight_names"] = [name.encode() for name in names]
            group.update(zip(names, layer.get_weights(), strict=True))
    keras_model.load_weights(path)
    with pytest.raises(WeightsError, match="not a valid copy"):
        kzoo.losses.Perceptual(weights=path)
    register_weights(monkeypatch, "vgg19", path)
    x = np.random.default_rng(0).random((1, 16, 16, 3), "float32")
    features = keras.Model(keras_model.input, keras_model.get_layer("block4_conv1").output)
    expected = features.predict_on_batch(keras.applications.vgg19.preprocess_input(255 * x))
    actual = kzoo.losses.Perceptual(size=None, weights=path).features(x)
    np.testing.assert_allclose(ops.convert_to_numpy(actual), expected, atol=1e-4)

    joint_vgg_only = ALL_STAGES.override(
        {"model.vgg": "vgg19", "model.vgg_weight": 0, "model.vgg_size": 8}
    )
    with pytest.raises(WeightsError, match=r"model\.vgg_file"):
        joint_vgg_only.fit("run")
    assert not Path("run").exists()
    joint_vgg_only.override({"model.joint_vgg_weight": 0, "train.steps": 1}).fit("unweighted")
    run = joint_vgg_only.override({"model.vgg_file": str(path), "train.steps": 1}).fit("run")
    assert run.history[1]["vgg"] > 0
