import os
from pathlib import Path

import pytest
import torch

import fsslab

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this once, when any library first imports it


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FSSLAB_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("FSSLAB_DATA", raising=False)
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of real sample data and reference outputs."""
    if not os.environ.get("FSSLAB_TEST_DATA"):
        pytest.skip("FSSLAB_TEST_DATA is not set")
    return Path(os.environ["FSSLAB_TEST_DATA"])


@pytest.fixture(scope="session")
def lesions():
    return fsslab.load_dataset("synthetic-lesions")


@pytest.fixture(scope="session")
def shots(lesions):
    """Four small non-square images, and their masks."""
    images, masks = zip(*(lesions.load(item, (104, 136)) for item in lesions.items()[:4]), strict=True)
    return list(images), [mask == 1 for mask in masks]


@pytest.fixture(scope="session")
def task():
    """A 3-way classification task: support images, their labels, query images and theirs."""
    data = fsslab.load_dataset("synthetic-blooms")
    (episode,) = data.episodes(shots=3, ways=3, queries=3, count=1)
    parts = [([data.image(i) for i in items], [i.label for i in items]) for items in (episode.support, episode.query)]
    return *parts[0], *parts[1]
