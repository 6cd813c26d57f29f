"""Scene loading from each type of source, and the commands on a GQN run."""

import io
import itertools
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

import kzoo
from kzoo.cli import main
from kzoo.core.errors import DataError
from kzoo.data import Data, as_viewpoints, sources
from kzoo.data.cubes import EDGE, LIGHT, Cubes, render_cubes
from kzoo.data.loader import generate_shuffled_indices
from kzoo.models.gqn.cameras import CameraModel
from kzoo.models.gqn.scenes import read_scenes

pytestmark = pytest.mark.once

RNG = np.random.default_rng(0)
CAMERAS = RNG.uniform(-1, 1, (12, 5, 5)).astype("float32")
# Each image is constant, with a value that identifies its scene and view.
IMAGES = np.broadcast_to(4 * np.arange(60, dtype="uint8").reshape(12, 5, 1, 1, 1), (12, 5, 8, 8, 3))
TINY_OVERRIDES = {
    "model.image_size": 8,
    "model.decoder_steps": 1,
    "model.state_width": 4,
    "model.scene_width": 4,
    "train.steps": 3,
    "train.batch_size": 4,
}


def write_hdf5(path, scenes=slice(4), **overrides):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    arrays = {"images": IMAGES[scenes], "viewpoints": as_viewpoints(CAMERAS[scenes])}
    with h5py.File(path, "w") as file:
        for name, x in (arrays | overrides).items():
            if x is not None:
                file[name] = x


def write_records(path, scenes=slice(4), camera_value_count=25):
    import tensorflow as tf

    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for images, cameras in zip(IMAGES[scenes], CAMERAS[scenes], strict=True):
            example = tf.train.Example()
            for image in images:
                file = io.BytesIO()
                Image.fromarray(image).resize((12, 12)).save(file, "JPEG", quality=100)
                example.features.feature["frames"].bytes_list.value.append(file.getvalue())
            example.features.feature["cameras"].float_list.value.extend(
                cameras.ravel()[:camera_value_count]
            )
            writer.write(example.SerializeToString())


def load_scenes(source, max_views=15, **fields):
    return read_scenes(Data(source=source, **fields), 8, max_views)


def test_all_source_formats_load_same_scenes():
    for write, suffix in ((write_hdf5, "h5"), (write_records, "tfrecord")):
        write(f"{suffix}/set/train/001-of-900.{suffix}", slice(0, 5))
        write(f"{suffix}/set/train/417-of-900.{suffix}", slice(5, 12))
        write(f"{suffix}/set/test/07-of-100.{suffix}")
        Path(f"{suffix}/set/train/._001-of-900.{suffix}").write_text("macOS metadata")
        assert len(load_scenes(suffix).held_out) == 4
    np.savez("scenes.npz", images=IMAGES, viewpoints=CAMERAS)
    for source in (
        "h5",
        "tfrecord/set",
        "h5/set/train",
        "scenes.npz",
        (IMAGES, as_viewpoints(CAMERAS)),
    ):
        images, viewpoints = load_scenes(source).train.read(slice(None))
        np.testing.assert_allclose(images, IMAGES, atol=1)
        np.testing.assert_allclose(viewpoints[..., :3], CAMERAS[..., :3])
        np.testing.assert_allclose(viewpoints[..., 3], np.cos(CAMERAS[..., 3]), atol=1e-6)
        np.testing.assert_allclose(viewpoints[..., 6], np.sin(CAMERAS[..., 4]), atol=1e-6)


