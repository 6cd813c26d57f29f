"""The `kzoo` command, and backend selection."""

import csv
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import kzoo
from kzoo.cli import main
from tests.toys import read_directory, run_python, start_python

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("no_curves")]

FIXTURES = Path(__file__).parent / "formats" / "1"
TINY_EBM_FLAGS = [
    "--model.width",
    "4",
    "--model.width-multipliers",
    "1",
    "--model.langevin_steps=1",
]


def test_show_edit_train_and_list(capsys):
    assert (
        main(
            [
                "show",
                "digits_ebm",
                *TINY_EBM_FLAGS,
                "--optimizer.clip_norm",
                "none",
                "--train.steps",
                "7",
            ]
        )
        == 0
    )
    Path("custom.yaml").write_text(capsys.readouterr().out.replace("steps: 7", "steps: 2"))
    assert main(["train", "custom.yaml", "--monitor.samples", "0"]) == 0
    (directory,) = Path("runs").iterdir()
    recipe = kzoo.load_run(directory).recipe
    assert (recipe.model.width_multipliers, recipe.optimizer.clip_norm) == ((1,), None)

    assert main(["train", str(directory / "recipe.yaml")]) == 0
    assert "resuming at step 2" in capsys.readouterr().out
    assert main(["runs"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:3] == [
        str(directory),
        "digits_ebm",
        "2/2",
    ]


def test_sample_and_export_require_overwrite_flag(capsys):
    run = str(shutil.copytree(FIXTURES / "ebm" / "run", "run"))
    assert main(["sample", run, "-n", "5", "--out", "new/grid.png"]) == 0
    assert Image.open("new/grid.png").size == (3 * 66 + 2, 2 * 66 + 2)
    assert main(["export", run]) == 0
    assert keras.saving.load_model("model.keras").step == kzoo.load_run(run).step

    before = read_directory(".")
    assert main(["sample", run, "--out", "new/grid.png"]) == main(["export", run]) == 1
    assert read_directory(".") == before
    assert main(["sample", run, "-n", "5", "--levels", "--out", "new/grid.png", "--overwrite"]) == 0
    assert Image.open("new/grid.png").size == (4 * 66 + 2, 5 * 66 + 2)


def test_bits_matches_bits_per_dim(capsys):
    run = str(FIXTURES / "axial" / "run")
    model = kzoo.load_run(run).model
    images = np.random.default_rng(0).integers(0, 256, (2, *model.config.image_shape), "uint8")
    Path("images/deep").mkdir(parents=True)
    for name, image in zip(("=1+1, a.png", "deep/b.bmp"), images, strict=True):
        Image.fromarray(image).save(f"images/{name}")
    assert main(["bits", run, "images", "--maps", "maps"]) == 0
    names, bits = zip(*list(csv.reader(capsys.readouterr().out.splitlines()))[1:], strict=True)
    assert names == ("'=1+1, a.png", "deep/b.bmp")
    assert list(map(float, bits)) == pytest.approx(model.bits_per_dim(images), rel=1e-5)
    assert Path("maps/deep/b.bmp.png").exists()
    assert main(["bits", run, "images", "--maps", "maps"]) == 1
    assert main(["bits", str(FIXTURES / "ebm" / "run"), "images/deep/b.bmp"]) == 1
    assert "gives no likelihoods" in capsys.readouterr().err


def test_bench_reports_without_writing(capsys):
    assert main(["bench", "digits_ebm", "--json", *TINY_EBM_FLAGS]) == 0
    report = json.loads(capsys.readouterr().out)
    times = {"seconds", "first_call_seconds", "run_seconds"}
    assert report.keys() == {*times, "peak_mb", "device_peak_mb", "flops_per_second"}
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train digit_ebm", "Did you mean 'digits_ebm'"),
        ("train digits_ebm --train.step 5", "Did you mean '--train.steps'"),
        ("train digits_ebm --train.steps many", "train.steps='many'"),
        ("train digits_ebm --data.source nowhere/", "no such file or directory"),
        ("train missing.yaml", "Cannot read missing.yaml"),
        ("sample nowhere", "nowhere does not exist"),
        ("sample . --out a.txt", "must end in .png"),
    ],
)
def test_invalid_command_prints_one_error_line(capsys, command, message):
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_listing_imports_no_framework():
    output = run_python(
        "import sys, kzoo.cli; kzoo.cli.main(['list']); kzoo.cli.main(['show', 'cifar_ebm'])\n"
        "assert not {'keras', 'jax', 'torch', 'tensorflow', 'matplotlib'} & set(sys.modules)",
        hide_tensorflow=False,
    )
    assert all(name in output for name in kzoo.recipes.names())


@pytest.mark.parametrize(
    ("configured", "missing", "expected"),
    [
        (None, "none", "tensorflow"),
        (None, "tensorflow", "jax"),
        ("torch", "none", "torch"),
        ("torch", "torch", "jax"),
    ],
)
def test_default_backend_is_installed(configured, missing, expected):
    if configured:
        Path("keras.json").write_text(json.dumps({"backend": configured}))
    code = f"import os, sys; sys.modules[{missing!r}] = None; import kzoo\n"
    code += "print(os.environ['KERAS_BACKEND'])"
    assert run_python(code, KERAS_BACKEND="", KERAS_HOME=".").strip() == expected


@pytest.mark.parametrize(
    ("name", "message"), [("torch", "pip install torch"), ("pytorch", "jax, tensorflow, torch")]
)
def test_unusable_backend_prints_one_error_line(name, message):
    code = "import sys; sys.modules['torch'] = None; import kzoo.cli; sys.exit(kzoo.cli.main())"
    process = start_python(code, "train", "digits_ebm", KERAS_BACKEND=name)
    (line,) = process.communicate()[0].splitlines()
    assert (process.returncode, message in line) == (1, True)
