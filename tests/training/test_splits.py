"""A run never evaluates on its training data, and its class indices are stable."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import kzoo
from kzoo.cli import main
from kzoo.core.errors import DataError, RunError
from kzoo.data import Data, sources
from kzoo.data.membership import Membership
from kzoo.training.run_data import load_evaluation_data, load_training_data
from tests.toys import load_final_state, make_toy_recipe

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("no_curves")]

LEVELS = {"ant": 10, "bee": 120, "cat": 240}
HELD_OUT = set((2 + np.random.RandomState(0).permutation(20)[:5]).tolist())
TRAINED = set(range(2, 22)) - HELD_OUT


def make_image(number, level=0):
    """Returns a 4x4 image of brightness `level`, whose first pixel is `number`."""
    image = np.full((4, 4), level, "uint8")
    image[0, 0] = number
    return image


def save_image(path, image):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path)


def save_numbered_images(directory, numbers, suffix=".png"):
    for number in numbers:
        save_image(f"{directory}/{number:03}{suffix}", make_image(number, 50))


def save_classes(directory, names=LEVELS, numbers=range(12)):
    for name in names:
        for number in numbers:
            save_image(f"{directory}/{name}/{number}.png", make_image(number, LEVELS[name]))


def fit_toy(source="data", steps=1):
    overrides = {"data.source": source, "data.held_out_share": 0.25, "train.steps": steps}
    return make_toy_recipe(overrides).fit("run")


def make_classifier_recipe(source, steps=60):
    overrides = {"data.source": source, "data.held_out_share": 0.25, "train.steps": steps}
    overrides |= {"model.image_size": 4, "model.hidden_sizes": [16], "model.outputs": 4}
    overrides |= {
        "model.sparsifier": "none",
        "model.eval_sparsities": [],
        "model.pixel_mean": [0.5],
    }
    overrides |= {"train.batch_size": 8, "monitor.samples": 0}
    return kzoo.recipes.digits_safe().override(overrides)


def read_numbers(split):
    return set(split.read(slice(None))[:, 0, 0, 0].tolist()) if split else set()


def get_evaluated_numbers(overrides=None):
    run = kzoo.load_run("run")
    recipe = run.recipe.override(overrides or {}).resolved()
    numbers = read_numbers(load_evaluation_data(run.recipe, recipe, run.data).dataset.held_out)
    assert not numbers or run.evaluate(overrides).record["data"]["count"] == len(numbers)
    return numbers


def test_held_out_split_is_stable_after_adding_removing_and_renaming_files():
    save_numbered_images("data", range(2, 22))
    fit_toy()
    assert get_evaluated_numbers() == HELD_OUT
    save_image("data/000.png", make_image(99, 50))
    Path(f"data/{min(TRAINED):03}.png").unlink()
    Path(f"data/{min(HELD_OUT):03}.png").rename("data/renamed.png")
    assert get_evaluated_numbers() == HELD_OUT
    assert get_evaluated_numbers({"data.held_out_share": 0.9, "train.batch_size": 1}) == HELD_OUT

    run = fit_toy(steps=2)
    assert get_evaluated_numbers() == HELD_OUT
    datasets = load_training_data(run.recipe, [], run.data, Membership()).datasets
    assert read_numbers(datasets[run.recipe.data].train) == TRAINED - {min(TRAINED)} | {99}


def test_edited_training_image_is_not_evaluated():
    save_numbered_images("data", range(2, 22))
    run = fit_toy()
    for number in range(2, 22):
        save_image(f"data/{number:03}.png", make_image(number, 51))
    with pytest.raises(DataError, match="no example that the run held out"):
        run.evaluate()
    fit_toy(steps=2)
    assert get_evaluated_numbers() == set()


@pytest.mark.parametrize("container", [".png", ".bmp", ".npy"])
def test_other_source_is_evaluated_without_training_images(container):
    save_numbered_images("data", range(2, 22))
    fit_toy()
    numbers = [*range(2, 12), 100, 101]
    if container == ".npy":
        np.save("other.npy", np.stack([make_image(number, 50) for number in numbers]))
    else:
        save_numbered_images("other", numbers, container)
    source = "other.npy" if container == ".npy" else "other"
    assert get_evaluated_numbers({"data.source": source}) == set(numbers) - TRAINED


def test_file_moved_between_split_directories_is_not_evaluated():
    save_numbered_images("data/train", range(2, 10))
    save_numbered_images("data/val", [9, 20, 21, 22])
    fit_toy()
    assert get_evaluated_numbers() == {20, 21, 22}
    Path("data/val/020.png").rename("data/train/020.png")
    fit_toy(steps=2)
    for name in ("002.png", "020.png"):
        Path("data/train", name).rename(Path("data/val", name))
    assert get_evaluated_numbers() == {21, 22}


def test_duplicates_stay_in_one_split():
    images = np.stack([make_image(number // 2) for number in range(4, 44)])
    dataset = sources.load_dataset(Data(source=images, held_out_share=0.25), (4, 4, 1))
    assert len(dataset.held_out) == 10
    assert not read_numbers(dataset.held_out) & read_numbers(dataset.train)


def test_run_without_held_out_examples_gains_them_from_new_files():
    save_numbered_images("data", range(2, 6))
    fit_toy()
    save_numbered_images("data", range(6, 22))
    fit_toy(steps=2)
    assert len(numbers := get_evaluated_numbers()) == 5
    assert min(numbers) >= 6


def test_generated_scenes_are_not_evaluated_after_widening_the_split():
    recipe = kzoo.recipes.cubes_gqn().override({"data.source": "cubes:scenes=20,held_out=2"})
    record = load_training_data(recipe, [], None, Membership()).record
    wider = recipe.override({"data.source": "cubes:scenes=20,held_out=30"})
    held_out = load_evaluation_data(recipe, wider, record).dataset.held_out
    assert held_out.ids.tolist() == [0, 1, *range(22, 30)]


def test_examples_of_earlier_runs_and_stages_are_not_held_out():
    save_numbered_images("data", range(2, 22))
    save_numbered_images("pretraining", range(2, 14))
    recipe = make_toy_recipe({"data.source": "data", "data.held_out_share": 0.25})
    pretraining = recipe.data.override({"source": "pretraining"})
    datasets = load_training_data(recipe, [pretraining], None, Membership()).datasets
    trained, held_out = (
        set().union(*(read_numbers(getattr(x, split)) for x in datasets.values()))
        for split in ("train", "held_out")
    )
    assert held_out
    assert not held_out & trained

    inherited = Membership().add(sources.read_source(pretraining, (4, 4, 1)).train)
    (dataset,) = load_training_data(recipe, [], None, inherited).datasets.values()
    assert min(read_numbers(dataset.held_out)) >= 14


def test_missing_split_file_is_not_guessed():
    save_numbered_images("data", range(2, 22))
    fit_toy()
    Path("run/split.npz").unlink()
    with pytest.raises(DataError, match=r"split\.npz is missing"):
        kzoo.load_run("run").evaluate()


def test_fingerprint_covers_labels_and_held_out_split():
    def get_fingerprint(source="data"):
        return sources.read_source(Data(source=source), (4, 4, 1)).fingerprint

    save_classes("data/train", ["ant", "bee"], range(3))
    save_classes("data/val", ["ant", "bee"], [3])
    fingerprints = [get_fingerprint()]
    Path("data/train/ant/2.png").rename("data/train/bee/!.png")  # the file order stays
    fingerprints.append(get_fingerprint())
    for split in ("train", "val"):
        Path("data", split, "bee").rename(Path("data", split, "cow"))
    fingerprints.append(get_fingerprint())
    x, y = np.stack([make_image(2), make_image(3)]), np.arange(2)
    for x_test, y_test in [(x, y), (x + 1, y), (x, 1 - y)]:
        np.savez("data.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
        fingerprints.append(get_fingerprint("data.npz"))
    assert len(set(fingerprints)) == 6


def test_classes_are_stored_printed_and_matched_by_name(capsys):
    save_classes("data")
    run = make_classifier_recipe("data").fit("run")
    assert kzoo.load_run("run").class_names == run.model.class_names == ("ant", "bee", "cat")
    assert main(["export", "run"]) == 0
    assert capsys.readouterr().out.count("3 classes: 0=ant, 1=bee, 2=cat") == 2
    assert kzoo.data.read_class_names("model.keras") == run.class_names
    images = np.stack([make_image(5, level) for level in LEVELS.values()])
    predictions = keras.saving.load_model("model.keras").predict_on_batch(images[..., None])
    assert predictions.argmax(1).tolist() == [0, 1, 2]

    save_classes("two", ["bee", "cat"], [13, 14])
    save_classes("one", ["cat"], [13, 14])
    save_classes("nested/test/images", ["cat", "ant"], [13])
    save_classes("nested/train/images", ["cat", "bee"], [14])
    unseen = np.stack([make_image(20, LEVELS[name]) for name in ("cat", "bee")])
    pairs = [(unseen, np.array(x)) for x in (["cat", "bee"], [b"cat", b"bee"], [2, 1])]
    for source in ("two", "one", "nested", *pairs):
        assert run.evaluate({"data.source": source})["accuracy"] == 1

    Path("two/bee").rename("two/wasp")
    with pytest.raises(DataError, match="not among the training classes: wasp"):
        run.evaluate({"data.source": "two"})


def test_resumed_run_keeps_class_indices():
    save_classes("data", ["bee", "cat"])
    make_classifier_recipe("data", 2).fit("run")
    save_classes("data", ["ant"])
    assert make_classifier_recipe("data", 3).fit("run").class_names == ("bee", "cat", "ant")
    shutil.rmtree("data/bee")
    run = make_classifier_recipe("data", 60).fit("run")
    assert run.model.predict_on_batch(make_image(5, LEVELS["cat"])[None, ..., None]).argmax() == 1

    Path("data/cat").rename("data/cats")
    before = load_final_state("run")
    with pytest.raises(DataError, match="cats"):
        make_classifier_recipe("data", 61).fit("run")
    Path("data/cats").rename("data/bee")
    shutil.move("data", "relabeled")
    with pytest.raises(RunError, match=r"data\.source"):
        make_classifier_recipe("relabeled", 61).fit("run")
    np.testing.assert_equal(load_final_state("run"), before)


def test_numbered_classes_match_by_number_or_are_rejected():
    images = np.stack([make_image(n, level) for level in LEVELS.values() for n in range(12)])
    run = make_classifier_recipe((images, np.repeat([0, 1, 2], 12))).fit("run")
    save_classes("new", ["bee", "cat"], [13])
    with pytest.raises(DataError, match="numbers and no names"):
        run.evaluate({"data.source": "new"})
    Path("new/bee").rename("new/class_1")
    Path("new/cat").rename("new/class_2")
    assert run.evaluate({"data.source": "new"})["accuracy"] == 1


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        ("train", "eval"),
        ("TrainSet", "TestSet"),
        ("training_data", "dev"),
        ("trainset", "valset"),
        ("Training", "PublicTest"),
        ("train2017", "val2014"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("v1/train/images", "v1/held-out/images"),
        ("train_val", "test1"),
    ],
)
def test_split_and_wrapper_directories_are_not_classes(train, held_out):
    save_classes(f"data/{train}", ["ant", "cat"], [2, 3])
    save_classes(f"data/{held_out}", ["cat"], [4])
    dataset = sources.load_dataset(Data(source="data"), (4, 4, 1))
    assert dataset.classes == ("ant", "cat")
    assert (dataset.train.labels.tolist(), dataset.held_out.labels.tolist()) == ([0, 0, 1, 1], [1])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("train", "unlabeled"), ("ant", "cat")),
        (("val", "test"), ("ant", "cat")),
        (("train", "truck"), ("train", "truck")),
    ],
)
def test_directories_without_a_pair_of_splits(names, expected):
    for name in names:
        save_classes(f"data/{name}", ["ant", "cat"], [2])
    assert sources.load_dataset(Data(source="data"), (4, 4, 1)).classes == expected


def test_one_class_is_rejected():
    save_classes("data", ["cat"])
    images = np.stack([make_image(number) for number in range(2, 22)])
    for source in ("data", (images, np.ones(20, int)), (images, np.full(20, "cat"))):
        with pytest.raises(DataError, match="at least two class"):
            make_classifier_recipe(source).fit("run")
    assert not Path("run").exists()


def test_directory_named_like_a_builtin_source_is_ambiguous():
    save_numbered_images("digits", range(2, 22))
    with pytest.raises(DataError, match=r"\./digits .* builtin:digits"):
        fit_toy("digits")
    with pytest.raises(DataError, match="ambiguous"):
        kzoo.metrics.statistics_of("digits")
    run = fit_toy("builtin:digits")
    assert run.recipe.data.source == "digits"
    assert run.evaluate().record["data"]["count"] > 400
    assert main(["train", "run", "--train.steps", "2"]) == 0
    assert run.evaluate({"data.source": "./digits"}).record["data"]["count"] == 20