def test_epoch_reads_each_shard_once_and_contiguously():
    for index in range(3):
        write_hdf5(f"set/{index}.h5", slice(4 * index, 4 * index + 4))
    train = load_scenes("set").train
    epochs = np.reshape(
        list(itertools.islice(generate_shuffled_indices(train, 3, 0, 0), 20)), (5, 3, 4)
    )
    assert (np.sort(epochs.reshape(5, 12)) == np.arange(12)).all()
    assert (epochs // 4 == epochs[..., :1] // 4).all()
    assert len({tuple(epoch[:, 0] // 4) for epoch in epochs}) > 1


def test_batch_reads_only_context_and_query_views():
    train = load_scenes((IMAGES, CAMERAS), max_views=2).train
    (context, query), (viewpoints, _) = train.read_batch_shard(np.arange(12), slice(None))
    views = context[:, :, 0, 0, 0] // 4
    assert (views // 5 == np.arange(12)[:, None]).all()
    assert (views[:, 0] != views[:, 1]).all()
    assert len(set(query[:, 0, 0, 0] // 4 % 5)) > 3
    np.testing.assert_equal(viewpoints[..., :3], CAMERAS.reshape(60, 5)[views, :3])


def test_invalid_shards_are_reported_with_causes():
    write_hdf5("set/good.h5")
    write_hdf5("set/missing.h5", viewpoints=None)
    write_hdf5("set/floats.h5", images=IMAGES[:4] / 255)
    write_hdf5("set/uneven.h5", viewpoints=CAMERAS[:3])
    write_records("set/cameras.tfrecord", camera_value_count=24)
    write_records("valid.tfrecord")
    content = Path("valid.tfrecord").read_bytes()
    Path("set/truncated.h5").write_bytes(Path("set/good.h5").read_bytes()[:3000])
    Path("set/truncated.tfrecord").write_bytes(content[:-40])
    Path("set/flipped.tfrecord").write_bytes(content[:500] + b"?" + content[501:])
    Path("set/empty.tfrecord").touch()
    with pytest.raises(DataError, match="8 of 9 shards") as raised:
        load_scenes("set")
    for line in [
        "missing.h5: The file must contain `viewpoints`",
        "floats.h5: `images` must be uint8 with shape (scenes, views, height, width, 3). "
        "Received: dtype=float64",
        "uneven.h5: `viewpoints` must have shape",
        "cameras.tfrecord: Scene 0 must have 5 values in `cameras` for each of its `frames`. "
        "Received: 5 frames and 24",
        "truncated.h5: The file is not valid",
        "truncated.tfrecord: The file is truncated",
        "flipped.tfrecord: The file is truncated, corrupt",
        "empty.tfrecord: The file is empty",
    ]:
        assert line in str(raised.value)
    assert len(load_scenes("set", skip_damaged=True).train) == 4

    write_hdf5("set/good.h5", images=None)  # invalidates the cached validation result
    with pytest.raises(DataError, match="9 of 9"):
        load_scenes("set")


def test_rejects_unsupported_sources():
    for name in ("a/train/1.h5", "a/test/1.h5", "b/train/1.h5"):
        write_hdf5(f"sets/{name}")
    Path("images").mkdir()
    for source, message in [
        ("sets", "several data sets"),
        ("images", "no .h5 or .tfrecord"),
        ("digits", "a GQN needs"),
        ("cubes:part=7", "Did you mean 'parts'"),
        (IMAGES, "viewpoints"),
    ]:
        with pytest.raises(DataError, match=message):
            load_scenes(source)


@given(st.integers(0, 10**6), st.sampled_from([1, 5, 7, 20]))
def test_cubes_are_distinct_and_connected_with_mirrored_opposite_views(index, parts):
    centers, colors, positions = Cubes(parts=parts, views=1).scene(index)
    distances = cdist(centers, centers) / EDGE
    assert (distances + np.eye(parts) >= 1).all()
    assert connected_components(np.isclose(distances, 1))[0] == 1
    assert np.abs(centers.mean(0)).max() <= EDGE / 2
    opposite_cameras = np.array([[positions[0], -positions[0]]])
    front, back = render_cubes(centers[None], colors[None], opposite_cameras, 32)[0].any(-1)
    assert front.any()
    assert np.sum(front != back[:, ::-1]) <= 1


def test_cube_positions_lighting_and_shadows():
    # Seen along -z, at 20 pixels to the unit. The green cube shades the red one's upper right.
    centers = np.array([[[0, 0, 0], [0.25, 0.25, 0.25]]])
    colors = np.array([[[1, 0, 0], [0, 1, 0]]])
    image = render_cubes(centers, colors, np.array([[[0.0, 0, 2]]]), 36)[0, 0]
    lit, dark = (round(255 * x ** (1 / 2.2)) for x in (0.09 + LIGHT[2], 0.09))
    assert image[13, 23].tolist() == [0, lit, 0]
    assert image[16, 19].tolist() == [dark, 0, 0]
    assert not image[:9].any()
    single_cube = render_cubes(centers[:, :1], colors[:, :1], np.array([[[0.0, 0, 2]]]), 36)[0, 0]
    assert (single_cube[16:20, 16:20] == [lit, 0, 0]).all()
    assert (
        sources.load_dataset(Data(source="cubes:parts=1"), (8, 8, 3))
        .train.read_evenly_spaced(2)
        .any()
    )


def test_paths_follow_fitted_camera_model():
    yaw = RNG.uniform(-np.pi, np.pi, 50)
    ring = np.stack([3 - 2 * np.cos(yaw), -2 * np.sin(yaw), 0 * yaw + 0.7, yaw, 0 * yaw - 0.3], 1)
    path = CameraModel.from_viewpoints(as_viewpoints(ring)).make_orbit(
        np.arange(60)
    )  # z is up, and the center is not 0
    np.testing.assert_allclose(path[:, :2], [3, 0] - 2 * path[:, 3:5], atol=1e-4)
    np.testing.assert_allclose(path[:, [2, 6]], np.tile([0.7, np.sin(-0.3)], (60, 1)), atol=1e-4)
    free_camera_grid = CameraModel.from_viewpoints(as_viewpoints(CAMERAS)).make_pose_grid()
    np.testing.assert_allclose(free_camera_grid[:, :3], np.tile(CAMERAS[0, 0, :3], (100, 1)))


def test_run_on_shards_evaluates_and_renders(capsys):
    write_hdf5("set/train/1.h5", slice(9))
    write_hdf5("set/test/1.h5", slice(9, 12))
    run = (
        kzoo.recipes.cubes_gqn()
        .override(TINY_OVERRIDES | {"data.source": "set", "model.max_views": 3})
        .fit("run")
    )
    assert "9 scenes to train on, 3 held out" in capsys.readouterr().out
    assert run.history.names[:2] == ["mse", "kl"]
    assert run.history[3]["sigma"] == pytest.approx(run.recipe.model.final_sigma)
    assert run.evaluate()["prior_mse"] == pytest.approx(run.history[3]["val_prior_mse"], rel=1e-4)

    assert main(["render", "run"]) == 0
    with Image.open("orbit.gif") as animation:
        assert animation.n_frames > 300
    assert Path("orbit-grid.png").exists()
    assert main(["render", "run"]) == main(["render", "run", "--scene", "3", "--overwrite"]) == 1
    assert main(["sample", "run"]) == 1
    assert "already exists" in capsys.readouterr().err
