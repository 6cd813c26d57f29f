"""Importing kzoo and reading images leave the process-wide settings of other libraries alone."""

import io
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kzoo.core.errors import DataError
from kzoo.data import read_image
from kzoo.data.images import fit_image

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("error")]

IMAGE = np.full((24, 40, 3), 90, "uint8")
APPLICATION_LIMIT = 100
TIMEOUT_SECONDS = 60

IMPORT_SCRIPT = """
import importlib, logging, pkgutil, sys, warnings
import loky, numpy, ruamel.yaml, tqdm.auto  # these configure their warnings or loggers on import
from PIL import Image

def get_settings():
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    logger_settings = {
        x.name: (x.level, x.handlers[:], x.filters[:])
        for x in loggers
        if isinstance(x, logging.Logger) and not x.name.startswith("kzoo")
        and (x.level or x.handlers or x.filters)
    }
    return Image.MAX_IMAGE_PIXELS, dict(Image.OPEN), warnings.filters[:], logger_settings

expected = get_settings()
import kzoo
for module in pkgutil.iter_modules(kzoo.data.__path__, "kzoo.data."):
    importlib.import_module(module.name)
assert get_settings() == expected, (get_settings(), expected)
assert "keras" not in sys.modules
"""


@pytest.fixture
def low_pillow_limit(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", APPLICATION_LIMIT)


class BlockingFile(io.BytesIO):
    """A PNG file whose reads block until `may_read` is set."""

    def __init__(self):
        Image.fromarray(IMAGE).save(buffer := io.BytesIO(), "PNG")
        super().__init__(buffer.getvalue())
        self.is_reading, self.may_read = threading.Event(), threading.Event()

    def read(self, size=-1):
        self.is_reading.set()
        assert self.may_read.wait(TIMEOUT_SECONDS)
        return super().read(size)


def test_import_changes_no_global_setting():
    result = subprocess.run([sys.executable, "-c", IMPORT_SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("limit", [APPLICATION_LIMIT, None, 10**9])
@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tif", "gif", "avif", "bmp"])
def test_read_ignores_and_restores_pillow_limit(monkeypatch, suffix, limit):
    Image.fromarray(IMAGE).save(path := f"a.{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    np.testing.assert_allclose(read_image(path, (4, 4, 3)), 90, atol=2)
    np.testing.assert_equal(fit_image(IMAGE, (4, 4, 3)), 90)
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.usefixtures("low_pillow_limit")
def test_failed_read_restores_pillow_limit():
    Path("a.png").write_text("not an image")
    with pytest.raises(DataError):
        read_image("a.png")
    assert Image.MAX_IMAGE_PIXELS == APPLICATION_LIMIT


@pytest.mark.usefixtures("low_pillow_limit")
def test_overlapping_reads_restore_pillow_limit_after_the_last():
    files, futures = [BlockingFile(), BlockingFile()], []
    with ThreadPoolExecutor(2) as pool:
        for file in files:
            futures.append(pool.submit(read_image, file))
            assert file.is_reading.wait(TIMEOUT_SECONDS)
        for file, future in zip(files, futures, strict=True):
            file.may_read.set()
            np.testing.assert_equal(future.result(), IMAGE)
    assert Image.MAX_IMAGE_PIXELS == APPLICATION_LIMIT


@pytest.mark.usefixtures("low_pillow_limit")
def test_limit_set_during_a_read_is_preserved():
    file = BlockingFile()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(read_image, file)
        assert file.is_reading.wait(TIMEOUT_SECONDS)
        Image.MAX_IMAGE_PIXELS = 5_000
        file.may_read.set()
        future.result()
    assert Image.MAX_IMAGE_PIXELS == 5_000
