import numpy as np
import pytest
from PIL import Image


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FSSLAB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def data_directory(tmp_path):
    """A segmentation dataset of three images, each with a bright square at another offset."""
    for name in ("images", "masks"):
        (tmp_path / "data" / name).mkdir(parents=True)
    for index in range(3):
        mask = np.zeros((32, 32), np.uint8)
        mask[4 * index : 4 * index + 16, 8:24] = 255
        Image.fromarray(mask).save(tmp_path / f"data/masks/{index}.png")
        Image.fromarray(mask // 2 + 20).save(tmp_path / f"data/images/{index}.png")
    return tmp_path / "data"
